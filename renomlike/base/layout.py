"""How an array's axes lie in memory. An *order* lists the axes from slowest to fastest."""

import functools
from typing import NamedTuple

import numpy as np

from .types import Array

Shape = tuple[int, ...]
Order = tuple[int, ...]

_NOTHING = np.dtype([])


@functools.cache
def row_major(ndim: int) -> Order:
    return tuple(range(ndim))


def by_columns(ndim: int) -> Order:
    """The order with the last two axes swapped."""
    return *range(ndim - 2), ndim - 1, ndim - 2


@functools.cache
def channels_last(ndim: int) -> Order:
    """NHWC memory behind an NCHW shape."""
    return (0, *range(2, ndim), 1) if ndim > 2 else row_major(ndim)


@functools.cache
def inverse(order: Order) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


@functools.lru_cache(maxsize=8192)
def dense_strides(shape: Shape, order: Order, itemsize: int = 1) -> Shape:
    strides = [0] * len(shape)
    for axis in reversed(order):
        strides[axis] = itemsize
        itemsize *= max(shape[axis], 1)
    return tuple(strides)


@functools.lru_cache(maxsize=8192)
def fills(shape: Shape, strides: Shape, itemsize: int, order: Order) -> bool:
    wanted = dense_strides(shape, order, itemsize)
    return all(n == 1 or a == b for n, a, b in zip(shape, strides, wanted, strict=True))


def is_dense(array: Array, order: Order) -> bool:
    """Whether the array fills one block of memory in this order."""
    return fills(array.shape, array.strides, array.itemsize, order)


@functools.lru_cache(maxsize=8192)
def order_of(shape: Shape, strides: Shape, itemsize: int) -> Order | None:
    """The order in which these strides fill one block of memory, if they do."""
    by_stride = tuple(sorted(range(len(shape)), key=lambda axis: -strides[axis]))
    for order in (row_major(len(shape)), channels_last(len(shape)), by_stride):
        if fills(shape, strides, itemsize, order):
            return order
    return None


def fastest(shape: Shape, order: Order) -> int | None:
    """The axis along which neighbours in memory lie, if there are any."""
    return next((axis for axis in reversed(order) if shape[axis] > 1), None)


def empty(shape: Shape, dtype: np.dtype, order: Order) -> np.ndarray:
    """An uninitialised host array whose memory is in the given order."""
    return np.empty([shape[axis] for axis in order], dtype).transpose(inverse(order))


def hollow(shape: Shape) -> np.ndarray:
    """An array of elements without bytes, to ask NumPy for the shape of a view."""
    return np.empty(shape, _NOTHING)


@functools.lru_cache(maxsize=4096)
def placeholder(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """A read-only array of NaN that takes no memory."""
    return np.ndarray(
        shape, dtype.type, np.array(np.nan, dtype.type).tobytes(), 0, (0,) * len(shape)
    )


def only_adds_axes(view: np.ndarray, source: np.ndarray) -> bool:
    """Whether the view is one that ``np.c_`` makes.

    It adds axes by ``ndmin``, or none but swaps the dtype for an equal one, as after unpickling.
    """
    extra = view.ndim - source.ndim
    if view.shape != (1,) * extra + source.shape or (not extra and view.dtype is source.dtype):
        return False
    return view[(0,) * extra + (...,)].__array_interface__ == source.__array_interface__


class Arrangement(NamedTuple):
    """The way a weight is kept on the device, so that its op can use it without a copy.

    Attributes:
        order: The axes from slowest to fastest.
        flipped: The axes that run backwards in memory.
    """

    order: Order
    flipped: tuple[int, ...] = ()

    def flip(self, array: Array) -> Array:
        return array[_reversal(len(self.order), self.flipped)] if self.flipped else array

    def to_memory(self, array: Array) -> Array:
        """A view of the array that is row-major if the array is arranged this way."""
        return self.flip(array).transpose(self.order)

    def from_memory(self, memory: Array) -> Array:
        """The inverse of `to_memory`."""
        return self.flip(memory.transpose(inverse(self.order)))


@functools.cache
def _reversal(ndim: int, axes: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(None, None, -1 if axis in axes else 1) for axis in range(ndim))
