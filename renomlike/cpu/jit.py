"""CPU loops compiled by Numba, the optional ``fast`` extra. Each has a NumPy twin."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from .. import config

_WORTHWHILE = 4096  # Elements. Smaller work does not repay loading the compiler.


@functools.cache
def _numba() -> Any:
    try:
        return importlib.import_module("numba")
    except ImportError:
        return None


def available(size: int) -> bool:
    """Whether to use a compiled loop for this many elements."""
    return size >= _WORTHWHILE and config.use_numba and _numba() is not None


def compiled(loop: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on the first call, and cache on disk. Serial: threads would fight with BLAS's."""

    @functools.cache
    def build() -> Callable[..., Any]:
        options = {"nogil": True, "error_model": "numpy"}
        try:
            return _numba().njit(cache=True, **options)(loop)
        except RuntimeError:  # There is no folder in which a cache could be written.
            return _numba().njit(**options)(loop)

    return functools.wraps(loop)(lambda *args: build()(*args))
