"""ReNom's helpers for two-dimensional windows over plain arrays."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..base.types import Sizes
from ..base.window import Window, per_axis
from ..core import to_value


def tuplize(value: object) -> tuple:
    """A tuple as it is, and anything else as a pair.

    Example:
        >>> tuplize(3), tuplize((1, 2))
        ((3, 3), (1, 2))
    """
    return value if isinstance(value, tuple) else (value, value)


def out_size(
    size: Any, k: Any, s: Any, p: Any, d: Any = (1, 1), ceil_mode: bool = False
) -> np.ndarray:
    """The output size of a window with kernel k, stride s, padding p and dilation d.

    Example:
        >>> out_size((8, 9), (3, 3), (2, 2), (1, 1))
        array([4, 5])
    """
    window = Window.of("out_size", len(size), k, s, p, _dilation(d, size), ceil_mode)
    return np.array(window.output_size("out_size", tuple(size)))


def transpose_out_size(size: Any, k: Any, s: Any, p: Any, d: Any = (1, 1)) -> np.ndarray:
    """The output size of a deconvolution.

    Example:
        >>> transpose_out_size((4, 5), (3, 3), (2, 2), (1, 1))
        array([7, 9])
    """
    window = Window.of("transpose_out_size", len(size), k, s, p, _dilation(d, size))
    return np.array(window.input_size(tuple(size)))


def _dilation(d: Any, size: Any) -> Any:
    return 1 if len(size) != 2 and np.all(np.equal(d, 1)) else d


def _with_axes(name: str, value: object, ndim: int, axes: str) -> np.ndarray:
    array = np.asarray(to_value(value))
    if array.ndim != ndim:
        raise ValueError(f"{name}: got shape {array.shape}; reshape it to {axes}")
    return array


def im2col(
    img: ArrayLike,
    size: Sizes,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes = (1, 1),
    padWith: float = 0.0,
) -> np.ndarray:
    """The patches of (N, C, H, W), as (N, C, kh, kw, *size) with both kernel axes reversed.

    ``size`` is the output size, as from `out_size`.

    Example:
        >>> im2col(np.array([[[[1, 2], [3, 4]]]]), (1, 1), (2, 2), (1, 1), (0, 0)).ravel()
        array([4, 3, 2, 1])
    """
    img = _with_axes("im2col", img, 4, "(N, C, H, W)")
    window = Window.of("im2col", 2, kernel, stride, padding, dilation)
    size = per_axis("im2col", "size", size, 2)
    margins = zip(window.padding, window.end_padding(img.shape[2:], size), strict=True)
    padded = np.pad(img, [(0, 0), (0, 0), *margins], constant_values=padWith)
    col = np.empty((*img.shape[:2], *window.kernel, *size), img.dtype)
    for (i, j), met in window.taps(size):
        col[:, :, -1 - i, -1 - j] = padded[:, :, *met]
    return col


def col2im(
    col: ArrayLike, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes = (1, 1)
) -> np.ndarray:
    """The adjoint of `im2col`: overlapping patches add. ``size`` is that of the image.

    Example:
        >>> col2im(np.ones((1, 1, 1, 2, 1, 2)), (1, 3), (1, 1), (0, 0))
        array([[[[1., 2., 1.]]]])
    """
    col = _with_axes("col2im", col, 6, "(N, C, kh, kw, out_h, out_w)")
    window = Window.of("col2im", 2, col.shape[2:4], stride, padding, dilation)
    (height, width), (top, left) = per_axis("col2im", "size", size, 2), window.padding
    bottom, right = window.end_padding((height, width), col.shape[4:])
    padded = np.zeros((*col.shape[:2], top + height + bottom, left + width + right), col.dtype)
    for (i, j), met in window.taps(col.shape[4:]):
        padded[:, :, *met] += col[:, :, -1 - i, -1 - j]
    return padded[:, :, top : top + height, left : left + width]
