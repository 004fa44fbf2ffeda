// Attention for one query per head, which is bound by reading the keys and values. A team of
// threads takes one key at a time; the blocks along y share a head's keys, and the last one to
// finish joins their results.
//
// The host defines STORED, the arrays' type; THREADS; TEAM, a power of two up to 32 for which
// TEAM * V covers the depth; and AHEAD, the keys that a team has in flight. T is float.
#include "attention.cuh"

constexpr int TEAMS = THREADS / TEAM, WIDTH = TEAM * V, CHUNK = TEAMS * AHEAD;

// A softmax over some of the keys: the top exponent, and sums that are relative to it.
struct Partial {
  float top, total, sum;
};

// Joins `count` of them. Each lies as WIDTH sums, the top and the total.
template <class Read>
DEVICE Partial joined(const float* parts, int count, int column, Read read) {
  Partial all = {-T_INFINITY, 0, 0};
#pragma unroll 8
  for (int i = 0; i < count; ++i) all.top = fmaxf(all.top, read(parts + i * (WIDTH + 2) + WIDTH));
  const float shift = all.top == -T_INFINITY ? 0.0f : all.top;
#pragma unroll 8
  for (int i = 0; i < count; ++i) {
    const float* part = parts + i * (WIDTH + 2);
    const float share = exp2f(read(part + WIDTH) - shift);
    all.total += read(part + WIDTH + 1) * share;
    all.sum += read(part + column) * share;
  }
  return all;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    decode(INPUTS, STORED* y_data, float* log_sums, float* scratch, unsigned* arrivals, CALL) {
  __shared__ float teams[TEAMS][WIDTH + 2];
  const int pair = blockIdx.x, sample = pair / int(p.heads), head = pair % int(p.heads);
  const int team = threadIdx.x / TEAM, column = threadIdx.x % TEAM * V;
  float q[V] = {};
  if (column < p.depth) load(q_data + p.q.of(sample, head) + column, q);
  const Sight sight = SIGHT(sample, head);
  const int begin = sight.first_key(0), end = sight.end_key(0, 1);
  const int shares = max(min((end - begin + CHUNK - 1) / CHUNK, int(gridDim.y)), 1);
  if (blockIdx.y >= shares) return;

  // Past the end a thread reads something valid and ignores it. A load under a condition would be
  // waited for before the next one starts.
  typedef const Pack<STORED>* From;
  const bool has_key = column < p.depth;
  const int shared = head / int(p.group);
  const STORED* keys = k_data + p.k.of(sample, shared) + (has_key ? column : 0);
  const STORED* values = v_data + p.v.of(sample, shared) + (column < p.value_depth ? column : 0);
  const float factor = float(scale) * LOG2_E;
  float top = -T_INFINITY, total = 0, sums[V] = {};
  for (int start = begin + blockIdx.y * CHUNK; start < end; start += shares * CHUNK) {
    Pack<STORED> k[AHEAD], v[AHEAD];
    float s[AHEAD], highest = top;
    bool seen[AHEAD];
    const auto key = [&](int i) { return min(start + i * TEAMS + team, end - 1); };
    EACH(i, AHEAD) k[i] = *From(keys + key(i) * p.k.step);
    EACH(i, AHEAD) v[i] = *From(values + key(i) * p.v.step);
    EACH(i, AHEAD) s[i] = 0, seen[i] = start + i * TEAMS + team < end;
    if (sight.mask) EACH(i, AHEAD) seen[i] &= sight.mask[key(i) * sight.key_step];
    if (bias) EACH(i, AHEAD) s[i] = bias[rules.bias.of(sample, head, 0, key(i))] * LOG2_E;
    EACH(i, AHEAD) {
      float product = 0;
      LANES(j) product += q[j] * float(k[i].lane[j]);
      product = has_key ? product : 0.0f;
      for (int step = TEAM / 2; step > 0; step /= 2)
        product += __shfl_xor_sync(0xffffffffu, product, step);
      s[i] = seen[i] ? product * factor + s[i] : -T_INFINITY;
      highest = fmaxf(highest, s[i]);
    }
    const float shift = highest == -T_INFINITY ? 0.0f : highest, fade = exp2f(top - shift);
    top = highest;
    total *= fade;
    LANES(j) sums[j] *= fade;
    EACH(i, AHEAD) {
      const float weight = exp2f(s[i] - shift);
      total += weight;
      LANES(j) sums[j] = seen[i] ? sums[j] + weight * float(v[i].lane[j]) : sums[j];
    }
  }
  LANES(j) teams[team][column + j] = sums[j];
  if (column == 0) teams[team][WIDTH] = top, teams[team][WIDTH + 1] = total;
  __syncthreads();

  const int own = threadIdx.x;  // From here on a thread has one column of the result.
  Partial all = {};
  if (own < WIDTH) all = joined(teams[0], TEAMS, own, [](const float* x) { return *x; });
  if (shares > 1) {
    float* parts = scratch + pair * gridDim.y * (WIDTH + 2);
    float* part = parts + blockIdx.y * (WIDTH + 2);
    if (own < WIDTH) part[own] = all.sum;
    if (own == 0) part[WIDTH] = all.top, part[WIDTH + 1] = all.total;
    if (!last_to_arrive(arrivals + pair, shares)) return;
    if (own < WIDTH) all = joined(parts, shares, own, [](const float* x) { return __ldcg(x); });
  }
  const bool blind = all.total == 0;
  if (own < p.value_depth)
    y_data[p.y.of(sample, head) + own] = STORED(blind ? 0.0f : all.sum / all.total);
  if (own == 0) log_sums[pair] = blind ? T_INFINITY : (all.top + log2f(all.total)) / LOG2_E;
}
