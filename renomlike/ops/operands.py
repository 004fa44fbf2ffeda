"""What the functions that are composed from ops need to know about their arguments."""

import contextlib
import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import ArrayLike

from ..base import trees
from ..base.dtypes import FLOAT64, holding
from ..base.layout import Shape, row_major
from ..base.types import Array, Axes
from ..core import Node, Op, complain, constant, dispatch, modes
from ..core.inputs import common_dtype, gather_lists, plain_value
from ..core.node import as_constant
from ..cuda import runtime
from ..cuda.gpuvalue import GPUValue, plain_type
from ..cuda.lowering import fusion

# One element of each array shows their types, which spares the host long work.
_OF_ANY_SIZE = {np.where, np.clip, np.astype, np.sum, np.cumsum, np.max, np.min, np.sort}
_OF_ANY_SIZE |= {np.dot, np.einsum, np.tensordot, np.inner, np.convolve, np.correlate}


def operand(value: object) -> Any:
    """A Node, or a plain array if there is no Node in the value. NumPy code can take either."""
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, GPUValue) or runtime.is_cupy(value):
        if runtime.local.watch is None or not is_whole(value):
            return constant(value)
        node = stand_in(value, common_dtype(()))
        return node != 0 if plain_type(value).kind == "b" else node
    return np.asanyarray(gather_lists([value])[0])


def inexact(value: object) -> Any:
    """`operand`, with floats for integers, which wrap round and have logarithms of 16 bits."""
    array = operand(value)
    return array * 1.0 if plain_type(array).kind in "iub" else array


def is_stand_in(value: object) -> bool:
    """Whether it is a Node of a captured step where the plain step has a plain array."""
    return hasattr(value, "_most")


def largest(value: Any) -> float:
    """A bound on the size of some integers or truth values, at least 1. For floats, infinity."""
    if isinstance(value, Node):
        return getattr(value, "_most", math.inf)
    if type(value) is int:
        return max(1, abs(value)) if value.bit_length() <= 64 else math.inf
    on_device = isinstance(value, GPUValue) or runtime.is_cupy(value)
    array = value if on_device else np.asarray(value)
    if array.dtype.kind not in "iu":
        return 1 if array.dtype.kind == "b" else math.inf
    if on_device:
        return 256**array.dtype.itemsize
    return max(int(array.max(initial=1)), -int(array.min(initial=0)))


def is_whole(value: Any) -> bool:
    """Whether it holds integers or truth values, or stands in for them."""
    return largest(value) < math.inf


def stand_in(value: Any, dtype: np.dtype) -> Node:
    """Integers or truth values on the device, as floats of this type or of one that holds them."""
    most = largest(value)
    dtype = holding(most, dtype)
    if not isinstance(value, Node):
        node = as_constant(plain_value("capture", value, dtype, True))
    elif value.dtype == dtype:
        return value
    else:
        node = as_constant(fusion.cast(value._device_value(), dtype))
    node._most = most  # type: ignore[attr-defined]
    return node


def plain_result_types(function: Callable, args: tuple, kwargs: dict[str, Any]) -> list[np.dtype]:
    """The types that NumPy gives, found by a call on host zeros of the plain step's types.

    Its refusal of them is passed on, but not to a gradient formula, whose seed may be a mask.
    """
    is_ufunc = isinstance(getattr(function, "__self__", function), np.ufunc)
    shrinks = (is_ufunc or function in _OF_ANY_SIZE) and function.__name__ != "reduceat"

    def zeros(x: np.ndarray | GPUValue) -> np.ndarray:
        dtype = plain_type(x)  # Masks are true, or a mean over them would be empty.
        shape = (1,) * x.ndim if shrinks else x.shape
        return np.broadcast_to(np.array(dtype.kind == "b", dtype), shape)

    kinds = (np.ndarray if shrinks else Node), GPUValue
    refusals = [TypeError] * modes.current.in_backward
    args, kwargs = trees.map_leaves(zeros, (args, kwargs), kinds)
    with np.errstate(all="ignore"), contextlib.suppress(IndexError, *refusals):
        return [np.asarray(y).dtype for y in trees.leaves(function(*args, **kwargs))]
    return []


def constant_like(name: str, model: Any, value: object) -> Node:
    """A plain value as a constant with the type of ``model``, as an op would take it beside it."""
    plain = plain_value(name, value, common_dtype((model,)), runtime.active)
    return as_constant(plain if runtime.active else plain.copy(order="K"))


def beside(value: Any, *others: object) -> Any:
    """The value; but a plain one as a float64 constant if one of the others is such a Node.

    It is for a value that goes through an op of its own, which would round it to ``precision``.
    """
    if not isinstance(value, Node):
        for other in others:
            if isinstance(other, Node) and other.dtype == FLOAT64:
                value = operand(value)
                return value if isinstance(value, Node) else constant_like("op", other, value)
    return value


def _outline(value: object) -> Array:
    """An array of the shape and type of nested lists, made without reading their Nodes' values."""
    return np.asarray(trees.map_leaves(np.asarray, value, Node))


def number(name: str, value: object) -> float:
    """An option as a float. It takes no gradient, so history in it is reported."""
    if isinstance(value, Node) and dispatch.would_lose_gradient(value):
        complain(f"{name} has history but takes no gradient; pass rm.constant(node) or a number")
    given = dispatch.to_value(value)
    return float(given.item() if isinstance(given, np.ndarray) else given)


def shape_of(value: object) -> Shape:
    return (value if hasattr(value, "shape") else _outline(value)).shape


def is_complex(value: object) -> bool:
    return (value if hasattr(value, "dtype") else _outline(value)).dtype.kind == "c"


def raw(value: Any) -> Array:
    """The array behind a gradient formula's argument, which is a Node under ``create_graph``."""
    return fusion.force(value._value(runtime.active)) if isinstance(value, Node) else value


def no_slope(xp: ModuleType, dy: Array) -> Array:
    """The gradient of an input that has no say. Among Nodes it is one zero, which broadcasts."""
    return np.zeros(()) if isinstance(dy, Node) else xp.zeros_like(dy)


def by_parts(op: type[Op], /, *inputs: Any, **options: object) -> Array:
    """As ``_oper_complex`` of a linear op: its GPU hook on the real and the imaginary part."""
    (x,) = inputs
    real, imag = (fusion.force(op._oper_gpu(part, **options)) for part in (x.real, x.imag))
    y = real.astype(x.dtype)
    y.imag[...] = imag
    return y


def axes_of(name: str, x: ArrayLike, axis: Axes) -> Shape:
    """``axis`` as a sorted tuple of axes from 0; None means all."""
    if axis is None:
        return row_major(len(shape_of(x)))
    axes = axis if type(axis) is tuple else (axis,)
    if set(map(type, axes)) != {int}:
        axes = tuple(np.ravel(axis).tolist())
    if set(map(type, axes)) - {int}:
        raise TypeError(f"{name}: axis is {axis!r}; give an int, a tuple of ints, or None for all")
    return _axes(name, len(shape_of(x)), axes)


@functools.lru_cache(maxsize=1024)
def _axes(name: str, ndim: int, axis: Any) -> Shape:
    if ndim == 0 and axis in ((0,), (-1,)):  # NumPy allows these for a scalar.
        return ()
    return tuple(sorted(normalize_axis_tuple(axis, ndim, name)))


def on_one_axis(name: str, a: ArrayLike, axis: int | None) -> tuple[Array, int]:
    """The array, flattened if it has no axes or the axis is None, and the axis counted from 0."""
    array = operand(a)
    array = np.ravel(array) if axis is None or not array.ndim else array
    return array, normalize_axis_index(axis or 0, array.ndim, name)


def around(shape: Shape, start: int, stop: int) -> Shape:
    """(before, n, after): the shape with the axes in ``range(start, stop)`` as the middle one."""
    return math.prod(shape[:start]), math.prod(shape[start:stop]), math.prod(shape[stop:])


def along(axis: int, index: Any) -> tuple:
    """The index that applies to this axis alone."""
    return (*(slice(None),) * axis, index)


def reuse_numpy(*functions: Any) -> None:
    """Enter functions of one array that NumPy writes in terms of calls which differentiate."""

    def run(function: Callable, *args: object, **kwargs: object) -> Any:
        result = np.ndarray.__array_function__(np.empty(0), function, (np.ndarray,), args, kwargs)
        parts = result if isinstance(result, list | tuple) else [result]
        return result if all(isinstance(part, Node) for part in parts) else NotImplemented

    for function in functions:
        dispatch.implements(function)(functools.partial(run, function))
