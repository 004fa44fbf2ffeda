"""Formulas and sums in NumPy alone, a block at a time, so that temporaries stay in the cache."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..base import layout
from ..base.dtypes import FLOAT64
from ..base.layout import Order, Shape
from ..base.types import Array
from . import buffers, threads
from .terms import Body

ELEMENTS = 1 << 16  # In a block.
FEW_TERMS = 64  # So many can be added in 32 bits.
_HALVED_ABOVE = 4096  # Elements.

Block = tuple[tuple[slice, ...], Shape, list[Any]]
"""Its index, its shape and its operands."""


@functools.lru_cache(maxsize=4096)
def count(shape: Shape, axes: Shape) -> int:
    """How many elements a reduction over these axes combines."""
    return math.prod(shape[axis] for axis in axes)


def _wide_sums(x: np.ndarray, axes: Shape) -> np.ndarray:
    """In 64 bits. That is slow, so halves are added first, which rounds no sum of equal values."""
    for axis in axes:
        while x.size > _HALVED_ABOVE and x.shape[axis] % 2 == 0 and x.strides[axis] > x.itemsize:
            half, before = x.shape[axis] // 2, (slice(None),) * axis
            x = x[*before, :half] + x[*before, half:]
    return np.add.reduce(x, axes, np.promote_types(x.dtype, FLOAT64), keepdims=True)


def add_up(x: np.ndarray, axes: Shape, factor: float) -> np.ndarray:
    """``factor`` times the sum. The axes stay."""
    # NumPy adds in pairs only along the axis that is fastest in memory, and elsewhere one term
    # after another. A mean is rounded once, so that the mean of equal values is that value.
    in_pairs = len(axes) == x.ndim and x.flags.forc
    if factor == 1 and (in_pairs or count(x.shape, axes) <= FEW_TERMS):
        return np.add.reduce(x, axes, keepdims=True)
    sums = _wide_sums(x, axes)
    return (sums if factor == 1 else sums * factor).astype(x.dtype, copy=False)


class Blocks(NamedTuple):
    """A formula over operands that broadcast to a shape.

    Attributes:
        order: The axes from slowest to fastest in memory. The work is on arrays transposed so.
        axes: Those that are summed over.
    """

    formula: Callable[..., Any]
    body: Body
    shape: Shape
    order: Order
    dtype: np.dtype
    axes: Shape

    def run(self, operands: Sequence[Any], factor: float) -> list[np.ndarray]:
        shape = tuple(self.shape[axis] for axis in self.order)
        axes = tuple(sorted(map(self.order.index, self.axes)))
        alone = None if axes else self.body.ufunc  # It needs no temporary.
        room = ELEMENTS if alone is None else threads.TASK_GRAIN
        cut = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= room)
        shared = any(axis <= cut and shape[axis] > 1 for axis in axes)  # Blocks add to one sum.
        kept = [1 if axis in axes else n for axis, n in enumerate(shape)]
        ys = [
            np.zeros(kept) if shared else buffers.empty(kept, self.dtype) for _ in self.body.results
        ]

        def compute(block: Block) -> None:
            index, size, parts = block
            if alone is not None:
                alone(parts[self.body.used[0]], out=ys[0][index])
                return
            for y, value in zip(ys, self.body.computed(self.formula(*parts)), strict=True):
                if axes and np.shape(value) != size:
                    value = np.broadcast_to(value, size)
                if shared:
                    _part(y, index)[...] += _wide_sums(value, axes)
                else:
                    y[index] = add_up(value, axes, factor) if axes or factor != 1 else value

        blocks = list(_blocks([*map(self._transposed, operands)], shape, cut, room))
        threads.each(compute, blocks, 0 if shared else math.prod(shape))
        ys = [(y * factor).astype(self.dtype) for y in ys] if shared else ys
        return [y.transpose(layout.inverse(self.order)) for y in ys]

    def _transposed(self, x: Any) -> Array:
        if type(x) is not np.ndarray:
            return x
        return x.reshape((1,) * (len(self.shape) - x.ndim) + x.shape).transpose(self.order)


def _part(x: np.ndarray, index: tuple[slice, ...]) -> np.ndarray:
    return x[*[each if n > 1 else slice(None) for each, n in zip(index, x.shape, strict=False)]]


def _blocks(operands: list[Any], shape: Shape, cut: int, room: int) -> Iterator[Block]:
    """A block has one place of each axis before ``cut``, and up to ``room`` elements."""
    rest, lead = shape[cut + 1 :], (None,) * cut
    rows = min(room // math.prod(rest), shape[cut])
    arrays = [i for i, x in enumerate(operands) if type(x) is np.ndarray]
    # What all blocks share is repeated to their shape once: NumPy is slow over short rows.
    repeated = {
        i: np.broadcast_to(operands[i], (1,) * cut + (rows, *rest))[(0,) * cut].copy()
        for i in arrays
        if math.prod(operands[i].shape[: cut + 1]) == 1 < operands[i].size
    }
    for place in np.ndindex(shape[:cut]):
        for start in range(0, shape[cut], rows):
            index = *(slice(i, i + 1) for i in place), slice(start, start + rows)
            height, parts = min(rows, shape[cut] - start), operands[:]
            for i in arrays:
                parts[i] = repeated[i][:height][lead] if i in repeated else _part(parts[i], index)
            yield index, (1,) * cut + (height, *rest), parts
