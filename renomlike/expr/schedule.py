"""Deciding what one kernel computes: what is computed first, and what is stored on the way.

A kernel walks the positions of its results. Every other value is computed where it is read, unless
that would repeat too much work; then it is *cut*, and gets a kernel of its own beforehand. A long
reduction is a loop that a group of threads shares. Several can stand in one kernel, one after
another, if they belong to the same *rows* of the results.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..base import layout
from ..base.layout import Order, Shape
from . import indices
from .graph import (
    NEEDED,
    SHORT,
    Gather,
    Graph,
    Move,
    Place,
    Reduce,
    Spread,
    Term,
    broadcast,
    orders,
)
from .indices import ZERO, Position, Var
from .trace import Formula

# Costs are in instructions. A device runs some sixty while it writes and reads one element.
_LOAD, _STORE, _LAUNCH = 8, 60, 3e7
_MOST_PLACES = 12  # How often a kernel's text may hold one value.
_LARGER = 8  # A value this many times larger than its inputs is not worth storing.


class Access(NamedTuple):
    """One way in which a kernel reads a value.

    Attributes:
        count: How many times, in the whole launch.
        covers: Whether that takes in every element, whatever the data.
    """

    count: float  # type: ignore[assignment]
    covers: bool


class Schedule:
    """The kernel for some terms of a graph.

    Args:
        graph: All that the results are made from.
        results: Terms that broadcast to ``shape``.
        shape: What the kernel walks.
        loops: Whether it may hold long reductions.

    Attributes:
        cuts: The terms to compute first, in order. If there are any, the rest is of no use.
        stored: Terms that others will want, each with the loop that computes all of it; 0 is none.
        stages: For each term, the number of loops that must run before it is known.
        reductions: The long reductions.
        rows: The axes that those keep.
    """

    def __init__(self, graph: Graph, results: Sequence[int], shape: Shape, loops: bool) -> None:
        self.graph, self.results, self.shape, self._loops = graph, results, shape, loops
        self.orders = orders(graph)
        self.sizes = [math.prod(term.shape) for term in graph]
        self.cuts: list[int] = []
        self.stored: dict[int, int] = {}
        self.reductions: list[int] = []
        self.rows: Shape = ()
        self._axes = tuple(indices.variable(f"axis {a}", n) for a, n in enumerate(shape))
        self._accesses: list[dict[tuple[Position, int], Access]] = [{} for _ in graph]
        self._measure()
        if 0 not in shape:
            self._walk()
            if not self.cuts:
                self._choose_stores()

    def order_of(self, n: int) -> Order:
        """The memory order that a term gets if it is stored."""
        return self.orders[n] or layout.row_major(len(self.graph[n].shape))

    def is_long(self, n: int) -> bool:
        term = self.graph[n]
        if type(term) is not Term or type(term.op) is not Reduce:
            return False
        return self.sizes[term.operands[0]] > SHORT * self.sizes[n]

    def is_inflated(self, n: int) -> bool:
        """Whether a term is much larger than what it is made from, as all pairs of points are."""
        return self.sizes[n] >= _LARGER * max(sum(self.inputs[n].values()), 4096)

    def inner(self, n: int) -> Shape:
        """The lengths of the axes that a reduction keeps, and that are faster than all others."""
        term = self.graph[n]
        shape, lengths = self.graph[term.operands[0]].shape, []
        for axis in reversed(self.order_of(term.operands[0])):
            if shape[axis] > 1 and axis in term.op.axes:
                break
            lengths += [shape[axis]] * (shape[axis] > 1)
        return tuple(reversed(lengths))

    def has_many_rows(self, n: int) -> bool:
        """Whether a reduction fills the device with one block to each row, or is too small to."""
        rows, total = self.sizes[n], self.sizes[self.graph[n].operands[0]]
        least = 8192 if math.prod(self.inner(n)) > SHORT else 128
        return total <= 1 << 14 or (rows >= least and total <= rows << 16)

    def _measure(self) -> None:
        """For each term: the elements of each array under it, its stage, and its own cost.

        That cost leaves out what is shared with other consumers, which is judged for itself.
        """
        self.inputs: list[dict[int, int]] = []
        self.stages: list[int] = []
        self._costs: list[float] = []
        for n, term in enumerate(self.graph):
            if type(term) is not Term:
                self.inputs.append({n: self.sizes[n]})
                self.stages.append(0)
                self._costs.append(0)
                continue
            inputs, cost = {}, term.op.cost if type(term.op) is Formula else 0
            for j in set(term.operands):
                inputs |= self.inputs[j]
                is_shared = type(self.graph[j]) is not Term or self.graph[j].uses > 1
                is_large = self.sizes[j] * _LARGER >= self.sizes[n]
                cost += (_LOAD if is_large else 1) if is_shared else self._costs[j]
            if type(term.op) is Reduce:
                cost = (cost + 1) * self.sizes[term.operands[0]] / max(self.sizes[n], 1)
            self.inputs.append(inputs)
            self._costs.append(cost)
            stage = max((self.stages[j] for j in term.operands), default=0)
            self.stages.append(stage + self.is_long(n))

    def _walk(self) -> None:
        """Follow the reads from the results down, and stop at each term that is cut."""
        whole = Access(math.prod(self.shape), True)
        for n in self.results:
            self._accesses[n][broadcast(self._axes, self.graph[n].shape), 0] = whole
        under_cuts: set[int] = set()  # Their kernels may store these, so they are judged later.
        for n, term in reversed(list(enumerate(self.graph))):
            if type(term) is not Term:
                continue
            if n in under_cuts:
                under_cuts.update(term.operands)
            elif self._repeats_too_much(n) or (self.is_long(n) and not self._joins_rows(n)):
                self.cuts.insert(0, n)
                under_cuts.update(term.operands)
            else:
                for (position, loop), access in self._accesses[n].items():
                    self._read_operands(n, position, loop, access)

    def _read_operands(self, n: int, position: Position, loop: int, access: Access) -> None:
        graph, (count, covers) = self.graph, access
        op, operands = graph[n][:2]
        first = operands[0] if operands else 0
        reads: list[tuple[int, Position, float, bool]] = []
        if isinstance(op, Move):
            reads = [(first, op.locate(position), count, covers and op.covers)]
        elif type(op) is Place:
            for j, place in zip(operands, op.places, strict=True):
                share = count * math.prod(place.shape) / self.sizes[n]
                reads += [(j, broadcast(place.invert(position)[0], graph[j].shape), share, False)]
        elif type(op) is Reduce:
            source, is_long = graph[first].shape, self.is_long(n)
            loop = self.stages[n] if is_long else loop
            along = indices.variable(f"loop {loop}" if is_long else "short", op.length(source))
            count = self.sizes[first] if is_long else count * op.length(source)
            position = indices.unravel(along, source, op.axes, position)
            reads = [(first, position, count, covers and is_long)]
        else:
            covers = covers and type(op) is not Spread
            reads = [(j, broadcast(position, graph[j].shape), count, covers) for j in operands]
            if type(op) is Gather:
                picked = indices.variable(f"id {n}", graph[first].shape[op.axis])
                position = (*position[: op.axis], picked, *position[op.axis + 1 :])
                reads[0] = first, broadcast(position, graph[first].shape), count, False
        for j, position, count, covers in reads:
            if self.sizes[j] < self.sizes[n] <= SHORT * self.sizes[j] and self.is_inflated(j):
                count *= self.sizes[j] / self.sizes[n]  # One thread takes the whole short axis.
            self._accesses[j].setdefault((position, loop), Access(count, covers))

    def _repeats_too_much(self, n: int) -> bool:
        accesses, size = self._accesses[n], self.sizes[n]
        if isinstance(self.graph[n].op, Move) or not size:
            return False
        by_loop: dict[int, float] = {}  # A row is still in the cache when the next loop reads it.
        for (_, loop), access in accesses.items():
            by_loop[loop] = by_loop.get(loop, 0) + access.count
        repeats = max(by_loop.values()) - size
        if self.is_inflated(n):
            widest = max(access.count for access in accesses.values())
            if widest <= _LARGER * size:
                return len(accesses) > 4 * _MOST_PLACES
        if len(accesses) > _MOST_PLACES:
            return True
        if repeats <= size / 4 or (self.stages[n] and self._rows_of(n) is not None):
            return False
        allowed = _STORE * size + _LAUNCH * (len(accesses) == 1)
        return bool(self.stages[n]) or repeats * (self._costs[n] - _LOAD - 2) > allowed

    def _rows_of(self, n: int) -> Shape | None:
        """The axes of the kernel that a term has exactly one element for, if it is read so."""
        positions = {position for position, _ in self._accesses[n]}
        if len(positions) > 1 or not all(access.covers for access in self._accesses[n].values()):
            return None
        found = indices.variables(*positions)
        axes = tuple(a for a, i in enumerate(self._axes) if i is not ZERO and found >= set(i.terms))
        exact = len(axes) == len(found) and _volume(found) == self.sizes[n]
        return axes if exact else None

    def _joins_rows(self, n: int) -> bool:
        """Make a long reduction a loop of this kernel, if it can be one."""
        rows = self._rows_of(n)
        if rows is None or not self._loops:
            return False
        total = self.sizes[self.graph[n].operands[0]]
        if self.reductions:
            first = self.reductions[0]
            if rows != self.rows or total != self.sizes[self.graph[first].operands[0]]:
                return False
            if bool(self.inner(n)) != bool(self.inner(first)):
                return False
        is_last = self.sizes[n] == math.prod(self.shape)
        if not is_last and total != math.prod(self.shape):
            return False
        is_alone = is_last and not any(loop for _, loop in self._accesses[n])
        if not self.has_many_rows(n) and not is_alone:
            return False
        self.rows = rows
        self.reductions.append(n)
        return True

    def _choose_stores(self) -> None:
        """Store a value that is wanted later if computing it again would read more."""
        graph, inside = self.graph, [0] * len(self.graph)
        terms = [(n, term) for n, term in enumerate(graph) if type(term) is Term]
        for _, term in terms:
            for j in term.operands:
                inside[j] += 1
        wanted = {n for n, term in terms if term.uses > inside[n] and n not in self.results}
        reads = [{n: size * graph[n].dtype.itemsize} for n, size in enumerate(self.sizes)]
        for n, term in terms:
            own, read = reads[n][n], {}
            for j in term.operands:
                is_part = isinstance(term.op, Move | Gather) and self.sizes[n] < self.sizes[j]
                share = self.sizes[n] / self.sizes[j] if is_part else 1
                read |= {source: size * share for source, size in reads[j].items()}
            is_wanted = n in wanted or (wanted and self.is_long(n) and n not in self.results)
            is_worth = is_wanted and (term.uses >= NEEDED or sum(read.values()) > 1.6 * own)
            loop = self._whole_in(n) if is_worth else None
            if loop is None:
                reads[n] = read
            else:
                self.stored[n] = loop

    def _whole_in(self, n: int) -> int | None:
        """A loop in which each element of a term is computed by just one thread, or one group."""
        loops = [loop for _, loop in self._accesses[n]]
        for (position, loop), access in self._accesses[n].items():
            is_whole = access.covers and _volume(indices.variables(position)) == self.sizes[n]
            is_row = self.reductions and self._rows_of(n) == self.rows
            if is_whole and loops.count(loop) == 1 and (access.count == self.sizes[n] or is_row):
                return loop
        return None


def _volume(variables: set[Var]) -> int:
    return math.prod(var.high + 1 for var in variables)
