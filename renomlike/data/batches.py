"""The rows of a batch, which may be arrays in tuples, lists and dicts."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..base import trees
from ..cuda import runtime
from ..cuda.gpuvalue import GPUValue


def _length(value: Any) -> int | None:
    if hasattr(value, "shape"):
        return value.shape[0] if len(value.shape) else None
    return len(value) if hasattr(value, "__len__") and not isinstance(value, str | bytes) else None


def _parts(value: Any) -> list[Any]:
    """The items of a container, unless it is a sequence with one item for each row."""
    items = trees.contents(value)[1]
    if not isinstance(value, trees.SEQUENCES):
        return items
    if isinstance(value, tuple):
        return items if any(map(columns, items)) else []
    arrays = trees.leaves(value)
    are_arrays = all(hasattr(array, "shape") for array in arrays)
    return items if are_arrays and len(set(map(_length, arrays)) - {None}) == 1 else []


def columns(batch: Any) -> list[Any]:
    """The arrays and lists in a batch that have rows."""
    if parts := _parts(batch):
        return [column for part in parts for column in columns(part)]
    return [] if _length(batch) is None else [batch]


def map_columns(function: Callable[[Any], Any], batch: Any) -> Any:
    """The batch with a function applied to each of its `columns`."""
    if parts := _parts(batch):
        return trees.rebuilt(batch, [map_columns(function, part) for part in parts])
    return batch if _length(batch) is None else function(batch)


def lengths(batch: Any) -> list[int]:
    return [_length(column) or 0 for column in columns(batch)]


def _plain(leaf: Any) -> Any:
    if isinstance(leaf, Mapping):
        return as_numpy(dict(leaf))
    is_ours = isinstance(leaf, np.ndarray | np.generic | GPUValue) or runtime.is_cupy(leaf)
    return np.asarray(leaf) if hasattr(leaf, "__dlpack__") and not is_ours else leaf


def as_numpy(batch: Any) -> Any:
    """The batch with other libraries' tensors as arrays of the same type, and mappings as dicts."""
    return trees.map_leaves(_plain, batch)
