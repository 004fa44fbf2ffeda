"""Complex numbers: their parts, and the functions that are not holomorphic.

The convention is JAX's. The gradient of a real f at z = x + iy is df/dx - i df/dy, so the formula
for a holomorphic function is the real one, and a real input takes the real part of what it gets.
"""

import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ...base.dtypes import complex_of, real_of
from ...base.types import Array, Thunks
from ...core import Node, Op
from ...core.dispatch import DIFFERENTIABLE, implements
from ...cuda.gpuvalue import plain_type
from ..operands import is_complex, operand
from ..pointwise import Pointwise
from . import elementwise, rounding, statistics, trigonometry  # noqa: F401  They come first.
from .masks import truth


def conj(x: Array) -> Array:
    """The conjugate of a Node or a raw value, at no cost if it is real."""
    return Conjugate.on(x) if x.dtype.kind == "c" else x


class Real(Pointwise):
    reads, allows_complex = (), True

    @staticmethod
    def forward(xp: ModuleType, z: Array) -> Array:
        return +z.real

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, z: Array) -> Thunks:
        return (lambda: dy,)


class Imag(Pointwise):
    reads, allows_complex = (), True

    @staticmethod
    def forward(xp: ModuleType, z: Array) -> Array:
        return +z.imag

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, z: Array) -> Thunks:
        return (lambda: dy * -1j,)


class Conjugate(Pointwise):
    reads, allows_complex = (), True

    @staticmethod
    def forward(xp: ModuleType, z: Array) -> Array:
        return z.conj()

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, z: Array) -> Thunks:
        return (lambda: dy.conj(),)


class Complex(Op):
    """From its two parts. In ``a + 1j * b`` an infinite b would make the real part NaN."""

    reads, _core_ndims = (), (0, 0)

    @staticmethod
    def forward(xp: ModuleType, a: Array, b: Array) -> Array:
        z = xp.empty(np.broadcast_shapes(a.shape, b.shape), complex_of(a.dtype))
        z.real[...], z.imag[...] = a, b
        return z

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, a: Array, b: Array) -> Thunks:
        return (lambda: dy.real), (lambda: -dy.imag)


implements(np.real)(lambda val: Real.apply(val) if is_complex(val) else val)
implements(np.conjugate)(lambda x: Conjugate.apply(x) if is_complex(x) else +x)


@implements(np.imag)
def imag(val: Node) -> Array:
    return Imag.apply(val) if is_complex(val) else np.zeros(val.shape, plain_type(val))


@implements(np.angle)
def angle(z: Node, deg: bool = False) -> Array:
    radians = np.arctan2(z.imag, z.real)
    return radians * (180 / math.pi) if deg else radians


@implements(np.real_if_close)
def real_if_close(a: Node, tol: float = 100) -> Array:
    return a if is_complex(np.real_if_close(a.as_ndarray(), tol)) else a.real


@implements(np.ndarray.view)
def view(x: Node, dtype: DTypeLike | None = None, type: object = None) -> Array:
    """Pairs of floats along the last axis as complex numbers, or the reverse."""
    if dtype is None or type is not None or not x.ndim:
        return NotImplemented
    if is_complex(x) and dtype == real_of(x.dtype):
        return np.stack([x.real, x.imag], -1).reshape(*x.shape[:-1], 2 * x.shape[-1])
    if np.dtype(dtype).kind == "c" and real_of(np.dtype(dtype)) == x.dtype and x.shape[-1] % 2 == 0:
        return Complex.apply(x[..., ::2], x[..., 1::2])
    return NotImplemented


def _if_complex(function: Callable, ours: Callable[..., Any]) -> None:
    """Let ``ours`` take the calls of a function whose first argument is complex."""
    if_real = DIFFERENTIABLE[function]

    @implements(function)
    @functools.wraps(if_real, assigned=())
    def either(*args: object, **kwargs: object) -> Any:
        first = args[0] if args else kwargs.get("a", kwargs.get("x"))
        return (ours if is_complex(first) else if_real)(*args, **kwargs)


def _by_parts(function: Callable[..., Array]) -> Callable[..., Array]:
    def ours(z: Node, *args: object, **kwargs: object) -> Array:
        return Complex.apply(*[function(part, *args, **kwargs) for part in (z.real, z.imag)])

    return ours


def _sign(z: Node) -> Array:
    zero = truth(np.equal, z, 0)
    return np.where(zero, 0, z / np.where(zero, 1, abs(z)))


def _mirrored(z: Array) -> Array:
    """The parts exchanged. A product with 1j would lose the sign of a zero, on a branch cut too."""
    return Complex.apply(z.imag, z.real)


def _var(a: Node, *args: Any, mean: ArrayLike | None = None, **kwargs: Any) -> Array:
    def of(part: Callable[..., Array]) -> Array:
        centre = None if mean is None else part(mean)
        return statistics.var(operand(part(a)), *args, mean=centre, **kwargs)

    return of(np.real) + of(np.imag)


def _enter_emath(name: str, outside: Callable[[Array], Array]) -> None:
    """``np.emath``'s function, which turns complex if an element is outside the real domain."""
    function = getattr(np, name)

    @implements(getattr(np.emath, name))
    def ours(x: ArrayLike, *more: ArrayLike) -> Array:
        z = operand(x)
        return function(z + 0j if not is_complex(z) and outside(z).any() else z, *more)


for _name in ("sqrt", "log", "log2", "log10", "power"):
    _enter_emath(_name, lambda x: x < 0)
for _name in ("arcsin", "arccos", "arctanh"):
    _enter_emath(_name, lambda x: abs(x) > 1)
implements(np.emath.logn)(lambda n, x: np.emath.log(operand(x)) / np.emath.log(operand(n)))

_if_complex(np.absolute, lambda z: np.hypot(z.real, z.imag))
_if_complex(np.sign, _sign)
_if_complex(np.arcsinh, lambda z: _mirrored(np.arcsin(_mirrored(z))))
_if_complex(np.var, _var)
_if_complex(np.std, lambda *args, **kwargs: elementwise.Length.apply(_var(*args, **kwargs)))
for _function in (np.rint, np.round, np.around, np.nan_to_num):
    _if_complex(_function, _by_parts(_function))
