"""Kernels that walk many tensors in one launch. See ``optimizer.cu``."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...base import layout
from ...base.dtypes import FLOAT32, FLOAT64, is_float, promote
from ...base.layout import Arrangement, Shape
from ...base.types import CupyArray
from ...expr.trace import Formula
from .. import runtime
from ..lowering import fusion
from ..lowering.pending import Buffer, Pending
from ..runtime import compiler, cupy

_FILE = "optimizer.cu"
_THREADS, _LANES = 256, 4
_CHUNK = _THREADS * _LANES
_CAPACITIES = 16, 80  # Tensors in a launch. A kernel's arguments must fit in 4 KB.
_KINDS = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 3}
_SCALED = 4  # Added to a gradient's kind.
_PRODUCT = Formula.of(np.multiply, 2)  # An object of its own, so that it can be recognised.
ROW, _ROWS_AT_ONCE = 16, 8


_kind = functools.cache(lambda dtype: _KINDS[dtype.name])


class StateBuffer:
    """One tensor's optimizer state: its arrays, each padded to whole packs, then its counts.

    Each block keeps a count of its own, so that advancing them takes no second launch.
    """

    def __init__(self, shape: Shape, slots: int, dtype: np.dtype, arrangement: Arrangement) -> None:
        self.shape, self.slots, self.arrangement = shape, slots, arrangement
        self._size = math.prod(shape)
        self._padded = compiler.blocks(self._size, _LANES) * _LANES
        counts = max(compiler.blocks(self._size, _CHUNK), 1)
        self.memory = cupy.zeros(slots * self._padded + counts, dtype)
        self.first: CupyArray = self._slot(self.memory, 0) if slots else None

    def _slot(self, memory: CupyArray, slot: int) -> CupyArray:
        flat = memory[slot * self._padded : slot * self._padded + self._size]
        lengths = tuple(self.shape[axis] for axis in self.arrangement.order)
        return self.arrangement.from_memory(flat.reshape(lengths))

    def _counts(self, memory: np.ndarray) -> np.ndarray:
        return memory[self.slots * self._padded :].view(np.uint32)

    def read(self) -> tuple[np.ndarray, int]:
        memory = runtime.download(self.memory)
        values = np.empty((self.slots, *self.shape), memory.dtype)
        for slot in range(self.slots):
            values[slot] = self._slot(memory, slot)
        return values, int(self._counts(memory)[0])

    def read_count(self) -> int:
        return int(runtime.download(self.memory[-1:]).view(np.uint32)[0])

    def write(self, values: np.ndarray, count: int) -> None:
        memory = np.zeros(self.memory.shape, self.memory.dtype)
        for slot in range(self.slots):
            self._slot(memory, slot)[...] = values[slot]
        self._counts(memory)[:] = count
        self.memory.set(memory)


class Settings:
    """Rows of numbers on the device. They travel as a kernel's argument, and only if changed."""

    def __init__(self, count: int) -> None:
        batches = compiler.blocks(count, _ROWS_AT_ONCE)
        self._staged = np.zeros((batches, _ROWS_AT_ONCE * ROW))
        self.array = runtime.lasting(lambda: cupy.empty((batches, _ROWS_AT_ONCE, ROW), FLOAT64))
        self._rows: Any = None

    def refresh(self, rows: Sequence[tuple[float, ...]]) -> None:
        if rows == self._rows:
            return
        staged = self._staged.reshape(-1, ROW)
        staged[: len(rows), : len(rows[0])] = rows
        kernel = _kernel("set_rows", FLOAT64, _CAPACITIES[0])
        for batch in range(len(self._staged)):
            arguments = compiler.by_value(self._staged[batch]), self.array, batch
            kernel((1,), (_ROWS_AT_ONCE * ROW,), arguments)
        self._rows = rows


def macros(dtype: np.dtype, capacity: int, extra: str = "") -> str:
    """What ``optimizer.cu`` needs for weights of this type."""
    compute = promote(dtype, FLOAT32)
    sizes = {"THREADS": _THREADS, "CAPACITY": capacity, "ROW": ROW, "ROWS": _ROWS_AT_ONCE}
    return compiler.define(T=compute, V=_LANES, W=dtype, W_BYTES=dtype.itemsize, **sizes) + extra


@functools.cache
def _kernel(name: str, dtype: np.dtype, capacity: int, extra: str = "") -> Callable:
    return compiler.get(_FILE, name, macros(dtype, capacity, extra))


def launch_one_thread(name: str, extra: str, *arguments: object) -> None:
    _kernel(name, FLOAT64, _CAPACITIES[0], extra)((1,), (1,), arguments)


def keep_or_undo(now: CupyArray, before: CupyArray, norm: CupyArray, rows: CupyArray) -> None:
    """If an update is due, ``before[...] = now``; the other way round if it is skipped."""
    grid = (compiler.blocks(now.size, _THREADS),)
    kernel = _kernel("keep_or_undo", now.dtype, _CAPACITIES[0])
    kernel(grid, (_THREADS,), (now, before, now.size, norm, rows))


def scaled(gradients: Sequence[CupyArray], factor: CupyArray) -> list[CupyArray]:
    """Each gradient times a 0-d float64 array, pending in a form that `Tensors` reads through."""
    products: dict[int, tuple[CupyArray, CupyArray]] = {}
    results = []
    for gradient in gradients:
        shape, dtype, total = gradient.shape, gradient.dtype, factor
        if fusion.is_waiting(gradient) and gradient.op is _PRODUCT:
            gradient, earlier = gradient.operands
            if id(earlier) not in products:
                product = fusion.defer(np.multiply, (earlier, factor), (), FLOAT64)
                products[id(earlier)] = earlier, fusion.force(product)
            total = products[id(earlier)][1]
        results.append(fusion.defer(_PRODUCT, (gradient, total), shape, dtype))
    return results


class Tensor(NamedTuple):
    """A parameter as the kernels see it. The arrays are in its arrangement, and may be None."""

    shape: Shape
    dtype: np.dtype
    arrangement: Arrangement
    weight: CupyArray = None
    copy: CupyArray = None  # Where the 16-bit copy of the new weight goes, or the step.
    state: CupyArray = None
    group: int = 0


@functools.cache
def _table_type(capacity: int) -> np.dtype:
    fields = dict.fromkeys(("weight", "gradient", "copy", "state", "size"), "u8")
    fields |= {"first_block": "u4", "group": "u2", "gradient_kind": "u1", "copy_kind": "u1"}
    return np.dtype([(name, code, (capacity,)) for name, code in fields.items()])


class _Launch:
    """The by-value table for up to ``capacity`` tensors of one type."""

    def __init__(self, tensors: Sequence[Tensor], positions: list[int], capacity: int) -> None:
        self.positions, self.capacity = positions, capacity
        self.dtype = tensors[positions[0]].dtype
        table = np.zeros(1, _table_type(capacity))
        columns = {name: table[name][0] for name in table.dtype.names or ()}
        self.table = compiler.by_value(table)
        columns["first_block"][:] = np.iinfo(np.uint32).max
        self.blocks = 0
        for j, position in enumerate(positions):
            shape, _, arrangement, weight, copy, state, group = tensors[position]
            for name, array in ("weight", weight), ("copy", copy):
                if array is not None:
                    memory: CupyArray = arrangement.to_memory(array)
                    columns[name][j] = memory.data.ptr
            columns["state"][j] = 0 if state is None else state.data.ptr
            columns["copy_kind"][j] = 0 if copy is None else _kind(copy.dtype)
            columns["size"][j], columns["group"][j] = math.prod(shape), group
            columns["first_block"][j] = self.blocks
            self.blocks += compiler.blocks(math.prod(shape), _CHUNK)
        self.gradients = columns["gradient"][: len(positions)]
        self.kinds = columns["gradient_kind"][: len(positions)]


class Tensors:
    """The launches that cover a list of tensors. It keeps none of their arrays alive."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._arrangements = [tensor.arrangement for tensor in tensors]
        self._seen: list[Any] = [(None, None, 0, 0)] * len(tensors)
        by_type: dict[np.dtype, list[int]] = {}
        for position, tensor in enumerate(tensors):
            if math.prod(tensor.shape):
                by_type.setdefault(tensor.dtype, []).append(position)
        self._launches = []
        for dtype_positions in by_type.values():
            capacity = _CAPACITIES[len(dtype_positions) > _CAPACITIES[0]]
            for start in range(0, len(dtype_positions), capacity):
                positions = dtype_positions[start : start + capacity]
                self._launches.append(_Launch(tensors, positions, capacity))

    def bind(self, gradients: Sequence[CupyArray]) -> tuple[CupyArray, list[CupyArray]]:
        """Point the tables at these gradients.

        Returns:
            The factor that `scaled` left pending, if any, to pass to each kernel; and arrays that
            must stay alive until the kernels are launched.
        """
        factor, alive, seen = None, [], self._seen
        for launch in self._launches:
            pointers, kinds = [], []
            for position in launch.positions:
                array, flag = gradients[position], 0
                if type(array) is Pending:
                    waiting = array.array is None
                    if (
                        waiting
                        and array.op is _PRODUCT
                        and (factor is None or factor is array.operands[1])
                    ):
                        (array, factor), flag = array.operands, _SCALED
                    array = _through_cast(array)
                elif type(array) is not Buffer and not runtime.on_device(array):
                    array = runtime.upload(array)
                if type(array) is Buffer and array.form.arrangement == self._arrangements[position]:
                    alive.append(array)
                    pointers.append(array.memory.ptr)
                    kinds.append(_kind(array.dtype) + flag)
                    continue
                array = fusion.force(array)
                strides, dtype, offset, kind = seen[position]
                if array.strides != strides or array.dtype is not dtype:
                    array, offset, kind = self._lay(position, array)
                alive.append(array)
                pointers.append(array.data.ptr + offset)
                kinds.append(kind + flag)
            launch.gradients[:], launch.kinds[:] = pointers, kinds
        return factor, alive

    def _lay(self, position: int, array: CupyArray) -> tuple[CupyArray, int, int]:
        """The gradient in its tensor's arrangement, where its memory starts, and its kind."""
        memory: CupyArray = self._arrangements[position].to_memory(array)
        order, kind = layout.row_major(array.ndim), _kind(array.dtype)
        if not layout.is_dense(memory, order):
            return fusion.copy(memory, order), 0, kind
        offset = memory.data.ptr - array.data.ptr
        self._seen[position] = array.strides, array.dtype, offset, kind
        return array, offset, kind

    def launch(self, name: str, extra: str, *arguments: object) -> None:
        for launch in self._launches:
            kernel = _kernel(name, launch.dtype, launch.capacity, extra)
            kernel((launch.blocks,), (_THREADS,), (launch.table, *arguments))

    def norm(self, factor: CupyArray, order: float) -> CupyArray:
        """The joint norm of the bound gradients, as a 0-d float64 array."""
        partial = cupy.empty(max(sum(launch.blocks for launch in self._launches), 1), FLOAT64)
        result, start = cupy.empty((), FLOAT64), 0
        for launch in self._launches:
            kernel = _kernel("partial_norms", FLOAT64, launch.capacity)
            kernel((launch.blocks,), (_THREADS,), (launch.table, factor, order, partial, start))
            start += launch.blocks
        kernel = _kernel("joint_norm", FLOAT64, _CAPACITIES[0])
        kernel((1,), (1024,), (partial, start, order, result))
        return result


def _through_cast(value: CupyArray) -> CupyArray:
    """An array with these values, perhaps in a narrower type."""
    if fusion.is_waiting(value) and value.op is fusion.COPY:
        source = value.operands[0]
        ready = getattr(source, "shape", None) == value.shape and not fusion.is_waiting(source)
        if ready and is_float(source.dtype) and source.dtype.itemsize < value.dtype.itemsize:
            return source
    return fusion.settle(value) if type(value) is Pending and value.array is None else value
