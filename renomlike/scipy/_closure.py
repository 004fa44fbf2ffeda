"""Turning the Nodes that a function reaches by itself into arguments of it."""

from collections.abc import Callable, Sequence
from typing import Any

from ..base import trees
from ..base.types import Array
from ..core import Node, Op, Variable
from ..core.interception import Interceptor, Run, intercepting
from ..core.record import clock
from ..layers.model import Model
from ..layers.model.weights import standing_in
from ..transforms.batching.mapped import Mapped
from ..transforms.batching.vmap import active_levels


class Unlisted(ValueError):
    """The function used a Node that was not among its `Closure.nodes`. It is there now."""


class Closure(Interceptor):
    """The Nodes from outside that a function uses, such as a model's weights.

    Attributes:
        nodes: Those found so far that have history or are mapped.
        used: The positions, among them, of those that the last call used.
    """

    def __init__(self, name: str) -> None:
        self.name, self._start, self._levels = name, next(clock), set(active_levels())
        self.nodes: list[Node] = []
        self.used: set[int] = set()
        self._places: dict[int, int] = {}
        self._stand_ins: Sequence[Array] = ()
        self._weights: dict[int, dict[str, Node]] = {}

    def add(self, node: Node) -> None:
        if self._places.setdefault(id(node), len(self.nodes)) == len(self.nodes):
            self.nodes.append(node)

    def run(self, function: Callable[[], Any], stand_ins: Sequence[Array]) -> Any:
        """``function()``, with these in place of `nodes`."""
        self._stand_ins, self.used = stand_ins, set()
        with intercepting(self):
            return self.swapped(function())

    def swapped(self, tree: object) -> Any:
        return trees.map_leaves(self._stand_in, tree, Node)

    def _is_outside(self, node: Node) -> bool:
        if isinstance(node, Mapped):
            return not self._levels.isdisjoint(node._levels)
        if isinstance(node, Variable):  # A layer makes its weights when it is first called.
            return node._tracked and (node._born < self._start or bool(node._owners))
        return node._tracked and 0 < node._record.time < self._start

    def _stand_in(self, node: Node) -> Array:
        if (place := self._places.get(id(node))) is not None:
            self.used.add(place)
            return self._stand_ins[place]
        if not self._is_outside(node):
            return node
        self.add(node)
        raise Unlisted(
            f"{self.name}: in the backward pass the function uses a Node of shape {node.shape} "
            "that it did not use in the forward pass; pass what it depends on in args"
        )

    def call(self, function: Callable, args: tuple, kwargs: dict[str, object], run: Run) -> Any:
        if all(self._stand_in(x) is x for x in trees.leaves((args, kwargs), Node)):
            return run()
        if isinstance(function, type) and not issubclass(function, Op):
            raise TypeError(
                f"{self.name}: {function.__name__} keeps the Nodes that it is given, so the "
                "function cannot close over them; pass them in args"
            )
        args, kwargs = self.swapped((args, kwargs))
        return getattr(function, "apply", function)(*args, **kwargs)

    def forward(self, op: type, inputs: tuple, options: dict[str, object], run: Run) -> Any:
        return self.call(op, inputs, options, run)

    def model(self, model: Model, args: tuple, run: Run) -> Any:
        """Keep the weights of the forward pass, which a transform takes back when that ends."""
        if id(model) in self._weights:
            with standing_in(model, self._weights[id(model)]):
                return run()
        result = run()
        self._weights[id(model)] = model.parameters()
        return result
