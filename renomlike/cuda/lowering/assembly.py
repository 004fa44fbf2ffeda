"""Arrays that are picked from others or put together from them: gathers, scatters, joins, pads."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...base import layout
from ...base.dtypes import FLOAT32, is_float, promote
from ...base.layout import Shape
from ...expr import graph
from ...expr.graph import SHORT, Affine, Gather, Place, Spread
from .. import runtime
from . import fusion
from .pending import Buffer, Pending, form

_TINY = 32  # Elements, as in a vector of parameters that a formula reads one by one.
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


def place(
    shape: Shape, dtype: np.dtype, parts: Sequence[Any], where: Sequence[tuple], adds: bool = False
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
    if is_float(dtype) and (op := _fused(places, adds)):
        return fusion.defer(op, parts, shape, dtype)
    first = parts[0] if parts and type(parts[0]) is not float else None
    alike = first is not None and first.ndim == len(shape)
    order = fusion.natural_order(first) if alike else layout.row_major(len(shape))
    if adds or sum(math.prod(each.shape) for each in places) < math.prod(shape):
        result = _zeros(shape, promote(dtype, FLOAT32) if adds else dtype, order)
    else:
        result = Buffer(form(shape, dtype, order, (), 0))
    for part, each in zip(parts, places, strict=True):
        target = Pending(each, (result,), each.shape, result.dtype)
        fusion.write(target, part, "add" if adds else "write")
    return fusion.cast(result, dtype)


def gather(x: Any, ids: Any, view: Shape, shape: Shape) -> Any:
    """``take_along_axis(x.reshape(view), ids, 1).reshape(shape)``, pending.

    An id outside ``range(view[1])`` is reported at the first host read after it is used.
    """
    operands = fusion.reshape(x, view), ids, runtime.fault_flag()
    picked = fusion.defer(_PICK, operands, (view[0], ids.shape[1], view[2]), x.dtype)
    return fusion.reshape(picked, shape)


def scatter(values: Any, ids: Any, view: Shape, shape: Shape) -> Any:
    """The adjoint of `gather`: zeros with the values added, in no fixed order and in 32 bits."""
    dtype, values = values.dtype, fusion.reshape(values, (view[0], ids.shape[1], view[2]))
    if ids.shape[1] == 1:
        return fusion.reshape(spread(values, ids, (1,), view), shape)
    sums = _zeros(shape, promote(dtype, FLOAT32), layout.row_major(len(shape)))
    fusion.write(fusion.reshape(sums, view), values, "add atomically", ids, 1)
    return fusion.cast(sums, dtype)


def spread(values: Any, ids: Any, axes: Shape, shape: Shape) -> Any:
    """Zeros, with each value at its row-major position among ``axes``, along which it is alone."""
    return fusion.defer(_spread(axes), (values, ids), shape, values.dtype)
