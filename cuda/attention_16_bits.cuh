// The products of attention_tiles.cuh for float16 and bfloat16. A word holds two values.

template <class Stored>
constexpr bool IS_HALF = false;
template <>
constexpr bool IS_HALF<Half> = true;

constexpr unsigned EXPONENTS = IS_HALF<STORED> ? 0x7c007c00u : 0x7f807f80u;

DEVICE STORED rounded(STORED x) { return x; }

DEVICE unsigned word_of(float low, float high) {
  unsigned word;
  if (IS_HALF<STORED>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

#define MMA(type)                                                          \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "       \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"    \
      : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])     \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// Adds a (16 x 16) times b (16 x 8), each spread over the warp, to two values of each of two rows.
DEVICE void multiply_add(float* upper, float* lower, const unsigned (&a)[4], const unsigned* b) {
  if (IS_HALF<STORED>) {
    MMA("f16");
  } else {
    MMA("bf16");
  }
}

#define LOAD_MATRICES(mode)                                                              \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" mode ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])                          \
               : "r"(unsigned(__cvta_generic_to_shared(row)))                            \
               : "memory")

// Spreads four 8 x 8 matrices over the warp. Each thread names one of their 32 rows.
template <bool TRANSPOSED>
DEVICE void load_matrices(const STORED* row, unsigned (&b)[4]) {
  if (TRANSPOSED) {
    LOAD_MATRICES(".trans");
  } else {
    LOAD_MATRICES("");
  }
}

DEVICE void score(const Factor& x, Tile tile, Scores& s) {
  const int lane = threadIdx.x % 32;
  EACH(r, 2) EACH(j, STEP / 4) s[r][j] = 0;
  EACH(c, WIDTH / 32) EACH(j, STEP / 8) {
    unsigned b[4];
    load_matrices<false>(&tile[8 * j + lane % 8][32 * c + lane / 8 * 8], b);
    EACH(i, 2) {
      const int run = 4 * c + 2 * i;
      const unsigned a[4] = {x[0][run].word[0], x[1][run].word[0], x[0][run + 1].word[0],
                             x[1][run + 1].word[0]};
      multiply_add(&s[0][2 * j], &s[1][2 * j], a, b + 2 * i);
    }
  }
}

DEVICE void accumulate(const Scores& s, Tile tile, Rows& x) {
  const int lane = threadIdx.x % 32;
  EACH(j, STEP / 16) {
    unsigned a[4];
    EACH(i, 4) a[i] = word_of(s[i % 2][4 * j + i / 2 * 2], s[i % 2][4 * j + i / 2 * 2 + 1]);
    EACH(c, WIDTH / 16) {
      unsigned b[4];
      load_matrices<true>(&tile[16 * j + lane % 16][16 * c + lane / 16 * 8], b);
      EACH(i, 2) multiply_add(x[0][2 * c + i], x[1][2 * c + i], a, b + 2 * i);
    }
  }
}
