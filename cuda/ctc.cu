// The recursion of the CTC loss, as `_walk` in ops/nn/ctc.py has it. A block takes one sample.
// Scores are doubles, but their differences need no more digits than the logits had, those of T.

// scores is (N, steps + 1, states), emissions (N, steps, states), and skips and start (N, states).
extern "C" __global__ void __launch_bounds__(1024)
    walk(const double* emissions, const double* skips, const double* start, double* scores,
         const long long steps, const long long states, const double never) {
  const long long sample = blockIdx.x;
  emissions += sample * steps * states;
  scores += sample * (steps + 1) * states;
  skips += sample * states;
  start += sample * states;
  for (long long t = 0; t <= steps; t++) {
    for (long long s = threadIdx.x; s < states; s += blockDim.x) {
      if (t + 1 < steps) prefetch(emissions + (t + 1) * states + s);
      double from[3];
      for (int back = 0; back < 3; back++) {
        const long long at = (t - 1) * states + s - back;
        from[back] = s < back ? never : t ? scores[at] + emissions[at] : start[s - back];
      }
      from[2] += skips[s];
      const double top = fmax(fmax(from[0], from[1]), from[2]);
      T total = 0;
      for (int back = 0; back < 3; back++) total += exp(T(from[back] - top));
      scores[t * states + s] = top + log(total);
    }
    __syncthreads();
  }
}
