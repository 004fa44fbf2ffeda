"""Softmax, its logarithm and its normaliser."""

import math
from types import ModuleType
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from ...base.dtypes import FLOAT32, FLOAT64, promote
from ...base.layout import Shape
from ...base.types import Array, Axes, Thunks
from ...core import Op
from ...core.grads import Grads
from ...cpu import fused
from ...cuda.cudnn import Handle
from ...cuda.kernels import softmax as kernels
from ...cuda.lowering import fusion
from ...cuda.types import Value
from ...expr.graph import SHORT
from ..math.reduce import axes_of, reduced_shape, summed
from ..operands import no_slope, shape_of
from ..pointwise import Pointwise
from .cudnn_op import CudnnOp, FromCudnn

_CUDNN_TERMS = 1 << 18  # Beyond so many its sums in 32 bits are off in the fifth digit.


class AtLimit(Pointwise):
    """Logits with the same softmax, or its limit: below an infinite top they are 0 and -inf."""

    reads = ("top",)

    @staticmethod
    def forward(xp: ModuleType, x: Array, top: Array) -> Array:
        return xp.where(xp.isinf(top), xp.where(x == top, 0, xp.minimum(x, -math.inf)), x)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array, top: Array) -> Thunks:
        return (lambda: xp.where(xp.isinf(top), 0, dy)), (lambda: no_slope(xp, dy))


def shifted(x: np.ndarray, axes: Shape) -> tuple[np.ndarray, np.ndarray]:
    """Host logits and their maxima, where a row with +inf has been taken to its limit."""
    top = fused.peak(fused.itself, x, axes=axes)
    if (infinite := top == math.inf).any():
        return AtLimit.on(x, np.where(infinite, top, 0)), np.where(infinite, 0, top)
    return x, top


def weight(x: Array, top: Array) -> Array:
    return np.exp(x - top)


def _log_share(x: Array, top: Array, log_total: Array) -> Array:
    return x - top - log_total


def _unless_ignored(y: Array, dy: Array) -> Array:
    """y without the NaN of a row that is wholly masked, if nothing depends on that row."""
    if type(y) is np.ndarray and not np.isnan(y).any():
        return y
    return np.where((dy == 0) & (y != y), 0, y)


def _weighted(dy: Array, y: Array) -> Array:
    return dy * _unless_ignored(y, dy)


def _softmax_gradient(total: Array, dy: Array, y: Array) -> Array:
    return _unless_ignored(y, dy) * (dy - total)


def _log_softmax_gradient(total: Array, dy: Array, y: Array) -> Array:
    return dy - np.exp(_unless_ignored(y, total)) * total


def _below(x: Array, top: Array) -> Array:
    """x - top, or its limit if the top is +inf."""
    return np.where(x == math.inf, 0, x - top)


def _share(x: Array, total: Array) -> Array:
    return np.exp(x) * (1 / total)


def _log_of_share(x: Array, total: Array) -> Array:
    return x - np.log(total)


def _has_short_rows(x: Value, axis: int) -> bool:
    return x.shape[axis] <= SHORT and 0 not in x.shape and fusion.natural_order(x)[-1] == axis


def _pending_sum(formula: fused.Formula, axis: int, *values: Value) -> Value:
    dtype = promote(values[0].dtype, FLOAT32)
    terms = fusion.defer(formula, values, values[0].shape, dtype)
    return fusion.reduce("sum", terms, (axis,), dtype)


class Weighted(Pointwise):
    """``dy * y``, but 0 in a row that nothing depends on."""

    reads = ("a", "b")

    @staticmethod
    def forward(xp: ModuleType, a: Array, b: Array) -> Array:
        return _weighted(a, b)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, a: Array, b: Array) -> Thunks:
        return (lambda: dy * _unless_ignored(b, a)), (lambda: dy * a)


class Normalised(CudnnOp):
    """The GPU's side of softmax and log-softmax. Over short rows ours is an expression."""

    _log: ClassVar[bool]

    def __new__(cls, x: ArrayLike, axis: int = 1) -> Self:
        shape = shape_of(x)
        if not (isinstance(axis, int | np.integer) and -len(shape) <= axis < len(shape)):
            raise ValueError(
                f"{cls.__name__}: x is {shape}, which has no axis {axis!r}; the default axis is 1, "
                "so pass axis=-1 for the last"
            )
        return cls.apply(x, axis=int(axis) % len(shape))

    @classmethod
    def _cudnn_forward(cls, handle: Handle, x: Value, axis: int) -> tuple[Value, FromCudnn]:
        logits = kernels.below_infinity(x)
        if x.shape[axis] <= _CUDNN_TERMS:
            return handle.softmax_forward(logits, axis, cls._log), FromCudnn()
        y = handle.softmax_forward(fusion.cast(logits, FLOAT64), axis, cls._log)
        return fusion.force(fusion.cast(y, x.dtype)), FromCudnn()

    @classmethod
    def _cudnn_backward(
        cls, handle: Handle, dy: Value, kept: FromCudnn, y: Value, x: Value, axis: int
    ) -> list[Value]:
        y = fusion.defer(_unless_ignored, (y, dy), y.shape, y.dtype)
        return [handle.softmax_backward(y, dy, axis, cls._log)]

    @classmethod
    def _own_forward(cls, x: Value, axis: int) -> tuple[Value, None]:
        if not _has_short_rows(x, axis):
            return kernels.softmax(x, axis, cls._log), None
        dtype, wide = x.dtype, promote(x.dtype, FLOAT32)
        x = fusion.cast(fusion.cast(x, wide), dtype)  # Rounded now, as it may be stored later.
        x = fusion.defer(_below, (x, fusion.reduce("max", x, (axis,), wide)), x.shape, wide)
        total = _pending_sum(np.exp, axis, x)
        return fusion.defer(_log_of_share if cls._log else _share, (x, total), x.shape, dtype), None

    @classmethod
    def _own_backward(cls, dy: Value, kept: object, y: Value, x: Value, axis: int) -> list[Value]:
        if not _has_short_rows(y, axis):
            return [kernels.softmax_gradient(y, dy, axis, cls._log)]
        if cls._log:
            formula, total = _log_softmax_gradient, _pending_sum(np.positive, axis, dy)
        else:
            formula, total = _softmax_gradient, _pending_sum(_weighted, axis, dy, y)
        return [fusion.defer(formula, (total, dy, y), y.shape, y.dtype)]


class softmax(Normalised):
    """``exp(x) / sum(exp(x))`` over an axis: **axis 1 by default**, at any rank.

    Example:
        >>> rm.softmax(np.array([[1000, 1000]]))
        softmax([[0.5, 0.5]], dtype=float32)
    """

    reads, _log = ("y",), False

    @staticmethod
    def forward(xp: ModuleType, x: Array, axis: int) -> Array:
        y = fused.evaluate(weight, *shifted(x, (axis,)))
        if y.size:
            fused.store(y, 1 / fused.total(fused.itself, y, axes=(axis,)), np.multiply)
        return y

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array, axis: int) -> Thunks:
        total = summed(_weighted, dy, y, axes=(axis,))
        return (lambda: fused.evaluate(_softmax_gradient, total, dy, y),)


class log_softmax(Normalised):
    """``x - logsumexp(x)`` over an axis: **axis 1 by default**. It stays finite far from the top.

    Example:
        >>> rm.log_softmax(np.array([[200, 0]]))
        log_softmax([[   0., -200.]], dtype=float32)
    """

    reads, _log = ("y",), True

    @staticmethod
    def forward(xp: ModuleType, x: Array, axis: int) -> Array:
        if not x.size:
            return x.copy()
        x, top = shifted(x, (axis,))
        log_total = np.log(fused.total(weight, x, top, axes=(axis,)))
        return fused.evaluate(_log_share, x, top, log_total)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array, axis: int) -> Thunks:
        total = summed(fused.itself, dy, axes=(axis,))
        return (lambda: fused.evaluate(_log_softmax_gradient, total, dy, y),)


def _relative(x: Array, top: Array) -> Array:
    """`weight`, or its limit if the top is infinite."""
    return np.exp(np.where(x == top, 0, x - top))


def _log_of_sum(top: Array, total: Array) -> Array:
    return top + np.log(total)


def _weighted_share(dy: Array, x: Array, top: Array, total: Array) -> Array:
    return _weighted(dy, _relative(x, top) * (1 / total))


class logsumexp(Op):
    """``log(sum(exp(x)))`` over an axis or a tuple of axes, by default all, without overflow.

    Example:
        >>> float(rm.logsumexp(np.array([1000, 0])))
        1000.0
    """

    reads, _lazy = ("y", "x"), True

    def __new__(cls, x: ArrayLike, axis: Axes = None, keepdims: bool = False) -> Self:
        return cls.apply(x, axes=axes_of("logsumexp", x, axis), keepdims=keepdims)

    @staticmethod
    def forward(xp: ModuleType, x: Array, axes: Shape, keepdims: bool) -> tuple[Array, list[Array]]:
        top = fused.peak(fused.itself, x, axes=axes)
        with np.errstate(divide="ignore", invalid="ignore"):  # Infinities give the right limits.
            total = fused.total(_relative, x, top, axes=axes)
            y = _log_of_sum(top, total)
        return y.reshape(reduced_shape(x.shape, axes, keepdims)), [top, total]

    @staticmethod
    def gradients(
        xp: ModuleType, dy: Array, y: Array, x: Array, axes: Shape, keepdims: bool
    ) -> Thunks:
        # exp(x - y) would lose the digits that rounding a large y drops.
        dy, y = (each.reshape(reduced_shape(x.shape, axes)) for each in (dy, y))
        return (lambda: Weighted.on(dy, _softmax_over(AtLimit.on(x, y), axes)),)

    def _backward_cpu(self, context: Grads, dy: Array, **kwargs: object) -> None:
        x, (top, total) = self._saved()[1], self._record.extra
        with np.errstate(divide="ignore", invalid="ignore"):
            dx = fused.evaluate(_weighted_share, dy.reshape(top.shape), x, top, total)
        self._send(context, [dx])

    @classmethod
    def _oper_gpu(cls, x: Value, axes: Shape, keepdims: bool) -> tuple[Value, list[Value]]:
        shape, wide = reduced_shape(x.shape, axes, keepdims), promote(x.dtype, FLOAT32)
        if 0 in x.shape:
            return fusion.full(shape, -math.inf, x.dtype), [x, x]
        if x.dtype != wide and fusion.is_waiting(x):
            fusion.force(x)  # Rounded first, so that backward reads what forward read.
        top = fusion.reduce("max", x, axes, x.dtype)
        total = fusion.reduce("sum", fusion.defer(_relative, (x, top), x.shape, wide), axes, wide)
        y = fusion.defer(_log_of_sum, (top, total), top.shape, x.dtype)
        return fusion.reshape(y, shape), [top, total]

    def _backward_gpu(self, context: Grads, dy: Value, **kwargs: object) -> None:
        x, axes = self._saved()[1], self._record.options["axes"]
        operands = fusion.reshape(dy, reduced_shape(x.shape, axes)), x, *self._record.extra
        self._send(context, [fusion.defer(_weighted_share, operands, x.shape, x.dtype)])


def _softmax_over(x: Array, axes: Shape) -> Array:
    """Softmax over several axes at once."""
    if len(axes) == 1:
        return softmax.on(x, axis=axes[0])
    order = axes + tuple(axis for axis in range(x.ndim) if axis not in axes)
    moved = x.transpose(order)
    folded = moved.reshape(math.prod(moved.shape[: len(axes)]), *moved.shape[len(axes) :])
    return softmax.on(folded, axis=0).reshape(moved.shape).transpose(np.argsort(order).tolist())
