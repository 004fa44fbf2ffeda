"""The batching rules for picking and placing by index, where the index may be mapped too."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ...base import trees
from ...base.dtypes import is_inexact
from ...base.layout import Shape
from ...base.types import Array
from ...core import Node, Op, constant
from ...cuda import GPUValue, arrays, runtime
from ...ops.array.gather import Gather, Scatter, take, take_along_axis
from ...ops.array.index import getitem, index_add, index_set
from ...ops.math.masks import is_mask
from ...ops.nn.lookup import lookup, select_item
from ...ops.operands import along, on_one_axis, operand, shape_of
from ...ops.segments import segment_max, segment_mean, segment_softmax, segment_sum
from .mapped import Level
from .rules import batches

_LONG_SEARCH = 1024  # Entries and values, from which the host is quicker one example at a time.


@batches(Gather, Scatter)
def _by_ids(
    level: Level, op: type[Op], x: Array, ids: Array, view: Shape, shape: Shape, **more: object
) -> Any:
    if ids.shape[0] > 1 or ids.shape[2] > 1:
        every = (level.size, view[0], ids.shape[1], view[2])
        ids = arrays.broadcast_to(ids, every).reshape((-1, *every[2:]))
    view = (level.size * view[0], *view[1:])
    batch, shape = level.show(x), (level.size, *shape)
    if op is Gather and not isinstance(batch, Node):  # Integers, which the op would make floats.
        is_captured = runtime.local.watch is not None
        places: Any = GPUValue._waiting(ids) if is_captured else arrays.to_device(ids, False)
        return np.take_along_axis(batch.reshape(view), places, 1).reshape(shape)
    return op.apply(batch, ids=ids, view=view, shape=shape, **more)


class _Index:
    """An index of one example as an index of the batch, which gets an array for its first axis.

    NumPy then puts the axes that the arrays make first. ``made`` is where they are in the result,
    and ``wanted`` where they belong.
    """

    def __init__(self, level: Level, index: Any, ndim: int, shared: bool) -> None:
        parts: list[Any] = []
        for part in index if isinstance(index, tuple) else (index,):
            part = part if _is_basic(part) else operand(part)
            parts += np.nonzero(part) if is_mask(part) else [part]
        arrays = [place for place, part in enumerate(parts) if not _is_basic(part)]
        rank, start = max(parts[place].ndim for place in arrays), 0
        if arrays[-1] - arrays[0] < len(arrays):
            skipped = ndim - sum(part is not None and part is not ... for part in parts)
            start = sum(skipped if part is ... else 1 for part in parts[: arrays[0]])
        examples = np.arange(level.size).reshape(-1, *[1] * rank) * (not shared)
        self.parts = examples, *(level.show(part, rank) for part in parts)
        self.made, self.wanted = range(1, 1 + rank), range(1 + start, 1 + start + rank)


def _is_basic(part: Any) -> bool:
    return part is None or part is ... or isinstance(part, slice)


def _is_mapped(level: Level, index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return any(level.holds(operand(part)) for part in parts if not _is_basic(part))


@batches(getitem)
def _getitem(level: Level, _: object, x: Array, index: Any) -> Any:
    if not _is_mapped(level, index):
        return None
    shared = not level.holds(x)
    batch = _Index(level, index, x.ndim, shared)
    source = x[None] if shared else level.show(x)
    # Integers, which the op would make floats. On the host they cannot be picked by device ids.
    others = Node if isinstance(source, GPUValue) else Node | GPUValue
    is_plain = source.dtype.kind in "iub" and not trees.leaves((source, batch.parts), others)
    picked = source[batch.parts] if is_plain else getitem(source, batch.parts)
    return np.moveaxis(picked, batch.made, batch.wanted)


@batches(index_set, index_add)
def _update(level: Level, function: Callable, x: Any, index: Any, values: Any) -> Any:
    is_choice = is_mask(index) and shape_of(values) == ()  # It comes down to np.where.
    if is_choice or not _is_mapped(level, index):
        return None
    batch = _Index(level, index, len(shape_of(x)), shared=False)
    values = level.stack(np.broadcast_to(operand(values), getitem(operand(x), index).shape))
    return function(level.stack(x), batch.parts, np.moveaxis(values, batch.wanted, batch.made))


@batches(take)
def _take(level: Level, _: object, a: Any, indices: Any, axis: Any = None) -> Any:
    if not level.holds(indices):
        return None
    a, axis = on_one_axis("take", a, axis)
    return _getitem(level, _, a, along(axis, indices))


@batches(take_along_axis)
def _take_along_axis(level: Level, _: object, arr: Any, indices: Any, axis: Any = -1) -> Any:
    arr = np.ravel(operand(arr)) if axis is None else arr
    axis = normalize_axis_index(axis or 0, len(shape_of(arr)), "take_along_axis")
    batch = level.show(arr) if level.holds(arr) else operand(arr)[None]
    return np.take_along_axis(batch, level.stack(indices), axis + 1)


@batches(select_item)
def _select_item(level: Level, _: object, x: Any, ids: Any) -> Any:
    return select_item(level.stack(x), level.stack(ids))


@batches(lookup)
def _lookup(level: Level, op: type[Op], table: Array, ids: Any) -> Any:
    ids = operand(ids) if op is lookup else operand(ids)[:, 0]
    if not level.holds(table):
        return lookup(level.show(ids), table)
    rows = take(table, ids if ids.dtype.kind in "iu" else ids.astype(np.int64), 0)
    return level.show(rows) if is_inexact(rows.dtype) else constant(level.show(rows))


@batches(np.searchsorted)
def _searchsorted(
    level: Level, _: object, a: Any, v: Any, side: Any = "left", sorter: Any = None
) -> Any:
    """With a table for each example, it counts the entries that are sorted before each value."""
    a, v = operand(a), operand(v)
    if sorter is None and not level.holds(a):
        return np.searchsorted(a, level.show(v), side)
    is_long = a.size + v.size > _LONG_SEARCH and not runtime.active
    if is_long or sorter is not None or a.ndim != 1 or side not in ("left", "right"):
        raise NotImplementedError
    dtype, left = np.result_type(a, v), side == "left"
    both = [a.astype(dtype), v.astype(dtype).reshape(v.size)]
    order = np.argsort(np.concatenate(both[::-1] if left else both), stable=True)
    counts = np.cumsum(order >= v.size if left else order < a.size).astype(np.int64)
    places = np.argsort(order)[: v.size] if left else np.argsort(order)[a.size :]
    return counts[places].reshape(v.shape)


def _interleaved(level: Level, ids: Any, rows: Any, count: int | None) -> Array:
    """The ids of all the examples, each with segments of its own. One out of range stays so."""
    is_vector = level.holds(ids) and ids.dtype.kind in "iu" and ids.ndim == 1
    if not (is_vector and count and ids.shape == shape_of(rows)[:1]):
        raise NotImplementedError
    near = np.clip(level.show(ids).astype(np.int64), -1, count)  # Or the product could wrap round.
    return (near * level.size + np.arange(level.size)[:, None]).ravel()


@batches(np.bincount)
def _bincount(level: Level, _: object, x: Any, weights: Any = None, minlength: int = 0) -> Any:
    if not level.holds(x):
        return None
    ids = _interleaved(level, x, x if weights is None else weights, minlength)
    shares = None if weights is None else level.fold(weights)
    bins = operator.index(minlength) * level.size
    totals = np.bincount(ids, shares, bins)
    if len(totals) > bins:
        raise NotImplementedError
    return totals.reshape(minlength, level.size).T


@batches(segment_sum, segment_mean, segment_max, segment_softmax)
def _segments(level: Level, op: Any, data: Any, segment_ids: Any, num_segments: Any = None) -> Any:
    if not level.holds(segment_ids):
        rows = np.moveaxis(level.show(operand(data)), 0, -1)
        return np.moveaxis(op(rows, segment_ids, num_segments), -1, 0)
    ids = _interleaved(level, segment_ids, data, num_segments)
    try:
        y = op(level.fold(data), ids, operator.index(num_segments) * level.size)
    except IndexError:  # One example alone names the id as it was given.
        raise NotImplementedError from None
    if op is segment_softmax:
        return level.unfold(y, len(segment_ids))
    return y.reshape(num_segments, level.size, *y.shape[1:]).swapaxes(0, 1)
