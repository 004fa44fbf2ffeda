"""Finding out what a loss is the mean of, so that batches and ranks can be weighted by it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..core import Node, modes, to_value
from ..core.interception import Interceptor, Run, intercepting
from ..cuda.gpuvalue import GPUValue
from ..ops.nn.sampling import argmax
from ..ops.nn.softmax_loss import softmax_cross_entropy
from .job import Job


class Term(NamedTuple):
    """One call of `softmax_cross_entropy` in a loss.

    Attributes:
        size: N, which it divides by, or this rank's share of what all ranks divide by.
        shrinks: Whether ``size`` has yet to shrink by the fraction of the labels that is ignored.
        labels: The labels or the one-hot targets, if they are needed.
        ignore: The ``ignore_label``.
        chosen: The class with the largest logit for each label, if accuracy is wanted.
    """

    size: float
    shrinks: bool
    labels: Any
    ignore: int | None
    chosen: Any


def _counted(labels: Any, ignore: int | None) -> float:
    """The fraction of the labels that counts."""
    values = labels.new_array() if isinstance(labels, GPUValue) else to_value(labels)
    return np.count_nonzero(values != ignore) / max(values.size, 1)


def sole(terms: list[Term]) -> Term | None:
    """The term that accuracy can be read from, if there is just one."""
    return terms[0] if len(terms) == 1 and terms[0].chosen is not None else None


def weight(terms: list[Term], rows: int) -> float:
    """How much a batch's loss counts: by its labels if it has any, and else by its rows."""
    sizes = [t.size * _counted(t.labels, t.ignore) if t.shrinks else t.size for t in terms]
    return sum(sizes) / len(sizes) if sizes else rows


class _Watcher(Interceptor):
    def __init__(self, job: Job | None, share: float, accuracy: bool, output: object) -> None:
        self._job, self._share, self._accuracy, self._output = job, share, accuracy, output
        self.terms: list[Term] = []

    def call(self, function: Callable, args: tuple, kwargs: dict[str, Any], run: Run) -> Any:
        result = run()
        if function is not softmax_cross_entropy or modes.current.interceptors[-1] is not self:
            return result  # Inside vmap, say, the arguments are not a batch's.
        given = dict(zip(("lhs", "rhs"), args, strict=False)) | kwargs
        logits, labels, ignore = given["lhs"], given["rhs"], given.get("ignore_label")
        labels = labels if isinstance(labels, np.ndarray | GPUValue) else np.asarray(labels)
        size, shrinks = float(labels.shape[0]), ignore is not None
        if shrinks and self._job is not None:
            # Gradients are averaged by rows, so each such term makes up the difference itself.
            own = size * _counted(labels, ignore) if self._share else 0.0
            size, shrinks = self._share * sum(self._job.meet("a loss with labels", own)), False
            result = result * (own / size if size else 0.0)
        # If (N, T, V) is passed on as it is and T equals V, the loss may have the wrong axis too.
        doubtful = logits is self._output and logits.ndim > 2 and len(set(logits.shape[1:])) == 1
        chosen = argmax(logits, 1) if self._accuracy and not doubtful else None
        needed = shrinks or chosen is not None
        self.terms.append(Term(size, shrinks, labels if needed else None, ignore, chosen))
        return result


def watched(
    loss_func: Callable[[Any, Any], Node],
    output: object,
    target: object,
    job: Job | None,
    share: float,
    accuracy: bool,
) -> tuple[Node, list[Term]]:
    """The loss, and the terms in it.

    Args:
        loss_func: The user's function.
        output: Its first argument.
        target: Its second.
        job: The ranks, if there are several.
        share: This rank's share of the batch's rows.
        accuracy: Whether to note the predicted classes.
    """
    watcher = _Watcher(job, share, accuracy, output)
    with intercepting(watcher):
        return loss_func(output, target), watcher.terms
