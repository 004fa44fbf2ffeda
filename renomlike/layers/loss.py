"""The losses as objects, for `Trainer`."""

from typing import Any

from numpy.typing import ArrayLike

from ..core import Node
from ..ops.nn import loss
from ..ops.nn.softmax_loss import softmax_cross_entropy
from .arguments import Settings


class MeanSquaredError(Settings):
    """`mean_squared_error` as an object.

    Example:
        >>> float(rm.MeanSquaredError()(np.array([[3]]), np.array([[1]])))
        2.0
    """

    def __call__(self, lhs: ArrayLike, rhs: ArrayLike, reduce_sum: bool = True) -> Node:
        return loss.mean_squared_error(lhs, rhs, reduce_sum)


class SigmoidCrossEntropy(Settings):
    """`sigmoid_cross_entropy` as an object.

    Example:
        >>> float(rm.SigmoidCrossEntropy()(np.array([[200]]), np.array([[0]])))
        200.0
    """

    def __call__(self, lhs: ArrayLike, rhs: ArrayLike, reduce_sum: bool = True) -> Node:
        return loss.sigmoid_cross_entropy(lhs, rhs, reduce_sum)


class CrossEntropy(Settings):
    """`cross_entropy` as an object.

    Example:
        >>> float(rm.CrossEntropy()(np.array([[0.5]]), np.array([[0]])))
        0.0
    """

    def __call__(self, lhs: ArrayLike, rhs: ArrayLike, reduce_sum: bool = True) -> Node:
        return loss.cross_entropy(lhs, rhs, reduce_sum)


class SoftmaxCrossEntropy(Settings):
    """`softmax_cross_entropy` as an object.

    Example:
        >>> float(rm.SoftmaxCrossEntropy()(np.array([[200, 0]]), np.array([1])))
        200.0
    """

    def __init__(self, *, label_smoothing: float = 0.0, ignore_label: int | None = None) -> None:
        self._label_smoothing = label_smoothing
        self._ignore_label = ignore_label

    def __call__(self, lhs: ArrayLike, rhs: ArrayLike, reduce_sum: bool = True) -> Node:
        return softmax_cross_entropy(
            lhs,
            rhs,
            reduce_sum,
            label_smoothing=self._label_smoothing,
            ignore_label=self._ignore_label,
        )


class ClippedMeanSquaredError(Settings):
    """`clipped_mean_squared_error` as an object.

    Example:
        >>> float(rm.ClippedMeanSquaredError()(np.array([[3]]), np.array([[1]])))
        2.0
    """

    def __init__(self, clip: Any = 1.0, reduce_sum: bool = True) -> None:
        self._clip = clip
        self._reduce_sum = reduce_sum

    def __call__(self, lhs: ArrayLike, rhs: ArrayLike) -> Node:
        return loss.clipped_mean_squared_error(lhs, rhs, self._clip, self._reduce_sum)


class SmoothedL1(Settings):
    """`smoothed_l1` as an object.

    Example:
        >>> float(rm.SmoothedL1()(np.array([[3]]), np.array([[1]])))
        1.5
    """

    def __init__(self, delta: float = 1.0, reduce_sum: bool = True) -> None:
        self._delta = delta
        self._reduce_sum = reduce_sum

    def __call__(self, lhs: ArrayLike, rhs: ArrayLike) -> Node:
        return loss.smoothed_l1(lhs, rhs, self._delta, self._reduce_sum)
