// The fixed parts of a generated kernel with long reductions. A thread holds ROW_LANES neighbouring
// rows, and its other lanes are neighbouring steps of the loop. Totals combine in a fixed order.

#define MOST_THREADS 512

struct Times {
  DEVICE T operator()(T a, T b) const { return a * b; }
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
DEVICE Best from_lane(Best x, int mask) {
  return {from_lane(x.value, mask), __shfl_xor_sync(0xffffffffu, x.place, mask)};
}
DEVICE T from_other_block(const T* x) { return __ldcg(x); }
DEVICE Best from_other_block(const Best* x) { return {__ldcg(&x->value), __ldcg(&x->place)}; }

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

  // Leaves the group's totals in the first ROW_LANES lanes of each member.
  template <class A, class Combine>
  DEVICE void gather(A (&x)[V], Combine combine) const {
#pragma unroll
    for (int k = ROW_LANES; k < V; ++k) x[0] = combine(x[0], x[k]);
    spread(x, combine);
  }

  template <class A, class Combine>
  DEVICE void spread(A (&x)[V], Combine combine) const {
    __shared__ A tile[MOST_THREADS];
    const int span = across * members;
    for (int mask = across; mask < min(span, 32); mask *= 2) {
#pragma unroll
      for (int k = 0; k < ROW_LANES; ++k) x[k] = combine(x[k], from_lane(x[k], mask));
    }
    if (span <= 32) return;
    const A* warps = tile + (threadIdx.x & -span) + (threadIdx.x & across - 1);
#pragma unroll
    for (int k = 0; k < ROW_LANES; ++k) {
      __syncthreads();
      tile[threadIdx.x] = x[k];
      __syncthreads();
      x[k] = warps[0];
      for (int j = 32; j < span; j += 32) x[k] = combine(x[k], warps[j]);
    }
  }

  // Where a block leaves a lane of reduction number `total`, for the last block to add up.
  template <class A>
  DEVICE A* share(int total, Offset block, int lane) const {
    A* start = (A*)(partial + 16ll * total * gridDim.y * ROW_LANES * slots);
    return start + (block * ROW_LANES + lane) * slots + slot;
  }

  template <class A>
  DEVICE void publish(const A (&x)[V], int total) const {
    if (!live || member) return;
#pragma unroll
    for (int k = 0; k < ROW_LANES; ++k) *share<A>(total, blockIdx.y, k) = x[k];
  }

  template <class A, class Combine>
  DEVICE void collect(A (&x)[V], int total, Combine combine, A start) const {
    LANES(k) x[k] = start;
#pragma unroll 4
    for (Offset n = (gridDim.y + members - 1 - member) / members, block = member; n > 0;
         --n, block += members) {
#pragma unroll
      for (int k = 0; k < ROW_LANES; ++k)
        x[k] = combine(x[k], from_other_block(share<A>(total, block, k)));
    }
    spread(x, combine);
  }
};

// With the number of trips known beforehand, an unrolled loop keeps all of its loads in flight.
#define SHARED_LOOP(j) for (Offset j = group.first, n_ = group.trips; n_ > 0; --n_, j += group.step)

extern "C" __global__ void __launch_bounds__(MOST_THREADS)
    reduce(char* partial, unsigned* arrivals OUTPUTS PARAMETERS) {
  const Group group(partial, GEOMETRY);
  BODY
}
