"""Factoring, solving and decomposing stacks of small matrices. Only `qr` takes complex ones."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...base.dtypes import FLOAT64, promote
from ...base.types import CupyArray
from .. import runtime
from ..lowering import fusion
from ..runtime import compiler, cupy
from ..thin import transposed
from ..types import Value

_LARGEST = 64  # Rows with which a matrix fits in shared memory.
_SHARED_BYTES = 48_000
_THREADS = 256  # As in the source.
_PER_THREAD = 16  # Elements.
_ROWS_PER_MATRIX = 8  # Up to which a stack is factored sooner at once than one after another.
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


def _decompose(
    file: str, a: Value, basis: int, team: int, *others: Any, **macros: Any
) -> CupyArray:
    """So many left vectors of tall matrices. The kernel also fills the other arrays."""
    *stack, m, n = a.shape
    left, count = cupy.empty((*stack, m, basis), a.dtype), a.size // (m * n)
    sizes = compiler.define(V=1, M=m, N=n, BASIS=basis, TEAM=team, **macros)
    threads = max(team, 32)
    grid = (compiler.blocks(count * team, threads),)
    compiler.get(file, "decompose", sizes)(
        grid, (threads,), (count, fusion.dense(a), left, *others)
    )
    return left


def _pair_team(m: int) -> int:
    return compiler.ceil_power(compiler.blocks(m, 2))


def _by_jacobi(a: Value, basis: int, values: CupyArray, right: CupyArray | None) -> CupyArray:
    team, is_symmetric = _pair_team(a.shape[-2]), int(right is None)
    return _decompose("jacobi.cu", a, basis, team, values, right, T=a.dtype, SYMMETRIC=is_symmetric)


def eigh(a: Value, UPLO: str) -> tuple[CupyArray, CupyArray]:
    """As in NumPy."""
    values, lower = cupy.empty(a.shape[:-1], a.dtype), a if UPLO == "L" else transposed(a)
    return values, _by_jacobi(lower, a.shape[-1], values, None)


def rotates(a: Value, full: bool) -> bool:
    """Whether `svd` takes these matrices."""
    n, m = sorted(a.shape[-2:])
    doubles = 32 // _pair_team(m) * (n + (m if full else n)) * (m + 2)
    return takes(a) and 8 * doubles <= _SHARED_BYTES


def svd(a: CupyArray, full_matrices: bool) -> tuple[CupyArray, ...]:
    is_wide = a.shape[-2] < a.shape[-1]
    tall = a.mT if is_wide else a
    *stack, m, n = tall.shape
    s, vh = cupy.empty((*stack, n), a.dtype), cupy.empty((*stack, n, n), a.dtype)
    u = _by_jacobi(tall, m if full_matrices else n, s, vh)
    return (vh.mT, s, u.mT) if is_wide else (u, s, vh)


def reflects(a: Value, mode: str) -> bool:
    """Whether `qr` takes these matrices. It has a thread for each column, so they must be many."""
    *stack, m, n = a.shape
    is_narrow = (m if mode == "complete" else n) <= _THREADS
    return is_narrow and m <= max(_LARGEST, _ROWS_PER_MATRIX * math.prod(stack))


def qr(a: Value, mode: str) -> tuple[CupyArray, CupyArray]:
    """For matrices that are not wide."""
    *stack, m, n = a.shape
    basis = m if mode == "complete" else n
    r, team = cupy.empty((*stack, basis, n), a.dtype), compiler.ceil_power(basis)
    per_block, room = max(32 // team, 1), (m + 1) * (n + basis)
    number = promote(a.dtype, FLOAT64)
    is_shared = per_block * room * number.itemsize <= _SHARED_BYTES
    scratch = None if is_shared else cupy.empty((math.prod(stack) + per_block) * room, number)
    macros = {"T": FLOAT64, "S": a.dtype, "NUMBER": number, "SHARED": int(is_shared)}
    return _decompose("householder.cu", a, basis, team, r, scratch, **macros), r
