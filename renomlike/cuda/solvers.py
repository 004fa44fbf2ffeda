"""NumPy's and SciPy's solvers and special functions on the device.

A matrix keeps its factors while it lives, so its determinant, every system with it or with its
transpose, and their gradients share one factorization. A singular or indefinite matrix raises
`LinAlgError` at once, or in a captured step at the next host read.
"""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from ..base.dtypes import FLOAT32, FLOAT64, promote, real_of
from ..base.layout import by_columns
from ..base.types import Array, CupyArray
from ..expr import graph
from . import arrays, cusolver, products, runtime
from .kernels import decompositions, scan
from .kernels import matrices as small
from .lowering import fusion
from .lowering.pending import Pending, boxed, recent
from .runtime import cupy
from .thin import transposed
from .types import Value


def _library(a: Value) -> ModuleType:
    return small if small.takes(a) else cusolver


def _checked(result: Value) -> Any:
    if runtime.local.watch is None:
        runtime.wait()
    return result


def _factors(a: Value) -> tuple[CupyArray, CupyArray | None, bool]:
    """LU factors and pivots, or a lower triangle and None; and whether they are the transpose's."""
    is_turned, swap = False, graph.transposed(a.shape, by_columns(a.ndim))
    while type(a) is Pending and a.array is None and a.op is swap:
        a, is_turned = a.operands[0], not is_turned
    scope, *found = getattr(a, "factors", (None,))
    if scope is not recent():  # A captured step shares nothing with the work outside it.
        found = _library(a).factor(a)
        if isinstance(a, Pending):
            a.factors = recent(), *found
    return found[0], found[1], is_turned


def _solve(a: Value, b: Value) -> CupyArray:
    a, b = _alike(a, b)
    factors, pivots, is_turned = _factors(a)
    if pivots is None:
        return _checked(_library(a).solve_triangular(factors, b, True, False, is_turned))
    return _checked(_library(a).solve_factored(factors, pivots, b, is_turned))


def solve_triangular(a: Value, b: Value, lower: bool, unit: bool) -> CupyArray:
    """For equal stacks, (..., n, n) and (..., n, k), that are not empty."""
    a, b = _alike(a, b)
    return _checked(_library(a).solve_triangular(a, b, lower, unit, False))


def _alike(a: Value, b: Value) -> tuple[Value, Value]:
    dtype = promote(a.dtype, b.dtype)
    return fusion.cast(a, dtype), fusion.cast(b, dtype)


def _slogdet(a: Value) -> list[CupyArray]:
    factors, pivots, _ = _factors(a)
    if pivots is None:
        factors, pivots = _library(a).factor(factors)
    return _library(a).slogdet(factors, pivots)


def _triangle(lower: CupyArray) -> Pending:
    """A lower triangular matrix, which is its own factor."""
    box = boxed(lower)
    box.factors = recent(), lower, None
    return box


def _cholesky(a: Value) -> Value:
    return _triangle(_checked(_library(a).cholesky(a)))


def _eigh(a: Value, UPLO: str) -> tuple[CupyArray, CupyArray]:
    return (decompositions if decompositions.rotates(a) else cusolver).eigh(a, UPLO)


def _qr(a: Value, mode: str) -> tuple[CupyArray, Value]:
    q, r = (decompositions if decompositions.reflects(a, mode) else cusolver).qr(a, mode)
    return q, transposed(_triangle(r.mT)) if r.shape[-2] == r.shape[-1] else r


def _turned(row: Any, pivot: Any, size: Any) -> Any:
    return row.conj() * np.where(size == 0, 1, pivot / size)


def _svd_by_squares(a: Value, full: bool) -> tuple[CupyArray, ...]:
    """For 32 bits: V holds the eigenvectors of ``a.H @ a``, and U is the Q of ``a @ V``.

    Squaring loses half of the digits of 64 bits, which leaves more than 32 bits have.
    """
    wide, n = fusion.cast(a, promote(a.dtype, FLOAT64)), a.shape[-1]
    v = _eigh(products.matmul(arrays.conjugate(wide), wide, product="a.T @ b"), "L")[1][..., ::-1]
    q, r = _qr(products.matmul(wide, v), "complete" if full else "reduced")
    sizes = abs(pivots := fusion.force(r).diagonal(0, -2, -1))
    vh = fusion.defer(_turned, (v.mT, pivots[..., None], sizes[..., None]), v.shape, a.dtype)
    negated = scan.running("MAXIMUM", -sizes, (sizes.size // n, n, 1))  # Noise may be out of order.
    s = fusion.defer(np.negative, (negated,), sizes.shape, FLOAT32)
    return tuple(map(fusion.force, (fusion.cast(q, a.dtype), s, vh)))


def _svd(a: Value, full_matrices: bool) -> tuple[CupyArray, ...]:
    if a.shape[-2] < a.shape[-1]:
        u, s, vh = _svd(transposed(a), full_matrices)
        return vh.mT, s, u.mT
    if decompositions.rotates(a, full_matrices):
        return decompositions.svd(a, full_matrices)
    if real_of(a.dtype) == FLOAT32:
        return _svd_by_squares(a, full_matrices)
    return _left_to_cupy("svd", a, full_matrices=full_matrices)


def _left_to_cupy(name: str, a: Value, **options: Any) -> Any:
    """It waits, and reports failure as NumPy does."""
    runtime.refuse_in_capture(f"calls np.linalg.{name}")
    with importlib.import_module("cupyx").errstate(linalg="raise"):
        return getattr(cupy.linalg, name)(fusion.dense(a), **options)


_OURS: dict[str, Callable[..., Any]] = {
    "solve": _solve,
    "slogdet": _slogdet,
    "cholesky": _cholesky,
    "eigh": _eigh,
    "qr": _qr,
    "svd": _svd,
}


def call(name: str, a: Array, *others: Array, **options: Any) -> Any:
    """``np.linalg``'s function."""
    if name in _OURS and a.size:
        return _OURS[name](a, *others, **options)
    return _left_to_cupy(name, a, **options)


def _beta(a: CupyArray, b: CupyArray) -> CupyArray:
    """CuPy's is NaN, not 0, where ``gamma(a + b)`` has a pole."""
    y, total = importlib.import_module("cupyx.scipy.special").beta(a, b), a + b
    return cupy.where(cupy.isnan(y) & cupy.isfinite(total) & (total == cupy.floor(total)), 0, y)


def scipy_function(module: str, name: str, is_complex: bool) -> Any:
    """The function of ``cupyx.scipy``, or None if CuPy lacks it for this kind of number."""
    if name == "beta":
        return _beta
    function = getattr(importlib.import_module(f"cupyx.scipy.{module}"), name, None)
    loops = getattr(function, "types", ["D"])  # Only a ufunc lists them.
    return None if is_complex and not any("D" in loop for loop in loops) else function
