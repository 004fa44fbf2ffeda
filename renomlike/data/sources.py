"""Reading rows out of arrays, tables and data sets."""

import datetime
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..core import to_value

Pair = tuple[np.ndarray, np.ndarray]
_NO_NUMBERS = str, bytes, datetime.date, datetime.timedelta


def column(owner: str, name: str, data: Any) -> Any:
    """The data as something that is indexed by position. Arrays are not copied."""
    if hasattr(data, "iloc"):  # A pandas object, whose [] goes by label.
        array = data.to_numpy()
        # Text, such as file names for a transform to load, stays text even if it is all digits,
        # and dates are not numbers either.
        if array.dtype != object or any(isinstance(item, _NO_NUMBERS) for item in array.flat):
            return array
        try:
            return data.to_numpy(float, na_value=np.nan)
        except (TypeError, ValueError):
            return array
    try:
        len(data)
        indexable = hasattr(data, "__getitem__") and not isinstance(data, str | bytes | Mapping)
    except TypeError:
        indexable = False
    if not indexable:
        raise TypeError(
            f"{owner}: {name} is a {type(data).__name__} with no rows to index; pass an array, a "
            "pandas object, or anything with __len__ and __getitem__ by position"
        )
    return to_value(data)


def _stack(items: Sequence[Any], rows: np.ndarray) -> np.ndarray:
    arrays = [np.asarray(to_value(item)) for item in items]
    for array, row in zip(arrays, rows, strict=True):
        if array.shape != arrays[0].shape:
            raise ValueError(
                f"batch: row {rows[0]} is {arrays[0].shape} but row {row} is {array.shape}; "
                "pad or crop the rows to one shape"
            )
    return np.stack(arrays) if arrays else np.empty(0)


def take(data: Any, rows: np.ndarray) -> np.ndarray:
    """A new array of some rows of a `column`."""
    if isinstance(data, np.ndarray):
        return np.asarray(data[rows]) if isinstance(data, np.memmap) else data[rows]
    return _stack([data[row] for row in rows.tolist()], rows)


class Source:
    """Inputs with their targets: two columns, or one of pairs if ``y`` is None."""

    def __init__(self, owner: str, x: Any, y: Any) -> None:
        self.owner = owner
        self.x = column(owner, "x", x)
        self.y: Any = None if y is None else column(owner, "y", y)
        if y is None and isinstance(self.x, np.ndarray):
            raise TypeError(
                f"{owner}: got an array {self.x.shape} and no y; pass the targets, or x again"
            )
        if self.y is not None and len(self.x) != len(self.y):
            advice = "give each a target"
            if isinstance(x, tuple):
                advice = "a tuple counts as rows, so join several inputs into one array"
            raise ValueError(f"{owner}: x has {len(self.x)} rows but y has {len(self.y)}; {advice}")
        self.in_memory = type(self.x) is type(self.y) is np.ndarray

    def take(self, rows: np.ndarray) -> Pair:
        if self.y is not None:
            return take(self.x, rows), take(self.y, rows)
        pairs = [self.x[row] for row in rows.tolist()]
        for pair, row in zip(pairs, rows, strict=True):
            if not (isinstance(pair, tuple | list) and len(pair) == 2):
                raise TypeError(
                    f"{self.owner}: item {row} is a {type(pair).__name__}, not a pair (x, y); "
                    "return pairs from the data set, or pass the targets as y"
                )
        return _stack([x for x, _ in pairs], rows), _stack([y for _, y in pairs], rows)
