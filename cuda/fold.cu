// The adjoint of unfold.cu, to a channels-last image. Each pixel gathers from the patches that
// cover it, so the order of the sums is fixed.
#include "patches.cuh"

extern "C" __global__ void __launch_bounds__(256)
    fold(const long long packs, const S* __restrict__ patches, S* __restrict__ out IMAGE_PARAMETERS) {
  WINDOW;
  const Image image = {IMAGE};
  const Count index = Count(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= Count(packs)) return;
  const unsigned channel = index % (CHANNELS / V) * V, group = index / (CHANNELS / V) % GROUPS;
  int at[RANK];
  const Count sample = locate(index / (CHANNELS / V) / GROUPS, image.size, at);

  T sum[V];
  LANES(k) sum[k] = 0;
  for (int t = 0; t < TAPS; ++t) {
    int tap[RANK];
    locate(t, kernel, tap);
    bool covered = true;
    Count row = sample;
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) {
      const int start = at[axis] + padding[axis] - tap[axis] * dilation[axis];
      const int places = image.places[axis];
      covered &= start >= 0 && start % stride[axis] == 0 && start / stride[axis] < places;
      row = row * places + start / stride[axis];
    }
    if (covered) {
      T values[V];
      load(patches + ((row * GROUPS + group) * WIDTH + t * CHANNELS + channel), values);
      LANES(k) sum[k] += values[k];
    }
  }
  store(out + index * V, sum);
}
