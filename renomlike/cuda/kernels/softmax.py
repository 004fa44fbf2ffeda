"""Our own kernels for softmax and softmax cross entropy with labels."""

import functools
import math
from typing import NamedTuple

import numpy as np

from ...base import layout
from ...base.dtypes import FLOAT32, FLOAT64, promote
from ...base.layout import Shape
from ...base.types import Array
from .. import products, runtime
from ..lowering import fusion
from ..lowering.fusion import Source
from ..lowering.pending import Buffer, Form, form
from ..runtime import compiler, cupy
from ..types import Value
from . import lines, sums

_MOST_BLOCKS = 4096

id_macros = functools.cache(lambda dtype: compiler.define(ID=dtype))


@functools.cache
def _macros(log: bool, backward: bool, dtype: np.dtype) -> str:
    mode = "LOG_SOFTMAX" if log else "SOFTMAX"
    return compiler.define(MODE=mode, S=dtype) + compiler.define(BACKWARD=1) * backward


def _along_lines(log: bool, axis: int, x: Value, *dy: Value) -> Value:
    """Run ``softmax.cu``."""
    if 0 in x.shape:
        return fusion.full(x.shape, 0, x.dtype)
    walked = lines.along(x.shape, fusion.natural_order(x), (axis,))
    source = Source((x, *dy), x.shape, walked.order, walked.columns)
    grid, block, sizes, macros = lines.plan(
        walked, source.code.lanes, _macros(log, bool(dy), x.dtype)
    )
    result, partial = Buffer(form(x.shape, x.dtype, walked.order, (), 0)), None
    if grid[1] > 1:
        partial = cupy.cuda.alloc(2 * walked.total * grid[1] * source.code.compute.itemsize)
    for resume in range(1 if partial is None else 2):
        arguments = *sizes, result.memory, partial, resume
        source.launch("softmax.cu", "softmax", grid, block, *arguments, macros=macros)
    return result


def softmax(x: Value, axis: int, log: bool) -> Value:
    return _along_lines(log, axis, x)


def softmax_gradient(y: Value, dy: Value, axis: int, log: bool) -> Value:
    return _along_lines(log, axis, y, dy)


def below_infinity(x: Value) -> Value:
    """For cuDNN, which gives NaN for a logit of +inf: the largest number has the same limit."""
    largest = float(np.nextafter(*np.array([np.inf, 0], x.dtype)))
    return fusion.defer(np.minimum, (x, largest), x.shape, x.dtype)


@functools.lru_cache(maxsize=1024)
def _forms(x: Shape, dtype: np.dtype) -> tuple[Form, ...]:
    """For one number a row: shaped to broadcast against x, and like the labels. And for one."""
    shapes = (x[0], 1, *x[2:]), (x[0], *x[2:]), ()
    return tuple(form(shape, dtype, layout.row_major(len(shape)), (), 0) for shape in shapes)


class Saved(NamedTuple):
    """What `cross_entropy` keeps for `cross_entropy_gradient`: three numbers a row, and 1 / N."""

    shifts: Value
    log_sums: Value
    targets: Value
    scale: Value


def cross_entropy(
    x: Value, labels: Value, smoothing: float, ignore: int | None, reduce_sum: bool
) -> tuple[Value, Saved]:
    """The loss over axis 1 of x, which must not be empty, in at least 32 bits."""
    loss_dtype = promote(x.dtype, FLOAT32)
    if x.shape[1] > 1 << 24:  # Backward compares labels as floats.
        x = fusion.cast(x, FLOAT64)
    if x.dtype.itemsize == 2 and fusion.is_waiting(x):
        fusion.settle(x)  # Rounded first, so that backward reads what forward read.
    rows = lines.along(x.shape, layout.channels_last(x.ndim), (1,))
    source = Source([x], x.shape, rows.order, rows.length, [0] if fusion.is_waiting(x) else [])
    (needed, _), block, sizes, macros = lines.plan(
        rows, source.code.lanes, id_macros(labels.dtype), False
    )
    blocks, (row, each, one) = min(needed, _MOST_BLOCKS), _forms(x.shape, source.code.compute)
    saved = Saved(Buffer(row), Buffer(row), Buffer(row), Buffer(one))
    total, losses = Buffer(one), None if reduce_sum else Buffer(each)
    source.launch(
        "cross_entropy.cu",
        "cross_entropy",
        (blocks,),
        block,
        *sizes,
        needed,
        saved.shifts.memory,
        saved.log_sums.memory,
        labels,
        math.nan if ignore is None else float(ignore),
        smoothing,
        rows.total // x.shape[0],
        saved.targets.memory,
        losses and losses.memory,
        total.memory,
        saved.scale.memory,
        cupy.cuda.alloc(2 * blocks * one.nbytes),
        sums.arrivals(),
        runtime.fault_flag(),
        macros=macros,
    )
    if losses is None:
        return fusion.cast(total, loss_dtype), saved
    return fusion.defer(np.multiply, (losses, saved.scale), losses.shape, loss_dtype), saved


@runtime.per_device
def _class_numbers() -> dict[tuple[Shape, np.dtype], Value]:
    return {}


def _error(*operands: Array) -> Array:
    x, shift, log_sum, label, scale, dy, number, right, wrong = operands
    share = np.exp(np.where(x == shift, 0, x - shift) - log_sum)
    return np.where(label < 0, 0, scale * dy * (share - np.where(label == number, right, wrong)))


def _numbers_for(x: Value, dtype: np.dtype) -> Value:
    """0, 1, 2... along axis 1 of x."""
    cache, shape = _class_numbers(), (x.shape[1],) + (1,) * (x.ndim - 2)
    if (shape, dtype) not in cache:
        numbers = runtime.lasting(lambda: cupy.arange(shape[0], dtype=dtype).reshape(shape))
        cache[shape, dtype] = fusion.buffer(numbers, layout.row_major(len(shape)))
    return cache[shape, dtype]


def cross_entropy_gradient(x: Value, dy: Value, saved: Saved, smoothing: float) -> Value:
    """The gradient of x. It is usually pending, so that the layer before sums it on the way."""
    wrong = smoothing / x.shape[1]
    if dy.shape:
        dy = fusion.dense(dy).reshape(saved.targets.shape)

    def error(x: Value) -> Value:
        classes = _numbers_for(x, saved.targets.dtype), 1 - smoothing + wrong, wrong
        return fusion.defer(_error, (x, *saved, dy, *classes), x.shape, x.dtype)

    return products.map_spaced(error, x)
