"""Taking back what the batches of a skipped step did to running statistics.

While a `LossScaler` exists, a layer keeps its statistics as they were at its last update.
"""

import weakref
from collections.abc import Iterable
from itertools import chain

from ...core import Node, Variable
from ...cuda import runtime

Pairs = list[tuple[Variable, Variable]]
"""Each running statistic, and its value at the last update."""

scalers: weakref.WeakSet[object] = weakref.WeakSet()
_kept: dict[int, tuple[weakref.ref[Node], Pairs]] = {}  # By the id of the layer's weight.


def keep(weight: Node, statistics: tuple[Variable, ...]) -> None:
    """Call this before a batch moves the statistics."""
    key = id(weight)
    if scalers and not (key in _kept and _kept[key][1][0][0] is statistics[0]):
        pairs = [(each, runtime.lasting(each.copy)) for each in statistics]
        _kept[key] = weakref.ref(weight, lambda _: _kept.pop(key, None)), pairs


def _kept_for(weights: Iterable[Node]) -> dict[int, Pairs]:
    return {id(w): _kept[id(w)][1] for w in weights if id(w) in _kept} if _kept else {}


def moved_with(reached: Iterable[Node]) -> dict[int, Pairs]:
    """What a batch may have moved, given what its gradient reached. None reaches a frozen w."""
    frozen = [w for held, _ in list(_kept.values()) if (w := held()) is not None and w._constant]
    return _kept_for(chain(reached, frozen))


def forget(weights: Iterable[Node]) -> None:
    """Accept the statistics of these weights' layers as they are."""
    for key in _kept_for(weights):
        (_, before), *_ = _kept.pop(key)[1]
        if before._forms.in_graph:
            runtime.invalidate_graphs()
