// QR factors of stacks of row-major matrices, M by N with M >= N, with LAPACK's signs. Q has
// BASIS columns. TEAM threads share the columns of a matrix, and a block is a team or a warp.
// A matrix and its Q lie side by side, in SHARED memory or else in `scratch`.

#define SHARE(i, first, count) for (int i = (first) + member; i < (count); i += TEAM)
#define THREADS (TEAM < 32 ? 32 : TEAM)
#define PITCH (N + BASIS)
#define ROOM ((M + 1) * PITCH)  // The last row holds the reflections' factors.

struct Column {
  double* top;
  DEVICE double& operator[](int i) const { return top[i * PITCH]; }
};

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

extern "C" __global__ void __launch_bounds__(THREADS)
    decompose(const Long count, const T* a, T* q, T* r, double* scratch) {
  __shared__ double stack[SHARED ? THREADS / TEAM * ROOM : 1];
  const int member = threadIdx.x % TEAM;
  const Long team = (Long(blockIdx.x) * THREADS + threadIdx.x) / TEAM, number = min(team, count - 1);
  double* room = SHARED ? stack + threadIdx.x / TEAM * ROOM : scratch + team * ROOM;
  double* factors = room + M * PITCH;
  const auto column = [=](int j) { return Column{room + j}; };
  SHARE(i, 0, M * N) column(i % N)[i / N] = a[number * M * N + i];
  for (int j = 0; j < N; ++j) {
    __syncthreads();
    if (member == 0) factors[j] = make_reflector(column(j), j);
    __syncthreads();
    if (factors[j]) SHARE(c, j + 1, N) reflect(column(c), column(j), j, factors[j]);
  }
  SHARE(c, 0, BASIS) {
    for (int i = 0; i < M; ++i) column(N + c)[i] = i == c;
    for (int j = N - 1; j >= 0; --j)
      if (j <= c) reflect(column(N + c), column(j), j, factors[j]);
  }
  __syncthreads();
  SHARE(i, 0, M * BASIS) q[number * M * BASIS + i] = T(column(N + i % BASIS)[i / BASIS]);
  SHARE(i, 0, BASIS * N) r[number * BASIS * N + i] = i / N <= i % N ? T(column(i % N)[i / N]) : T(0);
}
