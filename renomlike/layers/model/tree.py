"""Finding the layers and Variables in a model's attributes, lists, tuples and dicts."""

import functools
import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import chain, compress
from typing import Any, Self

from ...core import Variable, complain
from .params import Container, Data, Params, values_of

Path = tuple[str, ...]
Keys = tuple[Hashable, ...]
"""An attribute's name, then the indices that lead from it to an item."""
Members = list[tuple[Keys, Any]]
Containers = tuple[list[dict], list[Container]]
"""Dicts, and the lists and tuples."""

_LARGE = 256


@functools.lru_cache(maxsize=1024)
def _is_notable(kind: type) -> bool:
    return kind is not Params and issubclass(kind, Branch | Variable | Container)


def dotted(keys: Keys) -> str:
    return ".".join(map(str, keys))


def item_at(container: Any, keys: Iterable[Hashable]) -> Any:
    for key in keys:
        container = container[key]
    return container


class _Level:
    """What a search saw at one depth of the ``holders``, as lists that are quick to compare."""

    def __init__(self, found: Containers, holders: set[int], seen: set[int]) -> None:
        def role(value: object) -> str:
            if isinstance(value, Container) and id(value) in holders and _is_new(value, seen):
                return "dict" if isinstance(value, dict) else "row"
            return "member" if isinstance(value, Branch | Variable) else ""

        values = _values(*found)
        roles = list(map(role, values))
        self._members, self._dicts, self._rows = (
            [k for k, each in enumerate(roles) if each == wanted]
            for wanted in ("member", "dict", "row")
        )
        self._is_other = [not each for each in roles]
        self._outline, self._contents = _outline(*found), self._describe(values)

    def _describe(self, values: list[Any]) -> list[object]:
        pick = values.__getitem__
        return [*map(id, map(pick, self._members)), *map(type, map(pick, self._dicts + self._rows))]

    def below(self, found: Containers, others: list[Any]) -> Containers | None:
        """The holders one deeper, or None if these have changed. The rest goes to ``others``."""
        values = _values(*found)
        if _outline(*found) != self._outline or self._describe(values) != self._contents:
            return None
        others += compress(values, self._is_other)
        return [*map(values.__getitem__, self._dicts)], [*map(values.__getitem__, self._rows)]


def _values(dicts: list[dict], rows: list[Container]) -> list[Any]:
    return [*chain(*map(dict.values, dicts), *rows)]


def _outline(dicts: list[dict], rows: list[Container]) -> list[Any]:
    return [*map(len, dicts + rows), *chain(*dicts)]


def _holders(everything: list[tuple[Path, Any, Members]]) -> set[int]:
    """The ids of the containers that lead to a member."""
    found = set()
    for _, model, members in everything:
        for keys, _ in members:
            container = vars(model)
            for key in keys[:-1]:
                container = container[key]
                found.add(id(container))
    return found


def _count_plain(values: list[Any], data: Data, seen: set[int]) -> float:
    """The number of values at all depths, but for `data`; infinity if a member is among them."""
    count = len(values)
    while kinds := set(filter(_is_notable, set(map(type, values)))):
        if not all([issubclass(kind, Container) for kind in kinds]):
            return math.inf
        containers, values = compress(values, map(kinds.__contains__, map(type, values))), []
        for each in containers:
            if type(each) is tuple and id(each) not in data:  # Most are a layer's sizes.
                values += each
            elif not data.has(each) and _is_new(each, seen):
                values += values_of(each)
        count += len(values)
    return count


def _is_new(container: Container, seen: set[int]) -> bool:
    """Whether to search a container. One that can hold itself is searched only once."""
    if id(container) in seen:
        return False
    if not isinstance(container, tuple):
        seen.add(id(container))
    return True


class Survey:
    """What a search of a model found, kept because every step needs it.

    It keeps neither the root nor any container alive.

    Attributes:
        members: The root's own layers and Variables.
        entries: For each descendant, depth first and once: its path, itself and its members.
        descendants: The models among those.
        variables: Those in the attributes and containers of the root and its descendants.
        loose: Each model, held weakly, with the keys at which it has a trained Variable.
        ids: The ids of the descendants.
    """

    def __init__(self, root: "Branch", afresh: bool) -> None:
        everything = list(_descend(root, afresh))
        self.members, self.entries = everything[0][2], everything[1:]
        self.descendants = [model for _, model, _ in self.entries]
        held = [member for *_, members in everything for _, member in members]
        self.variables = [member for member in held if isinstance(member, Variable)]
        self.loose = [
            (weakref.ref(model), keys)
            for _, model, members in everything
            for keys, member in members
            if isinstance(member, Variable) and member._auto_update
        ]
        self.ids = frozenset(map(id, self.descendants))
        self._data, self._levels = Data(), []
        for _, model, _ in everything:
            self._data.update(model._params._data)
        found, holders = self._top(root), _holders(everything)
        seen: set[int] = set()
        while any(found):
            self._levels.append(_Level(found, holders, seen))
            found = self._levels[-1].below(found, []) or ([], [])
        # A log may grow without a new search, until it is large enough to be set aside as `Data`.
        self._most_others = self._count_others(root) + _LARGE

    def _top(self, root: "Branch") -> Containers:
        return [model.__dict__ for model in (root, *self.descendants)], []

    def _count_others(self, root: "Branch") -> float:
        """The number of values that are no members; infinity if the members have changed."""
        found = self._top(root)
        others: list[Any] = []
        holders: set[int] = set()
        for level in self._levels:
            if (below := level.below(found, others)) is None:
                return math.inf
            found = below
            holders.update(map(id, chain(*found)))
        return _count_plain(others, self._data, holders)

    def is_true_of(self, root: "Branch") -> bool:
        return self._count_others(root) < self._most_others


class _NewParams:
    """Gives a model its `Params` on first use, since subclasses need not call ``__init__``."""

    def __get__(self, model: object, owner: type | None = None) -> Params:
        return Params() if model is None else vars(model).setdefault("_params", Params())


class Branch:
    """The part of `Model` that holds things.

    The searches below are functions, since a user's attribute may have any name, ``_models`` too.
    """

    _params = _NewParams()

    @property
    def params(self) -> Params:
        """This model's own parameters, by name or attribute. A whole dict can be assigned."""
        return self._params

    @params.setter
    def params(self, items: Any) -> None:
        is_lazy = hasattr(self, "weight_initiallize") and items is not self.params
        if is_lazy and type(items) is Params and not items:
            complain(
                "params: the other layer has no weights yet, so each will draw its own; to tie "
                "them, call it on a batch first, or give it input_size"
            )
        self.params.replace(items)

    def _walk(self) -> list[tuple[Path, Self]]:
        return [(path, model) for path, model, _ in entries(self)]


class _Search:
    """One pass over a model's own containers. ``known`` are those that held only data last time."""

    def __init__(self, known: Data) -> None:
        self.found: Members = []
        self.data, self._known = Data(), known
        self._seen: set[int] = set()

    def enter(self, container: Container, above: Keys) -> int:
        """Search a container, and count its items at every depth, but for those of `data`."""
        size, found = len(container), self.found
        items = container.items() if isinstance(container, dict) else enumerate(container)
        for key, item in compress(items, map(_is_notable, map(type, values_of(container)))):
            if not isinstance(item, Container):
                found.append(((*above, key), item))
            elif self._known.has(item):
                self.data.add(item)
            elif _is_new(item, self._seen):
                before, inside = len(found), self.enter(item, (*above, key))
                if inside > _LARGE and len(found) == before:
                    self.data.add(item)
                else:
                    size += inside
        return size


def members_of(model: Branch) -> Members:
    """A model's own layers and Variables, by every name: attributes first, then items."""
    search = _Search(model._params._data)
    search.enter(vars(model), ())
    model._params._data = search.data
    fixed = [keys for keys, x in search.found if isinstance(x, Variable) and not x._auto_update]
    model._params._buffers |= {keys[0] for keys in fixed if len(keys) == 1}
    return sorted(search.found, key=lambda member: len(member[0]) > 1)


def children(root: Branch, members: Members | None = None) -> list[tuple[str, Any]]:
    """Each child once, under its first name."""
    found: dict[int, tuple[str, Any]] = {}
    for keys, member in members_of(root) if members is None else members:
        if isinstance(member, Branch) and id(member) not in found:
            found[id(member)] = dotted(keys), member
    return list(found.values())


def _descend(root: Branch, afresh: bool) -> Iterator[tuple[Path, Any, Members]]:
    stack: list[tuple[Path, Any]] = [(("root",), root)]
    seen = set()
    while stack:
        path, model = stack.pop()
        if id(model) not in seen:
            seen.add(id(model))
            if afresh:
                model._params._data, model._params._survey = Data(), None
            members = members_of(model)
            yield path, model, members
            below = reversed(children(model, members))
            stack += [((*path, name), child) for name, child in below]


def survey(root: Branch, afresh: bool = False) -> Survey:
    """What a tree holds. ``afresh`` searches even the containers that held only data."""
    found = root._params._survey
    if afresh or found is None or not found.is_true_of(root):
        found = root._params._survey = Survey(root, afresh)
    return found


def entries(root: Branch, afresh: bool = False) -> list[tuple[Path, Any, Members]]:
    """A model and its descendants, depth first, each once, with their paths and members."""
    found = survey(root, afresh)
    return [(("root",), root, found.members), *found.entries]


def models(root: Branch) -> list[Any]:
    return [root, *survey(root).descendants]


def nearest_with_own(root: Branch, method: Callable[..., object]) -> Iterator[Any]:
    """The descendants that override this method, but for those that only such a one holds."""
    found = survey(root)
    unseen = {id(model): members for _, model, members in found.entries}
    waiting = [found.members]
    for members in waiting:
        for _, member in members:
            if (inside := unseen.pop(id(member), None)) is None:
                continue
            if getattr(getattr(member, method.__name__), "__func__", None) is method:
                waiting.append(inside)
            else:
                yield member


def other_names(root: Branch) -> dict[str, list[str]]:
    """By the first dotted name of each layer that is held in several places, its other ones."""
    found = entries(root)
    paths = {id(model): path for path, model, _ in found}
    names: dict[str, list[str]] = {}
    for path, _, members in found:
        for keys, member in members:
            first, other = paths.get(id(member)), (*path, dotted(keys))
            if first is not None and first not in (other, path[: len(first)]):  # No parent.
                names.setdefault(dotted(first[1:]), []).append(dotted(other[1:]))
    return names
