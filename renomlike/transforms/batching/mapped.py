"""The Nodes that a function sees under `vmap`."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np

from ...base import trees
from ...base.dtypes import FLOAT32, FLOAT64, is_inexact
from ...base.layout import Shape, placeholder
from ...base.types import Array
from ...core import Node, constant, modes
from ...core.dispatch import call_plain, to_value
from ...core.interception import intercepted
from ...core.members import OPERATORS, by_ufuncs
from ...core.record import NO_RECORD
from ...cuda.gpuvalue import GPUValue
from ...ops.math.masks import Mask
from ...ops.operands import operand, shape_of

# The functions whose ops have batching rules that leave integers as they are.
_MOVES = """
    reshape ravel transpose moveaxis swapaxes squeeze expand_dims broadcast_to concatenate stack
    hstack vstack roll flip tile repeat take take_along_axis matmul split array_split unstack
    diff append outer column_stack dstack atleast_1d atleast_2d fliplr flipud diagonal trace
"""
OF_TYPES = np.result_type, np.can_cast, np.common_type
_KEEPING_TYPES = {*map(vars(np).get, _MOVES.split()), *OF_TYPES}
_PRODUCTS = np.dot, np.einsum, np.inner, np.tensordot


class MappedRead(TypeError):
    """Code asked for the values of a Node that has other values for each example."""


class _Unreadable:
    """What lies in the memory of mapped integers and truth values. NaN would pass for one."""

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(
            "vmap: mapped integers or truth values were read as a plain array, as in np.r_, "
            "np.all([a, b], 0) or plain[i] = a; use a & b, np.stack or rm.index_set"
        )


for _name in "bool float int eq lt le gt ge neg invert".split():
    setattr(_Unreadable, f"__{_name}__", _Unreadable._refuse)
for _name in (*OPERATORS, "and", "or", "xor"):
    setattr(_Unreadable, f"__{_name}__", _Unreadable._refuse)
    setattr(_Unreadable, f"__r{_name}__", _Unreadable._refuse)
_unreadable = functools.lru_cache(1024)(functools.partial(np.broadcast_to, np.array(_Unreadable())))


class Mapped(Node):
    """It has one example's shape, and stands for the values of all the examples.

    Attributes:
        _values: A Node, or a plain array of integers or booleans, with a leading axis per level.
        _levels: The calls of `vmap` that those axes belong to.
        _varying: The levels along which the values may differ. Along the others they only repeat.
    """

    _values: Array
    _levels: tuple["Level", ...]
    _varying: tuple["Level", ...]

    @staticmethod
    def _of(values: Array, levels: tuple["Level", ...], varying: tuple["Level", ...]) -> Array:
        if isinstance(values, Node):
            cls, record, like = Mapped, values._record, values._memory
            memory = placeholder(like.shape[len(levels) :], like.dtype)
        else:
            cls, record = MappedIntegers, NO_RECORD
            memory = placeholder(values.shape[len(levels) :], FLOAT32)
        if modes.current.real_values and values.size:  # The first example's show what code reads.
            self = np.array(to_value(values)[(0,) * len(levels)], memory.dtype).view(cls)
        elif cls is MappedIntegers or type(values) is Mask:
            self = cls._blank(_unreadable(memory.shape))
            self._memory = memory
        else:
            self = cls._blank(memory)
        self._record, self._values, self._levels, self._varying = record, values, levels, varying
        return self

    @property  # type: ignore[misc]
    def dtype(self) -> np.dtype:
        return self._values.dtype

    @property
    def _tracked(self) -> bool:
        return isinstance(self._values, Node) and self._values._tracked

    def _host_value(self) -> np.ndarray:
        if self._varying:
            self._device_value()
        values = self._values._host_value() if isinstance(self._values, Node) else self._values
        first: tuple[Any, ...] = *[0] * len(self._levels), ...
        return values[first]

    def _real_on_host(self) -> Node:
        return self  # No one array could stand for all the examples.

    def _device_value(self) -> NoReturn:
        raise MappedRead(
            f"vmap: this {self.dtype} array of shape {self.shape} has other values for each "
            "example, so Python cannot branch on it or read it; choose between values with "
            "np.where, and return what you want to see"
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: object) -> Any:
        run = functools.partial(super().__array_ufunc__, ufunc, method, *inputs, **kwargs)
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return intercepted("call", run, function, inputs, kwargs)

    def copy(self, order: str | None = None) -> Node:
        modes.refuse_if_strict("node.copy()", self._tracked)
        return constant(self) if isinstance(self._values, Node) else self

    def grad(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("vmap: node.grad() would mix the examples; use rm.grad inside rm.vmap")

    def __repr__(self) -> str:
        sizes = " x ".join(str(level.size) for level in self._levels)
        return f"Mapped({sizes} of shape {self.shape}, dtype={self.dtype})"

    __str__ = __repr__


@by_ufuncs
class MappedIntegers(Mapped):
    """Integers or booleans. Ops work in floats, so among themselves NumPy computes with them."""

    def __array_function__(
        self, function: Callable, types: Iterable[type], args: tuple, kwargs: dict[str, object]
    ) -> Any:
        if function in _KEEPING_TYPES or _has_floats(args, kwargs):
            return super().__array_function__(function, types, args, kwargs)
        plain = [x.dtype for x in args if type(x) is np.ndarray and is_inexact(x.dtype)]
        if function is np.linalg.norm or (function in _PRODUCTS and plain):  # NumPy casts too.
            whole = [x.dtype for x in args if isinstance(x, np.ndarray)]
            dtype = np.result_type(*whole) if plain else FLOAT64
            cast = trees.map_leaves(lambda x: x.astype(dtype), (args, kwargs), MappedIntegers)
            return function(*cast[0], **cast[1])
        return call_plain(f"np.{function.__name__}", function, args, kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: object) -> Any:
        if ufunc in _KEEPING_TYPES or _has_floats(inputs, kwargs):
            return super().__array_ufunc__(ufunc, method, *inputs, **kwargs)
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        name = f"np.{ufunc.__name__}.{method}".removesuffix(".__call__")
        return call_plain(name, function, inputs, kwargs)


def _has_floats(*arguments: object) -> bool:
    return any(is_inexact(x.dtype) for x in trees.leaves(arguments, Node | GPUValue))


class Level:
    """One call of `vmap`. It moves its axis into and out of the shape that a value shows."""

    def __init__(self, size: int) -> None:
        self.size = size

    def holds(self, x: object) -> bool:
        return isinstance(x, Mapped) and self in x._levels

    def varies(self, x: object) -> bool:
        return isinstance(x, Mapped) and self in x._varying

    def hide(self, batch: Array, varying: bool = True) -> Array:
        """One example of a batch, whose first axis is this level's."""
        own = (self,) * varying
        if isinstance(batch, Mapped):
            return Mapped._of(batch._values, (*batch._levels, self), batch._varying + own)
        return Mapped._of(batch, (self,), own)

    def show(self, x: Any, ndim: int = 0) -> Any:
        """The batch, whose examples get at least ``ndim`` axes. Other values pass through."""
        if not (isinstance(x, Mapped) and self in x._levels):
            return x
        levels, values = x._levels, x._values
        if levels[-1] is not self:
            values = np.moveaxis(values, levels.index(self), len(levels) - 1)
        if x.ndim < ndim:
            values = values.reshape(values.shape[: len(levels)] + _padded(x.shape, ndim))
        if len(levels) == 1:
            return values
        return Mapped._of(values, self._others(levels), self._others(x._varying))

    def _others(self, levels: tuple["Level", ...]) -> tuple["Level", ...]:
        return tuple([level for level in levels if level is not self])

    def stack(self, x: Any) -> Array:
        """The batch, with a value that is not mapped repeated for each example."""
        if self.holds(x):
            return self.show(x)
        return np.broadcast_to(operand(x), (self.size, *shape_of(x)))

    def fold(self, x: Any) -> Array:
        """The examples joined along their first axis."""
        first, *rest = shape_of(x)
        return self.stack(x).reshape(self.size * first, *rest)

    def unfold(self, joined: Array, first: int) -> Array:
        return joined.reshape(self.size, first, *joined.shape[1:])


def _padded(shape: Shape, ndim: int) -> Shape:
    return (1,) * (ndim - len(shape)) + shape
