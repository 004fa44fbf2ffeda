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
from .runtime import Array, cupy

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

    def settle(self, array: Array) -> None:
        self.array, self.operands = array, ()


def hold(array: Array) -> Pending:
    """A box around a finished array, host or device, whose owner can swap in a copy."""
    box = Pending("", (), array.shape, array.dtype)
    box.array = array
    return box


def force(value: Any) -> Any:
    """The array behind a `Pending`. Anything else is returned as it is."""
    if not isinstance(value, Pending):
        return value
    if value.array is None:
        evaluate([value])
    return value.array


def is_waiting(value: Any) -> bool:
    """Whether this is an elementwise expression that has not been computed."""
    return isinstance(value, Pending) and value.array is None


def defer(code: str, operands: Sequence[Any], shape: Shape, dtype: np.dtype) -> Array:
    """The result of an elementwise C expression over operands that broadcast to ``shape``."""
    result = Pending(code, operands, shape, dtype)
    reads, steps = 0, 1
    for operand in operands:
        if isinstance(operand, Pending) and operand.array is None:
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
        self._terms: list[Any] = []
        self._operands: list[Any] = []
        self._positions: dict[int, int] = {}
        self._wide = False
        results = tuple([self._add(value) for value in values])
        stored: list[np.dtype | None] = [None] * len(values)
        for j, position in enumerate(store):
            stored[position] = (values[position] if into is None else into[j]).dtype
        self.code = code = codegen.generate(
            tuple(self._terms), results, tuple(stored), shape, order, columns, self._wide
        )
        self._settles = [values[position] for position in store] if into is None else ()
        self.outputs = into or [
            layout.empty(cupy, shape, value.dtype, code.order) for value in self._settles
        ]

    def _add(self, value: Any) -> int:
        if isinstance(value, Pending) and value.array is not None:
            value = value.array
        term: Any = None
        if isinstance(value, float):
            self._operands.append(value)
        elif id(value) in self._positions:
            return self._positions[id(value)]
        else:
            if isinstance(value, Pending):
                term = (value.code, tuple([self._add(operand) for operand in value.operands]))
                self._wide |= value.dtype.itemsize == 8
            else:
                term = (value.shape, value.strides, value.dtype, not value.data.ptr & 15)
                self._operands.append(value)
            self._positions[id(value)] = len(self._terms)
        self._terms.append(term)
        return len(self._terms) - 1

    def launch(
        self, file: str, name: str, grid: Shape, block: Shape, *args: Any, macros: str = ""
    ) -> None:
        """Run a kernel whose parameters are ``args``, then ``OUTPUTS PARAMETERS``."""
        kernel = _kernel(file, name, self.code.macros, macros)
        kernel(grid, block, (*args, *self.outputs, *self._operands, *self.code.extents))
        self._settle()

    def _settle(self) -> None:
        for value, array in zip(self._settles, self.outputs, strict=False):
            if is_waiting(value):
                value.settle(array)

    def write(self, count: int) -> Sequence[Array]:
        """Do nothing but store."""
        if count:
            grid = _grid(count, self.code.lanes, self.code.columns)
            self.launch("elementwise.cu", "evaluate", grid, (_THREADS,), count, self.code.columns)
        else:
            self._settle()
        return self.outputs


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
    first = values[0]
    return Source(values, first.shape, order, store=range(len(values))).write(first.size)


def copy(value: Array, order: Order | None = None) -> Array:
    """A new dense array with the same values; by default in the same order."""
    if not runtime.is_float(value.dtype):
        return value.copy()
    return evaluate([Pending("{0}", (value,), value.shape, value.dtype)], order)[0]


def dense(value: Array, order: Order | None = None) -> Array:
    """The value as an aligned array that fills its memory in ``order``, by default row-major."""
    order = layout.row_major(value.ndim) if order is None else order
    if is_waiting(value):
        return evaluate([value], order)[0]
    array = force(value)
    return (
        array if layout.is_dense(array, order) and not array.data.ptr & 15 else copy(array, order)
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
