"""Convolution, its transpose and its filter gradient: three ops that differentiate each other."""

import functools
from numbers import Integral
from typing import Any

import numpy as np

from .. import config
from ..core import Node, Op, arrays
from ..core.grads import Grads
from ..cuda import fusion, layout, runtime
from ..cuda.conv.geometry import Geometry, Result
from ..cuda.conv.methods import without_cudnn
from ..cuda.conv.patches import channels_last
from ..cuda.cudnn import cudnn_handler
from ..cuda.layout import Arrangement, Shape
from ..cuda.runtime import Array
from . import conv_cpu
from .shape import reshape
from .window import Window, per_axis


def _on_gpu(result: Result, geometry: Geometry, a: Array, b: Array) -> Array:
    if not config.use_cudnn:
        return without_cudnn(result, geometry, a, b)
    with cudnn_handler() as handle:
        return handle._convolve(result, geometry, a, b)


class _Filtering(Op):
    """What convolution and its transpose share on the GPU.

    The option ``kernel`` is an `Arrangement`, whose flip turns w into the kernel to correlate with.
    """

    dtypes, _lazy = "autocast", True
    _passes: tuple[Result, Result]  # For the result, and for the gradient of x.

    @classmethod
    def _oper_gpu(
        cls, x: Array, w: Array, b: Array, geometry: Geometry, kernel: Arrangement
    ) -> Array:
        y = _on_gpu(cls._passes[0], geometry, x, kernel.flip(fusion.force(w)))
        return y if b is None else fusion.defer("{0} + {1}", (y, b), y.shape, y.dtype)

    def _backward_gpu(self, context: Grads, dy: Array, **kwargs: Any) -> None:
        _, x, w, _ = self._saved()
        geometry, kernel = self._options["geometry"], self._options["kernel"]
        bias, db = self._inputs[2], None
        if bias is not None:  # First, so that a pending dy is computed in the same pass.
            db = arrays.sum_to(dy, bias.shape, bias.dtype, keep=True)
        dy = channels_last(fusion.cast(dy, x.dtype))
        images = (x, dy) if self._passes[0] == "y" else (dy, x)
        gradients = (
            lambda: _on_gpu(self._passes[1], geometry, dy, kernel.flip(fusion.force(w))),
            lambda: kernel.flip(_on_gpu("w", geometry, *images)),
            db,
        )
        self._send(context, gradients, **kwargs)

    def _send_on_cpu(self, context: Grads, dx: Array, dw: Array, dy: Array, **kwargs: Any) -> None:
        gradients = (
            dx,
            lambda: np.ascontiguousarray(self._options["kernel"].flip(dw)),
            lambda: conv_cpu.bias_gradient(dy).reshape(self._inputs[2].shape),
        )
        self._send(context, gradients, **kwargs)


class Convolve(_Filtering):
    reads, _passes = ("x", "w"), ("y", "x")

    @staticmethod
    def forward(
        xp: Any, x: Array, w: Array, b: Array, geometry: Geometry, kernel: Arrangement
    ) -> Array:
        return conv_cpu.correlate(x, geometry, kernel.flip(w), b=b)[0]

    @staticmethod
    def gradients(xp: Any, dy: Array, y: Array, x: Array, w: Array, b: Array, **how: Any) -> Any:
        return (
            lambda: Deconvolve.on(dy, w, None, **how),
            lambda: FilterGradient.on(x, dy, **how),
            lambda: dy,
        )

    def _backward_cpu(self, context: Grads, dy: Array, **kwargs: Any) -> None:
        (_, x, w, _), (source, weight, _) = self._saved(), self._inputs
        geometry, w = self._options["geometry"], self._options["kernel"].flip(w)
        dy, dx, dw = conv_cpu.channels_last(dy), None, None
        if source is not None:
            dx, dw = conv_cpu.transpose(dy, w, geometry, None if weight is None else x)
        elif weight is not None:
            _, dw = conv_cpu.correlate(x, geometry, dy=dy)
        self._send_on_cpu(context, dx, dw, dy, **kwargs)


class Deconvolve(_Filtering):
    """Its x has the shape of the geometry's y, and its result that of the geometry's x."""

    reads, _passes = ("x", "w"), ("x", "y")

    @staticmethod
    def forward(
        xp: Any, x: Array, w: Array, b: Array, geometry: Geometry, kernel: Arrangement
    ) -> Array:
        y, _ = conv_cpu.transpose(x, kernel.flip(w), geometry)
        if b is not None:
            y += b
        return y

    @staticmethod
    def gradients(xp: Any, dy: Array, y: Array, x: Array, w: Array, b: Array, **how: Any) -> Any:
        return (
            lambda: Convolve.on(dy, w, None, **how),
            lambda: FilterGradient.on(dy, x, **how),
            lambda: dy,
        )

    def _backward_cpu(self, context: Grads, dy: Array, **kwargs: Any) -> None:
        (_, x, w, _), (source, weight, _) = self._saved(), self._inputs
        w = None if source is None else self._options["kernel"].flip(w)
        dx, dw = conv_cpu.correlate(dy, self._options["geometry"], w, None if weight is None else x)
        self._send_on_cpu(context, dx, dw, dy, **kwargs)


class FilterGradient(Op):
    """The gradient of a convolution's w, from its x and the gradient ``g`` of its result."""

    reads, dtypes = ("x", "g"), "autocast"

    @staticmethod
    def forward(xp: Any, x: Array, g: Array, geometry: Geometry, kernel: Arrangement) -> Array:
        if xp is np:
            return kernel.flip(conv_cpu.correlate(x, geometry, dy=g)[1])
        return fusion.cast(kernel.flip(_on_gpu("w", geometry, x, g)), x.dtype)

    @staticmethod
    def gradients(xp: Any, dy: Array, y: Array, x: Array, g: Array, **how: Any) -> Any:
        return (lambda: Deconvolve.on(g, dy, None, **how)), (
            lambda: Convolve.on(x, dy, None, **how)
        )


def _check_ranks(name: str, x: Shape, w: Shape, groups: Any) -> None:
    if len(x) < 3 or len(w) != len(x):
        raise ValueError(
            f"{name}: x is {x} and w is {w}; both need two leading axes and the same number of "
            "spatial axes, as in NCHW, so add a missing batch or channel axis with x[None]"
        )
    if not isinstance(groups, Integral) or int(groups) < 1 or w[0] % int(groups):
        raise ValueError(
            f"{name}: groups is {groups!r} but w is {w}; give a whole number that divides {w[0]}"
        )


def _check_channels(name: str, x: Shape, w: Shape, expected: int) -> None:
    if x[1] != expected:
        raise ValueError(
            f"{name}: x has {x[1]} channels but w expects {expected}; x is {x}, layout NCHW, and "
            f"w is {w}"
        )


@functools.lru_cache(maxsize=4096, typed=True)
def _conv_geometry(name: str, x: Shape, w: Shape, groups: int, *window: Any) -> Geometry:
    _check_ranks(name, x, w, groups)
    _check_channels(name, x, w, w[1] * groups)
    checked = Window.of(name, len(x) - 2, w[2:], *window)
    y = (x[0], w[0], *checked.output_size(name, x[2:]))
    return Geometry(x, w, y, checked.stride, checked.padding, checked.dilation, int(groups))


@functools.lru_cache(maxsize=4096, typed=True)
def _deconv_geometry(
    name: str, y: Shape, w: Shape, groups: int, size: Any, *window: Any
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


@functools.lru_cache(maxsize=1024)
def _arrangement(w: Shape, flip: bool) -> Arrangement:
    flipped = tuple(axis for axis in range(2, len(w)) if flip and w[axis] > 1)
    return Arrangement(layout.channels_last(len(w)), flipped)


def _shape(x: Any) -> Shape:
    return x.shape if hasattr(x, "shape") else np.shape(x)


def _frozen(*sizes: Any) -> list[Any]:
    return [n if type(n) in (tuple, int) or not np.iterable(n) else tuple(n) for n in sizes]


def _apply(op: Any, name: str, x: Any, w: Any, b: Any, geometry: Geometry, flip: bool) -> Node:
    if b is not None:
        channels = (geometry.y if op is Convolve else geometry.x)[1]
        shape = (1, channels) + (1,) * geometry.rank
        if _shape(b) == (channels,):
            b = reshape(b, shape)
        elif _shape(b) != shape:
            raise ValueError(f"{name}: b is {_shape(b)}; make it {shape} or {(channels,)}")
    kernel = _arrangement(geometry.w, bool(flip))
    if runtime.active and isinstance(w, Node):
        w._arrange(kernel)  # Kept the way cuDNN reads it, the kernel needs no copy in each step.
    return op.apply(x, w, b, geometry=geometry, kernel=kernel)


def conv(
    x: Any,
    w: Any,
    b: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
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
    window = _frozen(stride, padding, dilation)
    shape = _shape(x)
    name = _name("conv", len(shape))
    geometry = _conv_geometry(name, shape, _shape(w), groups, *window, cover_all)
    return _apply(Convolve, name, x, w, b, geometry, flip)


def deconv(
    x: Any,
    w: Any,
    b: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    output_size: Any = None,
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
    sizes = _frozen(output_size, stride, padding, dilation)
    shape = _shape(x)
    name = _name("deconv", len(shape))
    geometry = _deconv_geometry(name, shape, _shape(w), groups, *sizes)
    return _apply(Deconvolve, name, x, w, b, geometry, flip)


@functools.cache
def _name(op: str, ndim: int) -> str:
    return f"{op}{ndim - 2}d" if ndim > 2 else op
