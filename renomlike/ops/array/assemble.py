"""NumPy's ways to build an array from blocks, choices or the results of a function."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import ArrayLike

from ...base import trees
from ...base.layout import hollow
from ...base.types import Array, Sizes
from ...core import Node
from ...core.dispatch import implements, to_value, to_values, would_lose_gradient
from ...cuda import GPUValue, arrays, runtime
from ...cuda.gpuvalue import plain_type
from ...cuda.lowering.fusion import force
from ..operands import along, on_one_axis, operand, shape_of
from ..segments import segment_sum
from .gather import checked_ids, into_range, take
from .index import index_set


@implements(np.insert)
def insert(arr: ArrayLike, obj: Any, values: ArrayLike, axis: int | None = None) -> Array:
    old, axis = on_one_axis("insert", arr, axis)
    new, n = operand(values), old.shape[axis]
    places = np.arange(*obj.indices(n)) if isinstance(obj, slice) else np.asarray(to_value(obj))
    if places.ndim > 1 or (places.size and places.dtype.kind not in "iub"):
        return NotImplemented  # NumPy says what is wrong.
    places = np.flatnonzero(places) if places.dtype == bool else places.astype(int)
    if new.ndim < old.ndim:
        new = new.reshape((1,) * (old.ndim - new.ndim) + new.shape)
    new = np.moveaxis(new, 0, axis) if axis and not places.ndim else new
    count = new.shape[axis] if places.size == 1 else places.size
    if new.shape != (shape := (*old.shape[:axis], count, *old.shape[axis + 1 :])):
        new = np.broadcast_to(new.reshape(new.shape[-old.ndim :]), shape)
    if places.size == 1 and -n <= (at := places.item()) <= n:
        before, after = old[along(axis, slice(at))], old[along(axis, slice(at, None))]
        return np.concatenate([before, new, after], axis)
    ids = np.insert(np.arange(n), places, np.arange(n, n + count))
    return np.take(np.concatenate([old, new], axis), ids, axis)


def _whole(x: ArrayLike) -> Any:
    """Ids where they are, as a `GPUValue` or a host array. Truth values count as 0 and 1."""
    ids: Any = x if isinstance(x, GPUValue) else np.asarray(to_value(x))
    return ids.astype(int) if ids.dtype == bool else ids


@implements(np.choose)
def choose(a: Array, choices: Sequence[ArrayLike], *, mode: str = "raise") -> Array:
    if isinstance(a, Node) and a.dtype.kind not in "iub":  # Only `vmap` has such Nodes.
        return NotImplemented
    ids, n = _whole(a), len(choices)
    if ids.dtype.kind not in "iu" or mode not in ("raise", "wrap", "clip"):
        return NotImplemented  # NumPy says what is wrong.
    if mode != "raise":
        ids = into_range(ids, n, mode)
    elif isinstance(ids, np.ndarray) and ids.size and not 0 <= ids.min() <= ids.max() < n:
        return NotImplemented
    is_stacked = isinstance(choices, Node)
    table: Any = choices if is_stacked else np.stack(np.broadcast_arrays(*map(operand, choices)))
    ids = force(arrays.to_device(checked_ids("choose", ids, n, wraps=False), runtime.active))
    places = runtime.module_of(ids).arange(table.size // n).reshape(table.shape[1:])
    return take(table, ids * places.size + places)


@implements(np.block)
def block(arrays: Any) -> Array:
    stand_ins = trees.map_leaves(lambda x: hollow(np.shape(x)), arrays)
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
    filling = operand(fill_value).astype(plain_type(a))
    return np.broadcast_to(filling, a.shape if shape is None else shape)


@implements(np.bincount)
def bincount(x: ArrayLike, weights: ArrayLike | None = None, minlength: int = 0) -> Array:
    if minlength and runtime.local.watch is not None and isinstance(x, Node | GPUValue):
        # The length cannot wait for the largest id, so a larger one is reported at the next read.
        return segment_sum(np.equal(x, x) if weights is None else weights, x, minlength)
    if weights is None or np.ndim(x) != 1 or np.shape(x) != shape_of(weights):
        return NotImplemented
    ids = _whole(x)
    ends = np.stack([np.asarray(ids.min()), np.asarray(ids.max())]) if ids.size else np.arange(0)
    length = len(np.bincount(ends, minlength=minlength))  # NumPy checks the ids by these.
    return segment_sum(weights, ids, length)


def _histogram(function: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    """It differentiates in its weights. NumPy finds the edges."""
    given = inspect.signature(function).bind(*args, **kwargs).arguments
    weights, density = given.pop("weights", None), given.pop("density", False)
    if not would_lose_gradient(weights):
        return NotImplemented
    given, shares = to_values(dict(given)), operand(weights)
    counts, *found = function(**given, weights=np.ones(shares.shape))
    edges = found[0] if function is np.histogramdd else found
    columns = given.get("sample", [given[key] for key in "axy" if key in given])
    columns = np.reshape(getattr(columns, "T", columns), (len(edges), -1))
    # As in NumPy, there is a further bin beyond each end, and the last edge is inside.
    ids = [np.digitize(x, e) - (x == e[-1]) for x, e in zip(columns, edges, strict=True)]
    shape = [n + 2 for n in counts.shape]
    totals = segment_sum(shares.ravel(), np.ravel_multi_index(ids, shape), math.prod(shape))
    y = totals.reshape(shape)[(slice(1, -1),) * len(shape)]
    return y / y.sum() / math.prod(np.ix_(*map(np.diff, edges))) if density else y, *found


for _function in (np.histogram, np.histogram2d, np.histogramdd):
    implements(_function)(functools.partial(_histogram, _function))


@implements(np.piecewise)
def piecewise(
    x: ArrayLike, condlist: Any, funclist: Sequence[Any], *args: object, **kw: object
) -> Array:
    values, given = operand(x), to_values(condlist)
    is_one = np.isscalar(given) or (values.ndim and not isinstance(given[0], list | np.ndarray))
    masks = [np.asanyarray(each, bool) for each in ([given] if is_one else given)]
    if len(funclist) - len(masks) not in (0, 1) or len({mask.shape for mask in masks}) > 1:
        return NotImplemented  # NumPy says what is wrong.
    # Where several hold the last one counts, and a further piece is for where none does.
    free: Any = np.True_
    for k in reversed(range(len(masks))):
        masks[k], free = masks[k] & free, ~masks[k] & free
    y = np.where(False, values, 0)
    for inside, piece in zip([*masks, free], funclist, strict=False):
        if inside.any():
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
