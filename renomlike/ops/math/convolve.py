"""Convolution and correlation, in memory that grows only with the arrays' sizes."""

import functools
import math
import string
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

_UNROLLED = 11  # The most taps for which ``np.convolve`` has a loop of its own.


def flipped(x: Array) -> Array:
    return x[(slice(None, None, -1),) * x.ndim]


def middle(full: Array, shape: Sequence[int]) -> Array:
    """The part of a full convolution that mode "same" keeps."""
    spare = [(m - n) // 2 for m, n in zip(full.shape, shape, strict=True)]
    return full[tuple(slice(start, start + n) for start, n in zip(spare, shape, strict=True))]


def longer_first(a: Array, v: Array) -> tuple[Array, Array]:
    """Inputs for which `Slide` with ``full`` gives what it does for these."""
    return (flipped(v), flipped(a)) if a.size < v.size else (a, v)


def _padded(a: Array, v: Array) -> Array:
    index = tuple(slice(m - 1, m - 1 + n) for n, m in zip(a.shape, v.shape, strict=True))
    return Unslice.on(a, index=index, shape=tuple(part.start + part.stop for part in index))


def _windows(xp: ModuleType, a: Array, v: Array, full: bool) -> Array:
    """A view of each part of a that v lies on. With ``full`` there are zeros round a."""
    a = _padded(a, v) if full else xp.ascontiguousarray(a)
    places = [n - m + 1 for n, m in zip(a.shape, v.shape, strict=True)]
    return xp.lib.stride_tricks.as_strided(a, (*places, *v.shape), a.strides * 2)


def _direct(a: Array, v: Array, full: bool) -> Array:
    """`Slide` on the host, several times as quick as SciPy's direct sums."""
    a = np.ascontiguousarray(_padded(a, v) if full else a)
    windows, width = _windows(np, a, v, False), v.shape[-1]
    shape = windows.shape[: v.ndim]
    if width > _UNROLLED or v.size > width * math.prod(shape):
        taps = string.ascii_letters[: v.ndim]
        return np.einsum(f"...{taps},{taps}", windows, np.ascontiguousarray(v))
    y = np.zeros(shape, np.result_type(a, v))
    for tap in np.ndindex(v.shape[:-1]):  # A line of v goes along all the lines of a, end to end.
        lines = a[tuple(slice(k, k + n) for k, n in zip(tap, shape, strict=False))]
        sums = np.convolve(lines.ravel(), v[tap][::-1])[width - 1 :]
        with np.errstate(invalid="ignore"):
            y += sums.reshape(lines.shape)[..., : shape[-1]]
    return y


class Slide(Op):
    """``y[i] = sum(a[i : i + len(v)] * v)`` along all axes, wherever v fits in a.

    With ``full``, wherever they overlap. ``method`` is "direct", or on the host "fft".
    """

    reads, allows_complex = ("a", "v"), True

    @staticmethod
    def forward(xp: ModuleType, a: Array, v: Array, full: bool, method: str) -> Array:
        a, v = longer_first(a, v) if full else (a, v)
        if xp is np:
            mode: Literal["full", "valid"] = "full" if full else "valid"
            if method == "fft":
                return scipy_module("signal").convolve(a, flipped(v), mode, method)
            return np.convolve(a, v[::-1], mode) if a.ndim == 1 else _direct(a, v, full)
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
