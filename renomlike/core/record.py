"""What a Node keeps for the backward pass."""

import functools
import itertools
from typing import Any

clock = itertools.count(1)
"""Orders the graph: a node is always recorded later than its inputs."""


class Unsaved:
    """Stands in for a value that an op said its gradient does not read."""

    __slots__ = ("dtype", "shape")

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        self.shape, self.dtype = shape, dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)


unsaved = functools.lru_cache(maxsize=4096)(Unsaved)


Record = tuple[list[Any], list[Any], dict[str, Any], Any]
"""One call of an `Op`, as a plain tuple because that is the quickest to make.

- ``inputs``: for each input its vertex in the graph, or None if it takes no gradient.
- ``values``: the result, then each input, as raw values or `Unsaved`.
- ``options``: the keyword arguments.
- ``extra``: whatever else the forward pass kept.
"""


class _Input:
    """An `Op`'s input by name. A ``__getattr__`` would slow down every other attribute."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, attrs: Any, owner: Any = None) -> Any:
        if attrs is None or self.name not in attrs._named():
            raise AttributeError(f"attrs has no {self.name!r}; it is emptied when no graph is kept")
        return attrs._named()[self.name]


class Attrs:
    """An attribute bag for an op's inputs and saved values. Empty when there is no history."""

    __slots__ = ("__dict__", "_edges", "_freed_at", "_held", "_on_gpu", "_record", "_recorded_at")

    _arg, _lhs, _rhs, _x, _w, _b = (_Input() for _ in range(6))

    def __init__(self) -> None:
        self._edges: Any = ()
        self._held: Any = None
        self._record: Record | Any = None
        self._recorded_at = self._freed_at = 0
        self._on_gpu = False

    def _named(self) -> dict[str, Any]:
        """The bag, with an `Op`'s inputs under the names that ReNom gives them."""
        inputs = self._record[0] if self._record else []
        names = input_names(len(inputs))
        return {n: v for n, v in zip(names, inputs, strict=True) if v is not None} | vars(self)

    def get(self, name: str, default: Any = None) -> Any:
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
        if self._record is None or self._held is not None:  # Else the bag was never made.
            vars(self).clear()
        self._edges, self._record, self._held = (), None, None


def input_names(count: int) -> tuple[str, ...]:
    usual = {1: ("_arg",), 2: ("_lhs", "_rhs"), 3: ("_x", "_w", "_b")}
    return usual.get(count) or tuple(f"_arg{position}" for position in range(count))
