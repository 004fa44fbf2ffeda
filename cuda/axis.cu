// Work along the middle axis of a row-major (before, n, after) array of type S: scattering in a
// fixed order, sorting and running sums. I is the type in which a user gave indices.

typedef long long Long;

DEVICE Long thread_number() { return Long(blockIdx.x) * blockDim.x + threadIdx.x; }

// Ids in range(size), from indices that may be floats, negative or wrong.
extern "C" __global__ void check(const Long count, const I* given, const Long size, Long* ids,
                                 Long* fault) {
  const Long i = thread_number();
  if (i >= count) return;
  const I value = given[i];
  const Long index = Long(value);
  const bool whole = double(index) == double(value);
  ids[i] = checked_index(whole ? index : size, size, fault);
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

// sources[id] becomes n + j for the last j that has this id.
extern "C" __global__ void last_writers(const Long m, const Long* ids, const Long n,
                                        Long* sources) {
  const Long j = thread_number();
  if (j < m) atomicMax(sources + ids[j], n + j);
}

// One pass of a stable merge sort: each id finds its rank in the neighbouring run of `width`.
// The first pass has no `from`.
extern "C" __global__ void merge(const Long count, const S* x, const Long* from, Long* to,
                                 const Long n, const Long after, const Long width) {
  const Long i = thread_number();
  if (i >= count) return;
  const Long j = i / after % n, start = i - j * after, run = j / width;
  const Long id = from ? from[i] : j, first = (run ^ 1) * width;
  const T mine = T(x[start + id * after]);
  Long low = first, high = first + width < n ? first + width : n;
  while (low < high) {
    const Long middle = (low + high) / 2;
    const T other = T(x[start + (from ? from[start + middle * after] : middle) * after]);
    if (run & 1 ? !precedes(mine, other) : precedes(other, mine))
      low = middle + 1;
    else
      high = middle;
  }
  to[start + (j - (run & 1) * width + low - first) * after] = id;
}

// The kernel below has blocks of (columns, rows) threads, at most 256 and both powers of two.
#define TILE                                                                  \
  const Long tiles = (after + blockDim.x - 1) / blockDim.x;                   \
  const Long block = blockIdx.x / tiles;                                      \
  const Long column = blockIdx.x % tiles * blockDim.x + threadIdx.x;          \
  const int thread = threadIdx.y * blockDim.x + threadIdx.x

// Each thread adds up one stretch of a column, then goes over it again from the total before it.
extern "C" __global__ void running_sums(const S* x, T* sums, const Long n, const Long after) {
  __shared__ T totals[256];
  TILE;
  const Long length = (n + blockDim.y - 1) / blockDim.y, first = threadIdx.y * length;
  const Long end = column >= after ? 0 : first + length < n ? first + length : n;
  const Long start = block * n * after + column;
  T sum = 0;
  for (Long j = first; j < end; ++j) sum += T(x[start + j * after]);
  totals[thread] = sum;
  __syncthreads();
  sum = 0;
  for (int earlier = threadIdx.x; earlier < thread; earlier += blockDim.x) sum += totals[earlier];
  for (Long j = first; j < end; ++j) sums[start + j * after] = sum += T(x[start + j * after]);
}
