"""A Trainer's passes in inference mode: scoring a data set, and predicting."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ..base import trees
from ..core import modes, to_value
from ..data import sources
from ..data.batches import as_numpy
from ..data.distributor import NdarrayDistributor
from ..layers.model import Model
from ..layers.recurrent import StepCell
from . import epoch, feed
from .epoch import Batch
from .feed import Feed
from .meter import Meter

if TYPE_CHECKING:
    from .trainer import Trainer


@contextlib.contextmanager
def inferring(trainer: "Trainer") -> Iterator[None]:
    with trainer.model._inferring(True), modes.no_grad(), trainer._precision():
        yield


@contextlib.contextmanager
def _keeping_states(model: Model) -> Iterator[None]:
    """Give each cell its state back, so that none passes from the test data into training."""
    cells = [layer for layer in model.iter_models() if isinstance(layer, StepCell)]
    with contextlib.ExitStack() as restore:
        for cell in cells:
            restore.callback(vars(cell).update, _state=cell._state, _first=cell._first)
        yield


def score(trainer: "Trainer", batch: Batch) -> tuple[Any, ...]:
    """The arguments of `Meter.add`, but for the batch's number."""
    with modes.using(in_model=True):  # Leaves the output on the GPU.
        output = feed.run(trainer.model, batch.x)
    return *trainer._loss(output, batch.y, batch.share), output, batch.y, batch.rows


def measure(trainer: "Trainer", data: object, between: Callable[[], None] | None) -> Meter:
    """This rank's part of the loss and the metrics. ``between`` is called after each batch."""
    meter, nth = Meter(trainer._metrics), -1
    with epoch.batches(trainer, Feed("test", data, trainer.batch_size)) as batches:
        with inferring(trainer), _keeping_states(trainer.model):
            for nth, batch in enumerate(batches):
                meter.add(nth, *score(trainer, batch))
                if between is not None:
                    between()
        if nth < 0:
            raise ValueError("Trainer: the test data gave no batch; an iterator serves only once")
    return meter


def _each(function: Callable, outputs: list[Any]) -> Any:
    """``function`` of the values that lie at one place in each output, in the outputs' form."""
    first = outputs[0]
    if isinstance(first, dict):
        return {key: _each(function, [each[key] for each in outputs]) for key in first}
    if isinstance(first, tuple | list):
        return tuple(_each(function, list(parts)) for parts in zip(*outputs, strict=True))
    return None if first is None else function(outputs)


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    other = next((part for part in parts if np.shape(part)[1:] != np.shape(parts[0])[1:]), None)
    if np.ndim(parts[0]) == 0 or other is not None:
        raise ValueError(
            f"Trainer.test: an output is {np.shape(parts[0])} in the first batch and "
            f"{np.shape(parts[-1] if other is None else other)} in a later one; return one row "
            "per sample, on axis 0, all of one shape"
        )
    return np.concatenate(parts)


def _inputs(trainer: "Trainer", data: object) -> Iterator[Any]:
    """The inputs of each batch. Rows that are not a distributor's hold inputs alone."""
    if isinstance(data, NdarrayDistributor):
        for rows in _cut(len(data), trainer.batch_size):
            yield feed.split(trainer.model, data[rows].data())[0]
    elif isinstance(data, Mapping) or sources.is_indexable(data) or sources.is_sparse(data):
        columns = sources.Columns("Trainer.test", "data", data)
        columns.require_numbers("Trainer.test")
        yield from map(columns.take, _cut(columns.length, trainer.batch_size))
    else:
        for batch in Feed("test", data, trainer.batch_size).open(False):
            yield feed.split(trainer.model, as_numpy(batch))[0]


def _cut(length: int, size: int | None) -> list[np.ndarray]:
    return np.split(np.arange(length), range(size, length, size) if size else [])


def predict(trainer: "Trainer", data: object) -> Any:
    with inferring(trainer):
        results = (feed.run(trainer.model, x) for x in _inputs(trainer, data))
        outputs = [trees.map_leaves(to_value, result) for result in results]
    if not outputs:
        raise ValueError("Trainer.test: the data gave no batch; an iterator serves only once")
    return _each(_joined, outputs)
