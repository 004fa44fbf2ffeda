"""Running ops on the integers of a captured step, and keeping them exact.

The plain step has them in host arrays. Here those that come from comparisons, and GPUValues that
are given to a function of NumPy's, are `stand_in` Nodes, which hold floats. Each knows how large
its numbers can be, so the usual small ones keep their type and fuse as they are.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...base import trees
from ...base.dtypes import FLOAT32, FLOAT64, WHOLE_IN_FLOAT64, holding, is_float, real_of
from ...core import Node, Op, dispatch
from ...core.inputs import common_dtype, gather_lists
from ...core.interception import Interceptor, Run
from ...core.node import as_constant
from ...cuda import GPUValue, arrays, gpuvalue, runtime
from ...cuda.gpuvalue import plain_type
from ...cuda.kernels.axis import report_rounding
from ...ops.array import gather, index, shape
from ...ops.linalg.matmul import Product
from ...ops.math import arithmetic, convolve, elementwise, extremes, reduce, rounding, running
from ...ops.math.masks import are_booleans, as_integers, retyped, truth
from ...ops.math.pinned import BITWISE
from ...ops.operands import is_stand_in, is_whole, largest, operand, stand_in
from . import raveling

# NumPy does these by the methods that a GPUValue has.
_BY_METHODS = frozenset(
    {np.sum, np.mean, np.max, np.min, np.amax, np.amin, np.any, np.all, np.moveaxis, np.rollaxis}
    | {np.split, np.array_split, np.hsplit, np.vsplit, np.dsplit, np.unstack}
)
_WRAP_ON_THE_WAY, _DROP_ZEROS = (np.trapezoid, np.unwrap), (np.polymul, np.polydiv)
_DIVISIONS = np.floor_divide, np.remainder, np.fmod
_OVERFLOWS = 64  # As an exponent.
_FEW = 4096  # Elements, for which 64 bits take no longer.
_PICKS = (
    *(shape.Rearranging, extremes.Extreme, extremes.Sort, elementwise.Choice, elementwise.Absolute),
    *(arithmetic.Negative, arithmetic.Positive, rounding.Steps, rounding.Remainder),
    running.RunningMax,
)
# A bound on an op's result, from the size of its largest input and the bounds on all of them. The
# first entry that fits counts. Other ops give no integers.
_GROWTH: dict[Any, Any] = {
    (arithmetic.Add, arithmetic.Subtract, index.AddSlices): lambda n, *each: sum(each),
    arithmetic.Multiply: lambda n, a, b: a * b,
    arithmetic.Where: lambda n, condition, a, b: max(a, b),
    elementwise.Clip: lambda n, a, *ends: max(a, *[x if x < math.inf else 1 for x in ends]),
    elementwise.square: lambda n, a: a**2,
    elementwise.Cube: lambda n, a: a**3,
    elementwise.Power: lambda n, a, p: a ** min(p, _OVERFLOWS) if p < math.inf else p,
    (reduce.Sum, running.Cumsum, gather.Scatter): lambda n, a: n * a,
    (running.Prod, running.Cumprod): lambda n, a: a ** min(n, _OVERFLOWS),
    (Product, convolve.Slide): lambda n, a, b, bias=0: n * a * b + bias,
    _PICKS: lambda n, *each: max(each),
}


def _bound(op: type, inputs: Sequence[Any], options: dict[str, Any]) -> float:
    """The most that a result's numbers can be in size; infinity if they are not integers."""
    if op is shape.Cast or options.get("factor", 1) != 1:  # With a factor, a sum is a mean.
        return math.inf
    bounds = [largest(x) for x in inputs if x is not None]
    for kinds, growth in _GROWTH.items():
        if issubclass(op, kinds):
            return growth(max(1, *map(np.size, inputs)), *bounds)
    return math.inf


def _scales_counts(op: type, inputs: Sequence[Any]) -> bool:
    """As in ``np.ceil(0.15 * count)``, where float32 could change a whole number."""
    is_few = op in (arithmetic.Multiply, arithmetic.Divide) and max(map(np.size, inputs)) <= _FEW
    return is_few and any(isinstance(x, Node) and 1 < largest(x) < math.inf for x in inputs)


def _mixes_signs(inputs: Sequence[Any]) -> bool:
    """Whether uint64 meets int64, which gives floats. The condition of `where` does not count."""
    return {np.uint64, np.int64} <= {plain_type(x).type for x in inputs[-2:] if hasattr(x, "dtype")}


def _checked(x: Any) -> Any:
    if is_stand_in(x) and WHOLE_IN_FLOAT64 < x._most < math.inf:
        report_rounding(x._device_value())
        x._most = WHOLE_IN_FLOAT64
    return x


def _exact(x: Any, dtype: np.dtype) -> Any:
    return x if x is None or arrays.is_number(x) else _checked(stand_in(x, dtype))


def _narrowed(x: Any, dtype: np.dtype) -> Any:
    """A stand-in in the type that a plain array gets. A kernel that read it would be in float64."""
    if not (is_stand_in(x) and real_of(x.dtype) == FLOAT64 != real_of(dtype)):
        return x
    return as_constant(arrays.convert("capture", x.get_gpu(), real_of(dtype), True))


class Integers(Interceptor):
    """Runs ops on stand-ins in a type that holds their results. It must be the innermost."""

    def forward(self, op: type, inputs: tuple, options: dict[str, Any], run: Run) -> Any:
        if not (issubclass(op, Op) and any(map(is_stand_in, trees.leaves(inputs, Node)))):
            return run()
        inputs = gather_lists(inputs)
        if others := tuple(x for x in inputs if isinstance(x, Node) and not is_stand_in(x)):
            dtype = op._dtype_for(others, True)
            return op._apply(tuple(_narrowed(x, dtype) for x in inputs), options)
        most, gives_floats = _bound(op, inputs, options), _mixes_signs(inputs)
        dtype = holding(most, common_dtype(inputs))
        if most == math.inf:
            dtype = FLOAT64 if _scales_counts(op, inputs) else dtype
            inputs = tuple(stand_in(x, dtype) if isinstance(x, Node) else x for x in inputs)
        else:
            if issubclass(op, Product) and most > 2**8:  # Tensor cores would round.
                dtype = FLOAT64
            inputs = tuple(_exact(x, dtype) for x in inputs)
            most = _bound(op, inputs, options)
        result = op._apply(inputs, options)
        most = math.inf if gives_floats else most
        if most < math.inf and options.get("rule") in _DIVISIONS and type(inputs[1]) is not int:
            result = arithmetic.Where._apply((inputs[1], result, 0), {})  # As for whole numbers.
        for node in trees.leaves(result, Node):
            node._most = most
            _checked(node)
        return result

    def call(self, function: Callable, args: tuple, kwargs: dict[str, object], run: Run) -> Any:
        if function is truth and args[0] in BITWISE:
            test, *inputs = args
            if not are_booleans(inputs) and all(map(is_whole, inputs)):
                return operand(test(*map(as_integers, inputs)))
        return run()


def _as_node(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind not in "biu":
        return value
    node = stand_in(value, value.dtype if is_float(value.dtype) else FLOAT32)
    return node != 0 if value.dtype == bool else node


def _on_stand_ins(function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    """A function of GPUValues, by way of its version for Nodes."""
    if function in raveling.VERSIONS:
        return raveling.VERSIONS[function](*args, **kwargs)
    is_known = function in dispatch.DIFFERENTIABLE or function in dispatch.ON_DEVICE
    is_known = is_known or isinstance(getattr(function, "__self__", function), np.ufunc)
    if (function in _BY_METHODS and "where" not in kwargs) or not is_known:
        return NotImplemented
    first = trees.map_leaves(_as_node, args[:1], np.ndarray)  # It may be a table to pick from.
    given, named = trees.map_leaves(_as_node, ((*first, *args[1:]), kwargs), GPUValue)
    return _retyped(function, args, kwargs, function(*given, **named))


def _retyped(function: Callable, args: tuple, kwargs: dict[str, Any], results: Any) -> Any:
    """`retyped`, except for the calls in which no cast of the result could make up for floats."""
    if function in _WRAP_ON_THE_WAY:
        for dtype in map(plain_type, trees.leaves((args, kwargs), np.ndarray | GPUValue)):
            if dtype.kind == "u" or (dtype.kind == "i" and dtype.itemsize < 4):
                raise TypeError(
                    f"capture: np.{function.__name__} of {dtype} wraps round in NumPy, but would "
                    "not here; convert the array with astype(int)"
                )
    if function in _DROP_ZEROS and all(map(is_whole, trees.leaves(args))):
        runtime.refuse_in_capture("drops a polynomial's leading zeros")
    return retyped(function, args, kwargs, results)


dispatch.in_capture, gpuvalue.in_capture = _retyped, _on_stand_ins
