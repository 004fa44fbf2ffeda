// Sums of a fused expression, times a factor, as type S.
#include "columns.cuh"

extern "C" __global__ void __launch_bounds__(COLUMN_THREADS)
    column_sums(COLUMN_PARAMETERS, S* sums, const double factor OUTPUTS PARAMETERS) {
  Index column;
  T total[1];
  const auto add = [&](Index i, Index c, T(&sum)[1][V]) {
    EVALUATE(i, c);
    STORE(i);
    LANES(k) sum[0][k] += r0[k];
  };
  if (sum_columns(COLUMN_ARGUMENTS, column, total, add))
    sums[blockIdx.z * columns + column] = S(total[0] * T(factor));
}

// Block (row, share) sums its share of one row.
extern "C" __global__ void row_sums(const long long columns, S* sums,
                                    const double factor OUTPUTS PARAMETERS) {
  T sum = 0;
  for (Index c = (blockIdx.y * blockDim.x + threadIdx.x) * V; c < Index(columns);
       c += gridDim.y * blockDim.x * V) {
    const Index i = Index(blockIdx.x) * Index(columns) + c;
    EVALUATE(i, c);
    STORE(i);
    LANES(k) sum += r0[k];
  }
  sum = block_reduce(sum, Plus());
  if (threadIdx.x == 0) sums[Index(blockIdx.x) * gridDim.y + blockIdx.y] = S(sum * T(factor));
}
