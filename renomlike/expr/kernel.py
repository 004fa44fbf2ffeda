"""What one kernel computes, in terms that any device can take."""

import math
from typing import NamedTuple

from ..base import layout
from ..base.layout import Order, Shape
from .graph import Graph, Term, is_long, regrouped
from .indices import Index, Position


class Kernel(NamedTuple):
    """A walk over a shape. Every term is computed where it is read.

    With long reductions, all run over the same axes, and the other axes are the *rows*. A result
    then has an element for each position, or for each row.

    Attributes:
        graph: All that the results are made from.
        results: The terms that it gives.
        shape: What it walks, apart from any short axis that a thread takes whole.
        order: The order in which it walks.
        axes: The axes that the long reductions run over.
        width: The length of the short axis; 0 if there is none.
        across: For each term, which of its axes that is.
    """

    graph: Graph
    results: tuple[int, ...]
    shape: Shape
    order: Order
    axes: Shape = ()
    width: int = 0
    across: tuple[int | None, ...] = ()

    def short_axis(self, n: int) -> int | None:
        return self.across[n] if self.width else None

    def is_full(self, n: int) -> bool:
        """Whether a term has an element for each position, and not only for each row."""
        return math.prod(without(self.graph[n].shape, self.short_axis(n))) == math.prod(self.shape)

    def place(self, n: int, at: Position, lane: Index) -> Position:
        """The element of a result, or of a reduction's operand, that belongs to a position."""
        axis = self.short_axis(n)
        walked = self.shape if self.is_full(n) else without(self.shape, *self.axes)
        position = regrouped(without(self.graph[n].shape, axis), walked).locate(at)
        return position if axis is None else (*position[:axis], lane, *position[axis + 1 :])

    def stages(self) -> list[int]:
        """For each term, the number of loops that must run before it is known."""
        stages: list[int] = []
        for n, term in enumerate(self.graph):
            before = [stages[j] for j in term.operands] if type(term) is Term else []
            stages.append(max(before, default=0) + is_long(self.graph, n))
        return stages


def without(shape: Shape, *axes: int | None) -> Shape:
    """The shape with length 1 along some axes."""
    return tuple([1 if axis in axes else n for axis, n in enumerate(shape)])


def inner_rows(shape: Shape, order: Order, axes: Shape) -> int:
    """How many rows lie side by side in memory."""
    count = 1
    for axis in reversed(order or layout.row_major(len(shape))):
        if axis in axes and shape[axis] > 1:
            break
        count *= shape[axis]
    return count
