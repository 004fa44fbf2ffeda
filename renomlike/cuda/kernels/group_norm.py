"""Group norm as two launches each way. Its elementwise halves are those of batch norm."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ...base import layout
from ...base.dtypes import FLOAT32, promote
from ...base.layout import Order, Shape
from ..lowering import fusion
from ..lowering.fusion import Source
from ..lowering.pending import Buffer, Form, form
from ..runtime import compiler, cupy
from ..types import Value
from . import batch_norm, lines


@functools.lru_cache(maxsize=4096)
def _layout(shape: Shape, order: Order, dtype: np.dtype) -> tuple[lines.Lines, Form, Form]:
    """The lines, the form of four rows with a value for each, and the form of dw."""
    rows, wide, ones = layout.row_major(len(shape)), promote(dtype, FLOAT32), (1,) * len(shape[2:])
    order = order if order == rows else layout.channels_last(len(shape))
    return (
        lines.along(shape, order, rows[2:]),
        form((*shape[:2], *ones), wide, rows, (), 4),
        form((1, shape[1], *ones), wide, rows, (), 0),
    )


@functools.cache
def _joiner(name: str, dtype: np.dtype, macros: str) -> Callable:
    return compiler.get("group_norm.cu", name, compiler.define(T=dtype, V=1) + macros)


def _sum_lines(
    source: Source, walked: lines.Lines, saved: Buffer, groups: int, macros: str
) -> tuple[Shape, tuple[Any, ...]]:
    """Launch the first kernel, and give the second's block and ``GROUP_PARAMETERS``."""
    grid, block, sizes, macros = lines.plan(walked, source.code.lanes, macros)
    itemsize, channels, shares = saved.dtype.itemsize, saved.shape[1], grid[1]
    partial = cupy.cuda.alloc(2 * walked.total * shares * itemsize)
    arguments = *sizes, saved.memory, partial
    source.launch("group_norm.cu", "line_sums", grid, block, *arguments, macros=macros)
    size, pitch = channels // groups, saved.form.pitch // itemsize
    block = (32 if size * shares <= 64 else 256,)
    return block, (partial, shares, walked.length, size, channels, pitch)


def forward(x: Value, w: Value, b: Value, groups: int, epsilon: float) -> tuple[Value, Buffer]:
    """The result, pending, and the rows of `batch_norm.measure`. x must not be empty."""
    walked, four, _ = _layout(x.shape, fusion.natural_order(x), x.dtype)
    source, saved = batch_norm.read(x, walked.order, walked.columns), Buffer(four)
    block, sizes = _sum_lines(source, walked, saved, groups, "")
    weights = batch_norm.vector(w), batch_norm.vector(b)
    _joiner("group_statistics", four.dtype, "")(
        (x.shape[0] * groups,), block, (*sizes, *weights, saved.memory, epsilon)
    )
    return batch_norm.normalized(x, saved), saved


def backward(dy: Value, x: Value, saved: Buffer, groups: int) -> tuple[Value, Value, Value]:
    """dx, pending, and dw and db."""
    walked, four, vector = _layout(x.shape, fusion.natural_order(x), x.dtype)
    source = batch_norm.read_gradient(dy, x, saved, walked.order, walked.columns)
    out, (samples, channels) = Buffer(four), x.shape[:2]
    block, sizes = _sum_lines(source, walked, saved, groups, batch_norm.BACKWARD)
    _joiner("group_gradients", four.dtype, batch_norm.BACKWARD)(
        (samples * groups + channels,), block, (*sizes, samples, saved.memory, out.memory)
    )
    return batch_norm.from_sums(dy, x, saved, out, vector, True)
