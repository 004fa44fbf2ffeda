"""Picking, scattering, sorting and scanning along the middle axis of (before, n, after) arrays.

Ids are int64 device arrays that broadcast to (before, m, after) and lie in ``range(n)``.
"""

import functools
from typing import Any

import numpy as np

from ... import config
from ...base.dtypes import FLOAT32, promote
from ...base.layout import Shape
from ...base.types import Array
from .. import runtime
from ..lowering import fusion
from ..runtime import compiler, cupy

_THREADS = 256
_INT64 = np.dtype(np.int64)


@functools.cache
def _kernel(name: str, stored: np.dtype, lanes: int = 1, given: np.dtype = _INT64) -> Any:
    macros = compiler.define(T=promote(stored, FLOAT32), V=lanes, S=stored, I=given)
    return compiler.get("axis.cu", name, macros)


def _each(kernel: Any, count: int, *args: Any, lanes: int = 1) -> None:
    if count:
        kernel((compiler.blocks(count, _THREADS * lanes),), (_THREADS,), (count, *args))


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def checked(indices: Array, size: int) -> Array:
    """Ids from indices of any type. A bad one is reported at the next host read."""
    indices = fusion.dense(indices)
    ids = cupy.empty(indices.shape, _INT64)
    kernel = _kernel("check", FLOAT32, 1, indices.dtype)
    _each(kernel, ids.size, indices, size, ids, runtime.fault_flag())
    return ids


def _id_arguments(ids: Array, n: int, after: int) -> tuple:
    axes = zip(ids.shape, ids.strides, strict=True)
    strides = [stride // 8 if length > 1 else 0 for length, stride in axes]
    return ids, *strides, n, ids.shape[1], after


def gather(x: Array, ids: Array, view: Shape, shape: Shape) -> Array:
    """``take_along_axis(x.reshape(view), ids, 1).reshape(shape)``."""
    y, lanes = cupy.empty(shape, x.dtype), 16 // x.dtype.itemsize
    lanes = lanes if ids.shape[2] == 1 and view[2] % lanes == 0 else 1
    arguments = fusion.dense(x), y, *_id_arguments(ids, *view[1:])
    _each(_kernel("gather", x.dtype, lanes), y.size, *arguments, lanes=lanes)
    return y


def scatter(values: Array, ids: Array, view: Shape, shape: Shape) -> Array:
    """The adjoint of `gather`: zeros of ``shape`` with the values added. 16 bits add in 32."""
    before, n, after = view
    sums = cupy.zeros(shape, promote(values.dtype, FLOAT32))
    arguments = fusion.dense(values), sums, *_id_arguments(ids, n, after)
    if config.deterministic and ids.shape[1] > 1 and values.size:
        owners = _power_of_two(min(n, 65536 // (before * after)))
        kernel = _kernel("scatter_in_order", values.dtype)
        _each(kernel, before * owners * after, *arguments, owners)
    else:
        _each(_kernel("scatter", values.dtype), values.size, *arguments)
    return fusion.cast(sums, values.dtype)


def last_writers(ids: Array, n: int) -> Array:
    """For each i in ``range(n)``: ``n + j`` for the last j with ``ids.flat[j] == i``, else i."""
    sources = cupy.arange(n, dtype=_INT64)
    _each(_kernel("last_writers", FLOAT32), ids.size, ids, n, sources)
    return sources


def sorting_ids(x: Array, view: Shape) -> Array:
    """A stable ``argsort(x.reshape(view), 1)``."""
    x, ids, width = fusion.dense(x), None, 1
    while ids is None or width < view[1]:
        merged = cupy.empty(view, _INT64)
        _each(_kernel("merge", x.dtype), x.size, x, ids, merged, *view[1:], width)
        ids, width = merged, 2 * width
    return ids


def _tiles(before: int, rows: int, after: int) -> tuple[int, Shape]:
    """The number of blocks, and their shape."""
    across = min(32, _power_of_two(after))
    down = min(_THREADS // across, _power_of_two(rows))
    return before * compiler.blocks(after, across), (across, down)


def extreme_ids(x: Array, view: Shape, sign: float) -> Array:
    """``argmax(sign * x.reshape(view), 1, keepdims=True)``."""
    before, n, after = view
    x, ids, m = fusion.dense(x), None, n
    if x.size == 0:
        return cupy.empty((before, 1, after), _INT64)
    while ids is None or m > 1:  # A few long columns are searched in shares, then their winners.
        blocks, block = _tiles(before, m, after)
        shares = max(min(8 * runtime.multiprocessors() // blocks, m // (16 * block[1])), 1)
        best = cupy.empty((before, shares, after), _INT64)
        _kernel("extreme_ids", x.dtype)((blocks, shares), block, (x, ids, best, n, m, after, sign))
        ids, m = best, shares
    return ids


def running_sums(x: Array, view: Shape) -> Array:
    """``cumsum(x.reshape(view), 1)`` in the shape of x, in at least 32 bits."""
    sums = cupy.empty(x.shape, promote(x.dtype, FLOAT32))
    if x.size:
        blocks, block = _tiles(*view)
        _kernel("running_sums", x.dtype)((blocks,), block, (fusion.dense(x), sums, *view[1:]))
    return sums


def assign(target: Array, index: tuple, values: Array) -> None:
    """``target[index] = values`` for a basic index; None stands for zeros."""
    if target.dtype.itemsize == 2:  # As bits, since CuPy's 16-bit headers take long to compile.
        target, values = target.view(np.uint16), None if values is None else values.view(np.uint16)
    target[index] = 0 if values is None else values
