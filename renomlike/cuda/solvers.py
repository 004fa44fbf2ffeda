"""CuPy's versions of NumPy's and SciPy's solvers and special functions."""

import importlib
from typing import Any

from ..base.types import Array
from . import runtime
from .kernels import matrices as small
from .lowering import fusion
from .runtime import cupy


def call(name: str, *matrices: Array, **options: object) -> Any:
    """``np.linalg``'s function. Most are CuPy's, made to report failure as NumPy's do, and wait."""
    if name in ("solve", "slogdet", "cholesky") and small.takes(*matrices):
        return getattr(small, name)(*matrices)
    runtime.refuse_in_capture(f"calls np.linalg.{name}")
    # A singular matrix has a determinant, so that is no failure.
    policy = "ignore" if name == "slogdet" else "raise"
    with importlib.import_module("cupyx").errstate(linalg=policy):
        return getattr(cupy.linalg, name)(*map(fusion.dense, matrices), **options)


def scipy_function(module: str, name: str, is_complex: bool) -> Any:
    """The function of ``cupyx.scipy``, or None if CuPy lacks it for this kind of number."""
    function = getattr(importlib.import_module(f"cupyx.scipy.{module}"), name, None)
    loops = getattr(function, "types", ["D"])  # Only a ufunc lists them.
    return None if is_complex and not any("D" in loop for loop in loops) else function
