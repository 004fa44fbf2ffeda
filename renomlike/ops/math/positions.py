"""``argmax``, ``argsort``, ``astype(int)`` and their kin on the GPU.

A captured step gets a `GPUValue`. Other callers get a host array, but only the positions
cross to the host, and not the values.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from ...base.dtypes import is_float
from ...base.types import Array, CupyArray
from ...core import Node, dispatch, modes
from ...cuda import runtime
from ...cuda.gpuvalue import GPUValue
from ...cuda.kernels.sorting import sorting_ids
from ...cuda.lowering import fusion, whole
from ...cuda.runtime import cupy
from ...cuda.types import Value
from ..operands import around, axes_of, is_complex, operand, shape_of
from .pinned import LEAST, download
from .reduce import reduced_shape


def _is_for_device(*arrays: Any) -> bool:
    nodes = [x for x in arrays if isinstance(x, Node)]
    if not (runtime.active and nodes) or any(map(is_complex, nodes)):
        return False
    is_large = any(x._device is not None and x.size >= LEAST for x in nodes)
    return runtime.local.watch is not None or (is_large and not modes.current.interceptors)


def _enter(function: Callable, find: Callable[..., CupyArray]) -> None:
    def on_device(*args: Any, **kwargs: Any) -> Any:
        if not _is_for_device(*args[:2]):
            return NotImplemented
        ids = find(*args, **kwargs)
        return download(ids)[()] if runtime.local.watch is None else GPUValue._wrap(ids)

    dispatch.ON_DEVICE[function] = functools.wraps(find)(on_device)


def _values(x: Any) -> Value:
    x = operand(x)
    return x._lend(x._device_value()) if isinstance(x, Node) else runtime.upload(x)


def _extreme(sign: float, a: Node, axis: int | None = None, *, keepdims: bool = False) -> CupyArray:
    name = "argmax" if sign > 0 else "argmin"
    axes = axes_of(name, a, None if axis is None else operator.index(axis))
    if any(a.shape[each] == 0 for each in axes):
        raise ValueError(f"{name}: a is {a.shape} and axis is {axis}; give one that has elements")
    ids = fusion.position_of_extreme(_values(a), axes, sign)
    return fusion.force(ids).reshape(reduced_shape(a.shape, axes, keepdims))


def _argsort(
    a: Node, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None
) -> CupyArray:
    shape = (a.size,) if axis is None or not a.ndim else a.shape
    axis = normalize_axis_index(axis or 0, len(shape), "argsort")
    return sorting_ids(_values(a), around(shape, axis, axis + 1)).reshape(shape)


def check_kth(kth: Any, n: int) -> None:
    """Have NumPy refuse a bad place to partition at. For good ones it would do the work."""
    places = np.asarray(dispatch.to_value(kth))
    if places.dtype.kind != "i" or places.ndim > 1 or ((places < -n) | (places >= n)).any():
        np.partition(np.zeros(n, bool), places)


def _argpartition(a: Node, kth: Any, axis: int | None = -1, kind: str = "introselect") -> CupyArray:
    ids = _argsort(a, axis)  # Sorted elements are partitioned at every place.
    check_kth(kth, ids.shape[axis or 0])
    return ids


def _searchsorted(a: Array, v: Array, side: str = "left") -> CupyArray:
    np.searchsorted(np.empty((0,) * np.ndim(a)), 0, side)  # type: ignore[call-overload]
    pair = [
        (fusion.widened if is_float(x.dtype) else fusion.force)(x) for x in map(_values, (a, v))
    ]
    dtype = np.result_type(*(x.dtype for x in pair))
    return cupy.searchsorted(*(x.astype(dtype, copy=False) for x in pair), side)


def _unless(refused: Any, ids: Array, count: int) -> Any:
    """The positions, with a bad index for the next read to report where NumPy would refuse."""
    marked: Any = np.where(refused, -1, ids).astype(np.int64)
    return GPUValue._waiting(whole.checked(marked._array, count, wraps=False))


def _past_nan(
    find: Callable, worst: float, a: Node, axis: Any = None, *, keepdims: bool = False
) -> Array:
    if runtime.local.watch is None:
        return NotImplemented
    ids = find(np.where(missing := np.isnan(a), worst, a), axis, keepdims=keepdims)
    return _unless(np.all(missing, axis, keepdims=keepdims), ids, a.size)


def _lexsort(keys: Any, axis: int = -1) -> Array:
    if runtime.local.watch is None or len(set(map(shape_of, keys))) != 1:
        return NotImplemented
    first, *rest = map(operand, keys)
    ids = np.argsort(first, axis, stable=True)
    for key in rest:
        order = np.argsort(np.take_along_axis(key, ids, axis), axis, stable=True)
        ids = np.take_along_axis(ids, order, axis)
    return ids


def _digitize(x: Array, bins: Any, right: bool = False) -> Array:
    side: Any = "left" if right else "right"
    if isinstance(bins, Node) and runtime.local.watch is not None:
        rises, falls = np.any(bins[1:] > bins[:-1]), np.any(bins[1:] < bins[:-1])
        ids = np.searchsorted(np.where(falls, bins[::-1], bins), x, side)
        return _unless(rises & falls, np.where(falls, len(bins) - ids, ids), len(bins) + 1)
    bins = np.asarray(dispatch.to_value(bins))
    np.digitize(np.array(1j if is_complex(x) else 0), bins)  # For NumPy's refusals.
    if len(bins) and bins[0] > bins[-1]:
        return len(bins) - np.searchsorted(bins[::-1], x, side)
    return np.searchsorted(bins, x, side)


def _astype(x: Node, dtype: DTypeLike, *, copy: bool = True) -> Any:
    dtype, is_captured = np.dtype(dtype), runtime.local.watch is not None
    if is_captured and dtype in whole.INTEGERS and not is_complex(x):
        return GPUValue._waiting(whole.cast(_values(x), dtype))
    if is_captured and dtype.kind in "biu":
        return x != 0 if dtype.kind == "b" else x.get_gpu().astype(dtype)
    if dtype not in whole.INTEGERS or not _is_for_device(x):
        return NotImplemented
    return download(fusion.dense(whole.cast(_values(x), dtype)))


def places_among(knots: Array, x: Array, side: Literal["left", "right"]) -> Any:
    """``np.searchsorted`` for a caller that picks by the result, which may stay on the device."""
    if runtime.active and not modes.current.interceptors:
        return GPUValue._wrap(_searchsorted(knots, x, side))
    return np.searchsorted(knots, x, side)


dispatch.ON_DEVICE[np.astype], dispatch.ON_DEVICE[np.digitize] = _astype, _digitize
dispatch.ON_DEVICE[np.lexsort] = _lexsort
dispatch.ON_DEVICE[np.nanargmax] = functools.partial(_past_nan, np.argmax, -math.inf)
dispatch.ON_DEVICE[np.nanargmin] = functools.partial(_past_nan, np.argmin, math.inf)
_enter(np.argmax, functools.partial(_extreme, 1.0))
_enter(np.argmin, functools.partial(_extreme, -1.0))
_enter(np.argsort, _argsort)
_enter(np.argpartition, _argpartition)
_enter(np.searchsorted, _searchsorted)
