"""Trading time for memory: a block's activations are dropped, and computed again in backward."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from .. import config
from ..base import trees
from ..base.types import Array
from ..core import Grads, Node, Variable, graph, modes
from ..core.interception import Interceptor, intercepting
from ..core.record import Record, clock
from ..cuda import random, runtime, switch
from ..cuda.gpuvalue import GPUValue
from ..cuda.lowering import fusion
from ..layers.model import Model, weights
from .batching.vmap import active_levels

_SAMPLE = 256
_called: weakref.WeakValueDictionary[int, Model] = weakref.WeakValueDictionary()
_DIFFERS = (
    "recompute: the block did not compute the same thing the second time; pass what changes as an "
    "input, and draw random numbers from np.random or with rm.dropout"
)


def _made_since(start: int, result: object) -> list[Node]:
    return [n for n in trees.leaves(result, Node) if n._record.inputs and n._record.time > start]


def _sample(node: Node) -> Any:
    """A few of a result's values, unless reading them would wait for the GPU."""
    return None if runtime.active else node._host_value().flat[:: node.size // _SAMPLE | 1]


def _watch_for_writes(leaf: Node) -> Callable[[], bool]:
    """A test of whether the leaf still has the values that it has now."""
    raw = leaf._value_at_hand()
    box: Any = leaf._lend(raw)
    return (lambda: leaf._device is raw) if box is raw else (lambda: box.array is raw)


def _private(value: Any) -> Any:
    if isinstance(value, Node) or getattr(value, "_read_only", False):
        return value
    return value.copy() if isinstance(value, GPUValue) else value.copy(order="K")


class _Environment(Interceptor):
    """All that a block depends on besides its inputs: modes, random state, models' attributes."""

    def __init__(self, block: Any) -> None:
        self.on_gpu, self.settings = runtime.active, config.get()
        self.types = {"autocast": modes.current.autocast, "precision": modes.current.precision}
        self.stand_ins = weights.loans.slots
        self.device_draws = random.get_state() if self.on_gpu else None
        self.host_draws = {0: np.random.get_state()}
        self.models: dict[int, tuple[Model, dict[str, Any]]] = {}
        self.buffers: dict[int, tuple[Variable, Array, Any]] = {}  # With their memory, and a loan.
        self.training: dict[Any, bool] = {}
        self._moment, self._again = 0, False
        if isinstance(getattr(block, "__self__", None), Model):
            self._note(block.__self__)

    def _note(self, model: Model) -> None:
        if not (self._again or id(model) in self.models):
            self.models[id(model)] = model, {"_params": model.params, **vars(model)}
            held = () if model._built_in else [slot.node for slot in weights.own_slots(model)]
            self._keep(x for x in held if isinstance(x, Variable) and not x._auto_update)

    def _keep(self, buffers: Iterable[Variable]) -> None:
        for buffer in () if self._again else buffers:
            raw = buffer._value_at_hand()
            self.buffers.setdefault(id(buffer), (buffer, raw, buffer._loan(raw)))

    def _align_draws(self, note: bool) -> None:
        """Keep ``np.random`` in step, although lazy weights draw from it in the first run alone."""
        self._moment += 1
        if self._again and self._moment in self.host_draws:
            np.random.set_state(self.host_draws[self._moment])
        elif note and not self._again:
            self.host_draws[self._moment] = np.random.get_state()

    def model(self, model: Any, args: tuple, run: Any) -> Any:
        self._note(model)
        # Reading the state takes as long as several GPU ops, so there it is done once per model.
        note = not self.on_gpu or id(model) not in _called
        _called[id(model)] = model
        self._align_draws(note)
        result = run()
        if model.inference:  # Otherwise it has not read them.
            self._keep(model._running_statistics().values())
        self._align_draws(note)
        return result

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Go back to the circumstances of the first run, and afterwards return to the present."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(config.using(**self.settings))
            if self.on_gpu != runtime.active:
                stack.enter_context(switch.use_cuda(self.on_gpu))
            if self.on_gpu:
                stack.callback(random.set_state, random.get_state())
                random.set_state(self.device_draws)
            stack.callback(np.random.set_state, np.random.get_state())
            np.random.set_state(self.host_draws[0])
            self._moment, self._again = 0, True
            for switches, training in self.training.items():
                stack.callback(setattr, switches, "training", switches.training)
                switches.training = training
            for model, before in self.models.values():
                now = vars(model)
                stack.callback(setattr, model, "__dict__", now)
                model.__dict__ = {k: v for k, v in now.items() if isinstance(v, Model)} | before
            for buffer, raw, old in self.buffers.values():
                if old.array is not raw:  # It has been written to, by the block or since.
                    present: Any = buffer._loan(buffer._value_at_hand())
                    stack.callback(buffer.copy_from, present)
                    buffer.copy_from(old)
            stack.enter_context(weights.lending(self.stand_ins))
            flags = {"recording": True, "recomputing": True, "in_model": True, "in_backward": False}
            with modes.using(**self.types, **flags), intercepting(self):
                yield


class _Call:
    """One call of a block: what running it again needs."""

    def __init__(self, block: Callable[..., Any], arguments: Any) -> None:
        self.block = block
        self.arguments = trees.map_leaves(_private, arguments, np.ndarray | GPUValue)
        self.environment = _Environment(block)
        self.unchanged: list[Callable[[], bool]] = []
        self.results: list[tuple[tuple[int, ...], np.ndarray | None]] = []

    def run(self) -> tuple[Any, list[Node], int]:
        """The result, the Nodes in it that the block recorded, and the time at which it began."""
        start, (args, kwargs) = next(clock), self.arguments
        result = self.block(*args, **kwargs)
        return result, _made_since(start, result), start

    def run_again(self) -> tuple[list[Node], int]:
        if not all(test() for test in self.unchanged):
            raise ValueError(
                "recompute: a weight or input of the block was changed after the forward pass; "
                "call grad() before update(), or run the block again"
            )
        with self.environment.restored():
            _, outputs, start = self.run()
            if [output.shape for output in outputs] != [shape for shape, _ in self.results]:
                raise ValueError(_DIFFERS)
            for output, (_, before) in zip(outputs, self.results, strict=True):
                if before is not None:
                    margin = 1e-3 * np.abs(before[np.isfinite(before)]).max(initial=0)
                    if not np.allclose(_sample(output), before, 0, margin, equal_nan=True):
                        raise ValueError(_DIFFERS)
        return outputs, start


class Recomputed(Node):
    """A result of `recompute`. In its turn it grows the block's graph again, and walks that."""

    _lazy = True

    def _backward_cpu(self, context: Grads, dy: Any, **kwargs: object) -> None:
        outputs, start = self._record.extra.run_again()
        outputs = [output._as_vertex() for output in outputs]
        inner, ends, counts = graph.behind(outputs, start)
        outer = set(map(id, self._record.edges))
        if outer - counts.keys() or any(end._tracked for end in ends if id(end) not in outer):
            raise ValueError(_DIFFERS)
        for key in outer:  # The pass that is under way expected one gradient from this block.
            uses = counts.pop(key)
            if key in context._sums:
                context._expected[key] += uses - 1
        own = counts.keys() - context._sums.keys()  # Both may reach a constant.
        context._sums |= dict.fromkeys(own)
        context._expected |= {key: counts[key] for key in own}  # Their ids may have been others'.
        for position, gradient in enumerate(dy):
            if gradient is not None:
                outputs[position]._update_diff(context, gradient)
        del outputs
        context._walk(inner, free=not context._create_graph, keep=False)
        for key in own:
            context._sums.pop(key, None)
            context._pieces.pop(key, None)
        context._visiting = self

    _backward_gpu = _backward_recorded = _backward_cpu


def recompute(block: Callable[..., Any], *inputs: Any, **keywords: Any) -> Any:
    """``block(*inputs, **keywords)``, keeping its inputs for backward but not its activations.

    Backward runs the block again, with the same dropout draws, modes and model state. Batch-norm
    statistics and other buffers move once. Every weight and Node that the block uses gets its usual
    gradient; they must not be changed in between.

    Args:
        block: A Model or function that gives a Node, or Nodes in a tuple, list or dict.
        *inputs: Its arguments.
        **keywords: Its keyword arguments.

    Example:
        >>> block = rm.Sequential([rm.Dense(64), rm.relu, rm.Dense(3)])
        >>> with block.train():
        ...     loss = rm.sum(rm.recompute(block, np.ones((2, 3))))
        >>> loss.grad().get(block[0].params.w).shape
        (3, 64)
    """
    if not callable(block):
        raise TypeError(f"recompute: block must be callable, not {type(block).__name__}")
    if not modes.current.recording or active_levels():
        return block(*inputs, **keywords)
    call = _Call(block, (inputs, keywords))
    with intercepting(call.environment):
        result, outputs, start = call.run()
    if not outputs:
        return result

    # Constants that the block makes for itself will be other objects next time.
    given = {id(node._as_vertex()): node for node in trees.leaves(call.arguments, Node)}
    ends = graph.behind([output._as_vertex() for output in outputs], start).ends
    edges = [end for end in ends if end._tracked or end._as_held()._owners or id(end) in given]
    for node in ({id(edge): edge._as_held() for edge in edges} | given).values():
        if not node._record.time:
            call.unchanged.append(_watch_for_writes(node))
        call.environment.training |= {owner: owner.training for owner in node._owners}
    call.results = [(output.shape, _sample(output)) for output in outputs]
    # A pending result would keep the activations that it is computed from.
    values = [fusion.force(output._value_at_hand()) for output in outputs]
    nodes = Recomputed._adopt_several(values, Record(edges, runtime.active, extra=call))
    stand_ins = dict(zip(map(id, outputs), nodes, strict=True))
    return trees.map_leaves(lambda node: stand_ins.get(id(node), node), result, Node)
