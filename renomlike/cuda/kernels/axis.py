"""Scattering along the middle axis of (before, n, after) arrays.

Ids are int64 device arrays that broadcast to (before, m, after) and lie in ``range(n)``.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ... import config
from ...base.dtypes import FLOAT32, WHOLE_IN_FLOAT64, promote
from ...base.layout import Shape
from ...base.types import Array
from .. import runtime
from ..lowering import assembly, fusion, whole
from ..runtime import compiler, cupy
from ..types import Value

_THREADS = 256


@functools.cache
def _kernel(name: str, stored: np.dtype) -> Callable:
    macros = compiler.define(T=promote(stored, FLOAT32), V=1, S=stored)
    return compiler.get("axis.cu", name, macros)


def _each(kernel: Any, count: int, *args: object) -> None:
    if count:
        kernel((compiler.blocks(count, _THREADS),), (_THREADS,), (count, *args))


def report_rounding(integers: Value) -> None:
    """Have the next host read warn if float64 may have rounded any of these."""
    given, most = fusion.dense(integers, fusion.natural_order(integers)), float(WHOLE_IN_FLOAT64)
    _each(_kernel("check_exact", FLOAT32), given.size, given, most, runtime.fault_flag())


def scatter(values: Value, ids: Array, view: Shape, shape: Shape) -> Array:
    """`assembly.scatter`, in a fixed order if the configuration asks for that."""
    if not (config.deterministic and ids.shape[1] > 1 and values.size):
        return assembly.scatter(values, ids, view, shape)
    (before, n, after), ids = view, whole.checked(ids, view[1], False).array
    sums = cupy.zeros(shape, promote(values.dtype, FLOAT32))
    steps = [s // 8 if length > 1 else 0 for length, s in zip(ids.shape, ids.strides, strict=True)]
    owners = compiler.ceil_power(min(n, 65536 // (before * after)))
    arguments = fusion.dense(values), sums, ids, *steps, n, ids.shape[1], after, owners
    _each(_kernel("scatter_in_order", values.dtype), before * owners * after, *arguments)
    return fusion.cast(sums, values.dtype)


def extreme_ids(x: Array, view: Shape, sign: float) -> Array:
    """``argmax(sign * x.reshape(view), 1, keepdims=True)``."""
    return fusion.force(fusion.position_of_extreme(fusion.reshape(x, view), (1,), sign))
