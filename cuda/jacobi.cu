// Singular values and eigenvalues of stacks of small row-major matrices, M by N with M >= N, by
// Hestenes' method: pairs of columns are rotated until all are orthogonal. The TEAM threads that
// share a matrix each take one of the pairs of a round. A block is one warp.
//
// The first BASIS left vectors are wanted. If HERMITIAN, only the lower triangle is read. It is
// shifted to be positive definite, which makes the left vectors its eigenvectors. Matrices are
// stored as S and values as REAL, and computed with as NUMBER: T, which is double, or Z.

#define SHARE(i, count) for (int i = member; i < (count); i += TEAM)
#define LENGTH (HERMITIAN ? M : M + N)  // Below each column stands that of the right vectors.
#define PLAYERS (N + N % 2)
#define NEGLIGIBLE 1e-60  // A squared length, where the largest element is about 1.
#define MOST_SWEEPS 40

typedef NUMBER Column[LENGTH | 1];

DEVICE double squared(double x) { return x * x; }
DEVICE double squared(Z z) { return z.re * z.re + z.im * z.im; }

// Makes two columns orthogonal. False if they were.
DEVICE bool rotate(Column x, Column y) {
  double xx = 0, yy = 0;
  NUMBER xy = 0;
  for (int i = 0; i < M; ++i)
    xx += squared(x[i]), yy += squared(y[i]), xy = xy + times(conjugate(x[i]), y[i]);
  const double tolerance = sizeof(REAL) == 4 ? 1e-22 : 5e-32 * M;
  if (!(xx > NEGLIGIBLE && yy > NEGLIGIBLE && squared(xy) > tolerance * xx * yy)) return false;
  const double gap = yy - xx, root = sqrt(gap * gap + 4 * squared(xy));
  const NUMBER tangent = xy / ((gap < 0 ? gap - root : gap + root) / 2);
  const double c = rsqrt(1 + squared(tangent));
  const NUMBER s = times(c, tangent);
  for (int i = 0; i < LENGTH; ++i) {
    const NUMBER first = x[i], second = y[i];
    x[i] = times(c, first) - times(conjugate(s), second), y[i] = times(s, first) + times(c, second);
  }
  return true;
}

// Fills a column of zeros with a unit vector that is orthogonal to the others.
DEVICE void complete(Column* columns, int empty) {
  int axis = 0;
  double least = 2;
  for (int i = 0; i < M; ++i) {
    double covered = 0;
    for (int j = 0; j < BASIS; ++j) covered += squared(columns[j][i]);
    if (covered < least) axis = i, least = covered;
  }
  for (int i = 0; i < M; ++i) {
    NUMBER rest = i == axis;
    for (int j = 0; j < BASIS; ++j)
      if (j != empty) rest = rest - times(columns[j][i], conjugate(columns[j][axis]));
    columns[empty][i] = times(rest, rsqrt(1 - least));
  }
}

// Singular values descend and eigenvalues ascend. `right` holds its vectors' conjugates in rows.
extern "C" __global__ void __launch_bounds__(32)
    decompose(const Long count, const S* a, S* left, REAL* values, S* right) {
  __shared__ Column stack[32 / TEAM][BASIS];
  __shared__ double sizes[32 / TEAM][BASIS];
  const int member = threadIdx.x % TEAM;
  const Long number = min((Long(blockIdx.x) * 32 + threadIdx.x) / TEAM, count - 1);
  Column* columns = stack[threadIdx.x / TEAM];
  double* size = sizes[threadIdx.x / TEAM];
  a += number * M * N;
  const auto given = [&](int i, int j) -> NUMBER {
    if (HERMITIAN && i < j) return conjugate(NUMBER(a[j * N + i]));
    const NUMBER x(a[i * N + j]);
    return HERMITIAN && i == j ? NUMBER(real_part(x)) : x;
  };

  double largest = 0, squares = 0;
  SHARE(i, M * N) {
    const NUMBER x = given(i / N, i % N);
    largest = x == x ? fmax(largest, longer_part(x)) : T_INFINITY;
  }
  for (int step = 1; step < TEAM; step *= 2)
    largest = fmax(largest, __shfl_xor_sync(0xffffffffu, largest, step));
  const double scale = largest > 1e-300 ? exp2(fmin(floor(log2(largest)), 1000.0)) : 1e-300;
  const double unless_finite = largest - largest, shrink = 1 / scale;
  SHARE(j, BASIS) for (int i = 0; i < LENGTH; ++i) {
    columns[j][i] = j < N && i < M ? times(given(i, j), shrink) : NUMBER(j < N && i - M == j);
    squares += squared(columns[j][i]);
  }
  if (HERMITIAN) {
    for (int step = 1; step < TEAM; step *= 2) squares += __shfl_xor_sync(0xffffffffu, squares, step);
    SHARE(j, N) columns[j][j] = columns[j][j] + (squares > 0 ? 1.5 * sqrt(squares) : 1);
  }

  // The last player stays put, and the others move round it.
  for (int sweep = 0, moved = 1; sweep < MOST_SWEEPS && __syncthreads_or(moved); ++sweep) {
    moved = 0;
    for (int round = 0; round < PLAYERS - 1; ++round) {
      const int p = (round + member) % (PLAYERS - 1);
      const int q = member ? (round - member + PLAYERS - 1) % (PLAYERS - 1) : PLAYERS - 1;
      if (member < PLAYERS / 2 && q < N) moved |= rotate(columns[p], columns[q]);
      __syncthreads();
    }
  }

  SHARE(j, BASIS) {
    NUMBER* own = columns[j];
    double square = 0;
    for (int i = 0; i < M; ++i) square += squared(own[i]);
    size[j] = square > NEGLIGIBLE ? sqrt(square) : 0;
    const double factor = size[j] ? 1 / size[j] : 0;
    for (int i = 0; i < M; ++i) own[i] = size[j] ? times(own[i], factor) : NUMBER(0);
    if (HERMITIAN) {  // Taking the shift off again would cost digits.
      double value = 0;
      for (int i = 0; i < N; ++i)
        for (int k = 0; k < N; ++k)
          value += real_part(times(times(times(given(i, k), shrink), conjugate(own[i])), own[k]));
      size[j] = value == value ? value : 0;
    }
  }
  __syncthreads();
  if (!HERMITIAN && member == 0)
    for (int j = 0; j < BASIS; ++j)
      if (!size[j]) complete(columns, j);
  __syncthreads();

  SHARE(j, BASIS) {
    int place = 0;
    for (int k = 0; k < BASIS; ++k)
      place += size[k] == size[j] ? k < j : (size[k] < size[j]) == HERMITIAN;
    for (int i = 0; i < M; ++i) left[(number * M + i) * BASIS + place] = S(columns[j][i] + unless_finite);
    if (place >= N) continue;
    values[number * N + place] = REAL(size[j] * scale + unless_finite);
    for (int i = M; i < LENGTH; ++i)
      right[(number * N + place) * N + i - M] = S(conjugate(columns[j][i]) + unless_finite);
  }
}
