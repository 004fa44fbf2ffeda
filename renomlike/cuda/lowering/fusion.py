"""Device results that stay pending until their consumer is known.

An op only notes its operation and operands. When something needs the values, the expression
becomes as few kernels as `expr.schedule` finds worth it; a normalisation or pooling kernel can
read it through a `Source`, so that it is never written at all. Gradients are pending in the same
way, so backward knows nothing of fusion. ``config.fusion = False`` evaluates every op at once.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from weakref import ref

import numpy as np

from ... import config
from ...base import layout
from ...base.dtypes import FLOAT32, promote, real_of
from ...base.layout import Arrangement, Order, Shape
from ...base.types import CupyArray
from ...expr import graph, trace
from ...expr.graph import SHORT, Kind, Move, Reduce, typed
from ...expr.survey import Survey
from .. import runtime
from ..types import Value
from . import launch
from .launch import Source, compute, write
from .parts import note_part, note_reduction
from .pending import (
    Buffer,
    Form,
    Pending,
    array_at,
    array_sizes,
    by_structure,
    form,
    is_waiting,
    locate,
    moved,
    recent,
    terms_of,
    viewed,
)

__all__ = ["Pending", "Source", "is_waiting", "write"]

# Limits on what waits, which bound the time to compile a kernel and the memory that is kept alive.
_MOST_RECENT, _MOST_DEPTH = 192, 128
_MOST_HELD, _MOST_HELD_IF_SMALL = 5, 24  # Arrays, counted in the expression's own size.
_SMALL = 1 << 18

_INT64 = np.dtype(np.int64)

COPY = trace.Formula.of(lambda x: x, 1)
_COMPLEX = trace.Formula(trace.Symbol("complex", *trace.symbols(2)))


# ---- Making expressions ----


def defer(op: Any, operands: Sequence[Any], shape: Shape, dtype: np.dtype) -> Any:
    """The result of an operation, pending.

    Args:
        op: An operation of `expr.graph` that is no `Move`, or a function of symbols for operands
            that broadcast to ``shape``. That is traced once, so must be the same object each time.
        operands: Device arrays, Pendings and Python floats.
        shape: The result's.
        dtype: The result's. Whatever it is, the kernel computes in at least 32 bits.
    """
    result = Pending(op, operands, shape, dtype)
    if not config.fusion:
        return force(result)
    local = runtime.local
    waiting = (local.watch or local).recent  # `recent`, without the call.
    waiting.append(ref(result))
    if result.held > _MOST_HELD:
        result.held = 0
        if _holds_too_much(terms_of(result)):
            compute((result,))
    is_deep = result.depth > _MOST_DEPTH and _is_deeper(result, _MOST_DEPTH)
    if is_deep or len(waiting) > _MOST_RECENT:
        launch.catch_up()
    return result


def _is_deeper(value: Pending, most: int) -> bool:
    """Operands may be done by now, so it corrects the depths that claim too much."""
    if type(value) is not Pending or value.depth <= most:
        return False
    below = [x for x in value.operands if type(x) is Pending and x.array is None]
    if most == 0 or any(_is_deeper(x, most - 1) for x in below):
        return True
    value.depth = max([x.depth for x in below], default=0) + 1
    return False


@by_structure
def _holds_too_much(terms: tuple) -> bool:
    size = max(math.prod(term.shape) for term in typed(terms))
    return sum(array_sizes(terms)) > (_MOST_HELD if size > _SMALL else _MOST_HELD_IF_SMALL) * size


@by_structure
def _is_inflated(terms: tuple) -> bool:
    return Survey(typed(terms)).inflated[-1]


def keep(values: Iterable[Any], count: int = 1) -> None:
    """Note that backward will read these, so that a kernel may store them on its way.

    A count of -1 takes that back.
    """
    for value in values:
        if type(value) is Pending and value.array is None:
            value.uses += count


def full(shape: Shape, number: complex, dtype: np.dtype) -> Any:
    """An array of one number, pending."""
    if isinstance(number, complex):
        return defer(_COMPLEX, (float(number.real), float(number.imag)), shape, dtype)
    return defer(COPY, (float(number),), shape, dtype)


@functools.cache
def _rounding(dtype: np.dtype) -> trace.Formula:
    return trace.Formula.of(lambda x: x.rounded(dtype), 1)


def cast(value: Any, dtype: np.dtype) -> Any:
    """The value in another float or complex type, pending. A real type gets the real part."""
    if value.dtype == dtype:
        return value
    if value.dtype.kind == "c" and dtype.kind != "c":
        return cast(defer(COPY, (value,), value.shape, real_of(value.dtype)), dtype)
    exact = dtype.itemsize > value.dtype.itemsize
    return defer(COPY if exact else _rounding(dtype), (value,), value.shape, dtype)


def shared_cast(value: Value, dtype: np.dtype) -> Value:
    """`cast` for readers that never write, so that q, k and v keep one copy of their input."""
    if not isinstance(value, Pending) or value.is_loan:
        return cast(value, dtype)
    scope, known = getattr(value, "last_cast", (None, lambda: None))
    result = known()
    # A captured step must neither read a cast from outside nor leave its own to others.
    if result is None or scope is not recent() or result.dtype != dtype:
        result = cast(value, dtype)
        if isinstance(result, Pending):
            value.last_cast = recent(), ref(result)
    return result


def widened(value: Value) -> CupyArray:
    """The value as an array of at least float32."""
    return force(cast(value, promote(value.dtype, FLOAT32)))


def move(value: Value, how: Move) -> Any:
    """A view of a value. It copies nothing, and computes nothing that is cheap to leave pending."""
    if how.is_thin and is_waiting(value) and value.uses and not _is_inflated(terms_of(value)):
        force(value)  # It is one part of many, as in a loop over rows.
    view = moved(value, how)
    if view.depth > _MOST_DEPTH + SHORT:  # A chain of nothing but views.
        compute((view,))
    elif how.is_part:
        while type(value) is Pending and isinstance(value.op, Move):
            value = value.operands[0]
        if SHORT * view.size < value.size:
            note_part(view, value)
    return view


def reshape(value: Value, shape: Shape) -> Any:
    return value if value.shape == shape else move(value, graph.reshaped(value.shape, shape))


@functools.lru_cache(maxsize=4096)
def _reduction(kind: Kind, shape: Shape, axes: Shape) -> tuple[Reduce, Shape, bool]:
    op = graph.reduction(kind, tuple(sorted(axes)))
    kept = tuple(1 if axis in axes else n for axis, n in enumerate(shape))
    return op, kept, op.is_long(shape)


def reduce(
    kind: Kind,
    value: Value,
    axes: Shape,
    dtype: np.dtype,
    factor: float = 1.0,
    shape: Shape | None = None,
) -> Any:
    """``factor`` times a reduction over axes. Only a sum's may be empty.

    A pending result keeps its operand alive, so a long reduction of finished values is computed
    at once, unless it is over rows along which it is likely to be broadcast back.

    Args:
        kind: Which reduction.
        value: An array or a `Pending`.
        axes: None of them negative.
        dtype: The result's type. A real one takes the real part of the value.
        factor: What to multiply by.
        shape: The result's, if the axes are not to stay with length 1.
    """
    op, kept, is_long = _reduction(kind, value.shape, axes)
    shape = kept if shape is None else shape
    if 0 in value.shape:
        return full(shape, 0 * factor, dtype)
    if value.dtype.kind == "c" and dtype.kind != "c":
        value = cast(value, dtype)
    is_due = is_long and not is_waiting(value) and (shape != kept or 0 in axes)
    if is_long and not is_due:
        note_reduction(value)
    result = defer(op, (value,), kept, dtype)
    if factor != 1:
        result = defer(np.multiply, (result, factor), kept, dtype)
    if is_due and is_waiting(result):
        compute((result,))
    return reshape(result, shape)


def position_of_extreme(value: Value, axes: Shape, sign: float) -> Value:
    """``argmax(sign * value)`` over axes, which stay with length 1."""
    value = value if sign > 0 else defer(np.negative, (value,), value.shape, value.dtype)
    return reduce("argmax", value, axes, _INT64)


def twin(value: Value, made: dict[int, Pending] | None = None) -> Any:
    """A copy of an expression, which can be computed without settling any part of the original."""
    if type(value) is not Pending or value.array is not None:
        return value
    made = {} if made is None else made
    if id(value) not in made:
        operands = [twin(operand, made) for operand in value.operands]
        made[id(value)] = Pending(value.op, operands, value.shape, value.dtype)
        made[id(value)].anchored = value.anchored
    return made[id(value)]


def recipe(value: Value) -> Callable[[], Any] | None:
    """`launch.repeatable`, if a value is much larger than its inputs, none of which is a loan."""
    if not is_waiting(value) or not _is_inflated(terms_of(value)):
        return None
    parts: dict[int, Pending] = {}
    copied = twin(value, parts)
    lent = any(isinstance(x, Pending) and x.is_loan for p in parts.values() for x in p.operands)
    return None if lent else launch.repeatable(copied)


# ---- Getting their values ----


def force(value: Value) -> Any:
    """The array behind a `Pending`. Anything else is returned as it is."""
    if not isinstance(value, Pending):
        return value
    if value.array is None:
        if isinstance(value.op, Move) and (place := _view(value, None, True)):
            return array_at(*place)
        compute((value,))
    return value.array


def filled(value: Value) -> Any:
    """`force` for code that may take a pointer to it: a broadcast view is written out."""
    array = force(value)
    return copy(array) if array is not value and 0 in array.strides else array


def settle(value: Pending, order: Order | None = None) -> Pending:
    """A waiting expression as a `Buffer`, which it becomes unless it is a view of one."""
    if isinstance(value.op, Move) and (place := _view(value, order, False)):
        stored, memory = place
        return Buffer(form(value.shape, value.dtype, order or stored.order, (), 0), memory)
    compute((value,), order)
    return value


def _view(value: Pending, order: Order | None, any_strides: bool) -> Any:
    """`locate` for a view, if it lies as is asked. Its base may be computed for that."""
    moves, base = [], value
    while type(base) is Pending and base.array is None and isinstance(base.op, Move):
        moves.append(base.op)
        base = base.operands[0]
    if isinstance(base, Pending) and base.is_loan:  # A bare pointer would see later writes.
        return None
    if type(base) is Pending and base.array is None:
        if base.uses < 2 and not all(how.covers for how in moves):
            return None
        own = natural_order(base)
        stored: Any = form(base.shape, base.dtype, own, (), 0)
        for how in reversed(moves):
            stored = stored and (viewed(stored, how) or (None,))[0]
        if not stored or not (any_strides or _is_dense(stored, order)):
            return None
        compute((base,), own)
    place = locate(value)
    return place if place and (any_strides or _is_dense(place[0], order)) else None


def _is_dense(stored: graph.Stored, order: Order | None) -> bool:
    if type(stored) is not Form:
        return False
    return order is None or layout.fills(stored.shape, stored.steps, 1, order)


def prepare(value: Pending, order: Order | None) -> tuple[launch.Launch, list[Any]]:
    """Make an expression a `Buffer`, but for the launch, which the caller must make next."""
    return launch.prepare((value,), order)


def copy(value: Value, order: Order | None = None) -> CupyArray:
    """A new dense array with the same values; by default in the same order."""
    result = Pending(graph.reshaped(value.shape, value.shape), (value,), value.shape, value.dtype)
    compute((result,), order)
    return result.array


def dense(value: Value, order: Order | None = None) -> CupyArray:
    """The value as an aligned array that fills its memory in ``order``, by default row-major."""
    if order is None:
        order = layout.row_major(value.ndim)
    if isinstance(value, Pending):
        array = value.array
        if array is None:
            return settle(value, order).array
        value = array
    return (
        value if layout.is_dense(value, order) and not value.data.ptr & 15 else copy(value, order)
    )


def buffer(value: Value, order: Order) -> Pending:
    """`dense` for a value that goes straight to a kernel, as a `Buffer`."""
    if type(value) is Buffer and value.form.order == order and not value.form.flipped:
        return value
    if type(value) is Pending and value.array is None:
        return settle(value, order)
    array = dense(value, order)
    return Buffer(form(array.shape, array.dtype, order, (), 0), array.data, array)


def flip(value: Value, arrangement: Arrangement) -> Any:
    """`Arrangement.flip` for any value. The result shares its memory."""
    if not arrangement.flipped:
        return value
    if type(value) is not Buffer or value.form.flipped not in ((), arrangement.flipped):
        return arrangement.flip(force(value))
    return Buffer(_mirror(value.form, arrangement.flipped), value.memory)


@functools.lru_cache(maxsize=4096)
def _mirror(old: Form, axes: Shape) -> Form:
    return form(old.shape, old.dtype, old.order, () if old.flipped else axes, 0)


def natural_order(value: Value) -> Order:
    """The memory order that the value has, or would get if it were computed now."""
    if type(value) is Buffer:
        return value.form.order
    return _order_under(value, {}) or layout.row_major(value.ndim)


def _order_under(value: Any, known: dict[int, Order | None]) -> Order | None:
    """`graph.orders` without a trace, since it seldom has to look at more than one chain."""
    if type(value) is float:
        return None
    is_expression = type(value) is Pending and value.array is None
    if (not is_expression or getattr(value.op, "is_part", False)) and (place := locate(value)):
        return graph.order_by(value.shape, place[0].steps)
    if id(value) not in known:
        order = None
        for k in graph.leaders(value.op, value.shape, value.operands):
            if order := _order_under(value.operands[k], known):
                break
        known[id(value)] = graph.order_after(value.op, len(value.shape), order)
    return known[id(value)]
