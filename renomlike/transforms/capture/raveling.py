"""``np.ravel_multi_index`` and ``np.unravel_index`` for the GPUValues of a captured step."""

import math
from typing import Any

import numpy as np

from ...base import layout
from ...base.types import Sizes
from ...cuda import GPUValue
from ...cuda.gpuvalue import plain_type
from ...ops.array.gather import checked_ids, into_range
from ...ops.array.shape import as_shape


def _axes(name: str, sizes: Sizes, order: str) -> list[tuple[int, int]]:
    """The length and the step of each."""
    if order not in ("C", "F"):
        raise ValueError(f"{name}: order is {order!r}; give 'C' or 'F'")
    shape = as_shape(sizes)
    axes = layout.row_major(len(shape))[:: 1 if order == "C" else -1]
    return list(zip(shape, layout.dense_strides(shape, axes), strict=True))


def _within(name: str, given: Any, size: int, mode: str = "raise") -> Any:
    ids = given if isinstance(given, GPUValue) else np.asanyarray(given)
    if plain_type(ids).kind not in "biu":
        raise TypeError(f"{name}: the indices are {ids.dtype}; round them and use astype(int)")
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"{name}: mode is {mode!r}; give 'raise', 'wrap' or 'clip'")
    ids = ids.astype(np.int64) if isinstance(ids, GPUValue) else GPUValue(ids, dtype=np.int64)
    if mode == "raise":
        return GPUValue._waiting(checked_ids(name, ids, size, wraps=False))
    return into_range(ids, size, mode)


def _ravel(multi_index: Any, dims: Sizes, mode: Any = "raise", order: str = "C") -> Any:
    axes = _axes("ravel_multi_index", dims, order)
    if len(multi_index) != len(axes):
        raise ValueError(
            f"ravel_multi_index: got {len(multi_index)} indices for {dims}; give one for each axis"
        )
    each = zip(multi_index, axes, np.broadcast_to(mode, len(axes)), strict=True)
    return sum(_within("ravel_multi_index", ids, n, how) * step for ids, (n, step), how in each)


def _unravel(indices: GPUValue, shape: Sizes, order: str = "C") -> tuple:
    axes = _axes("unravel_index", shape, order)
    flat = _within("unravel_index", indices, math.prod(n for n, _ in axes))
    return tuple(flat // step % n for n, step in axes)


VERSIONS: dict[Any, Any] = {np.ravel_multi_index: _ravel, np.unravel_index: _unravel}
