// The sums of batch norm, over a matrix with one column per statistic. The elementwise halves stay
// pending on the host, so that they fuse with their neighbours.
#include "columns.cuh"

// The distance between rows of per-column values, which start at multiples of 16 bytes.
DEVICE long long pitch(long long columns) { return (columns * sizeof(T) + 15) / 16 * 16 / sizeof(T); }

#ifndef BACKWARD
// r0 is x. `saved` gets four rows: the mean, 1 / std, w / std, and b. b and the running values may
// be null.
extern "C" __global__ void __launch_bounds__(COLUMN_THREADS)
    batch_statistics(COLUMN_PARAMETERS, const T* w, const T* b, T* saved, T* running_mean,
                     T* running_variance, const double momentum,
                     const double epsilon OUTPUTS PARAMETERS) {
  __shared__ T shifts[COLUMN_THREADS];
  T shift[V] = {};
  const Index first = first_column();
  if (first < Index(columns)) {
    T three[3][V];
#pragma unroll
    for (int j = 0; j < 3; ++j) {
      const Index i = Index(rows - 1) * j / 2 * Index(columns) + first;
      EVALUATE(i, first);
      LANES(k) three[j][k] = r0[k];
    }
    LANES(k) shift[k] = typical(three[0][k], three[1][k], three[2][k]);
  }
  if (threadIdx.y == 0) LANES(k) shifts[threadIdx.x * V + k] = shift[k];

  Index column;
  T total[2];
  const auto add = [&](Index i, Index c, T(&sum)[2][V]) {
    EVALUATE(i, c);
    STORE(i);
    LANES(k) {
      const T distance = r0[k] - shift[k];
      sum[0][k] += distance;
      sum[1][k] += distance * distance;
    }
  };
  if (!sum_columns(COLUMN_ARGUMENTS, column, total, add)) return;

  const T n = T(rows), offset = total[0] / n;
  const T mean = shifts[column - blockIdx.x * blockDim.x * V] + offset;
  const T variance = maximum(total[1] / n - offset * offset, T(0));
  const T inverse = T(1) / sqrt(variance + T(epsilon));
  saved[column] = mean;
  saved[pitch(columns) + column] = inverse;
  saved[2 * pitch(columns) + column] = w[column] * inverse;
  saved[3 * pitch(columns) + column] = b ? b[column] : T(0);
  if (running_mean) {
    const T old = T(1 - momentum), fresh = T(momentum);
    running_mean[column] = old * running_mean[column] + fresh * mean;
    running_variance[column] = old * running_variance[column] + fresh * variance * (n / (n - 1));
  }
}

#else
// r0 is dy and r1 is x. `out` gets four rows: dw, db, and the slope and offset in
// dx = dy * scale + (x - mean) * slope + offset.
extern "C" __global__ void __launch_bounds__(COLUMN_THREADS)
    batch_gradients(COLUMN_PARAMETERS, const T* saved, T* out OUTPUTS PARAMETERS) {
  const T *inverse = saved + pitch(columns), *scale = saved + 2 * pitch(columns);
  T mean[V] = {};
  if (first_column() < Index(columns)) load(saved + first_column(), mean);

  Index column;
  T total[2];
  const auto add = [&](Index i, Index c, T(&sum)[2][V]) {
    EVALUATE(i, c);
    STORE(i);
    LANES(k) {
      sum[0][k] += r0[k];
      sum[1][k] += r0[k] * (r1[k] - mean[k]);
    }
  };
  if (!sum_columns(COLUMN_ARGUMENTS, column, total, add)) return;

  const T dw = total[1] * inverse[column], share = -scale[column] / T(rows);
  out[column] = dw;
  out[pitch(columns) + column] = total[0];
  out[2 * pitch(columns) + column] = share * dw * inverse[column];
  out[3 * pitch(columns) + column] = share * total[0];
}
#endif
