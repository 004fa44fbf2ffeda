"""Copies of host arrays, by all threads if they are large."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..base import layout
from . import buffers, crew, fused, jit, threads, transposes

_PLANNED, _LONG_RUN = 1 << 19, 1 << 13  # Elements, and bytes in a row.
_COMPARED_TOGETHER = 1 << 21  # Bytes.


def _compiles(x: np.ndarray) -> bool:
    return buffers.is_large(x) and x.dtype.char in "fd" and jit.available(x.size)


@threads.compiled
def _compare_loop(team: crew.Team, a: np.ndarray, b: np.ndarray, differs: np.ndarray) -> None:
    bits = np.uint8(0)
    for i in crew.share(team, len(a)):
        bits = np.uint8(bits | (a[i] ^ b[i]))
    if bits:
        differs[0] = True


def compares_by_loop(size: int) -> bool:
    return size >= _COMPARED_TOGETHER and jit.available(size)


def is_copy(kept: bytearray | memoryview, memory: Any) -> bool:
    """Whether a buffer holds the same bytes."""
    if len(kept) != len(memory) or not compares_by_loop(len(kept)):
        return kept == memory
    a, b = (np.frombuffer(memoryview(x).toreadonly(), np.uint8) for x in (kept, memory))
    _compare_loop(len(a) // 8, a, b, differs := np.zeros(1, bool))
    return not differs[0]


def row_major(x: np.ndarray) -> np.ndarray:
    """``np.ascontiguousarray``."""
    if x.flags.c_contiguous or not _compiles(x) or x.strides[-1] not in (0, x.itemsize):
        return transposes.row_major(x)
    fused.store(y := buffers.empty(x.shape, x.dtype), x)
    return y


@functools.lru_cache(maxsize=1024)
def _rolled_blocks(shape: layout.Shape, shifts: layout.Shape) -> list[tuple]:
    """Each block's place in the result and in the source."""
    halves = []
    for n, shift in zip(shape, shifts, strict=True):
        k = shift % max(n, 1)
        pairs = (slice(k, n), slice(n - k)), (slice(k), slice(n - k, n))
        halves.append(pairs if k else pairs[:1])
    return [tuple(zip(*block, (..., ...), strict=True)) for block in itertools.product(*halves)]


def roll(x: np.ndarray, shifts: layout.Shape) -> np.ndarray:
    """``np.roll`` with a shift for each axis."""
    y = buffers.empty_like(x)
    for target, source in _rolled_blocks(x.shape, shifts):
        fused.store(y[target], x[source])
    return y


def reshape(x: np.ndarray, shape: layout.Shape) -> np.ndarray:
    """``x.reshape(shape)``."""
    if x.flags.c_contiguous or not buffers.is_large(x):
        return x.reshape(shape)
    try:
        return x.reshape(shape, copy=False)
    except ValueError:
        return row_major(x).reshape(shape)


def concatenate(parts: Sequence[np.ndarray], axis: int) -> np.ndarray:
    """``np.concatenate``. The axes lie in memory as those of the first part do."""
    first = parts[0]
    order = _compiles(first) and layout.order_of(first.shape, first.strides, first.itemsize)
    if not order or first.shape[axis] == 1 or len({part.dtype for part in parts}) > 1:
        return np.concatenate(parts, axis)
    if first.size < _PLANNED and first.strides[axis] * first.shape[axis] >= _LONG_RUN:
        return np.concatenate(parts, axis)  # An array that grows would need a plan each time.
    ends = np.cumsum([part.shape[axis] for part in parts]).tolist()
    shape = [ends[-1] if each == axis else first.shape[each] for each in order]
    y = buffers.empty(shape, first.dtype).transpose(layout.inverse(order))
    for part, end in zip(parts, ends, strict=True):
        fused.store(y[*[slice(None)] * axis, end - part.shape[axis] : end], part)
    return y


def stack(parts: Sequence[np.ndarray], axis: int) -> np.ndarray:
    """``np.stack``."""
    first = parts[0]
    if not (_compiles(first) and first.flags.c_contiguous):
        return np.array(parts) if axis == 0 else np.stack(parts, axis)
    shape = *first.shape[:axis], len(parts), *first.shape[axis:]
    y = buffers.empty(shape, np.result_type(*{part.dtype for part in parts}))
    for place, part in zip(np.moveaxis(y, axis, 0), parts, strict=True):
        fused.store(place, part)
    return y
