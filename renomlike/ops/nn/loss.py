"""Losses that compare a prediction with a target of the same shape, element by element.

Each element's formula stays pending on the GPU, so that it is computed inside the sum's kernel.
"""

from types import ModuleType
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from ...base.layout import row_major
from ...base.types import Array, Thunks
from ...core import Node, complain
from ..math.arithmetic import inside, times
from ..math.reduce import Sum
from ..operands import number, shape_of
from ..pointwise import Pointwise
from .activation import sigmoid
from .softmax import softmax

_TINY = 1e-8


def per_sample(name: str, lhs: ArrayLike, rhs: ArrayLike) -> float:
    """1 / N, once the shapes are known to be equal: broadcasting them would hide a mistake."""
    shape, other = shape_of(lhs), shape_of(rhs)
    if shape != other:
        raise ValueError(
            f"{name}: the prediction is {shape} but the target is {other}; reshape one so that "
            "they are equal"
        )
    return 1 / max(shape[0], 1) if shape else 1.0


def reduced(elements: Node, reduce_sum: bool) -> Node:
    if not reduce_sum:
        return elements
    return Sum.apply(elements, axes=row_major(elements.ndim), keepdims=False)


class Loss(Pointwise):
    """Losses are computed in at least 32 bits."""

    dtypes: ClassVar[Any] = "promote"


class SquaredError(Loss):
    reads = ("x", "t")

    @staticmethod
    def forward(xp: ModuleType, x: Array, t: Array, scale: float) -> Array:
        return xp.square(x - t) * (scale / 2)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array, t: Array, scale: float) -> Thunks:
        dx = (x - t) * dy * scale
        return (lambda: dx), (lambda: -dx)


class ClippedSquaredError(Loss):
    reads = ("x", "t")

    @staticmethod
    def forward(xp: ModuleType, x: Array, t: Array, scale: float, low: float, high: float) -> Array:
        return SquaredError.forward(xp, x, t, scale)

    @staticmethod
    def gradients(
        xp: ModuleType,
        dy: Array,
        y: Array,
        x: Array,
        t: Array,
        scale: float,
        low: float,
        high: float,
    ) -> Thunks:
        dx = xp.clip((x - t) * dy, low, high) * scale
        return (lambda: dx), (lambda: -dx)


class Huber(Loss):
    reads = ("x", "t")

    @staticmethod
    def forward(xp: ModuleType, x: Array, t: Array, scale: float, delta: float) -> Array:
        distance = abs(x - t)
        near = xp.minimum(distance, delta)
        return near * (distance - near / 2) * scale

    @staticmethod
    def gradients(
        xp: ModuleType, dy: Array, y: Array, x: Array, t: Array, scale: float, delta: float
    ) -> Thunks:
        dx = xp.clip(x - t, -delta, delta) * dy * scale
        return (lambda: dx), (lambda: -dx)


class LogisticLoss(Loss):
    reads = ("x", "t")

    @staticmethod
    def forward(xp: ModuleType, x: Array, t: Array, scale: float) -> Array:
        # softplus(x) - t x, with the large terms cancelled before they are formed.
        return (times(xp, (x > 0) - t, x) + xp.log1p(xp.exp(-abs(x)))) * scale

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array, t: Array, scale: float) -> Thunks:
        return (lambda: (inside(sigmoid, xp, x) - t) * dy * scale), (lambda: x * dy * -scale)


class LogLoss(Loss):
    reads = ("x", "t")

    @staticmethod
    def forward(xp: ModuleType, x: Array, t: Array) -> Array:
        return -t * xp.log(xp.where(t == 0, 1, x) + _TINY)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array, t: Array) -> Thunks:
        hidden = (t == 0) & (x != x)
        return (lambda: -dy * t / xp.where(hidden, 1, x + _TINY)), (lambda: -dy * xp.log(x + _TINY))


def mean_squared_error(lhs: ArrayLike, rhs: ArrayLike, reduce_sum: bool = True) -> Node:
    """``sum((lhs - rhs)²) / (2 N)``, where N is the batch size. **Note the 2.** Also ``mse``.

    Args:
        lhs: The prediction, (N, ...).
        rhs: The target, of the same shape.
        reduce_sum: False returns each element's share instead of the sum.

    Example:
        >>> float(rm.mean_squared_error(np.array([[1], [5]]), np.array([[1], [1]])))
        4.0
    """
    scale = per_sample("mean_squared_error", lhs, rhs)
    return reduced(SquaredError.apply(lhs, rhs, scale), reduce_sum)


def clipped_mean_squared_error(
    lhs: ArrayLike, rhs: ArrayLike, clip: Any = 1, reduce_sum: bool = True
) -> Node:
    """`mean_squared_error`, but with the gradient ``clip((lhs - rhs) dy) / N``. Also ``cmse``.

    Args:
        lhs: The prediction, (N, ...).
        rhs: The target, of the same shape.
        clip: ``(low, high)``, or c for ``(-c, c)``.
        reduce_sum: False returns each element's share instead of the sum.

    Example:
        >>> x = rm.Variable([[5.0]])
        >>> rm.clipped_mean_squared_error(x, np.zeros((1, 1))).grad().get(x)
        array([[1.]], dtype=float32)
    """
    name = "clipped_mean_squared_error"
    given = clip if np.ndim(clip) else (-clip, clip)
    bounds = [number(f"{name}: clip", bound) for bound in given]
    if len(bounds) != 2 or not bounds[0] <= bounds[1]:
        raise ValueError(f"{name}: clip must be a number from 0 or (low, high), not {clip!r}")
    elements = ClippedSquaredError.apply(lhs, rhs, per_sample(name, lhs, rhs), *bounds)
    return reduced(elements, reduce_sum)


def smoothed_l1(
    lhs: ArrayLike, rhs: ArrayLike, delta: float = 1.0, reduce_sum: bool = True
) -> Node:
    """Huber's loss: the sum of ``d² / 2`` if ``d < delta``, else ``delta (d - delta / 2)``, over N.

    d is ``abs(lhs - rhs)``. The other arguments are those of `mean_squared_error`.

    Example:
        >>> float(rm.smoothed_l1(np.array([[3]]), np.array([[0]])))
        2.5
    """
    if not delta >= 0:
        raise ValueError(f"smoothed_l1: delta must be a number from 0, not {delta!r}")
    scale = per_sample("smoothed_l1", lhs, rhs)
    return reduced(Huber.apply(lhs, rhs, scale, number("smoothed_l1: delta", delta)), reduce_sum)


def sigmoid_cross_entropy(lhs: ArrayLike, rhs: ArrayLike, reduce_sum: bool = True) -> Node:
    """``-sum(t log σ(x) + (1 - t) log(1 - σ(x))) / N``, for logits x and targets t. Also ``sgce``.

    The arguments are those of `mean_squared_error`.

    Example:
        >>> float(rm.sigmoid_cross_entropy(np.array([[200]]), np.array([[0]])))
        200.0
    """
    scale = per_sample("sigmoid_cross_entropy", lhs, rhs)
    return reduced(LogisticLoss.apply(lhs, rhs, scale), reduce_sum)


def complain_of_one_class(name: str) -> None:
    complain(
        f"{name}: axis 1 holds one class, so the loss and its gradient are always 0; for two "
        "classes give two logits, or use sigmoid_cross_entropy"
    )


def cross_entropy(lhs: ArrayLike, rhs: ArrayLike, reduce_sum: bool = True) -> Node:
    """``-sum(t log(x + 1e-8))``, for probabilities x and targets t. **It is not divided by N.**

    The arguments are those of `mean_squared_error`. For logits use `softmax_cross_entropy`.

    Example:
        >>> round(float(rm.cross_entropy(np.array([[0.5, 0.5]]), np.array([[0, 1]]))), 4)
        0.6931
    """
    per_sample("cross_entropy", lhs, rhs)
    if isinstance(lhs, softmax) and lhs.shape[1:] == (1,) and lhs._record.options.get("axis") == 1:
        complain_of_one_class("cross_entropy")
    return reduced(LogLoss.apply(lhs, rhs), reduce_sum)


mse = mean_squared_error
cmse = clipped_mean_squared_error
sgce = sigmoid_cross_entropy
