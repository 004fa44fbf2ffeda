"""Replaying a library call, outside `capture`, as a CUDA graph, which takes less host time.

What such a call launches depends on its arguments alone, and from one training step to the next
the memory pool hands out the same addresses. So a call is recorded when its arguments come up a
second time. A graph holds no memory: it is launched only for the very same addresses.
"""

import contextlib
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ... import config
from ...base.layout import Shape
from ...base.types import CupyArray
from .. import runtime
from . import compiler, cupy

_MOST_CALLS = 4096
_PRICE = 4  # How many replays pay for one recording.
_FULL_CREDIT = 128 * _PRICE


def together(shapes: Sequence[Shape | None], dtype: np.dtype) -> list[CupyArray]:
    """New arrays in one allocation. Arrays of equal size would swap addresses between steps."""
    step = 256 // dtype.itemsize
    sizes = [0 if shape is None else math.prod(shape) for shape in shapes]
    starts = [0]
    for size in sizes:
        starts.append(starts[-1] + compiler.blocks(size, step) * step)
    memory = cupy.empty(starts[-1], dtype)
    return [
        memory[start : start + size].reshape(shape) if size else None
        for shape, start, size in zip(shapes, starts, sizes, strict=False)
    ]


class _Replays:
    def __init__(self) -> None:
        self.graphs: dict[Hashable, Any] = {}  # None for a call seen once.
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.credit = float(_FULL_CREDIT)  # Stops recording where addresses keep changing.
        self.is_inside = False  # A convolution's call may make a product's, which is part of it.

    def record(self, call: Callable[..., None], *args: object) -> Any:
        with self.stream:
            self.stream.begin_capture()
            try:
                call(*args)
            except BaseException:
                with contextlib.suppress(RuntimeError):
                    self.stream.end_capture()
                raise
            return self.stream.end_capture()

    def miss(self, key: Hashable, call: Callable[..., None], *args: Any) -> None:
        """Make a call that has no graph yet."""
        self.credit = min(self.credit + 1 / 16, _FULL_CREDIT)
        if key in self.graphs and self.credit >= _PRICE:
            self.credit -= _PRICE
            self.graphs[key] = graph = self.record(call, *args)
            graph.launch()
            return
        call(*args)
        self.graphs[key] = None
        if len(self.graphs) > _MOST_CALLS:
            del self.graphs[next(iter(self.graphs))]


_replays = runtime.per_device(_Replays)


def forget() -> None:
    """Drop this thread's graphs, whose addresses will not come up again."""
    replays = _replays()
    replays.graphs.clear()
    replays.credit = _FULL_CREDIT


def run(key: Hashable, call: Callable[..., None], *args: object) -> None:
    """Do ``call(*args)``, which launches on the current stream and allocates nothing.

    ``key`` must decide all that it does, so it includes every address.
    """
    if not config.fusion or runtime.local.watch is not None:
        return call(*args)
    replays = _replays()
    if replays.is_inside:
        return call(*args)
    if (graph := replays.graphs.get(key)) is not None:
        replays.credit += 1
        return graph.launch()
    replays.is_inside = True
    try:
        return replays.miss(key, call, *args)
    finally:
        replays.is_inside = False
