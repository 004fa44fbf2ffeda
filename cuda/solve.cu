// Factoring and solving stacks of small row-major matrices, N by N. TEAM threads share a matrix.

#define THREADS 256
#define SHARE(i, count) for (int i = member; i < (count); i += TEAM)
#define TOGETHER (N < 8 ? N : 8)
#define ROWS(r) _Pragma("unroll") for (int r = 0; r < TOGETHER; ++r)
#define BAD_MATRIX 2  // As the first number of a fault.

// With `rows`, LU with partial pivoting: L lies below the diagonal, and row i came from rows[i].
// Without, Cholesky's lower factor, from the lower triangle.
extern "C" __global__ void __launch_bounds__(THREADS)
    factor(const Long count, const T* a, T* factors, int* rows, Long* fault) {
  __shared__ T matrices[THREADS / TEAM][N * N | 1];  // An odd length spreads them over the banks.
  const int member = threadIdx.x % TEAM;
  const Long number = (Long(blockIdx.x) * THREADS + threadIdx.x) / TEAM;
  const bool live = number < count, leads = live && member == 0;
  T* m = matrices[threadIdx.x / TEAM];
  SHARE(i, N * N) m[i] = live ? a[number * N * N + i] : T(1);
  int* order = rows ? rows + number * N : nullptr;
  if (rows && leads)
    for (int i = 0; i < N; ++i) order[i] = i;

#pragma unroll 1
  for (int j = 0; j < N; ++j) {
    __syncthreads();
    int best = j;
    T pivot = m[j * N + j];
    for (int i = j + 1; rows && i < N; ++i)
      if (fabs(m[i * N + j]) > fabs(pivot)) best = i, pivot = m[i * N + j];
    __syncthreads();
    if (best != j) SHARE(c, N) {
        const T held = m[j * N + c];
        m[j * N + c] = m[best * N + c], m[best * N + c] = held;
      }
    if (leads && rows) {
      const int held = order[j];
      order[j] = order[best], order[best] = held;
    }
    if (leads && !rows && pivot <= 0) fault[0] = BAD_MATRIX;
    const T divisor = rows ? pivot : sqrt(pivot);
    const int rest = N - 1 - j;
    __syncthreads();
    if (!rows && member == 0) m[j * N + j] = divisor;
    if (divisor != 0) SHARE(i, rest) m[(j + 1 + i) * N + j] /= divisor;
    __syncthreads();
    SHARE(i, rest * N) {
      const int r = j + 1 + i / N, c = i % N;
      if (c > j) m[r * N + c] -= times(m[r * N + j], rows ? m[j * N + c] : m[c * N + j]);
    }
  }
  __syncthreads();
  if (live) SHARE(i, N * N) factors[number * N * N + i] = rows || i % N <= i / N ? m[i] : T(0);
}

// From LU factors. Each pair of rows that is out of order changes the sign.
extern "C" __global__ void determinant(const Long count, const T* factors, const int* rows, T* signs,
                                       T* logarithms) {
  const Long number = Long(blockIdx.x) * blockDim.x + threadIdx.x;
  if (number >= count) return;
  factors += number * N * N, rows += number * N;
  bool negative = false;
  double logarithm = 0;
  for (int j = 0; j < N; ++j) {
    negative ^= factors[j * N + j] < 0;
    logarithm += log(fabs(factors[j * N + j]));
    for (int i = 0; i < j; ++i) negative ^= rows[i] > rows[j];
  }
  signs[number] = logarithm == -T_INFINITY ? 0 : negative ? -1 : 1;
  logarithms[number] = T(logarithm);
}

// What to do with a triangle.
enum Use { SKIP, SOLVE, SOLVE_WITH_ONES };

// Solves with one triangle, a few rows at a time, whose loads can then be in flight together.
// The upper one is a lower one with the rows and columns counted from the end.
template <bool UPPER>
DEVICE void sweep(T (&x)[N], const T* a, int down, int across, Long use, Long* fault) {
  const auto at = [](int i) { return UPPER ? N - 1 - min(i, N - 1) : min(i, N - 1); };
  const auto entry = [&](int i, int j) { return a[at(i) * down + at(j) * across]; };
  for (int first = 0; first < N; first += TOGETHER) {
    T rest[TOGETHER];
    ROWS(r) rest[r] = x[at(first + r)];
    for (int j = 0; j < first; ++j) ROWS(r) rest[r] -= entry(first + r, j) * x[at(j)];
    ROWS(r) if (const int i = first + r; i < N) {
      ROWS(j) if (j < r) rest[r] -= entry(i, first + j) * rest[j];
      if (use == SOLVE && entry(i, i) == 0) fault[0] = BAD_MATRIX;
      x[at(i)] = use == SOLVE ? rest[r] /= entry(i, i) : rest[r];
    }
  }
}

// Solves with the lower triangles and then the upper ones. b is (..., N, k), and a thread takes one
// of its `count` columns, with the rows in the order of `rows` if that is given. For the
// `transposed` matrices it is the solution that has this order.
extern "C" __global__ void substitute(const Long count, const T* a, const int* rows, const T* b,
                                      T* out, const Long k, const Long transposed, const Long lower,
                                      const Long upper, Long* fault) {
  const Long column = Long(blockIdx.x) * blockDim.x + threadIdx.x, number = column / k;
  if (column >= count) return;
  const Long first = column + number * (N - 1) * k;
  a += number * N * N;
  const int down = transposed ? 1 : N, across = transposed ? N : 1;
  const auto row = [&](int i, bool moved) { return first + (rows && moved ? rows[number * N + i] : i) * k; };
  T x[N];
  for (int i = 0; i < N; ++i) x[i] = b[row(i, !transposed)];
  if (lower != SKIP) sweep<false>(x, a, down, across, lower, fault);
  if (upper != SKIP) sweep<true>(x, a, down, across, upper, fault);
  for (int i = 0; i < N; ++i) out[row(i, transposed)] = x[i];
}
