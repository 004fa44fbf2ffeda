"""What a Trainer refuses before it starts, so that no work is lost to a wrong argument."""

from os.path import realpath
from typing import Any

from ..io import optimizer_state
from .events import INSIDE_STEP
from .history import EarlyStopping
from .resume import require_folder

_FUNCTIONS = {
    "loss_func": "rm.softmax_cross_entropy",
    "clipping": "rm.GradientClipping(1.0)",
    "regularization": "lambda model: 1e-4 * rm.sum(model.params.w ** 2)",
}


def check_settings(trainer: Any) -> None:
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


def check_data(name: str, data: Any) -> None:
    if not hasattr(data, "batch"):
        raise TypeError(
            f"Trainer: the {name} data is a {type(data).__name__}, which has no batch(); "
            "pass rm.NdarrayDistributor(x, y)"
        )
    if hasattr(data, "__len__") and len(data) == 0:
        raise ValueError(f"Trainer: the {name} data has no rows; check how it was split")


def check_run(trainer: Any, resume: Any) -> None:
    parts = {"train": trainer.train_distributor}
    if trainer.test_distributor is not None:
        parts["test"] = trainer.test_distributor
    for name, data in parts.items():
        check_data(name, data)
    if resume is True and trainer.checkpoint is None:
        raise ValueError("Trainer: resume=True needs a file; pass checkpoint=, or resume=path")
    if trainer.checkpoint is not None:
        require_folder("checkpoint", trainer.checkpoint)
        if trainer.optimizer is not None:
            optimizer_state.unwrap("Trainer: checkpoint", trainer._updater)
    if rule := trainer.early_stopping:
        names = [f"{part}_{name}" for part in parts for name in ("loss", *trainer._metrics)]
        if rule.monitor not in names:
            raise ValueError(
                f"Trainer: early stopping watches {rule.monitor!r}, but this run scores only "
                f"{names}; choose one of those, or add a test set or a metric"
            )
        if rule.save_best:
            require_folder("save_best", rule.save_best)
            if trainer.checkpoint and realpath(trainer.checkpoint) == realpath(rule.save_best):
                raise ValueError(
                    "Trainer: checkpoint and save_best are one file, so the latest weights would "
                    "replace the best; give each its own"
                )
    inside = [name for name in INSIDE_STEP if name in trainer.events._handlers]
    if trainer.capture and (inside or trainer._parallel is not None):
        what = f"the handlers {inside}" if inside else "averaging over several GPUs"
        raise ValueError(f"Trainer: a CUDA graph cannot replay {what}; pass capture=False")
