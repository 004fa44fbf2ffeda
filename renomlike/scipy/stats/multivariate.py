"""Distributions of vectors."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from ...base.dtypes import FLOAT32, promote
from ...base.types import Array
from ...ops.external import scipy_module
from ...ops.operands import inexact, operand
from .._plain import where
from ..linalg import solve_triangular
from .distribution import Distribution, below, finite, nan_unless

sp = scipy_module("special")
_LOG_TAU = math.log(math.tau)


def _rounding(x: Array) -> float:
    """The relative size below which SciPy takes a value for 0."""
    single = x.dtype.kind == "f" and promote(x.dtype, FLOAT32) == FLOAT32
    return float(1e3 * np.finfo(np.float32).eps if single else 1e6 * np.finfo(float).eps)


def _parameters(name: str, mean: ArrayLike | None, cov: ArrayLike) -> tuple[Array, Array]:
    """A vector, and a symmetric matrix or its diagonal, from any of the forms that SciPy takes."""
    matrix = inexact(getattr(cov, "covariance", cov))
    centre = (
        np.zeros(matrix.shape[:1] if matrix.ndim == 2 else 1)
        if mean is None
        else np.atleast_1d(inexact(mean))
    )
    if centre.ndim != 1 or matrix.shape not in (centre.shape * n for n in range(3)):
        raise ValueError(
            f"stats.{name}: the mean is {centre.shape} and the covariance {matrix.shape}; give "
            "(n,), and (n, n), (n,) or a number"
        )
    # Each half of the matrix gets half of the gradient, so that a step keeps it symmetric.
    return centre, (matrix + matrix.T) / 2 if matrix.ndim == 2 else matrix * np.ones(len(centre))


def _spread(cov: Array, singular: bool) -> tuple[Array | int, Array, Callable[[Array], Array]]:
    """The rank, the logarithm of the determinant, and the squared distances of rows of offsets."""
    if cov.ndim == 1 and not singular:
        spread = np.sqrt(cov)
        return len(cov), 2 * np.sum(np.log(spread)), lambda rows: np.sum((rows / spread) ** 2, -1)
    if not singular:
        factor = np.linalg.cholesky(cov)
        return (
            len(cov),
            2 * np.sum(np.log(np.diagonal(factor))),
            lambda rows: np.sum(solve_triangular(factor, rows.T, lower=True) ** 2, 0),
        )
    cov = np.diag(cov) if cov.ndim == 1 else cov
    variances = np.linalg.eigvalsh(cov)
    least = _rounding(cov) * abs(variances).max()
    kept, inverse = below(least, variances), np.linalg.pinv(cov, _rounding(cov))

    def distances(rows: Array) -> Array:
        scaled = rows @ inverse
        astray = np.sum((rows - scaled @ cov) ** 2, -1)
        outside = below((1e3 * least) ** 2, astray) & below(np.sum(kept), len(cov))
        return where(outside, math.inf, np.sum(scaled * rows, -1))

    return np.sum(kept), np.sum(np.log(np.where(kept, variances, 1))), distances


def _offsets(name: str, x: ArrayLike, centre: Array) -> Array:
    points = operand(x)
    points = points[..., None] if len(centre) == 1 and points.ndim < 2 else points
    if points.shape[-1:] not in ((), (1,), centre.shape):
        raise ValueError(f"stats.{name}: x is {points.shape}; give (..., {len(centre)})")
    return points - centre


def _normal_logpdf(
    x: ArrayLike, mean: ArrayLike | None = None, cov: ArrayLike = 1, allow_singular: bool = False
) -> Array:
    centre, matrix = _parameters("multivariate_normal", mean, cov)
    offsets = _offsets("multivariate_normal", x, centre)
    rank, logdet, distances = _spread(matrix, allow_singular)
    y = -0.5 * (distances(offsets.reshape(-1, len(centre))) + (rank * _LOG_TAU + logdet))
    return y.reshape(offsets.shape[:-1]).squeeze()


def _normal_entropy(
    mean: ArrayLike | None = None, cov: ArrayLike = 1, allow_singular: bool = False
) -> Array:
    rank, logdet, _ = _spread(_parameters("multivariate_normal", mean, cov)[1], allow_singular)
    return 0.5 * (rank * (_LOG_TAU + 1) + logdet)


def _t_logpdf(
    x: ArrayLike,
    loc: ArrayLike | None = None,
    shape: ArrayLike = 1,
    df: ArrayLike = 1,
    allow_singular: bool = False,
) -> Array:
    centre, matrix = _parameters("multivariate_t", loc, shape)
    offsets, freedom = _offsets("multivariate_t", x, centre), finite(inexact(df))
    n, logdet, distances = _spread(matrix, allow_singular)
    tails = np.log1p(distances(offsets.reshape(-1, len(centre))) / freedom)
    level = sp.gammaln(n / 2) - sp.betaln(freedom / 2, n / 2)
    y = level - (n * np.log(math.pi * freedom) + logdet + (freedom + n) * tails) / 2
    return y.reshape(offsets.shape[:-1]).squeeze()


def _log_beta(alpha: Array) -> Array:
    return np.sum(sp.gammaln(alpha)) - sp.gammaln(np.sum(alpha))


def _dirichlet_logpdf(x: ArrayLike, alpha: ArrayLike) -> Array:
    shares, weights = operand(x), inexact(alpha)
    if weights.ndim != 1 or shares.shape[:1] not in (weights.shape, (len(weights) - 1,)):
        raise ValueError(
            f"stats.dirichlet: x is {shares.shape} and alpha {weights.shape}; give (n, ...) or "
            "(n - 1, ...), and (n,)"
        )
    if len(shares) < len(weights):
        shares = np.concatenate([shares, 1 - np.sum(shares, 0, keepdims=True)])
    y = np.sum(sp.xlogy(weights - 1, shares.T), -1).T - _log_beta(weights)
    whole = below(abs(np.sum(shares, 0) - 1), 5 * _rounding(shares))
    return nan_unless(whole & below(0, weights.min()), y).squeeze()


def _dirichlet_entropy(alpha: ArrayLike) -> Array:
    weights = inexact(alpha)
    return _log_beta(weights) - np.sum((weights - 1) * (sp.psi(weights) - sp.psi(weights.sum())))


def _multinomial_logpmf(x: ArrayLike, n: ArrayLike, p: ArrayLike) -> Array:
    counts, total, chances = map(inexact, (x, n, p))
    y = sp.gammaln(total + 1) + np.sum(sp.xlogy(counts, chances) - sp.gammaln(counts + 1), -1)
    y = where(below(0.5, abs(np.sum(counts, -1) - total)), -math.inf, y)
    return nan_unless(below(abs(np.sum(chances, -1) - 1), 5 * _rounding(chances)), y)


DISTRIBUTIONS = [
    Distribution("multivariate_normal", logpdf=_normal_logpdf, entropy=_normal_entropy),
    Distribution("multivariate_t", logpdf=_t_logpdf),
    Distribution("dirichlet", logpdf=_dirichlet_logpdf, entropy=_dirichlet_entropy),
    Distribution("multinomial", logpmf=_multinomial_logpmf),
]
