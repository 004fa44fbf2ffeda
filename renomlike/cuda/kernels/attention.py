"""Our own fused attention. ``attention.cuh`` declares the structs that are filled here.

Making a CuPy view takes as long as launching a kernel, so the kernels get whole buffers and a
cached `Problem` that says where the heads lie in them.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ... import config
from ...base import layout
from ...base.dtypes import FLOAT32
from ...base.layout import Shape
from ...base.types import CupyArray, Memory
from ...base.weighting import Weighting
from ...expr.graph import Stored
from .. import runtime
from ..lowering import fusion
from ..lowering.pending import Buffer, Form, Pending, form, locate
from ..runtime import compiler, cupy
from ..types import Value
from . import sums

STEPS_FIRST = (0, 2, 1, 3)  # In this order, joining the heads again moves nothing.
_THREADS = 128
_ROWS = 64  # Per block.
_DEEPEST = 128  # Deeper heads do not fit in registers.
# In decoding: a block's threads, the keys that each has in flight, and the blocks on a processor.
# With few heads, large blocks spare the wait for one another that sharing a head's keys brings.
_MANY_HEADS, _FEW_HEADS = (256, 4, 4), (512, 8, 1)
_MOST_SHARES = 16  # Blocks that share one head's keys in decoding.
_CAUSAL = {False: 0, True: 1, "end": 2}
_NO_WINDOW = 1 << 30


@functools.lru_cache(maxsize=4096)
def struct(*fields: int) -> np.ndarray:
    """A struct of ``long long`` fields, which a kernel takes by value."""
    return np.array([(fields,)], [("fields", np.int64, (len(fields),))])


def steps_of(array: CupyArray) -> list[int]:
    """The strides in elements, with 0 along the axes that broadcast."""
    axes = zip(array.shape, array.strides, strict=True)
    return [0 if length == 1 else stride // array.itemsize for length, stride in axes]


class Place(NamedTuple):
    """Where (N, heads, steps, depth) values lie in an array, in elements; depth is contiguous."""

    shape: Shape
    strides: Shape
    offset: int = 0


def _dense(shape: Shape) -> Place:
    return Place(shape, layout.dense_strides(shape, STEPS_FIRST))


class Problem:
    """The sizes and memory layout of one call.

    Attributes:
        places: Those of q, k, v, the result, dq, dk and dv.
        name: Those and the type, as a key that is quick to look up.
        result: The form of the result's buffer.
        gradients: Those of the inputs' gradients.
        sums: That of one float32 for each query.
    """

    def __init__(self, qkv: Sequence[Place], dtype: np.dtype, packed: Shape | None) -> None:
        samples, heads, queries, depth = qkv[0].shape
        shared, keys, value_depth = qkv[2].shape[1:]
        y = samples, heads, queries, value_depth
        if packed is None:
            self.places = *qkv, _dense(y), *(_dense(x.shape) for x in qkv)
            self.result, *self.gradients = (
                form(x.shape, dtype, STEPS_FIRST, (), 0) for x in self.places[3:]
            )
        else:
            self.places = *qkv, _dense(y), *qkv
            self.result, *self.gradients = (
                form(shape, dtype, (0, 1, 2), (), 0)
                for shape in ((samples, queries, heads * value_depth), packed)
            )
        self.name = repr((self.places, dtype))
        self.dtype, self.scores = dtype, (samples, heads, queries, keys)
        self.sums = form((*y[:3], 1), FLOAT32, layout.row_major(4), (), 0)
        self.depth, self.depth_unit = max(depth, value_depth), math.gcd(depth, value_depth)
        self.is_empty = 0 in (*y, keys, depth)
        self.query_grid = (samples * heads * compiler.blocks(queries, _ROWS),)
        self.key_grid = (samples * shared * compiler.blocks(keys, _ROWS),)
        located = [n for place in self.places for n in (place.offset, *place.strides[:3])]
        group = heads // max(shared, 1)
        self.struct = struct(*located, heads, group, queries, keys, depth, value_depth)


@functools.lru_cache(maxsize=1024)
def _is_readable(x: Stored) -> bool:
    *outer, inner = x.steps
    is_dense = type(x) is Form and x.order[3] == 3
    is_aligned = x.aligned and math.gcd(*outer) * x.dtype.itemsize % 16 == 0
    return inner == 1 and min(outer) > 0 and (is_dense or is_aligned)


def located(x: Value) -> tuple[Stored, Memory]:
    """The layout and address of q, k or v; those of a copy if the kernels cannot read it there."""
    place = locate(x)
    if place and _is_readable(place[0]):
        return place
    copy = fusion.buffer(x, STEPS_FIRST)
    return copy.form, copy.memory


@functools.lru_cache(maxsize=1024)
def separate(*qkv: Stored) -> Problem:
    """For q, k and v in these layouts, and a result of (N, heads, T, depth)."""
    return Problem([Place(x.shape, x.steps) for x in qkv], qkv[0].dtype, None)


@functools.lru_cache(maxsize=1024)
def packed(shape: Shape, heads: int, shared: int, dtype: np.dtype) -> Problem:
    """For q, k and v side by side in (N, T, row), and a result of (N, T, heads * depth)."""
    samples, steps, row = shape
    depth = row // (heads + 2 * shared)
    places = [
        Place((samples, count, steps, depth), (steps * row, depth, row, 1), first * depth)
        for count, first in [(heads, 0), (shared, heads), (shared, heads + shared)]
    ]
    return Problem(places, dtype, shape)


def checked_lengths(given: CupyArray, most: int) -> CupyArray:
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


def accepts(problem: Problem) -> bool:
    """Whether the kernels can take it."""
    return (
        config.fusion
        and problem.dtype.itemsize <= 4
        and problem.depth_unit % 4 == 0
        and problem.depth <= _DEEPEST
        and not problem.is_empty
        and runtime.has_bfloat16()
    )


@functools.cache
def _kernel(
    name: str, dtype: np.dtype, depth: int, unit: int, tf32: bool | None, *options: bool
) -> Callable:
    masked, biased, drops = map(int, options)
    macros = compiler.define(
        T="float",
        V=4,
        STORED=dtype,
        BITS=8 * dtype.itemsize,
        WIDTH=compiler.blocks(depth, 32) * 32,
        PIECE=math.gcd(unit, 16 // dtype.itemsize),
        EXACT=int(dtype.itemsize == 4 and not tf32),
        MASKED=masked,
        BIASED=biased,
        DROPS=drops,
    )
    return compiler.get("attention.cu", name, macros)


def _call(problem: Problem, how: Weighting, bias: CupyArray | None) -> tuple:
    """The arguments that ``CALL`` stands for."""
    spreads = [n for x in (how.mask, bias) for n in ((0,) * 4 if x is None else steps_of(x))]
    window = min(how.window or _NO_WINDOW, _NO_WINDOW)
    rules = struct(_CAUSAL[how.causal], window, how.threshold, *spreads)
    return problem.struct, rules, how.scale, how.boost, how.lengths, how.mask, bias, how.seed


def _launch(
    name: str,
    grid: Shape,
    problem: Problem,
    how: Weighting,
    bias: CupyArray | None,
    *arrays: Memory,
) -> None:
    sizes = problem.dtype, problem.depth, problem.depth_unit
    options = how.mask is not None, bias is not None, how.dropout > 0
    kernel = _kernel(name, *sizes, config.tf32, *options)
    kernel(grid, (_THREADS,), (*arrays, *_call(problem, how, bias)))


@functools.lru_cache(maxsize=1024)
def _decoding_plan(problem: Problem) -> tuple[Any, Shape, Shape, int]:
    """The kernel, its grid and block, and the bytes of its blocks' partial results."""
    lanes = math.gcd(16 // problem.dtype.itemsize, problem.depth_unit)
    team = compiler.ceil_power(problem.depth // lanes)
    samples, heads, _, keys = problem.scores
    pairs, processors = samples * heads, runtime.multiprocessors()
    threads, ahead, resident = _FEW_HEADS if pairs <= processors else _MANY_HEADS
    macros = compiler.define(
        T="float", V=lanes, STORED=problem.dtype, THREADS=threads, TEAM=team, AHEAD=ahead
    )
    useful = compiler.blocks(keys * team, ahead * threads)
    shares = max(min(resident * processors // pairs, _MOST_SHARES, useful), 1)
    scratch = 4 * pairs * shares * (team * lanes + 2) if shares > 1 else 0
    kernel = compiler.get("attention_decode.cu", "decode", macros)
    return kernel, (pairs, shares), (threads,), scratch


def forward(
    problem: Problem,
    how: Weighting,
    qkv: Sequence[Memory],
    bias: CupyArray | None,
    y: Pending,
    log_sums: Buffer,
) -> None:
    """Fill ``y``, and ``log_sums`` with the log-sum-exp of each query's scores.

    ``bias`` is float32, and has four axes.
    """
    arrays = *qkv, y.memory, log_sums.memory
    if problem.scores[2] > 1 or how.dropout:
        _launch("forward", problem.query_grid, problem, how, bias, *arrays)
    else:
        kernel, grid, block, size = _decoding_plan(problem)
        scratch = cupy.cuda.alloc(size), sums.arrivals()
        kernel(grid, block, (*arrays, *scratch, *_call(problem, how, bias)))


def backward(
    problem: Problem,
    how: Weighting,
    qkv: Sequence[Memory],
    bias: CupyArray | None,
    y: Pending,
    log_sums: Buffer,
    dy: Pending,
    out: Sequence[Buffer],
    dbias: CupyArray | None,
) -> None:
    """Fill ``out`` with the gradients of q, k and v, and add that of the bias to ``dbias``."""
    dq, dk, dv = (gradient.memory for gradient in out)
    rows = log_sums.memory, cupy.cuda.alloc(problem.sums.nbytes)
    q, k, v = qkv
    call = problem, how, bias, q, k, v
    _launch("backward_queries", problem.query_grid, *call, y.memory, dy.memory, dq, dbias, *rows)
    _launch("backward_keys", problem.key_grid, *call, dy.memory, dk, dv, *rows)
