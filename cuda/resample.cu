// A banded matrix applied along the middle axis of (outer, length, inner), stored as S.
// Row j has `width` weights, for the positions from first[j]. A zero weight reads nothing.
extern "C" __global__ void __launch_bounds__(256)
    resample(const S* __restrict__ x, S* __restrict__ y, const long long* __restrict__ first,
             const double* __restrict__ weights, const long long width, const long long count,
             const long long length, const long long rows, const long long inner) {
  const Index i = (Index(blockIdx.x) * blockDim.x + threadIdx.x) * V;
  if (i >= Index(count)) return;
  const Index line = i / Index(inner), j = line % Index(rows);
  x += (line / Index(rows) * length + first[j]) * inner + i % Index(inner);
  T sum[V] = {};
  for (int t = 0; t < width; ++t) {
    const T weight = T(weights[j * width + t]);
    if (weight == 0) continue;
    T value[V];
    load(x + t * inner, value);
    LANES(k) sum[k] += weight * value[k];
  }
  store(y + i, sum);
}
