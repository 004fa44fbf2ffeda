"""The backward pass, and the gradients that it leaves."""

import functools
import weakref
from collections import Counter
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import numpy as np

from ..base.dtypes import FLOAT32, promote
from ..base.types import Array
from ..cuda import runtime
from ..cuda.gpuvalue import GPUValue
from ..cuda.lowering import fusion
from ..cuda.lowering.fusion import Pending
from . import arrays, modes
from .record import clock
from .storage import Storage

_AGE = attrgetter("attrs._recorded_at")
_REQUIRED: Any = object()
_RAW_TYPES: set[type] = {np.ndarray}  # CuPy's joins them once it is seen.
DECAY_LATER: Any = object()  # As ``weight_decay``: the caller will call `Grads._decay` itself.


def raw_of(value: Any, dtype: np.dtype) -> Array:
    """The raw values behind a gradient, in whatever form it was given."""
    if isinstance(value, Storage):
        return value._value_at_hand()
    if isinstance(value, GPUValue):
        return value._array
    if isinstance(value, Pending) or runtime.is_cupy(value):
        _RAW_TYPES.add(type(value))
        return value
    return arrays.as_floats("grad", value, promote(dtype, FLOAT32))


class Grads:
    """The gradients from one call of `Node.grad`, and the context that hooks are given.

    Example:
        >>> w = rm.Variable([1.0, 2.0])
        >>> grads = rm.sum(w * w).grad()
        >>> grads.get(w)
        array([2., 4.], dtype=float32)
        >>> grads.update(rm.Sgd(lr=0.1, momentum=0))
        >>> w
        Variable([0.8, 1.6], dtype=float32)
    """

    def __init__(self, create_graph: bool = False) -> None:
        self._create_graph = create_graph
        self._sums: dict[int, Any] = {}  # Gradients on their way, by the id of a vertex.
        self._results: dict[int, Any] = {}  # Finished ones, by the id of a node.
        self._nodes: dict[int, Any] = {}  # Keeps those ids valid.
        self._handed_out: set[int] = set()
        self._scheduled: set[int] = set()
        self._visiting: Any = None
        self._finished = False
        self._has_overrides = False  # Whether a node in the graph has its own `_update_diff`.
        self._auto_updates: list[Any] = []
        self._expected: dict[int, int] = {}  # How many contributions, by the id of a vertex.
        self._received: dict[int, int] = {}

    @property
    def _refcounts(self) -> Counter[int]:  # ReNom's name, as is the next.
        return self._by_node(self._expected)

    @property
    def _backwards(self) -> Counter[int]:
        # Built-in ops count their contributions only if an override waits for them.
        return self._by_node(self._received if self._has_overrides else self._expected)

    def _by_node(self, counts: dict[int, int]) -> Counter[int]:
        """Counts by vertex, under the ids of the nodes that the user holds."""
        held = {id(node._as_vertex()): key for key, node in self._nodes.items()}
        return Counter({held.get(key, key): count for key, count in counts.items()})

    # ---- The backward pass ----

    def _collect(self, root: Any) -> list[Any]:
        """The graph behind ``root``, oldest first."""
        nodes, counts = [root], self._expected
        counts[id(root)], self._has_overrides = 1, root._has_own_update
        for node in nodes:
            for edge in node.attrs._edges:
                if edge.attrs._freed_at and edge.attrs._freed_at > node.attrs._recorded_at:
                    raise ValueError(
                        f"grad: the graph behind {type(edge).__name__} {edge.shape} was freed by "
                        "an earlier grad(); pass detach_graph=False to that call, or add the losses"
                    )
                key = id(edge)
                if key in counts:
                    counts[key] += 1
                else:
                    counts[key] = 1
                    nodes.append(edge)
                    if edge._has_own_update:
                        self._has_overrides = True
        nodes.sort(key=_AGE)
        return nodes

    def _run(self, root: Any, initial: Any, detach: bool, kwargs: dict[str, Any]) -> None:
        """Visit the newest node first, so that every consumer comes before its inputs."""
        nodes, now, sums = self._collect(root._as_vertex()), next(clock), self._sums
        plain = not (kwargs or modes.current.observers)
        self.add(root, initial)
        try:
            while nodes and nodes[-1].attrs._recorded_at:
                self._visiting = node = nodes.pop()
                attrs, key = node.attrs, id(node)
                dy = sums.get(key)
                if attrs._edges:
                    if dy is not None:
                        if plain and not self._scheduled:
                            node.backward(self, dy)
                        else:
                            self._visit(node, dy, kwargs)
                    if detach:
                        attrs.clear()
                        attrs._freed_at = now
                if dy is None:
                    continue
                del sums[key]
                # The graph has let go, so a node that outlives us is held by the user.
                holder = node._origin or weakref.ref(node)
                self._visiting = node = None
                node = holder()
                if node is not None:
                    self._keep(node, dy)
            self._keep_leaves(nodes)
        except MemoryError as error:
            if attrs._on_gpu:
                raise runtime.out_of_memory(f"grad of {type(node).__name__}", error) from None
            raise
        finally:
            self._visiting, self._finished = None, True

    def _keep_leaves(self, leaves: list[Any]) -> None:
        """Finish with the nodes that no op made: the Variables, and others that the user holds."""
        while leaves:
            node = leaves.pop()
            gradient = self._sums.pop(id(node), None)
            if gradient is None:
                continue
            if not node._auto_update:
                holder, node = weakref.ref(node), None
                node = holder()
            if node is not None:
                self._keep(node, gradient)

    def _visit(self, node: Any, dy: Any, kwargs: dict[str, Any]) -> None:
        step = node._propagate if id(node) in self._scheduled else node.backward
        self._visiting = node
        modes.observed("backward", functools.partial(step, self, dy, **kwargs), node, dy, self)

    def _schedule(self, node: Any, dy: Any) -> None:
        """Note a ``backward`` call from a user's ``_update_diff``; the loop will make it."""
        vertex = node._as_vertex()
        self._sums[id(vertex)] = self._fit(vertex, dy)
        self._scheduled.add(id(vertex))

    def _keep(self, node: Any, gradient: Any) -> None:
        key = id(node)
        if key not in self._nodes:
            self._nodes[key] = node
            if node._auto_update:
                self._auto_updates.append(node)
        else:
            self._handed_out.discard(key)
        self._results[key] = gradient

    def _decay(self, default: float | None) -> None:
        if default is DECAY_LATER:
            return
        for key, node in self._nodes.items():
            if not (default or node.weight_decay):
                continue
            rate = default if node.weight_decay == 0 else node.weight_decay
            if not rate:
                continue
            dy = self._results[key]
            if self._create_graph:
                # Unlike the node itself, this is recorded outside ``train()`` too.
                dy = dy + rate * node._with_value(arrays.copy(node._value_at_hand()))
            elif runtime.on_device(dy):
                operands = dy, float(rate), node._lend(node._device_value())
                dy = fusion.force(fusion.defer("{0} + {1} * {2}", operands, dy.shape, dy.dtype))
            else:
                dy = dy + float(rate) * node._host_value()
            self._results[key] = dy

    def _fit(self, node: Any, dy: Any) -> Any:
        """The gradient with the node's shape and type; broadcasting is undone here."""
        if self._create_graph:
            return node._fit_recorded(dy)
        if type(dy) not in _RAW_TYPES:
            dy = raw_of(dy, node.dtype)
        if dy.shape == node.shape:
            return dy if dy.dtype == node.dtype else arrays.cast(dy, node.dtype)
        if arrays.broadcast_axes(node.shape, dy.shape) is not None:
            return arrays.sum_to(dy, node.shape, node.dtype)
        if arrays.broadcast_axes(dy.shape, node.shape) is not None:
            return arrays.broadcast_to(arrays.cast(dy, node.dtype), node.shape)
        source = "" if self._visiting is None else f" of {type(self._visiting).__name__}"
        raise ValueError(
            f"grad{source}: a gradient of shape {dy.shape} does not fit a node of shape "
            f"{node.shape}; reshape it"
        )

    def add(self, node: Any, dy: Any) -> bool:
        """Add to a node's gradient. True once all of the node's consumers have contributed."""
        vertex = node if node._vertex is None else node._vertex
        key = id(vertex)
        kind = type(dy)
        fits = kind in _RAW_TYPES and dy.dtype is vertex.dtype and dy.shape == vertex.shape
        if not fits or self._create_graph:
            dy = self._fit(vertex, dy)
        expected, count = self._expected.get(key), self._received.get(key, 0) + 1
        if expected is None or self._finished:
            self._add_outside_loop(node, dy)
            return False
        old = self._sums.get(key)
        if old is not None:
            plain = self._create_graph or type(old) is kind is np.ndarray
            dy = old + dy if plain else arrays.add(old, dy)
        self._sums[key] = dy
        self._received[key] = count
        return count == expected

    def _add_outside_loop(self, node: Any, dy: Any) -> None:
        if self._visiting is not None and node.attrs._edges:
            raise ValueError(
                f"grad of {type(self._visiting).__name__}: it passed a gradient to a node that is "
                "neither among its arguments nor in its attrs; store the node in attrs"
            )
        if id(node) in self._results:
            old = self._results[id(node)]
            dy = old + dy if self._create_graph else arrays.add(self._raw(node), dy)
        self._keep(node, dy)

    # ---- The results ----

    def _raw(self, node: Any) -> Array:
        """A finished gradient as a raw value, possibly pending. Do not write to it."""
        gradient = self._results[id(node)]
        if id(node) in self._handed_out or self._create_graph:
            gradient = arrays.cast(raw_of(gradient, node.dtype), node.dtype)
            if gradient.shape != node.shape:
                gradient = Grads()._fit(node, gradient)
        return gradient

    def _hand_out(self, key: int) -> Any:
        if key not in self._handed_out:
            self._results[key] = self._nodes[key]._as_gradient(self._results[key])
            self._handed_out.add(key)
        return self._results[key]

    @property
    def variables(self) -> dict[int, Any]:
        """The gradients by ``id(node)``. Assigning to an item replaces that gradient."""
        for key in self._results:
            self._hand_out(key)
        return self._results

    def get(self, node: Any, default: Any = _REQUIRED) -> Any:
        """The gradient of a Variable, or of any other node in the graph that you still hold.

        It is a plain array on the CPU, and a Node on the GPU or under ``create_graph``.
        """
        if isinstance(node, Storage):
            on_its_way = self._sums.get(id(node._as_vertex()))  # type: ignore[attr-defined]
            if on_its_way is not None:
                return node._as_gradient(on_its_way)  # type: ignore[attr-defined]
            if id(node) in self._results:
                return self._hand_out(id(node))
        if default is _REQUIRED:
            raise ValueError(
                f"Grads.get: no gradient reached this {type(node).__name__} {np.shape(node)}; make "
                "it a Variable, run the model inside `with model.train()`, or pass a default"
            )
        return default

    def set(self, node: Any, diff: Any) -> None:
        """Replace a node's gradient."""
        if id(node._as_vertex()) in self._sums:
            self._sums[id(node._as_vertex())] = self._fit(node, diff)
        elif self._create_graph:
            self._keep(node, self._fit(node, diff))
        else:
            self._keep(node, arrays.copy(Grads()._fit(node, diff)))

    def _updatable(self, models: Iterable[Any] = ()) -> list[Any]:
        nodes = [node for node in self._auto_updates if not node.prevent_update]
        models = [models] if hasattr(models, "params") else list(models or ())
        if not models:
            return nodes
        chosen = {id(node) for model in models for node in model.params.values()}
        return [node for node in nodes if id(node) in chosen]

    def update(self, opt: Any = None, models: Iterable[Any] = ()) -> None:
        """Subtract ``opt(gradient, node)``, in place, from each Variable that was reached.

        Args:
            opt: An optimizer, or any such function. Without one the gradient itself is subtracted.
            models: Update only these models' own ``params``, not those of their children.
        """
        if isinstance(opt, type) or not (opt is None or callable(opt) or hasattr(opt, "_update")):
            raise TypeError(
                f"update: opt is {opt!r}; pass an optimizer such as rm.Sgd(lr=0.1), or a function"
            )
        nodes = self._updatable(models)
        with modes.no_grad():
            if hasattr(opt, "_update"):
                untouched = not (self._handed_out or self._create_graph)
                raw = map(self._results.get, map(id, nodes)) if untouched else map(self._raw, nodes)
                opt._update(nodes, list(raw))
                return
            steps = [self._raw(n) if opt is None else opt(self.get(n), n) for n in nodes]
            for node, step in zip(nodes, steps, strict=True):
                node._subtract(Grads()._fit(node, step))
