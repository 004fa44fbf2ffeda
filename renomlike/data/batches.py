"""The rows of a batch, which may be arrays in tuples and dicts. A list holds rows."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..base import trees
from ..cuda import runtime
from ..cuda.gpuvalue import GPUValue


def _length(value: object) -> int | None:
    if hasattr(value, "shape"):
        return value.shape[0] if len(value.shape) else None
    return len(value) if hasattr(value, "__len__") and not isinstance(value, str | bytes) else None


def _parts(value: object) -> list[Any]:
    """The items of a container, unless it is a sequence with one item for each row."""
    if isinstance(value, (np.ndarray, list)):
        return []
    items = trees.contents(value)[1]
    return [] if isinstance(value, trees.SEQUENCES) and not any(map(columns, items)) else items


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


def as_numpy(batch: Any) -> Any:
    """The batch with other libraries' tensors as arrays of the same type, and mappings as dicts."""
    if isinstance(batch, (np.ndarray, np.generic, GPUValue)) or runtime.is_cupy(batch):
        return batch
    if hasattr(batch, "__dlpack__"):
        return np.asarray(batch)
    if isinstance(batch, Mapping) and not isinstance(batch, dict):
        batch = dict(batch)
    old = trees.contents(batch)[1]
    new = tuple(map(as_numpy, old))
    if all(map(operator.is_, new, old)):
        return batch
    was_tuple = isinstance(batch, list) and len(set(lengths(new))) == 1  # DataLoader makes lists.
    return new if was_tuple else trees.rebuilt(batch, list(new))
