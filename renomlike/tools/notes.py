"""Remembering something about recorded ops without keeping them alive."""

from collections import OrderedDict
from typing import Any

from ..core import Node
from ..core.record import clock

_MOST_NOTES = 200_000


class Notes:
    """Notes on the latest ops, filed by the moment at which each was recorded."""

    def __init__(self) -> None:
        self._notes: OrderedDict[int, Any] = OrderedDict()

    def add(self, result: Any, note: Any) -> None:
        """File a note on what `Observer.forward` is about to return."""
        moment = result.attrs._recorded_at if isinstance(result, Node) else 0
        # An op in ReNom's style is recorded after its observers have run: at the next tick.
        self._notes[moment or next(clock) + 1] = note
        if len(self._notes) > _MOST_NOTES:
            self._notes.popitem(last=False)

    def get(self, node: Node) -> Any:
        return self._notes.get(node.attrs._recorded_at)
