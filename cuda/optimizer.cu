// Updates and norms over many tensors in one launch.
//
// Each block takes one chunk of one tensor, walked flat. W is the type of the weights. The table
// travels by value, so that a launch copies nothing from the host and can be captured.

#define CHUNK (THREADS * V)

enum Kind { FLOAT32, FLOAT64, FLOAT16, BFLOAT16, SCALED };  // SCALED is added to one of the others.
enum Setting { DUE, CLIP_NORM };                            // The first numbers of a group's row.

struct Table {
  W* weight[CAPACITY];
  void* gradient[CAPACITY];
  void* copy[CAPACITY];
  T* state[CAPACITY];
  long long size[CAPACITY];
  unsigned first_block[CAPACITY];  // Ascending; the largest number in unused places.
  unsigned short group[CAPACITY];
  unsigned char gradient_kind[CAPACITY];
  unsigned char copy_kind[CAPACITY];
};

// The V elements of a thread: from index i of a tensor that has `left` more, perhaps none.
struct Place {
  int tensor;
  unsigned chunk;
  long long i, left;
};

DEVICE Place find_place(const Table& table) {
  int tensor = 0;
#pragma unroll
  for (int step = CAPACITY > 16 ? 64 : 8; step > 0; step /= 2)
    if (tensor + step < CAPACITY && table.first_block[tensor + step] <= blockIdx.x) tensor += step;
  const unsigned chunk = blockIdx.x - table.first_block[tensor];
  const long long i = (long long)chunk * CHUNK + threadIdx.x * V;
  return {tensor, chunk, i, table.size[tensor] - i};
}

template <class Stored>
DEVICE bool is_whole_pack(const Stored* at, const Place& place) {
  return place.left >= V && (unsigned long long)at % alignof(Pack<Stored>) == 0;
}

template <class Stored>
DEVICE void read_lanes(const void* array, const Place& place, T (&to)[V]) {
  const Stored* from = static_cast<const Stored*>(array) + place.i;
  if (is_whole_pack(from, place)) return load(from, to);
  LANES(k) to[k] = k < place.left ? T(from[k]) : T(0);
}

template <class Stored>
DEVICE void write_lanes(void* array, const Place& place, const T (&from)[V]) {
  Stored* to = static_cast<Stored*>(array) + place.i;
  if (is_whole_pack(to, place)) return store(to, from);
  LANES(k) if (k < place.left) to[k] = Stored(from[k]);
}

DEVICE void read_gradient(const Table& table, const Place& place, const double* factor, T (&g)[V]) {
  const void* array = table.gradient[place.tensor];
  const int kind = table.gradient_kind[place.tensor];
  const T scale = kind >= SCALED ? T(*factor) : T(1);
  switch (kind % SCALED) {
    case FLOAT32: read_lanes<float>(array, place, g); break;
    case FLOAT64: read_lanes<double>(array, place, g); break;
    case FLOAT16: read_lanes<Half>(array, place, g); break;
    default: read_lanes<BFloat16>(array, place, g);
  }
  LANES(k) g[k] *= scale;
}

#ifdef RULE

DEVICE unsigned scramble(unsigned x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

// The value as it will be stored. With STOCHASTIC it is either neighbour, the nearer more likely.
DEVICE T rounded(T x, unsigned index, unsigned count) {
  const W nearest = W(x);
#if STOCHASTIC
  W other = nearest;
  other.bits += fabs(x) > fabs(T(nearest)) ? 1 : -1;
  const unsigned noise = scramble(scramble(scramble(count) + index) ^ __float_as_uint(x));
  if (T(noise >> 8) < (x - T(nearest)) / (T(other) - T(nearest)) * T(1 << 24)) return T(other);
#endif
  return T(nearest);
}

// `norm` is null unless the gradients are clipped or `guarded`: dropped if they are not finite.
// `consume` zeroes them, because they are sums over batches.
extern "C" __global__ void __launch_bounds__(THREADS)
    update(const Table table, const double* factor, const double* rows, const double* norm,
           const long long guarded, const long long consume) {
  const Place place = find_place(table);
  const double* row = rows + table.group[place.tensor] * ROW;
  const long long padded = (table.size[place.tensor] + V - 1) / V * V;
  T* const memory = table.state[place.tensor];
  unsigned* const counter = reinterpret_cast<unsigned*>(memory + SLOTS * padded) + place.chunk;

  // Every load is under way before the first decision has to wait for one.
  const unsigned count = *counter + 1;
  const double due = row[DUE], length = norm ? *norm : 0;
  T w[V], g[V], state[SLOTS ? SLOTS : 1][V], steps[V];
  if (place.left > 0) {
#pragma unroll
    for (int s = 0; s < SLOTS; ++s) load(memory + s * padded + place.i, state[s]);
    read_lanes<W>(table.weight[place.tensor], place, w);
    read_gradient(table, place, factor, g);
  }
  if (due == 0) return;
  if (consume && place.left > 0) {
    const T zeros[V] = {};
    write_lanes<T>(table.gradient[place.tensor], place, zeros);
  }
  if (guarded && !isfinite(length)) return;
  __syncthreads();
  if (threadIdx.x == 0) *counter = count;
  if (place.left <= 0) return;

  const T t = T(count), clip = norm ? CLIP_FACTOR(T(length), T(row[CLIP_NORM])) : T(1);
  PREPARE
  LANES(k) { RULE }
#pragma unroll
  for (int s = 0; s < SLOTS; ++s) store(memory + s * padded + place.i, state[s]);

  void* const copy = table.copy[place.tensor];
#if STEP_ONLY
  write_lanes<T>(copy, place, steps);
#else
  LANES(k) w[k] = rounded(w[k] - steps[k], unsigned(place.i + k), count);
  write_lanes<W>(table.weight[place.tensor], place, w);
  if (!copy) return;
  if (table.copy_kind[place.tensor] == FLOAT16)
    write_lanes<Half>(copy, place, w);
  else
    write_lanes<BFloat16>(copy, place, w);
#endif
}

#elif defined(NEXT_SCALE)

// `state` holds the loss scale, the run of good steps and the number of skipped ones.
extern "C" __global__ void adjust_scale(double* state, const double* norm, const double* rows,
                                        const double growth, const double backoff,
                                        const double interval) {
  if (rows[DUE] == 0) return;
  const T finite = isfinite(*norm), scale = state[0], streak = state[1], skipped = state[2];
  NEXT_SCALE
}

#else

extern "C" __global__ void __launch_bounds__(THREADS)
    accumulate(const Table table, const double* factor, const double share) {
  const Place place = find_place(table);
  if (place.left <= 0) return;
  T sum[V], g[V];
  load(table.state[place.tensor] + place.i, sum);
  read_gradient(table, place, factor, g);
  LANES(k) sum[k] += T(share) * g[k];
  store(table.state[place.tensor] + place.i, sum);
}

DEVICE T combine(T a, T b, double order) { return isinf(order) ? maximum(a, b) : a + b; }

DEVICE T combine_block(T x, double order) {
  return isinf(order) ? block_reduce(x, Larger()) : block_reduce(x, Plus());
}

// One number for each block: its sum of |g| to the power `order`, or its largest |g|.
extern "C" __global__ void __launch_bounds__(THREADS)
    partial_norms(const Table table, const double* factor, const double order, T* partial,
                  const long long start) {
  T g[V], total = 0;
  read_gradient(table, find_place(table), factor, g);
  LANES(k) {
    const T x = fabs(g[k]);
    const T power = order == 2 ? x * x : order == 1 || isinf(order) ? x : pow(x, T(order));
    total = combine(total, power, order);
  }
  total = combine_block(total, order);
  if (threadIdx.x == 0) partial[start + blockIdx.x] = total;
}

extern "C" __global__ void __launch_bounds__(1024)
    joint_norm(const T* partial, const long long count, const double order, T* norm) {
  T total = 0;
#pragma unroll 4
  for (long long j = threadIdx.x; j < count; j += blockDim.x)
    total = combine(total, partial[j], order);
  total = combine_block(total, order);
  if (threadIdx.x == 0) *norm = isinf(order) ? total : pow(total, T(1 / order));
}

extern "C" __global__ void keep_or_undo(W* now, W* before, const long long size, const double* norm,
                                        const double* rows) {
  const long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= size || rows[DUE] == 0) return;
  if (isfinite(*norm))
    before[i] = now[i];
  else
    now[i] = before[i];
}

struct Rows {
  double numbers[ROWS * ROW];
};

extern "C" __global__ void set_rows(const Rows rows, double* to, const long long batch) {
  to[batch * ROWS * ROW + threadIdx.x] = rows.numbers[threadIdx.x];
}

#endif
