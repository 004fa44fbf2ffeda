"""Comparisons that stay on the GPU.

A comparison of Nodes normally gives a boolean host array, which waits for the device. A recorded
backward pass and a captured step must not wait, so there it gives a `Mask`.
"""

import functools
from typing import Any

import numpy as np

from ...base.dtypes import promote
from ...core import Node, Pointwise, arrays, dispatch
from ...cuda import runtime
from ...cuda.lowering import fusion
from ...expr import trace
from ..operands import operand

_TESTS = "greater greater_equal less less_equal equal not_equal isnan isinf isfinite signbit"
_LOGIC = "logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor invert"


class Mask(Node):
    """Truth values on the device, as 0 and 1 of a float type. They never take a gradient."""

    _constant = True

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if ufunc.__name__ in _LOGIC.split() and method == "__call__" and not kwargs:
            return truth(ufunc, *inputs)
        return super().__array_ufunc__(ufunc, method, *inputs, **kwargs)


_formula = functools.cache(lambda test: trace.Formula.of(test, test.nin))


def truth(test: np.ufunc, *inputs: Any) -> Any:
    """``test(*inputs)`` without waiting: a `Mask` on the GPU, else a boolean array."""
    if not (runtime.active and any(isinstance(value, Node) for value in inputs)):
        return test(*[dispatch.to_value(to_bool(value)) for value in inputs])
    inputs = tuple(value if arrays.is_number(value) else operand(value) for value in inputs)
    values, formula = Pointwise._unwrap(inputs, True, False), _formula(test)
    dtype = functools.reduce(promote, [v.dtype for v in values if type(v) is not float])
    shape = Pointwise._shape(tuple(values))
    return Mask._adopt(fusion.defer(formula.code, formula.select(values), shape, dtype))


def to_bool(value: Any) -> Any:
    """A `Mask` as a boolean host array. Anything else passes through."""
    return value._host_value() != 0 if isinstance(value, Mask) else value


for _test in map(vars(np).__getitem__, f"{_TESTS} {_LOGIC}".split()):
    dispatch.ON_DEVICE[_test] = functools.partial(truth, _test)
