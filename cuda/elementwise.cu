// Writes out a fused expression. The grid is sized so that a thread stays in one column, which
// lets per-channel operands be read once.
extern "C" __global__ void __launch_bounds__(256)
    evaluate(const long long count, const long long columns OUTPUTS PARAMETERS) {
  const Index first = (Index(blockIdx.x) * blockDim.x + threadIdx.x) * V;
  const Index step = Index(gridDim.x) * blockDim.x * V;
  const Index column = first % Index(columns);
  for (Index i = first; i < Index(count); i += step) {
    EVALUATE(i, column);
    STORE(i);
  }
}
