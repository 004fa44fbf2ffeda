// Sums down the columns of a row-major matrix in one launch, in a fixed order.
//
// The grid is (tiles of columns, shares of the rows, matrices); `sums._column_grid` sizes it.

#define COLUMN_THREADS 512
#define COLUMN_PARAMETERS \
  const long long rows, const long long columns, T *partial, unsigned *arrivals
#define COLUMN_ARGUMENTS rows, columns, partial, arrivals

// The first of the V columns that this thread reads.
DEVICE Index first_column() { return (blockIdx.x * blockDim.x + threadIdx.x) * V; }

// Adds up the block's rows of threads. Thread j ends with column j of the tile.
template <int K>
DEVICE void add_threads(T (&sum)[K][V], T (&total)[K]) {
  __shared__ __align__(16) T tile[COLUMN_THREADS * V];
  const int width = blockDim.x * V, thread = threadIdx.y * blockDim.x + threadIdx.x;
#pragma unroll
  for (int s = 0; s < K; ++s) {
    __syncthreads();
    store(tile + thread * V, sum[s]);
    __syncthreads();
    T x = 0;
    LANES(k) x += tile[thread + k * COLUMN_THREADS];
    tile[thread] = x;
    __syncthreads();
    total[s] = 0;
    if (thread < width)
      for (int j = thread; j < COLUMN_THREADS; j += width) total[s] += tile[j];
  }
}

// Calls add(i, c, sum) for each V elements from flat index i and column c; it adds to the K sums.
// Returns true in one thread per column, with that `column` and its K totals.
template <int K, class Add>
DEVICE bool sum_columns(COLUMN_PARAMETERS, Index& column, T (&total)[K], Add add) {
  const Index c = first_column(), width = Index(columns);
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  column = blockIdx.x * blockDim.x * V + thread;
  const bool owner = thread < blockDim.x * V && column < width;

  T sum[K][V] = {};
  if (c < width) {
    const Index start = Index(blockIdx.z) * Index(rows) * width + c;
    const Index step = gridDim.y * blockDim.y;
    Index r = blockIdx.y * blockDim.y + threadIdx.y;
    // `#pragma unroll` would test after each row, and so keep only one row's loads in flight.
    for (; r + 3 * step < Index(rows); r += 4 * step) {
#pragma unroll
      for (int u = 0; u < 4; ++u) add(start + (r + u * step) * width, c, sum);
    }
#pragma unroll 1
    for (; r < Index(rows); r += step) add(start + r * width, c, sum);
  }
  add_threads(sum, total);
  if (gridDim.y == 1) return owner;

  // A tile's partial sums lie lane by lane, so that neighbouring threads read neighbouring values.
  const Index left = blockIdx.x * blockDim.x * V;
  const Index across = min(Index(blockDim.x), (width - left) / V);
  partial += Index(blockIdx.z) * gridDim.y * K * width + left;
  if (owner)
    for (int s = 0; s < K; ++s)
      partial[(blockIdx.y * K + s) * width + thread % V * across + thread / V] = total[s];
  if (!last_to_arrive(arrivals + blockIdx.z * gridDim.x + blockIdx.x, gridDim.y)) return false;

  // The whole device waits for this block, so it too keeps many loads in flight.
  constexpr int AT_ONCE = K * V < 32 ? 32 / (K * V) : 1;
  T shares[K][V] = {};
  if (c < width)
    for (Index first = threadIdx.y; first < gridDim.y; first += AT_ONCE * blockDim.y) {
#pragma unroll
      for (int u = 0; u < AT_ONCE; ++u) {
        const Index share = first + u * blockDim.y;
        const T* from = partial + (share < gridDim.y ? share : first) * K * width + threadIdx.x;
#pragma unroll
        for (int s = 0; s < K; ++s) LANES(k) {
          const T value = __ldcg(from + s * width + k * across);
          shares[s][k] += share < gridDim.y ? value : T(0);
        }
      }
    }
  add_threads(shares, total);
  return owner;
}
