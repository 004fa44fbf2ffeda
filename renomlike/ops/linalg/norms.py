"""Norms of vectors and matrices, and condition numbers."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ...base.types import Array, Axes
from ...core.dispatch import implements, would_lose_gradient
from ..math.elementwise import Length
from ..math.masks import truth
from ..math.reduce import reduced_shape, widened
from ..operands import axes_of
from .matrices import matrices


def _power(sizes: Array, exponent: float) -> Array:
    """``sizes ** exponent``, but 0 at 0, where the gradient is 0 as at the kink of the 2-norm."""
    zero = truth(np.equal, sizes, 0)
    return np.where(zero, 0, np.where(zero, 1, sizes) ** exponent)


@implements(np.linalg.vector_norm)
def vector_norm(
    x: Array, *, axis: Axes = None, keepdims: bool = False, ord: float | str = 2
) -> Array:
    if isinstance(ord, str):
        raise ValueError(f"norm: ord={ord!r} is no norm of vectors; give a number, or two axes")
    x = widened(x)
    fixed = not would_lose_gradient(ord)  # The short cuts would drop the gradient of ord.
    if ord is None or (fixed and ord == 2):
        squares = np.square(x.real) + np.square(x.imag) if x.dtype.kind == "c" else np.square(x)
        return Length.apply(np.sum(squares, axis, keepdims=keepdims))
    sizes = abs(x)
    if ord in (math.inf, -math.inf):
        return (np.max if ord > 0 else np.min)(sizes, axis, keepdims=keepdims)
    if ord == 0 or (fixed and ord == 1):
        return np.sum(sizes if ord else np.sign(sizes), axis, keepdims=keepdims)
    total = np.sum(_power(sizes, ord), axis, keepdims=keepdims)
    if ord < 0:  # One element of 0 makes the sum infinite.
        total = np.where(np.min(sizes, axis, keepdims=keepdims), total, 0)
    return _power(total, 1 / ord)


@implements(np.linalg.norm)
def norm(x: Array, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Array:
    axes = axes_of("norm", x, axis)
    if len(axes) == 1 or (ord is None and axis is None):
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2:
        raise ValueError(f"norm: x is {x.shape} and axis is {axis}; give one axis or two")
    if ord in (None, "fro", "f"):
        return vector_norm(x, axis=axes, keepdims=keepdims)
    rows, columns = axes if axis is None else normalize_axis_tuple(axis, x.ndim)
    stack = np.moveaxis(x, (rows, columns), (-2, -1))
    if ord in (2, -2, "nuc"):
        sizes = np.linalg.svdvals(stack)
    elif ord in (1, -1, math.inf, -math.inf):
        sizes = np.sum(abs(stack), -2 if abs(ord) == 1 else -1)
    else:
        raise ValueError(f'norm: ord={ord!r} is no norm of matrices; use "fro", "nuc", 1, 2 or inf')
    total: Any = np.sum if ord == "nuc" else np.max if ord > 0 else np.min
    return total(sizes, -1).reshape(reduced_shape(x.shape, axes, keepdims))


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Array, *, keepdims: bool = False, ord: float | str = "fro") -> Array:
    return norm(x, ord, (-2, -1), keepdims)


@implements(np.linalg.cond)
def cond(x: Array, p: float | str | None = None) -> Array:
    if p not in (None, 2, -2):
        return matrix_norm(x, ord=p) * matrix_norm(np.linalg.inv(x), ord=p)
    s = np.linalg.svdvals(matrices("cond", x))
    return s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
