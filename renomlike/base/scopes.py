"""Changing settings for the length of a block or a call."""

import gc
from collections.abc import Callable
from contextlib import ContextDecorator
from typing import TypeVar

T = TypeVar("T")


class Scope(ContextDecorator):
    """Gives an object's attributes other values inside ``with``, or in a function it decorates."""

    def __init__(self, owner: object, /, **settings: object) -> None:
        self._owner, self._settings = owner, settings
        self._before: list[dict[str, object]] = []

    def _recreate_cm(self) -> "Scope":
        return Scope(self._owner, **self._settings)  # Several threads may call one function.

    def __enter__(self) -> None:
        before = {}
        for name in self._settings:
            before[name] = getattr(self._owner, name)
        self._before.append(before)
        vars(self._owner).update(self._settings)

    def __exit__(self, *error: object) -> None:
        vars(self._owner).update(self._before.pop())


def without_collection(build: Callable[..., T], *args: object) -> T:
    """``build(*args)`` with Python's cycle collector paused.

    A graph has no cycles, yet looking for them takes up to 40% of the time that building it does.
    """
    if not gc.isenabled():
        return build(*args)
    gc.disable()
    try:
        return build(*args)
    finally:
        gc.enable()
