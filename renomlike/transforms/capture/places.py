"""Variables, attributes and items, behind one way to read and write them."""

import gc
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from types import CellType
from typing import Any, NamedTuple

import numpy as np

from ...cpu import copies

ABSENT: Any = object()

Access = tuple[Callable[[], Any], Callable[[Any], object]]
"""A function that reads a place and one that writes it. Reading runs no Python, to be quick."""


def entry(mapping: dict, key: object) -> Access:
    return partial(dict.get, mapping, key, ABSENT), partial(dict.__setitem__, mapping, key)


def item(items: list, index: int) -> Access:
    return partial(list.__getitem__, items, index), partial(list.__setitem__, items, index)


def attribute(owner: object, name: str) -> Access:
    return partial(getattr, owner, name, ABSENT), partial(object.__setattr__, owner, name)


def class_attribute(kind: type, name: str) -> Access:
    return partial(vars(kind).get, name, ABSENT), partial(setattr, kind, name)


def cell(variable: CellType) -> Access:
    return attribute(variable, "cell_contents")


def context(variable: ContextVar) -> Access:
    return partial(variable.get, ABSENT), variable.set


GONE = IndexError, ValueError
"""What reading raises for an item past the end of its list, and for an unbound variable."""


def value_at(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except GONE:
        return ABSENT


class Place(NamedTuple):
    """A place, with what to call it in a message and the value that it had when it was found."""

    name: str
    read: Callable[[], Any]
    put: Callable[[Any], object]
    value: Any

    def get(self) -> Any:
        return value_at(self.read)

    def emptied(self) -> "Place":
        """The same place, without keeping its old value alive."""
        return self._replace(value=None)


class Summary(NamedTuple):
    """State that is in no place, such as a length: ``read()`` gave ``value``."""

    name: str
    read: Callable[[], Any]
    value: Any


def referents(container: object) -> list[int]:
    """Which objects a container of any type holds."""
    return list(map(id, gc.get_referents(container)))


def id_of_dict(owner: object) -> int:
    return id(object.__getattribute__(owner, "__dict__"))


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
        return self._form == kept._form and copies.is_copy(kept._bytes, self._bytes)
