// Computes several expressions of one shape and writes them side by side. TARGETS declares the
// matrices to write, and SPREAD stores each result in its block at `row` and `column`.
extern "C" __global__ void __launch_bounds__(128)
    spread(const long long count, const long long columns TARGETS OUTPUTS PARAMETERS) {
  const Index i = (Index(blockIdx.x) * blockDim.x + threadIdx.x) * V;
  if (i >= Index(count)) return;
  const long long row = i / Index(columns);
  const Index column = i % Index(columns);
  EVALUATE(i, column);
  SPREAD
}
