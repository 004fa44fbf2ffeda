"""Layer norm and RMS norm over the last axis, as one launch each way."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ...base import layout
from ...base.layout import Shape
from .. import runtime
from ..lowering import fusion
from ..lowering.fusion import Source
from ..lowering.pending import Buffer, Form, form
from ..runtime import compiler, cupy
from ..types import Value
from . import sums

_HELD = 16  # Elements of a row that one thread keeps in registers.
_THREADS = 256
_MOST_THREADS = 512
_TEAM = 17  # Blocks whose sums are added together first: about the root of their number.
WIDEST = _HELD * _MOST_THREADS
"""The longest row that the kernels take."""


class _Plan(NamedTuple):
    """One launch. ``result`` is y or dx, and ``vector`` is dw or db."""

    rows: int
    grid: Shape
    block: Shape
    macros: str
    result: Form
    vector: Form
    scratch: int  # Bytes of the rows' statistics going forward, and of partial sums going back.


@functools.lru_cache(maxsize=1024)
def _plan(
    shape: Shape, lanes: int, compute: np.dtype, centre: bool, dtype: np.dtype, backward: bool
) -> _Plan:
    rows, width = math.prod(shape[:-1]), shape[-1]
    needed = max(min(width // lanes, 32), compiler.blocks(width, _HELD))
    across = compiler.ceil_power(needed)
    down = max(_THREADS // across, 1)
    chunks = compiler.blocks(width, across * lanes)
    macros = compiler.define(ACROSS=across, DOWN=down, CHUNKS=chunks, CENTRE=int(centre), S=dtype)
    count, pairs = compiler.blocks(rows, down), rows
    if backward:
        macros += compiler.define(BACKWARD=1, TEAM=_TEAM)
        count = min(count, runtime.multiprocessors() * _MOST_THREADS // (across * down))
        pairs = (count + compiler.blocks(count, _TEAM)) * width
    result = form(shape, dtype, layout.row_major(len(shape)), (), 0)
    vector = form((width,), compute, (0,), (), 0)
    return _Plan(
        rows, (count,), (across, down), macros, result, vector, 2 * pairs * compute.itemsize
    )


@functools.cache
def _weight_types(w: np.dtype | None, b: np.dtype | None) -> str:
    return compiler.define(Gain="T" if w is None else w, Bias="T" if b is None else b)


def _macros(w: Value | None, b: Value | None = None) -> str:
    return _weight_types(None if w is None else w.dtype, None if b is None else b.dtype)


def _memory(weight: Value) -> Any:
    return None if weight is None else fusion.buffer(weight, (0,)).memory


def forward(
    x: Value, w: Value, b: Value, epsilon: float, centre: bool, dtype: np.dtype
) -> tuple[Value, Any]:
    """The result as ``dtype``, and the rows' statistics. A pending x is written out on the way."""
    shape, store = x.shape, (0,) if fusion.is_waiting(x) else ()
    source = Source((x,), shape, layout.row_major(len(shape)), shape[-1], store)
    rows, grid, block, macros, result, _, scratch = _plan(
        shape, source.code.lanes, source.code.compute, centre, dtype, False
    )
    y, saved = Buffer(result), cupy.cuda.alloc(scratch)
    arguments = rows, shape[-1], _memory(w), _memory(b), y.memory, saved, epsilon
    macros += _macros(w, b)
    source.launch("layer_norm.cu", "layer_forward", grid, block, *arguments, macros=macros)
    return y, saved


def backward(
    dy: Value, x: Value, w: Value, saved: Any, centre: bool, earlier: Value, weights: bool
) -> tuple[Value, Value, Value]:
    """dx plus ``earlier``, which may be None; then dw and db if ``weights`` asks for them."""
    shape, values = x.shape, (dy, x, 0.0 if earlier is None else earlier)
    source = Source(values, shape, layout.row_major(len(shape)), shape[-1])
    rows, grid, block, macros, result, vector, scratch = _plan(
        shape, source.code.lanes, source.code.compute, centre, x.dtype, True
    )
    dx, dw, db = Buffer(result), None, None
    outputs: tuple[Any, ...] = None, None, None
    if weights:
        dw, db = Buffer(vector), Buffer(vector)
        outputs = dw.memory, db.memory, cupy.cuda.alloc(scratch)
    arguments = rows, shape[-1], _memory(w), saved, dx.memory, *outputs, sums.arrivals()
    macros += _macros(w)
    source.launch("layer_norm.cu", "layer_backward", grid, block, *arguments, macros=macros)
    return dx, dw, db
