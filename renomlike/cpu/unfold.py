"""Convolution in NumPy alone: im2col in blocks that stay in cache, on channels-last memory.

Everything here cross-correlates. Matrices come in stacks, one per group.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..base import layout
from ..base.geometry import Geometry
from ..base.types import Array
from . import buffers, copies
from .gemm import product
from .matmul import matmul, matmul_into
from .pool import from_memory, to_dense_memory

_BLOCK_BYTES = 4 << 20
_FEW_CHANNELS = 3
_LONG_STRIDE = 8


def _rows(image: Array, groups: int) -> Array:
    """(groups, pixels, channels of a group); a view if the image is channels-last."""
    memory = to_dense_memory(image)
    return memory.reshape(-1, groups, image.shape[1] // groups).swapaxes(0, 1)


def _filters(w: Array, groups: int) -> Array:
    """(groups, outputs of a group, patch)."""
    return to_dense_memory(w).reshape(groups, len(w) // groups, -1)


def new_image(shape: layout.Shape, dtype: np.dtype, zero: bool = False) -> Array:
    return from_memory(
        (buffers.zeros if zero else buffers.empty)((shape[0], *shape[2:], shape[1]), dtype)
    )


def _overlap(geometry: Geometry) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """Where x and its padded copy meet, in each. Negative padding crops."""
    in_x, in_padded = [], []
    for n, p, reach in zip(geometry.x[2:], geometry.padding, geometry.reach, strict=True):
        start = max(-p, 0)
        stop = max(min(n, reach - p), start)
        in_x.append(slice(start, stop))
        in_padded.append(slice(start + p, stop + p))
    return tuple(in_x), tuple(in_padded)


def _by_group(image: Array, groups: int) -> Array:
    """(N, C, ...) seen as (groups, N, ..., channels of a group)."""
    return np.moveaxis(image.reshape(len(image), groups, -1, *image.shape[2:]), (1, 2), (0, -1))


def _padded(geometry: Geometry, samples: int, dtype: np.dtype, planar: bool) -> Array:
    """Zeros for some padded samples, as `_by_group` sees them. Each group lies apart in memory."""
    stack, channels = (geometry.groups, samples), geometry.w[1]
    if planar:
        return np.moveaxis(buffers.zeros((*stack, channels, *geometry.reach), dtype), 2, -1)
    return buffers.zeros((*stack, *geometry.reach, channels), dtype)


def _windows(padded: Array, geometry: Geometry) -> Array:
    """A view of shape (groups, N, *pixels of y, *kernel, channels of a group)."""
    group, sample, *steps, channel = padded.strides
    return as_strided(
        padded,
        (*padded.shape[:2], *geometry.y[2:], *geometry.kernel, padded.shape[-1]),
        (
            *(group, sample),
            *(step * s for step, s in zip(steps, geometry.stride, strict=True)),
            *(step * d for step, d in zip(steps, geometry.dilation, strict=True)),
            channel,
        ),
    )


def _patches(x: Array, geometry: Geometry) -> Iterator[tuple[slice, Array]]:
    """Runs of y's pixels, each with its (groups, pixels, patch) matrix, valid until the next."""
    groups, rank, channels = geometry.groups, geometry.rank, geometry.w[1]
    if geometry.is_pointwise:
        yield slice(None), _rows(x, groups)
        return
    height, *rest = geometry.y[2:]
    line, patch = math.prod(rest), math.prod(geometry.w[1:])
    lines = max(_BLOCK_BYTES // (line * patch * groups * x.itemsize), 1)
    samples, lines = min(max(lines // height, 1), len(x)), min(lines, height)

    # Copies are quick only in long runs: along the channels or, if those are few, along a line.
    planar = channels <= _FEW_CHANNELS
    source = _by_group(x if planar else from_memory(to_dense_memory(x)), groups)
    padded = _padded(geometry, samples, x.dtype, planar)
    windows = _windows(padded, geometry)
    buffer = buffers.empty([groups * samples * lines * line * patch], x.dtype)
    in_x, in_padded = _overlap(geometry)
    for first in range(0, len(x), samples):
        count = min(samples, len(x) - first)
        padded[:, :count, *in_padded] = source[:, first : first + count, *in_x]
        for top in range(0, height, lines):
            block = windows[:, :count, top : top + lines]
            if planar:
                block = block.transpose(0, *range(rank + 2, 2 * rank + 3), *range(1, rank + 2))
            copy = buffer[: block.size].reshape(block.shape)
            copy[...] = block
            if planar:
                matrix = copy.reshape(groups, patch, -1).swapaxes(1, 2)
            else:
                matrix = copy.reshape(groups, -1, patch)
            start = (first * height + top) * line
            yield slice(start, start + matrix.shape[1]), matrix


def _add_bias(rows: Array, b: Array) -> None:
    """Add to a row-major block of pixels, many at a time: NumPy is slow over short rows."""
    repeats = math.gcd(rows.size // b.size, 64)
    rows.reshape(-1, repeats * b.size)[...] += np.tile(b.reshape(-1), repeats)


def correlate(
    x: Array,
    geometry: Geometry,
    w: Array | None = None,
    dy: Array | None = None,
    b: Array | None = None,
) -> tuple[Any, Any]:
    """y if ``w`` is given, and the gradient of w if ``dy`` is; else None. x is unfolded once."""
    groups, empty = geometry.groups, 0 in geometry.sizes
    y = None if w is None else new_image(geometry.y, x.dtype, zero=empty)
    if empty:
        dw = None if dy is None else np.zeros(geometry.w, x.dtype)
        return (y if y is None or b is None else y + b), dw
    if w is not None and y is not None:
        filters, y_rows = _filters(w, groups).mT, _rows(y, groups)
        filters = filters.copy() if groups > 1 else filters  # BLAS does not repack small ones.
    dy_rows = None if dy is None else _rows(dy, groups)
    tall = geometry.w[0] // groups < math.prod(geometry.w[1:])  # BLAS is faster for such a result.
    sums: Any = None
    for pixels, matrix in _patches(x, geometry):
        if w is not None:
            matmul_into(y_rows[:, pixels], matrix, filters)
        if b is not None:
            _add_bias(y_rows[:, pixels].swapaxes(0, 1), b)
        if dy_rows is not None:
            left, right = (matrix, dy_rows[:, pixels]) if tall else (dy_rows[:, pixels], matrix)
            part = matmul(left.mT, right)
            sums = part if sums is None else np.add(sums, part, out=sums)
    if sums is None:
        return y, None
    memory = copies.row_major(sums.mT if tall else sums)
    return y, from_memory(memory.reshape(geometry.w[0], *geometry.kernel, geometry.w[1]))


def _scatter(dy: Array, w: Array, geometry: Geometry) -> Array:
    """The gradient of x, by adding up the gradients of its patches (col2im)."""
    groups, channels, places = geometry.groups, geometry.w[1], geometry.y[2:]
    dx = new_image(geometry.x, dy.dtype, zero=True)
    if 0 in geometry.sizes:
        return dx
    rows, filters, pixels = _rows(dy, groups), _filters(w, groups), math.prod(places)
    samples = max(_BLOCK_BYTES // (pixels * filters.shape[2] * groups * dy.itemsize), 1)
    in_x, in_padded = _overlap(geometry)
    planar = channels <= _FEW_CHANNELS
    sizes = geometry.kernel, geometry.stride, geometry.dilation
    # The taps of a lone window, or within one stride, meet different pixels and are added at once.
    runs: list[Any] = [
        [slice(j, j + step) for j in range(0, k, step)]
        for n, k, s, d in zip(places, *sizes, strict=True)
        for step in [k if n == 1 else s if d == 1 and s >= _LONG_STRIDE else 1]
    ]
    for first in range(0, len(dy), samples):
        count = min(samples, len(dy) - first)
        block = rows[:, first * pixels : (first + count) * pixels]
        padded = _padded(geometry, count, dy.dtype, planar)
        patches = product(filters.mT, block.mT).mT if planar else product(block, filters)
        windows = _windows(padded, geometry)
        shares: Array = patches.reshape(windows.shape)
        for taps in itertools.product(*runs):
            met = windows[..., *taps, :]
            met += shares[..., *taps, :]
        _by_group(dx, groups)[:, first : first + count, *in_x] = padded[:, :, *in_padded]
    return dx


def _turned(w: Array, groups: int) -> Array:
    """The kernel that correlates y back to x: flipped, with inputs and outputs exchanged."""
    stack = np.flip(w, tuple(range(2, w.ndim))).reshape(groups, len(w) // groups, *w.shape[1:])
    return stack.swapaxes(1, 2).reshape(groups * w.shape[1], len(w) // groups, *w.shape[2:])


def transpose(dy: Array, w: Array, geometry: Geometry, x: Array | None = None) -> tuple[Array, Any]:
    """The gradient of x, and that of w if ``x`` is given."""
    is_wide = geometry.sparseness * geometry.y[1] > 4 * geometry.x[1]  # Then so are dy's patches.
    if max(geometry.stride) > 1 or is_wide or 0 in geometry.sizes:
        dx = _scatter(dy, w, geometry)
        return dx, None if x is None else correlate(x, geometry, dy=dy)[1]
    # With no stride this is a correlation of dy, whose patches serve both gradients.
    turned = _turned(w, geometry.groups)
    axes = zip(geometry.kernel, geometry.dilation, geometry.padding, strict=True)
    padding = tuple((k - 1) * d - p for k, d, p in axes)
    back = geometry._replace(x=geometry.y, w=turned.shape, y=geometry.x, padding=padding)
    dx, dw = correlate(dy, back, turned, x)
    return dx, None if dw is None else _turned(dw, geometry.groups)
