"""What arguments a function takes."""

import inspect
from collections.abc import Callable, Sequence


def parameters(function: Callable) -> dict[str, bool]:
    """The names of the arguments, and whether each is required."""
    return {
        name: each.default is each.empty
        for name, each in inspect.signature(function).parameters.items()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }


def takes(function: Callable, args: Sequence[object], kwargs: dict[str, object]) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def by_name(function: Callable, args: tuple) -> dict[str, object]:
    """The arguments after the first two, under the function's names for them."""
    try:
        known = inspect.signature(function).parameters.values()
        names = [each.name for each in known if each.kind <= each.POSITIONAL_OR_KEYWORD]
    except ValueError:  # Before NumPy 2.4 the functions that are written in C have no signature.
        names = []
    names += map(str, range(len(args)))  # For those without a name, which ours then refuse.
    return dict(zip(names[2:], args[2:], strict=False))
