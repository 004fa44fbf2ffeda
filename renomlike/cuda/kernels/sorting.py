"""Sorting along the middle axis of (before, n, after) arrays. Results have it last in memory."""

import functools
import math
from collections.abc import Callable

import numpy as np

from ...base.dtypes import FLOAT32, promote
from ...base.layout import Shape
from ...base.types import CupyArray
from .. import runtime
from ..lowering import assembly, fusion
from ..runtime import compiler, cupy
from ..types import Value

_LINES_LAST = 0, 2, 1
_THREADS = 256  # As in the source.
_LONGEST_RUN = 2048  # Of those whose smallest go on.
_INT64 = np.dtype(np.int64)


@functools.cache
def _kernel(name: str, dtype: np.dtype, held: int) -> Callable:
    macros = compiler.define(T=promote(dtype, FLOAT32), V=held, S=dtype)
    return compiler.get("sort.cu", name, macros)


def _sort(x: Value, view: Shape, values: CupyArray | None) -> CupyArray:
    (before, n, after), ids = view, runtime.empty(view, _INT64, _LINES_LAST)
    if 0 in view:
        return ids
    x, key_bytes = fusion.dense(fusion.reshape(x, view), _LINES_LAST), 2 * max(x.dtype.itemsize, 4)
    held = 5 if n <= 5 else 9 if n <= 9 or key_bytes > 8 else 17  # They must fit in shared memory.
    team = compiler.blocks(n, held * compiler.blocks(n, held * _THREADS))
    lines, pieces, width = before * after, compiler.blocks(n, held * team), held * team
    together = _THREADS // team if pieces == 1 else 1
    grid = (compiler.blocks(lines, together) * pieces,)
    block = (32 * compiler.blocks(together * team, 32),)
    runs = cupy.cuda.alloc(x.size * key_bytes) if width < n else None
    arguments = lines, n, team, pieces, together, x, runs, ids, values
    _kernel("sort_pieces", x.dtype, held)(grid, block, arguments)
    while width < n:
        merged = cupy.cuda.alloc(x.size * key_bytes) if 2 * width < n else None
        merge = _kernel("merge_runs", x.dtype, held)
        merge(grid, block, (runs, n, team, pieces, width, x, merged, ids, values))
        runs, width = merged, 2 * width
    return ids


def sorting_ids(x: Value, view: Shape) -> CupyArray:
    """A stable ``argsort(x.reshape(view), 1)``."""
    return _sort(x, view, None)


def sorted_with_ids(x: Value, view: Shape) -> tuple[Value, CupyArray]:
    """The sorted values, in the shape of x, and `sorting_ids`."""
    values = runtime.empty(view, x.dtype, _LINES_LAST)
    ids = _sort(x, view, values)
    return fusion.reshape(values, x.shape), ids


def unsorted(values: Value, ids: CupyArray) -> Value:
    """Each value back in the place that it was sorted from."""
    result = runtime.empty(ids.shape, values.dtype, _LINES_LAST)
    if ids.size:
        lines = fusion.dense(fusion.reshape(values, ids.shape), _LINES_LAST)
        fusion.write(result, lines, ids=ids, axis=1)
    return fusion.reshape(result, values.shape)


def smallest_ids(x: Value, view: Shape, k: int) -> CupyArray:
    """The first k of `sorting_ids`. Of a long line only the first k of each run go on."""
    (before, n, after), width = view, min(compiler.ceil_power(16 * max(k, 8)), _LONGEST_RUN)
    if n <= _LONGEST_RUN or 4 * k > width or 0 in view:
        return sorting_ids(x, view)[:, :k]
    runs, parts = compiler.blocks(n, width), (math.nan, fusion.reshape(x, view))
    padded = assembly.place((before, runs * width, after), x.dtype, parts, ((), np.s_[:, :n]))
    cut, left = (before * runs, width, after), (before, runs * k, after)
    ids = sorting_ids(padded, cut)[:, :k]
    chosen = smallest_ids(assembly.gather(padded, ids, cut, left), left, k)
    ids = ids.reshape(before, runs, k, after) + cupy.arange(0, n, width)[:, None, None]
    return fusion.force(assembly.gather(ids, chosen, left, chosen.shape))
