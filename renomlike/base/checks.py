"""Tests of the numbers that functions and layers take as settings. NaN passes none."""

import math
from numbers import Integral, Real
from typing import Any


def is_integer(value: Any, least: int = 1) -> bool:
    """Whether it is a whole number from ``least``. As in Python, True is 1 and False is 0."""
    return isinstance(value, (int, Integral)) and int(value) >= least


def is_count(value: Any, least: int = 1) -> bool:
    """`is_integer`, for a setting that True would be meant to switch on, and not to make 1."""
    return type(value) is not bool and is_integer(value, least)


def is_within(value: Any, least: float, most: float = math.inf) -> bool:
    """Whether it is a finite number in this range, with its ends."""
    is_number = isinstance(value, (float, int, Real))  # The plain types are quicker to ask for.
    return is_number and math.isfinite(value) and least <= value <= most


def is_positive(value: Any) -> bool:
    """Whether it is a finite number above 0."""
    return is_within(value, 0) and value > 0
