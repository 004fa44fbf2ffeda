"""The kinds of array, and of the arguments that describe one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray
"""An array with NumPy's interface: NumPy's own, CuPy's or, inside a formula, a Node."""

CupyArray: TypeAlias = Any
"""CuPy's array, for calls that NumPy's lacks. CuPy ships no types."""

Memory: TypeAlias = Any
"""CuPy's ``MemoryPointer``."""

Thunks: TypeAlias = Sequence[Callable[[], Array] | None]
"""What a gradient formula returns: for each input, a function that gives its gradient."""

Sizes: TypeAlias = int | Sequence[int]
"""One length, or one for each axis."""

Axes: TypeAlias = int | tuple[int, ...] | None
"""One axis or several. None stands for all."""


class Shaped(Protocol):
    """Anything with a shape and a type: an array, or device values that are still pending."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def ndim(self) -> int: ...
    @property
    def dtype(self) -> np.dtype: ...


class Options(dict[str, Any]):
    """A dict that cannot change. ``**`` unpacks it much faster than a ``MappingProxyType``."""

    def _refuse(self, *args: object, **kwargs: object) -> Any:
        raise TypeError("an op's options cannot change once it is recorded")

    __hash__ = object.__hash__  # type: ignore[assignment]
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse


class Unsaved:
    """Stands in for a value that an op said its gradient does not read."""

    __slots__ = ("dtype", "ndim", "shape")

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.shape, self.dtype, self.ndim = shape, dtype, len(shape)


unsaved = functools.lru_cache(maxsize=4096)(Unsaved)
