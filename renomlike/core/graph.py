"""Finding the part of the graph that a backward pass has to visit."""

from collections.abc import Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

from .modes import complain

if TYPE_CHECKING:
    from .node import Node

_TIME = attrgetter("_record.time")

Counts = dict[int, int]
"""By the id of a vertex, how many gradients it is to receive."""


class Subgraph(NamedTuple):
    """Vertices that pass gradients on, oldest first; vertices that do not; the counts for both."""

    inner: list["Node"]
    ends: list["Node"]
    counts: Counts


def behind(roots: Sequence["Node"], since: int = 0, cuts: bool = False) -> Subgraph:
    """What the roots were computed from, as far back as the time ``since``.

    With ``cuts``, results without history that nobody holds any more, such as a reshaped batch,
    leave the graph. Nobody could ask for their gradients.
    """
    inner, ends, shared, lost, reached = [], [], set(), set(), list(roots)
    counts: Counts = {}
    for vertex in reached:
        if (key := id(vertex)) in counts:
            counts[key] += 1
        elif vertex is not None:
            counts[key], record = 1, vertex._record
            if not record.inputs or record.time <= since:
                ends.append(vertex)
                continue
            inner.append(vertex)
            if record.results is None:
                reached += record.inputs
            elif record not in shared:  # One backward call serves all the results.
                shared.add(record)
                reached += record.inputs
    inner.sort(key=_TIME)
    for end in ends:
        if end._record.freed_at and (end._record.time or end._record.freed_at) > since:
            report_freed(end, inner)
        elif end._origin and cuts and not end._record.time and end._origin() is None:
            lost.add(id(end))
    for vertex in inner if lost else ():
        vertex._record.inputs = [None if id(x) in lost else x for x in vertex._record.inputs]
    return Subgraph(inner, ends, counts)


def report_freed(vertex: "Node", others: Sequence["Node"] = ()) -> None:
    """Say that the gradient stops at this vertex. That is an error if it had history when used."""
    for record in (other._record for other in others):
        if record.time > vertex._record.freed_at:
            break
        if id(vertex) in map(id, record.inputs):
            raise ValueError(
                f"grad: the graph behind {type(vertex).__name__} {vertex.shape} was freed by "
                "an earlier grad(); pass detach_graph=False to that call, or add the losses"
            )
    complain(
        "grad: this uses a Node whose graph an earlier grad() freed, so no gradient passes through "
        "it; give that call detach_graph=False, or use rm.constant(node) if it is to stop there"
    )


def birth(nodes: Sequence["Node"]) -> int:
    """A time before which no op can have used one of these nodes."""
    return min([node._record.time or node._born for node in nodes], default=0)


def leading_to(targets: Sequence["Node"], whole: Subgraph) -> Subgraph:
    """The part of a subgraph that lies on a way to a target, without its ends."""
    kept, inner = {id(target._as_vertex()) for target in targets}, []
    if kept.issuperset(map(id, whole.ends)):  # Then every way leads to one.
        return Subgraph(whole.inner.copy(), [], whole.counts.copy())
    for vertex in whole.inner:
        if not kept.isdisjoint(map(id, vertex._record.inputs)):
            kept.add(id(vertex))
            inner.append(vertex)
    return Subgraph(inner, [], {key: n for key, n in whole.counts.items() if key in kept})
