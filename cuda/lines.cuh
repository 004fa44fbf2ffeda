// Walking the lines along the middle axis of (outer, length, inner); `lines.plan` sizes the launch.
//
// A team of threads shares each line, and blocks that differ in y share it further. With APART,
// inner is above 1 and a thread's V elements belong to V neighbouring lines; else to one.

#define LINE_THREADS 512
#define LINE_PARAMETERS                                                 \
  const long long lines, const long long length, const long long inner, \
      const long long across_bits, const long long team_bits
#define LINE_ARGUMENTS lines, length, inner, across_bits, team_bits

constexpr int K = APART ? V : 1;        // Lines for each thread.
constexpr int U = V == 1 ? 8 : 16 / V;  // Packs of V elements that it loads at once.
#define EACH_LINE(s) _Pragma("unroll") for (int s = 0; s < K; ++s)
#define EACH_PACK(u) _Pragma("unroll") for (int u = 0; u < U; ++u)
#define EACH_TRIP(j) for (Index j = line.first; j < line.packs; j += U * line.step)

// Evaluates pack u of trip j, and says whether it is `inside` the line. Past the end it reads
// something valid: without a branch between them, all the loads of a trip are in flight together.
#define READ_PACK(j, u)                                      \
  const bool inside = j + u * line.step < line.packs;        \
  const Index pack = inside ? j + u * line.step : 0;         \
  const Index i = line.index(pack), c = line.column(pack);   \
  EVALUATE(i, c)

struct Line {
  Index number;              // Of the first of the K lines, counted along (outer, inner).
  Index packs, first, step;  // How many the line has, and which are this thread's.
  int member, team;
  bool exists;  // If not, the thread walks another line, to keep in step, and writes nothing.

  DEVICE Line(unsigned block, LINE_PARAMETERS) {
    across = 1 << across_bits, team = 1 << team_bits;
    member = threadIdx.x >> across_bits & (team - 1);
    const Index teams = Index(block) * (blockDim.x >> team_bits);
    number = teams + (threadIdx.x >> (across_bits + team_bits) << across_bits);
    number = (number + (threadIdx.x & (across - 1))) * K;
    exists = number < Index(lines);
    if (!exists) number = 0;
    packs = Index(length) / (APART ? 1 : V);
    first = blockIdx.y * team + member, step = gridDim.y * team;
    stride = APART ? Index(inner) : V;
    left = APART ? number % Index(inner) : 0;
    start = (number - left) * Index(length) + left;
  }

  DEVICE Index index(Index pack) const { return start + pack * stride; }
  DEVICE Index column(Index pack) const { return APART ? left : pack * V; }
  DEVICE bool leads() const { return exists && member == 0; }

  // Combines one value from each member, for all of them. The whole block must call it.
  template <class Combine>
  DEVICE T join(T x, Combine combine) const {
    const int span = across * team;
    for (int apart = min(span, 32) / 2; apart >= across; apart /= 2)
      x = combine(x, __shfl_xor_sync(0xffffffffu, x, apart));
    if (span <= 32) return x;
    __shared__ T threads[LINE_THREADS];
    __syncthreads();
    threads[threadIdx.x] = x;
    __syncthreads();
    const T* lane = threads + (threadIdx.x & -span) + threadIdx.x % 32;
    x = lane[0];
    for (int warp = 32; warp < span; warp += 32) x = combine(x, lane[warp]);
    return x;
  }

 private:
  Index start, stride, left;
  int across;  // Neighbouring threads that have different lines.
};
