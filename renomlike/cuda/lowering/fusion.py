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

from ... import config
from ...base import layout
from ...base.dtypes import FLOAT32, FLOAT64, is_float, promote
from ...base.layout import Arrangement, Order, Shape
from ...base.types import Array
from .. import runtime
from ..runtime import compiler, cupy
from . import codegen
from .pending import Buffer, Form, Pending, form, is_waiting

_MOST_STEPS = 12
_MOST_READS = 6
_THREADS = 256


def force(value: Any) -> Any:
    """The array behind a `Pending`. Anything else is returned as it is."""
    if not isinstance(value, Pending):
        return value
    array = value.array
    return settle(value).array if array is None else array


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
                settle(operand)
            else:
                operand.consumed = True
                reads += operand.reads
                steps += operand.steps
                continue
        if not isinstance(operand, float) and operand.shape == shape:
            reads += 1
    result.reads, result.steps = reads, steps
    return result if config.fusion else force(result)


def twin(value: Array) -> Array:
    """An equal value that can be computed, in a trial, while the original stays waiting."""
    if not is_waiting(value):
        return value
    other = Pending(value.code, tuple(map(twin, value.operands)), value.shape, value.dtype)
    other.reads, other.steps = value.reads, value.steps
    return other


def cast(value: Array, dtype: np.dtype) -> Array:
    """The value in another float type, pending."""
    if value.dtype == dtype:
        return value
    if dtype.kind == "c":  # Generated kernels know only real numbers.
        return (force(value) if value.dtype.kind == "c" else widened(value)).astype(dtype)
    exact = dtype.itemsize > value.dtype.itemsize
    code = "{0}" if exact else f"T({compiler.c_type(dtype)}({{0}}))"
    return defer(code, (value,), value.shape, dtype)


def widened(value: Array) -> Array:
    """The value as an array of at least float32."""
    return force(cast(value, promote(value.dtype, FLOAT32)))


class Source:
    """Values, pending or not, as a kernel reads them. `codegen` describes the kernel's side.

    Args:
        values: What becomes ``r0``, ``r1``... All are broadcast to ``shape``.
        shape: The shape that the kernel walks.
        order: Its memory order. None follows the operands.
        columns: Its row length, which ``V`` will divide. None follows the operands.
        store: Positions of the waiting values that ``STORE`` writes out, which settles them.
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
        self._operands: list[Any] = []
        results = _flatten(values, terms, self._operands, {})
        self._settles = [values[position] for position in store] if store and not into else ()
        stored = into or self._settles
        kept = tuple(zip(store, [value.dtype for value in stored], strict=True)) if store else ()
        self.code = code = codegen.generate(tuple(terms), results, kept, shape, order, columns)
        self._targets = into or (store and [cupy.cuda.alloc(out.nbytes) for out in code.outputs])

    def launch(
        self, file: str, name: str, grid: Shape, block: Shape, *args: Any, macros: str = ""
    ) -> None:
        """Run a kernel whose parameters are ``args``, then ``OUTPUTS PARAMETERS``."""
        code = self.code
        kernel = _kernel(file, name, code.macros, macros)
        if 0 not in grid:
            kernel(grid, block, (*args, *self._targets, *self._operands, *code.extents))
        if self._settles:
            for value, output, target in zip(
                self._settles, code.outputs, self._targets, strict=True
            ):
                if type(value) is Pending and value.array is None:
                    _become(value, output, target)

    def write(self, count: int) -> None:
        """Do nothing but store."""
        code = self.code
        grid = _grid(count, code.lanes, code.columns)
        self.launch("elementwise.cu", "evaluate", grid, (_THREADS,), count, code.columns)


def _become(value: Pending, output: Any, target: Any) -> None:
    value.__class__ = Buffer
    value.form, value.memory, value.made, value.operands = output, target, None, ()


def _flatten(
    values: Sequence[Any], terms: list[Any], operands: list[Any], seen: dict[Any, int]
) -> tuple[int, ...]:
    """Append the values' terms and operands, each once, and return where the values stand."""
    found: tuple[int, ...] = ()
    for value in values:
        if type(value) is Buffer and not value.form.flipped:
            if value not in seen:
                seen[value] = len(terms)
                terms.append(value.form)
                operands.append(value.memory)
        elif type(value) is Pending and value.array is None:
            if value not in seen:
                inner = _flatten(value.operands, terms, operands, seen)
                seen[value] = len(terms)
                terms.append((value.code, inner, value.dtype is FLOAT64))
        elif isinstance(value, float):
            operands.append(value)
            value = None  # Equal numbers stay apart, so that the code does not depend on them.
            seen[value] = len(terms)
            terms.append(None)
        else:
            array = force(value)
            value = id(array)
            if value not in seen:
                seen[value] = len(terms)
                terms.append((array.shape, array.strides, array.dtype, not array.data.ptr & 15))
                operands.append(array)
        found += (seen[value],)
    return found


@functools.cache
def _kernel(file: str, name: str, generated: str, macros: str) -> Any:
    return compiler.get(file, name, generated + macros)


@functools.lru_cache(maxsize=4096)
def _grid(count: int, lanes: int, columns: int) -> Shape:
    per_block = _THREADS * lanes
    needed = compiler.blocks(count, per_block)
    trips = min(max(needed // (16 * runtime.multiprocessors()), 1), 4)
    if trips == 1:
        return (needed,)
    multiple = columns // math.gcd(columns, per_block)  # Keeps each thread in one column.
    return (compiler.blocks(needed, trips * multiple) * multiple,)


def evaluate(values: Sequence[Pending], order: Order | None = None) -> Sequence[Array]:
    """Compute several waiting expressions of one shape in one kernel."""
    shape = values[0].shape
    Source(values, shape, order, None, range(len(values))).write(math.prod(shape))
    return [value.array for value in values]


class _Writer:
    """The launch that computes one kind of expression.

    Attributes:
        is_bare: Whether all operands are Buffers, so that their addresses decide the launch.
    """

    def __init__(
        self, terms: codegen.Terms, shape: Shape, dtype: np.dtype, order: Order | None
    ) -> None:
        code = codegen.generate(terms, (len(terms) - 1,), ((0, dtype),), shape, order, None)
        self._count, self._code, self.output = math.prod(shape), code, code.outputs[0]
        self._kernel = _kernel("elementwise.cu", "evaluate", code.macros, "")
        self._grid = _grid(self._count, code.lanes, code.columns)
        self.is_bare = all(type(term) is Form or (term and len(term) == 3) for term in terms)

    def launch(self, operands: Sequence[Any]) -> None:
        """The first operand is where the result goes."""
        if self._count:
            arguments = self._count, self._code.columns, *operands, *self._code.extents
            self._kernel(self._grid, (_THREADS,), arguments)


_writer = functools.lru_cache(maxsize=8192)(_Writer)


def settle(value: Pending, order: Order | None = None) -> Pending:
    """`evaluate` for one expression, which becomes a `Buffer`. Most launches come through here."""
    writer, operands = prepare(value, order)
    writer.launch(operands)
    return value


def prepare(value: Pending, order: Order | None) -> tuple[_Writer, list[Any]]:
    """`settle`, but for the launch, which the caller must make next."""
    terms: list[Any] = []
    operands: list[Any] = [None]
    _flatten((value,), terms, operands, {})
    writer = _writer(tuple(terms), value.shape, value.dtype, order)
    operands[0] = cupy.cuda.alloc(writer.output.nbytes)
    _become(value, writer.output, operands[0])
    return writer, operands


def copy(value: Array, order: Order | None = None) -> Array:
    """A new dense array with the same values; by default in the same order."""
    if not is_float(value.dtype):
        return value.copy()
    return settle(Pending("{0}", (value,), value.shape, value.dtype), order).array


def dense(value: Array, order: Order | None = None) -> Array:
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


def buffer(value: Array, order: Order) -> Pending:
    """`dense` for a value that goes straight to a kernel, as a `Buffer`."""
    if type(value) is Buffer and value.form.order == order and not value.form.flipped:
        return value
    if type(value) is Pending and value.array is None:
        return settle(value, order)
    array = dense(value, order)
    return Buffer(form(array.shape, array.dtype, order, (), 0), array.data, array)


def flip(value: Array, arrangement: Arrangement) -> Array:
    """`Arrangement.flip` for any value. The result shares its memory."""
    if not arrangement.flipped:
        return value
    if type(value) is not Buffer or value.form.flipped not in ((), arrangement.flipped):
        return arrangement.flip(force(value))
    return Buffer(_mirror(value.form, arrangement.flipped), value.memory)


@functools.lru_cache(maxsize=4096)
def _mirror(old: Form, axes: Shape) -> Form:
    return form(old.shape, old.dtype, old.order, () if old.flipped else axes, 0)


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
    if type(value) is Buffer and not value.form.flipped:
        return value.form.order
    array = force(value)
    return layout.order_of(array.shape, array.strides, array.itemsize) or layout.row_major(
        array.ndim
    )
