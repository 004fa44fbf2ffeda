"""Sharing large work among as many threads as NumPy's BLAS is allowed. It needs ``fast``."""

import atexit
import contextvars
import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from typing import TypeVar

from . import blas, jit
from .crew import ALONE, MOST_PIECES, Crew, address_of

LOOP_GRAIN = 1 << 15  # Elements that repay handing a piece of a compiled loop to another thread.
TASK_GRAIN = 1 << 18  # The same for Python, whose threads wait for one another's interpreter lock.
PRODUCTS = 16  # Multiplications in a matrix product that count as one element.
PARTS = 48  # The most that a sum is cut into, whatever the threads. Most of their counts divide it.
PIECES_EACH = 4  # So that the others can make up for a thread that is late.

T = TypeVar("T")
_Job = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)
_crews: dict[int, Crew] = {}  # One at most: a dict lets threads agree on it without a lock.
_in_task = contextvars.ContextVar("in_task", default=False)


def count() -> int:
    """How many threads may share the caller's work."""
    return 1 if _in_task.get() else blas.count()


def _disband() -> None:
    if crew := _crews.pop(0, None):
        crew.disband()


atexit.register(_disband)
if os.name == "posix":
    os.register_at_fork(before=_disband, after_in_child=_crews.clear)


def _idle_crew(most: int) -> tuple[Crew, int] | None:
    """The crew and its size, or None if the caller is to do ``most`` pieces alone."""
    if most < 2 or (size := count()) < 2:
        return None
    crew = _crews.get(0) or _crews.setdefault(0, Crew())
    return None if crew.busy.locked() else (crew, size)


def run(loop: jit.Function, elements: int, *args: object) -> None:
    """Call a loop that takes its part of the work from `crew.share`."""
    if not (idle := _idle_crew(most := elements // LOOP_GRAIN)):
        return loop(ALONE, *args)
    crew, size = idle
    with crew.busy:
        crew.call(size)
        return loop((crew.board, 0, min(most, PIECES_EACH * size, MOST_PIECES)), *args)


def compiled(loop: jit.Function) -> jit.Function:
    """`jit.compiled` for `run`. The caller gives the number of elements in place of the team."""
    return functools.partial(run, jit.compiled(loop))


def each(task: Callable[[T], object], items: Sequence[T], elements: int) -> None:
    """Call the task, which spends its time in NumPy, on each item, under a `blas.hold`."""
    most = min(elements // TASK_GRAIN, len(items), MOST_PIECES)
    if most < 2 or not jit.available(elements) or count() < 2:
        for item in items:
            task(item)
        return
    context = contextvars.copy_context()  # It holds np.errstate.
    context.run(_in_task.set, True)
    # Ctrl-C can end a callback before its first line, and ctypes would only print that.
    errors: dict[int, BaseException] = dict.fromkeys(range(most), KeyboardInterrupt())

    def job(_: int, piece: int) -> None:
        try:
            for item in items[piece * len(items) // most : (piece + 1) * len(items) // most]:
                context.copy().run(task, item)
            del errors[piece]
        except BaseException as error:
            errors[piece] = error

    def do_all() -> None:
        if not (idle := _idle_crew(most)):
            for piece in range(most):
                job(0, piece)
            return
        (crew, size), function = idle, _Job(job)
        with crew.busy:
            crew.call(size)
            crew.post(crew.board, address_of(function), 0, most)

    blas.serially(do_all)
    if errors:
        raise errors[min(errors)]
