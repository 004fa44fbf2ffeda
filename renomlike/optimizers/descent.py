"""What `Grads.update` does: which Variables move, and by what."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..base.types import Array
from ..core import Grads, Node, complain, no_grad
from ..cuda import arrays, runtime
from ..cuda.lowering import fusion
from . import real_parts


def updatable(grads: Grads) -> list[Node]:
    """The Variables that have a gradient and may be changed."""
    return [node for node in grads._auto_updates if not node.prevent_update]


def subtract(nodes: Sequence[Node], steps: Sequence[Any]) -> None:
    """``node -= step``, in place, on the active device. If one step does not fit, none is taken."""
    for node, step in zip(nodes, list(map(Grads()._fit, nodes, steps)), strict=True):
        step = arrays.to_device(step, runtime.active)
        if not runtime.active:
            node._begin_host_write()[...] -= step
            node._end_host_write()
        elif node.dtype.kind == "c":
            node._overwrite(fusion.force(node._device_value()) - fusion.force(step))
        else:
            operands = node._device_value(), step
            difference = fusion.defer(np.subtract, operands, node.shape, node.dtype)
            node._overwrite(fusion.force(difference))


def _chosen(grads: Grads, models: list[Any]) -> list[Node]:
    """What is to move. An update that misses its aim is reported; one that is prevented is not."""
    nodes = updatable(grads)
    if any([node._successor is not None and not node._owners for node in nodes]):
        complain(
            "update: astype has replaced a weight that these gradients are for, so the model's "
            "own does not move; compute the loss again, from the weights that the model has now"
        )
    if nodes and not models:
        return nodes
    reached = set(map(id, grads._auto_updates))
    own = {id(node) for model in models for node in model.params.values()}
    if reached and reached <= own:
        return nodes
    own.update(id(node) for model in models for node in model._own_parameters().values())
    within = [reached.intersection(map(id, model.parameters().values())) for model in models]
    if any(found and own.isdisjoint(found) for found in within):
        complain(
            "update: models= takes a model's own params and not its children's, so one that it "
            "names does not move; pass models=model.iter_models()"
        )
    elif not (any(within) if models else reached):
        complain(
            "update: no gradient reached a Variable that it may change, so nothing moves; "
            "compute the loss inside `with model.train():` and outside rm.no_grad()"
        )
    return [node for node in nodes if id(node) in own]


def _uphill(node: Node, gradient: Array) -> Array:
    """For a complex Variable that is the conjugate of its gradient."""
    return fusion.force(gradient).conj() if node._memory.dtype.kind == "c" else gradient


def descend(grads: Grads, opt: Any, models: Iterable[Any]) -> None:
    if isinstance(opt, type) or not (opt is None or callable(opt) or hasattr(opt, "_update")):
        raise TypeError(
            f"update: opt is {opt!r}; pass an optimizer such as rm.Sgd(lr=0.1), or a function"
        )
    nodes = _chosen(grads, [models] if hasattr(models, "params") else list(models or ()))
    with no_grad():
        gradients = list(map(grads._raw, nodes))
        if real_parts.any_complex(nodes):
            gradients = list(map(_uphill, nodes, gradients))
        if hasattr(opt, "_update"):
            opt._update(nodes, gradients)
        elif opt is None:
            subtract(nodes, gradients)
        else:
            subtract(nodes, list(map(opt, map(Node._as_gradient, nodes, gradients), nodes)))


Grads._descend = descend
