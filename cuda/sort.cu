// A stable merge sort of dense lines of n elements of type S. A thread holds V keys, an odd number,
// so that neighbouring threads meet different banks of shared memory.

#define THREADS 256
#define SIGN (Bits(1) << 8 * sizeof(T) - 1)

unsigned bits_like(float);
unsigned long long bits_like(double);
typedef decltype(bits_like(T())) Bits;

// Whole numbers in NumPy's order, with NaN last. Comparing floats would take tiny ones for 0.
DEVICE Bits rank_of(T x) {
  Bits bits;
  memcpy(&bits, &x, sizeof x);
  return x != x ? ~Bits(0) : bits > SIGN ? ~bits : bits | SIGN;
}

DEVICE T value_of(Bits rank) {
  const Bits bits = rank & SIGN ? rank ^ SIGN : ~rank;
  T x;
  memcpy(&x, &bits, sizeof x);
  return x;
}

// The place in the line breaks ties, so no two keys are equal.
struct alignas(2 * sizeof(T)) Key {
  Bits place, rank;
};
#define LAST (Key{~Bits(0), ~Bits(0)})

DEVICE bool operator<(Key a, Key b) {
  typedef unsigned long long Wide;
  if constexpr (sizeof(T) == 4) return (Wide(a.rank) << 32 | a.place) < (Wide(b.rank) << 32 | b.place);
  return a.rank < b.rank || (a.rank == b.rank && a.place < b.place);
}

// Batcher's merge exchange, which unrolls into a network over registers.
DEVICE void sort_own(Key (&mine)[V]) {
#pragma unroll
  for (int level = 0; level < 5; ++level)
#pragma unroll
    for (int step = 0; step < 5; ++step)
      LANES(i) {
        const int run = 1 << level, gap = run >> step, j = i + gap;
        if (!gap || j >= V || i / (2 * run) != j / (2 * run) || (i / gap & 1) != (step > 0)) continue;
        const Key a = mine[i], b = mine[j];
        const bool swaps = b < a;
        mine[i] = swaps ? b : a, mine[j] = swaps ? a : b;
      }
}

// V keys of the merger of keys[a, middle) and keys[middle, end), from its `skip`-th on.
DEVICE void merge(const Key* keys, int a, int middle, int end, int skip, Key (&mine)[V]) {
  int low = max(0, skip - (end - middle)), high = min(skip, middle - a);
  while (low < high) {
    const int i = (low + high) / 2;
    if (keys[a + i] < keys[middle + skip - 1 - i])
      low = i + 1;
    else
      high = i;
  }
  int b = middle + skip - low;
  a += low;
  Key left = a < middle ? keys[a] : LAST, right = b < end ? keys[b] : LAST;
  LANES(k) {
    const bool from_left = left < right;
    mine[k] = from_left ? left : right;
    a += from_left, b += !from_left;
    const int at = from_left ? a : b;
    const Key next = at < (from_left ? middle : end) ? keys[at] : LAST;
    left = from_left ? next : left, right = from_left ? right : next;
  }
}

DEVICE void publish(Key* keys, int first, int end, const Key (&mine)[V]) {
  __syncthreads();
  LANES(k) if (first + k < end) keys[first + k] = mine[k];
  __syncthreads();
}

// With `runs` the keys go there, to be merged further. The last pass gives the ids and, if they are
// wanted, the values.
#define RESULTS const S *x, Key *runs, Long *ids, S *values

DEVICE void emit(const Key* keys, Long start, int total, Long n, RESULTS) {
  for (int i = threadIdx.x; i < total; i += blockDim.x) {
    const Key key = keys[i];
    const Long at = start + i;
    if (runs) {
      runs[at] = key;
      continue;
    }
    ids[at] = key.place;
    if (values) {  // A rank does not tell -0 from 0.
      const bool may_be_negative_zero = key.rank == SIGN;
      values[at] = may_be_negative_zero ? x[at / n * n + key.place] : S(value_of(key.rank));
    }
  }
}

// Sorts pieces of team * V elements, `pieces` to a line. A block takes one of them, or else
// `together` whole lines.
extern "C" __global__ void __launch_bounds__(THREADS)
    sort_pieces(const Long lines, const Long n, const Long team, const Long pieces,
                const Long together, RESULTS) {
  __shared__ Key keys[THREADS * V];
  const Long line = blockIdx.x / unsigned(pieces) * together;
  const Long first = blockIdx.x % unsigned(pieces) * team * V, start = line * n + first;
  const int length = int(min(n - first, team * V)), total = int(min(together, lines - line)) * length;
  Key mine[V];
  LANES(k) {
    const int i = threadIdx.x + k * blockDim.x;
    mine[k].rank = rank_of(i < total ? T(x[start + i]) : T(0));
  }
  LANES(k) keys[threadIdx.x + k * blockDim.x].rank = mine[k].rank;
  __syncthreads();

  const int member = threadIdx.x % int(team), base = min(int(threadIdx.x) / int(team) * length, total);
  const int size = base < total ? length : 0, own = min(member * V, size);
  LANES(k) mine[k] = own + k < size ? Key{Bits(first + own + k), keys[base + own + k].rank} : LAST;
  sort_own(mine);
  for (int width = 1; width < team; width *= 2) {
    publish(keys + base, own, size, mine);
    const int a = min((member & -2 * width) * V, size), middle = min(a + width * V, size);
    merge(keys + base, a, middle, min(middle + width * V, size), own - a, mine);
  }
  publish(keys + base, own, size, mine);
  emit(keys, start, total, n, x, runs, ids, values);
}

// Merges neighbouring sorted runs of `width`, a multiple of the length of a piece. A block makes one
// piece of the result.
extern "C" __global__ void __launch_bounds__(THREADS)
    merge_runs(const Key* sorted, const Long n, const Long team, const Long pieces, const Long width,
               RESULTS) {
  __shared__ Key keys[THREADS * V];
  __shared__ Long cuts[2];
  const Long line = blockIdx.x / unsigned(pieces), first = blockIdx.x % unsigned(pieces) * team * V;
  const Long pair = first - first % (2 * width), middle = min(pair + width, n);
  const int total = int(min(n - first, team * V));
  const Key *left = sorted + line * n + pair, *right = sorted + line * n + middle;

  // How many keys of the left run come before each end of the piece. A warp tries 32 places at once.
  if (threadIdx.x < 64) {
    const Long skip = first - pair + threadIdx.x / 32 * total;
    Long low = max(Long(0), skip - min(width, n - middle)), high = min(skip, middle - pair);
    while (low < high) {
      const Long step = (high - low + 31) / 32, i = low + threadIdx.x % 32 * step;
      const int earlier = __popc(__ballot_sync(0xffffffffu, i < high && left[i] < right[skip - 1 - i]));
      high = min(high, low + earlier * step);
      if (earlier) low += (earlier - 1) * step + 1;
    }
    if (threadIdx.x % 32 == 0) cuts[threadIdx.x / 32] = low;
  }
  __syncthreads();
  const int from_left = int(cuts[1] - cuts[0]), own = min(int(threadIdx.x) * V, total);
  left += cuts[0], right += first - pair - cuts[0] - from_left;
  Key mine[V];
  LANES(k) {
    const int i = threadIdx.x + k * blockDim.x;
    mine[k] = i < total ? (i < from_left ? left : right)[i] : LAST;
  }
  LANES(k) keys[threadIdx.x + k * blockDim.x] = mine[k];
  __syncthreads();
  merge(keys, 0, from_left, total, own, mine);
  publish(keys, own, total, mine);
  emit(keys, line * n + first, total, n, x, runs, ids, values);
}
