"""Arrays that are picked from others or put together from them: gathers, scatters, joins, pads."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...base import layout
from ...base.dtypes import FLOAT32, is_inexact, promote
from ...base.layout import Shape
from ...expr import graph
from ...expr.graph import SHORT, Affine, Gather, Place, Spread
from .. import runtime
from ..runtime.compiler import floor_power
from ..types import Value
from . import fusion, launch
from .parts import note_part
from .pending import Buffer, Pending, form, is_waiting, moved, terms_of

_TOGETHER = 24  # Parts that are computed at once.
_FEW_TERMS = 12  # That a part may repeat.
_LINE, _CACHED = 128, 16 << 20  # Bytes: of a cache line, and of a target that stays in the cache.
_SLIVER = 4  # Elements.
_TINY = 32  # Elements, as in a vector of parameters that a formula reads one by one.
_CROWD, _MANY, _SPREAD = 256, 1 << 18, 1 << 17  # Values for each sum, in all, and sums to be had.
_PICK, _spread = Gather(1), functools.cache(Spread)


def _zeros(shape: Shape, dtype: np.dtype, order: layout.Order) -> Buffer:
    result = Buffer(form(shape, dtype, order, (), 0))
    if result.form.nbytes:
        result.memory.memset_async(0, result.form.nbytes)
    return result


@functools.lru_cache(maxsize=4096)
def _fused(places: tuple[Affine, ...], adds: bool) -> Place | None:
    """The operation, unless the parts are many, or so placed that a loop is likely to move them."""
    is_tiny = places and math.prod(places[0].source) <= _TINY and len(places) <= _TINY
    if is_tiny or (len(places) <= SHORT and not any(place.is_inside for place in places)):
        return Place(places, adds)
    return None


@functools.lru_cache(maxsize=4096)
def _keeps_growing(inner: Place, outer: Place) -> bool:
    """Whether a join is extended along its own axis, as in a loop that appends.

    Left pending, each length would be a longer expression than the last, with kernels of its own.
    """
    if len(inner.places) < 2 or len(outer.places) < 2 or inner.adds or outer.adds:
        return False
    part, old, new = inner.places[0].shape, inner.places[0].source, outer.places[0].source
    return len(part) == len(old) == len(new) and any(map(lambda a, b, c: a < b < c, part, old, new))


def place(
    shape: Shape,
    dtype: np.dtype,
    parts: Sequence[Value],
    where: Sequence[tuple],
    adds: bool = False,
) -> Any:
    """Zeros, with each part written or added at its basic index, in turn."""
    places = tuple([graph.sliced(shape, index) for index in where])
    if any([0 in each.shape for each in places]):
        parts = [part for part, each in zip(parts, places, strict=True) if 0 not in each.shape]
        places = tuple(each for each in places if 0 not in each.shape)
    if adds and len(set(places)) < len(places):
        sums: dict[Affine, Any] = {}
        wide = promote(dtype, FLOAT32)
        for part, each in zip(parts, places, strict=True):
            pair = sums.get(each), part
            sums[each] = fusion.defer(np.add, pair, each.shape, wide) if each in sums else part
        parts, places = list(sums.values()), tuple(sums)
    if (is_inexact(dtype) or dtype == np.int64) and (op := _fused(places, adds)):
        for part in parts:
            if type(part) is Pending and type(part.op) is Place and _keeps_growing(part.op, op):
                launch.compute((part,))
        return fusion.defer(op, parts, shape, dtype)
    first = parts[0] if parts and type(parts[0]) is not float else None
    alike = first is not None and first.ndim == len(shape)
    order = fusion.natural_order(first) if alike else layout.row_major(len(shape))
    are_apart = len(places) > SHORT and _are_apart(places)
    adds = adds and not are_apart
    if adds or sum([math.prod(each.shape) for each in places]) < math.prod(shape):
        result = _zeros(shape, promote(dtype, FLOAT32) if adds else dtype, order)
    else:
        result = Buffer(form(shape, dtype, _parts_together(shape, order, places), (), 0))
    _compute_shared(parts)
    if are_apart:
        launch.write_each(result, places, parts)
        return result
    for part, each in zip(parts, places, strict=True):
        target = Pending(each, (result,), each.shape, result.dtype)
        fusion.write(target, part, "add" if adds else "write")
    return fusion.cast(result, dtype)


def _parts_together(shape: Shape, order: layout.Order, places: Sequence[Affine]) -> layout.Order:
    """An order in which columns lie one after another. Each would fill a sliver of every line."""
    fastest = layout.fastest(shape, order)
    if fastest is None or len(places) <= SHORT or any(x.lengths[fastest] > _SLIVER for x in places):
        return order
    are_columns = shape[fastest] > _SLIVER
    return (fastest, *(axis for axis in order if axis != fastest)) if are_columns else order


@functools.lru_cache(maxsize=256)
def _are_apart(places: tuple[Affine, ...]) -> bool:
    """Whether the places follow each other along some axis."""
    for axis in range(len(places[0].source)):
        ends = [(*each.axes[axis][:2], each.lengths[axis] - 1) for each in places]
        spans = sorted(sorted((start, start + step * n)) for start, step, n in ends)
        if all(a[1] < b[0] for a, b in itertools.pairwise(spans)):
            return True
    return False


def _is_shared(terms: tuple) -> bool:
    """Whether something outside an expression reads a part of it."""
    inner = [graph.Term(*term) for term in terms if type(term) is tuple]
    reads = sum(type(terms[j]) is tuple for term in inner for j in term.operands)
    return sum(term.uses for term in inner) > reads


def _compute_shared(parts: Sequence[Value]) -> None:
    """Compute together the parts that build on each other, as the states of a loop do.

    Written one by one, each would repeat the work of those before it, in a kernel of its own.
    """
    for k, part in enumerate(parts):
        terms = terms_of(part) if is_waiting(part) else ()
        if len(terms) > _FEW_TERMS and _is_shared(terms):
            launch.compute(list(dict.fromkeys(filter(is_waiting, parts[k : k + _TOGETHER]))))


def gather(x: Any, ids: Any, view: Shape, shape: Shape) -> Any:
    """``take_along_axis(x.reshape(view), ids, 1).reshape(shape)``, pending.

    An id outside ``range(view[1])`` is reported at the first host read after it is used.
    """
    operands = fusion.reshape(x, view), ids, runtime.fault_flag()
    picked = fusion.defer(_PICK, operands, (view[0], ids.shape[1], view[2]), x.dtype)
    if SHORT * ids.shape[1] < view[1] and type(picked) is Pending:
        note_part(picked, x)
    return fusion.reshape(picked, shape)


def _outgrows_cache(view: Shape, ids: Shape, itemsize: int) -> bool:
    """Whether rows that are each hit often stay in the cache only if a strip is done at a time."""
    _, n, after = view
    is_reused = ids[2] == 1 and ids[1] >= 4 * n
    fits = n * _LINE <= _CACHED < n * after * itemsize
    return is_reused and fits and after * itemsize % _LINE == 0


def _in_strips(x: Value, width: int) -> Value:
    """A (before, n, after) value as (strips, before, n, width)."""
    x = fusion.reshape(x, (*x.shape[:2], x.shape[2] // width, width))
    return fusion.move(x, graph.transposed(x.shape, (2, 0, 1, 3)))


def _copies(view: Shape, count: int) -> int:
    """How many copies of a small target the values take in turn. Atomics on one line queue up."""
    size, each = math.prod(view), count // max(view[1], 1)
    if each < _CROWD or size * each < _MANY:
        return 1
    return floor_power(min(_SPREAD // size, each // 32))


def _in_copies(values: Value, ids: Value, view: Shape, copies: int) -> Buffer:
    """The sums of a scatter as (before, n, copies, after)."""
    sums = _zeros((*view[:2], copies, view[2]), promote(values.dtype, FLOAT32), layout.row_major(4))
    rounds, rest = divmod(ids.shape[1], copies)
    for start, lengths in (0, (rounds, copies)), (rounds * copies, (1, rest)):
        if count := math.prod(lengths):
            index = slice(None), slice(start, start + count)
            some, places = (
                fusion.reshape(moved(x, graph.sliced(x.shape, index)), (x.shape[0], *lengths, -1))
                for x in (values, ids)
            )
            fusion.write(sums[:, :, : lengths[1]], some, "add atomically", places, 1)
    return sums


def scatter(values: Any, ids: Value, view: Shape, shape: Shape) -> Any:
    """The adjoint of `gather`: zeros with the values added, in no fixed order and in 32 bits."""
    dtype, values = values.dtype, fusion.reshape(values, (view[0], ids.shape[1], view[2]))
    if ids.shape[1] == 1:
        return fusion.reshape(spread(values, ids, (1,), view), shape)
    if (copies := _copies(view, ids.shape[1])) > 1:
        return fusion.reduce("sum", _in_copies(values, ids, view, copies), (2,), dtype, shape=shape)
    sums = _zeros(shape, promote(dtype, FLOAT32), layout.row_major(len(shape)))
    target, axis = fusion.reshape(sums, view), 1
    if _outgrows_cache(view, ids.shape, sums.dtype.itemsize):
        width = _LINE // sums.dtype.itemsize
        target, values, axis = _in_strips(target, width), _in_strips(values, width), 2
        ids = fusion.reshape(ids, (1, *ids.shape))
    fusion.write(target, values, "add atomically", ids, axis)
    return fusion.cast(sums, dtype)


def scatter_maxima(values: Value, ids: Value, view: Shape, shape: Shape) -> Any:
    """`scatter` with the largest in place of the sum, for values of at least 32 bits."""
    maxima = fusion.buffer(fusion.full(view, -math.inf, values.dtype), layout.row_major(3))
    values = fusion.reshape(values, (view[0], ids.shape[1], view[2]))
    fusion.write(maxima, values, "max atomically", ids, 1)
    return fusion.reshape(maxima, shape)


def spread(values: Any, ids: Value | None, axes: Shape, shape: Shape) -> Value:
    """Zeros, with each value at its row-major position among ``axes``, along which it is alone."""
    return fusion.defer(_spread(axes), (values, ids), shape, values.dtype)
