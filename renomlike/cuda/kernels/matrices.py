"""Factoring and solving stacks of small real matrices."""

import functools
from collections.abc import Callable

import numpy as np

from ...base.types import CupyArray
from .. import runtime
from ..lowering import fusion
from ..runtime import compiler, cupy
from ..types import Value

_LARGEST = 64  # Rows with which a matrix fits in shared memory.
_THREADS = 256  # As in the source.
_PER_THREAD = 16  # Elements.
_SKIP, _SOLVE, _SOLVE_WITH_ONES = range(3)


def takes(a: Value) -> bool:
    return max(a.shape[-2:]) <= _LARGEST and a.dtype.kind == "f"


def _team(n: int) -> int:
    return compiler.ceil_power(compiler.blocks(n * n, _PER_THREAD))


@functools.cache
def _kernel(name: str, dtype: np.dtype, n: int) -> Callable:
    return compiler.get("solve.cu", name, compiler.define(T=dtype, V=1, N=n, TEAM=_team(n)))


def _factored(a: Value, rows: CupyArray | None) -> CupyArray:
    n, factors = a.shape[-1], cupy.empty(a.shape, a.dtype)
    grid = (compiler.blocks((count := a.size // n**2) * _team(n), _THREADS),)
    arguments = count, fusion.dense(a), factors, rows, runtime.fault_flag()
    _kernel("factor", a.dtype, n)(grid, (_THREADS,), arguments)
    return factors


def factor(a: Value) -> tuple[CupyArray, CupyArray]:
    """LU factors in one matrix, and the row that each came from."""
    rows = cupy.empty(a.shape[:-1], np.int32)
    return _factored(a, rows), rows


def cholesky(a: Value) -> CupyArray:
    """The lower factor, from the lower triangle."""
    return _factored(a, None)


def _substituted(a: Value, rows: CupyArray, b: Value, transposed: bool, *uses: int) -> CupyArray:
    x, count = cupy.empty(b.shape, a.dtype), b.size // a.shape[-1]
    how = b.shape[-1], int(transposed), *(uses[::-1] if transposed else uses)
    arguments = count, fusion.dense(a), rows, fusion.dense(b), x, *how, runtime.fault_flag()
    grid = (compiler.blocks(count, _THREADS),)
    _kernel("substitute", a.dtype, a.shape[-1])(grid, (_THREADS,), arguments)
    return x


def solve_factored(a: CupyArray, rows: CupyArray, b: Value, transposed: bool) -> CupyArray:
    """x in ``a @ x = b``, or for the transpose, from what `factor` gave. The stacks are equal."""
    return _substituted(a, rows, b, transposed, _SOLVE_WITH_ONES, _SOLVE)


def solve_triangular(a: Value, b: Value, lower: bool, unit: bool, transposed: bool) -> CupyArray:
    """Like `solve_factored`, from one triangle. With ``unit`` its diagonal counts as ones."""
    use = _SOLVE_WITH_ONES if unit else _SOLVE
    return _substituted(a, None, b, transposed, *((use, _SKIP) if lower else (_SKIP, use)))


def slogdet(factors: CupyArray, rows: CupyArray) -> list[CupyArray]:
    """The sign and the logarithm of the determinant, from what `factor` gave."""
    results = [cupy.empty(factors.shape[:-2], factors.dtype) for _ in range(2)]
    grid = (compiler.blocks(count := results[0].size, _THREADS),)
    kernel = _kernel("determinant", factors.dtype, factors.shape[-1])
    kernel(grid, (_THREADS,), (count, factors, rows, *results))
    return results
