"""Finding the part of the graph that a backward pass has to visit."""

from collections.abc import Sequence
from operator import attrgetter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .node import Node

_TIME = attrgetter("_record.time")

Counts = dict[int, int]
"""By the id of a vertex, how many gradients it is to receive."""


def behind(roots: Sequence["Node"], since: int = 0) -> tuple[list["Node"], list["Node"], Counts]:
    """The vertices recorded after ``since``, oldest first; those at which that ends; the counts."""
    inner, ends, shared = [], [], set()
    counts: Counts = {}
    reached = [(roots, 0)]
    for vertices, used_at in reached:
        for vertex in vertices:
            if vertex is None:
                continue
            record, key = vertex._record, id(vertex)
            if record.freed_at and 0 < used_at < record.freed_at and record.time > since:
                raise ValueError(
                    f"grad: the graph behind {type(vertex).__name__} {vertex.shape} was freed by "
                    "an earlier grad(); pass detach_graph=False to that call, or add the losses"
                )
            if key in counts:
                counts[key] += 1
                continue
            counts[key] = 1
            if not record.inputs or record.time <= since:
                ends.append(vertex)
                continue
            inner.append(vertex)
            if record.results is not None:  # One backward call serves all the results.
                if record in shared:
                    continue
                shared.add(record)
            reached.append((record.inputs, record.time))
    inner.sort(key=_TIME)
    return inner, ends, counts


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
