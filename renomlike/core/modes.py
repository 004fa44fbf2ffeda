"""Modes that each thread sets for itself."""

import functools
import threading
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..base.dtypes import bfloat16
from ..base.scopes import Scope
from ..base.warnings import GradientWarning, warn
from ..cuda import runtime


class _Modes(threading.local):
    recording = True
    autocast: str | None = None
    strict = False
    precision: type | None = None  # For plain values that meet no Node, in place of the setting.
    real_values = False  # A transform is running its function again, to see where NaN came from.
    in_hook = False  # Inside a user's ReNom-style hook, where NumPy calls give plain arrays.
    in_model = False
    in_backward = False  # Inside a gradient formula that is given Nodes.
    recomputing = False  # Repeating a forward pass, so statistics must not move again.
    updating = False  # Inside an optimizer.
    built_in = False  # The op classes that are being defined are the library's own.
    interceptors: tuple[Any, ...] = ()

    def __init__(self) -> None:  # Each thread's dict has them all, so a copy of it restores them.
        vars(self).update({k: v for k, v in vars(_Modes).items() if not k.startswith("_")})


current = _Modes()
using = functools.partial(Scope, current)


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
    return using(autocast=runtime.low_precision(dtype))


def autocast_dtype() -> np.dtype | None:
    name = current.autocast
    return None if name is None else bfloat16() if name == "bfloat16" else np.dtype(name)


class GradientError(GradientWarning, ValueError):
    """A `GradientWarning` under `strict`."""


def strict() -> AbstractContextManager[None]:
    """Refuse, in this thread, whatever would lose a gradient. Use it as a block or a decorator.

    Each `GradientWarning` is raised, as a ``ValueError``, and so are ``float``, ``item``,
    ``tolist`` and ``copy`` of a Node with history. The results of recorded ops hold NaN in their
    host memory, as they do on the GPU, so that a call which leaves the graph unseen gives NaN.

    Example:
        >>> with rm.strict():
        ...     y = rm.Variable([1.0]) * 2
        >>> np.asarray(y), y.as_ndarray()
        (array([nan], dtype=float32), array([2.], dtype=float32))
    """
    return using(strict=True)


def complain(message: str) -> None:
    """Report a loss, and the way out. A text that never varies is shown once for each line."""
    if current.strict:
        raise GradientError(message)
    warn(message, GradientWarning)


def refuse_if_strict(call: str, tracked: bool) -> None:
    """Guard a call that programs also use on purpose, to log a value or to leave the graph."""
    if tracked and current.strict and current.recording:
        raise GradientError(
            f"{call} would drop the history of a Node; keep it with NumPy's functions, np.stack, "
            "np.block for nested lists, rm.index_set or np.copy, or leave on purpose with "
            "as_ndarray() or rm.constant(node)"
        )
