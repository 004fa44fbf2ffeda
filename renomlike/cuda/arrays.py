"""Raw values on either side of the device switch: moving, casting, copying and adding them."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..base import frames
from ..base.dtypes import FLOAT32, FLOAT64, complex_of, is_bfloat16, promote, real_of
from ..base.layout import Shape
from ..base.types import Array
from ..cpu import fused, halves
from ..expr import graph
from . import runtime
from .gpuvalue import GPUValue
from .lowering import fusion
from .runtime import cupy
from .types import Value

_NUMBERS = float, int, np.floating, np.integer, np.bool_
_WORTH_READING = 1 << 12  # Elements.


def to_device(value: Array, on_gpu: bool) -> Array:
    """The value on the GPU or on the host; as it is if it is there already."""
    if type(value) is not np.ndarray and runtime.on_device(value):
        return value if on_gpu else runtime.download(fusion.force(value))
    return runtime.upload(value) if on_gpu else value


def moved(gradient: Any, on_gpu: bool) -> Any:
    """`to_device` for a gradient, or for the list of them that an op with several results gets."""
    if isinstance(gradient, list):
        return [dy if dy is None else to_device(dy, on_gpu) for dy in gradient]
    return to_device(gradient, on_gpu)


def cast(value: Array, dtype: np.dtype) -> Array:
    """The value in another type. For a real type that is its real part."""
    if value.dtype is dtype and type(value) is np.ndarray and dtype.kind == "f":
        return value
    if runtime.on_device(value):
        return fusion.cast(value, dtype)
    value = np.asarray(value if dtype.kind == "c" else value.real)
    dtype = FLOAT32 if is_bfloat16(dtype) else dtype
    return value if value.dtype == dtype else halves.cast(value, dtype)


def copy(value: Array) -> Array:
    """A private copy with the same memory order."""
    if runtime.on_device(value):
        return fusion.copy(value)
    return value.copy(order="K") if value.size < fused.SHARED else fused.copy(value)


def add(a: Array, b: Array) -> Array:
    """``a + b`` for equal shapes and types, never in place: two inputs may share one gradient."""
    if type(a) is not fusion.Pending or type(b) is not fusion.Pending:
        if not runtime.on_device(a):
            b = to_device(b, False)
            return (
                a + b if a.size < fused.SHARED or a.itemsize == 2 else fused.evaluate(np.add, a, b)
            )
        b = to_device(b, True)
    return fusion.defer(np.add, (a, b), a.shape, a.dtype)


def subtract(a: Value, b: Value) -> Array:
    """``a - b`` on the device, for equal shapes and types."""
    return fusion.force(fusion.defer(np.subtract, (a, b), a.shape, a.dtype))


def conjugate(value: Array) -> Array:
    if value.dtype.kind != "c":
        return value
    if runtime.on_device(value):
        return fusion.defer(np.conjugate, (value,), value.shape, value.dtype)
    return value.conj()


@functools.lru_cache(maxsize=4096)
def broadcast_axes(source: Shape, result: Shape) -> Shape | None:
    """The axes of ``result`` along which ``source`` is repeated; None if it does not broadcast."""
    extra = len(result) - len(source)
    padded = (1,) * extra + source
    if extra < 0 or any(a not in (1, b) for a, b in zip(padded, result, strict=True)):
        return None
    return tuple(axis for axis, length in enumerate(result) if padded[axis] != length)


def sum_to(value: Value, shape: Shape, dtype: np.dtype) -> Array:
    """Undo broadcasting from ``shape``."""
    axes = broadcast_axes(shape, value.shape)
    if axes and runtime.on_device(value):
        return fusion.reduce("sum", value, axes, dtype, shape=shape)
    if axes:
        value = fused.total(fused.itself, fusion.force(value), axes=axes)
    if isinstance(value, fusion.Pending):
        value = fusion.reshape(value, shape)
    else:
        value = value.reshape(shape)
    return value if value.dtype is dtype else cast(value, dtype)


def broadcast_to(value: Array, shape: Shape) -> Array:
    if isinstance(value, fusion.Pending):
        return fusion.move(value, graph.repeated(value.shape, shape))
    return runtime.module_of(value).broadcast_to(value, shape)


def fit(value: Array, shape: Shape, dtype: np.dtype) -> Array | None:
    """The value in this type, summed or broadcast to this shape; None if it can be neither."""
    if value.shape == shape:
        return value if value.dtype == dtype else cast(value, dtype)
    if broadcast_axes(shape, value.shape) is not None:
        return sum_to(value, shape, dtype)
    if broadcast_axes(value.shape, shape) is not None:
        return broadcast_to(cast(value, dtype), shape)
    return None


@functools.cache
def _host_one(dtype: np.dtype) -> np.ndarray:
    return np.broadcast_to(cast(np.ones(()), dtype), ())  # Read-only.


@runtime.per_device
def _device_ones() -> dict[np.dtype, Array]:
    return {}


def one(dtype: np.dtype, on_gpu: bool) -> Array:
    """The 0-d array that backward starts from. Nothing may write to it."""
    if not on_gpu:
        return _host_one(dtype)
    ones = _device_ones()
    if dtype not in ones:  # A kernel would take the waiting loss along, in the first step only.
        ones[dtype] = runtime.lasting(lambda: runtime.upload(np.ones((), dtype)))
    return ones[dtype]


def is_number(value: object) -> bool:
    return isinstance(value, _NUMBERS)


def as_floats(name: str, value: object, dtype: DTypeLike) -> np.ndarray:
    """Host data as a plain array of a float type, or its complex one. It may share memory."""
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise TypeError(f"{name}: got a masked array, whose mask would be lost; use .filled(value)")
    array = np.asarray(value)
    if array.dtype.kind == "O" and hasattr(value, "iloc"):
        array = frames.values_of(value)
        frames.require_numbers(name, frames.text_columns(value, array))
    if array.dtype.kind not in "fiub" and not is_bfloat16(array.dtype):
        if array.dtype.kind == "c":
            return np.asarray(array, complex_of(np.dtype(dtype)))
        raise TypeError(
            f"{name}: needs numbers but got {type(value).__name__} of dtype {array.dtype}; "
            "convert it to a float array first"
            + ", or multiply by it with rm.sparse_matmul"
            * hasattr(value, "tocsr")
        )
    return np.asarray(array, dtype)


def zeros(shape: Shape, dtype: np.dtype, on_gpu: bool) -> Array:
    return (cupy if on_gpu else np).zeros(shape, dtype)


def convert(name: str, value: Any, dtype: np.dtype, on_gpu: bool) -> Array:
    """A number, a list or an array as a raw value on that device. The host's may share memory."""
    if type(value) is not np.ndarray:
        known = value._device_copy() if on_gpu and hasattr(value, "_device_copy") else None
        if known is not None:
            result = fusion.cast(known, real_of(dtype))
            # A kernel that reads float64 computes in it throughout.
            return fusion.force(result) if known.dtype == FLOAT64 else result
        if on_gpu and isinstance(value, GPUValue) and (known := value._lasting()) is not None:
            return fusion.cast(known, dtype)
        if isinstance(value, GPUValue) or runtime.is_cupy(value):
            array = value._array if isinstance(value, GPUValue) else value
            dtype = complex_of(dtype) if array.dtype.kind == "c" else dtype
            if on_gpu and array.dtype == bool and dtype.kind != "c":  # A quarter of the bytes.
                return fusion.cast(fusion.copy(array), dtype)
            return to_device(fusion.copy(fusion.cast(array, dtype)), on_gpu)
        if on_gpu and is_number(value):
            return fusion.cast(fusion.full((), value, real_of(dtype)), dtype)
        if on_gpu and isinstance(value, complex | np.complexfloating):
            return fusion.full((), complex(value), complex_of(dtype))
    if on_gpu and isinstance(value, np.ndarray) and not np.ma.isMA(value):
        if (number := only_number(value)) is not None:
            wide = real_of(promote(dtype, FLOAT32))
            return fusion.cast(fusion.full(value.shape, wide.type(number), wide), real_of(dtype))
        if value.size >= _WORTH_READING and _is_zero(value):
            return fusion.full(value.shape, 0, real_of(dtype))
        if value.dtype == bool:
            return fusion.cast(runtime.upload(value), real_of(dtype))  # A quarter of the bytes.
    array = as_floats(name, value, promote(dtype, FLOAT32))
    if on_gpu:
        return fusion.cast(runtime.upload(array), array.dtype if array.dtype.kind == "c" else dtype)
    return array


def only_number(array: np.ndarray) -> float | None:
    """The number that an array repeats. NaN may be a placeholder, which an upload reports."""
    if (array.size > 1 and any(array.strides)) or array.dtype.kind not in "fiub":
        return None
    number = float(array.item(0)) if array.size else 0.0
    return number if number == number else None


def _is_zero(array: np.ndarray) -> bool:
    """Whether floats hold no set bit, as from ``np.zeros``. To look is quicker than to upload."""
    if array.dtype.kind != "f" or not array.flags.c_contiguous:
        return False
    data = np.asarray(array).reshape(-1).view(np.uint8)
    return not (data[: 1 << 12].any() or data.max())


def any_complex(values: Iterable[Array | float | None]) -> bool:
    for value in values:
        if value is not None and type(value) is not float and value.dtype.kind == "c":  # type: ignore[union-attr]
            return True
    return False
