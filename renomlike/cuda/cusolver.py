"""Factoring and solving large or complex matrices, on cuSOLVER and cuBLAS.

CuPy's versions keep no factors and cannot be captured. The functions are those of
`kernels.matrices`. Both libraries work in place, on matrices that are stored by columns.
"""

import ctypes
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..base.dtypes import real_of
from ..base.layout import by_columns
from ..base.types import CupyArray
from . import runtime
from .lowering import fusion
from .runtime import cupy
from .runtime.binding import Binding, one_and_zero
from .types import Value

_LETTERS = {"f": "S", "d": "D", "F": "C", "D": "Z"}
_ALONE = 128  # Rows at which a call for a stack is as quick as that for one matrix.


def _for_each_type(prefix: str, **functions: str) -> dict[str, str]:
    return {prefix + t + name: each for name, each in functions.items() for t in _LETTERS.values()}


solver = Binding(
    "cusolver",
    {"cusolverDnCreate": "p", "cusolverDnSetStream": "pp"}
    | _for_each_type(
        "cusolverDn",
        getrf_bufferSize="piipip",
        getrf="piipippp",
        getrs="piiipippip",
        potrf_bufferSize="piipip",
        potrf="piipipip",
        potrfBatched="piipipi",
    ),
    {"CUBLAS_FILL_MODE_LOWER": 0, "CUBLAS_FILL_MODE_UPPER": 1, "CUBLAS_SIDE_LEFT": 0},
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
    letter, (for_solver, for_blas) = _LETTERS[dtype.char], _handles()
    if (full := f"cusolverDn{letter}{name}") in solver.functions:
        solver.cusolverDnSetStream(for_solver, runtime.stream())
        return lambda *args: getattr(solver, full)(for_solver, *args)
    blas.cublasSetStream_v2(for_blas, runtime.stream())
    return lambda *args: getattr(blas, f"cublas{letter}{name}")(for_blas, *args)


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


def _workspace(name: str, a: CupyArray, first: int) -> CupyArray:
    size, n = ctypes.c_int(), a.shape[-1]
    _function(f"{name}_bufferSize", a.dtype)(first, n, a.data.ptr, n, ctypes.byref(size))
    return cupy.empty(size.value, a.dtype)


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
        scratch, call = _workspace("getrf", factors, n), _function("getrf", a.dtype)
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
        scratch, call = _workspace("potrf", lower, side), _function("potrf", a.dtype)
        for matrix, code in zip(_addresses(lower, count), _addresses(status, count), strict=True):
            call(side, n, matrix, n, scratch.data.ptr, scratch.size, code)
    _report(status)
    steps = cupy.arange(n, dtype=np.int32)
    cupy.copyto(lower, 0, where=steps[:, None] < steps)
    return lower
