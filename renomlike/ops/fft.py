"""``np.fft``. The transforms' matrices are symmetric, so each gradient is a transform again."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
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
Stage = tuple[Callable[..., Array], Plan]

# The scaling that a transform in the other direction needs, to scale as this one does.
_REVERSED = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


@functools.lru_cache(maxsize=1024)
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


def _plan(shape: Shape, s: Lengths, axes: Axes) -> Plan:
    """The length, if one is given, and the axis of each transform."""
    if axes is None:
        axes = range(-(len(shape) if s is None else len(s)), 0)
    if s is not None and len(s) != len(axes):
        raise ValueError(f"fft: s is {s} but axes is {axes}; give one length for each axis")
    axes = [normalize_axis_index(axis, len(shape), "fft") - len(shape) for axis in axes]
    lengths = [*[-1] * len(axes), None][1:] if s is None else s
    return [
        (None if n is None else shape[axis] if n == -1 else n, axis)
        for n, axis in zip(lengths, axes, strict=True)
    ]


def _joint(plan: Plan) -> Plan:
    """The last transforms of a plan, as far as one op can take them. NumPy starts with the last."""
    joint = plan[-cufft.MOST_AXES :]
    while len({axis for _, axis in joint}) < len(joint):  # A repeated axis is transformed again.
        joint = joint[1:]
    return joint


def _complex(name: str, plan: Plan) -> Iterator[Stage]:
    while plan:
        joint = _joint(plan)
        yield functools.partial(Fft.apply, name=name), joint
        plan = plan[: -len(joint)]


@functools.lru_cache(maxsize=1024)
def _stages(name: str, shape: Shape, s: Lengths, axes: Axes) -> list[tuple[Callable, Plan, Shape]]:
    """The ops of a transform in turn, each with its input's lengths and its axes."""
    plan = _plan(shape, s, axes)
    if name in ("fftn", "ifftn"):
        stages = [*_complex(name, plan)]
    elif name == "rfftn":
        joint = _joint(plan)
        stages = [(Rfft.apply, joint), *_complex("fftn", plan[: -len(joint)])]
    else:
        (n, axis), joint = plan[-1], _joint(plan)
        n = 2 * shape[axis] - 2 if n is None else n
        joint[-1] = n // 2 + 1 if n > 0 else n, axis
        last = functools.partial(Irfft.apply, n=n), joint
        stages = [*_complex("ifftn", plan[: -len(joint)]), last]
    return [(op, own, tuple(axis for _, axis in own)) for op, own in stages]


def _whole(numbers: Lengths) -> Any:
    return (
        None if numbers is None else tuple([n if n is None else operator.index(n) for n in numbers])
    )


def _fftn(name: str, a: Array, s: Lengths, axes: Axes, norm: str | None) -> Array:
    norm = _norm(norm)
    for op, plan, own in _stages(name, a.shape, _whole(s), _whole(axes)):
        for n, axis in plan:
            a = _fitted(a, a.shape[axis] if n is None else n, axis)
        a = op(a, axes=own, norm=norm)
    return a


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
