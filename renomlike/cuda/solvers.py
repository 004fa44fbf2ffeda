"""CuPy's linear algebra, made to report failure as NumPy's does. Each call waits for the device."""

import importlib
from typing import Any

from ..base.types import Array
from . import runtime
from .lowering import fusion
from .runtime import cupy


def call(name: str, *matrices: Array) -> Any:
    """``cupy.linalg``'s function of this name."""
    runtime.refuse_in_capture(f"calls np.linalg.{name}")
    # A singular matrix has a determinant, so that is no failure.
    policy = "ignore" if name == "slogdet" else "raise"
    with importlib.import_module("cupyx").errstate(linalg=policy):
        return getattr(cupy.linalg, name)(*map(fusion.dense, matrices))
