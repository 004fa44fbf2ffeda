"""Batch norm as one launch each way, with the elementwise halves left pending.

x is walked as a matrix with one column for each element of w. The statistics have w's shape.
"""

import functools
import math
from typing import Any, NamedTuple

from .. import config
from . import fusion, kernels, layout, sums
from .fusion import Pending, Source
from .layout import Order, Shape
from .runtime import Array, cupy

_BACKWARD = kernels.define(BACKWARD=1)


class Matrix(NamedTuple):
    """How to see x so that each statistic has a column.

    Attributes:
        axes: The axes that the statistics are taken over.
        order: The memory order in which x is row-major as that matrix.
    """

    axes: Shape
    order: Order
    rows: int
    columns: int


class Saved(NamedTuple):
    """What backward needs: the mean, 1 / std, and w / std."""

    mean: Array
    inverse: Array
    scale: Array


@functools.lru_cache(maxsize=4096)
def matrix(x: Shape, w: Shape) -> Matrix:
    """The matrix for these shapes. w has one value per channel, or one per element of a sample."""
    ndim = len(x)
    if ndim > 1 and w == (1, *x[1:]):
        return Matrix((0,), layout.row_major(ndim), x[0], math.prod(w))
    if ndim > 2 and w == (1, x[1], *[1] * (ndim - 2)):
        rows = x[0] * math.prod(x[2:])
        return Matrix((0, *range(2, ndim)), layout.channels_last(ndim), rows, x[1])
    raise ValueError(
        f"batch norm: x is {x} but w is {w}; for x (N, C, ...) give w (1, C, 1, ...), or the shape "
        "of one sample after a leading 1"
    )


def fuses(x: Array, w: Array) -> bool:
    """Whether these kernels go before cuDNN's: they do for channels-last feature maps."""
    axes, order, _, _ = matrix(x.shape, w.shape)
    return config.fusion and len(axes) > 1 and fusion.natural_order(x) == order


def measure(
    x: Array, w: Array, epsilon: float, running: tuple[Array, Array] | None, momentum: float
) -> Saved:
    """Take the batch's statistics, and move the running mean and variance in place."""
    _, order, rows, columns = matrix(x.shape, w.shape)
    # x is read twice more, so an expression over several arrays is worth writing out.
    store = [0] if fusion.is_waiting(x) and x.reads > 1 else []
    saved = cupy.empty((3, *w.shape), w.dtype)
    arguments = fusion.dense(w), saved, *(running or (None, None)), momentum, epsilon
    source = Source([x], x.shape, order, columns, store)
    sums.launch_columns(source, "batch_norm.cu", "batch_statistics", rows, *arguments, sums=2)
    return Saved(saved[0], saved[1], saved[2])


def given(w: Array, mean: Array, variance: Array, epsilon: float) -> Saved:
    """The same from known statistics."""
    inverse = Pending("T(1) / sqrt({0} + {1})", (variance, epsilon), w.shape, w.dtype)
    scale = Pending("{0} * {1}", (w, inverse), w.shape, w.dtype)
    return Saved(mean, *fusion.evaluate([inverse, scale], layout.row_major(w.ndim)))


def normalized(x: Array, b: Array, saved: Saved) -> Array:
    """The result, pending."""
    code, operands = "({0} - {1}) * {2}", [x, saved.mean, saved.scale]
    if b is not None:
        code, operands = code + " + {3}", [*operands, b]
    y = fusion.defer(code, operands, x.shape, x.dtype)
    if fusion.is_waiting(y):
        y.anchored = y.reads == 1
    return y


def _arrays_read(value: Any, shape: Shape) -> set[int]:
    """The ids of the full-size arrays that evaluating a value would read."""
    found, stack = set(), [value]
    for item in stack:
        if fusion.is_waiting(item):
            stack += item.operands
        elif type(item) is not float and item.shape == shape:
            found.add(id(fusion.force(item)))
    return found


def gradients(dy: Array, x: Array, saved: Saved, batch: bool) -> tuple[Array, Array, Array]:
    """dx, pending, and dw and db. ``batch`` says whether the statistics came from x."""
    mean, inverse, scale = saved
    _, order, rows, columns = matrix(x.shape, scale.shape)
    # After a ReLU dy reads x and one more array, no more than dx would read anyway. After a
    # residual sum it reads further ones, and the skip connection wants it as well.
    store = []
    if fusion.is_waiting(dy) and len(_arrays_read(dy, x.shape) - _arrays_read(x, x.shape)) > 1:
        store = [0]
    out = cupy.empty((4, *scale.shape), scale.dtype)
    source = Source([dy, x, mean], x.shape, order, columns, store)
    arguments = rows, inverse, scale, out
    sums.launch_columns(
        source, "batch_norm.cu", "batch_gradients", *arguments, sums=2, macros=_BACKWARD
    )
    if batch:
        code, operands = "({0} - {1}) * {2} + {3} + {4} * {5}", [x, mean, out[2], out[3], dy, scale]
    else:
        code, operands = "{0} * {1}", [dy, scale]
    # Not `defer`, which would count x twice where dy reads it too, and so write dy out.
    dx = Pending(code, operands, x.shape, x.dtype)
    dx.reads = len(_arrays_read(dx, x.shape))
    dx.steps += sum(value.steps for value in (x, dy) if fusion.is_waiting(value))
    return dx if config.fusion else fusion.force(dx), out[0], out[1]
