"""The kinds of array."""

from typing import Any, TypeAlias

Array: TypeAlias = Any
