"""A Trainer's passes in inference mode: scoring a data set, and predicting."""

from typing import Any

import numpy as np

from ..core import modes, to_value
from ..data import sources
from ..data.distributor import NdarrayDistributor
from .checks import check_data
from .epoch import Batches
from .meter import Meter


def measure(trainer: Any, data: Any) -> Meter:
    """This rank's part of the loss and the metrics."""
    check_data("test", data)
    meter = Meter(trainer._metrics)
    with (
        Batches(data, trainer.batch_size, False, trainer._parallel, trainer.prefetch) as batches,
        trainer.model._inferring(True),
        modes.no_grad(),
        trainer._precision(),
    ):
        for nth, (x, y, (rows, share)) in enumerate(batches):
            with modes.using(in_model=True):  # Leaves the output on the GPU.
                output = trainer.model(x)
            meter.add(nth, trainer.loss_func(output, y), output, y, rows, share)
    return meter


def _each(function: Any, outputs: list[Any]) -> Any:
    """``function`` of the values that lie at one place in each output, in the outputs' form."""
    first = outputs[0]
    if isinstance(first, dict):
        return {key: _each(function, [each[key] for each in outputs]) for key in first}
    if isinstance(first, tuple | list):
        return tuple(_each(function, list(parts)) for parts in zip(*outputs, strict=True))
    return None if first is None else function(outputs)


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    if np.ndim(parts[0]) == 0 or len({np.shape(part)[1:] for part in parts}) > 1:
        raise ValueError(
            f"Trainer.test: an output is {np.shape(parts[0])} in the first batch and "
            f"{np.shape(parts[-1])} in the last; return one row per sample, on axis 0"
        )
    return np.concatenate(parts)


def predict(trainer: Any, data: Any) -> Any:
    is_distributor = isinstance(data, NdarrayDistributor)
    data = data if is_distributor else sources.column("Trainer.test", "data", data)
    positions, outputs = np.arange(len(data)), []
    with trainer.model._inferring(True), modes.no_grad(), trainer._precision():
        for start in range(0, max(len(data), 1), trainer.batch_size):
            rows = positions[start : start + trainer.batch_size]
            x = data[rows].x if is_distributor else sources.take(data, rows)
            outputs.append(_each(lambda parts: to_value(parts[0]), [trainer.model(x)]))
    return _each(_joined, outputs)
