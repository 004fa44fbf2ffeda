// A matrix in compressed rows times a dense one, without atomics, so the sums have a fixed order.
//
// A warp makes `width` packs of one row of y. Where that is fewer than 32, the threads that are
// left over share the row's entries.

extern "C" __global__ void sparse_times_dense(const Id* starts, const Id* columns, const T* entries,
                                              const T* x, T* y, const long long rows,
                                              const long long length, const long long width,
                                              const long long tiles) {
  const long long warp = (blockIdx.x * (long long)blockDim.x + threadIdx.x) / 32;
  const long long row = warp / tiles;
  if (row >= rows) return;
  const int lane = threadIdx.x % 32, share = lane / (int)width, shares = 32 / (int)width;
  const long long first = (warp % tiles * width + lane % (int)width) * V;
  const long long end = first < length ? starts[row + 1] : 0;
  T sum[V] = {}, values[V];
#pragma unroll 4
  for (long long i = starts[row] + share; i < end; i += shares) {
    load(x + columns[i] * length + first, values);
    LANES(k) sum[k] += entries[i] * values[k];
  }
  for (int step = 16; step >= width; step /= 2)
    LANES(k) sum[k] += __shfl_xor_sync(0xffffffffu, sum[k], step);
  if (share == 0 && first < length) store(y + row * length + first, sum);
}
