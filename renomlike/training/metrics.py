"""The scores beside the loss."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..base.warnings import warn
from ..core import to_value

Metric = Callable[[Any, Any], Any]


def hits(chosen: np.ndarray, labels: np.ndarray, ignore: int | None, axis: int = 1) -> tuple:
    """How many labels were chosen, and how many count. They may be one-hot along an axis."""
    if labels.ndim > chosen.ndim:
        labels = np.where(labels.any(axis), labels.argmax(axis), -1)  # A row of zeros is ignored.
    counted = (labels >= 0) & (labels != ignore)
    return int(np.sum(counted & (chosen == labels))), int(np.sum(counted))


def _fits(output: np.ndarray, target: np.ndarray, axis: int) -> bool:
    """Whether the target can be one for classes on this axis of the output."""
    before, after = output.shape[:axis], output.shape[axis + 1 :]
    if target.shape == output.shape:
        sums = target.sum(axis)
        return output.ndim == 2 or bool(np.all((abs(sums - 1) < 0.01) | (sums == 0)))
    return target.shape in ((*before, *after), (*before, 1, *after))


class Accuracy:
    """The accuracy when no single `softmax_cross_entropy` says where the classes are.

    A label that is no class can only be one that the loss ignores, so it does not count.
    """

    def __call__(self, output: Any, target: Any, ignore: int | None = None) -> tuple[int, int]:
        if not (isinstance(output, np.ndarray) and isinstance(target, np.ndarray)):
            raise TypeError(
                f"accuracy: the output is a {type(output).__name__} and the target a "
                f"{type(target).__name__}, not one array each; pass a metric function of your own"
            )
        axes = [axis for axis in {1, output.ndim - 1} if 0 < axis < output.ndim]
        axes = [axis for axis in axes if _fits(output, target, axis)]
        if output.ndim == 1 or (axes and all(output.shape[axis] == 1 for axis in axes)):
            raise ValueError(
                f"accuracy: the output is {output.shape}, which could be a logit or a probability; "
                'pass metrics={"accuracy": lambda y, t: np.mean((y > threshold) == t)}'
            )
        axes = [axis for axis in axes if output.shape[axis] > 1]
        advice = 'pass a metric such as {"accuracy": lambda y, t: np.mean(y.argmax(-1) == t)}'
        if not axes and output.shape != target.shape:
            raise ValueError(
                f"accuracy: the output is {output.shape} but the target is {target.shape}, which "
                f"fits classes neither on axis 1 nor on the last; {advice}"
            )
        if len(axes) > 1:
            warn(
                f"accuracy: it takes the classes of {output.shape} to lie on axis 1, but the "
                f"target also fits the last axis; if they lie there, {advice}"
            )
        axis = min(axes, default=1)
        if target.shape == output.shape and ((target == 1).sum(axis) > 1).any():
            warn(
                "accuracy: it counts one class for each sample, but the target marks several; pass "
                'a metric such as {"accuracy": lambda y, t: np.mean((y > threshold) == t)}'
            )
        chosen = output.argmax(axis)
        if target.shape != output.shape:
            target = np.where(target < output.shape[axis], target, -np.ones((), int))
            target = target.reshape(chosen.shape)
        return hits(chosen, target, ignore, axis)


def total_and_count(name: str, score: Any, rows: int) -> tuple[float, float]:
    """What a metric gave for a batch, as its part of a sum and its weight."""
    is_pair = isinstance(score, tuple) and len(score) == 2
    parts = score if is_pair else (score, rows)
    if any(part is None or np.size(part) != 1 for part in parts):
        got = "None" if score is None else f"a {type(score).__name__} of several values"
        raise ValueError(
            f"Trainer: the metric {name!r} gave {got}; return one number, the mean, or a pair "
            "(total, count)"
        )
    value, count = (float(np.asarray(to_value(part)).item()) for part in parts)
    return value if is_pair else value * count, count


def as_metrics(metrics: Any) -> dict[str, Metric]:
    if not isinstance(metrics, Mapping):
        listed = metrics if isinstance(metrics, list | tuple) else [metrics] if metrics else []
        metrics = {str(getattr(each, "__name__", each)): each for each in listed}
        if len(metrics) < len(listed):
            raise ValueError(f"Trainer: metrics share a name in {listed}; name them in a dict")
    found = {name: Accuracy() if each == "accuracy" else each for name, each in metrics.items()}
    if "loss" in found or not all(map(callable, found.values())):
        raise ValueError(
            'Trainer: each metric must be "accuracy" or a function of (output, target) not named '
            f"loss, but got {metrics}"
        )
    return found
