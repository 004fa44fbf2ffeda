"""Comparisons that stay on the GPU.

A comparison of Nodes normally gives a boolean host array, which waits for the device. A recorded
backward pass and a captured step must not wait, so there it gives a `Mask`.
"""

import functools
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, Self

import numpy as np

from ...base import trees
from ...base.dtypes import FLOAT16
from ...base.layout import Shape
from ...base.types import Array, Axes
from ...core import Node, dispatch, modes
from ...core.interception import interceptable
from ...core.members import by_ufuncs
from ...core.record import NO_RECORD, Record
from ...cuda import GPUValue, runtime
from ...cuda.gpuvalue import plain_type
from ...expr.graph import SHORT
from ..operands import inexact, is_whole, operand, plain_result_types
from ..pointwise import Pointwise
from . import pinned

_TESTS = "greater greater_equal less less_equal equal not_equal isnan isinf isfinite signbit"
_LOGIC = np.logical_and, np.logical_or, np.logical_xor, np.logical_not, *pinned.BITWISE
_COUNTS: tuple[Callable, ...] = np.sum, np.cumsum
_OF_INTEGERS = np.left_shift, np.right_shift, np.gcd, np.lcm
# NumPy's keep the type of integers, where ours go through floats.
_KEEP_TYPES = {np.nan_to_num, np.nanmax, np.nanmin, np.round, np.around, np.pad}
_KEEP_TYPES |= {np.polyadd, np.polysub}
_KEEP_TYPES |= {np.quantile, np.percentile, np.nanquantile, np.nanpercentile}


def are_booleans(values: object) -> bool:
    leaves = trees.leaves(values)
    return bool(leaves) and all(type(value) is bool or is_mask(value) for value in leaves)


@functools.lru_cache(maxsize=1024)
def _signalling(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """A placeholder whose NaN makes NumPy warn, where the usual one would quietly count as true."""
    bits = np.array([np.inf], dtype).view(f"u{dtype.itemsize}") + 1
    return np.broadcast_to(bits.view(dtype).reshape(()), shape)


def _rebinding(ufunc: np.ufunc) -> Any:
    """An operator such as ``&=``, for a value that is read-only."""

    def operator(old: Any, other: Any) -> Any:
        new = ufunc(old, other)
        if runtime.local.watch is not None:
            runtime.local.watch.rebinds(old)
        return new

    return operator


@by_ufuncs
class Mask(Pointwise):
    """Truth values on the device, as 0 and 1 of a float type. They never take a gradient.

    What NumPy would keep boolean stays a `Mask`, or as an index it would pick rows 0 and 1.
    """

    _constant = allows_complex = True
    _most, _plain_type = 1, bool  # See `operands.stand_in`.

    @classmethod
    def _blank(cls, memory: np.ndarray, record: Record = NO_RECORD) -> Self:
        return super()._blank(_signalling(memory.shape, memory.dtype), record)

    @staticmethod
    def forward(xp: ModuleType, *inputs: Any, test: np.ufunc) -> Any:
        return test(*inputs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method == "__call__" and not kwargs:
            if _needs_integers(ufunc, inputs):
                return ufunc(*map(as_integers, inputs))
            if ufunc in _LOGIC:
                return truth(ufunc, *inputs)
        elif method == "__call__" and isinstance(out := kwargs.get("out", [None])[0], GPUValue):
            if len(kwargs) > 1:
                raise TypeError(
                    f"np.{ufunc.__name__}: a comparison on the GPU takes out= but not "
                    f"{sorted(kwargs.keys() - {'out'})} with it; use np.where and astype"
                )
            if out._read_only:  # As for its other operators.
                return _rebinding(ufunc)(*inputs)
            out[...] = ufunc(*inputs)
            return out
        results = super().__array_ufunc__(ufunc, method, *inputs, **kwargs)
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return retyped(function, inputs, kwargs, results)

    def __array_function__(
        self, function: Callable, types: Iterable[type], args: tuple, kwargs: dict[str, Any]
    ) -> Any:
        if function in _COUNTS and (dtype := np.dtype(kwargs.get("dtype"))).kind in "iu":
            counts = function(*args, **kwargs | {"dtype": None})
            return counts if dtype in (np.int32, np.int64) else counts.astype(dtype)
        results = super().__array_function__(function, types, args, kwargs)
        # In a captured step every Node's results are retyped.
        return retyped(function, args, kwargs, results) if runtime.local.watch is None else results

    __iand__, __ior__, __ixor__ = map(_rebinding, pinned.BITWISE[:3])
    __pow__: Any = GPUValue.__pow__


def as_integers(x: Any) -> Any:
    """A stand-in as a GPUValue of the plain step's type. Other values pass through."""
    return x.get_gpu().astype(plain_type(x)) if isinstance(x, Node) else x


def _is_narrow(dtype: np.dtype) -> bool:
    """Whether it is a type of integers that wrap round where a stand-in's would not."""
    return dtype.kind in "iu" and dtype != np.int64


def _needs_integers(ufunc: np.ufunc, inputs: tuple) -> bool:
    """Whether floats cannot stand in for the integers of this call in a captured step."""
    if runtime.local.watch is None or ufunc.signature or not all(map(is_whole, inputs)):
        return False
    return ufunc in _OF_INTEGERS or any(map(_is_narrow, plain_result_types(ufunc, inputs, {})))


def retyped(function: Callable, args: tuple, kwargs: dict[str, Any], results: Any) -> Any:
    """The results of a NumPy call, with the truth values and the integers that NumPy would give.

    Ours are floats. Truth values become Masks, and integers that can wrap round GPUValues.
    A call on GPUValues alone gives GPUValues for both.
    """
    given, found = (trees.leaves(each, Node | GPUValue) for each in ((args, kwargs), results))
    as_nodes = any(isinstance(x, Node) for x in given)
    found = [x for x in found if not (as_nodes and isinstance(x, Mask))]
    if runtime.local.watch is None:  # Only a captured step knows which results hold whole numbers.
        may_be_whole = all(map(is_whole, given))
    else:
        may_be_whole = any(map(is_whole, given if function in _KEEP_TYPES else found))
        may_be_whole |= isinstance(function, np.ufunc) and all(map(is_whole, given))
    if not (found and may_be_whole and (dtypes := plain_result_types(function, args, kwargs))):
        return results
    pairs = zip(trees.leaves(results), dtypes, strict=True)
    return trees.unflatten(results, [_typed(*pair, as_nodes) for pair in pairs])


def _typed(x: Any, dtype: np.dtype, as_node: bool) -> Any:
    if dtype.kind == "f" and isinstance(x, Node) and runtime.local.watch is not None:
        x = x * 1.0 if is_whole(x) else x  # As for uint64 beside int64.
        is_half = dtype == FLOAT16 and x.dtype != FLOAT16  # As np.exp(mask) is.
        return x.astype(dtype) if is_half else x
    if dtype.kind not in "biu" or not isinstance(x, Node | GPUValue):
        return x
    if isinstance(x, Node):
        if dtype.kind == "b":
            mask = truth(np.not_equal, x, 0)
            return mask if as_node else as_integers(mask)
        if runtime.local.watch is None or (as_node and is_whole(x) and dtype == np.int64):
            return x
        x = x.get_gpu().astype(np.int64)  # Unlike floats, integers wrap round when they are cast.
    return x if x.dtype == dtype else x.astype(dtype)


def is_mask(value: object) -> bool:
    """Whether it is an array of truth values, on either device."""
    return isinstance(value, Mask) or getattr(value, "dtype", None) == np.bool_


@interceptable
def truth(test: np.ufunc, *inputs: Any) -> Any:
    """``test(*inputs)`` without waiting: a `Mask` on the GPU, else a boolean array."""
    if not (runtime.active and any(isinstance(value, Node) for value in inputs)):
        return test(*[dispatch.to_value(to_bool(value)) for value in inputs])
    with modes.using(recording=False, interceptors=()):
        return Mask(*inputs, test=test)


def to_bool(value: object) -> Any:
    """A `Mask` as a boolean host array. Anything else passes through."""
    return value._host_value() != 0 if isinstance(value, Mask) else value


def _compare(test: np.ufunc, *inputs: Any) -> Any:
    may_wait = not modes.current.in_backward and runtime.local.watch is None
    return pinned.compare(test, inputs) if may_wait else truth(test, *inputs)


def _count(a: Node, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return np.sum(a != 0, axis, keepdims=keepdims)


def _any(a: Node, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return _count(a, axis, keepdims=keepdims) > 0


def _all(a: Node, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return ~_any(a == 0, axis, keepdims=keepdims)


def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Array:
    a, b = operand(a), inexact(b)
    close = ((abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b)) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


def _isin(element: Any, test_elements: Any, *, invert: bool = False) -> Array:
    values, table = operand(element)[..., None], operand(test_elements).reshape(-1)
    if table.size > SHORT:  # Only the one in whose place a value would be sorted can equal it.
        table = np.sort(table)
        places = np.searchsorted(table[:-1], values)
        table = operand(np.take_along_axis(table, places.ravel(), 0)).reshape(values.shape)
    found = _any(values == table, -1)
    return ~found if invert else found


def _if_captured(version: Callable) -> Callable:
    @functools.wraps(version)
    def call(*args: object, **kwargs: object) -> Any:
        return NotImplemented if runtime.local.watch is None else version(*args, **kwargs)

    return call


for _plain, _ours in (
    (np.any, _any),
    (np.all, _all),
    (np.isclose, _isclose),
    (np.isin, _isin),
    (np.count_nonzero, _count),
):
    dispatch.ON_DEVICE[_plain] = _if_captured(_ours)
for _test in *map(vars(np).__getitem__, _TESTS.split()), *_LOGIC:
    dispatch.ON_DEVICE[_test] = functools.partial(_compare, _test)
