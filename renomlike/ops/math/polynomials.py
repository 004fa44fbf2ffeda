"""NumPy's polynomials: vectors of coefficients, with the highest power first."""

import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...base.types import Array
from ...core.dispatch import implements, to_value
from ..operands import inexact, operand


def _coefficients(p: ArrayLike) -> Array:
    return np.atleast_1d(inexact(p))


@implements(np.polyval)
def polyval(p: Any, x: ArrayLike) -> Array:
    at, y = operand(x), None
    for coefficient in p:
        y = coefficient + 0 * at if y is None else y * at + coefficient
    return 0 * at if y is None else y


@implements(np.polyadd)
def polyadd(a1: ArrayLike, a2: ArrayLike) -> Array:
    short, long = sorted(map(_coefficients, (a1, a2)), key=len)
    return np.pad(short, (len(long) - len(short), 0)) + long


implements(np.polysub)(lambda a1, a2: polyadd(a1, -_coefficients(a2)))
# NumPy drops leading zeros here and in roots. They have a gradient, so we keep them if we can.
implements(np.polymul)(lambda a1, a2: np.convolve(_coefficients(a1), _coefficients(a2)))


@implements(np.polydiv)
def polydiv(u: ArrayLike, v: ArrayLike) -> tuple[Array, Array]:
    rest, divisor, terms = _coefficients(u), _coefficients(v), []
    while len(rest) >= len(divisor):
        terms.append(rest[:1] / divisor[0])
        rest = (rest - np.pad(terms[-1] * divisor, (0, len(rest) - len(divisor))))[1:]
    return np.concatenate(terms) if terms else np.zeros(1), rest if len(rest) else np.zeros(1)


@implements(np.polyder)
def polyder(p: Array, m: int = 1) -> Array:
    if m < 0:
        raise ValueError(f"polyder: m is {m}; give an order from 0, or use polyint")
    for _ in range(m):
        p = p[:-1] * np.arange(len(p) - 1, 0, -1)
    return p


@implements(np.polyint)
def polyint(p: Array, m: int = 1, k: ArrayLike | None = None) -> Array:
    constants = _coefficients(0 if k is None else k)
    if m < 0 or 1 != len(constants) < m:
        raise ValueError(f"polyint: m is {m}; give an order from 0, and 1 or m constants in k")
    for step in range(m):
        p = np.append(p / np.arange(len(p), 0, -1), constants[step % len(constants)])
    return p


@implements(np.roots)
def roots(p: Array) -> Array:
    p = np.trim_zeros(p, "f")
    if len(p) < 2:
        return p[:0]
    return np.linalg.eigvals(np.vstack([-p[1:] / p[0], np.eye(len(p) - 2, len(p) - 1)]))


@implements(np.poly)
def poly(seq_of_zeros: Array) -> Array:
    zeros = _coefficients(seq_of_zeros)
    zeros = np.linalg.eigvals(zeros) if zeros.ndim > 1 else zeros
    p = functools.reduce(lambda p, z: np.append(p, 0) - z * np.append(0, p), zeros, np.ones(1))
    return p if np.iscomplexobj(np.poly(to_value(zeros))) else p.real


@implements(np.vander)
def vander(x: ArrayLike, N: int | None = None, increasing: bool = False) -> Array:
    column = operand(x)[:, None]
    if column.ndim != 2:
        raise ValueError(f"vander: x is {np.shape(x)}; give a vector")
    n = len(column) if N is None else N
    powers = np.cumprod(np.where(np.arange(n) == 0, 1, column), 1)
    return powers if increasing else powers[:, ::-1]


@implements(np.polyfit)
def polyfit(
    x: ArrayLike,
    y: ArrayLike,
    deg: int,
    rcond: float | None = None,
    full: bool = False,
    w: ArrayLike | None = None,
    cov: bool | str = False,
) -> Any:
    powers, sides = vander(inexact(x), int(deg) + 1), inexact(y)
    if w is not None:
        powers, sides = powers * operand(w)[:, None], (sides.T * operand(w)).T
    scales = np.linalg.norm(powers, axis=0)  # Columns of one length are better conditioned.
    powers = powers / scales
    rcond = len(powers) * float(np.finfo(powers.dtype).eps) if rcond is None else rcond
    scaled, residuals, rank, singular_values = np.linalg.lstsq(powers, sides, rcond)
    p = (scaled.T / scales).T
    if full or not cov:
        return (p, residuals, rank, singular_values, rcond) if full else p
    inverse = np.linalg.pinv(powers, 0)  # Inverting powers.T @ powers would lose twice the digits.
    unscaled = inverse @ inverse.T / np.outer(scales, scales)
    if cov != "unscaled" and len(powers) <= len(p):
        raise ValueError(f"polyfit: cov needs more than {len(p)} points, not {len(powers)}")
    noise = 1 if cov == "unscaled" else residuals / (len(powers) - len(p))
    return p, (unscaled if sides.ndim == 1 else unscaled[..., None]) * noise
