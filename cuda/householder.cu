// QR factors of stacks of row-major matrices, M by N with M >= N, with LAPACK's signs. Q has
// BASIS columns. TEAM threads share the columns of a matrix, and a block is a team or a warp.
// A matrix and its Q lie side by side, in SHARED memory or else in `scratch`. They are stored as
// S, and computed with as NUMBER: T, which is double, or Z.

#define SHARE(i, first, count) for (int i = (first) + member; i < (count); i += TEAM)
#define THREADS (TEAM < 32 ? 32 : TEAM)
#define PITCH (N + BASIS)
#define ROOM ((M + 1) * PITCH)  // The last row holds the reflections' factors.

struct Column {
  NUMBER* top;
  DEVICE NUMBER& operator[](int i) const { return top[i * PITCH]; }
};

// Takes `factor` times its part along v from x. v is 1 in row j, and 0 above.
DEVICE void reflect(Column x, const Column v, int j, NUMBER factor) {
  NUMBER along = x[j];
  for (int i = j + 1; i < M; ++i) along = along + times(conjugate(v[i]), x[i]);
  along = times(along, factor);
  x[j] = x[j] - along;
  for (int i = j + 1; i < M; ++i) x[i] = x[i] - times(along, v[i]);
}

// Leaves R's element, which is real, in row j and v below it, and gives the factor.
DEVICE NUMBER make_reflector(Column x, int j) {
  double largest = 0, squares = 0;
  bool is_done = imag_part(x[j]) == 0;
  for (int i = j; i < M; ++i)
    largest = fmax(largest, longer_part(x[i])), is_done &= i == j || x[i] == 0;
  if (is_done) return 0;
  for (int i = j; i < M; ++i)
    x[i] = x[i] / largest, squares += real_part(times(conjugate(x[i]), x[i]));
  const NUMBER first = x[j];
  const double diagonal = -copysign(sqrt(squares), real_part(first));
  const NUMBER scale = NUMBER(1) / (first - diagonal);
  for (int i = j + 1; i < M; ++i) x[i] = times(x[i], scale);
  x[j] = diagonal * largest;
  return (diagonal - first) / diagonal;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    decompose(const Long count, const S* a, S* q, S* r, NUMBER* scratch) {
  __shared__ NUMBER stack[SHARED ? THREADS / TEAM * ROOM : 1];
  const int member = threadIdx.x % TEAM;
  const Long team = (Long(blockIdx.x) * THREADS + threadIdx.x) / TEAM, number = min(team, count - 1);
  NUMBER* room = SHARED ? stack + threadIdx.x / TEAM * ROOM : scratch + team * ROOM;
  NUMBER* factors = room + M * PITCH;
  const auto column = [=](int j) { return Column{room + j}; };
  SHARE(i, 0, M * N) column(i % N)[i / N] = NUMBER(a[number * M * N + i]);
  for (int j = 0; j < N; ++j) {
    __syncthreads();
    if (member == 0) factors[j] = make_reflector(column(j), j);
    __syncthreads();
    if (factors[j] != 0) SHARE(c, j + 1, N) reflect(column(c), column(j), j, conjugate(factors[j]));
  }
  SHARE(c, 0, BASIS) {
    for (int i = 0; i < M; ++i) column(N + c)[i] = i == c;
    for (int j = N - 1; j >= 0; --j)
      if (j <= c) reflect(column(N + c), column(j), j, factors[j]);
  }
  __syncthreads();
  SHARE(i, 0, M * BASIS) q[number * M * BASIS + i] = S(column(N + i % BASIS)[i / BASIS]);
  SHARE(i, 0, BASIS * N) r[number * BASIS * N + i] = i / N <= i % N ? S(column(i % N)[i / N]) : S(0);
}
