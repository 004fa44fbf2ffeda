"""Device results that stay pending until their consumer is known.

An elementwise op only notes its formula and operands. When something needs the values, the whole
chain becomes one kernel; a reduction, normalisation or pooling kernel can read the chain through a
`Source` so that it is never written at all. Gradients are pending in the same way, so the graph
knows nothing of fusion. ``config.fusion = False`` evaluates every op at once.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import config
from . import codegen, kernels, layout, runtime
from .layout import Order, Shape
from .runtime import FLOAT64, Array

_MOST_STEPS = 12
_MOST_READS = 6
_THREADS = 256


class Pending:
    """An array that may not have been computed yet. Its operands must never change.

    Attributes:
        array: The values, once they exist.
        code: A C expression over ``{0}``, ``{1}`` and so on.
        operands: Device arrays, Pendings and Python floats.
        reads: How many full-size arrays computing it would read.
        anchored: Whether backward keeps those arrays anyway, so that keeping this is free.
    """

    __slots__ = (
        "__weakref__",
        "anchored",
        "array",
        "code",
        "consumed",
        "dtype",
        "operands",
        "reads",
        "shape",
        "steps",
    )

    def __init__(self, code: str, operands: Sequence[Any], shape: Shape, dtype: np.dtype) -> None:
        self.array: Array = None
        self.code = code
        self.operands = operands
        self.shape = shape
        self.dtype = dtype
        self.reads = self.steps = 1
        self.consumed = self.anchored = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Row(Pending):
    """``block[j]`` of a row-major device array. The costly view is made only if it is asked for.

    Attributes:
        pointer: Its address, to pass to a kernel.
    """

    __slots__ = ("_block", "_position", "pointer", "term")

    def __init__(self, block: Array, position: int, pointer: Any, term: Any) -> None:
        self._block, self._position, self.pointer, self.term = block, position, pointer, term
        self.shape, self.dtype = term[0], term[2]

    @property
    def array(self) -> Array:
        return self._block[self._position]


def rows(block: Array) -> list[Row]:
    """The rows of a new row-major array, such as several statistics from one kernel."""
    start = block.data
    return [
        Row(block, j, start + offset, term)
        for j, offset, term in _row_terms(block.shape, block.dtype)
    ]


@functools.lru_cache(maxsize=4096)
def _row_terms(shape: Shape, dtype: np.dtype) -> list[tuple[int, int, Any]]:
    step, *strides = layout.dense_strides(shape, layout.row_major(len(shape)), dtype.itemsize)
    return [
        (j, j * step, (shape[1:], tuple(strides), dtype, not j * step & 15))
        for j in range(shape[0])
    ]


def hold(array: Array) -> Pending:
    """A box around a finished array, host or device, whose owner can swap in a copy."""
    box = Pending("", (), array.shape, array.dtype)
    box.array = array
    return box


def force(value: Any) -> Any:
    """The array behind a `Pending`. Anything else is returned as it is."""
    if not isinstance(value, Pending):
        return value
    array = value.array
    return evaluate([value])[0] if array is None else array


def is_waiting(value: Any) -> bool:
    """Whether this is an elementwise expression that has not been computed."""
    return type(value) is Pending and value.array is None


def defer(code: str, operands: Sequence[Any], shape: Shape, dtype: np.dtype) -> Array:
    """The result of an elementwise C expression over operands that broadcast to ``shape``."""
    result = Pending(code, operands, shape, dtype)
    reads, steps = 0, 1
    for operand in operands:
        if type(operand) is Pending and operand.array is None:
            if (
                operand.shape != shape
                or (operand.consumed and operand.reads > 1)  # Reading it again would cost more.
                or steps + operand.steps > _MOST_STEPS
                or reads + operand.reads > _MOST_READS
            ):
                evaluate([operand])
            else:
                operand.consumed = True
                reads += operand.reads
                steps += operand.steps
                continue
        if not isinstance(operand, float) and operand.shape == shape:
            reads += 1
    result.reads, result.steps = reads, steps
    return result if config.fusion else force(result)


def cast(value: Array, dtype: np.dtype) -> Array:
    """The value in another float type, pending."""
    if value.dtype == dtype:
        return value
    exact = dtype.itemsize > value.dtype.itemsize
    code = "{0}" if exact else f"T({kernels.c_type(dtype)}({{0}}))"
    return defer(code, (value,), value.shape, dtype)


class Source:
    """Values, pending or not, as a kernel reads them. `codegen` describes the kernel's side.

    Args:
        values: What becomes ``r0``, ``r1``... All are broadcast to ``shape``.
        shape: The shape that the kernel walks.
        order: Its memory order. None follows the operands.
        columns: Its row length, which ``V`` will divide. None follows the operands.
        store: Positions of the values that ``STORE`` writes out, to ``outputs``. A `Pending` among
            them is settled by `launch`.
        into: Arrays to store to, dense in ``order``, in place of new ones.
    """

    def __init__(
        self,
        values: Sequence[Array],
        shape: Shape,
        order: Order | None = None,
        columns: int | None = None,
        store: Sequence[int] = (),
        into: Sequence[Array] | None = None,
    ) -> None:
        terms: list[Any] = []
        self._operands = operands = []
        results = _flatten(values, terms, operands, {})
        stored: list[np.dtype | None] = [None] * len(values)
        self._settles = settles = []
        for j, position in enumerate(store):
            if into is None:
                settles.append(values[position])
            stored[position] = (values[position] if into is None else into[j]).dtype
        self.code = code = codegen.generate(
            tuple(terms), results, tuple(stored), shape, order, columns
        )
        self.outputs = into or [make() for make in code.makers]

    def launch(
        self, file: str, name: str, grid: Shape, block: Shape, *args: Any, macros: str = ""
    ) -> None:
        """Run a kernel whose parameters are ``args``, then ``OUTPUTS PARAMETERS``."""
        code = self.code
        kernel = _kernel(file, name, code.macros, macros)
        kernel(grid, block, (*args, *self.outputs, *self._operands, *code.extents))
        if self._settles:
            self._settle()

    def _settle(self) -> None:
        for j, value in enumerate(self._settles):
            if type(value) is Pending and value.array is None:
                value.array, value.operands = self.outputs[j], ()

    def write(self, count: int) -> Sequence[Array]:
        """Do nothing but store."""
        if count:
            grid = _grid(count, self.code.lanes, self.code.columns)
            self.launch("elementwise.cu", "evaluate", grid, (_THREADS,), count, self.code.columns)
        else:
            self._settle()
        return self.outputs


def _flatten(
    values: Sequence[Any], terms: list[Any], operands: list[Any], positions: dict[int, int]
) -> tuple[int, ...]:
    """Append the values' terms and operands, each once, and return where the values stand."""
    found = []
    for value in values:
        kind = type(value)
        if kind is Pending and value.array is not None:
            value = value.array
            kind = None
        position = positions.get(id(value))
        if position is None:
            if kind is Pending:
                inner = _flatten(value.operands, terms, operands, positions)
                term: Any = value.code, inner, value.dtype is FLOAT64
            elif kind is Row:
                term = value.term
                operands.append(value.pointer)
            elif isinstance(value, float):
                found.append(len(terms))  # Equal numbers stay apart, so that the code is the same.
                terms.append(None)
                operands.append(value)
                continue
            else:
                term = value.shape, value.strides, value.dtype, not value.data.ptr & 15
                operands.append(value)
            position = positions[id(value)] = len(terms)
            terms.append(term)
        found.append(position)
    return tuple(found)


@functools.cache
def _kernel(file: str, name: str, generated: str, macros: str) -> Any:
    return kernels.get(file, name, generated + macros)


@functools.lru_cache(maxsize=4096)
def _grid(count: int, lanes: int, columns: int) -> Shape:
    per_block = _THREADS * lanes
    needed = kernels.blocks(count, per_block)
    trips = min(max(needed // (16 * runtime.multiprocessors()), 1), 4)
    if trips == 1:
        return (needed,)
    multiple = columns // math.gcd(columns, per_block)  # Keeps each thread in one column.
    return (kernels.blocks(needed, trips * multiple) * multiple,)


def evaluate(values: Sequence[Pending], order: Order | None = None) -> Sequence[Array]:
    """Compute several expressions of one shape in one kernel, into new arrays."""
    shape = values[0].shape
    return Source(values, shape, order, None, range(len(values))).write(math.prod(shape))


def copy(value: Array, order: Order | None = None) -> Array:
    """A new dense array with the same values; by default in the same order."""
    if not runtime.is_float(value.dtype):
        return value.copy()
    return evaluate([Pending("{0}", (value,), value.shape, value.dtype)], order)[0]


def dense(value: Array, order: Order | None = None) -> Array:
    """The value as an aligned array that fills its memory in ``order``, by default row-major."""
    if order is None:
        order = layout.row_major(value.ndim)
    if isinstance(value, Pending):
        array = value.array
        if array is None:
            return evaluate([value], order)[0]
        value = array
    return (
        value if layout.is_dense(value, order) and not value.data.ptr & 15 else copy(value, order)
    )


def assign(target: Array, value: Array) -> None:
    """Overwrite a float array with a value that broadcasts to it and does not read it."""
    order = layout.order_of(target.shape, target.strides, target.itemsize)
    if order is None or target.data.ptr & 15:
        target[...] = force(value)
    else:
        Source([value], target.shape, order, store=[0], into=[target]).write(target.size)


def full(shape: Shape, number: float, dtype: np.dtype) -> Array:
    """An array of one number, pending."""
    return defer("{0}", (float(number),), shape, dtype)


def natural_order(value: Array) -> Order:
    """The memory order that the value has, or would get if it were computed now."""
    if is_waiting(value):
        return Source([value], value.shape).code.order
    array = force(value)
    return layout.order_of(array.shape, array.strides, array.itemsize) or layout.row_major(
        array.ndim
    )
