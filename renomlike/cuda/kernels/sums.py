"""Sums over axes on the device. They read pending values and always add in the same order."""

import functools
import math
from typing import Any

import numpy as np

from ...base import layout
from ...base.layout import Order, Shape
from ...base.types import Array
from .. import runtime
from ..lowering import fusion
from ..lowering.fusion import Source
from ..lowering.pending import Buffer, Form, form
from ..runtime import compiler, cupy

_COLUMN_THREADS = 512
_MOST_MATRICES = 65535
_MOST_SUMS = 4
_WIDEST_TILE = 16 * 8


@runtime.per_device
def _scratch() -> tuple[Array, Array]:
    """Room for the blocks' shares, which each launch uses up, and the counters."""
    most = 2 * runtime.multiprocessors() * _MOST_SUMS * _WIDEST_TILE
    return runtime.lasting(lambda: cupy.empty(most, np.float64)), arrivals()


@runtime.per_device
def arrivals() -> Array:
    """Counters for ``last_to_arrive`` in ``common.cuh``."""
    return runtime.lasting(lambda: cupy.zeros(4096, np.uint32))


@functools.lru_cache(maxsize=4096)
def _column_grid(rows: int, columns: int, matrices: int, lanes: int) -> tuple[Shape, Shape]:
    across = min(16, 1 << (columns // lanes - 1).bit_length())
    down = _COLUMN_THREADS // across
    tiles = compiler.blocks(columns, across * lanes)
    shares = min(2 * runtime.multiprocessors() // (tiles * matrices), rows // (4 * down))
    return (tiles, max(shares, 1), matrices), (across, down)


def launch_columns(
    source: Source,
    file: str,
    name: str,
    rows: int,
    *args: Any,
    sums: int = 1,
    matrices: int = 1,
    macros: str = "",
) -> None:
    """Run a kernel built on ``sum_columns``. ``args`` follow its ``COLUMN_PARAMETERS``."""
    code = source.code
    grid, block = _column_grid(rows, code.columns, matrices, code.lanes)
    assert sums <= _MOST_SUMS
    partial, counters = _scratch() if grid[1] > 1 else (None, None)
    source.launch(
        file, name, grid, block, rows, code.columns, partial, counters, *args, macros=macros
    )


@functools.lru_cache(maxsize=4096)
def _plan(shape: Shape, axes: Shape, order: Order) -> tuple[Order, Shape, int, int, int]:
    """The walking order, the result's shape, and the sizes before, of and after the summed axes."""
    order = tuple(sorted(order, key=lambda axis: shape[axis] > 1))
    end = max(order.index(axis) for axis in axes) + 1
    outer = [axis for axis in order[:end] if axis not in axes]
    parts = outer, [axis for axis in order if axis in axes], list(order[end:])
    before, summed, after = (math.prod(shape[axis] for axis in part) for part in parts)
    if after > 1 and before > _MOST_MATRICES:
        parts, before, after = (outer + parts[2], parts[1], []), before * after, 1
    kept = tuple(1 if axis in axes else n for axis, n in enumerate(shape))
    return (*parts[0], *parts[1], *parts[2]), kept, before, summed, after


_stored_as = functools.cache(lambda dtype: compiler.define(S=dtype))


def sum_axes(value: Array, axes: Shape, dtype: np.dtype, factor: float = 1.0) -> Array:
    """``factor`` times the sum over ``axes``, which stay with length 1.

    Args:
        value: An array or a `Pending`.
        axes: At least one axis, none negative.
        dtype: The result's type.
        factor: What to multiply by.
    """
    return _sum(value, axes, None, dtype, factor, False).array


def sum_to(value: Array, axes: Shape, shape: Shape, dtype: np.dtype, keep: bool) -> Buffer:
    """`sum_axes` without the leading axes that ``shape`` lacks.

    With ``keep`` a pending value is computed in the same pass, because it is needed anyway.
    """
    return _sum(value, axes, len(shape), dtype, 1.0, keep)


@functools.lru_cache(maxsize=4096)
def _result_form(shape: Shape, order: Order, ndim: int | None, dtype: np.dtype) -> Form:
    dropped = 0 if ndim is None else len(shape) - ndim
    order = tuple(axis - dropped for axis in order if axis >= dropped)
    # Axes of length 1 can stand anywhere, and most consumers ask for the row-major order.
    moving = [axis for axis in order if shape[dropped + axis] > 1]
    order = layout.row_major(len(order)) if moving == sorted(moving) else order
    return form(shape[dropped:], dtype, order, (), 0)


def _sum(
    value: Array, axes: Shape, ndim: int | None, dtype: np.dtype, factor: float, keep: bool
) -> Buffer:
    order, shape, before, summed, after = _plan(value.shape, axes, fusion.natural_order(value))
    result = Buffer(_result_form(shape, order, ndim, dtype))
    if 0 in value.shape:
        if result.form.nbytes:
            result.memory.memset_async(0, result.form.nbytes)
        return result
    store = (0,) if keep and fusion.is_waiting(value) else ()
    if after > 1:
        source = Source([value], value.shape, order, after, store)
        kernel, macros = ("sums.cu", "column_sums"), _stored_as(dtype)
        launch_columns(
            source, *kernel, summed, result.memory, factor, matrices=before, macros=macros
        )
        return result

    source = Source([value], value.shape, order, summed, store)
    threads = min(256, 32 * compiler.blocks(summed, 128 * source.code.lanes))
    shares = max(min(8 * runtime.multiprocessors() // before, summed // 16384), 1)
    if shares > 1:  # Few long rows: sum them in pieces, then sum the pieces.
        pieces = Buffer(form((before, shares), source.code.compute, (0, 1), (), 0))
        _sum_rows(source, (before, shares), threads, pieces, 1.0)
        source, threads = Source([pieces], pieces.shape, (0, 1), shares), 256
    _sum_rows(source, (before,), threads, result, factor)
    return result


def _sum_rows(source: Source, grid: Shape, threads: int, result: Buffer, factor: float) -> None:
    arguments = source.code.columns, result.memory, factor
    macros = _stored_as(result.dtype)
    source.launch("sums.cu", "row_sums", grid, (threads,), *arguments, macros=macros)
