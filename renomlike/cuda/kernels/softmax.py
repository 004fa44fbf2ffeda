"""Our own kernels for log-sum-exp and for softmax cross entropy with labels."""

import functools
import math
from typing import NamedTuple

import numpy as np

from ...base import layout
from ...base.dtypes import FLOAT32, FLOAT64, promote
from ...base.layout import Order, Shape
from ...base.types import Array
from .. import runtime
from ..lowering import fusion
from ..lowering.fusion import Source
from ..lowering.pending import Buffer, Form, form
from ..runtime import compiler, cupy
from . import sums

_THREADS = 256
_MOST_BLOCKS = 4096
_WARP_TRIPS = 3  # A row that would take a warp longer gets a whole block.

id_macros = functools.cache(lambda dtype: compiler.define(ID=dtype))


@functools.lru_cache(maxsize=4096)
def _rows_of(shape: Shape, axes: Shape) -> tuple[Order, Shape, int, int]:
    """The order that makes ``axes`` the row, the shape without them, and the rows and columns."""
    order = tuple(axis for axis in range(len(shape)) if axis not in axes) + axes
    kept = tuple(1 if axis in axes else n for axis, n in enumerate(shape))
    return order, kept, math.prod(kept), math.prod(shape[axis] for axis in axes)


def _plan(x: Array, axes: Shape) -> tuple[Source, Shape, int, tuple[int, int, int]]:
    """The source, the shape of one number per row, the blocks, and the first three arguments."""
    order, kept, rows, columns = _rows_of(x.shape, axes)
    source = Source([x], x.shape, order, columns, [0] if fusion.is_waiting(x) else [])
    width = 32 if columns <= _WARP_TRIPS * 32 * source.code.lanes else _THREADS
    blocks = min(compiler.blocks(rows, _THREADS // width), _MOST_BLOCKS)
    return source, kept, blocks, (rows, columns, width)


def _settled(x: Array) -> Array:
    """A pending 16-bit value is rounded first, so that backward reads what forward read."""
    return fusion.settle(x) if x.dtype.itemsize == 2 and fusion.is_waiting(x) else x


def log_sums(x: Array, axes: Shape) -> tuple[Array, Array]:
    """``shift`` and ``log(sum(exp(x - shift)))`` over axes, which stay with length 1.

    x must not be empty.
    """
    source, kept, blocks, sizes = _plan(_settled(x), axes)
    results = cupy.empty(kept, source.code.compute), cupy.empty(kept, source.code.compute)
    source.launch(
        "softmax.cu",
        "row_log_sums",
        (blocks,),
        (_THREADS,),
        *sizes,
        *results,
        macros="#define ID int\n",
    )
    return results


@functools.lru_cache(maxsize=1024)
def _forms(kept: Shape, dtype: np.dtype) -> tuple[Form, ...]:
    """For one number a row: shaped to broadcast against x, and like the labels. And for one."""
    shapes = kept, kept[:1] + kept[2:], ()
    return tuple(form(shape, dtype, layout.row_major(len(shape)), (), 0) for shape in shapes)


class Saved(NamedTuple):
    """What `cross_entropy` keeps for `cross_entropy_gradient`: three numbers a row, and 1 / N."""

    shifts: Array
    log_sums: Array
    targets: Array
    scale: Array


def cross_entropy(
    x: Array, labels: Array, smoothing: float, ignore: int | None, reduce_sum: bool
) -> tuple[Array, Saved]:
    """The loss over axis 1 of x, which must not be empty, in at least 32 bits."""
    loss_dtype = promote(x.dtype, FLOAT32)
    if x.shape[1] > 1 << 24:  # Backward compares labels as floats.
        x = fusion.cast(x, FLOAT64)
    source, kept, blocks, sizes = _plan(_settled(x), (1,))
    row, each, one = _forms(kept, source.code.compute)
    saved = Saved(Buffer(row), Buffer(row), Buffer(row), Buffer(one))
    total, losses = Buffer(one), None if reduce_sum else Buffer(each)
    source.launch(
        "softmax.cu",
        "cross_entropy",
        (blocks,),
        (_THREADS,),
        *sizes,
        saved.shifts.memory,
        saved.log_sums.memory,
        labels,
        math.nan if ignore is None else float(ignore),
        smoothing,
        sizes[0] // x.shape[0],
        saved.targets.memory,
        losses and losses.memory,
        total.memory,
        saved.scale.memory,
        cupy.cuda.alloc(2 * blocks * one.nbytes),
        sums.arrivals(),
        runtime.fault_flag(),
        macros=id_macros(labels.dtype),
    )
    if losses is None:
        return fusion.cast(total, loss_dtype), saved
    return fusion.defer("{0} * {1}", (losses, saved.scale), losses.shape, loss_dtype), saved


@runtime.per_device
def _class_numbers() -> dict[tuple[Shape, np.dtype], Array]:
    return {}


def cross_entropy_gradient(x: Array, dy: Array, saved: Saved, smoothing: float) -> Array:
    """The gradient of x, pending, so that the layer before can sum it as it is written."""
    classes, cache = x.shape[1], _class_numbers()
    shape, dtype = key = (classes,) + (1,) * (x.ndim - 2), saved.targets.dtype
    if key not in cache:
        numbers = runtime.lasting(lambda: cupy.arange(classes, dtype=dtype).reshape(shape))
        cache[key] = fusion.buffer(numbers, layout.row_major(len(shape)))
    if dy.shape:
        dy = fusion.dense(dy).reshape(saved.targets.shape)
    return fusion.defer(
        "({3} < 0 ? T(0) : {4} * {5} * (exp({0} - {1} - {2}) - ({3} == {6} ? {7} : {8})))",
        (x, *saved, dy, cache[key], 1 - smoothing + smoothing / classes, smoothing / classes),
        x.shape,
        x.dtype,
    )
