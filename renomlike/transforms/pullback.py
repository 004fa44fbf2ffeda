"""One recorded call of a function, on which all the derivatives rest."""

import collections
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..base import trees
from ..base.dtypes import is_inexact
from ..base.types import Array
from ..core import Grads, Node, graph, modes
from ..core.modes import GradientError
from ..core.node import as_constant
from ..core.record import clock
from ..cuda import arrays, runtime
from ..layers.model import Model
from ..layers.model.params import Switches
from ..layers.model.weights import standing_in
from ..ops.array.shape import Reshape
from ..ops.math.kinks import Kinks
from .batching.mapped import Mapped
from .batching.vmap import active_levels
from .values import Outcome, as_array, as_results, has_history, precision_for, unseen

_TRAINING = Switches()
_TRAINING.training = True


def _is_trained(w: Node) -> bool:
    return w._tracked or (w._auto_update and not w._constant)  # Tracked under an outer transform.


def require_apart(name: str, primals: object, others: Sequence[object]) -> None:
    """Refuse a layer in two arguments, since it holds only one Node for each weight at a time."""
    if models := trees.leaves(primals, Model):
        layers = [layer for model in models for layer in model.iter_models()]
        rest = [layer for x in others if isinstance(x, Model) for layer in x.iter_models()]
        uses = collections.Counter(map(id, layers + rest))
        twice = [x for x in layers if uses[id(x)] > 1]
        if any(_is_trained(w) for x in twice for w in x._own_parameters().values()):
            raise ValueError(
                f"{name}: two arguments hold the same layer, so its gradients cannot be told "
                "apart; pass copy.deepcopy(model) for one, or close over it to count both uses"
            )


class Pullback:
    """Runs ``fun(*primals)``, and then takes gradients of its results back to its arguments.

    Under `vmap` it works beneath the mapped Nodes. Each example gets its own copy of every
    argument, so one backward pass over the batch keeps their gradients apart.

    Attributes:
        inputs: What the function was given, with a dict of its weights for each Model.
        outputs: What it gave, and ``aux`` what it gave beside that.
        nested: Whether they depend on anything else that is being differentiated.
    """

    def __init__(self, name: str, fun: Callable[..., Any], primals: tuple, has_aux: bool) -> None:
        self.name, self._levels = name, active_levels()
        self._leaves: list[Node] = []
        self._targets: list[Node] = []
        self._own: set[int] = set()  # The targets that nothing else differentiates, by id.
        self._replaced: dict[int, tuple[str, Node]] = {}  # Models' own weights, by id.
        recording, start = modes.current.recording, next(clock)
        try:
            with modes.using(recording=True, strict=True), contextlib.ExitStack() as stand_ins:
                given = [self._given(x, stand_ins) for x in trees.leaves(primals)]
                self.inputs = trees.unflatten(primals, [nodes for _, nodes in given])
                for _, weight in self._replaced.values():  # So the graph shows any use of it.
                    stand_ins.callback(setattr, weight, "_owners", weight._owners)
                    weight._owners = (*weight._owners, _TRAINING)
                self._since = next(clock)  # Backward stops at the targets.
                result = self._run(fun, trees.unflatten(primals, [x for x, _ in given]))
                self.outputs, self.aux = self._split(result, has_aux)
                self._roots = [self._beneath(y) for y in trees.leaves(self.outputs, np.ndarray)]
                self._whole = self._behind()
                self._refuse_bypass()
            ends = [*self._whole.ends, self.aux]
            self._is_constant = not any(isinstance(y, Node) and y._tracked for y in self._roots)
            self.nested = recording and has_history(ends, start, self._leaves)
        finally:
            for leaf in self._leaves:  # From here on they are constants.
                leaf._auto_update = False

    def _run(self, fun: Callable[..., Any], arguments: tuple) -> Any:
        try:
            with modes.using(precision=precision_for(self._targets)):
                return fun(*arguments)
        except GradientError as error:
            if any(isinstance(x, list) and x and getattr(x[0], "ndim", 1) == 0 for x in arguments):
                error.add_note(f"{self.name}: a list holds separate arguments; pass np.array(list)")
            raise

    def _given(self, x: Any, stand_ins: contextlib.ExitStack) -> tuple[Any, Any]:
        if not isinstance(x, Model):
            return (x, x) if x is None else (self._fresh(x),) * 2
        trained = {name: w for name, w in x.parameters().items() if _is_trained(w)}
        nodes = {name: self._fresh(weight) for name, weight in trained.items()}
        if not nodes:
            raise ValueError(
                f"{self.name}: this {type(x).__name__} has no weights to train; call it once "
                "first, so that its layers make them"
            )
        self._replaced |= {id(w): (name, w) for name, w in trained.items() if not w._tracked}
        stand_ins.enter_context(standing_in(x, nodes))
        return x, nodes

    def _refuse_bypass(self) -> None:
        for end in self._whole.ends if self._replaced else ():
            if id(end) in self._replaced:
                raise GradientError(
                    f"{self.name}: the function reaches {self._replaced[id(end)][0]} without going "
                    "through its Model argument, so that use gets no gradient; read it from the "
                    "argument, differentiate each model that shares it, or use rm.constant(w)"
                )

    def _fresh(self, value: object) -> Node:
        """A new vertex, so that other ways to the same value do not count."""
        x: Any = as_array(self.name, value, copy=False)
        if not is_inexact(x.dtype):
            raise TypeError(
                f"{self.name}: cannot differentiate with respect to {x.dtype} values; pass floats, "
                "such as 3.0 for 3, or choose other argnums"
            )
        varying = [level.varies(x) for level in self._levels]
        given = x if x._tracked else self._leaf(x)
        target = self._beneath(Reshape.apply(given, shape=x.shape))
        self._targets.append(target)
        if given is not x:
            self._own.add(id(target._as_vertex()))
        return self._above(target, varying)

    def _leaf(self, x: Any) -> Node:
        if isinstance(x, Mapped):
            return Mapped._of(self._leaf(x._values), x._levels, x._varying)  # type: ignore[return-value]
        value = x._value_at_hand()  # On the host the first op copies it.
        leaf = Node._adopt(x._lend(value) if runtime.on_device(value) else value)
        leaf._auto_update = True
        self._leaves.append(leaf)
        return leaf

    def _split(self, result: Any, has_aux: bool) -> tuple[Any, Any]:
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(
                f"{self.name}: has_aux is True but the function gave a {type(result).__name__}; "
                "return a pair, the result and the extra values"
            )
        outputs, aux = result if has_aux else (result, None)
        return trees.map_leaves(self._output, outputs), aux

    def _output(self, y: object) -> Array | None:
        if type(y) is int and self.name not in ("vjp", "jvp"):  # One branch of max(x, 0), say.
            y = float(y)
        return y if y is None else as_array(self.name, y)

    def _beneath(self, x: Array) -> Any:
        for level in reversed(self._levels):
            x = level.stack(x)
        return x

    def _above(self, x: Any, varying: Sequence[bool]) -> Any:
        for level, varies in zip(self._levels, varying, strict=True):
            x = level.hide(x, varies)
        return x

    def results(self, tree: object) -> Any:
        return as_results(tree, self.nested)

    def keeps_history(self, given: Sequence[Array]) -> bool:
        """Whether a pass that starts from these values is itself being differentiated."""
        tracked = any(isinstance(dy, Node) and dy._tracked for dy in given)
        return modes.current.recording and (self.nested or tracked)

    def outcome(self, result: Any, values: Any) -> Outcome:
        return Outcome(result, values, self._is_constant)

    def _behind(self) -> graph.Subgraph:
        roots = [root._as_vertex() for root in self._roots if isinstance(root, Node)]
        return graph.behind(roots, self._since)

    @functools.cached_property
    def _vertices(self) -> list[Node]:
        return graph.leading_to(self._targets, self._whole).inner

    def takes_nodes(self) -> bool:
        """Whether the backward pass can run on Nodes, which an op with a user's hooks cannot."""
        return all(vertex._record.attributes is None for vertex in self._vertices)

    def checks_gradients(self) -> bool:
        """Whether an op refuses some gradients, which zeros would not reveal."""
        return any(getattr(vertex, "_checks_gradient", False) for vertex in self._vertices)

    def rows_at_once(self, most_elements: int) -> int:
        """How many cotangents can be mapped over, if no gradient is to exceed this size."""
        largest = max([1, *(vertex.size for vertex in self._vertices)])
        return max(most_elements // largest, 1) if self.takes_nodes() else 1

    def __call__(self, cotangents: Sequence[Any], once: bool = False) -> list[Node]:
        """The gradient of each input, from that of each output. None stands for zeros.

        With ``once`` this is the only call and comes straight away, so it may free the graph.
        """
        pairs = [
            (root, self._beneath(as_array(self.name, dy)))
            for root, dy in zip(self._roots, cotangents, strict=True)
            if dy is not None and isinstance(root, Node) and root._tracked
        ]
        given = [dy for _, dy in pairs]
        records = self.keeps_history(given)
        # Mapped cotangents go through the formulas as Nodes too, so that each op meets its rule.
        on_nodes = records or any(isinstance(dy, Mapped) for dy in given)
        grads = Grads(create_graph=on_nodes)
        grads._records = records
        with modes.using(strict=True):
            whole, free = self._whole if once else self._behind(), once and not on_nodes
            if records:
                outer = [end for end in whole.ends if end._tracked and id(end) not in self._own]
                grads._kinks = Kinks(graph.leading_to(outer, whole).counts)
            grads._run(pairs, whole, self._targets, free)
        varying = [
            any(map(level.varies, trees.leaves((self.inputs, self.outputs, cotangents))))
            for level in self._levels
        ]
        return [self._above(self._gradient(grads, target), varying) for target in self._targets]

    def _gradient(self, grads: Grads, target: Node) -> Any:
        found = grads._results.get(id(target))
        if found is None:
            return as_constant(arrays.zeros(target.shape, target.dtype, runtime.active))
        if isinstance(found, Node):
            return found
        return as_constant(found) if runtime.on_device(found) else unseen(grads.get(target))
