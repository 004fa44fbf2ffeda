"""Keeping what a ReNom-style op stored in ``attrs`` safe from later writes."""

from typing import Any

import numpy as np

from ..cuda.gpuvalue import GPUValue
from ..cuda.lowering.fusion import Pending
from . import dispatch
from .record import Attrs
from .storage import Storage

_ARRAYS = np.ndarray | GPUValue


def protect(attrs: Attrs, arguments: Any) -> None:
    """Copy the arrays that the caller could still change, and take leases on the leaves."""
    given: list[Any] = []
    dispatch.map_nodes(given.append, arguments, _ARRAYS)
    attrs._held = {}

    def keep(value: Any) -> Any:
        if isinstance(value, Storage):
            if not value.attrs._recorded_at:  # type: ignore[attr-defined]
                raw = value._value_at_hand()
                box = value._lend(raw)
                if isinstance(box, Pending) and box is not raw:
                    attrs._held[id(value)] = box, raw
            return value
        if isinstance(value, GPUValue):
            shared = value._read_only or any(value is other for other in given)
        else:
            hosts = (np.asarray(other) for other in given if isinstance(other, np.ndarray))
            shared = any(np.may_share_memory(value, other) for other in hosts)
        return value.copy() if shared else value

    vars(attrs).update(dispatch.map_nodes(keep, vars(attrs), _ARRAYS))


def restore(attrs: Attrs) -> None:
    """Put the values that the op saw in place of leaves that were overwritten since."""

    def as_it_was(node: Any) -> Any:
        box, raw = attrs._held.get(id(node), (None, None))
        return node if box is None or box.array is raw else node._with_value(box.array)

    if attrs._held:
        vars(attrs).update(dispatch.map_nodes(as_it_was, vars(attrs)))
