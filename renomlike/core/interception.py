"""The one way to see, or to replace, the ops that a thread runs."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar, cast

from ..base.types import Array
from . import modes

if TYPE_CHECKING:
    from .grads import Grads
    from .node import Node

Run = Callable[[], Any]
F = TypeVar("F", bound=Callable[..., Any])


class Interceptor:
    """Is given every op of this thread inside ``with intercepting(interceptor)``."""

    def forward(self, op: type, inputs: tuple, options: dict[str, object], run: Run) -> Any:
        """Return ``run()``: a Node, a tuple of them, or for a ReNom-style op a bare array."""
        return run()

    def call(self, function: Callable, args: tuple, kwargs: dict[str, object], run: Run) -> Any:
        """Return ``run()``, the result of a NumPy function or an `interceptable` one."""
        return run()

    def backward(self, node: "Node", dy: Array, grads: "Grads", run: Run) -> None:
        """Call ``run()``, which passes ``dy`` on to the inputs. Several results have a list."""
        run()

    def model(self, model: Any, args: tuple, run: Run) -> Any:
        """Return ``run()``, the result of calling a Model."""
        return run()


def intercepted(event: str, run: Run, *details: object) -> Any:
    """``run()``, inside each interceptor's method for the event; the latest is outermost."""
    for interceptor in modes.current.interceptors:
        run = functools.partial(getattr(interceptor, event), *details, run)
    return run()


def interceptable(function: F) -> F:
    """Mark a function that reads its arguments' values or draws at random before any op runs."""

    @functools.wraps(function)
    def seen(*args: object, **kwargs: object) -> Any:
        if not modes.current.interceptors:
            return function(*args, **kwargs)
        run = functools.partial(function, *args, **kwargs)
        return intercepted("call", run, seen, args, kwargs)

    return cast(F, seen)


def intercepting(interceptor: Interceptor) -> AbstractContextManager[None]:
    return modes.using(interceptors=(*modes.current.interceptors, interceptor))
