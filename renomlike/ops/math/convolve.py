"""NumPy's convolution and correlation of vectors, in memory that grows only with their lengths."""

from types import ModuleType

import numpy as np
from numpy.typing import ArrayLike

from ...base.types import Array, Thunks
from ...core import Op
from ...core.dispatch import implements
from ..operands import is_complex, operand
from .arithmetic import Multiply
from .complex import conj
from .reduce import Sum


class Slide(Op):
    """``y[i] = sum(a[i : i + len(v)] * v)``, wherever v fits in a."""

    reads = ("a", "v")

    @staticmethod
    def forward(xp: ModuleType, a: Array, v: Array) -> Array:
        if xp is np:
            return np.correlate(a, v)
        # The products stay pending, so they are summed without being stored.
        windows = xp.lib.stride_tricks.as_strided(a, (len(a) - len(v) + 1, len(v)), a.strides * 2)
        return Sum._oper_gpu(Multiply._oper_gpu(windows, v), (1,), False)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, a: Array, v: Array) -> Thunks:
        def da() -> Array:
            short, long = sorted((dy, v), key=len)
            edge = xp.zeros(len(short) - 1, long.dtype)
            return Slide.on(xp.concatenate([edge, long, edge]), short[::-1])

        return da, (lambda: Slide.on(a, dy))


def _slide(a: Array, v: Array) -> Array:
    if is_complex(a):
        return _slide(a.real, v) + 1j * _slide(a.imag, v)
    return _slide(a, v.real) + 1j * _slide(a, v.imag) if is_complex(v) else Slide.apply(a, v)


@implements(np.convolve)
def convolve(a: ArrayLike, v: ArrayLike, mode: str = "full") -> Array:
    short, long = sorted((np.atleast_1d(operand(x)) for x in (a, v)), key=len)
    m = len(short)
    edges = {"full": (m - 1, m - 1), "same": (m // 2, (m - 1) // 2), "valid": (0, 0)}
    if mode not in edges or m == 0 or short.ndim + long.ndim != 2:
        return NotImplemented
    return _slide(np.pad(long, edges[mode]) if any(edges[mode]) else long, short[::-1])


@implements(np.correlate)
def correlate(a: ArrayLike, v: ArrayLike, mode: str = "valid") -> Array:
    signal, pattern = operand(a), conj(operand(v))
    if signal.ndim != 1 or pattern.ndim != 1:
        return NotImplemented
    if len(pattern) <= len(signal):
        return convolve(signal, pattern[::-1], mode)
    # NumPy swaps the two if v is longer, which moves the centre that "same" keeps.
    y = convolve(pattern, signal[::-1], mode)
    return y if y is NotImplemented else y[::-1]
