"""Kernels with long reductions. ``reduce.cu`` holds their fixed parts.

The threads of a *group* share the loops of one row. Statements at level ``2 * s - 1`` stand in loop
s, and those at ``2 * s`` after it. A result that is larger than the rows is written in the first
loop in which it is known.
"""

import array
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ...expr import graph, indices
from ...expr.indices import Position
from ...expr.kernel import Kernel, inner_rows, without
from ...expr.sizes import gcd, untraced
from ..runtime.compiler import floor_power
from .body import Body, Output, number_type, widest_lanes
from .statements import Value, exponent
from .threads import Geometry, Load, divide

_MIDDLING = range(40, 320)  # Statements in a trip.
_WIDEST_TOTAL = 16  # Bytes.

_KINDS = {  # The type of a running total, how two combine, and the first.
    "sum": ("T", "Plus()", "T(0)"),
    "complex_sum": ("Z", "Plus()", "Z(0)"),
    "product": ("Scaled", "Times()", "Scaled(1)"),
    "max": ("T", "Larger()", "-T_INFINITY"),
    "min": ("T", "Smaller()", "T_INFINITY"),
    "argmax": ("Best", "Better()", "no_best()"),
}
_ANSWERS = {"product": ".value()", "argmax": ".place"}


class Code(NamedTuple):
    macros: str
    sizes: array.array
    geometry: Geometry
    scratch: int  # Bytes for the blocks' shares.


class _Rows(Body):
    """The lanes take the short axis, or else the fastest: across the rows, or along the loops.

    Attributes:
        totals: For each loop, the length of the array of running totals of each kind.
    """

    def __init__(self, kernel: Kernel, outputs: Sequence[Output], widest: int) -> None:
        shape, order = kernel.shape, kernel.order
        self.rows = math.prod(without(shape, *kernel.axes))
        self.length = math.prod(shape) // self.rows
        self.inner = inner_rows(shape, order, kernel.axes)
        fastest = self.inner if self.inner > 1 else self.length
        lanes = kernel.width or gcd(widest, fastest)
        super().__init__(kernel, outputs, lanes)
        self.by_rows = lanes if self.inner > 1 and not kernel.width else 1
        self.by_steps = 1 if self.inner > 1 or kernel.width else lanes
        row = self.variable("row", self.rows, Value("group.slot"), self.by_rows > 1)
        self.row = indices.unravel(row, shape, tuple(a for a in order if a not in kernel.axes))
        self.stages = kernel.stages()
        self.totals: dict[int, dict[str, int]] = defaultdict(dict)
        self.passes = 0

    def in_loop(self, n: int, loop: int) -> Position:
        """Where a loop takes a term that has an element for each position."""
        kernel, self.passes = self.kernel, max(self.passes, loop)
        step = Value(f"j{loop}_", 2 * loop - 1)
        flat = self.variable(f"loop {loop}", self.length, step, self.by_steps > 1)
        axes = tuple(axis for axis in kernel.order if axis in kernel.axes)
        return kernel.place(n, indices.unravel(flat, kernel.shape, axes, self.row), self.lane)

    def looped(self, n: int) -> Value:
        (source,), op, loop = self.graph[n].operands, self.graph[n].op, self.stages[n]
        number, position = number_type(self.graph[n]), self.in_loop(source, loop)
        kind = "complex_" * (number == "Z") + op.kind
        (c_type, combine, _), code = _KINDS[kind], f"{number}({self.value(source, position).code})"
        if op.kind == "argmax":
            place = graph.flatten(position, self.graph[source].shape, op.axes)
            code = f"Best{{{code}, {self.index(place).code}}}"
        keeps_lanes = self.by_rows > 1 or self.kernel.short_axis(n) is not None
        slot = self.totals[loop].get(kind, 0)
        self.totals[loop][kind] = slot + (self.lanes if keeps_lanes else 1)
        total = f"{kind}{loop}_[{slot}{' + k_' * keeps_lanes}]"
        if keeps_lanes:
            text = f"LANES(k_) {total} = {combine}({total}, {code});"
        elif indices.lanes_in(position):
            text = f"{{ {c_type} w_[V]; LANES(k_) w_[k_] = {code}; "
            text += f"{total} = {combine}({total}, fold(w_, {combine})); }}"
        else:
            text = f"{total} = {combine}({total}, {code});"
        self.levels[2 * loop - 1].append(text)
        result = Value(total + _ANSWERS.get(kind, ""), 2 * loop, keeps_lanes)
        return self.let("Offset" if op.kind == "argmax" else number, result.code, [result])

    def guard(self, level: int) -> str:
        """None in a loop, where a branch would keep loads from moving ahead of the stores."""
        return "" if level % 2 else "if (group.live && group.member == 0) "

    def text(self) -> str:
        parts = list(self.levels[0])
        unrolled = 160 if self.large else 320  # Statements. Narrow loads need more in flight.
        for loop in range(1, self.passes + 1):
            inside, totals = self.levels[2 * loop - 1], self.totals[loop]
            arrays = [(f"{kind}{loop}_", n, *_KINDS[kind]) for kind, n in totals.items()]
            parts += [
                f"{c_type} {name}[{n}]; fill({name}, {start});"
                for name, n, c_type, _, start in arrays
            ]
            unroll = min(floor_power(unrolled // max(len(inside) * self.lanes, 1)), 4)
            parts += [f'_Pragma("unroll {unroll}") SHARED_LOOP(j{loop}_) {{', *inside, "}"]
            parts += [f"group.gather({name}, {combine});" for name, _, _, combine, _ in arrays]
            if self.passes == 1:
                firsts = [sum(n for _, n, *_ in arrays[:k]) for k in range(len(arrays))]
                shared = list(zip(arrays, firsts, strict=True))
                parts.append("if (gridDim.y > 1) {")
                parts += [f"group.publish({name}, {first});" for (name, *_), first in shared]
                parts.append("if (!last_to_arrive(arrivals + blockIdx.x, gridDim.y)) return;")
                for (name, _, _, combine, start), first in shared:
                    parts.append(f"group.collect({name}, {first}, {combine}, {start});")
                parts.append("}")
            parts += self.levels[2 * loop]
        return " ".join(parts)


def _written(kernel: Kernel, outputs: Sequence[Output], widest: int) -> _Rows:
    body = _Rows(kernel, outputs, widest)
    for j, output in enumerate(outputs):
        n = output.term
        if kernel.is_full(n):
            position = body.in_loop(n, body.stages[n] + 1)
        else:
            position = kernel.place(n, body.row, body.lane)
        body.store(j, body.value(n, position), position)
    return _written(kernel, outputs, body.lanes // 2) if body.is_too_wide else body


def generate(kernel: Kernel, outputs: Sequence[Output], processors: int) -> Code:
    """The code that writes the outputs."""
    body = _written(kernel, outputs, widest_lanes(kernel, outputs))
    slots, trips = body.rows // body.by_rows, body.length // body.by_steps
    work = max(len(body.levels[1]) * body.lanes, 1)
    streamed = min([x.dtype.itemsize for x in body.large], default=0) * body.lanes
    footprint = sum(math.prod(x.shape) * x.dtype.itemsize for x in body.large)
    load = Load(slots, body.inner // body.by_rows, trips, body.passes, work, streamed, footprint)
    geometry = divide(load, processors)
    shifts = exponent(geometry.across), exponent(geometry.members)
    # Told that only two blocks are resident, the compiler spends registers on loading ahead.
    is_middling = body.passes == 1 and work in _MIDDLING
    macros = body.macros(
        GEOMETRY=", ".join(map(body.size, (slots, trips, *shifts))),
        BODY=body.text(),
        BOUNDS="MOST_THREADS" + ", 2" * is_middling,
    )
    scratch = _scratch(sum(body.totals[1].values()) * slots, geometry.shares)
    return Code(macros, body.sizes(), geometry, scratch)


@untraced
def _scratch(totals: int, shares: int) -> int:
    return totals * shares * _WIDEST_TOTAL if shares > 1 else 0
