"""Elementwise formulas, and their sums and maxima, over host arrays of any layout.

A formula is a function of arrays, numbers and None, written with NumPy's operators and ufuncs. It
is traced once, so it has to be the same object on each call and to depend on nothing else. Large
arrays go through one compiled loop or, without Numba, through NumPy in blocks. Either way 16-bit
values are computed in 32 bits, and long sums in 64.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .. import config
from ..base import layout
from ..base.dtypes import FLOAT32, FLOAT64
from ..base.layout import Order, Shape
from . import blocks, buffers, copies, jit, loops, terms
from .blocks import FEW_TERMS, Blocks, add_up, count

Operand = np.ndarray | float | None
Formula = Callable[..., Any]

SMALL = 1024  # Elements in each operand, below which planning takes longer than NumPy does.
_SHORT, _LONG, _LONGER = 9, 64, 512  # Lengths of the innermost loop. LLVM interleaves up to 8.
_BUFFERED = 8192  # NumPy copies shorter ones to a buffer first, which halves its speed.
_QUICK_IN_NUMPY = {"add", "subtract", "multiply", "divide", "negative", "square", "absolute"}
_EXACT_IN_NUMPY = {"exp", "expm1", "log", "log1p", "tanh", "sqrt"}


class _Layout(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: np.dtype

    def steps(self, ndim: int) -> Shape:
        """The strides in elements, after broadcasting to this many axes."""
        size = self.dtype.itemsize
        own = [s // size if n > 1 else 0 for n, s in zip(self.shape, self.strides, strict=True)]
        return (0,) * (ndim - len(own)) + tuple(own)


class _Plan(NamedTuple):
    """A formula's loop for operands of certain layouts.

    Attributes:
        flatteners: For each operand that is used, its position and how to give it to the loop.
        memory: The shape of a result in the order in which it lies in memory.
        axes: The transpose from there to the result.
    """

    nest: loops.Nest
    loop: jit.Function
    table: np.ndarray
    flatteners: list[tuple[int, Callable[[Any], Any]]]
    memory: Shape
    axes: Order

    def run(self, operands: Sequence[Operand], factor: float) -> list[np.ndarray]:
        nest, dtype = self.nest, np.dtype(self.nest.result.dtype)
        results = [buffers.empty([math.prod(self.memory)], dtype) for _ in nest.body.results]
        for result in results if nest.fold else ():
            result.fill(0 if nest.fold == "sum" else -np.inf)
        flat = [flatten(operands[position]) for position, flatten in self.flatteners]
        self.loop(self.table, factor, *results, *flat)
        if nest.fold == "sum":
            late = nest.result.moves and factor != 1
            results = [(y * factor if late else y).astype(nest.dtype, copy=False) for y in results]
        return [result.reshape(self.memory).transpose(self.axes) for result in results]

    @property
    def body(self) -> terms.Body:
        return self.nest.body


def _flat_copy(x: np.ndarray, order: Order) -> np.ndarray:
    return copies.row_major(x.transpose(order)).ravel()


def _reading(x: _Layout, order: Order, fastest: int) -> tuple[Shape, Callable[[Any], Any]]:
    """The steps by which the loops walk an operand, and how it becomes a flat array."""
    steps, size = x.steps(len(order)), x.dtype.itemsize
    shape = (1,) * (len(order) - len(x.shape)) + x.shape
    if steps[fastest] not in (0, 1) or min(steps) < 0 or any(s % size for s in x.strides):
        copied = _Layout(shape, layout.dense_strides(shape, order, size), x.dtype)
        return copied.steps(len(order)), lambda array: _flat_copy(array.reshape(shape), order)
    if layout.order_of(x.shape, x.strides, size) is not None:
        return steps, lambda array: array.ravel("K")
    span = 1 + sum((n - 1) * step for n, step in zip(shape, steps, strict=True))
    return steps, lambda array: as_strided(array, (span,), (size,))


def _memory_order(shape: Shape, arrays: list[_Layout]) -> Order:
    """That of the last operand among those that are spread over most elements."""

    def extent(steps: Shape) -> int:
        return math.prod(n for n, step in zip(shape, steps, strict=True) if step)

    steps = max((x.steps(len(shape)) for x in reversed(arrays)), key=extent)
    spread = [axis for axis, step in enumerate(steps) if step]
    by_step = iter(sorted(spread, key=lambda axis: -abs(steps[axis])))
    return tuple(next(by_step) if step else axis for axis, step in enumerate(steps))


def _merged(columns: list[list[int]]) -> np.ndarray:
    """The table for loops given as a length and steps, with neighbours joined where they can be."""
    joined: list[list[int]] = []
    for n, *steps in columns:
        if joined and joined[-1][1:] == [n * step for step in steps]:
            n *= joined.pop()[0]
        joined.append([n, *steps])
    idle = [1] + [0] * (len(joined[0]) - 1)  # So that most layouts share one compiled loop.
    return np.array([idle] * (3 - len(joined)) + joined, np.int64).T.copy()


_trace = functools.cache(terms.trace)


@functools.lru_cache(maxsize=4096)
def _plan(
    formula: Formula, layouts: tuple, fold: loops.Fold, axes: Shape, scaled: bool, use_numba: bool
) -> _Plan | Blocks | None:
    """None if the formula is simply to be called."""
    given = {i: _Layout(*each) for i, each in enumerate(layouts) if type(each) is tuple}
    dtype = np.result_type(*(x.dtype for x in given.values()))
    if dtype not in (FLOAT32, FLOAT64):
        return None
    body = _trace(formula, tuple(each is not None for each in layouts), dtype)
    if body is None or not (arrays := [given[i] for i in body.used if i in given]):
        return None
    if any(i not in given and layouts[i] is not float for i in body.used):
        return None
    shape = np.broadcast_shapes(*(x.shape for x in given.values()))
    order = _memory_order(shape, arrays)
    if not (use_numba and jit.available(math.prod(shape))):
        has_temporaries = fold == "sum" or (fold is None and len(body.steps) > 2)
        worthwhile = has_temporaries and math.prod(shape) >= 6 * blocks.ELEMENTS
        return Blocks(formula, body, shape, order, dtype, axes) if worthwhile else None
    walked = [axis for axis in order if shape[axis] > 1]
    kept = tuple(1 if axis in axes else n for axis, n in enumerate(shape))
    result = _Layout(kept, layout.dense_strides(kept, order, dtype.itemsize), dtype)
    number = (0,) * len(shape), dtype.type
    reads = [_reading(given[i], order, walked[-1]) if i in given else number for i in body.used]
    rows = [shape, result.steps(len(shape)), *(steps for steps, _ in reads)]
    table = _merged([[row[axis] for row in rows] for axis in walked])
    length = int(table[0, -1])
    if fold == "max" and not body.steps and length >= _LONGER:
        return None
    if fold is None and len(body.steps) <= 1:
        least = _LONG if math.prod(shape) < 16 * _BUFFERED else _BUFFERED
        quick = _EXACT_IN_NUMPY | (_QUICK_IN_NUMPY if length >= least else set())
        if quick.issuperset(body.steps):
            return None

    def access(row: int, kind: np.dtype) -> loops.Access:
        row_step, step = table[row, -2:].tolist()
        regular = length < _SHORT and row_step in (0, 1, length)
        return loops.Access(kind.name, step == 1, row_step if regular else None)

    # A run of the innermost loop is added up in 64 bits anyway.
    runs = count(shape, axes) // (1 if table[1, -1] else length)
    wide = fold == "sum" and (runs > FEW_TERMS or (scaled and runs > 1))
    nest = loops.Nest(
        body,
        dtype.name,
        tuple(
            access(row, given[i].dtype) if i in given else loops.Access(None)
            for row, i in enumerate(body.used, 2)
        ),
        access(1, FLOAT64 if wide else dtype),
        table.shape[1],
        length if length < _SHORT else None,
        fold,
    )
    flatteners = [(i, flatten) for i, (_, flatten) in zip(body.used, reads, strict=True)]
    memory = tuple(kept[axis] for axis in order)
    return _Plan(nest, loops.compiled(nest), table, flatteners, memory, layout.inverse(order))


def is_small(operands: Sequence[object]) -> bool:
    """Whether NumPy is simply to be called: no array is large or has 16 bits."""
    for x in operands:
        if type(x) is np.ndarray and (x.size >= SMALL or x.itemsize == 2):
            return False
    return True


def widened(x: Any) -> Any:
    """A 16-bit array in 32 bits. Anything else passes through."""
    return x.astype(FLOAT32) if type(x) is np.ndarray and x.itemsize == 2 else x


def _planned(
    formula: Formula, operands: tuple[Operand, ...], *how: object
) -> tuple[_Plan | Blocks | None, tuple[Operand, ...]]:
    if is_small(operands):
        return None, operands
    operands = tuple(map(widened, operands))
    layouts: list[Any] = [
        (x.shape, x.strides, x.dtype) if type(x) is np.ndarray else None if x is None else type(x)
        for x in operands
    ]
    buffers.calm_allocator()
    return _plan(formula, tuple(layouts), *how, config.use_numba), operands


def evaluate(formula: Formula, *operands: Operand) -> Any:
    """``formula(*operands)``. Nodes and device arrays go straight to the formula."""
    plan, operands = _planned(formula, operands, None, (), False)
    if plan is None:
        return formula(*operands)
    results = plan.run(operands, 1.0)
    return tuple(results) if plan.body.several else results[0]


def masked(keep: np.ndarray, x: np.ndarray) -> np.ndarray:
    """``np.where(keep, x, 0)`` in a formula. NumPy's own takes a slow branch for each element."""
    if type(x) is np.ndarray and x.dtype.kind == "f":
        return (x.view(f"i{x.itemsize}") * keep).view(x.dtype)
    return np.where(keep, x, 0)


def itself(x: np.ndarray) -> np.ndarray:
    return x


def copy(x: np.ndarray) -> np.ndarray:
    """``np.array``, which is slow over short rows."""
    compiles = buffers.is_large(x) and x.dtype.char in "fd" and jit.available(x.size)
    return evaluate(np.positive, x) if compiles else np.array(x)


def total(formula: Formula, *operands: Operand, axes: Shape, factor: float = 1.0) -> Any:
    """``factor`` times the sum of the formula's values, or of each of several. The axes stay."""
    plan, operands = _planned(formula, operands, "sum", axes, factor != 1)
    if plan is None:
        values = formula(*operands)
        if type(values) is tuple:
            return tuple(add_up(each, axes, factor) for each in values)
        return add_up(values, axes, factor)
    sums = plan.run(operands, factor)
    return tuple(sums) if plan.body.several else sums[0]


def peak(formula: Formula, *operands: Operand, axes: Shape) -> np.ndarray:
    """The largest of the formula's values, or NaN if one is. The axes stay."""
    plan, operands = _planned(formula, operands, "max", axes, False)
    if plan is None:
        return np.maximum.reduce(formula(*operands), axes, keepdims=True, initial=-np.inf)
    return plan.run(operands, 1.0)[0]
