"""Distributions of one real number. Each is given in its standard form: loc 0 and scale 1."""

import math
from types import ModuleType
from typing import Any

import numpy as np

from ...base.types import Array, Thunks
from ...cuda import arrays, runtime
from ...ops.external import External, scipy_module
from ...ops.math.masks import truth
from .._plain import where
from .distribution import (
    Formula,
    below,
    finite,
    nan_unless,
)
from .standard import by_hazard, continuous, mirrored, stretched

sp = scipy_module("special")
_LOG_ROOT_TAU, _LOG_2, _INF = math.log(math.tau) / 2, math.log(2), math.inf
_POINTS, _WEIGHTS = np.polynomial.laguerre.laggauss(16)


def _normal(z: Array) -> Array:
    return -0.5 * z * z - _LOG_ROOT_TAU


def _student(z: Array, df: Array) -> Array:
    return -(df + 1) / 2 * np.log1p(z * z / df) - sp.betaln(df / 2, 0.5) - np.log(df) / 2


def _gamma(z: Array, a: Array) -> Array:
    return sp.xlogy(a - 1, z) - z - sp.gammaln(a)


def _cauchy_quantile(q: Array) -> Array:
    return np.where(below(q, 0.25), -1 / np.tan(math.pi * q), np.tan(math.pi * (q - 0.5)))


def _log_laplace_tail(z: Array) -> Array:
    left, right = np.where(below(z, 0), z, 0), np.where(below(z, 0), 0, z)
    return left + np.log1p(-0.5 * np.exp(-right))


def _gumbel_rate(z: Array) -> Array:
    """``exp(-z)``, held where the tail has underflowed, so that no slope is 0 times infinity."""
    return np.exp(-np.maximum(z, -7))


def _skewed(z: Array, a: Array) -> Array:
    return _LOG_2 + _normal(z) + sp.log_ndtr(a * z)


def _skewed_tail(z: Array, a: Array, log: bool = False) -> Array:
    """Far out, the usual difference cancels. There the rest of Owen's integral is summed."""
    far = below(0, a) & below(a * z, -3)
    near = np.where(far, 0, z)
    usual = sp.ndtr(near) - 2 * sp.owens_t(near, a)
    z2, a2 = np.where(far, z, 3) ** 2, np.where(far, a, 1) ** 2
    t2 = a2[..., None] + 2 * _POINTS / z2[..., None]
    rest = np.sum(_WEIGHTS / ((1 + t2) * np.sqrt(t2)), -1)
    logarithm = np.log(rest / (math.pi * z2)) - z2 * (1 + a2) / 2
    return np.where(far, *((logarithm, np.log(usual)) if log else (np.exp(logarithm), usual)))


class SkewedQuantile(External):
    """SciPy finds the root, and the distribution function's own slopes give its gradients."""

    _core_ndims = (0, 0)

    @staticmethod
    def forward(xp: ModuleType, q: Array, a: Array) -> Array:
        runtime.refuse_in_capture("calls scipy.stats.skewnorm.ppf on the host")
        z = scipy_module("stats").skewnorm.ppf(*(arrays.to_device(x, False) for x in (q, a)))
        return xp.asarray(z, q.dtype)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, z: Array, q: Array, a: Array) -> Thunks:
        logpdf = _skewed(z, a)
        return (
            lambda: dy * np.exp(-logpdf),
            lambda: dy * np.exp(-z * z * (1 + a * a) / 2 - logpdf) / (math.pi * (1 + a * a)),
        )


def _log_mass(a: Array, b: Array) -> Array:
    """That of the normal distribution from a to b, out of the tail where it does not cancel."""
    right = below(-b, a)
    low, high = np.where(right, -b, a), sp.log_ndtr(np.where(right, -a, b))
    is_open = truth(np.equal, low, -_INF)
    gap = np.where(is_open, -_INF, sp.log_ndtr(np.where(is_open, 0, low)) - high)
    return high + np.log(-np.expm1(gap))


def _truncated(z: Array, a: Array, b: Array) -> Array:
    y = where(below(z, a) | below(b, z), -_INF, _normal(z) - _log_mass(a, b))
    return nan_unless(below(a, b), y)


def _f_quantile(share: Formula, rest: Formula) -> Formula:
    """A share and the rest are found apart, so that neither cancels."""
    return lambda q, n, m: m * share(n / 2, m / 2, q) / (n * rest(m / 2, n / 2, q))


_POSITIVE, _UNIT = (0.0, _INF), (0.0, 1.0)
_GUMBEL: dict[str, Any] = {
    "logpdf": lambda z: -z - np.exp(-z),
    "logcdf": lambda z: -np.exp(-z),
    "cdf": lambda z: np.exp(-_gumbel_rate(z)),
    "sf": lambda z: -np.expm1(-_gumbel_rate(z)),
}
DISTRIBUTIONS = [
    continuous("norm", logpdf=_normal, **mirrored(sp.ndtri, cdf=sp.ndtr, logcdf=sp.log_ndtr)),
    continuous(
        "t",
        "df",
        logpdf=lambda z, df: _student(z, finite(df)),
        **mirrored(
            lambda q, df: sp.stdtrit(finite(df), q), cdf=lambda z, df: sp.stdtr(finite(df), z)
        ),
    ),
    continuous(
        "cauchy",
        logpdf=lambda z: -np.log1p(z * z) - math.log(math.pi),
        **mirrored(_cauchy_quantile, cdf=lambda z: np.arctan2(1, -z) / math.pi),
    ),
    continuous(
        "laplace",
        logpdf=lambda z: -abs(z) - _LOG_2,
        **mirrored(
            lambda q: np.where(below(q, 0.5), np.log(2 * q), -np.log(2 - 2 * q)),
            logcdf=_log_laplace_tail,
        ),
    ),
    continuous(
        "logistic",
        logpdf=lambda z: sp.log_expit(z) + sp.log_expit(-z),
        **mirrored(sp.logit, logcdf=sp.log_expit),
    ),
    continuous(
        "gumbel_r",
        **_GUMBEL,
        pdf=lambda z: _gumbel_rate(z) * np.exp(-_gumbel_rate(z)),
        ppf=lambda q: -np.log(-np.log(q)),
        isf=lambda q: -np.log(-np.log1p(-q)),
    ),
    continuous("genextreme", "c", signed=True, **stretched(-1, **_GUMBEL)),
    continuous(
        "skewnorm",
        "a",
        signed=True,
        logpdf=_skewed,
        cdf=_skewed_tail,
        sf=lambda z, a: _skewed_tail(-z, -a),
        logcdf=lambda z, a: _skewed_tail(z, a, log=True),
        logsf=lambda z, a: _skewed_tail(-z, -a, log=True),
        ppf=SkewedQuantile,
        isf=lambda q, a: -SkewedQuantile(q, -a),
    ),
    continuous("truncnorm", "a b", signed=True, logpdf=_truncated),
    continuous(
        "vonmises",
        "kappa",
        logpdf=lambda z, kappa: kappa * sp.cosm1(z) - np.log(math.tau * sp.i0e(kappa)),
    ),
    continuous(
        "gamma",
        "a",
        _POSITIVE,
        lambda a: (below(1, a), False),
        entropy=lambda a: a + sp.gammaln(a) + (1 - a) * sp.psi(a),
        logpdf=_gamma,
        cdf=lambda z, a: sp.gammainc(a, z),
        sf=lambda z, a: sp.gammaincc(a, z),
        ppf=lambda q, a: sp.gammaincinv(a, q),
        isf=lambda q, a: sp.gammainccinv(a, q),
    ),
    continuous(
        "chi2",
        "df",
        _POSITIVE,
        lambda df: (below(2, df), False),
        logpdf=lambda z, df: _gamma(z / 2, df / 2) - _LOG_2,
        cdf=lambda z, df: sp.gammainc(df / 2, z / 2),
        sf=lambda z, df: sp.gammaincc(df / 2, z / 2),
        ppf=lambda q, df: 2 * sp.gammaincinv(df / 2, q),
        isf=lambda q, df: 2 * sp.gammainccinv(df / 2, q),
    ),
    continuous(
        "invgamma",
        "a",
        _POSITIVE,
        lambda *shapes: (True, False),
        logpdf=lambda z, a: -(a + 1) * np.log(z) - 1 / z - sp.gammaln(a),
        cdf=lambda z, a: sp.gammaincc(a, 1 / z),
        sf=lambda z, a: sp.gammainc(a, 1 / z),
        ppf=lambda q, a: 1 / sp.gammainccinv(a, q),
        isf=lambda q, a: 1 / sp.gammaincinv(a, q),
    ),
    continuous(
        "lognorm",
        "s",
        _POSITIVE,
        lambda *shapes: (True, False),
        logpdf=lambda z, s: _normal(np.log(z) / s) - np.log(s * z),
        logcdf=lambda z, s: sp.log_ndtr(np.log(z) / s),
        logsf=lambda z, s: sp.log_ndtr(-np.log(z) / s),
        ppf=lambda q, s: np.exp(sp.ndtri(q)) ** s,
        isf=lambda q, s: np.exp(-sp.ndtri(q)) ** s,
    ),
    continuous(
        "halfnorm",
        "",
        _POSITIVE,
        logpdf=lambda z: _LOG_2 + _normal(z),
        cdf=lambda z: sp.erf(z / math.sqrt(2)),
        logsf=lambda z: _LOG_2 + sp.log_ndtr(-z),
        ppf=lambda q: math.sqrt(2) * sp.erfinv(q),
        isf=lambda q: -sp.ndtri(q / 2),
    ),
    continuous(
        "halfcauchy",
        "",
        _POSITIVE,
        logpdf=lambda z: math.log(2 / math.pi) - np.log1p(z * z),
        cdf=lambda z: np.arctan(z) * (2 / math.pi),
        sf=lambda z: np.arctan2(1, z) * (2 / math.pi),
        ppf=lambda q: np.tan(math.pi / 2 * q),
        isf=lambda q: -_cauchy_quantile(q / 2),
    ),
    continuous(
        "f",
        "dfn dfd",
        _POSITIVE,
        lambda n, m: (below(2, n), False),
        logpdf=lambda z, n, m: (
            n / 2 * np.log(n / m)
            + sp.xlogy(n / 2 - 1, z)
            - (n + m) / 2 * np.log1p(n * z / m)
            - sp.betaln(n / 2, m / 2)
        ),
        cdf=lambda z, n, m: sp.betainc(n / 2, m / 2, n * z / (m + n * z)),
        sf=lambda z, n, m: sp.betainc(m / 2, n / 2, m / (m + n * z)),
        ppf=_f_quantile(sp.betaincinv, sp.betainccinv),
        isf=_f_quantile(sp.betainccinv, sp.betaincinv),
    ),
    continuous("expon", "", _POSITIVE, logpdf=np.negative, **by_hazard(np.positive, np.positive)),
    continuous(
        "weibull_min",
        "c",
        _POSITIVE,
        lambda c: (below(1, c), False),
        logpdf=lambda z, c: np.log(c) + sp.xlogy(c - 1, z) - z**c,
        **by_hazard(np.power, lambda total, c: total ** (1 / c)),
    ),
    continuous(
        "fisk",
        "c",
        _POSITIVE,
        lambda c: (below(1, c), False),
        logpdf=lambda z, c: np.log(c) + sp.xlogy(c - 1, z) - 2 * np.log1p(z**c),
        **by_hazard(lambda z, c: np.log1p(z**c), lambda total, c: np.expm1(total) ** (1 / c)),
    ),
    continuous(
        "gompertz",
        "c",
        _POSITIVE,
        logpdf=lambda z, c: np.log(c) + z - c * np.expm1(z),
        **by_hazard(lambda z, c: c * np.expm1(z), lambda total, c: np.log1p(total / c)),
    ),
    continuous(
        "invgauss",
        "mu",
        _POSITIVE,
        lambda mu: (True, False),
        logpdf=lambda z, mu: _normal((z / mu - 1) / np.sqrt(z)) - 1.5 * np.log(z),
    ),
    continuous(
        "genpareto",
        "c",
        _POSITIVE,
        signed=True,
        **stretched(1, logpdf=np.negative, logsf=np.negative, cdf=lambda w: -np.expm1(-w)),
    ),
    continuous(
        "rayleigh",
        "",
        _POSITIVE,
        lambda *shapes: (True, False),
        logpdf=lambda z: np.log(z) - z * z / 2,
        **by_hazard(lambda z: z * z / 2, lambda total: np.sqrt(2 * total)),
    ),
    continuous(
        "pareto",
        "b",
        (1.0, _INF),
        logpdf=lambda z, b: np.log(b) - (b + 1) * np.log(z),
        **by_hazard(lambda z, b: b * np.log(z), lambda total, b: np.exp(total / b)),
    ),
    continuous(
        "beta",
        "a b",
        _UNIT,
        lambda a, b: (below(1, a), below(1, b)),
        entropy=lambda a, b: (
            sp.betaln(a, b)
            - (a - 1) * sp.psi(a)
            - (b - 1) * sp.psi(b)
            + (a + b - 2) * sp.psi(a + b)
        ),
        logpdf=lambda z, a, b: sp.xlogy(a - 1, z) + sp.xlog1py(b - 1, -z) - sp.betaln(a, b),
        cdf=lambda z, a, b: sp.betainc(a, b, z),
        sf=lambda z, a, b: sp.betainc(b, a, 1 - z),
        ppf=lambda q, a, b: sp.betaincinv(a, b, q),
        isf=lambda q, a, b: sp.betainccinv(a, b, q),
    ),
    continuous(
        "uniform",
        "",
        _UNIT,
        logpdf=lambda z: 0 * z,
        cdf=np.positive,
        sf=lambda z: 1 - z,
        ppf=np.positive,
        isf=lambda q: 1 - q,
    ),
]
