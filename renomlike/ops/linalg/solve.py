"""Linear systems, inverses and determinants, for stacks of matrices."""

import functools
import itertools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.linalg import LinAlgError
from numpy.typing import ArrayLike

from ...base.dtypes import real_of
from ...base.types import Array, Thunks
from ...core import modes
from ...core.dispatch import implements
from ...core.record import Results
from ...cuda import runtime
from ...cuda.lowering import fusion
from ..operands import operand
from .matmul import MatMul, gradient_of
from .matrices import (
    Factoring,
    call,
    identity,
    rounding,
    solved,
    squares,
    transposed,
)

_LARGEST_BY_MINORS = 64  # The minors of an n by n matrix take n**4 numbers.


class Solve(Factoring):
    """x in ``a @ x = b``, for a (..., n, n) and b (..., n, k)."""

    reads, _core_ndims = ("y", "a"), (2, 2)

    @staticmethod
    def forward(xp: ModuleType, a: Array, b: Array) -> Array:
        try:
            return solved(xp, functools.partial(call, xp, "solve"), a, b)
        except LinAlgError:
            raise LinAlgError(
                f"Singular matrix of shape {a.shape}: solve, inv and the gradients of slogdet, qr "
                "and eig need an inverse; add a small multiple of the identity"
            ) from None

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, a: Array, b: Array) -> Thunks:
        db = Solve.on(transposed(a), dy)
        return (lambda: -gradient_of(a, db, y)), (lambda: db)


class Inverse(Factoring):
    """With ``precise``, for `Det`, it refuses to lose half its digits where the minors would do."""

    reads = ("y",)

    @staticmethod
    def forward(xp: ModuleType, a: Array, precise: bool) -> Array:
        y = Solve.forward(xp, a, identity(a))
        if precise and 0 < a.size * a.shape[-1] ** 2 <= _LARGEST_BY_MINORS**4:
            condition = abs(fusion.force(a)).max((-2, -1)) * abs(y).max((-2, -1))
            if (condition > rounding(a) ** -0.5).any():
                raise LinAlgError(f"Nearly singular matrix of shape {a.shape}")
        return y

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, a: Array, precise: bool) -> Thunks:
        return (lambda: -MatMul.on(MatMul.on(transposed(y), dy), transposed(y)),)


def _sign_and_logarithm(xp: ModuleType, a: Array) -> Sequence[Array]:
    if a.size:
        return call(xp, "slogdet", a)
    return xp.ones(a.shape[:-2], a.dtype), xp.zeros(a.shape[:-2], real_of(a.dtype))


class Slogdet(Factoring):
    @staticmethod
    def forward(xp: ModuleType, a: Array) -> Results:
        return Results(_sign_and_logarithm(xp, a))

    @staticmethod
    def gradients(xp: ModuleType, dy: list[Any], y: list[Array], a: Array) -> Thunks:
        dsign, factor = dy
        if dsign is not None and a.dtype.kind == "c":
            turn = (dsign * y[0]).imag * 1j  # With 1j first, a scalar would become Python's.
            factor = turn if factor is None else factor + turn
        if factor is None:
            return (lambda: xp.zeros(a.shape, a.dtype),)
        return (lambda: factor[..., None, None] * Solve.on(transposed(a), identity(a)),)


class Det(Factoring):
    @staticmethod
    def forward(xp: ModuleType, a: Array) -> Array:
        sign, logarithm = _sign_and_logarithm(xp, a)
        return sign * xp.exp(logarithm)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, a: Array) -> Thunks:
        n = a.shape[-1]
        # With the factors that gave y, a pivot that is only rounding error cancels in this product,
        # but not in its derivatives.
        precise = modes.current.recording and runtime.local.watch is None
        try:
            cofactors = y[..., None, None] * transposed(Inverse.on(a, precise=precise))
        except LinAlgError:
            if n > _LARGEST_BY_MINORS:
                raise
            others = xp.asarray(np.nonzero(~np.eye(n, dtype=bool))[1].reshape(n, n - 1))
            minors = Det.on(a[..., others[:, None, :, None], others[:, None, :]])
            cofactors = minors * xp.asarray((-1) ** np.indices((n, n)).sum(0), a.dtype)
        return (lambda: dy[..., None, None] * cofactors,)


@implements(np.linalg.solve)
def solve(a: ArrayLike, b: ArrayLike) -> Array:
    matrix, sides = squares("solve", a), operand(b)
    if sides.ndim == 0 or sides.shape[-min(sides.ndim, 2)] != matrix.shape[-1]:
        raise ValueError(
            f"solve: a is {matrix.shape} but b is {sides.shape}; give b as (n,) or as (..., n, k)"
        )
    if sides.ndim == 1:
        return Solve.apply(matrix, sides[:, None])[..., 0]
    return Solve.apply(matrix, sides)


@implements(np.linalg.inv)
def inv(a: Array) -> Array:
    return Inverse.apply(squares("inv", a), precise=False)


@implements(np.linalg.tensorinv)
def tensorinv(a: Array, ind: int = 2) -> Array:
    if ind <= 0:
        raise ValueError(f"tensorinv: ind is {ind}; give the number of leading axes, from 1")
    return inv(a.reshape(math.prod(a.shape[ind:]), -1)).reshape(a.shape[ind:] + a.shape[:ind])


@implements(np.linalg.tensorsolve)
def tensorsolve(a: ArrayLike, b: ArrayLike, axes: Sequence[int] | None = None) -> Array:
    tensor, sides = operand(a), operand(b)
    if axes is not None:
        tensor = np.moveaxis(tensor, axes, range(-len(axes), 0))
    shape = tensor.shape[sides.ndim :]
    return solve(tensor.reshape(-1, math.prod(shape)), sides.ravel()).reshape(shape)


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


@implements(np.linalg.slogdet)
def slogdet(a: Array) -> SlogdetResult:
    return SlogdetResult(*Slogdet.apply(squares("slogdet", a)))


@implements(np.linalg.det)
def det(a: Array) -> Array:
    return Det.apply(squares("det", a))


@implements(np.linalg.matrix_power)
def matrix_power(a: Array, n: int) -> Array:
    a = squares("matrix_power", a)
    if not isinstance(n, int | np.integer):
        raise TypeError(f"matrix_power: the exponent is {n!r}; give an int")
    if n <= 0:
        return matrix_power(inv(a), -n) if n else np.where(True, np.eye(a.shape[-1]), a)
    if n == 1:
        return a
    squared = matrix_power(a @ a, n // 2)
    return squared @ a if n % 2 else squared


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Sequence[ArrayLike]) -> Array:
    if len(arrays) < 2:
        raise ValueError(f"multi_dot: got {len(arrays)} array; give at least two")
    factors = list(map(operand, arrays))
    while len(factors) > 1:  # The smallest product goes first.
        sizes = [math.prod(a.shape[:-1] + b.shape[1:]) for a, b in itertools.pairwise(factors)]
        first = sizes.index(min(sizes))
        factors[first : first + 2] = [np.dot(*factors[first : first + 2])]
    return factors[0]
