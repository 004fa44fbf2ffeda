// Draws one class from each row of logits, of type STORED, with one block for each row. Nothing is
// sorted: the cuts of top-k and top-p are found by bisection over the logits' bits, as floats.

constexpr int THREADS = 1024, KEPT = 4;

// Whole numbers in the order of the floats.
DEVICE unsigned rank_of(float x) {
  const unsigned bits = __float_as_uint(x + 0.0f);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

// The highest rank from which upwards the logits' measures add up to `wanted`. `best` has the
// largest of this thread's logits, falling. Most cuts leave so few that those settle each bit.
template <class Measure>
DEVICE unsigned cut(const STORED* logits, int classes, const float (&best)[KEPT], float wanted,
                    Measure measure) {
  unsigned found = 0;
  for (unsigned bit = 0x80000000u; bit; bit >>= 1) {
    const auto share = [&](float x) { return rank_of(x) >= (found | bit) ? measure(x) : 0.0f; };
    float sum = 0;
#pragma unroll
    for (int k = 0; k < KEPT; ++k) sum += share(best[k]);
    if (block_reduce(sum, Plus()) < wanted) {
      if (share(best[KEPT - 1]) > 0) {
        sum = 0;
#pragma unroll 8
        for (int i = threadIdx.x; i < classes; i += THREADS) sum += share(float(logits[i]));
      }
      if (block_reduce(sum, Plus()) < wanted) continue;
    }
    found |= bit;
  }
  return found;
}

// `uniform` has a number from 0 to 1 for each row, which picks by the running sum of the weights.
extern "C" __global__ void __launch_bounds__(THREADS)
    sample(const STORED* logits, const float* uniform, long long* chosen, const long long count,
           const double temperature, const long long top_k, const double top_p,
           const double min_p) {
  __shared__ float sums[THREADS];
  const int classes = int(count);
  logits += blockIdx.x * count;
  float best[KEPT];
#pragma unroll
  for (int k = 0; k < KEPT; ++k) best[k] = -T_INFINITY;
#pragma unroll 8
  for (int i = threadIdx.x; i < classes; i += THREADS) {
    float x = float(logits[i]);
#pragma unroll
    for (int k = 0; k < KEPT; ++k) {
      const float lower = fminf(best[k], x);
      best[k] = maximum(T(best[k]), T(x));
      x = lower;
    }
  }
  const float top = block_reduce(best[0], Larger());

  const float sharpness = float(1 / temperature);
  unsigned least = 0;
  float lightest = 0;
  const auto weight = [&](float x) {
    const float w = x == top ? 1.0f : expf((x - top) * sharpness);
    return rank_of(x) >= least && w >= lightest ? w : 0.0f;
  };
  if (top_k < count) least = cut(logits, classes, best, float(top_k), [](float) { return 1.0f; });
  if (top_p < 1) {
    float sum = 0;
    for (int i = threadIdx.x; i < classes; i += THREADS) sum += weight(float(logits[i]));
    const float wanted = float(top_p) * block_reduce(sum, Plus());
    least = max(least, cut(logits, classes, best, wanted, weight));
  }
  lightest = float(min_p);

  // Each thread sums a run of classes; then one finds the run, and the class in it.
  const int run = (classes + THREADS - 1) / THREADS;
  const auto in_run = [&](int thread, int i) {
    return thread * run + i < classes ? weight(float(logits[thread * run + i])) : 0.0f;
  };
  float own = 0;
  for (int i = 0; i < run; ++i) own += in_run(threadIdx.x, i);
  sums[threadIdx.x] = own;
  float left = uniform[blockIdx.x] * block_reduce(own, Plus());
  if (threadIdx.x) return;
  // Should rounding carry it past the end, this gives the last item that has a weight.
  const auto find = [&](int items, auto weight_of) {
    int last = 0;
    for (int i = 0; i < items; ++i) {
      const float w = weight_of(i);
      if (w > 0) last = i;
      if (w > 0 && left < w) break;
      left -= w;
    }
    return last;
  };
  const int thread = find(THREADS, [&](int i) { return sums[i]; });
  chosen[blockIdx.x] = thread * run + find(run, [&](int i) { return in_run(thread, i); });
}
