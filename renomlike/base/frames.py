"""pandas' objects as arrays. pandas itself is not imported."""

import datetime
from typing import Any

import numpy as np

_NO_NUMBERS = str, bytes, datetime.date, datetime.timedelta


def values_of(data: Any) -> np.ndarray:
    """A frame's or a series' values, as floats if its columns hold numbers of several kinds."""
    array = data.to_numpy()
    # Text, such as file names for a transform to load, stays text even if it is all digits,
    # and dates are not numbers either.
    if array.dtype != object or any(isinstance(item, _NO_NUMBERS) for item in array.flat):
        return array
    try:
        return data.to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError):
        return array


def text_columns(data: Any, values: np.ndarray) -> list[Any]:
    """The names of a frame's columns that hold no numbers, given `values_of` it."""
    if values.ndim != 2 or values.dtype.kind in "biufc":
        return []
    return [key for key, column in data.items() if values_of(column).dtype.kind in "OMm"]


def require_numbers(owner: str, text: list[Any]) -> None:
    if text:
        raise TypeError(
            f"{owner}: the columns {text} hold text, categories or dates, not numbers; "
            "encode them, as pandas.get_dummies does, drop them, or convert them in a transform"
        )
