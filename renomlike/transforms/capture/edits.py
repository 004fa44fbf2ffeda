"""What a step writes into the lists, dicts and dataclasses among its arguments.

It is given copies, which hold the graph's input buffers, so its writes are passed on to the caller.
"""

import operator
from collections import UserList, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...base import trees


class Part:
    """A container or a leaf of the arguments, by its position in `trees.parts`."""

    def __init__(self, position: int) -> None:
        self.position = position


class Edit(NamedTuple):
    """A container's new contents. An item that came from the arguments is a `Part`."""

    container: Part
    keys: list[Any]
    items: list[Any]


class Snapshot:
    """The arguments as they were before the step."""

    def __init__(self, arguments: Any) -> None:
        self._parts = [(part, trees.contents(part)) for part in trees.parts(arguments)]

    def edits(self) -> Iterator[Edit]:
        known = {id(part): Part(position) for position, (part, _) in enumerate(self._parts)}
        for part, (old_keys, old_items) in self._parts:
            keys, items = trees.contents(part)
            if keys != old_keys or not all(map(operator.is_, items, old_items)):
                yield Edit(known[id(part)], keys, [known.get(id(item), item) for item in items])


def apply(edits: list[Edit], parts: list[Any]) -> None:
    """Make the edits to the caller's arguments, given their `trees.parts`."""
    for edit in edits:
        container, keys, items = trees.map_leaves(lambda part: parts[part.position], edit, Part)
        if isinstance(container, dict):
            container.clear()
            container.update(dict(zip(keys, items, strict=True)))
        elif isinstance(container, list | deque | UserList):
            container.clear()
            container.extend(items)
        else:
            for key, item in zip(keys, items, strict=True):
                object.__setattr__(container, key, item)
