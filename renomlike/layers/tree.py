"""Finding the layers and Variables in a model's attributes, lists, tuples and dicts."""

import functools
from collections.abc import Hashable, Iterator
from itertools import chain, compress
from typing import Any, Self

from ..core import Variable
from .params import Container, Data, Params, values_of

Path = tuple[str, ...]
Keys = tuple[Hashable, ...]
"""An attribute's name, then the indices that lead from it to an item."""

_LARGE = 256


@functools.lru_cache(maxsize=1024)
def _is_notable(kind: type) -> bool:
    return kind is not Params and issubclass(kind, Branch | Variable | Container)


def dotted(keys: Keys) -> str:
    return ".".join(map(str, keys))


class Survey:
    """A model's descendants and held Variables, kept because every step needs them.

    It keeps neither the root nor any container alive.

    Attributes:
        descendants: Depth first, each once.
        variables: Those in the attributes and containers of the root and its descendants.
        ids: The ids of the descendants.
    """

    def __init__(self, root: "Branch") -> None:
        self.descendants: list[Any] = []
        self.variables: list[Variable] = []
        self._data = Data()
        for _, model, members in root._walk_members():
            self.descendants += [] if model is root else [model]
            self.variables += [member for _, member in members if isinstance(member, Variable)]
            self._data.update(model.params._data)
        self.ids = frozenset(map(id, self.descendants))
        self._outline = list(self._levels(root))

    def _levels(self, root: "Branch") -> Iterator[tuple[list[int], list[type], list[int]]]:
        """All that a search depends on, for each depth of containers, in few steps of Python."""
        places: list[Any] = [vars(model).values() for model in (root, *self.descendants)]
        while places:
            values = [*chain.from_iterable(places)]
            kinds, lengths = [*map(type, values)], [*map(len, places)]
            places, members = [], []
            for value in compress(values, map(_is_notable, kinds)):
                if not isinstance(value, Container):
                    members.append(id(value))
                elif not (id(value) in self._data and self._data.has(value)):
                    places.append(value.values() if isinstance(value, dict) else value)
            yield lengths, kinds, members

    def is_true_of(self, root: "Branch") -> bool:
        return all(map(tuple.__eq__, self._outline, self._levels(root)))


class Branch:
    """The part of `Model` that knows what it holds."""

    @property
    def params(self) -> Params:
        """This model's own parameters, by name or attribute. A whole dict can be assigned."""
        try:
            return self.__dict__["_params"]
        except KeyError:
            return self.__dict__.setdefault("_params", Params())

    @params.setter
    def params(self, items: Any) -> None:
        self.params.replace(items)

    def _members(self) -> list[tuple[Keys, Any]]:
        """Its own layers and Variables, by every name: attributes first, then items."""
        params, data = self.params, Data()
        found: list[tuple[Keys, Any]] = []

        def search(container: Container, above: Keys) -> int:
            size = len(container)
            items = container.items() if isinstance(container, dict) else enumerate(container)
            for key, item in compress(items, map(_is_notable, map(type, values_of(container)))):
                if not isinstance(item, Container):
                    found.append(((*above, key), item))
                    continue
                before = len(found)
                if not params._data.has(item):
                    inside = search(item, (*above, key))
                    if inside <= _LARGE or len(found) > before:
                        size += inside
                        continue
                data.add(item)
            return size

        search(vars(self), ())
        params._data = data
        return sorted(found, key=lambda member: len(member[0]) > 1)

    def _children(self, members: list[tuple[Keys, Any]] | None = None) -> list[tuple[str, Self]]:
        """Each child once, under its first name."""
        found: dict[int, tuple[str, Any]] = {}
        for keys, member in self._members() if members is None else members:
            if isinstance(member, Branch) and id(member) not in found:
                found[id(member)] = dotted(keys), member
        return list(found.values())

    def _walk_members(
        self, afresh: bool = False
    ) -> Iterator[tuple[Path, Self, list[tuple[Keys, Any]]]]:
        """This model and its descendants, depth first, each once, with their paths and members.

        Args:
            afresh: Whether to search even the containers that held only data last time.
        """
        stack: list[tuple[Path, Self]] = [(("root",), self)]
        seen = set()
        while stack:
            path, model = stack.pop()
            if id(model) not in seen:
                seen.add(id(model))
                if afresh:
                    model.params._data, model.params._survey = Data(), None
                members = model._members()
                yield path, model, members
                children = reversed(model._children(members))
                stack += [((*path, name), child) for name, child in children]

    def _walk(self, afresh: bool = False) -> list[tuple[Path, Self]]:
        return [(path, model) for path, model, _ in self._walk_members(afresh)]

    def _other_names(self) -> list[tuple[str, str]]:
        """The first dotted name of each layer that is held in several places, with each other."""
        entries = list(self._walk_members())
        paths = {id(model): path for path, model, _ in entries}
        pairs = []
        for path, _, members in entries:
            for keys, member in members:
                first, other = paths.get(id(member)), (*path, dotted(keys))
                if first is not None and first not in (other, path[: len(first)]):  # No parent.
                    pairs.append((dotted(first[1:]), dotted(other[1:])))
        return pairs

    def _survey(self) -> Survey:
        params = self.params
        if params._survey is None or not params._survey.is_true_of(self):
            params._survey = Survey(self)
        return params._survey

    def _models(self) -> list[Self]:
        """The models of `_walk`, in its order, in much less time."""
        return [self, *self._survey().descendants]
