// Matrix products on tensor cores for attention.cu. Each warp keeps 16 rows of one matrix in
// registers and meets the rows of another, a tile at a time, in shared memory.
//
// The host defines STORED, the arrays' type, and BITS, its size; WIDTH, the depth of a head rounded
// up to a multiple of 32; PIECE, the values of a row that are aligned and can be copied as one; and
// EXACT, which asks for float32 accuracy from three TF32 products. T is float and V is 4.

constexpr int THREADS = 128;
constexpr int OWNED = THREADS / 32 * 16;  // Rows that a block keeps in registers.
// Rows that it stages at once. Four tiles must fit in 48 KiB: two in use and two on their way.
constexpr int TILE = WIDTH * BITS <= 1024 ? 64 : WIDTH * BITS <= 2048 ? 32 : 16;
constexpr int STEP = WIDTH > 64 ? 16 : 32;  // Rows of a tile that a warp scores at once.
constexpr int PITCH = WIDTH + 128 / BITS;   // Free of bank conflicts for both products.
constexpr int RESIDENT = BITS == 16 && WIDTH <= 64 ? 3 : 1;  // Blocks to leave registers for.
constexpr int RUN = BITS / 8, RUNS = WIDTH / 4 / RUN;

typedef STORED (*Tile)[PITCH];

// The rows of one head of one sample. Anything outside them reads as zero.
struct Matrix {
  STORED* data;
  long long step;
  int rows, depth;
  DEVICE bool holds(int row, int column) const { return row < rows && column < depth; }
  DEVICE STORED* at(int row, int column) const { return data + row * step + column; }
};

// N neighbours that move as one.
template <int N>
union alignas(N * sizeof(STORED)) Run {
  unsigned word[N * BITS / 32];
  STORED lane[N];
};

// Four threads, a quad, share rows quad() and quad() + 8 of their warp's 16.
DEVICE int quad() { return threadIdx.x % 32 / 4; }
DEVICE int member() { return threadIdx.x % 4; }

// A thread's share of 16 x WIDTH values, as sums and as the left side of a product.
typedef float Rows[2][RUNS][RUN];
typedef Run<RUN> Factor[2][RUNS];
DEVICE int rows_column(int run) {
  return BITS == 16 ? run * 8 + member() * 2 : run / 2 * 32 + member() * 8 + run % 2 * 4;
}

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

// Each of the two defines `rounded`, which prepares a value for the tensor cores; `score`, which is
// x times the transpose of STEP staged rows; and `accumulate`, which adds s times them to x.
#if BITS == 16
#include "attention_16_bits.cuh"
#else
#include "attention_tf32.cuh"
#endif

template <int N>
DEVICE Run<N> read(const Matrix& from, int row, int column) {
  return from.holds(row, column) ? *reinterpret_cast<Run<N>*>(from.at(row, column)) : Run<N>{};
}

DEVICE void read_factor(const Matrix& from, int first, Factor& to) {
  EACH(r, 2) EACH(run, RUNS) {
    to[r][run] = read<RUN>(from, first + quad() + 8 * r, rows_column(run));
    EACH(k, RUN) to[r][run].lane[k] = rounded(to[r][run].lane[k]);
  }
}

// This thread's share of the product of row r of each.
DEVICE float dot(const Factor& a, const Factor& b, int r) {
  float sum = 0;
  EACH(run, RUNS) EACH(k, RUN) sum += float(a[r][run].lane[k]) * float(b[r][run].lane[k]);
  return sum;
}

DEVICE void scale_row(Rows& x, int r, float factor) {
  EACH(run, RUNS) EACH(k, RUN) x[r][run][k] *= factor;
}

DEVICE void write_rows(const Matrix& to, int first, const Rows& from) {
  EACH(r, 2) EACH(run, RUNS) {
    const int row = first + quad() + 8 * r, column = rows_column(run);
    Run<RUN> values;
    EACH(k, RUN) values.lane[k] = STORED(from[r][run][k]);
    if (to.holds(row, column)) *reinterpret_cast<Run<RUN>*>(to.at(row, column)) = values;
  }
}

// Calls visit(row, column) for this thread's pieces of a tile.
template <class Visit>
DEVICE void each_piece(Visit visit) {
  constexpr unsigned ACROSS = WIDTH / PIECE;
  EACH(i, TILE * ACROSS / THREADS) {
    if (THREADS % ACROSS == 0) {  // The compiler then sees that all lie in one column.
      visit(i * (THREADS / ACROSS) + threadIdx.x / ACROSS, threadIdx.x % ACROSS * PIECE);
    } else {
      visit((i * THREADS + threadIdx.x) / ACROSS, (i * THREADS + threadIdx.x) % ACROSS * PIECE);
    }
  }
}

#if PIECE * BITS == 128
#define COPY_PIECE "cp.async.cg.shared.global [%0], [%1], 16, %2;"
#else
#define COPY_PIECE "cp.async.ca.shared.global [%0], [%1], 8, %2;"
#endif

// The whole block starts to copy TILE rows into shared memory, and does not wait for them.
DEVICE void fetch(const Matrix& from, int first, Tile tile) {
  each_piece([&](int row, int column) {
    const bool inside = from.holds(first + row, column);
    asm volatile(COPY_PIECE ::"r"(unsigned(__cvta_generic_to_shared(&tile[row][column]))),
                 "l"(__cvta_generic_to_global(inside ? from.at(first + row, column) : from.data)),
                 "r"(inside ? PIECE * BITS / 8 : 0)
                 : "memory");
  });
}

// Waits for this thread's pieces and prepares them for the tensor cores. True if it met a NaN or
// an infinity: adding 1 to their exponent, which is all ones, carries into the sign.
DEVICE bool receive(Tile tile) {
  constexpr unsigned SIGNS = BITS == 16 ? 0x80008000u : 0x80000000u;
  asm volatile("cp.async.wait_all;" ::: "memory");
  unsigned carries = 0;
  each_piece([&](int row, int column) {
    Run<PIECE>& staged = *reinterpret_cast<Run<PIECE>*>(&tile[row][column]);
    Run<PIECE> x = staged;
    EACH(k, PIECE * BITS / 32) carries |= (x.word[k] & EXPONENTS) + (SIGNS - EXPONENTS);
    if (BITS == 32 && !EXACT) {
      EACH(k, PIECE) x.lane[k] = rounded(x.lane[k]);
      staged = x;
    }
  });
  return carries & SIGNS;
}

// Sets what is not finite in a staged row to zero. True if there was any.
DEVICE bool cleanse(STORED* row) {
  bool found = false;
#pragma unroll 1
  for (int i = 0; i < WIDTH; ++i) {
    if (!(fabsf(float(row[i])) < T_INFINITY)) row[i] = STORED(0.0f), found = true;
  }
  return found;
}
