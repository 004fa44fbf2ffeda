// The adjoint of gather.cu: adds the rows of a fused expression into a table.
#include "ids.cuh"

#define SCATTER_THREADS 256

// Adds to a table of zeros, in no fixed order.
extern "C" __global__ void __launch_bounds__(SCATTER_THREADS)
    scatter(T* table, const ID* __restrict__ ids, const long long count, const long long columns,
            const long long size, const long long step, long long* fault OUTPUTS PARAMETERS) {
  __shared__ T values[SCATTER_THREADS * V];
  __shared__ long long places[SCATTER_THREADS];
  const Index i = (Index(blockIdx.x) * SCATTER_THREADS + threadIdx.x) * V;
  long long place = -1;
  if (i < Index(count)) {
    const Index p = i / Index(columns), c = i - p * Index(columns);
    EVALUATE(i, c);
    LANES(k) values[threadIdx.x * V + k] = r0[k];
    place = (p * step + checked_id(ids[p], size, fault)) * columns + c;
  }
  places[threadIdx.x] = place;
  __syncthreads();
  // Neighbouring threads now take neighbouring elements, so that a warp's additions travel as one.
  LANES(k) {
    const int element = k * SCATTER_THREADS + threadIdx.x;
    place = places[element / V];
    if (place >= 0) atomicAdd(table + place + element % V, values[element]);
  }
}

// Block (row, tile) writes 32 * V columns of one row. Its warps search the ids for that row, and
// add what they find in a fixed order.
extern "C" __global__ void __launch_bounds__(SCATTER_THREADS)
    scatter_in_order(T* table, const ID* __restrict__ ids, const long long count,
                     const long long columns OUTPUTS PARAMETERS) {
  __shared__ T sums[SCATTER_THREADS * V];
  const int lane = threadIdx.x % 32;
  for (Index tile = blockIdx.y * 32 * V; tile < Index(columns); tile += gridDim.y * 32 * V) {
    const Index c = tile + lane * V;
    T sum[V] = {};
    for (Index first = threadIdx.x - lane; first < Index(count); first += SCATTER_THREADS) {
      const bool match = first + lane < Index(count) && (long long)ids[first + lane] == blockIdx.x;
      for (unsigned found = __ballot_sync(0xffffffffu, match); found; found &= found - 1) {
        if (c >= Index(columns)) continue;
        const Index i = (first + __ffs(found) - 1) * Index(columns) + c;
        EVALUATE(i, c);
        LANES(k) sum[k] += r0[k];
      }
    }
    __syncthreads();
    LANES(k) sums[threadIdx.x * V + k] = sum[k];
    __syncthreads();
    if (threadIdx.x < 32 * V && tile + threadIdx.x < Index(columns)) {
      T total = 0;
      for (int j = threadIdx.x; j < SCATTER_THREADS * V; j += 32 * V) total += sums[j];
      table[blockIdx.x * columns + tile + threadIdx.x] = total;
    }
  }
}
