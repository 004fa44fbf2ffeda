"""The three passes of a cross-correlation on the CPU, each by the method that suits it.

Images come out with channels-last memory.
"""

import functools
import math
from typing import Any

import numpy as np

from ..base.geometry import Geometry
from ..base.layout import Shape
from . import depthwise, direct, fused, jit, unfold
from .matmul import matmul
from .pool import from_memory, to_dense_memory


def channels_last(image: np.ndarray) -> np.ndarray:
    """The image itself if its memory is channels-last, else such a copy."""
    return from_memory(to_dense_memory(image))


def bias_gradient(dy: np.ndarray) -> np.ndarray:
    """The sum over all axes but the channels."""
    if not dy.size or jit.available(dy.size):
        return fused.total(fused.itself, dy, axes=(0, *range(2, dy.ndim))).ravel()
    rows = to_dense_memory(dy).reshape(-1, dy.shape[1])
    return matmul(np.ones((1, len(rows)), dy.dtype), rows)[0]


@functools.lru_cache(maxsize=1024)
def _trimmed(geometry: Geometry) -> tuple[Geometry, tuple] | None:
    """Without the windows that see only padding, if those are many; and where the rest lie."""
    places, padding = [], []
    sizes = geometry.x[2:], geometry.y[2:], geometry.kernel, geometry.dilation
    for n, m, k, d, s, p in zip(*sizes, geometry.stride, geometry.padding, strict=True):
        start = min(max((p - (k - 1) * d) // s, 0), m - 1)
        places.append(slice(start, max(min((n - 1 + p) // s + 1, m), start + 1)))
        padding.append(p - start * s)
    y = *geometry.y[:2], *(place.stop - place.start for place in places)
    if 4 * math.prod(y) >= 3 * math.prod(geometry.y):
        return None
    return geometry._replace(y=y, padding=tuple(padding)), (..., *places)


def correlate(
    x: np.ndarray,
    geometry: Geometry,
    w: np.ndarray | None = None,
    dy: np.ndarray | None = None,
    b: np.ndarray | None = None,
    flipped: Shape = (),
) -> tuple[Any, Any]:
    """y if ``w`` is given, and the gradient of w if ``dy`` is; else None.

    The caller is going to reverse the ``flipped`` axes of that gradient.
    """
    if trimmed := _trimmed(geometry):
        inner, index = trimmed
        part, dw = correlate(x, inner, w, None if dy is None else dy[index], None, flipped)
        if part is None:
            return None, dw
        whole = unfold.new_image(geometry.y, part.dtype, zero=True)
        fused.store(whole[index], part)
        return _biased(whole, b), dw
    if depthwise.applies(geometry, x.dtype):
        x = channels_last(x)
        y = None if w is None else _biased(depthwise.convolve("y", geometry, x=x, w=w), b)
        return y, None if dy is None else depthwise.convolve("w", geometry, x=x, y=dy)
    if direct.applies(geometry, x.dtype) and direct.correlate_pays(geometry):
        y = None if w is None else direct.correlate(x, w, b, geometry)
        return y, None if dy is None else direct.filter_gradient(x, dy, geometry, flipped)
    return unfold.correlate(x, geometry, w, dy, b)


def transpose(
    dy: np.ndarray,
    geometry: Geometry,
    w: np.ndarray,
    x: np.ndarray | None = None,
    b: np.ndarray | None = None,
    flipped: Shape = (),
) -> tuple[np.ndarray, Any]:
    """The gradient of x, plus b; and that of w if ``x`` is given."""
    if trimmed := _trimmed(geometry):
        geometry, dy = trimmed[0], channels_last(dy[trimmed[1]])
    if depthwise.applies(geometry, dy.dtype):
        dx = _biased(depthwise.convolve("x", geometry, w=w, y=dy), b)
    elif direct.applies(geometry, dy.dtype) and direct.transpose_pays(geometry):
        dx = direct.transpose(dy, w, b, geometry)
    else:
        dx, dw = unfold.transpose(dy, w, geometry, x)
        return _biased(dx, b), dw
    return dx, None if x is None else correlate(x, geometry, dy=dy, flipped=flipped)[1]


def _biased(image: np.ndarray, b: np.ndarray | None) -> np.ndarray:
    if b is not None:
        fused.store(image, b, np.add)
    return image
