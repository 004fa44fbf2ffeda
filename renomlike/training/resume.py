"""A Trainer's checkpoint: saving its place in the run, also when that fails, and going back."""

import contextlib
import copy
import itertools
import os
from typing import TYPE_CHECKING, Any

import numpy as np

from ..base.warnings import warn
from ..core import to_value
from ..cuda import random
from ..data import randomness
from ..io.atomic import FilePath
from ..io.checkpoint import freezing, restore, save_checkpoint
from ..io.hdf5 import BadFile
from . import settings
from .events import DEFAULT_EVENTS
from .history import History

if TYPE_CHECKING:
    from .trainer import Trainer

_PARTS = {"place", "history", "batching", "ranks"}
_PLACE = "epoch", "nth", "steps", "train_loss_list", "test_loss_list", "_order_state", "_stopping"


class NotFinite(FloatingPointError):
    """The run has diverged. Even its finite weights must not replace an earlier checkpoint."""


def require_finite_weights(trainer: "Trainer") -> None:
    """A finite loss can have a gradient that is not, and a good file must not give way to that."""
    for name, node in trainer.model.parameters().items():
        if not np.isfinite(to_value(node)).all():
            raise NotFinite(
                f"Trainer: the weight {name} is no longer finite, so it was not saved. A gradient "
                "was not finite, or a step was too large; rm.debug_nan() names the op that fails"
            )


def _free_name(path: str) -> str:
    names = (f"{path}.old{number if number > 1 else ''}" for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


class Checkpoints:
    """The files of one call of `Trainer.train`.

    Attributes:
        torn: Whether an update has begun and not ended, so that the weights are of no one step.
    """

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer, self._path = trainer, trainer.checkpoint
        self.torn = self._unsaved = False
        self._random: randomness.State = {}  # As it was after the last step.
        self._held: dict[str, Any] | None = None
        self._in_the_way: dict[str, str] = {}
        self._began: settings.Settings = {}
        self._began_frozen: settings.Freezing = {}
        self._data: int | None = None
        self._opening: int | None = None

    # ---- Starting ----

    def start(self, resume: bool | FilePath, override: bool) -> None:
        """Fire ``start``, and put the Trainer where the run is to go on from."""
        trainer = self._trainer
        source = self._path if resume is True else resume
        if resume is True and not trainer._once(lambda: os.path.exists(self._path or "")):
            source = None
        if self._path or source:
            self._began = settings.of(trainer.optimizer)
        if self._path or source or trainer.num_gpu > 1:
            self._data = trainer._feed().fingerprint()
            self._require_shared(self._data)
        trainer._fire("start")
        if self._path and not self._began:  # The handler may have made the optimizer.
            self._began = settings.of(trainer.optimizer)
        if self._path or source:
            self._began_frozen = freezing(trainer.model)
        if source:
            self._load(source, override)
        elif trainer.early_stopping and trainer.early_stopping.save_best:
            self._make_room(trainer.early_stopping.save_best, "save_best")
        if self._path and not (source and os.path.realpath(source) == os.path.realpath(self._path)):
            self._make_room(self._path, "checkpoint", "; pass resume=True to go on from it")

    def _require_shared(self, checksum: int | None) -> None:
        if len(set(self._trainer._gather(checksum))) > 1 and self._trainer._rank == 0:
            warn(
                "Trainer: the ranks have different data, but each keeps only its part of a batch "
                "that all should share; give all the whole data set, split with the same seed"
            )

    def _make_room(self, path: FilePath, name: str, advice: str = "") -> None:
        file = os.path.realpath(os.fsdecode(path))
        if self._trainer._rank == 0 and os.path.isfile(file) and os.path.getsize(file):
            self._in_the_way[file] = kept = _free_name(file)
            warn(
                f"Trainer: the {name} {os.fsdecode(path)} is there already, from a run that is not "
                f"being resumed. When this one first saves, it is kept as {kept}{advice}"
            )

    def opened(self, checksum: int) -> None:
        """Note the first batch of an epoch whose order is a loader's own."""
        trainer = self._trainer
        if trainer.epoch == trainer.nth == 0:
            self._require_shared(checksum)
        if trainer.nth and trainer._rank == 0 and self._opening not in (None, checksum):
            warn(
                "Trainer: the loader does not repeat the epoch that is being resumed, so some rows "
                "may be seen twice in it and others not at all; let it draw from np.random"
            )
        self._opening = checksum

    # ---- Saving ----

    def note_progress(self) -> None:
        """Call this between steps, whenever there is something new to save."""
        if self._path is not None:
            self._random = randomness.state(self._trainer.train_distributor)
            self._unsaved, self._held = True, None

    def hold(self) -> None:
        """Until the next progress, save this place: the end of an epoch happens whole or again."""
        if self._path is not None:
            self._held = copy.deepcopy(self._place())

    def _place(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "place": {name: getattr(trainer, name) for name in _PLACE},
            "history": dict(trainer.history),
            "callbacks": [(type(each).__name__, each._serialized()) for each in trainer.callbacks],
        }

    def _batching(self) -> dict[str, Any]:
        """What must stay the same if a run is to go on from the middle of an epoch."""
        trainer = self._trainer
        return {
            "rows": trainer._feed().length,
            "batch_size": trainer.batch_size,
            "shuffle": bool(trainer.shuffle),
            "num_gpu": trainer.num_gpu,
            "metrics": list(trainer._metrics),
        } | ({"drop_last": True} if trainer.drop_last else {})

    def _set_aside(self, path: FilePath) -> None:
        file = os.path.realpath(os.fsdecode(path))
        if (kept := self._in_the_way.pop(file, None)) and os.path.exists(file):
            os.replace(file, kept)

    def save(self) -> bool:
        """Write the checkpoint, if it is behind. Every rank must call it."""
        trainer, path = self._trainer, self._path
        if path is None or not trainer._once(lambda: self._unsaved):
            return False
        trainer._require_finite(settle=True)
        require_finite_weights(trainer)
        own = self._random or randomness.state(), random.host_state(), trainer._meter.totals
        state = (self._held or self._place()) | {
            "batching": self._batching(),
            "ranks": trainer._gather(own),
            "began": self._began,
            "began_frozen": self._began_frozen,
            "data": (self._data, self._opening),
        }

        def write() -> None:
            self._set_aside(path)
            save_checkpoint(path, trainer.model, trainer._updater, trainer=state)

        trainer._once(write)
        self._unsaved = False
        return True

    def save_best(self, path: FilePath) -> None:
        require_finite_weights(self._trainer)
        self._set_aside(path)
        self._trainer._once(lambda: self._trainer.model.save(path))

    def rescue(self, error: BaseException) -> None:
        """Save the finished steps of a run that ends with this error, and add a note to it."""
        trainer = self._trainer
        if self._path is None:
            return
        try:
            if trainer._job is not None and not trainer._job.give_up(error):
                return
            if any(trainer._gather(self.torn or isinstance(error, NotFinite))):
                return
            while trainer._meter._waiting:  # A metric may be what fails.
                with contextlib.suppress(Exception):
                    trainer._meter.settle()
            if self.save():
                error.add_note(
                    f"Trainer saved the {trainer.steps} finished steps to "
                    f"{os.fsdecode(self._path)}; pass resume=True to go on from there."
                )
        except Exception as failure:
            error.add_note(f"Trainer could not save the finished steps: {failure}")

    # ---- Going back ----

    def _load(self, path: FilePath, override: bool) -> None:
        trainer, asked = self._trainer, self._began
        handler = trainer.events._handlers.get("start_epoch")
        has_own = handler not in (None, DEFAULT_EVENTS["start_epoch"]) or any(
            each._handles("start_epoch") for each in trainer.callbacks
        )
        state = self._restore(path, check_batching=not has_own)
        if trainer.nth and has_own:
            # It may have changed the data, which no file holds. What else it changes, such as
            # the rate, has been changed once already, so the file is read again.
            trainer.nth = 0
            trainer._fire("start_epoch")
            self._restore(path, check_batching=True)
        if not trainer.nth:  # A call of stop() has been obeyed, and the rule may be another by now.
            rule, history = trainer.early_stopping, trainer.history
            trainer._stopping = bool(rule and rule.monitor in history and rule.should_stop(history))
        self._began = settings.reconcile(trainer.optimizer, asked, state.get("began", {}), override)
        self._began_frozen = settings.reconcile_freezing(
            trainer.model, self._began_frozen, state.get("began_frozen", {}), override
        )
        data, self._opening = state.get("data", (None, None))
        if trainer._rank == 0 and None not in (data, self._data) and data != self._data:
            warn(
                f"Trainer: the training data differs from what {os.fsdecode(path)} was trained on, "
                "so test rows may have been trained on; if it should be the same, call "
                "rm.set_renom_seed before it is split or shuffled"
            )

    def _check(self, state: object, check_batching: bool) -> None:
        if not (isinstance(state, dict) and state.keys() >= _PARTS):
            raise BadFile(
                "no Trainer wrote it, so it holds no place to resume from; read it with "
                "rm.load_checkpoint, and call train() without resume"
            )
        if check_batching and state["place"]["nth"] and state["batching"] != self._batching():
            raise BadFile(
                f"it was saved during an epoch with {state['batching']}, but this run has "
                f"{self._batching()}; use those, or start afresh after rm.load_checkpoint"
            )
        rule = self._trainer.early_stopping
        if rule and rule.save_best and not os.path.exists(rule.save_best):
            best = rule.best_epoch(History(state["history"]))
            if best >= 0:
                raise BadFile(
                    f"its best epoch is {best + 1}, but {os.fspath(rule.save_best)!r} is not there "
                    "to hold those weights; put that file back, or leave out save_best"
                )

    def _restore(self, path: FilePath, check_batching: bool) -> dict[str, Any]:
        trainer = self._trainer
        state = restore(
            path,
            trainer.model,
            trainer._updater,
            lambda extra: self._check(extra.get("trainer"), check_batching),
        )["trainer"]
        vars(trainer).update({name: state["place"].get(name, 0) for name in _PLACE})
        trainer.history = History(state["history"])
        unclaimed = list(state.get("callbacks", []))
        for callback in trainer.callbacks:  # By class, so that others may come and go.
            names = [name for name, _ in unclaimed]
            if type(callback).__name__ in names:
                callback._restore(unclaimed.pop(names.index(type(callback).__name__))[1])
        if trainer._rank < len(state["ranks"]):
            host, device, totals = state["ranks"][trainer._rank]
            randomness.restore(host, trainer.train_distributor)
            random.set_host_state(device)
            if trainer.nth:
                trainer._meter.totals = np.array(totals)
                if "steps" not in state["place"]:  # Older files count batches instead of rows.
                    trainer._meter.totals[0] *= trainer.batch_size
        return state
