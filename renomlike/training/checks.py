"""What a Trainer refuses before it starts, so that no work is lost to a wrong argument."""

import os
import warnings
from os.path import realpath
from typing import TYPE_CHECKING

from ..io import optimizer_state
from ..io.atomic import FilePath
from ..io.packing import Packer
from ..layers.model import saving
from ..layers.model.parts import Part
from .callbacks import Callback
from .events import INSIDE_STEP
from .feed import Feed
from .history import EarlyStopping

if TYPE_CHECKING:
    from .trainer import Trainer

_FUNCTIONS = {
    "loss_func": "rm.softmax_cross_entropy",
    "clipping": "rm.GradientClipping(1.0)",
    "regularization": "lambda model: 1e-4 * rm.sum(model.params.w ** 2)",
}


def check_settings(trainer: "Trainer") -> None:
    for name, example in _FUNCTIONS.items():
        given = getattr(trainer, name)
        if given is None and name != "loss_func":
            continue
        if isinstance(given, type) or not callable(given):
            raise TypeError(
                f"Trainer: {name} must be a function or an instance, such as {example}, "
                f"not {given!r}"
            )
    if not isinstance(trainer.early_stopping, EarlyStopping | None):
        raise TypeError(f"Trainer: pass an rm.EarlyStopping, not {trainer.early_stopping!r}")
    if trainer.checkpoint_every is not None and trainer.checkpoint is None:
        raise ValueError("Trainer: checkpoint_every needs a file; pass checkpoint= as well")
    for callback in trainer.callbacks:
        if not isinstance(callback, Callback):
            raise TypeError(
                f"Trainer: callbacks must be instances of rm.Callback, not {callback!r}; an "
                "EarlyStopping goes in early_stopping=, and a function in events="
            )
        callback._check()


def _require_writable(name: str, path: FilePath) -> None:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f'Trainer: {name} is {path!r} but must name a file, such as "run.h5"')
    folder = os.path.dirname(realpath(path))
    if os.path.isdir(path) or not os.path.isdir(folder):
        raise ValueError(
            f"Trainer: {name} is {os.fspath(path)!r} but must name a file in a folder that exists"
        )
    if not all(os.access(each, os.W_OK) for each in (folder, path) if os.path.exists(each)):
        raise PermissionError(
            f"Trainer: {name} is {os.fspath(path)!r}, which cannot be written; choose another"
        )


def _check_data(trainer: "Trainer") -> None:
    feeds = {"train": trainer._feed()}
    if trainer.test_distributor is not None:
        feeds["test"] = Feed("test", trainer.test_distributor, trainer.batch_size)
    for name, feed in feeds.items():
        if feed.is_spent_by_a_pass and trainer.num_epoch > 1:
            raise ValueError(
                f"Trainer: the {name} data is an iterator, which would be empty after one epoch; "
                "pass the function that makes it, or a list"
            )
    if trainer.drop_last and not feeds["train"].cuts:
        raise ValueError("Trainer: the train data is in batches already; set drop_last on it")
    if feeds["train"].count(trainer.drop_last) == 0:
        raise ValueError(
            f"Trainer: drop_last leaves no batch of {trainer.batch_size} out of "
            f"{feeds['train'].length} rows; choose a smaller batch_size"
        )


def _check_contents(trainer: "Trainer") -> None:
    """Refuse what a checkpoint could not hold. No weight is read."""
    if trainer.optimizer is not None:
        optimizer_state.unwrap("Trainer: checkpoint", trainer._updater)
    for callback in trainer.callbacks:
        Packer({}).pack(callback._serialized(), type(callback).__name__)
    with warnings.catch_warnings(action="ignore"):  # The save itself gives them.
        saving.to_tree(saving.Layout(trainer.model), Part(trainer.model))


def require_score(trainer: "Trainer", watcher: str, name: str) -> None:
    parts = ["train"] if trainer.test_distributor is None else ["train", "test"]
    names = [f"{part}_{score}" for part in parts for score in ("loss", *trainer._metrics)]
    if name not in names:
        raise ValueError(
            f"Trainer: {watcher} watches {name!r}, but this run scores only {names}; choose one of "
            "those, or add a test set or a metric"
        )


def check_run(trainer: "Trainer", resume: bool | FilePath) -> None:
    check_settings(trainer)
    _check_data(trainer)
    if resume is True and trainer.checkpoint is None:
        raise ValueError("Trainer: resume=True needs a file; pass checkpoint=, or resume=path")
    if trainer.checkpoint is not None:
        _require_writable("checkpoint", trainer.checkpoint)
        _check_contents(trainer)
    if rule := trainer.early_stopping:
        require_score(trainer, "early stopping", rule.monitor)
        if rule.save_best:
            _require_writable("save_best", rule.save_best)
            if trainer.checkpoint and realpath(trainer.checkpoint) == realpath(rule.save_best):
                raise ValueError(
                    "Trainer: checkpoint and save_best are one file, so the latest weights would "
                    "replace the best; give each its own"
                )
    inside = trainer._handled(INSIDE_STEP)
    if trainer.capture and (inside or trainer._parallel is not None):
        what = f"the handlers {inside}" if inside else "averaging over several GPUs"
        raise ValueError(f"Trainer: a CUDA graph cannot replay {what}; pass capture=False")
