"""Lending memory to other libraries, through DLPack and the CUDA array interface."""

from typing import Any

import numpy as np

from ..base.types import Array
from . import runtime

HOST = (1, 0)
"""DLPack's code for the CPU, and its device number."""


def _runs_backwards(array: Array) -> bool:
    """PyTorch has no negative strides, which reversed views and flipped kernels have."""
    return any(stride < 0 for stride in array.strides)


def capsule(
    array: Array,
    stream: int | None,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
) -> object:
    """What ``__dlpack__`` returns for a host or device array that others should not write to."""
    device = HOST if isinstance(array, np.ndarray) else tuple(array.__dlpack_device__())
    wanted = device if dl_device is None else tuple(dl_device)
    if wanted not in (device, HOST):
        raise BufferError(
            f"DLPack: the values are on device {device}, not {wanted}; move them first"
        )

    # Before version 1 a capsule cannot say that it is read-only, and NumPy then refuses to make it.
    unmarked = device == HOST and not array.flags.writeable and (max_version or (0,))[0] < 1
    if copy or wanted != device or unmarked or _runs_backwards(array):
        if copy is False:
            raise BufferError(
                f"DLPack: this array {array.shape} cannot be shared as it lies; allow a copy"
            )
        array = array.copy() if wanted == device else runtime.download(array)
    return array.__dlpack__(stream=None if wanted == HOST else stream, max_version=max_version)


def cuda_interface(owner: object, array: Array) -> dict[str, Any]:
    """The ``__cuda_array_interface__`` of an object that holds this device array."""
    # The consumer keeps only the owner alive, which may later let go of its array.
    lent = vars(owner).setdefault("_lent", {})
    if id(array) not in lent:
        lent[id(array)] = array, array.copy() if _runs_backwards(array) else array
    shared = lent[id(array)][1]
    if shared is not array:
        shared[...] = array
    return shared.__cuda_array_interface__


class SharedValue:
    """The two protocols, for a `GPUValue` or a Node."""

    __slots__ = ()
    _array: Array

    def _is_on_device(self) -> bool:
        return True

    def _shared(self, error: type[Exception] | None = None) -> Array:
        """The array to lend. Given the protocol's own kind of error, it may refuse with that."""
        return self._array

    def __dlpack_device__(self) -> Any:
        return self._shared().__dlpack_device__() if self._is_on_device() else HOST

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return capsule(self._shared(BufferError), stream, max_version, dl_device, copy)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if not self._is_on_device():
            raise AttributeError("this Node's values are on the host; call to_gpu() first")
        return cuda_interface(self, self._shared(TypeError))
