"""Many small matrices as one, in one launch.

`launch.write_each` does this for any expressions, but traces each part on the host, and needs a
launch for each shape. Stored matrices need only a row in a table.
"""

import functools
from collections.abc import Sequence

import numpy as np

from ..lowering import fusion
from ..lowering.pending import Buffer, form, locate
from ..runtime import compiler
from ..types import Value

_THREADS, _CAPACITY = 256, 120  # A kernel's arguments must fit in 4 KB.
_PART = np.dtype("u8, i8, i8, u4, u4")


@functools.cache
def macros(itemsize: int) -> str:
    word = {2: "short", 4: "int", 8: "long long"}[itemsize]
    return compiler.define(T="float", V=1, S=word, CAPACITY=_CAPACITY)


def stack(parts: Sequence[Value]) -> Value:
    """``np.concatenate`` for matrices of one type, with fewer than 2**32 elements in all."""
    width, dtype = parts[0].shape[1], parts[0].dtype
    rows, end = [], 0
    # The places also keep the memory alive until the launch.
    places = [locate(part) or locate(fusion.buffer(part, (0, 1))) for part in parts]
    for stored, memory in filter(None, places):
        size = stored.shape[0] * width
        rows.append((memory.ptr + stored.start * dtype.itemsize, *stored.steps, end, size))
        end += size
    result = Buffer(form((end // width, width), dtype, (0, 1), (), 0))
    kernel = compiler.get("stack_rows.cu", "stack_rows", macros(dtype.itemsize))
    for start in range(0, len(rows), _CAPACITY):
        some, table = rows[start : start + _CAPACITY], np.zeros(_CAPACITY, _PART)
        table[: len(some)] = some
        grid = compiler.blocks(max(row[-1] for row in some), _THREADS), len(some)
        kernel(grid, (_THREADS,), (compiler.by_value(table), width, result.memory))
    return result
