"""Convolution as products of `tiles`, with no unfolded copy of the image."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from operator import mul

import numpy as np

from ..base import layout
from ..base.geometry import Geometry
from ..base.layout import Shape
from . import buffers, copies, fused, jit, tiles
from .pool import from_memory, to_dense_memory, to_memory
from .tiles import Panels, Rows

_FEW_CHANNELS = 16  # Below this, a window reads no more cache lines from planes than from pixels.
_FEW_FILTERS = 4  # Inputs times outputs in a group, up to which the tiles are nearly empty.


def applies(geometry: Geometry, dtype: np.dtype) -> bool:
    work = geometry.sizes[2] * math.prod(geometry.w[1:]) // 256
    usable = dtype.char in "fd" and 0 not in geometry.sizes and jit.available(work)
    return usable and tiles.registers() is not None


def correlate_pays(geometry: Geometry) -> bool:
    """Whether it beats unfolding. A group's only output would fill one lane of each vector."""
    outputs = geometry.w[0] // geometry.groups
    return outputs > 1 and outputs * geometry.w[1] > _FEW_FILTERS


def transpose_pays(geometry: Geometry) -> bool:
    """Whether it beats adding up patches. It takes a product for each phase, in which the zeros
    round dy count too, and x's channels fill whole vectors. The weights are fitted to timings."""
    outputs, inputs = geometry.w[0] // geometry.groups, geometry.w[1]
    products = geometry.sparseness * outputs * max(inputs, 16)
    has_few_phases = math.prod(geometry.stride) <= min(max(inputs, 8), 64)
    is_thick = outputs * inputs > _FEW_FILTERS
    return has_few_phases and is_thick and products <= inputs * (2 * outputs + 100)


def _grid(axes: Iterable[Iterable[int]], steps: Iterable[int]) -> np.ndarray:
    """The offsets of all combinations of places along the axes, in row-major order."""
    offsets = (
        (np.arange(at.start, at.stop, at.step) if type(at) is range else np.array(at, int)) * step
        for at, step in zip(axes, steps, strict=True)
    )
    return functools.reduce(np.add.outer, offsets).ravel()


def _steps(array: np.ndarray) -> list[int]:
    return [stride // array.itemsize for stride in array.strides]


def _padded(image: np.ndarray, before: Sequence[int], size: Sequence[int]) -> np.ndarray:
    """Dense, and seen as (N, ..., C), with zeros before each axis and after it up to a size."""
    planar = image.shape[1] < _FEW_CHANNELS and image.flags.c_contiguous
    order = (layout.row_major if planar else layout.channels_last)(image.ndim)
    inside = [slice(p, p + n) for p, n in zip(before, image.shape[2:], strict=True)]
    shape = *image.shape[:2], *(max(part.stop, n) for part, n in zip(inside, size, strict=True))
    if shape == image.shape:
        return to_memory(image) if planar else to_dense_memory(image)
    y = buffers.zeros([shape[axis] for axis in order], image.dtype).transpose(layout.inverse(order))
    fused.store(y[:, :, *inside], image)
    return to_memory(y)


def _patches(x: np.ndarray, geometry: Geometry) -> tuple[Rows, np.ndarray]:
    """The windows of padded x, and the offsets in a window of one group."""
    padded = _padded(x, geometry.padding, geometry.reach)
    steps = _steps(padded)
    windows = _grid(map(range, (len(x), *geometry.y[2:])), map(mul, (1, *geometry.stride), steps))
    inner = map(mul, (*geometry.dilation, 1), steps[1:])
    patch = _grid(map(range, (*geometry.kernel, geometry.w[1])), inner)
    return Rows(padded.ravel("K"), windows, geometry.w[1] * steps[-1]), patch


def _taps(kernel: Shape, flipped: Shape) -> np.ndarray:
    """Where each tap lies among those of a kernel that has these axes of w reversed in memory."""
    return np.flip(
        np.arange(math.prod(kernel)).reshape(kernel), tuple(a - 2 for a in flipped)
    ).copy()


def _weights(w: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """w flat, and its `_taps`."""
    flipped = tuple(axis for axis in range(2, w.ndim) if w.strides[axis] < 0)
    return copies.row_major(np.flip(w, flipped)).reshape(-1), _taps(w.shape[2:], flipped)


def _flat(b: np.ndarray | None) -> np.ndarray | None:
    return None if b is None else b.flatten()


def correlate(x: np.ndarray, w: np.ndarray, b: np.ndarray | None, geometry: Geometry) -> np.ndarray:
    (windows, patch), (flat, taps) = _patches(x, geometry), _weights(w)
    (outputs, inputs, *_), n = geometry.w, geometry.w[0] // geometry.groups
    steps = n * len(patch), taps.size, len(patch)
    filters = Panels(flat, taps.ravel(), (geometry.groups, inputs, n), steps)
    y = buffers.empty((len(x), *geometry.y[2:], outputs), x.dtype)
    pixels = Rows(y.reshape(-1), np.arange(0, y.size, outputs), n)
    filters.multiply(windows, patch, pixels, _flat(b))
    return from_memory(y)


def filter_gradient(
    x: np.ndarray, dy: np.ndarray, geometry: Geometry, flipped: Shape
) -> np.ndarray:
    """Its memory is row-major once these axes are flipped."""
    ((memory, windows, step), patch), taps = _patches(x, geometry), _taps(geometry.kernel, flipped)
    (outputs, inputs, *_), n = geometry.w, geometry.w[0] // geometry.groups
    flat, shape = to_dense_memory(dy).reshape(-1), (geometry.groups, len(windows), n)
    gradients = Panels(flat, np.zeros(1, int), shape, (n, outputs, 1))
    order = np.add.outer(taps.ravel(), np.arange(inputs) * taps.size).ravel()
    sums = gradients.long_sums(Rows(memory, patch, step), windows, order)
    return np.flip(copies.row_major(sums.mT).reshape(geometry.w), flipped)


def transpose(
    dy: np.ndarray, w: np.ndarray, b: np.ndarray | None, geometry: Geometry
) -> np.ndarray:
    """The gradient of x. Pixels that are a stride apart meet the same taps, so each such *phase*
    is a correlation of dy with those taps."""
    (outputs, inputs, *_), (flat, taps) = geometry.w, _weights(w)
    phases, before, size = [], [], []
    given = geometry.x[2:], geometry.kernel, geometry.stride, geometry.padding, geometry.dilation
    for n, k, s, p, d in zip(*given, strict=True):
        before.append(lead := max(-((p - (k - 1) * d) // s), 0))
        size.append(lead + (n - 1 + p) // s + 1)
        met = [[t for t in range(k) if (r + p - t * d) % s == 0] for r in range(min(s, n))]
        shifts = [[lead + (r + p - t * d) // s for t in ts] for r, ts in enumerate(met)]
        phases.append(
            [(range(r, n, s), *pair) for r, pair in enumerate(zip(met, shifts, strict=True))]
        )
    padded, depth = _padded(dy, before, size), outputs // geometry.groups
    dx = buffers.empty((len(dy), *geometry.x[2:], geometry.x[1]), dy.dtype)
    samples, steps, filter_size = range(len(dy)), _steps(padded), inputs * taps.size
    for phase in itertools.product(*phases):
        places, chosen, offsets = zip(*phase, strict=True)
        runs = taps.ravel()[_grid(chosen, _steps(taps))]
        shape = geometry.groups, depth, inputs
        filters = Panels(flat, runs, shape, (depth * filter_size, filter_size, taps.size))
        windows = _grid([samples, *(range(len(each)) for each in places)], steps[:-1])
        pixels = Rows(dx.reshape(-1), _grid([samples, *places], _steps(dx)[:-1]), inputs)
        patch = _grid([*offsets, range(depth)], steps[1:])
        filters.multiply(
            Rows(padded.ravel("K"), windows, depth * steps[-1]), patch, pixels, _flat(b)
        )
    return from_memory(dx)
