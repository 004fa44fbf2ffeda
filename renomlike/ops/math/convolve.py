"""Convolution and correlation, in memory that grows only with the arrays' sizes."""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from ...base.dtypes import real_of
from ...base.types import Array, Thunks
from ...core import Op
from ...core.dispatch import implements
from ..array.index import Unslice
from ..external import scipy_module
from ..operands import operand
from .arithmetic import Multiply, Where
from .complex import conj
from .reduce import Sum


def flipped(x: Array) -> Array:
    return x[(slice(None, None, -1),) * x.ndim]


def middle(full: Array, shape: Sequence[int]) -> Array:
    """The part of a full convolution that mode "same" keeps."""
    spare = [(m - n) // 2 for m, n in zip(full.shape, shape, strict=True)]
    return full[tuple(slice(start, start + n) for start, n in zip(spare, shape, strict=True))]


def longer_first(a: Array, v: Array) -> tuple[Array, Array]:
    """Inputs for which `Slide` with ``full`` gives what it does for these."""
    return (flipped(v), flipped(a)) if a.size < v.size else (a, v)


def _windows(xp: ModuleType, a: Array, v: Array, full: bool) -> Array:
    """A view of each part of a that v lies on. With ``full`` there are zeros round a."""
    if full:
        index = tuple(slice(m - 1, m - 1 + n) for n, m in zip(a.shape, v.shape, strict=True))
        a = Unslice.on(a, index=index, shape=tuple(part.start + part.stop for part in index))
    else:
        a = xp.ascontiguousarray(a)
    places = [n - m + 1 for n, m in zip(a.shape, v.shape, strict=True)]
    return xp.lib.stride_tricks.as_strided(a, (*places, *v.shape), a.strides * 2)


class Slide(Op):
    """``y[i] = sum(a[i : i + len(v)] * v)`` along all axes, wherever v fits in a.

    With ``full``, wherever they overlap. ``method`` is SciPy's, for the host.
    """

    reads, allows_complex = ("a", "v"), True

    @staticmethod
    def forward(xp: ModuleType, a: Array, v: Array, full: bool, method: str) -> Array:
        if xp is np:
            mode: Literal["full", "valid"] = "full" if full else "valid"
            if a.ndim == 1 and method == "direct":
                return np.convolve(a, v[::-1], mode)
            pair = [*map(np.ascontiguousarray, (a, flipped(v)))]
            pair.sort(key=np.size, reverse=True)  # SciPy goes through all of the second each time.
            signal = scipy_module("signal")
            if a.ndim == 2 and method == "direct":  # Five times as quick.
                return signal.convolve2d(*pair, mode)
            return signal.convolve(*pair, mode, method)
        a, v = longer_first(a, v) if full else (a, v)
        # The products stay pending, so they are summed without being stored.
        products = Multiply._oper_gpu(_windows(xp, a, v, full), v)
        if full and a.ndim == 1:  # Unlike SciPy, NumPy multiplies no NaN by those zeros.
            inside = _windows(xp, xp.ones(a.shape, real_of(a.dtype)), v, full)
            products = Where._oper_gpu(inside, products, 0.0)
        return Sum._oper_gpu(products, tuple(range(a.ndim, 2 * a.ndim)), False)

    @staticmethod
    def gradients(
        xp: ModuleType, dy: Array, y: Array, a: Array, v: Array, full: bool, method: str
    ) -> Thunks:
        slide = functools.partial(Slide.on, full=False, method=method)
        return (
            lambda: slide(dy, flipped(v), full=not full),
            lambda: flipped(slide(dy, a)) if full else slide(a, dy),
        )


@implements(np.convolve)
def convolve(a: ArrayLike, v: ArrayLike, mode: str = "full") -> Array:
    short, long = sorted((np.atleast_1d(operand(x)) for x in (a, v)), key=len)
    if mode not in ("full", "same", "valid") or not len(short) or short.ndim + long.ndim != 2:
        return NotImplemented
    y = Slide.apply(long, short[::-1], full=mode != "valid", method="direct")
    return middle(y, long.shape) if mode == "same" else y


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
