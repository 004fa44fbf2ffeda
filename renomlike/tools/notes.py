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

    def add(self, result: object, note: Any) -> None:
        """File a note on what `Interceptor.forward` is about to return."""
        result = result[0] if type(result) is tuple else result
        moment = result._record.time if isinstance(result, Node) else 0
        # An op in ReNom's style is recorded after its interceptors have run: at the next tick.
        self._notes[moment or next(clock) + 1] = note
        if len(self._notes) > _MOST_NOTES:
            self._notes.popitem(last=False)

    def get(self, node: Node) -> Any:
        return self._notes.get(node._record.time)
