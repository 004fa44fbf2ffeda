"""The ops beneath `linalg`: structured systems, matrix functions and Sylvester's equation."""

import functools
import math
import operator
from types import ModuleType
from typing import Any

import numpy as np

from ..base.dtypes import FLOAT64, promote
from ..base.types import Array, Thunks
from ..core import modes
from ..core.node import as_constant
from ..cuda import runtime, solvers
from ..cuda.lowering import fusion
from ..ops.external import compute
from ..ops.linalg.matmul import gradient_of
from ..ops.linalg.matrices import (
    MatrixOp,
    adjoint,
    call,
    identity,
    rounding,
    solved,
    transposed,
)
from ..ops.linalg.solve import Solve
from ..ops.operands import raw

_FEW = 1024  # Unknowns in one system.
_MANY = 16  # Matrices in one stack.
_MOST_HALVINGS = 24
_PADE = [math.comb(7, k) / math.perm(14, k) for k in range(8)]
_PADE_REACH = 0.95  # The 1-norm up to which that order is exact to float64's rounding.


def _each(xp: ModuleType, name: str, *stacks: Array, first: tuple = (), **options: object) -> Array:
    """SciPy's function of one matrix from each stack. The result is shaped like the last."""
    runtime.refuse_in_capture(f"calls scipy.linalg.{name}")
    dtype = np.result_type(*(x.dtype for x in stacks))
    lead = np.broadcast_shapes(*(x.shape[:-2] for x in stacks))
    stacks = tuple(
        xp.broadcast_to(x.astype(dtype, copy=False), lead + x.shape[-2:]) for x in stacks
    )
    if stacks[-1].size == 0:
        return xp.zeros(stacks[-1].shape, dtype)
    results = [
        compute(xp, "linalg", name, *first, *(x[place].copy() for x in stacks), **options)
        for place in np.ndindex(lead)
    ]
    y = xp.stack(results).reshape(stacks[-1].shape)
    return y.astype(np.result_type(dtype, 1j) if y.dtype.kind == "c" else dtype, copy=False)


def _substituted(a: np.ndarray, b: np.ndarray, lower: bool, unit: bool) -> np.ndarray:
    """One row of all the triangular systems at a time, where SciPy would take one system."""
    x, n = b.astype(np.result_type(a, b)), a.shape[-1]
    for i in range(n) if lower else reversed(range(n)):
        known = slice(i) if lower else slice(i + 1, n)
        x[..., i, :] -= np.einsum("...j,...jk->...k", a[..., i, known], x[..., known, :])
        x[..., i, :] /= 1 if unit else a[..., i, i, None]
    return x


class SolveTriangular(MatrixOp):
    """Only the triangle is read, without its diagonal if that is said to be of ones."""

    reads, _core_ndims = ("y", "a"), (2, 2)

    @staticmethod
    def forward(xp: ModuleType, a: Array, b: Array, lower: bool, unit: bool) -> Array:
        if xp is not np:
            return solved(
                xp, functools.partial(solvers.solve_triangular, lower=lower, unit=unit), a, b
            )
        are_small = math.prod(a.shape[:-2]) > a.shape[-1] and math.prod(b.shape[-2:]) <= _FEW
        if are_small and (unit or a.diagonal(0, -2, -1).all()):
            return solved(xp, functools.partial(_substituted, lower=lower, unit=unit), a, b)
        options: dict[str, Any] = {"lower": lower, "unit_diagonal": unit, "check_finite": False}
        return solved(xp, functools.partial(_each, xp, "solve_triangular", **options), a, b)

    @staticmethod
    def gradients(
        xp: ModuleType, dy: Array, y: Array, a: Array, b: Array, lower: bool, unit: bool
    ) -> Thunks:
        db = SolveTriangular.on(transposed(a), dy, lower=not lower, unit=unit)
        keep, offset = (xp.tril, -int(unit)) if lower else (xp.triu, int(unit))
        return (lambda: keep(-gradient_of(a, db, y), offset)), (lambda: db)


class SolveBanded(MatrixOp):
    """``bands[upper + i - j, j]`` is element (i, j) of the matrix."""

    reads, _core_ndims = ("y", "bands"), (2, 2)

    @staticmethod
    def forward(xp: ModuleType, bands: Array, b: Array, lower: int, upper: int) -> Array:
        options: dict[str, Any] = {"first": ((lower, upper),), "check_finite": False}
        return solved(xp, functools.partial(_each, xp, "solve_banded", **options), bands, b)

    @staticmethod
    def gradients(
        xp: ModuleType, dy: Array, y: Array, bands: Array, b: Array, lower: int, upper: int
    ) -> Thunks:
        n, below = bands.shape[-1], np.arange(-upper, lower + 1)[:, None]
        mirrored = bands[..., (below + upper)[::-1], (np.arange(n) - below[::-1]) % n]
        db = SolveBanded.on(mirrored, dy, lower=upper, upper=lower)
        rows = np.arange(n) + below

        def dbands() -> Array:
            products = (db[..., rows % n, :] * y[..., None, :, :]).sum(-1)
            return xp.where(xp.asarray((rows >= 0) & (rows < n)), -products, 0)

        return dbands, (lambda: db)


def _definite_eigh(xp: ModuleType, a: Array) -> tuple[Array, Array] | None:
    """``eigh`` of a whole stack if, up to rounding, all its matrices are positive definite."""
    if not a.size or runtime.local.watch is not None:  # A captured step cannot wait for the answer.
        return None
    scales = xp.sqrt(abs(a.diagonal(0, -2, -1)))
    with np.errstate(invalid="ignore"):
        if not (abs(a - adjoint(a)) < rounding(a) * scales[..., None] * scales[..., None, :]).all():
            return None
    values, vectors = call(xp, "eigh", a, UPLO="L")
    return (values, vectors) if (values > 0).all() else None


class Sylvester(MatrixOp):
    """x in ``a @ x + x @ b = q``."""

    reads, _core_ndims = ("y", "a", "b"), (2, 2, 2)

    @staticmethod
    def forward(xp: ModuleType, a: Array, b: Array, q: Array) -> Array:
        left = _definite_eigh(xp, a)
        right = left if left is None or b is a else _definite_eigh(xp, b)
        if left is None or right is None:
            return _each(xp, "solve_sylvester", a, b, q)
        (s, u), (t, v) = left, right
        return u @ (adjoint(u) @ q @ v / (s[..., None] + t[..., None, :])) @ adjoint(v)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, a: Array, b: Array, q: Array) -> Thunks:
        dq = Sylvester.on(transposed(a), transposed(b), dy)
        return (lambda: -dq @ transposed(y)), (lambda: -transposed(y) @ dq), (lambda: dq)


class Sqrtm(MatrixOp):
    reads = ("y",)

    @staticmethod
    def forward(xp: ModuleType, a: Array) -> Array:
        if (found := _definite_eigh(xp, a)) is None:
            return _each(xp, "sqrtm", a)
        values, vectors = found
        half = vectors * values[..., None, :] ** 0.25
        return half @ adjoint(half)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, a: Array) -> Thunks:
        return (lambda: Sylvester.on(root := transposed(y), root, dy),)


def _exponentials(a: Array) -> Array:
    """The whole stack at once, where SciPy and CuPy take one matrix: scaling, Padé and squaring."""
    norms = abs(a).sum(-2, keepdims=True).max(-1, keepdims=True) / _PADE_REACH
    is_captured = runtime.local.watch is not None  # Then it cannot ask how often to square.
    fits = norms < (2.0**_MOST_HALVINGS if is_captured else np.inf)
    halvings = np.ceil(np.log2(np.where(fits & (norms > 1), norms, 1)))
    a = a * np.where(fits, np.exp2(-halvings), np.nan)
    square = a @ a
    fourth = square @ square
    powers = identity(a), square, fourth, fourth @ square
    even, odd = (sum(map(operator.mul, _PADE[first::2], powers)) for first in (0, 1))
    odd = a @ odd
    y = Solve.on(even - odd, even + odd)
    for done in range(_MOST_HALVINGS if is_captured else int(halvings.max())):
        y = np.where(halvings > done, y @ y, y)
    return y


class Expm(MatrixOp):
    """The derivative in a direction is a corner of the exponential of a matrix twice the size."""

    reads = ("a",)

    @staticmethod
    def forward(xp: ModuleType, a: Array) -> Array:
        if a.size and math.prod(a.shape[:-2]) >= a.shape[-1] ** 2 + _MANY:
            return _exponentials(a.astype(promote(a.dtype, FLOAT64))).astype(a.dtype)
        return _each(xp, "expm", a)

    @classmethod
    def _oper_gpu(cls, given: Any) -> Array:
        if not given.size:
            return fusion.force(given)
        a = as_constant(fusion.cast(given, promote(given.dtype, FLOAT64)))
        with modes.using(recording=False, in_backward=True, interceptors=()):  # So that it fuses.
            return fusion.cast(raw(_exponentials(a)), given.dtype)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, a: Array) -> Thunks:
        n, a = a.shape[-1], transposed(a)
        scale = 1 + abs(dy).sum((-2, -1), keepdims=True)  # A large corner would cost accuracy.
        rows = [xp.concatenate(pair, -1) for pair in ((a, dy / scale), (0 * a, a))]
        return (lambda: Expm.on(xp.concatenate(rows, -2))[..., :n, n:] * scale,)
