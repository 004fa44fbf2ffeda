"""Finding a model's children in its attributes, lists and dicts."""

import functools
from collections.abc import Iterable, Iterator
from itertools import chain, compress
from typing import Any

import numpy as np

from .params import Params

Path = tuple[str, ...]
_CONTAINERS = (list, tuple, dict)


@functools.lru_cache(maxsize=1024)
def _may_hold_child(kind: type) -> bool:
    return kind is not Params and issubclass(kind, (Branch, *_CONTAINERS))


def _found_in(name: str, container: Any, kind: type) -> Iterator[tuple[str, Any]]:
    for key, item in container.items() if isinstance(container, dict) else enumerate(container):
        if isinstance(item, kind):
            yield f"{name}.{key}", item
        elif isinstance(item, _CONTAINERS) and type(item) is not Params:
            yield from _found_in(f"{name}.{key}", item, kind)


def _gather(values: Iterable[Any], direct: list[Any], contained: list[Any], met: list[Any]) -> None:
    """`Branch._held` for children, without their names. ``met`` gains the containers."""
    for value in compress(values, map(_may_hold_child, map(type, values))):
        if isinstance(value, Branch):
            direct.append(value)
        else:
            met.append(value.values() if isinstance(value, dict) else value)
            _gather(met[-1], contained, contained, met)


class _Survey:
    """A model's descendants, kept because every ``train()`` block needs them.

    It stays true while all attributes and items in the tree are the same objects. It holds the
    descendants and the containers, so that nothing else can take their ids, but not the root.
    """

    def __init__(self, root: "Branch") -> None:
        stack, found = [root], {}
        containers: list[Any] = []
        while stack:
            model = stack.pop()
            if id(model) not in found:
                found[id(model)] = model
                direct: list[Any] = []
                contained: list[Any] = []
                _gather(model.__dict__.values(), direct, contained, containers)
                stack += reversed(direct + contained)
        self.descendants = list(found.values())[1:]
        # An old list of activations must not be kept alive.
        kinds = set(map(type, chain.from_iterable(containers)))
        self.may_be_kept = not any(issubclass(kind, np.ndarray) for kind in kinds)
        self._places = [model.__dict__.values() for model in self.descendants] + containers
        self._stamp = self._stamp_of(root)

    def _stamp_of(self, root: "Branch") -> Any:
        values = [*root.__dict__.values(), *chain.from_iterable(self._places)]
        return [*map(id, values)], [*map(type, values)], [*map(len, self._places)]

    def is_true_of(self, root: "Branch") -> bool:
        return self._stamp == self._stamp_of(root)


class Branch:
    """The part of `Model` that knows its children."""

    params: Any

    def _held(self, kind: type) -> list[tuple[str, Any]]:
        """What this holds of a kind, by every name: attributes, then items like ``blocks.0``."""
        named: list[tuple[str, Any]] = []
        contained: list[tuple[str, Any]] = []
        for name, value in self.__dict__.items():
            if isinstance(value, kind):
                named.append((name, value))
            elif type(value) is not Params and isinstance(value, _CONTAINERS):
                contained += _found_in(name, value, kind)
        return named + contained

    def _children(self) -> list[tuple[str, Any]]:
        """Each child once, under its first name."""
        found: dict[int, tuple[str, Any]] = {}
        for entry in self._held(Branch):
            found.setdefault(id(entry[1]), entry)
        return list(found.values())

    def _walk(self) -> Iterator[tuple[Path, Any]]:
        """This model and its descendants with their paths, depth first, each once."""
        stack: list[tuple[Path, Any]] = [(("root",), self)]
        seen = set()
        while stack:
            path, model = stack.pop()
            if id(model) not in seen:
                seen.add(id(model))
                yield path, model
                stack += [((*path, name), child) for name, child in reversed(model._children())]

    def _models(self) -> list[Any]:
        """The models of `_walk`, in its order, in much less time."""
        params = self.params
        survey = params._survey
        if survey is None or not survey.is_true_of(self):
            survey = _Survey(self)
            object.__setattr__(params, "_survey", survey if survey.may_be_kept else None)
        return [self, *survey.descendants]
