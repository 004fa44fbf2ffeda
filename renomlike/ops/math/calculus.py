"""Functions that are sampled on a grid: spacing, differences, integrals and interpolation."""

import math

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import ArrayLike

from ...base.types import Array, Axes
from ...core import Node, modes
from ...core.dispatch import implements, to_value
from ...cuda.gpuvalue import plain_type
from ..array.gather import take
from ..array.shape import axis_moved
from ..operands import along, beside, inexact, is_whole, operand
from .masks import is_mask, truth
from .positions import places_among
from .reduce import widened

_LATER, _EARLIER = slice(1, None), slice(None, -1)


@implements(np.linspace)
def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    *,
    axis: int = 0,
    device: str | None = None,
) -> Array | tuple[Array, Array]:
    first, last = np.broadcast_arrays(operand(start), operand(stop))
    share, step = np.linspace(0, 1, num, endpoint, retstep=True)
    share = share.reshape(num, *(1,) * first.ndim)
    points = np.moveaxis(first * (1 - share) + last * share, 0, axis)
    return (points, (last - first) * step) if retstep else points


@implements(np.logspace)
def logspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    base: ArrayLike = 10.0,
    *,
    axis: int = 0,
) -> Array:
    first, last, bases = np.broadcast_arrays(*map(operand, (start, stop, base)))
    return np.moveaxis(bases ** np.linspace(first, last, num, endpoint), 0, axis)


@implements(np.geomspace)
def geomspace(
    start: ArrayLike, stop: ArrayLike, num: int = 50, endpoint: bool = True, *, axis: int = 0
) -> Array:
    ratio = operand(stop) / operand(start)
    share = np.linspace(0, 1, num, endpoint).reshape(num, *(1,) * ratio.ndim)
    return np.moveaxis(operand(start) * ratio**share, 0, axis)


@implements(np.diff)
def diff(
    a: ArrayLike,
    n: int = 1,
    axis: int = -1,
    prepend: ArrayLike | None = None,
    append: ArrayLike | None = None,
) -> Array:
    a = operand(a)
    if n <= 0:
        return a if n == 0 else NotImplemented
    axis = normalize_axis_index(axis, a.ndim, "diff")
    if prepend is not None or append is not None:
        edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        parts = [operand(part) for part in (prepend, a, append) if part is not None]
        a = np.concatenate([p if p.ndim else np.broadcast_to(p, edge) for p in parts], axis)
    for _ in range(n):
        later, earlier = a[along(axis, _LATER)], a[along(axis, _EARLIER)]
        a = later ^ earlier if is_mask(a) else later - earlier
    return a


@implements(np.ediff1d)
def ediff1d(
    ary: ArrayLike, to_end: ArrayLike | None = None, to_begin: ArrayLike | None = None
) -> Array:
    if is_whole(flat := operand(ary).ravel()):  # NumPy refuses truth values and float ends.
        given = [operand(part) for part in (flat, to_end, to_begin) if part is not None]
        np.ediff1d(*[np.zeros(2, plain_type(part)) for part in given])
    parts = to_begin, diff(flat), to_end
    return np.concatenate([operand(part) for part in parts if part is not None], None)


@implements(np.trapezoid, *([vars(np)["trapz"]] if "trapz" in vars(np) else []))
def trapezoid(
    y: ArrayLike, x: ArrayLike | None = None, dx: ArrayLike = 1.0, axis: int = -1
) -> Array:
    heights = axis_moved(widened(operand(y)), axis, -1)
    if x is not None:
        places = operand(x)
        dx = diff(places if places.ndim == 1 else np.moveaxis(places, axis, -1))
    return np.sum(dx * (heights[..., _LATER] + heights[..., _EARLIER]), -1) / 2


def _first_slope(f: Array, steps: Array) -> Array:
    """At the first of two or three points, the slope of the line or the parabola through them."""
    chords = diff(f) / steps
    return chords if len(steps) == 1 else chords[..., :1] - diff(chords) * (steps[0] / steps.sum())


def _slopes(f: Array, spacing: Array, edge_order: int) -> Array:
    """Along the last axis, the slopes of the parabolas through each three neighbours."""
    n = f.shape[-1]
    if n <= edge_order or spacing.shape not in ((), (n,)):
        raise ValueError(
            f"gradient: an axis has {n} elements and a spacing of shape {spacing.shape}; give at "
            f"least {edge_order + 1} elements, and one distance or a coordinate for each"
        )
    steps = diff(spacing) if spacing.ndim else np.broadcast_to(spacing, n - 1)
    if spacing.ndim:
        chords = diff(f) / steps
        bends = diff(chords) / (steps[_LATER] + steps[_EARLIER])
        inside = chords[..., _EARLIER] + bends * steps[_EARLIER]
    else:  # The middle point has no say, even if it is NaN.
        inside = (f[..., 2:] - f[..., :-2]) / (2 * spacing)
    first = _first_slope(f[..., : edge_order + 1], steps[:edge_order])
    last = -_first_slope(f[..., : -edge_order - 2 : -1], steps[: -edge_order - 1 : -1])
    return np.concatenate([first, inside, last], -1)


@implements(np.gradient)
def gradient(
    f: ArrayLike, *varargs: ArrayLike, axis: Axes = None, edge_order: int = 1
) -> Array | tuple[Array, ...]:
    values = inexact(f)
    axes = range(values.ndim) if axis is None else normalize_axis_tuple(axis, values.ndim)
    spacings = list(map(inexact, varargs or [1.0]))
    spacings *= len(axes) if len(spacings) == 1 and spacings[0].ndim == 0 else 1
    if len(spacings) != len(axes) or edge_order not in (1, 2):
        raise ValueError(
            f"gradient: got {len(spacings)} spacings for {len(axes)} axes, and edge_order "
            f"{edge_order}; give one for each axis or one number for all, and an order of 1 or 2"
        )
    slopes = tuple(
        axis_moved(_slopes(axis_moved(values, each, -1), spacing, edge_order), -1, each)
        for each, spacing in zip(axes, spacings, strict=True)
    )
    return slopes[0] if len(slopes) == 1 else slopes


@implements(np.unwrap)
def unwrap(
    p: Array, discont: float | None = None, axis: int = -1, *, period: float = 2 * math.pi
) -> Array:
    axis = normalize_axis_index(axis, p.ndim, "unwrap")
    jumps = diff(p, axis=axis, prepend=p[along(axis, slice(1))])
    turns = np.sign(inexact(jumps)) * np.ceil(abs(jumps) / period - 0.5)
    small = truth(np.less, abs(jumps), period / 2 if discont is None else discont)
    return p - period * np.cumsum(np.where(small, 0, turns), axis)


@implements(np.interp)
def interp(
    x: ArrayLike,
    xp: ArrayLike,
    fp: ArrayLike,
    left: ArrayLike | None = None,
    right: ArrayLike | None = None,
    period: float | None = None,
) -> Array:
    at, knots, heights = (inexact(beside(each, x, xp, fp)) for each in (x, xp, fp))
    if knots.ndim != 1 or knots.shape != heights.shape or not knots.size or period == 0:
        raise ValueError(
            f"interp: xp is {knots.shape}, fp is {heights.shape} and period is {period}; give two "
            "vectors of equal length, and no period of 0"
        )
    if period is not None:
        period, left, right = abs(period), None, None
        ring = np.pad(np.argsort(to_value(knots % period)), 1, "wrap")
        shifts = period * np.pad(np.zeros(len(knots)), 1, constant_values=(-1, 1))
        at, knots, heights = at % period, (knots % period)[ring] + shifts, heights[ring]
    piece = places_among(knots[1:], at, "right")
    widths = diff(knots) if len(knots) > 1 else np.ones(1)
    rises = diff(heights) if len(knots) > 1 else np.zeros(1)
    slopes = rises / np.where(truth(np.equal, widths, 0), math.inf, widths)
    before, after = truth(np.less, at, knots[0]), truth(np.greater, at, knots[-1])
    slope = take(np.append(slopes, slopes[-1:]), piece)  # The last knot starts a piece too.
    # Plain places, such as times since 1970, may differ only in digits that float32 lacks.
    are_plain = not (isinstance(at, Node) or isinstance(knots, Node))
    with modes.using(precision=np.float64 if are_plain else modes.current.precision):
        run = np.where(before | after, 0, at - take(knots, piece))
    run = run.astype(slope.dtype) if are_plain else run
    # At a knot the next height has no say, even if it is missing.
    slope = np.where(truth(np.equal, run, 0) & ~truth(np.isfinite, slope), 0, slope)
    y = take(heights, piece) + slope * run
    y = np.where(before, heights[0] if left is None else operand(left), y)
    return np.where(after, heights[-1] if right is None else operand(right), y)
