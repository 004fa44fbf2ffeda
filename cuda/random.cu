// Random numbers from Philox 4x32-10 (Salmon et al., 2011). `state` holds the seed and the number
// of draws so far; each launch advances it, so that a replayed graph gets new numbers.

#define RANDOM_PARAMETERS unsigned long long *state, unsigned *arrivals, const long long count
#define RANDOM_ARGUMENTS state, arrivals, count

DEVICE void philox(unsigned long long seed, unsigned long long draw, unsigned long long position,
                   unsigned (&x)[4]) {
  unsigned key0 = unsigned(seed), key1 = unsigned(seed >> 32);
  x[0] = unsigned(position), x[1] = unsigned(position >> 32);
  x[2] = unsigned(draw), x[3] = unsigned(draw >> 32);
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const unsigned long long a = 0xD2511F53ull * x[0], b = 0xCD9E8D57ull * x[2];
    x[0] = unsigned(b >> 32) ^ x[1] ^ key0, x[1] = unsigned(b);
    x[2] = unsigned(a >> 32) ^ x[3] ^ key1, x[3] = unsigned(a);
    key0 += 0x9E3779B9u, key1 += 0xBB67AE85u;
  }
}

// Fills `result` with what convert(bits, values) makes of four random words at a time. V is 4.
template <class Stored, class Convert>
DEVICE void fill(RANDOM_PARAMETERS, Stored* result, Convert convert) {
  const unsigned long long seed = state[0], draw = state[1];
  const long long step = (long long)gridDim.x * blockDim.x * V;
  for (long long i = ((long long)blockIdx.x * blockDim.x + threadIdx.x) * V; i < count; i += step) {
    unsigned bits[4];
    Stored values[V];
    philox(seed, draw, i / V, bits);
    convert(bits, values);
    if (i + V <= count) {
      store(result + i, values);
    } else {
      LANES(k) if (i + k < count) result[i + k] = values[k];
    }
  }
  if (last_to_arrive(arrivals, gridDim.x) && threadIdx.x == 0) state[1] = draw + 1;
}

// True with the probability threshold / 2^32.
extern "C" __global__ void bernoulli(RANDOM_PARAMETERS, bool* result, const long long threshold) {
  fill(RANDOM_ARGUMENTS, result, [=](const unsigned(&bits)[4], bool(&values)[V]) {
    LANES(k) values[k] = bits[k] < threshold;
  });
}

// From 0 up to but not including 1.
extern "C" __global__ void uniform(RANDOM_PARAMETERS, float* result) {
  fill(RANDOM_ARGUMENTS, result, [](const unsigned(&bits)[4], float(&values)[V]) {
    LANES(k) values[k] = float(bits[k] >> 8) / 16777216.0f;
  });
}

// Box and Muller's transform. The half keeps the logarithm finite.
extern "C" __global__ void normal(RANDOM_PARAMETERS, T* result) {
  fill(RANDOM_ARGUMENTS, result, [](const unsigned(&bits)[4], T(&values)[V]) {
    const T unit = T(1.0 / 4294967296.0);
#pragma unroll
    for (int k = 0; k < V; k += 2) {
      const T radius = sqrt(-2 * log((T(bits[k]) + T(0.5)) * unit));
      const T half_turns = 2 * T(bits[k + 1]) * unit;
      values[k] = radius * cospi(half_turns);
      values[k + 1] = radius * sinpi(half_turns);
    }
  });
}
