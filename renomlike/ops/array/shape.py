"""Ops that move elements or change their type, but not their values."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import ArrayLike, DTypeLike

from ...base import layout
from ...base.dtypes import bfloat16, is_float
from ...base.layout import Shape
from ...base.types import Array, Sizes, Thunks, unsaved
from ...core import Node, Op, Variable, modes
from ...core.dispatch import implements
from ...core.grads import Grads
from ...core.inputs import common_dtype
from ...core.record import Piece
from ...cpu import copies, halves
from ...cuda import arrays, runtime
from ...cuda.lowering import assembly, fusion
from ...cuda.runtime import cupy
from ...expr import graph
from ..math.masks import Mask
from ..operands import along, operand, shape_of

_MOST_UNDONE = 8  # Rearrangements in a row that a piece passes. Each nests a call.


def _cached(function: Callable[..., graph.Move]) -> Any:
    return staticmethod(functools.lru_cache(maxsize=4096)(function))


def as_shape(shape: Sizes) -> Shape:
    lengths = (shape,) if isinstance(shape, (int, np.integer)) else shape
    return tuple(map(operator.index, lengths))


class Composed(Op):
    """An op whose gradient formulas only index and call other ops, and so take pending values."""

    _lazy = True

    def _backward_gpu(self, context: Grads, dy: Array, **kwargs: object) -> None:
        self._send(context, self.gradients(cupy, dy, *self._saved(), **self._record.options))


class Rearranging(Composed):
    """An op whose gradients read no values."""

    allows_complex = True

    def __init_subclass__(cls) -> None:
        cls.reads = ()
        super().__init_subclass__()


class Move(Rearranging):
    """An op that only picks or rearranges the elements of its input."""

    dtypes, views = "any", True
    _from_variable = False
    _shortcut: tuple[Array, Any] | None = None  # A lone piece's values, and what the input gets.

    def _passed_on(self, piece: Piece) -> Any:
        """The input's gradient from this piece alone, or None if a whole array is as quick."""

    def _take_piece(self, context: Grads, piece: Piece) -> None:
        """A lone piece stands for this node's gradient, if nobody can ask for that."""
        is_lone = context._expected.get(id(self)) == 1 and self._origin and self._origin() is None
        if is_lone and self._record.inputs and (dx := self._passed_on(piece)) is not None:
            self._shortcut, context._sums[id(self)] = (piece.values, dx), piece.values
        else:
            super()._take_piece(context, piece)

    def _send(self, context: Grads, gradients: Sequence[Any]) -> None:
        if self._shortcut is not None:
            (values, dx), self._shortcut = self._shortcut, None
            gradients = [dx] if context._sums.get(id(self)) is values else gradients
        Op._send(self, context, gradients)

    def copy_from(self, other: ArrayLike) -> None:
        super().copy_from(other)
        if self._from_variable:
            modes.complain(
                "copy_from: this is a copy of part of a Variable, which does not change with it; "
                "write w.copy_from(rm.index_set(w, index, values))"
            )

    def _amend(self, first: object, extra: object) -> Node:
        if self._record.inputs:
            return self
        if type(first) is Variable or (isinstance(first, Move) and first._from_variable):
            self._from_variable = True
        if type(first) is Mask:
            self = Mask._adopt(self._value_at_hand())  # type: ignore[assignment]
        if type(first) is Variable and first._constant:  # A frozen w.T takes no gradient either.
            self._constant = True
        # A model's output is real on the host, for other libraries to read. So are its parts.
        if runtime.active and isinstance(first, Op) and not first._is_placeholder:
            at_work = modes.current.in_model or runtime.local.watch is not None
            return self if at_work else self._real_on_host()
        return self


class Permute(Move):
    """A `Move` that takes each element once, so that its gradient is the opposite move."""

    _opposite: ClassVar[Callable[..., graph.Move]]  # From the shapes of x and y, and the options.

    def _backward_gpu(self, context: Grads, dy: Array, **kwargs: object) -> None:
        (y, x), options = self._record.saved, self._record.options
        how = self._opposite(x.shape, y.shape, *options.values())
        self._send(context, (lambda: fusion.move(dy, how),))

    def _passed_on(self, piece: Piece) -> Piece | None:
        """So a loop over ``x.T[t]`` fills one array, as one over ``x[t]`` does."""
        depth = getattr(piece.join, "depth", 0) + 1
        if graph.SHORT * piece.values.size >= self.size or depth > _MOST_UNDONE:
            return None
        options = tuple(self._record.options.items())
        return piece._replace(join=_Undone(type(self), options, self.shape, piece.join, depth))


@dataclass(frozen=True)
class _Undone:
    """A `Piece`'s ``join`` in the shape of a `Permute`'s result, and then that op's gradient."""

    op: type[Permute]
    options: tuple
    shape: Shape
    join: Callable
    depth: int

    def __call__(self, values: Sequence[Array], places: Sequence[Any], shape: Shape) -> Array:
        dy = self.join(values, places, self.shape)
        return self.op.gradients(np, dy, None, unsaved(shape, dy.dtype), **dict(self.options))[0]()


class Join(Rearranging):
    """An op that puts its inputs' elements into one array. 16-bit inputs stay so."""

    @classmethod
    def _dtype_for(cls, inputs: tuple, on_gpu: bool) -> np.dtype:
        return common_dtype(inputs) if on_gpu else super()._dtype_for(inputs, on_gpu)

    def _backward_gpu(self, context: Grads, dy: Any, **kwargs: object) -> None:
        if len(self._record.inputs) > graph.SHORT and fusion.is_waiting(dy):
            dy = fusion.settle(dy)  # Or each part would be another expression, with its own plan.
        super()._backward_gpu(context, dy)


class Reshape(Permute):
    _opposite = staticmethod(lambda x, y, shape: graph.reshaped(y, x))

    @staticmethod
    def forward(xp: ModuleType, x: Array, shape: Shape) -> Array:
        try:
            return copies.reshape(x, shape)
        except ValueError:
            raise ValueError(
                f"reshape: cannot turn {x.shape} into {shape}; the new shape must hold {x.size} "
                "elements, with at most one length given as -1"
            ) from None

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array, shape: Shape) -> Thunks:
        return (lambda: Reshape.on(dy, shape=x.shape),)

    @classmethod
    def _oper_gpu(cls, x: Array, shape: Shape) -> Array:
        try:
            return fusion.move(x, graph.reshaped(x.shape, shape))
        except ValueError:
            return cls.forward(np, layout.hollow(x.shape), shape)  # For its message.


class Transpose(Permute):
    _opposite = _cached(lambda x, y, axes: graph.transposed(y, layout.inverse(axes)))

    @staticmethod
    def forward(xp: ModuleType, x: Array, axes: Shape) -> Array:
        return x.transpose(axes)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array, axes: Shape) -> Thunks:
        return (lambda: dy.transpose(layout.inverse(axes)),)

    @classmethod
    def _oper_gpu(cls, x: Array, axes: Shape) -> Array:
        return fusion.move(x, graph.transposed(x.shape, axes))


class Roll(Permute):
    """``np.roll`` with a shift for each axis."""

    views = False
    _opposite = _cached(lambda x, y, shifts: graph.rolled(y, tuple(-n for n in shifts)))

    @staticmethod
    def forward(xp: ModuleType, x: Array, shifts: Shape) -> Array:
        return copies.roll(x, shifts)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array, shifts: Shape) -> Thunks:
        return (lambda: Roll.on(dy, shifts=tuple([-shift for shift in shifts])),)

    @classmethod
    def _oper_gpu(cls, x: Array, shifts: Shape) -> Array:
        return fusion.move(x, graph.rolled(x.shape, shifts))


class BroadcastTo(Rearranging):
    dtypes, views = "any", True

    @staticmethod
    def validate(x: Array, shape: Shape) -> None:
        if arrays.broadcast_axes(x.shape, shape) is None:
            raise ValueError(
                f"broadcast_to: {x.shape} does not broadcast to {shape}; only axes of length 1 "
                "can be repeated"
            )

    @staticmethod
    def forward(xp: ModuleType, x: Array, shape: Shape) -> Array:
        return xp.broadcast_to(x, shape)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array, shape: Shape) -> Thunks:
        return (lambda: dy,)

    @classmethod
    def _oper_gpu(cls, x: Array, shape: Shape) -> Array:
        return fusion.move(x, graph.repeated(x.shape, shape))


class Cast(Rearranging):
    dtypes = "any"

    @staticmethod
    def forward(xp: ModuleType, x: Array, dtype: np.dtype) -> Array:
        return halves.cast(x, dtype) if xp is np else x.astype(dtype)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array, dtype: np.dtype) -> Thunks:
        return (lambda: dy,)

    @classmethod
    def _oper_gpu(cls, x: Array, dtype: np.dtype) -> Array:
        if x.dtype != dtype:
            return fusion.cast(x, dtype)
        return fusion.defer(fusion.COPY, (x,), x.shape, dtype)


class Concatenate(Join):
    _needs_all = True

    @staticmethod
    def validate(*parts: Array, axis: int) -> None:
        if len({(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
            raise ValueError(
                f"concatenate: the shapes {[part.shape for part in parts]} must agree on every "
                f"axis but {axis}; reshape them or choose another axis"
            )

    @staticmethod
    def forward(xp: ModuleType, *parts: Array, axis: int) -> Array:
        return copies.concatenate(parts, axis)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, *parts: Array, axis: int) -> Thunks:
        return [lambda place=place: dy[place] for place in _places(parts, axis)]

    @classmethod
    def _oper_gpu(cls, *parts: Array, axis: int) -> Array:
        first, places = parts[0], _places(parts, axis)
        shape = (*first.shape[:axis], places[-1][-1].stop, *first.shape[axis + 1 :])
        return assembly.place(shape, first.dtype, parts, places)


def _places(parts: Sequence[Array], axis: int) -> list[tuple]:
    edges = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    return [along(axis, slice(*ends)) for ends in itertools.pairwise(edges)]


class Stack(Join):
    _needs_all = True

    @staticmethod
    def validate(*parts: Array, axis: int) -> None:
        if len({part.shape for part in parts}) > 1:
            shapes = [part.shape for part in parts]
            raise ValueError(f"stack: the shapes {shapes} differ; use concatenate, or pad them")

    @staticmethod
    def forward(xp: ModuleType, *parts: Array, axis: int) -> Array:
        return copies.stack(parts, axis)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, *parts: Array, axis: int) -> Thunks:
        return [lambda i=i: dy[along(axis, i)] for i in range(len(parts))]

    @classmethod
    def _oper_gpu(cls, *parts: Array, axis: int) -> Array:
        first, places = parts[0], [along(axis, i) for i in range(len(parts))]
        shape = (*first.shape[:axis], len(parts), *first.shape[axis:])
        return assembly.place(shape, first.dtype, parts, places)


def reshape(array: ArrayLike, shape: Sizes) -> Node:
    """The same elements, in row-major order, in another shape. One length may be -1.

    Example:
        >>> rm.reshape(np.arange(6), (2, -1)).shape
        (2, 3)
    """
    return Reshape.apply(array, shape=as_shape(shape))


@implements(np.reshape)
def _reshape(a: Any, shape: Any, order: str = "C", *, copy: bool | None = None) -> Node:
    if order is None or str(order).upper() in ("C", "A", "K"):  # The layout must have no say.
        return reshape(a, shape)
    if str(order).upper() != "F":
        raise ValueError(f'reshape: order is {order!r}; use "C" or "F"')
    return reshape(a.T, as_shape(shape)[::-1]).T


def flatten(x: ArrayLike) -> Node:
    """Reshape (N, ...) to (N, features).

    Example:
        >>> rm.flatten(np.zeros((2, 3, 4))).shape
        (2, 12)
    """
    shape = shape_of(x)
    if not shape:
        raise ValueError("flatten: x has shape () but needs a batch axis; reshape it to (1,)")
    return reshape(x, (shape[0], math.prod(shape[1:])))


_counted = functools.lru_cache(maxsize=1024)(normalize_axis_tuple)


@implements(np.transpose)
def transpose(a: ArrayLike, axes: Any = None) -> Node:
    ndim = len(shape_of(a))
    order = layout.row_major(ndim)[::-1] if axes is None else _counted(as_shape(axes), ndim)
    if len(order) != ndim:
        raise ValueError(f"transpose: axes {axes} do not fit {np.shape(a)}; list every axis once")
    return Transpose.apply(a, axes=order)


def axis_moved(x: Array, source: int, destination: int) -> Array:
    """``np.moveaxis`` inside a composed function: it takes no op if the axis is there already."""
    axes = range(-x.ndim, x.ndim)
    is_there = source in axes and destination in axes and (source - destination) % x.ndim == 0
    return x if is_there else np.moveaxis(x, source, destination)


@implements(np.swapaxes)
def swapaxes(a: ArrayLike, axis1: int, axis2: int) -> Node:
    order = list(range(len(shape_of(a))))
    i, j = (normalize_axis_index(axis, len(order), "swapaxes") for axis in (axis1, axis2))
    order[i], order[j] = j, i
    return Transpose.apply(a, axes=tuple(order))


@implements(np.broadcast_to)
def broadcast_to(array: ArrayLike, shape: Sizes, subok: bool = False) -> Node:
    return BroadcastTo.apply(array, shape=as_shape(shape))


@implements(np.astype)
def astype(x: Array, dtype: DTypeLike, *, copy: bool = True, device: str | None = None) -> Array:
    dtype = bfloat16() if dtype == "bfloat16" else np.dtype(dtype)
    if dtype.kind == "c":
        return Cast.apply(x if x.dtype.kind == "c" else x + 0j, dtype=dtype)
    if not is_float(dtype):
        return NotImplemented
    if x.dtype.kind == "c":
        raise TypeError(f"astype: {dtype} would drop the imaginary part; take x.real or abs(x)")
    return Cast.apply(x, dtype=dtype)


@implements(np.concatenate)
def concatenate(
    parts: Sequence[ArrayLike], axis: int | None = 0, *, casting: str = "same_kind"
) -> Node:
    if axis is None:
        return concatenate([np.ravel(operand(part)) for part in parts])
    if len(parts) == 0:
        raise ValueError("concatenate: got nothing to join; pass at least one array")
    axis = normalize_axis_index(axis, len(shape_of(parts[0])), "concatenate")
    return Concatenate.apply(*parts, axis=axis)


def concat(*args: Any, axis: int = 1) -> Node:
    """Join arrays, given one by one or as one list, along an axis: **axis 1 by default**.

    Example:
        >>> rm.concat(np.zeros((2, 1)), np.ones((2, 3))).shape
        (2, 4)
    """
    one_list = len(args) == 1 and isinstance(args[0], list | tuple)
    return concatenate(args[0] if one_list else args, axis)


@implements(np.stack)
def stack(arrays: Sequence[ArrayLike], axis: int = 0, *, casting: str = "same_kind") -> Node:
    if len(arrays) == 0:
        raise ValueError("stack: got nothing to join; pass at least one array")
    if axis != 0:
        axis = normalize_axis_index(axis, len(shape_of(arrays[0])) + 1, "stack")
    return Stack.apply(*arrays, axis=axis)
