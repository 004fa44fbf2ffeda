"""Every member of ``ndarray``, routed so that none can drop a Node's history unnoticed."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from . import modes
from .resident import Resident
from .table import DIFFERENTIABLE, call_plain, to_value

_OPERATORS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "matmul": np.matmul,
}
_REDUCTIONS = {np.add: np.sum, np.multiply: np.prod, np.maximum: np.max, np.minimum: np.min}

SAME_AS_FUNCTION = (
    "all any argmax argmin argpartition argsort choose clip conj conjugate cumprod cumsum diagonal "
    "dot max mean min nonzero prod ravel repeat round searchsorted squeeze std sum swapaxes take "
    "trace var"
).split()
"""``node.f(...)`` is ``np.f(node, ...)``."""

PLAIN_VALUED = "item tolist tobytes tofile dump dumps __int__ __index__ __complex__".split()
"""Members that give plain values on purpose."""

WITHOUT_HISTORY = "view getfield byteswap".split()
"""Members that work only on a Node with no history."""

IN_PLACE = "fill put sort partition setfield resize".split()
"""Members that would change a Node. They are errors."""


class Members(Resident):
    """Sends NumPy's operators, methods and functions through the table."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        # ReNom's hooks expect Nodes from operators and plain arrays from other ufuncs.
        ours = not modes.current.in_hook or ufunc in _OPERATORS.values()
        if ours and method == "__call__" and not kwargs and ufunc in DIFFERENTIABLE:
            return DIFFERENTIABLE[ufunc](*inputs)
        if method == "reduce" and ufunc in _REDUCTIONS and kwargs.keys() <= {"axis", "keepdims"}:
            return _REDUCTIONS[ufunc](*inputs, **{"axis": 0, **kwargs})  # type: ignore[operator]
        name = f"np.{ufunc.__name__}" + ("" if method == "__call__" else f".{method}")
        return call_plain(name, getattr(ufunc, method), inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        ours = DIFFERENTIABLE.get(function)
        if ours is None or modes.current.in_hook:
            return call_plain(f"np.{function.__name__}", function, args, kwargs)
        result = _attempt(ours, args, kwargs)
        if result is NotImplemented:
            name = f"np.{function.__name__} with these arguments ({', '.join(kwargs)})"
            return call_plain(name.removesuffix(" ()"), function, args, kwargs)
        return result

    def __getitem__(self, index: Any) -> Any:
        return DIFFERENTIABLE[operator.getitem](self, index)

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return to_value(value) in self._host_value()

    def __neg__(self) -> Any:
        return DIFFERENTIABLE[np.negative](self)

    def __pos__(self) -> Any:
        return DIFFERENTIABLE[np.positive](self)

    def __abs__(self) -> Any:
        return DIFFERENTIABLE[np.absolute](self)

    def __float__(self) -> float:
        return float(self._host_value().item())

    def __bool__(self) -> bool:
        return bool(self._host_value())

    def __round__(self, digits: int | None = None) -> Any:
        return round(float(self), digits)

    def __format__(self, spec: str) -> str:
        return format(self._host_value(), spec)

    def __str__(self) -> str:
        return str(self._host_value())

    def __repr__(self) -> str:
        name, values = type(self).__name__, self._host_value()
        body = np.array2string(values, separator=", ", prefix=f"{name}(")
        return f"{name}({body}, dtype={self.dtype})"

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return np.swapaxes(self, -1, -2)

    @property  # type: ignore[misc]
    def real(self) -> Any:
        return self

    @property  # type: ignore[misc]
    def imag(self) -> Any:
        return np.zeros(self.shape, self.dtype)

    @property
    def flat(self) -> Any:
        return self.reshape(-1)

    def transpose(self, *axes: Any) -> Any:
        """Permute the axes, given one by one or as one sequence."""
        one = len(axes) == 1 and not isinstance(axes[0], int | np.integer)
        return DIFFERENTIABLE[np.transpose](self, axes[0] if one else axes or None)

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        """The same elements in another shape, given axis by axis or as one sequence."""
        shape = shape[0] if len(shape) == 1 else shape
        if kwargs:
            return np.reshape(self, shape, **kwargs)
        return DIFFERENTIABLE[np.reshape](self, shape)

    def flatten(self, order: Any = "C") -> Any:
        return np.ravel(self, order)

    def compress(self, condition: Any, axis: Any = None) -> Any:
        return np.compress(condition, self, axis)

    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        """A Node of another float type, which differentiates; for other types a plain array."""
        return np.astype(self, dtype)

    def to_device(self, device: Any, /, *, stream: Any = None) -> Any:
        if device != "cpu":
            raise ValueError(f"to_device: cannot move to {device!r}; use set_cuda_active")
        return self.to_cpu()


def _attempt(implementation: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call our version; NotImplemented if it does not take these arguments."""
    kwargs = {k: v for k, v in kwargs.items() if not (k in ("out", "dtype") and v is None)}
    try:
        return implementation(*args, **kwargs)
    except TypeError as error:
        if error.__traceback__ is not None and error.__traceback__.tb_next is None:
            return NotImplemented  # The call itself failed, not something inside it.
        raise


def _install(name: str, member: Callable[..., Any]) -> None:
    member.__name__ = member.__qualname__ = name
    setattr(Members, name, member)


def _route_operator(name: str, ufunc: np.ufunc) -> None:
    def forward(self: Members, other: Any) -> Any:
        return DIFFERENTIABLE.get(ufunc, ufunc)(self, other)

    def reflected(self: Members, other: Any) -> Any:
        return DIFFERENTIABLE.get(ufunc, ufunc)(other, self)

    _install(f"__i{name}__", forward)  # ``+=`` rebinds the name to a new Node.
    _install(f"__{name}__", forward)
    _install(f"__r{name}__", reflected)


def _route(name: str) -> None:
    def member(self: Members, *args: Any, **kwargs: Any) -> Any:
        if name in SAME_AS_FUNCTION:
            return getattr(np, name)(self, *args, **kwargs)
        if name in PLAIN_VALUED:
            return getattr(to_value(self), name)(*args, **kwargs)
        if name in WITHOUT_HISTORY:
            return call_plain(f"Node.{name}", getattr(np.ndarray, name), (self, *args), kwargs)
        raise ValueError(
            f"Node.{name} would change a Node in place; use the NumPy function that returns a new "
            "array, or work on as_ndarray()"
        )

    _install(name, member)


for _name, _ufunc in _OPERATORS.items():
    _route_operator(_name, _ufunc)
for _name in (*SAME_AS_FUNCTION, *PLAIN_VALUED, *WITHOUT_HISTORY, *IN_PLACE):
    _route(_name)
