"""Reporting a ``prevent_update()`` block that covers a forward pass, but not its update."""

import bisect
import math
from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING

from .modes import complain
from .record import clock

if TYPE_CHECKING:
    from .node import Node

recent: deque["Prevention"] = deque(maxlen=8)


class Prevention:
    """One such block, over the models that have these switches.

    Attributes:
        end: When it was left, by the clock of the ops.
        was_used: Whether an update came inside it.
    """

    def __init__(self, members: Iterable[object]) -> None:
        self._members, self._start = set(members), next(clock)
        self.end, self.was_used = math.inf, False
        recent.append(self)

    def weights_in(self, vertices: list["Node"]) -> set[int]:
        """The ids of its weights that went into those of these ops that ran inside it."""
        first, last = (
            bisect.bisect(vertices, time, key=lambda vertex: vertex._record.time)
            for time in (self._start, self.end)
        )
        inputs = [x for op in vertices[first:last] for x in op._record.edges if x._auto_update]
        return {id(x) for x in inputs if not self._members.isdisjoint((x._switches, *x._owners))}


Held = list[tuple[Prevention, set[int]]]
"""Blocks, each with `weights_in` a graph."""


def held_in(vertices: list["Node"]) -> Held:
    """Call this before backward frees the ops, which are oldest first."""
    return [(each, each.weights_in(vertices)) for each in tuple(recent) if not each.was_used]


def check_update(held: Held, moving: list["Node"]) -> None:
    for each in tuple(recent):
        each.was_used = each.was_used or each.end == math.inf
    for each, weights in held:
        if weights and not (each.was_used or weights.isdisjoint(map(id, moving))):
            complain(
                "update: the prevent_update() block round this loss has ended, so its weights "
                "move; call update() inside the block, or freeze() them"
            )
