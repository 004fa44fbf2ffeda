"""Variables, attributes and items, behind one way to read and write them."""

import gc
from collections.abc import Callable
from contextvars import ContextVar
from types import CellType
from typing import Any, NamedTuple

import numpy as np

ABSENT: Any = object()


class Access(NamedTuple):
    """``get(owner, key, ABSENT)`` and ``put(owner, key, value)`` for one kind of place."""

    get: Callable[[Any, Any, Any], Any]
    put: Callable[[Any, Any, Any], None]


def _list_item(items: list, index: int, default: Any) -> Any:
    return items[index] if index < len(items) else default


def _cell_contents(cell: CellType, _: str, default: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable is not bound yet.
        return default


def _context_value(variable: ContextVar, _: None, default: Any) -> Any:
    return variable.get(default)


def _class_attribute(kind: type, name: str, default: Any) -> Any:
    return kind.__dict__.get(name, default)


ENTRY = Access(dict.get, dict.__setitem__)
ITEM = Access(_list_item, list.__setitem__)
ATTRIBUTE = Access(getattr, object.__setattr__)
CLASS_ATTRIBUTE = Access(_class_attribute, setattr)
CELL = Access(_cell_contents, setattr)
CONTEXT = Access(_context_value, lambda variable, _, value: variable.set(value))


class Place(NamedTuple):
    """A place, with what to call it in a message and the value that it had when it was found."""

    name: str
    access: Access
    owner: Any
    key: Any
    value: Any

    def get(self) -> Any:
        return self.access.get(self.owner, self.key, ABSENT)

    def put(self, value: Any) -> None:
        self.access.put(self.owner, self.key, value)

    def emptied(self) -> "Place":
        """The same place, without keeping its old value alive."""
        return self._replace(value=None)


class Summary(NamedTuple):
    """State that is in no place, such as a length: ``read(owner)`` gave ``value``."""

    name: str
    read: Callable[[Any], Any]
    owner: Any
    value: Any


def referents(container: object) -> list[int]:
    """Which objects a container of any type holds."""
    return list(map(id, gc.get_referents(container)))


def is_alive(reference: Callable[[], object]) -> bool:
    return reference() is not None


class Memory:
    """An array's values. It is equal to one that was taken when they were the same."""

    def __init__(self, array: Any, keep: bool = False) -> None:
        array = np.asarray(array)
        self._form = array.shape, array.dtype
        flat = array.tobytes() if array.dtype.hasobject else array.ravel().view(np.uint8).data
        self._bytes = bytearray(flat) if keep else flat  # A bytearray compares without a copy.

    def __eq__(self, kept: Any) -> bool:
        return self._form == kept._form and kept._bytes == self._bytes
