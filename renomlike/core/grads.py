"""The gradients that a backward pass leaves."""

import functools
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..base.dtypes import FLOAT32
from ..base.types import Array
from ..cpu import buffers
from ..cuda import arrays, runtime
from . import modes, prevention
from .backward import Context
from .modes import complain
from .storage import Storage, raw_of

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

    def add(self, node: "Node", dy: Array) -> bool:
        """Add to a node's gradient. True once all of the node's consumers have called this."""
        node._accumulate(self, dy)
        key = id(node._as_vertex())
        self._added[key] = count = self._added.get(key, 0) + 1
        return key in self._sums and count == self._expected.get(key)

    def _add_elsewhere(self, node: "Node", dy: Array) -> None:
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

    def _raw(self, node: "Node") -> Array:
        """A finished gradient as a raw value, possibly pending. Do not write to it."""
        gradient = self._results[id(node)]
        if id(node) in self._handed_out or self._create_graph:
            gradient = arrays.cast(raw_of(gradient, node.dtype), node.dtype)
            if gradient.shape != node.shape:
                gradient = Grads()._fit(node, gradient)
        return gradient

    def _hand_out(self, key: int) -> Array:
        if key not in self._handed_out:
            if not self._is_private(gradient := self._results[key]):
                self._results[key] = gradient = self._nodes[key]._as_gradient(gradient)
                if isinstance(gradient, Storage) and not self._create_graph:
                    gradient._stands_in = weakref.ref(self), key
            self._handed_out.add(key)
        return self._results[key]

    def _is_private(self, gradient: Array) -> bool:
        """Whether a large host gradient was made by this pass for one node, and needs no copy."""
        if self._has_foreign or not buffers.is_large(gradient) or not buffers.is_whole(gradient):
            return False
        return self._sharers[id(buffers.owner(gradient))] <= 1

    @functools.cached_property
    def _sharers(self) -> Counter[int]:
        gradients = *self._results.values(), *(raw_of(dy, FLOAT32) for _, dy in self._seeds)
        return Counter(id(buffers.owner(dy)) for dy in gradients if type(dy) is np.ndarray)

    @property
    def variables(self) -> dict[int, Any]:
        """The gradients by ``id(node)``. Assigning to an item replaces that gradient."""
        for key in self._results:
            self._hand_out(key)
        return self._results

    def get(self, node: "Node", default: object = _REQUIRED) -> Any:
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
            return
        _check_size("Grads.set", node, diff)
        if self._create_graph:
            self._keep(node, self._fit(node, diff))
        else:
            self._keep(node, arrays.copy(Grads()._fit(node, diff)))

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
        nodes = self._chosen([models] if hasattr(models, "params") else models)
        if prevention.idle:
            prevention.check_update(self._blocks, nodes)
        with modes.using(recording=False, updating=True):
            steps = list(map(arrays.conjugate, map(self._raw, nodes)))  # These point uphill.
            if hasattr(opt, "_update"):
                return opt._update(nodes, steps)
            if opt is not None:
                steps = [opt(x._as_gradient(dx), x) for x, dx in zip(nodes, steps, strict=True)]
            subtract(nodes, steps)

    def _updatable(self) -> list["Node"]:
        return [node for node in self._auto_updates if not node.prevent_update]

    def _chosen(self, models: Iterable[Any]) -> list["Node"]:
        """What is to move. An update that misses its aim is reported, unless it is prevented."""
        nodes, reached = self._updatable(), bool(self._auto_updates)
        if any([node._successor is not None for node in nodes]):
            complain(
                "update: astype has replaced a weight that these gradients are for, so the model's "
                "own does not move; cast every model that shares it, and compute the loss again"
            )
        if models:  # An iterator that has run out must not stand for all.
            named, ids = list(models), set(map(id, self._auto_updates))
            own, reached = named[0]._own_among(named, ids) if named else ((), False)
            nodes = [node for node in nodes if id(node) in own]
        if not reached:
            complain(
                "update: no gradient reached a Variable that it may change, so nothing moves; "
                "compute the loss inside `with model.train():` and outside rm.no_grad(), and if "
                "you give models=, name its layers in a list"
            )
        return nodes


def _check_size(name: str, node: "Node", value: Any) -> None:
    if getattr(value, "size", 0) > node.size:
        complain(
            f"{name}: a value of shape {value.shape} for a weight of shape {node.shape} is summed "
            "to fit; check what broadcasts where it is computed"
        )


def subtract(nodes: Sequence["Node"], steps: Sequence[Any]) -> None:
    """``node -= step``, in place, on the active device. If one step does not fit, none is taken."""
    for node, step in zip(nodes, steps, strict=True):
        _check_size("update", node, step)
    for node, step in zip(nodes, list(map(Grads()._fit, nodes, steps)), strict=True):
        if runtime.active:
            node._overwrite(arrays.subtract(node._device_value(), arrays.to_device(step, True)))
        else:
            node._begin_host_write()[...] -= arrays.to_device(step, False)
            node._end_host_write()
