"""Finding weights that a model reaches but does not hold, in order to say so."""

import dis
import gc
from collections import deque
from collections.abc import Iterator
from itertools import islice
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np

from ...core import Grads, Node, Variable
from . import tree, weights
from .params import Params

_DEPTH, _MOST_ITEMS, _MOST_OBJECTS = 4, 256, 5000
_CONTAINERS = list, tuple, dict, set, frozenset, deque
_ENDS = tree.Branch, Node, Grads, Params, type, ModuleType
HOLD_IT = "keep it in an attribute, list or dict of the model, or freeze() it"


def trains(node: Node) -> bool:
    return node._auto_update and not node.prevent_update


def _globals_of(function: FunctionType) -> list[object]:
    space = function.__globals__
    names = [n for n in function.__code__.co_names if isinstance(space.get(n), tree.Branch | Node)]
    steps = dis.get_instructions(function) if names else ()  # Attributes are among those names.
    return [space[s.argval] for s in steps if s.opname == "LOAD_GLOBAL" and s.argval in names]


def contents(value: object) -> list[object]:
    """What a function closes over, a container's first items, or an object's attributes."""
    if isinstance(value, FunctionType):
        defaults = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
        return [*gc.get_referents(*value.__closure__ or ()), *defaults]
    if isinstance(value, _CONTAINERS):
        return list(islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS))
    if isinstance(value, np.ndarray) and value.dtype == object:
        return list(value.flat[:_MOST_ITEMS])
    attributes = getattr(value, "__dict__", None)
    return [*(attributes.values() if attributes else ()), *gc.get_referents(value)]


def _referents(value: object, held: set[int]) -> list[object]:
    found = contents(value)
    if isinstance(value, FunctionType):
        return found + _globals_of(value)
    # An object that holds one of the layers, as a trainer does, is their owner and not a part.
    is_part = isinstance(value, (*_CONTAINERS, np.ndarray)) or held.isdisjoint(map(id, found))
    return found if is_part else []


def _attributes(model: tree.Branch) -> dict[str, object]:
    """A model's attributes, with its slots and what its classes hold for it."""
    declared = {
        name: getattr(model, name, None)
        for kind in type(model).__mro__
        for name, value in vars(kind).items()
        if isinstance(value, tree.Branch | Variable | MemberDescriptorType)
    }
    return {"forward": getattr(type(model), "forward", None)} | declared | vars(model)


def reached(root: tree.Branch) -> Iterator[tuple[str, object]]:
    """What lies near a model beside its layers and weights, each with its attribute."""
    entries = tree.entries(root)
    held = {id(model) for _, model, _ in entries}
    seen = held | {id(slot.node) for slot in weights.slots(entries[0][1])}
    queue = deque(
        (tree.dotted((*path[1:], name)), value, 0)
        for path, model, _ in entries
        for name, value in _attributes(model).items()
    )
    most = len(seen) + len(queue) + _MOST_OBJECTS
    while queue and len(seen) < most:
        name, value, depth = queue.popleft()
        if id(value) not in seen:
            seen.add(id(value))
            yield name, value
            if depth < _DEPTH and not isinstance(value, _ENDS):
                queue += [(name, item, depth + 1) for item in _referents(value, held)]


def find(root: Any) -> list[tuple[str, tree.Branch | Variable]]:
    """Layers and trained Variables in objects, classes and functions, each with its attribute."""
    found: list[tuple[str, tree.Branch | Variable]] = []
    known = {id(slot.node) for slot in weights.slots(root)}
    for name, value in reached(root):
        if isinstance(value, tree.Branch):
            inside = tree.models(value)
            nodes = [node for each in inside for node in each.params.values() if trains(node)]
            if id(root) not in map(id, inside) and not known.issuperset(map(id, nodes)):
                found.append((name, value))
        elif isinstance(value, Variable) and trains(value) and not value._owners:
            found.append((name, value))
    return found
