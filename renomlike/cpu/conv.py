"""The three passes of a cross-correlation on the CPU, each by the method that suits it.

Images come out with channels-last memory.
"""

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
    if depthwise.applies(geometry, x.dtype):
        x = channels_last(x)
        y = None if w is None else _biased(depthwise.convolve("y", geometry, x=x, w=w), b)
        return y, None if dy is None else depthwise.convolve("w", geometry, x=x, y=dy)
    # A group's only output would fill one lane of each vector.
    if geometry.w[0] > geometry.groups and direct.applies(geometry, x.dtype):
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
