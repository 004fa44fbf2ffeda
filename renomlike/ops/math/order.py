"""Quantiles, partitions and sets. The elements that they pick get the gradient."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...base.dtypes import FLOAT32, promote, real_of
from ...base.layout import Shape
from ...base.types import Array, Axes
from ...core import Node, constant
from ...core.dispatch import implements, to_value, to_values, would_lose_gradient
from ...cuda import runtime
from ..operands import axes_of, beside, operand
from .extremes import to_last_axis
from .masks import truth
from .positions import check_kth
from .reduce import reduced_shape

_SHORT = 256


def _ranked(name: str, a: Array, axis: Axes, keepdims: bool) -> tuple[Array, Shape]:
    """The elements sorted along a last axis, with any NaN at the end; and the reduced shape."""
    axes = axes_of(name, a, axis)
    if any(a.shape[each] == 0 for each in axes):
        raise ValueError(f"{name}: a is {a.shape}, with no element along axis {axis}")
    return np.sort(to_last_axis(a, axes)), reduced_shape(a.shape, axes, keepdims)


def _places(q: Array, counts: Array, method: str) -> Array:
    """Where the quantiles lie among so many sorted elements, along the last axis of counts."""
    shares = to_value(q).ravel()
    if method == "linear":
        if not ((shares >= 0) & (shares <= 1)).all():
            raise ValueError(f"quantile: q is {shares}; give shares from 0 to 1, or 0 to 100%")
        return (counts - 1) * (q.ravel() if would_lose_gradient(q) else shares)
    distinct, which = np.unique(to_value(counts), return_inverse=True)
    rule: Any = method
    table = [np.quantile(np.arange(n), shares, method=rule) for n in distinct]
    return np.reshape(table, (len(distinct), q.size))[which.reshape(counts.shape[:-1])]


def _at(rows: Array, places: Array) -> Array:
    if isinstance(places, Node):
        return np.take_along_axis(rows, places, -1)
    ids = places.astype(int)
    return rows[..., ids.item(), None] if ids.size == 1 else np.take_along_axis(rows, ids, -1)


def _enter_quantiles(quantile: Callable, percentile: Callable, median: Callable) -> None:
    skips_nan = quantile is np.nanquantile

    @implements(quantile)
    def at_quantiles(
        a: ArrayLike,
        q: ArrayLike,
        axis: Axes = None,
        *,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
    ) -> Array:
        values, shares = operand(beside(a, q)), operand(q)
        if method != "linear" and would_lose_gradient(shares):
            return NotImplemented
        if not isinstance(values, Node):
            values = constant(values).astype(shares.dtype)
        rows, shape = _ranked(quantile.__name__, values, axis, keepdims)
        if skips_nan:
            counts = np.maximum(np.sum(~truth(np.isnan, rows), -1, dtype=float, keepdims=True), 1)
        else:
            counts = np.full((1,) * rows.ndim, rows.shape[-1], float)
        places = _places(shares, counts, method)
        below = np.floor(places)
        picked, share = _at(rows, below), places - below
        if isinstance(share, Node) or share.any():
            if would_lose_gradient(shares):
                above = np.minimum(below + 1, counts - 1)
            else:  # No share is 0, which times infinity is NaN.
                above, share = np.ceil(places), np.where(truth(np.equal, share, 0), 0.5, share)
            if isinstance(counts, Node):  # They have 64 bits.
                share = share.astype(promote(real_of(rows.dtype), FLOAT32))
            picked = picked * (1 - share) + _at(rows, above) * share
        if not skips_nan:
            picked = np.where(truth(np.isnan, rows[..., -1:]), np.nan, picked)
        return (np.moveaxis(picked, -1, 0) if shares.ndim else picked).reshape(shares.shape + shape)

    @implements(percentile)
    def at_percentiles(a: ArrayLike, q: ArrayLike, axis: Axes = None, **options: Any) -> Array:
        if options.keys() - {"overwrite_input", "method", "keepdims"}:
            return NotImplemented
        return at_quantiles(a, operand(q) / 100, axis, **options)

    @implements(median)
    def at_half(
        a: Array, axis: Axes = None, *, overwrite_input: bool = False, keepdims: bool = False
    ) -> Array:
        if a.size == 0:
            return np.mean(a, axis, keepdims=keepdims)
        return at_quantiles(a, 0.5, axis, keepdims=keepdims)


_enter_quantiles(np.quantile, np.percentile, np.median)
_enter_quantiles(np.nanquantile, np.nanpercentile, np.nanmedian)


@implements(np.partition)
def partition(a: Array, kth: Any, axis: int | None = -1, kind: str = "introselect") -> Array:
    a, axis = (a.ravel(), 0) if axis is None else (a, axis)
    check_kth(kth, a.shape[axis])
    if runtime.active:  # Sorted elements are partitioned at every place.
        return np.sort(a, axis)
    if a.shape[axis] > _SHORT:  # NumPy promises no order, and copying its own takes two sorts.
        return np.take_along_axis(a, np.argpartition(a, kth, axis), axis)
    values, ids = to_value(a), np.empty(a.shape, int)  # np.argpartition arranges them otherwise.
    places = np.partition(values, kth, axis).argsort(axis)
    np.put_along_axis(ids, places, values.argsort(axis), axis)
    return np.take_along_axis(a, ids, axis)


@implements(np.sort_complex)
def sort_complex(a: Array) -> Array:
    return np.sort(a) + 0j


@implements(np.trim_zeros)
def trim_zeros(filt: Node, *args: Any, **kwargs: Any) -> Array:
    values = filt.as_ndarray()
    kept = np.trim_zeros(values, *args, **kwargs)  # A view, so its address tells where it starts.
    first = (kept.ctypes.data - values.ctypes.data) // values.itemsize if kept.size else 0
    starts = np.unravel_index(first, np.maximum(values.shape, 1))
    return filt[tuple(slice(start, start + n) for start, n in zip(starts, kept.shape, strict=True))]


@implements(np.unique)
def unique(
    ar: Array,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    **options: Any,
) -> Any:
    flags: Any = True, return_inverse, return_counts
    _, first, *more = np.unique(to_value(ar), *flags, axis=axis, **options)
    results = np.take(ar, first, axis), *[first][:return_index], *more
    return results if len(results) > 1 else results[0]


def _picked_from(pool: Array, chosen: Array) -> Array:
    """The first element of a vector that equals each of the plain values."""
    values = to_value(pool)
    order = np.argsort(values, stable=True)
    return pool[order[np.searchsorted(values, chosen.astype(values.dtype), sorter=order)]]


def _of_sets(function: Callable[..., Any], inputs: int, *args: object, **kwargs: object) -> Any:
    if len(args) < inputs:
        return NotImplemented
    sets = list(map(operand, args[:inputs]))
    result = function(*to_values(sets), *args[inputs:], **kwargs)
    pool = np.concatenate(sets, None)
    if not isinstance(result, tuple):
        return _picked_from(pool, result)
    return getattr(result, "_make", tuple)([_picked_from(pool, result[0]), *result[1:]])


for _one in (np.unique_values, np.unique_counts, np.unique_inverse, np.unique_all):
    implements(_one)(functools.partial(_of_sets, _one, 1))
for _two in (np.union1d, np.intersect1d, np.setdiff1d, np.setxor1d):
    implements(_two)(functools.partial(_of_sets, _two, 2))
