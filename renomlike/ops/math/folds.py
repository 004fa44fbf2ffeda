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
from ...cuda import arrays, runtime
from ...expr.graph import SHORT
from ..array.gather import Scatter, run_numbers, take
from ..array.shape import axis_moved
from ..nn.softmax import logsumexp
from ..operands import around, axes_of, operand
from .extremes import to_last_axis
from .masks import is_mask
from .pinned import LEAST
from .reduce import reduced_shape, widened
from .running import RunningMax, running_logsumexp

_TOTALS: dict[np.ufunc, Callable[..., Any]] = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.maximum: np.max,
    np.minimum: np.min,
}
_RUNNING: dict[np.ufunc, Callable[..., Any]] = {np.add: np.cumsum, np.multiply: np.cumprod}
# These may be grouped in any way, so they take log(n) rounds instead of n.
_ASSOCIATIVE = {*_TOTALS, np.fmax, np.fmin, np.hypot, np.logaddexp, np.logaddexp2}
_SHORT_RUN = 1024  # Terms that can be added one by one in 32 bits with little loss.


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
    if ufunc is np.logaddexp and initial is None:
        return _narrowed(logsumexp(widened(a), axes, keepdims), a)
    rows: Array = axis_moved(to_last_axis(widened(a), axes), -1, 0)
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
    rows, run = axis_moved(widened(a), axis, 0), 1
    if ufunc is np.logaddexp and len(rows) > SHORT:
        return _narrowed(running_logsumexp(widened(a), axis), a)
    if ufunc not in _ASSOCIATIVE and len(rows):
        return _narrowed(np.stack(list(itertools.accumulate(rows, ufunc)), axis), a)
    while run < len(rows):  # Each round doubles the run that an element is the total of.
        rows, run = np.concatenate([rows[:run], ufunc(rows[:-run], rows[run:])]), 2 * run
    return _narrowed(np.moveaxis(rows, 0, axis), a)


@implements(np.ufunc.reduceat)
def reduceat(ufunc: np.ufunc, a: Array, indices: ArrayLike, axis: int = 0) -> Array:
    rows = axis_moved(a, normalize_axis_index(axis, a.ndim, "reduceat"), 0)
    starts, n = np.asarray(to_value(indices), int), len(rows)
    if starts.ndim != 1 or (starts.size and not 0 <= starts.min() <= starts.max() < n):
        return NotImplemented  # NumPy says what is wrong.
    lengths = np.concatenate([starts[1:], [n]]) - starts
    is_long_sum = ufunc is np.add and n >= LEAST and starts.size
    if is_long_sum and 0 < lengths.min() <= lengths.max() <= _SHORT_RUN:
        ids = arrays.to_device(run_numbers(lengths), runtime.active).reshape(1, -1, 1)
        shape = (len(starts), *rows.shape[1:])
        terms = widened(rows[starts[0] :] if starts[0] else rows)
        totals = Scatter.apply(terms, ids=ids, view=around(shape, 0, 1), shape=shape)
        return axis_moved(totals, 0, axis)
    # Runs of one length are reduced together.
    lengths, parts = np.maximum(lengths, 1), [rows[:0]]
    for length in np.unique(lengths).tolist():
        firsts = arrays.to_device(starts[lengths == length], runtime.active)
        group = firsts + runtime.module_of(firsts).arange(length)[:, None]
        parts.append(ufunc.reduce(take(rows, group, 0)))
    order = np.argsort(lengths, stable=True)
    return axis_moved(np.concatenate(parts)[np.argsort(order)], 0, axis)
