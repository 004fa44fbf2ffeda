"""Handlers that can be reused, combined and saved with the run."""

import math
from typing import TYPE_CHECKING, Any

from ..io import optimizer_state
from ..layers.parametrized import positive
from ..optimizers.rule_optimizer import RuleOptimizer
from .events import NAMES
from .history import EarlyStopping

if TYPE_CHECKING:
    from .trainer import Trainer


class Callback:
    """Base class for a `Trainer`'s ``callbacks``. Define ``on_EVENT(trainer)`` for any event.

    They run after the event's handler, in the order of the list, on every rank. ``on_end`` runs
    when ``train`` returns or raises.

    Attributes:
        SERIALIZED: The attributes that a checkpoint keeps: numbers, text, arrays, and lists,
            tuples and dicts of these.

    Example:
        >>> class Decay(rm.Callback):
        ...     def on_end_epoch(self, trainer):
        ...         trainer.optimizer.lr /= 2
        >>> opt, data = rm.Sgd(0.5), rm.NdarrayDistributor(np.ones((4, 1)), np.ones((4, 1)))
        >>> trainer = rm.Trainer(rm.Dense(1), 2, rm.mse, 4, opt, events={}, callbacks=[Decay()])
        >>> history = trainer.train(data)
        >>> opt.lr
        0.125
    """

    SERIALIZED: tuple[str, ...] = ()

    def _handles(self, event: str) -> bool:
        return hasattr(self, f"on_{event}")

    def _check(self) -> None:
        known = [f"on_{event}" for event in (*NAMES, "end")]
        for name in dir(type(self)):
            if name.startswith("on_") and name not in known:
                raise ValueError(
                    f"Trainer: {type(self).__name__}.{name} would never be called; the events' "
                    f"methods are {', '.join(known)}"
                )

    def _serialized(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.SERIALIZED if hasattr(self, name)}

    def _restore(self, saved: dict[str, Any]) -> None:
        for name in saved.keys() & set(self.SERIALIZED):
            setattr(self, name, saved[name])


class ReduceOnPlateau(Callback):
    """Lowers the learning rate, of every group too, whenever a score has stopped improving.

    Args:
        monitor: The score's name in the `History`.
        factor: What multiplies the rate, between 0 and 1.
        patience: After how many epochs in a row without a new best, and again after each such run.
        min_delta: An improvement must be larger than this.
        maximize: Whether higher is better. By default it is for accuracy and for nothing else.
        min_lr: The rate is not lowered below this.

    Example:
        >>> callbacks = [rm.ReduceOnPlateau("train_loss", factor=0.5, patience=2)]
    """

    def __init__(
        self,
        monitor: str = "test_loss",
        factor: float = 0.1,
        patience: int = 3,
        min_delta: float = 0.0,
        maximize: bool | None = None,
        min_lr: float = 0.0,
    ) -> None:
        if not (0 < factor < 1 and 0 <= min_lr < math.inf):
            raise ValueError(
                f"ReduceOnPlateau: factor must be between 0 and 1 and min_lr from 0, not "
                f"{factor!r} and {min_lr!r}"
            )
        self._rule = EarlyStopping(
            monitor, positive(self, "patience", patience), min_delta, maximize
        )
        self._factor, self._least = factor, min_lr

    def _optimizer(self, trainer: "Trainer") -> RuleOptimizer:
        opt = optimizer_state.unwrap("ReduceOnPlateau", trainer.optimizer)[0]
        if not isinstance(opt, RuleOptimizer):
            raise TypeError(
                f"ReduceOnPlateau: cannot tell the rate of a {type(opt).__name__}; use a built-in "
                "optimizer, or a Callback of your own"
            )
        return opt

    def _lowered(self, rate: float) -> float:
        return min(rate, max(rate * self._factor, self._least))

    def on_start(self, trainer: "Trainer") -> None:
        self._optimizer(trainer)
        trainer._require_score("ReduceOnPlateau", self._rule.monitor)

    def on_end_epoch(self, trainer: "Trainer") -> None:
        waited = trainer.epoch - self._rule.best_epoch(trainer.history)
        if waited and waited % self._rule.patience == 0:
            opt = self._optimizer(trainer)
            opt._lr = self._lowered(opt._lr)
            for group in opt._groups:
                if "lr" in group.settings:
                    group.settings["lr"] = self._lowered(group.settings["lr"])
