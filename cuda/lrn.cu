// Local response normalisation of channels-last images, over the channels within REACH.
//
// A warp reads 32 consecutive packs of V elements and gets the neighbouring channels by shuffles.
// Its outer HALO threads on each side only supply neighbours. Results are stored as S.

DEVICE float power(float x, float exponent) { return exp2f(exponent * __log2f(x)); }
DEVICE double power(double x, double exponent) { return pow(x, exponent); }
DEVICE float divide(float a, float b) { return __fdividef(a, b); }
DEVICE double divide(double a, double b) { return a / b; }

// The flat index that this thread reads, and whether it also writes there.
DEVICE bool locate(Index count, Index& i) {
  const int lane = threadIdx.x % 32;
  const Index warp = Index(blockIdx.x) * (blockDim.x / 32) + threadIdx.x / 32;
  i = (warp * (32 - 2 * HALO) + lane - HALO) * V;  // Before the start, it wraps past `count`.
  const bool inside = i < count;
  if (!inside) i = 0;
  return inside && lane >= HALO && lane < 32 - HALO;
}

// For each of the channels from c, the sum of `own` over its neighbourhood.
DEVICE void sum_around(const T (&own)[V], int c, int channels, T (&sum)[V]) {
  T row[V + 2 * REACH];
  LANES(k) row[REACH + k] = own[k];
#pragma unroll
  for (int j = 0; j < REACH; ++j) {
    const int away = j / V + 1;
    const T before = __shfl_up_sync(0xffffffffu, own[V - 1 - j % V], away);
    const T after = __shfl_down_sync(0xffffffffu, own[j % V], away);
    row[REACH - 1 - j] = c >= away * V ? before : T(0);
    row[REACH + V + j] = c + away * V < channels ? after : T(0);
  }
  LANES(k) {
    sum[k] = row[k];
#pragma unroll
    for (int j = 1; j <= 2 * REACH; ++j) sum[k] += row[k + j];
  }
}

// r0 is x. With BACKWARD, r1 is dy and the result is dx.
extern "C" __global__ void __launch_bounds__(256)
    lrn(S* __restrict__ out, const long long count, const long long channels, const double bias,
        const double a, const double b OUTPUTS PARAMETERS) {
  Index i;
  const bool writes = locate(count, i);
  const Index c = i % Index(channels);
  EVALUATE(i, c);

  T terms[V], base[V], result[V];
  LANES(k) terms[k] = r0[k] * r0[k];
  sum_around(terms, c, channels, base);
  LANES(k) base[k] = T(bias) + T(a) * base[k];
#if BACKWARD
  T others[V];
  LANES(k) {
    result[k] = r1[k] * power(base[k], T(-b));
    terms[k] = divide(result[k] * r0[k], base[k]);
  }
  sum_around(terms, c, channels, others);
  LANES(k) result[k] -= 2 * T(a) * T(b) * r0[k] * others[k];
#else
  LANES(k) result[k] = r0[k] * power(base[k], T(-b));
#endif
  if (writes) store(out + i, result);
}
