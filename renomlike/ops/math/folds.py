"""The methods of ufuncs, for every ufunc of two inputs that differentiates."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import ArrayLike

from ...base.dtypes import is_float
from ...base.types import Array, Axes
from ...core.dispatch import DIFFERENTIABLE, implements, to_value
from ..operands import axes_of, operand
from .extremes import to_last_axis
from .masks import is_mask
from .reduce import reduced_shape, widened
from .running import RunningMax

_TOTALS: dict[np.ufunc, Callable[..., Any]] = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.maximum: np.max,
    np.minimum: np.min,
}
_RUNNING: dict[np.ufunc, Callable[..., Any]] = {np.add: np.cumsum, np.multiply: np.cumprod}
# These may be grouped in any way, so they take log(n) rounds instead of n.
_ASSOCIATIVE = {*_TOTALS, np.fmax, np.fmin, np.hypot, np.logaddexp, np.logaddexp2}


def _narrowed(result: Array, a: Array) -> Array:
    return result.astype(a.dtype) if a.dtype.itemsize == 2 else result


@implements(np.ufunc.outer)
def outer(ufunc: np.ufunc, a: ArrayLike, b: ArrayLike) -> Array:
    first, second = operand(a), operand(b)
    return ufunc(first.reshape(first.shape + (1,) * second.ndim), second)


@implements(np.ufunc.reduce)
def reduce(
    ufunc: np.ufunc, a: Array, axis: Axes = 0, keepdims: bool = False, **options: Any
) -> Array:
    if ufunc in _TOTALS:
        return DIFFERENTIABLE[_TOTALS[ufunc]](a, axis, keepdims=keepdims, **options)
    name, initial = f"{ufunc.__name__}.reduce", options.pop("initial", None)
    axes = axes_of(name, a, axis)
    if options or a.size == 0 or (len(axes) > 1 and ufunc not in _ASSOCIATIVE):
        return NotImplemented
    rows: Array = np.moveaxis(to_last_axis(widened(a), axes), -1, 0)
    while ufunc in _ASSOCIATIVE and (half := len(rows) // 2):
        rows = np.concatenate([ufunc(rows[:half], rows[-half:]), rows[half:-half]])
    total = functools.reduce(ufunc, rows if initial is None else [initial, *rows])
    return _narrowed(total, a).reshape(reduced_shape(a.shape, axes, keepdims))


@implements(np.ufunc.accumulate)
def accumulate(ufunc: np.ufunc, a: Array, axis: int = 0) -> Array:
    if ufunc in _RUNNING:
        return _RUNNING[ufunc](a, axis)
    if ufunc in (np.maximum, np.minimum) and is_float(a.dtype) and not is_mask(a):
        axis = normalize_axis_index(axis, a.ndim, f"{ufunc.__name__}.accumulate")
        if ufunc is np.minimum:
            return -accumulate(np.maximum, -a, axis)
        return _narrowed(RunningMax.apply(a, axis=axis), a)
    rows, run = np.moveaxis(widened(a), axis, 0), 1
    if ufunc not in _ASSOCIATIVE and len(rows):
        return _narrowed(np.stack(list(itertools.accumulate(rows, ufunc)), axis), a)
    while run < len(rows):  # Each round doubles the run that an element is the total of.
        rows, run = np.concatenate([rows[:run], ufunc(rows[:-run], rows[run:])]), 2 * run
    return _narrowed(np.moveaxis(rows, 0, axis), a)


@implements(np.ufunc.reduceat)
def reduceat(ufunc: np.ufunc, a: Array, indices: ArrayLike, axis: int = 0) -> Array:
    rows = np.moveaxis(a, normalize_axis_index(axis, a.ndim, "reduceat"), 0)
    ones, starts = np.ones(len(rows), int), np.asarray(to_value(indices), int)
    lengths = np.add.reduceat(ones, starts)
    # Runs of one length are reduced together.
    order = np.argsort(lengths, stable=True)
    groups = [starts[lengths == n] + np.arange(n)[:, None] for n in np.unique(lengths)]
    totals = np.concatenate([rows[:0], *(ufunc.reduce(rows[group]) for group in groups)])
    return np.moveaxis(totals[np.argsort(order)], 0, axis)
