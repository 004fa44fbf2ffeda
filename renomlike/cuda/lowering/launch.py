"""From expressions to launches. All that depends only on a graph's structure is worked out once."""

import array
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...base.dtypes import FLOAT32
from ...base.layout import Order, Shape
from ...base.types import CupyArray
from ...expr.goals import dear_terms
from ...expr.graph import NUMBER, Affine, Graph, Move, Stored, Term, order_by, typed
from ...expr.kernel import Kernel
from ...expr.schedule import Schedule, narrowest
from ...expr.sizes import untraced
from ...expr.survey import Reads, Survey, axes_of
from ...expr.trace import Formula, picker
from .. import runtime
from ..runtime import compiler, cupy
from ..types import Value
from . import codegen, loops
from .body import TABLE, Mode, Output, compute_type
from .pending import Buffer, Form, Pending, Trace, by_structure, form, locate, recent, viewed
from .threads import MOST_TILES

_THREADS = 256


@runtime.per_device
def arrivals() -> CupyArray:
    """Counters for ``last_to_arrive`` in ``common.cuh``."""
    return runtime.lasting(lambda: cupy.zeros(MOST_TILES, np.uint32))


@functools.lru_cache(maxsize=4096)
def _grid(count: int, lanes: int, columns: int, most_trips: int = 4) -> Shape:
    per_block = _THREADS * lanes
    needed = compiler.blocks(count, per_block)
    trips = min(max(needed // (16 * runtime.multiprocessors()), 1), most_trips)
    if trips == 1:
        return (needed,)
    multiple = columns // math.gcd(columns, per_block)  # Keeps each thread in one column.
    return (compiler.blocks(needed, trips * multiple) * multiple,)


Operands = Callable[[Sequence[Any]], Sequence[Any]]


def _operands(graph: Graph, terms: Sequence[int], dtype: np.dtype, sizes: array.array) -> Operands:
    """A function from a `Trace`'s nodes to a kernel's ``PARAMETERS``, given where its terms are."""
    inputs = [(n, term) for n, term in zip(terms, graph, strict=True) if type(term) is not Term]
    arrays = picker([n for n, term in inputs if term is not NUMBER])
    numbers = picker([n for n, term in inputs if term is NUMBER]) if NUMBER in graph else None
    return _with_sizes(arrays, numbers, dtype.char, sizes)


@untraced
def _with_sizes(
    arrays: Operands, numbers: Operands | None, code: str, sizes: array.array
) -> Operands:
    last = compiler.by_value(sizes)
    if numbers is None:
        return lambda nodes: (*arrays(nodes), last)
    # Converted here, the numbers stay in the device's constant memory.
    return lambda nodes: (
        *arrays(nodes),
        compiler.by_value(array.array(code, numbers(nodes))),
        last,
    )


@dataclass(eq=False, slots=True)
class Launch:
    """A generated kernel, with its grid.

    Attributes:
        function: None if there is nothing to write.
        head: Its first arguments.
        scratch: The bytes in which the blocks of a reduction leave their shares.
        pointers: How many of its arguments are memory. They come first.
        reads_buffers: Whether its operands are all Buffers.
    """

    function: Any
    grid: Shape
    block: Shape
    head: tuple[Any, ...]
    sizes: array.array
    scratch: int
    compute: np.dtype
    pointers: int
    reads_buffers: bool

    @property
    def is_bare(self) -> bool:
        """Whether all arguments but the last are the memory of Buffers, which then decide it."""
        return self.reads_buffers and not self.scratch

    def __call__(self, arguments: Sequence[Any]) -> None:
        """The arguments are any scratch and `arrivals`, the outputs' memory, and the operands."""
        if self.function is not None:
            self.function(self.grid, self.block, (*self.head, *arguments))

    def for_each(self, sets: Sequence[Sequence[Any]]) -> None:
        """Call a ``tabled`` kernel with sets of arguments that differ only in their memory."""
        count = self.pointers
        for start in range(0, len(sets), TABLE // count):
            some = sets[start : start + TABLE // count]
            table = array.array("Q", [memory.ptr for each in some for memory in each[:count]])
            table.frombytes(bytes(8 * (TABLE - len(table))))
            arguments = *self.head, compiler.by_value(table), *some[0][count:]
            self.function((*self.grid, len(some)), self.block, arguments)


_launch_of, _form_of, _grid_of = untraced(Launch), untraced(form), untraced(_grid)


@functools.lru_cache(maxsize=4096)
def _launch(kernel: Kernel, outputs: tuple[Output, ...], tabled: bool = False) -> Launch:
    inputs = [x for x in kernel.graph if type(x) is not Term]
    pointers = len(outputs) + sum(x is not NUMBER for x in inputs)
    rest = compute_type(kernel, outputs), pointers, all(type(x) is Form for x in inputs)
    if kernel.axes:
        macros, sizes, threads, scratch = loops.generate(kernel, outputs, runtime.multiprocessors())
        function = compiler.get("reduce.cu", "reduce", macros)
        grid, block = (threads.tiles, threads.shares), (threads.threads,)
        return _launch_of(function, grid, block, _unshared(scratch), sizes, scratch, *rest)
    if not (count := math.prod(kernel.shape) * max(kernel.width, 1)):
        return Launch(None, (), (), (), array.array("I", [0]), 0, *rest)
    code = codegen.writer(kernel, outputs, tabled)
    trips = 4 if outputs[0].ids is None else 1  # A scatter's strips must come in turn.
    function, head = compiler.get("elementwise.cu", "evaluate", code.macros), (count, code.columns)
    blocks = _grid_of(count, code.lanes, code.columns, trips)
    return _launch_of(function, blocks, (_THREADS,), head, code.sizes, 0, *rest)


@untraced
def _unshared(scratch: int) -> tuple[None, ...]:
    """What a reduction gets in place of scratch and `arrivals`, if it needs none."""
    return () if scratch else (None, None)


class _Step(NamedTuple):
    """One kernel of a graph.

    Attributes:
        outputs: The terms that get new memory, with its form.
        done: The terms that no later step needs.
    """

    launch: Launch
    outputs: list[tuple[int, Form]]
    bytes: list[int]
    operands: Operands
    done: set[int]


def _step(kernel: Kernel, terms: list[int], forms: dict[int, Form], survey: Survey) -> _Step:
    """It numbers the terms afresh, so that equal kernels are found, and adds to the ``forms``."""
    own, graph = {n: k for k, n in enumerate(terms)}, []
    for n in terms:
        term = forms.get(n) or kernel.graph[n]
        if type(term) is Term:
            term = Term(term.op, tuple(own[j] for j in term.operands), term.shape, term.dtype)
        graph.append(term)
    outputs = []
    for n in kernel.results:
        described = kernel.graph[n].shape, kernel.graph[n].dtype, survey.order_of(n), (), 0
        forms[n] = form(*described)
        outputs.append((n, _form_of(*described)))
    kernel = kernel._replace(
        graph=tuple(graph),
        results=tuple(own[n] for n in kernel.results),
        across=tuple(kernel.across[n] for n in terms) if kernel.width else (),
    )
    launch = _launch(kernel, tuple(Output(own[n], forms[n]) for n, _ in outputs))
    operands = _operands(graph, terms, launch.compute, launch.sizes)
    return _Step(launch, outputs, [each.nbytes for _, each in outputs], operands, set(terms))


def _steps(terms: tuple, results: tuple[int, ...] | None, order: Order | None) -> list[_Step]:
    """The kernels for some terms. Without any, those for all that is dear and wanted later."""
    schedule = Schedule(typed(terms), results or (), order, flush=results is None)
    steps: list[_Step] = []
    forms: dict[int, Form] = {}
    for kernel, own in schedule.kernels:
        for earlier in steps:
            earlier.done.difference_update(own)
        steps.append(_step(kernel, own, forms, schedule.survey))
    return steps


_plan = by_structure(_steps)


def _run(steps: list[_Step], nodes: list[Any]) -> tuple[Launch, list[Any]]:
    """Launch all steps but the last, for which it gives the launch and its arguments."""
    allocate, last = cupy.cuda.alloc, steps[-1]
    for step in steps:
        # All memory comes first, so that running out of it leaves the expressions as they were.
        arguments = [*map(allocate, step.bytes)]
        scratch = step.launch.scratch and (allocate(step.launch.scratch), arrivals())
        for (n, output), memory in zip(step.outputs, arguments, strict=False):
            nodes[n].become(output, memory)
            nodes[n] = memory
        arguments = [*(scratch or ()), *arguments, *step.operands(nodes)]
        if step is not last:
            step.launch(arguments)
            del arguments, memory, scratch
            for n in step.done:
                nodes[n] = None
    return last.launch, arguments


def prepare(values: Sequence[Pending], order: Order | None = None) -> tuple[Launch, list[Any]]:
    """`compute`, but for the last launch, which the caller must make next."""
    trace = Trace()
    results = trace.add(values, True)
    trace.add_neighbours(recent())
    return _run(_plan(tuple(trace.terms), results, order), trace.nodes)


def compute(values: Sequence[Pending], order: Order | None = None) -> None:
    """Turn waiting expressions into Buffers, and with them whatever is cheapest to compute now."""
    launch, arguments = prepare(values, order)
    launch(arguments)


def repeatable(value: Pending) -> Callable[[], Pending]:
    """A function that computes an expression into new memory, from what its arrays then hold."""
    trace = Trace()
    results = trace.add((value,), True)
    steps = _plan(tuple(trace.terms), results, None)

    def again() -> Pending:
        nodes = trace.nodes.copy()
        for step in steps:
            for n, output in step.outputs:
                nodes[n] = Pending(None, (), output.shape, output.dtype)
        result, (launch, arguments) = nodes[results[0]], _run(steps, nodes)
        launch(arguments)
        return result

    return again


def catch_up() -> None:
    """Compute the older part of the recent expressions, which have grown to a kernel's size."""
    trace, waiting = Trace(), recent()
    values = [value for each in waiting if type(value := each()) is Pending]
    waiting.clear()
    trace.add(values)
    del values  # The trace lets go of each as soon as it is done.
    nodes, (steps, expressions, later) = trace.nodes, _older(tuple(trace.terms))
    for n in expressions:
        nodes[n].depth = 0
    waiting += map(weakref.ref, later(nodes))
    if steps:
        launch, arguments = _run(steps, nodes)
        launch(arguments)


@by_structure
def _older(terms: tuple) -> tuple[list[_Step], list[int], Operands]:
    """The kernels for the older terms, where all expressions are, and which of them stay recent."""
    count = narrowest(typed(terms)) if terms else 0
    expressions = [n for n, term in enumerate(terms) if type(term) is tuple]
    later = [n for n in expressions if n >= count and not isinstance(terms[n][0], Move)]
    return _steps(terms[:count], None, None), expressions, picker(later)


def _barriers(
    terms: tuple, results: tuple[int, ...], shape: Shape, spared: tuple[int, ...] = ()
) -> list[int]:
    """The terms to compute before a kernel can read some others all over a shape.

    It does not store what it reads, so a sum that a loop extends would grow with every step. Dear
    values are therefore computed first too, but for the ``spared`` ones.
    """
    survey = Survey(typed(terms), short_axes=False)
    reads: dict[int, Reads] = {}
    for n in results:
        survey.read(reads, n, axes_of(shape), math.prod(shape))
    if 0 in shape:
        return []
    found, graph = survey.barriers(reads), survey.graph
    others = {n for n in reads if type(graph[n]) is Term and not isinstance(graph[n].op, Move)}
    return sorted(found.union(dear_terms(survey, found, others.difference(spared), False)))


def _readable(values: Sequence[Value], plan: Callable[..., Any], sized: tuple, *key: object) -> Any:
    """A cached plan for a kernel that reads values, and their nodes, once it can read them."""
    while True:
        trace = Trace()
        results = trace.add(values)
        barriers, found = plan(tuple(trace.terms), *sized, results, *key)
        if not barriers:
            return found, trace.nodes
        compute([trace.nodes[n] for n in barriers])


@functools.partial(by_structure, sized=2)
def _writer(
    terms: tuple,
    shape: Shape,
    target: Stored,
    results: tuple[int, ...],
    mode: Mode,
    axis: int,
    tabled: bool = False,
) -> tuple[list[int], Any]:
    if barriers := _barriers(terms, results, shape):
        return barriers, None
    order = None if results[1:] else order_by(shape, target.steps)
    kernel = codegen.walk(terms, results, shape, order)
    launch = _launch(kernel, (Output(results[0], target, mode, axis, *results[1:]),), tabled)
    return [], (launch, _operands(kernel.graph, range(len(terms)), launch.compute, launch.sizes))


def write(
    target: Value, value: Value, mode: Mode = "write", ids: Value = None, axis: int = 0
) -> None:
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
    values = (value,) if ids is None else (value, ids, runtime.fault_flag())
    shape = target.shape if ids is None else value.shape
    (launch, operands), nodes = _readable(values, _writer, (shape, place[0]), mode, axis)
    launch([place[1], *operands(nodes)])


def write_each(target: Buffer, places: Sequence[Affine], values: Sequence[Value]) -> None:
    """`write` values to places that do not overlap, with one launch for all that are alike."""
    alike: dict[tuple[Launch, bytes], list[Any]] = {}
    for place, value in zip(places, values, strict=True):
        view = viewed(target.form, place)
        assert view is not None
        (launch, operands), nodes = _readable(
            (value,), _writer, (place.shape, view[0]), "write", 0, True
        )
        arguments = target.memory + view[1], *operands(nodes)
        numbers = arguments[launch.pointers].values.tobytes()
        alike.setdefault((launch, numbers), []).append(arguments)
    for (launch, _), sets in alike.items():
        launch.for_each(sets)


@functools.partial(by_structure, sized=2)
def _reader(
    terms: tuple,
    shape: Shape,
    columns: int | None,
    results: tuple[int, ...],
    kept: tuple[tuple[int, np.dtype], ...],
    order: Order | None,
    formulas: tuple[Formula, ...],
) -> tuple[list[int], Any]:
    spared = tuple(results[position] for position, _ in kept)
    if formulas:
        made = [(each, tuple(each.select(results)), shape, FLOAT32, 1) for each in formulas]
        terms, results = (*terms, *made), tuple(range(len(terms), len(terms) + len(made)))
        spared = results
    if barriers := _barriers(terms, results, shape, spared):
        return barriers, None
    kernel = codegen.walk(terms, results, shape, order)
    outputs = [Output(r, form(shape, dtype, kernel.order, (), 0)) for r, dtype in kept]
    forms = [_form_of(shape, dtype, kernel.order, (), 0) for _, dtype in kept]
    code = codegen.reader(kernel, outputs, columns)
    return [], (code, forms, _operands(kernel.graph, range(len(terms)), code.compute, code.sizes))


class Source:
    """Values, pending or not, as a kernel reads them. `codegen` describes the kernel's side.

    Args:
        values: What becomes ``r0``, ``r1``... All are broadcast to ``shape``.
        shape: The shape that the kernel walks.
        order: Its memory order. None follows the operands.
        columns: Its row length, which ``V`` will divide. None follows the operands.
        store: Positions of the waiting values that ``STORE`` writes out, which settles them.
        into: Arrays to store to, dense in ``order``, in place of new ones.
        formulas: Functions of the values, which then become ``r0``, ``r1``... in their place.
    """

    code: codegen.Code

    def __init__(
        self,
        values: Sequence[Value],
        shape: Shape,
        order: Order | None = None,
        columns: int | None = None,
        store: Sequence[int] = (),
        into: Sequence[Any] | None = None,
        formulas: tuple[Formula, ...] = (),
    ) -> None:
        self._settles: Sequence[Any] = ()
        kept: tuple[tuple[int, np.dtype], ...] = ()
        if store:
            self._settles = () if into else [values[position] for position in store]
            kept = tuple(zip(store, [x.dtype for x in into or self._settles], strict=True))
        found, nodes = _readable(values, _reader, (shape, columns), kept, order, formulas)
        self.code, self._forms, operands = found
        self._operands = operands(nodes)
        self._targets = into or (store and [cupy.cuda.alloc(each.nbytes) for each in self._forms])

    def launch(
        self, file: str, name: str, grid: Shape, block: Shape, *args: object, macros: str = ""
    ) -> None:
        """Run a kernel whose parameters are ``args``, then ``OUTPUTS PARAMETERS``."""
        kernel = _kernel(file, name, self.code.macros, macros)
        if 0 not in grid:
            kernel(grid, block, (*args, *self._targets, *self._operands))
        for j, value in enumerate(self._settles):
            if type(value) is Pending and value.array is None:
                value.become(self._forms[j], self._targets[j])

    def write(self, count: int, macros: str = "") -> None:
        """Do nothing but store."""
        grid, columns = _grid(count, self.code.lanes, self.code.columns), self.code.columns
        self.launch("elementwise.cu", "evaluate", grid, (_THREADS,), count, columns, macros=macros)


@functools.cache
def _kernel(file: str, name: str, generated: str, macros: str) -> Any:
    return compiler.get(file, name, generated + macros)
