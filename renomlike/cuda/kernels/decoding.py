"""The small kernels round attention in a language model: positions, the cache and sampling."""

import functools
from collections.abc import Callable

import numpy as np

from ...base.dtypes import FLOAT32, promote
from ...base.types import CupyArray
from .. import runtime
from ..lowering import fusion
from ..lowering.pending import Buffer, form
from ..runtime import compiler, cupy
from ..types import Value
from . import sums
from .attention import STEPS_FIRST, steps_of, struct

_TURNING_THREADS = 256
_APPENDING = (128, 2, 2)  # Threads along a head's depth, rows, and k and v.
_SAMPLING_THREADS = 1024


@functools.cache
def _kernel(file: str, name: str, stored: np.dtype, ids: np.dtype = FLOAT32) -> Callable:
    macros = compiler.define(T=promote(stored, FLOAT32), V=1, STORED=stored, ID=ids)
    return compiler.get(file, name, macros)


@runtime.per_device
def _tables() -> dict[tuple[tuple[float, ...], np.dtype], CupyArray]:
    return {}


def rotate(
    x: Value,
    positions: CupyArray,
    frequencies: tuple[float, ...],
    interleaved: bool,
    packed: tuple[int, int] | None,
    direction: float,
) -> Buffer:
    """`rotary` of x in any layout, by dense positions (1 or N, T). `Turn` explains the rest."""
    if packed is None:
        array, y = fusion.force(x), Buffer(form(x.shape, x.dtype, STEPS_FIRST, (), 0))
        (samples, heads, steps, depth), turned = x.shape, x.shape[1]
        source, strides = array.data, steps_of(array)
    else:
        dense = fusion.buffer(x, (0, 1, 2))
        (samples, steps, row), (turned, heads) = x.shape, packed
        source, depth, y = dense.memory, row // heads, Buffer(dense.form)
        strides = [steps * row, depth, row, 1]
    if x.size:
        tables, key = _tables(), (frequencies, promote(x.dtype, FLOAT32))
        if (table := tables.get(key)) is None:
            table = tables[key] = runtime.lasting(lambda: runtime.upload(np.array(*key)))
        apart = steps if positions.shape[0] > 1 else 0
        sizes = struct(*strides, apart, heads, turned, steps, depth, len(frequencies), interleaved)
        across = 32 if depth <= 64 else 64
        down = _TURNING_THREADS // across
        shares = compiler.blocks(heads, down) if samples * steps < runtime.multiprocessors() else 1
        _kernel("rotary.cu", "rotate", x.dtype, positions.dtype)(
            (samples * steps, shares),
            (across, down),
            (source, positions, table, y.memory, sizes, direction),
        )
    return y


def append(
    k: CupyArray, v: CupyArray, keys: CupyArray, values: CupyArray, lengths: CupyArray
) -> None:
    """Write k and v into a cache after its length, and advance that.

    If they do not fit, the next host read raises.
    """
    samples, heads, steps, _ = k.shape
    if rows := samples * heads * steps:
        sources = *steps_of(k), k.shape[3], *steps_of(v), v.shape[3]
        sizes = struct(*sources, samples, heads, steps, keys.shape[2])
        _kernel("kv_cache.cu", "append", keys.dtype)(
            (compiler.blocks(rows, _APPENDING[1]),),
            _APPENDING,
            (k, v, keys, values, lengths, sizes, sums.arrivals(), runtime.fault_flag()),
        )


def sample(
    logits: CupyArray,
    uniform: CupyArray,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
) -> CupyArray:
    """One int64 class for each row of the logits, picked by that row's float32 from 0 to 1."""
    chosen = cupy.empty(logits.shape[:-1], np.int64)
    if chosen.size:
        draws, cuts = (
            fusion.dense(fusion.cast(uniform, FLOAT32)),
            (temperature, top_k, top_p, min_p),
        )
        _kernel("sample.cu", "sample", logits.dtype)(
            (chosen.size,),
            (_SAMPLING_THREADS,),
            (fusion.dense(logits), draws, chosen, logits.shape[-1], *cuts),
        )
    return chosen
