"""A Trainer's events, and the progress display that their default handlers draw."""

import sys
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .trainer import Trainer

Handler = Callable[[Any], Any]
INSIDE_STEP = "forward", "loss", "backward", "grad"
NAMES = "start", "start_epoch", *INSIDE_STEP, "updated", "end_epoch"


class Events:
    """One Trainer's handlers. Set one by ``@events.NAME`` or by assignment; None clears it."""

    _handlers: dict[str, Handler]

    def __init__(self, handlers: Mapping[str, Handler]) -> None:
        vars(self)["_handlers"] = {}
        for name, handler in handlers.items():
            setattr(self, name, handler)

    def __setattr__(self, name: str, handler: Handler | None) -> None:
        if name not in NAMES:
            raise ValueError(f"Trainer: there is no event {name!r}; choose from {', '.join(NAMES)}")
        if handler is None:
            self._handlers.pop(name, None)
        elif callable(handler):
            self._handlers[name] = handler
        else:
            raise TypeError(f"Trainer: the {name} handler must be a function, not {handler!r}")

    def __getattr__(self, name: str) -> Callable[[Handler], Handler]:
        if name not in NAMES:
            raise AttributeError(f"there is no event {name!r}; choose from {', '.join(NAMES)}")

        def register(handler: Handler) -> Handler:
            setattr(self, name, handler)
            return handler

        return register


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _describe(scores: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in scores.items())


class Progress:
    """A bar during each epoch where someone is watching, and a line after it."""

    def __init__(self, shown: bool) -> None:
        self._shown = shown
        self._bar: Any = None
        self.is_open = False

    def open(self, title: str, done: int, total: int | None) -> None:
        self.close()
        self.is_open = True
        notebook = _in_notebook()
        if not (self._shown and (notebook or sys.stderr is not None and sys.stderr.isatty())):
            return
        with warnings.catch_warnings():  # Without ipywidgets it warns, and then draws text.
            warnings.simplefilter("ignore")
            from tqdm.auto import tqdm

        class Bar(tqdm):
            monitor_interval = 0  # The monitor is a thread that would outlive the run.

        file = sys.stdout if notebook else sys.stderr  # A notebook shows stderr as an alarm.
        self._bar = Bar(desc=title, initial=done, total=total, leave=False, file=file, miniters=1)

    def advance(self, scores: Callable[[], Mapping[str, float]]) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(_describe(scores()), refresh=False)
            self._bar.update()

    def close(self) -> None:
        self.is_open = False
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def report(self, title: str, scores: Mapping[str, float]) -> None:
        if self._shown:
            print(f"{title}  {_describe(scores)}", flush=True)


def _title(trainer: "Trainer") -> str:
    return f"epoch {trainer.epoch + 1}/{trainer.num_epoch}"


def default_event_start(trainer: "Trainer") -> None:
    """Remove any bar that is left over."""
    trainer._progress.close()


def default_event_start_epoch(trainer: "Trainer") -> None:
    """Open the bar."""
    trainer._progress.open(_title(trainer), trainer.nth, trainer._feed().count(trainer.drop_last))


def default_event_updated(trainer: "Trainer") -> None:
    """Advance the bar, with the scores that have reached the host."""
    if not trainer._progress.is_open:  # The epoch was resumed, or has another start_epoch.
        default_event_start_epoch(trainer)
    trainer._progress.advance(trainer._meter.scores)


def default_event_end_epoch(trainer: "Trainer") -> None:
    """Score the test set, append the losses to their lists and print the epoch's line."""
    trainer._score_test_set()
    scores = trainer.history.last()
    trainer.train_loss_list.append(scores["train_loss"])
    if trainer.test_distributor is not None:
        trainer.test_loss_list.append(scores["test_loss"])
    trainer._progress.report(_title(trainer), scores)


DEFAULT_EVENTS: dict[str, Handler] = {
    "start": default_event_start,
    "start_epoch": default_event_start_epoch,
    "updated": default_event_updated,
    "end_epoch": default_event_end_epoch,
}
"""The handlers that each Trainer starts with, unless it is given ``events``."""
