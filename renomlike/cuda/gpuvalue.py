"""Device arrays outside the graph."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from numbers import Number
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from .. import config
from ..base import layout, trees
from ..base.dtypes import is_inexact
from ..base.types import Array, Axes, Sizes
from ..expr.graph import SHORT
from . import products, runtime
from .holding import Holder
from .lowering import fusion, whole
from .runtime import cupy

_IN_CAPTURE = frozenset(
    {np.concatenate, np.stack, np.hstack, np.vstack, np.where, np.clip, np.roll, np.flip, np.tile}
    | {np.expand_dims, np.squeeze, np.broadcast_to, np.reshape, np.transpose, np.swapaxes}
    | {np.cumsum, np.diff, np.zeros_like, np.ones_like, np.full_like}
)
"""Functions that a captured step, which cannot wait for a host copy, gives to CuPy."""

_AS_FUNCTIONS = (
    "argmax argmin argpartition argsort cumprod cumsum diagonal nonzero prod repeat round "
    "searchsorted squeeze std swapaxes take trace var"
).split()

_UNROLLED: dict[str, tuple[Any, Any]] = {
    "sum": (np.add, np.int64(0)),
    "any": (np.logical_or, False),
    "all": (np.logical_and, True),
}
_LARGE = 1 << 20  # Elements, from which CuPy's comparisons take several times as long as ours.

in_capture: Callable[[Callable, tuple, dict], Any] | None = None
"""How such a step runs other functions on GPUValues, or NotImplemented. `capture` sets it."""


def plain_type(value: Any) -> np.dtype:
    """An array's type or, if it is a Node that stands for integers or booleans, theirs."""
    if getattr(value, "_most", np.inf) == np.inf:
        return value.dtype
    return np.dtype(getattr(value, "_plain_type", np.int64))


def _raw(value: Any) -> Any:
    """Device data for an operand or an index. Integer and boolean arrays keep their type."""
    if isinstance(value, tuple):
        return tuple(map(_raw, value))
    if hasattr(value, "_most"):
        return value.get_gpu()._array.astype(plain_type(value))
    if isinstance(value, np.ndarray) and value.dtype.kind in "biu":
        return runtime.upload(value)
    return get_gpu(value)._array if isinstance(value, GPUValue | np.ndarray) else value


def _is_basic(part: Any) -> bool:
    if type(part) is slice:
        return all(type(n) is int or n is None for n in (part.start, part.stop, part.step))
    return type(part) is int or part is None or part is ...


def _is_mask(value: Any) -> bool:
    return runtime.is_cupy(value) and value.dtype.kind == "b"


def _unwaited(index: Any) -> Any:
    """The index, unless CuPy would wait to count a mask's elements while a step is captured."""
    if runtime.local.watch is not None and any(map(_is_mask, trees.leaves(index))):
        runtime.refuse_in_capture("asks where a mask is true")
    return index


def _whole(function: Callable, inputs: Sequence[Any]) -> "GPUValue | None":
    """An elementwise function of integers by a generated kernel, where that is the quicker way."""
    if runtime.local.watch is None:
        shapes = [getattr(x, "shape", ()) for x in inputs]
        is_large = math.prod(map(math.prod, shapes)) >= _LARGE  # A quick bound comes first.
        is_large = is_large and math.prod(np.broadcast_shapes(*shapes)) >= _LARGE
        if not is_large or whole.result_type(function, inputs) != whole.BOOL:
            return None
        return GPUValue._wrap(fusion.dense(whole.apply(function, [*map(_raw, inputs)], whole.BOOL)))
    if (dtype := whole.result_type(function, inputs)) is None:
        return None
    operands = [x._snapshot() if isinstance(x, GPUValue) else _raw(x) for x in inputs]
    return GPUValue._waiting(whole.apply(function, operands, dtype))


class GPUValue(Holder, NDArrayOperatorsMixin):
    """An array on the GPU that has no history. It supports arithmetic, indexing and ufuncs.

    The one that a Node hands out shares the Node's memory and is read-only.

    Args:
        array: Values to copy, from the host or the device.
        shape: Without ``array``, the shape of a new uninitialised array.
        ptr: A GPUValue whose memory to share, under ``shape``.
        dtype: The element type; ``precision`` by default. Use an integer type for ids and labels.

    Example:
        >>> if rm.cuda.has_cuda():
        ...     with rm.cuda.use_cuda():
        ...         assert (rm.GPUValue([1, 2]) * 3).new_array().tolist() == [3, 6]
    """

    def __init__(
        self,
        array: Any = None,
        shape: Sizes | None = None,
        ptr: Any = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        if not runtime.active:
            raise ValueError("GPUValue: CUDA is not active; call set_cuda_active(True) first")
        dtype = config.precision if dtype is None else dtype
        if isinstance(ptr, GPUValue):
            self._array = ptr._array.reshape(ptr.shape if shape is None else shape)
            self._read_only = ptr._read_only
        elif ptr is not None:
            raise TypeError(f"GPUValue: ptr must be a GPUValue, not {type(ptr).__name__}")
        elif array is None and shape is None:
            raise ValueError("GPUValue: give an array to copy or a shape to allocate")
        elif array is None:
            self._array = cupy.empty(shape, dtype)
        elif hasattr(array, "get_gpu") or isinstance(array, GPUValue) or runtime.is_cupy(array):
            self._array = _raw(array).astype(dtype)
        else:
            uploaded = runtime.upload(np.asarray(array, dtype))
            self._array = uploaded.copy() if runtime.capturing() else uploaded

    def _writable(self) -> Array:
        if self._read_only:
            raise ValueError(
                "GPUValue: this one shares a Node's memory and is read-only; write to a copy(), "
                "or use the Node's copy_from()"
            )
        return self._array

    shape = property(lambda self: self._held.shape, doc="The length of each axis.")
    ndim = property(lambda self: self._held.ndim, doc="The number of axes.")
    dtype = property(lambda self: self._held.dtype, doc="The element type.")
    size = property(lambda self: self._held.size, doc="The number of elements.")
    nbytes = property(lambda self: self.size * self.dtype.itemsize, doc="The size in bytes.")
    device_id = property(lambda self: self._array.device.id, doc="The GPU that holds it.")
    T = property(lambda self: self.transpose(), doc="A view with the axes reversed.")
    mT = property(lambda self: self._view(self._array.swapaxes(-1, -2)), doc="As NumPy's.")

    def new_array(self) -> np.ndarray:
        """A copy on the host."""
        return runtime.download(self._array)

    def to_cpu(self, dest: np.ndarray) -> np.ndarray:
        """Copy the values into a host array, and return it."""
        dest[...] = self.new_array()
        return dest

    def copy_from(self, other: Any) -> None:
        """Overwrite the values with those of an array of the same shape."""
        if np.shape(other) != self.shape:
            raise ValueError(
                f"copy_from: the source is {np.shape(other)} but the GPUValue is {self.shape}; "
                "reshape the source"
            )
        self[...] = other

    to_gpu = copy_from

    def copy(self) -> "GPUValue":
        """A writable copy."""
        return self._wrap(self._array.copy())

    def astype(self, dtype: DTypeLike) -> "GPUValue":
        """A writable copy with another element type."""
        if (value := self._lasting()) is not None and np.dtype(dtype) in whole.CASTS:
            return self._waiting(whole.cast(value, np.dtype(dtype)))
        return self._wrap(self._array.astype(dtype))

    def empty_like_me(self) -> "GPUValue":
        """An uninitialised array of the same shape and type."""
        return self._wrap(cupy.empty(self.shape, self.dtype))

    def zeros_like_me(self) -> "GPUValue":
        """Zeros of the same shape and type."""
        return self._wrap(cupy.zeros(self.shape, self.dtype))

    def ones_like_me(self) -> "GPUValue":
        """Ones of the same shape and type."""
        return self._wrap(cupy.ones(self.shape, self.dtype))

    def reshape(self, *shape: Any) -> "GPUValue":
        """The same elements in another shape, sharing memory where the layout allows."""
        lengths = layout.hollow(self.shape).reshape(*shape).shape
        return self._moved(lambda x: x.reshape(lengths))

    def flatten(self) -> "GPUValue":
        """A writable copy with one axis."""
        return self._wrap(self._array.flatten())

    def ravel(self) -> "GPUValue":
        """`reshape` to one axis."""
        return self.reshape(-1)

    def transpose(self, *axis: Any) -> "GPUValue":
        """A view with the axes permuted."""
        axes = layout.hollow(layout.row_major(self.ndim)).transpose(*axis).shape
        return self._moved(lambda x: x.transpose(axes))

    def split(self, indices_or_sections: Any, axis: int = 0) -> list["GPUValue"]:
        """Views of the pieces, as from ``np.split``."""
        return [self._view(part) for part in cupy.split(self._array, indices_or_sections, axis)]

    def hsplit(self, indices_or_sections: Any) -> list["GPUValue"]:
        """`split` along axis 1."""
        return self.split(indices_or_sections, 1)

    def dot(self, other: Any) -> "GPUValue":
        """The matrix product."""
        a, b = self._array, _raw(other)
        if not (is_inexact(a.dtype) or is_inexact(b.dtype)):
            if in_capture and runtime.local.watch is not None:
                return in_capture(np.matmul, (self, self._wrap(b)), {})
            return self._wrap(a @ b)
        if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-2]:
            raise ValueError(
                f"dot: cannot multiply {a.shape} by {b.shape}; give (..., n, k) and (..., k, m)"
            )
        return self._wrap(fusion.force(products.matmul(a, b)))

    def clip(self, min: Any = None, max: Any = None) -> Any:
        """``np.clip``. Outside a captured step it is computed on the host."""
        return np.clip(self.new_array() if runtime.local.watch is None else self, min, max)

    def tanh(self) -> "GPUValue":
        """The hyperbolic tangent."""
        return self._wrap(cupy.tanh(self._array))

    def sigmoid(self) -> "GPUValue":
        """The logistic function."""
        return (self * 0.5).tanh() * 0.5 + 0.5

    def _reduced(self: Any, name: str, axis: Any, options: dict[str, Any]) -> "GPUValue":
        is_plain = type(axis) is int and all(x is None for x in options.values())
        if is_plain and runtime.local.watch and name in _UNROLLED and self.dtype.kind in "bi":
            ufunc, start = _UNROLLED[name]
            if 1 < len(parts := np.moveaxis(self, axis, 0)) <= SHORT:  # It can fuse, part by part.
                return functools.reduce(ufunc, ufunc(parts, start))
        return self._wrap(getattr(self._array, name)(axis, **options))

    def sum(self, axis: Axes = None, **options: object) -> "GPUValue":
        """The sum, as from ``np.sum``."""
        return self._reduced("sum", axis, options)

    def mean(self, axis: Axes = None, **options: object) -> "GPUValue":
        """The mean, as from ``np.mean``."""
        return self._reduced("mean", axis, options)

    def max(self, axis: Axes = None, **options: object) -> "GPUValue":
        """The largest, as from ``np.max``."""
        return self._reduced("max", axis, options)

    def min(self, axis: Axes = None, **options: object) -> "GPUValue":
        """The smallest, as from ``np.min``."""
        return self._reduced("min", axis, options)

    def any(self, axis: Axes = None, **options: object) -> "GPUValue":
        """Whether any is true, as from ``np.any``."""
        return self._reduced("any", axis, options)

    def all(self, axis: Axes = None, **options: object) -> "GPUValue":
        """Whether all are true, as from ``np.all``."""
        return self._reduced("all", axis, options)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        # A Node among the operands takes over, so that its gradient is not lost.
        if any(hasattr(value, "get_gpu") for value in inputs):
            return NotImplemented
        if method != "__call__" or not hasattr(cupy, ufunc.__name__):  # SciPy's, say.
            if in_capture and runtime.local.watch is not None and method != "at":
                function = ufunc if method == "__call__" else getattr(ufunc, method)
                return in_capture(function, inputs, kwargs)
            return NotImplemented
        if ufunc is np.matmul:
            a, b = inputs
            return (self._wrap(_raw(a)) if isinstance(a, np.ndarray) else get_gpu(a)).dot(b)
        out = kwargs.pop("out", (None,))[0]
        result = None if kwargs else _whole(ufunc, inputs)
        if result is None:
            arrays = getattr(cupy, ufunc.__name__)(*map(_raw, inputs), **kwargs)
            result = trees.map_leaves(self._wrap, arrays)
        if out is None or getattr(out, "_read_only", False):  # Then ``+=`` rebinds, as for Nodes.
            if runtime.local.watch is not None:
                runtime.local.watch.rebinds(out)
            return result
        if not (
            isinstance(out, GPUValue) and isinstance(result, Holder) and out._takes_over(result)
        ):
            out[...] = result
        return out

    def __array_function__(
        self, function: Any, types: Iterable[type], args: tuple, kwargs: dict[str, object]
    ) -> Any:
        if any(hasattr(kind, "get_gpu") for kind in types):
            return NotImplemented
        if runtime.local.watch is None:
            return function._implementation(*args, **kwargs)
        if function not in _IN_CAPTURE:
            result = in_capture(function, args, kwargs) if in_capture else NotImplemented
            if result is not NotImplemented:
                return result
            if function.__name__ in _AS_FUNCTIONS:  # NumPy would call the method, which calls it.
                args = trees.map_leaves(GPUValue.new_array, args, GPUValue)
            return function._implementation(*args, **kwargs)
        if function is np.where and len(args) == 1:
            runtime.refuse_in_capture("asks where a mask is true")
        if len(args) == 3 and not kwargs and (result := _whole(function, args)) is not None:
            return result
        args, kwargs = trees.map_leaves(_raw, (args, kwargs), (GPUValue, np.ndarray))
        result = getattr(cupy, function.__name__)(*args, **kwargs)
        return self._view(result) if result.data.mem is self._array.data.mem else self._wrap(result)

    def __pow__(self, p: Any) -> Any:
        """As an array's ``**``, whose square of truth values has 8 bits."""
        return np.square(self) if type(p) is int and p == 2 else np.power(self, p)

    def __getitem__(self, index: Any) -> "GPUValue":
        parts = index if type(index) is tuple else (index,)
        if runtime.local.watch is not None and all(map(_is_basic, parts)):
            return self._moved(lambda x: x[parts])
        return self._view(self._array[_unwaited(_raw(index))])

    def __setitem__(self, index: Any, value: Any) -> None:
        array, index, value = self._writable(), _raw(index), _raw(value)
        if _is_mask(index) and index.shape == array.shape[: index.ndim] and np.ndim(value) == 0:
            chosen = index.reshape(index.shape + (1,) * (array.ndim - index.ndim))
            array[...] = cupy.where(chosen, cupy.full((), value, array.dtype), array)
        else:
            array[_unwaited(index)] = value

    def __len__(self) -> int:
        return len(layout.hollow(self.shape))

    def __iter__(self) -> Any:
        return (self[row] for row in range(len(self)))

    def __array__(self, dtype: DTypeLike | None = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.new_array(), dtype)

    def __float__(self) -> float:
        return float(self.new_array().item())

    def __int__(self) -> int:
        return int(self.new_array().item())

    def __format__(self, spec: str) -> str:
        return format(self.new_array().item(), spec) if spec else str(self)

    def __bool__(self) -> bool:
        return bool(self.new_array())

    def __repr__(self) -> str:
        return f"GPUValue({np.array2string(self.new_array(), prefix='GPUValue(')})"


def _as_method(name: str) -> Callable[..., Any]:
    def method(self: GPUValue, *args: object, **kwargs: object) -> Any:
        if runtime.local.watch is None:
            return getattr(self.new_array(), name)(*args, **kwargs)
        return getattr(np, name)(self, *args, **kwargs)

    method.__doc__ = f"``np.{name}``. Outside a captured step it is computed on the host."
    return method


for _name in _AS_FUNCTIONS:
    setattr(GPUValue, _name, _as_method(_name))


def get_gpu(x: Any) -> Any:
    """A Node's `GPUValue`, or an array uploaded as one. GPUValues and numbers pass through.

    Example:
        >>> rm.get_gpu(2.5)
        2.5
    """
    if isinstance(x, GPUValue | Number):
        return x
    return x.get_gpu() if hasattr(x, "get_gpu") else GPUValue(x)
