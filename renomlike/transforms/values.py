"""What goes into and comes out of the transforms."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..base import trees
from ..base.dtypes import is_float
from ..base.types import Array
from ..core import Node, constant, graph, modes
from ..core.inputs import as_constant, plain_value
from ..core.interception import Interceptor, Run, intercepting
from ..core.strictness import GradientError
from ..cuda import runtime
from ..cuda.gpuvalue import GPUValue


def require_function(name: str, fun: object) -> None:
    if not callable(fun):
        raise TypeError(
            f"{name}: needs a function but got a {type(fun).__name__}; write rm.{name}(f)(x), or "
            "for a Node's own graph node.grad()"
        )


def is_inexact(dtype: np.dtype) -> bool:
    return is_float(dtype) or dtype.kind == "c"


def as_array(name: str, value: Any) -> Array:
    """A Node of the value's own type or, for integers and booleans, a plain array."""
    if isinstance(value, Node):
        return value
    on_device = isinstance(value, GPUValue) or runtime.is_cupy(value)
    array = value if on_device or isinstance(value, np.ndarray) else np.asarray(value)
    if is_inexact(array.dtype):
        raw = plain_value(name, array, array.dtype, runtime.active)
        return as_constant(raw if runtime.active else raw.astype(array.dtype, order="K"))
    if array.dtype.kind not in "iub":
        raise TypeError(
            f"{name}: got a {type(value).__name__} where it needs numbers or arrays, which may be "
            "nested in lists, tuples and dicts; let the function close over anything else"
        )
    return array


def beneath(node: Array) -> Array:
    """The Node of all the examples, if `vmap` has mapped this one."""
    return getattr(node, "_values", node)


def has_history(tree: object, since: int, own: Any = ()) -> bool:
    """Whether its Nodes depend on anything that is being differentiated, other than ``own``."""
    nodes = trees.leaves([beneath(node) for node in trees.leaves(tree, Node)], Node)
    _, ends, _ = graph.behind([node._as_vertex() for node in nodes], since)
    mine = set(map(id, own))
    return modes.current.recording and any(end._tracked and id(end) not in mine for end in ends)


def as_results(tree: object, keep_history: bool) -> Any:
    """Nodes if they have history to keep, are mapped, or are being captured; else plain arrays."""

    def result(node: Node) -> Array:
        if keep_history:
            return node
        if beneath(node) is not node or runtime.local.watch is not None:
            return constant(node) if node._tracked else node
        return node.as_ndarray()

    return trees.map_leaves(result, tree, Node)


def _holds_nan(tree: object) -> bool:
    for leaf in map(beneath, trees.leaves(tree, np.ndarray | np.generic | float)):
        values = leaf._host if isinstance(leaf, Node) else np.asarray(leaf)
        if values is not None and values.dtype.kind in "fc" and np.isnan(values.min(initial=0)):
            return True
    return False


class _Revealing(Interceptor):
    """Gives each result its values in host memory, in place of the NaN placeholder."""

    def forward(self, op: type, inputs: tuple, options: dict[str, object], run: Run) -> Any:
        return trees.map_leaves(self._revealed, run(), Node)

    @staticmethod
    def _revealed(node: Node) -> Node:
        if beneath(node) is not node:
            return node
        with modes.using(strict=False):
            return node._as_vertex()._with_value(node.as_ndarray())


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """A graph has no cycles, yet looking for them takes 40% of the time of a long one."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def without_losses(name: str, run: Callable[[], tuple[Any, Any]]) -> Any:
    """The first of ``run()``, unless NaN in either shows that code read a Node behind our back."""
    with _without_collection():
        outcome = run()
    if modes.current.real_values or runtime.local.watch is not None or not _holds_nan(outcome):
        return outcome[0]
    with modes.using(real_values=True), intercepting(_Revealing()):
        if _holds_nan(run()):
            return outcome[0]
    raise GradientError(
        f"{name}: the function gives a Node to code that reads its memory, where the gradient "
        "cannot follow: np.asarray(x), np.array([a, b]), plain.dot(x), plain[i] = x, SciPy or the "
        "like; use np.stack, np.dot(plain, x), rm.index_set or renomlike.scipy"
    )
