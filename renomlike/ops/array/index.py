"""NumPy's indexing, and updates at an index that leave the original as it is."""

import math
import operator
from collections.abc import Sequence
from types import EllipsisType, ModuleType, NoneType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...base import layout, trees
from ...base.dtypes import FLOAT32, holding, is_inexact, promote, real_of
from ...base.layout import Shape
from ...base.types import Array, Thunks
from ...core import Node, dispatch
from ...core.grads import Grads
from ...core.interception import interceptable
from ...core.op import LARGE
from ...core.record import Piece
from ...cpu import buffers, fused
from ...cuda import arrays, runtime
from ...cuda.gpuvalue import GPUValue
from ...cuda.lowering import assembly, fusion, whole
from ...expr import graph
from ..math.arithmetic import Add, Where
from ..math.masks import Mask, is_mask, to_bool
from ..math.pinned import LEAST, PinnedArray, true_places
from ..operands import around, constant_like, operand
from .gather import Scatter, checked_ids, gather, take
from .shape import (
    Join,
    Move,
    Rearranging,
    broadcast_to,
    reshape,
    transpose,
)

_BASIC = frozenset({int, slice, NoneType, EllipsisType})
_ALL, _BACKWARDS = slice(None), slice(None, None, -1)


class Slice(Move):
    """``x[index]`` for a tuple of ints, slices, None and Ellipsis."""

    @staticmethod
    def forward(xp: ModuleType, x: Array, index: tuple) -> Array:
        y = x[index]
        # A graph keeps small values, so a small view would keep all of x alive with it.
        return y.copy("K") if x.nbytes >= LARGE > y.nbytes and type(x) is np.ndarray else y

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array, index: tuple) -> Any:
        if 0 in x.shape or math.prod(dy.shape) < math.prod(x.shape):
            return (Piece(join_slices, dy, index),)
        return (lambda: Slice.on(dy, index=_undoing(index)),)

    @classmethod
    def _oper_gpu(cls, x: Array, index: tuple) -> Array:
        return fusion.move(x, graph.sliced(x.shape, index))


def _undoing(index: tuple) -> tuple:
    """The inverse of an index that takes every element, such as ``[:, None]`` or ``[::-1]``."""
    inverse: list[Any] = []
    for part in index:
        if type(part) is slice:
            inverse.append(_BACKWARDS if (part.step or 1) < 0 else _ALL)
        else:
            inverse.append(part if part is ... else 0 if part is None else None)
    return (*inverse, ...) if ... not in inverse else tuple(inverse)


class Unslice(Rearranging):
    """Zeros of a shape, with the values at a basic index."""

    dtypes = "any"

    @staticmethod
    def forward(xp: ModuleType, values: Array, index: tuple, shape: Shape) -> Array:
        y = _zeros_for(values, shape, values.dtype)
        _assign(y, index, values)
        return y

    @staticmethod
    def gradients(
        xp: ModuleType, dy: Array, y: Array, values: Array, index: tuple, shape: Shape
    ) -> Thunks:
        return (lambda: dy[index],)

    @classmethod
    def _oper_gpu(cls, values: Array, index: tuple, shape: Shape) -> Array:
        return assembly.place(shape, values.dtype, (values,), (index,))


class AddSlices(Join):
    """Zeros of a shape, with each input added at its own basic index."""

    @staticmethod
    def forward(xp: ModuleType, *parts: Array, places: tuple, shape: Shape) -> Array:
        dtype = parts[0].dtype
        y = _zeros_for(parts[0], shape, promote(dtype, FLOAT32))
        for part, place in zip(parts, places, strict=True):
            if part.size >= fused.MIDDLING:
                fused.store(y[place], part, np.add)
            else:
                y[place] += part[()]  # One element is added much sooner as a scalar.
        return arrays.cast(y, dtype)

    @staticmethod
    def gradients(
        xp: ModuleType, dy: Array, y: Array, *parts: Array, places: tuple, shape: Shape
    ) -> Thunks:
        return [lambda place=place: dy[place] for place in places]

    @classmethod
    def _oper_gpu(cls, *parts: Array, places: tuple, shape: Shape) -> Array:
        return assembly.place(shape, parts[0].dtype, parts, places, adds=True)


def join_slices(values: Sequence[Array], places: Sequence[tuple], shape: Shape) -> Array:
    if len(values) == 1:
        return Unslice.on(values[0], index=places[0], shape=shape)
    return AddSlices.on(*values, places=tuple(places), shape=shape)


def _order_of(array: Array) -> layout.Order:
    """The memory order to give an array that is made from this one."""
    found = layout.order_of(array.shape, array.strides, array.itemsize)
    if found is None and array.ndim > 2 and 0 < array.strides[1] < min(array.strides[2:]):
        return layout.channels_last(array.ndim)
    return found or layout.row_major(array.ndim)


def _assign(target: Array, index: tuple, values: Array | None) -> None:
    """``target[index] = values``. None stands for zeros."""
    if values is not None and buffers.is_large(values):
        fused.store(target[index], values)
    else:
        target[index] = 0 if values is None else values


def _zeros_for(values: Array, shape: Shape, dtype: np.dtype) -> Array:
    """Zeros that lie in memory as the values do."""
    if len(shape) < 3 or values.ndim != len(shape):
        return buffers.zeros(shape, dtype)
    order = _order_of(values)
    return buffers.zeros([shape[a] for a in order], dtype).transpose(layout.inverse(order))


class Assign(Join):
    """A copy of x with the values at a basic index. None stands for zeros."""

    @staticmethod
    def forward(xp: ModuleType, x: Array, values: Array, index: tuple) -> Array:
        y = arrays.copy(np.asarray(x))
        _assign(y, index, values)
        return y

    @staticmethod
    def gradients(
        xp: ModuleType, dy: Array, y: Array, x: Array, values: Array, index: tuple
    ) -> Thunks:
        return (lambda: Assign.on(dy, None, index=index)), (lambda: Slice.on(dy, index=index))

    @classmethod
    def _oper_gpu(cls, x: Array, values: Array, index: tuple) -> Array:
        return assembly.place(x.shape, x.dtype, (x, 0.0 if values is None else values), ((), index))

    def _backward_gpu(self, context: Grads, dy: Any, **kwargs: object) -> None:
        index = self._record.options["index"]
        # As a view, each row of a loop that fills an array would keep a whole dy alive.
        own = fusion.copy if graph.sliced(dy.shape, index).is_inside else lambda view: view
        self._send(context, (lambda: Assign.on(dy, None, index=index), lambda: own(dy[index])))


def _fixed(part: Any) -> Any:
    """A basic item that cannot change: a slice's bounds may be 0-d arrays."""
    if type(part) is not slice:
        return part
    bounds = part.start, part.stop, part.step
    if _BASIC.issuperset(map(type, bounds)):
        return part
    return slice(*[operator.index(n) if isinstance(n, np.ndarray) else n for n in bounds])


def _as_part(part: Any) -> Any:
    """One item of an index as a basic item, a boolean host array, or an array of numbers."""
    if type(part) in _BASIC:
        return _fixed(part)
    if isinstance(part, np.integer):
        return int(part)
    if runtime.is_cupy(part):
        part = GPUValue._wrap(part)
    if isinstance(part, Node | GPUValue):
        return np.asarray(to_bool(part)) if is_mask(part) else part
    if trees.leaves(part, Node):
        return operand(part)
    array = part if isinstance(part, PinnedArray) else np.asarray(part)
    return operator.index(part) if array.dtype == object and hasattr(part, "__index__") else array


class _Selection:
    """Any index, as a basic index, then a transpose, then a `Gather`.

    Attributes:
        basic: The index with whole axes in place of its arrays.
        order: The transpose, which brings the arrays' axes together.
        moved: The shape after those two.
        ids: What to gather, or None if the index is basic.
        view: The (before, n, after) view to gather from.
        shape: The shape of the result.
    """

    def __init__(self, name: str, shape: Shape, index: Any) -> None:
        parts = [_as_part(part) for part in (index if isinstance(index, tuple) else (index,))]
        is_basic = all(type(part) in _BASIC for part in parts)
        spans = [0 if p is None or p is ... else p.ndim if is_mask(p) else 1 for p in parts]
        basic: list[Any] = []
        picks: dict[range, Any] = {}  # By their axes after the basic index.
        places, axis = [], 0
        for place, (part, span) in enumerate(zip(parts, spans, strict=True)):
            if is_basic or part is None or part is ... or type(part) is slice:
                basic.append(part)
                axis += len(shape) - sum(spans) if part is ... else 1
                continue
            places.append(place)
            basic += [_ALL] * span or [None]
            picks[range(axis, axis := axis + max(span, 1))] = part
        self.basic = tuple(basic)
        self.moved = self.shape = sliced = graph.sliced(shape, self.basic).shape
        self.order, self.ids = layout.row_major(len(sliced)), None
        if is_basic:
            return
        axes = [a for each in picks for a in each]
        start = axes[0]
        if places[-1] - places[0] >= len(places):  # Arrays that stand apart go to the front.
            start, self.order = 0, (*axes, *(a for a in self.order if a not in axes))
            self.moved = tuple(sliced[a] for a in self.order)
        ids = self._flat_ids(name, list(picks.values()), [sliced[a.start : a.stop] for a in picks])
        self.ids = arrays.to_device(ids.reshape((1, ids.size, 1)), runtime.active)
        self.view = around(self.moved, start, start + len(axes))
        self.shape = (*self.moved[:start], *ids.shape, *self.moved[start + len(axes) :])

    @staticmethod
    def _ids(name: str, part: Any, covered: Shape) -> Array:
        """The row-major places that one array picks among its axes."""
        if not is_mask(part):
            return checked_ids(name, part, covered[0])
        if part.ndim and part.shape != covered:
            raise IndexError(
                f"{name}: a boolean index of shape {part.shape} does not match the axes of "
                f"shape {covered}; give one truth value per element"
            )
        return true_places(part)

    @classmethod
    def _flat_ids(cls, name: str, picks: list[Any], shapes: list[Shape]) -> Array:
        each = [cls._ids(name, *pair) for pair in zip(picks, shapes, strict=True)]
        if len(each) == 1:
            return each[0]
        try:
            shape = np.broadcast_shapes(*(ids.shape for ids in each))
        except ValueError:
            raise IndexError(
                f"{name}: index arrays of shapes {[ids.shape for ids in each]} do not broadcast; "
                "use np.ix_ to pick every combination"
            ) from None
        is_large = runtime.active and runtime.local.watch is None and math.prod(shape) >= LEAST
        lengths = [*map(math.prod, shapes)]
        if is_large or any(map(runtime.on_device, each)):
            return whole.raveled([arrays.to_device(ids, True) for ids in each], lengths, shape)
        flat = each[0]
        for ids, length in zip(each[1:], lengths[1:], strict=True):
            flat = flat * length + ids
        return np.asarray(flat)

    @property
    def slices(self) -> bool:
        """Whether the basic index changes anything."""
        return any(part != _ALL and part is not ... for part in self.basic)

    def arranged(self, x: Any) -> Any:
        """The array that is gathered from."""
        if any(part not in (_ALL, ..., None) for part in self.basic):
            x = Slice.apply(x, index=self.basic)
        elif self.slices:  # Unlike a slice, this hands on the gather's `Piece`.
            x = reshape(x, graph.sliced(x.shape, self.basic).shape)
        return x if self.order == layout.row_major(len(self.order)) else transpose(x, self.order)

    def restored(self, moved: Node) -> Node:
        """An array like the one from `arranged`, with its axes back in their places."""
        is_moved = self.order != layout.row_major(len(self.order))
        return transpose(moved, layout.inverse(self.order)) if is_moved else moved

    def spread(self, name: str, values: ArrayLike, x: Any) -> Node:
        """The values that go into x, in the shape of ``x[index]``."""
        values = operand(values)
        while values.ndim > len(self.shape) and values.shape[0] == 1:
            values = values[0]
        if arrays.broadcast_axes(values.shape, self.shape) is None:
            raise ValueError(
                f"{name}: values of shape {values.shape} do not broadcast to {self.shape}, the "
                "shape of x[index]; reshape them"
            )
        if not isinstance(values, Node):
            values = constant_like(name, x, values)
        return values if values.shape == self.shape else broadcast_to(values, self.shape)


@dispatch.implements(operator.getitem)
def _index(x: Any, index: Any) -> Node:
    if type(index) is int:
        return Slice.apply(x, index=(index,))
    parts = index if type(index) is tuple else (index,)
    if _BASIC.issuperset(map(type, parts)):
        return Slice.apply(x, index=tuple(map(_fixed, parts)))
    return getitem(x, index)


@interceptable
def getitem(x: Any, index: Any) -> Node:
    if type(index) in (np.ndarray, GPUValue) and index.dtype.kind == "i" and x.ndim:  # Rows.
        return take(x, index, 0)
    selection = _Selection("index", x.shape, index)
    if selection.ids is None:
        return Slice.apply(x, index=selection.basic)
    return gather(selection.arranged(x), selection.ids, selection.view, selection.shape)


def _covering_mask(x: Array, index: Any, values: ArrayLike) -> Any:
    """The index as a condition for `Where`, if it is one mask and all get the same value."""
    if is_mask(index) and np.ndim(values) == 0 and index.shape == x.shape[: index.ndim]:
        return index.reshape(index.shape + (1,) * (x.ndim - index.ndim))
    return None


@interceptable
def index_set(x: ArrayLike, index: Any, values: ArrayLike) -> Node:
    """A copy of ``x`` after ``x[index] = values``. Of repeated indices the last one counts.

    Args:
        x: An array or Node, which is not changed.
        index: Anything that can index a NumPy array; write slices with ``np.s_``.
        values: They broadcast to the shape of ``x[index]``.

    Example:
        >>> rm.index_set(np.zeros(4), np.s_[1:3], [5, 6]).as_ndarray()
        array([0., 5., 6., 0.], dtype=float32)
    """
    x = operand(x)
    if (mask := _covering_mask(x, index, values)) is not None:
        return Where.apply(mask, values, x)
    selection = _Selection("index_set", x.shape, index)
    values = selection.spread("index_set", values, x)
    x = x if isinstance(x, Node) else constant_like("index_set", values, x)
    if selection.ids is not None:
        ids, view = selection.ids, selection.view
        dtype = real_of(values.dtype) if is_inexact(values.dtype) else FLOAT32
        is_last, is_set, last = _last_writers(ids, view[1], dtype)
        new = Where.apply(is_last, reshape(values, (view[0], ids.size, view[2])), 0)
        new = Put.apply(new, ids=ids, view=view, shape=view, last=last)
        merged = Where.apply(is_set, new, reshape(selection.arranged(x), view))
        values = selection.restored(reshape(merged, selection.moved))
        if not selection.slices and is_inexact(values.dtype):  # Mapped integers are yet to be cast.
            return values
    return Assign.apply(x, values, index=selection.basic)


def _last_writers(ids: Array, n: int, dtype: np.dtype) -> tuple[Array, Array, Array | None]:
    """Whether each id is the last of its value, whether each of n places has any, and which."""
    m, places = ids.size, (1, n, 1)
    turns = runtime.module_of(ids).arange(m, dtype=holding(m, FLOAT32)).reshape(ids.shape)
    if not runtime.on_device(ids):
        last, is_set = np.empty(n, turns.dtype), np.zeros(n, bool)
        last[ids], is_set[ids] = turns, True
        return last[ids] == turns, is_set.reshape(places), None
    last = assembly.scatter_maxima(turns, ids, places, places)
    found = assembly.gather(last, ids, places, ids.shape)
    return (
        Mask._adopt(fusion.defer(np.equal, (found, turns), ids.shape, dtype)),
        Mask._adopt(fusion.defer(np.greater_equal, (last, 0.0), places, dtype)),
        whole.cast(fusion.defer(np.maximum, (last, 0.0), places, last.dtype), whole.INT64),
    )


class Put(Scatter):
    """`Scatter` with no sums, which would lose the sign of a zero. The last of equal ids counts.

    The caller masks the other values, and the places that no id names. On the device ``last`` has
    the position of the value for each place.
    """

    @staticmethod
    def forward(xp: ModuleType, values: Array, ids: Array, view: Shape, **more: Any) -> Array:
        y = buffers.zeros(view, values.dtype)
        y[:, ids.ravel()] = values.reshape(view[0], ids.size, view[2])
        return y.reshape(more["shape"])

    @staticmethod
    def gradients(xp: ModuleType, *values: Any, last: Array | None, **options: Any) -> Thunks:
        return Scatter.gradients(xp, *values, **options)

    @classmethod
    def _oper_gpu(cls, values: Array, ids: Array, view: Shape, shape: Shape, last: Array) -> Array:
        if not ids.size:
            return fusion.full(shape, 0.0, values.dtype)
        return assembly.gather(values, last, (view[0], ids.size, view[2]), shape)


@interceptable
def index_add(x: ArrayLike, index: Any, values: ArrayLike) -> Node:
    """A copy of ``x`` after ``np.add.at(x, index, values)``: repeated indices add up.

    Args:
        x: An array or Node, which is not changed.
        index: Anything that can index a NumPy array; write slices with ``np.s_``.
        values: They broadcast to the shape of ``x[index]``.

    Example:
        >>> rm.index_add(np.ones(3), [2, 0, 2], [10, 20, 30]).as_ndarray()
        array([21.,  1., 41.], dtype=float32)
    """
    x = operand(x)
    if (mask := _covering_mask(x, index, values)) is not None:
        return Where.apply(mask, Add.apply(x, values), x)
    selection = _Selection("index_add", x.shape, index)
    values = selection.spread("index_add", values, x)
    if selection.ids is not None:
        options = {"ids": selection.ids, "view": selection.view, "shape": selection.moved}
        values = selection.restored(Scatter.apply(values, **options))
    if selection.slices:
        values = Unslice.apply(values, index=selection.basic, shape=x.shape)
    return Add.apply(x, values)
