"""Resizing images."""

import functools
import math
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ...base.checks import is_positive
from ...base.types import Array, Sizes, Thunks
from ...base.window import per_axis
from ...core import Node, Op
from ...core.grads import Grads
from ...cpu import bands
from ...cuda import runtime
from ...cuda.kernels import places
from ...cuda.types import Value
from ..math.arithmetic import as_node
from .pooling.pool import image_shape


class Resizing(NamedTuple):
    """The matrix that takes ``size`` pixels to ``new_size``, or with ``adjoint`` its transpose."""

    size: int
    new_size: int
    mode: str
    align_corners: bool
    adjoint: bool = False


@functools.lru_cache(maxsize=256)
def _band(resizing: Resizing) -> bands.Band:
    size, new_size, mode, align_corners, adjoint = resizing
    rows = np.arange(new_size)
    if mode == "nearest":
        at: np.ndarray = rows * size // new_size
    elif align_corners:
        at = rows * (size - 1) / max(new_size - 1, 1)
    else:
        at = np.clip((rows + 0.5) * size / new_size - 0.5, 0, size - 1)
    left = at.astype(np.int64)
    entries = np.r_[rows, rows], np.r_[left, left + 1], np.r_[1 - (at - left), at - left]
    rows, columns, values = (each[entries[2] != 0] for each in entries)
    if adjoint:
        rows, columns, size, new_size = columns, rows, new_size, size
    first = np.full(new_size, size - 1, np.int64)
    np.minimum.at(first, rows, columns)
    weights = np.zeros((new_size, (columns - first[rows]).max() + 1))
    weights[rows, columns - first[rows]] = values
    return bands.Band(first, np.count_nonzero(weights, 1), weights)


@runtime.per_device
def _device_bands() -> dict[tuple[Resizing, np.dtype], tuple[Array, Array]]:
    return {}  # Nothing is evicted, because captured graphs point at these arrays.


def _device_band(resizing: Resizing, dtype: np.dtype) -> tuple[Array, Array]:
    known, key = _device_bands(), (resizing, dtype)
    if key not in known:
        (first, _, weights), upload = _band(resizing), runtime.cupy.asarray
        known[key] = runtime.lasting(lambda: (upload(first), upload(weights.astype(dtype))))
    return known[key]


@functools.lru_cache(maxsize=1024)
def _adjoints(resizings: tuple[Resizing, ...]) -> tuple[Resizing, ...]:
    return tuple(each._replace(adjoint=not each.adjoint) for each in resizings)


class Resize(Op):
    """With one `Resizing` for each spatial axis, of which at least one changes the length."""

    reads, dtypes, _lazy = (), "any", True

    @staticmethod
    def forward(xp: ModuleType, x: Array, resizings: tuple[Resizing, ...]) -> Array:
        changed = [pair for pair in enumerate(resizings, 1) if pair[1].size != pair[1].new_size]
        return bands.apply(x, {axis: _band(resizing) for axis, resizing in changed})

    @staticmethod
    def gradients(
        xp: ModuleType, dy: Array, y: Array, x: Array, resizings: tuple[Resizing, ...]
    ) -> Thunks:
        return (lambda: Resize.on(dy, resizings=_adjoints(resizings)),)

    def _backward_gpu(self, context: Grads, dy: Value, **kwargs: object) -> None:
        self._send(context, [self._oper_gpu(dy, _adjoints(self._record.options["resizings"]))])

    @classmethod
    def _oper_gpu(cls, x: Value, resizings: tuple[Resizing, ...]) -> Value:
        return places.resample(x, lambda dtype: [_device_band(each, dtype) for each in resizings])


def _scaled(size: tuple, scale: Any) -> list[int]:
    factors = tuple(scale) if hasattr(scale, "__len__") else (scale,) * len(size)
    if len(factors) != len(size) or not all(map(is_positive, factors)):
        raise ValueError(
            f"upsample: scale is {scale!r}; give a number above 0, or one for each of the "
            f"{len(size)} spatial axes"
        )
    return [math.floor(n * factor) for n, factor in zip(size, factors, strict=True)]


def upsample(
    x: ArrayLike,
    scale: Any = None,
    size: Sizes | None = None,
    mode: str = "nearest",
    align_corners: bool = False,
) -> Node:
    """Resize the spatial axes of (N, C, ...). It can shrink them too, without smoothing.

    Args:
        x: The image, with any number of spatial axes.
        scale: Multiplies the lengths, which are rounded down. It is 2 unless ``size`` is given.
        size: The new lengths, in place of ``scale``.
        mode: ``"nearest"``, where new pixel j is old pixel ``j * old // new``, or ``"linear"``,
            which interpolates along each axis: bilinear for two.
        align_corners: In linear mode, line up the centres of the outermost pixels, not their
            outer edges.

    Example:
        >>> rm.upsample(np.array([[[0, 4]]])).tolist()
        [[[0.0, 0.0, 4.0, 4.0]]]
        >>> rm.upsample(np.array([[[0, 4]]]), mode="linear").tolist()
        [[[0.0, 1.0, 3.0, 4.0]]]
    """
    old = image_shape("upsample", x)[2:]
    if mode not in ("nearest", "linear"):
        raise ValueError(f'upsample: mode must be "nearest" or "linear", not {mode!r}')
    if align_corners and mode == "nearest":
        raise ValueError('upsample: align_corners has no meaning here; use mode="linear"')
    if size is None:
        size = _scaled(old, 2 if scale is None else scale)
    elif scale is not None:
        raise ValueError(f"upsample: got scale={scale!r} and size={size!r}; give only one")
    new = per_axis("upsample", "the new size", size, len(old))
    resizings = (Resizing(*pair, mode, bool(align_corners)) for pair in zip(old, new, strict=True))
    return as_node(x) if new == old else Resize.apply(x, resizings=tuple(resizings))
