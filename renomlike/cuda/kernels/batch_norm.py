"""Batch norm as one launch each way, with the elementwise halves left pending.

x is walked as a matrix with one column for each element of w. The statistics have w's shape.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import config
from ...base import layout
from ...base.geometry import matrix
from ...base.layout import Order, Shape
from ...base.types import Array
from ..lowering import fusion
from ..lowering.fusion import Source
from ..lowering.pending import Buffer, Form, Pending, form
from ..runtime import compiler
from . import sums

_BACKWARD = compiler.define(BACKWARD=1)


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
    strides = x.form.strides if type(x) is Buffer else fusion.force(x).strides
    return config.fusion and _is_channels_last(shape, strides, x.dtype, w.shape)


@functools.lru_cache(maxsize=4096)
def _is_channels_last(x: Shape, strides: Shape, dtype: np.dtype, w: Shape) -> bool:
    axes, order, _, _ = matrix(x, w)
    return len(axes) > 1 and layout.order_of(x, strides, dtype.itemsize) == order


@functools.lru_cache(maxsize=4096)
def _forms(shape: Shape, dtype: np.dtype) -> tuple[Form, Form]:
    """Of one value for each column, and of four rows of them."""
    order = layout.row_major(len(shape))
    return form(shape, dtype, order, (), 0), form(shape, dtype, order, (), 4)


def _vector(value: Array, order: Order) -> Any:
    return None if value is None else fusion.buffer(value, order).memory


def measure(
    x: Array, w: Array, b: Array, epsilon: float, running: Sequence[Array] | None, momentum: float
) -> Buffer:
    """Take the batch's statistics, and move the running mean and variance in place.

    Returns:
        Four rows: the mean, 1 / std, w / std, and b.
    """
    shape, saved = x.shape, Buffer(_forms(w.shape, w.dtype)[1])
    _, order, rows, columns = matrix(shape, w.shape)
    # x is read twice more, so an expression over several arrays is worth writing out.
    store = (0,) if fusion.is_waiting(x) and x.reads > 1 else ()
    weights = _vector(w, saved.form.order), _vector(b, saved.form.order), saved.memory
    arguments = *weights, *(running or (None, None)), momentum, epsilon
    source = Source((x,), shape, order, columns, store)
    sums.launch_columns(source, "batch_norm.cu", "batch_statistics", rows, *arguments, sums=2)
    return saved


def given(w: Array, b: Array, mean: Array, variance: Array, epsilon: float) -> Buffer:
    """The rows of `measure`, from known statistics."""
    inverse = Pending("T(1) / sqrt({0} + {1})", (variance, epsilon), w.shape, w.dtype)
    return scaled(w, b, mean, inverse)


def scaled(w: Array, b: Array, mean: Array, inverse: Array) -> Buffer:
    """The same from the mean and 1 / std."""
    row, four = _forms(w.shape, w.dtype)
    saved = Buffer(four)
    scale = Pending("{0} * {1}", (w, inverse), w.shape, w.dtype)
    into = [Buffer(row, saved.memory + j * row.pitch).array for j in range(4)]
    values = mean, inverse, scale, 0.0 if b is None else b
    Source(values, w.shape, row.order, store=range(4), into=into).write(w.size)
    return saved


def normalized(x: Array, saved: Buffer) -> Array:
    """The result, pending."""
    y = fusion.defer("({0} - {1}_0) * {1}_2 + {1}_3", (x, saved), x.shape, x.dtype)
    if type(y) is Pending:
        y.anchored = y.reads == 1
    return y


def _reads_besides_x(dy: Pending, saved: Buffer) -> int:
    """How many full-size arrays a waiting dy reads, apart from x through our own result."""
    count, shape, stack = 0, dy.shape, list(dy.operands)
    for item in stack:
        if type(item) is not Pending or item.array is not None:
            count += type(item) is not float and item.shape == shape
        elif not (item.anchored and item.operands[1] is saved):
            stack += item.operands
    return count


def gradients(dy: Array, x: Array, saved: Buffer, batch: bool) -> tuple[Array, Array, Array]:
    """dx, pending, and dw and db. ``batch`` says whether the statistics came from x."""
    shape, (row, four) = x.shape, _forms(saved.shape, saved.dtype)
    _, order, rows, columns = matrix(shape, saved.shape)
    # After a ReLU dy reads x and one more array, no more than dx would read anyway. After a
    # residual sum it reads further ones, and the skip connection wants it as well.
    waiting = fusion.is_waiting(dy)
    store = (0,) if waiting and _reads_besides_x(dy, saved) > 1 else ()
    out, source = Buffer(four), Source((dy, x), shape, order, columns, store)
    arguments = rows, saved.memory, out.memory
    sums.launch_columns(
        source, "batch_norm.cu", "batch_gradients", *arguments, sums=2, macros=_BACKWARD
    )
    # Not `defer`, which would count x twice where dy reads it too, and so write dy out.
    if batch:
        code = "({0} - {1}_0) * {2}_2 + {2}_3 + {3} * {1}_2"
        dx = Pending(code, (x, saved, out, dy), shape, x.dtype)
    else:
        dx = Pending("{0} * {1}_2", (dy, saved), shape, x.dtype)
    dx.reads, dx.steps = 2, 2 + (dy.steps if waiting and not store else 0)
    dw, db = Buffer(row, out.memory), Buffer(row, out.memory + row.pitch)
    return dx if config.fusion else fusion.force(dx), dw, db
