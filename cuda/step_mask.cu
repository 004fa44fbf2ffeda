// A (steps, batch) mask that is 1 where a step lies within its sample's length, of type L.
extern "C" __global__ void __launch_bounds__(256)
    step_mask(float* __restrict__ mask, const L* __restrict__ lengths, const long long steps,
              const long long batch, long long* fault) {
  const long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= steps * batch) return;
  const long long length = (long long)double(lengths[i % batch]);
  // No negative length fits a size of 0, so that it is reported rather than counted from the end.
  mask[i] = i / batch < checked_index(length, length < 0 ? 0 : steps + 1, fault);
}
