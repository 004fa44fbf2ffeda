"""The dict in which a model keeps its parameters."""

from typing import Any

from ..core import Node
from ..cuda import runtime


class Switches:
    """One model's modes. Its parameters refer to this, not to the model, to avoid a cycle."""

    __slots__ = ("frozen", "training", "truncating")

    def __init__(self) -> None:
        self.training = self.frozen = self.truncating = False


class Params(dict[str, Any]):
    """Nodes by name, also as attributes: ``params.w`` is ``params["w"]``."""

    __slots__ = ("_survey", "_switches")
    _switches: Switches
    _survey: Any  # See `tree`. It is kept here because attributes of the model are searched.

    def __init__(self, items: Any = ()) -> None:
        object.__setattr__(self, "_switches", Switches())
        object.__setattr__(self, "_survey", None)
        self.update(items)

    def __setitem__(self, name: str, node: Any) -> None:
        _check(name, node)
        old = self.get(name)
        if self._switches not in node._owners:
            node._owners = (*node._owners, self._switches)
        super().__setitem__(name, node)
        if old is not None:
            self._disown(old)

    def __delitem__(self, name: str) -> None:
        self._disown(super().pop(name))

    def _disown(self, node: Node) -> None:
        if not any(node is other for other in self.values()):
            node._owners = tuple(owner for owner in node._owners if owner is not self._switches)
        runtime.invalidate_graphs()

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(
                f"params has no {name!r}, only {list(self)}; lazy weights appear on the first call"
            ) from None

    __setattr__ = __setitem__
    __delattr__ = __delitem__

    def update(self, items: Any = (), **more: Any) -> None:
        items = dict(items, **more)
        for name, node in items.items():
            _check(name, node)
        for name, node in items.items():
            self[name] = node

    def setdefault(self, name: str, node: Any = None) -> Any:
        if name not in self:
            self[name] = node
        return self[name]

    def clear(self) -> None:
        for name in list(self):
            del self[name]

    def replace(self, items: Any) -> None:
        """Hold these items and no others. If one is refused, nothing changes."""
        items = dict(items)
        self.update(items)
        for name in self.keys() - items.keys():
            del self[name]

    def __reduce__(self) -> Any:
        return Params, (dict(self),)


def _check(name: Any, node: Any) -> None:
    if not isinstance(node, Node):
        raise ValueError(
            f"params: {name!r} must be a Node, not {type(node).__name__}; wrap it in rm.Variable"
        )
