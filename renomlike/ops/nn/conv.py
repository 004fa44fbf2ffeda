"""Convolution, its transpose and its filter gradient: three ops that differentiate each other."""

import functools
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...base import layout
from ...base.checks import is_integer
from ...base.geometry import Geometry, Result
from ...base.layout import Arrangement, Shape
from ...base.types import Array, Sizes, Thunks
from ...base.window import Window, per_axis
from ...core import Node, Op
from ...core.grads import Grads
from ...cpu import conv as conv_cpu
from ...cpu import copies
from ...cuda import arrays, runtime
from ...cuda.conv import methods
from ...cuda.cudnn import Handle, with_fallback
from ...cuda.lowering import fusion
from ...cuda.types import Value
from ..array.shape import reshape

_convolve = functools.partial(with_fallback, Handle._convolve, methods.without_cudnn)
_both_gradients = functools.partial(with_fallback, Handle._gradients, methods.both_gradients)


class _Filtering(Op):
    """What convolution and its transpose share on the GPU.

    The option ``kernel`` is an `Arrangement`, whose flip turns w into the kernel to correlate with.
    """

    dtypes, _lazy = "autocast", True
    _passes: tuple[Result, Result]  # For the result, and for the gradient of x.

    @classmethod
    def _oper_gpu(
        cls, x: Value, w: Value, b: Value, geometry: Geometry, kernel: Arrangement
    ) -> Value:
        y = _convolve(cls._passes[0], geometry, x, fusion.flip(w, kernel))
        return y if b is None else fusion.defer(np.add, (y, b), y.shape, y.dtype)

    def _backward_gpu(self, context: Grads, dy: Value, **kwargs: object) -> None:
        (source, weight, bias), (_, x, w, _) = context._wanted(self), self._saved()
        geometry, kernel = self._record.options["geometry"], self._record.options["kernel"]
        dx = dw = db = None
        if bias is not None:  # First, so that a pending dy is computed in the same pass.
            db = arrays.sum_to(dy, bias.shape, bias.dtype)
        dy, (forward, backward) = fusion.cast(dy, x.dtype), self._passes
        if source is not None and weight is not None:
            dx, dw = _both_gradients(backward, geometry, dy, fusion.flip(w, kernel), x)
        elif source is not None:
            dx = _convolve(backward, geometry, dy, fusion.flip(w, kernel))
        elif weight is not None:
            dy = fusion.buffer(dy, kernel.order)
            dw = _convolve("w", geometry, *((x, dy) if forward == "y" else (dy, x)))
        self._send(context, (dx, None if dw is None else fusion.flip(dw, kernel), db))

    def _send_on_cpu(self, context: Grads, dx: Array | None, dw: Array | None, dy: Array) -> None:
        gradients = (
            dx,
            lambda: copies.row_major(self._record.options["kernel"].flip(dw)),
            lambda: conv_cpu.bias_gradient(dy).reshape(self._record.inputs[2].shape),
        )
        self._send(context, gradients)


class Convolve(_Filtering):
    reads, _passes = ("x", "w"), ("y", "x")

    @staticmethod
    def forward(
        xp: ModuleType, x: Array, w: Array, b: Array, geometry: Geometry, kernel: Arrangement
    ) -> Array:
        return conv_cpu.correlate(x, geometry, kernel.flip(w), b=b)[0]

    @staticmethod
    def gradients(
        xp: ModuleType, dy: Array, y: Array, x: Array, w: Array, b: Array, **how: object
    ) -> Thunks:
        return (
            lambda: Deconvolve.on(dy, w, None, **how),
            lambda: FilterGradient.on(x, dy, **how),
            lambda: dy,
        )

    def _backward_cpu(self, context: Grads, dy: Array, **kwargs: object) -> None:
        (_, x, w, _), (source, weight, _) = self._saved(), context._wanted(self)
        geometry, kernel = self._record.options["geometry"], self._record.options["kernel"]
        dy, dx, dw = conv_cpu.channels_last(dy), None, None
        if source is not None:
            x = None if weight is None else x
            dx, dw = conv_cpu.transpose(dy, geometry, kernel.flip(w), x, flipped=kernel.flipped)
        elif weight is not None:
            _, dw = conv_cpu.correlate(x, geometry, dy=dy, flipped=kernel.flipped)
        self._send_on_cpu(context, dx, dw, dy)


class Deconvolve(_Filtering):
    """Its x has the shape of the geometry's y, and its result that of the geometry's x."""

    reads, _passes = ("x", "w"), ("x", "y")

    @staticmethod
    def forward(
        xp: ModuleType, x: Array, w: Array, b: Array, geometry: Geometry, kernel: Arrangement
    ) -> Array:
        return conv_cpu.transpose(x, geometry, kernel.flip(w), b=b)[0]

    @staticmethod
    def gradients(
        xp: ModuleType, dy: Array, y: Array, x: Array, w: Array, b: Array, **how: object
    ) -> Thunks:
        return (
            lambda: Convolve.on(dy, w, None, **how),
            lambda: FilterGradient.on(dy, x, **how),
            lambda: dy,
        )

    def _backward_cpu(self, context: Grads, dy: Array, **kwargs: object) -> None:
        (_, x, w, _), (source, weight, _) = self._saved(), context._wanted(self)
        geometry, kernel = self._record.options["geometry"], self._record.options["kernel"]
        w, x = None if source is None else kernel.flip(w), None if weight is None else x
        dx, dw = conv_cpu.correlate(dy, geometry, w, x, flipped=kernel.flipped)
        self._send_on_cpu(context, dx, dw, dy)


class FilterGradient(Op):
    """The gradient of a convolution's w, from its x and the gradient ``g`` of its result."""

    reads, dtypes = ("x", "g"), "autocast"

    @staticmethod
    def forward(
        xp: ModuleType, x: Array, g: Array, geometry: Geometry, kernel: Arrangement
    ) -> Array:
        if xp is np:
            return kernel.flip(conv_cpu.correlate(x, geometry, dy=g, flipped=kernel.flipped)[1])
        dw = _convolve("w", geometry, x, g)
        return fusion.cast(fusion.flip(dw, kernel), x.dtype)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array, g: Array, **how: object) -> Thunks:
        return (
            lambda: Deconvolve.on(g, dy, None, **how),
            lambda: Convolve.on(x, dy, None, **how),
        )


def _check_ranks(name: str, x: Shape, w: Shape, groups: int) -> None:
    if len(x) < 3 or len(w) != len(x):
        raise ValueError(
            f"{name}: x is {x} and w is {w}; both need two leading axes and the same number of "
            "spatial axes, as in NCHW, so add a missing batch or channel axis with x[None]"
        )
    if not is_integer(groups) or w[0] % int(groups):
        raise ValueError(
            f"{name}: groups is {groups!r} but w is {w}; give a whole number that divides {w[0]}"
        )


def _check_channels(name: str, x: Shape, w: Shape, expected: int) -> None:
    if x[1] != expected:
        raise ValueError(
            f"{name}: x has {x[1]} channels but w expects {expected}; x is {x}, layout NCHW, and "
            f"w is {w}"
        )


def _conv_geometry(name: str, x: Shape, w: Shape, groups: int, *window: Any) -> Geometry:
    _check_ranks(name, x, w, groups)
    _check_channels(name, x, w, w[1] * groups)
    checked = Window.of(name, len(x) - 2, w[2:], *window)
    y = (x[0], w[0], *checked.output_size(name, x[2:]))
    return Geometry(x, w, y, checked.stride, checked.padding, checked.dilation, int(groups))


def _deconv_geometry(
    name: str, y: Shape, w: Shape, groups: int, size: Sizes, *window: Any
) -> Geometry:
    _check_ranks(name, y, w, groups)
    _check_channels(name, y, w, w[0])
    checked = Window.of(name, len(y) - 2, w[2:], *window)
    usual = checked.input_size(y[2:])
    size = usual if size is None else per_axis(name, "output_size", size, checked.rank)
    if min(*size, *y[2:]) < 1:
        raise ValueError(
            f"{name}: x is {y}, and with padding {checked.padding} the result would be {size}; "
            "use less padding or a larger image"
        )
    if any(abs(n - m) >= s for n, m, s in zip(size, usual, checked.stride, strict=True)):
        raise ValueError(
            f"{name}: output_size is {size} but x is {y}, which gives {usual}; choose a size that "
            f"differs from that by less than the stride, {checked.stride}"
        )
    x = (y[0], w[1] * int(groups), *size)
    return Geometry(x, w, y, checked.stride, checked.padding, checked.dilation, int(groups))


@functools.lru_cache(maxsize=4096, typed=True)
def _options(
    op: type[Op], x: Shape, w: Shape, b: Shape | None, flip: bool, *how: Any
) -> dict[str, Any]:
    """Check a call, and give the op's options."""
    name = ("conv" if op is Convolve else "deconv") + (f"{len(x) - 2}d" if len(x) > 2 else "")
    geometry = (_conv_geometry if op is Convolve else _deconv_geometry)(name, x, w, *how)
    channels = (geometry.y if op is Convolve else geometry.x)[1]
    shapes = (1, channels) + (1,) * geometry.rank, (channels,)
    if b is not None and b not in shapes:
        raise ValueError(f"{name}: b is {b}; make it {shapes[0]} or {shapes[1]}")
    flipped = tuple(axis for axis in range(2, len(w)) if flip and w[axis] > 1)
    return {"geometry": geometry, "kernel": Arrangement(layout.channels_last(len(w)), flipped)}


def _apply(op: Any, x: Any, w: Any, b: Any, *how: object) -> Node:
    try:
        options = _options(op, x.shape, w.shape, None if b is None else b.shape, *how)
    except (AttributeError, TypeError):  # Lists have no shape, and cannot be keys.
        shapes = np.shape(x), np.shape(w), None if b is None else np.shape(b)
        options = _options(op, *shapes, *(tuple(n) if np.iterable(n) else n for n in how))
    if b is not None and (b.ndim if isinstance(b, Node) else np.ndim(b)) == 1:
        b = reshape(b, (1, len(b)) + (1,) * options["geometry"].rank)
    if runtime.active and isinstance(w, Node):
        w._arrange(options["kernel"])  # Kept as cuDNN reads it, it needs no copy in each step.
    return op.apply(x, w, b, **options)


def conv(
    x: ArrayLike,
    w: ArrayLike,
    b: ArrayLike | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    cover_all: bool = False,
    flip: bool = False,
) -> Node:
    """Convolution over any number of spatial axes.

    ``y[n, o, i] = b[o] + sum(w[o, c, j] * x[n, c, i * stride + j * dilation - padding])`` over c
    and j, where x is 0 outside the image. An axis of length m with a kernel of length k becomes
    ``(m + 2 * padding - dilation * (k - 1) - 1) // stride + 1`` long.

    Args:
        x: (N, C, ...).
        w: (O, C / groups, ...).
        b: (O,), (1, O, 1, ...) or None.
        stride: An int, or one per spatial axis.
        padding: The same; the zeros added at both ends.
        dilation: The same.
        groups: Into how many independent runs the input and output channels are split.
        cover_all: Round the output size up, with more zeros at the end, so that no input is left.
        flip: Reverse the kernel along every spatial axis, as `Conv2d` does. PyTorch does not.

    Example:
        >>> rm.conv([[[1, 2, 3, 4]]], [[[1, 10]]]).tolist()
        [[[21.0, 32.0, 43.0]]]
    """
    return _apply(Convolve, x, w, b, flip, groups, stride, padding, dilation, cover_all)


def deconv(
    x: ArrayLike,
    w: ArrayLike,
    b: ArrayLike | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    output_size: Sizes | None = None,
    flip: bool = False,
) -> Node:
    """Transposed convolution: the adjoint of `conv` with the same arguments, plus ``b``.

    An axis of length m with a kernel of length k becomes
    ``stride * (m - 1) + dilation * (k - 1) + 1 - 2 * padding`` long.

    Args:
        x: (N, C, ...).
        w: (C, O / groups, ...).
        b: (O,), (1, O, 1, ...) or None.
        stride: An int, or one per spatial axis.
        padding: The same; how much is cut from both ends.
        dilation: The same.
        groups: As for `conv`.
        output_size: The spatial size of the result, less than a stride away from the usual one.
        flip: Reverse the kernel along every spatial axis, as `Deconv2d` does. PyTorch does not.

    Example:
        >>> rm.deconv([[[1, 2]]], [[[1, 10]]], stride=2).tolist()
        [[[1.0, 10.0, 2.0, 20.0]]]
    """
    return _apply(Deconvolve, x, w, b, flip, groups, output_size, stride, padding, dilation)
