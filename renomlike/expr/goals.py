"""The values that get memory of their own, unless all who read them share their kernel."""

import functools
import heapq
import itertools
import math
from collections import Counter
from collections.abc import Container, Iterator

from ..base import layout
from ..base.dtypes import FLOAT64, real_of
from ..base.layout import Shape
from . import indices
from .graph import SHORT, Gather, Graph, Move, Reduce, Term, flatten, is_long
from .indices import ZERO, Position
from .kernel import inner_rows, without
from .survey import Reads, Survey, axes_of, copies
from .trace import Formula

MOST_LENGTH = 256
"""Terms in a kernel's text. Compiling takes more than linear time."""

MANY = 4
"""Readers of a value in other kernels, which suggest that a loop will go on reading it."""

# From here on, computing a value a second time is dearer than storing it.
_MOST_READ = 1.6  # Times its own bytes.
_MOST_COST, _MOST_TERMS = 48, 32
_FEW_READERS = 3  # Who may each pay that cost.
_INFLATED = 4  # How much further those two go for a value that is much larger than its inputs.
_MOST_IF_READ_ONCE = 6, math.inf  # Then storing it adds little, even without a second reader.

Runs = tuple[tuple[int, bool], ...]
"""A shape with neighbouring axes merged, each saying whether it is reduced; empty if none is."""


@functools.lru_cache(maxsize=4096)
def runs_of(shape: Shape, axes: Shape) -> Runs:
    marked = [(n, axis in axes) for axis, n in enumerate(shape) if n > 1]
    runs = itertools.groupby(marked, lambda pair: pair[1])
    found = tuple([(math.prod(n for n, _ in run), is_reduced) for is_reduced, run in runs])
    return found if any(is_reduced for _, is_reduced in found) else ()


def dear_terms(
    survey: Survey, stored: Container[int], shared: set[int], surely: bool = True
) -> Iterator[int]:
    """Those of the shared terms that are better stored than computed again.

    Unless they are ``surely`` shared, they have to be dearer. A chain that nothing shares is cut
    too, where its text has grown as long as a kernel's may be.
    """
    graph, sizes = survey.graph, survey.sizes
    for n in reversed(range(len(graph))):  # A view of all of a value stands for that value.
        if n in shared and type(graph[n]) is Term and getattr(graph[n].op, "covers", False):
            shared.add(graph[n].operands[0])
    readers = Counter(j for term in graph if type(term) is Term for j in term.operands)
    reads: list[dict[int, float]] = []  # The bytes of each array under a term.
    works: list[dict[int, float]] = []  # The instructions of each term under it.
    texts: list[dict[int, int]] = []  # How often its text holds each of those.
    for n, term in enumerate(graph):
        own: float = sizes[n] * term.dtype.itemsize
        read, work, text = {n: own}, {}, {}
        if type(term) is Term and n not in stored:
            read, work = {}, {n: sizes[n] * term.op.cost if type(term.op) is Formula else 0.0}
            for j in term.operands:
                if isinstance(term.op, Move | Gather) and sizes[n] < sizes[j]:
                    read |= {k: count * sizes[n] / sizes[j] for k, count in reads[j].items()}
                    work |= {k: count * sizes[n] / sizes[j] for k, count in works[j].items()}
                else:
                    read |= reads[j]
                    work |= works[j]
            scale = _INFLATED if survey.inflated[n] else 1
            turns = max(readers[n] / _FEW_READERS, 1)  # As for a matrix that a loop applies.
            is_sure = surely or term.uses >= readers[n] + MANY
            most_read, most_cost = (_MOST_READ, _MOST_COST) if is_sure else _MOST_IF_READ_ONCE
            is_dear = (
                sum(read.values()) > most_read * own
                or turns * sum(work.values()) > scale**2 * most_cost * sizes[n]
            ) and not getattr(term.op, "covers", False)
            text = _text(graph, n, texts)
            is_lengthy = n in text and not survey.inflated[n] and sum(text.values()) > MOST_LENGTH
            if is_lengthy or (n in shared and (is_dear or len(work) > scale * _MOST_TERMS)):
                read, work, text = {n: own}, {}, {}
                yield n
        reads.append(read)
        works.append(work)
        texts.append(text)


def _text(graph: Graph, n: int, earlier: list[dict[int, int]]) -> dict[int, int]:
    op, operands = graph[n][:2]
    repeats = op.length(graph[operands[0]].shape) if type(op) is Reduce else 1
    text = {k: count * repeats for j in operands for k, count in earlier[j].items()}
    return text if isinstance(op, Move) else text | {n: repeats}


def _in_text(position: Position) -> int:
    """How often a kernel's text holds a value that is read there. Three lanes count as one."""
    return copies(position) * max(round(indices.lanes_in(position) / 3), 1)


class Goal:
    """A term, with all that is computed for it between other goals and arrays.

    Attributes:
        term: Its number.
        walked: The term whose shape it walks: itself, or the operand of a long reduction.
        shape: That shape, apart from any short axis that a thread takes whole.
        width: The length of that axis, or 0.
        size: The number of positions in ``shape``.
        axes: Those of a long reduction.
        runs: The same in a form that equal walks share.
        terms: The terms that it computes or reads.
        places: For each term that it computes, how often the kernel's text holds it.
        needs: The goals among those. For each, None unless it is read just where one thread would
            have computed it; else the axes along which it is repeated, as `Runs`.
    """

    def __init__(self, survey: Survey, n: int, goals: dict[int, "Goal"]) -> None:
        graph, self.term = survey.graph, n
        self.walked = graph[n].operands[0] if is_long(graph, n) else n
        whole, self.across = graph[self.walked].shape, survey.across[self.walked]
        self.shape, self.order = without(whole, self.across), survey.order_of(self.walked)
        self.width = 0 if self.across is None else whole[self.across]
        self.size = math.prod(self.shape)
        self.axes: Shape = () if self.walked == n else graph[n].op.axes
        self.runs = runs_of(self.shape, self.axes)
        moving = [axis for axis in self.order if self.shape[axis] > 1]
        self.layout = None if moving == sorted(moving) else (self.shape, tuple(moving))
        if self.across in self.axes:
            self.across = None
        self.terms: set[int] = set()
        self.places: dict[int, int] = {}
        self.needs: dict[int, Runs | None] = {}
        self._walk(survey, goals)
        self.is_double = any(real_of(graph[j].dtype) == FLOAT64 for j in self.terms)

    def _walk(self, survey: Survey, goals: dict[int, "Goal"]) -> None:
        reads, queue = {self.term: survey.whole(self.term)}, [-self.term]
        queued: set[int] = set()
        position = axes_of(survey.graph[self.walked].shape, survey.across[self.walked])
        position = tuple(i if n > 1 else ZERO for i, n in zip(position, self.shape, strict=True))
        while queue:
            n = -heapq.heappop(queue)
            term, own = (
                survey.graph[n],
                reads.get(n),
            )  # None for a part of a join that it passes by.
            if own is not None:
                self.terms.add(n)
            if n in goals:  # Read or not, it is among the kernel's arguments.
                self.needs[n] = self._repetition(position, goals[n], survey, own) if own else ()
            elif type(term) is Term:
                for j in set(term.operands) - queued:
                    heapq.heappush(queue, -j)
                queued.update(term.operands)
                if own is not None:
                    survey.follow(reads, n, own)
                    if not isinstance(term.op, Move):
                        self.places[n] = sum(map(_in_text, own))

    def _repetition(self, at: Position, other: "Goal", survey: Survey, reads: Reads) -> Runs | None:
        (position, *others), shape = reads, survey.graph[other.term].shape
        if others:
            return None
        if other.across is not None:
            if position[other.across] != indices.variable("lane", other.width):
                return None
            position = (*position[: other.across], ZERO, *position[other.across + 1 :])
            shape = without(shape, other.across)
        flat = flatten(position, shape, layout.row_major(len(shape)))
        used = flat.variables
        kept = tuple(a for a, index in enumerate(at) if index.terms.keys() <= used)
        is_whole = math.prod(self.shape[a] for a in kept) == math.prod(shape)
        if not is_whole or flat != flatten(at, self.shape, kept):
            return None
        return runs_of(self.shape, tuple(a for a in range(len(at)) if a not in kept))

    def cost(self, survey: Survey) -> float:
        """The instructions for each of its elements."""
        terms = [n for n in self.terms - self.needs.keys() if type(survey.graph[n]) is Term]
        formulas = [n for n in terms if type(survey.graph[n].op) is Formula]
        total = sum(survey.graph[n].op.cost * survey.sizes[n] for n in formulas)
        return total / max(survey.sizes[self.term], 1)

    def has_many_rows(self) -> bool:
        """Whether a reduction fills the device with one block to each row, or is too small to."""
        rows = math.prod(without(self.shape, *self.axes))
        least = 8192 if inner_rows(self.shape, self.order, self.axes) > SHORT else 128
        return self.size <= 1 << 14 or (rows >= least and self.size <= rows << 16)
