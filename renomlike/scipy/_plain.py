"""Leaving to SciPy the calls in which there is no Node."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from ..base import trees
from ..core import Node
from ..core.dispatch import not_differentiable, to_values, would_lose_gradient
from ..cuda import GPUValue, runtime
from ..ops.external import scipy_module

P = ParamSpec("P")
R = TypeVar("R")


def has_nodes(*values: object) -> bool:
    """In a captured step GPUValues count too, as SciPy could not read them."""
    return bool(trees.leaves(values, Node if runtime.local.watch is None else Node | GPUValue))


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


def others(module: str) -> Callable[[str], Any]:
    """A module's ``__getattr__``: the rest of SciPy's names, whose functions refuse history."""

    def find(name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        theirs = getattr(scipy_module(module), name)

        @functools.wraps(theirs)
        def plain(*args: object, **kwargs: object) -> Any:
            if would_lose_gradient((args, kwargs)):
                raise not_differentiable(f"{module}.{name}")
            return theirs(*to_values(args), **to_values(kwargs))

        return plain if inspect.isroutine(theirs) else theirs

    return find
