"""A Trainer's place in its run, inside a checkpoint."""

import os
from typing import Any

import numpy as np

from ..core import to_value
from ..cuda import random
from ..io.atomic import FilePath
from ..io.checkpoint import restore, save_checkpoint
from ..io.hdf5 import BadFile
from .epoch import random_state
from .events import DEFAULT_EVENTS
from .history import History

_PARTS = {"place", "history", "batching", "ranks"}
_PLACE = "epoch", "nth", "train_loss_list", "test_loss_list", "_order_state", "_stopping"


def require_folder(name: str, path: FilePath) -> None:
    """Refuse now what would otherwise fail after an epoch of work."""
    if os.path.isdir(path) or not os.path.isdir(os.path.dirname(os.path.abspath(path))):
        raise ValueError(
            f"Trainer: {name} is {os.fspath(path)!r} but must name a file in a folder that exists"
        )


def _batching(trainer: Any) -> dict[str, Any]:
    """What must stay the same if a run is to go on from the middle of an epoch."""
    data = trainer.train_distributor
    return {
        "rows": len(data) if hasattr(data, "__len__") else None,
        "batch_size": trainer.batch_size,
        "shuffle": bool(trainer.shuffle),
        "num_gpu": trainer.num_gpu,
        "metrics": list(trainer._metrics),
    }


def require_finite_weights(trainer: Any) -> None:
    """A finite loss can have a gradient that is not, and a good file must not give way to that."""
    for name, node in trainer.model.parameters().items():
        if not np.isfinite(to_value(node)).all():
            raise FloatingPointError(
                f"Trainer: the weight {name} is no longer finite, so it was not saved. A gradient "
                "was not finite, or a step was too large; rm.debug_nan() names the op that fails"
            )


def save(trainer: Any) -> None:
    require_finite_weights(trainer)
    own = random_state(), random.host_state(), trainer._meter.totals
    state = {
        "place": {name: getattr(trainer, name) for name in _PLACE},
        "history": dict(trainer.history),
        "batching": _batching(trainer),
        "ranks": trainer._gather(own),
    }
    trainer._once(
        lambda: save_checkpoint(trainer.checkpoint, trainer.model, trainer._updater, trainer=state)
    )


def load(trainer: Any, path: FilePath) -> None:
    """Put the Trainer where the checkpoint was written."""
    handler = trainer.events._handlers.get("start_epoch")
    has_own = handler not in (None, DEFAULT_EVENTS["start_epoch"])
    _restore(trainer, path, check_batching=not has_own)
    if trainer.nth and has_own:
        # It may have frozen a layer or changed the data, which no file holds. What else it changes,
        # such as the rate, has been changed once already, so the file is read again.
        trainer.nth = 0
        trainer._fire("start_epoch")
        _restore(trainer, path, check_batching=True)
    if not trainer.nth:  # A call of stop() has been obeyed, and the rule may be another by now.
        rule, history = trainer.early_stopping, trainer.history
        trainer._stopping = bool(rule and rule.monitor in history and rule.should_stop(history))


def _restore(trainer: Any, path: FilePath, check_batching: bool) -> None:
    def check(extra: dict[str, Any]) -> None:
        state = extra.get("trainer")
        if not (isinstance(state, dict) and state.keys() >= _PARTS):
            raise BadFile(
                "no Trainer wrote it, so it holds no place to resume from; read it with "
                "rm.load_checkpoint, and call train() without resume"
            )
        if check_batching and state["place"]["nth"] and state["batching"] != _batching(trainer):
            raise BadFile(
                f"it was saved during an epoch with {state['batching']}, but this run has "
                f"{_batching(trainer)}; use those, or start afresh after rm.load_checkpoint"
            )
        rule = trainer.early_stopping
        if rule and rule.save_best and not os.path.exists(rule.save_best):
            best = rule.best_epoch(History(state["history"]))
            if best >= 0:
                raise BadFile(
                    f"its best epoch is {best + 1}, but {os.fspath(rule.save_best)!r} is not there "
                    "to hold those weights; put that file back, or leave out save_best"
                )

    state = restore(path, trainer.model, trainer._updater, check)["trainer"]
    for name in _PLACE:
        setattr(trainer, name, state["place"][name])
    trainer.history = History(state["history"])
    if trainer._rank < len(state["ranks"]):
        host, device, totals = state["ranks"][trainer._rank]
        if trainer._rank:  # Those of rank 0 are the checkpoint's own.
            np.random.set_state(host)
            random.set_host_state(device)
        if trainer.nth:
            trainer._meter.totals = np.array(totals)
