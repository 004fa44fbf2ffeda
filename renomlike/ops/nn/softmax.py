"""Softmax, its logarithm and its normaliser."""

import math
from typing import Any, ClassVar

import numpy as np

from ...base.layout import Shape
from ...base.types import Array
from ...core import Op
from ...core.grads import Grads
from ...cuda.cudnn.library import accepts
from ...cuda.kernels import sums
from ...cuda.kernels.softmax import log_sums
from ...cuda.lowering import fusion
from ..math.reduce import Sum, axes_of, reduced_shape
from .pool_ops import by_cudnn


def _total(x: Array, axis: int) -> Array:
    return Sum.on(x, axes=(axis,), keepdims=True)


def _shifted(x: np.ndarray, axis: int) -> np.ndarray:
    return x - np.maximum.reduce(x, axis, keepdims=True, initial=-np.inf)


class Normalised(Op):
    """The GPU's side of softmax and log-softmax."""

    _lazy = True
    _log: ClassVar[bool]

    def __new__(cls, x: Any, axis: int = 1) -> Any:
        shape = np.shape(x)
        if not (isinstance(axis, int | np.integer) and -len(shape) <= axis < len(shape)):
            raise ValueError(
                f"{cls.__name__}: x is {shape}, which has no axis {axis!r}; the default axis is 1, "
                "so pass axis=-1 for the last"
            )
        return cls.apply(x, axis=int(axis) % len(shape))

    @classmethod
    def _oper_gpu(cls, x: Array, axis: int) -> Array:
        if accepts(x):
            y = by_cudnn(lambda handle: handle.softmax_forward(x, axis, cls._log))
            if y is not None:
                return y
        if x.size == 0:
            return fusion.copy(x)
        code = "{0} - {1} - {2}" if cls._log else "exp({0} - {1} - {2})"
        return fusion.defer(code, (x, *log_sums(x, (axis,))), x.shape, x.dtype)

    def _backward_gpu(self, context: Grads, dy: Array, **kwargs: Any) -> None:
        y = fusion.force(self._saved()[0])
        self._send(context, [self._device_gradient(y, dy, self._record.options["axis"])])

    @classmethod
    def _device_gradient(cls, y: Array, dy: Array, axis: int) -> Array:
        if accepts(y):
            dx = by_cudnn(lambda handle: handle.softmax_backward(y, dy, axis, cls._log))
            if dx is not None:
                return dx
        dy = fusion.force(dy)
        terms = dy if cls._log else fusion.defer("{0} * {1}", (dy, y), y.shape, y.dtype)
        code = "{0} - exp({1}) * {2}" if cls._log else "{1} * ({0} - {2})"
        return fusion.defer(code, (dy, y, sums.sum_axes(terms, (axis,), y.dtype)), y.shape, y.dtype)


class softmax(Normalised):
    """``exp(x) / sum(exp(x))`` over an axis: **axis 1 by default**, at any rank.

    Example:
        >>> rm.softmax(np.array([[1000, 1000]]))
        softmax([[0.5, 0.5]], dtype=float32)
    """

    reads, _log = ("y",), False

    @staticmethod
    def forward(xp: Any, x: Array, axis: int) -> Array:
        y = np.exp(_shifted(x, axis))
        y /= np.add.reduce(y, axis, keepdims=True)
        return y

    @staticmethod
    def gradients(xp: Any, dy: Array, y: Array, x: Array, axis: int) -> Any:
        return (lambda: y * (dy - _total(dy * y, axis)),)


class log_softmax(Normalised):
    """``x - logsumexp(x)`` over an axis: **axis 1 by default**. It stays finite far from the top.

    Example:
        >>> rm.log_softmax(np.array([[200, 0]]))
        log_softmax([[   0., -200.]], dtype=float32)
    """

    reads, _log = ("y",), True

    @staticmethod
    def forward(xp: Any, x: Array, axis: int) -> Array:
        y = _shifted(x, axis)
        if y.size:
            y -= np.log(np.add.reduce(np.exp(y), axis, keepdims=True))
        return y

    @staticmethod
    def gradients(xp: Any, dy: Array, y: Array, x: Array, axis: int) -> Any:
        return (lambda: dy - xp.exp(y) * _total(dy, axis),)


class logsumexp(Op):
    """``log(sum(exp(x)))`` over an axis or a tuple of axes, by default all, without overflow.

    Example:
        >>> float(rm.logsumexp(np.array([1000, 0])))
        1000.0
    """

    reads, _lazy = ("x",), True

    def __new__(cls, x: Any, axis: Any = None, keepdims: bool = False) -> Any:
        return cls.apply(x, axes=axes_of("logsumexp", x, axis), keepdims=keepdims)

    @staticmethod
    def forward(xp: Any, x: Array, axes: Shape, keepdims: bool) -> Array:
        top = np.maximum.reduce(x, axes, keepdims=True, initial=-np.inf)
        shift = np.where(np.isinf(top), 0, top)
        with np.errstate(divide="ignore", over="ignore"):  # Infinities give the right limits.
            y = shift + np.log(np.add.reduce(np.exp(x - shift), axes, keepdims=True))
        return y.reshape(reduced_shape(x.shape, axes, keepdims))

    @staticmethod
    def gradients(xp: Any, dy: Array, y: Array, x: Array, axes: Shape, keepdims: bool) -> Any:
        # exp(x - y) would lose the digits that rounding a large y drops.
        return (lambda: dy.reshape(reduced_shape(x.shape, axes)) * _softmax_over(x, axes),)

    @classmethod
    def _oper_gpu(cls, x: Array, axes: Shape, keepdims: bool) -> Array:
        shape = reduced_shape(x.shape, axes, keepdims)
        if x.size == 0:
            return fusion.full(shape, -math.inf, x.dtype)
        parts = [part.reshape(shape) for part in log_sums(x, axes)]
        return fusion.defer("{0} + {1}", parts, shape, x.dtype)


def _softmax_over(x: Array, axes: Shape) -> Array:
    """Softmax over several axes at once."""
    if len(axes) == 1:
        return softmax.on(x, axis=axes[0])
    order = axes + tuple(axis for axis in range(x.ndim) if axis not in axes)
    moved = x.transpose(order)
    folded = moved.reshape(math.prod(moved.shape[: len(axes)]), *moved.shape[len(axes) :])
    return softmax.on(folded, axis=0).reshape(moved.shape).transpose(np.argsort(order).tolist())
