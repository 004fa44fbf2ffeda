"""Joining the items of a data set into a batch."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Number
from typing import Any, Literal

import numpy as np

from ..base import trees
from ..base.warnings import warn
from ..core import to_value
from ..layers.arguments import FixedArguments
from ..layers.parametrized import positive

Place = tuple[Any, ...]
"""The keys that lead to one part of an item."""

Join = Callable[[list[np.ndarray], Place], np.ndarray]


def _is_number(value: object) -> bool:
    return isinstance(value, Number | np.bool_)


def _has_parts(items: Sequence[Any], outermost: bool) -> bool:
    """Whether items are containers, as opposed to arrays that are written as lists or tuples."""
    first = items[0]
    if isinstance(first, tuple) and (outermost or hasattr(first, "_fields")):
        return True
    if isinstance(first, tuple):
        types = {part.dtype for part in first if isinstance(part, np.generic)}
        return len(types) > 1 or not all(isinstance(p, list) or _is_number(p) for p in first)
    if isinstance(first, list):
        is_pair = outermost and all(isinstance(item, list) and len(item) == 2 for item in items)
        return is_pair or any(isinstance(part, Mapping) for part in first)
    return bool(trees.contents(first)[0])


def _describe(place: Place) -> str:
    return "".join(f"[{key!r}]" for key in place)


def _collate(items: Sequence[Any], join: Join, place: Place = ()) -> Any:
    items = [dict(item) if isinstance(item, Mapping) else item for item in items]
    if all(item is None for item in items):
        return None
    if not _has_parts(items, not place):
        if any(isinstance(x, np.ma.MaskedArray) and np.count_nonzero(x.mask) for x in items):
            warn(
                f"batch: an item{_describe(place)} is a masked array, whose hidden values are "
                "taken for data; have the data set return .filled(value)"
            )
        return join([np.asarray(to_value(item)) for item in items], place)
    keys = trees.contents(items[0])[0]
    parts = [dict(zip(*trees.contents(item), strict=True)) for item in items]
    for other in parts:
        if other.keys() != parts[0].keys():
            raise ValueError(
                f"batch: one item{_describe(place)} has the parts {keys} but another has "
                f"{list(other)}; give all items one form, or pass a collate function"
            )
    joined = [_collate([each[key] for each in parts], join, (*place, key)) for key in keys]
    return tuple(joined) if isinstance(items[0], list) else trees.rebuilt(items[0], joined)


def stack(items: Sequence[Any], rows: Iterable[int], place: Place = ()) -> Any:
    """One array for each part of the items, which are these rows of their data set."""

    def join(arrays: list[np.ndarray], place: Place) -> np.ndarray:
        for array, row in zip(arrays, rows, strict=True):
            if array.shape != arrays[0].shape:
                raise ValueError(
                    f"batch: in part {_describe(place) or 'one'}, row {next(iter(rows))} is "
                    f"{arrays[0].shape} but row {row} is {array.shape}; pad or crop the rows to "
                    "one shape, as collate=rm.PadCollate() does"
                )
        return np.stack(arrays)

    return _collate(items, join, place) if items else np.empty(0)


class PadCollate(FixedArguments):
    """A ``collate`` function that pads each part of the items to the largest in the batch.

    Every axis on which the items differ is padded, and types are kept. For a mask, give each item
    a part ``np.ones(length, bool)``: booleans are padded with False unless ``fill`` names them.

    Args:
        fill: The value to pad with: one for all parts, or a tuple or dict that is nested as the
            items are. A part that a dict leaves out gets 0.
        multiple: Round the length of each part's first axis up to a multiple of this, so that a
            captured step meets few shapes.
        side: ``"left"`` puts the first axis's padding before the values.

    Example:
        >>> rm.PadCollate(fill=(0, -100))([([5, 6, 7], [6, 7, 8]), ([9], [4])])
        (array([[5, 6, 7],
               [9, 0, 0]]), array([[   6,    7,    8],
               [   4, -100, -100]]))
    """

    def __init__(
        self, fill: Any = 0, multiple: int = 1, side: Literal["left", "right"] = "right"
    ) -> None:
        if side not in ("left", "right"):
            raise ValueError(f'PadCollate: side must be "left" or "right", not {side!r}')
        self._fill, self._multiple, self._side = fill, positive(self, "multiple", multiple), side

    def __call__(self, items: Sequence[Any]) -> Any:
        if not len(items):
            raise ValueError("PadCollate: there are no items; pass a list of one or more")
        self._check_names(self._fill, items[0], ())
        return _collate(items, self._join)

    def _check_names(self, fill: Any, item: object, place: Place) -> None:
        item = dict(item) if isinstance(item, Mapping) else item
        parts = dict(zip(*trees.contents(item), strict=True))
        for key, inner in zip(*trees.contents(fill), strict=True):
            if key not in parts:
                raise ValueError(
                    f"PadCollate: fill has a part {_describe((*place, key))}, which the items "
                    "lack; nest it as they are nested"
                )
            self._check_names(inner, parts[key], (*place, key))

    def _fill_for(self, place: Place, dtype: np.dtype) -> np.ndarray:
        fill = self._fill
        for key in place:
            if not (named := dict(zip(*trees.contents(fill), strict=True))):
                fill = 0 if dtype.kind == "b" else fill
                break
            fill = named.get(key, 0)
        if dtype.kind in "US":
            return np.zeros((), dtype)
        with np.errstate(invalid="ignore"):
            value = np.asarray(fill).astype(dtype)
        if value.ndim or (dtype.kind in "iu" and value != fill):
            raise ValueError(
                f"PadCollate: part {_describe(place)} is {dtype}, which cannot hold the fill "
                f"{fill!r}; give that part a fill of its own, or another type"
            )
        return value

    def _join(self, arrays: list[np.ndarray], place: Place) -> np.ndarray:
        if not any(array.ndim for array in arrays):
            return np.stack(arrays)
        # An empty list says nothing of its type or its other axes.
        filled = [array for array in arrays if array.shape != (0,)] or arrays
        if len({array.ndim for array in filled}) > 1:
            raise ValueError(
                f"PadCollate: part {_describe(place)} has the shapes "
                f"{sorted({array.shape for array in filled})}; give all one number of axes"
            )
        length, *others = np.max([array.shape for array in filled], axis=0).tolist()
        length += -length % self._multiple
        dtype = np.result_type(*{array.dtype for array in filled})
        batch = np.full((len(arrays), length, *others), self._fill_for(place, dtype))
        for row, array in zip(batch, arrays, strict=True):
            start = length - len(array) if self._side == "left" else 0
            if array.size:
                row[start:][tuple(map(slice, array.shape))] = array
        return batch
