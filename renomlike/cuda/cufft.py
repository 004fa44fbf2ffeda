"""Fourier transforms of device values, on CuPy's binding of cuFFT.

cuFFT is given a dense array with the transformed axes last in memory. The kernel that writes that
also computes whatever was waiting, and the result keeps the layout.
"""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..base.dtypes import COMPLEX64, complex_of, real_of
from ..base.layout import Order, Shape
from ..expr import graph
from . import runtime
from .lowering import assembly, fusion
from .lowering.pending import Buffer, Form, Pending, form
from .types import Value

MOST_AXES = 3
_MOST_PLANS = 16  # Each may keep a work area as large as its array.
_FORWARD, _INVERSE = -1, 1


def _new_plan(lengths: Shape, source: Shape, result: Shape, kind: str, count: int) -> Any:
    binding = importlib.import_module("cupy.cuda.cufft")
    ends = [part for shape in (source, result) for part in (shape, 1, math.prod(shape))]
    code = getattr(binding, f"CUFFT_{kind}")
    return runtime.lasting(lambda: binding.PlanNd(lengths, *ends, code, count, "C", 0, None))


@runtime.per_device
def _plans() -> Callable[..., Any]:
    return functools.lru_cache(_MOST_PLANS)(_new_plan)


class _Job(NamedTuple):
    """A transform as cuFFT sees it.

    Attributes:
        axes: The last of the memory order.
        plan: The arguments of `_new_plan`.
        result: Its memory order is the input's too.
    """

    axes: Shape
    plan: tuple
    result: Form


@functools.lru_cache(maxsize=1024)
def _job(
    source: Shape, given: np.dtype, natural: Order, shape: Shape, dtype: np.dtype, axes: Shape
) -> _Job:
    """It takes the memory order that is nearest to the one that the values have."""
    axes = tuple(axis % len(shape) for axis in axes if max(source[axis], shape[axis]) > 1)
    fixed = () if given == dtype else axes[-1:]
    axes = (*(axis for axis in natural if axis in axes and axis not in fixed), *fixed)
    order = (*(axis for axis in natural if axis not in axes), *axes)
    real, whole = "RC" if complex_of(dtype) == COMPLEX64 else "DZ"
    kind = "2".join(whole if each.kind == "c" else real for each in (given, dtype))
    read, made = (tuple(each[axis] for axis in axes) for each in (source, shape))
    plan = max(read, made), read, made, kind, math.prod(shape) // math.prod(made)
    return _Job(axes, plan, form(shape, dtype, order, (), 0))


def _scaled(x: Value, factor: float) -> Value:
    return x if factor == 1 else fusion.defer(np.multiply, (x, factor), x.shape, x.dtype)


def counts(n: int, axis: int, like: Value, twice: float = 2.0) -> Value:
    """How often each term of a half spectrum stands in the whole one. The axis is negative."""
    shape, inner = (n // 2 + 1, *(1,) * (-1 - axis)), (slice(1, (n + 1) // 2),)
    if runtime.on_device(like):
        return assembly.place(shape, real_of(like.dtype), (1.0, twice), ((), inner))
    table = np.ones(shape, real_of(like.dtype))
    table[inner] = twice
    return table


def _real_at_edges(z: Any, count: Any) -> Any:
    return np.where(count == 1, z.real, z)


def _mean_with_conjugate(z: Any, mirrored: Any) -> Any:
    return 0.5 * (z + mirrored.conj())


@functools.lru_cache(maxsize=256)
def _mirroring(shape: Shape, n: int, axes: Shape) -> tuple[graph.Place, list[graph.Move]]:
    """How to put back the edges of a half spectrum; how to take them, and then to mirror them."""
    *others, last = axes
    shifts = tuple(int(axis in others) for axis in range(len(shape)))
    backwards = tuple(slice(None, None, -1 if shift else 1) for shift in shifts)
    ends = slice(1) if n % 2 else slice(None, None, n // 2)
    edges = graph.sliced(shape, (*[slice(None)] * last, ends))
    moves = [edges, graph.sliced(edges.shape, backwards), graph.rolled(edges.shape, shifts)]
    return graph.Place((graph.sliced(shape, ()), edges), False), moves


def _hermitian(z: Value, n: int, axes: Shape) -> Value:
    """The half spectrum without the parts that no real signal has.

    NumPy ignores them, but what cuFFT makes of them depends on the size.
    """
    if len(axes) == 1:  # Read only once, z need not be stored.
        operands = z, counts(n, axes[0] - z.ndim, z)
        return fusion.defer(_real_at_edges, operands, z.shape, z.dtype)
    (place, moves), views = _mirroring(z.shape, n, axes), [z]
    for how in moves:  # Not by `fusion.move`, which would store z for so thin a part.
        views.append(Pending(how, views[-1:], how.shape, z.dtype))
    edges = fusion.defer(_mean_with_conjugate, (views[1], views[-1]), views[1].shape, z.dtype)
    return fusion.defer(place, (z, edges), z.shape, z.dtype)


def _run(x: Value, shape: Shape, dtype: np.dtype, axes: Shape, direction: int, scale: float) -> Any:
    """Any transform. The types say which, and a real one halves the last of the axes."""
    if 0 in shape:
        return fusion.full(shape, 0, dtype)
    job = _job(x.shape, x.dtype, fusion.natural_order(x), shape, dtype, axes)
    if not job.axes:  # Along one point a transform changes nothing.
        return fusion.defer(np.multiply, (x, float(scale)), shape, dtype)
    if dtype.kind != "c":  # cuFFT overwrites this input, and `_hermitian` gives a new one.
        x, scale = _scaled(_hermitian(x, shape[job.axes[-1]], job.axes), scale), 1
    source, plan = fusion.dense(x, job.result.order), _plans()(*job.plan)
    if runtime.capturing():
        runtime.local.watch.keep(plan)
    result = Buffer(job.result)
    plan.fft(source, result.array, direction)
    return _scaled(result, scale)


def fft(x: Value, axes: Shape, inverse: bool, scale: float) -> Value:
    """``scale`` times the unscaled transform, over at most `MOST_AXES`."""
    z = fusion.cast(x, complex_of(x.dtype))
    return _run(z, z.shape, z.dtype, axes, _INVERSE if inverse else _FORWARD, scale)


def _with_length(shape: Shape, axis: int, n: int) -> Shape:
    return (*shape[:axis], n, *shape[axis:][1:])


def rfft(x: Value, axes: Shape, scale: float) -> Value:
    """`fft` of real values, with half of the last of the axes."""
    if (n := x.shape[axes[-1]]) == 1:
        return fft(x, axes, False, scale)
    shape = _with_length(x.shape, axes[-1], n // 2 + 1)
    return _run(x, shape, complex_of(x.dtype), axes, _FORWARD, scale)


def irfft(z: Value, n: int, axes: Shape, scale: float) -> Value:
    """The other way, to n points along the last of the axes."""
    z, dtype = fusion.cast(z, complex_of(z.dtype)), real_of(z.dtype)
    if n == 1:
        return fusion.cast(fft(z, axes, True, scale), dtype)
    shape = _with_length(z.shape, axes[-1], n)
    return _run(z, shape, dtype, axes, _INVERSE, scale)
