"""``eigh``, ``svd`` and ``qr`` of stacks of small matrices, which are computed in 64 bits."""

import math
from typing import Any, cast

from ...base.dtypes import FLOAT64, promote, real_of
from ...base.types import CupyArray
from .. import arrays
from ..lowering import fusion
from ..runtime import compiler, cupy
from ..thin import transposed
from ..types import Value

_WARP, _MOST_THREADS = 32, 256
_SHARED_BYTES = 48_000
_FEW_ROWS = 64  # With which even one matrix takes little longer than in cuSOLVER.
_ROWS_PER_MATRIX = 8  # Up to which a stack is factored sooner at once than one after another.


def _decompose(
    file: str, a: Value, basis: int, team: int, *others: Any, **macros: Any
) -> CupyArray:
    """So many left vectors of tall matrices. The kernel also fills the other arrays."""
    *stack, m, n = a.shape
    left, count = cupy.empty((*stack, m, basis), a.dtype), a.size // (m * n)
    types = {"T": FLOAT64, "S": a.dtype, "NUMBER": promote(a.dtype, FLOAT64)}
    defined = compiler.define(**types, V=1, M=m, N=n, BASIS=basis, TEAM=team, **macros)
    threads, arguments = max(team, _WARP), (count, fusion.dense(a), left, *others)
    grid = (compiler.blocks(count * team, threads),)
    compiler.get(file, "decompose", defined)(grid, (threads,), arguments)
    return left


def _fits(a: Value, team: int, numbers: int) -> bool:
    """Whether shared memory holds so many numbers for each matrix of a block."""
    return max(_WARP // team, 1) * numbers * promote(a.dtype, FLOAT64).itemsize <= _SHARED_BYTES


def _pair_team(m: int) -> int:
    return compiler.ceil_power(compiler.blocks(m, 2))


def rotates(a: Value, full: bool | None = None) -> bool:
    """Whether `eigh` takes these matrices; or, given ``full``, whether `svd` does."""
    n, m = sorted(a.shape[-2:])
    columns = n if full is None else n + (m if full else n)
    return m <= _FEW_ROWS and _fits(a, _pair_team(m), columns * (m + 2))


def _by_jacobi(a: Value, basis: int, right: CupyArray | None) -> tuple[CupyArray, CupyArray]:
    *stack, m, n = a.shape
    values = cupy.empty((*stack, n), real_of(a.dtype))
    macros = {"REAL": values.dtype, "HERMITIAN": int(right is None)}
    return values, _decompose("jacobi.cu", a, basis, _pair_team(m), values, right, **macros)


def eigh(a: Value, UPLO: str) -> tuple[CupyArray, CupyArray]:
    lower = a if UPLO == "L" else arrays.conjugate(cast(Any, transposed(a)))
    return _by_jacobi(lower, a.shape[-1], None)


def svd(a: Value, full: bool) -> tuple[CupyArray, ...]:
    """For matrices that are not wide."""
    *stack, m, n = a.shape
    s, u = _by_jacobi(a, m if full else n, vh := cupy.empty((*stack, n, n), a.dtype))
    return u, s, vh


def reflects(a: Value, mode: str) -> bool:
    """Whether `qr` takes these matrices. It has a thread for each column, so they must be many."""
    *stack, m, n = a.shape
    is_narrow = (m if mode == "complete" else n) <= _MOST_THREADS
    return is_narrow and m <= max(_FEW_ROWS, _ROWS_PER_MATRIX * math.prod(stack))


def qr(a: Value, mode: str) -> tuple[CupyArray, CupyArray]:
    """For matrices that are not wide."""
    *stack, m, n = a.shape
    basis = m if mode == "complete" else n
    r, team = cupy.empty((*stack, basis, n), a.dtype), compiler.ceil_power(basis)
    teams, room = math.prod(stack) + _WARP // team, (m + 1) * (n + basis)  # A block is filled up.
    scratch = None if _fits(a, team, room) else cupy.empty(teams * room, promote(a.dtype, FLOAT64))
    return _decompose("householder.cu", a, basis, team, r, scratch, SHARED=int(scratch is None)), r
