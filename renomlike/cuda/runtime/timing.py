"""Marks in the current stream, for the profiler."""

import functools
import importlib
from typing import Any

from . import cupy


def mark() -> Any:
    """An event that the device passes once it has done the work queued so far."""
    event = cupy.cuda.Event()
    event.record()
    return event


def seconds_between(start: Any, end: Any) -> float:
    """The device's time between two marks. It waits for the second."""
    end.synchronize()
    return cupy.cuda.get_elapsed_time(start, end) / 1000


@functools.cache
def _nvtx() -> Any:
    try:
        nvtx = importlib.import_module("cupy.cuda.nvtx")
    except ImportError:  # CuPy can be built without it.
        return None
    return nvtx if getattr(nvtx, "available", True) else None


def open_range(name: str) -> None:
    """Start a named range in Nsight's timeline."""
    if _nvtx():
        _nvtx().RangePush(name)


def close_range() -> None:
    if _nvtx():
        _nvtx().RangePop()
