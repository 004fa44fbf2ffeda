// Checking integers, and scattering in a fixed order along the middle axis of a row-major
// (before, n, after) array of type S.

DEVICE Long thread_number() { return Long(blockIdx.x) * blockDim.x + threadIdx.x; }

// Reports integers that are too large to have been kept exact as doubles.
extern "C" __global__ void check_exact(const Long count, const double* given, const double most,
                                       Long* fault) {
  const Long i = thread_number();
  if (i < count && fabs(given[i]) > most) fault[3] = 1;
}

// The ids broadcast to (before, m, after) through these strides.
#define ID_PARAMETERS                                                                       \
  const Long *ids, const Long by_block, const Long by_row, const Long by_column, const Long n, \
      const Long m, const Long after

// Adds values at their ids. In each column a thread owns every `owners`-th sum, a power of two.
extern "C" __global__ void scatter_in_order(const Long count, const S* values, T* sums,
                                            ID_PARAMETERS, const Long owners) {
  const Long i = thread_number();
  if (i >= count) return;
  const Long column = i % after, owner = i / after % owners, block = i / after / owners;
  ids += block * by_block + column * by_column;
  for (Long j = 0; j < m; ++j) {
    const Long id = ids[j * by_row];
    if ((id & (owners - 1)) == owner)
      sums[(block * n + id) * after + column] += T(values[(block * m + j) * after + column]);
  }
}
