"""Choosing among algorithms by timing them, once for each card and kind of problem.

A problem is a tuple of plain values, in which lengths that vary, like the batch size, are
`bucket`ed. Winners are remembered by name, on disk.
"""

import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from ... import config
from .. import runtime
from . import cache, compiler, cupy, timing
from .binding import Refused

T = TypeVar("T")
_CYCLES_A_SECOND = 2e9
_FIRST_LEAD, _LONGEST_LEAD = 2e-4, 5e-3
_SAMPLES = 3
_INTERRUPTION = 0.03  # What other processes on the card may add to one timing.
_BRIEF = 5e-5  # Work below this is repeated, to be well above the resolution of events.
_HOST_SHARE = 0.05  # Launching mostly overlaps the device's work, and under capture it is free.
_MARGIN = 0.98  # A later candidate must be clearly faster to displace the library's favourite.


def bucket(*lengths: int) -> tuple[int, ...]:
    """Each length rounded up to a power of two."""
    return tuple(map(compiler.ceil_power, lengths))


def _wanted() -> bool:
    """Timings vary between runs, so deterministic mode takes the library's first choice."""
    return config.autotune and not config.deterministic


def enabled() -> bool:
    """Whether `fastest` may be called now."""
    return _wanted() and not runtime.capturing()


@runtime.per_device
def _folder() -> Path:
    """The folder for this card and these libraries."""
    card = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())
    versions = (
        card["name"],
        card["multiProcessorCount"],
        cupy.cuda.runtime.driverGetVersion(),
        runtime.load_library("cudnn").cudnnGetVersion(),
        runtime.load_library("cublasLt").cublasLtGetVersion(),
    )
    return cache.folder() / cache.digest(versions)


def plan_file(*key: object) -> Path:
    """Where to keep a plan that cuDNN compiled."""
    return _folder() / f"{cache.digest(key)}.plan"


@runtime.per_device
def _winners() -> cache.Journal:
    sources = [path.read_bytes() for path in sorted(compiler.folder().glob("*.cu*"))]
    return cache.Journal(_folder() / f"timings-{cache.digest(sources)}.txt")


def _key(problem: tuple) -> str:
    return repr((*problem, config.tf32, config.workspace_limit, config.fusion))


def recall(problem: tuple) -> str | None:
    """The name that `fastest` gave for this problem, in this process or an earlier one."""
    return _winners().get(_key(problem)) if _wanted() else None


def _seconds(run: Callable[[T], object], candidate: T, best: float) -> float:
    """The least of a few timings, since whatever else the machine does only ever adds to one."""
    delay = compiler.get("delay.cu", "delay", compiler.define(T="float", V=1))
    run(candidate)  # The first run loads the code.
    device, host, repeats = math.inf, math.inf, 1
    for sample in range(_SAMPLES):
        # The device is held back until all is queued, so that it never waits for the host.
        lead = 2 * repeats * min(host, _LONGEST_LEAD) if host < math.inf else _FIRST_LEAD
        delay((1,), (1,), (int(lead * _CYCLES_A_SECOND),))
        start, began = timing.mark(), time.perf_counter()
        for _ in range(repeats):
            run(candidate)
        host = min(host, (time.perf_counter() - began) / repeats)
        device = min(device, timing.seconds_between(start, timing.mark()) / repeats)
        if device > 2 * best + host + (0 if sample else _INTERRUPTION):
            break
        repeats = 3 if device < _BRIEF else 1
    return device + _HOST_SHARE * host


def fastest(
    problem: tuple,
    candidates: Mapping[str, T],
    run: Callable[[T], object],
    expected: Mapping[str, float] | None = None,
) -> str:
    """The name of the candidate that ``run`` finishes soonest with.

    Args:
        problem: What to remember it under.
        candidates: By name, the favourite first. Those that are refused or do not fit lose.
        run: Launches one.
        expected: For some, the seconds that the best before them must exceed if they are tried.
    """
    best, least, all_fit = next(iter(candidates)), math.inf, True
    for name, candidate in candidates.items() if len(candidates) > 1 else ():
        if expected and expected.get(name, -math.inf) >= least:
            continue
        try:
            seconds = _seconds(run, candidate, least)
        except Refused:
            continue
        except MemoryError:
            all_fit = False
            continue
        if seconds < least * _MARGIN:
            best, least = name, seconds
    if all_fit:  # Another process may have more room.
        _winners().put(_key(problem), best)
    return best
