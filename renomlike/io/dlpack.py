"""Taking arrays from other libraries without a copy."""

from typing import Any

import numpy as np

from ..base.dtypes import is_inexact
from ..base.types import Array
from ..core import Node
from ..cuda import arrays, runtime, switch
from ..cuda.borrowing import borrowed
from ..cuda.gpuvalue import GPUValue
from ..cuda.runtime import cupy

_HOST_MEMORY = (1, 3)  # DLPack's codes for ordinary and pinned memory.
_CUDA_MEMORY = (2, 13)  # Those for a GPU's own and for managed memory.


def _borrow(x: Any) -> Array:
    if hasattr(x, "__dlpack__"):
        kind = x.__dlpack_device__()[0]
        on_host = kind in _HOST_MEMORY
        if kind in _CUDA_MEMORY:
            switch.require_gpu("from_dlpack")
        elif not on_host:
            raise TypeError(
                f"from_dlpack: x is on {getattr(x, 'device', f'a device of DLPack type {kind}')}, "
                "which is neither the CPU nor an NVIDIA GPU; move it to the CPU first"
            )
        if on_host and "bfloat16" in str(getattr(x, "dtype", "")):
            raise TypeError("from_dlpack: NumPy has no bfloat16; convert x to float32 first")
        return np.from_dlpack(x) if on_host else borrowed(cupy.from_dlpack(x))
    if hasattr(x, "__cuda_array_interface__"):
        switch.require_gpu("from_dlpack")
        return borrowed(cupy.asarray(x))
    raise TypeError(
        f"from_dlpack: a {type(x).__name__} has neither __dlpack__ nor __cuda_array_interface__; "
        "copy it with rm.Node(x)"
    )


def from_dlpack(x: object, *, copy: bool = False) -> Any:
    """A Node without history over the memory of a PyTorch, CuPy, NumPy or other array.

    It stays on its device and keeps its type. Integers and booleans, which Nodes do not hold,
    give a `GPUValue` on the GPU and a plain array on the host, ready to use as labels or ids.

    Args:
        x: An object with ``__dlpack__`` or ``__cuda_array_interface__``. **Do not write to it while
            the result, or anything computed from it, is in use.**
        copy: Take a private copy, which lifts that rule.

    Example:
        >>> values = np.ones(3, np.float32)
        >>> np.shares_memory(rm.from_dlpack(values), values)
        True
    """
    array = _borrow(x)
    array = arrays.copy(array) if copy else array
    if is_inexact(array.dtype):
        return Node._adopt(array)
    return GPUValue._wrap(array, read_only=not copy) if runtime.on_device(array) else array
