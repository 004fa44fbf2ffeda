"""Convolutions that filter each channel by itself, along one or two axes."""

import functools
import math
from typing import Any

import numpy as np

from ...base.dtypes import FLOAT32, promote
from ...base.geometry import Geometry, Result
from ...base.layout import Shape
from .. import runtime
from ..kernels import sums
from ..runtime import compiler, cupy
from ..types import Value
from .methods import shaped
from .patches import channels_last, listed, new_image

_THREADS = 128
_REGISTERS = 128  # For a thread's kernels.
_LONGEST_STRIDE = 4


def applies(geometry: Geometry) -> bool:
    axes = zip(geometry.stride, geometry.dilation, strict=True)
    return (
        geometry.groups == geometry.x[1] == geometry.y[1]
        and geometry.rank <= 2
        and math.prod(geometry.kernel) <= _REGISTERS
        and all(s == 1 or (d == 1 and s <= _LONGEST_STRIDE) for s, d in axes)
        and max(geometry.sizes) < 2**31
    )


def _tiling(
    result: Result, kernel: Shape, stride: Shape, dtype: np.dtype
) -> tuple[Shape, int, int]:
    """A tile's lengths, the most channels for a thread, and the threads for a multiprocessor."""
    room = _REGISTERS // (math.prod(kernel) * max(dtype.itemsize // 4, 1))
    lanes = 4 if room >= 8 else 2 if room >= 2 else 1
    spans = (1, 8) if kernel[0] == 1 else (4, 4)
    tile = [
        max(n // s, 1) * (s if result == "x" else 1) for n, s in zip(spans, stride, strict=True)
    ]
    return tuple(tile), lanes, 512 if result == "w" else 2048


def macros(result: Result, kernel: Shape, stride: Shape, channels: int, dtype: np.dtype) -> str:
    tile, lanes, _ = _tiling(result, kernel, stride, dtype)
    rows, columns = map(listed, zip(kernel, stride, tile, strict=True))
    types = {"T": promote(dtype, FLOAT32), "V": math.gcd(channels, lanes), "S": dtype}
    return compiler.define(**types, PASS=result, ROWS=rows, COLUMNS=columns)


@functools.lru_cache(maxsize=1024)
def _launch(result: Result, geometry: Geometry, dtype: np.dtype) -> tuple[Any, Shape, int, Shape]:
    """The kernel, its grid, the threads that share a channel, and the arguments after pointers."""
    (samples, channels, *x), y, extra = geometry.x, geometry.y[2:], 2 - geometry.rank
    held, met = (x, y) if result == "x" else (y, x)
    held, met, kernel, stride, dilation = (
        (1,) * extra + tuple(sizes)
        for sizes in (held, met, geometry.kernel, geometry.stride, geometry.dilation)
    )
    padding = (0,) * extra + geometry.padding
    tile, lanes, threads = _tiling(result, kernel, stride, dtype)
    tiles = [
        compiler.blocks(n + (p % s if result == "x" else 0), t * d) * d
        for n, p, s, t, d in zip(held, padding, stride, tile, dilation, strict=True)
    ]
    packs, count = channels // math.gcd(channels, lanes), samples * math.prod(tiles)
    turns = compiler.blocks(count * packs, threads * runtime.multiprocessors())
    workers = compiler.blocks(count, turns)
    axes = zip(held, met, padding, dilation, tiles, strict=True)
    return (
        compiler.get("depthwise.cu", "depthwise", macros(result, kernel, stride, channels, dtype)),
        (compiler.blocks(workers * packs, _THREADS),),
        workers,
        (samples, channels, workers, *(size for axis in axes for size in axis)),
    )


def run(result: Result, geometry: Geometry, a: Value, b: Value) -> Value:
    """Any pass. The gradient of w has at least 32 bits."""
    kernel, grid, workers, sizes = _launch(result, geometry, a.dtype)
    a, b = channels_last(a), channels_last(b)
    if result != "w":
        image = new_image(getattr(geometry, result), a.dtype)
        kernel(grid, (_THREADS,), (a, b, image, None, *sizes))
        return image
    shares = cupy.empty((workers, geometry.sizes[1]), promote(a.dtype, FLOAT32))
    kernel(grid, (_THREADS,), (a, b, None, shares, *sizes))
    return shaped(sums.sum_axes(shares, (0,), shares.dtype), geometry.w)
