"""Boolean inputs, which the model must see as booleans although only Nodes are traced."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...base import trees
from ...core import Node

_LOGIC: dict[np.ufunc, Any] = {
    **dict.fromkeys((np.logical_and, np.bitwise_and, np.multiply), np.minimum),
    **dict.fromkeys((np.logical_or, np.bitwise_or, np.add), np.maximum),
    **dict.fromkeys((np.logical_xor, np.bitwise_xor, np.not_equal), lambda a, b: abs(a - b)),
    **dict.fromkeys((np.logical_not, np.invert), lambda a: 1 - a),
    np.equal: lambda a, b: 1 - abs(a - b),
}


class TracedMask(np.ndarray):
    """A boolean array that repeats all that is done to it on a traced Node of zeros and ones.

    What it cannot follow has no ``traced``. That is a constant, which the probes find to vary.
    """

    traced: Node | None = None

    @classmethod
    def of(cls, node: Node) -> "TracedMask":
        mask = (np.ndarray.view(node, np.ndarray) != 0).view(cls)
        mask.traced = node
        return mask

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: object) -> Any:
        if ufunc in _LOGIC and method == "__call__" and not kwargs and _is_logic(ufunc, inputs):
            numbers = [x if isinstance(x, Node) else np.asarray(x, float) for x in as_nodes(inputs)]
            return _like_mask(_LOGIC[ufunc](*numbers))
        return getattr(ufunc, method)(*as_nodes(inputs), **as_nodes(kwargs))

    def __array_function__(
        self, function: Callable, types: Iterable[type], args: tuple, kwargs: dict[str, object]
    ) -> Any:
        result = function(*as_nodes(args), **as_nodes(kwargs))
        if not isinstance(result, Node) or trees.leaves((args, kwargs), Node):
            return result
        plain_args, plain_kwargs = as_arrays((args, kwargs))
        is_boolean = function(*plain_args, **plain_kwargs).dtype == bool
        return TracedMask.of(result) if is_boolean else result

    def astype(self, dtype: DTypeLike | None, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        if self.traced is None:
            return np.asarray(self).astype(dtype, *args, **kwargs)
        return self if np.dtype(dtype) == bool else self.traced

    def copy(self, order: Any = None) -> "TracedMask":
        return self

    def any(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        return _like_mask(np.max(as_nodes(self), *args, **kwargs))

    def all(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        return _like_mask(np.min(as_nodes(self), *args, **kwargs))

    @property
    def T(self) -> Any:
        return self.transpose()


def _following(name: str, finish: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda self, *a, **k: finish(operator.methodcaller(name, *a, **k)(as_nodes(self)))


def _like_mask(result: Any) -> Any:
    return TracedMask.of(result) if isinstance(result, Node) else result.astype(bool)


def _is_logic(ufunc: np.ufunc, inputs: tuple) -> bool:
    """Whether all inputs are truth values; in a comparison, 0 and 1 count as such."""
    compares = ufunc in (np.equal, np.not_equal)
    return all(
        np.asarray(x).dtype == bool or (compares and np.isscalar(x) and x in (0, 1)) for x in inputs
    )


def as_arrays(tree: object) -> Any:
    """The tree with each `TracedMask` replaced by its plain booleans."""
    return trees.map_leaves(np.asarray, tree, TracedMask)


def as_nodes(tree: object) -> Any:
    """The tree with each `TracedMask` replaced by its Node."""
    return trees.map_leaves(
        lambda m: np.asarray(m) if m.traced is None else m.traced, tree, TracedMask
    )


for _name in "__getitem__ reshape transpose swapaxes squeeze ravel flatten repeat".split():
    setattr(TracedMask, _name, _following(_name, _like_mask))
for _name in "sum mean cumsum".split():
    setattr(TracedMask, _name, _following(_name, lambda result: result))
