"""Kernels without loops, and the macros through which any kernel can read an expression.

Such a kernel walks the elements of one shape by flat index, in one memory order, ``V`` at a time.
It ends its parameter list with ``OUTPUTS PARAMETERS`` and may use:

- ``T``, ``V``, and ``Index``, an unsigned type that holds a flat index;
- ``EVALUATE(i, c)``, which declares ``T r0[V], r1[V], ...``, the results for the elements from flat
  index ``i``, whose column is ``c = i % columns``;
- ``STORE(i)``, which writes the results that were asked to be kept.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...base import layout
from ...base.layout import Order
from ...expr import graph, indices
from ...expr.graph import Graph
from ...expr.indices import Position
from ...expr.schedule import Schedule
from . import scalars
from .body import Body, Output, Value, widest_lanes


class Code(NamedTuple):
    """Generated macros, and what the launch needs to know about them."""

    macros: str
    sizes: np.ndarray  # The last argument.
    lanes: int
    order: Order
    columns: int
    compute: np.dtype


def parse(terms: Sequence[Any]) -> Graph:
    """The graph for the terms from `pending.flatten`."""
    return graph.typed(
        [
            (scalars.from_c(term[0], len(term[1])), *term[1:])
            if type(term) is tuple and type(term[0]) is str
            else term
            for term in terms
        ]
    )


def natural_order(schedule: Schedule) -> Order:
    """The order of the first result that has one."""
    for n in schedule.results:
        if schedule.graph[n].shape == schedule.shape and schedule.orders[n]:
            return schedule.order_of(n)
    return layout.row_major(len(schedule.shape))


class _Flat(Body):
    def __init__(
        self, schedule: Schedule, outputs: Sequence[Output], order: Order, lanes: int, columns: int
    ) -> None:
        super().__init__(schedule, outputs, lanes)
        self._order, count = order, math.prod(schedule.shape)
        flat = self.variable("pack", count, Value("Offset(Index(i) / V)"), True)
        packs = indices.variable("pack", count // lanes)
        if columns or lanes > 1:
            self.period = packs, columns // lanes, Value("Offset(Index(c) / V)")
        self.position: Position = self.walk(flat, order)

    def code(self, declared: str = "", assigned: str = "", stores: str = "") -> Code:
        evaluate = f"{declared} {{ {' '.join(self.levels[0])} {assigned} }}"
        macros = self.macros(**{"EVALUATE(i, c)": evaluate, "STORE(i)": stores})
        columns = max(self.period[1] if self.period else 1, 1) * self.lanes
        return Code(macros, self.sizes(), self.lanes, self._order, columns, self.compute)


def reader(
    schedule: Schedule, outputs: Sequence[Output], order: Order, columns: int | None
) -> Code:
    """The macros for a kernel of another's making.

    Args:
        schedule: Its results become ``r0``, ``r1`` and so on.
        outputs: What ``STORE`` writes, dense in ``order``. Each names a result by its number.
        order: The order in which the kernel walks the shape.
        columns: The kernel's row length. None follows the operands.
    """
    count = math.prod(schedule.shape)
    lanes = math.gcd(widest_lanes(schedule, outputs), count if columns is None else columns)
    schedule.stored.clear()
    body = _Flat(schedule, outputs, order, lanes, columns or 0)
    values = [body.value(n, body.position) if count else Value("0") for n in schedule.results]
    return body.code(
        f"T {', '.join(f'r{r}[V]' for r in range(len(values)))};",
        " ".join(f"LANES(k_) r{r}[k_] = T({value.code});" for r, value in enumerate(values)),
        " ".join(f"store(out{j} + (i), r{output.term});" for j, output in enumerate(outputs)),
    )


def writer(schedule: Schedule, outputs: Sequence[Output], order: Order) -> Code:
    """The macros with which ``elementwise.cu`` writes the outputs."""
    for lanes in math.gcd(widest_lanes(schedule, outputs), math.prod(schedule.shape)), 1:
        body = _Flat(schedule, outputs, order, lanes, 0)
        for j, output in enumerate(outputs):
            if output.term not in schedule.stored:
                body.store(j, body.value(output.term, body.position), body.position)
        if body.apart <= 2 * body.packed:  # Else neighbouring threads had better read neighbours.
            break
    return body.code()
