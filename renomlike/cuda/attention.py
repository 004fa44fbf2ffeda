"""Our own fused attention, for float32 and for what cuDNN refuses.

Arrays are (N, heads, steps, depth) views with any aligned strides and a contiguous last axis.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import config
from . import kernels, runtime
from .runtime import Array, cupy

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


def checked_lengths(given: Array, most: int) -> Array:
    """Device lengths as int32. One that is out of range raises at the next host read."""
    lengths = cupy.empty(given.shape, np.int32)
    if given.size:
        macros = kernels.define(T="double", V=1, STORED=given.dtype)
        kernels.get("attention_lengths.cu", "check_lengths", macros)(
            (kernels.blocks(given.size, _THREADS),),
            (_THREADS,),
            (given, lengths, given.size, most, runtime.fault_flag()),
        )
    return lengths


@runtime.per_device
def _has_tf32() -> bool:
    return int(cupy.cuda.Device().compute_capability) >= 80


def accepts(q: Array, k: Array, v: Array) -> bool:
    """Whether the kernels can take these arrays."""
    depth, value_depth = q.shape[3], v.shape[3]
    return (
        config.fusion
        and q.itemsize <= 4
        and depth % 4 == value_depth % 4 == 0
        and max(depth, value_depth) <= _DEEPEST
        and min(q.size, k.size, v.size) > 0
        and _has_tf32()
    )


@functools.cache
def _kernel(name: str, dtype: np.dtype, depth: int, tf32: bool | None) -> Any:
    exact = int(dtype.itemsize == 4 and not tf32)
    width = kernels.blocks(depth, 32) * 32
    macros = kernels.define(T="float", V=4, STORED=dtype, WIDTH=width, EXACT=exact)
    return kernels.get("attention.cu", name, macros)


def _launch(
    name: str, rows: int, arrays: Sequence[Array], sums: Sequence[Array], how: Weighting
) -> None:
    q, _, v = arrays[:3]
    samples, heads, queries, depth = q.shape
    keys, value_depth = v.shape[2:]
    size, mask = q.itemsize, how.mask
    args: list[Any] = []
    for array in arrays:
        sample, head, step, _ = array.strides
        args += array, sample // size, head // size, step // size
    args += *sums, heads, queries, keys, depth, value_depth
    args += how.scale, int(how.causal), how.lengths, mask
    if mask is None:
        args += 0, 0, 0, 0
    else:
        args += (0 if n == 1 else step for n, step in zip(mask.shape, mask.strides, strict=True))
    kernel = _kernel(name, q.dtype, max(depth, value_depth), config.tf32)
    kernel((samples * heads * kernels.blocks(rows, _ROWS),), (_THREADS,), tuple(args))


def forward(qkv: Sequence[Array], y: Array, log_sums: Array, how: Weighting) -> None:
    """Fill ``y``, and ``log_sums`` with the log-sum-exp of each query's scores."""
    _launch("forward", y.shape[2], (*qkv, y), (log_sums,), how)


def backward(
    qkv: Sequence[Array], y: Array, log_sums: Array, dy: Array, out: Sequence[Array], how: Weighting
) -> None:
    """Fill ``out`` with the gradients of q, k and v."""
    dq, dk, dv = out
    sums = log_sums, cupy.empty(log_sums.shape, np.float32)
    _launch("backward_queries", dq.shape[2], (*qkv, y, dy, dq), sums, how)
    _launch("backward_keys", dk.shape[2], (*qkv, dy, dk, dv), sums, how)
