"""Running a user's ReNom-style hooks, and keeping what they stored safe from later writes."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ..base import trees
from ..base.types import Array
from ..cuda import arrays
from ..cuda.gpuvalue import GPUValue
from ..cuda.lowering.pending import Pending
from . import modes
from .grads import Grads
from .storage import Storage, raw_of

if TYPE_CHECKING:
    from .node import Node

_ARRAYS = np.ndarray | GPUValue


def call(hook: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    with modes.using(recording=False, in_hook=True, interceptors=()):
        return hook(*args, **kwargs)


def converting(update: Callable[..., Any]) -> Callable[..., Any]:
    """A user's ``_update_diff``, given each gradient as `Grads.get` would give it."""

    @functools.wraps(update)
    def converted(self: "Node", context: Grads, dy: Array, **kwargs: object) -> Any:
        dy, context._has_foreign = self._as_gradient(context._fit(self, dy)), True
        return update(self, context, dy, **(kwargs or context._kwargs))

    return converted


def protect(attributes: dict[str, Any], arguments: Any) -> dict[int, Any]:
    """Copy the arrays that the caller could still change. Gives the loans taken from leaves."""
    given = trees.leaves(arguments, _ARRAYS)
    loans: dict[int, Any] = {}

    def keep(value: Any) -> Any:
        if isinstance(value, Storage):
            if not value._record.time:
                raw = value._value_at_hand()
                loan = value._lend(raw)
                if isinstance(loan, Pending) and loan is not raw:
                    loans[id(value)] = loan, raw
            return value
        if isinstance(value, GPUValue):
            shared = value._read_only or any(value is other for other in given)
        else:
            hosts = (np.asarray(other) for other in given if isinstance(other, np.ndarray))
            shared = any(np.may_share_memory(value, other) for other in hosts)
        return value.copy() if shared else value

    attributes.update(trees.map_leaves(keep, attributes, _ARRAYS))
    return loans


def backward(
    node: "Node", attributes: dict[str, Any], context: Grads, dy: Array, **kwargs: object
) -> None:
    """Call the node's backward hook, with leaves that were overwritten since as they were."""
    if context._create_graph:
        raise TypeError(
            f"grad: {type(node).__name__} has its own _backward_cpu, which create_graph=True "
            "cannot differentiate; write it as an rm.Op with a `gradients` formula"
        )
    record, context._has_foreign = node._record, True

    def as_it_was(leaf: "Node") -> "Node":
        loan, raw = record.extra.get(id(leaf), (None, None))
        return leaf if loan is None or loan.array is raw else leaf._with_value(loan.array)

    if record.saved is None and record.extra:
        attributes.update(trees.map_leaves(as_it_was, attributes, Storage))
    dy = arrays.copy(arrays.to_device(raw_of(dy, node.dtype), record.on_gpu))  # Hooks may write.
    if record.on_gpu:
        call(node._backward_gpu, context, GPUValue._wrap(dy), **kwargs)
    else:
        call(node._backward_cpu, context, dy, **kwargs)
