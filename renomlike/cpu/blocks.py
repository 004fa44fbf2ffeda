"""Formulas and sums in NumPy alone, a block at a time, so that temporaries stay in the cache."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..base import layout
from ..base.dtypes import FLOAT64
from ..base.layout import Order, Shape
from ..base.types import Array
from . import buffers, threads
from .terms import Body, is_number

ELEMENTS = 1 << 16  # In a block.
FEW_TERMS = 64  # So many can be added in 32 bits.
_HALVED_ABOVE, _LONG_ROW = 4096, 8192  # Elements. NumPy copies shorter rows to a buffer.
_ALL = slice(None)

Index = tuple[slice, ...]
Block = tuple[Index, Shape, list[Any]]
"""Its index, its shape and its operands."""

Program = list[tuple[np.ufunc, list[Any], str, str | None]]
"""Each call's ufunc, arguments and result, and an argument that it may overwrite."""


@functools.lru_cache(maxsize=4096)
def count(shape: Shape, axes: Shape) -> int:
    """How many elements a reduction over these axes combines."""
    return math.prod(shape[axis] for axis in axes)


def _wide_sums(x: np.ndarray, axes: Shape, exact: bool = True) -> np.ndarray:
    """In 64 bits. That is slow, so halves are added first, which rounds no sum of equal values.

    If that is not wanted, BLAS first adds a few terms at a time.
    """
    lead = next((axis for axis in range(x.ndim) if axis not in axes), x.ndim)
    terms = math.gcd(math.prod(x.shape[:lead]), FEW_TERMS)
    if not exact and terms > 2 and x.flags.c_contiguous:
        sums = np.ones(terms, x.dtype) @ x.reshape(terms, -1)
        x = sums.reshape(-1, *(1,) * (lead - 1), *x.shape[lead:])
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


@functools.cache
def _program(body: Body) -> Program | None:
    """None unless each call is of a ufunc that gives floats, and no result is a number."""
    program: Program = []
    for k, (name, *args) in enumerate(body.calls):
        ufunc = getattr(np, name, None)
        if not isinstance(ufunc, np.ufunc) or f"{'f' * len(args)}->f" not in ufunc.types:
            return None
        needed = {*body.results, *itertools.chain(*body.calls[k + 1 :])}
        spare = next((arg for arg in args if arg[0] == "t" and arg not in needed), None)
        program.append((ufunc, [float(a) if is_number(a) else a for a in args], f"t{k}", spare))
    return None if any(map(is_number, body.results)) else program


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
        program = _program(self.body)
        is_map = not axes and factor == 1 and all(name[0] == "t" for name in self.body.results)
        # The fewer temporaries there are, the more elements fit the cache.
        room = ELEMENTS * (1 if program is None else 2 if len(program) > 1 else 4)
        cut = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= room)
        shared = any(axis <= cut and shape[axis] > 1 for axis in axes)  # Blocks add to one sum.
        spread = any(axis not in axes and shape[axis] > 1 for axis in range(cut + 1))
        kept = [1 if axis in axes else n for axis, n in enumerate(shape)]
        ys = [
            np.zeros(kept) if shared else buffers.empty(kept, self.dtype) for _ in self.body.results
        ]

        exact = factor != 1 and not self.body.calls  # A mean of equal values is that value.

        def compute(block: Block) -> None:
            index, size, parts = block
            if program is None:
                values = self.body.computed(self.formula(*parts))
            else:
                values = self._in_place(program, parts, size, [y[index] for y in ys if is_map])
                if is_map:
                    return
            for y, value in zip(ys, values, strict=True):
                if axes and np.shape(value) != size:
                    value = np.broadcast_to(value, size)
                if shared:
                    (y[_within(y, index)] if spread else y)[...] += _wide_sums(value, axes, exact)
                else:
                    y[index] = add_up(value, axes, factor) if axes or factor != 1 else value

        blocks = list(_blocks([*map(self._transposed, operands)], shape, cut, room))
        threads.each(compute, blocks, 0 if shared else math.prod(shape))
        ys = [(y * factor).astype(self.dtype) for y in ys] if shared else ys
        return [y.transpose(layout.inverse(self.order)) for y in ys]

    def _in_place(
        self, program: Program, parts: list[Any], size: Shape, ys: list[Any]
    ) -> list[Any]:
        """The results for one block, written to the ys if there are any."""
        values = {f"v{k}": parts[k] for k in self.body.used}
        targets = dict(zip(self.body.results, ys, strict=False))
        for ufunc, args, name, spare in program:
            out = targets.get(name)
            if (
                out is None
                and spare
                and (values[spare].shape, values[spare].dtype) == (size, self.dtype)
            ):
                out = values[spare]
            values[name] = ufunc(*[values.get(arg, arg) for arg in args], out=out)
        return [values[name] for name in self.body.results]

    def _transposed(self, x: Any) -> Array:
        if type(x) is not np.ndarray:
            return x
        return x.reshape((1,) * (len(self.shape) - x.ndim) + x.shape).transpose(self.order)


def _within(x: np.ndarray, index: Index) -> Index:
    """A block's index in an array that broadcasts."""
    return tuple([each if n > 1 else _ALL for each, n in zip(index, x.shape, strict=False)])


def _blocks(operands: list[Any], shape: Shape, cut: int, room: int) -> Iterator[Block]:
    """A block has one place of each axis before ``cut``, and up to ``room`` elements."""
    rest, lead = shape[cut + 1 :], (1,) * cut
    rows = min(room // math.prod(rest), shape[cut])
    arrays = [i for i, x in enumerate(operands) if type(x) is np.ndarray and x.size > 1]
    whole = [i for i in arrays if operands[i].shape[: cut + 1] == shape[: cut + 1]]
    same = [i for i in arrays if i not in whole and math.prod(operands[i].shape[: cut + 1]) == 1]
    others = [i for i in arrays if i not in whole + same]
    # What all blocks share is repeated once to a good length: NumPy is slow over short rows.
    repeats, operands = 1 if math.prod(rest) >= _LONG_ROW else rows, operands[:]
    for i in same:
        operands[i] = np.broadcast_to(operands[i], (*lead, repeats, *rest)).copy()
    for place in np.ndindex(shape[:cut]):
        before = tuple(slice(i, i + 1) for i in place)
        for start in range(0, shape[cut], rows):
            index, height = (*before, slice(start, start + rows)), min(rows, shape[cut] - start)
            parts = operands[:]
            for i in whole:
                parts[i] = parts[i][index]
            for i in others:
                parts[i] = parts[i][_within(parts[i], index)]
            for i in same if height < repeats else ():
                parts[i] = parts[i][(_ALL,) * cut + (slice(height),)]
            yield index, (*lead, height, *rest), parts
