"""``np.fft``. The transforms' matrices are symmetric, so each gradient is a transform again."""

import functools
import operator
from collections.abc import Sequence
from types import ModuleType

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ..base.dtypes import real_of
from ..base.layout import Shape
from ..base.types import Array, Thunks
from ..core import Op
from ..core.dispatch import implements
from ..cuda import solvers
from .math.complex import conj
from .operands import along

Lengths = Sequence[int | None] | None
Axes = Sequence[int] | None

# The scaling that a transform in the other direction needs, to scale as this one does.
_REVERSED = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


def _call(xp: ModuleType, name: str, x: Array, **options: object) -> Array:
    return getattr(np.fft, name)(x, **options) if xp is np else solvers.fft(name, x, **options)


def _counts(xp: ModuleType, n: int, like: Array, axis: int) -> Array:
    """How often each term of a real signal's half spectrum stands in the whole one."""
    counts = xp.ones(n // 2 + 1, real_of(like.dtype))
    counts[1 : (n + 1) // 2] = 2
    return counts.reshape(-1, *(1,) * (-1 - axis))


class Fft(Op):
    """``fftn`` or ``ifftn``. Here and below, axes count from the end."""

    reads, allows_complex, _core_ndims = (), True, (1,)

    @staticmethod
    def forward(xp: ModuleType, x: Array, name: str, axes: Shape, norm: str) -> Array:
        return _call(xp, name, x, axes=axes, norm=norm)

    @staticmethod
    def gradients(
        xp: ModuleType, dy: Array, y: Array, x: Array, name: str, axes: Shape, norm: str
    ) -> Thunks:
        return (lambda: Fft.on(dy, name=name, axes=axes, norm=norm),)


class Rfft(Op):
    reads, _core_ndims = (), (1,)

    @staticmethod
    def forward(xp: ModuleType, x: Array, axis: int, norm: str) -> Array:
        return _call(xp, "rfft", x, axis=axis, norm=norm)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array, axis: int, norm: str) -> Thunks:
        n = x.shape[axis]
        half = conj(dy) / _counts(xp, n, dy, axis)
        return (lambda: Irfft.on(half, n=n, axis=axis, norm=_REVERSED[norm]),)


class Irfft(Op):
    reads, allows_complex, _core_ndims = (), True, (1,)

    @staticmethod
    def forward(xp: ModuleType, z: Array, n: int, axis: int, norm: str) -> Array:
        if xp is not np:  # NumPy ignores the imaginary parts that must be 0, but cuFFT does not.
            z = xp.where(_counts(xp, n, z, axis) == 1, z.real, z)
        return _call(xp, "irfft", z, n=n, axis=axis, norm=norm)

    @staticmethod
    def gradients(
        xp: ModuleType, dy: Array, y: Array, z: Array, n: int, axis: int, norm: str
    ) -> Thunks:
        half = Rfft.on(dy, axis=axis, norm=_REVERSED[norm])
        return (lambda: conj(half) * _counts(xp, n, dy, axis),)


def _norm(norm: str | None) -> str:
    if norm is not None and norm not in _REVERSED:
        raise ValueError(f'fft: norm is {norm!r}; use "backward", "ortho" or "forward"')
    return norm or "backward"


def _fitted(x: Array, n: int, axis: int) -> Array:
    """Cut or padded with zeros to n elements along an axis."""
    if n < 1:
        raise ValueError(f"fft: a transform of {n} points along axis {axis}; give at least 1")
    if n <= x.shape[axis]:
        return x if n == x.shape[axis] else x[along(x.ndim + axis, slice(n))]
    widths = [(0, 0)] * x.ndim
    widths[axis] = 0, n - x.shape[axis]
    return np.pad(x, widths)


def _plan(x: Array, s: Lengths, axes: Axes) -> list[tuple[int | None, int]]:
    """The length, if one is given, and the axis of each transform."""
    if axes is None:
        axes = range(-(x.ndim if s is None else len(s)), 0)
    if s is not None and len(s) != len(axes):
        raise ValueError(f"fft: s is {s} but axes is {axes}; give one length for each axis")
    axes = [normalize_axis_index(axis, x.ndim, "fft") - x.ndim for axis in axes]
    lengths = [*[-1] * len(axes), None][1:] if s is None else s
    return [
        (None if n is None else x.shape[axis] if n == -1 else operator.index(n), axis)
        for n, axis in zip(lengths, axes, strict=True)
    ]


def _complex(name: str, x: Array, plan: list[tuple[int | None, int]], norm: str | None) -> Array:
    axes = tuple(axis for _, axis in plan)
    if len(set(axes)) < len(axes):  # A repeated axis is transformed again, the last one first.
        return _complex(name, _complex(name, x, plan[1:], norm), plan[:1], norm)
    for n, axis in plan:
        x = _fitted(x, x.shape[axis] if n is None else n, axis)
    return Fft.apply(x, name=name, axes=axes, norm=_norm(norm)) if axes else x


def _fftn(name: str, a: Array, s: Lengths, axes: Axes, norm: str | None) -> Array:
    plan = _plan(a, s, axes)
    if name in ("fftn", "ifftn"):
        return _complex(name, a, plan, norm)
    n, axis = plan.pop()
    if name == "rfftn":
        a = _fitted(a, a.shape[axis] if n is None else n, axis)
        return _complex("fftn", Rfft.apply(a, axis=axis, norm=_norm(norm)), plan, norm)
    n = 2 * a.shape[axis] - 2 if n is None else n
    half = _fitted(_complex("ifftn", a, plan, norm), n // 2 + 1 if n > 0 else n, axis)
    return Irfft.apply(half, n=n, axis=axis, norm=_norm(norm))


def _enter(name: str) -> None:
    transform = functools.partial(_fftn, f"{name}n")

    @implements(getattr(np.fft, name))
    def one(a: Array, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
        return transform(a, [n if n is None else max(n, 0)], [axis], norm)

    @implements(getattr(np.fft, f"{name}2"))
    def two(a: Array, s: Lengths = None, axes: Axes = (-2, -1), norm: str | None = None) -> Array:
        return transform(a, s, axes, norm)

    @implements(getattr(np.fft, f"{name}n"))
    def many(a: Array, s: Lengths = None, axes: Axes = None, norm: str | None = None) -> Array:
        return transform(a, s, axes, norm)


for _name in ("fft", "ifft", "rfft", "irfft"):
    _enter(_name)


@implements(np.fft.hfft)
def hfft(a: Array, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    return _fftn("irfftn", conj(a), [n], [axis], _REVERSED[_norm(norm)])


@implements(np.fft.ihfft)
def ihfft(a: Array, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    return conj(_fftn("rfftn", a, [n], [axis], _REVERSED[_norm(norm)]))


def _shift(sign: int, x: Array, axes: int | Axes = None) -> Array:
    chosen = range(x.ndim) if axes is None else np.atleast_1d(axes).tolist()
    return np.roll(x, [sign * (x.shape[axis] // 2) for axis in chosen], chosen)


implements(np.fft.fftshift)(functools.partial(_shift, 1))
implements(np.fft.ifftshift)(functools.partial(_shift, -1))
