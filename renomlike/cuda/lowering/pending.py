"""Device values that are not CuPy arrays yet: unevaluated expressions, and bare memory.

Making a CuPy array or view takes as long as launching a kernel, so values that only pass from one
of our kernels to the next stay `Buffer`s. `fusion.force` gives the array of either kind.
"""

import functools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from ...base import layout
from ...base.layout import Arrangement, Order, Shape
from ...base.scopes import Scope
from ...base.types import Array
from ...expr import graph
from ...expr.families import for_any_sizes
from ...expr.goals import MANY
from ...expr.graph import NUMBER, Affine, Move, Reduce, Stored
from ...expr.survey import is_much_of
from .. import runtime
from ..runtime import cupy

T = TypeVar("T")


class Pending:
    """An array that may not have been computed yet. Its operands must never change.

    Attributes:
        array: The values, if this is a box around finished ones; None if it is an expression.
        op: An operation of `expr.graph`; or, for an elementwise one, a function to trace.
        operands: Device arrays, Pendings and Python floats.
        uses: How many expressions read it, and how many records keep it for backward.
        held: About how many arrays only it keeps alive. Its first consumer takes this over.
        depth: The longest way down to an array.
        anchored: Whether backward keeps the arrays that it reads anyway, so keeping it is free.
        is_loan: Whether this is a Variable's own memory, which it will `swap` out before it writes.
    """

    # An expression turns into a Buffer when it is computed, so the slots of both are here.
    __slots__ = (
        *("__weakref__", "shape", "dtype", "array", "op", "operands"),
        *("uses", "held", "depth", "anchored", "is_loan", "last_cast", "factors", "arrays"),
        *("form", "memory", "made"),
    )
    last_cast: tuple[object, weakref.ref["Pending"]]  # Set only by `fusion.shared_cast`.
    factors: tuple  # Set only by `solvers`.
    arrays: dict[int, int]  # Set only by `parts`.
    uses: int
    is_loan: bool
    form: "Form"
    memory: Any
    made: Any

    def __init__(self, op: Any, operands: Sequence[Any], shape: Shape, dtype: np.dtype) -> None:
        held = depth = 0
        for x in operands:
            if type(x) is Pending and x.array is None:
                x.uses += 1
                if x.held:
                    held += x.held
                    x.held = 0
                if x.depth > depth:
                    depth = x.depth
            elif type(x) is Buffer:
                if not (x.uses or x.is_loan):
                    held += 1
                    x.uses = 1
            elif type(x) is not float and x.shape == shape:
                held += 1
        self.array: Any = None
        self.op, self.operands = op, operands  # Longer lists of targets would build a tuple.
        self.shape, self.dtype = shape, dtype
        self.held: int = held
        self.depth: int = depth + 1
        self.uses = 0
        self.anchored = self.is_loan = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def reads(self) -> int:
        """How many arrays of its own size, or larger, computing it would read."""
        size = self.size
        return sum(each >= size for each in array_sizes(terms_of(self)))

    def __getitem__(self, index: tuple) -> "Pending":
        return moved(self, graph.sliced(self.shape, index))

    def transpose(self, axes: Order) -> "Pending":
        return moved(self, graph.transposed(self.shape, axes))

    def reshape(self, shape: Shape) -> "Pending":
        return moved(self, graph.reshaped(self.shape, shape))

    def swap(self, array: Array) -> None:
        """Be a box around this array from now on."""
        self.__class__, self.memory, self.made = Pending, None, None
        self.op, self.operands, self.anchored = None, (), False
        self.array, self.is_loan = array, False

    def become(self, form: "Form", memory: Any) -> None:
        """Be a `Buffer` from now on, and let go of the operands."""
        self.__class__ = Buffer
        self.form, self.memory = form, memory
        self.made, self.operands = None, ()


def moved(value: Any, how: Move) -> Pending:
    """A view. Chains stay short, or each read in a loop of ``x = x[1:]`` would walk one."""
    if type(value) is Pending and type(value.op) is type(how) is Affine:
        base = value.operands[0]
        if type(base) is Pending and type(base.op) is Affine:
            value, how = base, graph.chained(value.op, how)
    return Pending(how, (value,), how.shape, value.dtype)


def boxed(array: Array) -> Pending:
    """A `Pending` around finished values."""
    box = Pending(None, (), array.shape, array.dtype)
    box.array = array
    return box


class Form(Stored):
    """How a dense array lies in memory. `form` makes one object for equal ones, to compare fast."""

    sized = *Stored.sized, "strides", "nbytes"

    def __init__(self, shape: Shape, dtype: np.dtype, arrangement: Arrangement, rows: int) -> None:
        self.arrangement, self.rows = arrangement, rows
        self.order, self.flipped = arrangement
        self.strides = layout.dense_strides(shape, self.order, dtype.itemsize)
        size = math.prod(shape) * dtype.itemsize
        self.pitch = size + -size % 16 if rows else 0
        self.nbytes = rows * self.pitch if rows else size
        steps = layout.dense_strides(shape, self.order)
        start = sum((shape[axis] - 1) * steps[axis] for axis in self.flipped)
        steps = tuple(-step if axis in self.flipped else step for axis, step in enumerate(steps))
        super().__init__(shape, dtype, steps, True, start)


@functools.lru_cache(maxsize=16384)
def form(shape: Shape, dtype: np.dtype, order: Order, flipped: Shape, rows: int) -> Form:
    return Form(shape, np.dtype(dtype), Arrangement(order, flipped), rows)


class Buffer(Pending):
    """Finished values in aligned device memory.

    Attributes:
        form: Their shape, type and layout.
        memory: Where they start. A kernel takes it as a pointer.
        made: Their CuPy array, if one was asked for.
    """

    __slots__ = ()

    def __init__(self, form: Form, memory: Any = None, made: Any = None) -> None:
        self.form, self.made = form, made
        self.shape, self.dtype = form.shape, form.dtype
        self.memory = cupy.cuda.alloc(form.nbytes) if memory is None else memory
        self.uses, self.is_loan = 0, False

    @property
    def array(self) -> Any:
        if self.made is None:
            self.made = array_at(self.form, self.memory)
        return self.made


def array_at(stored: Stored, memory: Any) -> Any:
    """The CuPy array that lies like this from an address."""
    if 0 in stored.shape:
        return cupy.empty(stored.shape, stored.dtype)
    offset, strides, arrangement = _forwards(stored)
    array = cupy.ndarray(stored.shape, stored.dtype, memory + offset if offset else memory, strides)
    return arrangement.flip(array)


@functools.lru_cache(maxsize=16384)
def _forwards(stored: Stored) -> tuple[int, Shape, Arrangement]:
    """The lowest address and the strides from there, in bytes, and which axes run backwards."""
    shape, steps, itemsize = stored.shape, stored.steps, stored.dtype.itemsize
    flipped = tuple(axis for axis, step in enumerate(steps) if step < 0)
    lowest = stored.start + sum((shape[axis] - 1) * steps[axis] for axis in flipped)
    strides = tuple(abs(step) * itemsize for step in steps)
    return lowest * itemsize, strides, Arrangement(layout.row_major(len(shape)), flipped)


@functools.lru_cache(maxsize=16384)
def viewed(stored: Stored, move: Move) -> tuple[Stored, int] | None:
    """The layout of a view and its offset in bytes; None if no strides can describe it."""
    found = move.strided(stored.steps)
    if found is None:
        return None
    shape, dtype = move.shape, stored.dtype
    offset = 0 if 0 in shape else (stored.start + found[1]) * dtype.itemsize
    strides = tuple(step * dtype.itemsize for step in found[0])
    aligned, order = stored.aligned and offset % 16 == 0, graph.order_by(shape, found[0])
    if aligned and order is not None and layout.fills(shape, strides, dtype.itemsize, order):
        return form(shape, dtype, order, (), 0), offset
    return graph.stored(shape, dtype, strides, aligned), offset


def locate(value: Any) -> tuple[Stored, Any] | None:
    """The layout and the address of a value, or of a view of one; None if it must be computed."""
    if type(value) is Buffer:
        return value.form, value.memory
    if type(value) is Pending:
        if value.array is None:
            base = isinstance(value.op, Move) and locate(value.operands[0])
            if not (base and (view := viewed(base[0], value.op))):
                return None
            return view[0], base[1] + view[1] if view[1] else base[1]
        value = value.array
    memory = value.data
    return graph.stored(value.shape, value.dtype, value.strides, not memory.ptr & 15), memory


def is_waiting(value: object) -> bool:
    """Whether this is an expression that takes a kernel to compute."""
    return (
        type(value) is Pending
        and value.array is None
        and not (isinstance(value.op, Move) and locate(value))
    )


def recent() -> list[weakref.ref[Pending]]:
    """The expressions that were made since one was last computed, oldest first.

    A captured step has a list of its own, so that its graph holds no work from outside.
    """
    local = runtime.local
    return (local.watch or local).recent


def alone() -> Scope:
    """A block whose kernels take along none of the expressions that were made before it."""
    return Scope(runtime.local.watch or runtime.local, recent=[])


class Trace:
    """The graph under some values.

    Attributes:
        terms: Plain tuples, which are quick to hash, and the layouts of arrays.
        nodes: For each term its expression, its number or its memory.
    """

    __slots__ = ("_seen", "nodes", "terms")

    def __init__(self) -> None:
        self.terms: list[Any] = []
        self.nodes: list[Any] = []
        self._seen: dict[int, int] = {}

    def add(self, values: Iterable[Any], whole: bool = False) -> tuple[int, ...]:
        """Where the values stand. With ``whole`` they are terms even if they are views."""
        term: Any
        found, seen = [], self._seen
        for value in values:
            if (key := id(value)) in seen:
                found.append(seen[key])
                continue
            kind, terms = type(value), self.terms
            if kind is Pending and value.array is None:
                op = value.op
                # A small part is an array of its own, so that a loop over rows has one plan.
                if not (type(op) is Affine and op.is_part and (place := locate(value))):
                    term = op, self.add(value.operands), value.shape, value.dtype, value.uses
                elif whole:
                    copy = graph.reshaped(value.shape, value.shape)
                    term = copy, (len(terms),), value.shape, value.dtype, value.uses
                    terms.append(place[0])
                    self.nodes.append(place[1])
                else:
                    term, value = place
            elif kind is Buffer:
                term, value = value.form, value.memory
            elif kind is float:  # Equal ones stay apart, so that no code needs them to be.
                term, key = NUMBER, 0
            else:
                term, value = locate(value)  # type: ignore[misc]
            seen[key] = count = len(terms)
            found.append(count)
            terms.append(term)
            self.nodes.append(value)
        return tuple(found)

    def add_neighbours(self, waiting: list[weakref.ref[Pending]]) -> None:
        """Add those expressions that read something of this graph, and the long reductions.

        One that is much larger than what it reads would gain nothing here. It empties the list.
        """
        seen, references = self._seen, waiting.copy()
        waiting.clear()  # First, so that one that cannot be computed fails no later result.
        for reference in references:
            value = reference()
            if type(value) is Pending and id(value) not in seen:
                if type(value.op) is Reduce and value.op.is_long(value.operands[0].shape):
                    self.add((value,))
                    continue
                for x in value.operands:
                    while type(x) is Pending and id(x) not in seen and isinstance(x.op, Move):
                        x = x.operands[0]
                    if id(x) in seen and (x.shape == value.shape or is_much_of(x.size, value.size)):
                        self.add((value,))
                        break


def terms_of(value: object) -> tuple:
    trace = Trace()
    trace.add((value,))
    return tuple(trace.terms)


def array_sizes(terms: tuple) -> list[int]:
    """How many elements each array under some terms has."""
    return [math.prod(term.shape) for term in terms if type(term) is not tuple]


def _capped(uses: int, inside: int) -> int:
    return inside + MANY if uses >= inside + MANY else min(uses, max(inside, 1) + 1)


def by_structure(plan: Callable[..., T], sized: int = 0) -> Callable[..., T]:
    """Cache a function whose first argument is the terms of a `Trace`.

    The next ``sized`` arguments may hold sizes too.

    A value that outlives a step, such as a scaled table, has more ``uses`` every time. All that
    counts is whether they are several, and whether some, or `MANY`, are outside these terms.
    """
    known = functools.lru_cache(maxsize=8192)(for_any_sizes(plan, sized))

    @functools.lru_cache(maxsize=4096)
    def cached(terms: tuple, *others: Any) -> T:
        inside = Counter(j for term in terms if type(term) is tuple for j in term[1])
        capped = [
            (*term[:-1], _capped(term[-1], inside[n])) if type(term) is tuple else term
            for n, term in enumerate(terms)
        ]
        return known(tuple(capped), *others)

    return cached
