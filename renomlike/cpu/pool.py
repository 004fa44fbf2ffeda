"""Pooling on the CPU, in channels-last memory, with no padded copy of the image.

A *tap* is a row-major position in a window. Arrays of taps are shaped (N, *pooled, C).
"""

import functools
import itertools
import math
from typing import Any

import numpy as np

from ..base.layout import Shape, channels_last, inverse
from ..base.types import Array
from ..base.window import Window, tap_type
from . import buffers, copies, jit
from .fused import masked

_MOST_TERMS = 256  # The rounding of a running float32 sum grows with their number.


def to_memory(image: np.ndarray) -> Array:
    """(N, C, ...) seen as (N, ..., C)."""
    return image.transpose(channels_last(image.ndim))


def to_dense_memory(image: np.ndarray) -> np.ndarray:
    """`to_memory`, and row-major: a copy unless the image is channels-last."""
    return copies.row_major(to_memory(image))


def from_memory(memory: np.ndarray) -> Array:
    """(N, ..., C) seen as (N, C, ...)."""
    return memory.transpose(inverse(channels_last(memory.ndim)))


@functools.lru_cache(maxsize=256)
def _meetings(window: Window, size: Shape, pooled: Shape) -> list[Any]:
    """Each tap, the windows in which it is not padding, and the pixels that it meets there."""
    axes = []
    for k, s, p, n, m in zip(*window[:3], size, pooled, strict=True):
        spans = [
            (max(-((j - p) // s), 0), min((n - 1 + p - j) // s + 1, m), j - p) for j in range(k)
        ]
        axes.append(
            [
                (slice(a, b), slice(a * s + shift, (b - 1) * s + shift + 1, s)) if a < b else None
                for a, b, shift in spans
            ]
        )
    return [
        (tap, *zip((slice(None), slice(None)), *pairs, strict=True))
        for tap, pairs in enumerate(itertools.product(*axes))
        if all(pairs)
    ]


def _first_taps(window: Window, pooled: Shape) -> Array:
    """Each window's first tap that is not padding."""
    starts = zip(np.indices(pooled, sparse=True), window.stride, window.padding, strict=True)
    offsets = tuple(np.maximum(p - at * s, 0) for at, s, p in starts)
    return np.ravel_multi_index(offsets, window.kernel)[..., None]


def _compiles(image: np.ndarray, window: Window) -> bool:
    return window.rank <= 3 and image.itemsize >= 4 and jit.available(image.size)


def _in_3d(window: Window, *arrays: np.ndarray) -> list[Any]:
    """The arguments of a compiled loop, which always has three spatial axes."""
    extra = 3 - window.rank
    views = [array.reshape(len(array), *(1,) * extra, *array.shape[1:]) for array in arrays]
    fills = zip((1, 1, 0), window[:3], strict=True)
    return views + [(fill,) * extra + sizes for fill, sizes in fills]


@jit.compiled
def _max_loop(
    x: np.ndarray, y: np.ndarray, taps: np.ndarray, kernel: Shape, stride: Shape, padding: Shape
) -> None:
    _, depth, height, width, channels = x.shape
    pixels, best, winner = x.reshape(-1), y.reshape(-1), taps.reshape(-1)
    for place, (n, d, h, w) in enumerate(np.ndindex(y.shape[:4])):
        first = True
        d0 = d * stride[0] - padding[0]
        h0 = h * stride[1] - padding[1]
        w0 = w * stride[2] - padding[2]
        for i in range(max(-d0, 0), min(kernel[0], depth - d0)):
            for j in range(max(-h0, 0), min(kernel[1], height - h0)):
                for k in range(max(-w0, 0), min(kernel[2], width - w0)):
                    start = (((n * depth + d0 + i) * height + h0 + j) * width + w0 + k) * channels
                    tap = taps.dtype.type((i * kernel[1] + j) * kernel[2] + k)
                    for c in range(channels):
                        at = np.uint64(place * channels + c)  # Unsigned needs no wrap-around test.
                        value, old, old_tap = pixels[np.uint64(start + c)], best[at], winner[at]
                        better = first | (value > old) | (value != value)
                        best[at] = value if better else old
                        winner[at] = tap if better else old_tap
                    first = False


@jit.compiled
def _halve_loop(x: np.ndarray, y: np.ndarray, taps: np.ndarray) -> None:
    """`_max_loop` for the usual 2 x 2 window with stride 2, whose values all fit in registers."""
    _, height, width, channels = x.shape
    pixels, best, winner = x.reshape(-1), y.reshape(-1), taps.reshape(-1)
    for place, (n, h, w) in enumerate(np.ndindex(y.shape[:3])):
        start = ((n * height + 2 * h) * width + 2 * w) * channels
        for c in range(channels):
            largest, found = pixels[np.uint64(start + c)], np.uint8(0)
            for tap in range(1, 4):
                value = pixels[np.uint64(start + (tap // 2 * width + tap % 2) * channels + c)]
                better = (value > largest) | (value != value)
                largest, found = (
                    (value if better else largest),
                    (np.uint8(tap) if better else found),
                )
            at = np.uint64(place * channels + c)
            best[at], winner[at] = largest, found


@jit.compiled
def _spread_loop(
    dx: np.ndarray, dy: np.ndarray, taps: np.ndarray, kernel: Shape, stride: Shape, padding: Shape
) -> None:
    _, depth, height, width, channels = dx.shape
    offsets = np.empty(kernel[0] * kernel[1] * kernel[2], np.int64)
    for tap, (i, j, k) in enumerate(np.ndindex(kernel)):
        offsets[tap] = ((i * height + j) * width + k) * channels
    pixels, counts = dx.reshape(-1), dy.shape[1:4]
    for n, d, h, w in np.ndindex(dy.shape[:4]):
        # The last window comes first, so that overlaps add in the same order as with NumPy.
        d, h, w = counts[0] - 1 - d, counts[1] - 1 - h, counts[2] - 1 - w
        row = (n * depth + d * stride[0] - padding[0]) * height + h * stride[1] - padding[1]
        start = (row * width + w * stride[2] - padding[2]) * channels
        for c in range(channels):
            pixels[np.uint64(start + offsets[taps[n, d, h, w, c]] + c)] += dy[n, d, h, w, c]


@jit.compiled
def _tile_loop(dx: np.ndarray, dy: np.ndarray, taps: np.ndarray, kernel: Shape) -> None:
    """`_spread_loop` where the windows tile the image: each pixel is written once."""
    _, depth, height, width, channels = dx.shape
    pixels, values, winner = dx.reshape(-1), dy.reshape(-1), taps.reshape(-1)
    zero = dx.dtype.type(0)
    for place, (n, d, h, w) in enumerate(np.ndindex(dy.shape[:4])):
        for i in range(kernel[0]):
            for j in range(kernel[1]):
                row = (n * depth + d * kernel[0] + i) * height + h * kernel[1] + j
                for k in range(kernel[2]):
                    start = (row * width + w * kernel[2] + k) * channels
                    tap = taps.dtype.type((i * kernel[1] + j) * kernel[2] + k)
                    for c in range(channels):
                        at = np.uint64(place * channels + c)
                        value = values[at]
                        pixels[np.uint64(start + c)] = value if winner[at] == tap else zero


def _max_by_taps(
    y: np.ndarray, taps: np.ndarray, x: np.ndarray, first: Any, meetings: list[Any]
) -> None:
    y[...], taps[...] = -np.inf, first
    for tap, windows, pixels in meetings:
        values, best, winner = np.ascontiguousarray(x[pixels]), y[windows], taps[windows]
        if tap:
            np.maximum(winner, (values > best).view(np.uint8) * taps.dtype.type(tap), out=winner)
        np.maximum(best, values, out=best)
    if np.isnan(y.max(initial=0)):
        for tap, windows, pixels in meetings:
            taps[windows][np.isnan(x[pixels])] = tap


def maximum(image: np.ndarray, window: Window, pooled: Shape) -> tuple[np.ndarray, np.ndarray]:
    """The maxima and their taps. The first of equal values wins, and NaN beats all."""
    x = to_dense_memory(image)
    shape = (len(x), *pooled, x.shape[-1])
    y, taps = buffers.empty(shape, x.dtype), np.empty(shape, tap_type(window.kernel))
    if _compiles(x, window):
        if window[:3] == ((2, 2), (2, 2), (0, 0)) and not window.cover_all:
            _halve_loop(x, y, taps)
        else:
            _max_loop(*_in_3d(window, x, y, taps))
        return from_memory(y), taps
    meetings = _meetings(window, image.shape[2:], pooled)
    first = _first_taps(window, pooled) if any(window.padding) else 0
    for best, winner, samples in buffers.in_blocks(y, taps, x):
        _max_by_taps(best, winner, samples, first, meetings)
    return from_memory(y), taps


def gather(
    image: np.ndarray, window: Window, pooled: Shape, taps: np.ndarray | None = None
) -> np.ndarray:
    """Each window's value at its tap or, without taps, its average."""
    x = to_dense_memory(image)
    long = taps is None and math.prod(window.kernel) > _MOST_TERMS
    y = buffers.zeros((len(x), *pooled, x.shape[-1]), np.dtype(float) if long else x.dtype)
    for tap, windows, pixels in _meetings(window, image.shape[2:], pooled):
        y[windows] += x[pixels] if taps is None else masked(taps[windows] == tap, x[pixels])
    if taps is None:
        y /= math.prod(window.kernel)
    return from_memory(y.astype(x.dtype, copy=False))


def spread(
    values: np.ndarray, window: Window, size: Shape, taps: np.ndarray | None = None
) -> np.ndarray:
    """The adjoint of `gather`."""
    dy = to_dense_memory(values)
    dx = buffers.empty((len(dy), *size, dy.shape[-1]), dy.dtype)
    covered = tuple(m * k for m, k in zip(values.shape[2:], window.kernel, strict=True))
    tiles = window.kernel == window.stride and covered == size and not any(window.padding)
    if tiles and taps is not None and _compiles(dx, window):
        _tile_loop(*_in_3d(window, dx, dy, np.ascontiguousarray(taps))[:4])
        return from_memory(dx)
    if not tiles:
        dx.fill(0)
    if taps is None:
        dy = dy / math.prod(window.kernel)
    elif _compiles(dx, window):
        _spread_loop(*_in_3d(window, dx, dy, taps))
        return from_memory(dx)
    overlaps = any(k > s for k, s in zip(window.kernel, window.stride, strict=True))
    meetings = _meetings(window, size, values.shape[2:])
    for given, out, winner in buffers.in_blocks(dy, dx, dy if taps is None else taps):
        for tap, windows, pixels in meetings:
            share = given[windows]
            if taps is not None:
                share = masked(winner[windows] == tap, share)
            if overlaps:
                out[pixels] += share
            else:
                out[pixels] = share
    return from_memory(dx)
