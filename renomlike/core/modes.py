"""Modes that each thread sets for itself."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..base.dtypes import bfloat16
from ..cuda import runtime


class _Modes(threading.local):
    recording = True
    autocast: str | None = None
    strict = False
    real_values = False  # A transform is running its function again, to see where NaN came from.
    in_hook = False  # Inside a user's ReNom-style hook, where NumPy calls give plain arrays.
    in_model = False
    in_backward = False  # Inside a backward pass that is being recorded.
    recomputing = False  # Repeating a forward pass, so statistics must not move again.
    built_in = False  # The op classes that are being defined are the library's own.
    interceptors: tuple[Any, ...] = ()


current = _Modes()


@contextmanager
def using(**settings: object) -> Iterator[None]:
    before = {name: getattr(current, name) for name in settings}
    vars(current).update(settings)
    try:
        yield
    finally:
        vars(current).update(before)


def no_grad() -> AbstractContextManager[None]:
    """Record nothing in this thread. Use it as a ``with`` block or as a decorator.

    Example:
        >>> x = rm.Variable([1.0])
        >>> with rm.no_grad():
        ...     y = x * 2
        >>> y.grad().get(x, None) is None
        True
    """
    return using(recording=False)


def autocast(dtype: DTypeLike | None = "bfloat16") -> AbstractContextManager[None]:
    """Run matrix products, convolutions and attention on the GPU in 16 bits.

    Weights, their gradients, statistics and losses stay in float32. Only the forward pass needs
    to be inside the block. On the CPU it changes nothing.

    Args:
        dtype: ``"bfloat16"``, ``"float16"`` (train it with a `LossScaler`), or None to turn it off.

    Example:
        >>> with rm.autocast("bfloat16"):
        ...     y = rm.Dense(2)(np.ones((4, 3)))
    """
    name = dtype if dtype is None or isinstance(dtype, str) else getattr(dtype, "__name__", dtype)
    if name not in (None, "bfloat16", "float16"):
        raise ValueError(f'autocast: dtype must be "bfloat16", "float16" or None, not {dtype!r}')
    if name == "bfloat16" and runtime.active and not runtime.has_bfloat16():
        raise ValueError(f"autocast: {runtime.FOR_BFLOAT16}")
    return using(autocast=name and str(name))


def autocast_dtype() -> np.dtype | None:
    name = current.autocast
    return None if name is None else bfloat16() if name == "bfloat16" else np.dtype(name)
