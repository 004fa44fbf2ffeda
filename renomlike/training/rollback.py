"""Undoing what a forward pass did to the model."""

import contextlib
from collections.abc import Iterator

import numpy as np

from ..cuda import random, runtime
from ..layers.model import Model


class Statistics:
    """If the block raises, running statistics go back to what `note` saw, or to their start at 0.

    One NaN would stay in them for ever. On the GPU it does nothing, as a step must not wait.
    """

    def __init__(self) -> None:
        self._model: Model | None = None
        self._before: dict[tuple[int, str], np.ndarray] = {}

    def note(self, model: Model) -> None:
        """Call this as ``model.train()`` begins, which has just searched the model for layers."""
        if not runtime.active and (survey := model._params._survey):
            self._model, self._before = model, {}
            for layer in model, *survey.descendants:
                for name, variable in layer._running_statistics().items():
                    self._before[id(layer), name] = variable.as_ndarray()

    def __enter__(self) -> None:
        self._model = None

    def __exit__(self, kind: object, *error: object) -> None:
        for layer in self._model.iter_models() if kind and self._model is not None else ():
            for name, variable in layer._running_statistics().items():
                before = self._before.get((id(layer), name), 0)
                variable.copy_from(np.resize(before, variable.shape))


@contextlib.contextmanager
def always(model: Model) -> Iterator[None]:
    """Afterwards lazy layers are unbuilt again, and attributes, such as carried state, as before.

    No weight is copied, so the block must not write to one.
    """
    layers = list(model.iter_models())
    params = [(layer.params, dict(layer.params)) for layer in layers]
    attributes = [vars(layer) for layer in layers]
    inner = [each for own in attributes for each in own.values() if type(each) in (list, dict)]
    copies = [(each, each.copy()) for each in (*attributes, *inner)]
    device_random = random.host_state()
    try:
        yield
    finally:
        for held, items in params:
            for name in held.keys() - items.keys():
                del held[name]
        for container, items in copies:
            container.clear()
            container.extend(items) if isinstance(container, list) else container.update(items)
        if not np.array_equal(device_random, random.host_state()):
            random.set_host_state(device_random)
