// The sums of group norm. A line is one channel of one sample. The first kernel sums each line, and
// the second joins the lines of each group. Their results are laid out as in batch_norm.cu, with a
// column for each line, so that the elementwise halves are those of batch norm.

struct Sums {
  T plain, product;
};

#ifdef APART
#include "lines.cuh"

// `partial` gets, for each line and share, the sums of r0 and of r0 times x less the line's centre.
// Going forward r0 is that distance itself; the centres are written. Going back it is dy, r1 is x,
// and the centres are the means.
extern "C" __global__ void __launch_bounds__(LINE_THREADS)
    line_sums(LINE_PARAMETERS, T* centres, Sums* __restrict__ partial OUTPUTS PARAMETERS) {
  const Line line(blockIdx.x, LINE_ARGUMENTS);
  T centre[K], plain[K] = {}, product[K] = {};
#ifdef BACKWARD
  EACH_LINE(s) centre[s] = centres[line.number + s];
#else
  T three[3][K];
#pragma unroll
  for (int j = 0; j < 3; ++j) {
    const Index pack = (line.packs - 1) * j / 2, i = line.index(pack), c = line.column(pack);
    EVALUATE(i, c);
    EACH_LINE(s) three[j][s] = r0[s];
  }
  EACH_LINE(s) centre[s] = typical(three[0][s], three[1][s], three[2][s]);
  if (line.leads() && blockIdx.y == 0) EACH_LINE(s) centres[line.number + s] = centre[s];
#endif

  EACH_TRIP(j) EACH_PACK(u) {
    READ_PACK(j, u);
    STORE(i);
    LANES(k) {
#ifdef BACKWARD
      const T distance = r1[k] - centre[k % K], term = inside ? r0[k] : T(0);
#else
      const T distance = r0[k] - centre[k % K], term = inside ? distance : T(0);
#endif
      plain[k % K] += term;
      product[k % K] += term * distance;
    }
  }
  EACH_LINE(s) {
    const Sums sums = {line.join(plain[s], Plus()), line.join(product[s], Plus())};
    if (line.leads()) partial[(line.number + s) * gridDim.y + blockIdx.y] = sums;
  }
}

#else
// Block g has the `size` lines of group g. `pitch` is the distance between rows of results.
#define GROUP_PARAMETERS                                                                 \
  const Sums *__restrict__ partial, const long long shares, const long long length,      \
      const long long size, const long long channels, const long long pitch
#define EACH(j, count) for (long long j = threadIdx.x; j < (count); j += blockDim.x)

#ifndef BACKWARD
// The first row of `saved` holds the centres. w and b may be null.
extern "C" __global__ void group_statistics(GROUP_PARAMETERS, const T* w, const T* b, T* saved,
                                            const double epsilon) {
  const long long first = blockIdx.x * size;
  partial += first * shares, saved += first;
  const T origin = saved[0], count = T(size * length), share = T(length) / T(shares);
  T sum = 0, squares = 0;
  EACH(j, size * shares) sum += partial[j].plain + share * (saved[j / shares] - origin);
  const T offset = block_reduce(sum, Plus()) / count;
  EACH(j, size * shares) {
    const T away = saved[j / shares] - origin - offset;
    squares += partial[j].product + away * (2 * partial[j].plain + share * away);
  }
  const T variance = maximum(block_reduce(squares, Plus()) / count, T(0));
  const T inverse = T(1) / sqrt(variance + T(epsilon));
  __syncthreads();
  EACH(j, size) {
    const long long channel = (first + j) % channels;
    saved[j] = origin + offset;
    saved[pitch + j] = inverse;
    saved[2 * pitch + j] = w ? w[channel] * inverse : inverse;
    saved[3 * pitch + j] = b ? b[channel] : T(0);
  }
}

#else
// After the blocks of the groups come those of the channels, which write dw and db.
extern "C" __global__ void group_gradients(GROUP_PARAMETERS, const long long samples,
                                           const T* saved, T* out) {
  const long long channel = blockIdx.x - samples * channels / size, first = blockIdx.x * size;
  const T *inverse = saved + pitch, *scale = saved + 2 * pitch;
  T plain = 0, product = 0;
  EACH(j, (channel < 0 ? size : samples) * shares) {
    const long long line = channel < 0 ? first + j / shares : j / shares * channels + channel;
    const Sums sums = partial[line * shares + j % shares];
    plain += sums.plain * (channel < 0 ? scale[line] : T(1));
    product += sums.product * (channel < 0 ? scale[line] : inverse[line]);
  }
  plain = block_reduce(plain, Plus());
  product = block_reduce(product, Plus());
  if (channel < 0) EACH(j, size) {
    out[2 * pitch + first + j] = -product * inverse[first] * inverse[first] / T(size * length);
    out[3 * pitch + first + j] = -plain / T(size * length);
  }
  if (channel >= 0 && threadIdx.x == 0) out[channel] = product, out[pitch + channel] = plain;
}
#endif
#endif
