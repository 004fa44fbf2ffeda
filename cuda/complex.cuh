// Complex numbers, which lie in memory as NumPy's do. Z is the one to compute in.

template <class Real>
struct alignas(2 * sizeof(Real)) Complex {
  Real re, im;
  Complex() = default;
  DEVICE Complex(Real re, Real im = 0) : re(re), im(im) {}
  template <class Other>
  DEVICE explicit Complex(Complex<Other> z) : re(z.re), im(z.im) {}

  static DEVICE Real zero_like(Real x) { return copysign(Real(0), x); }

  // Smith's quotient where the ratio of the divisor's parts is a zero, with no 0 * inf.
  DEVICE Complex over(Real b, Real zero) const {
    return {quotient(re + zero_like(im) * zero, b), quotient(im - zero_like(re) * zero, b)};
  }

  friend DEVICE bool operator==(Complex a, Complex b) { return a.re == b.re && a.im == b.im; }
  friend DEVICE bool operator!=(Complex a, Complex b) { return !(a == b); }
  friend DEVICE Complex operator+(Complex a) { return a; }
  friend DEVICE Complex operator-(Complex a) { return {-a.re, -a.im}; }
  friend DEVICE Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
  friend DEVICE Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }

  // Each product is rounded, so that z * conj(z) is real.
  friend DEVICE Complex times(Complex a, Complex b) {
    return {times(a.re, b.re) - times(a.im, b.im), times(a.re, b.im) + times(a.im, b.re)};
  }

  // To NumPy a real b is b + 0j. That signs the zeros, which choose the side of a branch cut.
  friend DEVICE Complex times(Complex a, Real b) {
    return {times(a.re, b) - zero_like(a.im), times(a.im, b) + zero_like(a.re)};
  }
  friend DEVICE Complex times(Real a, Complex b) { return times(b, a); }
  friend DEVICE Complex operator/(Complex a, Real b) { return a.over(b, zero_like(b)); }

  // Smith's method, in which no square can overflow.
  friend DEVICE Complex operator/(Complex a, Complex b) {
    if (fabs(b.re) < fabs(b.im)) a = {a.im, -a.re}, b = {b.im, -b.re};
    if (b.im == 0) return a.over(b.re, b.im * copysign(Real(1), b.re));
    const Real ratio = quotient(b.im, b.re), size = b.re + b.im * ratio;
    return {quotient(a.re + a.im * ratio, size), quotient(a.im - a.re * ratio, size)};
  }

  friend DEVICE Complex exp(Complex z) {
    const Real size = exp(z.re);
    if (z.im == 0 || size == 0) return {size, size == 0 ? size : z.im};
    return {size * cos_of(z.im), size * sin_of(z.im)};
  }
  friend DEVICE Complex log(Complex z) { return {log(hypot(z.re, z.im)), atan2(z.im, z.re)}; }
};

typedef Complex<T> Z;

DEVICE T real_part(Z z) { return z.re; }
DEVICE T imag_part(Z z) { return z.im; }
DEVICE T longer_part(Z z) { return fmax(fabs(z.re), fabs(z.im)); }
template <class Number>
DEVICE Number conjugate(Number x) { return x; }
template <class Real>
DEVICE Complex<Real> conjugate(Complex<Real> z) { return {z.re, -z.im}; }
