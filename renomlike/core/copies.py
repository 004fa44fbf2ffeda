"""Copying the values that users hand over, so that their later writes cannot reach a graph."""

from typing import Any

import numpy as np

from ..base.dtypes import complex_of
from ..base.types import Array
from ..cuda import arrays, runtime
from ..cuda.gpuvalue import GPUValue
from . import dispatch
from .backward import raw_of
from .storage import Storage
from .strictness import complain


def copy_of(name: str, value: Any, dtype: Any) -> Array:
    """A private raw copy of an array, number, Node or GPUValue, on the device where it is."""
    if isinstance(value, Storage | GPUValue) or runtime.is_cupy(value):
        dtype = complex_of(np.dtype(dtype)) if value.dtype.kind == "c" else np.dtype(dtype)
        return arrays.copy(arrays.cast(raw_of(value, value.dtype), dtype))
    value = np.asanyarray(dispatch.to_values(value))
    floats = arrays.as_floats(name, value, dtype).copy(order="K")
    if value.dtype.kind in "iu" and _changes(value, floats):
        complain(
            f"{name}: {floats.dtype} cannot hold these integers exactly; keep ids in an int array, "
            "set precision=np.float64, or convert them to floats first"
        )
    return floats


def _changes(integers: np.ndarray, floats: np.ndarray) -> bool:
    with np.errstate(invalid="ignore"):  # The largest ones round to beyond their type.
        return bool((floats.astype(integers.dtype) != integers).any())
