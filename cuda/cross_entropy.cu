// Softmax cross entropy of rows with labels of type ID, in one launch.
#include "exponentials.cuh"

// The log-sum-exp of a row is `shifts` + `log_sums`; apart, they lose nothing to rounding. `targets`
// gets each row's label, or -1 if it is ignored. `scale` gets 1 / N, where N counts `positions`
// labels as one sample and leaves out ignored ones; `total` gets the scaled loss. `losses`,
// unscaled, may be null. The grid takes the `blocks` in turns, and `partial` has two numbers for
// each of its own.
extern "C" __global__ void __launch_bounds__(LINE_THREADS)
    cross_entropy(LINE_PARAMETERS, const long long blocks, T* __restrict__ shifts,
                  T* __restrict__ log_sums, const ID* __restrict__ labels, const double ignored,
                  const double smoothing, const long long positions, T* __restrict__ targets,
                  T* __restrict__ losses, T* total, T* scale, T* partial, unsigned* arrivals,
                  long long* fault OUTPUTS PARAMETERS) {
  const T spread = T(smoothing);
  T loss_sum = 0, counted = 0;
  for (unsigned block = blockIdx.x; block < blocks; block += gridDim.x) {
    const Line line(block, LINE_ARGUMENTS);
    const ID given = labels[line.number];
    const bool counts = double(given) != ignored;
    const Index label = counts ? Index(checked_id(given, length, fault)) : 0;
    T picked = 0, plain_sum = 0;
    {
      const Index i = line.index(label / V), c = line.column(label / V);
      EVALUATE(i, c);
      LANES(k) if (k == label % V) picked = r0[k];
    }
    Exponentials all;
    EACH_TRIP(j) {
      T x[U][V];
      EACH_PACK(u) {
        READ_PACK(j, u);
        STORE(i);
        LANES(k) x[u][k] = inside ? r0[k] : -T_INFINITY, plain_sum += inside ? r0[k] : T(0);
      }
      all.add(x, 0);
    }
    all.join(line);
    const T log_sum = log(all.sum);
    T loss = T(0) - below(picked, all.shift());
    if (spread > 0) {
      const T mean = line.join(plain_sum, Plus()) / T(length);
      loss = (1 - spread) * loss + spread * (all.shift() - mean);
    }
    loss = counts ? loss + log_sum : T(0);
    if (line.leads()) {
      shifts[line.number] = all.shift();
      log_sums[line.number] = log_sum;
      targets[line.number] = counts ? T(label) : T(-1);
      if (losses) losses[line.number] = loss;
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
    for (unsigned block = threadIdx.x; block < gridDim.x; block += blockDim.x) {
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
