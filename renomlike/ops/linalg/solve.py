"""Linear systems, determinants, Cholesky factors and norms, for stacks of matrices."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.linalg import LinAlgError

from ...base.types import Array
from ...core import Node, Op
from ...core.dispatch import implements
from ...cuda import solvers
from ..math.elementwise import Length
from ..math.masks import truth
from ..math.reduce import reduced_shape
from ..operands import axes_of, operand
from .matmul import MatMul, _t


def _call(xp: Any, name: str, *matrices: Array) -> Any:
    return getattr(np.linalg, name)(*matrices) if xp is np else solvers.call(name, *matrices)


def _square(name: str, a: Any) -> Any:
    a = operand(a)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise LinAlgError(f"{name}: got shape {a.shape}; give square matrices, (..., n, n)")
    return a


class Solve(Op):
    """x in ``a @ x = b``, for a (..., n, n) and b (..., n, k)."""

    reads = ("y", "a")

    @staticmethod
    def forward(xp: Any, a: Array, b: Array) -> Array:
        stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (xp.broadcast_to(x, stack + x.shape[-2:]) for x in (a, b))
        try:
            return _call(xp, "solve", a, b) if b.size else xp.zeros(b.shape, b.dtype)
        except LinAlgError:
            raise LinAlgError(
                f"Singular matrix of shape {a.shape}: solve, inv and the gradients of det and "
                "slogdet need an inverse; add a small multiple of the identity"
            ) from None

    @staticmethod
    def gradients(xp: Any, dy: Array, y: Array, a: Array, b: Array) -> Any:
        db = Solve.on(_t(a), dy)
        return (lambda: -MatMul.on(db, _t(y))), (lambda: db)


class Slogdet(Op):
    """The sign and the logarithm of the absolute determinant, along a last axis of length 2."""

    reads = ("a",)

    @staticmethod
    def forward(xp: Any, a: Array) -> Array:
        y = xp.empty((*a.shape[:-2], 2), a.dtype)
        y[..., 0], y[..., 1] = _call(xp, "slogdet", a) if a.size else (1, 0)
        return y

    @staticmethod
    def gradients(xp: Any, dy: Array, y: Array, a: Array) -> Any:
        return (lambda: dy[..., 1:, None] * Solve.on(_t(a), xp.eye(a.shape[-1], dtype=a.dtype)),)


class Cholesky(Op):
    """Only the lower triangle is read, so only it gets a gradient."""

    reads = ("y",)

    @staticmethod
    def forward(xp: Any, a: Array) -> Array:
        try:
            return _call(xp, "cholesky", a) if a.size else xp.zeros(a.shape, a.dtype)
        except LinAlgError:
            raise LinAlgError(
                f"cholesky: a matrix of shape {a.shape} is not positive definite; add a small "
                "multiple of the identity"
            ) from None

    @staticmethod
    def gradients(xp: Any, dy: Array, y: Array, a: Array) -> Any:
        lower = xp.tri(y.shape[-1], dtype=y.dtype) - xp.eye(y.shape[-1], dtype=y.dtype) / 2
        inner = Solve.on(_t(y), lower * MatMul.on(_t(y), dy))
        half = Solve.on(_t(y), _t(inner))
        return (lambda: lower * (half + _t(half)),)


@implements(np.linalg.solve)
def solve(a: Any, b: Any) -> Node:
    a, b = _square("solve", a), operand(b)
    if b.ndim == 0 or b.shape[-min(b.ndim, 2)] != a.shape[-1]:
        raise ValueError(
            f"solve: a is {a.shape} but b is {b.shape}; give b as (n,) or as (..., n, k)"
        )
    return Solve.apply(a, b[:, None])[..., 0] if b.ndim == 1 else Solve.apply(a, b)


@implements(np.linalg.inv)
def inv(a: Any) -> Node:
    return Solve.apply(_square("inv", a), np.eye(a.shape[-1]))


class SlogdetResult(NamedTuple):
    sign: Node
    logabsdet: Node


@implements(np.linalg.slogdet)
def slogdet(a: Any) -> SlogdetResult:
    both = Slogdet.apply(_square("slogdet", a))
    return SlogdetResult(both[..., 0], both[..., 1])


@implements(np.linalg.det)
def det(a: Any) -> Any:
    sign, logarithm = slogdet(_square("det", a))
    return sign * np.exp(logarithm)


@implements(np.linalg.cholesky)
def cholesky(a: Any, *, upper: bool = False) -> Node:
    a = _square("cholesky", a)
    return _t(Cholesky.apply(_t(a))) if upper else Cholesky.apply(a)


@implements(np.linalg.matrix_power)
def matrix_power(a: Any, n: int) -> Any:
    a = _square("matrix_power", a)
    if not isinstance(n, int | np.integer):
        return NotImplemented
    if n <= 0:
        return matrix_power(inv(a), -n) if n else np.where(True, np.eye(a.shape[-1]), a)
    if n == 1:
        return a
    squared = matrix_power(a @ a, n // 2)
    return squared @ a if n % 2 else squared


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Any) -> Any:
    return functools.reduce(np.dot, map(operand, arrays)) if len(arrays) > 1 else NotImplemented


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    if isinstance(ord, str):
        return NotImplemented
    if ord is None or ord == 2:
        return Length.apply(np.sum(np.square(x), axis, keepdims=keepdims))
    if ord in (math.inf, -math.inf):
        return (np.max if ord > 0 else np.min)(abs(x), axis, keepdims=keepdims)
    if ord in (0, 1):
        return np.sum(abs(x if ord else np.sign(x)), axis, keepdims=keepdims)
    total = np.sum(abs(x) ** ord, axis, keepdims=keepdims)
    zero = truth(np.equal, total, 0)  # As for the 2-norm, the gradient at the kink is 0.
    return np.where(zero, 0, np.where(zero, 1, total) ** (1 / ord))


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    axes = axes_of("norm", x, axis)
    if len(axes) == 1 or (ord is None and (axis is None or len(axes) == 2)):
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) == 2 and ord in ("fro", "f"):
        return vector_norm(x, axis=axes, keepdims=keepdims)
    if len(axes) != 2 or ord not in (1, -1, math.inf, -math.inf):
        return NotImplemented  # The others need singular values.
    rows, columns = axes if axis is None else axis
    sums = np.sum(abs(x), rows if abs(ord) == 1 else columns, keepdims=True)
    extreme = (np.max if ord > 0 else np.min)(sums, axes)
    return extreme.reshape(reduced_shape(x.shape, axes, keepdims))


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Any, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return norm(x, ord, (-2, -1), keepdims)
