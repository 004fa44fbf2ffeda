"""``scipy.linalg``: structured systems, matrix functions and matrix equations, on stacks too.

Nothing is overwritten or checked for NaN, so those arguments have no effect.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..base.types import Array
from ..core import to_value
from ..core.interception import interceptable
from ..ops.linalg.matrices import adjoint, rounding, squares, transposed
from ..ops.math.complex import conj
from ..ops.math.reduce import widened
from ..ops.operands import operand
from ._matrix_ops import Expm, SolveBanded, SolveTriangular, Sqrtm, Sylvester
from ._plain import instead_of, others

__all__ = [
    *("block_diag", "cho_factor", "cho_solve", "cholesky", "det", "eigh", "expm", "inv", "solve"),
    *("solve_banded", "solve_continuous_lyapunov", "solve_discrete_lyapunov", "solve_sylvester"),
    *("solve_triangular", "sqrtm", "toeplitz"),
]
__getattr__ = others("linalg")


def _solved(name: str, n: int, b: ArrayLike, solver: Callable[[Array], Array]) -> Array:
    sides = operand(b)
    if sides.ndim == 0 or sides.shape[-min(sides.ndim, 2)] != n:
        raise ValueError(f"{name}: b is {sides.shape}; give it as ({n},) or as (..., {n}, k)")
    return solver(sides[:, None])[..., 0] if sides.ndim == 1 else solver(sides)


def _assumed(name: str, given: ArrayLike, kind: str | None, lower: bool) -> Array:
    """The whole matrix that SciPy takes the elements which it reads to stand for."""
    a = squares(name, given)
    if kind in (None, "gen", "general", "banded"):
        return a
    strict = np.tril(a, -1) if lower else np.triu(a, 1)
    match kind:
        case "sym" | "symmetric":
            return strict + transposed(strict) + np.triu(np.tril(a))
        case "her" | "hermitian" | "pos" | "positive definite":
            return strict + adjoint(strict) + np.triu(np.tril(a.real))
        case "diagonal" | "tridiagonal":
            return np.triu(np.tril(a, int(kind != "diagonal")), -int(kind != "diagonal"))
        case "lower triangular" | "upper triangular":
            return np.tril(a) if kind == "lower triangular" else np.triu(a)
    raise ValueError(f'{name}: assume_a is {kind!r}; use "gen", "sym", "her" or "pos"')


@instead_of("linalg")
def solve(
    a: ArrayLike,
    b: ArrayLike,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
) -> Array:
    """x in ``a @ x = b``. Under ``assume_a`` only the elements that are read get a gradient.

    Example:
        >>> solve(rm.Node([[2, 0], [0, 4]]), [2, 2]).as_ndarray()
        array([1. , 0.5], dtype=float32)
    """
    matrix = _assumed("solve", np.atleast_2d(operand(a)), assume_a, lower)
    return np.linalg.solve(matrix.mT if transposed else matrix, np.atleast_1d(operand(b)))


@instead_of("linalg")
def inv(
    a: ArrayLike,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    assume_a: str | None = None,
    lower: bool = False,
) -> Array:
    """The inverse. ``assume_a`` is as for `solve`.

    Example:
        >>> inv(rm.Node([[4.0]])).item()
        0.25
    """
    return np.linalg.inv(_assumed("inv", a, assume_a, lower))


@instead_of("linalg")
def det(a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    """The determinant.

    Example:
        >>> det(rm.Node([[0, 1], [1, 0]])).item()
        -1.0
    """
    return np.linalg.det(operand(a))


@instead_of("linalg")
def solve_triangular(
    a: ArrayLike,
    b: ArrayLike,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    """x in ``a @ x = b`` for a triangular a, or for its transpose (``"T"``) or adjoint (``"C"``).

    Example:
        >>> solve_triangular(rm.Node([[1, 1], [9, 2]]), [3, 4]).as_ndarray()
        array([1., 2.], dtype=float32)
    """
    matrix = squares("solve_triangular", a)
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f'solve_triangular: trans is {trans!r}; use "N", "T" or "C"')
    if trans not in (0, "N"):
        matrix, lower = transposed(conj(matrix) if trans in (2, "C") else matrix), not lower
    options = {"lower": bool(lower), "unit": bool(unit_diagonal)}
    return _solved(
        "solve_triangular", matrix.shape[-1], b, lambda b: SolveTriangular(matrix, b, **options)
    )


@instead_of("linalg")
def cholesky(
    a: ArrayLike, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Array:
    """The Cholesky factor: the upper one by default, unlike NumPy's.

    Example:
        >>> cholesky(rm.Node([[4.0]])).item()
        2.0
    """
    return np.linalg.cholesky(np.atleast_2d(operand(a)), upper=not lower)


@instead_of("linalg")
def cho_factor(
    a: ArrayLike, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Array, bool]:
    """The Cholesky factor and ``lower``, as `cho_solve` takes them.

    Example:
        >>> cho_factor(rm.Node([[4.0]]))[1]
        False
    """
    return cholesky(a, lower), lower


@instead_of("linalg")
def cho_solve(
    c_and_lower: tuple[ArrayLike, bool],
    b: ArrayLike,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    """x in ``a @ x = b``, given the result of ``cho_factor(a)``.

    Example:
        >>> cho_solve(cho_factor(rm.Node([[4.0]])), [2.0]).item()
        0.5
    """
    factor, lower = c_and_lower
    left = operand(factor) if lower else adjoint(operand(factor))
    sides = operand(b)
    columns = sides[:, None] if sides.ndim == 1 else sides
    x = solve_triangular(left, solve_triangular(left, columns, lower=True), "C", lower=True)
    return x[..., 0] if sides.ndim == 1 else x


@instead_of("linalg")
def solve_banded(
    l_and_u: tuple[int, int],
    ab: ArrayLike,
    b: ArrayLike,
    overwrite_ab: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    """x in ``a @ x = b``, where ``ab[u + i - j, j]`` is ``a[i, j]``.

    Example:
        >>> solve_banded((1, 0), rm.Node([[1, 2], [1, 0]]), [1, 5]).as_ndarray()
        array([1., 2.], dtype=float32)
    """
    (lower, upper), bands = map(int, l_and_u), operand(ab)
    if bands.shape[-2:-1] != (lower + upper + 1,):
        raise ValueError(
            f"solve_banded: ab is {bands.shape}; give l + u + 1 = {lower + upper + 1} rows"
        )
    return _solved(
        "solve_banded",
        bands.shape[-1],
        b,
        lambda b: SolveBanded(bands, b, lower=lower, upper=upper),
    )


@instead_of("linalg")
def solve_sylvester(a: ArrayLike, b: ArrayLike, q: ArrayLike) -> Array:
    """x in ``a @ x + x @ b = q``.

    Example:
        >>> solve_sylvester(rm.Node([[1.0]]), [[3.0]], [[2.0]]).item()
        0.5
    """
    left, right, sides = squares("solve_sylvester", a), squares("solve_sylvester", b), operand(q)
    if sides.shape[-2:] != (left.shape[-1], right.shape[-1]):
        raise ValueError(
            f"solve_sylvester: a is {left.shape}, b is {right.shape} and q is {sides.shape}; give "
            "(m, m), (n, n) and (m, n)"
        )
    return Sylvester.apply(left, right, sides)


@instead_of("linalg")
def solve_continuous_lyapunov(a: ArrayLike, q: ArrayLike) -> Array:
    """x in ``a @ x + x @ a.conj().T = q``.

    Example:
        >>> solve_continuous_lyapunov(rm.Node([[2.0]]), [[2.0]]).item()
        0.5
    """
    return solve_sylvester(a, adjoint(operand(a)), q)


@interceptable
def _off_the_circle(a: Array) -> Array:
    """The matrix, unless its equation is singular. Sylvester's solver would answer anyway."""
    w = np.linalg.eigvals(np.nan_to_num(to_value(widened(a))))
    if (abs(1 - w[..., None] * w[..., None, :].conj()) <= 2 * rounding(a)).any():
        raise np.linalg.LinAlgError(
            "solve_discrete_lyapunov: the equation is singular, as an eigenvalue of a times the "
            "conjugate of one is 1; keep the eigenvalues inside the unit circle"
        )
    return a


@instead_of("linalg")
def solve_discrete_lyapunov(a: ArrayLike, q: ArrayLike, method: str | None = None) -> Array:
    """x in ``x = a @ x @ a.conj().T + q``. The method is always the bilinear one.

    Raises:
        LinAlgError: If the equation is singular, as for an eigenvalue of size 1.

    Example:
        >>> solve_discrete_lyapunov(rm.Node([[0.0]]), [[2.0]]).item()
        2.0
    """
    matrix = _off_the_circle(squares("solve_discrete_lyapunov", a))
    eye = np.eye(matrix.shape[-1])
    inverse = np.linalg.inv(matrix + eye)
    sides = 2 * inverse @ operand(q) @ adjoint(inverse)
    return solve_continuous_lyapunov(inverse @ (eye - matrix), sides)


@instead_of("linalg")
def eigh(
    a: ArrayLike,
    b: ArrayLike | None = None,
    *,
    lower: bool = True,
    eigvals_only: bool = False,
    subset_by_index: tuple[int, int] | None = None,
    **options: object,
) -> Any:
    """w and v in ``a @ v = b @ v * w``, for a Hermitian a and a positive definite b.

    Example:
        >>> eigh(rm.Node([[2.0]]), [[4.0]], eigvals_only=True).item()
        0.5
    """
    matrix = _assumed("eigh", a, "her", lower)
    first, last = (0, matrix.shape[-1] - 1) if subset_by_index is None else subset_by_index
    if lacking := options.keys() - {"overwrite_a", "overwrite_b", "check_finite", "driver"}:
        raise TypeError(f"eigh: takes no {', '.join(lacking)} beside a Node; leave that out")
    if not 0 <= first <= last < matrix.shape[-1]:
        raise ValueError(
            f"eigh: a is {matrix.shape}, which has no eigenvalues {first} to {last}; count from 0"
        )
    if b is not None:
        whitening = np.linalg.inv(np.linalg.cholesky(_assumed("eigh", b, "her", lower)))
        matrix = whitening @ matrix @ adjoint(whitening)
    w, v = (each[..., first : last + 1] for each in np.linalg.eigh(matrix))
    return w if eigvals_only else (w, v if b is None else adjoint(whitening) @ v)


@instead_of("linalg")
def block_diag(*arrs: ArrayLike) -> Array:
    """Zeros with the matrices along the diagonal. A vector counts as one row.

    Example:
        >>> block_diag(rm.Node([1, 2]), 3).as_ndarray()
        array([[1., 2., 0.],
               [0., 0., 3.]], dtype=float32)
    """
    blocks = [np.atleast_2d(operand(each)) for each in arrs]
    lead = np.broadcast_shapes(*(block.shape[:-2] for block in blocks))
    edges = np.cumsum([0, *(block.shape[-1] for block in blocks)])
    rows = [
        np.pad(block, [(0, 0)] * (block.ndim - 1) + [(start, edges[-1] - stop)])
        for block, start, stop in zip(blocks, edges, edges[1:], strict=False)
    ]
    return np.concatenate([np.broadcast_to(row, lead + row.shape[-2:]) for row in rows], -2)


@instead_of("linalg")
def toeplitz(c: ArrayLike, r: ArrayLike | None = None) -> Array:
    """Constant diagonals, from the first column and the first row, by default its conjugate.

    Example:
        >>> toeplitz(rm.Node([1, 2]), [0, 3]).as_ndarray()
        array([[1., 3.],
               [2., 1.]], dtype=float32)
    """
    column = np.atleast_1d(operand(c))
    row = conj(column) if r is None else np.atleast_1d(operand(r))
    lead = np.broadcast_shapes(column.shape[:-1], row.shape[:-1])
    sides = [np.broadcast_to(x, (*lead, x.shape[-1])) for x in (column, row[..., :0:-1])]
    diagonals = np.concatenate(sides, -1)
    return diagonals[..., np.arange(column.shape[-1])[:, None] - np.arange(row.shape[-1])]


@instead_of("linalg")
def expm(A: ArrayLike) -> Array:
    """The matrix exponential.

    Example:
        >>> expm(rm.Node([[0, 2], [0, 0]])).as_ndarray()[0]
        array([1., 2.], dtype=float32)
    """
    return Expm.apply(squares("expm", np.atleast_2d(operand(A))))


@instead_of("linalg")
def sqrtm(A: ArrayLike) -> Array:
    """The principal square root of a matrix, which is complex if an eigenvalue is negative.

    Example:
        >>> sqrtm(rm.Node([[9.0]])).item()
        3.0
    """
    return Sqrtm.apply(squares("sqrtm", np.atleast_2d(operand(A))))
