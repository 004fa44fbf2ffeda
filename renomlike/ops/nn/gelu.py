"""GELU, and the normal distribution function that NumPy lacks."""

import functools
import math
from types import ModuleType
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from ...base.types import Array, Thunks
from ...expr.trace import Symbol
from ..math.arithmetic import inside
from ..pointwise import Pointwise
from .activation import bounded, sigmoid

TANH_SLOPE = math.sqrt(2 / math.pi)
TANH_CUBIC = 0.044715
_SHIFT = 4.0
_PEAK = 1 / math.sqrt(2 * math.pi)
_FLAT = 40.0  # Beyond this the distribution function is exactly 0 or 1.


@functools.cache
def _tail_fit(dtype: np.dtype) -> tuple[float, float, list[float]]:
    """A polynomial P for ``cdf(-a) = exp(-a² / 2) * t * P(t)``, where ``t = 1 / (a + _SHIFT)``.

    Returns the offset and scale that map t to [-1, 1], and the coefficients there, highest first.
    """
    # Beyond `reach` the exponential underflows.
    degree, reach = (22, 37.0) if dtype.itemsize == 8 else (8, 14.5)

    def exact(points: np.ndarray) -> np.ndarray:
        roots = (1 / points - _SHIFT) / math.sqrt(2)
        return np.array([math.erfc(z) * math.exp(z * z) / 2 for z in roots]) / points

    fit = np.polynomial.Chebyshev.interpolate(exact, degree, [1 / (reach + _SHIFT), 1 / _SHIFT])
    offset, scale = fit.mapparms()
    return float(offset), float(scale), np.polynomial.chebyshev.cheb2poly(fit.coef)[::-1].tolist()


def _density(xp: ModuleType, x: Array) -> Array:
    return xp.exp(x * x * -0.5) * _PEAK


class NormalCdf(Pointwise):
    reads, _large = ("x",), 1024

    @staticmethod
    def forward(xp: ModuleType, x: Array) -> Array:
        if isinstance(x, Symbol):
            return x.call("normal_cdf")
        offset, scale, coefficients = _tail_fit(x.dtype)
        t = 1 / (abs(x) + _SHIFT)
        u = t * scale + offset
        square = u * u  # Two short chains of products take less time than one long one.
        halves: list[Array | float] = [coefficients[0], coefficients[1]]
        for k, coefficient in enumerate(coefficients[2:]):
            halves[k % 2] = halves[k % 2] * square + coefficient
        tail = halves[0] + u * halves[1]  # The degree is even.
        return abs((x > 0) - tail * t * xp.exp(x * x * -0.5))

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array) -> Thunks:
        return (lambda: dy * _density(xp, x),)


def _tanh_gate(xp: ModuleType, x: Array) -> Array:
    """``(1 + tanh(u)) / 2``, which is ``sigmoid(2 u)``."""
    return inside(sigmoid, xp, 2 * TANH_SLOPE * x * (1 + TANH_CUBIC * x * x))


class gelu(Pointwise):
    """``x * Φ(x)``, where Φ is the normal distribution function ``(1 + erf(x / √2)) / 2``.

    Args:
        x: Any shape.
        approximate: Use ``(1 + tanh(√(2/π) (x + 0.044715 x³))) / 2`` for Φ, as GPT-2 does.

    Example:
        >>> round(float(rm.gelu(1.0)), 4)
        0.8413
    """

    reads, _large = ("x",), 1024

    def __new__(cls, x: ArrayLike, approximate: bool = False) -> Self:
        if not isinstance(approximate, bool | np.bool_):
            raise TypeError(f"gelu: approximate must be True or False, not {approximate!r}")
        return cls.apply(x, approximate=bool(approximate))

    @staticmethod
    def forward(xp: ModuleType, x: Array, approximate: bool) -> Array:
        gate = (_tanh_gate if approximate else NormalCdf.forward)(xp, bounded(xp, x, _FLAT))
        return xp.maximum(x, -_FLAT) * gate

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array, approximate: bool) -> Thunks:
        x = bounded(xp, x, _FLAT)
        if not approximate:
            return (lambda: dy * (inside(NormalCdf, xp, x) + x * _density(xp, x)),)
        gate = _tanh_gate(xp, x)
        slope = 2 * TANH_SLOPE * (1 + 3 * TANH_CUBIC * x * x)
        return (lambda: dy * (gate + x * gate * (1 - gate) * slope),)
