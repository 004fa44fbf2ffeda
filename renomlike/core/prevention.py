"""Reporting a ``prevent_update()`` block that covers a forward pass, but not its update."""

import bisect
import contextlib
import math
from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING

from .modes import complain
from .record import clock

if TYPE_CHECKING:
    from .node import Node

idle: deque["Prevention"] = deque(maxlen=8)
"""The latest blocks inside which no update has come."""


class Prevention:
    """One such block, over the models that have these switches."""

    def __init__(self, members: Iterable[object]) -> None:
        self._members, self._start, self._end = set(members), next(clock), math.inf
        idle.append(self)

    def close(self) -> None:
        self._end = next(clock)

    def _used_in(self, vertices: list["Node"]) -> set[int] | None:
        """The ids of the inputs of the ops that ran inside it; None, for all, while it is open."""
        if self._end == math.inf:
            return None
        first, last = (
            bisect.bisect(vertices, time, key=lambda vertex: vertex._record.time)
            for time in (self._start, self._end)
        )
        return {id(x) for op in vertices[first:last] for x in op._record.inputs}

    def _holds(self, weight: "Node") -> bool:
        return not self._members.isdisjoint((weight._switches, *weight._owners))


Covering = list[tuple[Prevention, set[int] | None]]


def covering(vertices: list["Node"]) -> Covering:
    """The idle blocks, with what a graph used inside them. Its ops are oldest first."""
    return [(each, each._used_in(vertices)) for each in tuple(idle)]


def check_update(blocks: Covering, moving: list["Node"]) -> None:
    for each in tuple(idle):
        if each._end == math.inf:
            with contextlib.suppress(ValueError):  # Another thread may have been first.
                idle.remove(each)
    for each, used in blocks:
        meant = moving if used is None else [x for x in moving if id(x) in used] if used else ()
        if each in idle and any(map(each._holds, meant)):
            complain(
                "update: the prevent_update() block round this loss has ended, so its weights "
                "move; call update() inside the block, or freeze() them"
            )
