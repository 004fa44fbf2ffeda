"""Where a Node's values live. The host memory holds the right values or NaN, never others."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import numpy as np

from ..base import layout
from ..base.dtypes import FLOAT32, promote
from ..base.layout import placeholder
from ..base.types import Array
from ..cuda import arrays, runtime
from ..cuda.gpuvalue import GPUValue
from ..cuda.lowering import fusion
from ..cuda.lowering.fusion import Pending
from ..cuda.lowering.pending import boxed
from ..cuda.sharing import SharedValue
from ..cuda.types import Value
from . import modes
from .record import NO_RECORD, Record

_PLAIN = np.ndarray
set_flags: Any = np.ndarray.setflags

HOST_TYPES = frozenset({np.ndarray, np.float32, np.float64})
RAW_TYPES: set[type] = set(HOST_TYPES)  # The device's join them once they are seen.


class _Fields(np.ndarray):
    """Slots for what every op sets, which are quicker than a dict for each Node.

    `PlainArray` has them too, because only classes of one layout can turn into each other.
    """

    __slots__ = (
        *("__dict__", "_device", "_host", "_memory", "_is_placeholder"),
        *("_record", "_vertex", "_origin"),
    )


class PlainArray(_Fields):
    """What a Node without history becomes when NumPy makes an array from it behind our back."""

    def __array_function__(self, function: Callable, types: Iterable[type], *call: Any) -> Any:
        # NumPy asks from left to right, and ndarray's answer would drop a Node's history.
        if any(issubclass(kind, Storage) for kind in types):
            return NotImplemented
        return super().__array_function__(function, types, *call)


class DetachedArray(PlainArray):
    """The same from a Node with history. It computes like any array, but ops refuse it."""

    def __array_function__(self, function: Callable, types: Iterable[type], *call: Any) -> Any:
        result = super().__array_function__(function, types, *call)
        # These two drop subclasses. `np.c_` joins what it has cast, and so depends on this.
        if function in (np.concatenate, np.where) and type(result) is _PLAIN:
            return result.view(DetachedArray)
        return result


class Storage(SharedValue, _Fields):
    """A read-only array whose values are on the host, on the device, or on both.

    Attributes:
        _host: A plain array of the values, if the host has them.
        _memory: The plain array that this one is a view of. Its shape and type are quicker to get.
        _device: A device array or `Pending` of the values, if the device has them.
        _loans: By array id, the boxes in which graphs hold these values. The graphs own them.
    """

    _host: Any
    _memory: np.ndarray
    _device: Any
    _record: Record
    _loans: dict[int, weakref.ref[Any]] = {}  # Replaced, never changed.
    _is_placeholder: bool
    _unlocked = False  # Whether `setflags` has made the host memory writable.
    _tracked: Any = False
    _stands_in: Any = None  # The Grads, held weakly, and the key at which this is a gradient.
    _stepped_at: int | None = None  # After which backward pass an optimizer wrote ``+=`` on it.
    # An instance gets its class last, which spares `__array_finalize__` and keeps Python's caches
    # from meeting every op's class. A subclass with a layout or a finalizer of its own cannot.
    _made_as: ClassVar[Any] = _Fields

    def __array_finalize__(self, source: Any) -> None:
        self._host = self._device = self._vertex = self._origin = None
        self._record, self._is_placeholder = NO_RECORD, False
        is_node = isinstance(source, Storage)
        is_more_than_memory = is_node and (source._tracked or source._is_placeholder)
        if type(source) is _PLAIN:
            self._memory = source
        elif source is None:
            self._memory = placeholder(self.shape, self.dtype)
        elif is_more_than_memory and layout.only_adds_axes(np.asarray(self), np.asarray(source)):
            self._become(source.reshape(self.shape))
        else:  # Raising here would break np.ma and matplotlib.
            while isinstance(source, np.ma.MaskedArray):
                source = source.base
            lost = isinstance(source, DetachedArray) or getattr(source, "_tracked", False)
            self.__class__ = DetachedArray if lost else PlainArray  # type: ignore[assignment]

    def _become(self, node: Any) -> None:
        self.__class__, self.__dict__ = type(node), vars(node).copy()
        for name in _Fields.__slots__[1:]:
            setattr(self, name, getattr(node, name))
        self._vertex = node._as_vertex()
        if node._is_captured():
            runtime.local.watch.made(self)

    def _is_captured(self) -> bool:
        """Whether the step that is being captured made it."""
        return runtime.local.watch is not None and runtime.local.watch.owns(self)

    @classmethod
    def _blank(cls, memory: np.ndarray, record: Record = NO_RECORD) -> Self:
        """An instance over a `placeholder`, which has no values."""
        self = memory.view(cls._made_as)
        self._memory, self._record, self._is_placeholder = memory, record, True
        self._host = self._device = self._vertex = self._origin = None
        self.__class__ = cls
        return self

    @classmethod
    def _adopt(cls, value: Array, record: Record = NO_RECORD) -> Self:
        """An instance that takes over a raw value, which nobody else may change."""
        if not isinstance(value, _PLAIN):
            self = cls._blank(placeholder(value.shape, value.dtype), record)
            self._device = value
            if runtime.local.watch is not None:
                runtime.local.watch.made(self)
        elif record.inputs and modes.current.strict:
            self = cls._blank(placeholder(value.shape, value.dtype), record)
            self._host = value
        else:
            self = value.view(cls._made_as)
            self._memory = self._host = value
            self._record, self._is_placeholder = record, False
            self._device = self._vertex = self._origin = None
            set_flags(self, False)
            self.__class__ = cls
        return self

    def _host_value(self) -> np.ndarray:
        """The values as a plain array, fetched if need be. Do not write to it."""
        if self._host is None:
            if self._device is not None:
                self._host = self._fetch()
            elif self._is_placeholder:
                raise ValueError(
                    f"{type(self).__name__}: the graph did not keep this value, as backward does "
                    "not need it; keep your own reference to the Node"
                )
            else:
                self._host = np.ndarray.view(self, np.ndarray)
        return self._host

    def _fetch(self) -> np.ndarray:
        return runtime.download(fusion.force(self._device))

    def _device_value(self) -> Array:
        """The values on the device, uploaded if need be and possibly pending: the one way in."""
        if runtime.local.watch is not None:
            runtime.local.watch.reads(self)
        if self._device is None:
            self._upload()
        return self._device

    def _upload(self) -> None:
        self._device = arrays.cast(runtime.upload(self._host_value()), self.dtype)

    def _value(self, on_gpu: bool) -> Array:
        return self._device_value() if on_gpu else self._host_value()

    def _is_on_device(self) -> bool:
        """Whether to take the values from there. If both have them, the active device counts."""
        return self._device is not None and (runtime.active or self._host is None)

    def _value_at_hand(self) -> Array:
        return self._device_value() if self._is_on_device() else self._host_value()

    def _cast_on_device(self, dtype: np.dtype) -> Value:
        return fusion.shared_cast(self._lend(self._device_value()), dtype)

    def _lend(self, value: Array) -> Value:
        """What a graph should hold, so that a later write to this array does not reach it."""
        return self._loan(value) if value is self._host else value

    def _loan(self, value: Array) -> Pending:
        if self._unlocked and value is self._host:  # A write through a view would go unseen.
            return Storage._box(self, value.copy(order="K"))
        if self._record.lender is not None:
            return self._record.lender._loan(value)
        known = self._loans.get(id(value))
        if known is None or (box := known()) is None:
            self._note_loan(id(value), box := self._box(value))
        return box

    def _note_loan(self, key: int, holder: object) -> None:
        loans = {key: weakref.ref(holder)}
        for other, known in self._loans.items():
            if known() is not None:
                loans.setdefault(other, known)
        self._loans = loans

    def _share(self, view: "Storage") -> None:
        """Let a Node be a view of this one's host memory, until this one is written to."""
        if view._record is NO_RECORD:
            view._record = Record((), False, 0)
        view._record.lender = self
        self._note_loan(id(view), view)

    def _stop_sharing(self) -> None:
        self._host = self._host.copy(order="K")
        if not self._is_placeholder:  # Unpickling is the only way to give an array other memory.
            np.ndarray.__setstate__(self, self._host.__reduce__()[2])
            set_flags(self, False)

    def _box(self, value: Array) -> Pending:
        return boxed(value)

    def _end_loans(self) -> None:
        """Give each graph or view that is still alive its own copy. Usually there is none."""
        for known in self._loans.values():
            if isinstance(holder := known(), Storage):
                holder._stop_sharing()
            elif holder is not None:
                holder.swap(arrays.copy(holder.array))
        self._loans = Storage._loans

    def _begin_host_write(self) -> np.ndarray:
        """The array to change in place. Call `_end_host_write` afterwards."""
        runtime.refuse_in_capture("writes to a Node on the host")
        host = self._host_value()
        self._end_loans()
        return host

    def _end_host_write(self) -> None:
        if self._device is not None:
            self._device = None
            runtime.invalidate_graphs()

    def _overwrite(self, value: Array) -> None:
        """Replace all values with a raw value of the same shape, from either device."""
        if runtime.on_device(value) and self._is_placeholder:
            runtime.refuse_in_capture("overwrites a Node that is not a Variable")
            self._end_host_write()
            self._host, self._device = None, arrays.copy(arrays.cast(value, self.dtype))
        else:
            self._begin_host_write()[...] = arrays.to_device(value, False)
            self._end_host_write()

    def _arrange(self, arrangement: layout.Arrangement) -> None:
        """Ask for a layout on the device. Only a Variable takes the hint."""

    def as_ndarray(self) -> np.ndarray:
        """A writable plain copy of the values, right on either device."""
        return self._host_value().copy()

    def to_cpu(self) -> Self:
        """Fetch the values from the device. It cannot fill an intermediate result's NaN memory."""
        self._host_value()
        return self

    def to_gpu(self) -> Self:
        """Upload the values now, if CUDA is active, instead of on first use."""
        if runtime.active:
            self._device_value()
        return self

    def get_gpu(self) -> GPUValue:
        """The values as a read-only `GPUValue`, uploaded on first use."""
        if self._device is None and not runtime.active:
            raise ValueError("get_gpu: CUDA is not active; call set_cuda_active(True) first")
        return GPUValue._wrap(fusion.force(self._device_value()), read_only=True)

    def release_gpu(self) -> None:
        """Free the device copy, after fetching the values if only the device has them."""
        if self._device is not None:
            self._host_value()
            self._device = None
            runtime.invalidate_graphs()

    @property
    def device_id(self) -> int:
        """The GPU that holds the values; 0 if none does."""
        return 0 if self._device is None else fusion.force(self._device).device.id


def raw_of(value: Any, dtype: np.dtype) -> Array:
    """The raw values behind a gradient, in whatever form it was given."""
    if isinstance(value, Storage):
        return value._value_at_hand()
    if isinstance(value, GPUValue):
        return value._array
    if isinstance(value, Pending) or runtime.is_cupy(value):
        RAW_TYPES.add(type(value))
        return value
    return arrays.as_floats("grad", value, promote(dtype, FLOAT32))
