// Rotary positions: turns pairs of columns of x (N, heads, steps, depth) by position * frequency.
// y is dense as (N, steps, heads, depth). The host defines STORED, their type, and ID, that of the
// positions.

struct Sizes {
  long long sample, head, step, column;  // The strides of x.
  long long position_sample, heads, turned_heads, steps, depth, turned_pairs, interleaved;
};

// A block along x has one step of one sample. A thread keeps its pair over several heads, as the
// sine and cosine are most of the work.
extern "C" __global__ void rotate(const STORED* __restrict__ x, const ID* positions,
                                  const T* frequencies, STORED* __restrict__ y, const Sizes n,
                                  const double direction) {
  if (threadIdx.x < n.turned_pairs) prefetch(frequencies + threadIdx.x);
  const int sample = blockIdx.x / int(n.steps), step = blockIdx.x % int(n.steps);
  const T position = T(positions[sample * n.position_sample + step]) * T(direction);
  x += sample * n.sample + step * n.step;
  y += blockIdx.x * n.heads * n.depth;
  for (int pair = threadIdx.x; 2 * pair < n.depth; pair += blockDim.x) {
    const bool turns = pair < n.turned_pairs, apart = turns && !n.interleaved;
    const int i = apart ? pair : 2 * pair, j = apart ? pair + int(n.turned_pairs) : i + 1;
    const T angle = turns ? position * frequencies[pair] : T(0), c = cos(angle), s = sin(angle);
#pragma unroll 4
    for (int h = blockIdx.y * blockDim.y + threadIdx.y; h < n.heads; h += gridDim.y * blockDim.y) {
      const T a = T(x[h * n.head + i * n.column]), b = T(x[h * n.head + j * n.column]);
      const bool moves = turns && h < n.turned_heads;
      y[h * n.depth + i] = STORED(moves ? a * c - b * s : a);
      y[h * n.depth + j] = STORED(moves ? b * c + a * s : b);
    }
  }
}
