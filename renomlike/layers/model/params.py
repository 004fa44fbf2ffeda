"""The dict in which a model keeps its parameters, and with them its modes."""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from ...core import Node, Variable, complain, modes
from ...cuda import runtime
from ...ops.operands import shape_of

if TYPE_CHECKING:
    from .tree import Keys, Survey

Mode = Literal["training", "prevented"]
Container = list | tuple | dict


def values_of(container: Container) -> Any:
    return container.values() if isinstance(container, dict) else container


def complain_of_lost_weight(name: str) -> None:
    complain(
        f"{name} is no longer trained, as a Node that is no Variable took its place; write "
        f"{name}.copy_from(new_values) instead, or assign rm.constant(new_values) to keep it fixed"
    )


class Switches:
    """One model's modes. Its parameters refer to this, not to the model, to avoid a cycle.

    Attributes:
        before: For each mode, what the blocks that are open found it to be. A block that ends puts
            back the last of these, whichever block found it, so blocks may end in any order.
        stepped: By the id of each parameter that ``+=`` or ``-=`` has met, a hash of its values.
    """

    __slots__ = ("__weakref__", "before", "prevented", "stepped", "training", "truncating")

    def __init__(self) -> None:
        self.training = self.prevented = self.truncating = False
        self.before: dict[Mode, list[bool]] = {"training": [], "prevented": []}
        self.stepped: dict[int, int] = {}

    def note_step(self, weight: Node, step: object) -> None:
        """Complain of a second ``weight -= step`` when the first has left the model as it was."""
        computing = modes.current.in_model or (self.training and modes.current.recording)
        if computing or runtime.local.watch is not None or shape_of(step) not in ((), weight.shape):
            return
        values = hash(weight._host_value().tobytes())
        if self.stepped.get(id(weight)) == values:
            complain(
                "`w -= step` and `w += step` bind the name w to a new Node, so the model's weight "
                "has not moved; write w.copy_from(w - step), or grads.update(optimizer)"
            )
        self.stepped[id(weight)] = values


class Data(dict[int, tuple[int, type]]):
    """Large containers, such as a vocabulary, in which a search found no layer and no Variable.

    They are not searched again at each step. Whatever stores or copies a model forgets them first,
    and so does a call of a layer that was not found.
    """

    @staticmethod
    def _last(container: Container) -> type:
        return type(next(reversed(values_of(container)), None))

    def add(self, container: Container) -> None:
        self[id(container)] = len(container), self._last(container)

    def has(self, container: Container) -> bool:
        length, last = self.get(id(container), (0, None))
        return last is not None and 2 * len(container) >= length and self._last(container) is last


class Params(dict[str, Any]):
    """Nodes by name, also as attributes: ``params.w`` is ``params["w"]``.

    What the library knows about a model is kept here, since the model's attributes are the user's.

    Attributes:
        _switches: The model's modes.
        _names: By the id of each item, how many names it has here.
        _frozen: Whether the model is frozen as a whole, and so the Variables that it is given.
        _buffers: The attributes in which a search has ever found a Variable that is not trained.
        _is_loaded: Whether the model has been given the values of a file or of another model.
        _lost: The names under which a Node that is not trained has taken a Variable's place.
        _hooks: The functions that read the model's output.
        _strangers: The layers that have run inside the model's calls, but are not part of it.
        _hides: For each layer that ran beside it in ``train()``, whether it is in a plain object.
        _loose: The places in the tree that held a trained Variable at the last ``train()``.
    """

    __slots__ = (
        *("_buffers", "_data", "_frozen", "_hides", "_hooks", "_is_loaded", "_loose"),
        *("_lost", "_names", "_strangers", "_survey", "_switches"),
    )
    _guarded_in_capture = ("_hooks",)
    _switches: Switches
    _names: Counter[int]
    _buffers: frozenset[Any]
    _frozen: bool
    _is_loaded: bool
    _lost: frozenset[str]
    _hooks: tuple[Callable[..., object], ...]
    _strangers: "weakref.WeakValueDictionary[int, Any] | None"
    _hides: "weakref.WeakKeyDictionary[Switches, bool] | None"
    _loose: "Sequence[tuple[weakref.ref, Keys]]"
    _survey: "Survey | None"
    _data: Data

    def __init__(self, items: Any = ()) -> None:
        self._switches, self._frozen, self._lost, self._hooks = Switches(), False, frozenset(), ()
        self._strangers, self._survey, self._data, self._buffers = None, None, Data(), frozenset()
        self._hides, self._loose, self._is_loaded, self._names = None, (), False, Counter()
        self.update(items)

    def __setitem__(self, name: str, node: Any) -> None:
        _check(name, node)
        old = self.get(name)
        if self._switches not in node._owners:
            node._owners = (*node._owners, self._switches)
        if self._frozen and isinstance(node, Variable) and node is not old:
            node._constant = True
        trained = name in self._lost or (old is not None and old._auto_update)
        meant = isinstance(node, Variable) or node._constant or node._auto_update
        self._lost = self._lost | {name} if trained and not meant else self._lost - {name}
        super().__setitem__(name, node)
        self._names[id(node)] += 1
        if old is not None:
            self._disown(old)

    def __delitem__(self, name: str) -> None:
        self._disown(super().pop(name))
        self._lost -= {name}

    def _disown(self, node: Node) -> None:
        self._switches.stepped.pop(id(node), None)
        self._names[id(node)] -= 1
        if self._names[id(node)] <= 0:
            del self._names[id(node)]
            node._owners = tuple(owner for owner in node._owners if owner is not self._switches)
        runtime.invalidate_graphs()

    def _must_replace(self, name: str) -> bool:
        """Whether this item is a lost weight or has history, so that it cannot be written to."""
        return name in self._lost or (name in self and bool(self[name]._record.time))

    def _complain_of_lost(self) -> None:
        if self._switches.training and modes.current.recording and not self._frozen:
            for name in sorted(self._lost):
                if not self[name]._tracked:
                    complain_of_lost_weight(f"params.{name}")

    def __getattr__(self, name: str) -> Any:
        try:
            node = self[name]
        except KeyError:
            raise AttributeError(
                f"params has no {name!r}, only {list(self)}; lazy weights appear on the first call"
            ) from None
        if name in self._lost:
            self._complain_of_lost()
        return node

    def __setattr__(self, name: str, value: object) -> None:
        (object.__setattr__ if name in Params.__slots__ else Params.__setitem__)(self, name, value)

    __delattr__ = __delitem__

    def update(self, items: Any = (), **more: object) -> None:
        items = dict(items, **more)
        for name, node in items.items():
            _check(name, node)
        for name, node in items.items():
            self[name] = node

    def __ior__(self, items: Any) -> "Params":  # type: ignore[misc,override]
        self.update(items)
        return self

    def setdefault(self, name: str, node: Any = None) -> Any:
        if name not in self:
            self[name] = node
        return self[name]

    def pop(self, name: str, *default: object) -> Any:
        if name not in self:
            return super().pop(name, *default)
        node = self[name]
        del self[name]
        return node

    def clear(self) -> None:
        for name in list(self):
            del self[name]

    def replace(self, items: Any) -> None:
        """Hold these items and no others. If one is refused, nothing changes."""
        items = dict(items)
        self.update(items)
        for name in self.keys() - items.keys():
            del self[name]

    def __reduce__(self) -> tuple:
        # A copy of a Node that is no Variable has only its values, so its flags travel here.
        flags = {name: (node._auto_update, node._constant) for name, node in self.items()}
        return Params, (dict(self),), (self._frozen, self._lost, flags)

    def __setstate__(
        self, state: tuple[bool, frozenset[str], dict[str, tuple[bool, bool]]]
    ) -> None:
        self._frozen, self._lost, flags = state
        for name, node in self.items():
            node._auto_update, node._constant = flags[name]


def _check(name: Any, node: Any) -> None:
    if not isinstance(node, Node):
        raise ValueError(
            f"params: {name!r} must be a Node, not {type(node).__name__}; wrap it in rm.Variable"
        )
