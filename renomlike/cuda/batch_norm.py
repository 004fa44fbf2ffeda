"""Batch norm as one launch each way, with the elementwise halves left pending.

x is walked as a matrix with one column for each element of w. The statistics have w's shape.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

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


Saved = Sequence[Array]
"""What backward needs: the mean, 1 / std, and w / std."""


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
    shape = x.shape
    while fusion.is_waiting(x):  # It will be laid out like its first full-size operand.
        for operand in x.operands:
            if type(operand) is not float and operand.shape == shape:
                x = operand
                break
        else:
            return False
    return config.fusion and _is_channels_last(shape, fusion.force(x).strides, x.dtype, w.shape)


@functools.lru_cache(maxsize=4096)
def _is_channels_last(x: Shape, strides: Shape, dtype: np.dtype, w: Shape) -> bool:
    axes, order, _, _ = matrix(x, w)
    return len(axes) > 1 and layout.order_of(x, strides, dtype.itemsize) == order


def measure(
    x: Array, w: Array, epsilon: float, running: tuple[Array, ...] | None, momentum: float
) -> Saved:
    """Take the batch's statistics, and move the running mean and variance in place."""
    shape = x.shape
    _, order, rows, columns = matrix(shape, w.shape)
    # x is read twice more, so an expression over several arrays is worth writing out.
    store = (0,) if fusion.is_waiting(x) and x.reads > 1 else ()
    saved = cupy.empty((3, *w.shape), w.dtype)
    arguments = fusion.dense(w), saved, *(running or (None, None)), momentum, epsilon
    source = Source((x,), shape, order, columns, store)
    sums.launch_columns(source, "batch_norm.cu", "batch_statistics", rows, *arguments, sums=2)
    return fusion.rows(saved)


def given(w: Array, mean: Array, variance: Array, epsilon: float) -> Saved:
    """The same from known statistics."""
    inverse = Pending("T(1) / sqrt({0} + {1})", (variance, epsilon), w.shape, w.dtype)
    return scaled(w, mean, inverse)


def scaled(w: Array, mean: Array, inverse: Array) -> Saved:
    """The same from the mean and 1 / std."""
    scale = Pending("{0} * {1}", (w, inverse), w.shape, w.dtype)
    return mean, *fusion.evaluate([inverse, scale], layout.row_major(w.ndim))


def normalized(x: Array, b: Array, saved: Saved) -> Array:
    """The result, pending."""
    mean, _, scale = saved
    if b is None:
        y = fusion.defer("({0} - {1}) * {2}", (x, mean, scale), x.shape, x.dtype)
    else:
        y = fusion.defer("({0} - {1}) * {2} + {3}", (x, mean, scale, b), x.shape, x.dtype)
    if type(y) is Pending:
        y.anchored = y.reads == 1
    return y


def _reads_besides_x(dy: Pending, mean: Array) -> int:
    """How many full-size arrays a waiting dy reads, apart from x through our own result."""
    count, shape, stack = 0, dy.shape, [dy]
    for item in stack:
        if type(item) is not Pending or item.array is not None:
            count += type(item) is not float and item.shape == shape
        elif not (item.anchored and item.operands[1] is mean):
            stack += item.operands
    return count


def gradients(dy: Array, x: Array, saved: Saved, batch: bool) -> tuple[Array, Array, Array]:
    """dx, pending, and dw and db. ``batch`` says whether the statistics came from x."""
    shape, (mean, inverse, scale) = x.shape, saved
    _, order, rows, columns = matrix(shape, scale.shape)
    # After a ReLU dy reads x and one more array, no more than dx would read anyway. After a
    # residual sum it reads further ones, and the skip connection wants it as well.
    waiting = fusion.is_waiting(dy)
    store = (0,) if waiting and _reads_besides_x(dy, mean) > 1 else ()
    out = cupy.empty((4, *scale.shape), scale.dtype)
    source = Source((dy, x, mean), shape, order, columns, store)
    vectors = (inverse.pointer, scale.pointer) if type(scale) is fusion.Row else (inverse, scale)
    sums.launch_columns(
        source, "batch_norm.cu", "batch_gradients", rows, *vectors, out, sums=2, macros=_BACKWARD
    )
    _, _, slope, offset = fusion.rows(out)
    # Not `defer`, which would count x twice where dy reads it too, and so write dy out.
    if batch:
        code = "({0} - {1}) * {2} + {3} + {4} * {5}"
        dx = Pending(code, (x, mean, slope, offset, dy, scale), shape, x.dtype)
    else:
        dx = Pending("{0} * {1}", (dy, scale), shape, x.dtype)
    dx.reads, dx.steps = 2, 2 + (dy.steps if waiting and not store else 0)
    return dx if config.fusion else fusion.force(dx), out[0], out[1]
