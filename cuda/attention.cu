// Attention that never writes out its weights. Forward keeps each query's log-sum-exp, from which
// backward recomputes them: once for dq and once for dk and dv, so that no sum needs atomics.
#include "attention_tiles.cuh"

constexpr float LOG2_E = 1.4426950408889634f;

// Where (N, heads, rows, depth) values lie in an array, in elements. A gradient lies like its value.
#define PLACE(x)                                                                    \
  const long long x##_offset, const long long x##_sample, const long long x##_head, \
      const long long x##_step
#define MATRIX(x, like, rows, depth)                                                          \
  Matrix{x##_data + like##_offset + sample * like##_sample + head * like##_head, like##_step, \
         int(rows), int(depth)}

#define INPUTS STORED *q_data, STORED *k_data, STORED *v_data
#define PROBLEM                                                                                \
  PLACE(q), PLACE(k), PLACE(v), PLACE(y), const long long heads, const long long queries,      \
      const long long keys, const long long depth, const long long value_depth,                \
      const double scale, const long long causal, const int *lengths, const bool *mask,        \
      const long long mask_sample, const long long mask_head, const long long mask_query,      \
      const long long mask_key

// Finds this block's head, and the first of the `rows` that the block and this warp own. Blocks of
// one head are neighbours, so that they find each other's tiles in the cache.
#define LOCATE(rows, backwards)                                                              \
  const int blocks = (int(rows) + OWNED - 1) / OWNED, index = blockIdx.x % blocks;           \
  const int pair = blockIdx.x / blocks, sample = pair / int(heads), head = pair % int(heads); \
  const int block_first = (backwards ? blocks - 1 - index : index) * OWNED;                  \
  const int first = block_first + threadIdx.x / 32 * 16;                                     \
  const int length = lengths ? lengths[sample] : int(keys);                                  \
  const Sight sight{mask ? mask + sample * mask_sample + head * mask_head : nullptr,         \
                    mask_query, mask_key, int(queries), length, causal != 0};                \
  const float to_exponent = float(scale) * LOG2_E;

// Which keys each query of one head sees.
struct Sight {
  const bool* mask;
  long long query_step, key_step;
  int queries, length;
  bool causal;

  // How many leading keys matter to `count` queries.
  DEVICE int reach(int first, int count) const {
    return first >= queries ? 0 : causal ? min(length, first + count) : length;
  }

  DEVICE bool sees(int query, int key) const {
    if (key >= length || (causal && key > query)) return false;
    return !mask || (query < queries && mask[query * query_step + key * key_step]);
  }

  // Sets the hidden scores to `value`. Their rows are queries, or keys if TRANSPOSED.
  template <bool TRANSPOSED>
  DEVICE void hide(Scores& s, int first_row, int first_column, float value) const {
    const int first_query = TRANSPOSED ? first_column : first_row;
    const int last_key = (TRANSPOSED ? first_row + 16 : first_column + STEP) - 1;
    if (!mask && last_key < length && !(causal && last_key > first_query)) return;
    EACH(r, 2) EACH(j, STEP / 4) {
      const int row = first_row + quad() + 8 * r, column = first_column + scores_column(j);
      if (!(TRANSPOSED ? sees(column, row) : sees(row, column))) s[r][j] = value;
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    forward(INPUTS, STORED* y_data, float* log_sums, PROBLEM) {
  __shared__ __align__(16) float k_tile[TILE * PITCH];
  __shared__ __align__(16) float v_tile[TILE * PITCH];
  LOCATE(queries, true);  // Late queries have the most work, so they start first.
  Rows q, y = {};
  read_rows(MATRIX(q, q, queries, depth), first, q);
  round_rows(q);
  float top[2] = {-T_INFINITY, -T_INFINITY}, total[2] = {};

  for (int start = 0; start < sight.reach(block_first, OWNED); start += TILE) {
    __syncthreads();
    stage(MATRIX(k, k, length, depth), start, k_tile);
    stage(MATRIX(v, v, length, value_depth), start, v_tile);
    __syncthreads();
#pragma unroll 1
    for (int at = 0; at < TILE && start + at < sight.reach(first, 16); at += STEP) {
      Scores s;
      score(q, k_tile + at * PITCH, s);
      EACH(r, 2) EACH(j, STEP / 4) s[r][j] *= to_exponent;
      sight.hide<false>(s, first, start + at, -T_INFINITY);
      EACH(r, 2) {
        float highest = top[r];
        EACH(j, STEP / 4) highest = fmaxf(highest, s[r][j]);
        highest = quad_max(highest);
        const float shift = highest == -T_INFINITY ? 0.0f : highest;
        const float fade = exp2f(top[r] - shift);
        top[r] = highest;
        total[r] *= fade;
        scale_row(y, r, fade);
        EACH(j, STEP / 4) total[r] += s[r][j] = exp2f(s[r][j] - shift);
      }
      accumulate(s, v_tile + at * PITCH, y);
    }
  }

  EACH(r, 2) {
    const float sum = quad_sum(total[r]);
    const int row = first + quad() + 8 * r;
    scale_row(y, r, sum == 0 ? 0.0f : 1 / sum);
    if (row < queries && member() == 0)
      log_sums[pair * queries + row] = sum == 0 ? T_INFINITY : (top[r] + log2f(sum)) / LOG2_E;
  }
  write_rows(MATRIX(y, y, queries, value_depth), first, y);
}

// Also writes `means`, each query's weighted mean of the gradient of its weights, which is dy . y.
extern "C" __global__ void __launch_bounds__(THREADS)
    backward_queries(INPUTS, STORED* y_data, STORED* dy_data, STORED* dq_data,
                     const float* log_sums, float* means, PROBLEM) {
  __shared__ __align__(16) float k_tile[TILE * PITCH];
  __shared__ __align__(16) float v_tile[TILE * PITCH];
  LOCATE(queries, true);
  Rows q, y, dy, dq = {};
  read_rows(MATRIX(q, q, queries, depth), first, q);
  read_rows(MATRIX(y, y, queries, value_depth), first, y);
  read_rows(MATRIX(dy, y, queries, value_depth), first, dy);
  round_rows(q);
  round_rows(dy);
  float shift[2], mean[2] = {};
  EACH(r, 2) {
    const int row = first + quad() + 8 * r;
    EACH(part, WIDTH / 16) LANES(k) mean[r] += dy[r][part][k] * y[r][part][k];
    mean[r] = quad_sum(mean[r]);
    shift[r] = row < queries ? log_sums[pair * queries + row] * LOG2_E : T_INFINITY;
    if (row < queries && member() == 0) means[pair * queries + row] = mean[r];
  }

  for (int start = 0; start < sight.reach(block_first, OWNED); start += TILE) {
    __syncthreads();
    stage(MATRIX(k, k, length, depth), start, k_tile);
    stage(MATRIX(v, v, length, value_depth), start, v_tile);
    __syncthreads();
#pragma unroll 1
    for (int at = 0; at < TILE && start + at < sight.reach(first, 16); at += STEP) {
      Scores s, ds;
      score(q, k_tile + at * PITCH, s);
      score(dy, v_tile + at * PITCH, ds);
      EACH(r, 2) EACH(j, STEP / 4) {
        ds[r][j] = exp2f(s[r][j] * to_exponent - shift[r]) * (ds[r][j] - mean[r]);
      }
      sight.hide<false>(ds, first, start + at, 0);
      accumulate(ds, k_tile + at * PITCH, dq);
    }
  }
  EACH(r, 2) scale_row(dq, r, float(scale));
  write_rows(MATRIX(dq, q, queries, depth), first, dq);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    backward_keys(INPUTS, STORED* dy_data, STORED* dk_data, STORED* dv_data,
                  const float* log_sums, const float* means, PROBLEM) {
  __shared__ __align__(16) float q_tile[TILE * PITCH];
  __shared__ __align__(16) float dy_tile[TILE * PITCH];
  __shared__ float shift[TILE];
  __shared__ float mean[TILE];
  LOCATE(keys, false);
  Rows k, v, dk = {}, dv = {};
  read_rows(MATRIX(k, k, length, depth), first, k);
  read_rows(MATRIX(v, v, length, value_depth), first, v);
  round_rows(k);
  round_rows(v);

  const int end = block_first < length ? int(queries) : 0;
  for (int start = causal ? block_first : 0; start < end; start += TILE) {
    __syncthreads();
    if (threadIdx.x < TILE) {
      const int row = start + threadIdx.x;
      shift[threadIdx.x] = row < end ? log_sums[pair * queries + row] * LOG2_E : T_INFINITY;
      mean[threadIdx.x] = row < end ? means[pair * queries + row] : 0.0f;
    }
    stage(MATRIX(q, q, queries, depth), start, q_tile);
    stage(MATRIX(dy, y, queries, value_depth), start, dy_tile);
    __syncthreads();
#pragma unroll 1
    for (int at = 0; at < TILE && start + at < end; at += STEP) {
      if (first >= length || (causal && start + at + STEP <= first)) continue;
      Scores s, ds;
      score(k, q_tile + at * PITCH, s);
      EACH(r, 2) EACH(j, STEP / 4) {
        s[r][j] = exp2f(s[r][j] * to_exponent - shift[at + scores_column(j)]);
      }
      sight.hide<true>(s, first, start + at, 0);
      accumulate(s, dy_tile + at * PITCH, dv);
      score(v, dy_tile + at * PITCH, ds);
      EACH(r, 2) EACH(j, STEP / 4) ds[r][j] = s[r][j] * (ds[r][j] - mean[at + scores_column(j)]);
      accumulate(ds, q_tile + at * PITCH, dk);
    }
  }
  EACH(r, 2) scale_row(dk, r, float(scale));
  write_rows(MATRIX(dk, k, keys, depth), first, dk);
  write_rows(MATRIX(dv, v, keys, value_depth), first, dv);
}
