"""Undoing what a forward pass did to the model."""

import contextlib
from collections.abc import Iterator

import numpy as np

from ..cuda import random, runtime
from ..layers.model import Model, weights


@contextlib.contextmanager
def on_failure(model: Model) -> Iterator[None]:
    """If the block raises, running statistics go back to what they were, or to their start at 0.

    One NaN would stay in them for ever. On the GPU it does nothing, as a step must not wait.
    """
    found = {} if runtime.active else weights.statistics(model)
    before = {name: variable.as_ndarray() for name, variable in found.items()}
    try:
        yield
    except BaseException:
        for name, variable in () if runtime.active else weights.statistics(model).items():
            variable.copy_from(np.resize(before.get(name, 0), variable.shape))
        raise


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
