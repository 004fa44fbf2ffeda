// Writes the patch under each place of the window as one row of type S: group, tap, channel, with
// each group filled with zeros up to WIDTH. A thread writes RUN neighbouring elements.
#include "patches.cuh"

struct alignas(sizeof(S) * RUN) Run {
  S lane[RUN];
};

extern "C" __global__ void __launch_bounds__(256)
    unfold(const long long runs, Run* __restrict__ patches IMAGE_PARAMETERS OUTPUTS PARAMETERS) {
  const Image image = {IMAGE};
  const Count index = Count(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= Count(runs)) return;
  const unsigned first = index % (WIDTH / RUN) * RUN, group = index / (WIDTH / RUN) % GROUPS;
  int place[RANK];
  const Count sample = locate(index / (WIDTH / RUN) / GROUPS, image.places, place);

  Run run;
#pragma unroll
  for (int part = 0; part < RUN; part += V) {
    Count i;
    T values[V];
    LANES(k) values[k] = 0;
    if (find(image, sample, group, place, first + part, i)) {
      EVALUATE(Index(i), Index(i % COLUMNS));
      LANES(k) values[k] = r0[k];
    }
    LANES(k) run.lane[part + k] = S(values[k]);
  }
  patches[index] = run;
}
