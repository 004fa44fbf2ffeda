// Singular values and eigenvalues of stacks of small row-major matrices, M by N with M >= N, by
// Hestenes' method: pairs of columns are rotated until all are orthogonal. The TEAM threads that
// share a matrix each take one of the pairs of a round. A block is one warp.
//
// The first BASIS left vectors are wanted. If SYMMETRIC, only the lower triangle is read. It is
// shifted to be positive definite, which makes the left vectors its eigenvectors.

#define SHARE(i, count) for (int i = member; i < (count); i += TEAM)
#define LENGTH (SYMMETRIC ? M : M + N)  // Below each column stands that of the right vectors.
#define PLAYERS (N + N % 2)
#define NEGLIGIBLE 1e-60  // A squared length, where the largest element is about 1.
#define MOST_SWEEPS 40

typedef double Column[LENGTH | 1];

DEVICE double inner(const Column x, const Column y) {
  double sum = 0;
  for (int i = 0; i < M; ++i) sum += x[i] * y[i];
  return sum;
}

// Makes two columns orthogonal. False if they were.
DEVICE bool rotate(Column x, Column y) {
  double xx = 0, yy = 0, xy = 0;
  for (int i = 0; i < M; ++i) xx += x[i] * x[i], yy += y[i] * y[i], xy += x[i] * y[i];
  const double tolerance = sizeof(T) == 4 ? 1e-22 : 5e-32 * M;
  if (!(xx > NEGLIGIBLE && yy > NEGLIGIBLE && xy * xy > tolerance * xx * yy)) return false;
  const double gap = yy - xx, root = sqrt(gap * gap + 4 * xy * xy);
  const double tangent = 2 * xy / (gap < 0 ? gap - root : gap + root);
  const double c = rsqrt(1 + tangent * tangent), s = c * tangent;
  for (int i = 0; i < LENGTH; ++i) {
    const double first = x[i], second = y[i];
    x[i] = c * first - s * second, y[i] = s * first + c * second;
  }
  return true;
}

// Fills a column of zeros with a unit vector that is orthogonal to the others.
DEVICE void complete(Column* columns, int empty) {
  int axis = 0;
  double least = 2;
  for (int i = 0; i < M; ++i) {
    double covered = 0;
    for (int j = 0; j < BASIS; ++j) covered += columns[j][i] * columns[j][i];
    if (covered < least) axis = i, least = covered;
  }
  for (int i = 0; i < M; ++i) {
    double rest = i == axis;
    for (int j = 0; j < BASIS; ++j) rest -= j == empty ? 0 : columns[j][i] * columns[j][axis];
    columns[empty][i] = rest * rsqrt(1 - least);
  }
}

// Singular values descend and eigenvalues ascend. `right` holds its vectors in rows.
extern "C" __global__ void __launch_bounds__(32)
    decompose(const Long count, const T* a, T* left, T* values, T* right) {
  __shared__ Column stack[32 / TEAM][BASIS];
  __shared__ double sizes[32 / TEAM][BASIS];
  const int member = threadIdx.x % TEAM;
  const Long number = min((Long(blockIdx.x) * 32 + threadIdx.x) / TEAM, count - 1);
  Column* columns = stack[threadIdx.x / TEAM];
  double* size = sizes[threadIdx.x / TEAM];
  a += number * M * N;
  const auto given = [&](int i, int j) { return double(a[SYMMETRIC && i < j ? j * N + i : i * N + j]); };

  double largest = 0, squares = 0;
  SHARE(i, M * N) {
    const double x = fabs(given(i / N, i % N));
    largest = x == x ? fmax(largest, x) : double(T_INFINITY);
  }
  for (int step = 1; step < TEAM; step *= 2)
    largest = fmax(largest, __shfl_xor_sync(0xffffffffu, largest, step));
  const double scale = largest > 1e-300 ? exp2(fmin(floor(log2(largest)), 1000.0)) : 1e-300;
  const double unless_finite = largest - largest, shrink = 1 / scale;
  SHARE(j, BASIS) for (int i = 0; i < LENGTH; ++i) {
    columns[j][i] = j >= N ? 0 : i < M ? given(i, j) * shrink : i - M == j;
    squares += columns[j][i] * columns[j][i];
  }
  if (SYMMETRIC) {
    for (int step = 1; step < TEAM; step *= 2) squares += __shfl_xor_sync(0xffffffffu, squares, step);
    SHARE(j, N) columns[j][j] += squares > 0 ? 1.5 * sqrt(squares) : 1;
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
    const double square = inner(columns[j], columns[j]);
    size[j] = square > NEGLIGIBLE ? sqrt(square) : 0;
    const double factor = size[j] ? 1 / size[j] : 0;
    for (int i = 0; i < M; ++i) columns[j][i] = size[j] ? columns[j][i] * factor : 0;
    if (SYMMETRIC) {  // Taking the shift off again would cost digits.
      double quotient = 0;
      for (int i = 0; i < N; ++i)
        for (int k = 0; k < N; ++k) quotient += given(i, k) * shrink * columns[j][i] * columns[j][k];
      size[j] = quotient == quotient ? quotient : 0;
    }
  }
  __syncthreads();
  if (!SYMMETRIC && member == 0)
    for (int j = 0; j < BASIS; ++j)
      if (!size[j]) complete(columns, j);
  __syncthreads();

  SHARE(j, BASIS) {
    int place = 0;
    for (int k = 0; k < BASIS; ++k)
      place += size[k] == size[j] ? k < j : (size[k] < size[j]) == SYMMETRIC;
    for (int i = 0; i < M; ++i) left[(number * M + i) * BASIS + place] = T(columns[j][i] + unless_finite);
    if (place >= N) continue;
    values[number * N + place] = T(size[j] * scale + unless_finite);
    for (int i = M; i < LENGTH; ++i) right[(number * N + place) * N + i - M] = T(columns[j][i] + unless_finite);
  }
}
