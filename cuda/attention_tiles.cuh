// Matrix products on tensor cores for attention.cu. Each warp keeps 16 rows of one matrix in
// registers and meets the rows of another, a tile at a time, in shared memory.
//
// The host defines STORED, the arrays' type; WIDTH, the depth of a head rounded up to a multiple of
// 32; and EXACT, which asks for float32 accuracy from three TF32 products. T is float and V is 4.

constexpr int THREADS = 128;
constexpr int OWNED = THREADS / 32 * 16;     // Rows that a block keeps in registers.
constexpr int TILE = WIDTH <= 64 ? 64 : 32;  // Rows that it stages at once.
constexpr int STEP = 32;                     // Rows of a tile that a warp scores at once.
constexpr int PITCH = WIDTH + 4;             // Free of bank conflicts for both products below.

#define EACH(i, n) _Pragma("unroll") for (int i = 0; i < (n); ++i)

// The rows of one head of one sample. Anything outside them reads as zero.
struct Matrix {
  STORED* data;
  long long step;
  int rows, depth;
};

// Four threads, a quad, share rows quad() and quad() + 8 of their warp's 16.
DEVICE int quad() { return threadIdx.x % 32 / 4; }
DEVICE int member() { return threadIdx.x % 4; }

// A thread's share of 16 x WIDTH values: of each of its two rows, 8 neighbours out of every 32.
typedef float Rows[2][WIDTH / 16][4];
DEVICE int rows_column(int part) { return part / 2 * 32 + member() * 8 + part % 2 * 4; }

// A thread's share of 16 x STEP values: of each of its two rows, 2 neighbours out of every 8.
typedef float Scores[2][STEP / 4];
DEVICE int scores_column(int j) { return j / 2 * 8 + member() * 2 + j % 2; }

DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(0xffffffffu, x, 1);
  return x + __shfl_xor_sync(0xffffffffu, x, 2);
}

DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(0xffffffffu, x, 1));
  return fmaxf(x, __shfl_xor_sync(0xffffffffu, x, 2));
}

DEVICE float to_tf32(float x) {
  unsigned bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return __uint_as_float(bits);
}

// Tensor cores would cut off the low bits, which biases every sum towards zero.
DEVICE float rounded(float x) { return EXACT ? x : to_tf32(x); }

// c (16 x 8) += a (16 x 8) times b (8 x 8), each spread over the warp.
DEVICE void mma(float (&c)[4], const float (&a)[4], const float (&b)[2]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
        "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b[0])), "r"(__float_as_uint(b[1])));
}

template <int N>
DEVICE void split(const float (&x)[N], float (&high)[N], float (&low)[N]) {
  EACH(i, N) {
    high[i] = to_tf32(x[i]);
    low[i] = x[i] - high[i];
  }
}

DEVICE void multiply_add(float& c0, float& c1, float& c2, float& c3, const float (&a)[4],
                         const float (&b)[2]) {
  float c[4] = {c0, c1, c2, c3};
  if (EXACT) {
    // Tensor cores also truncate as they add, so the running sum is kept outside them.
    float a_high[4], a_low[4], b_high[2], b_low[2], term[4] = {};
    split(a, a_high, a_low);
    split(b, b_high, b_low);
    mma(term, a_low, b_high);
    mma(term, a_high, b_low);
    mma(term, a_high, b_high);
    EACH(i, 4) c[i] += term[i];
  } else {
    mma(c, a, b);
  }
  c0 = c[0], c1 = c[1], c2 = c[2], c3 = c[3];
}

DEVICE void read(const Matrix& from, int row, int column, float (&to)[4]) {
  LANES(k) to[k] = 0;
  if (row < from.rows && column < from.depth) load(from.data + row * from.step + column, to);
}

DEVICE void read_rows(const Matrix& from, int first, Rows& to) {
  EACH(r, 2) EACH(part, WIDTH / 16) {
    read(from, first + quad() + 8 * r, rows_column(part), to[r][part]);
  }
}

DEVICE void round_rows(Rows& x) {
  EACH(r, 2) EACH(part, WIDTH / 16) LANES(k) x[r][part][k] = rounded(x[r][part][k]);
}

DEVICE void scale_row(Rows& x, int r, float factor) {
  EACH(part, WIDTH / 16) LANES(k) x[r][part][k] *= factor;
}

DEVICE void write_rows(const Matrix& to, int first, const Rows& from) {
  EACH(r, 2) EACH(part, WIDTH / 16) {
    const int row = first + quad() + 8 * r, column = rows_column(part);
    if (row < to.rows && column < to.depth) store(to.data + row * to.step + column, from[r][part]);
  }
}

// The whole block copies TILE rows into shared memory.
DEVICE void stage(const Matrix& from, int first, float* tile) {
  constexpr int ACROSS = WIDTH / 4, COUNT = TILE * ACROSS / THREADS;
  float x[COUNT][4];
  EACH(i, COUNT) {  // All loads come first, so that they are in flight together.
    const int at = i * THREADS + threadIdx.x;
    read(from, first + at / ACROSS, at % ACROSS * 4, x[i]);
  }
  EACH(i, COUNT) {
    const int at = i * THREADS + threadIdx.x;
    LANES(k) x[i][k] = rounded(x[i][k]);
    store(tile + at / ACROSS * PITCH + at % ACROSS * 4, x[i]);
  }
}

// s = x times the transpose of STEP staged rows. A sum may take its terms in any order, so both
// sides use the order of Rows, in which a thread loads 16 bytes at once.
DEVICE void score(const Rows& x, const float* tile, Scores& s) {
  EACH(r, 2) EACH(j, STEP / 4) s[r][j] = 0;
  EACH(part, WIDTH / 16) EACH(j, STEP / 8) {
    float b[4];
    load(tile + (8 * j + quad()) * PITCH + rows_column(part), b);
    EACH(pair, 2) {
      const int k = 2 * pair;
      const float a[4] = {x[0][part][k], x[1][part][k], x[0][part][k + 1], x[1][part][k + 1]};
      const float column[2] = {b[k], b[k + 1]};
      multiply_add(s[0][2 * j], s[0][2 * j + 1], s[1][2 * j], s[1][2 * j + 1], a, column);
    }
  }
}

// x += s times STEP staged rows. Taking terms in the order of Scores spares any shuffle.
DEVICE void accumulate(const Scores& s, const float* tile, Rows& x) {
  EACH(j, STEP / 8) {
    const float a[4] = {rounded(s[0][2 * j]), rounded(s[1][2 * j]), rounded(s[0][2 * j + 1]),
                        rounded(s[1][2 * j + 1])};
    EACH(c, WIDTH / 32) {
      float b[2][4];
      EACH(i, 2) load(tile + scores_column(2 * j + i) * PITCH + 32 * c + 4 * quad(), b[i]);
      LANES(k) {
        const float column[2] = {b[0][k], b[1][k]};
        multiply_add(x[0][2 * c][k], x[0][2 * c + 1][k], x[1][2 * c][k], x[1][2 * c + 1][k], a,
                     column);
      }
    }
  }
}
