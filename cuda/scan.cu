// Running totals of a KIND along the middle axis of a (before, n, after) array of type S.

enum { SUM, MAXIMUM, LOG_SUM, PRODUCT, RECURRENCE };
constexpr int PARTS = KIND >= PRODUCT ? 2 : 1;

// What a run of neighbouring steps comes to. For a product, a and b are those of a Scaled.
// In a recurrence, the run takes h to a * h + b.
struct Run {
  T a, b;

  DEVICE static Run empty() {
    return {KIND == SUM ? T(0) : KIND < PRODUCT ? -T_INFINITY : T(1), 0};
  }
  DEVICE static Run load(const T* runs, Long i) {
    return {runs[i * PARTS], PARTS > 1 ? runs[i * PARTS + 1] : T(0)};
  }
  DEVICE void store(T* runs, Long i) const {
    runs[i * PARTS] = a;
    if (PARTS > 1) runs[i * PARTS + 1] = b;
  }

  DEVICE static Run of(Scaled product) { return {T(product.fraction), T(product.exponent)}; }
  // The product of two partial products: 0 if one is 0, even if the other has overflowed.
  DEVICE static T joined(T x, T y) {
    return (isinf(x) && y == 0) || (isinf(y) && x == 0) ? T(0) : x * y;
  }
  DEVICE Run after(Run earlier) const {
    if (KIND == LOG_SUM)
      return {maximum(a, earlier.a) + log1p(exp(a == earlier.a ? T(0) : -fabs(a - earlier.a))), 0};
    if (PARTS == 1) return {KIND == SUM ? a + earlier.a : maximum(a, earlier.a), 0};
    if (KIND == PRODUCT) return of({a * earlier.a, b + earlier.b});
    return {joined(a, earlier.a), b + joined(a, earlier.b)};
  }
  DEVICE T total() const {
    if (KIND == PRODUCT) return Scaled(a, b).value();
    return KIND == RECURRENCE ? b : a;
  }

  DEVICE Run of_lane(int lane) const {
    return {__shfl_sync(0xffffffffu, a, lane), PARTS > 1 ? __shfl_sync(0xffffffffu, b, lane) : b};
  }
};

// Scans stretches of `length`, each from the run in `before` of the stretches before it. Without
// `results` it only writes the stretches' `totals`. With OF_RUNS, x and the results are such runs.
// A recurrence is h[j] = x[j - 1] * h[j - 1] + terms[j]. In a warp, `across` neighbours take
// neighbouring columns and `members` such sets take neighbouring steps; both are powers of two.
extern "C" __global__ void scan(const Long count, const S* x, const Long by_block,
                                const Long by_row, const Long by_column, const T* terms,
                                const Long n, const Long after, const Long length,
                                const Long across, const Long members, const T* before, T* results,
                                T* totals) {
  const int wide = int(across), deep = int(members), lane = threadIdx.x % 32;
  const int member = lane / wide % deep, last = lane + (deep - 1 - member) * wide;
  const Long tiles = (after + across - 1) / across, stretches = (n + length - 1) / length;
  const Long thread = Long(blockIdx.x) * blockDim.x + threadIdx.x;
  const Long team = thread >> __popc(wide * deep - 1), piece = team / tiles;
  const Long column = (team - piece * tiles) * wide + (lane & wide - 1);
  const Long block = piece / stretches, first = (piece - block * stretches) * length;
  const bool live = thread < count && column < after;
  const Long end = !live ? 0 : first + length < n ? first + length : n;
  const auto place = [&](Long j) { return (block * n + j) * after + column; };
  x += block * by_block + column * by_column;
  const auto step = [&](Long j) -> Run {
    if (OF_RUNS) return Run::load((const T*)(x + j * by_row), 0);
    if (KIND == RECURRENCE) return {j ? T(x[(j - 1) * by_row]) : T(1), terms[place(j)]};
    const T value = T(x[j * by_row]);
    return KIND == PRODUCT ? Run::of(value) : Run{value, 0};
  };

  Run carry = Run::empty();
  if (live && before && first) carry = Run::load(before, (piece - 1) * after + column);
  for (Long j = first + member; j < first + member + length; j += 4 * deep) {
    Run steps[4];
#pragma unroll
    for (int u = 0; u < 4; ++u) steps[u] = j + u * deep < end ? step(j + u * deep) : Run::empty();
#pragma unroll
    for (int u = 0; u < 4; ++u) {
      Run run = steps[u];
      for (int back = 1; back < deep; back *= 2) {
        const Run earlier = run.of_lane(lane - back * wide & 31);
        if (member >= back) run = run.after(earlier);
      }
      run = run.after(carry);
      if (results && j + u * deep < end) {
        if (OF_RUNS) run.store(results, place(j + u * deep));
        else results[place(j + u * deep)] = run.total();
      }
      carry = deep > 1 ? run.of_lane(last) : run;
    }
  }
  if (totals && live && member == 0) carry.store(totals, piece * after + column);
}
