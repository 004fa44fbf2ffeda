"""Cholesky, QR, eigenvalue and singular value decompositions, for stacks of matrices.

The textbook formulas are for the conjugate of our gradient, so each starts by conjugating the
factors. They divide by gaps between eigenvalues only if a gradient has reached the vectors.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.linalg import LinAlgError

from ...base.types import Array, Thunks
from ...core import Grads, constant, modes
from ...core.dispatch import implements
from ...core.interception import interceptable
from ...core.modes import complain
from ...core.record import Results
from ...cuda import runtime
from ..math.complex import conj
from ..math.masks import truth
from .matmul import MatMul
from .matrices import (
    Factoring,
    MatrixOp,
    adjoint,
    call,
    identity,
    lower_half,
    matrices,
    squares,
    transposed,
)
from .solve import Solve


def _over_gaps(numerators: Array, values: Array) -> Array:
    """Each ``numerators[i, j]`` over ``values[j] - values[i]``, and 0 on the diagonal."""
    eye = identity(values)
    return numerators * (1 - eye) / (values[..., None, :] - values[..., None] + eye)


def _parting(turns: Array, values: Array, twice: bool) -> Array:
    """The vectors' turns, which at second order must cross no gap that is only rounding error."""
    if not (twice and turns.size) or runtime.local.watch is not None:  # A capture cannot look.
        return turns
    with modes.using(recording=False):
        sizes, gaps = abs(turns), abs(values[..., None, :] - values[..., None])
        tiny = float(np.finfo(values.dtype).eps) ** 0.75 * abs(values).max(-1)[..., None, None]
        excess = sizes * (1 - identity(values)) * tiny - gaps * sizes.max((-2, -1), keepdims=True)
        if getattr(excess, "_values", excess).max() > 0:  # Those of all the rows of a Hessian.
            complain(
                "eigh, svd: values are equal but for rounding, so a second derivative that "
                "parts them is lost; use np.trace, slogdet or renomlike.scipy's expm or sqrtm, or "
                "perturb the matrix"
            )
    return turns


def _diagonal(values: Array | None) -> Any:
    return 0.0 if values is None else values[..., None] * identity(values)


@interceptable
def _for_the_span(vectors: Array, gradient: Array) -> Array:
    """The gradient, which must not ask to turn the vectors among themselves."""
    with modes.using(recording=False):
        turn = adjoint(vectors) @ gradient
        rounding = float(np.finfo(turn.dtype).eps) ** 0.5 * (1 + abs(gradient).max())
        if abs(turn - adjoint(turn)).max() > rounding:
            complain(
                "svd, qr: the result depends on which vectors complete the basis, an arbitrary "
                'choice that has no derivative; pass full_matrices=False or mode="reduced"'
            )
    return gradient


@interceptable
def _independent(vectors: Array, values: Array) -> Array:
    """Eigenvectors, which must be a basis even where the values repeat."""
    with modes.using(recording=False):
        eye, tiny = identity(values), float(np.finfo(values.dtype).eps) ** 0.75
        gaps = abs(values[..., None, :] - values[..., None])
        repeats = ((gaps <= tiny * abs(values[..., None])) * (1 - eye)).sum(-1, keepdims=True)
        if abs(repeats).sum() > 0 and abs(repeats * Solve.on(vectors, eye)).max() > 1 / tiny:
            complain(
                "eig: the matrix has too few eigenvectors, so its eigenvalues have no derivative; "
                "use np.trace, np.linalg.det or renomlike.scipy's expm, or perturb the matrix"
            )
    return vectors


def _thin(basis: Array, dbasis: Array | None, k: int) -> tuple[Array, Any]:
    """The first k columns and their gradient. The others only move to stay orthogonal to them."""
    if basis.shape[-1] == k:
        return basis, dbasis
    first, rest = basis[..., :k], basis[..., k:]
    if dbasis is None:
        return first, None
    return first, dbasis[..., :k] - rest @ (adjoint(_for_the_span(rest, dbasis[..., k:])) @ first)


class Spectral(MatrixOp):
    """An op whose gradient holds its vectors. Its ``extra`` says whether that has been recorded."""

    def _pass_on(self, context: Grads, dy: Any, values: Sequence[Any]) -> None:
        record = self._record
        self._send(context, self.gradients(np, dy, *values, **record.options, twice=record.extra))
        record.extra = record.extra or context._records

    def _backward_cpu(self, context: Grads, dy: Any, **kwargs: object) -> None:
        self._pass_on(context, dy, self._saved())

    def _backward_recorded(self, context: Grads, dy: Any) -> None:
        self._pass_on(context, dy, self._as_nodes())


class Cholesky(Factoring):
    """Only the lower triangle is read, so only it gets a gradient."""

    reads = ("y",)

    @staticmethod
    def forward(xp: ModuleType, a: Array) -> Array:
        try:
            return call(xp, "cholesky", a) if a.size else xp.zeros(a.shape, a.dtype)
        except LinAlgError:
            raise LinAlgError(
                f"cholesky: a matrix of shape {a.shape} is not positive definite; add a small "
                "multiple of the identity"
            ) from None

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, a: Array) -> Thunks:
        lower, upper = lower_half(y), transposed(y)
        half = Solve.on(upper, adjoint(Solve.on(upper, lower * MatMul.on(upper, dy))))
        return (lambda: lower * (half + adjoint(half)),)


class Qr(MatrixOp):
    """For matrices that are not wide."""

    reads, _checks_gradient = ("y",), True

    @staticmethod
    def forward(xp: ModuleType, a: Array, mode: str) -> Results:
        return Results(call(xp, "qr", a, mode=mode))

    @staticmethod
    def gradients(xp: ModuleType, dy: list[Any], y: list[Array], a: Array, mode: str) -> Thunks:
        n = a.shape[-1]
        (q, dq), r = _thin(conj(y[0]), dy[0], n), conj(y[1])
        r = r if r.shape[-2] == n else r[..., :n, :]  # A slice would not be known as a triangle.
        inner: Any = 0.0 if dy[1] is None else dy[1][..., :n, :] @ adjoint(r)
        inner = lower_half(r).T * (inner if dq is None else inner - adjoint(q) @ dq)
        total = q @ (inner + adjoint(inner))
        return (lambda: adjoint(Solve.on(r, adjoint(total if dq is None else total + dq))),)


class Eigh(Spectral):
    """Only one triangle is read, so only it gets a gradient."""

    reads = ("y",)

    @staticmethod
    def forward(xp: ModuleType, a: Array, triangle: str) -> Results:
        return Results(call(xp, "eigh", a, UPLO=triangle))

    @staticmethod
    def gradients(
        xp: ModuleType, dy: list[Any], y: list[Array], a: Array, triangle: str, twice: bool = False
    ) -> Thunks:
        (dw, dv), w, v = dy, y[0], conj(y[1])
        inner = _diagonal(dw)
        if dv is not None:
            inner = inner + _over_gaps(_parting(adjoint(v) @ dv, w, twice), w)
        whole, lower = v @ inner @ adjoint(v), lower_half(v)
        return (lambda: (lower if triangle == "L" else lower.T) * (whole + adjoint(whole)),)


class Eig(MatrixOp):
    reads = ("y",)

    @staticmethod
    def forward(xp: ModuleType, a: Array) -> Results:
        return Results(call(xp, "eig", a))

    @staticmethod
    def gradients(xp: ModuleType, dy: list[Any], y: list[Array], a: Array) -> Thunks:
        (dw, dv), w, v = dy, conj(y[0]), _independent(conj(y[1]), y[0])
        inner = _diagonal(dw)
        if dv is not None:
            across = dv - v * (conj(v) * dv).real.sum(-2, keepdims=True)  # Lengths stay 1.
            inner = inner + _over_gaps(adjoint(v) @ across, conj(w))
        return (lambda: Solve.on(adjoint(v), inner @ adjoint(v)),)


class Svd(Spectral):
    reads, _checks_gradient = ("y",), True

    @staticmethod
    def forward(xp: ModuleType, a: Array, full: bool) -> Results:
        return Results(call(xp, "svd", a, full_matrices=full))

    @staticmethod
    def gradients(
        xp: ModuleType, dy: list[Any], y: list[Array], a: Array, full: bool, twice: bool = False
    ) -> Thunks:
        s, k = y[1], min(a.shape[-2:])
        u, du = _thin(conj(y[0]), dy[0], k)
        v, dv = _thin(transposed(y[2]), None if dy[2] is None else adjoint(dy[2]), k)

        def side(basis: Array, dbasis: Array, turns: bool) -> Array:
            """The part of the gradient that ``adjoint`` of the other basis completes."""
            along = _parting(adjoint(basis) @ dbasis, s, twice)
            skew, scales = along - adjoint(along), s[..., None, :]
            inner = _over_gaps(skew, s * s) * scales
            if turns:  # The phase of a complex singular value goes into u.
                inner = inner + identity(s) * skew / (2 * scales)
            inside = basis @ inner
            return inside if basis.shape[-2] == k else inside + (dbasis - basis @ along) / scales

        left: Any = 0.0 if dy[1] is None else u * dy[1][..., None, :]
        if du is not None:
            left = left + side(u, du, a.dtype.kind == "c")
        da: Any = 0.0 if du is None and dy[1] is None else left @ adjoint(v)
        return (lambda: da if dv is None else da + u @ adjoint(side(v, dv, False)),)


def _steady(pivots: Array) -> Array:
    """Factors of 1 whose derivatives undo any turn of the complex pivots.

    A complex vector of a decomposition is defined up to a phase, which LAPACK chooses so that one
    element is real. An element near 0 says nothing about the phase, and is left alone.
    """
    least = float(np.finfo(pivots.dtype).eps) ** (1 / 3)
    turn = np.angle(np.where(truth(np.greater, abs(pivots), least), pivots, 1))
    return np.exp(1j * (constant(turn) - turn))


class EigResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class EighResult(EigResult):
    __slots__ = ()


class QRResult(NamedTuple):
    Q: Array
    R: Array


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


@implements(np.linalg.cholesky)
def cholesky(a: Array, *, upper: bool = False) -> Array:
    a = squares("cholesky", a)
    return transposed(Cholesky.apply(transposed(a))) if upper else Cholesky.apply(a)


@implements(np.linalg.qr)
def qr(a: Array, mode: str = "reduced") -> QRResult | Array:
    if mode not in ("reduced", "complete", "r"):
        return NotImplemented
    m, n = matrices("qr", a).shape[-2:]
    q, r = Qr.apply(a[..., :m] if m < n else a, mode="reduced" if mode == "r" else mode)
    if m < n:
        r = np.concatenate([r, adjoint(q) @ a[..., m:]], -1)
    return r if mode == "r" else QRResult(q, r)


def _eigh(name: str, a: Array, triangle: str) -> tuple[Array, Array]:
    if triangle.upper() not in ("L", "U"):
        raise ValueError(f'{name}: UPLO is {triangle!r}; use "L" or "U"')
    return Eigh.apply(squares(name, a), triangle=triangle.upper())


@implements(np.linalg.eigh)
def eigh(a: Array, UPLO: str = "L") -> EighResult:
    w, v = _eigh("eigh", a, UPLO)
    if v.dtype.kind == "c":
        v = v * _steady(v[..., :1, :] if UPLO in "Ll" else v[..., -1:, :])
    return EighResult(w, v)


@implements(np.linalg.eigvalsh)
def eigvalsh(a: Array, UPLO: str = "L") -> Array:
    return _eigh("eigvalsh", a, UPLO)[0]


@implements(np.linalg.eig)
def eig(a: Array) -> EigResult:
    w, v = Eig.apply(squares("eig", a))
    if v.dtype.kind == "c" and v.size:  # Here the largest element is the real one.
        sizes = abs(v.real) - abs(v.imag)
        largest = truth(np.equal, sizes, sizes.max(-2, keepdims=True))
        v = v * _steady(np.sum(np.where(largest, v, 0), -2, keepdims=True))
    return EigResult(w, v)


@implements(np.linalg.eigvals)
def eigvals(a: Array) -> Array:
    return Eig.apply(squares("eigvals", a))[0]


@implements(np.linalg.svdvals)
def svdvals(x: Array) -> Array:
    return Svd.apply(matrices("svdvals", x), full=False)[1]


@implements(np.linalg.svd)
def svd(
    a: Array, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> SVDResult | Array:
    if not compute_uv:
        return np.sort(abs(eigvalsh(a)))[..., ::-1] if hermitian else svdvals(a)
    if hermitian:
        w, v = eigh(a)
        order = np.argsort(abs(w))[..., ::-1]
        w, v = np.take_along_axis(w, order, -1), np.take_along_axis(v, order[..., None, :], -1)
        return SVDResult(v, abs(w), adjoint(v * np.copysign(1.0, w)[..., None, :]))
    u, s, vh = Svd.apply(matrices("svd", a), full=bool(full_matrices))
    if a.dtype.kind == "c" and a.size:
        (m, n), k = a.shape[-2:], s.shape[-1]
        turns = _steady(u[..., 0, :k] if m < n else vh[..., :k, 0].conj())
        turns = np.concatenate([turns, np.ones((*turns.shape[:-1], max(m, n) - k))], -1)
        u, vh = u * turns[..., None, : u.shape[-1]], vh * turns[..., : vh.shape[-2], None].conj()
    return SVDResult(u, s, vh)
