#include "lines.cuh"

// The terms are at most 1, and the fast form's error is largest in those that count least.
DEVICE float term(float x) { return __expf(x); }
DEVICE double term(double x) { return exp(x); }

// An infinite logit counts as the limit of a large one.
DEVICE T below(T x, T shift) { return x == shift ? T(0) : x - shift; }

// A sum of exponentials, as exp(shift()) * sum, that cannot overflow.
struct Exponentials {
  T top = -T_INFINITY, sum = 0;

  DEVICE T shift() const { return top == -T_INFINITY ? T(0) : top; }

  DEVICE void raise_top(T to) {
    const T from = top;
    top = to;
    sum *= term(below(from, shift()));
  }

  // Adds the elements of a trip that belong to the thread's line s.
  DEVICE void add(const T (&x)[U][V], int s) {
    T most = top;
    EACH_PACK(u) LANES(k) if (k % K == s) most = fmax(most, x[u][k]);  // NaN still reaches the sum.
    raise_top(most);
    const T by = shift();
    EACH_PACK(u) LANES(k) if (k % K == s) sum += term(below(x[u][k], by));
  }

  DEVICE void add(Exponentials other) {
    raise_top(fmax(top, other.top));
    other.raise_top(top);
    sum += other.sum;
  }

  DEVICE void join(const Line& line) {
    raise_top(line.join(top, Larger()));
    sum = line.join(sum, Plus());
  }
};
