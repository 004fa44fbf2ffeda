// What every kernel starts with. The host defines T, the type to compute in, and V, the number of
// neighbouring elements that a thread handles at once.

#define DEVICE __device__ __forceinline__
#define LANES(k) _Pragma("unroll") for (int k = 0; k < V; ++k)
#define T_INFINITY T(__uint_as_float(0x7f800000u))
#define T_NAN T(__uint_as_float(0x7fffffffu))

typedef long long Long;

// The 16-bit types only store. They stand in for NVIDIA's headers, which take long to compile.
struct Half {
  unsigned short bits;
  Half() = default;
  DEVICE explicit Half(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  DEVICE operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
};

struct BFloat16 {
  unsigned short bits;
  BFloat16() = default;
  DEVICE explicit BFloat16(float x) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
#else
    const unsigned u = __float_as_uint(x);
    bits = x != x ? 0x7fff : (u + 0x7fff + (u >> 16 & 1)) >> 16;
#endif
  }
  DEVICE operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

// V elements, aligned so that they move in as few instructions as possible.
template <class Stored>
struct alignas(sizeof(Stored) * V < 16 ? sizeof(Stored) * V : 16) Pack {
  Stored lane[V];
};

// Zeros unless `wanted`. 16-bit lanes arrive as whole words, for the compiler would otherwise take
// them apart under the same condition, and so wait for each load before it starts the next.
template <class Stored, class U>
DEVICE void load(const Stored* from, U (&to)[V], bool wanted = true) {
  if constexpr (sizeof(Stored) == 2 && V > 1) {
    struct alignas(Pack<Stored>) Pairs {
      unsigned word[(V + 1) / 2];
    } pairs = {};
    if (wanted) pairs = *reinterpret_cast<const Pairs*>(from);
    LANES(k) {
      const unsigned short bits = pairs.word[k / 2] >> k % 2 * 16;
      Stored lane;
      memcpy(&lane, &bits, 2);
      to[k] = U(lane);
    }
  } else {
    Pack<Stored> pack = {};
    if (wanted) pack = *reinterpret_cast<const Pack<Stored>*>(from);
    LANES(k) to[k] = U(pack.lane[k]);
  }
}

template <class Stored, class U>
DEVICE void store(Stored* to, const U (&from)[V]) {
  Pack<Stored> pack;
  LANES(k) pack.lane[k] = Stored(from[k]);
  *reinterpret_cast<Pack<Stored>*>(to) = pack;
}

// For a small kernel, most of whose time is one wait for memory after another.
DEVICE void prefetch(const void* place) { asm("prefetch.global.L2 [%0];" ::"l"(place)); }

// NumPy's versions, which pass NaN on.
template <bool LARGER>
DEVICE T extreme(T a, T b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(T) == 4) {
    float x = a;
    if (LARGER) asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(float(b)));
    if (!LARGER) asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(float(b)));
    return x;
  }
#endif
  return (LARGER ? a > b : a < b) || a != a ? a : b;
}
DEVICE T maximum(T a, T b) { return extreme<true>(a, b); }
DEVICE T minimum(T a, T b) { return extreme<false>(a, b); }
DEVICE T sign(T a) { return a > 0 ? T(1) : a < 0 ? T(-1) : a; }
DEVICE bool precedes(T a, T b) { return a < b || (b != b && a == a); }  // NaN sorts last.

// A product that is rounded before anything is added to it, so that x * x - x * x is 0.
DEVICE T times(T a, T b) { return sizeof(T) == 4 ? T(__fmul_rn(a, b)) : T(__dmul_rn(a, b)); }

// a / b and the square root, by a step of Newton's from the hardware's estimate. CUDA's own keep a
// branch for extreme values, across which no load can start early. These round as they do, unless
// the numerator or the square is below 1e-30, where the step underflows.
template <class A, class B>
DEVICE auto quotient(A a, B b) { return a / b; }
DEVICE float quotient(float a, float b) {
  if (fabsf(b) > 0x1p125f) a *= 0.25f, b *= 0.25f;  // Or the estimate would underflow.
  float rough;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(rough) : "f"(b));
  const float inverse = fmaf(fmaf(-b, rough, 1), rough, rough), first = a * inverse;
  const float better = fmaf(fmaf(-b, first, a), inverse, first);
  return fabsf(better) > 0 ? better : a * rough;  // Zeros and infinities come out of the estimate.
}
DEVICE double root_of(double x) { return sqrt(x); }
DEVICE float root_of(float x) {
  float rough;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(rough) : "f"(x));
  const float first = x * rough, better = fmaf(fmaf(-first, first, x), 0.5f * rough, first);
  return x == 0 || x == T_INFINITY ? x : better;
}

// fraction * 2**exponent: a product of many factors, which cannot leave the range on its way.
struct Scaled {
  double fraction, exponent;
  Scaled() = default;
  DEVICE Scaled(double x, double more = 0) {
    int own = 0;
    fraction = isfinite(x) ? frexp(x, &own) : x;
    exponent = more + own;
  }
  DEVICE Scaled operator*(Scaled other) const {
    return {fraction * other.fraction, exponent + other.exponent};
  }
  DEVICE T value() const { return T(ldexp(fraction, int(fmax(fmin(exponent, 4096.), -4096.)))); }
};

// sin and cos. From this angle on CUDA reduces it by a long routine, which inlined at every use
// doubles the time to compile.
#define FAR_ANGLE(x) (sizeof(T) == 4 && fabs(x) >= T(105615))
template <class X>
__device__ __noinline__ X far_wave(X x, bool is_sine) {
  return is_sine ? sin(x) : cos(x);
}
DEVICE T sin_of(T x) { return FAR_ANGLE(x) ? far_wave(x, true) : sin(x); }
DEVICE T cos_of(T x) { return FAR_ANGLE(x) ? far_wave(x, false) : cos(x); }

#include "complex.cuh"

// The normal distribution function. With erff, GELU would take longer than its memory traffic. The
// polynomial is a minimax fit to log2 of the lower tail, which it gives to within 1e-7.
DEVICE double normal_cdf(double x) { return 0.5 + 0.5 * erf(x * 0.70710678118654752); }
DEVICE float normal_cdf(float x) {
  const float terms[] = {1.74729757e-5f, -8.60667642e-5f, -3.62777704e-4f, 7.32993428e-3f,
                         -5.26560731e-2f, -0.459165066f,  -1.15110898f,    -1.0f};
  float power = -9.87144858e-7f;
#pragma unroll
  for (const float term : terms) power = fmaf(power, fabsf(x), term);
  const float tail = exp2f(power);
  return x > 0 ? 1 - tail : tail;
}

// Summing distances from a typical value keeps a one-pass variance from cancelling. The median of
// three is typical even if one of them is an outlier.
DEVICE T typical(T a, T b, T c) { return maximum(minimum(a, b), minimum(maximum(a, b), c)); }

struct Plus {
  DEVICE T operator()(T a, T b) const { return a + b; }
  DEVICE Z operator()(Z a, Z b) const { return a + b; }
};
struct Larger {
  DEVICE T operator()(T a, T b) const { return maximum(a, b); }
};

// Combines one value from each thread of a warp. Every thread gets the result.
template <class Combine>
DEVICE T warp_reduce(T x, Combine combine) {
  for (int step = 16; step > 0; step /= 2) x = combine(x, __shfl_xor_sync(0xffffffffu, x, step));
  return x;
}

// The same over a one-dimensional block of whole warps.
template <class Combine>
DEVICE T block_reduce(T x, Combine combine) {
  __shared__ T warps[32];
  x = warp_reduce(x, combine);
  if (blockDim.x == 32) return x;
  __syncthreads();
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = x;
  __syncthreads();
  x = warps[0];
  for (int w = 1; w < blockDim.x / 32; ++w) x = combine(x, warps[w]);
  return x;
}

// True, for a whole block, in the last of `count` blocks to get here. That block may then read,
// with __ldcg, what the others wrote. The counter starts at zero and is left at zero.
DEVICE bool last_to_arrive(unsigned* counter, unsigned count) {
  __shared__ bool last;
  __syncthreads();
  if (threadIdx.x == 0 && threadIdx.y == 0 && threadIdx.z == 0) {
    __threadfence();  // After the barrier it covers the whole block's writes.
    last = atomicInc(counter, count - 1) == count - 1;
  }
  __syncthreads();
  return last;
}

// An index from the end counts as in NumPy. A bad one becomes 0 and is reported at the next host
// read, so that no kernel has to be waited for.
DEVICE long long checked_index(long long index, long long size, long long* fault) {
  if (index >= -size && index < size) return index < 0 ? index + size : index;
  fault[0] = 1;
  fault[1] = index;
  fault[2] = size;
  return 0;
}

// Like checked_index, for labels and ids: they never count from the end, and may be held as floats.
template <class Stored>
DEVICE long long checked_id(Stored given, long long size, long long* fault) {
  const long long id = (long long)given;
  if (id >= 0 && id < size && given == id) return id;
  fault[0] = 1;
  fault[1] = id;
  fault[2] = size;
  return 0;
}
