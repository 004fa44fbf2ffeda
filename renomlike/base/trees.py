"""Nested arguments. Lists, tuples, deques, dicts and dataclasses are branches; the rest leaves."""

import copy
import dataclasses
import functools
import operator
from collections import UserList, deque
from collections.abc import Callable, Hashable, Iterable
from typing import Any, cast

SEQUENCES = list, tuple, deque, UserList


class Leaf:
    """The base of a dataclass that is one thing, and no container of its fields."""

    __slots__ = ()


def _is_container(kind: type) -> bool:
    is_data = dataclasses.is_dataclass(kind) and "__call__" not in dir(kind)  # Not a model.
    return (is_data and not issubclass(kind, Leaf)) or issubclass(kind, (dict, *SEQUENCES))


_can_branch: Callable[[type], bool] = functools.lru_cache(maxsize=1024)(_is_container)


def _branches(tree: Any, above: tuple[int, ...]) -> tuple[Iterable[Any], Iterable[Any]] | None:
    """The keys and the items; None for a leaf, or for a container that lies inside itself."""
    if not _can_branch(type(tree)) or id(tree) in above:
        return None
    if isinstance(tree, SEQUENCES):
        return range(len(tree)), tree
    if isinstance(tree, dict):
        return tree, tree.values()
    names = [field.name for field in dataclasses.fields(tree) if hasattr(tree, field.name)]
    return names, [getattr(tree, name) for name in names]


def leaves(tree: object, kind: Any = object, _above: tuple[int, ...] = ()) -> list[Any]:
    """The leaves of a kind, in order."""
    found = _branches(tree, _above)
    if found is None:
        return [tree] if isinstance(tree, kind) else []
    chosen = []
    for item in found[1]:
        if _can_branch(type(item)):
            chosen += leaves(item, kind, (*_above, id(tree)))
        elif isinstance(item, kind):
            chosen.append(item)
    return chosen


def parts(tree: object, _above: tuple[int, ...] = ()) -> list[Any]:
    """The containers and the leaves, each container before its items."""
    _, items = _branches(tree, _above) or ((), ())
    return [tree, *(part for item in items for part in parts(item, (*_above, id(tree))))]


def contents(tree: object) -> tuple[list[Any], list[Any]]:
    """The keys and the items of the outermost container. A leaf has none."""
    keys, items = _branches(tree, ()) or ((), ())
    return list(keys), list(items)


def map_leaves(
    function: Callable[[Any], Any], tree: object, kind: Any = object, _above: tuple[int, ...] = ()
) -> Any:
    """The tree with ``function`` applied to each leaf of a kind, in the order of `leaves`.

    Plain lists and dicts are always copied, and other containers if a leaf in them changes.
    """
    found = _branches(tree, _above)
    if found is None:
        return function(tree) if isinstance(tree, kind) else tree
    (keys, old), above = found, (*_above, id(tree))
    items = []
    for item in old:
        if _can_branch(type(item)):
            items.append(map_leaves(function, item, kind, above))
        else:
            items.append(function(item) if isinstance(item, kind) else item)
    if type(tree) is dict:
        return dict(zip(keys, items, strict=True))
    if type(tree) is list:
        return items
    return tree if all(map(operator.is_, items, old)) else rebuilt(tree, items)


def rebuilt(tree: object, items: list[Any]) -> Any:
    """A container like the outermost one, with these items."""
    if isinstance(tree, tuple):
        return getattr(tree, "_make", type(tree))(items)
    twin = copy.copy(tree)
    store: Any = operator.setitem if isinstance(tree, (dict, *SEQUENCES)) else object.__setattr__
    for key, item in zip(contents(tree)[0], items, strict=True):
        store(twin, key, item)
    return twin


def unflatten(like: object, new_leaves: Iterable[Any], kind: Any = object) -> Any:
    """A tree of the same structure, with these in place of its leaves of a kind."""
    remaining = iter(new_leaves)
    return map_leaves(lambda _: next(remaining), like, kind)


def along(name: str, outline: object, tree: object) -> list[Any]:
    """For each leaf of the tree, what stands in its place in ``outline``, or above that place."""
    mine, theirs = _branches(outline, ()), _branches(tree, ())
    if mine is None or theirs is None:
        return [outline] * len(leaves(tree))
    items = dict(zip(*mine, strict=True))
    if items.keys() != set(theirs[0]):
        raise ValueError(
            f"{name} has the items {list(items)} where the values have {list(theirs[0])}; nest it "
            "as they are nested"
        )
    pairs = zip(*theirs, strict=True)
    return [leaf for key, branch in pairs for leaf in along(name, items[key], branch)]


def structure(
    tree: object,
    describe: Callable[[Any], Hashable] = lambda leaf: None,
    _above: tuple[int, ...] = (),
) -> Hashable:
    """A value that is equal for trees of equal containers and keys, and leaves described alike."""
    found = _branches(tree, _above)
    if found is None:
        return describe(tree)
    above, kind = (*_above, id(tree)), cast(Hashable, type(tree))
    return kind, tuple(found[0]), *[structure(item, describe, above) for item in found[1]]
