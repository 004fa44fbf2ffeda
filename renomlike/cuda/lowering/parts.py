"""Letting go of large values that only small parts keep alive, as in ``probes.append(u[i, j])``."""

import weakref

from ...expr.graph import SHORT
from .. import runtime
from ..types import Value
from .launch import compute
from .pending import Pending, array_sizes, terms_of

_ROUND = 1 << 27  # Bytes.


class _Parts:
    """The parts taken in this round and in the one before, by the id of their whole."""

    def __init__(self) -> None:
        self.newer: dict[int, list[weakref.ref[Pending]]] = {}
        self.older: dict[int, list[weakref.ref[Pending]]] = {}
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
    if len(siblings) <= SHORT:
        siblings.append(weakref.ref(part))
    if parts.bytes > _ROUND:
        lasting = [each for few in parts.older.values() if len(few) <= SHORT for each in few]
        parts.older, parts.newer, parts.bytes = parts.newer, {}, 0
        for each in lasting:
            if type(value := each()) is Pending and value.array is None and _holds_more(value):
                compute((value,))


def _holds_more(part: Pending) -> bool:
    """Not so for a part of all pairs of points, say, which were never stored."""
    return sum(array_sizes(terms_of(part.operands[0]))) > part.size
