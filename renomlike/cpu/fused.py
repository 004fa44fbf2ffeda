"""Elementwise formulas, and their sums and maxima, over host arrays of any layout.

A formula is a function of arrays, numbers and None, written with NumPy's operators and ufuncs. It
is traced once, so it has to be the same object on each call and to depend on nothing else. Large
arrays go through one compiled loop or, without Numba, through NumPy in blocks. Either way 16-bit
values are computed in 32 bits, and long sums in 64, from short ones.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray  # Quicker to look up than np.ndarray.
from numpy.lib.stride_tricks import as_strided

from .. import config
from ..base import layout
from ..base.dtypes import FLOAT32, FLOAT64
from ..base.layout import Order, Shape
from . import blocks, buffers, halves, jit, loops, terms, threads, transposes
from .blocks import Blocks, add_up, count
from .parts import in_parts

Operand = np.ndarray | float | None
Formula = Callable[..., Any]

SMALL = 1024  # Elements in each operand, below which planning takes longer than NumPy does.
SIDE = 256  # The same for a column, which broadcasting may make a square.
MIDDLING = 8192  # Elements from which a loop makes up for its planning, if NumPy needs several.
_LONG, _LONGER = 64, 512  # Lengths of the innermost loop.
SHARED = 4 * threads.LOOP_GRAIN  # Elements from which threads beat NumPy at what it does best.
_QUICK_IN_NUMPY = set("add subtract multiply divide positive negative square absolute".split())
# Alone, these keep NumPy's values: a loop would gain little, or miss a subnormal or a whole result.
_EXACT_IN_NUMPY = {
    FLOAT32: {"exp", "log", "sqrt", "sin", "cos", "tanh"},
    FLOAT64: {"exp", "log", "sqrt", "log10"},
}


class _Layout(NamedTuple):
    """An array, with ``steps`` for its strides in elements after broadcasting."""

    shape: Shape
    strides: Shape
    dtype: np.dtype
    steps: Shape


@functools.lru_cache(maxsize=4096)
def _layout(shape: Shape, strides: Shape, dtype: np.dtype, ndim: int) -> _Layout:
    own = [s // dtype.itemsize if n > 1 else 0 for n, s in zip(shape, strides, strict=True)]
    return _Layout(shape, strides, dtype, (0,) * (ndim - len(own)) + tuple(own))


def _dense(shape: Shape, order: Order, dtype: np.dtype) -> _Layout:
    return _layout(shape, layout.dense_strides(shape, order, dtype.itemsize), dtype, len(order))


class _Plan(NamedTuple):
    """A formula's loop for operands of certain layouts.

    Attributes:
        flatteners: For each operand that is used, its position and how to give it to the loop.
        memory: The shape of a result in the order in which it lies in memory.
        axes: The transpose from there to the result.
        dtype: That of the results as the loop writes them.
        copies: How many of each result there are, if each part has its own; else 1.
        work: For `threads.run`.
    """

    body: terms.Body
    nest: loops.Nest
    loop: jit.Function
    table: np.ndarray
    flatteners: list[tuple[int, Callable[[Any], Any]]]
    memory: Shape
    axes: Order
    dtype: np.dtype
    copies: int
    work: int

    def run(self, operands: Sequence[Operand], factor: float) -> list[np.ndarray]:
        fold, size = self.nest.fold, self.copies * math.prod(self.memory)
        allocate = buffers.zeros if fold == "sum" else buffers.empty
        results = [allocate((size,), self.dtype) for _ in self.body.results]
        if fold == "max":
            results[0].fill(-np.inf)
        self.write(results, operands, factor)
        return [self._finished(y, factor) for y in results]

    def _finished(self, y: np.ndarray, factor: float) -> np.ndarray:
        """A result as the loop has left it, in its proper type and shape."""
        nest = self.nest
        if self.copies > 1:
            combine = np.add if nest.fold == "sum" else np.maximum
            y = combine.reduce(y.reshape(self.copies, -1))
        if factor != 1 and nest.result.moves:
            y = y * factor
        if factor != 1 or nest.result.dtype != nest.dtype:
            y = y.astype(nest.dtype, copy=False)
        return y.reshape(self.memory).transpose(self.axes)

    def write(self, results: list[np.ndarray], operands: Sequence[Operand], factor: float) -> None:
        flat = [flatten(operands[position]) for position, flatten in self.flatteners]
        threads.run(self.loop, self.work, self.table, factor, *results, *flat)


def _flat_copy(x: np.ndarray, order: Order) -> np.ndarray:
    return transposes.row_major(x.transpose(order)).ravel()


def _forwards(x: np.ndarray) -> tuple[slice, ...]:
    """The index that turns round the axes which run backwards in memory."""
    return tuple([slice(None, None, -1 if stride < 0 else 1) for stride in x.strides])


def _span(x: np.ndarray) -> np.ndarray:
    """The memory from the lowest element to the highest."""
    if x.flags.forc:
        return x.ravel("K")
    x = x[_forwards(x)]
    last = sum(map(operator.mul, x.shape, x.strides)) - sum(x.strides)
    return as_strided(x, (last // x.itemsize + 1,), (x.itemsize,))


@functools.lru_cache(maxsize=4096)
def _reading(x: _Layout, order: Order, fastest: int) -> tuple[Shape, Callable[[Any], Any]]:
    """The steps by which the loops walk an operand, and how it becomes a flat array."""
    size, shape = x.dtype.itemsize, (1,) * (len(order) - len(x.shape)) + x.shape
    if abs(x.steps[fastest]) > 1 or any(s % size for s in x.strides):
        steps = _dense(shape, order, x.dtype).steps
        return steps, lambda array: _flat_copy(array.reshape(shape), order)
    if layout.order_of(x.shape, x.strides, size) is not None:
        return x.steps, operator.methodcaller("ravel", "K")
    return x.steps, _span


@functools.lru_cache(maxsize=4096)
def _memory_order(shape: Shape, *arrays: Shape) -> Order:
    """From arrays' steps, that of the last among those that are spread over most elements."""
    steps = max(reversed(arrays), key=lambda each: math.prod(itertools.compress(shape, each)))
    spread = [axis for axis, step in enumerate(steps) if step]
    by_step = iter(sorted(spread, key=lambda axis: -abs(steps[axis])))
    return tuple([next(by_step) if step else axis for axis, step in enumerate(steps)])


def _merged(columns: list[Shape]) -> loops.Table:
    """The table for loops given as a length and steps, with neighbours joined where they can be."""
    joined: list[list[int]] = []
    for n, *steps in columns:
        if joined and joined[-1][1:] == [n * step for step in steps]:
            n *= joined.pop()[0]
        joined.append([n, *steps])
    idle = [1] + [0] * (len(joined[0]) - 1)  # So that most layouts share one compiled loop.
    return list(map(list, zip(*[idle] * (3 - len(joined)), *joined, strict=True)))


def _is_quick_in_numpy(body: terms.Body, fold: loops.Fold, length: int) -> bool:
    """Whether one call of NumPy does it as soon as a loop whose innermost has this length."""
    if fold == "max":
        return not body.steps and length >= _LONGER
    simple = fold is None and len(body.steps) == 1 and body.steps[0] in _QUICK_IN_NUMPY
    return simple and length >= _LONG


_trace = functools.cache(terms.trace)
_broadcast = functools.lru_cache(maxsize=4096)(np.broadcast_shapes)


@functools.lru_cache(maxsize=4096)
def _plan(
    formula: Formula,
    layouts: tuple,
    use_numba: bool,
    fold: loops.Fold = None,
    axes: Shape = (),
    scaled: bool = False,
    stores: bool = False,
) -> _Plan | Blocks | None:
    """None if the formula is simply to be called. With ``stores`` it fills the first operand."""
    buffers.calm_allocator()
    found = {i: each for i, each in enumerate(layouts) if type(each) is tuple}
    shapes, _, dtypes = zip(*found.values(), strict=True)
    if (dtype := np.result_type(*dtypes)) not in (FLOAT32, FLOAT64):
        return None
    body = _trace(formula, tuple([each is not None for each in layouts]), dtype, fold is not None)
    if body is None or found.keys().isdisjoint(body.used):
        return None
    if any([i not in found and layouts[i] is not float for i in body.used]):
        return None
    shape = _broadcast(*shapes) if len(set(shapes)) > 1 else shapes[0]
    size, given = math.prod(shape), {i: _layout(*each, len(shape)) for i, each in found.items()}
    order = _memory_order(
        shape, *[given[i].steps for i in ([0] if stores else body.used) if i in given]
    )
    fast = use_numba and jit.available(size)
    exact = fold is None and len(body.calls) == 1 and body.steps[0] in _EXACT_IN_NUMPY[dtype]
    if not (fast and body.compiles) or exact:
        gains = fold == "sum" or (fold is None and (fast or len(body.calls) > 1))
        worthwhile = gains and size >= 6 * blocks.ELEMENTS
        return Blocks(formula, body, shape, order, dtype, axes) if worthwhile else None
    walked = [axis for axis in order if shape[axis] > 1]
    kept = tuple([1 if axis in axes else n for axis, n in enumerate(shape)])
    result = given[0] if stores else _dense(kept, order, dtype)
    if stores and result.steps[walked[-1]] != 1:
        return None
    number = (0,) * len(shape), dtype.type
    reads = [_reading(given[i], order, walked[-1]) if i in given else number for i in body.used]
    steps, flatten = zip(*reads, strict=True)
    columns = list(zip(shape, result.steps, *steps, strict=True))
    table = _merged([columns[axis] for axis in walked])
    if size < SHARED and _is_quick_in_numpy(body, fold, table[0][-1]):
        return None
    table = loops.with_parts(table, math.prod(kept))
    kinds = [given[i].dtype if i in given else None for i in body.used]
    nest = loops.nest_for(body, dtype, kinds, table, fold, count(shape, axes), scaled)
    flatteners = list(zip(body.used, flatten, strict=True))
    memory, parts, apart = tuple([kept[axis] for axis in order]), table[0][-1], table[1][-1]
    results = memory, layout.inverse(order), np.dtype(nest.result.dtype), parts if apart else 1
    work = parts * threads.LOOP_GRAIN
    return _Plan(body, nest, loops.compiled(nest), np.array(table), flatteners, *results, work)


def _is_spread(x: np.ndarray, operands: Sequence[object]) -> bool:
    """Whether broadcasting makes the result large."""
    for other in operands:
        if type(other) is ndarray and other.shape != x.shape:
            given = [each for each in operands if type(each) is ndarray]
            return np.broadcast(*given).size >= SHARED
    return False


def is_small(operands: Sequence[object], least: int = SMALL) -> bool:
    """Whether NumPy is simply to be called: no array has 16 bits, and the result is not large.

    NumPy is slow over short or strided rows, so those count as large from `MIDDLING` elements.
    """
    for x in operands:
        if type(x) is ndarray and (x.size >= SIDE or x.itemsize == 2):
            if x.size >= least or x.itemsize == 2:
                return False
            if x.size >= MIDDLING and (x.shape[-1] < _LONG or x.strides[-1] != x.itemsize):
                return False
            if (x.size >= MIDDLING or 1 in x.shape[1:]) and _is_spread(x, operands):
                return False
    return True


def widened(x: Any) -> Any:
    """A 16-bit array in 32 bits. Anything else passes through."""
    return halves.cast(x, FLOAT32) if type(x) is ndarray and x.itemsize == 2 else x


def _planned(
    formula: Formula, operands: tuple[Operand, ...], *how: object
) -> tuple[_Plan | Blocks | None, tuple[Operand, ...]]:
    if is_small(operands):
        return None, operands
    layouts: list[Any] = []
    for x in operands:
        if type(x) is not ndarray:
            layouts.append(None if x is None else type(x))
        elif x.itemsize == 2:
            return _planned(formula, tuple(map(widened, operands)), *how)
        else:
            layouts.append((x.shape, x.strides, x.dtype))
    return _plan(formula, tuple(layouts), config.use_numba, *how), operands


def evaluate(formula: Formula, *operands: Operand) -> Any:
    """``formula(*operands)``. Nodes and device arrays go straight to the formula."""
    plan, operands = _planned(formula, operands)
    if plan is not None:
        results = plan.run(operands, 1.0)
        if not (plan.body.may_give_up and any(np.isnan(y).any() for y in results)):
            return plan.body.whole(results, operands)
    for x in operands:
        if type(x) is ndarray and x.dtype.kind == "c":  # No loop of ours takes them.
            return in_parts(formula, *operands, cost=4)
    return formula(*operands)


def _second(target: np.ndarray, x: np.ndarray) -> np.ndarray:
    return +x


def store(target: np.ndarray, x: np.ndarray, combine: np.ufunc | None = None) -> None:
    """``target[...] = x``, or ``combine(target, x)``. x does not overlap the target."""
    plan = None
    is_large = target.size >= MIDDLING and not is_small([target], SHARED // 2)
    if is_large and x.dtype == target.dtype and target.itemsize > 2:
        if min(target.strides) < 0:
            turn = _forwards(target)
            x, target = np.broadcast_to(x, target.shape)[turn], target[turn]
        plan, _ = _planned(combine or _second, (target, x), None, (), False, True)
    if type(plan) is _Plan:
        plan.write([_span(target)], [target, x], 1.0)
    elif combine is None:
        target[...] = x
    else:
        combine(target, x, out=target)


def masked(keep: np.ndarray, x: np.ndarray) -> np.ndarray:
    """``np.where(keep, x, 0)`` in a formula. NumPy's own takes a slow branch for each element."""
    if type(x) is ndarray and x.dtype.kind == "f":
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
    return plan.body.whole(plan.run(operands, factor), operands)


def peak(formula: Formula, *operands: Operand, axes: Shape) -> np.ndarray:
    """The largest of the formula's values, or NaN if one is. The axes stay."""
    plan, operands = _planned(formula, operands, "max", axes)
    if plan is None:
        return np.maximum.reduce(formula(*operands), axes, keepdims=True, initial=-np.inf)
    return plan.run(operands, 1.0)[0]
