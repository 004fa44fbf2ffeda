"""Letting go of large values that only small waiting results keep alive.

Those are parts, as in ``probes.append(u[i, j])``, and the reductions of a loop over chunks.
"""

import weakref

from ...expr.graph import SHORT, Reduce
from .. import runtime
from ..types import Value
from .launch import catch_up, compute
from .pending import Pending, array_sizes, recent, terms_of

_ROUND = 1 << 27  # Bytes.
_MOST_PROBES, _TINY = 256, 4096  # So many parts are few too, if each is so small a share.
_CHUNK, _MOST_WAITING = 1 << 19, 1 << 26  # Elements under one reduction, and under all.

FEW_COLUMNS = 4
"""The most inputs or outputs of a fused product, whose terms are so many times its matrix."""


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
    if value.size < _CHUNK or not (own := _arrays_under(value)):
        return
    earlier: dict[int, int] = {}
    for each in recent():
        if type(x := each()) is Pending and type(x.op) is Reduce:
            earlier |= _arrays_under(x.operands[0])
    if sum(size for key, size in earlier.items() if key not in own) > _MOST_WAITING:
        catch_up()


def _arrays_under(value: Value) -> dict[int, int]:
    """By id, the sizes of the arrays under it, past nothing much smaller. All pairs have none."""
    if type(value) is not Pending or value.array is not None:
        return {id(value): value.size}
    if not hasattr(value, "arrays"):
        size, value.arrays = value.size, {}
        for x in value.operands:
            if type(x) is not float and (x.shape == value.shape or FEW_COLUMNS * x.size >= size):
                value.arrays |= _arrays_under(x)
    return value.arrays


def _holds_more(part: Pending) -> bool:
    """Not so for a part of all pairs of points, say, which were never stored."""
    return sum(array_sizes(terms_of(part.operands[0]))) > part.size
