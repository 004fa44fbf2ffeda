// Attention that never writes out its weights. Forward keeps each query's log-sum-exp, from which
// backward recomputes them: once for dq and once for dk and dv, so that none needs atomics.
//
// Besides what attention_tiles.cuh needs, the host defines MASKED, BIASED and DROPS, each 0 or 1.
#include "attention.cuh"
#include "attention_tiles.cuh"

#define MATRIX(x, place, head, rows, depth) \
  Matrix{x##_data + p.place.of(sample, head), p.place.step, int(rows), int(p.depth)}

// Finds this block's sample and head, and the first of the `rows` that the block and this warp
// own. Blocks of one head are neighbours, so that they find each other's tiles in the cache.
#define LOCATE(heads, rows, backwards)                                                \
  const int blocks = (int(rows) + OWNED - 1) / OWNED, index = blockIdx.x % blocks;    \
  const int pair = blockIdx.x / blocks, sample = pair / int(heads);                   \
  const int own_head = pair % int(heads);                                             \
  const int block_first = (backwards ? blocks - 1 - index : index) * OWNED;           \
  const int first = block_first + threadIdx.x / 32 * 16;

// Calls visit(score, query, key) for this thread's scores. Their rows are keys if TRANSPOSED.
template <bool TRANSPOSED, class Visit>
DEVICE void each_score(Scores& s, int first_row, int first_column, Visit visit) {
  EACH(r, 2) EACH(j, STEP / 4) {
    const int row = first_row + quad() + 8 * r, column = first_column + scores_column(j);
    visit(s[r][j], TRANSPOSED ? column : row, TRANSPOSED ? row : column);
  }
}

// What one head does to a warp's scores, given their first row and column.
template <bool TRANSPOSED>
struct Head {
  Sight sight;
  const float* bias;
  long long query_step, key_step;
  float scale, boost;
  unsigned seed, first_row, threshold;

  // From products to exponents of 2.
  DEVICE void adjust(Scores& s, int row, int column) const {
    each_score<TRANSPOSED>(s, row, column, [&](float& x, int query, int key) {
      x *= scale * LOG2_E;
      if (BIASED && query < sight.queries && key < sight.length)
        x += bias[query * query_step + key * key_step] * LOG2_E;
    });
  }

  DEVICE void hide(Scores& s, int row, int column, float value) const {
    if (TRANSPOSED ? sight.sees_all(column, STEP, row, 16) : sight.sees_all(row, 16, column, STEP))
      return;
    each_score<TRANSPOSED>(s, row, column, [&](float& x, int query, int key) {
      if (!sight.sees(query, key)) x = value;
    });
  }

  DEVICE void drop(Scores& s, int row, int column) const {
    if (!DROPS) return;
    each_score<TRANSPOSED>(s, row, column, [&](float& x, int query, int key) {
      x *= is_kept(seed, first_row + query, key, threshold) ? boost : 0.0f;
    });
  }
};

#define HEAD(transposed, h)                                                                       \
  Head<transposed>{Sight(p, rules, lengths, MASKED ? mask : nullptr, sample, h),                  \
                   bias + rules.bias.of(sample, h, 0, 0), rules.bias.query, rules.bias.key,       \
                   float(scale), float(boost), DROPS ? *seed : 0u,                                \
                   unsigned((sample * p.heads + h) * p.queries), unsigned(rules.threshold)}

// Receives two tiles of the same rows. The weight 0 of a hidden row would pass on a NaN in
// `summed`, so such a NaN is moved to `scored`: it then spoils only scores, which can be hidden.
DEVICE void receive_both(Tile summed, Tile scored) {
  receive(scored);
  if (!__syncthreads_or(receive(summed))) return;
  if (threadIdx.x < TILE && cleanse(summed[threadIdx.x])) scored[threadIdx.x][0] = STORED(T_NAN);
  __syncthreads();
}

// Two tiles take turns: one is fetched while the other is worked on.
#define TILES(name) __shared__ __align__(16) STORED name[2][TILE][PITCH]
#define FETCH_KEYS(start, turn)                                               \
  if (start < end) {                                                          \
    fetch(MATRIX(k, k, shared_head, end, depth), start, k_tiles[turn]);       \
    fetch(MATRIX(v, v, shared_head, end, value_depth), start, v_tiles[turn]); \
  }

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    forward(INPUTS, STORED* y_data, float* log_sums, CALL) {
  TILES(k_tiles);
  TILES(v_tiles);
  LOCATE(p.heads, p.queries, true);  // Late queries have the most work, so they start first.
  const auto head = HEAD(false, own_head);
  const Sight& sight = head.sight;
  const int shared_head = own_head / int(p.group);
  Factor q;
  Rows y = {};
  read_factor(MATRIX(q, q, own_head, p.queries, depth), first, q);
  float top[2] = {-T_INFINITY, -T_INFINITY}, total[2] = {};

  const int end = sight.end_key(block_first, OWNED);
  FETCH_KEYS(sight.first_key(block_first), 0);
  for (int start = sight.first_key(block_first), turn = 0; start < end; start += TILE) {
    const Tile k_tile = k_tiles[turn], v_tile = v_tiles[turn];
    receive_both(v_tile, k_tile);
    turn ^= 1;
    FETCH_KEYS(start + TILE, turn);
#pragma unroll 1
    for (int at = 0; at < TILE && start + at < sight.end_key(first, 16); at += STEP) {
      Scores s;
      score(q, k_tile + at, s);
      head.adjust(s, first, start + at);
      head.hide(s, first, start + at, -T_INFINITY);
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
      head.drop(s, first, start + at);
      accumulate(s, v_tile + at, y);
    }
  }

  EACH(r, 2) {
    const float sum = quad_sum(total[r]);
    const int row = first + quad() + 8 * r;
    scale_row(y, r, sum == 0 ? 0.0f : 1 / sum);
    if (row < p.queries && member() == 0)
      log_sums[pair * p.queries + row] = sum == 0 ? T_INFINITY : (top[r] + log2f(sum)) / LOG2_E;
  }
  write_rows(MATRIX(y, y, own_head, p.queries, value_depth), first, y);
}

// Also writes `means`, each query's weighted mean of the gradient of its weights, which is dy . y;
// and adds to `dbias`, which may be null.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    backward_queries(INPUTS, STORED* y_data, STORED* dy_data, STORED* dq_data, float* dbias,
                     const float* log_sums, float* means, CALL) {
  TILES(k_tiles);
  TILES(v_tiles);
  LOCATE(p.heads, p.queries, true);
  const auto head = HEAD(false, own_head);
  const Sight& sight = head.sight;
  const int shared_head = own_head / int(p.group);
  Factor q, y, dy;
  Rows dq = {};
  read_factor(MATRIX(q, q, own_head, p.queries, depth), first, q);
  read_factor(MATRIX(y, y, own_head, p.queries, value_depth), first, y);
  read_factor(MATRIX(dy, y, own_head, p.queries, value_depth), first, dy);
  float shift[2], mean[2];
  EACH(r, 2) {
    const int row = first + quad() + 8 * r;
    mean[r] = quad_sum(dot(dy, y, r));
    shift[r] = row < p.queries ? log_sums[pair * p.queries + row] * LOG2_E : T_INFINITY;
    if (row < p.queries && member() == 0) means[pair * p.queries + row] = mean[r];
  }

  const int end = sight.end_key(block_first, OWNED);
  FETCH_KEYS(sight.first_key(block_first), 0);
  for (int start = sight.first_key(block_first), turn = 0; start < end; start += TILE) {
    const Tile k_tile = k_tiles[turn], v_tile = v_tiles[turn];
    receive_both(k_tile, v_tile);
    turn ^= 1;
    FETCH_KEYS(start + TILE, turn);
#pragma unroll 1
    for (int at = 0; at < TILE && start + at < sight.end_key(first, 16); at += STEP) {
      Scores s, ds;
      score(q, k_tile + at, s);
      head.adjust(s, first, start + at);
      score(dy, v_tile + at, ds);
      head.drop(ds, first, start + at);
      EACH(r, 2) EACH(j, STEP / 4) ds[r][j] = exp2f(s[r][j] - shift[r]) * (ds[r][j] - mean[r]);
      head.hide(ds, first, start + at, 0);
      if (BIASED && dbias) {
        each_score<false>(ds, first, start + at, [&](float& x, int query, int key) {
          if (query < sight.queries && x != 0)
            atomicAdd(dbias + rules.bias.of(sample, own_head, query, key), x);
        });
      }
      accumulate(ds, k_tile + at, dq);
    }
  }
  EACH(r, 2) scale_row(dq, r, float(scale));
  write_rows(MATRIX(dq, dq, own_head, p.queries, depth), first, dq);
}

// A block owns keys, and goes through the queries of all heads that share them.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    backward_keys(INPUTS, STORED* dy_data, STORED* dk_data, STORED* dv_data,
                  const float* log_sums, const float* means, CALL) {
  TILES(q_tiles);
  TILES(dy_tiles);
  __shared__ float shifts[2][TILE];
  __shared__ float row_means[2][TILE];
  LOCATE(p.heads / p.group, p.keys, false);
  const int length = SIGHT(sample, 0).length;
  Factor k, v;
  Rows dk = {}, dv = {};
  read_factor(MATRIX(k, k, own_head, length, depth), first, k);
  read_factor(MATRIX(v, v, own_head, length, value_depth), first, v);

  for (int h = own_head * int(p.group), turn = 0; h < (own_head + 1) * int(p.group); ++h) {
    const auto head = HEAD(true, h);
    const Sight& sight = head.sight;
    const long long rows_before = (sample * p.heads + h) * p.queries;
    const int end = sight.end_query(block_first, OWNED);
    float next_sum, next_mean;
    const auto fetch_queries = [&](int start) {
      if (start >= end) return;
      fetch(MATRIX(q, q, h, end, depth), start, q_tiles[turn]);
      fetch(MATRIX(dy, y, h, end, value_depth), start, dy_tiles[turn]);
      const int row = start + threadIdx.x % TILE;
      next_sum = row < end ? log_sums[rows_before + row] : T_INFINITY;
      next_mean = row < end ? means[rows_before + row] : 0.0f;
    };
    fetch_queries(sight.first_query(block_first));
    for (int start = sight.first_query(block_first); start < end; start += TILE) {
      const Tile q_tile = q_tiles[turn], dy_tile = dy_tiles[turn];
      float *const shift = shifts[turn], *const mean = row_means[turn];
      if (threadIdx.x < TILE) shift[threadIdx.x] = next_sum * LOG2_E, mean[threadIdx.x] = next_mean;
      if (__syncthreads_or(receive(q_tile) | receive(dy_tile))) {  // As in receive_both.
        if (threadIdx.x < TILE && (cleanse(q_tile[threadIdx.x]) | cleanse(dy_tile[threadIdx.x])))
          shift[threadIdx.x] = T_NAN;
        __syncthreads();
      }
      turn ^= 1;
      fetch_queries(start + TILE);
#pragma unroll 1
      for (int at = 0; at < TILE && start + at < sight.end_query(first, 16); at += STEP) {
        if (start + at + STEP <= sight.first_query(first)) continue;
        Scores s, ds;
        score(k, q_tile + at, s);
        head.adjust(s, first, start + at);
        score(v, dy_tile + at, ds);
        head.drop(ds, first, start + at);
        EACH(r, 2) EACH(j, STEP / 4) {
          s[r][j] = exp2f(s[r][j] - shift[at + scores_column(j)]);
          ds[r][j] = s[r][j] * (ds[r][j] - mean[at + scores_column(j)]);
        }
        head.hide(s, first, start + at, 0);
        head.hide(ds, first, start + at, 0);
        head.drop(s, first, start + at);
        accumulate(s, dy_tile + at, dv);
        accumulate(ds, q_tile + at, dk);
      }
    }
  }
  EACH(r, 2) scale_row(dk, r, float(scale));
  write_rows(MATRIX(dk, dk, own_head, p.keys, depth), first, dk);
  write_rows(MATRIX(dv, dv, own_head, p.keys, value_depth), first, dv);
}
