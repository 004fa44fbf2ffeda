"""What one call of an op leaves for the backward pass."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..base.layout import Shape
from ..base.trees import Leaf
from ..base.types import Array, Options
from ..cuda.lowering.fusion import keep

clock = itertools.count(1)
"""Orders the graph: a node is always recorded later than its inputs."""


NO_OPTIONS = Options()

UNFUSED = object()
"""As a record's ``extra``: CuPy ran the op's plain formula, so it must run the gradient's too."""


class Results(list):
    """What an op's forward pass returns if it has several results."""


@dataclass(slots=True, eq=False, repr=False)
class Record(Leaf):
    """One call of an op. It owns what it saves: nothing else can change those values.

    Attributes:
        inputs: For each input its vertex in the graph, or None if it takes no gradient. Empty once
            the history is gone.
        saved: The result, then each input: a raw value, a loan from a leaf, or `Unsaved`. For tiny
            ops it is a tuple, which Python's cycle collector then need not follow.
        options: The keyword arguments, read-only.
        extra: Whatever else the forward pass kept.
        borrows: Whether a value in ``saved`` is a loan on the host.
        lender: The Variable whose host memory the result is a view of, if any.
        results: If there are several, a weak reference to the vertex of each.
        attributes: For an op with a user's backward hooks, what they find in ``attrs``.
        time: When it was recorded; else 0.
        freed_at: When a backward pass freed it, or what it was computed from; else 0.
    """

    inputs: Sequence[Any]
    on_gpu: bool
    time: int = field(default_factory=clock.__next__)
    saved: Any = None
    options: Mapping[str, Any] = NO_OPTIONS
    extra: Any = None
    borrows: bool = False
    lender: Any = None
    results: list[Callable[[], Any]] | None = None
    attributes: dict[str, Any] | None = None
    freed_at: int = 0

    @property
    def edges(self) -> list[Any]:
        """The inputs that take a gradient."""
        return [vertex for vertex in self.inputs if vertex is not None]

    @property
    def constants(self) -> tuple[int, ...]:
        """Where the others stand in ``saved``."""
        return tuple(place for place, vertex in enumerate(self.inputs, 1) if vertex is None)

    def free(self, now: int) -> None:
        """Let go of the inputs and of all that was saved."""
        if self.on_gpu and self.saved:
            keep(self.saved, -1)
        self.inputs, self.options, self.freed_at = (), NO_OPTIONS, now
        self.saved = self.extra = None
        if self.attributes:
            self.attributes.clear()


NO_RECORD = Record((), False, 0)
"""That of a Node that no op has recorded."""


class Piece(NamedTuple):
    """Part of a gradient that is cheaper to add up with others, as one that is mostly zero is.

    Attributes:
        join: ``join(values, places, shape)`` is the sum of several pieces. It also runs on Nodes.
        room: How many elements of such pieces may wait, if that is more than is usual.
    """

    join: Callable[[Sequence[Array], Sequence[Any], Shape], Array]
    values: Array
    place: Any
    room: int = 0


class Attrs:
    """ReNom's view of a record: a bag of an op's inputs and saved values. Empty without history."""

    __slots__ = ("__dict__", "_record")

    def __init__(self, record: Record = NO_RECORD) -> None:
        self._record = record
        if record.attributes is not None:
            self.__dict__ = record.attributes

    def __getattr__(self, name: str) -> Any:
        if name == "_record" or name not in self._named():
            raise AttributeError(f"attrs has no {name!r}; it is emptied when no graph is kept")
        return self._named()[name]

    def _named(self) -> dict[str, Any]:
        """The bag, with an `Op`'s inputs under the names that ReNom gives them."""
        inputs = self._record.inputs if self._record.attributes is None else ()
        named = {name: x._as_held() for name, x in by_name(inputs).items() if x is not None}
        return named | vars(self)

    def get(self, name: str, default: object = None) -> Any:
        """The value stored under ``name``, else ``default``."""
        return self._named().get(name, default)

    def get_names(self) -> list[str]:
        """The stored names."""
        return list(self._named())

    def get_attrs(self) -> list[Any]:
        """The stored values."""
        return list(self._named().values())

    def clear(self) -> None:
        """Forget everything."""
        vars(self).clear()
        self._record.free(0)


def by_name(inputs: Sequence[Any]) -> dict[str, Any]:
    usual = {1: ("_arg",), 2: ("_lhs", "_rhs"), 3: ("_x", "_w", "_b")}
    names = usual.get(len(inputs)) or [f"_arg{position}" for position in range(len(inputs))]
    return dict(zip(names, inputs, strict=True))
