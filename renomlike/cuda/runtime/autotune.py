"""Choosing among a library's algorithms by timing them."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from ... import config
from .. import runtime
from . import compiler, cupy
from .binding import LibraryError

T = TypeVar("T")
_DELAY_CYCLES = 400_000
_REPEATS = 3
_MARGIN = 0.98  # A later candidate must be clearly faster to displace the library's favourite.


def enabled() -> bool:
    """Timings vary between runs, so deterministic mode takes the library's first choice."""
    return config.autotune and not config.deterministic and not runtime.capturing()


def _milliseconds(run: Callable[[T], None], candidate: T, repeats: int) -> float:
    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    compiler.get("delay.cu", "delay", compiler.define(T="float", V=1))((1,), (1,), (_DELAY_CYCLES,))
    start.record()
    for _ in range(repeats):
        run(candidate)
    end.record()
    end.synchronize()
    return cupy.cuda.get_elapsed_time(start, end) / repeats


def fastest(candidates: Sequence[T], run: Callable[[T], None]) -> T:
    """The candidate that ``run`` finishes soonest with; those that fail or do not fit lose."""
    best, least = candidates[0], float("inf")
    if len(candidates) == 1 or not enabled():
        return best
    for candidate in candidates:
        try:
            run(candidate)  # The first run loads the code.
            if _milliseconds(run, candidate, 1) > 1.5 * least + 0.01:
                continue
            time = _milliseconds(run, candidate, _REPEATS)
        except (LibraryError, MemoryError):
            continue
        if time < least * _MARGIN:
            best, least = candidate, time
    return best
