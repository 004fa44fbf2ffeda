"""Sets of parameters that have optimizer settings of their own."""

import copy
from typing import Any

from ..core import Node
from ..layers.model import Model
from ..layers.model.weights import latest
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
        self._answers = NodeMap()

    def __contains__(self, node: Node) -> bool:
        answer = self._answers.get(node)
        if answer is None:
            answer = self._answers[node] = any(self._holds(each, node) for each in self._current())
        return answer

    def _current(self) -> list[Any]:
        """The members, which follow a model's weights through ``astype``."""
        return [latest(each) if isinstance(each, Node) else each for each in self.members]

    def _holds(self, member: Any, node: Node) -> bool:
        if not isinstance(member, Model):
            return member is node if isinstance(member, Node) else bool(member(node))
        for held in member.parameters().values():  # One search of a model answers for them all.
            if self._answers.get(held) is None:
                self._answers[held] = True
        return self._answers.get(node) is not None

    def __reduce__(self) -> tuple:
        return Group, (self._current(), self.settings)

    def __deepcopy__(self, memo: dict[int, object]) -> "Group":
        members = self._current()
        originals = [member for member in members if may_stay(member, memo)]
        return Group(originals + copy.deepcopy(members, memo), dict(self.settings))
