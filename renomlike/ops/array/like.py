"""Plain arrays in the shape of a Node: ``np.zeros_like`` and its kin."""

import functools
from collections.abc import Callable
from typing import Any, Self, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from ...core import Node, dispatch
from ...core.dispatch import report_assignment, to_values
from ...core.storage import PlainArray
from ...cuda.gpuvalue import plain_type
from ..operands import is_stand_in, is_whole


class LikeArray(PlainArray):
    """A plain array that sees what it is assigned.

    It also has the methods that ReNom's programs call on it. Computing with it gives plain arrays.
    """

    def __setitem__(self, index: Any, value: object) -> None:
        report_assignment(value)
        super().__setitem__(to_values(index), to_values(value))

    def fill(self, value: object) -> None:
        self[...] = value

    def put(self, indices: Any, values: Any, mode: Any = "raise") -> None:
        report_assignment(values)
        super().put(to_values(indices), to_values(values), mode)

    def dot(self, *args: Any, **kwargs: Any) -> Any:
        return np.dot(self, *args, **kwargs)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

    def as_ndarray(self) -> np.ndarray:
        return np.array(self)

    def to_cpu(self) -> Self:
        return self

    to_gpu = to_cpu


def _like(function: Callable, x: ArrayLike, *args: object, **kwargs: object) -> np.ndarray:
    if is_stand_in(x) and is_whole(x):
        x = np.empty(np.shape(x), plain_type(x))
    plain_zeros = function is np.zeros_like and not (args or kwargs)
    if plain_zeros and isinstance(x, Node) and x._device is not None:
        return np.zeros(x.shape, x.dtype).view(LikeArray)  # It touches no memory.
    model = np.asarray(x)
    if isinstance(x, Node) and x.dtype != model.dtype:  # Mapped integers, unlike their memory.
        model = np.empty(x.shape, x.dtype)
    return function(model.view(LikeArray), *args, **kwargs)


for _function in np.zeros_like, np.ones_like, np.empty_like, np.full_like:
    dispatch.LIKE[_function] = functools.partial(_like, _function)
