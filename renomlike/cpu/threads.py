"""Sharing large work among as many threads as NumPy's BLAS is allowed. It needs ``fast``."""

import atexit
import contextvars
import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from . import jit
from .crew import ALONE, MOST_PIECES, Crew, address_of

LOOP_GRAIN = 1 << 15  # Elements that repay handing a piece of a compiled loop to another thread.
TASK_GRAIN = 1 << 18  # The same for Python, whose threads wait for one another's interpreter lock.
PRODUCTS = 16  # Multiplications in a matrix product that count as one element.
PARTS = 48  # The most that a sum is cut into, whatever the threads. Most of their counts divide it.
PIECES_EACH = 4  # So that the others can make up for a thread that is late.

T = TypeVar("T")
_Job = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)
_crews: dict[int, Crew] = {}  # One at most: a dict lets threads agree on it without a lock.


@functools.cache
def _blas() -> list[Any]:
    """What reads and sets the number of threads, for each BLAS that is loaded."""
    control = jit.optional("threadpoolctl") if os.name == "posix" else None
    return control.ThreadpoolController().select(user_api="blas").lib_controllers if control else []


def count() -> int:
    """BLAS's number, which follows the process's affinity, OMP_NUM_THREADS and threadpoolctl."""
    return min([library.get_num_threads() for library in _blas()], default=1)


def _set_blas(counts: Sequence[int]) -> None:
    for library, threads in zip(_blas(), counts, strict=True):
        library.set_num_threads(threads)


def _disband() -> None:
    if crew := _crews.pop(0, None):
        crew.disband()


atexit.register(_disband)
if os.name == "posix":
    os.register_at_fork(before=_disband, after_in_child=_crews.clear)


def idle_crew(most: int) -> tuple[Crew, int] | None:
    """The crew and its size, or None if the caller is to do ``most`` pieces alone."""
    if most < 2 or (size := count()) < 2:
        return None
    crew = _crews.get(0) or _crews.setdefault(0, Crew())
    return None if crew.busy.locked() else (crew, size)


def run(loop: jit.Function, elements: int, *args: object) -> None:
    """Call a loop that takes its part of the work from `crew.share`."""
    if not (idle := idle_crew(most := elements // LOOP_GRAIN)):
        return loop(ALONE, *args)
    crew, size = idle
    with crew.busy:
        crew.call(size)
        return loop((crew.board, 0, min(most, PIECES_EACH * size, MOST_PIECES)), *args)


def with_blas(crew: Crew, size: int, function: Callable[..., T], *args: object) -> T:
    """Wake the crew and call a function, which may post a job. Meanwhile BLAS has one thread."""
    with crew.busy:
        before = [library.get_num_threads() for library in _blas()]
        try:
            crew.call(size)
            _set_blas([1] * len(before))
            return function(*args)
        finally:
            try:
                _set_blas(before)
            except KeyboardInterrupt:  # Or BLAS would be left with one thread for good.
                _set_blas(before)
                raise


def compiled(loop: jit.Function) -> jit.Function:
    """`jit.compiled` for `run`. The caller gives the number of elements in place of the team."""
    return functools.partial(run, jit.compiled(loop))


def each(task: Callable[[T], object], items: Sequence[T], elements: int) -> None:
    """Call the task, which spends its time in NumPy, on each item. BLAS gets one thread in each."""
    most = min(elements // TASK_GRAIN, len(items), MOST_PIECES)
    if not (idle := most > 1 and jit.available(elements) and idle_crew(most)):
        for item in items:
            task(item)
        return
    crew, size = idle
    context = contextvars.copy_context()  # It holds np.errstate.
    # Ctrl-C can end a callback before its first line, and ctypes would only print that.
    errors: dict[int, BaseException] = dict.fromkeys(range(most), KeyboardInterrupt())

    def job(_: int, piece: int) -> None:
        try:
            for item in items[piece * len(items) // most : (piece + 1) * len(items) // most]:
                context.copy().run(task, item)
            del errors[piece]
        except BaseException as error:
            errors[piece] = error

    function = _Job(job)
    with_blas(crew, size, crew.post, crew.board, address_of(function), 0, most)
    if errors:
        raise errors[min(errors)]
