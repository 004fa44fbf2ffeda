"""Launching kernels that sum down the columns of pending values, always in the same order."""

import functools

import numpy as np

from ...base.layout import Shape
from .. import runtime
from ..lowering import fusion
from ..lowering.fusion import Source
from ..lowering.launch import arrivals
from ..runtime import compiler, cupy
from ..types import Value

_COLUMN_THREADS = 512
_MOST_SUMS = 4
_WIDEST_TILE = 16 * 8


@runtime.per_device
def _scratch() -> tuple[Value, Value]:
    """Room for the blocks' shares, which each launch uses up, and the counters."""
    most = 2 * runtime.multiprocessors() * _MOST_SUMS * _WIDEST_TILE
    return runtime.lasting(lambda: cupy.empty(most, np.float64)), arrivals()


@functools.lru_cache(maxsize=4096)
def _column_grid(rows: int, columns: int, matrices: int, lanes: int) -> tuple[Shape, Shape]:
    across = min(16, compiler.ceil_power(columns // lanes))
    down = _COLUMN_THREADS // across
    tiles = compiler.blocks(columns, across * lanes)
    shares = min(2 * runtime.multiprocessors() // (tiles * matrices), rows // (4 * down))
    return (tiles, max(shares, 1), matrices), (across, down)


def launch_columns(
    source: Source,
    file: str,
    name: str,
    rows: int,
    *args: object,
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


def sum_axes(value: Value, axes: Shape, dtype: np.dtype, factor: float = 1.0) -> Value:
    """``factor`` times the sum over ``axes``, which stay with length 1, as an array."""
    return fusion.force(fusion.reduce("sum", value, axes, dtype, factor))
