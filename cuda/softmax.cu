// Softmax along lines and its logarithm, stored as S.
//
// Each kernel sums over a line and then writes it; a line of one trip stays in registers meanwhile.
// Where several blocks share a line, one launch leaves their sums in `partial`, and a second, with
// `resume`, writes.
#include "exponentials.cuh"

enum Mode { SOFTMAX, LOG_SOFTMAX };

#define SHARES(s) (partial + (line.number + s) * gridDim.y)
#define EACH_SHARE(share) for (int share = line.member; share < gridDim.y; share += line.team)
#define WRITE_PACK(out, j, u, values)                 \
  if (line.exists && j + u * line.step < line.packs) \
  store(out + line.index(j + u * line.step), values)

#ifndef BACKWARD
// r0 is x.
extern "C" __global__ void __launch_bounds__(LINE_THREADS)
    softmax(LINE_PARAMETERS, S* __restrict__ y, Exponentials* partial,
            const long long resume OUTPUTS PARAMETERS) {
  const Line line(blockIdx.x, LINE_ARGUMENTS);
  T x[U][V];
  const auto read = [&](Index j) {
    EACH_PACK(u) {
      READ_PACK(j, u);
      LANES(k) x[u][k] = inside ? r0[k] : -T_INFINITY;
    }
  };

  Exponentials all[K];
  if (resume) {
    EACH_SHARE(share) EACH_LINE(s) all[s].add(SHARES(s)[share]);
  } else {
    EACH_TRIP(j) {
      read(j);
      EACH_LINE(s) all[s].add(x, s);
    }
  }
  EACH_LINE(s) all[s].join(line);
  if (partial && !resume) {
    if (line.leads()) EACH_LINE(s) SHARES(s)[blockIdx.y] = all[s];
    return;
  }

  T shift[K], scale[K];
  EACH_LINE(s) shift[s] = all[s].shift();
  EACH_LINE(s) scale[s] = MODE == SOFTMAX ? T(1) / all[s].sum : log(all[s].sum);
  EACH_TRIP(j) {
    if (resume || line.packs > U * line.step) read(j);
    EACH_PACK(u) {
      LANES(k) {
        const T shifted = below(x[u][k], shift[k % K]);
        x[u][k] = MODE == SOFTMAX ? exp(shifted) * scale[k % K] : shifted - scale[k % K];
      }
      WRITE_PACK(y, j, u, x[u]);
    }
  }
}

#else
// r0 is y and r1 is dy.
extern "C" __global__ void __launch_bounds__(LINE_THREADS)
    softmax(LINE_PARAMETERS, S* __restrict__ dx, T* partial,
            const long long resume OUTPUTS PARAMETERS) {
  const Line line(blockIdx.x, LINE_ARGUMENTS);
  T y[U][V], dy[U][V];
  const auto read = [&](Index j) {
    EACH_PACK(u) {
      READ_PACK(j, u);
      LANES(k) dy[u][k] = inside ? r1[k] : T(0);
      // A wholly masked line is NaN, which must not spread if nothing depends on it.
      LANES(k) y[u][k] = dy[u][k] == 0 && r0[k] != r0[k] ? T(0) : r0[k];
    }
  };

  T sum[K] = {};
  if (resume) {
    EACH_SHARE(share) EACH_LINE(s) sum[s] += SHARES(s)[share];
  } else {
    EACH_TRIP(j) {
      read(j);
      EACH_PACK(u) LANES(k) sum[k % K] += MODE == SOFTMAX ? dy[u][k] * y[u][k] : dy[u][k];
    }
  }
  EACH_LINE(s) sum[s] = line.join(sum[s], Plus());
  if (partial && !resume) {
    if (line.leads()) EACH_LINE(s) SHARES(s)[blockIdx.y] = sum[s];
    return;
  }

  EACH_TRIP(j) {
    if (resume || line.packs > U * line.step) read(j);
    EACH_PACK(u) {
      LANES(k) {
        const T given = dy[u][k], total = sum[k % K];
        dy[u][k] = MODE == SOFTMAX ? y[u][k] * (given - total) : given - exp(y[u][k]) * total;
      }
      WRITE_PACK(dx, j, u, dy[u]);
    }
  }
}
#endif
