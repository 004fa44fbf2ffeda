// Reading and adding values at stored places of channels-last images, and finding such places.
//
// An image is (groups, pixels, channels). Values and their places are (groups, count, channels).
// A place, of type Id, is a pixel of its own group and channel; -1 stands for none.

#define PLACE_PARAMETERS \
  const Id *places, const long long groups, const long long count, const long long pixels, \
      const long long channels, long long *fault

extern "C" __global__ void pick(const T* image, T* values, PLACE_PARAMETERS) {
  const long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  if (i >= groups * count * channels) return;
  const long long place = places[i], start = i / channels / count * pixels;
  values[i] = place == -1
                  ? T(0)
                  : image[(start + checked_index(place, pixels, fault)) * channels + i % channels];
}

// The gridDim.y threads of one group and channel share its values. A single one adds in order.
extern "C" __global__ void place(T* image, const T* values, PLACE_PARAMETERS) {
  const long long plane = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  const long long group = plane / channels, c = plane % channels;
  if (group >= groups) return;
  for (long long j = blockIdx.y; j < count; j += gridDim.y) {
    const long long i = (group * count + j) * channels + c, place = places[i];
    if (place == -1) continue;
    atomicAdd(image + (group * pixels + checked_index(place, pixels, fault)) * channels + c,
              values[i]);
  }
}

// The pixels from `from` up to `to` that make bin j of a region's side.
DEVICE void bin(double low, double high, double scale, long long j, long long bins, long long size,
                long long& from, long long& to) {
  const long long start = rint(fmin(fmax(low * scale, -1e9), 1e9));
  const long long end = rint(fmin(fmax(high * scale, -1e9), 1e9));
  const long long extent = max(end - start + 1, 1ll);
  from = max(start + j * extent / bins, 0ll);
  to = min(start + ((j + 1) * extent + bins - 1) / bins, size);
}

// Where each bin's maximum lies, with the whole batch as one group.
extern "C" __global__ void region_maxima(const T* image, const double* regions, long long* places,
                                         const long long total, const long long samples,
                                         const long long channels, const long long height,
                                         const long long width, const long long rows,
                                         const long long columns, const double scale,
                                         long long* fault) {
  const long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  if (i >= total) return;
  const long long c = i % channels, j = i / channels;
  const double* region = regions + j / (rows * columns) * 5;
  const long long given = region[0];
  const long long sample = checked_index(given, samples, fault);
  long long top, bottom, left, right, winner = -1;
  bin(region[2], region[4], scale, j / columns % rows, rows, height, top, bottom);
  bin(region[1], region[3], scale, j % columns, columns, width, left, right);
  T best = 0;
  for (long long h = top; h < bottom; ++h)
    for (long long w = left; w < right; ++w) {
      const long long pixel = (sample * height + h) * width + w;
      const T value = image[pixel * channels + c];
      if (winner < 0 || value > best || (value != value && best == best))
        best = value, winner = pixel;
    }
  places[i] = winner;
}
