"""Statistics that pass over NaN, and those of weighted or paired samples."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...base.types import Array, Axes
from ...core.dispatch import DIFFERENTIABLE, implements
from ..operands import operand
from .complex import conj
from .elementwise import Length
from .masks import truth


def _enter_filled(skipping: Callable, plain: Callable, neutral: int) -> None:
    @implements(skipping)
    def ours(a: Array, axis: Axes = None, **options: object) -> Array:
        return DIFFERENTIABLE[plain](np.where(truth(np.isnan, a), neutral, a), axis, **options)


_enter_filled(np.nansum, np.sum, 0)
_enter_filled(np.nancumsum, np.cumsum, 0)
_enter_filled(np.nanprod, np.prod, 1)
_enter_filled(np.nancumprod, np.cumprod, 1)


def _present(a: Array, where: ArrayLike) -> Array:
    present = ~truth(np.isnan, a)
    return present if where is True else present & operand(where)


@implements(np.nanmean)
def nanmean(
    a: Array, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike = True
) -> Array:
    return np.mean(a, axis, keepdims=keepdims, where=_present(a, where))


@implements(np.nanvar)
def nanvar(
    a: Array,
    axis: Axes = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: ArrayLike = True,
    mean: ArrayLike | None = None,
    correction: float | None = None,
) -> Array:
    present = _present(a, where)
    centre = np.mean(a, axis, keepdims=True, where=present) if mean is None else mean
    deviations = np.where(present, a - centre, 0)
    freedom = np.sum(present, axis, keepdims=keepdims) - (correction or ddof)
    total = np.sum((deviations * conj(deviations)).real, axis, keepdims=keepdims)
    return total / np.where(truth(np.greater, freedom, 0), freedom, np.nan)


@implements(np.nanstd)
def nanstd(a: Array, axis: Axes = None, **options: Any) -> Array:
    return Length.apply(np.nanvar(a, axis, **options))


@implements(np.cov)
def cov(
    m: ArrayLike,
    y: ArrayLike | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: ArrayLike | None = None,
    aweights: ArrayLike | None = None,
) -> Array:
    given = [operand(part) for part in (m, y) if part is not None]
    if any(part.ndim > 2 for part in given):
        raise ValueError(f"cov: got {[part.shape for part in given]}; give vectors or matrices")
    rows = np.concatenate([np.atleast_2d(part if rowvar else part.T) for part in given])
    lost, count = int(not bias) if ddof is None else ddof, rows.shape[1]
    if fweights is None and aweights is None:
        rows = rows - rows.mean(1, keepdims=True)
        return np.squeeze(rows @ conj(rows).T / max(count - lost, 0))
    repeats, trust = (np.ones(count) if w is None else operand(w) for w in (fweights, aweights))
    if repeats.shape != (count,) or trust.shape != (count,):
        raise ValueError(f"cov: there are {count} observations; give one weight for each")
    weights = repeats * trust
    rows = rows - np.average(rows, 1, weights, keepdims=True)
    freedom = weights.sum() - lost * np.sum(weights * trust) / weights.sum()
    return np.squeeze(rows @ conj(rows * weights).T / freedom)


@implements(np.corrcoef)
def corrcoef(x: ArrayLike, y: ArrayLike | None = None, rowvar: bool = True) -> Array:
    covariance = cov(x, y, rowvar)
    if covariance.ndim == 0:
        return covariance / covariance
    spread = np.sqrt(np.diagonal(covariance).real)
    return covariance / spread[:, None] / spread
