"""Our own fused attention, for float32 and for what cuDNN refuses.

Making a CuPy view takes as long as launching a kernel, so the kernels get whole buffers and a
cached `Problem` that says where the heads lie in them.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ... import config
from ...base import layout
from ...base.dtypes import FLOAT32
from ...base.layout import Order, Shape
from ...base.types import Array
from .. import runtime
from ..lowering.pending import Buffer, Pending, form
from ..runtime import compiler, cupy

STEPS_FIRST = (0, 2, 1, 3)  # In this order, joining the heads again moves nothing.
_THREADS = 128
_ROWS = 64  # Per block.
_DEEPEST = 128  # Deeper heads do not fit in registers.


class Weighting(NamedTuple):
    """How scores become weights.

    Attributes:
        scale: Multiplies the scores.
        causal: Whether a query sees only the keys up to its own position.
        lengths: None, or how many leading keys of each sample are seen; int32 on the device.
        mask: None, or four-axis booleans that broadcast to the scores and are true where seen.
    """

    scale: float
    causal: bool
    lengths: Array
    mask: Array


class Place(NamedTuple):
    """Where (N, heads, steps, depth) values lie in an array, in elements; depth is contiguous."""

    shape: Shape
    strides: Shape
    offset: int = 0


class Problem:
    """The sizes and memory layout of one call. A gradient lies like its value.

    Attributes:
        places: Those of q, k, v and the result.
        result: The form of the result's buffer.
        sums: That of one float32 for each query.
    """

    def __init__(self, qkv: Sequence[Place], dtype: np.dtype, joined: bool) -> None:
        samples, heads, queries, depth = qkv[0].shape
        keys, value_depth = qkv[2].shape[2:]
        y = samples, heads, queries, value_depth
        self.places = *qkv, Place(y, layout.dense_strides(y, STEPS_FIRST))
        shape = (samples, queries, heads * value_depth) if joined else y
        self.dtype = dtype
        self.result = form(shape, dtype, layout.row_major(3) if joined else STEPS_FIRST, (), 0)
        self.sums = form((*y[:3], 1), FLOAT32, layout.row_major(4), (), 0)
        self.depth, self.depth_unit = max(depth, value_depth), math.gcd(depth, value_depth)
        self.is_empty = 0 in (*y, keys, depth)
        self.query_grid = (samples * heads * compiler.blocks(queries, _ROWS),)
        self.key_grid = (samples * heads * compiler.blocks(keys, _ROWS),)
        located = [n for place in self.places for n in (place.offset, *place.strides[:3])]
        self.arguments = *located, heads, queries, keys, depth, value_depth


@functools.lru_cache(maxsize=1024)
def separate(shapes: tuple[Shape, ...], orders: tuple[Order, ...], dtype: np.dtype) -> Problem:
    """For q, k and v in three arrays, and a result of (N, heads, T, depth)."""
    places = [Place(s, layout.dense_strides(s, o)) for s, o in zip(shapes, orders, strict=True)]
    return Problem(places, dtype, joined=False)


@functools.lru_cache(maxsize=1024)
def packed(shape: Shape, heads: int, dtype: np.dtype) -> Problem:
    """For q, k and v side by side in (N, T, 3 * width), and a result of (N, T, width)."""
    samples, steps, row = shape
    depth = row // (3 * heads)
    part = (samples, heads, steps, depth), (steps * row, depth, row, 1)
    return Problem([Place(*part, i * heads * depth) for i in range(3)], dtype, joined=True)


def checked_lengths(given: Array, most: int) -> Array:
    """Device lengths as int32. One that is out of range raises at the next host read."""
    lengths = cupy.empty(given.shape, np.int32)
    if given.size:
        macros = compiler.define(T="double", V=1, STORED=given.dtype)
        compiler.get("attention_lengths.cu", "check_lengths", macros)(
            (compiler.blocks(given.size, _THREADS),),
            (_THREADS,),
            (given, lengths, given.size, most, runtime.fault_flag()),
        )
    return lengths


@runtime.per_device
def _has_tf32() -> bool:
    return int(cupy.cuda.Device().compute_capability) >= 80


def accepts(problem: Problem) -> bool:
    """Whether the kernels can take it."""
    return (
        config.fusion
        and problem.dtype.itemsize <= 4
        and problem.depth_unit % 4 == 0
        and problem.depth <= _DEEPEST
        and not problem.is_empty
        and _has_tf32()
    )


@functools.cache
def _kernel(name: str, dtype: np.dtype, depth: int, tf32: bool | None) -> Any:
    exact = int(dtype.itemsize == 4 and not tf32)
    width = compiler.blocks(depth, 32) * 32
    macros = compiler.define(T="float", V=4, STORED=dtype, WIDTH=width, EXACT=exact)
    return compiler.get("attention.cu", name, macros)


def _launch(name: str, grid: Shape, problem: Problem, how: Weighting, *arrays: Pending) -> None:
    mask, steps = how.mask, [0, 0, 0, 0]
    if mask is not None:
        steps = [0 if n == 1 else step for n, step in zip(mask.shape, mask.strides, strict=True)]
    pointers = [array.memory for array in arrays]
    arguments = *pointers, *problem.arguments, how.scale, int(how.causal), how.lengths, mask, *steps
    _kernel(name, problem.dtype, problem.depth, config.tf32)(grid, (_THREADS,), arguments)


def forward(
    problem: Problem, how: Weighting, qkv: Sequence[Pending], y: Pending, log_sums: Pending
) -> None:
    """Fill ``y``, and ``log_sums`` with the log-sum-exp of each query's scores."""
    _launch("forward", problem.query_grid, problem, how, *qkv, y, log_sums)


def backward(
    problem: Problem,
    how: Weighting,
    qkv: Sequence[Pending],
    y: Pending,
    log_sums: Pending,
    dy: Pending,
    out: Sequence[Pending],
) -> None:
    """Fill ``out`` with the gradients of q, k and v."""
    dq, dk, dv = out
    sums = log_sums, Buffer(problem.sums)
    _launch("backward_queries", problem.query_grid, problem, how, *qkv, y, dy, dq, *sums)
    _launch("backward_keys", problem.key_grid, problem, how, *qkv, dy, dk, dv, *sums)
