"""Averaging losses and metrics over an epoch, without waiting for the GPU at each step."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..base import trees
from ..base.warnings import warn
from ..core import Node, to_value
from ..cuda import runtime
from ..cuda.gpuvalue import GPUValue
from ..cuda.runtime.prefetch import Download

Metric = Callable[[Any, Any], Any]
_MOST_BEHIND = 8  # Steps. It bounds the pinned memory, and how late a bad loss is noticed.


def _may_be_classes_last(output: np.ndarray, target: np.ndarray) -> bool:
    if target.shape == output.shape:
        return np.allclose(target.sum(-1), 1) and not np.allclose(target.sum(1), 1)
    return target.shape == output.shape[:-1] == (len(output), *output.shape[2:])


class Accuracy:
    """How many labels were predicted, and how many count. Classes lie on axis 1.

    A label that is no class can only be one that the loss ignores, so it does not count.
    """

    def __init__(self, ignore: int | None) -> None:
        self._ignore = ignore

    def __call__(self, output: np.ndarray, target: np.ndarray) -> tuple[int, int]:
        if not isinstance(output, np.ndarray):
            raise TypeError(
                f"accuracy: the output is a {type(output).__name__}, not one array; pass a metric "
                "function of your own"
            )
        if output.ndim == 1 or output.shape[1] == 1:
            raise ValueError(
                f"accuracy: the output is {output.shape}, which could be a logit or a probability; "
                'pass metrics={"accuracy": lambda y, t: np.mean((y > threshold) == t)}'
            )
        chosen = output.argmax(1)
        if output.ndim > 2 and _may_be_classes_last(output, target):
            warn(
                f"accuracy: it takes the classes of {output.shape} to lie on axis 1, but the "
                "target also fits the last axis; if they lie there, pass a metric of your own, "
                'such as {"accuracy": lambda y, t: np.mean(y.argmax(-1) == t)}'
            )
        if target.shape == output.shape:
            target = np.where(target.any(1), target.argmax(1), -1)  # A row of zeros is ignored.
        elif target.shape not in (chosen.shape, (len(chosen), 1, *chosen.shape[1:])):
            raise ValueError(
                f"accuracy: the output is {output.shape} with classes on axis 1, but the target is "
                f"{target.shape}; pass a metric function of your own"
            )
        target = target.reshape(chosen.shape)
        counted = (target >= 0) & (target < output.shape[1]) & (target != self._ignore)
        return int(np.sum(counted & (chosen == target))), int(np.sum(counted))


def _weighted(name: str, metric: Metric, pair: list[Any], rows: int) -> tuple[float, int]:
    """A batch's part of a metric's sum, and its weight."""
    score = metric(*pair)
    if isinstance(metric, Accuracy):
        return score
    if score is None or np.size(score) != 1:
        got = "None" if score is None else f"an array {np.shape(score)}"
        raise ValueError(f"Trainer: the metric {name!r} gave {got}; return one number, the mean")
    return float(np.asarray(to_value(score)).item()) * rows, rows


def as_metrics(metrics: Any, ignore_label: int | None) -> dict[str, Metric]:
    if not isinstance(metrics, Mapping):
        listed = metrics if isinstance(metrics, list | tuple) else [metrics] if metrics else []
        metrics = {str(getattr(each, "__name__", each)): each for each in listed}
        if len(metrics) < len(listed):
            raise ValueError(f"Trainer: metrics share a name in {listed}; name them in a dict")
    accuracy = Accuracy(ignore_label)
    found = {name: accuracy if each == "accuracy" else each for name, each in metrics.items()}
    if "loss" in found or not all(map(callable, found.values())):
        raise ValueError(
            'Trainer: each metric must be "accuracy" or a function of (output, target) not named '
            f"loss, but got {metrics}"
        )
    return found


class Meter:
    """The mean loss per batch, and each metric's mean per row.

    Attributes:
        totals: For the loss and then each metric, a weighted sum and its weight.
        bad: The first ``(batch number, loss)`` that was not finite, among those counted so far.
    """

    def __init__(self, metrics: dict[str, Metric]) -> None:
        self._metrics = metrics
        self._waiting: deque[tuple[Download, Any, int, int, float]] = deque()
        self.totals = np.zeros((1 + len(metrics), 2))
        self.bad: tuple[int, float] | None = None

    def add(self, nth: int, loss: Node, output: Any, target: Any, rows: int, share: float) -> None:
        """Count a batch, or this process's ``share`` of one, as soon as its values arrive."""
        values: list[Any] = []

        def note(value: Any) -> np.intp:
            if isinstance(value, Node):
                value = value._value(value._host is None)
            elif isinstance(value, np.ndarray):
                value = value.copy()  # A loader may fill it again before it is counted.
            values.append(value._array if isinstance(value, GPUValue) else value)
            return np.intp(len(values) - 1)

        wanted = (loss, output, target) if self._metrics else (loss,)
        places = trees.map_leaves(note, wanted, np.ndarray | GPUValue)
        self._waiting.append((Download(values), places, nth, rows, share))
        while self._waiting and (self._waiting[0][0].done or len(self._waiting) > _MOST_BEHIND):
            self._count(*self._waiting.popleft())

    def _count(self, download: Download, places: Any, nth: int, rows: int, share: float) -> None:
        loss, *pair = trees.map_leaves(download.result().__getitem__, places, np.intp)
        loss = float(loss.item())
        if self.bad is None and not math.isfinite(loss):
            self.bad = nth, loss
        self.totals[0] += loss * share, share
        if rows:  # A spare rank holds a stand-in row.
            for totals, (name, metric) in zip(self.totals[1:], self._metrics.items(), strict=True):
                totals += _weighted(name, metric, pair, rows)

    def settle(self) -> None:
        """Wait for the batches that are still on their way."""
        while self._waiting:
            self._count(*self._waiting.popleft())
        if runtime.active:
            runtime.download(runtime.fault_flag())  # Raises if a kernel has met a bad label.

    def scores(self) -> dict[str, float]:
        """The means of the batches counted so far; NaN before the first."""
        means = [total / weight if weight else math.nan for total, weight in self.totals.tolist()]
        return dict(zip(["loss", *self._metrics], means, strict=True))
