"""Finding a model's children in its attributes, lists and dicts."""

import functools
from collections.abc import Iterable, Iterator
from itertools import compress
from typing import Any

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


def _gather(values: Iterable[Any], direct: list[Any], contained: list[Any]) -> None:
    """`Branch._held` for children, without their names: every ``train()`` block runs it."""
    for value in compress(values, map(_may_hold_child, map(type, values))):
        if isinstance(value, Branch):
            direct.append(value)
        else:
            _gather(value.values() if isinstance(value, dict) else value, contained, contained)


class Branch:
    """The part of `Model` that knows its children."""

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
        stack: list[Any] = [self]
        found: dict[int, Any] = {}
        while stack:
            model = stack.pop()
            if id(model) not in found:
                found[id(model)] = model
                direct: list[Any] = []
                contained: list[Any] = []
                _gather(model.__dict__.values(), direct, contained)
                if direct or contained:
                    stack += reversed(direct + contained)
        return list(found.values())
