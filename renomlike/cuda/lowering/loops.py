"""Kernels with long reductions. ``reduce.cu`` holds their fixed parts.

The threads of a *group* share the loops of one row. Statements at level ``2 * s - 1`` stand in loop
s, and those at ``2 * s`` after it. Results that are larger than the rows take one more loop.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...base.layout import Order
from ...expr import graph, indices
from ...expr.graph import SHORT
from ...expr.indices import Position
from ...expr.schedule import Schedule
from ..runtime import compiler
from .body import Body, Output, Value, widest_lanes

_LEAST_THREADS, _MOST_THREADS = 256, 512
_THREADS_PER_PROCESSOR = 2048
_LONGEST_RUN = 256  # Of additions in one thread, which bounds the rounding error.
_WIDEST_TOTAL = 16  # Bytes.
MOST_TILES = 4096
"""How many counters a launch may need for ``last_to_arrive``."""

_KINDS = {  # The type of a running total, how two combine, and the first.
    "sum": ("T", "Plus()", "T(0)"),
    "product": ("T", "Times()", "T(1)"),
    "max": ("T", "Larger()", "-T_INFINITY"),
    "min": ("T", "Smaller()", "T_INFINITY"),
    "argmax": ("Best", "Better()", "no_best()"),
}


class Geometry(NamedTuple):
    """How the threads divide the work.

    Attributes:
        across: How many neighbouring threads take neighbouring rows.
        members: The threads of a group.
        threads: The threads of a block.
        tiles: The blocks that cover the rows.
        shares: The blocks that share each row's loop.
    """

    across: int
    members: int
    threads: int
    tiles: int
    shares: int


def _floor_power(number: int) -> int:
    return 1 << max(number.bit_length() - 1, 0)


def divide(slots: int, side_by_side: int, trips: int, passes: int, processors: int) -> Geometry:
    """The geometry for rows that take ``slots`` threads and ``passes`` loops of ``trips`` each."""
    across = min(_floor_power(2 * side_by_side - 1), 32 if passes > 1 or slots > 4096 else 16)
    members = min(32 // across, _floor_power(trips // 2))
    longest = _LONGEST_RUN if passes == 1 else 8  # A row must stay in the cache between passes.
    while members * across < _MOST_THREADS and 4 * members <= trips:
        if slots * members >= processors * _THREADS_PER_PROCESSOR and trips <= longest * members:
            break
        members *= 2
    threads = max(_LEAST_THREADS, members * across)
    tiles, shares = compiler.blocks(slots, threads // members), 1
    if passes == 1 and tiles <= MOST_TILES:
        filling = min((4 if across == 1 else 2) * processors // tiles, trips // (4 * members))
        shares = min(max(filling, trips // (_LONGEST_RUN * members), 1), 65535)
    return Geometry(across, members, threads, tiles, shares)


class Code(NamedTuple):
    macros: str
    sizes: np.ndarray
    geometry: Geometry
    scratch: int  # Bytes for the blocks' shares.


class _Rows(Body):
    """The lanes run along the fastest axis in memory: across the rows, or else along the loops."""

    def __init__(self, schedule: Schedule, outputs: Sequence[Output]) -> None:
        first = schedule.reductions[0]
        source, inner = schedule.graph[first].operands[0], schedule.inner(first)
        self.rows, self.length = (
            schedule.sizes[first],
            schedule.sizes[source] // schedule.sizes[first],
        )
        self.inner = math.prod(inner)
        lanes = math.gcd(widest_lanes(schedule, outputs), self.inner if inner else self.length)
        if inner and inner[-1] <= SHORT and (lanes == 1 or schedule.is_inflated(source)):
            lanes = inner[-1]  # Then what does not depend on that axis is computed once.
        super().__init__(schedule, outputs, lanes)
        self.totals: dict[int, list[tuple[str, str]]] = defaultdict(list)
        self._looped: dict[int, Value] = {}

    def step(self, loop: int) -> indices.Index:
        return self.variable(
            f"loop {loop}", self.length, Value(f"j{loop}_", 2 * loop - 1), self.inner == 1
        )

    def looped(self, n: int, at: Position) -> Value:
        if n not in self._looped:
            self._looped[n] = self._loop(n, at)
        return self._looped[n]

    def _loop(self, n: int, at: Position) -> Value:
        (source,), op, loop = self.graph[n].operands, self.graph[n].op, self.schedule.stages[n]
        shape, axes = self.graph[source].shape, self.schedule.order_of(source)
        axes = tuple(axis for axis in axes if axis in op.axes)
        position = indices.unravel(self.step(loop), shape, axes, at)
        code = f"T({self.value(source, position, None, loop).code})"
        if op.kind == "argmax":
            code = f"Best{{{code}, {self.index(graph.flatten(position, shape, op.axes)).code}}}"
        name, (c_type, combine, start) = self.fresh(), _KINDS[op.kind]
        self.levels[2 * loop - 2].append(f"{c_type} {name}[V]; LANES(k_) {name}[k_] = {start};")
        self.levels[2 * loop - 1].append(f"LANES(k_) {name}[k_] = {combine}({name}[k_], {code});")
        self.totals[loop].append((name, op.kind))
        total = f"{name}[{'k_' if self.inner > 1 else 0}]" + ".place" * (op.kind == "argmax")
        return Value(total, 2 * loop, self.inner > 1)

    def guard(self, level: int) -> str:
        return "if (group.live) " if level % 2 else "if (group.live && group.member == 0) "

    def text(self, passes: int) -> str:
        parts = list(self.levels[0])
        for loop in range(1, passes + 1):
            inside, totals = self.levels[2 * loop - 1], self.totals[loop]
            unroll = max(min(_floor_power(160 // max(len(inside) * self.lanes, 1)), 4), 1)
            parts.append(
                f'_Pragma("unroll {unroll}") SHARED_LOOP(j{loop}_) {{ {" ".join(inside)} }}'
            )
            parts += [f"group.gather({name}, {_KINDS[kind][1]});" for name, kind in totals]
            if passes == 1:
                parts.append("if (gridDim.y > 1) {")
                parts += [f"group.publish({name}, {k});" for k, (name, _) in enumerate(totals)]
                parts.append("if (!last_to_arrive(arrivals + blockIdx.x, gridDim.y)) return;")
                for k, (name, kind) in enumerate(totals):
                    parts.append(f"group.collect({name}, {k}, {', '.join(_KINDS[kind][1:])});")
                parts.append("}")
            parts += self.levels[2 * loop]
        return " ".join(parts)


def generate(schedule: Schedule, outputs: Sequence[Output], order: Order, processors: int) -> Code:
    """The kernel that writes the outputs, walking their shape in ``order``."""
    body, shape = _Rows(schedule, outputs), schedule.shape
    by_rows = body.lanes if body.inner > 1 else 1
    row = body.variable("row", body.rows, Value("group.slot"), body.inner > 1)
    position = body.walk(row, tuple(axis for axis in order if axis in schedule.rows))
    passes = max(schedule.stages[n] for n in schedule.reductions)
    if body.rows < math.prod(shape):
        passes += 1
        columns = tuple(axis for axis in order if axis not in schedule.rows)
        position = indices.unravel(body.step(passes), shape, columns, position)
    for j, output in enumerate(outputs):
        if output.term not in schedule.stored:
            body.store(j, body.value(output.term, position), position)

    slots, trips = body.rows // by_rows, body.length * by_rows // body.lanes
    geometry = divide(slots, body.inner // by_rows, trips, passes, processors)
    shifts = [number.bit_length() - 1 for number in (geometry.across, geometry.members)]
    macros = body.macros(
        GEOMETRY=", ".join(map(body.size, (slots, trips, *shifts))),
        ROW_LANES=str(by_rows),
        BODY=body.text(passes),
    )
    shared = len(body.totals[1]) * geometry.shares * body.rows if geometry.shares > 1 else 0
    return Code(macros, body.sizes(), geometry, shared * _WIDEST_TOTAL)
