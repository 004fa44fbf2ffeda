"""The kinds of device data."""

from typing import TypeAlias

from ..base.types import CupyArray
from .lowering.pending import Pending

Value: TypeAlias = Pending | CupyArray
"""Device data as ops pass it on. `fusion.force` gives its array."""
