"""Pooling on the CPU, in channels-last memory, with no padded copy of the image.

A *tap* is a row-major position in a window. Arrays of taps are shaped (N, *pooled, C).
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ..base.layout import Shape, channels_last, inverse
from ..base.types import Array
from ..base.window import Window, tap_type
from . import bands, buffers, copies, jit, threads
from .crew import Team, share
from .fused import masked, widened

_MOST_TERMS = 64  # The rounding of a running float32 sum grows with their number.
_FEW_TAPS = 16  # Adding them one by one takes no longer than a sum along an axis does.
_BAND = 64  # Channels.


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


@functools.lru_cache(maxsize=256)
def _axes(window: Window) -> dict[int, Window]:
    """For each axis that a window does not leave as it is, its part along that axis."""
    ones, zeros = (1,) * window.rank, (0,) * window.rank
    return {
        axis: window._replace(
            kernel=_with(ones, axis, k), stride=_with(ones, axis, s), padding=_with(zeros, axis, p)
        )
        for axis, (k, s, p) in enumerate(zip(*window[:3], strict=True))
        if (k, s, p) != (1, 1, 0)
    }


def _with(shape: Shape, axis: int, length: int) -> Shape:
    return *shape[:axis], length, *shape[axis + 1 :]


def _by_axes(
    function: Callable[..., np.ndarray], image: np.ndarray, parts: Iterable[Any], goal: Shape
) -> np.ndarray:
    """An average, or its adjoint, as one along each axis in turn."""
    x = widened(image)
    for axis, window in parts:
        x = function(x, window, _with(x.shape[2:], axis, goal[axis]))
    return x.astype(image.dtype, copy=False)


@functools.lru_cache(maxsize=256)
def _averaging(window: Window, size: Shape, pooled: Shape, adjoint: bool) -> dict[int, bands.Band]:
    """An average, or its adjoint, as a band along each axis."""
    found = {}
    for axis in _axes(window):
        (k, s, p), n, m = (sizes[axis] for sizes in window[:3]), size[axis], pooled[axis]
        starts = np.arange(m) * s - p
        if adjoint:
            ends = [np.searchsorted(edges, np.arange(n), "right") for edges in (starts + k, starts)]
        else:
            ends = [starts.clip(0, n), (starts + k).clip(0, n)]
        counts = ends[1] - ends[0]
        found[axis + 1] = bands.Band(ends[0], counts, np.full((1, counts.max(initial=1)), 1 / k))
    return found


def _separates(window: Window, taps: np.ndarray | None) -> bool:
    return taps is None and math.prod(window.kernel) > _FEW_TAPS and len(_axes(window)) > 1


def _steps(window: Window, size: Shape, pooled: Shape, taps: np.ndarray | None) -> list[Any]:
    """`_meetings`; or, to average a few long windows on one axis, each with all its pixels."""
    if taps is None and len(_axes(window)) == 1:
        (axis,) = _axes(window)
        (k, s, p), lead = (sizes[axis] for sizes in window[:3]), [slice(None)] * (1 + axis)
        if k > _FEW_TAPS * pooled[axis]:
            boxes = [slice(max(i * s - p, 0), max(i * s - p + k, 0)) for i in range(pooled[axis])]
            return [(None, (*lead, slice(i, i + 1)), (*lead, box)) for i, box in enumerate(boxes)]
    return _meetings(window, size, pooled)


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
    return [*views, tuple((fill,) * extra + sizes for fill, sizes in fills)]


@jit.inlined()
def _line(number: int, shape: Shape) -> tuple[int, int, int]:
    """The sample, depth and height of a line of pixels of an (N, D, H, W, C) array."""
    rest, h = divmod(number, shape[2])
    return rest // shape[1], rest % shape[1], h


@threads.compiled
def _max_loop(team: Team, x: np.ndarray, y: np.ndarray, taps: np.ndarray, window: tuple) -> None:
    (_, depth, height, width, channels), (kernel, stride, padding) = x.shape, window
    pixels, best, winner = x.reshape(-1), y.reshape(-1), taps.reshape(-1)
    for line in share(team, len(y) * y.shape[1] * y.shape[2]):
        n, d, h = _line(line, y.shape)
        d0, h0 = d * stride[0] - padding[0], h * stride[1] - padding[1]
        for w in range(y.shape[3]):
            w0, place, first = w * stride[2] - padding[2], line * y.shape[3] + w, True
            for i in range(max(-d0, 0), min(kernel[0], depth - d0)):
                for j in range(max(-h0, 0), min(kernel[1], height - h0)):
                    row = ((n * depth + d0 + i) * height + h0 + j) * width + w0
                    for k in range(max(-w0, 0), min(kernel[2], width - w0)):
                        tap = taps.dtype.type((i * kernel[1] + j) * kernel[2] + k)
                        for c in range(channels):
                            at = np.uint64(place * channels + c)  # It needs no wrap-around test.
                            value = pixels[np.uint64((row + k) * channels + c)]
                            old, old_tap = best[at], winner[at]
                            better = first | (value > old) | (value != value)
                            best[at] = value if better else old
                            winner[at] = tap if better else old_tap
                        first = False


@threads.compiled
def _halve_loop(team: Team, x: np.ndarray, y: np.ndarray, taps: np.ndarray) -> None:
    """`_max_loop` for the usual 2 x 2 window with stride 2, whose values all fit in registers."""
    _, height, width, channels = x.shape
    pixels, best, winner = x.reshape(-1), y.reshape(-1), taps.reshape(-1)
    for line in share(team, len(y) * y.shape[1]):
        n, h = divmod(line, y.shape[1])
        for w in range(y.shape[2]):
            start = ((n * height + 2 * h) * width + 2 * w) * channels
            for c in range(channels):
                largest, found = pixels[np.uint64(start + c)], np.uint8(0)
                for tap in range(1, 4):
                    value = pixels[np.uint64(start + (tap // 2 * width + tap % 2) * channels + c)]
                    better = (value > largest) | (value != value)
                    largest = value if better else largest
                    found = np.uint8(tap) if better else found
                at = np.uint64((line * y.shape[2] + w) * channels + c)
                best[at], winner[at] = largest, found


@threads.compiled
def _spread_loop(
    team: Team, offsets: np.ndarray, dx: np.ndarray, dy: np.ndarray, taps: np.ndarray, window: tuple
) -> None:
    """Windows may overlap, so threads share the samples and bands of channels."""
    (_, depth, height, width, channels), (_, stride, padding) = dx.shape, window
    pixels, counts, bands = dx.reshape(-1), dy.shape[1:4], -(-channels // _BAND)
    for unit in share(team, len(dx) * bands):
        n, band = divmod(unit, bands)
        for d, h, w in np.ndindex(counts):
            # The last window comes first, so that overlaps add in the same order as with NumPy.
            d, h, w = counts[0] - 1 - d, counts[1] - 1 - h, counts[2] - 1 - w
            row = (n * depth + d * stride[0] - padding[0]) * height + h * stride[1] - padding[1]
            start = (row * width + w * stride[2] - padding[2]) * channels
            for c in range(max(band * _BAND, 0), min((band + 1) * _BAND, channels)):
                pixels[np.uint64(start + offsets[taps[n, d, h, w, c]] + c)] += dy[n, d, h, w, c]


@threads.compiled
def _tile_loop(team: Team, dx: np.ndarray, dy: np.ndarray, taps: np.ndarray, window: tuple) -> None:
    """`_spread_loop` where the windows tile the image: each pixel is written once."""
    (_, depth, height, width, channels), kernel = dx.shape, window[0]
    pixels, values, winner = dx.reshape(-1), dy.reshape(-1), taps.reshape(-1)
    zero = dx.dtype.type(0)
    for line in share(team, len(dy) * dy.shape[1] * dy.shape[2]):
        n, d, h = _line(line, dy.shape)
        for i, j in np.ndindex(kernel[:2]):
            row = (n * depth + d * kernel[0] + i) * height + h * kernel[1] + j
            for w in range(dy.shape[3]):
                for k in range(kernel[2]):
                    start = (row * width + w * kernel[2] + k) * channels
                    tap = taps.dtype.type((i * kernel[1] + j) * kernel[2] + k)
                    for c in range(channels):
                        at = np.uint64((line * dy.shape[3] + w) * channels + c)
                        value = values[at]
                        pixels[np.uint64(start + c)] = value if winner[at] == tap else zero


def _max_by_taps(
    y: np.ndarray, taps: np.ndarray, x: np.ndarray, first: Any, meetings: list[Any]
) -> None:
    fills = x[meetings[0][2]].shape == y.shape and not np.any(first)  # Tap 0 is never padding.
    y[...], taps[...] = x[meetings[0][2]] if fills else -np.inf, first
    for tap, windows, pixels in meetings[fills:]:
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
            _halve_loop(x.size, x, y, taps)
        else:
            _max_loop(x.size, *_in_3d(window, x, y, taps))
        return from_memory(y), taps
    meetings = _meetings(window, image.shape[2:], pooled)
    first = _first_taps(window, pooled) if any(window.padding) else 0
    buffers.in_blocks(functools.partial(_max_by_taps, first=first, meetings=meetings), y, taps, x)
    return from_memory(y), taps


def gather(
    image: np.ndarray, window: Window, pooled: Shape, taps: np.ndarray | None = None
) -> np.ndarray:
    """Each window's value at its tap or, without taps, its average."""
    if taps is None and _axes(window) and jit.available(image.size):
        return bands.apply(image, _averaging(window, image.shape[2:], pooled, False))
    if _separates(window, taps):
        return _by_axes(gather, image, _axes(window).items(), pooled)
    x = to_dense_memory(image)
    wide = taps is None and (math.prod(window.kernel) > _MOST_TERMS or x.itemsize == 2)
    y = buffers.zeros((len(x), *pooled, x.shape[-1]), np.dtype(float) if wide else x.dtype)

    def add_up(given: np.ndarray, out: np.ndarray, winner: np.ndarray) -> None:
        given = given.astype(out.dtype, copy=False)
        for tap, windows, pixels in _steps(window, image.shape[2:], pooled, taps):
            values = given[pixels]
            if tap is None:
                values = values.sum(len(pixels) - 1, out.dtype, keepdims=True)
            out[windows] += values if taps is None else masked(winner[windows] == tap, values)
        if taps is None:
            out /= math.prod(window.kernel)

    buffers.in_blocks(add_up, x, y, y if taps is None else taps)
    return from_memory(y.astype(x.dtype, copy=False))


def spread(
    values: np.ndarray, window: Window, size: Shape, taps: np.ndarray | None = None
) -> np.ndarray:
    """The adjoint of `gather`."""
    if taps is None and _axes(window) and jit.available(math.prod((*values.shape[:2], *size))):
        return bands.apply(values, _averaging(window, size, values.shape[2:], True))
    if _separates(window, taps):
        return _by_axes(spread, values, reversed(_axes(window).items()), size)
    if values.itemsize == 2:
        return spread(values.astype(np.float32), window, size, taps).astype(values.dtype)
    dy = to_dense_memory(values)
    covered = tuple(m * k for m, k in zip(values.shape[2:], window.kernel, strict=True))
    tiles = window.kernel == window.stride and covered == size and not any(window.padding)
    dx = (buffers.empty if tiles else buffers.zeros)((len(dy), *size, dy.shape[-1]), dy.dtype)
    if tiles and taps is not None and _compiles(dx, window):
        _tile_loop(dx.size, *_in_3d(window, dx, dy, np.ascontiguousarray(taps)))
        return from_memory(dx)
    if taps is not None and _compiles(dx, window):
        offsets = np.dot(dx.strides[1:-1], np.indices(window.kernel).reshape(window.rank, -1))
        _spread_loop(dx.size, offsets // dx.itemsize, *_in_3d(window, dx, dy, taps))
        return from_memory(dx)
    overlaps = any(k > s for k, s in zip(window.kernel, window.stride, strict=True))
    meetings = _steps(window, size, values.shape[2:], taps)

    def hand_out(given: np.ndarray, out: np.ndarray, winner: np.ndarray) -> None:
        given = given / math.prod(window.kernel) if taps is None else given
        for tap, windows, pixels in meetings:
            part = given[windows]
            if overlaps:
                out[pixels] += part if taps is None else masked(winner[windows] == tap, part)
            elif taps is None:
                out[pixels] = part
            else:  # As `masked`, but in place.
                bits = f"i{part.itemsize}"
                np.multiply(part.view(bits), winner[windows] == tap, out[pixels].view(bits))

    buffers.in_blocks(hand_out, dy, dx, dy if taps is None else taps)
    return from_memory(dx)
