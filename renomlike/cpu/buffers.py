"""Large host arrays from recycled memory.

The allocator gives big blocks back to the system, so each step would fault all their pages in
again. Here a block is kept, up to a limit, once the last view of its array has gone.
"""

import functools
import math
import operator
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from ..base import layout
from . import crew, jit, threads

_SMALLEST = 1 << 18
_MOST_KEPT = 1 << 28
_LINE = 64
_CACHED = 1 << 18
_CLEARED_TOGETHER = 1 << 20

_free: dict[int, list[memoryview]] = {}


@functools.cache
def calm_allocator() -> None:
    """Keep NumPy's own mid-sized temporaries from being returned to the system in every step.

    glibc sets its thresholds by the largest block, up to 32 MB, that it has seen freed, and we
    free none. The block here is never touched, so it costs no memory.
    """
    np.empty(30 << 20, np.uint8)


def _give_back(block: memoryview) -> None:
    # This runs wherever an array dies, so it takes no lock: each step here is atomic.
    free = _free.copy()
    if len(block) + sum(map(operator.mul, free, map(len, free.values()))) > _MOST_KEPT:
        _free.clear()
    _free.setdefault(len(block), []).append(block)


def is_large(value: object) -> bool:
    """Whether this is a plain host array of a size that is recycled."""
    return type(value) is np.ndarray and value.nbytes >= _SMALLEST


def owner(array: np.ndarray) -> np.ndarray:
    """The array that this one is a view of, or itself."""
    return array.base if isinstance(array.base, np.ndarray) else array


def is_whole(array: np.ndarray) -> bool:
    """Whether it runs forwards over all of an allocation, NumPy's or ours, and is writable."""
    memory = owner(array)
    allocated = type(memory) is np.ndarray and isinstance(memory.base, memoryview | None)
    is_forwards = min(array.strides, default=0) >= 0
    return allocated and is_forwards and memory.nbytes == array.nbytes and array.flags.writeable


def empty(shape: Any, dtype: np.dtype) -> np.ndarray:
    """``np.empty``."""
    size = (count := int(math.prod(shape))) * dtype.itemsize
    if not _SMALLEST <= size <= _MOST_KEPT // 2:
        return np.empty(shape, dtype)
    size += -size % (1 << size.bit_length() - 3)  # Few sizes, so that changing shapes share blocks.
    try:
        block = _free[size].pop()
    except LookupError:
        calm_allocator()
        memory = np.empty(size + _LINE, np.uint8)
        start = -memory.ctypes.data % _LINE
        block = memory[start : start + size].data
    # An array over a memoryview is the base of all its views, so it is the last of them to die.
    array = np.frombuffer(block, dtype, count)
    weakref.finalize(array, _give_back, block).atexit = False
    return array.reshape(shape)


@threads.compiled
def _clear_loop(team: crew.Team, memory: np.ndarray) -> None:
    for i in crew.share(team, len(memory)):
        memory[i] = 0


def zeros(shape: Any, dtype: np.dtype) -> np.ndarray:
    """``np.zeros``."""
    if math.prod(shape) * dtype.itemsize < _SMALLEST:
        return np.zeros(shape, dtype)
    array = empty(shape, dtype)
    memory = array.reshape(-1).view(np.uint8)
    if memory.size >= _CLEARED_TOGETHER and jit.available(array.size):
        _clear_loop(memory.size // 8, memory)
    else:
        memory.fill(0)
    return array


def empty_like(array: np.ndarray) -> np.ndarray:
    """``np.empty_like``, which keeps the order of the axes in memory."""
    if not is_large(array):
        return np.empty_like(array)
    order = layout.order_of(array.shape, array.strides, array.itemsize)
    if order is None:
        return np.empty_like(array)
    memory = empty([array.shape[axis] for axis in order], array.dtype)
    return memory.transpose(layout.inverse(order))


def in_blocks(task: Callable[..., object], *arrays: np.ndarray) -> None:
    """Call the task on a few rows of the arrays at a time, so that NumPy works in the cache."""
    rows = max(_CACHED // max(arrays[0][:1].nbytes, 1), 1)
    blocks = [[x[i : i + rows] for x in arrays] for i in range(0, len(arrays[0]), rows)]
    threads.each(lambda block: task(*block), blocks, sum(x.size for x in arrays))
