"""Undoing what the forward pass of a failed step did to the model."""

from typing import Any

from ..cuda import runtime
from ..layers.batch_norm import BatchNormalize
from ..layers.model import Model


class Rollback:
    """If the block raises, batch norm's running statistics go back to what they were.

    One NaN would stay in them for ever. On the GPU it does nothing, as a step must not wait.
    """

    def __init__(self, model: Model) -> None:
        self._layers = [each for each in model.iter_models() if isinstance(each, BatchNormalize)]
        self._before: list[tuple[BatchNormalize, Any, Any]] = []

    def __enter__(self) -> None:
        layers = [] if runtime.active else self._layers
        self._before = [(layer, layer._mov_mean, layer._mov_std) for layer in layers]

    def __exit__(self, error: Any, *details: object) -> None:
        if error is not None:
            for layer, mean, variance in self._before:
                layer._mov_mean, layer._mov_std = mean, variance
