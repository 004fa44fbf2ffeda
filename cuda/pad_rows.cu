// Writes an expression's rows of `columns` values into rows of `padded`, filled up with zeros.
// S is the stored type.
extern "C" __global__ void __launch_bounds__(256)
    pad_rows(const long long count, const long long columns, const long long padded,
             S* __restrict__ out OUTPUTS PARAMETERS) {
  const Index i = (Index(blockIdx.x) * blockDim.x + threadIdx.x) * V;
  if (i >= Index(count)) return;
  const Index column = i % Index(columns);
  S* row = out + (i / Index(columns)) * padded;
  EVALUATE(i, column);
  store(row + column, r0);
  if (column + V == columns)
    for (long long j = columns; j < padded; ++j) row[j] = S(T(0));
}
