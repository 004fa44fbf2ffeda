"""What can be known of a graph before it is divided into kernels: sizes, layouts and repeats.

Costs are in instructions. A device runs some sixty while it writes and reads one element.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence

from ..base import layout
from ..base.layout import Order, Shape
from . import indices
from .graph import (
    SHORT,
    Affine,
    Check,
    Gather,
    Graph,
    Move,
    Place,
    Reduce,
    Roll,
    Term,
    Windows,
    broadcast,
    is_long,
    orders,
)
from .indices import Position
from .trace import Formula

LOAD, STORE, LAUNCH = 8, 60, 3e7
LARGER = 8
"""A value this many times larger than its inputs is not worth storing."""

TINY = 1 << 15
"""Elements that take no time beside a launch."""

_MOST_PLACES = 12  # How often a kernel's text may hold one value.
_MOST_COPIES = 36  # The same for the terms of short reductions, which are unrolled in one another.
_SCATTERED = 4  # How much dearer a repeat is behind a gather, where it misses the cache.
_PER_THREAD = 16  # Elements, for all of which a scalar is computed once.

Reads = dict[Position, float]
"""Where a value is read, and by how many threads."""


class Survey:
    """A graph, measured.

    Attributes:
        sizes: How many elements each term has.
        orders: The memory order that each gets if it is stored, if its operands suggest one.
        across: For each term the short axis, if any, that one thread should take whole. Then
            ``(x, y, z)`` share what does not depend on that axis, and stacking costs nothing.
        inflated: Whether each is much larger than its inputs, as all pairs of points are.
    """

    def __init__(self, graph: Graph, short_axes: bool = True) -> None:
        self.graph, self.orders = graph, orders(graph)
        self.sizes = [math.prod(term.shape) for term in graph]
        self.inflated = list(self._inflated())
        self._ids: dict[tuple[int, Position], int] = {}  # Numbers the ids, by where they are read.
        found = dict(self._short_axes()) if short_axes else {}
        self.across = [_axis_in(term.shape, found.get(_squeezed(term.shape))) for term in graph]

    def order_of(self, n: int) -> Order:
        return self.orders[n] or layout.row_major(len(self.graph[n].shape))

    def is_view(self, n: int) -> bool:
        """Whether a term takes no arithmetic."""
        while type(self.graph[n]) is Term and isinstance(self.graph[n].op, Move):
            n = self.graph[n].operands[0]
        return type(self.graph[n]) is not Term

    def _inflated(self) -> Iterator[bool]:
        inputs: list[dict[int, int]] = []
        for n, (term, size) in enumerate(zip(self.graph, self.sizes, strict=True)):
            own = {n: size}
            if type(term) is Term and not is_long(self.graph, n) and not self._shifts(n):
                own = {source: count for j in term.operands for source, count in inputs[j].items()}
            inputs.append(own)
            yield size >= LARGER * sum(own.values()) and size >= LARGER * 4096

    def _shifts(self, n: int) -> bool:
        """Whether a term is part of a stencil, after which a field is more than its inputs."""
        op = self.graph[n].op
        if type(op) is Affine:
            return not op.covers and not op.is_part
        return type(op) in (Roll, Windows)

    def _short_axes(self) -> Iterator[tuple[Shape, int]]:
        """Shapes without their ones, each with an axis that is best taken whole."""
        for n, term in enumerate(self.graph):
            if type(term) is Term:
                for shape, axis in self._treated_apart(n, term):
                    if 1 < shape[axis] <= SHORT:
                        yield _squeezed(shape), len(_squeezed(shape[:axis]))

    def _treated_apart(self, n: int, term: Term) -> Iterator[tuple[Shape, int]]:
        op, computed = term.op, [j for j in term.operands if not self.is_view(j)]
        if type(op) is Reduce:
            source = term.operands[0]
            shape, axis = self.graph[source].shape, self._fastest(source)
            if axis is None:
                return
            if op.axes == (axis,):
                yield shape, axis
            elif axis not in op.axes and (shape[axis] % 4 or self.inflated[source]):
                yield from ((shape, axis), (term.shape, axis))
        elif type(op) is Formula and (axis := self._fastest(n)) is not None:
            for j in computed:
                is_repeated = broadcast(axes_of(term.shape), self.graph[j].shape)
                if term.shape[axis] * self.sizes[j] == self.sizes[n] and (
                    axes_of(term.shape)[axis] not in is_repeated
                ):
                    yield term.shape, axis
        elif computed and type(op) in (Place, Affine):
            for place in op.places if type(op) is Place else (op,):
                cut = [a for a, n in enumerate(place.source) if place.lengths[a] < n]
                if len(cut) == 1:
                    yield place.source, cut[0]

    def _fastest(self, n: int) -> int | None:
        return layout.fastest(self.graph[n].shape, self.order_of(n))

    # ---- Following the reads ----

    def whole(self, n: int) -> Reads:
        """Each element of a term, once."""
        shape, axis = self.graph[n].shape, self.across[n]
        return {axes_of(shape, axis): self.sizes[n] / (1 if axis is None else shape[axis])}

    def read(self, reads: dict[int, Reads], n: int, position: Position, count: float) -> None:
        """Note that a term is read at a position of something that it broadcasts to."""
        shape = self.graph[n].shape
        position = in_lanes(broadcast(position, shape), shape, self.across[n])
        known = reads.setdefault(n, {})
        known[position] = max(known.get(position, 0), count)

    def follow(self, reads: dict[int, Reads], n: int, own: Reads) -> None:
        """Note how a term reads its operands, given how it is read itself."""
        op, operands = self.graph[n][:2]
        if is_long(self.graph, n):
            reads.setdefault(operands[0], {}).update(self.whole(operands[0]))
            return
        for position, count in own.items():
            if isinstance(op, Move):
                self.read(reads, operands[0], op.locate(position), count)
            elif type(op) is Place:
                self._follow_place(reads, n, position, count)
            elif type(op) is Reduce:
                shape, inner = self.graph[operands[0]].shape, list(position)
                for axis in op.axes:
                    is_lane = axis == self.across[operands[0]] and not indices.lanes_in(inner)
                    name = "lane" if is_lane else f"short {axis} in {copies(position)}"
                    inner[axis] = indices.variable(name, shape[axis])
                    count *= 1 if is_lane else shape[axis]
                self.read(reads, operands[0], tuple(inner), count)
            else:
                for j in operands[:1] if type(op) is Check else operands[type(op) is Gather :]:
                    self.read(reads, j, position, count)
            if type(op) is Gather:
                source = operands[0]
                given = operands[1], broadcast(position, self.graph[operands[1]].shape)
                name = f"id {self._ids.setdefault(given, len(self._ids))}"
                picked = indices.variable(name, self.graph[source].shape[op.axis])
                position = (*position[: op.axis], picked, *position[op.axis + 1 :])
                self.read(
                    reads, source, position, count * _SCATTERED ** (count > self.sizes[source])
                )

    def _follow_place(self, reads: dict[int, Reads], n: int, at: Position, count: float) -> None:
        term = self.graph[n]
        for j, place in zip(term.operands, term.op.places, strict=True):
            position, bounds = place.invert(at)
            if not any(index.misses(length) for index, length in bounds):
                # Along a short fastest axis, a thread waits while its neighbours take other parts.
                parts = enumerate(zip(at, place.lengths, term.shape, strict=True))
                share = math.prod(
                    a / b
                    for axis, (index, a, b) in parts
                    if not indices.is_fixed(index) and (b > SHORT or axis != self._fastest(n))
                )
                self.read(reads, j, position, count * share)

    def barriers(self, reads: dict[int, Reads], roots: Iterable[int] = ()) -> set[int]:
        """The terms that must be stored, because computing them where they are read repeats work.

        Args:
            reads: How some terms are read from outside. It gains all that follows from that.
            roots: Terms that are stored in any case.
        """
        found, costs = set(roots), self._costs()
        for n in reversed(range(len(self.graph))):
            if type(self.graph[n]) is Term and (n in reads or n in found):
                if n in found or is_long(self.graph, n) or self._repeats(n, reads[n], costs[n]):
                    found.add(n)
                    reads[n] = self.whole(n)
                self.follow(reads, n, reads[n])
        return found

    def _costs(self) -> list[float]:
        """For an element of each term. What has other consumers is judged for itself."""
        costs: list[float] = []
        for n, term in enumerate(self.graph):
            cost: float = 0
            if type(term) is Term:
                cost = term.op.cost if type(term.op) is Formula else 0
                for j in set(term.operands):
                    operand = self.graph[j]
                    if type(operand) is Term and operand.uses < 2 and not is_long(self.graph, j):
                        cost += costs[j]
                    else:
                        cost += LOAD if self.sizes[j] * LARGER >= self.sizes[n] else 1
                if type(term.op) is Reduce:
                    cost = (cost + 1) * self.sizes[term.operands[0]] / max(self.sizes[n], 1)
            costs.append(cost)
        return costs

    def _repeats(self, n: int, reads: Reads, cost: float) -> bool:
        size = self.sizes[n]
        if isinstance(self.graph[n].op, Move) or not size:
            return False
        if type(op := self.graph[n].op) is Reduce:
            length = op.length(self.graph[self.graph[n].operands[0]].shape)
            if length * max(map(copies, reads)) > _MOST_COPIES:
                return True
        counts = [count * (indices.lanes_in(position) or 1) for position, count in reads.items()]
        if self.inflated[n] and max(counts) <= LARGER * size:
            return len(reads) > 4 * _MOST_PLACES
        if len(reads) > _MOST_PLACES:
            return True
        allowed = STORE * size + LAUNCH * (len(reads) == 1)
        repeats = sum(counts) / _PER_THREAD if size == 1 else sum(counts) - size
        return repeats * max(cost - LOAD - 2, 0) > allowed


def is_much_of(size: int, whole: int) -> bool:
    """Whether reading so many elements counts in a kernel that walks a ``whole`` number."""
    return LARGER * size >= whole or whole <= TINY


def copies(position: Position) -> int:
    """How often the short reductions above a value repeat its text."""
    return math.prod([v.high + 1 for v in indices.variables(position) if v.name[:5] == "short"])


def _squeezed(shape: Shape) -> Shape:
    return tuple([n for n in shape if n != 1])


def _axis_in(shape: Shape, number: int | None) -> int | None:
    return None if number is None else [a for a, n in enumerate(shape) if n != 1][number]


@functools.lru_cache(maxsize=4096)
def axes_of(shape: Shape, across: int | None = None) -> Position:
    """A variable for each axis. Shapes that differ only by ones get the same."""
    position, later = [], 0
    for axis in reversed(range(len(shape))):
        position.append(
            indices.variable("lane" if axis == across else f"axis {later}", shape[axis])
        )
        later += shape[axis] != 1 and axis != across
    return tuple(reversed(position))


def in_lanes(position: Position, shape: Sequence[int], across: int | None) -> Position:
    """The whole short axis in place of one of its elements, so that ``x[:, 0]`` reuses ``x``."""
    if across is None or not indices.is_number(position[across]) or indices.lanes_in(position):
        return position
    lane = indices.variable("lane", shape[across])
    return (*position[:across], lane, *position[across + 1 :])
