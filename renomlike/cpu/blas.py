"""The number of BLAS's threads, which is one setting for the whole process."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from . import jit

T = TypeVar("T")

_lock = threading.RLock()  # The collector may end a generator, and so its hold, at any moment.
_holders: set[object] = set()
_saved: list[int] = []  # The libraries' own counts, while they are held.


@functools.cache
def _libraries() -> list[Any]:
    """What reads and sets the number, for each BLAS that is loaded."""
    control = jit.optional("threadpoolctl") if os.name == "posix" else None
    return control.ThreadpoolController().select(user_api="blas").lib_controllers if control else []


@functools.cache
def can_be_held() -> bool:
    """Not so for MKL and others on OpenMP, which keep a number for each calling thread."""
    return all(getattr(each, "threading_layer", None) == "pthreads" for each in _libraries())


def count() -> int:
    """It follows the process's affinity, OMP_NUM_THREADS and threadpoolctl, but no `hold`."""
    with _lock:
        return min(_saved or [each.get_num_threads() for each in _libraries()], default=1)


@functools.cache
def _setters() -> list[Callable[[int], object]]:
    """From 3.8, threadpoolctl's own method ignores all threads but the first to call it."""
    return [getattr(each, "_real_set_num_threads", each.set_num_threads) for each in _libraries()]


def hold(holder: object) -> None:
    """Give BLAS one thread until all holders have let go, in any order and from any thread."""
    with _lock:
        _holders.add(holder)
        if not _saved and can_be_held():
            _saved[:] = [each.get_num_threads() for each in _libraries()]
            for set_count in _setters():
                set_count(1)


def release(holder: object) -> None:
    with _lock:
        _holders.discard(holder)
        if _saved and not _holders:
            for set_count, own in zip(_setters(), _saved, strict=True):
                set_count(own)
            _saved.clear()


def serially(function: Callable[..., T], *args: object) -> T:
    """``function(*args)`` under a `hold`."""
    holder = object()
    try:
        hold(holder)
        return function(*args)
    finally:
        try:
            release(holder)
        except KeyboardInterrupt:  # Or BLAS would be left with one thread for good.
            release(holder)
            raise


def _in_child() -> None:
    _lock.release()
    _holders.clear()
    release(None)


if os.name == "posix":
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_in_child
    )
