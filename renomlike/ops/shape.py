"""Ops that move elements or change their type, but not their values."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ..core import Node, Op, arrays
from ..core.grads import Grads
from ..core.table import implements
from ..cuda import fusion, runtime
from ..cuda.layout import Shape
from ..cuda.runtime import Array


def as_shape(shape: Any) -> Shape:
    return (int(shape),) if isinstance(shape, int | np.integer) else tuple(shape)


class Reshape(Op):
    reads, dtypes, views = (), "any", True

    @staticmethod
    def forward(xp: Any, x: Array, shape: Shape) -> Array:
        try:
            return x.reshape(shape)
        except ValueError:
            raise ValueError(
                f"reshape: cannot turn {x.shape} into {shape}; the new shape must hold {x.size} "
                "elements, with at most one length given as -1"
            ) from None

    @staticmethod
    def gradients(xp: Any, dy: Array, y: Array, x: Array, shape: Shape) -> Any:
        return (lambda: Reshape.on(dy, shape=x.shape),)

    @classmethod
    def _oper_gpu(cls, x: Array, shape: Shape) -> Array:
        # Where a copy is due, our kernel makes it faster than CuPy's.
        keeps_lengths = [n for n in x.shape if n != 1] == [n for n in shape if n != 1]
        return cls.forward(None, x if keeps_lengths else fusion.dense(x), shape)


class Transpose(Op):
    reads, dtypes, views = (), "any", True

    @staticmethod
    def forward(xp: Any, x: Array, axes: Shape) -> Array:
        return x.transpose(axes)

    @staticmethod
    def gradients(xp: Any, dy: Array, y: Array, x: Array, axes: Shape) -> Any:
        return (lambda: dy.transpose(tuple(map(axes.index, range(len(axes))))),)


class BroadcastTo(Op):
    reads, dtypes, views = (), "any", True

    @staticmethod
    def validate(x: Array, shape: Shape) -> None:
        if arrays.broadcast_axes(x.shape, shape) is None:
            raise ValueError(
                f"broadcast_to: {x.shape} does not broadcast to {shape}; only axes of length 1 "
                "can be repeated"
            )

    @staticmethod
    def forward(xp: Any, x: Array, shape: Shape) -> Array:
        return xp.broadcast_to(x, shape)

    @staticmethod
    def gradients(xp: Any, dy: Array, y: Array, x: Array, shape: Shape) -> Any:
        return (lambda: dy,)


class Cast(Op):
    reads, dtypes, _lazy = (), "any", True

    @staticmethod
    def forward(xp: Any, x: Array, dtype: np.dtype) -> Array:
        return x.astype(dtype)

    @staticmethod
    def gradients(xp: Any, dy: Array, y: Array, x: Array, dtype: np.dtype) -> Any:
        return (lambda: dy,)

    @classmethod
    def _oper_gpu(cls, x: Array, dtype: np.dtype) -> Array:
        return (
            fusion.defer("{0}", (x,), x.shape, dtype) if x.dtype == dtype else fusion.cast(x, dtype)
        )

    def _backward_gpu(self, context: Grads, dy: Array, **kwargs: Any) -> None:
        self._send(context, [dy], **kwargs)


class Concatenate(Op):
    reads = ()

    @staticmethod
    def validate(*parts: Array, axis: int) -> None:
        if len({(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
            raise ValueError(
                f"concatenate: the shapes {[part.shape for part in parts]} must agree on every "
                f"axis but {axis}; reshape them or choose another axis"
            )

    @staticmethod
    def forward(xp: Any, *parts: Array, axis: int) -> Array:
        return xp.concatenate(parts, axis)

    @staticmethod
    def gradients(xp: Any, dy: Array, y: Array, *parts: Array, axis: int) -> Any:
        edges = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
        before = (slice(None),) * axis
        return [lambda s=slice(*ends): dy[(*before, s)] for ends in itertools.pairwise(edges)]


def reshape(array: Any, shape: Any) -> Node:
    """The same elements, in row-major order, in another shape. One length may be -1.

    Example:
        >>> rm.reshape(np.arange(6), (2, -1)).shape
        (2, 3)
    """
    return Reshape.apply(array, shape=as_shape(shape))


@implements(np.reshape)
def _reshape(a: Any, shape: Any, order: str = "C") -> Node:
    return reshape(a.T, as_shape(shape)[::-1]).T if order == "F" else reshape(a, shape)


def flatten(x: Any) -> Node:
    """Reshape (N, ...) to (N, features).

    Example:
        >>> rm.flatten(np.zeros((2, 3, 4))).shape
        (2, 12)
    """
    shape = np.shape(x)
    if not shape:
        raise ValueError("flatten: x has shape () but needs a batch axis; reshape it to (1,)")
    return reshape(x, (shape[0], math.prod(shape[1:])))


@implements(np.transpose)
def transpose(a: Any, axes: Any = None) -> Node:
    ndim = np.ndim(a)
    order = tuple(reversed(range(ndim))) if axes is None else normalize_axis_tuple(axes, ndim)
    if len(order) != ndim:
        raise ValueError(f"transpose: axes {axes} do not fit {np.shape(a)}; list every axis once")
    return Transpose.apply(a, axes=order)


@implements(np.swapaxes)
def swapaxes(a: Any, axis1: int, axis2: int) -> Node:
    order = list(range(np.ndim(a)))
    i, j = (normalize_axis_index(axis, len(order), "swapaxes") for axis in (axis1, axis2))
    order[i], order[j] = j, i
    return Transpose.apply(a, axes=tuple(order))


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Node:
    return BroadcastTo.apply(array, shape=as_shape(shape))


@implements(np.astype)
def astype(x: Any, dtype: Any, copy: bool = True) -> Any:
    dtype = runtime.bfloat16() if dtype == "bfloat16" else np.dtype(dtype)
    if runtime.is_float(dtype):
        return Cast.apply(x, dtype=dtype)
    return NotImplemented


@implements(np.concatenate)
def concatenate(parts: Sequence[Any], axis: int | None = 0) -> Node:
    if axis is None:
        return concatenate([reshape(part, -1) for part in parts])
    if len(parts) == 0:
        raise ValueError("concatenate: got nothing to join; pass at least one array")
    axis = normalize_axis_index(axis, np.ndim(parts[0]), "concatenate")
    return Concatenate.apply(*parts, axis=axis)


def concat(*args: Any, axis: int = 1) -> Node:
    """Join arrays, given one by one or as one list, along an axis: **axis 1 by default**.

    Example:
        >>> rm.concat(np.zeros((2, 1)), np.ones((2, 3))).shape
        (2, 4)
    """
    one_list = len(args) == 1 and isinstance(args[0], list | tuple)
    return concatenate(args[0] if one_list else args, axis)


@implements(np.stack)
def stack(arrays: Sequence[Any], axis: int = 0) -> Node:
    shapes = [np.shape(part) for part in arrays]
    if len(set(shapes)) != 1:
        raise ValueError(f"stack: the shapes {shapes} differ; use concatenate, or pad them")
    axis = normalize_axis_index(axis, len(shapes[0]) + 1, "stack")
    shape = (*shapes[0][:axis], 1, *shapes[0][axis:])
    return concatenate([reshape(part, shape) for part in arrays], axis)
