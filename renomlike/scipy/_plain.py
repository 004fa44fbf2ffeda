"""Leaving to SciPy the calls in which there is no Node."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from ..base import trees
from ..base.types import Array
from ..core import Node
from ..core.dispatch import DIFFERENTIABLE, not_differentiable, to_value, would_lose_gradient
from ..cuda import GPUValue, runtime
from ..ops.external import scipy_module

P = ParamSpec("P")
R = TypeVar("R")


def has_nodes(*values: object) -> bool:
    """In a captured step GPUValues count too, as SciPy could not read them."""
    return bool(trees.leaves(values, Node if runtime.local.watch is None else Node | GPUValue))


def where(condition: Array | np.bool_, a: ArrayLike, b: ArrayLike) -> Any:
    """``np.where``, which costs nothing if the condition is known on the host and always false."""
    is_known = not has_nodes(condition) and np.shape(condition) in ((), np.shape(b))
    return b if is_known and not np.count_nonzero(condition) else np.where(condition, a, b)


def instead_of(module: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Make a function stand for SciPy's of the same name wherever an argument is a Node."""

    def decorate(ours: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(ours)
        def either(*args: P.args, **kwargs: P.kwargs) -> Any:
            if has_nodes(args, kwargs):
                return ours(*args, **kwargs)
            return getattr(scipy_module(module), ours.__name__)(*args, **kwargs)

        return either

    return decorate


def _as_scipy_takes(value: Any) -> Any:
    return value._in_scipy() if hasattr(type(value), "_in_scipy") else to_value(value)


def others(module: str) -> Callable[[str], Any]:
    """A module's ``__getattr__``: the rest of SciPy's names, whose functions refuse history."""

    @functools.cache
    def find(name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        theirs = getattr(scipy_module(module), name)
        if isinstance(theirs, type) and not issubclass(theirs, BaseException):
            raise AttributeError(
                f"{module}.{name} takes no gradient; import it from scipy, and give it plain arrays"
            )

        @functools.wraps(theirs)
        def plain(*args: object, **kwargs: object) -> Any:
            if would_lose_gradient((args, kwargs)):
                error = not_differentiable(f"{module}.{name}")
                if getattr(np.linalg if module == "linalg" else np, name, None) in DIFFERENTIABLE:
                    error.add_note(f"np.{'linalg.' * (module == 'linalg')}{name} differentiates")
                raise error
            args, kwargs = trees.map_leaves(_as_scipy_takes, (args, kwargs))
            return theirs(*args, **kwargs)

        plain.__module__, plain.__qualname__ = f"{__package__}.{module}", name  # For pickle.
        return plain if inspect.isroutine(theirs) else theirs

    return find
