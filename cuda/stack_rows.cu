// Copies matrices of equal width, with any strides, one below the other. S is an integer as wide as
// an element. The table travels by value, so that a launch can be captured.

struct Part {
  const S* first;
  long long down, across;  // The strides, in elements.
  unsigned start, size;    // Its place in the result, in elements.
};

struct Table {
  Part parts[CAPACITY];
};

extern "C" __global__ void stack_rows(const Table table, const long long width, S* out) {
  const Part part = table.parts[blockIdx.y];
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x, columns = unsigned(width);
  if (i < part.size)
    out[part.start + i] = part.first[i / columns * part.down + i % columns * part.across];
}
