"""Every member of ``ndarray``, routed so that none can drop a Node's history unnoticed."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from ..base import signatures, trees
from ..base.dtypes import is_float
from ..base.tables import array_html
from ..base.types import Array
from ..cuda import runtime
from ..cuda.lowering import fusion
from . import dispatch, modes
from .dispatch import (
    DIFFERENTIABLE,
    ON_DEVICE,
    call_plain,
    to_value,
    to_values,
    would_lose_gradient,
)
from .interception import intercepted
from .modes import refuse_if_strict
from .storage import Storage

C = TypeVar("C", bound=type)

OPERATORS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "matmul": np.matmul,
}
UNARY = {"__neg__": np.negative, "__pos__": np.positive, "__abs__": np.absolute}
_PROPERTIES = {"T": np.transpose, "real": np.real, "imag": np.imag}
_ATTRIBUTES = {np.shape: "shape", np.ndim: "ndim", np.size: "size"}
_NO_EFFECT = {"out": None, "dtype": None, "where": True}
_ABOUT_MEMORY = ("casting", "order", "subok")

SAME_AS_FUNCTION = (
    "all any argmax argmin argpartition argsort choose clip conj conjugate cumprod cumsum diagonal "
    "dot max mean min nonzero prod ravel repeat round searchsorted squeeze std sum swapaxes take "
    "trace var"
).split()
"""``node.f(...)`` is ``np.f(node, ...)``."""

PLAIN_VALUED = "item tolist tobytes tofile dump dumps __index__ __array__ __bool__ __str__".split()
"""Members that give plain values on purpose."""

RAW_MEMORY = "data ctypes __array_interface__ __array_struct__".split()
"""Attributes that expose the memory. They expose the fetched values."""

WITHOUT_HISTORY = "view getfield byteswap".split()
"""Members that work only on a Node with no history."""

IN_PLACE = "fill put sort partition setfield resize __setstate__ _set_shape _set_dtype".split()
"""Members that would change a Node. They are errors."""

FIXED = "shape dtype strides".split()
"""Attributes that can be assigned on other arrays."""


class _AbovePandas(float):
    """A priority that wins comparisons. NumPy reads its value, 0, so its results stay plain."""

    def __gt__(self, other: float) -> bool:
        return True


class Members(Storage):
    """Sends NumPy's operators, methods and functions through the table."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: object) -> Any:
        mode, result = modes.current, NotImplemented
        # ReNom's hooks expect Nodes from operators and plain arrays from other ufuncs.
        if not mode.in_hook or ufunc in OPERATORS.values():
            if kwargs or method != "__call__":
                result = _ufunc_with_options(ufunc, method, inputs, kwargs)
            elif ufunc in DIFFERENTIABLE:
                try:
                    return DIFFERENTIABLE[ufunc](*inputs)
                except TypeError as error:
                    return _instead(error, ufunc, *inputs)
            elif runtime.active and ufunc in ON_DEVICE:
                result = ON_DEVICE[ufunc](*inputs)
        if result is not NotImplemented:
            return result
        if dispatch.recognised(ufunc):
            return self.__array_ufunc__(ufunc, method, *inputs, **kwargs)
        name = "np." * (getattr(np, ufunc.__name__, None) is ufunc) + ufunc.__name__
        name += "" if method == "__call__" else f".{method}"
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return call_plain(name + _listed(kwargs), function, inputs, kwargs)

    def __array_function__(
        self, function: Callable, types: Iterable[type], args: tuple, kwargs: dict[str, object]
    ) -> Any:
        if not modes.current.interceptors:
            return self._call(function, args, kwargs)
        run = functools.partial(self._call, function, args, kwargs)
        return intercepted("call", run, function, args, kwargs)

    def _call(self, function: Callable, args: tuple, kwargs: dict[str, object]) -> Any:
        if function in _ATTRIBUTES and len(args) + len(kwargs) == 1:
            return getattr(self, _ATTRIBUTES[function])
        ours, detail = DIFFERENTIABLE.get(function), ""
        if ours is not None and not modes.current.in_hook:
            result = _attempt(ours, args, kwargs)
            if result is NotImplemented and len(args) > 2:  # Ours take ``dtype`` by name.
                result = _attempt(ours, args[:2], signatures.by_name(function, args) | kwargs)
            if result is not NotImplemented:
                if runtime.local.watch is None:
                    return result
                return dispatch.in_capture(function, args, kwargs, result)
            detail = _listed(kwargs) or " with these arguments"
        if runtime.active and function in ON_DEVICE:
            result = _attempt(ON_DEVICE[function], args, kwargs)
            if result is not NotImplemented:
                return result
        module = function.__module__.replace("numpy", "np", 1)
        return call_plain(f"{module}.{function.__name__}{detail}", function, args, kwargs)

    def __getitem__(self, index: object) -> Any:
        return DIFFERENTIABLE[operator.getitem](self, index)

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __contains__(self, value: object) -> bool:
        return to_value(value) in self._host_value()

    def __float__(self) -> float:
        refuse_if_strict(
            "float(node), as in math.sin, np.array([a, b]) or a[i] = x,", self._tracked
        )
        return float(self._host_value().item())

    def __complex__(self) -> complex:
        refuse_if_strict("complex(node)", self._tracked)
        return complex(self._host_value().item())

    def __format__(self, spec: str) -> str:
        values = self._host_value()
        return format(values.item() if spec and self.size == 1 else values, spec)

    def __repr__(self) -> str:
        name, values = type(self).__name__, self._host_value()
        body = np.array2string(values, separator=", ", prefix=f"{name}(")
        return f"{name}({body}, dtype={self.dtype})"

    def _shared(self, error: type[Exception] | None = None) -> Array:
        if error and would_lose_gradient(self):
            raise error(
                f"sharing a {type(self).__name__} {self.shape} that has history would lose its "
                "gradient; share it inside `with rm.no_grad()` to leave the graph on purpose"
            )
        return fusion.force(self._device_value()) if self._is_on_device() else to_value(self)

    def _repr_html_(self) -> str:
        facts = [str(self.shape), self.dtype.name, "CPU" if self._device is None else "GPU"]
        if self._tracked:
            facts.append("has history" if self._record.inputs else "being trained")
        return array_html(type(self).__name__, facts, self._host_value)

    @property
    def __pandas_priority__(self) -> int:
        """Above a DataFrame's if there is history to keep, so that ``series - node`` is our op."""
        return 5000 if would_lose_gradient(self) else 0

    @property
    def __array_priority__(self) -> float:
        """What pandas asks in ``np.maximum(series, node)``."""
        return _AbovePandas() if would_lose_gradient(self) else 0.0

    @property
    def mT(self) -> Any:
        return np.swapaxes(self, -1, -2)

    @property
    def flat(self) -> Any:
        return self.reshape(-1)

    def transpose(self, *axes: Any) -> Any:
        """Permute the axes, given one by one or as one sequence."""
        one = len(axes) == 1 and not isinstance(axes[0], (int, np.integer))
        return DIFFERENTIABLE[np.transpose](self, axes[0] if one else axes or None)

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        """The same elements in another shape, given axis by axis or as one sequence."""
        shape = shape[0] if len(shape) == 1 else shape
        return (np.reshape if kwargs else DIFFERENTIABLE[np.reshape])(self, shape, **kwargs)

    def flatten(self, order: Any = "C") -> Any:
        return np.ravel(self, order)

    def compress(self, condition: Any, axis: int | None = None) -> Any:
        return np.compress(condition, self, axis)

    def astype(self, dtype: DTypeLike, *args: object, **kwargs: object) -> Any:
        """A Node of another float or complex type; for other types a plain array."""
        return np.astype(self, dtype)

    def to_device(self, device: object, /, *, stream: object = None) -> Array:
        if device != "cpu":
            raise ValueError(f"to_device: cannot move to {device!r}; use set_cuda_active")
        return self.to_cpu()


def _listed(kwargs: dict[str, object]) -> str:
    return f" with {', '.join(f'{key}=' for key in kwargs)}" if kwargs else ""


def _only_numpy_takes(args: Sequence[object]) -> bool:
    """Whether a masked or complex array is among the arguments, and no history."""
    foreign = np.ma.MaskedArray | complex
    return not would_lose_gradient(args) and any(
        isinstance(value, foreign) or getattr(getattr(value, "dtype", None), "kind", None) == "c"
        for value in trees.leaves(args)
    )


def _instead(error: TypeError, ufunc: np.ufunc, *inputs: Any) -> Any:
    """NumPy's own result for operands that our op refused, if that loses no gradient."""
    if not _only_numpy_takes(inputs):
        raise error
    return ufunc(*to_values(inputs))


def _attempt(
    implementation: Callable[..., Any], args: Sequence[object], kwargs: dict[str, Any]
) -> Any:
    """Call our version; NotImplemented if it does not take these arguments."""
    if kwargs:
        kwargs = {k: v for k, v in kwargs.items() if v is not _NO_EFFECT.get(k, np._NoValue)}  # type: ignore[attr-defined]
        if "dtype" in kwargs:
            dtype = np.dtype(kwargs.pop("dtype"))
            if not is_float(dtype) and dtype.kind != "c":
                return NotImplemented
            args, kwargs = trees.map_leaves(
                lambda node: node.astype(dtype), (args, kwargs), Storage
            )
    try:
        return implementation(*args, **kwargs)
    except TypeError:
        if _only_numpy_takes(args) or not signatures.takes(implementation, args, kwargs):
            return NotImplemented
        raise


def _ufunc_with_options(ufunc: np.ufunc, method: str, inputs: tuple, kwargs: dict) -> Any:
    kwargs = {key: value for key, value in kwargs.items() if key not in _ABOUT_MEMORY}
    if dispatch.in_place and kwargs.keys() == {"out"} and ufunc in OPERATORS.values():
        return dispatch.in_place(ufunc, inputs, *kwargs["out"])
    ours = DIFFERENTIABLE.get(ufunc if method == "__call__" else getattr(np.ufunc, method))
    if ours is None or not (ufunc in DIFFERENTIABLE or method == "outer"):
        return NotImplemented
    if method != "__call__":
        return _attempt(ours, (ufunc, *inputs), kwargs)
    # An op would take any keyword as an option of its own.
    return _attempt(ours if ufunc is np.vecdot else lambda *args: ours(*args), inputs, kwargs)


def by_ufuncs(cls: C) -> C:
    """Have a class's operators call the ufuncs. A Node's own go straight to the ops."""
    for name in *UNARY, *(f"__{side}{name}__" for name in OPERATORS for side in ("", "r")):
        setattr(cls, name, vars(cls).get(name, getattr(NDArrayOperatorsMixin, name)))
    return cls


def _install(name: str, member: Callable[..., Any]) -> None:
    member.__name__ = member.__qualname__ = name
    setattr(Members, name, member)


def _rebound(old: Any, new: Any) -> Any:
    """Follow ``+=`` on a gradient, which is a Node on the GPU but changes in place on the CPU."""
    if runtime.local.watch is not None:
        runtime.local.watch.rebinds(old)
    grads, key = old._stands_in or (lambda: None, 0)
    if (held := grads()) is not None and held._results[key] is old:
        held._results[key], new._stands_in = new, old._stands_in
    if modes.current.updating and not old._auto_update:
        if old._stepped_at not in (None, runtime.backward_passes):
            modes.complain(
                "`v += x` and `v *= x` bind the name v to a new Node, so the optimizer's state has "
                "not changed since its last step; store the result, as in state[key] = v"
            )
        old._stepped_at = runtime.backward_passes
    return new


def _route_operator(name: str, ufunc: np.ufunc) -> None:
    def forward(self: Members, other: object) -> Any:
        if type(other) is np.matrix and ufunc is np.multiply:
            modes.complain(
                "node * np.matrix is elementwise here, but a matrix product in NumPy; write "
                "node @ np.asarray(matrix) or node * np.asarray(matrix)"
            )
        try:
            return DIFFERENTIABLE[ufunc](self, other)
        except TypeError as error:
            return _instead(error, ufunc, self, other)

    def rebind(self: Any, other: object) -> Any:  # ``+=`` gives a new Node.
        for switches in self._owners if name in ("add", "sub") else ():
            switches.note_step(self, other)
        return _rebound(self, getattr(self, forward.__name__)(other))

    _install(f"__i{name}__", rebind)
    _install(f"__{name}__", forward)
    _install(f"__r{name}__", lambda self, other: forward(other, self))


def _route_unary(name: str, function: object) -> None:
    def member(self: Members) -> Any:
        return DIFFERENTIABLE[function](self)

    setattr(Members, name, property(member) if name in _PROPERTIES else member)


def _route_rounding(rule: Callable) -> None:
    _install(f"__{rule.__name__}__", lambda self, *how: rule(self._host_value().item(), *how))


def _route_function(name: str) -> None:
    function = getattr(np, name)
    is_ufunc = isinstance(function, np.ufunc)

    def member(self: Members, *args: object, **kwargs: object) -> Any:
        if is_ufunc or function not in DIFFERENTIABLE:
            return function(self, *args, **kwargs)
        return self.__array_function__(function, (), (self, *args), kwargs)

    _install(name, member)


def _route(name: str) -> None:
    def member(self: Members, *args: object, **kwargs: object) -> Any:
        if name in ("item", "tolist"):
            refuse_if_strict(f"node.{name}()", self._tracked)
        if name in PLAIN_VALUED:
            return getattr(to_value(self), name)(*args, **kwargs)
        if name == "view" and (self._tracked or runtime.local.watch is not None):
            y = DIFFERENTIABLE[np.ndarray.view](self, *args, **kwargs)
            if y is not NotImplemented:
                return y
        if name in WITHOUT_HISTORY:
            return call_plain(f"Node.{name}", getattr(np.ndarray, name), (self, *args), kwargs)
        raise _in_place(f"Node.{name}")

    _install(name, member)


def _in_place(what: str) -> ValueError:
    return ValueError(
        f"{what} would change a Node in place; use the NumPy function that returns a new array, "
        "or work on as_ndarray()"
    )


def _route_attribute(name: str) -> None:
    def fetch(self: Members) -> Any:
        return getattr(to_value(self), name)

    def refuse(self: Members, value: object) -> None:
        raise _in_place(f"assigning to Node.{name}")

    getter = fetch if name in RAW_MEMORY else getattr(np.ndarray, name).__get__
    setattr(Members, name, property(getter, refuse))


for _name, _ufunc in OPERATORS.items():
    _route_operator(_name, _ufunc)
for _name, _function in (UNARY | _PROPERTIES).items():
    _route_unary(_name, _function)
for _rule in (int, round, math.floor, math.ceil):
    _route_rounding(_rule)
for _name in SAME_AS_FUNCTION:
    _route_function(_name)
for _name in (*PLAIN_VALUED, *WITHOUT_HISTORY, *IN_PLACE):
    _route(_name)
for _name in (*RAW_MEMORY, *FIXED):
    _route_attribute(_name)
