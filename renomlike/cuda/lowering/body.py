"""The statements of a generated kernel: indices, loads, formulas and stores.

A thread handles ``V`` neighbouring elements, its *lanes*. A value that differs between them is an
array, and any other a scalar. Each statement stands at the lowest *level* at which its inputs are
known, so that nothing is computed in a loop that it does not depend on.

Lengths, strides and offsets are not written into the text. They arrive in one argument, ``Sizes``.
"""

import array
import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from ...base.dtypes import FLOAT32, FLOAT64
from ...expr import indices
from ...expr.graph import (
    NUMBER,
    SHORT,
    Bound,
    Gather,
    Move,
    Place,
    Reduce,
    Spread,
    Stored,
    Term,
    broadcast,
    flatten,
    is_long,
)
from ...expr.indices import Atom, Digit, Index, Position, Var
from ...expr.kernel import Kernel
from ...expr.survey import in_lanes
from ..runtime import compiler
from . import scalars

_LONGEST_PERIOD = 4096
_COMBINE = {
    "sum": "{} + {}",
    "product": "times({}, {})",
    "max": "maximum({}, {})",
    "min": "minimum({}, {})",
}


class Value(NamedTuple):
    """A C expression, the level at which it is known, and whether it differs between the lanes."""

    code: str
    level: int = 0
    varies: bool = False


Mode = Literal["write", "add", "add atomically"]


class Output(NamedTuple):
    """Where a term goes. With ``ids`` and ``fault``, the terms of a `Gather`, it is scattered."""

    term: int
    stored: Stored
    mode: Mode = "write"
    axis: int = 0
    ids: int | None = None
    fault: int = 0


class Body:
    """Writes the statements for the terms of a kernel.

    Attributes:
        levels: The statements so far.
        names: The C for each variable.
        period: A variable, a number, and the C for the one modulo the other, which is cheaper. A
            number of 0 is yet to be chosen.
        packed: How many arrays are read or written whole lanes at once; ``apart``, lane by lane.
    """

    def __init__(self, kernel: Kernel, outputs: Sequence[Output], lanes: int) -> None:
        self.kernel, self.graph, self.outputs, self.lanes = kernel, kernel.graph, outputs, lanes
        self.compute = compute_type(kernel, outputs)
        self.numbers = [n for n, term in enumerate(self.graph) if term is NUMBER]
        arrays = [term for term in self.graph if type(term) is not Term]
        arrays += [output.stored for output in outputs]
        shapes = kernel.shape, *(term.shape for term in self.graph)
        self.is_narrow = max([*map(math.prod, shapes), *map(_reach, arrays)]) < 2**29
        self.lane = indices.variable("lane", lanes)
        self.levels: dict[int, list[str]] = defaultdict(list)
        self.names = {"lane": Value("k_", 0, True)}
        self.period: tuple[Index, int, Value] | None = None
        self.packed = self.apart = 0
        self._sizes: list[int] = []
        self._known: dict[object, Value] = {}
        self._count = 0

    # ---- The text ----

    def macros(self, **others: str) -> str:
        """What the kernel's file needs: these, and the types and parameters."""
        outputs = [
            f", {compiler.c_type(output.stored.dtype)}* __restrict__ out{j}"
            for j, output in enumerate(self.outputs)
        ]
        parameters = [
            f", const {compiler.c_type(term.dtype)}* __restrict__ p{n}"
            for n, term in enumerate(self.graph)
            if type(term) is not Term and term is not NUMBER
        ]
        parameters += [", const Numbers c_"] if self.numbers else []
        whole = "int" if self.is_narrow else "long long"
        return compiler.define(
            T=self.compute,
            V=self.lanes,
            OUTPUTS="".join(outputs),
            PARAMETERS="".join(parameters) + ", const Sizes z_",
            **others,
        ) + (
            f"typedef {whole} Offset;\ntypedef unsigned {whole} Index;\n"
            f"struct Numbers {{ T n[{max(len(self.numbers), 1)}]; }};\n"
            f"struct Sizes {{ Offset n[{len(self._sizes) + 1}]; }};\n"
        )

    def sizes(self) -> array.array:
        """The kernel's last argument."""
        if self.is_narrow:
            return array.array("I", [number % 2**32 for number in (*self._sizes, 0)])
        return array.array("q", [*self._sizes, 0])

    def size(self, number: int) -> str:
        self._sizes.append(number)
        return f"z_.n[{len(self._sizes) - 1}]"

    def fresh(self) -> str:
        self._count += 1
        return f"v{self._count}_"

    def let(self, c_type: str, code: str, inputs: Sequence[Value], before: str = "") -> Value:
        """Name an expression of some values. ``before`` are statements that it needs."""
        if (known := self._known.get(before + code)) is not None:
            return known
        name, level = self.fresh(), max([value.level for value in inputs], default=0)
        if any(value.varies for value in inputs):
            value = Value(f"{name}[k_]", level, True)
            text = f"{c_type} {name}[V]; LANES(k_) {{ {before}{value.code} = {code}; }}"
        else:
            value, text = Value(name, level), f"{c_type} {name}; {{ {before}{name} = {code}; }}"
        self.levels[level].append(text)
        self._known[before + code] = value
        return value

    # ---- Indices ----

    def variable(self, name: str, count: int, value: Value, in_lanes: bool) -> Index:
        """A number in ``range(count)``, of which ``value`` counts whole lanes if ``in_lanes``."""
        self.names[name] = value
        if not in_lanes:
            return indices.variable(name, count)
        packs = indices.variable(name, count // self.lanes)
        return indices.combine([(packs, self.lanes), (self.lane, 1)])

    def index(self, index: Index) -> Value:
        if index not in self._known:
            atoms = list(map(self._atom, index.terms))
            number = str if self._is_small(index) else self._factor
            parts = [
                atom.code if n == 1 else f"{atom.code} * {number(n)}"
                for atom, n in zip(atoms, index.terms.values(), strict=True)
            ]
            if index.offset:
                parts.append(str(index.offset) if number is str else self.size(index.offset))
            self._known[index] = self.let("Offset", " + ".join(parts) or "0", atoms)
        return self._known[index]

    def _is_small(self, index: Index) -> bool:
        """Whether an index only chooses among the lanes, so belongs in the text."""
        is_lane = self.kernel.width and index.terms and indices.is_fixed(index)
        return bool(is_lane) and index.low >= -SHORT and index.high <= 2 * SHORT

    def _factor(self, n: int) -> str:
        return str(n) if n in (-1, self.lanes) else self.size(n)

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Var):
            return Value(atom.name) if atom.low == atom.high else self.names[atom.name]
        if atom not in self._known:
            self._known[atom] = self._digit(atom)
        return self._known[atom]

    def _digit(self, digit: Digit) -> Value:
        index, unit, count = digit
        base, high = self.index(index), index.high
        if self._is_small(index) or (indices.is_fixed(index) and not index.offset):
            return self.let("Offset", f"{base.code} / {unit} % {count}", [base])
        if self.period and index == self.period[0]:
            _, period, column = self.period
            if not period and unit == 1 and count * self.lanes <= _LONGEST_PERIOD:
                self.period = index, (period := count), column
            if period and period % (unit * count) == 0:
                base, high = column, period - 1
        value, high = self._quotient(base, unit), high // unit
        if high < count:
            return value
        code, length = value.code, self.size(count)
        if high < 2 * count:
            return self.let("Offset", f"{code} - ({code} < {length} ? 0 : {length})", [value])
        return self.let(
            "Offset", f"{code} - {self._quotient(value, count).code} * {length}", [value]
        )

    def _quotient(self, value: Value, divisor: int) -> Value:
        if divisor == 1:
            return value
        if (value, divisor) not in self._known:
            code = value.code
            if self.is_narrow:  # Granlund and Montgomery's multiplication and shift.
                shift = (divisor - 1).bit_length()
                magic = self.size(((1 << shift) - divisor << 32) // divisor + 1)
                code = f"(__umulhi({code}, {magic}) + {code}) >> {self.size(shift)}"
            else:
                code = f"{code} / {self.size(divisor)}"
            self._known[value, divisor] = self.let("Offset", code, [value])
        return self._known[value, divisor]

    def _pack(self, index: Index) -> Index | None:
        """The first lane's index, if it is a multiple of ``V`` and the others' follow it."""
        if self.lanes == 1 or self.lanes & self.lanes - 1:
            return None
        parts = indices.split(index, self.lanes)
        if parts is None or parts[1] != self.lane:
            return None
        is_steady = indices.variables([parts[0]]).isdisjoint(self.lane.terms)
        is_steady = is_steady and not any(self._atom(atom).varies for atom in parts[0].terms)
        return parts[0].scaled(self.lanes) if is_steady else None

    def _holds(self, bounds: Sequence[Bound], mask: Value | None) -> Value | None:
        """Whether, beside the mask, all of these hold."""
        for bound in bounds:
            if bound not in self._known:
                index, count = bound
                value = self.index((count % self.lanes == 0 and self._pack(index)) or index)
                length = count if self._is_small(index) else self.size(count)
                code = f"Index({value.code}) < Index({length})"
                self._known[bound] = self.let("bool", code, [value])
            test = self._known[bound]
            mask = self.let("bool", f"{mask.code} && {test.code}", [mask, test]) if mask else test
        return mask

    # ---- Values ----

    def value(self, n: int, position: Position, mask: Value | None = None) -> Value:
        """A term's value at a position of anything that it broadcasts to.

        Where the mask is false, the position may be out of bounds and the value is not used.
        """
        term, axis = self.graph[n], self.kernel.short_axis(n)
        position = broadcast(position, term.shape)
        if mask and all(map(Index.within, position, term.shape)):
            mask = None
        if axis is not None and not (mask and mask.varies):
            whole = in_lanes(position, term.shape, axis)
            if whole is not position and position[axis].within(self.lanes):
                code, level, _ = self.value(n, whole, mask)
                return Value(code.replace("[k_]", f"[{position[axis].low}]"), level)
        if type(term) is not Term:
            return self._load(n, position, mask)
        key = (n,) if is_long(self.graph, n) else (n, position, mask)
        if key not in self._known:
            self._known[key] = self._compute(n, term, position, mask)
        return self._known[key]

    def _compute(self, n: int, term: Term, at: Position, mask: Value | None) -> Value:
        op, operands = term.op, term.operands
        if isinstance(op, Move):
            return self.value(operands[0], op.locate(at), mask)
        if type(op) is Gather:
            length = self.graph[operands[0]].shape[op.axis]
            at = self._picked(
                at, op.axis, length, self.value(operands[1], at, mask), mask, operands[2]
            )
            return self.value(operands[0], at, mask)
        if type(op) is Spread:
            value, chosen = (self.value(j, at, mask) for j in operands)
            here = self.index(flatten(at, term.shape, op.axes))
            code = f"{here.code} == {chosen.code} ? T({value.code}) : T(0)"
            return self.let("T", code, [here, chosen, value])
        if type(op) is Place:
            return self._placed(term, at, mask)
        if type(op) is Reduce:
            return self.looped(n) if is_long(self.graph, n) else self._unrolled(term, at, mask)
        before, code, inputs = scalars.template(op)
        values = []
        for k, row in inputs:
            j, operand = operands[k], self.graph[operands[k]]
            if row:
                values.append(self._load(j, broadcast(at, operand.shape), mask, row))
                continue
            values.append(value := self.value(j, at, mask))
            if op.compares and type(operand) is Term and operand.dtype.itemsize == 2:
                # It must equal the same value where that was stored, as in ``x == x.max()``.
                values[-1] = value._replace(code=f"{compiler.c_type(operand.dtype)}({value.code})")
        codes = [f"T({value.code})" for value in values]
        return self.let("T", code.format(*codes), values, before.format(*codes))

    def _picked(
        self, at: Position, axis: int, length: int, given: Value, mask: Value | None, fault: int
    ) -> Position:
        """The position with an id in place of one index."""
        code = f"{mask.code} ? {given.code} : 0" if mask else given.code
        key = "id", code, length
        if key not in self._known:
            code = f"Offset(checked_id({code}, {self.size(length)}, (long long*)p{fault}))"
            self._known[key] = self.let("Offset", code, [given, mask] if mask else [given])
        checked = self._known[key]
        self.names[checked.code] = checked
        return (*at[:axis], indices.variable(checked.code, max(length, 2)), *at[axis + 1 :])

    def _placed(self, term: Term, at: Position, mask: Value | None) -> Value:
        total = Value("T(0)")
        for j, place in zip(term.operands, term.op.places, strict=True):
            position, bounds = place.invert(at)
            if any(index.misses(count) for index, count in bounds):
                continue
            here = self._holds(bounds, mask) if bounds else None
            value = self.value(j, position, here or mask)
            code = f"{total.code} + T({value.code})" if term.op.adds else f"T({value.code})"
            code = f"{here.code} ? {code} : {total.code}" if here else code
            total = self.let("T", code, [total, value, here] if here else [total, value])
        return total

    def _unrolled(self, term: Term, at: Position, mask: Value | None) -> Value:
        (source,), op = term.operands, term.op
        values, position = [], list(at)
        for steps in np.ndindex(*(self.graph[source].shape[axis] for axis in op.axes)):
            for axis, step in zip(op.axes, steps, strict=True):
                position[axis] = indices.literal(step)
            values.append(self.value(source, tuple(position), mask))
        codes = [f"T({value.code})" for value in values]
        if op.kind != "argmax":
            return self.let("T", functools.reduce(_COMBINE[op.kind].format, codes), values)
        before = f"T best_ = {codes[0]}; Offset place_ = 0; " + "".join(
            f"if (precedes(best_, {code})) best_ = {code}, place_ = {k}; "
            for k, code in enumerate(codes[1:], 1)
        )
        return self.let("Offset", "place_", values, before)

    def looped(self, n: int) -> Value:
        """The value of a long reduction."""
        raise NotImplementedError

    def _load(self, n: int, position: Position, mask: Value | None, row: int = 0) -> Value:
        stored = self.graph[n]
        if stored is NUMBER:
            return Value(f"c_.n[{self.numbers.index(n)}]")
        start = stored.start + row * stored.pitch // stored.dtype.itemsize
        address = indices.ravel(position, stored.steps, start)
        if all(map(Index.within, position, stored.shape)):
            mask = None
        key = "load", n, address, mask
        if key in self._known:
            return self._known[key]
        c_type, masks = _held_as(stored.dtype), [mask] if mask else []
        pack = self._pack(address) if stored.aligned and not (mask and mask.varies) else None
        where = self.index(pack or address)
        if pack:
            name, level = self.fresh(), max(value.level for value in [where, *masks])
            test = f"if ({mask.code}) " if mask else ""
            text = f"{c_type} {name}[V] = {{}}; {test}load(p{n} + {where.code}, {name});"
            self.levels[level].append(text)
            value = Value(f"{name}[k_]", level, True)
        else:
            code = f"({c_type})p{n}[{where.code}]"
            value = self.let(c_type, f"{mask.code} ? {code} : 0" if mask else code, [where, *masks])
        if math.prod(stored.shape) * 8 >= math.prod(self.kernel.shape):
            self.packed += bool(pack)
            self.apart += where.varies
        self._known[key] = value
        return value

    def store(self, j: int, value: Value, position: Position) -> None:
        """Write an element of output j."""
        _, stored, mode, axis, ids, fault = self.outputs[j]
        if ids is not None:
            given = self.value(ids, position)
            position = self._picked(position, axis, stored.shape[axis], given, None, fault)
        address = indices.ravel(position, stored.steps, stored.start)
        pack = self._pack(address) if stored.aligned else None
        where = self.index(pack or address)
        target, c_type = f"out{j} + {where.code}", compiler.c_type(stored.dtype)
        if pack:
            function = {"write": "store", "add": "add_to", "add atomically": "add_atomically"}[mode]
            text = f"{_held_as(stored.dtype)} w_[V]; LANES(k_) w_[k_] = {value.code}; "
            text += f"{function}({target}, w_);"
        elif mode == "add atomically":
            text = f"LANES(k_) atomicAdd({target}, {c_type}({value.code}));"
        else:
            old = f"T(*({target})) + " if mode == "add" else ""
            text = (
                "LANES(k_) " * (where.varies or value.varies)
                + f"*({target}) = ({c_type})({old}{value.code});"
            )
        level = max(value.level, where.level)
        self.levels[level].append(f"{self.guard(level)}{{ {text} }}")

    def guard(self, level: int) -> str:
        """The condition under which a thread stores at a level."""
        return ""


def _held_as(dtype: np.dtype) -> str:
    return "long long" if dtype.kind in "iu" else "T"


def _reach(stored: Stored) -> int:
    return sum(n * abs(step) for n, step in zip(stored.shape, stored.steps, strict=True) if n > 1)


def compute_type(kernel: Kernel, outputs: Sequence[Output]) -> np.dtype:
    arrays = [*kernel.graph, *(output.stored for output in outputs)]
    return FLOAT64 if any(stored.dtype == FLOAT64 for stored in arrays) else FLOAT32


def widest_lanes(kernel: Kernel, outputs: Sequence[Output]) -> int:
    """How many elements of the narrowest float type make 16 bytes."""
    if compute_type(kernel, outputs) == FLOAT64:
        return 2
    arrays = [term for term in kernel.graph if type(term) is not Term]
    arrays += [output.stored for output in outputs]
    return 8 if any(stored.dtype.itemsize == 2 for stored in arrays) else 4
