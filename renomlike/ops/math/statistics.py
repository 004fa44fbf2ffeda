"""Spread, averages and differences, composed from sums and slices."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...base.types import Array, Axes
from ...core.dispatch import implements
from ..operands import axes_of, number, operand
from .elementwise import Length
from .reduce import Sum, widened


@implements(np.var)
def var(
    a: Array,
    axis: Axes = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: Any = True,
    mean: Array | None = None,
    correction: float | None = None,
) -> Array:
    axes, a = axes_of("var", a, axis), widened(a)
    lost = number("var: ddof", ddof if correction is None else correction)
    centred = a - (np.mean(a, axes, keepdims=True, where=where) if mean is None else mean)
    if where is not True:
        count = np.sum(np.broadcast_to(operand(where), a.shape), axes, keepdims=keepdims)
        squares = np.square(np.where(where, centred, 0))
        return np.sum(squares, axes, keepdims=keepdims) / np.maximum(count - lost, 0)
    freedom = math.prod(a.shape[i] for i in axes) - lost
    factor = 1 / freedom if freedom > 0 else math.inf
    return Sum.apply(np.square(centred), axes=axes, keepdims=keepdims, factor=factor)


@implements(np.std)
@functools.wraps(var, assigned=())
def std(*args: Any, **kwargs: Any) -> Array:
    return Length.apply(var(*args, **kwargs))


@implements(np.average)
def average(
    a: ArrayLike,
    axis: Axes = None,
    weights: ArrayLike | None = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    a = widened(operand(a))
    weights = np.ones(a.shape) if weights is None and returned else weights
    if weights is None:
        return np.mean(a, axis, keepdims=keepdims)
    weights = operand(weights)
    if weights.shape != a.shape:
        axes = [] if axis is None else np.atleast_1d(axis).tolist()
        if not axes or weights.shape != tuple(a.shape[i] for i in axes):
            raise ValueError(
                f"average: weights of shape {weights.shape} fit neither {a.shape} nor its axis "
                f"{axis}; give one weight per element of that axis"
            )
        padded = weights.reshape(weights.shape + (1,) * (a.ndim - len(axes)))
        weights = np.moveaxis(padded, range(len(axes)), axes)
    total = np.sum(weights, axis, keepdims=keepdims)
    mean = np.sum(a * weights, axis, keepdims=keepdims) / total
    return (mean, np.broadcast_to(total, mean.shape)) if returned else mean
