// What softmax needs to know about each row of a fused expression, in one pass, and the cross
// entropy with labels of type ID. `width` threads share a row: a warp or the whole block.
#include "ids.cuh"

#define ROW_THREADS 256

template <class Combine>
DEVICE T row_reduce(T x, Combine combine, int width) {
  return width == 32 ? warp_reduce(x, combine) : block_reduce(x, combine);
}

// The terms are at most 1, and the fast form's error is largest in those that count least.
DEVICE float term(float x) { return __expf(x); }
DEVICE double term(double x) { return exp(x); }

// A sum of exponentials, as exp(shift()) * sum, that cannot overflow.
struct Exponentials {
  T top, sum;

  DEVICE T shift() const { return isinf(top) ? T(0) : top; }

  DEVICE void raise_top(T to) {
    const T from = top;
    top = to;
    sum *= term(from - shift());
  }

  DEVICE void add(const T (&x)[V]) {
    T most = top;
    LANES(k) most = fmax(most, x[k]);  // A NaN still reaches the sum.
    raise_top(most);
    const T by = shift();
    LANES(k) sum += term(x[k] - by);
  }

  DEVICE void join(int width) {
    raise_top(row_reduce(top, Larger(), width));
    sum = row_reduce(sum, Plus(), width);
  }
};

#define EACH_ROW(row)                                                                   \
  const int team = int(width), member = threadIdx.x % team, teams = ROW_THREADS / team; \
  for (long long row = blockIdx.x * teams + threadIdx.x / team; row < rows;             \
       row += gridDim.x * teams)

#define ROW_PARAMETERS                                                                   \
  const long long rows, const long long columns, const long long width, T *__restrict__ shifts, \
      T *__restrict__ log_sums

// The log-sum-exp of a row is shifts + log_sums. Apart, they lose nothing to rounding.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    row_log_sums(ROW_PARAMETERS OUTPUTS PARAMETERS) {
  EACH_ROW(row) {
    Exponentials all = {-T_INFINITY, 0};
    for (Index c = member * V; c < Index(columns); c += team * V) {
      const Index i = Index(row) * Index(columns) + c;
      EVALUATE(i, c);
      STORE(i);
      all.add(r0);
    }
    all.join(team);
    if (member == 0) {
      shifts[row] = all.shift();
      log_sums[row] = log(all.sum);
    }
  }
}

// `targets` gets each row's label, or -1 if it is ignored. `scale` gets 1 / N, where N counts
// `positions` labels as one sample and leaves out ignored ones; `total` gets the scaled loss.
// `losses`, unscaled, may be null. `partial` has two numbers per block.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    cross_entropy(ROW_PARAMETERS, const ID* __restrict__ labels, const double ignored,
                  const double smoothing, const long long positions, T* __restrict__ targets,
                  T* __restrict__ losses, T* total, T* scale, T* partial, unsigned* arrivals,
                  long long* fault OUTPUTS PARAMETERS) {
  const T spread = T(smoothing);
  T loss_sum = 0, counted = 0;
  EACH_ROW(row) {
    const ID given = labels[row];
    Exponentials all = {-T_INFINITY, 0};
    const bool counts = double(given) != ignored;
    const Index label = counts ? Index(checked_id(given, columns, fault)) : 0;
    T picked = 0, plain_sum = 0;
#pragma unroll 2
    for (Index c = member * V; c < Index(columns); c += team * V) {
      const Index i = Index(row) * Index(columns) + c;
      EVALUATE(i, c);
      STORE(i);
      all.add(r0);
      LANES(k) {
        if (c + k == label) picked = r0[k];
        plain_sum += r0[k];
      }
    }
    all.join(team);
    const T log_sum = log(all.sum);
    T loss = all.shift() - row_reduce(picked, Plus(), team);
    if (spread > 0) {
      const T mean = row_reduce(plain_sum, Plus(), team) / T(columns);
      loss = (1 - spread) * loss + spread * (all.shift() - mean);
    }
    loss = counts ? loss + log_sum : T(0);
    if (member == 0) {
      shifts[row] = all.shift();
      log_sums[row] = log_sum;
      targets[row] = counts ? T(label) : T(-1);
      if (losses) losses[row] = loss;
      loss_sum += loss;
      counted += counts;
    }
  }

  loss_sum = block_reduce(loss_sum, Plus());
  counted = block_reduce(counted, Plus());
  if (gridDim.x > 1) {
    if (threadIdx.x == 0) {
      partial[blockIdx.x] = loss_sum;
      partial[gridDim.x + blockIdx.x] = counted;
    }
    if (!last_to_arrive(arrivals, gridDim.x)) return;
    loss_sum = counted = 0;
#pragma unroll 4
    for (unsigned block = threadIdx.x; block < gridDim.x; block += ROW_THREADS) {
      loss_sum += __ldcg(partial + block);
      counted += __ldcg(partial + gridDim.x + block);
    }
    loss_sum = block_reduce(loss_sum, Plus());
    counted = block_reduce(counted, Plus());
  }
  if (threadIdx.x == 0) {
    const T factor = T(positions) / maximum(counted, T(1));
    *scale = factor;
    *total = loss_sum * factor;
  }
}
