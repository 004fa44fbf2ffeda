// A banded matrix applied along each of the RANK spatial axes of an image; the result is
// channels-last, and stored as S. BANDS lists the fields of each axis, which BAND_PARAMETERS declares.

// Row j has `width` weights, for the positions from first[j]. A zero weight reads nothing.
struct Band {
  const long long* first;
  const T* weights;
  long long width, length, rows;
};

// Visits each pixel that reaches the result's pixel `at`, with its number and its weight.
template <int AXIS, class Visit>
DEVICE void walk(const Band (&bands)[RANK], const unsigned (&at)[RANK], Index pixel, T weight,
                 Visit visit) {
  if constexpr (AXIS == RANK) {
    visit(pixel, weight);
  } else {
    const Band& band = bands[AXIS];
    const int width = band.width;
    pixel = pixel * Index(band.length) + Index(band.first[at[AXIS]]);
    for (int t = 0; t < width; ++t) {
      const T own = band.weights[at[AXIS] * width + t];
      if (own != 0) walk<AXIS + 1>(bands, at, pixel + t, weight * own, visit);
    }
  }
}

extern "C" __global__ void __launch_bounds__(256)
    resample(S* __restrict__ y, const long long packs,
             const long long channels BAND_PARAMETERS OUTPUTS PARAMETERS) {
  const Band bands[RANK] = {BANDS};
  const Offset pack = Offset(blockIdx.x) * blockDim.x + threadIdx.x;
  if (pack >= Offset(packs)) return;
  const Index c = pack % Offset(channels / V) * V;
  Offset rest = pack / Offset(channels / V);
  unsigned at[RANK];
#pragma unroll
  for (int axis = RANK - 1; axis >= 0; --axis) {
    at[axis] = rest % Offset(bands[axis].rows);
    rest /= Offset(bands[axis].rows);
  }
  T sum[V] = {};
  walk<0>(bands, at, Index(rest), T(1), [&](Index pixel, T weight) {
    const Index i = pixel * Index(channels) + c;
    EVALUATE(i, c);
    LANES(k) sum[k] += weight * r0[k];
  });
  store(y + size_t(pack) * V, sum);
}
