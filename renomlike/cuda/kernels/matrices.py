"""``np.linalg`` for stacks of small real matrices, in kernels that a captured step can hold.

A singular or indefinite matrix raises `LinAlgError` at once, or in a captured step at the next
host read.
"""

import functools
from collections.abc import Callable

import numpy as np

from ...base.dtypes import promote
from ...base.types import CupyArray
from .. import runtime
from ..lowering import fusion
from ..runtime import compiler, cupy

_LARGEST = 64  # Rows with which a matrix fits in shared memory.
_THREADS = 256  # As in the source.
_PER_THREAD = 16  # Elements.
_SKIP, _SOLVE, _SOLVE_WITH_ONES = range(3)


def takes(a: CupyArray, *others: CupyArray) -> bool:
    return 0 < a.shape[-1] <= _LARGEST and all(x.dtype.kind == "f" for x in (a, *others))


def _team(n: int) -> int:
    return compiler.ceil_power(compiler.blocks(n * n, _PER_THREAD))


@functools.cache
def _kernel(name: str, dtype: np.dtype, n: int) -> Callable:
    return compiler.get("solve.cu", name, compiler.define(T=dtype, V=1, N=n, TEAM=_team(n)))


def _factored(a: CupyArray, pivots: bool, *determinant: CupyArray) -> tuple[CupyArray, CupyArray]:
    """The factors and, with pivots, the order of the rows."""
    n, factors = a.shape[-1], cupy.empty(a.shape, a.dtype)
    count, rows = a.size // n**2, cupy.empty(a.shape[:-1], np.int32) if pivots else None
    arguments = fusion.dense(a), factors, rows, *(determinant or (None, None)), runtime.fault_flag()
    grid = (compiler.blocks(count * _team(n), _THREADS),)
    _kernel("factor", a.dtype, n)(grid, (_THREADS,), (count, *arguments))
    return factors, rows


def _substituted(a: CupyArray, rows: CupyArray, b: CupyArray, *uses: int) -> CupyArray:
    x, count = cupy.empty(b.shape, a.dtype), b.size // a.shape[-1]
    sides = fusion.dense(fusion.cast(b, a.dtype))
    arguments = count, fusion.dense(a), rows, sides, x, b.shape[-1], *uses, runtime.fault_flag()
    grid = (compiler.blocks(count, _THREADS),)
    _kernel("substitute", a.dtype, a.shape[-1])(grid, (_THREADS,), arguments)
    return _checked(x)


def _checked(result: CupyArray) -> CupyArray:
    if runtime.local.watch is None:
        runtime.raise_fault(result.device.id)
    return result


def solve(a: CupyArray, b: CupyArray) -> CupyArray:
    """For equal stacks, (..., n, n) and (..., n, k), that are not empty."""
    factors, rows = _factored(fusion.cast(a, promote(a.dtype, b.dtype)), True)
    return _substituted(factors, rows, b, _SOLVE_WITH_ONES, _SOLVE)


def solve_triangular(a: CupyArray, b: CupyArray, lower: bool, unit: bool) -> CupyArray:
    """Like `solve`, from one triangle. With ``unit`` its diagonal counts as ones."""
    a, use = fusion.cast(a, promote(a.dtype, b.dtype)), _SOLVE_WITH_ONES if unit else _SOLVE
    return _substituted(a, None, b, *((use, _SKIP) if lower else (_SKIP, use)))


def slogdet(a: CupyArray) -> list[CupyArray]:
    results = [cupy.empty(a.shape[:-2], a.dtype) for _ in range(2)]
    _factored(a, True, *results)
    return results


def cholesky(a: CupyArray) -> CupyArray:
    return _checked(_factored(a, False)[0])
