"""The forms that a weight takes on the device."""

from collections.abc import Callable

import numpy as np

from ..base import layout
from ..base.types import Array, CupyArray, Memory
from . import runtime
from .lowering import fusion
from .lowering.pending import Buffer, Form, form


class DeviceForms:
    """How one weight lies on the device. Its array never moves, as captured graphs point at it.

    A method that is given ``computed`` makes a new array. That says whether the step that is being
    captured made the weight, in which case each replay must make the array again.

    Attributes:
        arrangement: The layout that the first op to ask for one wanted.
        low: Under autocast a 16-bit copy in the same layout, which every write keeps up to date.
        in_graph: Whether a captured graph has pointed at the weight.
    """

    def __init__(self) -> None:
        self.arrangement: layout.Arrangement | None = None
        self.low: CupyArray = None
        self.in_graph = False
        self._lent: dict[np.dtype, tuple[Form, Memory, Array]] = {}  # What `loan` worked out last.

    def _to_memory(self, array: Array) -> Array:
        """A view of an array of the weight's shape, with its axes as they lie on the device."""
        return array if self.arrangement is None else self.arrangement.to_memory(array)

    def _from_memory(self, memory: Array) -> Array:
        return memory if self.arrangement is None else self.arrangement.from_memory(memory)

    def download(self, array: Array) -> np.ndarray:
        return self._from_memory(runtime.download(self._to_memory(array)))

    def upload(self, host: np.ndarray) -> Array:
        memory, self.low = self._to_memory(host), None
        return self._from_memory(runtime.lasting(lambda: runtime.upload(memory)))

    def arrange(
        self, arrangement: layout.Arrangement, array: CupyArray, computed: bool
    ) -> CupyArray:
        """Take on a layout, and give the weight's array in it, or None if there is none yet."""
        self.arrangement, self.low = arrangement, None
        if array is None:
            return array
        memory, order = self._to_memory(array), layout.row_major(array.ndim)
        return self._new(lambda: fusion.copy(memory, order), computed)

    def lower(self, array: Array, dtype: np.dtype, computed: bool) -> None:
        """Make the 16-bit copy."""
        memory = self._to_memory(array)
        self.low = self._new(lambda: fusion.dense(fusion.cast(memory, dtype)), computed)

    def _new(self, make: Callable[[], Array], computed: bool) -> Array:
        if self.in_graph:  # Earlier graphs would not keep it up to date.
            runtime.invalidate_graphs()
        return self._from_memory(make() if computed else runtime.lasting(make))

    def write(self, array: Array, values: Array) -> None:
        """Overwrite the weight's array, and its 16-bit copy, with values from either device."""
        target, source = self._to_memory(array), self._to_memory(values)
        if runtime.on_device(source):
            fusion.write(target, source)
        else:
            target[...] = runtime.upload(source)
        if self.low is not None:
            fusion.write(self._to_memory(self.low), target)

    def loan(self, array: CupyArray) -> Buffer:
        """A box around the weight's array or its 16-bit copy, for a graph to hold."""
        parts = self._lent.get(array.dtype)
        if parts is None or parts[2] is not array:
            order, flipped = self.arrangement or (layout.row_major(array.ndim), ())
            memory = self._to_memory(array).data
            parts = form(array.shape, array.dtype, order, flipped, 0), memory, array
            self._lent[array.dtype] = parts
        loan = Buffer(*parts)
        loan.is_loan = True
        return loan

    def release(self) -> None:
        self.low, self._lent = None, {}
