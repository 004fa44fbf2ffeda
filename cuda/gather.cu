// Copies rows of a table of type S. Id p, of type ID, picks row p * step + id, where id < size.
#include "ids.cuh"

extern "C" __global__ void gather(const S* __restrict__ table, const ID* __restrict__ ids,
                                  S* __restrict__ result, const long long count,
                                  const long long columns, const long long size,
                                  const long long step, long long* fault) {
  const INDEX i = (INDEX(blockIdx.x) * blockDim.x + threadIdx.x) * V;
  if (i >= INDEX(count)) return;
  const INDEX p = i / INDEX(columns), c = i - p * INDEX(columns);
  const long long row = p * step + checked_id(ids[p], size, fault);
  *reinterpret_cast<Pack<S>*>(result + i) =
      *reinterpret_cast<const Pack<S>*>(table + row * columns + c);
}
