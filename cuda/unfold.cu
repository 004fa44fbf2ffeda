// Writes the patch under each place of the window as one row of type S: group, tap, channel, with
// each group filled with zeros up to WIDTH. A thread writes RUN neighbouring elements.
#include "patches.cuh"

struct alignas(sizeof(S) * RUN) Run {
  S lane[RUN];
};

extern "C" __global__ void __launch_bounds__(256)
    unfold(const long long runs, Run* __restrict__ patches OUTPUTS PARAMETERS) {
  WINDOW;
  constexpr Index steps[] = {STEPS};  // Between samples, channels, then along each spatial axis.
  const Count index = Count(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= Count(runs)) return;
  const unsigned first = index % (WIDTH / RUN) * RUN, group = index / (WIDTH / RUN) % GROUPS;
  int place[RANK];
  const Count sample = locate(index / (WIDTH / RUN) / GROUPS, places, place);

  Run run;
#pragma unroll
  for (int part = 0; part < RUN; part += V) {
    int tap[RANK];
    bool inside = locate((first + part) / CHANNELS, kernel, tap) == 0;
    Index i = Index(sample) * steps[0] + (group * CHANNELS + (first + part) % CHANNELS) * steps[1];
    LAST_TO_FIRST(axis) {
      const int at = place[axis] * stride[axis] + tap[axis] * dilation[axis] - padding[axis];
      inside &= unsigned(at) < unsigned(size[axis]);
      i += Index(at) * steps[2 + axis];
    }
    T values[V];
    LANES(k) values[k] = 0;
    if (inside) {
      EVALUATE(i, i % COLUMNS);
      LANES(k) values[k] = r0[k];
    }
    LANES(k) run.lane[part + k] = S(values[k]);
  }
  patches[index] = run;
}
