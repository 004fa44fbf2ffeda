"""Quantiles, partitions and sets. The elements that they pick get the gradient."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...base.layout import Shape
from ...base.types import Array, Axes
from ...core import Node, constant
from ...core.dispatch import implements, to_value, to_values, would_lose_gradient
from ...cuda import runtime
from ..operands import axes_of, beside, operand
from .extremes import to_last_axis
from .masks import truth
from .reduce import reduced_shape


def _ranked(name: str, a: Array, axis: Axes, keepdims: bool) -> tuple[Array, Shape]:
    """The elements sorted along a last axis, with any NaN at the end; and the reduced shape."""
    axes = axes_of(name, a, axis)
    if any(a.shape[each] == 0 for each in axes):
        raise ValueError(f"{name}: a is {a.shape}, with no element along axis {axis}")
    return np.sort(to_last_axis(a, axes)), reduced_shape(a.shape, axes, keepdims)


def _places(q: Array, counts: Array, method: str) -> Array:
    """Where each quantile lies among so many sorted elements: (*counts.shape, q.size)."""
    if would_lose_gradient(q):
        np.quantile([0.0], to_value(q))  # Checks the range.
        return (counts[..., None] - 1) * q.ravel()
    distinct, which = np.unique(counts, return_inverse=True)
    rule: Any = method
    table = [np.quantile(np.arange(float(n)), to_value(q).ravel(), method=rule) for n in distinct]
    return np.reshape(table, (len(distinct), q.size))[which.reshape(counts.shape)]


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
            counts = np.asarray(np.sum(~np.isnan(to_value(rows)), -1).clip(1))
        else:
            counts = np.full((1,) * (rows.ndim - 1), rows.shape[-1])
        places = _places(shares, counts, method)
        below = np.floor(to_value(places)).astype(int)
        exact = not isinstance(places, Node) and places == below
        above = np.where(exact, below, np.minimum(below + 1, counts[..., None] - 1))
        picked = np.take_along_axis(rows, below, -1)
        if not np.all(exact):
            share = np.where(exact, 0.5, places - below)  # Not 0, which times infinity is NaN.
            picked = picked * (1 - share) + np.take_along_axis(rows, above, -1) * share
        if not skips_nan:
            picked = np.where(truth(np.isnan, rows[..., -1:]), np.nan, picked)
        return np.moveaxis(picked, -1, 0).reshape(shares.shape + shape)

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
    np.partition(np.zeros(a.shape[axis]), kth)  # Checks kth.
    if runtime.active:  # Sorted elements are partitioned at every place.
        return np.sort(a, axis)
    ranks = np.partition(to_value(a), kth, axis).argsort(axis).argsort(axis)
    return np.take_along_axis(np.sort(a, axis), ranks, axis)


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
