"""Finding the part of the graph that a backward pass has to visit."""

from collections.abc import Sequence
from operator import attrgetter
from typing import TYPE_CHECKING

from .strictness import complain

if TYPE_CHECKING:
    from .node import Node

_TIME = attrgetter("_record.time")

Counts = dict[int, int]
"""By the id of a vertex, how many gradients it is to receive."""


def behind(roots: Sequence["Node"], since: int = 0) -> tuple[list["Node"], list["Node"], Counts]:
    """The vertices recorded after ``since``, oldest first; those at which that ends; the counts."""
    inner, ends, shared = [], [], set()
    counts: Counts = {}
    reached = [roots]
    for vertices in reached:
        for vertex in vertices:
            if (key := id(vertex)) in counts:
                counts[key] += 1
            elif vertex is not None:
                counts[key], record = 1, vertex._record
                if not record.inputs or record.time <= since:
                    ends.append(vertex)
                    continue
                inner.append(vertex)
                if record.results is None:
                    reached.append(record.inputs)
                elif record not in shared:  # One backward call serves all the results.
                    shared.add(record)
                    reached.append(record.inputs)
    inner.sort(key=_TIME)
    for end in ends:
        if end._record.freed_at and (end._record.time or end._record.freed_at) > since:
            report_freed(end, inner)
    return inner, ends, counts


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


def between(
    roots: Sequence["Node"], targets: Sequence["Node"]
) -> tuple[list["Node"], list["Node"], Counts]:
    """`behind`, for only what lies on a way from a root to a target."""
    oldest = min((target._record.time or target._born for target in targets), default=0)
    inner, ends, counts = behind(roots, oldest)
    kept, passed = set(map(id, targets)), []
    for vertex in inner:
        if not kept.isdisjoint(map(id, vertex._record.inputs)):
            kept.add(id(vertex))
            passed.append(vertex)
        else:
            ends.append(vertex)
    ends = [vertex for vertex in ends if id(vertex) in kept]
    return passed, ends, {key: count for key, count in counts.items() if key in kept}
