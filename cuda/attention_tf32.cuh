// The products of attention_tiles.cuh for float32.

constexpr unsigned EXPONENTS = 0x7f800000u;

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

// A sum may take its terms in any order, so both sides use the order of Rows, in which a thread
// loads 16 bytes at once.
DEVICE void score(const Factor& x, Tile tile, Scores& s) {
  EACH(r, 2) EACH(j, STEP / 4) s[r][j] = 0;
  EACH(run, RUNS) EACH(j, STEP / 8) {
    const float *upper = x[0][run].lane, *lower = x[1][run].lane;
    float b[4];
    load(&tile[8 * j + quad()][rows_column(run)], b);
    EACH(pair, 2) {
      const int k = 2 * pair;
      const float a[4] = {upper[k], lower[k], upper[k + 1], lower[k + 1]};
      const float column[2] = {b[k], b[k + 1]};
      multiply_add(s[0][2 * j], s[0][2 * j + 1], s[1][2 * j], s[1][2 * j + 1], a, column);
    }
  }
}

// Taking terms in the order of Scores spares any shuffle.
DEVICE void accumulate(const Scores& s, Tile tile, Rows& x) {
  EACH(j, STEP / 8) {
    const float a[4] = {rounded(s[0][2 * j]), rounded(s[1][2 * j]), rounded(s[0][2 * j + 1]),
                        rounded(s[1][2 * j + 1])};
    EACH(c, WIDTH / 32) {
      float b[2][4];
      EACH(i, 2) load(&tile[scores_column(2 * j + i)][32 * c + 4 * quad()], b[i]);
      LANES(k) {
        const float column[2] = {b[0][k], b[1][k]};
        multiply_add(x[0][2 * c][k], x[0][2 * c + 1][k], x[1][2 * c][k], x[1][2 * c + 1][k], a,
                     column);
      }
    }
  }
}
