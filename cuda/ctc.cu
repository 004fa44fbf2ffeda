// The recursion of the CTC loss, as `_walk` in ops/nn/ctc.py has it. A block takes one sample.

// scores is (N, steps + 1, states), emissions (N, steps, states), and skips and start (N, states).
extern "C" __global__ void walk(const T* emissions, const T* skips, const T* start, T* scores,
                                const long long steps, const long long states, const double never) {
  const long long sample = blockIdx.x;
  emissions += sample * steps * states;
  scores += sample * (steps + 1) * states;
  skips += sample * states;
  start += sample * states;
  for (long long t = 0; t <= steps; t++) {
    for (long long s = threadIdx.x; s < states; s += blockDim.x) {
      T from[3];
      for (int back = 0; back < 3; back++) {
        const long long at = (t - 1) * states + s - back;
        from[back] = s < back ? T(never) : t ? scores[at] + emissions[at] : start[s - back];
      }
      from[2] += skips[s];
      const T top = fmax(fmax(from[0], from[1]), from[2]);
      scores[t * states + s] =
          top + log(exp(from[0] - top) + exp(from[1] - top) + exp(from[2] - top));
    }
    __syncthreads();
  }
}
