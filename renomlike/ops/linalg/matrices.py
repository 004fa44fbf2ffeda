"""What the ops on stacks of matrices share."""

from types import ModuleType
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError
from numpy.typing import ArrayLike

from ...base.dtypes import real_of
from ...base.layout import Shape
from ...base.types import Array
from ...core import Op
from ...cuda import solvers
from ..math.complex import conj
from ..operands import operand


class MatrixOp(Op):
    """An op on stacks of real or complex matrices, whose values LAPACK or cuSOLVER computes."""

    allows_complex = True
    _core_ndims: tuple[int, ...] = (2,)


def call(xp: ModuleType, name: str, *matrices: Array, **options: object) -> Any:
    """The function of ``np.linalg``, on either device."""
    if xp is np:
        return getattr(np.linalg, name)(*matrices, **options)
    return solvers.call(name, *matrices, **options)


def in_one_stack(xp: ModuleType, *stacks: Array) -> tuple[Shape, tuple[Array, ...]]:
    """The leading axes that stacks of matrices broadcast to, and each with those axes."""
    leads = {x.shape[:-2] for x in stacks}
    if len(leads) == 1:
        return leads.pop(), stacks
    lead = np.broadcast_shapes(*leads)
    return lead, tuple(xp.broadcast_to(x, lead + x.shape[-2:]) for x in stacks)


def transposed(a: Array) -> Array:
    return a.swapaxes(-1, -2)


def adjoint(a: Array) -> Array:
    """The conjugate transpose."""
    return conj(transposed(a))


def identity(xp: ModuleType, like: Array) -> Array:
    """The identity matrix for the last axis of an array."""
    return xp.eye(like.shape[-1], dtype=real_of(like.dtype))


def lower_half(xp: ModuleType, like: Array) -> Array:
    """1 below the diagonal, 1/2 on it and 0 above."""
    return xp.tri(like.shape[-1], dtype=real_of(like.dtype)) - identity(xp, like) / 2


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
