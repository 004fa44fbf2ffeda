"""Between our recurrent layers' arrays and the ones that cuDNN runs fastest on.

cuDNN gets sequences time-major, and every width padded to a multiple of 8, without which it cannot
use the tensor cores well. A padded unit has zero weights and bias, so its state stays exactly zero.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...base.dtypes import FLOAT32, promote
from ...base.layout import Order
from ...base.types import CupyArray
from .. import runtime
from ..lowering import fusion
from ..runtime import compiler, cupy
from .padding import aligned, write_rows

_TILE = 32
_THREADS = 256


class Network(NamedTuple):
    """A stack of recurrent layers, with its widths before padding."""

    cell: str
    inputs: int
    units: int
    layers: int
    directions: int
    dtype: np.dtype


def pad(out: CupyArray, value: CupyArray, order: Order, parts: int = 1) -> None:
    """Write a 3-D value, if any, with its axes in ``order`` and each of its rows' parts padded."""
    if value is not None:
        width = value.shape[2] // parts
        write_rows(out, value, order, width, aligned(width))


def batch_major(padded: CupyArray, parts: int, width: int) -> CupyArray:
    """Undo `pad` for a time-major sequence, into a new row-major array."""
    steps, batch, _ = padded.shape
    view = padded.reshape(steps, batch, parts, -1)[..., :width].transpose(1, 0, 2, 3)
    return fusion.copy(view, (0, 1, 2, 3)).reshape(batch, steps, parts * width)


@functools.cache
def _mover(name: str, stored: np.dtype, ours: np.dtype) -> Callable:
    macros = compiler.define(T=promote(stored, FLOAT32), V=1, S=stored, W=ours)
    return compiler.get("rnn_weights.cu", name, macros)


def _move(
    name: str, net: Network, space: CupyArray, tables: Sequence[CupyArray], weights: Any
) -> None:
    kernel, padded = _mover(name, net.dtype, weights[0].dtype), aligned(net.units)
    for k, table in enumerate(tables):
        parts, width = (1, net.inputs) if k < net.directions else (net.directions, net.units)
        inputs = max(parts * aligned(width), padded)
        grid = compiler.blocks(padded, _TILE), compiler.blocks(inputs, _TILE), 2 * table.shape[1]
        bias = weights[3 * k + 2]
        sizes = net.units, padded, parts, width, aligned(width), 0 if bias is None else len(bias)
        kernel(grid, (_TILE, 8), (space, table, *weights[3 * k : 3 * k + 3], *sizes))


def pack(
    net: Network, space: CupyArray, tables: Sequence[CupyArray], weights: Sequence[CupyArray]
) -> None:
    """Fill the weight space from w, wr and b (or None) of each layer and direction."""
    _move("pack", net, space, tables, [w if w is None else fusion.dense(w) for w in weights])


def unpack(
    net: Network, space: CupyArray, tables: Sequence[CupyArray], like: Sequence[Any]
) -> list[CupyArray]:
    """The inverse of `pack`, into new arrays of at least 32 bits with the shapes of ``like``."""
    dtype = promote(net.dtype, FLOAT32)
    weights = [w if w is None else cupy.empty(w.shape, dtype) for w in like]
    _move("unpack", net, space, tables, weights)
    return weights


def step_mask(lengths: CupyArray, steps: int) -> CupyArray:
    """(steps, N, 1), with 1 where a step lies within its sample's length and else 0."""
    mask = cupy.empty((steps, lengths.size, 1), FLOAT32)
    if mask.size:
        macros = compiler.define(T=FLOAT32, V=1, L=lengths.dtype)
        arguments = mask, lengths, steps, lengths.size, runtime.fault_flag()
        kernel = compiler.get("step_mask.cu", "step_mask", macros)
        kernel((compiler.blocks(mask.size, _THREADS),), (_THREADS,), arguments)
    return mask
