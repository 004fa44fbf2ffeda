"""The backward pass, and the gradients that it leaves."""

import functools
import weakref
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from typing import Any

import numpy as np

from ..base.dtypes import FLOAT32, promote
from ..base.types import Array
from ..cuda import runtime
from ..cuda.gpuvalue import GPUValue
from ..cuda.lowering import fusion
from ..cuda.lowering.fusion import Pending
from . import arrays, graph, modes
from .interception import intercepted
from .record import Piece, clock
from .storage import Storage
from .strictness import complain

_REQUIRED: Any = object()
_MOST_HELD = 4  # Pieces wait until they have this many times the elements of their array.
RAW_TYPES: set[type] = {np.ndarray}  # CuPy's joins them once it is seen.
DECAY_LATER: Any = object()  # As ``weight_decay``: the caller will call `Grads._decay` itself.


def raw_of(value: Any, dtype: np.dtype) -> Array:
    """The raw values behind a gradient, in whatever form it was given."""
    if isinstance(value, Storage):
        return value._value_at_hand()
    if isinstance(value, GPUValue):
        return value._array
    if isinstance(value, Pending) or runtime.is_cupy(value):
        RAW_TYPES.add(type(value))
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
        self._pieces: dict[int, list[Piece]] = {}  # Parts of those that are not added yet.
        self._raw_types = () if create_graph else RAW_TYPES  # What `_fit` need not convert.
        self._results: dict[int, Any] = {}  # Finished ones, by the id of a node.
        self._nodes: dict[int, Any] = {}  # Keeps those ids valid.
        self._handed_out: set[int] = set()
        self._scheduled: set[int] = set()
        self._visiting: Any = None
        self._auto_updates: list[Any] = []
        self._expected: graph.Counts = {}
        self._missing: graph.Counts = {}  # The gradients still to come, while a pass is under way.
        self._unsent: graph.Counts = {}  # What was still missing when it ended.
        self._pruned = False
        self._kwargs: dict[str, Any] = {}  # For users' hooks.

    @property
    def _refcounts(self) -> Counter[int]:  # ReNom's name, as is the next.
        return self._by_node(self._expected)

    @property
    def _backwards(self) -> Counter[int]:
        missing = self._missing or self._unsent
        return self._by_node({k: n - missing.get(k, 0) for k, n in self._expected.items()})

    def _by_node(self, counts: dict[int, int]) -> Counter[int]:
        """Counts by vertex, under the ids of the nodes that the user holds."""
        held = {id(node._as_vertex()): key for key, node in self._nodes.items()}
        return Counter({held.get(key, key): count for key, count in counts.items()})

    # ---- The backward pass ----

    def _run(
        self,
        roots: Sequence[Any],
        gradients: Sequence[Any],
        targets: Sequence[Any] | None = None,
        free: bool = False,
        weight_decay: float | None = None,
        kwargs: dict[str, Any] | None = None,
    ) -> None:
        """Backpropagate from the roots' gradients, to the targets or else to all that is behind."""
        vertices = [root._as_vertex() for root in roots]
        if targets is None:
            inner, ends, self._expected = graph.behind(vertices)
        else:
            wanted = [target._as_vertex() for target in targets]
            (inner, ends, self._expected), self._pruned = graph.between(vertices, wanted), True
        self._missing, self._kwargs, mode = self._expected.copy(), kwargs or {}, modes.current
        before = mode.recording, mode.in_backward, mode.autocast
        mode.recording = mode.in_backward = self._create_graph
        mode.autocast = None
        try:
            for root, dy in zip(vertices, gradients, strict=True):
                root._update_diff(self, dy)
            if targets is None:
                self._walk(inner, free and not self._create_graph, keep=True)
                self._walk(ends, False, keep=True)
            else:
                self._walk(inner, False, keep=False, spare=set(map(id, wanted)))
                for target, vertex in zip(targets, wanted, strict=True):
                    if (total := self._total(vertex)) is not None:
                        self._keep(target, total)
                self._sums.clear()
            self._decay(weight_decay)
        finally:
            mode.recording, mode.in_backward, mode.autocast = before
            self._unsent, self._missing = self._missing, {}
            self._visiting, self._pruned = None, False

    def _walk(
        self, vertices: list[Any], free: bool, keep: bool, spare: Container[int] = ()
    ) -> None:
        """The backward loop. It takes the newest vertex first, so consumers come before inputs.

        Args:
            vertices: Oldest first. The list is emptied, so that each can go once it is done.
            free: Whether to free the records.
            keep: Whether the Nodes that the user holds keep their gradients.
            spare: The ids of the vertices whose gradients stay among the sums.
        """
        sums, pieces, now, last = self._sums, self._pieces, next(clock), None
        indirect = self._kwargs or modes.current.interceptors
        while vertices:
            self._visiting = node = vertices.pop()
            record, key = node._record, id(node)
            dy = total = self._total(node) if key in pieces else sums.get(key)
            if record.results is not None:
                dys = [] if record is last else [self._total(each()) for each in record.results]
                dy = dys if any([d is not None for d in dys]) else None
                last, dys = record, []
            if record.inputs:
                try:
                    if dy is not None and (indirect or self._scheduled):
                        self._visit(node, dy)
                    elif dy is not None:
                        node.backward(self, dy)
                except MemoryError as error:
                    if not record.on_gpu:
                        raise
                    raise runtime.out_of_memory(f"grad of {type(node).__name__}", error) from None
                if free:
                    record.free(now)
            if total is None or key in spare:
                continue
            del sums[key]
            if keep:
                if not node._auto_update:  # The graph has let go: what outlives us is the user's.
                    holder = node._origin or weakref.ref(node)
                    self._visiting = node = None
                    node = holder()
                if node is not None:
                    self._keep(node, total)

    def _collect(self, vertex: Any, piece: Piece) -> None:
        """Hold a piece back. Filling a whole array for each would make a loop of them quadratic."""
        held = self._pieces.setdefault(id(vertex), [])
        held.append(piece)
        if len(held) * piece.values.size >= _MOST_HELD * vertex.size:
            self._total(vertex)

    def _total(self, vertex: Any) -> Any:
        """The sum of all that the vertex has received, or None."""
        key, kinds = id(vertex), {}
        for piece in self._pieces.pop(key, ()):
            kinds.setdefault((piece.join, runtime.on_device(piece.values)), []).append(piece)
        for pieces in kinds.values():
            (join, *_), values, places = zip(*pieces, strict=True)
            dy = self._fit(vertex, join(values, places, vertex.shape))
            self._sums[key] = self._add(self._sums[key], dy) if key in self._sums else dy
        return self._sums.get(key)

    def _add(self, a: Any, b: Any) -> Any:
        return a + b if self._create_graph else arrays.add(a, b)

    def _visit(self, node: Any, dy: Any) -> None:
        # A user's own `backward` has run already if it led to `_schedule`.
        step = node._propagate if id(node) in self._scheduled else node.backward
        self._scheduled.discard(id(node))
        intercepted("backward", functools.partial(step, self, dy, **self._kwargs), node, dy, self)

    def _wanted(self, node: Any) -> Sequence[Any]:
        """For each input of the node its vertex, or None if this pass needs no gradient for it."""
        inputs = node._record.inputs
        return [x if id(x) in self._missing else None for x in inputs] if self._pruned else inputs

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
            if node.dtype.kind == "c" and not self._create_graph:
                value = fusion.force(node._value(runtime.on_device(dy)))
                dy = fusion.force(dy) + float(rate) * value.conj()
            elif self._create_graph:
                # Unlike the node itself, this is recorded outside ``train()`` too.
                value = node._with_value(arrays.copy(node._value_at_hand()))
                dy = dy + rate * (np.conj(value) if node.dtype.kind == "c" else value)
            elif runtime.on_device(dy):
                operands = dy, float(rate), node._lend(node._device_value())
                dy = fusion.force(fusion.defer("{0} + {1} * {2}", operands, dy.shape, dy.dtype))
            else:
                dy = dy + float(rate) * node._host_value()
            self._results[key] = dy

    def _fit(self, node: Any, dy: Any) -> Any:
        """The gradient with the node's shape and type; broadcasting is undone here."""
        if type(dy) is Piece:
            dy = dy.join([dy.values], [dy.place], node.shape)
        if self._create_graph:
            return node._fit_recorded(dy)
        shape, dtype = node._memory.shape, node._memory.dtype
        if type(dy) not in RAW_TYPES:
            dy = np.asarray(dy) if type(dy) is dtype.type else raw_of(dy, dtype)
        if dy.shape == shape:
            return dy if dy.dtype == dtype else arrays.cast(dy, dtype)
        if arrays.broadcast_axes(shape, dy.shape) is not None:
            return arrays.sum_to(dy, shape, dtype)
        if arrays.broadcast_axes(dy.shape, shape) is not None:
            return arrays.broadcast_to(arrays.cast(dy, dtype), shape)
        source = "" if self._visiting is None else f" of {type(self._visiting).__name__}"
        raise ValueError(
            f"grad{source}: a gradient of shape {dy.shape} does not fit a node of shape "
            f"{node.shape}; reshape it"
        )

    def add(self, node: Any, dy: Any) -> bool:
        """Add to a node's gradient. True once all of the node's consumers have contributed."""
        return node._accumulate(self, dy)

    def _add_elsewhere(self, node: Any, dy: Any) -> bool:
        """`add` for a node that is no vertex of the pass that is under way."""
        if id(node._vertex) in self._missing:
            return node._vertex._accumulate(self, dy)
        if self._pruned:
            return False
        if self._visiting is not None and node._record.inputs:
            raise ValueError(
                f"grad of {type(self._visiting).__name__}: it passed a gradient to a node that is "
                "neither among its arguments nor in its attrs; store the node in attrs"
            )
        dy = self._fit(node, dy)
        if id(node) in self._results:
            dy = self._add(self._results[id(node)] if self._create_graph else self._raw(node), dy)
        self._keep(node, dy)
        return False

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
            on_its_way = self._total(node._as_vertex())  # type: ignore[attr-defined]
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
        if self._total(node._as_vertex()) is not None:
            self._sums[id(node._as_vertex())] = self._fit(node, diff)
        elif self._create_graph:
            self._keep(node, self._fit(node, diff))
        else:
            self._keep(node, arrays.copy(Grads()._fit(node, diff)))

    def _updatable(self, models: Iterable[Any] = ()) -> list[Any]:
        nodes = [node for node in self._auto_updates if not node.prevent_update]
        if not models:
            return nodes
        chosen = {id(node) for model in models for node in model._own_parameters().values()}
        return [node for node in nodes if id(node) in chosen]

    def _report_idle(self, models: list[Any]) -> None:
        """Complain of an update that misses its aim. One that is prevented does not."""
        reached = set(map(id, self._auto_updates))
        chosen = {id(node) for model in models for node in model._own_parameters().values()}
        within = [reached.intersection(map(id, model.parameters().values())) for model in models]
        if any(nodes and chosen.isdisjoint(nodes) for nodes in within):
            complain(
                "update: models= takes a model's own params and not its children's, so one that it "
                "names does not move; pass models=model.iter_models()"
            )
        elif not (any(within) if models else reached):
            complain(
                "update: no gradient reached a Variable that it may change, so nothing moves; "
                "compute the loss inside `with model.train():` and outside rm.no_grad()"
            )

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
        models = [models] if hasattr(models, "params") else list(models or ())
        nodes = self._updatable(models)
        if models or not nodes:
            self._report_idle(models)
        if any([node.dtype.kind == "c" for node in nodes]):
            return self._conjugated(nodes)._apply(opt, nodes)
        self._apply(opt, nodes)

    def _conjugated(self, nodes: list[Any]) -> "Grads":
        """For a complex Variable, the way uphill is the conjugate of its gradient."""
        twin = Grads()
        for node in nodes:
            gradient = self._raw(node)
            twin._keep(node, fusion.force(gradient).conj() if node.dtype.kind == "c" else gradient)
        return twin

    def _apply(self, opt: Any, nodes: list[Any]) -> None:
        with modes.no_grad():
            if hasattr(opt, "_update"):
                untouched = not (self._handed_out or self._create_graph)
                raw = map(self._results.get, map(id, nodes)) if untouched else map(self._raw, nodes)
                opt._update(nodes, list(raw))
                return
            steps = [self._raw(n) if opt is None else opt(self.get(n), n) for n in nodes]
            for node, step in zip(nodes, steps, strict=True):
                node._subtract(Grads()._fit(node, step))
