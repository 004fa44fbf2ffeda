"""What the ops on stacks of matrices share."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError
from numpy.typing import ArrayLike

from ...base.dtypes import FLOAT32, promote, real_of
from ...base.types import Array
from ...core import Node
from ...core.node import as_constant
from ...cpu import matrices as host
from ...cuda import runtime, solvers
from ...cuda.lowering import fusion
from ...cuda.runtime import cupy
from ..array.shape import Reshape
from ..external import External
from ..math.complex import conj
from ..operands import operand
from .matmul import repeats, side_by_side


class MatrixOp(External):
    """An op on stacks of real or complex matrices, whose values LAPACK or `solvers` computes."""

    allows_complex = True
    _core_ndims: tuple[int, ...] = (2,)


class Factoring(MatrixOp):
    """An op that is given its first input as it is held, with any factors that that has."""

    @classmethod
    def _oper_gpu(cls, a: Any, *others: Any, **options: object) -> Any:
        return cls.forward(cupy, a, *map(fusion.force, others), **options)


def call(xp: ModuleType, name: str, *matrices: Array, **options: Any) -> Any:
    """The function of ``np.linalg``, on either device."""
    return (host if xp is np else solvers).call(name, *matrices, **options)


def solved(xp: ModuleType, solver: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    """``solver(a, b)`` for stacks that broadcast. It is given equal ones, which are not empty."""
    stack = a.shape[:-2] if b.ndim == 2 else np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if b.shape[:-2] != stack:
        b = xp.broadcast_to(b, stack + b.shape[-2:])
    if b.size == 0:
        return xp.zeros(b.shape, promote(a.dtype, b.dtype))
    if a.shape[:-2] == stack:
        return solver(a, b)
    axes = repeats(a, stack)  # Each matrix is factored once, for all the sides that share it.
    sides, places = side_by_side(b, axes), range(-1 - len(axes), -1)
    shape = sides.shape[:-2] + a.shape[-2:]
    x = solver(a if a.shape == shape else Reshape.on(a, shape=shape), sides)
    return xp.moveaxis(x.reshape(xp.moveaxis(b, axes, places).shape), places, axes)


def transposed(a: Array) -> Array:
    return a.swapaxes(-1, -2)


def adjoint(a: Array) -> Array:
    """The conjugate transpose."""
    return conj(transposed(a))


def _on_diagonal(row: Array, column: Array) -> Array:
    return row == column


def _halved_on_diagonal(row: Array, column: Array) -> Array:
    return (row > column) + 0.5 * (row == column)


def _pattern(formula: Callable[[Array, Array], Array], like: Array) -> Any:
    """A square matrix for the last axis of an array, from each element's row and column."""
    n, is_node = like.shape[-1], isinstance(like, Node)
    dtype = real_of(promote(like.dtype, FLOAT32))
    if not (runtime.active if is_node else runtime.on_device(like)):
        return formula(np.arange(n)[:, None], np.arange(n)).astype(dtype)
    steps = cupy.arange(n, dtype=dtype)
    matrix = fusion.defer(formula, (steps[:, None], steps), (n, n), dtype)
    return as_constant(matrix) if is_node else fusion.force(matrix)


def identity(like: Array) -> Array:
    """The identity matrix for the last axis of an array."""
    return _pattern(_on_diagonal, like)


def lower_half(like: Array) -> Array:
    """1 below the diagonal, 1/2 on it and 0 above."""
    return _pattern(_halved_on_diagonal, like)


def rounding(a: Array) -> float:
    """The size, relative to the largest, of a singular value that is only rounding error."""
    dtype = a.dtype if a.dtype.kind in "fc" else np.dtype(float)
    return max(a.shape[-2:]) * float(np.finfo(promote(dtype, FLOAT32)).eps)


def matrices(name: str, a: ArrayLike) -> Array:
    stack = operand(a)
    if stack.ndim < 2:
        raise LinAlgError(f"{name}: got shape {stack.shape}; give matrices, (..., m, n)")
    return stack


def squares(name: str, a: ArrayLike) -> Array:
    stack = operand(a)
    if stack.ndim < 2 or stack.shape[-1] != stack.shape[-2]:
        raise LinAlgError(f"{name}: got shape {stack.shape}; give square matrices, (..., n, n)")
    return stack
