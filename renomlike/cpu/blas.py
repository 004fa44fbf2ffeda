"""The number of BLAS's threads, which is one setting for the whole process."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

from . import jit

_lock = threading.RLock()  # The collector may end a block of `Serial` at any moment.
_holders: set["Serial"] = set()
_saved: list[int] = []  # The libraries' own counts, while they are held.

if os.name == "posix":
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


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
    """It follows the process's affinity, OMP_NUM_THREADS and threadpoolctl, but not `Serial`."""
    with _lock:
        return min(_saved or [each.get_num_threads() for each in _libraries()], default=1)


@functools.cache
def _setters() -> list[Callable[[int], object]]:
    """From 3.8, threadpoolctl's own method ignores all threads but the first to call it."""
    return [getattr(each, "_real_set_num_threads", each.set_num_threads) for each in _libraries()]


class Serial:
    """A block in which BLAS has one thread. Blocks may overlap, also in different threads."""

    def __enter__(self) -> None:
        try:
            with _lock:
                _holders.add(self)
                if not _saved and can_be_held():
                    _saved[:] = [each.get_num_threads() for each in _libraries()]
                    for set_count in _setters():
                        set_count(1)
        except KeyboardInterrupt:
            self._release()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            self._release()
        except KeyboardInterrupt:  # Or BLAS would be left with one thread for good.
            self._release()
            raise

    def _release(self) -> None:
        with _lock:
            _holders.discard(self)
            if _saved and not _holders:
                for set_count, own in zip(_setters(), _saved, strict=True):
                    set_count(own)
                _saved.clear()
