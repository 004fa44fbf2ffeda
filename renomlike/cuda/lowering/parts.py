"""Letting go of large values that only small waiting results keep alive.

Those are parts, as in ``probes.append(u[i, j])``, and the reductions of a loop over chunks.
"""

import weakref

from ...expr.graph import SHORT, Reduce
from .. import runtime
from ..types import Value
from .launch import catch_up, compute
from .pending import Pending, Trace, array_sizes, recent, terms_of

_ROUND = 1 << 27  # Bytes.
_MOST_PROBES, _TINY = 256, 4096  # So many parts are few too, if each is so small a share.
_CHUNK, _MOST_WAITING = 1 << 19, 1 << 26  # Elements under one reduction, and under all.


class _Parts:
    """This round's parts by the id of their whole, the wholes with more, and the last round's."""

    def __init__(self) -> None:
        self.newer: dict[int, list[weakref.ref[Pending]]] = {}
        self.crowded: set[int] = set()
        self.older: list[weakref.ref[Pending]] = []
        self.bytes = 0


_parts = runtime.per_device(_Parts)


def note_part(part: Pending, whole: Value) -> None:
    """Have a pending part copied if it outlives a round, unless its whole has many others."""
    if runtime.local.watch is not None:
        return
    parts = _parts()
    if (siblings := parts.newer.get(id(whole))) is None:
        siblings = parts.newer[id(whole)] = []
        parts.bytes += whole.size * whole.dtype.itemsize
    elif siblings[-1]() is None:  # Another whole may have had this id.
        siblings.pop()
    if len(siblings) < (_MOST_PROBES if part.size * _TINY < whole.size else SHORT):
        siblings.append(weakref.ref(part))
    else:
        parts.crowded.add(id(whole))
    if parts.bytes > _ROUND:
        lasting = parts.older
        few = (each for key, each in parts.newer.items() if key not in parts.crowded)
        parts.older = [part for each in few for part in each]
        parts.newer, parts.crowded, parts.bytes = {}, set(), 0
        for each in lasting:
            if type(value := each()) is Pending and value.array is None and _holds_more(value):
                compute((value,))


def note_reduction(value: Value) -> None:
    """Before a long reduction of a value: catch up, if earlier ones keep much memory alive."""
    if (size := value.size) < _CHUNK or not _reads_array(value, size):
        return
    if earlier := [x for each in recent() if type(x := each()) is Pending and type(x.op) is Reduce]:
        trace = Trace()
        (own,) = trace.add((value,))
        trace.add(earlier)
        if sum(array_sizes(tuple(trace.terms[own + 1 :]))) > _MOST_WAITING:
            catch_up()


def _reads_array(value: Value, size: int) -> bool:
    """Whether an array this large is under it, as none is under all pairs of points."""
    stack, seen = [value], set()
    for x in stack:
        if type(x) is not Pending or x.array is not None:
            return True
        if id(x) not in seen:
            seen.add(id(x))
            stack += [each for each in x.operands if type(each) is not float and each.size >= size]
    return False


def _holds_more(part: Pending) -> bool:
    """Not so for a part of all pairs of points, say, which were never stored."""
    return sum(array_sizes(terms_of(part.operands[0]))) > part.size
