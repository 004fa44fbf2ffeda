"""``np.linalg`` where NumPy is slow: for stacks of small matrices, and for triangular ones."""

import functools
import math
from typing import Any

import numpy as np

from . import blas, buffers, jit, threads
from .crew import Team, share
from .gemm import product
from .parts import in_parts

_TINY, _SMALL = 32, 128  # Rows.
_MIDDLING = 512  # Rows, up to which BLAS's threads gain less than their spin afterwards costs.
_FEW_UNKNOWNS = 1 << 15  # So many stay in the cache.
_MANY = 4096  # Elements, below which NumPy is as quick.
_BRIEF = "solve", "slogdet", "cholesky"  # The others iterate, or take several passes.


@threads.compiled
def _eliminate(team: Team, a: np.ndarray, b: np.ndarray, x: np.ndarray, dets: np.ndarray) -> None:
    """Solve by Gauss's elimination in 64 bits, and note each determinant's sign and logarithm.

    The sign is 0 if a pivot may be nothing but rounding error.
    """
    count, n, k = b.shape
    rows = np.empty((n, n + k))
    for m in share(team, count):
        sign, logarithm, size = 1.0, 0.0, 0.0
        for i in range(n):
            for j in range(n + k):
                rows[i, j] = a[m, i, j] if j < n else b[m, i, j - n]
                size += abs(rows[i, j]) if j < n else 0
        for j in range(n):
            best, rest = j, range(np.uint64(j + 1), np.uint64(n + k))
            for i in range(j + 1, n):
                best = i if abs(rows[i, j]) > abs(rows[best, j]) else best
            for c in range(j, n + k if best != j else 0):
                rows[j, c], rows[best, c] = rows[best, c], rows[j, c]
            pivot = rows[j, j]
            sign *= (abs(pivot) > 1e-13 * size) * (-1 if (pivot < 0) != (best != j) else 1)
            logarithm += 0 if k else np.log(abs(pivot))
            for i in range(j + 1, n):
                factor = rows[i, j] / pivot
                if factor != 0:
                    for c in rest:
                        rows[i, c] -= factor * rows[j, c]
        dets[0, m], dets[1, m] = sign, logarithm
        for i in range(n - 1 if k else -1, -1, -1):
            for j in range(i + 1, n):
                factor = rows[i, j]
                for c in range(np.uint64(n), np.uint64(n + k)):
                    rows[i, c] -= factor * rows[j, c]
            for c in range(k):
                x[m, i, c] = rows[i, n + c] = rows[i, n + c] / rows[i, i]


def _by_elimination(a: np.ndarray, b: np.ndarray | None = None) -> Any:
    """``solve`` for equal stacks; or without b, ``slogdet``. None if a matrix may be singular."""
    sides, count = a[..., :0] if b is None else b, math.prod(a.shape[:-2])
    x = buffers.empty(sides.shape, np.result_type(a, sides))
    dets = np.empty((2, *a.shape[:-2]), a.dtype)
    stacks = [each.reshape(count, *each.shape[-2:]) for each in (a, sides, x)]
    _eliminate(a.size * a.shape[-1], *stacks, dets.reshape(2, count))
    return None if not dets[0].all() else tuple(dets) if b is None else x


def _by_halves(a: np.ndarray, b: np.ndarray) -> np.ndarray | None:
    """``solve`` if a quarter of a is zero. NumPy would factor even a triangular matrix."""
    halves = slice(a.shape[-1] // 2), slice(a.shape[-1] // 2, None)
    for first, then in halves, halves[::-1]:
        if not a[..., first, then].any():
            x = np.empty(b.shape, np.result_type(a, b))
            known = x[..., first, :] = call("solve", a[..., first, first], b[..., first, :])
            rest = b[..., then, :] - product(a[..., then, first], known)
            x[..., then, :] = call("solve", a[..., then, then], rest)
            return x
    return None


def call(name: str, a: np.ndarray, *others: np.ndarray, **options: Any) -> Any:
    function, n = functools.partial(getattr(np.linalg, name), **options), max(a.shape[-2:])
    size = a.size + sum([b.size for b in others])
    if name in ("solve", "slogdet") and size >= _MANY:
        if others and n > _TINY and (result := _by_halves(a, *others)) is not None:
            return result
        is_real = all(x.dtype.char in "fd" for x in (a, *others))
        is_tiny = n <= _TINY and all(n * b.shape[-1] <= _FEW_UNKNOWNS for b in others)
        is_ours = a.ndim > 2 and is_tiny and is_real and jit.available(size)
        if is_ours and (result := _by_elimination(a, *others)) is not None:
            return result
    if a.ndim > 2 and n <= _SMALL and name != "eig":  # Whether eig's results are real may vary.
        return in_parts(function, a, *others, whole=(-2, -1), cost=8 if name in _BRIEF else 64)
    is_middling = n <= _MIDDLING and all(b.shape[-1] <= _MIDDLING or n <= _TINY for b in others)
    if is_middling and jit.available(size):
        return blas.serially(function, a, *others)
    return function(a, *others)
