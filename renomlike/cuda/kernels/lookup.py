"""Picking rows of a table on the device, and adding rows into one.

Id number p picks row ``p * step + id``. With a step of 0 all ids share the table; otherwise each
has ``step`` rows of its own.
"""

import functools
import math
from typing import Any

import numpy as np

from ... import config
from ...base import layout
from ...base.types import Array
from .. import runtime
from ..lowering import fusion
from ..lowering.fusion import Source
from ..lowering.pending import Buffer, form
from ..runtime import compiler, cupy
from .softmax import id_macros

_THREADS = 256


@functools.lru_cache(maxsize=1024)
def _gather_kernel(dtype: np.dtype, ids: np.dtype, lanes: int, large: bool) -> Any:
    index = np.dtype(np.uint64 if large else np.uint32)
    macros = compiler.define(T="float", V=lanes, S=dtype, ID=ids, INDEX=index)
    return compiler.get("gather.cu", "gather", macros)


def gather(table: Array, ids: Array, step: int) -> Array:
    """The rows, with the shape ``ids.shape + (columns,)``."""
    table = fusion.buffer(table, (0, 1))
    rows, columns = table.shape
    shape, count = (*ids.shape, columns), ids.size * columns
    result = Buffer(form(shape, table.dtype, layout.row_major(len(shape)), (), 0))
    if count:
        lanes = math.gcd(16 // table.dtype.itemsize, columns)
        sizes = count, columns, step or rows, step
        _gather_kernel(table.dtype, ids.dtype, lanes, count >= 2**31)(
            (compiler.blocks(count, _THREADS * lanes),),
            (_THREADS,),
            (table.memory, ids, result.memory, *sizes, runtime.fault_flag()),
        )
    return result


def scatter(values: Array, ids: Array, rows: int, step: int) -> Array:
    """The table whose rows are the sums of the values that `gather` took from them."""
    columns, count = values.shape[-1], values.size
    if count == 0:
        return cupy.zeros((rows, columns), values.dtype)
    source = Source([values], values.shape, layout.row_major(values.ndim), columns)
    lanes, macros = source.code.lanes, id_macros(ids.dtype)
    arguments: tuple[Any, ...]
    if config.deterministic and not step:
        table = cupy.empty((rows, columns), source.code.compute)
        grid: tuple[int, ...] = rows, min(compiler.blocks(columns, 32 * lanes), 65535)
        name, arguments = "scatter_in_order", (ids.size, columns)
    else:
        table = cupy.zeros((rows, columns), source.code.compute)
        grid = (compiler.blocks(count, _THREADS * lanes),)
        name, arguments = "scatter", (count, columns, step or rows, step, runtime.fault_flag())
    source.launch("scatter.cu", name, grid, (_THREADS,), table, ids, *arguments, macros=macros)
    return fusion.cast(table, values.dtype)
