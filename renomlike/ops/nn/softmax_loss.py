"""Softmax cross entropy, with target distributions or with class labels."""

import functools
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...base.dtypes import FLOAT32, promote
from ...base.layout import Shape
from ...base.types import Array, Thunks
from ...core import Node, Op
from ...core.grads import Grads
from ...core.interception import interceptable
from ...cpu import fused
from ...cuda import runtime
from ...cuda.kernels import softmax as kernel
from ...cuda.lowering import fusion
from ...cuda.types import Value
from ..ids import as_ids
from ..math.arithmetic import as_node, times
from ..operands import beside, number, shape_of
from .loss import Loss, complain_of_one_class, per_sample, reduced
from .softmax import log_softmax, shifted, softmax, weight


class Surprise(Loss):
    """``-t * log_p * scale``, in which a class that is masked with -inf and has t = 0 adds 0."""

    reads = ("log_p", "t")

    @staticmethod
    def forward(xp: ModuleType, log_p: Array, t: Array, scale: float) -> Array:
        return xp.where(t == 0, 0, log_p) * t * -scale

    @staticmethod
    def gradients(
        xp: ModuleType, dy: Array, y: Array, log_p: Array, t: Array, scale: float
    ) -> Thunks:
        return (lambda: t * dy * -scale), (lambda: log_p * dy * -scale)


def _weights(labels: Array, ignore: int | None, dtype: np.dtype) -> Array:
    """Each label's factor in the loss: 1 / N, or 0 if it is ignored."""
    xp = runtime.module_of(labels)
    counted = xp.ones(labels.shape, dtype) if ignore is None else (labels != ignore).astype(dtype)
    return counted * (labels.size // max(len(labels), 1) / xp.maximum(counted.sum(), 1))


@functools.lru_cache(maxsize=64)
def _positions(shape: Shape) -> tuple[np.ndarray, ...]:
    return np.indices(shape, sparse=True)


def _hidden(ignored: Array, x: Array) -> Array:
    return fused.masked(~ignored, x)


def _less(factor: Array, x: Array, offset: Array) -> Array:
    return factor * x - offset


class LabelCrossEntropy(Op):
    reads, dtypes, _lazy = ("x",), "any", True

    @staticmethod
    def gradients(
        xp: ModuleType,
        dy: Array,
        y: Array,
        x: Array,
        labels: Array,
        smoothing: float,
        ignore: int | None,
        reduce_sum: bool,
    ) -> Thunks:
        # Only create_graph comes here: the two devices' own paths reuse their forward pass.
        classes = x.shape[1]
        numbers = runtime.module_of(labels).arange(classes).reshape(-1, *[1] * (x.ndim - 2))
        targets = (labels[:, None] == numbers).astype(y.dtype) * (1 - smoothing)
        weights = Node._adopt(_weights(labels, ignore, y.dtype))
        x = x if ignore is None else np.where(weights[:, None], x, 0)
        error = softmax(x) - Node._adopt(targets + smoothing / classes)
        return (lambda: error * (dy * weights)[:, None],)

    @classmethod
    def _oper_cpu(
        cls, x: Array, labels: Array, smoothing: float, ignore: int | None, reduce_sum: bool
    ) -> Any:
        x, chosen = fused.widened(x), labels
        weights: Array | float = 1 / max(len(x), 1)
        if ignore is not None:
            weights, ignored = _weights(labels, ignore, x.dtype), labels == ignore
            if ignored.any():  # Whatever those rows hold, NaN too, has to leave no trace.
                x, chosen = fused.evaluate(_hidden, ignored[:, None], x), labels * ~ignored
        x, top = shifted(x, (1,))
        shares = fused.evaluate(weight, x, top)
        totals = fused.total(fused.itself, shares, axes=(1,))
        samples, *others = _positions(labels.shape)
        places = samples, chosen, *others
        behind = top[:, 0] - x[places]
        if smoothing:
            usual = fused.total(np.subtract, top, x, axes=(1,), factor=1 / x.shape[1])
            behind = times(np, 1 - smoothing, behind) + smoothing * usual[:, 0]
        losses = (behind + np.log(totals[:, 0])) * weights
        kept = shares, totals, places, weights
        return np.add.reduce(losses, None) if reduce_sum else losses, kept

    def _backward_cpu(self, context: Grads, dy: Array, **kwargs: object) -> None:
        shares, totals, places, weights = self._record.extra
        smoothing, scale = self._record.options["smoothing"], dy * weights
        by_row = scale[:, None] if scale.ndim else scale
        if smoothing:
            even = by_row * (smoothing / shares.shape[1])
            dx = fused.evaluate(_less, by_row / totals, shares, even)
        else:
            dx = fused.evaluate(np.multiply, by_row / totals, shares)
        dx[places] -= scale * (1 - smoothing)
        self._send(context, [dx])

    @classmethod
    def _oper_gpu(
        cls, x: Value, labels: Value, smoothing: float, ignore: int | None, reduce_sum: bool
    ) -> Any:
        if labels.size == 0:
            dtype = promote(x.dtype, FLOAT32)
            return fusion.full(() if reduce_sum else labels.shape, 0, dtype)
        return kernel.cross_entropy(x, labels, smoothing, ignore, reduce_sum)

    def _backward_gpu(self, context: Grads, dy: Value, **kwargs: object) -> None:
        x = dx = self._saved()[1]
        if x.size:
            dx = kernel.cross_entropy_gradient(
                x, dy, self._record.extra, self._record.options["smoothing"]
            )
        self._send(context, [dx])


@interceptable
def softmax_cross_entropy(
    lhs: ArrayLike,
    rhs: ArrayLike,
    reduce_sum: bool = True,
    *,
    label_smoothing: float = 0.0,
    ignore_label: int | None = None,
) -> Node:
    """``-sum(t log softmax(x)) / N``, with the classes on axis 1. Also ``smce``.

    Args:
        lhs: The logits x, (N, classes, ...).
        rhs: Targets t of the same shape, such as one-hot rows; or class labels, (N, ...), which
            is faster.
        reduce_sum: False returns each term instead of the sum, in the shape of ``rhs``.
        label_smoothing: ε, which turns t into ``(1 - ε) t + ε / classes``.
        ignore_label: A label, such as that of padding, that adds no loss and takes no gradient.
            N shrinks by the fraction ignored, so (N,) labels give the mean over the others.

    Example:
        >>> float(rm.softmax_cross_entropy(np.array([[200, 0]]), np.array([[0, 1]])))
        200.0
        >>> float(rm.softmax_cross_entropy(np.array([[200, 0], [1, 2]]), [1, -1], ignore_label=-1))
        200.0
    """
    name, shape, given = "softmax_cross_entropy", shape_of(lhs), shape_of(rhs)
    if len(shape) < 2 or shape[1] == 0:
        raise ValueError(f"{name}: the logits are {shape} but must be (N, classes, ...); reshape")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"{name}: label_smoothing must be from 0 to 1, not {label_smoothing!r}")
    if not isinstance(ignore_label, int | np.integer | None):
        raise TypeError(f"{name}: ignore_label must be one int or None, not {ignore_label!r}")
    if shape[1] == 1:
        complain_of_one_class(name)
    smoothing = number(f"{name}: label_smoothing", label_smoothing)
    if given == shape[:1] + shape[2:]:
        labels = as_ids(name, rhs, shape[1], ignore=ignore_label)
        return LabelCrossEntropy.apply(
            lhs, labels=labels, smoothing=smoothing, ignore=ignore_label, reduce_sum=reduce_sum
        )
    if given != shape:
        raise ValueError(
            f"{name}: the logits are {shape} but the target is {given}; give one-hot targets "
            f"{shape} or labels {shape[:1] + shape[2:]}. The classes are on axis 1"
        )
    if ignore_label is not None:
        raise ValueError(
            f"{name}: ignore_label needs labels, but the target is {given}; pass its argmax(1), "
            "or set the rows to be ignored to 0"
        )
    lhs = beside(lhs, rhs)
    if smoothing:
        rhs = as_node(rhs, lhs) * (1 - smoothing) + smoothing / shape[1]
    return reduced(Surprise.apply(log_softmax(lhs), rhs, per_sample(name, lhs, rhs)), reduce_sum)


smce = softmax_cross_entropy
