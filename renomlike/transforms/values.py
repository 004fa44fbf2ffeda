"""What goes into and comes out of the transforms."""

import cmath
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..base import trees
from ..base.dtypes import is_inexact, refuse_matrix
from ..base.scopes import without_collection
from ..base.types import Array
from ..core import Node, constant, graph, modes
from ..core.inputs import plain_value
from ..core.interception import Interceptor, Run, intercepting
from ..core.modes import GradientError
from ..core.node import as_constant
from ..cuda import runtime
from ..cuda.gpuvalue import GPUValue
from ..ops.math.pinned import PinnedArray


def require_function(name: str, fun: object) -> None:
    if not callable(fun):
        raise TypeError(
            f"{name}: needs a function but got a {type(fun).__name__}; write rm.{name}(f)(x), or "
            "for a Node's own graph node.grad()"
        )


def as_array(name: str, value: Any, copy: bool = True) -> Array:
    """A Node of the value's own type or, for integers and booleans, a plain array."""
    if isinstance(value, Node):
        return value
    refuse_matrix(name, value)
    on_device = isinstance(value, GPUValue) or runtime.is_cupy(value)
    array = value if on_device or isinstance(value, np.ndarray) else np.asarray(value)
    if is_inexact(array.dtype):
        dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
        raw = plain_value(name, array, dtype, runtime.active)
        return as_constant(raw if runtime.active else raw.astype(dtype, order="K", copy=copy))
    if array.dtype.kind not in "iub":
        if isinstance(value, np.ndarray):
            raise TypeError(f"{name}: got an array of {array.dtype}; join numbers with np.stack")
        raise TypeError(
            f"{name}: got a {type(value).__name__} where it needs numbers or arrays, which may be "
            "nested in lists, tuples and dicts; let the function close over anything else"
        )
    return np.asarray(array) if isinstance(array, PinnedArray) else array


def precision_for(arrays: Sequence[Array]) -> type | None:
    """float64 if that is all that a function is given, so that its constants are not rounded."""
    types = {x.dtype.char for x in arrays if isinstance(x, Node) and is_inexact(x.dtype)}
    return np.float64 if types and types <= {"d", "D"} else modes.current.precision


def beneath(node: Array) -> Array:
    """The Node of all the examples, if `vmap` has mapped this one."""
    return getattr(node, "_values", node)


def has_history(tree: object, since: int, own: Any = ()) -> bool:
    """Whether its Nodes depend on anything that is being differentiated, other than ``own``."""
    nodes: list[Any] = [beneath(node) for node in trees.leaves(tree, Node) if node._tracked]
    _, ends, _ = graph.behind([node._as_vertex() for node in nodes], since)
    mine = set(map(id, own))
    return modes.current.recording and any(end._tracked and id(end) not in mine for end in ends)


def unseen(values: np.ndarray) -> Node:
    """A constant over memory that nothing else shares, which `as_results` gives away uncopied."""
    node = as_constant(values)
    vars(node)["_is_unseen"] = True
    return node


def as_results(tree: object, keep_history: bool) -> Any:
    """Nodes if they have history to keep, are mapped, or are being captured; else plain arrays."""

    def result(node: Node) -> Array:
        is_unseen = vars(node).pop("_is_unseen", False)
        if keep_history:
            return node
        if beneath(node) is not node or runtime.local.watch is not None:
            return constant(node) if node._tracked else node
        return node._host if is_unseen else node.as_ndarray()

    return trees.map_leaves(result, tree, Node)


def _holds_nan(tree: object) -> bool:
    found = trees.leaves(tree, np.ndarray | np.generic | float)
    for leaf in {id(each): beneath(each) for each in found}.values():
        values = leaf._host if isinstance(leaf, Node) else np.asarray(leaf)
        if values is None or values.dtype.kind not in "fc":
            continue
        if cmath.isnan(np.minimum.reduce(values, None, initial=0) if values.ndim else values):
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
            revealed = node._as_vertex()._with_value(node.as_ndarray())
        np.ndarray.setflags(revealed, write=True)  # Compiled code often refuses read-only memory.
        return revealed


class Outcome(NamedTuple):
    """One run of a transform.

    Attributes:
        result: What the transform gives.
        values: What the function gave.
        is_constant: Whether the graph says that those depend on none of its arguments.
    """

    result: Any
    values: Any = None
    is_constant: bool = False

    def holds_nan(self) -> bool:
        """A mapped result is left to `vmap`, which would go through it a second time."""
        results = [y for y in trees.leaves(self.result) if beneath(y) is y]
        return _holds_nan([*results, self.values])


def _plain(leaf: Array) -> np.ndarray:
    values = beneath(leaf)
    return values.as_ndarray() if isinstance(values, Node) else values


def _agree(first: Outcome, second: Outcome) -> bool:
    """Whether the values are equal, but for the rounding that fusion changes."""
    ours, theirs = (
        [_plain(leaf) for leaf in trees.leaves(each.values, np.ndarray)] for each in (first, second)
    )
    return [a.shape for a in ours] == [b.shape for b in theirs] and all(
        np.allclose(a, b, 1e-2, 1e-5) for a, b in zip(ours, theirs, strict=True)
    )


def transformed(name: str, fun: Callable, run: Callable[[tuple, dict], Outcome]) -> Callable:
    """What a transform gives: ``run(args, kwargs)`` under the function's name, with its check."""

    @functools.wraps(fun, updated=())
    def checked(*args: object, **kwargs: object) -> Any:
        return without_losses(name, lambda: run(args, kwargs))

    return checked


def without_losses(name: str, run: Callable[[], Outcome]) -> Any:
    """The result of ``run()``, unless it shows that code read a Node behind our back.

    Such code reads NaN. It fails on that, as SciPy's solvers do; or the NaN reaches the result; or
    a comparison swallows it and leaves a constant, as ``np.where(np.asarray(x) > 0, 1, 0)`` does.
    """
    if modes.current.real_values or runtime.local.watch is not None:
        return without_collection(run).result
    try:
        outcome = without_collection(run)
    except (ValueError, RuntimeError, AssertionError) as error:
        if isinstance(error, GradientError) or not _succeeds_with_real_values(run):
            raise
        raise _read_unseen(name) from error
    has_nan = outcome.holds_nan()
    if not (has_nan or outcome.is_constant):
        return outcome.result
    with _real_values():
        again = run()
        # A function that draws random numbers does not even agree with itself.
        changed = not has_nan and not _agree(outcome, again) and _agree(again, run())
    if not changed and (again.holds_nan() or not has_nan):
        return outcome.result
    raise _read_unseen(name)


@contextlib.contextmanager
def _real_values() -> Iterator[None]:
    """For a trial, which must not use up random numbers."""
    draws = np.random.get_state()
    try:
        with modes.using(real_values=True), intercepting(_Revealing()):
            yield
    finally:
        np.random.set_state(draws)


def _succeeds_with_real_values(run: Callable[[], Outcome]) -> bool:
    with contextlib.suppress(Exception), _real_values():
        run()
        return True
    return False


def _read_unseen(name: str) -> GradientError:
    return GradientError(
        f"{name}: the function gives a Node to code that reads its memory, where the gradient "
        "cannot follow: np.asarray(x), np.array([a, b]), plain.dot(x), plain[i] = x, SciPy or the "
        "like; use np.stack or np.block, np.dot(plain, x), rm.index_set or renomlike.scipy. A "
        "subclass such as np.memmap takes over NumPy's functions if it comes first; pass "
        "np.asarray of it"
    )
