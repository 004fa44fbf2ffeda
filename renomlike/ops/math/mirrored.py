"""Large comparisons of Nodes on the GPU, which give boolean host arrays with a device copy."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, SupportsIndex

import numpy as np

from ...base import trees
from ...base.types import Array, CupyArray
from ...core import dispatch, modes
from ...core.storage import Storage
from ...cuda import runtime
from ...cuda.lowering import fusion
from ...cuda.runtime import cupy

LEAST = 1 << 16
"""Fewer elements take less time on the host than a launch does."""

_BOOL = np.dtype(bool)
BITWISE = np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert


class MirroredMask(np.ndarray):
    """A boolean array that ops need not upload.

    It is locked so that it cannot change unseen. Writing to it, or to a view of it, in any of
    NumPy's usual ways unlocks it and drops the device copy.
    """

    _device: Any = None
    _origin: "MirroredMask | None" = None  # What it is a view of.

    def __array_finalize__(self, source: Any) -> None:
        if isinstance(source, MirroredMask) and np.may_share_memory(_plain(self), _plain(source)):
            self._origin = source

    def _device_copy(self) -> Any:
        """The device copy, if it may be used now. A captured step must follow the host's values."""
        usable = self._device is not None and runtime.active and runtime.local.watch is None
        is_here = usable and self._device.device.id == cupy.cuda.runtime.getDevice()
        return self._device if is_here and self._device.shape == self.shape else None

    def _unlock(self) -> None:
        if self._origin is not None:
            self._origin._unlock()
        self._device = None
        np.ndarray.setflags(self, write=True)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: object) -> Any:
        if any(isinstance(value, Storage) for value in inputs):
            return NotImplemented
        is_test = method == "__call__" and not kwargs and ufunc in dispatch.ON_DEVICE
        if is_test and (result := compare(ufunc, inputs)) is not NotImplemented:
            return result
        return _on_host(getattr(ufunc, method), inputs, kwargs, method == "at")

    def __array_function__(
        self, function: Callable, types: Iterable[type], args: tuple, kwargs: dict[str, object]
    ) -> Any:
        if any(issubclass(kind, Storage) for kind in types):
            return NotImplemented
        return _on_host(function, args, kwargs, function in dispatch.WRITERS)

    @property
    def flat(self) -> Any:
        self._unlock()
        return _plain(self).flat

    @flat.setter
    def flat(self, values: Any) -> None:
        self.flat[:] = values

    def __repr__(self) -> str:
        return repr(_plain(self))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return _plain(self).copy().__reduce_ex__(protocol)


def _unlocking(name: str) -> Callable[..., Any]:
    def method(self: MirroredMask, *args: object, **kwargs: object) -> Any:
        self._unlock()
        return getattr(np.ndarray, name)(self, *args, **kwargs)

    return method


for _name in "__setitem__ fill put sort partition setfield setflags".split():
    setattr(MirroredMask, _name, _unlocking(_name))


def _plain(mask: MirroredMask) -> np.ndarray:
    return np.asarray(mask)


def _on_host(function: Callable, args: Any, kwargs: dict[str, object], writes_first: bool) -> Any:
    for target in trees.leaves((kwargs.get("out"), args[:writes_first]), MirroredMask):
        target._unlock()
    args, kwargs = trees.map_leaves(_plain, (args, kwargs), MirroredMask)
    return function(*args, **kwargs)


def _operand(value: Any, test: np.ufunc, inputs: Sequence[Any]) -> Any:
    """What the device compares, or None unless that gives just what NumPy would."""
    if isinstance(value, MirroredMask):
        return value._device_copy()
    if test in BITWISE:
        return None
    if isinstance(value, Storage):
        is_usual = value._device is not None and value.dtype.kind != "c"
        return value._lend(value._device_value()) if is_usual else None
    # Beside float16 NumPy rounds a number to that, and it does not round its own scalars.
    is_weak = type(value) in (int, float) and all(
        isinstance(x, Storage) and x.dtype != np.float16 for x in inputs if x is not value
    )
    return float(value) if is_weak else None


def download_pinned(array: CupyArray) -> np.ndarray:
    """A host copy, in memory that the device writes to directly if that is worth having."""
    if array.size < LEAST:
        return runtime.download(array)
    memory = cupy.cuda.alloc_pinned_memory(array.size * array.dtype.itemsize)
    return runtime.download(array, np.ndarray(array.shape, array.dtype, memory))


def true_places(mask: np.ndarray) -> Array:
    """``np.flatnonzero`` of host truth values. For many, the active device works it out."""
    if not runtime.active or mask.size < LEAST or runtime.local.watch is not None:
        return np.flatnonzero(mask)
    flags = mask._device_copy() if isinstance(mask, MirroredMask) else None
    return cupy.flatnonzero(runtime.upload(mask) if flags is None else flags)


def compare(test: np.ufunc, inputs: Sequence[Any]) -> Any:
    """``test(*inputs)`` on the device, or NotImplemented if the host had better do it."""
    shapes = [value.shape for value in inputs if isinstance(value, np.ndarray)]
    if math.prod(shape := np.broadcast_shapes(*shapes)) < LEAST or modes.current.interceptors:
        return NotImplemented
    operands = [_operand(value, test, inputs) for value in inputs]
    if any(operand is None for operand in operands):
        return NotImplemented
    flags = fusion.dense(fusion.defer(test, operands, shape, _BOOL))
    mask = download_pinned(flags).view(MirroredMask)
    np.ndarray.setflags(mask, write=False)
    mask._device = flags
    return mask
