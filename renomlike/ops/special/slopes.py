"""The slopes that have a closed form.

The slope of a function that CuPy has calls only functions that CuPy has, so it stays on the device.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...base.dtypes import FLOAT64, real_of
from ...base.types import Array
from ..math.arithmetic import inside
from ..nn.activation import sigmoid
from .op import SLOPES, Slope, sp

_ROOT_PI, _ROOT_2, _ROOT_TAU = math.sqrt(math.pi), math.sqrt(2), math.sqrt(math.tau)
_BERNOULLI = 1, 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66
# Power series that are exact to rounding in the unit disc. The first two are in the square of x.
_I1_OVER_X = [0.5 / 4**k / math.factorial(k) / math.factorial(k + 1) for k in range(10)]
_SINH_OVER_X = [1 / math.factorial(2 * k + 1) for k in range(10)]
_EXPREL_SLOPE = [(k + 1) / math.factorial(k + 2) for k in range(19)]
_MEAN_STEPS = 13  # In which the arithmetic-geometric mean of any two floats' roots converges.


def ratio(x: Array, y: Array) -> Array:
    """``x / y``, and 0 for 0 / 0."""
    return x / (y + (x == 0) * (y == 0))


def _series(coefficients: Sequence[float], x: Array) -> Any:
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _joined(x: Array, near: Callable[[Array], Array], far: Callable[[Array], Array]) -> Array:
    """``near(x)`` in the unit disc, where ``far(x)`` or its slopes would cancel or divide by 0."""
    is_near = abs(x) < 1
    return np.where(is_near, near(np.where(is_near, x, 0)), far(np.where(is_near, 1, x)))


def _bell(x: Array) -> Array:
    return np.exp(-x * x) * (2 / _ROOT_PI)


def _hazard(x: Array) -> Array:
    """The normal density over its distribution function, with no overflow in either tail."""
    left, bell = x < 0, np.exp(-x * x / 2)
    tail = sp.erfcx(np.where(left, -x, x) / _ROOT_2) / 2
    return np.where(left, 1, bell) / np.where(left, tail, 1 - bell * tail) / _ROOT_TAU


def _rgamma_slope(x: Array) -> Array:
    """By reflection on the left, where the digamma function has poles."""
    far = np.where(x < 0.5, 1 - x, x)
    mirrored = np.cos(math.pi * x) - np.sin(math.pi * x) * sp.psi(far) / math.pi
    scale = sp.gamma(np.where(x < 0.5, far, 1))
    return np.where(x < 0.5, scale * mirrored, -sp.rgamma(far) * sp.psi(far))


def _is_pole(x: Array) -> Array:
    return (x <= 0) & (x == np.floor(x))


def _times_psi(y: Array, x: Array, rest: Callable[..., Array], *given: Array) -> Array:
    """``y * psi(x)`` for a y with the factor ``1 / gamma(x)``, which is 0 at the poles of psi.

    There it goes by reflection: y is ``rest(1 - x, *given) * sin(pi * x) / pi``.
    """
    pole = _is_pole(x)
    size = rest(*[np.where(pole, each, 1) for each in (1 - x, *given)])
    return y * sp.psi(np.where(pole, 1 - x, x)) - np.where(pole, size * np.cos(math.pi * x), 0)


def _gammas(*values: Array) -> Any:
    return math.prod(map(sp.gamma, values))


def _off_poles(top: Array, bottom: Array) -> tuple[Array, Array]:
    """Poles of both gammas in a ratio cancel. Reflecting both there keeps the logarithm's slope."""
    both = _is_pole(top) & _is_pole(bottom)
    return np.where(both, 1 - top, top), np.where(both, 1 - bottom, bottom)


def _ratio_slope(y: Array, top: Array, bottom: Array, *others: Array) -> Array:
    """Of ``y = _gammas(top, *others) / gamma(bottom)``, as top and bottom move together."""
    top, bottom = _off_poles(top, bottom)
    return y * sp.psi(top) - _times_psi(y, bottom, _gammas, top, *others)


def _binom_term(y: Array, n: Array, k: Array) -> Array:
    return _times_psi(y, k + 1, sp.beta, n + 1)


def _trigamma(z: Array) -> Array:
    """By reflection, recurrence and the asymptotic series.

    SciPy has none for complex z, and for real ones ``zeta(2, z)`` takes ten times as long.
    """
    left = np.real(z) < 0.5
    far, steps = np.where(left, 1 - z, z), 12 if real_of(z.dtype) == FLOAT64 else 3
    r = 1 / (far + steps)
    square = r * r
    total = _series(_BERNOULLI, square) * r + square / 2
    total = total + sum((1 / (far + k)) ** 2 for k in range(steps))
    if z.dtype.kind == "c":  # As the sine would overflow far from the real axis.
        turn = np.exp(1j * math.tau * np.where(left, np.where(z.imag < 0, -z, z), 0.5))
        mirror = -(math.tau**2) * turn / (1 - turn) ** 2
    else:
        with np.errstate(divide="ignore", invalid="ignore"):
            mirror = (math.pi / np.sin(math.pi * np.where(left, z - np.rint(z), 0.5))) ** 2
    return np.where(left, mirror - total, total)


def _exprel_slope(x: Array) -> Array:
    def far(x: Array) -> Array:
        root, r = np.exp(x / 2), 1 / x  # The whole power would overflow before the result does.
        return root * (root * r * (1 - r)) + r * r

    return _joined(x, lambda x: _series(_EXPREL_SLOPE, x), far)


def _shi_slope(x: Array) -> Array:
    return _joined(
        x,
        lambda x: _series(_SINH_OVER_X, x * x),
        lambda x: np.sinh(x / 2) * (2 / x) * np.cosh(x / 2),
    )


def _spence_slope(y: Array, x: Array) -> Array:
    is_near = abs(1 - x) < 1  # Elsewhere only the logarithm takes x's side of the branch cut.
    near, far = np.where(is_near, 1 - x, 0), np.where(is_near, 2, x)
    return np.where(is_near, -sp.hyp2f1(1.0, 1.0, 2.0, near), np.log(far) / (1 - far))


def _over_x(y: Array, x: Array, near: Callable[[Array], Array]) -> Array:
    """``y / x`` for a Bessel function of order 1. Beside an overflow of order 0 it counts as 0."""
    return _joined(x, near, lambda x: np.where(np.isinf(y), 0, y) / x)


def _i1e_slope(y: Array, x: Array) -> Array:
    over_x = _over_x(y, x, lambda x: _series(_I1_OVER_X, x * x) * np.exp(-abs(x)))
    return sp.i0e(x) - np.sign(x) * y - over_x


def _ellipk_slope(y: Array, m: Array) -> Array:
    """y is ``pi / 2`` over the arithmetic-geometric mean of 1 and ``sqrt(1 - m)``.

    The logarithmic slopes of the two means go along with them, in sums that cannot cancel.
    """
    a, b, of_a, of_b = 1.0, np.sqrt(1 - m), 0.0, 0.5
    for _ in range(_MEAN_STEPS):
        of_a, of_b = (a * of_a + b * of_b) / (a + b), (of_a + of_b) / 2
        a, b = (a + b) / 2, np.sqrt(a * b)
    return y * of_b / (1 - m)


def _voigt_slope(x: Array, sigma: Array, gamma: Array, direction: complex | Array) -> Array:
    """Along a direction in ``x + 1j * gamma``, by the slope of Faddeeva's function."""
    z = (x + 1j * gamma) / (_ROOT_2 * sigma)
    return np.real(direction * (1j / _ROOT_PI - z * sp.wofz(z))) / (_ROOT_PI * sigma * sigma)


def _bessel(name: str, below: float, above: float, scaling: Slope | None = None) -> Slope:
    """The slope at any order: a sum of the two neighbouring orders, and that of a scale factor."""

    def slope(y: Array, v: Array, x: Array) -> Array:
        function = getattr(sp, name)
        total = (below * function(v - 1, x) + above * function(v + 1, x)) / 2
        return total if scaling is None else total + scaling(x) * y

    return slope


SLOPES |= {
    # Gamma and beta
    "gamma": (lambda y, x: y * sp.psi(x),),
    "gammaln": (lambda y, x: sp.psi(x),),
    "loggamma": (lambda y, x: sp.psi(x),),
    "gammasgn": (lambda y, x: 0.0,),
    "rgamma": (lambda y, x: _rgamma_slope(x),),
    "psi": (lambda y, x: _trigamma(x),),
    "zeta": (None, lambda y, s, q: -s * sp.zeta(s + 1, q)),
    "poch": (lambda y, z, m: _ratio_slope(y, z + m, z), lambda y, z, m: y * sp.psi(z + m)),
    "binom": (
        lambda y, n, k: y * sp.psi(n + 1) - _binom_term(y, n, n - k),
        lambda y, n, k: _binom_term(y, n, n - k) - _binom_term(y, n, k),
    ),
    "beta": (
        lambda y, a, b: _ratio_slope(y, a, a + b, b),
        lambda y, a, b: _ratio_slope(y, b, a + b, a),
    ),
    "betaln": (
        lambda y, a, b: operator.sub(*map(sp.psi, _off_poles(a, a + b))),
        lambda y, a, b: operator.sub(*map(sp.psi, _off_poles(b, a + b))),
    ),
    # Error functions and the normal distribution
    "erf": (lambda y, x: _bell(x),),
    "erfc": (lambda y, x: -_bell(x),),
    "erfcx": (lambda y, x: 2 * x * y - 2 / _ROOT_PI,),
    "erfi": (lambda y, x: np.exp(x * x) * (2 / _ROOT_PI),),
    "erfinv": (lambda y, x: 1 / _bell(y),),
    "erfcinv": (lambda y, x: -1 / _bell(y),),
    "dawsn": (lambda y, x: 1 - 2 * x * y,),
    "wofz": (lambda y, z: 2j / _ROOT_PI - 2 * z * y,),
    "ndtr": (lambda y, x: np.exp(-x * x / 2) / _ROOT_TAU,),
    "log_ndtr": (lambda y, x: _hazard(x),),
    "ndtri": (lambda y, p: np.exp(y * y / 2) * _ROOT_TAU,),
    "ndtri_exp": (lambda y, p: 1 / _hazard(y),),
    "owens_t": (
        lambda y, h, a: -np.exp(-h * h / 2) * sp.erf(a * h / _ROOT_2) / (2 * _ROOT_TAU),
        lambda y, h, a: np.exp(-h * h * (1 + a * a) / 2) / (math.tau * (1 + a * a)),
    ),
    "voigt_profile": (
        lambda y, x, s, g: _voigt_slope(x, s, g, 1),
        lambda y, x, s, g: -(y + _voigt_slope(x, s, g, x + 1j * g)) / s,
        lambda y, x, s, g: _voigt_slope(x, s, g, 1j),
    ),
    "fresnel": (lambda y, x: (np.sin(math.pi / 2 * x * x), np.cos(math.pi / 2 * x * x)),),
    # Logistic functions, entropies and losses
    "expit": (lambda y, x: y * inside(sigmoid, np, -x),),
    "log_expit": (lambda y, x: inside(sigmoid, np, -x),),
    "logit": (lambda y, p: 1 / (p * (1 - p)),),
    "xlogy": (lambda z, x, y: np.log(y), lambda z, x, y: ratio(x, y)),
    "xlog1py": (lambda z, x, y: np.log1p(y), lambda z, x, y: ratio(x, 1 + y)),
    "entr": (lambda y, x: -1 - np.log(x),),
    "rel_entr": (lambda z, x, y: np.log(x / y) + 1, lambda z, x, y: -ratio(x, y)),
    "kl_div": (lambda z, x, y: np.log(x / y), lambda z, x, y: 1 - ratio(x, y)),
    "huber": (
        lambda y, delta, r: np.maximum(abs(r) - delta, 0),
        lambda y, delta, r: np.clip(r, -delta, delta),
    ),
    "pseudo_huber": (
        lambda y, delta, r: 2 * y / delta - r * r / np.hypot(delta, r),
        lambda y, delta, r: r * delta / np.hypot(delta, r),
    ),
    # Powers and exponential integrals
    "cbrt": (lambda y, x: 1 / (3 * y * y),),
    "exp2": (lambda y, x: math.log(2) * y,),
    "exp10": (lambda y, x: math.log(10) * y,),
    "expm1": (lambda y, x: np.exp(x),),
    "log1p": (lambda y, x: 1 / (1 + x),),
    "cosm1": (lambda y, x: -np.sin(x),),
    "exprel": (lambda y, x: _exprel_slope(x),),
    "boxcox": (
        lambda y, x, p: x ** (p - 1),
        lambda y, x, p: np.log(x) ** 2 * _exprel_slope(p * np.log(x)),
    ),
    "boxcox1p": (
        lambda y, x, p: (1 + x) ** (p - 1),
        lambda y, x, p: np.log1p(x) ** 2 * _exprel_slope(p * np.log1p(x)),
    ),
    "inv_boxcox": (
        lambda x, y, p: x ** (1 - p),
        lambda x, y, p: -(x ** (1 - p)) * np.log(x) ** 2 * _exprel_slope(p * np.log(x)),
    ),
    "inv_boxcox1p": (
        lambda x, y, p: (1 + x) ** (1 - p),
        lambda x, y, p: -((1 + x) ** (1 - p)) * np.log1p(x) ** 2 * _exprel_slope(p * np.log1p(x)),
    ),
    "powm1": (lambda z, x, p: p * x ** (p - 1), lambda z, x, p: sp.xlogy(z + 1, x)),
    "shichi": (lambda y, x: (_shi_slope(x), np.cosh(x) / x),),
    "exp1": (lambda y, x: -np.exp(-x) / x,),
    "expi": (lambda y, x: np.exp(x) / x,),
    "sici": (lambda y, x: (np.sinc(x / math.pi), np.cos(x) / x),),
    "spence": (_spence_slope,),
    "wrightomega": (lambda y, x: y / (1 + y),),
    # Bessel functions
    "j0": (lambda y, x: -sp.j1(x),),
    "j1": (lambda y, x: sp.j0(x) - _over_x(y, x, lambda x: _series(_I1_OVER_X, -x * x)),),
    "y0": (lambda y, x: -sp.y1(x),),
    "y1": (lambda y, x: sp.y0(x) - y / x,),
    "i0": (lambda y, x: sp.i1(x),),
    "i1": (lambda y, x: sp.i0(x) - _over_x(y, x, lambda x: _series(_I1_OVER_X, x * x)),),
    "i0e": (lambda y, x: sp.i1e(x) - np.sign(x) * y,),
    "i1e": (_i1e_slope,),
    "k0": (lambda y, x: -sp.k1(x),),
    "k1": (lambda y, x: -sp.k0(x) - y / x,),
    "k0e": (lambda y, x: y - sp.k1e(x),),
    "k1e": (lambda y, x: y - sp.k0e(x) - y / x,),
    "jv": (None, _bessel("jv", 1, -1)),
    "yv": (None, _bessel("yv", 1, -1)),
    "jve": (None, _bessel("jve", 1, -1)),
    "yve": (None, _bessel("yve", 1, -1)),
    "yn": (None, _bessel("yn", 1, -1)),
    "iv": (None, _bessel("iv", 1, 1)),
    "ive": (None, _bessel("ive", 1, 1, lambda x: -np.sign(x))),
    "kv": (None, _bessel("kv", -1, -1)),
    "kn": (None, _bessel("kn", -1, -1)),
    "kve": (None, _bessel("kve", -1, -1, lambda x: 1.0)),
    "hankel1": (None, _bessel("hankel1", 1, -1)),
    "hankel2": (None, _bessel("hankel2", 1, -1)),
    "airy": (lambda y, x: (y[1], x * y[0], y[3], x * y[2]),),
    # Orthogonal polynomials
    "eval_legendre": (None, lambda y, n, x: sp.eval_gegenbauer(abs(n + 0.5) - 1.5, 1.5, x)),
    "eval_gegenbauer": (None, None, lambda y, n, a, x: 2 * a * sp.eval_gegenbauer(n - 1, a + 1, x)),
    "eval_chebyt": (None, lambda y, n, x: n * sp.eval_chebyu(n - 1, x)),
    "eval_chebyu": (
        None,
        lambda y, n, x: 2 * np.sign(n + 1) * sp.eval_gegenbauer(abs(n + 1) - 2, 2.0, x),
    ),
    "eval_laguerre": (None, lambda y, n, x: -sp.eval_genlaguerre(n - 1, 1.0, x)),
    "eval_genlaguerre": (None, None, lambda y, n, a, x: -sp.eval_genlaguerre(n - 1, a + 1, x)),
    "eval_hermite": (None, lambda y, n, x: 2 * n * sp.eval_hermite(abs(n - 1), x)),
    "eval_hermitenorm": (None, lambda y, n, x: n * sp.eval_hermitenorm(abs(n - 1), x)),
    # Hypergeometric functions and elliptic integrals
    "hyp0f1": (None, lambda y, b, x: sp.hyp0f1(b + 1, x) / b),
    "hyp1f1": (None, None, lambda y, a, b, x: a / b * sp.hyp1f1(a + 1, b + 1, x)),
    "hyperu": (None, None, lambda y, a, b, x: -a * sp.hyperu(a + 1, b + 1, x)),
    "hyp2f1": (*[None] * 3, lambda y, a, b, c, x: a * b / c * sp.hyp2f1(a + 1, b + 1, c + 1, x)),
    "ellipk": (_ellipk_slope,),
    "ellipkinc": (lambda y, phi, m: 1 / np.sqrt(1 - m * np.sin(phi) ** 2), None),
    "ellipeinc": (lambda y, phi, m: np.sqrt(1 - m * np.sin(phi) ** 2), None),
    "ellipj": (lambda y, u, m: (y[1] * y[2], -y[0] * y[2], -m * y[0] * y[1], y[2]), None),
    "ellipe": (lambda y, m: -math.pi / 8 * sp.hyp2f1(0.5, 1.5, 2.0, m),),
}
