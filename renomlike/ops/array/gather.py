"""Picking elements by whole numbers, and its adjoint.

Every such pick is ``take_along_axis`` on the middle axis of a (before, n, after) view, with ids
that broadcast to (before, m, after).
"""

import functools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...base import trees
from ...base.layout import Shape, inverse, row_major
from ...base.types import Array, Sizes, Thunks
from ...core import Node, dispatch
from ...core.dispatch import implements
from ...core.interception import interceptable
from ...core.record import Piece
from ...cpu import axis as host
from ...cuda import arrays, runtime
from ...cuda.gpuvalue import GPUValue
from ...cuda.kernels import axis as device
from ...cuda.lowering import assembly, whole
from ...cuda.types import Value
from ..math.arithmetic import Add
from ..math.masks import is_mask
from ..math.pinned import LEAST, checked_copy, true_places
from ..operands import along, around, by_parts, on_one_axis, operand
from .shape import Concatenate, Move, Rearranging, Reshape, as_shape, broadcast_to, reshape


class Gather(Move):
    views = False

    @staticmethod
    def forward(xp: ModuleType, x: Array, ids: Array, view: Shape, shape: Shape) -> Array:
        return host.gather(x, arrays.to_device(ids, False), view).reshape(shape)

    @staticmethod
    def gradients(
        xp: ModuleType, dy: Array, y: Array, x: Array, ids: Array, view: Shape, shape: Shape
    ) -> Any:
        return (Piece(_join_gathers, dy, (ids, view)),)

    @classmethod
    def _oper_gpu(cls, x: Array, ids: Array, view: Shape, shape: Shape) -> Array:
        return assembly.gather(x, arrays.to_device(ids, True), view, shape)


class Scatter(Rearranging):
    """Zeros of a shape, with the values added at the ids."""

    dtypes = "any"
    _oper_complex = classmethod(by_parts)

    @staticmethod
    def forward(xp: ModuleType, values: Array, ids: Array, view: Shape, shape: Shape) -> Array:
        return host.scatter(values, arrays.to_device(ids, False), view).reshape(shape)

    @staticmethod
    def gradients(
        xp: ModuleType, dy: Array, y: Array, values: Array, ids: Array, view: Shape, shape: Shape
    ) -> Thunks:
        return (lambda: Gather.on(dy, ids=ids, view=view, shape=values.shape),)

    @classmethod
    def _oper_gpu(cls, values: Array, ids: Array, view: Shape, shape: Shape) -> Array:
        return device.scatter(values, arrays.to_device(ids, True), view, shape)


def _join_gathers(values: Sequence[Array], places: Sequence[tuple], shape: Shape) -> Array:
    """One scatter for all the picks along one axis."""
    alike: dict[tuple, list[tuple[Array, Array]]] = {}
    for dy, (ids, view) in zip(values, places, strict=True):
        alike.setdefault((view, ids.shape[::2], runtime.on_device(ids), ids.dtype), []).append(
            (dy, ids)
        )
    sums = []
    for (view, *_), picks in alike.items():
        dy, ids = picks[0]
        if len(picks) > 1:
            parts = [Reshape.on(dy, shape=(view[0], ids.shape[1], view[2])) for dy, ids in picks]
            dy = Concatenate.on(*parts, axis=1)
            ids = Concatenate.on(*[ids for _, ids in picks], axis=1)
        sums.append(Scatter.on(dy, ids=ids, view=view, shape=shape))
    return functools.reduce(Add.on, sums)


def gather(x: Any, ids: Array, view: Shape, shape: Shape) -> Node:
    return Gather.apply(x, ids=arrays.to_device(ids, runtime.active), view=view, shape=shape)


def _on_device(indices: Any) -> tuple[Value | None, bool]:
    """The device values of indices that are to be read there, and whether their check may wait."""
    is_captured = runtime.local.watch is not None
    if not runtime.active:
        return None, False
    if isinstance(indices, GPUValue):
        lasting = indices._lasting()
        return (indices._array, False) if lasting is None else (lasting, True)
    # A captured step must follow a Variable that changes.
    if isinstance(indices, Node) and (indices._host is None or is_captured):
        return indices._lend(indices._device_value()), is_captured
    return indices if runtime.is_cupy(indices) else None, False


def checked_ids(name: str, indices: ArrayLike, size: int, wraps: bool = True) -> Array:
    """The indices as int64, counted from 0: a private copy, unless they are yet to be uploaded.

    Without ``wraps``, negative ones on the device are out of bounds. They may be pending.
    """
    given, may_wait = _on_device(indices)
    if given is not None:
        if size == 0 and given.size:
            raise IndexError(f"{name}: cannot pick from an axis of size 0; check the shape")
        return whole.checked(given, size, wraps, not may_wait)
    if (checked := checked_copy(indices, size, True)) is not None:
        return checked
    given = np.asarray(dispatch.to_values(indices))
    if given.dtype.kind not in "iu" and given.size:
        # Nodes can hold only floats, but NumPy's rule stands for plain arrays.
        of_nodes = isinstance(indices, GPUValue) or trees.leaves(indices, Node)
        if not of_nodes or (given != np.floor(given)).any():
            raise IndexError(
                f"{name}: indices must be whole numbers, not these of type "
                f"{given.dtype}; round them and use astype(int)"
            )
    with np.errstate(invalid="ignore"):
        ids = given.astype(np.int64, order="C", copy=not runtime.active)
    if ids.view(np.uint64).max(initial=0) >= size:  # Seen so, negative ones are large too.
        for bad in given[(given < -size) | (given >= size)][:1]:
            raise IndexError(f"{name}: index {bad} is out of bounds for an axis of size {size}")
        ids = np.where(ids < 0, ids + size, ids)
    return ids


def into_range(ids: Any, size: int, mode: str) -> Any:
    """Integers brought into ``range(size)``, by the mode ``"wrap"`` or ``"clip"``."""
    return ids % size if mode == "wrap" else np.clip(ids, 0, size - 1)


@implements(np.take)
def _take(a: ArrayLike, indices: Any, axis: int | None = None, *, mode: Any = "raise") -> Any:
    mode = {None: "raise", 0: "clip", 1: "wrap", 2: "raise"}.get(mode, mode)
    ids = indices if hasattr(indices, "dtype") else operand(indices)
    if is_mask(ids) or (mode != "raise" and (ids.dtype.kind in "iu" or ids is not indices)):
        ids = ids.astype(np.int64)  # As in NumPy, truth values are 0 and 1, not a mask.
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"take: mode is {mode!r}; give 'raise', 'wrap' or 'clip'")
    if mode != "raise" and (size := np.size(a, axis if np.ndim(a) else None)):
        ids = into_range(ids, size, mode)
    return take(a, ids, axis)


@interceptable
def take(a: ArrayLike, indices: ArrayLike, axis: int | None = None) -> Any:
    a, axis = on_one_axis("take", a, axis)
    ids = checked_ids("take", indices, a.shape[axis])
    shape = (*a.shape[:axis], *ids.shape, *a.shape[axis + 1 :])
    return gather(a, ids.reshape((1, ids.size, 1)), around(a.shape, axis, axis + 1), shape)


@implements(np.take_along_axis)
@interceptable
def take_along_axis(arr: ArrayLike, indices: ArrayLike, axis: int | None = -1) -> Node:
    arr, axis = on_one_axis("take_along_axis", arr, axis)
    ids = checked_ids("take_along_axis", indices, arr.shape[axis])
    lengths = list(zip(arr.shape, ids.shape, strict=False))
    fits = all(a == b or 1 in (a, b) for a, b in lengths[:axis] + lengths[axis + 1 :])
    if ids.ndim != arr.ndim or not fits:
        raise ValueError(
            f"take_along_axis: indices of shape {ids.shape} do not fit {arr.shape}; give as many "
            f"axes, of equal length or length 1 apart from axis {axis}"
        )
    # Axes along which the array broadcasts join the picked one, or its gradient would have them.
    picked = [i for i, (a, b) in enumerate(lengths) if i == axis or a == 1 != b]
    others = [i for i in range(arr.ndim) if i not in picked]
    start = sum(i < axis for i in others)
    order, stop = (*others[:start], *picked, *others[start:]), start + len(picked)
    ids, shape = ids.transpose(order), tuple(lengths[i][i in picked] for i in order)
    before, _, after = around(ids.shape, start, stop)
    # A side along which the ids do not vary at all keeps its length of 1.
    left, right = (shape if n != 1 else ids.shape for n in (before, after))
    spread = (*left[:start], *shape[start:stop], *right[stop:])
    if spread != ids.shape:
        ids = arrays.broadcast_to(arrays.to_device(ids, runtime.active), spread)
    ids = ids.reshape(around(spread, start, stop))
    y = gather(arr, ids, around(arr.shape, axis, axis + 1), shape)
    return y if order == row_major(arr.ndim) else y.transpose(inverse(order))


def run_numbers(lengths: np.ndarray) -> Array:
    """``np.repeat(range(len(lengths)), lengths)``. For many, the active device works it out."""
    if not runtime.active or (total := int(lengths.sum())) < LEAST:
        return np.repeat(np.arange(len(lengths)), lengths)
    ends = runtime.upload(np.cumsum(lengths, dtype=np.int64))
    return runtime.cupy.searchsorted(ends, runtime.cupy.arange(total, dtype=np.int64), "right")


@implements(np.repeat)
def repeat(a: ArrayLike, repeats: ArrayLike, axis: int | None = None) -> Node:
    a, axis = on_one_axis("repeat", a, axis)
    before, n, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
    if not isinstance(repeats, int | np.integer) or repeats < 0:
        given = dispatch.to_value(repeats)
        counts = np.asarray(given)
        if counts.shape == (n,) and counts.dtype.kind == "i" and counts.min(initial=0) == 0:
            return take(a, run_numbers(counts), axis)
        return take(a, np.repeat(np.arange(n), given), axis)
    copies = broadcast_to(reshape(a, (*before, n, 1, *after)), (*before, n, int(repeats), *after))
    return reshape(copies, (*before, n * int(repeats), *after))


@implements(np.delete)
def delete(arr: ArrayLike, obj: ArrayLike | slice, axis: int | None = None) -> Node:
    arr, axis = on_one_axis("delete", arr, axis)
    n = arr.shape[axis]
    if isinstance(obj, slice):
        gone: Any = obj
    elif (gone := np.asarray(dispatch.to_value(obj))).dtype == bool and gone.shape != (n,):
        return NotImplemented  # NumPy says what is wrong.
    elif n >= LEAST and gone.size == 1 and gone.dtype.kind == "i" and -n <= gone.item() < n:
        parts = slice(gone.item()), slice(gone.item() % n + 1, None)
        return Concatenate.apply(*[arr[along(axis, part)] for part in parts], axis=axis)
    kept = np.ones(n, bool)
    kept[gone if isinstance(gone, slice) or gone.size else []] = False
    return take(arr, true_places(kept), axis)


@implements(np.compress)
def compress(condition: ArrayLike, a: ArrayLike, axis: int | None = None) -> Node:
    kept = np.asanyarray(dispatch.to_value(condition))
    return take(a, true_places(kept), axis) if kept.ndim == 1 else NotImplemented


@implements(np.extract)
def extract(condition: ArrayLike, arr: ArrayLike) -> Node:
    return take(arr, true_places(np.asanyarray(dispatch.to_value(condition))))


@implements(np.resize)
def resize(a: Array, new_shape: Sizes) -> Array:
    shape = as_shape(new_shape)
    if not a.size or min(shape, default=0) < 0:
        return NotImplemented
    size = math.prod(shape)
    copies = a if size <= a.size else broadcast_to(a, (-(-size // a.size), *a.shape))
    return reshape(copies if copies.size == size else reshape(copies, -1)[:size], shape)
