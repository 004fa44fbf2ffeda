// The three passes of a depthwise convolution of channels-last images, stored as S.
//
// A thread keeps the kernels of V channels in registers, or their gradients, and takes one tile of
// pixels after another. A tile lies in the result, or in dy for the gradient of w. Each pixel that
// it meets in the other image is read once. The pixels of a tile lie one dilation apart, so with a
// stride above 1 the dilation must be 1. ROWS and COLUMNS each list kernel, stride and tile.
//
// With DEEP, the images and the kernel have a first axis of planes, which are taken one by one. The
// kernel is then read again for each tile, so it lies channels-last like the images.

enum Pass { y, x, w };
#define EACH(j, count) _Pragma("unroll") for (int j = 0; j < (count); ++j)

template <int KERNEL_, int STRIDE, int TILE_>
struct Axis {
  static constexpr int KERNEL = KERNEL_, TILE = TILE_, BACK = (KERNEL - 1) / STRIDE;
  static constexpr int MET = PASS == x ? TILE / STRIDE + BACK : (TILE - 1) * STRIDE + KERNEL;
  int held, met;  // The lengths of the tiled image and of the other.
  int padding, dilation, tiles;

  // Where a tile starts in each image. Tiles of x start at a multiple of the stride in padded x.
  DEVICE void locate(int tile, int& first_held, int& first_met) const {
    const int first = tile / dilation * TILE * dilation + tile % dilation;
    first_held = PASS == x ? first - padding % STRIDE : first;
    first_met = PASS == x ? first / STRIDE + padding / STRIDE - BACK * dilation
                          : first * STRIDE - padding;
  }

  // The kernel's element between two pixels, or -1.
  static DEVICE constexpr int tap(int held, int met) {
    const int tap = PASS == x ? held - (met - BACK) * STRIDE : met - held * STRIDE;
    return tap >= 0 && tap < KERNEL ? tap : -1;
  }
};

typedef Axis<ROWS> Rows;
typedef Axis<COLUMNS> Columns;
constexpr int TAPS = Rows::KERNEL * Columns::KERNEL;

struct Planes {
  int held, met, padding, dilation, stride, kernel;

  // The plane of the other image that one of the tiled image meets, or -1. Both count all samples.
  DEVICE int partner(int plane, int tap) const {
    const int sample = plane / held, at = plane - sample * held, shift = tap * dilation - padding;
    const int other = PASS == x ? (at - shift) / stride : at * stride + shift;
    const bool is_whole = PASS != x || other * stride == at - shift;
    return is_whole && unsigned(other) < unsigned(met) ? sample * met + other : -1;
  }
};

#define AXIS_PARAMETERS(a)                                                     \
  const long long held##a, const long long met##a, const long long padding##a, \
      const long long dilation##a, const long long last##a
#define AXIS(a) int(held##a), int(met##a), int(padding##a), int(dilation##a), int(last##a)

// `image` is x or dy, and `other` is w or dy. `workers` threads share each channel. For the gradient
// of w each of them writes its own sums for plane blockIdx.y to `shares`, and `result` is null.
extern "C" __global__ void __launch_bounds__(128)
    depthwise(const S* __restrict__ image, const S* __restrict__ other, S* __restrict__ result,
              T* __restrict__ shares, const long long samples, const long long depth,
              const long long workers, AXIS_PARAMETERS(0), AXIS_PARAMETERS(1), AXIS_PARAMETERS(2),
              const long long kernel_planes) {
  const Planes planes = {AXIS(0), int(kernel_planes)};
  const Rows rows = {AXIS(1)};
  const Columns columns = {AXIS(2)};
  const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
  const int channels = depth, channel = thread % (channels / V) * V;
  const int worker = thread / (channels / V);
  const int tiles = int(samples) * planes.held * rows.tiles * columns.tiles;
  if (worker >= workers) return;

  T kernel[TAPS][V] = {};  // In the order of memory.
  const auto place = [&](int tap, int j) {
    return DEEP ? (tap * TAPS + j) * channels + channel : channel * TAPS + j * V;
  };
  if (PASS != w && !DEEP) EACH(j, TAPS) load(other + place(0, j), kernel[j]);

  for (unsigned number = worker; number < tiles; number += unsigned(workers)) {
    const int line = number / columns.tiles, plane = line / rows.tiles;
    int top, left, top_met, left_met;
    rows.locate(line % rows.tiles, top, top_met);
    columns.locate(number % columns.tiles, left, left_met);
    // Whether a pixel lies in an image of these lengths, and where.
    const auto find = [&](int plane, int height, int width, int row, int column, unsigned& offset) {
      offset = ((unsigned(plane) * height + row) * width + column) * channels + channel;
      return (unsigned(row) < unsigned(height)) & (unsigned(column) < unsigned(width));
    };
    const auto find_held = [&](int i, int j, unsigned& offset) {
      return find(plane, rows.held, columns.held, top + i * rows.dilation,
                  left + j * columns.dilation, offset);
    };

    T tile[Rows::TILE][Columns::TILE][V] = {};
    unsigned offset;
    if (PASS == w) EACH(i, Rows::TILE) EACH(j, Columns::TILE) {
      const bool inside = find_held(i, j, offset);
      load(other + offset, tile[i][j], inside);
    }
    for (int tap = 0; tap < (DEEP && PASS != w ? planes.kernel : 1); ++tap) {
      const int met = DEEP ? planes.partner(plane, tap + blockIdx.y) : plane;
      if (DEEP && met < 0) continue;
      if (DEEP && PASS != w) EACH(j, TAPS) load(other + place(tap, j), kernel[j]);
      EACH(r, Rows::MET) EACH(c, Columns::MET) {
        T pixel[V];
        const bool inside = find(met, rows.met, columns.met, top_met + r * rows.dilation,
                                 left_met + c * columns.dilation, offset);
        load(image + offset, pixel, inside);
        EACH(i, Rows::TILE) EACH(j, Columns::TILE) {
          const int down = Rows::tap(i, r), across = Columns::tap(j, c);
          if (down >= 0 && across >= 0) LANES(k) {
            const int number = down * Columns::KERNEL + across;
            const int element = DEEP ? number * V + k : k * TAPS + number;
            T& weight = kernel[element / V][element % V];
            if (PASS == w) weight += pixel[k] * tile[i][j][k];
            if (PASS != w) tile[i][j][k] += pixel[k] * weight;
          }
        }
      }
    }
    if (PASS != w) EACH(i, Rows::TILE) EACH(j, Columns::TILE) {
      if (find_held(i, j, offset)) store(result + offset, tile[i][j]);
    }
  }
  if (PASS == w) EACH(j, TAPS)
    store(shares + size_t(worker) * gridDim.y * TAPS * channels + place(blockIdx.y, j), kernel[j]);
}
