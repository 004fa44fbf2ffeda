"""Replaying a whole step as one CUDA graph."""

import functools
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable
from numbers import Number
from typing import Any, TypeVar

import numpy as np

from .. import config
from ..base import trees
from ..base.dtypes import is_float
from ..base.types import Array
from ..core import Node, Variable, arrays, modes
from ..cuda import has_cuda, runtime
from ..cuda.gpuvalue import GPUValue
from ..cuda.lowering import fusion
from ..cuda.runtime import cupy
from ..cuda.runtime.graph import Graph, Watch, copy_into
from .surroundings import Surroundings

F = TypeVar("F", bound=Callable[..., Any])
_DATA = np.ndarray | np.floating | GPUValue
_RETRY = 25  # Calls in a row without a replay, after which all is learnt afresh.
_PATIENCE = 2 * _RETRY
_NEW_KEY = "shapes, arguments or modes change; keep shapes fixed, and pass numbers as arrays"


def _describe(data: list[Any], value: Any) -> Any:
    """What a graph depends on in an argument. An array is appended to ``data``."""
    if isinstance(value, Variable):
        return id(value)
    if isinstance(value, _DATA):
        if isinstance(value, Node) and value._tracked:
            raise TypeError(
                f"capture: an argument {value.shape} has history, which a CUDA graph cannot reach; "
                "compute it inside the step, or pass rm.constant(node)"
            )
        data.append(value)
        return value.shape, value.dtype, isinstance(value, Node)
    if type(value).__hash__ is None:
        raise TypeError(
            f"capture: cannot tell when an argument of type {type(value).__name__} changes; pass "
            "arrays, Nodes, GPUValues or hashable values, alone or in lists, tuples and dicts"
        )
    return type(value), value


def _on_device(value: Any) -> Array:
    if isinstance(value, Node):
        return value._device_value()
    if isinstance(value, GPUValue):
        return value._array
    whole = value.dtype.kind in "biu"
    return runtime.upload(value if whole else arrays.as_floats("capture", value, config.precision))


def _replace_data(tree: Any, replace: Callable[[Any], Any]) -> Any:
    return trees.map_leaves(lambda x: x if isinstance(x, Variable) else replace(x), tree, _DATA)


class _Input:
    """A fixed buffer for one array argument."""

    def __init__(self, value: Any) -> None:
        source = _on_device(value)
        plain = is_float(source.dtype) and not isinstance(value, Node)
        dtype = config.precision if plain else source.dtype
        order = fusion.natural_order(source)
        self.buffer = runtime.empty(source.shape, dtype, order)
        self._last: Any = None
        copy_into(self.buffer, source)

    def fill(self, value: Any) -> None:
        if not isinstance(value, Node):
            self._last = None
        elif self._last and self._last() is value:
            return  # Nodes do not change, and one that is written to discards the graphs.
        else:
            self._last = weakref.ref(value)
        if self.buffer.size:
            copy_into(self.buffer, _on_device(value))


def _as_argument(array: Array) -> Any:
    """An argument as the step sees it."""
    if not is_float(array.dtype):
        return GPUValue._wrap(array, read_only=True)
    node = Node._adopt(array)
    node._constant = True
    return node


def _check_result(result: Any, watch: Watch) -> None:
    for leaf in trees.leaves(result):
        if not (leaf is None or isinstance(leaf, _DATA | Number | str)):
            raise TypeError(
                f"capture: the step returns a {type(leaf).__name__}, which a replay cannot "
                "refresh; return Nodes or GPUValues, alone or in lists, tuples and dicts"
            )
        if isinstance(leaf, Node) and leaf._record.inputs and not watch.differentiated:
            raise TypeError(
                "capture: the step returns a Node with history, which a replay cannot keep; call "
                "grad() and update() inside the step, or run it outside train()"
            )


class _Run:
    """One watched run of the step, which tells whether the next call can be like it.

    Attributes:
        obstacle: Why it must not be replayed, if there is a reason.
    """

    obstacle: str | None = None

    def __init__(self, step: Callable[..., Any], call: Any, watch: Watch) -> None:
        self.watch = watch
        self.surroundings = Surroundings(
            step, [x for x in trees.leaves(call) if not isinstance(x, _DATA)]
        )

    def difference(self) -> str | None:
        """What has changed since the run began."""
        name = self.surroundings.changed()
        if name is not None:
            return f"{name} changes; pass a changing value to the step as an array"
        if not self.watch.arrays_unchanged():
            return "a host array changes; pass it to the step as an argument"
        return None


class _Replay(_Run):
    """One captured graph with its input and output buffers."""

    def __init__(self, step: Callable[..., Any], call: Any, data: list[Any], seen: set) -> None:
        self.inputs = [_Input(value) for value in data]
        buffers = iter(self.inputs)
        self.graph = Graph(seen)
        super().__init__(step, call, self.graph)
        stored = self.surroundings.stored
        try:
            with self.graph.watching():
                args, kwargs = _replace_data(call, lambda _: _as_argument(next(buffers).buffer))
                try:
                    result = step(*args, **kwargs)
                finally:
                    self.surroundings.after_run()
                _check_result(result, self.graph)
                self.graph.refuse_carried(trees.leaves([place.value for place in stored], Node))
                self.result = _replace_data(result, self._as_output)
                self._stored = [(p.set, _replace_data(p.get(), self._as_output)) for p in stored]
        except BaseException:
            for place in stored:  # What the step left there was never computed.
                place.set(place.value)
            raise
        stored.clear()

    def find_obstacle(self, known: Any) -> None:
        """Look for what the step makes anew on each call, but a replay would carry on."""
        fresh = [owner for name, (owner, _) in self.graph.guards.items() if name not in known]
        if self.surroundings.drew_numbers():
            self.obstacle = "the step draws random numbers on the host; pass them in as an array"
        elif any(hasattr(owner, "_update") for owner in fresh):
            self.obstacle = "the step makes a new optimizer on each call; make it outside"
        elif self.graph.writes_own_variable() or any(isinstance(v, Variable) for v in fresh):
            self.obstacle = "the step makes new weights on each call; make them outside"

    @staticmethod
    def _as_output(value: Any) -> Any:
        if not isinstance(value, Node | GPUValue):
            return value
        array = _on_device(value)
        array = fusion.dense(array, fusion.natural_order(array))
        return GPUValue._wrap(array, read_only=isinstance(value, Node))

    def run(self) -> Any:
        self.graph.launch()
        for store, outputs in self._stored:
            store(trees.map_leaves(lambda output: Node._adopt(_copy_of(output)), outputs, GPUValue))
        return trees.map_leaves(self._copy_out, self.result, GPUValue)

    def _copy_out(self, output: GPUValue) -> Any:
        array = _copy_of(output)
        return (
            _hand_over(Node._adopt(array), self.graph) if output._read_only else output._wrap(array)
        )


def _copy_of(output: GPUValue) -> Array:
    """A private copy, which the next replay will not overwrite."""
    source = output._array
    array = runtime.empty(source.shape, source.dtype, fusion.natural_order(source))
    if array.size:
        copy_into(array, source)
    return array


def _hand_over(node: Node, watch: Watch) -> Node:
    """Inference results go to other libraries, so they are made real on the host."""
    return node if watch.differentiated or isinstance(node, Variable) else node._real_on_host()


class _Captured:
    """A step with its graphs: one for each signature of the arguments and state of the modes."""

    def __init__(self, step: Callable[..., Any], max_graphs: int) -> None:
        self.step, self.max_graphs = step, max_graphs
        self.entries: OrderedDict[Any, _Run] = OrderedDict()
        self.guards: dict[Any, tuple[Any, Callable[[Any], Any]]] = {}
        self.digests: set[bytes] = set()
        self.epoch = runtime.epoch
        self.misses = 0

    def __call__(self, call: tuple[tuple, dict[str, Any]]) -> Any:
        if self.epoch != runtime.epoch or (self.misses and self.misses % _RETRY == 0):
            self.entries.clear()
            self.guards = {}
        data: list[Any] = []
        mode = modes.current
        settings = config.snapshot(), mode.autocast, mode.recording, cupy.cuda.runtime.getDevice()
        state = [read(owner) for owner, read in self.guards.values()]
        key = trees.structure(call, functools.partial(_describe, data)), settings, tuple(state)
        entry = self.entries.get(key)
        if entry is not None and entry.obstacle:
            self._miss(entry.obstacle)
            return self._run(Watch(), call)
        difference = _NEW_KEY if entry is None else entry.difference()
        if difference:
            self._miss(difference)
            entry = _Run(self.step, call, Watch())
            result = self._run(entry.watch, call)
            entry.surroundings.after_run()
            entry.surroundings.stored.clear()
            runs = entry, *self.entries.values()
            self.digests = set().union(*(r.watch.digests for r in runs if type(r) is _Run))
        elif isinstance(entry, _Replay):
            self.misses = 0
            self.entries.move_to_end(key)
            for buffer, value in zip(entry.inputs, data, strict=True):
                buffer.fill(value)
            return entry.run()
        else:
            entry = _Replay(self.step, call, data, self.digests)
            entry.find_obstacle(self.guards)
            result = entry.run()
            entry.graph.set_free()
        self._remember(key[:2], state, entry)
        return result

    def _miss(self, reason: str) -> None:
        self.misses += 1
        if self.misses == _PATIENCE:
            message = f"capture: none of the last {_PATIENCE} calls was replayed, because {reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=4)

    def _run(self, watch: Watch, call: Any) -> Any:
        """A real step, during which weights are created and algorithms are chosen."""
        args, kwargs = _replace_data(call, lambda value: _as_argument(_Input(value).buffer))
        with watch.watching():
            result = self.step(*args, **kwargs)
        _check_result(result, watch)
        return trees.map_leaves(lambda node: _hand_over(node, watch), result, Node)

    def _remember(self, signature: tuple, state: list[Any], entry: _Run) -> None:
        new = {name: guard for name, guard in entry.watch.guards.items() if name not in self.guards}
        if new or self.epoch != runtime.epoch:
            self.entries.clear()
        self.guards |= new
        state = state + [read(owner) for owner, read in new.values()]
        self.epoch = runtime.epoch
        self.entries[(*signature, tuple(state))] = entry
        while len(self.entries) > self.max_graphs:
            self.entries.popitem(last=False)


def capture(step: F, max_graphs: int = 8) -> F:
    """Make a function replay as one CUDA graph, which removes nearly all of its host time.

    Each call does what one call of ``step`` does. For each combination of argument shapes and
    modes, the first call runs ``step``, the second records it, and later ones replay it without
    running any of its Python. On the CPU it is ``step`` itself.

    Float arrays reach the step as Nodes that take no gradient, and integer arrays as GPUValues.
    Other arguments select the graph by their value. The step must not read values on the host.

    If a variable, item or attribute that the step's code names has changed, the step is run and
    recorded again. What it learns in other ways, such as from a clock or a file, is frozen.

    Args:
        step: A training step (forward, ``grad`` and ``update``) or an inference function.
        max_graphs: How many graphs to keep. The one that was used longest ago goes first.

    Example:
        >>> model, opt = rm.Dense(1), rm.Sgd()
        >>> @rm.capture
        ... def step(x, t):
        ...     with model.train():
        ...         loss = rm.mean_squared_error(model(x), t)
        ...     loss.grad().update(opt)
        ...     return loss
        >>> losses = [step(np.ones((4, 3)), np.zeros((4, 1))) for _ in range(3)]
    """
    if not callable(step):
        raise TypeError(f"capture: step must be a function, not {type(step).__name__}")
    if not (isinstance(max_graphs, int) and max_graphs >= 1):
        raise ValueError(f"capture: max_graphs must be a whole number from 1, not {max_graphs!r}")
    if not has_cuda():
        return step
    captured = _Captured(step, max_graphs)

    @functools.wraps(step, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        # Interceptors, such as the profiler, need to see the ops run.
        if not runtime.active or runtime.local.watch is not None or modes.current.interceptors:
            return step(*args, **kwargs)
        return captured((args, kwargs))

    call._captured = captured  # type: ignore[attr-defined]
    return call  # type: ignore[return-value]
