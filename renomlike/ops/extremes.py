"""The largest and smallest elements."""

from typing import Any

import numpy as np

from ..core import Node, Op
from ..core.table import implements
from ..cuda.layout import Shape
from ..cuda.runtime import Array
from .reduce import as_numpy, axes_of, reduced_shape


class Extreme(Op):
    @staticmethod
    def forward(xp: Any, x: Array, axes: Shape, keepdims: bool, name: str) -> Array:
        return getattr(xp, name)(x, axes, keepdims=keepdims)

    @staticmethod
    def gradients(xp: Any, dy: Array, y: Array, x: Array, axes: Shape, **options: Any) -> Any:
        shape = reduced_shape(x.shape, axes)
        hit = xp.where(x == y.reshape(shape), 1.0, 0.0)
        return (lambda: dy.reshape(shape) * hit / hit.sum(axes, keepdims=True),)


def amax(arg: Any, axis: Any = None, keepdims: bool = False) -> Node:
    """The largest element."""
    return Extreme.apply(arg, axes=axes_of("max", arg, axis), keepdims=keepdims, name="max")


def amin(arg: Any, axis: Any = None, keepdims: bool = False) -> Node:
    """The smallest element."""
    return Extreme.apply(arg, axes=axes_of("min", arg, axis), keepdims=keepdims, name="min")


implements(np.max, np.amax)(as_numpy(amax))
implements(np.min, np.amin)(as_numpy(amin))
