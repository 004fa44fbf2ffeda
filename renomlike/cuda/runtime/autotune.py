"""Choosing among algorithms by timing them, once for each card and kind of problem.

A problem is a tuple of plain values, in which lengths that vary, like the batch size, are
`bucket`ed. Winners are remembered by name, on disk.
"""

import hashlib
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from ... import config
from .. import runtime
from . import cache, compiler, cupy, timing
from .binding import Refused

T = TypeVar("T")
_DELAY_CYCLES = 400_000
_REPEATS = 3
_MARGIN = 0.98  # A later candidate must be clearly faster to displace the library's favourite.


def bucket(*lengths: int) -> tuple[int, ...]:
    """Each length rounded up to a power of two."""
    return tuple(1 << (length - 1).bit_length() for length in lengths)


def _wanted() -> bool:
    """Timings vary between runs, so deterministic mode takes the library's first choice."""
    return config.autotune and not config.deterministic


def enabled() -> bool:
    """Whether `fastest` may be called now."""
    return _wanted() and not runtime.capturing()


@runtime.per_device
def _winners() -> cache.Journal:
    """The file for this card, these libraries and these kernels of ours."""
    card = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())
    versions = (
        card["name"],
        card["multiProcessorCount"],
        cupy.cuda.runtime.driverGetVersion(),
        runtime.load_library("cudnn").cudnnGetVersion(),
        runtime.load_library("cublasLt").cublasLtGetVersion(),
        [path.read_bytes() for path in sorted(compiler.folder().glob("*.cu*"))],
    )
    digest = hashlib.blake2b(repr(versions).encode(), digest_size=8).hexdigest()
    return cache.Journal(cache.folder() / "timings" / f"{digest}.txt")


def _key(problem: tuple) -> str:
    return repr((*problem, config.tf32, config.workspace_limit, config.fusion))


def recall(problem: tuple) -> str | None:
    """The name that `fastest` gave for this problem, in this process or an earlier one."""
    return _winners().get(_key(problem)) if _wanted() else None


def _seconds(run: Callable[[T], object], candidate: T, repeats: int, host: bool) -> float:
    compiler.get("delay.cu", "delay", compiler.define(T="float", V=1))((1,), (1,), (_DELAY_CYCLES,))
    start, began = timing.mark(), time.perf_counter()
    for _ in range(repeats):
        run(candidate)
    launching = time.perf_counter() - began if host else 0
    return max(timing.seconds_between(start, timing.mark()), launching) / repeats


def fastest(
    problem: tuple, candidates: Mapping[str, T], run: Callable[[T], object], host: bool = False
) -> str:
    """The name of the candidate that ``run`` finishes soonest with.

    Args:
        problem: What to remember it under.
        candidates: By name, the favourite first. Those that are refused or do not fit lose.
        run: Launches one.
        host: Whether the time that launching takes counts too.
    """
    best, least = next(iter(candidates)), float("inf")
    for name, candidate in candidates.items() if len(candidates) > 1 else ():
        try:
            run(candidate)  # The first run loads the code.
            seconds = _seconds(run, candidate, 1, host)
            if seconds < 1.5 * least + 1e-5:
                seconds = min(seconds, _seconds(run, candidate, _REPEATS, host))
        except (Refused, MemoryError):
            continue
        if seconds < least * _MARGIN:
            best, least = name, seconds
    _winners().put(_key(problem), best)
    return best
