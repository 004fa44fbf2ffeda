"""Convolutions that filter each channel by itself, along up to three axes."""

import functools
import math
from typing import Any

import numpy as np

from ...base import layout
from ...base.dtypes import FLOAT32, promote
from ...base.geometry import Geometry, Result
from ...base.layout import Shape
from ...expr import graph
from .. import runtime
from ..kernels import sums
from ..lowering import fusion
from ..runtime import compiler, cupy
from ..types import Value
from .patches import channels_last, listed, new_image

_THREADS = 128
_REGISTERS = 128  # For a thread's kernels.
_LONGEST_STRIDE = 4


def _is_deep(kernel: Shape) -> bool:
    """Whether the first axis is taken plane by plane, as a thread cannot hold the kernel."""
    return len(kernel) == 3 or (len(kernel) == 2 and math.prod(kernel) > _REGISTERS)


def _three_axes(sizes: Shape, kernel: Shape, filler: int = 1) -> Shape:
    """The sizes for planes, rows and columns."""
    first = int(_is_deep(kernel))
    return (*sizes[:first], *[filler] * (3 - len(sizes)), *sizes[first:])


def _copied(geometry: Geometry) -> Shape:
    """The shape of x with a channel for each of y's."""
    return *geometry.y[:2], *geometry.x[2:]


def applies(geometry: Geometry) -> bool:
    first = _is_deep(geometry.kernel)
    axes = zip(geometry.stride[first:], geometry.dilation[first:], strict=True)
    return (
        geometry.groups == geometry.x[1]
        and (geometry.groups > 1 or geometry.y[1] == 1)
        and geometry.rank <= 3
        and math.prod(geometry.kernel[first:]) <= _REGISTERS
        and all(s == 1 or (d == 1 and s <= _LONGEST_STRIDE) for s, d in axes)
        and max(*geometry.sizes, math.prod(_copied(geometry))) < 2**31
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
    window = [_three_axes(sizes, kernel)[1:] for sizes in (kernel, stride)]
    tile, lanes, _ = _tiling(result, window[0], window[1], dtype)
    rows, columns = map(listed, zip(*window, tile, strict=True))
    types = {"T": promote(dtype, FLOAT32), "V": math.gcd(channels, lanes), "S": dtype}
    deep = int(_is_deep(kernel))
    return compiler.define(**types, PASS=result, ROWS=rows, COLUMNS=columns, DEEP=deep)


@functools.lru_cache(maxsize=1024)
def _launch(result: Result, geometry: Geometry, dtype: np.dtype) -> tuple[Any, Shape, int, Shape]:
    """The kernel, its grid, the threads that share a channel, and the arguments after pointers."""
    (samples, channels), x, y = geometry.x[:2], geometry.x[2:], geometry.y[2:]
    lengths = *((x, y) if result == "x" else (y, x)), geometry.kernel, geometry.stride
    held, met, kernel, stride, dilation = (
        _three_axes(sizes, geometry.kernel) for sizes in (*lengths, geometry.dilation)
    )
    padding = _three_axes(geometry.padding, geometry.kernel, 0)
    tile, lanes, threads = _tiling(result, kernel[1:], stride[1:], dtype)
    tiles = [
        compiler.blocks(held[a] + (padding[a] % stride[a] if result == "x" else 0), t * dilation[a])
        * dilation[a]
        for a, t in enumerate(tile, 1)
    ]
    packs, count = channels // math.gcd(channels, lanes), samples * held[0] * math.prod(tiles)
    planes = kernel[0] if result == "w" else 1
    turns = compiler.blocks(count * packs * planes, threads * runtime.multiprocessors())
    workers = compiler.blocks(count, turns)
    axes = zip(held, met, padding, dilation, (stride[0], *tiles), strict=True)
    settings = macros(result, geometry.kernel, geometry.stride, channels, dtype)
    return (
        compiler.get("depthwise.cu", "depthwise", settings),
        (compiler.blocks(workers * packs, _THREADS), planes),
        workers,
        (samples, channels, workers, *(size for axis in axes for size in axis), kernel[0]),
    )


def _with_copies(result: Result, geometry: Geometry, a: Value, b: Value) -> Value:
    """A pass in which each channel has several filters, as one that gives each filter a copy."""
    (samples, channels, *size), wide = geometry.x, _copied(geometry)
    inner = geometry._replace(x=wide, groups=wide[1])
    single, split = ((samples, channels, n, *size) for n in (1, wide[1] // channels))
    if result == "x":
        shares = fusion.reshape(run(result, inner, a, b), split)
        return channels_last(fusion.reduce("sum", shares, (2,), a.dtype, shape=geometry.x))
    copies = fusion.move(fusion.reshape(a, single), graph.repeated(single, split))
    return run(result, inner, fusion.reshape(copies, wide), b)


def run(result: Result, geometry: Geometry, a: Value, b: Value) -> Value:
    """Any pass. The gradient of w has at least 32 bits."""
    if geometry.x[1] < geometry.y[1]:
        return _with_copies(result, geometry, a, b)
    kernel, grid, workers, sizes = _launch(result, geometry, a.dtype)
    ndim = geometry.rank + 2
    order = (*range(1, ndim), 0) if _is_deep(geometry.kernel) else layout.channels_last(ndim)
    if result != "w":
        image = new_image(getattr(geometry, result), a.dtype)
        kernel(grid, (_THREADS,), (channels_last(a), fusion.dense(b, order), image, None, *sizes))
        return image
    shares = cupy.empty((workers, geometry.sizes[1]), promote(a.dtype, FLOAT32))
    kernel(grid, (_THREADS,), (channels_last(a), channels_last(b), None, shares, *sizes))
    dw = fusion.reshape(
        sums.sum_axes(shares, (0,), shares.dtype), tuple(geometry.w[a] for a in order)
    )
    return channels_last(dw.transpose(layout.inverse(order)))
