"""The scores of each epoch, and stopping when they no longer improve."""

import io
import math
import os
from typing import Any

import numpy as np

from ..base.packages import require
from ..base.warnings import warn
from ..layers.parametrized import positive

_GAINS = frozenset("acc accuracy f1 auc auroc r2 iou precision recall psnr ssim bleu score".split())


class History(dict[str, list[float]]):
    """One score per epoch under each name: ``train_loss``, ``test_loss``, ``test_accuracy``...

    A notebook shows it as a plot.

    Example:
        >>> history = rm.History(train_loss=[0.9, 0.4], test_loss=[1.0, 0.6])
        >>> history.last()
        {'train_loss': 0.4, 'test_loss': 0.6}
    """

    def last(self) -> dict[str, float]:
        """The scores of the latest epoch."""
        return {name: values[-1] for name, values in self.items() if values}

    def plot(self, figure: Any = None) -> list[Any]:
        """Draw one panel per quantity, with matplotlib, and return the panels' axes.

        Args:
            figure: Where to draw; by default a new pyplot figure.
        """
        if not self.last():
            raise ValueError("History.plot: there are no scores yet; train for an epoch first")
        panels: dict[str, dict[str, list[float]]] = {}
        for name, values in self.items():
            part, _, quantity = name.partition("_")
            panels.setdefault(quantity or part, {})[part] = values
        if figure is None:
            pyplot = require("History.plot", "matplotlib.pyplot", "plot")
            figure = pyplot.figure(**self._figure_settings())
        axes = list(figure.subplots(1, len(panels), squeeze=False)[0])
        for panel, (quantity, curves) in zip(axes, panels.items(), strict=True):
            for part, values in curves.items():
                panel.plot(range(1, len(values) + 1), values, marker=".", label=part)
            panel.set(xlabel="epoch", ylabel=quantity)
            panel.locator_params(axis="x", integer=True)
            panel.legend()
        return axes

    def _figure_settings(self) -> dict[str, Any]:
        panels = len({name.partition("_")[2] or name for name in self})
        return {"figsize": (4.5 * panels, 3), "layout": "constrained"}

    def _repr_png_(self) -> bytes | None:
        try:
            from matplotlib.figure import Figure
        except ImportError:
            return None
        if not self.last():
            return None
        figure, image = Figure(**self._figure_settings()), io.BytesIO()
        self.plot(figure)
        figure.savefig(image, format="png")
        return image.getvalue()


class EarlyStopping:
    """Ends a `Trainer`'s run once a score has not improved for ``patience`` epochs.

    Args:
        monitor: The score's name in the `History`.
        patience: How many epochs in a row may fail to improve on the best.
        min_delta: An improvement must be larger than this.
        maximize: Whether higher is better. By default it is for accuracy and for nothing else.
        save_best: A file to save the model to at each best epoch, and to load at the run's end.

    Example:
        >>> rule = rm.EarlyStopping(patience=2)
        >>> rule.best_epoch(rm.History(test_loss=[3.0, 1.0, 2.0, 1.5]))
        1
    """

    def __init__(
        self,
        monitor: str = "test_loss",
        patience: int = 3,
        min_delta: float = 0.0,
        maximize: bool | None = None,
        save_best: str | os.PathLike | None = None,
    ) -> None:
        if not (isinstance(min_delta, int | float | np.floating) and min_delta >= 0):
            raise ValueError(f"EarlyStopping: min_delta must be a number from 0, not {min_delta!r}")
        self.monitor, self.min_delta, self.save_best = monitor, float(min_delta), save_best
        self.patience = positive(self, "patience", patience)
        self.maximize = monitor.endswith("accuracy") if maximize is None else maximize
        words = set(monitor.lower().split("_"))
        is_gain = words & _GAINS and not words & {"loss", "error"}
        if is_gain and maximize is None and not self.maximize:
            warn(
                f"monitor is {monitor!r}, whose lowest value will count as the best; pass "
                "maximize=True, or False if you mean that"
            )

    def best_epoch(self, history: History) -> int:
        """The last epoch, from 0, that improved on those before it; -1 if none did."""
        epoch, best = -1, math.inf
        for number, score in enumerate(history.get(self.monitor, [])):
            cost = -score if self.maximize else score
            if cost < best - self.min_delta:
                epoch, best = number, cost
        return epoch

    def should_stop(self, history: History) -> bool:
        """Whether the patience has run out."""
        return len(history.get(self.monitor, [])) - self.best_epoch(history) > self.patience
