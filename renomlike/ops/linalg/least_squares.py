"""The pseudo-inverse and least squares, each from one singular value decomposition."""

from types import ModuleType
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError
from numpy.typing import ArrayLike

from ...base.types import Array, Thunks
from ...core import Node, constant
from ...core.dispatch import implements
from ..math.complex import conj
from ..math.masks import truth
from ..operands import operand
from .decompositions import Svd
from .matrices import MatrixOp, adjoint, matrices, rounding, squares, transposed

_CUTOFF = 1e-15  # NumPy's default.


class Pinv(MatrixOp):
    """The given values of a tall a's pseudo-inverse, with its gradient among matrices of one rank.

    The gradient of the decomposition would divide by the gaps between singular values.
    """

    reads, views, _core_ndims = ("y", "a"), True, (2, 2)

    @staticmethod
    def forward(xp: ModuleType, values: Array, a: Array) -> Array:
        return values

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, values: Array, a: Array) -> Thunks:
        a, y = conj(a), conj(y)
        rows, columns = adjoint(dy) @ (y @ adjoint(y)), adjoint(y) @ (y @ adjoint(dy))
        outside = rows - a @ (y @ rows) + columns - columns @ (y @ a)
        return None, (lambda: outside - adjoint(y) @ (dy @ adjoint(y)))


def _anywhere(flags: Array | np.bool_) -> bool:
    """Whether one is true. Under `vmap` all the examples count, so that they go one way."""
    return bool(np.any(getattr(flags, "_values", flags)))


def _inverse(a: Array, cutoff: np.ndarray) -> tuple[Array, Array]:
    """The pseudo-inverse and the singular values."""
    if a.size == 0:
        return transposed(a), np.linalg.svdvals(a)
    if a.shape[-2] < a.shape[-1]:
        y, s = _inverse(transposed(a), cutoff)
        return transposed(y), s
    u, s, vh = Svd.apply(a, full=False)
    kept = truth(np.greater, s, cutoff[..., None] * s[..., :1])
    y = (adjoint(vh) * (kept / np.where(kept, s, 1))[..., None, :]) @ adjoint(u)
    # What is cut off may be more than rounding error, and then the gradient depends on it.
    noise = max(rounding(a), _CUTOFF)
    if np.any(cutoff > noise) and _anywhere(~kept & (s > noise * s[..., :1])):
        return y, s
    return Pinv.apply(constant(y), a), s


@implements(np.linalg.pinv)
def pinv(
    a: Array, rcond: ArrayLike | None = None, hermitian: bool = False, *, rtol: Any = _CUTOFF
) -> Array:
    a = matrices("pinv", a)
    if hermitian:
        below = np.tril(squares("pinv", a), -1)
        a = below + adjoint(below) + np.eye(a.shape[-1]) * a.real
    cutoff = next(x for x in (rcond, rtol, rounding(a)) if x is not None)
    return _inverse(a, np.asarray(cutoff))[0]


@implements(np.linalg.lstsq)
def lstsq(a: ArrayLike, b: ArrayLike, rcond: float | None = None) -> tuple[Any, ...]:
    matrix, sides = operand(a), operand(b)
    if matrix.ndim != 2 or sides.ndim not in (1, 2) or len(matrix) != len(sides):
        raise LinAlgError(
            f"lstsq: a is {matrix.shape} and b is {sides.shape}; give (m, n), and (m,) or (m, k)"
        )
    if rcond is None or rcond < 0:
        rcond = rounding(matrix) / (1 if rcond is None else max(matrix.shape))
    if isinstance(matrix, Node):
        inverse, s = _inverse(matrix, np.asarray(rcond))
    else:
        inverse, s = np.linalg.pinv(matrix, rcond), np.linalg.svdvals(matrix)
    x, rank = inverse @ sides, np.count_nonzero(s > rcond * s[:1])
    is_unique = len(matrix) > len(x) and not _anywhere(rank < len(x))
    errors = matrix @ x - sides
    residuals = np.sum((errors * conj(errors)).real, 0).reshape(-1)
    return x, residuals if is_unique else residuals[:0], rank, s
