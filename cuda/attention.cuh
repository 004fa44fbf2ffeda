// What the attention kernels are told, and which keys each query sees. The host fills the structs,
// field by field, in cuda/kernels/attention.py.

#define EACH(i, n) _Pragma("unroll") for (int i = 0; i < (n); ++i)

constexpr float LOG2_E = 1.4426950408889634f;

// Where (N, heads, rows, depth) values lie in an array, in elements. Depth is contiguous.
struct Place {
  long long offset, sample, head, step;
  DEVICE long long of(int n, int h) const { return offset + n * sample + h * head; }
};

// The strides of an array that broadcasts to the scores.
struct Spread {
  long long sample, head, query, key;
  DEVICE long long of(int n, int h, int t, int s) const {
    return n * sample + h * head + t * query + s * key;
  }
};

struct Problem {
  Place q, k, v, y, dq, dk, dv;
  long long heads, group, queries, keys, depth, value_depth;  // `group` heads share their keys.
};

enum Causal { NOT_CAUSAL, FROM_START, FROM_END };

struct Rules {
  long long causal, window, threshold;
  Spread mask, bias;
};

#define INPUTS STORED *q_data, STORED *k_data, STORED *v_data
#define CALL                                                                    \
  const Problem p, const Rules rules, const double scale, const double boost,   \
      const int *lengths, const bool *mask, const float *bias, const unsigned *seed
#define SIGHT(sample, head) Sight(p, rules, lengths, mask, sample, head)

// Which keys the queries of one head see.
struct Sight {
  const bool* mask;
  long long query_step, key_step;
  int queries, length, window;
  int lead;  // The key at which query 0 stands.
  bool causal;

  DEVICE Sight(const Problem& p, const Rules& rules, const int* lengths, const bool* all_masks,
               int sample, int head) {
    mask = all_masks ? all_masks + rules.mask.of(sample, head, 0, 0) : nullptr;
    query_step = rules.mask.query, key_step = rules.mask.key;
    queries = int(p.queries), window = int(rules.window);
    length = lengths ? lengths[sample] : int(p.keys);
    lead = rules.causal == FROM_END ? length - queries : 0;
    causal = rules.causal != NOT_CAUSAL;
  }

  // The range of keys that matter to `count` queries from `first`.
  DEVICE int first_key(int first) const { return max(first + lead - window + 1, 0); }
  DEVICE int end_key(int first, int count) const {
    return first >= queries ? 0 : causal ? min(length, first + count + lead) : length;
  }

  // The range of queries that `count` keys from `first` matter to.
  DEVICE int first_query(int first) const { return causal ? max(first - lead, 0) : 0; }
  DEVICE int end_query(int first, int count) const {
    return first >= length ? 0 : min(queries, first + count - 1 - lead + window);
  }

  DEVICE bool sees(int query, int key) const {
    const int back = query + lead - key;
    if (key >= length || (causal && (back < 0 || back >= window))) return false;
    return !mask || (query < queries && mask[query * query_step + key * key_step]);
  }

  // Whether every query of a rectangle surely sees every key of it. The whole warp must call it,
  // with at most 32 columns.
  DEVICE bool sees_all(int query, int rows, int key, int columns) const {
    const int least = query + lead - (key + columns - 1), most = query + rows - 1 + lead - key;
    if (key + columns > length || (causal && (least < 0 || most >= window))) return false;
    if (!mask || query_step) return !mask;
    return __all_sync(0xffffffffu, mask[(key + threadIdx.x % columns) * key_step]);  // Padding.
  }
};

// MurmurHash3's finalizer. base/weighting.py has the same.
DEVICE unsigned scrambled(unsigned x) {
  x = (x ^ x >> 16) * 0x85EBCA6Bu;
  x = (x ^ x >> 13) * 0xC2B2AE35u;
  return x ^ x >> 16;
}

// Whether dropout keeps a weight. `row` counts the queries of all samples and heads.
DEVICE bool is_kept(unsigned seed, unsigned row, unsigned key, unsigned threshold) {
  return scrambled(scrambled(scrambled(row) + seed) + key * 0x9E3779B9u) >= threshold;
}
