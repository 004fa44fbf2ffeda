// Work along the middle axis of a row-major (before, n, after) array of type S: scattering in a
// fixed order, and running sums. I is the type in which a user gave indices.

typedef long long Long;

DEVICE Long thread_number() { return Long(blockIdx.x) * blockDim.x + threadIdx.x; }

// Ids in range(size), from indices that may be floats or wrong, or count from the end if `wraps`.
extern "C" __global__ void check(const Long count, const I* given, const Long size, const Long wraps,
                                 Long* ids, Long* fault) {
  const Long i = thread_number();
  if (i >= count) return;
  const I value = given[i];
  const Long index = double(Long(value)) == double(value) ? Long(value) : size;
  ids[i] = wraps ? checked_index(index, size, fault) : checked_id(index, size, fault);
}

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

// sources[id] becomes n + j for the last j that has this id.
extern "C" __global__ void last_writers(const Long m, const Long* ids, const Long n,
                                        Long* sources) {
  const Long j = thread_number();
  if (j < m) atomicMax(sources + ids[j], n + j);
}

// With LARGEST, running maxima take the place of sums.
#ifdef LARGEST
#define COMBINE Larger()
#define NEUTRAL (-T_INFINITY)
#else
#define COMBINE Plus()
#define NEUTRAL T(0)
#endif

// Running sums within stretches of `length`, each from the total in `before` of the stretches before
// it. Without `sums` it only writes the stretches' `totals`. In a warp, `across` neighbours take
// neighbouring columns and `members` such sets take neighbouring steps; both are powers of two.
extern "C" __global__ void running_sums(const Long count, const S* x, const Long by_block,
                                        const Long by_row, const Long by_column, const Long n,
                                        const Long after, const Long length, const Long across,
                                        const Long members, const T* before, T* sums, T* totals) {
  const int wide = int(across), deep = int(members), lane = threadIdx.x % 32;
  const int member = lane / wide % deep, last = lane + (deep - 1 - member) * wide;
  const Long tiles = (after + across - 1) / across, stretches = (n + length - 1) / length;
  const Long team = thread_number() >> __popc(wide * deep - 1), piece = team / tiles;
  const Long column = (team - piece * tiles) * wide + (lane & wide - 1);
  const Long block = piece / stretches, first = (piece - block * stretches) * length;
  const bool live = thread_number() < count && column < after;
  const Long end = !live ? 0 : first + length < n ? first + length : n;
  x += block * by_block + column * by_column;
  T carry = live && before && first ? before[(piece - 1) * after + column] : NEUTRAL;
  for (Long j = first + member; j < first + member + length; j += 4 * deep) {
    T values[4];
#pragma unroll
    for (int u = 0; u < 4; ++u) values[u] = j + u * deep < end ? T(x[(j + u * deep) * by_row]) : NEUTRAL;
#pragma unroll
    for (int u = 0; u < 4; ++u) {
      T sum = values[u];
      for (int back = 1; back < deep; back *= 2) {
        const T earlier = __shfl_up_sync(0xffffffffu, sum, back * wide);
        if (member >= back) sum = COMBINE(sum, earlier);
      }
      sum = COMBINE(sum, carry);
      if (sums && j + u * deep < end) sums[(block * n + j + u * deep) * after + column] = sum;
      carry = deep > 1 ? __shfl_sync(0xffffffffu, sum, last) : sum;
    }
  }
  if (totals && live && member == 0) totals[piece * after + column] = carry;
}

// The product of two partial products: 0 if one is 0, even if the other has overflowed.
DEVICE T joined(T a, T b) { return (isinf(a) && b == 0) || (isinf(b) && a == 0) ? T(0) : a * b; }

// Running products along rows of n, each shared by `members` threads, a power of two up to 32.
// Given them as y, and dy, it gives the gradient instead: y[t - 1] * h[t], where
// h[t] = x[t + 1] * h[t + 1] + dy[t].
extern "C" __global__ void running_products(const Long count, const T* x, const T* y, const T* dy,
                                            T* out, const Long n, const Long members) {
  const int deep = int(members), member = threadIdx.x & deep - 1, last = threadIdx.x % 32 | deep - 1;
  const Long start = (thread_number() >> __popc(deep - 1)) * n;
  // A stretch is the map h -> a * h + b. Forwards, b only says whether all factors are finite.
  T a_before = 1, b_before = 0;
  for (Long j = member; j < n + member; j += deep) {
    const bool live = thread_number() < count && j < n;
    const Long at = start + (dy ? n - 1 - j : j);
    T a = !live || (dy && !j) ? T(1) : x[dy ? at + 1 : at], b = live && dy ? dy[at] : a - a;
    const auto follow = [&](T a_earlier, T b_earlier) {
      b += dy ? joined(a, b_earlier) : b_earlier;
      a = joined(a, a_earlier);
    };
    for (int back = 1; back < deep; back *= 2) {
      const T a_earlier = __shfl_up_sync(0xffffffffu, a, back);
      const T b_earlier = __shfl_up_sync(0xffffffffu, b, back);
      if (member >= back) follow(a_earlier, b_earlier);
    }
    follow(a_before, b_before);
    if (live) out[at] = dy ? joined(at > start ? y[at - 1] : T(1), b) : a == 0 && b != b ? b : a;
    a_before = __shfl_sync(0xffffffffu, a, last);
    b_before = __shfl_sync(0xffffffffu, b, last);
  }
}
