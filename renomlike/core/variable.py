"""Leaves that start a graph and are updated in place."""

import copy
import math
from collections.abc import Callable
from numbers import Real
from typing import Any, Self

import numpy as np

from ..base import layout
from ..base.types import Array, CupyArray
from ..cuda import arrays, runtime
from ..cuda.lowering import fusion
from ..cuda.lowering.pending import Buffer, Form, Pending, form
from ..cuda.types import Value
from .dispatch import would_lose_gradient
from .node import Node, report_wrapping
from .record import clock


class Variable(Node):
    """A value to differentiate with respect to, and for optimizers to update.

    While only the device has its latest values, its host memory is NaN; `to_cpu` refreshes it.

    Args:
        value: An array, number or `GPUValue`. It is copied, and cast to ``precision``.
        auto_update: Whether it starts a graph and is updated.
        weight_decay: Its gradient gains this times its value. 0 takes the rate given to ``grad``;
            None means no decay.

    Example:
        >>> w = rm.Variable([1.0, 2.0], weight_decay=0.5)
        >>> rm.sum(w).grad().get(w)
        array([1.5, 2. ], dtype=float32)
    """

    # The device array never moves, because captured graphs point at it. Under autocast there is
    # also a 16-bit copy in the same arrangement, which every write keeps up to date.
    _arrangement: layout.Arrangement | None = None
    _low: CupyArray = None
    _in_graph = False  # Whether a captured graph has pointed at it.
    _host_memory: Any = None
    _buffers: dict[np.dtype, tuple[Form, Any, Array]] = {}  # What `_box` worked out last.

    def __new__(
        cls, value: object, auto_update: bool = True, weight_decay: float | None = None
    ) -> Self:
        rate: Any = 0 if weight_decay is None else weight_decay
        if not (isinstance(rate, Real) and 0 <= float(rate) < math.inf):
            raise ValueError(
                f"Variable: weight_decay must be a number from 0, or None, not {weight_decay!r}"
            )
        if not isinstance(value, np.ndarray) and would_lose_gradient(value):
            report_wrapping("Variable")
        self = cls._create_node(value)
        self._auto_update, self.weight_decay = bool(auto_update), weight_decay
        return self

    @classmethod
    def _adopt(cls, value: Array) -> Self:
        on_gpu = runtime.on_device(value)
        memory = (
            np.full(value.shape, np.nan, value.dtype) if on_gpu else np.asarray(value, order="C")
        )
        self = super()._adopt(memory)
        self._host_memory, self._born = memory, next(clock)
        if on_gpu:
            self._host, self._device = None, fusion.dense(value)
            if runtime.local.watch is not None:
                runtime.local.watch.made(self)
        return self

    def _host_value(self) -> np.ndarray:
        if runtime.local.watch is not None:  # What is worked out from it on the host is frozen.
            runtime.local.watch.guard(self, Variable._host_bytes)
        return super()._host_value()

    def _host_bytes(self) -> bytes | None:
        return None if self._host is None else self._host.tobytes()

    def _fetch(self) -> np.ndarray:
        memory = self._host_memory
        memory[...] = self._from_memory(runtime.download(self._to_memory(self._device)))
        return memory

    def _to_memory(self, array: Array) -> Array:
        """A view of an array of this shape, with its axes as they lie on the device."""
        return array if self._arrangement is None else self._arrangement.to_memory(array)

    def _from_memory(self, memory: Array) -> Array:
        return memory if self._arrangement is None else self._arrangement.from_memory(memory)

    def _upload(self) -> None:
        memory = self._to_memory(self._host)
        self._device = self._from_memory(runtime.lasting(lambda: runtime.upload(memory)))
        self._low = None

    def _arrange(self, arrangement: layout.Arrangement) -> None:
        if self._arrangement is None:  # The first op to ask wins.
            self._arrangement, self._low = arrangement, None
            if self._device is not None:
                order = layout.row_major(self.ndim)
                memory = self._to_memory(self._device)
                self._device = self._new_form(lambda: fusion.copy(memory, order))

    def _new_form(self, make: Callable[[], Array]) -> Array:
        """Another device array of the values, which earlier graphs would not keep up to date."""
        if self._in_graph:
            runtime.invalidate_graphs()
        watch = runtime.local.watch
        computed = watch is not None and watch.owns(self)  # Then each replay must make it again.
        return self._from_memory(make() if computed else runtime.lasting(make))

    _lend = Node._loan

    def _box(self, value: Array) -> Pending:
        if isinstance(value, np.ndarray):
            return super()._box(value)
        parts = self._buffers.get(value.dtype)
        if parts is None or parts[2] is not value:
            order, flipped = self._arrangement or (layout.row_major(self.ndim), ())
            memory = self._to_memory(value).data
            parts = form(self.shape, value.dtype, order, flipped, 0), memory, value
            self._buffers = self._buffers | {value.dtype: parts}
        loan = Buffer(*parts)
        loan.is_loan = True
        return loan

    def _cast_on_device(self, dtype: np.dtype) -> Value:
        array = self._device_value()
        if dtype.itemsize != 2:
            return fusion.cast(self._loan(array), dtype)
        if self._low is None or self._low.dtype != dtype:
            memory = self._to_memory(array)
            self._low = self._new_form(lambda: fusion.dense(fusion.cast(memory, dtype)))
        return self._loan(self._low)

    def _refresh_low(self) -> None:
        if self._low is not None:
            fusion.assign(self._to_memory(self._low), self._to_memory(self._device))

    def _begin_device_write(self) -> Array:
        """The device array, to change in place. The writer also sees to `_low`."""
        array = self._device_value()
        if runtime.local.watch is not None:
            self._end_loans()
            runtime.each_step(self._move_ahead)
        else:
            self._move_ahead()
        return array

    def _move_ahead(self) -> None:
        if self._loans:
            self._end_loans()
        if self._host is not None:
            self._host.fill(np.nan)
            self._host = None

    def _end_host_write(self) -> None:
        if self._device is not None and runtime.active:
            self._to_memory(self._device)[...] = runtime.upload(self._to_memory(self._host))
            self._refresh_low()
        elif self._device is not None:
            self.release_gpu()

    def _overwrite(self, value: Array) -> None:
        if runtime.on_device(value) and runtime.active:
            if value is not self._device:
                source = self._to_memory(fusion.force(value))
                fusion.assign(self._to_memory(self._begin_device_write()), source)
                self._refresh_low()
            return
        runtime.refuse_in_capture("writes to a Variable on the host")
        value = arrays.to_device(value, False)
        self._end_loans()
        self._host = self._host_memory
        self._host[...] = value
        self._end_host_write()

    def release_gpu(self) -> None:
        super().release_gpu()
        self._low, self._buffers = None, {}

    def _settings(self) -> dict[str, Any]:
        """What a copy takes over beside the values. That includes the user's own attributes."""
        own = {name: value for name, value in vars(self).items() if not hasattr(Variable, name)}
        return own | {n: getattr(self, n) for n in ("_auto_update", "_constant", "weight_decay")}

    def copy(self, order: str | None = None) -> Self:
        """An independent Variable with the same values and settings, owned by no model."""
        return _restore(type(self), self.as_ndarray(), self._settings())

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        twin = memo[id(self)] = self.copy()
        _configure(twin, copy.deepcopy(self._settings(), memo))
        return twin

    def __reduce__(self) -> tuple:
        # The settings come second, as they may refer back to this Variable.
        made: Any = type(self), self.as_ndarray(), {}
        return _restore, made, self._settings(), None, None, _configure


def _configure(variable: Variable, settings: dict[str, Any]) -> None:
    vars(variable).update(settings)


def _restore(cls: Any, values: np.ndarray, settings: dict[str, Any]) -> Any:
    variable = cls._adopt(values)
    _configure(variable, settings)
    return variable
