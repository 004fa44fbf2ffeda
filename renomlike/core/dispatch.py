"""Which NumPy calls differentiate, and what happens to all the others."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from ..base import trees
from ..base.dtypes import complex_of, has_floats, holds_exactly
from ..base.types import Array
from ..cuda import GPUValue, arrays, runtime
from . import modes
from .interception import interceptable
from .modes import complain
from .storage import Storage, raw_of

F = TypeVar("F", bound=Callable[..., Any])

DIFFERENTIABLE: dict[Any, Callable[..., Any]] = {}
"""Our version of each NumPy ufunc and function. Ops fill it as they are defined."""

ON_DEVICE: dict[Any, Callable[..., Any]] = {}
"""Calls that give plain values, in versions for the GPU. They may give NotImplemented."""

LIKE: dict[Any, Callable[..., Any]] = {}
"""Our version of each function that takes only the shape and the type from its first argument."""

RECOGNISERS: list[Callable[[np.ufunc], None]] = []
"""Each may enter a ufunc of a library that we do not import, when it is first called on a Node."""

SHAPE_ONLY = frozenset(
    {np.shape, np.ndim, np.size, np.result_type}
    | {np.common_type, np.diag_indices_from, np.tril_indices_from, np.triu_indices_from}
    | {np.iscomplexobj, np.isrealobj, np.can_cast, np.shares_memory, np.may_share_memory}
)
"""Functions that do not look at the values, so need not wait for the device."""

PLAIN = frozenset(
    {np.histogram, np.histogram_bin_edges, np.histogram2d, np.histogramdd, np.spacing}
)
"""Functions with float results that nobody differentiates, unless by their ``weights``."""

WRITERS = frozenset({np.copyto, np.put, np.place, np.putmask, np.put_along_axis, np.fill_diagonal})

in_place: Callable[[np.ufunc, tuple, Any], Any] | None = None
"""What ``plain += node`` gives, from the inputs and ``out``. `compat` sets it."""

in_capture: Callable[[Callable, tuple, dict, Any], Any]
"""What a captured step gets for the results of our version of a function. `capture` sets it."""


def implements(*functions: Callable) -> Callable[[F], F]:
    """Register what NumPy's ``functions`` do on Nodes. It gets the caller's arguments."""

    def register(implementation: F) -> F:
        DIFFERENTIABLE.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def recognised(ufunc: np.ufunc) -> bool:
    """Whether a ufunc that was not in the table is there now."""
    if ufunc in DIFFERENTIABLE or ufunc in ON_DEVICE:
        return False
    for recognise in RECOGNISERS:
        recognise(ufunc)
    return ufunc in DIFFERENTIABLE


def to_value(x: object) -> Any:
    """A Node's values as a plain read-only array. Anything else passes through.

    That of a Variable is a view, which an update changes; ``as_ndarray()`` gives a copy.

    Example:
        >>> rm.to_value(rm.Node([1, 2]))
        array([1., 2.], dtype=float32)
    """
    if not isinstance(x, Storage):
        return x
    view = x._host_value().view()
    view.setflags(write=False)
    return view


def to_values(tree: object) -> Any:
    """`to_value` of each Node in nested arguments."""
    return trees.map_leaves(to_value, tree, Storage)


def copy_of(name: str, value: Any, dtype: DTypeLike) -> Array:
    """A private raw copy of an array, number, Node or GPUValue, on the device where it is."""
    if isinstance(value, Storage | GPUValue) or runtime.is_cupy(value):
        dtype = complex_of(np.dtype(dtype)) if value.dtype.kind == "c" else np.dtype(dtype)
        return arrays.copy(arrays.cast(raw_of(value, value.dtype), dtype))
    value = np.asanyarray(to_values(value))
    floats = arrays.as_floats(name, value, dtype).copy(order="K")
    if value.dtype.kind in "iu" and not holds_exactly(floats, value):
        complain(
            f"{name}: {floats.dtype} cannot hold these integers exactly; keep ids in an int array, "
            "set precision=np.float64, or convert them to floats first"
        )
    return floats


def would_lose_gradient(value: object) -> bool:
    return modes.current.recording and any(node._tracked for node in trees.leaves(value, Storage))


def report_assignment(value: object) -> None:
    if would_lose_gradient(value):
        complain(
            "assignment: the values have history, which an array that is written to cannot keep; "
            "use `d = rm.index_set(d, index, values)` or np.stack, or assign values.as_ndarray()"
        )


def not_differentiable(name: str) -> TypeError:
    return TypeError(
        f"{name} cannot be differentiated, and its argument is a Node with history; "
        "call it on node.as_ndarray() to leave the graph on purpose"
    )


def writes(name: str, function: Callable) -> bool:
    """Whether it changes its first argument."""
    return function in WRITERS or name.endswith(".at")


@interceptable
def call_plain(name: str, function: Callable, args: Any, kwargs: dict[str, object]) -> Any:
    """Compute on the plain values, unless that would lose a gradient."""
    if function in SHAPE_ONLY:
        args, kwargs = trees.map_leaves(np.asarray, (args, kwargs), Storage)
        return function(*args, **kwargs)
    if function in LIKE and args:
        function, args = functools.partial(LIKE[function], args[0]), args[1:]
    out = kwargs.get("out")
    in_first = writes(name, function)
    if in_first or out is not None:
        if trees.leaves((out, args[:1] if in_first else None), Storage):
            raise ValueError(
                f"{name}: cannot write into a Node, which is read-only; use the result"
            )
        if (in_first or has_floats(out)) and would_lose_gradient((args, kwargs)):
            raise TypeError(
                f"{name} would write a Node with history into a plain array, losing its gradient; "
                "write `a = a + node` for `a += node` and np.where for where=, use rm.index_set, "
                "or pass node.as_ndarray()"
            )
    result = function(*map(to_values, args), **(kwargs and to_values(kwargs)))
    followed = kwargs.get("weights") if function in PLAIN else (args, kwargs)
    if has_floats(result) and would_lose_gradient(followed):
        raise not_differentiable(name)
    return result
