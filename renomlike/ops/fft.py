"""``np.fft``. The transforms' matrices are symmetric, so each gradient is a transform again."""

import functools
import math
import operator
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ..base.dtypes import FLOAT32, real_of
from ..base.layout import Shape
from ..base.types import Array, Thunks
from ..core.dispatch import implements
from ..cpu.fused import SMALL
from ..cpu.parts import in_parts
from ..cuda import cufft
from ..cuda.types import Value
from .array.shape import Composed
from .math.arithmetic import Multiply
from .math.complex import conj
from .operands import along

Lengths = Sequence[int | None] | None
Axes = Sequence[int] | None
Plan = list[tuple[int | None, int]]

# The scaling that a transform in the other direction needs, to scale as this one does.
_REVERSED = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


def _scale(norm: str, inverse: bool, shape: Shape, axes: Shape) -> float:
    size = math.prod([shape[axis] for axis in axes])
    return size**-0.5 if norm == "ortho" else 1 / size if (norm == "backward") == inverse else 1


def _on_host(name: str, x: Array, n: int, axis: int, norm: str) -> Array:
    function, is_unscaled = getattr(np.fft, name), _scale(norm, name[0] == "i", (n,), (0,)) == 1

    def transform(part: Array) -> Array:
        if not is_unscaled or real_of(part.dtype) != FLOAT32 or part.size < SMALL:
            return function(part, n, axis, norm)
        y = function(part, n, axis, _REVERSED[norm])  # Unscaled, NumPy goes by way of 64 bits.
        return np.multiply(y, n, y)

    return in_parts(transform, x, whole=(axis,), cost=8)


class _Transform(Composed):
    """Its axes count from the end."""

    _core_ndims = (1,)


class Fft(_Transform):
    """``fftn`` or ``ifftn``."""

    reads, allows_complex = (), True

    @staticmethod
    def forward(xp: ModuleType, x: Array, name: str, axes: Shape, norm: str) -> Array:
        for axis in reversed(axes):
            x = _on_host(name.removesuffix("n"), x, x.shape[axis], axis, norm)
        return x

    @staticmethod
    def gradients(
        xp: ModuleType, dy: Array, y: Array, x: Array, name: str, axes: Shape, norm: str
    ) -> Thunks:
        return (lambda: Fft.on(dy, name=name, axes=axes, norm=norm),)

    @classmethod
    def _oper_gpu(cls, x: Value, name: str, axes: Shape, norm: str) -> Value:
        inverse = name == "ifftn"
        return cufft.fft(x, axes, inverse, _scale(norm, inverse, x.shape, axes))


class Rfft(_Transform):
    """``rfftn``."""

    reads = ()

    @staticmethod
    def forward(xp: ModuleType, x: Array, axes: Shape, norm: Any) -> Array:
        half = _on_host("rfft", x, x.shape[axes[-1]], axes[-1], norm)
        return Fft.forward(np, half, "fftn", axes[:-1], norm)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array, axes: Shape, norm: str) -> Thunks:
        n = x.shape[axes[-1]]
        half = Multiply.on(conj(dy), cufft.counts(n, axes[-1], dy, 0.5))
        return (lambda: Irfft.on(half, n=n, axes=axes, norm=_REVERSED[norm]),)

    @classmethod
    def _oper_gpu(cls, x: Value, axes: Shape, norm: str) -> Value:
        return cufft.rfft(x, axes, _scale(norm, False, x.shape, axes))


class Irfft(_Transform):
    """``irfftn``, to n points along the last of the axes."""

    reads, allows_complex = (), True

    @staticmethod
    def forward(xp: ModuleType, z: Array, n: int, axes: Shape, norm: Any) -> Array:
        return _on_host("irfft", Fft.forward(np, z, "ifftn", axes[:-1], norm), n, axes[-1], norm)

    @staticmethod
    def gradients(
        xp: ModuleType, dy: Array, y: Array, z: Array, n: int, axes: Shape, norm: str
    ) -> Thunks:
        half = Rfft.on(dy, axes=axes, norm=_REVERSED[norm])
        return (lambda: Multiply.on(conj(half), cufft.counts(n, axes[-1], dy)),)

    @classmethod
    def _oper_gpu(cls, z: Value, n: int, axes: Shape, norm: str) -> Value:
        scale = _scale(norm, True, z.shape, axes[:-1]) * _scale(norm, True, (n,), (0,))
        return cufft.irfft(z, n, axes, scale)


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


def _plan(x: Array, s: Lengths, axes: Axes) -> Plan:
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


def _joint(plan: Plan) -> Plan:
    """The last transforms of a plan, as far as one op can take them. NumPy starts with the last."""
    joint = plan[-cufft.MOST_AXES :]
    while len({axis for _, axis in joint}) < len(joint):  # A repeated axis is transformed again.
        joint = joint[1:]
    return joint


def _sized(x: Array, plan: Plan) -> tuple[Array, Shape]:
    """The array with the lengths of a plan, and that plan's axes."""
    for n, axis in plan:
        x = _fitted(x, x.shape[axis] if n is None else n, axis)
    return x, tuple(axis for _, axis in plan)


def _complex(name: str, x: Array, plan: Plan, norm: str) -> Array:
    while plan:
        x, axes = _sized(x, _joint(plan))
        x, plan = Fft.apply(x, name=name, axes=axes, norm=norm), plan[: -len(axes)]
    return x


def _fftn(name: str, a: Array, s: Lengths, axes: Axes, norm: str | None) -> Array:
    plan, norm = _plan(a, s, axes), _norm(norm)
    if name in ("fftn", "ifftn"):
        return _complex(name, a, plan, norm)
    (n, axis), joint = plan[-1], _joint(plan)
    others = plan[: -len(joint)]
    if name == "rfftn":
        a, axes = _sized(a, joint)
        return _complex("fftn", Rfft.apply(a, axes=axes, norm=norm), others, norm)
    n = 2 * a.shape[axis] - 2 if n is None else n
    joint[-1] = n // 2 + 1 if n > 0 else n, axis
    half, axes = _sized(_complex("ifftn", a, others, norm), joint)
    return Irfft.apply(half, n=n, axes=axes, norm=norm)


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
