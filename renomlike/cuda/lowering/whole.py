"""Arithmetic on integers and truth values as pending expressions, with NumPy's types."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...base.dtypes import FLOAT32, is_float
from ...base.layout import Shape, row_major
from ...expr.graph import Check
from ...expr.trace import Formula, symbols
from .. import runtime
from ..types import Value
from . import fusion
from .pending import Buffer, Pending, form

BOOL, INT32, INT64 = map(np.dtype, (bool, np.int32, np.int64))
INTEGERS = INT32, INT64
CASTS = *INTEGERS, FLOAT32

_READABLE = frozenset(map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4".split()))
_DIGIT = 1 << 22  # Numbers reach a kernel as floats, which hold three of these exactly.
_LOGIC = "bitwise_and bitwise_or bitwise_xor invert".split()
_TESTS = "equal not_equal less less_equal greater greater_equal logical_and logical_or logical_not"


def _borrows(a: Any, b: Any) -> Any:
    """Whether C's quotient, which is rounded towards 0, lies above NumPy's."""
    rest = np.fmod(a, b)
    return (rest != 0) & ((rest < 0) != (b < 0))


def _ufuncs(names: Sequence[str]) -> dict[Any, Callable]:
    return {getattr(np, name): getattr(np, name) for name in names}


# By the kind of the result.
_FORMULAS: dict[str, dict[Any, Callable]] = {
    "b": _ufuncs([*_LOGIC, *_TESTS.split()]),
    "i": _ufuncs(
        [*_LOGIC, *"add subtract multiply negative absolute minimum maximum square".split()]
    )
    | {
        np.floor_divide: lambda a, b: a / b - _borrows(a, b),
        np.remainder: lambda a, b: np.fmod(a, b) + b * _borrows(a, b),
        np.left_shift: lambda a, b: a.call("left_shift", b),
        np.right_shift: lambda a, b: a.call("right_shift", b),
        np.where: np.where,
        np.clip: np.clip,
    },
}


@functools.cache
def _formula(function: Callable, count: int, dtype: np.dtype) -> Formula:
    result = _FORMULAS[dtype.kind][function](*symbols(count))
    return Formula(result.rounded(dtype) if dtype == INT32 else result, range(count))


def _digits(high: Any, middle: Any, low: Any) -> Any:
    return (high * _DIGIT + middle) * _DIGIT + low


def _number(n: int) -> Any:
    if abs(n) < _DIGIT:
        return Pending(fusion.COPY, (float(n),), (), INT64)
    digits = n // _DIGIT**2, n // _DIGIT % _DIGIT, n % _DIGIT
    return Pending(_digits, tuple(map(float, digits)), (), INT64)


def result_type(function: Callable, inputs: Sequence[Any]) -> np.dtype | None:
    """That of a NumPy call on arrays and Python's ints; None unless `apply` can make the call."""
    if not any(function in each for each in _FORMULAS.values()):
        return None
    samples = []
    for x in inputs:
        if getattr(x, "dtype", None) in _READABLE:
            samples.append(np.ones((), x.dtype))
        elif type(x) in (int, bool) and abs(x) < 2**63:
            samples.append(x)
        else:
            return None
    with np.errstate(divide="ignore"), contextlib.suppress(OverflowError, TypeError):
        dtype = function(*samples).dtype
        if dtype in (BOOL, *INTEGERS) and function in _FORMULAS[dtype.kind]:
            return dtype
    return None


def apply(function: Callable, operands: Sequence[Any], dtype: np.dtype) -> Any:
    """An elementwise function of device values, which must never change, and numbers."""
    operands = [x if runtime.on_device(x) else _number(int(x)) for x in operands]
    shape = np.broadcast_shapes(*[x.shape for x in operands])
    return fusion.defer(_formula(function, len(operands), dtype), operands, shape, dtype)


def _clipped(x: Any) -> Any:
    """Cast directly, NaN would become the valid id 0."""
    return np.clip(x, -(2**31), 2**31 - 1)


def _wrapped(x: Any) -> Any:
    return x.rounded(INT32)


def cast(value: Value, dtype: np.dtype) -> Any:
    """Real numbers in one of the `CASTS`."""
    if dtype == FLOAT32:
        return fusion.cast(value, dtype)
    op = fusion.COPY if dtype == INT64 else _clipped if is_float(value.dtype) else _wrapped
    return fusion.defer(op, (value,), value.shape, dtype)


_check = functools.lru_cache(maxsize=4096)(Check)


def _stored(ids: Pending) -> Buffer:
    result = Buffer(form(ids.shape, INT64, row_major(ids.ndim), (), 0))
    fusion.write(result, ids)
    return result


def checked(indices: Value, size: int, wraps: bool, at_once: bool = True) -> Any:
    """Ids in ``range(size)``. A bad one is reported at the first host read after it is computed."""
    ids = Pending(_check(size, wraps), (indices, runtime.fault_flag()), indices.shape, INT64)
    return _stored(ids) if at_once else ids


def _flat(high: Any, length: Any, low: Any) -> Any:
    return high * length + low


def raveled(each: Sequence[Value], lengths: Sequence[int], shape: Shape) -> Any:
    """``np.ravel_multi_index`` of checked ids. Stored ones take more memory than the result."""
    flat = each[0]
    for ids, length in zip(each[1:], lengths[1:], strict=True):
        flat = Pending(_flat, (flat, _number(length), ids), shape, INT64)
    return _stored(flat) if runtime.local.watch is None else flat
