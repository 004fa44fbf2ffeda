"""The expression graph: arrays in memory, and the operations that make others from them.

An operation says, for a position in its result, where its operands are read. Operations and
layouts are compared by identity, and their makers hand out one object for equal arguments, so that
a graph is quick to look up in a cache. Each class lists in ``sized`` the attributes that hold
sizes, for `families`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from ..base import layout
from ..base.layout import Order, Shape
from . import indices
from .indices import ZERO, Index, Position
from .sizes import SMALL
from .trace import Formula

SHORT = SMALL
"""The longest reduction that is unrolled in its consumer: a 3 x 3 neighbourhood."""

Bound = tuple[Index, int]
"""The condition that an index lies in ``range`` of a number."""

Names = tuple[str, ...]


class Stored:
    """How an array lies in memory, from an address.

    Attributes:
        steps: The strides, in elements.
        start: Where the first element is, in elements.
        aligned: Whether the address is a multiple of 16 bytes.
        rows: If above 0, the memory holds this many such arrays, `pitch` bytes apart. They make one
            operand ``x``, whose parts a formula names ``x[0]``, ``x[1]`` and so on.
    """

    rows = pitch = 0
    sized: Names = "shape", "steps", "start", "pitch"

    def __init__(
        self, shape: Shape, dtype: np.dtype, steps: Shape, aligned: bool = True, start: int = 0
    ) -> None:
        self.shape, self.dtype, self.steps = shape, dtype, steps
        self.aligned, self.start = aligned, start


@functools.lru_cache(maxsize=16384)
def stored(shape: Shape, dtype: np.dtype, strides: Shape, aligned: bool) -> Stored:
    """The layout of an array with these strides in bytes."""
    return Stored(shape, dtype, tuple(stride // dtype.itemsize for stride in strides), aligned)


class Term(NamedTuple):
    """An array that is computed.

    Attributes:
        op: A `Move`, `Gather`, `Check`, `Spread`, `Place` or `Reduce`, or a `Formula` over
            operands that broadcast.
        operands: Positions of earlier terms.
        uses: How many consumers it has so far, in this graph or outside it.
    """

    op: Any
    operands: tuple[int, ...]
    shape: Shape
    dtype: np.dtype
    uses: int = 1


Graph = Sequence[Any]
"""Each value once, after its operands: a `Term`, a `Stored` array, or `NUMBER`."""

NUMBER = Stored((), np.dtype(np.float32), ())
"""A number that is given with each launch."""


def broadcast(position: Position, shape: Shape) -> Position:
    """Where an operand of this shape is read."""
    own = position[len(position) - len(shape) :]
    return tuple([ZERO if n == 1 else own[k] for k, n in enumerate(shape)]) if 1 in shape else own


class Move:
    """An operation whose every element is one of its operand's.

    Attributes:
        source: The operand's shape.
        shape: The result's.
        covers: Whether every element of the operand appears.
        is_part: Whether half of them do, at most.
        is_thin: Whether only a small share does.
    """

    source: Shape
    shape: Shape
    covers, is_part, is_thin = True, False, False
    sized: Names = "source", "shape"

    def locate(self, position: Position) -> Position:
        """Where the operand is read."""
        raise NotImplementedError

    def strided(self, steps: Shape) -> tuple[Shape, int] | None:
        """The strides and the offset of the result in the operand's memory, if it has any."""
        return None


class Affine(Move):
    """Slicing, transposing and broadcasting.

    Attributes:
        axes: For each axis of the operand: its start, its step, and the axis of the result that
            runs along it. The step is 0 if none does.
        lengths: How much of each of those axes it takes.
        is_inside: Whether it takes a thin layer far from the edges.
    """

    sized = *Move.sized, "axes", "lengths"

    def __init__(self, source: Shape, shape: Shape, axes: Sequence[tuple[int, int, int]]) -> None:
        self.source, self.shape = source, shape
        self.axes = tuple([(a, n, b) if n and shape[b] != 1 else (a, 0, 0) for a, n, b in axes])
        lengths = [shape[axis] if step else 1 for _, step, axis in self.axes]
        self.lengths = tuple(lengths)
        self.covers = self.lengths == source
        self.is_part = 2 * math.prod(lengths) <= math.prod(source)
        self.is_thin = self.is_part and SHORT * math.prod(shape) < math.prod(source)
        self.is_inside = any(
            abs(step) <= 1 and SHORT * n <= whole and SHORT <= start < whole - n - SHORT
            for (start, step, _), n, whole in zip(self.axes, lengths, source, strict=True)
        )

    def locate(self, position: Position) -> Position:
        return tuple(
            position[axis].scaled(step, start) if step else Index({}, start)
            for start, step, axis in self.axes
        )

    def strided(self, steps: Shape) -> tuple[Shape, int]:
        result, offset = [0] * len(self.shape), 0
        for (start, step, axis), stride in zip(self.axes, steps, strict=True):
            offset += start * stride
            if step:
                result[axis] = step * stride
        return tuple(result), offset

    def invert(self, position: Position) -> tuple[Position, list[Bound]]:
        """Where a position of the operand is in the result, and when it is there at all."""
        result, bounds = [ZERO] * len(self.shape), []
        for (start, step, axis), index in zip(self.axes, position, strict=True):
            sign, gap = -1 if step < 0 else 1, abs(step)
            index = index.scaled(sign, -sign * start)
            bounds.append((index, self.shape[axis] * gap if step else 1))
            if gap > 1:
                index = indices.wrapped(index, self.shape[axis] * gap)
                bounds.append((indices.digit(index, 1, gap), 1))
                index = indices.digit(index, gap, self.shape[axis])
            if step:
                result[axis] = index
        return tuple(result), [bound for bound in bounds if not bound[0].within(bound[1])]


def sliced(source: Shape, index: tuple) -> Affine:
    """``x[index]`` for a tuple of ints, slices, None and Ellipsis."""
    return _sliced(
        source, tuple([(p.start, p.stop, p.step) if type(p) is slice else p for p in index])
    )


@functools.lru_cache(maxsize=16384)
def _sliced(source: Shape, index: tuple) -> Affine:
    parts = [slice(*part) if type(part) is tuple else part for part in index]
    shape = layout.hollow(source)[tuple(parts)].shape  # NumPy finds what is wrong with it.
    rest = [slice(None)] * (len(source) - sum(p is not None and p is not ... for p in parts))
    at = parts.index(...) if ... in parts else len(parts)
    axes: list[tuple[int, int, int]] = []
    axis = 0
    for part in parts[:at] + rest + parts[at + 1 :]:
        if type(part) is slice:
            axes.append((*part.indices(source[len(axes)])[::2], axis))
        elif part is not None:
            axes.append((part % source[len(axes)], 0, 0))
        axis += part is None or type(part) is slice
    return Affine(source, shape, axes)


@functools.lru_cache(maxsize=4096)
def transposed(source: Shape, axes: Order) -> Affine:
    shape = tuple(source[axis] for axis in axes)
    return Affine(source, shape, [(0, 1, axis) for axis in layout.inverse(axes)])


@functools.lru_cache(maxsize=4096)
def repeated(source: Shape, shape: Shape) -> Affine:
    """``broadcast_to``."""
    first = len(shape) - len(source)
    return Affine(source, shape, [(0, int(n != 1), a) for a, n in enumerate(source, first)])


@functools.lru_cache(maxsize=16384)
def chained(first: Affine, second: Affine) -> Affine:
    """One move in place of two."""
    axes = []
    for start, step, axis in first.axes:
        offset, factor, last = second.axes[axis] if step else (0, 0, 0)
        axes.append((start + step * offset, step * factor, last))
    return Affine(first.source, second.shape, axes)


class Reshape(Move):
    """The same elements in row-major order.

    Attributes:
        groups: The fewest axes at a time, of the operand and of the result, with equal sizes.
    """

    def __init__(self, source: Shape, shape: Shape) -> None:
        self.source, self.shape = source, shape
        old, new = ([a for a, n in enumerate(s) if n != 1] for s in (source, shape))
        self.groups: tuple[tuple[Order, Order], ...] = ()
        while old and 0 not in source:
            i = j = 1
            while excess := _size(source, old[:i]) - _size(shape, new[:j]):
                i, j = i + (excess < 0), j + (excess > 0)
            self.groups += ((tuple(old[:i]), tuple(new[:j])),)
            old, new = old[i:], new[j:]

    def locate(self, position: Position) -> Position:
        result = (ZERO,) * len(self.source)
        for old, new in self.groups:
            flat = flatten(position, self.shape, new)
            if len(old) == 1:
                result = (*result[: old[0]], flat, *result[old[0] + 1 :])
            else:
                flat = indices.wrapped(flat, _size(self.source, old))
                result = indices.unravel(flat, self.source, old, result)
        return result

    def strided(self, steps: Shape) -> tuple[Shape, int] | None:
        result = [0] * len(self.shape)
        for old, new in self.groups:
            if any(
                steps[a] != steps[b] * self.source[b] for a, b in zip(old, old[1:], strict=False)
            ):
                return None
            for k, axis in enumerate(new):
                result[axis] = steps[old[-1]] * _size(self.shape, new[k + 1 :])
        return tuple(result), 0


regrouped = functools.lru_cache(maxsize=8192)(Reshape)


@functools.lru_cache(maxsize=8192)
def reshaped(source: Shape, shape: Shape) -> Reshape:
    """``x.reshape(shape)``. One length may be -1."""
    return regrouped(source, layout.hollow(source).reshape(shape).shape)


class Roll(Move):
    sized = *Move.sized, "shifts"

    def __init__(self, source: Shape, shifts: Shape) -> None:
        self.source = self.shape = source
        self.shifts = shifts

    def locate(self, position: Position) -> Position:
        return tuple(
            indices.digit(indices.wrapped(i.scaled(1, -shift % n), n), 1, n)
            if n and shift % n
            else i
            for i, n, shift in zip(position, self.shape, self.shifts, strict=True)
        )


rolled = functools.lru_cache(maxsize=4096)(Roll)


class Windows(Move):
    """``sliding_window_view``."""

    def __init__(self, source: Shape, axes: Shape, widths: Shape) -> None:
        lengths = list(source)
        for axis, width in zip(axes, widths, strict=True):
            lengths[axis] -= width - 1
        self.source, self.shape, self.axes = source, (*lengths, *widths), axes

    def locate(self, position: Position) -> Position:
        pairs = list(zip((*range(len(self.source)), *self.axes), position, strict=True))
        return tuple(
            indices.combine([(index, 1) for along, index in pairs if along == axis])
            for axis in range(len(self.source))
        )


windowed = functools.lru_cache(maxsize=4096)(Windows)


@dataclass(frozen=True, eq=False)
class Gather:
    """``take_along_axis(x, ids, axis)``. The third operand is where a bad id is reported."""

    axis: int


@dataclass(frozen=True, eq=False)
class Check:
    """Whole numbers as ids in ``range(size)``. A bad one is reported to the second operand."""

    size: int
    wraps: bool  # Whether negative ones count from the end.
    sized = ("size",)


@dataclass(frozen=True, eq=False)
class Spread:
    """Zeros, with each value at its id: a row-major position among axes in which it is alone."""

    axes: Shape


@dataclass(frozen=True, eq=False)
class Place:
    """Zeros, with each operand written or added where its `Affine` would read it from."""

    places: tuple[Affine, ...]
    adds: bool
    sized = ("places",)


Kind = Literal["sum", "product", "max", "min", "argmax"]


@dataclass(frozen=True, eq=False)
class Reduce:
    """A reduction over axes, which stay with length 1.

    ``"argmax"`` counts the positions along the axes in row-major order.
    """

    kind: Kind
    axes: Shape

    def length(self, shape: Shape) -> int:
        return _size(shape, self.axes)

    def is_long(self, shape: Shape) -> bool:
        """Whether it takes a loop, for an operand of this shape."""
        return _size(shape, self.axes) > SHORT


reduction = functools.cache(Reduce)


def is_long(graph: Graph, n: int) -> bool:
    """Whether a term is a reduction that takes a loop."""
    term = graph[n]
    if type(term) is not Term or type(term.op) is not Reduce:
        return False
    return term.op.is_long(graph[term.operands[0]].shape)


def _size(shape: Shape, axes: Sequence[int]) -> int:
    return math.prod(shape[axis] for axis in axes)


@functools.lru_cache(maxsize=4096)
def flatten(position: Position, shape: Shape, axes: Order) -> Index:
    """The number of a position among ``axes``, slowest first."""
    strides = layout.dense_strides(tuple(shape[a] for a in axes), layout.row_major(len(axes)))
    return indices.ravel(tuple(position[axis] for axis in axes), strides)


@functools.cache
def _traced(function: Callable[..., Any], count: int) -> Formula:
    return Formula.of(function, count)


def typed(terms: Sequence[Any]) -> Graph:
    """A graph from plain tuples, in which a function may stand for its `Formula`."""
    graph = [Term(*term) if type(term) is tuple else term for term in terms]
    return [
        term._replace(op=_traced(term.op, len(term.operands)))
        if type(term) is Term and callable(term.op)
        else term
        for term in graph
    ]


@functools.lru_cache(maxsize=8192)
def order_by(shape: Shape, steps: Shape) -> Order | None:
    """The order of the axes by stride; None if an axis is broadcast, and so has no place."""
    moving = sorted((a for a, n in enumerate(shape) if n > 1), key=lambda a: -abs(steps[a]))
    if moving and not steps[moving[-1]]:
        return None
    for usual in layout.row_major(len(shape)), layout.channels_last(len(shape)):
        if [axis for axis in usual if shape[axis] > 1] == moving:
            return usual
    return (*(axis for axis, n in enumerate(shape) if n <= 1), *moving)


def leaders(op: Any, shape: Shape, operands: Sequence[Any]) -> list[int]:
    """Which operands a result may take its memory order from. The first that has one decides."""
    if type(op) is Formula or callable(op):
        return [k for k, x in enumerate(operands) if type(x) is not float and x.shape == shape]
    sizes = [1 if type(x) is float else math.prod(x.shape) for x in operands]
    return [sizes.index(max(sizes))] if sizes and type(op) is not Gather else []


@functools.lru_cache(maxsize=8192)
def order_after(op: Any, ndim: int, order: Order | None) -> Order | None:
    """What an operation makes of its leader's order."""
    if order is not None and isinstance(op, Affine | Reshape):
        view = op.strided(layout.dense_strides(op.source, order))
        order = view and order_by(op.shape, view[0])
    elif order is not None and type(op) is Windows:  # Channels that come last stay so.
        at = max(map(order.index, op.axes), default=0) + 1
        order = (*order[:at], *range(len(order), ndim), *order[at:])
    return order if order and len(order) == ndim else None


def orders(graph: Graph) -> list[Order | None]:
    """For each term the memory order that its operands suggest, so that ops keep channels last."""
    found: list[Order | None] = []
    for term in graph:
        if type(term) is not Term:
            found.append(order_by(term.shape, term.steps))
            continue
        chosen = leaders(term.op, term.shape, [graph[j] for j in term.operands])
        order = next(filter(None, [found[term.operands[k]] for k in chosen]), None)
        found.append(order_after(term.op, len(term.shape), order))
    return found
