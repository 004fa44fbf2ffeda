// Pooling of channels-last images with RANK spatial axes, and its adjoint.
//
// KERNEL, STRIDE and PADDING list the window's sizes. IMAGE and POOLED list the lengths that
// SIZE_PARAMETERS declares. CLIPPED says whether any window leaves the image. A tap, of type Tap,
// is a row-major position in the window. Results are stored as S, and Offset can index them.

enum Mode { MAX, AVERAGE, SELECT, REPAIR };

#define AXES(a) _Pragma("unroll") for (int a = 0; a < RANK; ++a)
#define AXES_FROM_LAST(a) _Pragma("unroll") for (int a = RANK - 1; a >= 0; --a)
#define WINDOW \
  constexpr int kernel[] = {KERNEL}, stride[] = {STRIDE}, padding[] = {PADDING}; \
  const int image[] = {IMAGE}, pooled[] = {POOLED}

// Finds this thread's sample, position in a grid of these lengths, and first channel.
DEVICE bool locate(Offset samples, const int (&lengths)[RANK], Offset channels, Offset& sample,
                   int (&position)[RANK], Offset& channel) {
  const Offset thread = Offset(blockIdx.x) * blockDim.x + threadIdx.x, packs = channels / V;
  channel = thread % packs * V;
  sample = thread / packs;
  AXES_FROM_LAST(a) {
    position[a] = sample % Offset(lengths[a]);
    sample /= Offset(lengths[a]);
  }
  return sample < samples;
}

#if !ADJOINT

// MAX writes `taps`, and SELECT reads them. The first of equal values wins, and NaN beats all.
// REPAIR finds again only those maxima in y that may be some type's lowest finite number.
extern "C" __global__ void __launch_bounds__(256)
    pool(S* __restrict__ y, Tap* __restrict__ taps, const long long samples,
         const long long channels SIZE_PARAMETERS OUTPUTS PARAMETERS) {
  WINDOW;
  Offset sample, c;
  int start[RANK];
  if (!locate(samples, pooled, channels, sample, start, c)) return;
  const Offset out = (Offset(blockIdx.x) * blockDim.x + threadIdx.x) * V;

  int first = 0;
  AXES(a) {
    start[a] = start[a] * stride[a] - padding[a];
    if (CLIPPED) first = first * kernel[a] + max(-start[a], 0);
  }
  T result[V];
  int winner[V];
  if (MODE == REPAIR) {
    load(y + out, result);
    bool doubtful = false;
    LANES(k) doubtful |= result[k] <= T(-65504);
    if (!doubtful) return;
  }
  constexpr bool LARGEST = MODE == MAX || MODE == REPAIR;
  LANES(k) result[k] = LARGEST ? -T_INFINITY : T(0), winner[k] = first;
  if (MODE == SELECT) load(taps + out, winner);

#pragma unroll(TAPS <= 27 ? TAPS : 4)
  for (int tap = 0; tap < TAPS; ++tap) {
    // A tap in the padding reads the nearest pixel and ignores it, so no load waits on a branch.
    int at[RANK], rest = tap;
    AXES_FROM_LAST(a) at[a] = start[a] + rest % kernel[a], rest /= kernel[a];
    bool inside = true;
    Index i = sample;
    AXES(a) {
      const int nearest = CLIPPED ? min(max(at[a], 0), image[a] - 1) : at[a];
      inside &= nearest == at[a];
      i = i * image[a] + nearest;
    }
    i = i * Index(channels) + c;
    EVALUATE(i, c);
    LANES(k) {
      if (MODE == AVERAGE) result[k] += inside ? r0[k] : T(0);
      if (MODE == SELECT && winner[k] == tap) result[k] = r0[k];
      if (LARGEST && (inside & ((r0[k] > result[k]) | (r0[k] != r0[k]))))
        result[k] = r0[k], winner[k] = tap;
    }
  }
  if (MODE == AVERAGE) LANES(k) result[k] *= T(1) / TAPS;
  store(y + out, result);
  if (MODE == MAX) store(taps + out, winner);
}

#else

struct Share {
  T value[V];
  int winner[V];
};

// A thread fills one cell of the padded image: the CELL pixels from one window's start to the
// next one's. They gather from the same REACH windows, so each is read once and no sum is atomic.
extern "C" __global__ void __launch_bounds__(256)
    unpool(S* __restrict__ dx, const Tap* __restrict__ taps, const long long samples,
           const long long channels SIZE_PARAMETERS OUTPUTS PARAMETERS) {
  WINDOW;
  int cells[RANK], cell[RANK], reach[RANK];
  AXES(a) {
    cells[a] = (image[a] + padding[a] + stride[a] - 1) / stride[a];
    reach[a] = (kernel[a] + stride[a] - 1) / stride[a];
  }
  Offset sample, c;
  if (!locate(samples, cells, channels, sample, cell, c)) return;

  const auto fetch = [&](int window) {
    int at[RANK];
    AXES_FROM_LAST(a) at[a] = cell[a] - window % reach[a], window /= reach[a];
    bool exists = true;
    Index i = sample;
    AXES(a) {
      const int nearest = min(max(at[a], 0), pooled[a] - 1);
      exists &= nearest == at[a];
      i = i * pooled[a] + nearest;
    }
    i = i * Index(channels) + c;
    EVALUATE(i, c);
    Share share = {};
    if (MODE == MAX) load(taps + i, share.winner);
    LANES(k) share.value[k] = exists ? r0[k] : T(0);
    return share;
  };
  constexpr bool HELD = REACH <= 9;
  Share held[HELD ? REACH : 1];
  if (HELD) {
#pragma unroll
    for (int window = 0; window < (HELD ? REACH : 1); ++window) held[window] = fetch(window);
  }

#pragma unroll(CELL <= 9 ? CELL : 1)
  for (int pixel = 0; pixel < CELL; ++pixel) {
    int step[RANK], rest = pixel;
    AXES_FROM_LAST(a) step[a] = rest % stride[a], rest /= stride[a];
    T sum[V] = {};
#pragma unroll(HELD ? REACH : 1)
    for (int window = 0; window < REACH; ++window) {
      int tap = 0, weight = 1, back = window;
      bool covered = true;
      AXES_FROM_LAST(a) {
        const int offset = step[a] + back % reach[a] * stride[a];
        covered &= offset < kernel[a];
        tap += offset * weight;
        weight *= kernel[a];
        back /= reach[a];
      }
      if (!covered) continue;
      const Share share = HELD ? held[HELD ? window : 0] : fetch(window);
      LANES(k) if (MODE == AVERAGE || share.winner[k] == tap) sum[k] += share.value[k];
    }
    if (MODE == AVERAGE) LANES(k) sum[k] *= T(1) / TAPS;

    bool inside = true;
    Offset i = sample;
    AXES(a) {
      const int at = cell[a] * stride[a] + step[a] - padding[a];
      inside &= at >= 0 && at < image[a];
      i = i * image[a] + at;
    }
    if (inside) store(dx + (i * Offset(channels) + c), sum);
  }
}

#endif
