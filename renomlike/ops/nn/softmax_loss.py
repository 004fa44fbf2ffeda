"""Softmax cross entropy, with target distributions or with class labels."""

from typing import Any

import numpy as np

from ...base.dtypes import FLOAT32, promote
from ...base.types import Array
from ...core import Node, Op
from ...core.grads import Grads
from ...cuda import runtime
from ...cuda.kernels import softmax as kernel
from ...cuda.lowering import fusion
from ..ids import as_ids
from ..operands import shape_of
from .loss import Loss, per_sample, reduced
from .softmax import log_softmax, softmax


class Surprise(Loss):
    """``-t * log_p * scale``, in which a class that is masked with -inf and has t = 0 adds 0."""

    reads = ("log_p", "t")

    @staticmethod
    def forward(xp: Any, log_p: Array, t: Array, scale: float) -> Array:
        return xp.where(t == 0, 0, log_p) * t * -scale

    @staticmethod
    def gradients(xp: Any, dy: Array, y: Array, log_p: Array, t: Array, scale: float) -> Any:
        return (lambda: t * dy * -scale), (lambda: log_p * dy * -scale)


def _weights(labels: Array, ignore: int | None, dtype: np.dtype) -> Array:
    """Each label's factor in the loss: 1 / N, or 0 if it is ignored."""
    xp = runtime.module_of(labels)
    counted = xp.ones(labels.shape, dtype) if ignore is None else (labels != ignore).astype(dtype)
    return counted * (labels.size // max(len(labels), 1) / xp.maximum(counted.sum(), 1))


class LabelCrossEntropy(Op):
    reads, dtypes, _lazy = ("x",), "any", True

    @staticmethod
    def gradients(
        xp: Any,
        dy: Array,
        y: Array,
        x: Array,
        labels: Array,
        smoothing: float,
        ignore: int | None,
        reduce_sum: bool,
    ) -> Any:
        # Only create_graph comes here: the two devices' own paths reuse their forward pass.
        classes = x.shape[1]
        numbers = runtime.module_of(labels).arange(classes).reshape(-1, *[1] * (x.ndim - 2))
        targets = (labels[:, None] == numbers).astype(y.dtype) * (1 - smoothing)
        error = softmax(x) - Node._adopt(targets + smoothing / classes)
        weighted = dy * Node._adopt(_weights(labels, ignore, y.dtype))
        return (lambda: error * weighted.reshape(x.shape[0], 1, *x.shape[2:]),)

    @classmethod
    def _oper_cpu(
        cls, x: Array, labels: Array, smoothing: float, ignore: int | None, reduce_sum: bool
    ) -> Any:
        classes, dtype = x.shape[1], promote(x.dtype, FLOAT32)
        rows = x if x.ndim == 2 else np.moveaxis(x, 1, -1).reshape(-1, classes)
        log_p = log_softmax.forward(np, np.ascontiguousarray(rows, dtype), 1)
        weights: Any = 1 / max(len(x), 1)
        chosen = labels.ravel()
        if ignore is not None:
            weights = _weights(labels, ignore, dtype).ravel()
            ignored = chosen == ignore
            log_p[ignored], chosen = 0, np.where(ignored, 0, chosen)
        places = np.arange(0, log_p.size, classes) + chosen
        terms = log_p.take(places)
        if smoothing:
            terms = (1 - smoothing) * terms + smoothing * log_p.mean(1)
        losses = (0 - terms) * weights
        loss = np.add.reduce(losses) if reduce_sum else losses.reshape(labels.shape)
        return loss, (log_p, places, weights)

    def _backward_cpu(self, context: Grads, dy: Array, **kwargs: Any) -> None:
        log_p, places, weights = self._record.extra
        shape, smoothing = self._record.inputs[0].shape, self._record.options["smoothing"]
        dx = np.exp(log_p)
        dx.ravel()[places] -= 1 - smoothing
        if smoothing:
            dx -= smoothing / shape[1]
        dx *= (dy.ravel() * weights)[:, None]
        if len(shape) > 2:
            dx = np.moveaxis(dx.reshape(shape[0], *shape[2:], shape[1]), -1, 1)
        self._send(context, [dx])

    @classmethod
    def _oper_gpu(
        cls, x: Array, labels: Array, smoothing: float, ignore: int | None, reduce_sum: bool
    ) -> Any:
        if labels.size == 0:
            dtype = promote(x.dtype, FLOAT32)
            return fusion.full(() if reduce_sum else labels.shape, 0, dtype)
        return kernel.cross_entropy(x, labels, smoothing, ignore, reduce_sum)

    def _backward_gpu(self, context: Grads, dy: Array, **kwargs: Any) -> None:
        x = dx = self._saved()[1]
        if x.size:
            dx = kernel.cross_entropy_gradient(
                x, dy, self._record.extra, self._record.options["smoothing"]
            )
        self._send(context, [dx])


def softmax_cross_entropy(
    lhs: Any,
    rhs: Any,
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
    smoothing = float(label_smoothing)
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
    if smoothing:
        rhs = (rhs if isinstance(rhs, Node) else Node(rhs)) * (1 - smoothing) + smoothing / shape[1]
    return reduced(Surprise.apply(log_softmax(lhs), rhs, per_sample(name, lhs, rhs)), reduce_sum)


smce = softmax_cross_entropy
