"""Work along one axis of a host array, seen as the middle one of (before, n, after)."""

import math

import numpy as np

from ..base import layout
from ..base.dtypes import FLOAT32, FLOAT64, promote
from ..base.layout import Shape
from . import buffers, copies, fused, jit, scalars, threads
from .crew import Team, share
from .fused import SMALL, widened
from .parts import in_parts

_SORTING = 8  # Its cost for `in_parts`.
_RUNNING = np.add, np.multiply, np.maximum
_FEW_COLLISIONS = 1024  # So many values can be added in one place in 32 bits.
_EXACT_PLACES = 1 << 24  # So many whole numbers are floats of 32 bits.
_SPARE_BITS = 29  # In a float64 that was a float32.
_SAMPLED = 40  # Elements that are partitioned in the time that one is sorted.
_FEW_CHOSEN = 16  # One in so many.
_BAND = 256  # Columns that one thread takes.
_FEW_COLUMNS = 3  # Then one column at a time is quicker, as its total stays in a register.
_MANY_LINES = 2048  # NumPy takes longer to start so many searches than two loops take.
_SHORT_RUN = 16
_WIDE = 64  # Columns in a row that repay each thread's looking at its id.


def _compiles(x: np.ndarray) -> bool:
    return x.dtype.char in "fd" and jit.available(x.size)


@jit.inlined()
def _joined(kind: int, total: float, x: float) -> float:
    return total + x if kind == 0 else total * x if kind == 1 else scalars.maximum(total, x)


@threads.compiled
def _running_loop(
    team: Team, x: np.ndarray, y: np.ndarray, sums: np.ndarray, step: int, kind: int
) -> None:
    start = (0.0, 1.0, -np.inf)[kind]
    before, n, after = x.shape
    first, bands = n - 1 if step < 0 else 0, -(-after // _BAND)
    units = share(team, before * bands)
    if after <= _FEW_COLUMNS:
        for a in range(after):
            for b in range(np.uint64(units.start), np.uint64(units.stop)):
                total = start
                for i in range(n):
                    at = np.uint64(first + i * step)
                    y[b, at, a] = total = _joined(kind, total, np.float64(x[b, at, a]))
        return
    for unit in units:
        b, band = divmod(unit, bands)
        for i in range(first, first + n * step, step):
            for a in range(np.uint64(band * _BAND), np.uint64(min((band + 1) * _BAND, after))):
                total = _joined(kind, start if i == first else sums[b, a], np.float64(x[b, i, a]))
                sums[b, a] = y[b, i, a] = total


def running(ufunc: np.ufunc, x: np.ndarray, axis: int) -> np.ndarray:
    """``accumulate`` of one of `_RUNNING`, in 64 bits."""
    x = widened(x)
    if not _compiles(x):
        return ufunc.accumulate(x, axis, promote(x.dtype, FLOAT64)).astype(x.dtype, copy=False)
    flipped = (axis,) if x.strides[axis] < 0 else ()  # As a gradient is; that needs no copy.
    x = np.flip(x, flipped)
    order = layout.order_of(x.shape, x.strides, x.itemsize) or layout.row_major(x.ndim)
    memory = copies.row_major(x.transpose(order))
    view = math.prod(memory.shape[: order.index(axis)]), x.shape[axis], -1
    y = buffers.empty(memory.shape, x.dtype)
    sums = buffers.empty((view[0], x.size // (view[0] * view[1])), FLOAT64)
    how = -1 if flipped else 1, _RUNNING.index(ufunc)
    _running_loop(x.size, memory.reshape(view), y.reshape(view), sums, *how)
    return np.flip(y.transpose(layout.inverse(order)), flipped)


def product(x: np.ndarray) -> np.ndarray:
    """``np.prod`` over the last axis, which is slow if the fastest axis in memory is short."""
    if _compiles(x) and min(zip(map(abs, x.strides), x.shape, strict=True))[1] < _SHORT_RUN:
        return running(np.multiply, x, x.ndim - 1)[..., -1].copy()
    return in_parts(lambda rows: np.prod(rows, -1, keepdims=True), x, whole=(-1,), cost=2)[..., 0]


def sort(x: np.ndarray, axis: int) -> np.ndarray:
    """``np.sort``, which with AVX-512 can sort float16 wrongly."""
    y = in_parts(lambda part: np.sort(part, axis), widened(x), whole=[axis - x.ndim], cost=_SORTING)
    return y.astype(x.dtype, copy=False)


def sorting_ids(x: np.ndarray, view: Shape) -> np.ndarray:
    """A stable ``argsort`` along the middle axis."""
    return in_parts(_sorting_ids, widened(x).reshape(view), whole=(-2,), cost=_SORTING)


def _sorting_ids(x: np.ndarray) -> np.ndarray:
    if x.dtype.char not in "fd" or x.size < SMALL or x.shape[1] >> _SPARE_BITS:
        return np.argsort(x, 1, stable=True)
    # NumPy sorts integers far sooner. Each is a float's rank, with its place for last bits.
    last_bits, largest = (1 << x.shape[1].bit_length()) - 1, np.iinfo(np.int64).max
    keys = np.add(x, 0, dtype=FLOAT64).view(np.int64)  # Adding 0 makes -0 into 0.
    keys[np.isnan(x)] = largest
    keys ^= keys >> 63 & largest
    keys &= ~last_bits
    keys |= np.arange(x.shape[1])[:, None]
    keys.sort(1)
    keys &= last_bits
    if x.dtype == FLOAT64 and ((y := x.take(_places(keys, x.shape)))[:, 1:] < y[:, :-1]).any():
        return np.take_along_axis(keys, np.argsort(y, 1, stable=True), 1)  # It is nearly sorted.
    return keys


def smallest_ids(x: np.ndarray, view: Shape, k: int) -> np.ndarray:
    """The first k of `sorting_ids`. Of a long line, only what could be among them is sorted."""
    if _FEW_CHOSEN * k > view[1] or not x.size:
        return sorting_ids(x, view)[:, :k]
    return in_parts(_smallest_ids, widened(x).reshape(view), k, whole=(-2,), cost=2)


def _smallest_ids(x: np.ndarray, k: int) -> np.ndarray:
    before, n, after = x.shape
    lines = x.swapaxes(1, 2).reshape(-1, n)
    sample = lines[:, :: max(math.isqrt(n // (_SAMPLED * k)), 1)]
    last = np.partition(sample, k - 1)[:, k - 1 : k]
    line, place = np.divmod(np.flatnonzero(~(lines > last)), n)  # With ties and NaN.
    order = np.lexsort((lines[line, place], line))
    chosen = np.searchsorted(line, np.arange(len(lines)))[:, None] + np.arange(k)
    return place[order[chosen]].reshape(before, after, k).swapaxes(1, 2)


def _earliness(place: np.ndarray, top: np.ndarray, x: np.ndarray) -> np.ndarray:
    return np.where((x == top) | (x != x), -place, -np.inf)


def _lowest_earliness(place: np.ndarray, top: np.ndarray, x: np.ndarray) -> np.ndarray:
    return _earliness(place, top, -x)


def extreme_ids(x: np.ndarray, view: Shape, sign: float) -> np.ndarray:
    """``argmax``, or for a negative sign ``argmin``, along the middle axis, which stays."""
    x = copies.reshape(x, view)
    is_quick = x.size < fused.SHARED and view[0] * view[2] < _MANY_LINES
    if is_quick or not _compiles(x) or view[1] > min(x.size // 2, _EXACT_PLACES):
        return (np.argmax if sign > 0 else np.argmin)(x, 1, keepdims=True)
    signed, earliness = (fused.itself, _earliness) if sign > 0 else (np.negative, _lowest_earliness)
    places, top = np.arange(view[1], dtype=x.dtype)[:, None], fused.peak(signed, x, axes=(1,))
    return (-fused.peak(earliness, places, top, x, axes=(1,))).astype(np.int64)


def _places(ids: np.ndarray, view: Shape) -> np.ndarray:
    """Where the ids lie in the flat array. NumPy indexes quickly only in one dimension."""
    before, n, after = view
    rows = ids if before == 1 else np.arange(before)[:, None, None] * n + ids
    return rows if after == 1 else rows * after + np.arange(after)


@threads.compiled
def _gather_loop(team: Team, x: np.ndarray, ids: np.ndarray, y: np.ndarray) -> None:
    before, m, after = y.shape
    rows = share(team, before * m)
    for b in range(rows.start // m, -(-rows.stop // m)):
        for j in range(np.uint64(max(rows.start - b * m, 0)), np.uint64(min(rows.stop - b * m, m))):
            if after == 1:
                y[b, j, 0] = x[b, ids[b, j, 0], 0]
            elif ids.strides[2] == 0:
                i = ids[b, j, 0]
                for a in range(after):
                    y[b, j, a] = x[b, i, a]
            else:
                for a in range(after):
                    y[b, j, a] = x[b, ids[b, j, a], a]


def gather(x: np.ndarray, ids: np.ndarray, view: Shape) -> np.ndarray:
    """``take_along_axis`` on the middle axis, for ids that have been checked."""
    shape = view[0], ids.shape[1], view[2]
    if x.flags.c_contiguous and x.dtype.char in "fd" and jit.available(math.prod(shape) // 8):
        y = buffers.empty(shape, x.dtype)
        _gather_loop(y.size, x.reshape(view), np.broadcast_to(ids, shape), y)
        return y
    if ids.shape[0] == ids.shape[2] == 1:
        return x.reshape(view).take(ids.ravel(), 1)
    if x.flags.c_contiguous:
        return x.take(_places(ids, view))
    return np.take_along_axis(x.reshape(view), ids, 1)


@threads.compiled
def _scatter_loop(team: Team, values: np.ndarray, ids: np.ndarray, sums: np.ndarray) -> None:
    """Each thread adds to rows of its own, so the order of the terms is always the same."""
    (before, m, after), n = values.shape, sums.shape[1]
    rows = share(team, before * n)
    for b in range(rows.start // n, -(-rows.stop // n)):
        low, high = rows.start - b * n, rows.stop - b * n
        for j in range(np.uint64(m)):
            if after == 1:
                if low <= ids[b, j, 0] < high:
                    sums[b, np.uint64(ids[b, j, 0]), 0] += values[b, j, 0]
            elif ids.strides[2] != 0:
                for a in range(after):
                    if low <= ids[b, j, a] < high:
                        sums[b, ids[b, j, a], a] += values[b, j, a]
            elif low <= ids[b, j, 0] < high:
                i = ids[b, j, 0]
                for a in range(after):
                    sums[b, i, a] += values[b, j, a]


def scatter(values: np.ndarray, ids: np.ndarray, view: Shape) -> np.ndarray:
    """Zeros of the shape ``view``, with the values added at ids along the middle axis.

    The ids have been checked, and broadcast to (before, m, after), as which the values are seen.
    """
    (before, _, after), m = view, ids.shape[1]
    crowded = m > _FEW_COLLISIONS and (  # Counting the ids can take longer than 64 bits do.
        math.prod(view) <= ids.size or np.bincount(ids.ravel()).max(initial=0) > _FEW_COLLISIONS
    )
    sums = buffers.zeros(view, promote(values.dtype, FLOAT64 if crowded else FLOAT32))
    terms = copies.row_major(widened(values)).reshape(before, m, after)
    if _compiles(terms):
        work = (
            terms.size
            if after >= _WIDE * ids.shape[2]
            else min(terms.size, before * threads.LOOP_GRAIN)
        )
        _scatter_loop(work, terms, np.broadcast_to(ids, terms.shape), sums)
    else:  # ufunc.at is quick only in one type.
        places = _places(ids, view).ravel()
        np.add.at(sums.reshape(-1), places, terms.astype(sums.dtype, copy=False).ravel())
    return sums.astype(values.dtype, copy=False)
