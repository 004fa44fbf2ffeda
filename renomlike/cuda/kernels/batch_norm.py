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
from ...expr.trace import Symbol
from ..lowering import fusion
from ..lowering.fusion import Source
from ..lowering.pending import Buffer, Form, Pending, form
from ..runtime import compiler
from ..types import Value
from . import sums

BACKWARD = compiler.define(BACKWARD=1)


def _inverse_root(variance: Symbol, epsilon: Symbol) -> Symbol:
    return 1 / np.sqrt(variance + epsilon)


def _normalized(x: Symbol, saved: Symbol) -> Symbol:
    mean, scale, bias = saved[0], saved[2], saved[3]
    return (x - mean) * scale + bias


def _past_statistics(dy: Symbol, saved: Symbol) -> Symbol:
    return dy * saved[2]


def _through_statistics(x: Symbol, saved: Symbol, sums: Symbol, dy: Symbol) -> Symbol:
    mean, slope, offset = saved[0], sums[2], sums[3]
    return (x - mean) * slope + offset + _past_statistics(dy, saved)


@functools.lru_cache(maxsize=4096)
def _forms(shape: Shape, dtype: np.dtype) -> tuple[Form, Form]:
    """Of one value for each column, and of four rows of them."""
    order = layout.row_major(len(shape))
    return form(shape, dtype, order, (), 0), form(shape, dtype, order, (), 4)


def vector(value: Value | None) -> Any:
    """The memory of w or b."""
    return None if value is None else fusion.buffer(value, layout.row_major(value.ndim)).memory


def read(x: Value, order: Order, columns: int) -> Source:
    """x is read twice more, so an expression over several arrays is written out on the way."""
    store = (0,) if fusion.is_waiting(x) and x.reads > 1 else ()
    return Source((x,), x.shape, order, columns, store)


def measure(
    x: Value, w: Value, b: Value, epsilon: float, running: Sequence[Value] | None, momentum: float
) -> Buffer:
    """Take the batch's statistics, and move the running mean and variance in place.

    Returns:
        Four rows: the mean, 1 / std, w / std, and b.
    """
    shape, saved = x.shape, Buffer(_forms(w.shape, w.dtype)[1])
    _, order, rows, columns = matrix(shape, w.shape)
    arguments = vector(w), vector(b), saved.memory, *(running or (None, None)), momentum, epsilon
    source = read(x, order, columns)
    sums.launch_columns(source, "batch_norm.cu", "batch_statistics", rows, *arguments, sums=2)
    return saved


def given(w: Value, b: Value, mean: Value, variance: Value, epsilon: float) -> Buffer:
    """The rows of `measure`, from known statistics."""
    inverse = Pending(_inverse_root, (variance, epsilon), w.shape, w.dtype)
    return scaled(w, b, mean, inverse)


def scaled(w: Value, b: Value, mean: Value, inverse: Value) -> Buffer:
    """The same from the mean and 1 / std."""
    row, four = _forms(w.shape, w.dtype)
    saved = Buffer(four)
    scale = Pending(np.multiply, (w, inverse), w.shape, w.dtype)
    into = [Buffer(row, saved.memory + j * saved.form.pitch).array for j in range(4)]
    values = mean, inverse, scale, 0.0 if b is None else b
    Source(values, w.shape, row.order, store=range(4), into=into).write(w.size)
    return saved


def normalized(x: Value, saved: Buffer) -> Value:
    """The result, pending."""
    y = fusion.defer(_normalized, (x, saved), x.shape, x.dtype)
    if type(y) is Pending:
        y.anchored = not fusion.is_waiting(x) or x.reads == 1
    return y


def _reads_besides_x(dy: Pending, saved: Buffer) -> int:
    """How many full-size arrays a waiting dy reads, apart from x through our own result."""
    count, shape, stack, seen = 0, dy.shape, list(dy.operands), set()
    for item in stack:
        if id(item) in seen:
            continue
        seen.add(id(item))
        if type(item) is not Pending or item.array is not None:
            count += type(item) is not float and item.shape == shape
        elif not (item.anchored and item.operands[1] is saved):
            stack += item.operands
    return count


def read_gradient(dy: Value, x: Value, saved: Buffer, order: Order, columns: int) -> Source:
    # After a ReLU dy reads x and one more array, no more than dx would read anyway. After a
    # residual sum it reads further ones, and the skip connection wants it as well.
    store = (0,) if fusion.is_waiting(dy) and _reads_besides_x(dy, saved) > 1 else ()
    return Source((dy, x), x.shape, order, columns, store)


def gradients(dy: Value, x: Value, saved: Buffer, batch: bool) -> tuple[Value, Value, Value]:
    """dx, pending, and dw and db. ``batch`` says whether the statistics came from x."""
    row, four = _forms(saved.shape, saved.dtype)
    _, order, rows, columns = matrix(x.shape, saved.shape)
    out, source = Buffer(four), read_gradient(dy, x, saved, order, columns)
    arguments = rows, saved.memory, out.memory
    sums.launch_columns(
        source, "batch_norm.cu", "batch_gradients", *arguments, sums=2, macros=BACKWARD
    )
    return from_sums(dy, x, saved, out, row, batch)


def from_sums(
    dy: Value, x: Value, saved: Buffer, out: Buffer, weight: Form, batch: bool
) -> tuple[Value, Value, Value]:
    """The gradients, from four rows: dw, db, and the slope and the offset of dx."""
    # Not `defer`, which would count x twice where dy reads it too, and so write dy out.
    if batch:
        dx = Pending(_through_statistics, (x, saved, out, dy), x.shape, x.dtype)
    else:
        dx = Pending(_past_statistics, (dy, saved), x.shape, x.dtype)
    dw, db = Buffer(weight, out.memory), Buffer(weight, out.memory + out.form.pitch)
    return dx if config.fusion else fusion.force(dx), dw, db
