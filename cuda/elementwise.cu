// Writes out a fused expression. The grid is sized so that a thread stays in one column, which
// lets per-channel operands be read once.

template <class Stored, class U>
DEVICE void add_to(Stored* to, U (&x)[V]) {
  U old[V];
  load(to, old);
  LANES(k) x[k] = x[k] + old[k];
  store(to, x);
}

// Atomics on one address queue up, so a warp that is all at one place adds its total.
template <class Stored>
DEVICE void add_atomically(Stored* to, Stored x) {
  const unsigned all = 0xffffffffu;
  if (__activemask() == all && __all_sync(all, Long(to) == __shfl_sync(all, Long(to), 0))) {
    for (int step = 1; step < 32; step *= 2) x += __shfl_xor_sync(all, x, step);
    if (threadIdx.x % 32) return;
  }
  atomicAdd(to, x);
}

template <class Stored>
DEVICE void add_atomically(Stored* to, const T (&x)[V]) {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201
  if constexpr (sizeof(Stored) == 4 && V % 4 == 0) {
#pragma unroll
    for (int k = 0; k < V; k += 4)
      atomicAdd((float4*)(to + k), make_float4(x[k], x[k + 1], x[k + 2], x[k + 3]));
  } else if constexpr (sizeof(Stored) == 4 && V == 2) {
    atomicAdd((float2*)to, make_float2(x[0], x[1]));
  } else
#endif
  {
    LANES(k) add_atomically(to + k, Stored(x[k]));
  }
}

// The bits of floats are in the order of signed numbers, or below 0 in the opposite order of
// unsigned ones. A NaN without a sign is the largest.
template <class Signed, class Unsigned>
DEVICE void max_of_bits(void* to, Signed bits) {
  if (bits >= 0)
    atomicMax((Signed*)to, bits);
  else
    atomicMin((Unsigned*)to, Unsigned(bits));
}
DEVICE void max_atomically(float* to, float x) {
  max_of_bits<int, unsigned>(to, x != x ? 0x7fffffff : __float_as_int(x));
}
DEVICE void max_atomically(double* to, double x) {
  max_of_bits<long long, unsigned long long>(to, x != x ? ~0ull >> 1 : __double_as_longlong(x));
}

extern "C" __global__ void __launch_bounds__(256)
    evaluate(const long long count, const long long columns OUTPUTS PARAMETERS) {
#ifdef POINTERS  // The same work on many sets of arrays, one to each row of the grid.
  POINTERS
#endif
  Index i = (Index(blockIdx.x) * blockDim.x + threadIdx.x) * V;
  const Index step = Index(gridDim.x) * blockDim.x * V, column = i % Index(columns);
#if IN_FLIGHT > 1  // Narrow loads fill the bus only if several are in flight.
  for (; i + (IN_FLIGHT - 1) * step < Index(count); i += IN_FLIGHT * step) {
#pragma unroll
    for (int u = 0; u < IN_FLIGHT; ++u) {
      EVALUATE(i + u * step, column);
      STORE(i + u * step);
    }
  }
#endif
#pragma unroll 1
  for (; i < Index(count); i += step) {
    EVALUATE(i, column);
    STORE(i);
  }
}
