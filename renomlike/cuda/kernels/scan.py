"""Running sums, maxima and products, and linear recurrences."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from ...base.dtypes import FLOAT32, promote
from ...base.layout import Shape, row_major
from ...base.types import CupyArray
from ..lowering import fusion
from ..lowering.pending import Buffer, form
from ..runtime import compiler, cupy
from ..types import Value

Kind = Literal["SUM", "MAXIMUM", "LOG_SUM", "PRODUCT", "RECURRENCE"]

_THREADS = 256
_BUSY_THREADS = 1 << 18


@functools.cache
def _kernel(kind: Kind, stored: np.dtype, of_runs: bool) -> Callable:
    types = {"T": promote(stored, FLOAT32), "S": stored}
    macros = compiler.define(**types, V=1, KIND=kind, OF_RUNS=int(of_runs))
    return compiler.get("scan.cu", "scan", macros)


def running(kind: Kind, x: Value, view: Shape, terms: Value = None) -> Any:
    """The totals along the middle axis of ``x.reshape(view)``, in at least 32 bits.

    A recurrence is ``h[t] = x[t - 1] * h[t - 1] + terms[t]``. There the view and the result have
    the shape of the terms, and x is one step shorter.
    """
    shape = (x if terms is None else terms).shape
    results = Buffer(form(shape, promote(x.dtype, FLOAT32), row_major(len(shape)), (), 0))
    if 0 not in shape:
        if terms is not None:
            terms = fusion.dense(fusion.cast(terms, results.dtype))
        x = fusion.force(fusion.reshape(x, (view[0], -1, view[2])))
        _scan(kind, x, terms, results.memory, view)
    return results


def _scan(kind: Kind, x: CupyArray, terms: Value, results: object, view: Shape) -> None:
    """An x of four axes holds the totals of stretches, and so do the results then."""
    before, n, after = view
    across = min(32, compiler.ceil_power(after))
    members = min(32 // across, compiler.ceil_power(compiler.blocks(n, 4)))
    threads = before * compiler.blocks(after, across) * across * members
    # With too few lines to fill the device, each is cut into stretches whose totals come first.
    wanted = _BUSY_THREADS // threads if 4 * threads < _BUSY_THREADS else 1
    length = min(max(compiler.blocks(n, max(wanted, 1)), 32 * members), n)
    stretches, earlier = compiler.blocks(n, length), None
    count, steps = threads * stretches, [stride // x.itemsize for stride in x.strides[:3]]
    kernel, grid = _kernel(kind, x.dtype, x.ndim == 4), (compiler.blocks(count, _THREADS),)
    arguments = count, x, *steps, terms, n, after, length, across, members
    if stretches > 1:
        shape = before, stretches, after, 2 if kind in ("PRODUCT", "RECURRENCE") else 1
        totals, earlier = (cupy.empty(shape, promote(x.dtype, FLOAT32)) for _ in range(2))
        kernel(grid, (_THREADS,), (*arguments, None, None, totals))
        _scan(kind, totals, None, earlier, shape[:3])
    kernel(grid, (_THREADS,), (*arguments, earlier, results, None))
