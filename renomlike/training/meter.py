"""Averaging losses and metrics over an epoch, without waiting for the GPU at each step."""

import math
from collections import deque
from typing import Any

import numpy as np

from ..base import trees
from ..core import Node
from ..cuda import runtime
from ..cuda.gpuvalue import GPUValue
from ..cuda.runtime.prefetch import Download
from .losses import Term, sole, weight
from .metrics import Accuracy, Metric, hits, total_and_count

_MOST_BEHIND = 8  # Steps. It bounds the pinned memory, and how late a bad loss is noticed.


class _Place(int):
    """Stands for an array that is on its way to the host."""


class Meter:
    """The means of the loss and of each metric, whatever the sizes of the batches.

    Attributes:
        totals: For the loss and then each metric, a weighted sum and its weight.
        bad: The first ``(batch number, loss)`` that was not finite, among those counted so far.
    """

    def __init__(self, metrics: dict[str, Metric]) -> None:
        self._metrics = metrics
        self._waiting: deque[tuple[Download, Any, int, int]] = deque()
        self.totals = np.zeros((1 + len(metrics), 2))
        self.bad: tuple[int, float] | None = None

    def add(
        self, nth: int, loss: object, terms: list[Term], output: object, y: object, rows: int
    ) -> None:
        """Count a batch, or this process's rows of one, as soon as its values arrive."""
        values: list[Any] = []

        def note(value: object) -> _Place:
            if isinstance(value, Node):
                value = value._value(value._host is None)
            elif isinstance(value, np.ndarray):
                value = value.copy()  # A loader may fill it again before it is counted.
            values.append(value._array if isinstance(value, GPUValue) else value)
            return _Place(len(values) - 1)

        note(loss)
        needed = any([not sole(terms) or type(m) is not Accuracy for m in self._metrics.values()])
        places = terms, (output, y) if needed else None
        if needed or any([term.labels is not None for term in terms]):
            places = trees.map_leaves(note, places, np.ndarray | GPUValue)
        self._waiting.append((Download(values), places, nth, rows))
        while self._waiting and (self._waiting[0][0].done or len(self._waiting) > _MOST_BEHIND):
            self._count(*self._waiting.popleft())

    def _count(self, download: Download, places: Any, nth: int, rows: int) -> None:
        values = download.result()
        if len(values) > 1:
            places = trees.map_leaves(values.__getitem__, places, _Place)
        loss, (terms, pair) = float(np.asarray(values[0]).item()), places
        if self.bad is None and not math.isfinite(loss):
            self.bad = nth, loss
        if not rows:  # A spare rank holds a stand-in row.
            return
        size = weight(terms, rows)
        self.totals[0, 0] += loss * size
        self.totals[0, 1] += size
        for row, (name, metric) in enumerate(self._metrics.items(), 1):
            totals = self.totals[row]
            if type(metric) is not Accuracy:
                totals += total_and_count(name, metric(*pair), rows)
            elif term := sole(terms):
                totals += hits(term.chosen, term.labels, term.ignore)
            else:
                totals += metric(pair[0], pair[1], terms[0].ignore if terms else None)

    def settle(self) -> None:
        """Wait for the batches that are still on their way."""
        while self._waiting:
            self._count(*self._waiting.popleft())
        if runtime.active:
            runtime.wait()  # Raises if a kernel has met a bad label.

    def scores(self) -> dict[str, float]:
        """The means of the batches counted so far; NaN before the first."""
        means = [total / size if size else math.nan for total, size in self.totals.tolist()]
        return dict(zip(["loss", *self._metrics], means, strict=True))
