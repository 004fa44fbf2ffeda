"""Leaves that start a graph and are updated in place."""

import copy
import functools
from typing import Any, Self

import numpy as np

from ..base import layout
from ..base.checks import is_within
from ..base.types import Array
from ..cuda import arrays, runtime
from ..cuda.lowering import fusion
from ..cuda.lowering.pending import Pending
from ..cuda.types import Value
from ..cuda.weights import DeviceForms
from .dispatch import would_lose_gradient
from .modes import complain
from .node import Node, report_wrapping
from .record import clock


class _RequiresGrad:
    """PyTorch's switch. It stays the user's own attribute, but turning it off is reported."""

    def __get__(self, variable: "Variable | None", owner: type) -> object:
        if variable is None or "requires_grad" not in vars(variable):
            raise AttributeError("a Variable has no requires_grad; see Model.freeze")
        return vars(variable)["requires_grad"]

    def __set__(self, variable: "Variable", value: object) -> None:
        if not value and variable._auto_update and not variable._constant:
            complain(
                "requires_grad = False does not stop a Variable's training; write "
                "model.freeze(name), or rm.constant(w)"
            )
        vars(variable)["requires_grad"] = value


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

    _host_memory: Any = None
    requires_grad = _RequiresGrad()

    def __new__(
        cls, value: object, auto_update: bool = True, weight_decay: float | None = None
    ) -> Self:
        if weight_decay is not None and not is_within(weight_decay, 0):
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
        host = np.full(value.shape, np.nan, value.dtype) if on_gpu else np.asarray(value, order="C")
        self = super()._adopt(host)
        self._host_memory, self._born = host, next(clock)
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

    @functools.cached_property
    def _forms(self) -> DeviceForms:
        return DeviceForms()

    def _fetch(self) -> np.ndarray:
        self._host_memory[...] = self._forms.download(self._device)
        return self._host_memory

    def _upload(self) -> None:
        self._device = self._forms.upload(self._host)

    def _arrange(self, arrangement: layout.Arrangement) -> None:
        if self._forms.arrangement is None:
            self._device = self._forms.arrange(arrangement, self._device, self._is_captured())

    _lend = Node._loan

    def _box(self, value: Array) -> Pending:
        return super()._box(value) if isinstance(value, np.ndarray) else self._forms.loan(value)

    def _cast_on_device(self, dtype: np.dtype) -> Value:
        array, forms = self._device_value(), self._forms
        if dtype.itemsize != 2:
            return fusion.cast(self._loan(array), dtype)
        if forms.low is None or forms.low.dtype != dtype:
            forms.lower(array, dtype, self._is_captured())
        return self._loan(forms.low)

    def _begin_device_write(self) -> Array:
        """The device array, to change in place. The writer also sees to its 16-bit copy."""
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
            self._forms.write(self._device, self._host)
        elif self._device is not None:
            self.release_gpu()

    def _overwrite(self, value: Array) -> None:
        if runtime.on_device(value) and runtime.active:
            if value is not self._device:
                value = fusion.force(value)  # First, as it may be computed from the old values.
                self._forms.write(self._begin_device_write(), value)
            return
        runtime.refuse_in_capture("writes to a Variable on the host")
        value = arrays.to_device(value, False)
        self._end_loans()
        self._host = self._host_memory
        self._host[...] = value
        self._end_host_write()

    def release_gpu(self) -> None:
        super().release_gpu()
        self._forms.release()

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


def _restore(cls: type[Variable], values: np.ndarray, settings: dict[str, Any]) -> Any:
    variable = cls._adopt(values)
    _configure(variable, settings)
    return variable
