"""Sets of parameters that have optimizer settings of their own."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

from ..core import Node
from ..layers.model import Model
from ..layers.model.weights import latest
from .real_parts import original
from .state import NodeMap, may_stay


class Group:
    """Parameters named by Model, by Variable or by a test. Each is looked up once."""

    def __init__(self, params: Any, settings: dict[str, Any]) -> None:
        if isinstance(params, dict):
            params = params.values()
        single = isinstance(params, Node | str) or callable(params)
        self.members = [params] if single or not hasattr(params, "__iter__") else list(params)
        if not self.members:
            raise ValueError(
                "add_group: params is empty; lazy weights appear on the first call, so pass the "
                "Model itself"
            )
        for member in self.members:
            if not (isinstance(member, Node) or callable(member)):
                raise TypeError(
                    "add_group: params takes Models, Variables and functions of a Variable, "
                    f"not {type(member).__name__}"
                )
        self.settings = settings
        self._numbers = NodeMap()  # The last group keeps what `group_numbers` has found.

    def _current(self) -> list[Any]:
        """The members, which follow a model's weights through ``astype``."""
        return [latest(each) if isinstance(each, Node) else each for each in self.members]

    def _among(self, nodes: dict[int, Node]) -> Iterator[int]:
        """The ids of those that belong."""
        for member in self._current():
            if isinstance(member, Model | Node):
                held = member.parameters().values() if isinstance(member, Model) else [member]
                yield from filter(nodes.__contains__, map(id, held))
            else:
                yield from (key for key, node in nodes.items() if member(node))

    def __reduce__(self) -> tuple:
        return Group, (self._current(), self.settings)

    def __deepcopy__(self, memo: dict[int, object]) -> "Group":
        members = self._current()
        originals = [member for member in members if may_stay(member, memo)]
        return Group(originals + copy.deepcopy(members, memo), dict(self.settings))


def group_numbers(groups: Sequence[Group], nodes: Sequence[Node]) -> list[int]:
    """For each node the last group that holds it, counted from 1; or 0."""
    known, weights = groups[-1]._numbers, list(map(original, nodes))
    if new := {id(node): node for node in weights if known.get(node) is None}:
        found = {key: n for n, group in enumerate(groups, 1) for key in group._among(new)}
        for key, node in new.items():
            known[node] = found.get(key, 0)
    return list(map(known.get, weights))
