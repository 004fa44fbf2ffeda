"""Turning an op's arguments into raw values on the active device."""

from typing import Any

import numpy as np

from .. import config
from ..base import trees
from ..base.dtypes import FLOAT32, complex_of, promote, real_of
from ..base.types import Array
from ..cuda import arrays, runtime
from ..cuda.gpuvalue import GPUValue
from ..cuda.lowering import fusion
from . import modes
from .node import Node, constant
from .storage import DetachedArray

_WORTH_READING = 1 << 12  # Elements.


def common_dtype(inputs: tuple) -> np.dtype:
    """The type that holds all the Nodes. Plain values have no say, so they promote nothing."""
    dtype = None
    for value in inputs:
        if isinstance(value, Node) and (own := value._memory.dtype) is not dtype:
            dtype = own if dtype is None else promote(dtype, own)
    return np.dtype(config.precision) if dtype is None else dtype


def plain_value(name: str, value: Any, dtype: np.dtype, on_gpu: bool) -> Array:
    """A raw float array from anything but a Node. On the host it may share the value's memory."""
    if type(value) is not np.ndarray:
        if isinstance(value, GPUValue) or runtime.is_cupy(value):
            array = value._array if isinstance(value, GPUValue) else value
            dtype = complex_of(dtype) if array.dtype.kind == "c" else dtype
            return arrays.to_device(fusion.copy(fusion.cast(array, dtype)), on_gpu)
        if isinstance(value, DetachedArray) and modes.current.recording:
            raise TypeError(
                f"{name}: an argument of shape {value.shape} came from a Node by a call that drops "
                "history, such as np.array(x, subok=True) or np.c_ of mixed types; pass the Node "
                "itself, join with np.column_stack or np.hstack, or leave with x.as_ndarray()"
            )
        if (
            on_gpu
            and hasattr(value, "_device_copy")
            and (flags := value._device_copy()) is not None
        ):
            return fusion.cast(flags, real_of(dtype))
        if on_gpu and arrays.is_number(value):
            return fusion.cast(fusion.full((), value, real_of(dtype)), dtype)
    if on_gpu and isinstance(value, np.ndarray) and not np.ma.isMA(value):
        if value.size >= _WORTH_READING and _is_zero(value):
            return fusion.full(value.shape, 0, real_of(dtype))
        if value.dtype == bool:
            return fusion.cast(runtime.upload(value), real_of(dtype))  # A quarter of the bytes.
    array = arrays.as_floats(name, value, promote(dtype, FLOAT32))
    if on_gpu:
        return fusion.cast(runtime.upload(array), array.dtype if array.dtype.kind == "c" else dtype)
    return array


def _is_zero(array: np.ndarray) -> bool:
    """Whether floats hold no set bit, as from ``np.zeros``. To look is quicker than to upload."""
    if array.dtype.kind != "f" or not array.flags.c_contiguous:
        return False
    data = np.asarray(array).reshape(-1).view(np.uint8)
    return not (data[: 1 << 12].any() or data.max())


def holds_nodes(value: object) -> bool:
    """Whether this is a sequence with a Node in it, at any depth."""
    return isinstance(value, trees.SEQUENCES) and bool(trees.leaves(value, Node))


def gather_lists(inputs: Any) -> tuple:
    """The inputs with each list of Nodes stacked, so that ``rm.sum([a, b])`` differentiates."""
    return tuple(
        np.stack([x if isinstance(x, Node) else constant(x) for x in gather_lists(value)])
        if holds_nodes(value)
        else value
        for value in inputs
    )


def as_constant(value: Array) -> Node:
    """A Node that never gets a gradient, over a raw value that nothing will change."""
    node = Node._adopt(value)
    node._constant = True
    return node
