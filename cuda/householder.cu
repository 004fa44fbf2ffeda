// QR factors of stacks of small row-major matrices, M by N with M >= N, with LAPACK's signs. Q has
// BASIS columns. TEAM threads share the columns of a matrix, and a block is one warp.

#define SHARE(i, first, count) for (int i = (first) + member; i < (count); i += TEAM)

typedef double Column[M | 1];

// Takes `factor` times its part along v from x. v is 1 in row j, and 0 above.
DEVICE void reflect(Column x, const Column v, int j, double factor) {
  double along = x[j];
  for (int i = j + 1; i < M; ++i) along += v[i] * x[i];
  along *= factor;
  x[j] -= along;
  for (int i = j + 1; i < M; ++i) x[i] -= along * v[i];
}

// Leaves R's element in row j and v below it, and gives the factor.
DEVICE double make_reflector(Column x, int j) {
  double largest = 0, squares = 0;
  bool is_done = true;
  for (int i = j; i < M; ++i) largest = fmax(largest, fabs(x[i])), is_done &= i == j || x[i] == 0;
  if (is_done) return 0;
  for (int i = j; i < M; ++i) x[i] /= largest, squares += x[i] * x[i];
  const double first = x[j], diagonal = -copysign(sqrt(squares), first);
  for (int i = j + 1; i < M; ++i) x[i] /= first - diagonal;
  x[j] = diagonal * largest;
  return (diagonal - first) / diagonal;
}

extern "C" __global__ void __launch_bounds__(32) decompose(const Long count, const T* a, T* q, T* r) {
  __shared__ Column stack[32 / TEAM][N + BASIS];
  __shared__ double all_factors[32 / TEAM][N];
  const int member = threadIdx.x % TEAM;
  const Long number = min((Long(blockIdx.x) * 32 + threadIdx.x) / TEAM, count - 1);
  Column *columns = stack[threadIdx.x / TEAM], *basis = columns + N;
  double* factors = all_factors[threadIdx.x / TEAM];
  SHARE(i, 0, M * N) columns[i % N][i / N] = a[number * M * N + i];
  for (int j = 0; j < N; ++j) {
    __syncthreads();
    if (member == 0) factors[j] = make_reflector(columns[j], j);
    __syncthreads();
    if (factors[j]) SHARE(c, j + 1, N) reflect(columns[c], columns[j], j, factors[j]);
  }
  SHARE(c, 0, BASIS) {
    for (int i = 0; i < M; ++i) basis[c][i] = i == c;
    for (int j = min(c, N - 1); j >= 0; --j) reflect(basis[c], columns[j], j, factors[j]);
  }
  __syncthreads();
  SHARE(i, 0, M * BASIS) q[number * M * BASIS + i] = T(basis[i % BASIS][i / BASIS]);
  SHARE(i, 0, BASIS * N) r[number * BASIS * N + i] = i / N <= i % N ? T(columns[i % N][i / N]) : T(0);
}
