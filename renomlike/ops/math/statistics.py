"""Spread, products, running totals and differences, mostly composed from sums and slices."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ...base.dtypes import FLOAT32, promote
from ...base.types import Array
from ...core import Node, Op
from ...core.dispatch import implements
from ...cuda.kernels import axis as device
from ..operands import along, around, axes_of, operand
from .elementwise import Length
from .extremes import to_last_axis
from .masks import truth
from .reduce import Sum, reduced_shape


@implements(np.var)
def var(
    a: Any,
    axis: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    mean: Any = None,
    correction: float | None = None,
) -> Node:
    axes = axes_of("var", a, axis)
    freedom = math.prod(a.shape[i] for i in axes) - (ddof if correction is None else correction)
    squares = np.square(a - (np.mean(a, axes, keepdims=True) if mean is None else mean))
    factor = 1 / freedom if freedom > 0 else math.inf
    return Sum.apply(squares, axes=axes, keepdims=keepdims, factor=factor)


@implements(np.std)
def std(
    a: Any,
    axis: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    mean: Any = None,
    correction: float | None = None,
) -> Node:
    return Length.apply(
        var(a, axis, ddof=ddof, keepdims=keepdims, mean=mean, correction=correction)
    )


@implements(np.average)
def average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    a = operand(a)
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


@implements(np.prod)
def prod(a: Any, axis: Any = None, *, keepdims: bool = False) -> Node:
    # Multiplying halves divides by nothing, so every derivative is exact at zeros too.
    if a.size == 0:
        return np.sum(a, axis, keepdims=keepdims) + 1
    axes = axes_of("prod", a, axis)
    rows: Any = to_last_axis(a, axes)
    while (n := rows.shape[-1]) > 1:
        halves = rows[..., : n // 2] * rows[..., n - n // 2 :]
        rows = np.concatenate([halves, rows[..., n // 2, None]], -1) if n % 2 else halves
    return rows.reshape(reduced_shape(a.shape, axes, keepdims))


class Cumsum(Op):
    reads, dtypes = (), "any"
    allows_complex = _by_parts = True

    @staticmethod
    def forward(xp: Any, x: Array, axis: int) -> Array:
        if xp is np:
            return np.cumsum(x, axis, promote(x.dtype, FLOAT32))
        return device.running_sums(x, around(x.shape, axis, axis + 1))

    @staticmethod
    def gradients(xp: Any, dy: Array, y: Array, x: Array, axis: int) -> Any:
        backwards = along(axis, slice(None, None, -1))
        return (lambda: Cumsum.on(dy[backwards], axis=axis)[backwards],)


def _one_axis(name: str, a: Any, axis: int | None) -> tuple[Node, int]:
    a = np.ravel(a) if axis is None or a.ndim == 0 else a
    return a, normalize_axis_index(axis or 0, a.ndim, name)


@implements(np.cumsum)
def cumsum(a: Any, axis: int | None = None) -> Node:
    a, axis = _one_axis("cumsum", a, axis)
    return Cumsum.apply(a, axis=axis)


@implements(np.cumprod)
def cumprod(a: Any, axis: int | None = None) -> Node:
    # Each round doubles the run that an element is the product of. Nothing divides.
    (a, axis), run = _one_axis("cumprod", a, axis), 1
    while run < a.shape[axis]:
        done, late, early = (along(axis, s) for s in np.s_[:run, run:, :-run])
        a, run = np.concatenate([a[done], a[late] * a[early]], axis), 2 * run
    return a


def _enter_cumulative(function: Any, running: Any, identity: int) -> None:
    @implements(function)
    def cumulative(x: Any, *, axis: int | None = None, include_initial: bool = False) -> Any:
        if axis is None and x.ndim > 1:
            return NotImplemented
        x, axis = _one_axis(function.__name__, x, axis)
        first = np.full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), identity)
        return running(np.concatenate([first, x], axis) if include_initial else x, axis)


_enter_cumulative(np.cumulative_sum, cumsum, 0)
_enter_cumulative(np.cumulative_prod, cumprod, 1)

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
    y = np.moveaxis(operand(y), axis, -1)
    if x is not None:
        x = operand(x)
        dx = diff(x if x.ndim == 1 else np.moveaxis(x, axis, -1))
    return np.sum(dx * (y[..., _LATER] + y[..., _EARLIER]), -1) / 2
