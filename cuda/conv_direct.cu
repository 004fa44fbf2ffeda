// A convolution whose patches are too short to fill a tensor core, as in a first layer. A block
// puts the patches of THREADS pixels in shared memory. Each thread keeps the weights, or the sums,
// of four of the OUT channels in registers, and walks down the pixels. The sums are float even
// if T is double, as it is for a pending cast from float64.
#include "patches.cuh"

constexpr int LENGTH = TAPS * CHANNELS, FOURS = (LENGTH + 3) / 4;
constexpr int ACROSS = OUT / 4, DOWN = THREADS / ACROSS;

template <class Stored>
struct alignas(4 * sizeof(Stored)) Four {
  Stored lane[4];
};
#define EACH(k, count) _Pragma("unroll") for (int k = 0; k < (count); ++k)

// Odd row lengths spread the rows over the memory banks.
typedef Four<float> Patch[FOURS | 1];
typedef Four<float> Tap[ACROSS | 1];

// Each thread reads one pixel's patch. A macro, because EVALUATE names the kernel's parameters.
#define READ_PATCHES(first)                                           \
  __syncthreads();                                                    \
  if (first + threadIdx.x < Count(pixels)) {                          \
    int place[RANK];                                                  \
    const Count sample = locate(first + threadIdx.x, image.places, place); \
    EACH(j, FOURS) {                                                  \
      Four<float> four;                                               \
      EACH(part, 4) {                                                 \
        Count i;                                                      \
        four.lane[part] = 0;                                          \
        if (find(image, sample, 0, place, 4 * j + part, i)) {         \
          EVALUATE(Index(i), 0);                                      \
          four.lane[part] = float(S(r0[0]));                          \
        }                                                             \
      }                                                               \
      patches[threadIdx.x][j] = four;                                 \
    }                                                                 \
  }                                                                   \
  __syncthreads()

extern "C" __global__ void __launch_bounds__(THREADS)
    forward(const long long pixels, const S* __restrict__ w,
            Four<S>* __restrict__ y IMAGE_PARAMETERS OUTPUTS PARAMETERS) {
  const Image image = {IMAGE};
  __shared__ Patch patches[THREADS];
  __shared__ Tap taps[LENGTH];
  const int column = threadIdx.x % ACROSS, top = threadIdx.x / ACROSS;
  for (int j = threadIdx.x; j < OUT * LENGTH; j += THREADS)
    taps[j % LENGTH][j / LENGTH / 4].lane[j / LENGTH % 4] = float(w[j]);
  __syncthreads();
  Four<float> weights[LENGTH];
  EACH(j, LENGTH) weights[j] = taps[j][column];

  for (Count first = blockIdx.x * THREADS; first < Count(pixels); first += gridDim.x * THREADS) {
    READ_PATCHES(first);
    const int count = top >= DOWN ? 0 : min(Count(THREADS), Count(pixels) - first);
#pragma unroll 2
    for (int row = top; row < count; row += DOWN) {
      float sum[4] = {};
      EACH(j, FOURS) {
        const Four<float> x = patches[row][j];
        EACH(part, 4) if (4 * j + part < LENGTH)
          EACH(k, 4) sum[k] += x.lane[part] * weights[4 * j + part].lane[k];
      }
      Four<S> out;
      EACH(k, 4) out.lane[k] = S(sum[k]);
      y[(first + row) * ACROSS + column] = out;
    }
  }
}

// Each block writes the share of w's gradient that comes from its pixels.
extern "C" __global__ void __launch_bounds__(THREADS)
    filter_gradient(const long long pixels, const Four<S>* __restrict__ dy,
                    float* __restrict__ shares IMAGE_PARAMETERS OUTPUTS PARAMETERS) {
  const Image image = {IMAGE};
  __shared__ Patch patches[THREADS];
  __shared__ Tap taps[LENGTH];
  const int column = threadIdx.x % ACROSS, top = threadIdx.x / ACROSS;
  Four<float> sums[LENGTH] = {};

  for (Count first = blockIdx.x * THREADS; first < Count(pixels); first += gridDim.x * THREADS) {
    READ_PATCHES(first);
    const int count = top >= DOWN ? 0 : min(Count(THREADS), Count(pixels) - first);
#pragma unroll 4
    for (int row = top; row < count; row += DOWN) {
      const Four<S> given = dy[(first + row) * ACROSS + column];
      float gradient[4];
      EACH(k, 4) gradient[k] = float(given.lane[k]);
      EACH(j, FOURS) {
        const Four<float> x = patches[row][j];
        EACH(part, 4) if (4 * j + part < LENGTH)
          EACH(k, 4) sums[4 * j + part].lane[k] += x.lane[part] * gradient[k];
      }
    }
  }

#pragma unroll 1
  for (int turn = 0; turn < DOWN; ++turn) {
    if (top == turn) EACH(j, LENGTH) {
      Four<float> sum = sums[j];
      if (turn) {
        const Four<float> before = taps[j][column];
        EACH(k, 4) sum.lane[k] += before.lane[k];
      }
      taps[j][column] = sum;
    }
    __syncthreads();
  }
  for (int j = threadIdx.x; j < OUT * LENGTH; j += THREADS)
    shares[blockIdx.x * OUT * LENGTH + j] = taps[j % LENGTH][j / LENGTH / 4].lane[j / LENGTH % 4];
}
