"""Trying, before the first step, what would otherwise fail only at the end of the epoch."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from ..core import modes, to_value
from ..data import randomness
from ..data.batches import lengths, map_columns
from ..layers.batch_norm import BatchNormalize
from . import epoch, feed, inference, rollback
from .epoch import Batch
from .events import DEFAULT_EVENTS, INSIDE_STEP
from .feed import Feed
from .meter import Meter

if TYPE_CHECKING:
    from .trainer import Trainer


@contextlib.contextmanager
def _trying(trainer: "Trainer", what: str) -> Iterator[None]:
    """It leaves no trace in the model or in what is drawn at random."""
    with (
        rollback.always(trainer.model),
        randomness.aside(loader=trainer.test_distributor),
        warnings.catch_warnings(action="ignore"),  # Untrained statistics can overflow.
    ):
        try:
            yield
        except Exception as error:
            error.add_note(f"Trainer met this ahead of time, when it tried {what}.")
            raise


def _ends_with_one_row(trainer: "Trainer", data: Feed) -> bool:
    if not (data.cuts and data.length and trainer.batch_size) or trainer.drop_last:
        return False
    return 0 < data.length % trainer.batch_size < 2 * trainer.num_gpu


def _can_infer(trainer: "Trainer", first: Batch) -> bool:
    """Not if a layer needs state that only training makes. The step reports any other cause."""
    try:
        feed.run(trainer.model, first.x)
    except Exception:
        return False
    return True


def run(trainer: "Trainer", data: Feed, first: Batch) -> bool:
    """Try a last batch of one row, and the scoring of one test batch.

    Returns:
        False if the scoring has to wait for a step.
    """
    model = trainer.model
    as_given = not trainer._handled(INSIDE_STEP)  # A handler may prepare the inputs.
    has_norm = any(isinstance(layer, BatchNormalize) for layer in model.iter_models())
    if as_given and has_norm and _ends_with_one_row(trainer, data):
        with _trying(trainer, "a batch of one row, like the last"), modes.no_grad():
            if set(lengths(first.x)) == {first.rows} and not trainer.prefetch:
                feed.run(model, map_columns(lambda column: column[:1], first.x))
    reports = trainer.events._handlers.get("end_epoch") is DEFAULT_EVENTS["end_epoch"]
    if trainer.test_distributor is None or not (reports or trainer._needs_scores):
        return True
    test = Feed("test", trainer.test_distributor, trainer.batch_size)
    if test.is_spent_by_a_pass:
        return True
    with _trying(trainer, "to score the first test batch"), inference.inferring(trainer):
        # The training data goes first, as it decides the weights' shapes.
        if as_given and not trainer.steps and not all(trainer._gather(_can_infer(trainer, first))):
            return False
        model.truncate()  # As a handler may do after each batch.
        with epoch.batches(trainer, test) as batches:
            for batch in itertools.islice(batches, 1):
                loss, *rest = inference.score(trainer, batch)
                finite = np.isfinite(to_value(loss)).all()
                meter = Meter(trainer._metrics if finite else {})
                meter.add(0, loss, *rest)
                meter.settle()
    return True
