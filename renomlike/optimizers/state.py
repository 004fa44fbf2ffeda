"""What an optimizer remembers about each Variable, on whichever device needs it."""

import copy
import functools
import math
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..base import layout
from ..base.dtypes import FLOAT32, promote
from ..base.types import Array
from ..core import Node, Variable
from ..cuda import runtime
from ..cuda.kernels import multi_tensor


def arrangement_of(node: Node) -> layout.Arrangement:
    asked = node._forms.arrangement if isinstance(node, Variable) else None
    return asked or layout.Arrangement(layout.row_major(node.ndim))


def may_stay(value: object, memo: dict[Any, Any]) -> bool:
    """In a deep copy, whether nothing but an optimizer has asked for a copy of the value so far.

    Its model may be copied later or not at all, so the new optimizer must serve both.
    """
    unclaimed = memo.setdefault(may_stay, set())
    if id(value) not in memo:
        unclaimed.add(id(value))
    return id(value) in unclaimed


class State:
    """Arrays of a Variable's shape that start at zero, and the number of its updates.

    Attributes:
        host: The arrays as rows of a matrix, unless the device has them.
        count: The number of updates, unless the device has it.
        device: A `multi_tensor.StateBuffer`, in the Variable's arrangement.
        reached: For a sum of gradients, whether a batch has added to it since the last update.
    """

    reached = False
    host: Any = None
    device: Any = None
    count = 0

    def __init__(self, node: Node, slots: int) -> None:
        self.shape, self.slots = node.shape, slots
        self.dtype = promote(node.dtype, FLOAT32)

    def read(self) -> tuple[np.ndarray, int]:
        """The arrays, stacked, and the count. It moves nothing; do not write to the result."""
        if self.device is not None:
            return self.device.read()
        if self.host is None:
            return np.zeros((self.slots, *self.shape), self.dtype), self.count
        return self.host.reshape(self.slots, *self.shape), self.count

    def read_count(self) -> int:
        return self.count if self.device is None else self.device.read_count()

    def write(self, values: np.ndarray, count: int) -> None:
        """Take over stacked arrays. Device memory stays where captured graphs expect it."""
        values = np.asarray(values, self.dtype, order="C")
        if self.device is not None:
            self.device.write(values, count)
        else:
            self.host, self.count = values.reshape(self.slots, math.prod(self.shape)), count

    def clear(self) -> None:
        if self.device is not None:
            self.device.memory.fill(0)
        self.host, self.count, self.reached = None, 0, False

    def on_host(self) -> np.ndarray:
        if self.host is None:
            values, count = self.read()
            if self.device is not None:
                self.device = None
                runtime.invalidate_graphs()
            self.write(values, count)
        return self.host

    def on_device(self, node: Node) -> multi_tensor.StateBuffer:
        arrangement = arrangement_of(node)
        if self.device is None or self.device.arrangement != arrangement:
            runtime.lasting(lambda: self._move_to_device(arrangement))
        return self.device

    def _move_to_device(self, arrangement: layout.Arrangement) -> None:
        buffer = multi_tensor.StateBuffer(self.shape, self.slots, self.dtype, arrangement)
        if self.host is not None or self.device is not None:
            buffer.write(*self.read())
        if self.device is not None:
            runtime.invalidate_graphs()
        self.host, self.device = None, buffer

    def first(self, node: Node) -> Array:
        """The first array itself, on the active device."""
        if runtime.active:
            return self.on_device(node).first
        return self.on_host()[0].reshape(self.shape)

    def __getstate__(self) -> dict[str, Any]:
        values, count = self.read()
        host = values.reshape(self.slots, math.prod(self.shape))
        return {**vars(self), "host": host, "count": count, "device": None}


class NodeMap:
    """A value for each Node, which lives as long as that very object."""

    kept: Sequence[Node] = ()  # Those that must not die yet.
    is_restored = False  # Whether it came from a pickle, with items.

    def __init__(self, items: Iterable[tuple[Node, Any]] = ()) -> None:
        self._entries: dict[int, tuple[weakref.ref, Any]] = {}
        for node, value in items:
            self[node], self.is_restored = value, True

    @functools.cached_property
    def originals(self) -> "NodeMap":
        """In a deep copy, the Nodes that it has beside their copies; see `may_stay`."""
        return NodeMap()

    def get(self, node: Node) -> Any:
        entry = self._entries.get(id(node))
        return entry and entry[1]

    def __setitem__(self, node: Node, value: object) -> None:
        key, owner = id(node), weakref.ref(self)

        def forget(_: object) -> None:
            if (nodes := owner()) is not None:
                nodes._entries.pop(key, None)

        self._entries[key] = weakref.ref(node, forget), value

    def items(self) -> Iterator[tuple[Node, Any]]:
        for reference, value in list(self._entries.values()):
            if (node := reference()) is not None:
                yield node, value

    def state(self, node: Node, slots: int) -> State:
        """The node's State, made on first use."""
        state = self.get(node)
        if state is None:
            state = self[node] = State(node, slots)
        return state

    def __reduce__(self) -> tuple:
        return NodeMap, (list(self.items()),)

    def __deepcopy__(self, memo: dict[int, object]) -> "NodeMap":
        result = NodeMap()
        for node, value in self.items():
            if may_stay(node, memo):
                result[node] = copy.deepcopy(value)
                result.originals[node] = True
            result[copy.deepcopy(node, memo)] = copy.deepcopy(value)
        return result
