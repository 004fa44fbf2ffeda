"""NumPy's ways to build an array from blocks, choices or the results of a function."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import ArrayLike

from ...base import trees
from ...base.types import Array, Sizes
from ...core import Node
from ...core.dispatch import implements, to_value, to_values
from ...cuda import GPUValue, runtime
from ..operands import operand, shape_of
from ..segments import segment_sum
from .index import index_add, index_set


def _by_numbering(function: Callable[..., Array], *inputs: ArrayLike) -> Array:
    """A function that only moves elements, by letting it move their numbers."""
    parts = list(map(operand, inputs))
    starts = np.cumsum([0, *(part.size for part in parts)])
    numbers = [np.arange(x.size).reshape(x.shape) + n for x, n in zip(parts, starts, strict=False)]
    return np.take(np.concatenate(parts, None), function(*numbers))


@implements(np.insert)
def insert(arr: ArrayLike, obj: ArrayLike, values: ArrayLike, axis: int | None = None) -> Array:
    return _by_numbering(lambda old, new: np.insert(old, to_value(obj), new, axis), arr, values)


@implements(np.choose)
def choose(a: Array, choices: Sequence[ArrayLike], *, mode: Any = "raise") -> Array:
    if isinstance(a, Node) and a.dtype.kind not in "iub":  # Only `vmap` has such Nodes.
        return NotImplemented
    return _by_numbering(lambda *numbers: np.choose(to_value(a), numbers, mode=mode), *choices)


@implements(np.block)
def block(arrays: Any) -> Array:
    stand_ins = trees.map_leaves(lambda x: np.empty(x.shape, bool), arrays, np.ndarray)
    ndim = np.block(stand_ins).ndim  # NumPy checks the nesting and the shapes.

    def joined(part: Any) -> tuple[Array, int]:
        """The array, and how deep the lists were."""
        if not isinstance(part, list):
            array = operand(part)
            return array.reshape((1,) * (ndim - array.ndim) + array.shape), 0
        items, depths = zip(*map(joined, part), strict=True)
        return np.concatenate(items, -1 - depths[0]), depths[0] + 1

    return joined(arrays)[0]


@implements(np.full_like)
def full_like(a: Array, fill_value: ArrayLike, *, shape: Sizes | None = None) -> Array:
    if not trees.leaves(fill_value, Node):
        return NotImplemented
    return np.broadcast_to(operand(fill_value).astype(a.dtype), a.shape if shape is None else shape)


@implements(np.bincount)
def bincount(x: ArrayLike, weights: ArrayLike | None = None, minlength: int = 0) -> Array:
    if minlength and runtime.local.watch is not None and isinstance(x, Node | GPUValue):
        # The length cannot wait for the largest id, so a larger one is reported at the next read.
        return segment_sum(np.equal(x, x) if weights is None else weights, x, minlength)
    if weights is None or np.ndim(x) != 1 or np.shape(x) != shape_of(weights):
        return NotImplemented
    ids: Any = x if isinstance(x, GPUValue) else np.asarray(to_value(x))
    ends = np.stack([np.asarray(ids.min()), np.asarray(ids.max())]) if ids.size else np.arange(0)
    counts = np.bincount(ends, np.zeros(len(ends)), minlength)  # NumPy checks the ids by these.
    return index_add(counts, ids.astype(int) if ids.dtype == bool else ids, weights)


@implements(np.piecewise)
def piecewise(
    x: ArrayLike, condlist: Any, funclist: Sequence[Any], *args: object, **kw: object
) -> Array:
    values, count = operand(x), len(funclist)
    # NumPy settles which piece holds where; 0 is for none.
    pieces = np.piecewise(np.zeros(values.shape, int), to_values(condlist), range(1, count + 1))
    y = np.where(False, values, 0)
    for number, piece in enumerate(funclist, 1):
        if (inside := pieces == number).any():
            result = piece(values[inside], *args, **kw) if callable(piece) else piece
            y = index_set(y, inside, result)
    return y


@implements(np.apply_along_axis)
def apply_along_axis(
    func1d: Callable, axis: int, arr: Array, *args: object, **kwargs: object
) -> Array:
    axis = normalize_axis_index(axis, arr.ndim, "apply_along_axis")
    rows = np.moveaxis(arr, axis, -1)
    places = np.ndindex(rows.shape[:-1])
    results = np.stack([operand(func1d(rows[place], *args, **kwargs)) for place in places])
    own = results.ndim - 1
    results = results.reshape(rows.shape[:-1] + results.shape[1:])
    return np.moveaxis(results, range(-own, 0), range(axis, axis + own))


@implements(np.apply_over_axes)
def apply_over_axes(func: Callable[[Array, int], Array], a: Array, axes: Any) -> Array:
    for axis in np.atleast_1d(axes).tolist():
        axis = normalize_axis_index(axis, a.ndim, "apply_over_axes")
        result = func(a, axis)
        a = result if result.ndim == a.ndim else np.expand_dims(result, axis)
    return a
