// Appends keys and values of type STORED to a cache of dense (N, heads, size, depth) arrays.
// `lengths` holds its length once for each sample, and is advanced.

struct Source {
  long long sample, head, step, column, depth;
};

struct Sizes {
  Source k, v;
  long long samples, heads, steps, size;
};

DEVICE void copy_row(const STORED* from, const Source& x, STORED* to, int sample, int head,
                     int step, long long row) {
  from += sample * x.sample + head * x.head + step * x.step;
  for (int i = threadIdx.x; i < x.depth; i += blockDim.x) to[row * x.depth + i] = from[i * x.column];
}

// The threads along x copy one row, of k or of v by their z.
extern "C" __global__ void append(const STORED* k, const STORED* v, STORED* keys, STORED* values,
                                  int* lengths, const Sizes n, unsigned* arrivals,
                                  long long* fault) {
  const int length = lengths[0], row = blockIdx.x * blockDim.y + threadIdx.y;
  const bool fits = length + n.steps <= n.size;
  const int step = row % int(n.steps), pair = row / int(n.steps);
  if (fits && pair < n.samples * n.heads) {
    const int sample = pair / int(n.heads), head = pair % int(n.heads);
    const long long place = pair * n.size + length + step;
    if (threadIdx.z == 0) copy_row(k, n.k, keys, sample, head, step, place);
    if (threadIdx.z == 1) copy_row(v, n.v, values, sample, head, step, place);
  }
  if (!last_to_arrive(arrivals, gridDim.x) || threadIdx.y || threadIdx.z) return;
  checked_index(length + n.steps - 1, n.size, fault);
  for (int i = threadIdx.x; fits && i < n.samples; i += blockDim.x) lengths[i] = length + n.steps;
}
