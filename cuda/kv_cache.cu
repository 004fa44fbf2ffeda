// Appends keys and values of type STORED to a cache of dense (N, heads, size, depth) arrays.
// `lengths` holds its length once for each sample, and is advanced.

struct Source {
  long long sample, head, step, column, depth;
};

struct Sizes {
  Source k, v;
  long long samples, heads, steps, size;
};

constexpr int AHEAD = 4;
#define EACH_COLUMN(j, i) \
  _Pragma("unroll") for (int j = 0, i = first; j < AHEAD; ++j, i += blockDim.x)

// The threads along x copy one row of each. They load before they store, to wait only once.
extern "C" __global__ void __launch_bounds__(1024)
    append(const STORED* k, const STORED* v, STORED* keys, STORED* values, int* lengths,
           const Sizes n, unsigned* arrivals, long long* fault) {
  const int length = lengths[0], row = blockIdx.x * blockDim.y + threadIdx.y;
  const bool fits = length + n.steps <= n.size;
  const int step = row % int(n.steps), pair = row / int(n.steps);
  const int sample = pair / int(n.heads), head = pair % int(n.heads);
  k += sample * n.k.sample + head * n.k.head + step * n.k.step;
  v += sample * n.v.sample + head * n.v.head + step * n.v.step;
  const long long place = pair * n.size + length + step;
  const int depth = pair < n.samples * n.heads ? max(int(n.k.depth), int(n.v.depth)) : 0;
  for (int first = threadIdx.x; first < depth; first += AHEAD * blockDim.x) {
    STORED key[AHEAD], value[AHEAD];
    EACH_COLUMN(j, i) {
      if (i < n.k.depth) key[j] = k[i * n.k.column];
      if (i < n.v.depth) value[j] = v[i * n.v.column];
    }
    EACH_COLUMN(j, i) {
      if (fits && i < n.k.depth) keys[place * n.k.depth + i] = key[j];
      if (fits && i < n.v.depth) values[place * n.v.depth + i] = value[j];
    }
  }
  __syncthreads();
  if ((gridDim.x > 1 && !last_to_arrive(arrivals, gridDim.x)) || threadIdx.y) return;
  checked_index(length + n.steps - 1, n.size, fault);
  for (int i = threadIdx.x; fits && i < n.samples; i += blockDim.x) lengths[i] = length + n.steps;
}
