"""Factoring, solving and decomposing large or complex matrices, on cuSOLVER and cuBLAS.

CuPy's versions keep no factors and cannot be captured. The functions are those of
`kernels.matrices` and `kernels.decompositions`. Both libraries work in place, on matrices that
are stored by columns.
"""

import ctypes
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import config
from ..base.dtypes import real_of
from ..base.layout import by_columns
from ..base.types import CupyArray
from . import runtime
from .cublas import TYPES
from .lowering import assembly, fusion
from .runtime import cupy
from .runtime.binding import Binding, one_and_zero
from .types import Value

_LETTERS = {"f": "S", "d": "D", "F": "C", "D": "Z"}
_ALONE = 128  # Rows at which a call for a stack is as quick as that for one matrix.
_MOST_ROWS_TOGETHER = 512  # Of an eigenproblem. Above, one at a time is several times as quick.
_MOST_TOGETHER = 4096  # Such problems, whose elements cuSOLVER counts in 32 bits.


def _typed(name: str, letter: str) -> str:
    return letter + (name.replace("orgqr", "ungqr") if letter in "CZ" else name)


def _for_each_type(prefix: str, **functions: str) -> dict[str, str]:
    pairs = itertools.product(functions.items(), _LETTERS.values())
    return {prefix + _typed(name, letter): each for (name, each), letter in pairs}


solver = Binding(
    "cusolver",
    {
        "cusolverDnCreate": "p",
        "cusolverDnSetStream": "pp",
        "cusolverDnXsyevd_bufferSize": "ppiiliplipipp",
        "cusolverDnXsyevd": "ppiiliplipipzpzp",
        "cusolverDnXsyevBatched_bufferSize": "ppiiliplipippl",
        "cusolverDnXsyevBatched": "ppiiliplipipzpzpl",
    }
    | _for_each_type(
        "cusolverDn",
        getrf_bufferSize="piipip",
        getrf="piipippp",
        getrs="piiipippip",
        potrf_bufferSize="piipip",
        potrf="piipipip",
        potrfBatched="piipipi",
        geqrf_bufferSize="piipip",
        geqrf="piipippip",
        orgqr_bufferSize="piiipipp",
        orgqr="piiipippip",
    ),
    {
        "CUBLAS_FILL_MODE_LOWER": 0,
        "CUBLAS_FILL_MODE_UPPER": 1,
        "CUBLAS_SIDE_LEFT": 0,
        "CUSOLVER_EIG_MODE_VECTOR": 1,
    },
)
blas = Binding(
    "cublas",
    {"cublasCreate_v2": "p", "cublasSetStream_v2": "pp"}
    | _for_each_type(
        "cublas",
        trsm_v2="piiiiiippipi",
        trsmBatched="piiiiiippipii",
        getrfBatched="pipippi",
        getrsBatched="piiipippipi",
    ),
    {"CUBLAS_OP_N": 0, "CUBLAS_OP_T": 1, "CUBLAS_DIAG_NON_UNIT": 0, "CUBLAS_DIAG_UNIT": 1},
)


@runtime.per_device
def _handles() -> tuple[int, int]:
    return runtime.lasting(
        lambda: (solver.create("cusolverDnCreate"), blas.create("cublasCreate_v2"))
    )


def _function(name: str, dtype: np.dtype) -> Callable[..., None]:
    """A function of either library, for this type and the current stream."""
    for_solver, for_blas = _handles()
    name = name if name[0] == "X" else _typed(name, _LETTERS[dtype.char])  # X stands for any type.
    if (full := f"cusolverDn{name}") in solver.functions:
        solver.cusolverDnSetStream(for_solver, runtime.stream())
        return lambda *args: getattr(solver, full)(for_solver, *args)
    blas.cublasSetStream_v2(for_blas, runtime.stream())
    return lambda *args: getattr(blas, f"cublas{name}")(for_blas, *args)


def _working_copy(a: Value) -> CupyArray:
    return fusion.copy(a, by_columns(a.ndim))


def _count(a: CupyArray) -> int:
    return math.prod(a.shape[:-2])


def _go_together(a: CupyArray) -> bool:
    """Whether a block of threads for each matrix beats the whole device for one after another."""
    return _count(a) > max(1, (a.shape[-1] / _ALONE) ** 2)


def _addresses(array: CupyArray, count: int) -> range:
    """Those of the equal parts of a dense array."""
    return range(array.data.ptr, array.data.ptr + array.nbytes, array.nbytes // count)


def _table(a: CupyArray) -> CupyArray:
    """The matrices' addresses, on the device."""
    each = _addresses(a, _count(a))
    return cupy.arange(each.start, each.stop, each.step, np.int64)


def _with_workspace(name: str, dtype: np.dtype, *arguments: int) -> tuple[Callable, CupyArray]:
    """A function, and the scratch memory that it needs for such arguments."""
    size = ctypes.c_int()
    _function(f"{name}_bufferSize", dtype)(*arguments, ctypes.byref(size))
    return _function(name, dtype), cupy.empty(size.value, dtype)


def _report(bad: CupyArray) -> None:
    cupy.copyto(runtime.fault_flag()[:1], runtime.BAD_MATRIX, where=bad.any())


def _diagonal(a: CupyArray) -> CupyArray:
    return a.diagonal(0, -2, -1)


def factor(a: Value) -> tuple[CupyArray, CupyArray]:
    """LU factors in one matrix, and the row that each was swapped with, counted from 1."""
    factors, n, count = _working_copy(a), a.shape[-1], _count(a)
    swaps, status = cupy.empty(a.shape[:-1], np.int32), cupy.empty(count, np.int32)
    if _go_together(factors):
        table = _table(factors)
        arguments = n, table.data.ptr, n, swaps.data.ptr, status.data.ptr, count
        _function("getrfBatched", a.dtype)(*arguments)
    else:
        call, scratch = _with_workspace("getrf", a.dtype, n, n, factors.data.ptr, n)
        for matrix, rows in zip(_addresses(factors, count), _addresses(swaps, count), strict=True):
            call(n, n, matrix, n, scratch.data.ptr, rows, status.data.ptr)
    return factors, swaps


def solve_factored(a: CupyArray, swaps: CupyArray, b: Value, transposed: bool) -> CupyArray:
    """x in ``a @ x = b``, or for the transpose, from what `factor` gave. The stacks are equal."""
    x, (n, k), count = _working_copy(b), b.shape[-2:], _count(a)
    _report(_diagonal(a) == 0)
    sizes = blas.CUBLAS_OP_T if transposed else blas.CUBLAS_OP_N, n, k
    if _go_together(a):
        tables, unused = (_table(a), _table(x)), ctypes.c_int()
        arguments = tables[0].data.ptr, n, swaps.data.ptr, tables[1].data.ptr, n
        _function("getrsBatched", a.dtype)(*sizes, *arguments, ctypes.byref(unused), count)
    else:
        status, call = cupy.empty(1, np.int32), _function("getrs", a.dtype)
        for matrix, rows, sides in zip(*(_addresses(m, count) for m in (a, swaps, x)), strict=True):
            call(*sizes, matrix, n, rows, sides, n, status.data.ptr)
    return x


def solve_triangular(a: Value, b: Value, lower: bool, unit: bool, transposed: bool) -> CupyArray:
    """Like `solve_factored`, from one triangle. With ``unit`` its diagonal counts as ones."""
    x, (n, k), count = _working_copy(b), b.shape[-2:], _count(a)
    a = fusion.dense(a, by_columns(a.ndim))
    if not unit:
        _report(_diagonal(a) == 0)
    how: tuple[Any, ...] = (
        solver.CUBLAS_SIDE_LEFT,
        solver.CUBLAS_FILL_MODE_LOWER if lower else solver.CUBLAS_FILL_MODE_UPPER,
        blas.CUBLAS_OP_T if transposed else blas.CUBLAS_OP_N,
        blas.CUBLAS_DIAG_UNIT if unit else blas.CUBLAS_DIAG_NON_UNIT,
        *(n, k, one_and_zero(real_of(a.dtype))[0]),
    )
    if _go_together(a):
        tables = _table(a), _table(x)
        _function("trsmBatched", a.dtype)(*how, tables[0].data.ptr, n, tables[1].data.ptr, n, count)
    else:
        call = _function("trsm_v2", a.dtype)
        for matrix, sides in zip(_addresses(a, count), _addresses(x, count), strict=True):
            call(*how, matrix, n, sides, n)
    return x


def slogdet(factors: CupyArray, swaps: CupyArray) -> list[CupyArray]:
    """The sign and the logarithm of the determinant, from what `factor` gave."""
    pivots, rows = _diagonal(factors), cupy.arange(1, swaps.shape[-1] + 1)
    sizes = abs(pivots)
    signs = cupy.where(swaps == rows, pivots, -pivots) / cupy.where(sizes == 0, 1, sizes)
    return [signs.prod(-1), cupy.log(sizes).sum(-1)]


def cholesky(a: Value) -> CupyArray:
    """The lower factor, from the lower triangle."""
    lower, n, count, side = _working_copy(a), a.shape[-1], _count(a), solver.CUBLAS_FILL_MODE_LOWER
    status = cupy.empty(count, np.int32)
    if _go_together(lower):
        table = _table(lower)
        _function("potrfBatched", a.dtype)(side, n, table.data.ptr, n, status.data.ptr, count)
    else:
        call, scratch = _with_workspace("potrf", a.dtype, side, n, lower.data.ptr, n)
        for matrix, code in zip(_addresses(lower, count), _addresses(status, count), strict=True):
            call(side, n, matrix, n, scratch.data.ptr, scratch.size, code)
    _report(status)
    _clear_above_diagonal(lower)
    return lower


def _clear_above_diagonal(a: CupyArray) -> None:
    steps = cupy.arange(max(a.shape[-2:]), dtype=np.int32)
    cupy.copyto(a, 0, where=steps[: a.shape[-2], None] < steps[: a.shape[-1]])


def qr(a: Value, mode: str) -> tuple[CupyArray, CupyArray]:
    """As in NumPy, for matrices that are not wide."""
    (m, n), count, status = a.shape[-2:], _count(a), cupy.empty(1, np.int32)
    k, columns = m if mode == "complete" else n, (..., slice(n))
    q = _working_copy(assembly.place((*a.shape[:-1], k), a.dtype, (a,), (columns,)))
    factors = cupy.empty((count, n), a.dtype)
    places = list(zip(_addresses(q, count), _addresses(factors, count), strict=True))

    call, scratch = _with_workspace("geqrf", a.dtype, m, n, q.data.ptr, m)
    for matrix, own in places:
        call(m, n, matrix, m, own, scratch.data.ptr, scratch.size, status.data.ptr)
    _clear_above_diagonal((r := fusion.copy(q[..., :k, :n])).swapaxes(-1, -2))

    call, scratch = _with_workspace("orgqr", a.dtype, m, k, n, q.data.ptr, m, factors.data.ptr)
    for matrix, own in places:
        call(m, k, n, matrix, m, own, scratch.data.ptr, scratch.size, status.data.ptr)
    return q, r


def eigh(a: Value, UPLO: str) -> tuple[CupyArray, CupyArray]:
    """As in NumPy. A matrix for which the method does not converge gets NaN for its values."""
    vectors, n, count = _working_copy(a), a.shape[-1], _count(a)
    values, status = cupy.empty(a.shape[:-1], real_of(a.dtype)), cupy.empty(a.shape[:-2], np.int32)
    side = solver.CUBLAS_FILL_MODE_LOWER if UPLO == "L" else solver.CUBLAS_FILL_MODE_UPPER
    kind, real_kind = TYPES[a.dtype.name], TYPES[values.dtype.name]
    matrices, rows, codes = (_addresses(each, count) for each in (vectors, values, status))
    if is_large := n > _MOST_ROWS_TOGETHER:
        runtime.refuse_in_capture(f"decomposes a matrix of over {_MOST_ROWS_TOGETHER} rows")
    name, together = ("Xsyevd", 1) if is_large else ("XsyevBatched", _MOST_TOGETHER)

    first, sizes = 0, (ctypes.c_size_t(), ctypes.c_size_t())
    while together := min(together, count - first):
        problem = None, solver.CUSOLVER_EIG_MODE_VECTOR, side, n
        arguments = *problem, kind, matrices[first], n, real_kind, rows[first], kind
        last = () if is_large else (together,)
        _function(f"{name}_bufferSize", a.dtype)(*arguments, *map(ctypes.byref, sizes), *last)
        if sizes[0].value > config.workspace_limit and together > 1:
            together //= 2
            continue
        device, host = cupy.empty(sizes[0].value, np.uint8), np.empty(sizes[1].value, np.uint8)
        if runtime.capturing():
            runtime.local.watch.keep(host)
        scratch = device.data.ptr, device.size, host.ctypes.data, host.size
        _function(name, a.dtype)(*arguments, *scratch, codes[first], *last)
        first += together
        del device
    cupy.copyto(values, np.nan, where=status[..., None] != 0)
    return values, vectors
