"""Scattering and scanning along the middle axis of (before, n, after) arrays.

Ids are int64 device arrays that broadcast to (before, m, after) and lie in ``range(n)``.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ... import config
from ...base.dtypes import FLOAT32, WHOLE_IN_FLOAT64, promote
from ...base.layout import Shape
from ...base.types import Array, CupyArray
from .. import runtime
from ..lowering import assembly, fusion
from ..runtime import compiler, cupy
from ..types import Value

_THREADS = 256
_BUSY_THREADS = 1 << 18
_LONGEST_ROW = 1 << 16
_INT64 = np.dtype(np.int64)


@functools.cache
def _kernel(name: str, stored: np.dtype, given: np.dtype = _INT64, more: str = "") -> Callable:
    macros = compiler.define(T=promote(stored, FLOAT32), V=1, S=stored, I=given)
    return compiler.get("axis.cu", name, macros + more)


def _each(kernel: Any, count: int, *args: object) -> None:
    if count:
        kernel((compiler.blocks(count, _THREADS),), (_THREADS,), (count, *args))


def checked(indices: Array, size: int, wraps: bool = True) -> Array:
    """Ids from indices of any type. A bad one is reported at the next host read."""
    indices = fusion.dense(indices)
    ids = cupy.empty(indices.shape, _INT64)
    kernel = _kernel("check", FLOAT32, indices.dtype)
    _each(kernel, ids.size, indices, size, int(wraps), ids, runtime.fault_flag())
    return ids


def report_rounding(integers: Value) -> None:
    """Have the next host read warn if float64 may have rounded any of these."""
    given, most = fusion.dense(integers, fusion.natural_order(integers)), float(WHOLE_IN_FLOAT64)
    _each(_kernel("check_exact", FLOAT32), given.size, given, most, runtime.fault_flag())


def scatter(values: Value, ids: Array, view: Shape, shape: Shape) -> Array:
    """`assembly.scatter`, in a fixed order if the configuration asks for that."""
    if not (config.deterministic and ids.shape[1] > 1 and values.size):
        return assembly.scatter(values, ids, view, shape)
    (before, n, after), ids = view, checked(ids, view[1], wraps=False)
    sums = cupy.zeros(shape, promote(values.dtype, FLOAT32))
    steps = [s // 8 if length > 1 else 0 for length, s in zip(ids.shape, ids.strides, strict=True)]
    owners = compiler.ceil_power(min(n, 65536 // (before * after)))
    arguments = fusion.dense(values), sums, ids, *steps, n, ids.shape[1], after, owners
    _each(_kernel("scatter_in_order", values.dtype), before * owners * after, *arguments)
    return fusion.cast(sums, values.dtype)


def last_writers(ids: Array, n: int) -> Array:
    """For each i in ``range(n)``: ``n + j`` for the last j with ``ids.flat[j] == i``, else i."""
    sources = cupy.arange(n, dtype=_INT64)
    _each(_kernel("last_writers", FLOAT32), ids.size, ids, n, sources)
    return sources


def extreme_ids(x: Array, view: Shape, sign: float) -> Array:
    """``argmax(sign * x.reshape(view), 1, keepdims=True)``."""
    return fusion.force(fusion.position_of_extreme(fusion.reshape(x, view), (1,), sign))


def running_sums(x: Array, view: Shape, largest: bool = False) -> Array:
    """``cumsum(x.reshape(view), 1)`` in the shape of x, in at least 32 bits; or running maxima."""
    sums, (before, n, after) = cupy.empty(x.shape, promote(x.dtype, FLOAT32)), view
    if not x.size:
        return sums
    x = fusion.force(fusion.reshape(x, view))
    across = min(32, compiler.ceil_power(after))
    members = min(32 // across, compiler.ceil_power(compiler.blocks(n, 4)))
    threads = before * compiler.blocks(after, across) * across * members
    # With too few lines to fill the device, each is cut into stretches whose totals come first.
    wanted = _BUSY_THREADS // threads if 4 * threads < _BUSY_THREADS else 1
    length = min(max(compiler.blocks(n, max(wanted, 1)), 32 * members), n)
    stretches, earlier = compiler.blocks(n, length), None
    steps = [stride // x.itemsize for stride in x.strides]
    kernel = _kernel("running_sums", x.dtype, more="#define LARGEST\n" * largest)
    launch = functools.partial(_each, kernel, threads * stretches, x)
    sizes = *steps, n, after, length, across, members
    if stretches > 1:
        totals = cupy.empty((before, stretches, after), sums.dtype)
        launch(*sizes, None, None, totals)
        earlier = running_sums(totals, totals.shape, largest)
    launch(*sizes, earlier, sums, None)
    return sums


def has_short_rows(shape: Shape) -> bool:
    """Whether `running_products`, which gives a row to one warp, keeps the device busy."""
    return shape[-1] <= _LONGEST_ROW or 32 * math.prod(shape[:-1]) >= _BUSY_THREADS // 8


def running_products(x: Value, *y_and_dy: Value) -> CupyArray:
    """``cumprod(x, -1)`` in float64; or, given that and its gradient, the gradient of x."""
    out, n = cupy.empty(x.shape, x.dtype), x.shape[-1]
    members = min(32, compiler.ceil_power(compiler.blocks(n, 2)))
    given = [*map(fusion.dense, y_and_dy)] or (None, None)
    kernel = _kernel("running_products", x.dtype)
    _each(kernel, x.size // n * members, fusion.dense(x), *given, out, n, members)
    return out
