"""Layer norm and RMS norm over the last axis, as one launch each way."""

import functools

import numpy as np

from . import fusion, kernels, layout, runtime, sums
from .fusion import Source
from .runtime import Array, cupy

_HELD = 16  # Elements of a row that one thread keeps in registers.
_THREADS = 256
_MOST_THREADS = 512
_TEAM = 17  # Blocks whose sums are added together first: about the root of their number.
WIDEST = _HELD * _MOST_THREADS
"""The longest row that the kernels take."""


@functools.lru_cache(maxsize=1024)
def _plan(
    width: int, lanes: int, centre: bool, dtype: np.dtype, backward: bool
) -> tuple[tuple[int, int], str]:
    """The block's shape and the macros."""
    across = max(32, 1 << (kernels.blocks(width, _HELD) - 1).bit_length())
    down = max(_THREADS // across, 1)
    chunks = kernels.blocks(width, across * lanes)
    macros = kernels.define(ACROSS=across, DOWN=down, CHUNKS=chunks, CENTRE=int(centre), S=dtype)
    return (across, down), macros + (kernels.define(BACKWARD=1, TEAM=_TEAM) if backward else "")


def _vector(weight: Array) -> Array:
    return None if weight is None else fusion.dense(weight)


def forward(
    x: Array, w: Array, b: Array, epsilon: float, centre: bool, dtype: np.dtype
) -> tuple[Array, Array]:
    """The result as ``dtype``, and the rows' statistics. A pending x is written out on the way."""
    width = x.shape[-1]
    rows, store = x.size // width, [0] if fusion.is_waiting(x) else []
    source = Source([x], x.shape, layout.row_major(x.ndim), width, store)
    block, macros = _plan(width, source.code.lanes, centre, dtype, False)
    y, saved = cupy.empty(x.shape, dtype), cupy.empty((rows, 2), source.code.compute)
    arguments = rows, width, _vector(w), _vector(b), y, saved, epsilon
    grid = (kernels.blocks(rows, block[1]),)
    source.launch("layer_norm.cu", "layer_forward", grid, block, *arguments, macros=macros)
    return y, saved


def backward(
    dy: Array, x: Array, w: Array, saved: Array, centre: bool, earlier: Array, weights: bool
) -> tuple[Array, Array, Array]:
    """dx plus ``earlier``, which may be None; then dw and db if ``weights`` asks for them."""
    width, rows = x.shape[-1], len(saved)
    values = [dy, x, 0.0 if earlier is None else earlier]
    source = Source(values, x.shape, layout.row_major(x.ndim), width)
    block, macros = _plan(width, source.code.lanes, centre, x.dtype, True)
    resident = runtime.multiprocessors() * _MOST_THREADS // (block[0] * block[1])
    count = min(kernels.blocks(rows, block[1]), resident)
    dx, totals, partial = cupy.empty(x.shape, x.dtype), None, None
    if weights:
        totals = cupy.empty((2, width), saved.dtype)
        partial = cupy.empty((count + kernels.blocks(count, _TEAM), 2, width), saved.dtype)
    arguments = rows, width, _vector(w), saved, dx, totals, partial, sums.arrivals()
    source.launch("layer_norm.cu", "layer_backward", (count,), block, *arguments, macros=macros)
    return (dx, None, None) if totals is None else (dx, totals[0], totals[1])
