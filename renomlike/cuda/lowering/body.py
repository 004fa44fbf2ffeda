"""The terms of a generated kernel as statements: loads, formulas and stores."""

import functools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from ...base.dtypes import FLOAT32, FLOAT64, real_of
from ...expr import indices
from ...expr.graph import (
    NUMBER,
    Check,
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
from ...expr.indices import Index, Position
from ...expr.kernel import Kernel
from ...expr.survey import LARGER, in_lanes
from ..runtime import compiler
from . import scalars
from .statements import Statements, Value

TABLE = 384
"""How many pointers one argument holds. All arguments must fit in 4 KB."""

_COMBINE = {
    "sum": "{} + {}",
    "max": "maximum({}, {})",
    "min": "minimum({}, {})",
}


Mode = Literal["write", "add", "add atomically", "max atomically"]


class Output(NamedTuple):
    """Where a term goes. With ``ids`` and ``fault``, the terms of a `Gather`, it is scattered."""

    term: int
    stored: Stored
    mode: Mode = "write"
    axis: int = 0
    ids: int | None = None
    fault: int = 0


class Body(Statements):
    """Writes the statements for the terms of a kernel.

    Attributes:
        large: The arrays whose elements are each met only a few times on the walk.
        packed: How many of those are read whole lanes at once; ``apart``, lane by lane.
        reads: Where they are read.
    """

    def __init__(self, kernel: Kernel, outputs: Sequence[Output], lanes: int) -> None:
        self.kernel, self.graph, self.outputs = kernel, kernel.graph, outputs
        self.compute = compute_type(kernel, outputs)
        self.numbers = [n for n, term in enumerate(self.graph) if term is NUMBER]
        arrays, size = _arrays(kernel, outputs), math.prod(kernel.shape)
        self.large = [stored for stored in arrays if math.prod(stored.shape) * LARGER >= size]
        shapes = kernel.shape, *(term.shape for term in self.graph)
        largest = max([*map(math.prod, shapes), *map(_reach, arrays)])
        super().__init__(lanes, largest < 2**29, kernel.width > 0)
        self.packed = self.apart = 0
        self.reads: list[tuple[Stored, Index]] = []
        self._masks: dict[tuple[int, Position], Value] = {}  # The first that each was read under.

    def macros(self, tabled: bool = False, **others: str) -> str:
        """What the kernel's file needs: these, and the types and parameters.

        If ``tabled``, one argument holds the pointers, a set for each ``blockIdx.y``.
        """
        outputs = [
            f"{compiler.c_type(output.stored.dtype)}* __restrict__ out{j}"
            for j, output in enumerate(self.outputs)
        ]
        parameters = [
            f"const {compiler.c_type(term.dtype)}* __restrict__ p{n}"
            for n, term in enumerate(self.graph)
            if type(term) is not Term and term is not NUMBER
        ]
        if tabled:
            pointers, outputs, parameters = outputs + parameters, ["const Table t_"], []
            others["POINTERS"] = " ".join(
                f"{each} = ({each.split('*')[0]}*)t_.p[blockIdx.y * {len(pointers)} + {k}];"
                for k, each in enumerate(pointers)
            )
        parameters += ["const Numbers c_"] * bool(self.numbers) + ["const Sizes z_"]
        whole = "int" if self.is_narrow else "long long"
        return compiler.define(
            T=self.compute,
            V=self.lanes,
            OUTPUTS="".join(f", {each}" for each in outputs),
            PARAMETERS="".join(f", {each}" for each in parameters),
            **others,
        ) + (
            f"typedef {whole} Offset;\ntypedef unsigned {whole} Index;\n"
            f"struct Numbers {{ T n[{max(len(self.numbers), 1)}]; }};\n"
            f"struct Sizes {{ Offset n[{len(self._sizes) + 1}]; }};\n"
            + f"struct Table {{ void* p[{TABLE}]; }};\n"
            * tabled
        )

    def value(self, n: int, position: Position, mask: Value | None = None) -> Value:
        """A term's value at a position of anything that it broadcasts to.

        Where the mask is false, the position may be out of bounds and the value is not used.
        """
        term, axis = self.graph[n], self.kernel.short_axis(n)
        position = broadcast(position, term.shape)
        if mask:
            bounds = [(i, m) for i, m in zip(position, term.shape, strict=True) if not i.within(m)]
            # Under a second mask it takes the weakest, or nested joins would multiply its copies.
            if not bounds or self._masks.setdefault((n, position), mask) != mask:
                mask = self.holds(bounds, None)
        if axis is not None and not (mask and mask.varies):
            whole = in_lanes(position, term.shape, axis)
            if (
                whole is not position
                and position[axis].within(self.lanes)
                and self.is_steady(position)
            ):
                code, level, _ = self.value(n, whole, mask)
                return Value(code.replace("[k_]", f"[{position[axis].low}]"), level)
        if type(term) is not Term:
            return self._load(n, position, mask)
        key = (n,) if is_long(self.graph, n) else (n, position, mask)
        if key not in self._known:
            self._known[key] = self._compute(n, term, position, mask)
        return self._known[key]

    def _compute(self, n: int, term: Term, at: Position, mask: Value | None) -> Value:
        op, operands, c_type = term.op, term.operands, number_type(term)
        if isinstance(op, Move):
            return self.value(operands[0], op.locate(at), mask)
        if type(op) is Gather:
            length = self.graph[operands[0]].shape[op.axis]
            at = self._picked(
                at, op.axis, length, self.value(operands[1], at, mask), mask, operands[2]
            )
            return self.value(operands[0], at, mask)
        if type(op) is Check:
            index = self.value(operands[0], at, mask)
            return self._checked(op.size, op.wraps, index, mask, operands[1], "Long")
        if type(op) is Spread:
            value, chosen = (self.value(j, at, mask) for j in operands)
            here = self.index(flatten(at, term.shape, op.axes))
            code = f"{here.code} == {chosen.code} ? {c_type}({value.code}) : T(0)"
            return self.let(c_type, code, [here, chosen, value])
        if type(op) is Place:
            return self._placed(term, at, mask)
        if type(op) is Reduce:
            return self.looped(n) if is_long(self.graph, n) else self._unrolled(term, at, mask)
        deciding = [self.graph[j] for j in operands] if term.dtype == bool else [term]
        is_whole = all(map(_is_whole, deciding))
        given = tuple(["Long" if is_whole else number_type(self.graph[j]) for j in operands])
        before, code, inputs = scalars.template(op, given, "Long" if is_whole else c_type)
        values = []
        for k, row in inputs:
            j, operand = operands[k], self.graph[operands[k]]
            if row:
                values.append(self._load(j, broadcast(at, operand.shape), mask, row))
                continue
            values.append(value := self.value(j, at, mask))
            if (is_whole or op.compares) and type(operand) is Term and operand.dtype.itemsize == 2:
                # It must equal the same value where that was stored, as in ``x == x.max()``.
                values[-1] = value._replace(code=f"{compiler.c_type(operand.dtype)}({value.code})")
        codes = [f"{given[k]}({value.code})" for (k, _), value in zip(inputs, values, strict=True)]
        c_type = "Long" if _is_whole(term) else c_type
        return self.let(c_type, code.format(*codes), values, before.format(*codes))

    def _picked(
        self, at: Position, axis: int, length: int, given: Value, mask: Value | None, fault: int
    ) -> Position:
        """The position with an id in place of one index."""
        checked = self._checked(length, False, given, mask, fault, "Offset")
        self.names[checked.code] = checked
        return (*at[:axis], indices.variable(checked.code, max(length, 2)), *at[axis + 1 :])

    def _checked(
        self, size: int, wraps: bool, given: Value, mask: Value | None, fault: int, c_type: str
    ) -> Value:
        if (key := (size, wraps, given, mask, c_type)) not in self._known:
            limit, code = self.size(size), given.code
            code = f"Long({code}) == {code} ? Long({code}) : {limit}" if wraps else code
            function = "checked_index" if wraps else "checked_id"
            code = f"{c_type}({function}({code}, {limit}, (Long*)p{fault}))"
            code = f"{mask.code} ? {code} : 0" if mask else code
            self._known[key] = self.let(c_type, code, [given, mask] if mask else [given])
        return self._known[key]

    def _placed(self, term: Term, at: Position, mask: Value | None) -> Value:
        c_type = "Long" if _is_whole(term) else number_type(term)
        total = Value("0LL" if _is_whole(term) else "T(0)")
        for j, place in zip(term.operands, term.op.places, strict=True):
            position, bounds = place.invert(at)
            if any(index.misses(count) for index, count in bounds):
                continue
            here = self.holds(bounds, mask) if bounds else None
            value = self.value(j, position, here or mask)
            code = f"{total.code} + " * term.op.adds + f"{c_type}({value.code})"
            code = f"{here.code} ? {code} : {total.code}" if here else code
            total = self.let(c_type, code, [total, value, here] if here else [total, value])
        return total

    def _unrolled(self, term: Term, at: Position, mask: Value | None) -> Value:
        (source,), op, c_type = term.operands, term.op, number_type(term)
        values, position = [], list(at)
        for steps in np.ndindex(*(self.graph[source].shape[axis] for axis in op.axes)):
            for axis, step in zip(op.axes, steps, strict=True):
                position[axis] = indices.literal(step)
            values.append(self.value(source, tuple(position), mask))
        codes = [f"{c_type}({value.code})" for value in values]
        if op.kind == "product":
            return self.let(c_type, f"(Scaled(1) * {' * '.join(codes)}).value()", values)
        if op.kind != "argmax":
            return self.let(c_type, functools.reduce(_COMBINE[op.kind].format, codes), values)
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
        c_type, masks = _held_as(stored), [mask] if mask else []
        pack = self.pack(address) if stored.aligned and not (mask and mask.varies) else None
        where = self.index(pack or address)
        if pack:
            name, level = self.fresh(), max(value.level for value in [where, *masks])
            wanted = f", {mask.code}" if mask else ""
            text = f"{c_type} {name}[V]; load(p{n} + {where.code}, {name}{wanted});"
            self.levels[level].append(text)
            value = Value(f"{name}[k_]", level, True)
        else:
            code = f"({c_type})p{n}[{where.code}]"
            code = f"{mask.code} ? {code} : ({c_type})0" if mask else code
            value = self.let(c_type, code, [where, *masks])
        if stored in self.large:
            self.packed += bool(pack)
            self.apart += where.varies
            self.reads.append((stored, address))
        self._known[key] = value
        return value

    def store(self, j: int, value: Value, position: Position) -> None:
        """Write an element of output j."""
        _, stored, mode, axis, ids, fault = self.outputs[j]
        if ids is not None:
            given = self.value(ids, position)
            position = self._picked(position, axis, stored.shape[axis], given, None, fault)
        address = indices.ravel(position, stored.steps, stored.start)
        pack = self.pack(address) if stored.aligned and mode != "max atomically" else None
        where = self.index(pack or address)
        target, c_type = f"out{j} + {where.code}", compiler.c_type(stored.dtype)
        if pack:
            function = {"write": "store", "add": "add_to", "add atomically": "add_atomically"}[mode]
            text = f"{_held_as(stored)} w_[V]; LANES(k_) w_[k_] = {value.code}; "
            text += f"{function}({target}, w_);"
        elif mode.endswith("atomically"):
            text = f"LANES(k_) {mode.replace(' ', '_')}({target}, {c_type}({value.code}));"
        else:
            old = f"{number_type(stored)}(*({target})) + " if mode == "add" else ""
            text = (
                "LANES(k_) " * (where.varies or value.varies)
                + f"*({target}) = ({c_type})({old}{value.code});"
            )
        level = max(value.level, where.level)
        self.levels[level].append(f"{self.guard(level)}{{ {text} }}")

    def guard(self, level: int) -> str:
        """The condition under which a thread stores at a level."""
        return ""


def number_type(term: Term | Stored) -> str:
    """The C type in which formulas take a term."""
    return "Z" if term.dtype.kind == "c" else "T"


def _is_whole(term: Term | Stored) -> bool:
    """Whether it is computed in ``Long``, since a float would round large ids."""
    return term.dtype.kind in "iu" and term.dtype != np.uint64


def _held_as(stored: Stored) -> str:
    whole = "unsigned long long" if stored.dtype == "uint64" else "long long"
    return whole if stored.dtype.kind in "iu" else number_type(stored)


def _arrays(kernel: Kernel, outputs: Sequence[Output]) -> list[Stored]:
    """All that a kernel reads or writes."""
    inputs = [term for term in kernel.graph if type(term) is not Term]
    return inputs + [output.stored for output in outputs]


def _reach(stored: Stored) -> int:
    return sum(n * abs(step) for n, step in zip(stored.shape, stored.steps, strict=True) if n > 1)


def compute_type(kernel: Kernel, outputs: Sequence[Output]) -> np.dtype:
    arrays = [*kernel.graph, *(output.stored for output in outputs)]
    return FLOAT64 if any(real_of(stored.dtype) == FLOAT64 for stored in arrays) else FLOAT32


def widest_lanes(kernel: Kernel, outputs: Sequence[Output]) -> int:
    """How many elements of the narrowest float type make 16 bytes."""
    if compute_type(kernel, outputs) == FLOAT64:
        return 2
    return 8 if any(stored.dtype.itemsize == 2 for stored in _arrays(kernel, outputs)) else 4
