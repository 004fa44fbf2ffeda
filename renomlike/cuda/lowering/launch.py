"""From expressions to launches. All that depends only on a graph's structure is worked out once."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...base.layout import Order, Shape
from ...base.types import Array
from ...expr.graph import Stored, order_by
from ...expr.schedule import Schedule
from .. import runtime
from ..runtime import compiler, cupy
from . import codegen, loops
from .body import Mode, Output
from .pending import Form, Pending, flatten, form, is_waiting, locate

_THREADS = 256


@runtime.per_device
def arrivals() -> Array:
    """Counters for ``last_to_arrive`` in ``common.cuh``."""
    return runtime.lasting(lambda: cupy.zeros(loops.MOST_TILES, np.uint32))


@functools.lru_cache(maxsize=4096)
def _grid(count: int, lanes: int, columns: int) -> Shape:
    per_block = _THREADS * lanes
    needed = compiler.blocks(count, per_block)
    trips = min(max(needed // (16 * runtime.multiprocessors()), 1), 4)
    if trips == 1:
        return (needed,)
    if lanes == 1 and columns == 1:
        return (needed // 4,)
    multiple = columns // math.gcd(columns, per_block)  # Keeps each thread in one column.
    return (compiler.blocks(needed, trips * multiple) * multiple,)


class Plan:
    """The launch that computes one kind of graph.

    Args:
        terms: The graph.
        results: The terms to write. They get new memory unless there is a ``target``.
        order: The memory order of that; None follows the operands.
        target: Where the first result goes. The others are then the ids and the fault flag.

    Attributes:
        cuts: The terms to compute first. If there are any, there is no launch.
        fresh: The terms that get new memory, with its form.
        is_bare: Whether all arguments are the memory of Buffers, so that they decide the launch.
    """

    def __init__(
        self,
        terms: tuple,
        results: tuple[int, ...],
        order: Order | None,
        target: tuple[Stored, Mode, int, Shape] | None = None,
    ) -> None:
        graph = codegen.parse(terms)
        shape = graph[results[0]].shape if target is None else target[3]
        schedule = Schedule(graph, results, shape, loops=target is None)
        self.cuts = schedule.cuts
        if self.cuts:
            return
        walk = codegen.natural_order(schedule) if order is None else order
        written = [(n, walk) for n in results] if target is None else []
        written += [(n, schedule.order_of(n)) for n in schedule.stored]
        self.fresh = [(n, form(graph[n].shape, graph[n].dtype, own, (), 0)) for n, own in written]
        outputs = [Output(*each) for each in self.fresh]
        if target is not None:
            outputs.insert(0, Output(results[0], *target[:3], *results[1:]))
        self.is_bare = all(type(term) in (tuple, Form) for term in terms)
        self._scratch, self._kernel = 0, None
        self._head: tuple[Any, ...]
        if schedule.reductions:
            macros, self._sizes, threads, self._scratch = loops.generate(
                schedule, outputs, walk, runtime.multiprocessors()
            )
            self._grid: Shape = threads.tiles, threads.shares
            self._block, self._head = (threads.threads,), (None, None)
            self._kernel = compiler.get("reduce.cu", "reduce", macros)
            self.is_bare = self.is_bare and not self._scratch
        elif count := math.prod(shape):
            code = codegen.writer(schedule, outputs, walk)
            self._grid, self._block = _grid(count, code.lanes, code.columns), (_THREADS,)
            self._head, self._sizes = (count, code.columns), code.sizes
            self._kernel = compiler.get("elementwise.cu", "evaluate", code.macros)

    def launch(self, arguments: Sequence[Any]) -> None:
        """The arguments are the outputs' memory, then the operands."""
        if self._kernel is not None:
            head = (cupy.cuda.alloc(self._scratch), arrivals()) if self._scratch else self._head
            self._kernel(self._grid, self._block, (*head, *arguments, self._sizes))


_plan = functools.lru_cache(maxsize=16384)(Plan)


def compute_cuts(cuts: Sequence[int], nodes: Sequence[Pending]) -> None:
    for n in cuts:
        if is_waiting(nodes[n]):
            compute((nodes[n],))


def prepare(
    values: Sequence[Any], order: Order | None, target: Any = None
) -> tuple[Plan, list[Any]]:
    """`compute`, but for the last launch, which the caller must make next."""
    while True:
        terms, nodes, arguments, results = flatten(values)
        plan = _plan(terms, results, order, target)
        if not plan.cuts:
            break
        compute_cuts(plan.cuts, nodes)
    memories = [cupy.cuda.alloc(output.nbytes) for _, output in plan.fresh]
    for (n, output), memory in zip(plan.fresh, memories, strict=True):
        nodes[n].become(output, memory)
    return plan, memories + arguments


def compute(values: Sequence[Pending], order: Order | None = None) -> None:
    """Turn waiting expressions of one shape into Buffers, with one kernel if they allow it."""
    plan, arguments = prepare(values, order)
    plan.launch(arguments)


def write(target: Any, value: Any, mode: Mode = "write", ids: Any = None, axis: int = 0) -> None:
    """Write or add a value into an array, or a strided view of one, that it does not read.

    Args:
        target: The array.
        value: It broadcasts to the target, unless there are ids.
        mode: What to do with each element.
        ids: They broadcast to the value, and say where along ``axis`` each element goes.
        axis: The axis that the ids index.
    """
    place = locate(target)
    assert place is not None
    if ids is None:
        values, shape = (value,), target.shape
        order = order_by(shape, place[0].steps)
    else:
        values, shape, order = (value, ids, runtime.fault_flag()), value.shape, None
    plan, arguments = prepare(values, order, (place[0], mode, axis, shape))
    plan.launch([place[1], *arguments])


@functools.lru_cache(maxsize=8192)
def _reader(
    terms: tuple,
    results: tuple[int, ...],
    kept: tuple[tuple[int, np.dtype], ...],
    shape: Shape,
    order: Order | None,
    columns: int | None,
) -> tuple[list[int], Any, list[Form]]:
    """The terms to compute first or else the code, and the forms of the results that are kept."""
    schedule = Schedule(codegen.parse(terms), results, shape, loops=False)
    if schedule.cuts:
        return schedule.cuts, None, []
    order = codegen.natural_order(schedule) if order is None else order
    forms = [form(shape, dtype, order, (), 0) for _, dtype in kept]
    outputs = [Output(r, each) for (r, _), each in zip(kept, forms, strict=True)]
    return [], codegen.reader(schedule, outputs, order, columns), forms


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

    code: codegen.Code

    def __init__(
        self,
        values: Sequence[Any],
        shape: Shape,
        order: Order | None = None,
        columns: int | None = None,
        store: Sequence[int] = (),
        into: Sequence[Any] | None = None,
    ) -> None:
        self._settles = [values[position] for position in store] if store and not into else ()
        stored = into or self._settles
        kept = tuple(zip(store, [value.dtype for value in stored], strict=True)) if store else ()
        while True:
            terms, nodes, self._operands, results = flatten(values)
            cuts, self.code, self._forms = _reader(terms, results, kept, shape, order, columns)
            if not cuts:
                break
            compute_cuts(cuts, nodes)
        self._targets = into or [cupy.cuda.alloc(each.nbytes) for each in self._forms]

    def launch(
        self, file: str, name: str, grid: Shape, block: Shape, *args: Any, macros: str = ""
    ) -> None:
        """Run a kernel whose parameters are ``args``, then ``OUTPUTS PARAMETERS``."""
        kernel = _kernel(file, name, self.code.macros, macros)
        if 0 not in grid:
            kernel(grid, block, (*args, *self._targets, *self._operands, self.code.sizes))
        for value, output, target in zip(self._settles, self._forms, self._targets, strict=False):
            if type(value) is Pending and value.array is None:
                value.become(output, target)

    def write(self, count: int, macros: str = "") -> None:
        """Do nothing but store."""
        grid, columns = _grid(count, self.code.lanes, self.code.columns), self.code.columns
        self.launch("elementwise.cu", "evaluate", grid, (_THREADS,), count, columns, macros=macros)


@functools.cache
def _kernel(file: str, name: str, generated: str, macros: str) -> Any:
    return compiler.get(file, name, generated + macros)
