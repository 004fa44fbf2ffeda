"""The gradients that a backward pass leaves, and the update that they lead to."""

import functools
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from ..base.dtypes import FLOAT32
from ..base.types import Array
from ..cpu import buffers
from ..cuda.lowering import fusion
from . import arrays, modes
from .backward import Context, raw_of
from .storage import Storage
from .strictness import complain

if TYPE_CHECKING:
    from .node import Node

_REQUIRED: Any = object()


class Grads(Context):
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

    @property
    def _refcounts(self) -> Counter[int]:
        """ReNom's name for how many gradients each node receives, by ``id(node)``."""
        held = {id(node._as_vertex()): key for key, node in self._nodes.items()}
        return Counter({held.get(key, key): count for key, count in self._expected.items()})

    _backwards = _refcounts

    def add(self, node: "Node", dy: Any) -> bool:
        """Add to a node's gradient. True once all of the node's consumers have called this."""
        node._accumulate(self, dy)
        key = id(node._as_vertex())
        self._added[key] = count = self._added.get(key, 0) + 1
        return key in self._sums and count == self._expected.get(key)

    def _add_elsewhere(self, node: "Node", dy: Any) -> None:
        """`add` for a node that is no vertex of the pass that is under way."""
        if id(node._vertex) in self._sums:
            node._vertex._accumulate(self, dy)
        elif not self._pruned:
            if self._visiting is not None and node._record.inputs:
                raise ValueError(
                    f"grad of {type(self._visiting).__name__}: it passed a gradient to a node that "
                    "is neither among its arguments nor in its attrs; store the node in attrs"
                )
            dy = self._fit(node, dy)
            if id(node) in self._results:
                dy = self._add(self.get(node) if self._create_graph else self._raw(node), dy)
            self._keep(node, dy)

    def _decay(self, default: float | None) -> None:
        for key, node in self._nodes.items():
            if rate := default if node.weight_decay == 0 else node.weight_decay:
                with modes.using(recording=self._create_graph):
                    self._results[key] = node._decayed(self._results[key], float(rate))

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
            if not self._is_private(gradient := self._results[key]):
                self._results[key] = self._nodes[key]._as_gradient(gradient)
            self._handed_out.add(key)
        return self._results[key]

    def _is_private(self, gradient: Any) -> bool:
        """Whether a large host gradient was made by this pass for one node, and needs no copy."""
        if self._has_foreign or not buffers.is_large(gradient) or not buffers.is_whole(gradient):
            return False
        return self._sharers[id(buffers.owner(gradient))] <= 1

    @functools.cached_property
    def _sharers(self) -> Counter[int]:
        gradients = *self._results.values(), *(raw_of(dy, FLOAT32) for dy in self._seeds)
        return Counter(id(buffers.owner(dy)) for dy in gradients if type(dy) is np.ndarray)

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
