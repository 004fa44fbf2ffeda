// Layer norm and RMS norm of the rows of a matrix, each row held in registers.
//
// A block is (ACROSS, DOWN): ACROSS threads, a power of two, share a row and hold CHUNKS pieces of
// it each. CENTRE says whether the mean is subtracted, S is the type of the result, and
// Gain and Bias are those of w and b.

#define THREADS (ACROSS * DOWN)
#define CHUNK(j) _Pragma("unroll") for (int j = 0; j < CHUNKS; ++j)
#define COLUMN(j) Index((j * ACROSS + threadIdx.x) * V)
#define EACH_CHUNK(j, c) CHUNK(j) if (const Index c = COLUMN(j); c < width)

// Threads past the end read something valid and ignore it. Without a branch between them, all the
// loads of a row are in flight together.
#define READ_CHUNK(j)                                  \
  const Index c = COLUMN(j) < width ? COLUMN(j) : 0; \
  EVALUATE(start + c, c)

// Sums over the threads that share a row. The whole block must call it.
template <int K>
DEVICE void add_across(T (&sum)[K]) {
#pragma unroll
  for (int s = 0; s < K; ++s)
#pragma unroll
    for (int apart = (ACROSS < 32 ? ACROSS : 32) / 2; apart > 0; apart /= 2)
      sum[s] += __shfl_xor_sync(0xffffffffu, sum[s], apart);
#if ACROSS > 32
  __shared__ T warps[K][DOWN][ACROSS / 32];
  __syncthreads();
  if (threadIdx.x % 32 == 0)
    for (int s = 0; s < K; ++s) warps[s][threadIdx.y][threadIdx.x / 32] = sum[s];
  __syncthreads();
#pragma unroll
  for (int s = 0; s < K; ++s) {
    sum[s] = 0;
    for (int w = 0; w < ACROSS / 32; ++w) sum[s] += warps[s][threadIdx.y][w];
  }
#endif
}

#ifndef BACKWARD
// r0 is x. `saved` gets each row's mean and 1 / std. w and b may be null.
extern "C" __global__ void __launch_bounds__(THREADS)
    layer_forward(const long long rows, const long long columns, const Gain* __restrict__ w,
                  const Bias* __restrict__ b, S* __restrict__ y, T* __restrict__ saved,
                  const double epsilon OUTPUTS PARAMETERS) {
  const Index row = Index(blockIdx.x) * DOWN + threadIdx.y;
  const Index width = row < Index(rows) ? Index(columns) : 0, start = row * width;

  T x[CHUNKS][V], sum[1] = {}, moments[2] = {};
  if (w && blockIdx.x == 0) EACH_CHUNK(j, c) prefetch(w + c);
  CHUNK(j) {
    READ_CHUNK(j);
    LANES(k) x[j][k] = r0[k];
  }
  EACH_CHUNK(j, c) {
    const T(&r0)[V] = x[j];
    STORE(start + c);
    LANES(k) sum[0] += r0[k];
  }
  if (CENTRE) add_across(sum);
  const T rough = CENTRE ? sum[0] / T(columns) : T(0);
  EACH_CHUNK(j, c) LANES(k) {
    x[j][k] -= rough;
    moments[0] += x[j][k];
    moments[1] += x[j][k] * x[j][k];
  }
  add_across(moments);
  // What rounding left of the mean would be magnified in a row with little spread.
  const T rest = CENTRE ? moments[0] / T(columns) : T(0), mean = rough + rest;
  const T variance = maximum(moments[1] / T(columns) - rest * rest, T(0));
  const T inverse = T(1) / sqrt(variance + T(epsilon));

  EACH_CHUNK(j, c) {
    T gain[V], bias[V] = {};
    LANES(k) gain[k] = 1;
    if (w) load(w + c, gain);
    if (b) load(b + c, bias);
    LANES(k) x[j][k] = (x[j][k] - rest) * inverse * gain[k] + bias[k];
    store(y + start + c, x[j]);
  }
  if (width && threadIdx.x == 0) {
    saved[2 * row] = mean;
    saved[2 * row + 1] = inverse;
  }
}

#else
// Writes the two halves of the sum of `count` neighbouring vectors that other blocks wrote. The
// whole device waits for this, so its loads are coalesced and have no branch between them.
DEVICE void add_vectors(const T* from, unsigned count, Index width, T* left, T* right) {
  const Index length = 2 * width;
  for (Index c = threadIdx.y * ACROSS + threadIdx.x; c < length; c += THREADS) {
    T sum = 0;
    for (unsigned first = 0; first < count; first += TEAM) {
#pragma unroll
      for (unsigned n = 0; n < TEAM; ++n) {
        const T value = __ldcg(from + min(first + n, count - 1) * length + c);
        sum += first + n < count ? value : T(0);
      }
    }
    *(c < width ? left + c : right + (c - width)) = sum;
  }
}

// r0 is dy, r1 is x, and r2 is added to dx. dw and db may both be null. `partial` has room for
// those two rows from each block, and then from each team of TEAM blocks.
extern "C" __global__ void __launch_bounds__(THREADS, 512 / THREADS)
    layer_backward(const long long rows, const long long columns, const Gain* __restrict__ w,
                   const T* __restrict__ saved, S* __restrict__ dx, T* dw, T* db, T* partial,
                   unsigned* arrivals OUTPUTS PARAMETERS) {
  T weights[2][CHUNKS][V] = {};
  for (Index first = Index(blockIdx.x) * DOWN; first < Index(rows); first += gridDim.x * DOWN) {
    const Index row = first + threadIdx.y;
    const Index width = row < Index(rows) ? Index(columns) : 0, start = row * width;
    const T mean = width ? saved[2 * row] : T(0), inverse = width ? saved[2 * row + 1] : T(0);

    T g[CHUNKS][V], unit[CHUNKS][V], result[CHUNKS][V], sum[2] = {};
    CHUNK(j) {
      READ_CHUNK(j);
      LANES(k) g[j][k] = r0[k], unit[j][k] = r1[k], result[j][k] = r2[k];
    }
    EACH_CHUNK(j, c) {
      T gain[V];
      LANES(k) gain[k] = 1;
      if (w) load(w + c, gain);
      LANES(k) {
        unit[j][k] = (unit[j][k] - mean) * inverse;
        weights[0][j][k] += g[j][k] * unit[j][k];
        weights[1][j][k] += g[j][k];
        const T scaled = g[j][k] * gain[k];
        sum[0] += scaled * unit[j][k];
        sum[1] += scaled;
        result[j][k] += scaled * inverse;
      }
    }
    add_across(sum);
    const T share = inverse / T(columns), slope = sum[0] * share;
    const T offset = CENTRE ? sum[1] * share : T(0);
    EACH_CHUNK(j, c) {
      LANES(k) result[j][k] -= unit[j][k] * slope + offset;
      store(dx + start + c, result[j]);
    }
  }
  if (!dw) return;

  __shared__ __align__(16) T tile[DOWN][ACROSS * V];
  const Index width = Index(columns), length = 2 * width;
#pragma unroll
  for (int s = 0; s < 2; ++s)
    CHUNK(j) {
      __syncthreads();
      store(tile[threadIdx.y] + threadIdx.x * V, weights[s][j]);
      __syncthreads();
      for (int t = threadIdx.y * ACROSS + threadIdx.x; t < ACROSS * V; t += THREADS) {
        T total = 0;
        for (int r = 0; r < DOWN; ++r) total += tile[r][t];
        const Index c = j * ACROSS * V + t;
        if (c < width) partial[blockIdx.x * length + s * width + c] = total;
      }
    }

  // One block alone would take long over everyone's sums, so they are added in two rounds.
  const unsigned team = blockIdx.x / TEAM, teams = (gridDim.x + TEAM - 1) / TEAM;
  const unsigned members = min(gridDim.x - team * TEAM, unsigned(TEAM));
  T* const by_team = partial + gridDim.x * length;
  if (!last_to_arrive(arrivals + 1 + team, members)) return;
  T* const ours = by_team + team * length;
  add_vectors(partial + team * TEAM * length, members, width, ours, ours + width);
  if (last_to_arrive(arrivals, teams)) add_vectors(by_team, teams, width, dw, db);
}
#endif
