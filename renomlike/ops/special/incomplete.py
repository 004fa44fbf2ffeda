"""The slopes of the gamma, beta and t distribution functions, and of their inverses.

Those for a shape parameter have no closed form. Each is the integral over a tail of the density
times its score, which a fixed quadrature gives in ops that differentiate again.
"""

import functools
from collections.abc import Callable

import numpy as np

from ...base.types import Array
from ...cuda import runtime
from .op import SLOPES, Slope, sp
from .slopes import ratio

_STEP, _FIRST, _COUNT = 0.1, -3.6, 108  # The double exponential rule, for distances up to 1200.
_LARGEST_EXPONENT = 80.0
_MOST_ELEMENTS = 1 << 20  # Of the integrand at a time.


def _tail(start: Array, rise: Array, bend: Array, integrand: Callable[[Array], Array]) -> Array:
    """The integral up to ``start`` of a log-concave density times a score, whose mean is 0.

    Args:
        start: The upper end.
        rise: The slope of the density's logarithm there. It tells which tail is the shorter.
        bend: Minus the second derivative of that logarithm at the mode.
        integrand: Of points along a new first axis.
    """
    t = _FIRST + _STEP * runtime.module_of(rise).arange(_COUNT, dtype=rise.dtype)
    t = t.reshape(-1, *(1,) * rise.ndim)
    distances = np.exp(t - np.exp(-t))
    side = np.where(rise < 0, 1 + 0 * rise, -1)
    stride = side / (np.sqrt(bend) - side * rise)
    weights = _STEP * distances * (1 + np.exp(-t))
    count = max(_MOST_ELEMENTS // max(rise.size, 1), 1)
    blocks = (slice(first, first + count) for first in range(0, _COUNT, count))
    terms = (weights[each] * integrand(start + stride * distances[each]) for each in blocks)
    return -stride * sum(np.sum(each, 0) for each in terms)


def _gamma_density(a: Array, x: Array) -> Array:
    return np.exp(sp.xlogy(a - 1, x) - x - sp.gammaln(a))


def _gamma_by_shape(a: Array, x: Array) -> Array:
    def integrand(u: Array) -> Array:  # u is log(x).
        u = np.minimum(u, _LARGEST_EXPONENT)
        return (u - sp.psi(a)) * np.exp(a * u - np.exp(u) - sp.gammaln(a))

    at_end = (x == 0) | np.isinf(x)
    x = np.where(at_end, 1, x)
    return np.where(at_end, 0, _tail(np.log(x), a - x, a, integrand))


def _beta_density(a: Array, b: Array, x: Array) -> Array:
    return np.exp(sp.xlogy(a - 1, x) + sp.xlog1py(b - 1, -x) - sp.betaln(a, b))


def _beta_by_shape(a: Array, b: Array, x: Array, first: bool) -> Array:
    def integrand(u: Array) -> Array:  # u is logit(x).
        low, high = -np.logaddexp(0, -u), -np.logaddexp(0, u)
        score = (low - sp.psi(a) if first else high - sp.psi(b)) + sp.psi(a + b)
        return score * np.exp(a * low + b * high - sp.betaln(a, b))

    at_end = (x == 0) | (x == 1)
    x = np.where(at_end, 0.5, x)
    return np.where(at_end, 0, _tail(sp.logit(x), a - (a + b) * x, a * b / (a + b), integrand))


def _t_density(df: Array, t: Array) -> Array:
    return np.exp(-(df + 1) / 2 * np.log1p(t * t / df) - sp.betaln(df / 2, 0.5)) / np.sqrt(df)


def _t_by_shape(df: Array, t: Array) -> Array:
    def integrand(u: Array) -> Array:  # t is sqrt(df) * sinh(u).
        log_cosh = np.logaddexp(u, -u) - float(np.log(2))
        score = (sp.psi(df / 2 + 0.5) - sp.psi(df / 2)) / 2 - log_cosh
        return score * np.exp(-df * log_cosh - sp.betaln(df / 2, 0.5))

    at_end = np.isinf(t)
    t = np.where(at_end, 0, t)
    start = np.arcsinh(t / np.sqrt(df))
    total = _tail(start, -df * np.tanh(start), df, integrand) - t * _t_density(df, t) / (2 * df)
    return np.where(at_end, 0, total)


def _enter(names: str, *slopes: Slope) -> None:
    """A distribution function, its complement, and their inverses; "-" stands for no name.

    Each slope takes the shapes and x. The last one is the density.
    """

    def direct(sign: int, slope: Slope, y: Array, *inputs: Array) -> Array:
        return sign * slope(*inputs)

    def inverse(sign: int, slope: Slope, x: Array, *inputs: Array) -> Array:
        shapes, density = inputs[:-1], slopes[-1]
        steepness = density(*shapes, x)
        return sign / steepness if slope is density else -ratio(slope(*shapes, x), steepness)

    forms = (direct, 1), (direct, -1), (inverse, 1), (inverse, -1)
    for name, (form, sign) in zip(names.split(), forms, strict=False):
        if name != "-":
            SLOPES[name] = tuple(functools.partial(form, sign, slope) for slope in slopes)


_enter("gammainc gammaincc gammaincinv gammainccinv", _gamma_by_shape, _gamma_density)
_enter(
    "betainc betaincc betaincinv betainccinv",
    functools.partial(_beta_by_shape, first=True),
    functools.partial(_beta_by_shape, first=False),
    _beta_density,
)
_enter(
    "chdtr chdtrc - chdtri",
    lambda df, x: _gamma_by_shape(df / 2, x / 2) / 2,
    lambda df, x: _gamma_density(df / 2, x / 2) / 2,
)
_enter("stdtr - stdtrit", _t_by_shape, _t_density)
