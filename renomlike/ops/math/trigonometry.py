"""Circular and hyperbolic functions, and their inverses."""

import math
from types import ModuleType
from typing import Any

import numpy as np

from ...base.types import Array, Thunks
from ...core.dispatch import implements
from ..pointwise import Pointwise
from .elementwise import unary
from .masks import truth


def _leg(x: Array) -> Array:
    """``sqrt(1 - x * x)``, on x's side of the branch cut. Adding 1 would turn -0j into 0j."""
    return np.sqrt(-(x - 1)) * np.sqrt(x - -1)


Sin = unary("Sin", np.sin, np.cos)
Cos = unary("Cos", np.cos, lambda x: -np.sin(x))
Tan = unary("Tan", np.tan, lambda y: 1 + y * y, "y")
Arcsin = unary("Arcsin", np.arcsin, lambda x: 1 / _leg(x))
Arccos = unary("Arccos", np.arccos, lambda x: -1 / _leg(x))
Arctan = unary("Arctan", np.arctan, lambda x: 1 / (1 + x * x))
Sinh = unary("Sinh", np.sinh, np.cosh)
Cosh = unary("Cosh", np.cosh, np.sinh)
Arcsinh = unary("Arcsinh", np.arcsinh, lambda x: 1 / np.hypot(x, 1), real=True)
Arccosh = unary("Arccosh", np.arccosh, lambda x: 1 / (np.sqrt(x - 1) * np.sqrt(x - -1)))
Arctanh = unary("Arctanh", np.arctanh, lambda x: 1 / ((1 - x) * (1 + x)))

implements(np.deg2rad, np.radians)(lambda x: x * (math.pi / 180))
implements(np.rad2deg, np.degrees)(lambda x: x * (180 / math.pi))


def _cosine(xp: ModuleType, side: Array, length: Array) -> Array:
    """``side / length``, with its limit for an infinite side, and 0 at the origin."""
    is_flat = xp.isinf(side) | (length == 0)
    return xp.where(is_flat, xp.sign(side), side) / xp.where(is_flat, 1, length)


class Hypot(Pointwise, ufunc=np.hypot):
    """At the origin the gradient is 0."""

    @staticmethod
    def forward(xp: ModuleType, a: Array, b: Array) -> Array:
        return xp.hypot(a, b)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, a: Array, b: Array) -> Thunks:
        return (lambda: dy * _cosine(xp, a, y)), (lambda: dy * _cosine(xp, b, y))


class Arctan2(Pointwise, ufunc=np.arctan2):
    """At the origin the gradient is 0."""

    reads = ("a", "b")

    @staticmethod
    def forward(xp: ModuleType, a: Array, b: Array) -> Array:
        return xp.arctan2(a, b)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, a: Array, b: Array) -> Thunks:
        length = xp.hypot(a, b)
        rate = dy / (length + (length == 0))
        return (lambda: rate * _cosine(xp, b, length)), (lambda: -rate * _cosine(xp, a, length))


_SINC_SERIES = [(-1) ** k / math.factorial(2 * k + 1) for k in reversed(range(6))]


@implements(np.sinc)
def sinc(x: Any) -> Array:
    # Near 0 the derivatives of the quotient cancel, so a series takes over.
    angle = math.pi * x
    near = truth(np.less, abs(angle), 0.3)
    small, large = np.where(near, angle, 0), np.where(near, 1, angle)
    return np.where(near, np.polyval(_SINC_SERIES, small * small), np.sin(large) / large)
