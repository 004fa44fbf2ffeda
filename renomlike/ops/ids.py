"""Whole numbers that select things: labels, ids and indices. They take no gradient."""

import numpy as np
from numpy.typing import ArrayLike

from ..base.types import Array
from ..core import Node, Variable
from ..cuda import runtime
from ..cuda.gpuvalue import GPUValue
from ..cuda.lowering import fusion
from .math.pinned import PinnedArray, checked_copy, device_copy


def as_ids(
    name: str, ids: ArrayLike, size: int, least: int = 0, ignore: int | None = None
) -> Array:
    """A private row-major copy of ``ids`` on the active device, to pass to an op as an option.

    Host ids are checked here, to lie in ``range(least, size)`` or equal ``ignore``, and become
    int64. Device ids keep their type, which may be float; the kernel that reads them checks them
    with ``checked_index``, so that nothing waits.
    """
    if runtime.active and isinstance(ids, Node) and ids._host is None:
        array = fusion.dense(ids._device_value())
        return array.copy() if isinstance(ids, Variable) else array
    if runtime.active and isinstance(ids, GPUValue):
        # Integers are read-only as a captured step's argument, and then nothing can change them.
        safe = ids._read_only and ids.dtype.kind != "f"
        return fusion.dense(ids._array) if safe else ids._array.copy()
    # Ids that fail the device's check are uploaded again, so it gets none that are meant to.
    if least == 0 and ignore is None and (checked := checked_copy(ids, size, False)) is not None:
        return fusion.force(checked)
    given = ids._host_value() if isinstance(ids, Node) else np.asarray(ids)
    if given.dtype.kind not in "iuf":
        raise TypeError(f"{name}: ids must be whole numbers, not {given.dtype}; use an int array")
    if given.dtype.kind == "f" and (broken := given != np.floor(given)).any():
        raise ValueError(f"{name}: ids must be whole numbers, not {given[broken][0]}; round them")
    if given.size and (given.min() < least or given.max() >= size):
        for bad in given[((given < least) | (given >= size)) & (given != ignore)][:1]:
            raise IndexError(f"{name}: index {bad} is out of bounds; use {least} to {size - 1}")
    if not runtime.active:
        return given.astype(np.int64, order="C")
    if isinstance(ids, PinnedArray) and ids.dtype == np.int64:
        return fusion.dense(device_copy(ids))
    return runtime.upload(given.astype(np.int64, copy=False))
