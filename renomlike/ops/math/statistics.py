"""Spread, averages and differences, composed from sums and slices."""

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ...base.types import Array
from ...core import Node
from ...core.dispatch import implements
from ..operands import along, axes_of, operand
from .elementwise import Length
from .masks import truth
from .reduce import Axes, Sum, widened


@implements(np.var)
def var(
    a: Array,
    axis: Axes = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: Any = True,
    mean: Array | None = None,
    correction: float | None = None,
) -> Array:
    axes, a = axes_of("var", a, axis), widened(a)
    lost = ddof if correction is None else correction
    centred = a - (np.mean(a, axes, keepdims=True, where=where) if mean is None else mean)
    if where is not True:
        count = np.sum(np.broadcast_to(operand(where), a.shape), axes, keepdims=keepdims)
        squares = np.square(np.where(where, centred, 0))
        return np.sum(squares, axes, keepdims=keepdims) / np.maximum(count - lost, 0)
    freedom = math.prod(a.shape[i] for i in axes) - lost
    factor = 1 / freedom if freedom > 0 else math.inf
    return Sum.apply(np.square(centred), axes=axes, keepdims=keepdims, factor=factor)


@implements(np.std)
@functools.wraps(var, assigned=())
def std(*args: Any, **kwargs: Any) -> Array:
    return Length.apply(var(*args, **kwargs))


@implements(np.average)
def average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    a = widened(operand(a))
    weights = np.ones(a.shape) if weights is None and returned else weights
    if weights is None:
        return np.mean(a, axis, keepdims=keepdims)
    weights = operand(weights)
    if weights.shape != a.shape:
        axes = [] if axis is None else np.atleast_1d(axis).tolist()
        if not axes or weights.shape != tuple(a.shape[i] for i in axes):
            raise ValueError(
                f"average: weights of shape {weights.shape} fit neither {a.shape} nor its axis "
                f"{axis}; give one weight per element of that axis"
            )
        padded = weights.reshape(weights.shape + (1,) * (a.ndim - len(axes)))
        weights = np.moveaxis(padded, range(len(axes)), axes)
    total = np.sum(weights, axis, keepdims=keepdims)
    mean = np.sum(a * weights, axis, keepdims=keepdims) / total
    return (mean, np.broadcast_to(total, mean.shape)) if returned else mean


@implements(np.nansum)
def nansum(a: Any, axis: Any = None, *, keepdims: bool = False) -> Node:
    return np.sum(a, axis, keepdims=keepdims, where=~truth(np.isnan, a))


@implements(np.nanmean)
def nanmean(a: Any, axis: Any = None, *, keepdims: bool = False) -> Node:
    return np.mean(a, axis, keepdims=keepdims, where=~truth(np.isnan, a))


@implements(np.cov)
def cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None) -> Any:
    given = [operand(part) for part in (m, y) if part is not None]
    if any(part.ndim > 2 for part in given):
        return NotImplemented
    rows = np.concatenate([np.atleast_2d(part if rowvar else part.T) for part in given])
    rows = rows - rows.mean(1, keepdims=True)
    freedom = max(rows.shape[1] - (int(not bias) if ddof is None else ddof), 0)
    return np.squeeze(rows @ rows.conj().T / freedom)


@implements(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Any:
    covariance = np.cov(x, y, rowvar)
    if covariance.ndim == 0:
        return covariance / covariance
    spread = np.sqrt(np.diagonal(covariance).real)
    return covariance / spread[:, None] / spread


_LATER, _EARLIER = slice(1, None), slice(None, -1)


@implements(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    a = operand(a)
    if n <= 0:
        return a if n == 0 else NotImplemented
    axis = normalize_axis_index(axis, a.ndim, "diff")
    if prepend is not None or append is not None:
        edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        parts = [operand(part) for part in (prepend, a, append) if part is not None]
        a = np.concatenate([p if p.ndim else np.broadcast_to(p, edge) for p in parts], axis)
    for _ in range(n):
        a = a[along(axis, _LATER)] - a[along(axis, _EARLIER)]
    return a


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Node:
    y = np.moveaxis(widened(operand(y)), axis, -1)
    if x is not None:
        x = operand(x)
        dx = diff(x if x.ndim == 1 else np.moveaxis(x, axis, -1))
    return np.sum(dx * (y[..., _LATER] + y[..., _EARLIER]), -1) / 2
