// The fixed parts of a generated kernel with long reductions. A thread keeps its running totals of
// one kind in one array. Totals combine in a fixed order.

#define MOST_THREADS 512

struct Times {
  DEVICE Scaled operator()(Scaled a, Scaled b) const { return a * b; }
};
struct Smaller {
  DEVICE T operator()(T a, T b) const { return minimum(a, b); }
};

// As in NumPy's argmax, NaN is the largest and the first of equals wins.
struct Best {
  T value;
  Offset place;
};
struct Better {
  DEVICE Best operator()(Best a, Best b) const {
    const bool first = precedes(b.value, a.value) || (!precedes(a.value, b.value) && a.place < b.place);
    return first ? a : b;
  }
};
DEVICE Best no_best() { return {-T_INFINITY, Offset(~Index(0) >> 1)}; }

DEVICE T from_lane(T x, int mask) { return __shfl_xor_sync(0xffffffffu, x, mask); }
DEVICE Z from_lane(Z x, int mask) { return {from_lane(x.re, mask), from_lane(x.im, mask)}; }
DEVICE Best from_lane(Best x, int mask) {
  return {from_lane(x.value, mask), __shfl_xor_sync(0xffffffffu, x.place, mask)};
}
DEVICE Scaled from_lane(Scaled x, int mask) {
  return {__shfl_xor_sync(0xffffffffu, x.fraction, mask), __shfl_xor_sync(0xffffffffu, x.exponent, mask)};
}
DEVICE T from_other_block(const T* x) { return __ldcg(x); }
DEVICE Z from_other_block(const Z* x) { return {__ldcg(&x->re), __ldcg(&x->im)}; }
DEVICE Best from_other_block(const Best* x) { return {__ldcg(&x->value), __ldcg(&x->place)}; }
DEVICE Scaled from_other_block(const Scaled* x) { return {__ldcg(&x->fraction), __ldcg(&x->exponent)}; }

#define TOTALS(k) _Pragma("unroll") for (int k = 0; k < N; ++k)

template <class A, int N>
DEVICE void fill(A (&x)[N], A value) {
  TOTALS(k) x[k] = value;
}

template <class A, int N, class Combine>
DEVICE A fold(const A (&x)[N], Combine combine) {
  A total = x[0];
  TOTALS(k) if (k) total = combine(total, x[k]);
  return total;
}

// The threads that share a row. They stand `across` apart, and both numbers are powers of two.
struct Group {
  char* partial;
  Offset slots, slot, first, step, trips;
  int across, members, member;
  bool live;  // Threads past the last row repeat it, as all must reach the barriers.

  DEVICE Group(char* partial, Offset slots, Offset length, int across_bits, int member_bits)
      : partial(partial), slots(slots), across(1 << across_bits), members(1 << member_bits) {
    member = threadIdx.x >> across_bits & members - 1;
    slot = Offset(blockIdx.x) * (blockDim.x >> member_bits) +
           (threadIdx.x >> across_bits + member_bits << across_bits) + (threadIdx.x & across - 1);
    live = slot < slots;
    slot = live ? slot : slots - 1;
    first = blockIdx.y * members + member;
    step = gridDim.y * members;
    const Index rest = length - first + step - 1;
    trips = gridDim.y == 1 ? rest >> member_bits : rest / Index(step);
  }

  // Leaves the group's totals with each member.
  template <class A, int N, class Combine>
  DEVICE void gather(A (&x)[N], Combine combine) const {
    __shared__ A tile[MOST_THREADS];
    const int span = across * members;
    for (int mask = across; mask < min(span, 32); mask *= 2) {
      TOTALS(k) x[k] = combine(x[k], from_lane(x[k], mask));
    }
    if (span <= 32) return;
    // The members in a warp now agree, so each takes another total through shared memory.
    const int lane = threadIdx.x & 31, seat = lane & -across;
    const A* warps = tile + (threadIdx.x & -span) + lane;
#pragma unroll 1
    for (int done = 0; done < (N == 1 ? 1 : N * across); done += 32) {
      A own = x[0];
      TOTALS(k) if (k * across == done + seat) own = x[k];
      __syncthreads();
      tile[threadIdx.x] = own;
      __syncthreads();
      own = warps[0];
#pragma unroll 4
      for (int j = 32; j < span; j += 32) own = combine(own, warps[j]);
      TOTALS(k) if (unsigned(k * across - done) < 32) x[k] = from_lane(own, k * across - done ^ seat);
    }
  }

  // Where a block leaves total number `total`, for the last block to add up.
  template <class A>
  DEVICE A* share(int total, Offset block) const {
    return (A*)(partial + 16ll * total * gridDim.y * slots) + block * slots + slot;
  }

  template <class A, int N>
  DEVICE void publish(const A (&x)[N], int first) const {
    if (live && !member) TOTALS(k) *share<A>(first + k, blockIdx.y) = x[k];
  }

  template <class A, int N, class Combine>
  DEVICE void collect(A (&x)[N], int first, Combine combine, A start) const {
    fill(x, start);
#pragma unroll(N <= 4 ? 4 : 1)
    for (Offset n = (gridDim.y + members - 1 - member) / members, block = member; n > 0;
         --n, block += members) {
      TOTALS(k) x[k] = combine(x[k], from_other_block(share<A>(first + k, block)));
    }
    gather(x, combine);
  }
};

// With the number of trips known beforehand, an unrolled loop keeps all of its loads in flight.
#define SHARED_LOOP(j) for (Offset j = group.first, n_ = group.trips; n_ > 0; --n_, j += group.step)

extern "C" __global__ void __launch_bounds__(BOUNDS)
    reduce(char* partial, unsigned* arrivals OUTPUTS PARAMETERS) {
  const Group group(partial, GEOMETRY);
  BODY
}
