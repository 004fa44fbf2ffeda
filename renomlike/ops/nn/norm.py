"""Normalising each sample by its own statistics."""

import math
from collections.abc import Callable
from numbers import Integral, Real
from types import ModuleType
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from ...base.dtypes import FLOAT32
from ...base.layout import Shape
from ...base.types import Array, Shaped, Thunks
from ...core import Node, Op, dispatch, modes
from ...core.grads import Grads
from ...cuda import runtime
from ...cuda.kernels import group_norm
from ...cuda.kernels import layer_norm as kernels
from ...cuda.types import Value
from ..array.shape import Cast
from ..math.arithmetic import as_node
from ..math.elementwise import Length
from ..math.reduce import Sum, widened
from ..operands import shape_of
from .moments import Moments, affine, average

RENOM_EPSILON = 1e-5
"""What LayerNormalize and L2Norm add to their divisors, outside the root."""


def checked_epsilon(name: str, epsilon: float) -> float:
    if type(epsilon) is not float and isinstance(epsilon, Real | np.ndarray):
        if dispatch.would_lose_gradient(epsilon):
            raise TypeError(f"{name}: epsilon has history but takes no gradient; pass a float")
        epsilon = float(epsilon)
    if type(epsilon) is not float or not 0 <= epsilon < math.inf:
        raise ValueError(f"{name}: epsilon must be a finite number from 0, not {epsilon!r}")
    return epsilon


class Normalization(Op):
    """An op whose first input may stay in 16 bits on the GPU, while its weights have 32 or 64."""

    _lazy = True

    @classmethod
    def _cast(cls, x: Node, position: int, dtype: np.dtype, on_gpu: bool) -> Value:
        if on_gpu and not position and dtype == FLOAT32:
            return x._lend(x._device_value())
        return super()._cast(x, position, dtype, on_gpu)


def _result_type(x: Shaped) -> np.dtype:
    low = modes.autocast_dtype()
    return x.dtype if low is None or x.dtype.itemsize == 8 else low


class Standardization(Normalization):
    """Normalising x by its own moments, with the inputs x, w and b."""

    reads = ("x", "w")
    _moments: ClassVar[Callable[..., Moments]]

    @classmethod
    def forward(cls, xp: ModuleType, x: Array, w: Array, b: Array, **options: object) -> Array:
        return cls._moments(x, w, **options).normalized(x, w, b)

    @classmethod
    def gradients(
        cls, xp: ModuleType, dy: Array, y: Array, x: Array, w: Array, b: Array, **options: object
    ) -> Thunks:
        return cls._moments(x, w, **options).gradients(dy, x, w)

    @classmethod
    def _oper_cpu(cls, x: Array, w: Array, b: Array, **options: object) -> tuple[Array, Moments]:
        moments = cls._moments(x, w, **options)
        return moments.normalized(x, w, b), moments

    def _backward_cpu(self, context: Grads, dy: Array, **kwargs: object) -> None:
        _, x, w, _ = self._saved()
        self._send(context, self._record.extra.gradients(dy, x, w))


class GroupNorm(Standardization):
    """Over the pixels and the channels of each group. w and b are (1, C, 1, ...) or None."""

    @staticmethod
    def _moments(x: Array, w: Array | None, groups: int, epsilon: float) -> Moments:
        return Moments(x, tuple(range(2, x.ndim)), epsilon, groups=groups)

    @classmethod
    def _oper_gpu(cls, x: Value, w: Value, b: Value, groups: int, epsilon: float) -> Any:
        return group_norm.forward(x, w, b, groups, epsilon)

    def _backward_gpu(self, context: Grads, dy: Value, **kwargs: object) -> None:
        x, groups = self._saved()[1], self._record.options["groups"]
        self._send(context, group_norm.backward(dy, x, self._record.extra, groups))


class RowNorm(Standardization):
    """Layer norm over the last axis or, without ``centre``, RMS norm."""

    @staticmethod
    def _moments(x: Array, w: Array | None, epsilon: float, centre: bool) -> Moments:
        return Moments(x, (x.ndim - 1,), epsilon, centre)

    @classmethod
    def _cast(cls, x: Node, position: int, dtype: np.dtype, on_gpu: bool) -> Value:
        return super()._cast(x, 0, dtype, on_gpu)  # The kernels read 16-bit weights too.

    @classmethod
    def _oper_gpu(cls, x: Value, w: Value, b: Value, epsilon: float, centre: bool) -> Any:
        return kernels.forward(x, w, b, epsilon, centre, _result_type(x))

    def _backward_gpu(self, context: Grads, dy: Value, **kwargs: object) -> None:
        _, x, w, _ = self._saved()
        source, *weights = context._wanted(self)
        # The gradient that came down a residual connection is added in the same pass.
        earlier, key = None, id(source)
        if runtime.on_device(context._sums.get(key)) and not source._has_own_update:
            earlier, context._sums[key] = context._sums[key], None
        wanted = any(weight is not None for weight in weights)
        gradients = kernels.backward(
            dy, x, w, self._record.extra, self._record.options["centre"], earlier, wanted
        )
        self._send(context, gradients)


def _row_norm(name: str, x: Any, w: Any, b: Any, epsilon: float, centre: bool) -> Node:
    shape, epsilon = shape_of(x), checked_epsilon(name, epsilon)
    if not shape:
        raise ValueError(f"{name}: x has shape () but needs an axis to normalise; reshape it")
    for label, weight in ("w", w), ("b", b):
        if weight is not None and shape_of(weight) != shape[-1:]:
            raise ValueError(
                f"{name}: x is {shape} but {label} is {shape_of(weight)}; give one value for each "
                f"position on the last axis, {shape[-1:]}"
            )
    if not runtime.active or (0 not in shape and shape[-1] <= kernels.WIDEST):
        return RowNorm.apply(x, w, b, epsilon=epsilon, centre=centre)
    x = as_node(x, w)
    y = RowNorm.forward(np, widened(x), w, b, epsilon=epsilon, centre=centre)
    return _narrowed(y, _result_type(x))


def _narrowed(y: Any, dtype: np.dtype) -> Node:
    """y in the 16-bit type that came in, if one did."""
    return Cast.apply(y, dtype=dtype) if dtype.itemsize == 2 and y.dtype == FLOAT32 else y


def layer_norm(
    x: ArrayLike, w: ArrayLike | None = None, b: ArrayLike | None = None, epsilon: float = 1e-5
) -> Node:
    """``w * (x - mean) / sqrt(var + epsilon) + b`` over the last axis, with the biased variance.

    x is (..., D); w and b are (D,) or None. Under `autocast` the result has the 16-bit type.

    Example:
        >>> rm.layer_norm(np.array([[1, 3], [0, 8]]), epsilon=0).as_ndarray()
        array([[-1.,  1.],
               [-1.,  1.]], dtype=float32)
    """
    return _row_norm("layer_norm", x, w, b, epsilon, True)


def rms_norm(x: ArrayLike, w: ArrayLike | None = None, epsilon: float = 1e-5) -> Node:
    """``w * x / sqrt(mean(x**2) + epsilon)`` over the last axis.

    x is (..., D); w is (D,) or None. Under `autocast` the result has the 16-bit type.

    Example:
        >>> rm.rms_norm(np.array([-2, 2]), epsilon=0).as_ndarray()
        array([-1.,  1.], dtype=float32)
    """
    return _row_norm("rms_norm", x, w, None, epsilon, False)


def layer_normalize(x: Any, gain: Any, bias: Any) -> Node:
    """The maths of `LayerNormalize`."""
    x = as_node(x, gain)
    axes = tuple(range(1, x.ndim))
    centred = x - average(x, axes)
    deviation = Length.apply(average(centred * centred, axes))
    return _narrowed(affine(centred / (deviation + RENOM_EPSILON), gain, bias), x.dtype)


def _check_channels(name: str, shape: Shape, leading: Shape, **weights: ArrayLike) -> None:
    if len(shape) < 2:
        raise ValueError(f"{name}: x is {shape} but must be (N, C, ...); add the missing axes")
    wanted = (*leading, shape[1], *[1] * (len(shape) - 2))
    for label, weight in weights.items():
        if weight is not None and shape_of(weight) != wanted:
            raise ValueError(
                f"{name}: x is {shape} but {label} is {shape_of(weight)}; give one value per "
                f"channel, as {wanted}"
            )


def group_normalize(x: Any, w: Any, b: Any, g: int = 32, eps: float = 1e-5) -> Node:
    """``w * (x - mean) / sqrt(var + eps) + b``, over each sample's groups of channels.

    x is (N, C, ...), and w and b are (1, C, 1, ...) or None. The channels form ``min(g, C)``
    consecutive groups of equal size. The variance is the biased one.

    Example:
        >>> x = np.arange(4).reshape(1, 4, 1, 1)
        >>> rm.group_normalize(x, None, None, 2, 0).as_ndarray().ravel()
        array([-1.,  1., -1.,  1.], dtype=float32)
    """
    name, x = "group_normalize", as_node(x, w, b)
    _check_channels(name, x.shape, (1,), w=w, b=b)
    channels = x.shape[1]
    groups = min(g, channels or 1) if isinstance(g, Integral) else 0
    if groups < 1 or channels % groups:
        raise ValueError(
            f"{name}: cannot split {channels} channels into {g!r} equal groups; x is {x.shape}, "
            "so choose a number that divides its axis 1"
        )
    options = {"groups": int(groups), "epsilon": checked_epsilon(name, eps)}
    if runtime.active and not x.size:
        return _narrowed(GroupNorm.forward(np, widened(x), w, b, **options), x.dtype)
    return _narrowed(GroupNorm.apply(x, w, b, **options), x.dtype)


def l2_norm(x: Any, w: Any) -> Node:
    """``w * x / (norm + 1e-5)``, with the Euclidean norm over the channels at each position.

    x is (N, C, H, W) and w is (C, 1, 1); other spatial ranks work likewise.

    Example:
        >>> x = np.array([3, 4]).reshape(1, 2, 1, 1)
        >>> rm.l2_norm(x, np.ones((2, 1, 1))).as_ndarray().ravel().round(3)
        array([0.6, 0.8], dtype=float32)
    """
    x = as_node(x, w)
    _check_channels("l2_norm", x.shape, (1,) * (np.ndim(w) == x.ndim), w=w)
    wide = widened(x)
    norm = Length.apply(Sum.apply(wide * wide, axes=(1,), keepdims=True))
    return _narrowed(affine(wide / (norm + RENOM_EPSILON), w, None), x.dtype)
