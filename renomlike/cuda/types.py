"""The kinds of device data."""

from collections.abc import Callable
from typing import TypeAlias

from ..base.types import CupyArray
from .lowering.pending import Pending

Value: TypeAlias = Pending | CupyArray
"""Device data as ops pass it on. `fusion.force` gives its array."""

Method = Callable[[Value, Value], Value]
"""One way to run a pass of a convolution. Its result is channels-last."""
