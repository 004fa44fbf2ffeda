"""Replaying a whole step as one CUDA graph.

A call is first run plainly, which creates weights, chooses algorithms and shows what code runs
(`tracing`). From that, `search` finds the Python state that the step can reach, and a `guard`
watches it. The next call is recorded (`runs`). If it changed none of that state and its
`transcript` equals the first, later calls only fill the inputs and launch the graph.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from ... import config
from ...base import trees
from ...base.warnings import warn
from ...core import modes
from ...cuda import has_cuda, runtime
from ...cuda.runtime import cupy
from ...cuda.runtime.graph import Watch
from . import boundary
from .runs import ADVICE, Call, Observed, Recording
from .tracing import Trace
from .transcript import Transcript

F = TypeVar("F", bound=Callable[..., Any])
_RETRY = 25  # A step that keeps failing to replay is looked at again once in so many calls.
_PATIENCE = 2 * _RETRY
_NEW_KEY = (
    "shapes, arguments or modes change; keep shapes fixed, and pass numbers and data as arrays, "
    "not as new Variables"
)


def is_check_due(call: int) -> bool:
    """Whether this call, counted from 1, is recorded afresh instead of replayed."""
    return call in (4, 16, 64, 256) or call % 1000 == 0


class _Captured:
    """A step with its graphs: one for each signature of the arguments and state around it.

    Attributes:
        entries: Pairs of a key and a run, the one used last at the end.
        misses: How many calls in a row could not use a graph.
    """

    _guarded_in_capture = ()

    def __init__(self, step: Callable[..., Any], max_graphs: int) -> None:
        self.step, self.max_graphs = step, max_graphs
        self.lock = threading.RLock()  # The graphs' buffers serve one call at a time.
        self.entries: list[tuple[Any, Observed | Recording]] = []
        self.misses = 0
        self._guards: dict[Any, tuple[Any, Callable[[Any], Any]]] = {}
        self._epoch = runtime.epoch
        self._stream: Any = None
        self._reason = _NEW_KEY
        self._unreadable: str | None = None
        self._warned: set[str] = set()
        self._distrusted = False

    def __call__(self, arguments: tuple[tuple, dict[str, Any]]) -> Any:
        call, mode = Call(self.step, arguments, [], []), modes.current
        signature = (
            trees.structure(
                arguments, functools.partial(boundary.describe, call.data, call.others)
            ),
            (config.snapshot(), mode.autocast, mode.recording, mode.strict),
            cupy.cuda.runtime.getDevice(),
        )
        if self._distrusted:
            return call.run_plainly(Watch(), Transcript(), None)
        if self._epoch != runtime.epoch or (self.misses and self.misses % _RETRY == 0):
            self.entries, self._guards, self._epoch = [], {}, runtime.epoch
        self._stream = runtime.follow(self._stream)
        key = signature, [read(owner) for owner, read in self._guards.values()]
        entry = self._find(key)
        if entry is None:
            return self._observe(key, call)
        if isinstance(entry, Observed):
            self.entries.pop()
            return self._record(key, call, entry)
        self.misses, entry.calls = 0, entry.calls + 1
        if not is_check_due(entry.calls):
            entry.fill(call.data)
            return entry.launch()
        earlier, calls = entry.earlier, entry.calls
        del entry, self.entries[-1]  # Its memory serves the new graph.
        return self._check(key, call, earlier, calls)

    def _find(self, key: Any) -> Observed | Recording | None:
        """The run that a call would be like, which is moved to the end."""
        changed = None
        for position in reversed(range(len(self.entries))):
            known, entry = self.entries[position]
            if known == key:
                name = entry.guard.changed()
                if name is None:
                    self.entries.append(self.entries.pop(position))
                    return entry
                changed = changed or name
        if changed:
            self._reason = f"{changed} changes; {ADVICE}"
        return None

    def _miss(self) -> bool:
        """Count a call that gives no graph, and say whether to go on trying."""
        self.misses += 1
        if self.misses == _PATIENCE and not self._warned:
            self._warn(f"none of the last {_PATIENCE} calls was replayed, because {self._reason}")
        return self.misses <= self.max_graphs + 1 or self.misses % _RETRY == 1

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            warn(f"capture: {text}", RuntimeWarning)

    def _observe(self, key: Any, call: Call) -> Any:
        """A plain run, during which weights are created and algorithms are chosen."""
        watch, transcript, trace = Watch(), Transcript(), Trace() if self._miss() else None
        result = call.run_plainly(watch, transcript, trace)
        if trace is not None:
            self._remember(key, Observed(call, trace, transcript, watch.uploads), watch)
        return result

    def _record(self, key: Any, call: Call, earlier: Observed) -> Any:
        trace = Trace()
        recording = Recording(call, earlier, trace)
        doubt = recording.doubt or recording.makes_anew(self._guards)
        result = recording.launch()
        recording.graph.set_free()
        if doubt is None:
            self._reason = _NEW_KEY
            self._remember(key, recording, recording.graph)
            return result
        self._reason = doubt
        if self._miss():  # A step may take a few calls to settle.
            observed = Observed(call, trace, recording.transcript, recording.graph.uploads)
            self._remember(key, observed, recording.graph)
        return result

    def _check(self, key: Any, call: Call, earlier: Observed, calls: int) -> Any:
        """Record the call afresh, to catch what the guard cannot see."""
        recording = Recording(call, earlier, None)
        recording.calls, result = calls, recording.launch()
        recording.graph.set_free()
        if recording.doubt is None:
            self._remember(key, recording, recording.graph)
        else:
            self._distrusted, self.entries = True, []
            self._warn(
                f"call {calls} differs from the graph, so earlier replays may have been wrong, and "
                f"the step runs without one from now on: {recording.doubt}"
            )
        return result

    def _remember(self, key: Any, entry: Observed | Recording, watch: Watch) -> None:
        # A first run may touch more than the others do, to set up a logger, say.
        before, self._unreadable = self._unreadable, entry.guard.unreadable
        if self._unreadable is not None:
            self._reason = f"it reaches {self._unreadable}"
            if before is not None:
                self._warn(
                    f"the step runs without a graph, because {self._reason}; do that outside the "
                    "step, and pass in what it needs as arrays"
                )
            return
        new = {name: guard for name, guard in watch.guards.items() if name not in self._guards}
        if new or self._epoch != runtime.epoch:
            self.entries, self._epoch = [], runtime.epoch
        self._guards |= new
        signature, state = key
        state = state + [read(owner) for owner, read in new.values()]
        self.entries.append(((signature, state), entry))
        del self.entries[: -self.max_graphs]


def capture(step: F, max_graphs: int = 8) -> F:
    """Make a function replay as one CUDA graph, which removes nearly all of its host time.

    Each call does what one call of ``step`` does. For each combination of argument shapes and
    modes, the first call runs ``step``, the second records it, and later ones replay it without
    running any of its Python. On the CPU it is ``step`` itself.

    Float arrays reach the step as Nodes that take no gradient, and integer arrays as GPUValues.
    Other arguments select the graph by their value. The step must not read values on the host.

    If any Python state that the step can reach has changed, it is run and recorded again. A step
    that changes such state itself, or reaches some that cannot be read, runs without a graph and
    warns. On calls 4, 16, 64, 256 and every 1,000th it is recorded afresh and compared.

    Several threads may call the result, and take turns.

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
        if not runtime.active or runtime.local.watch or modes.current.interceptors:
            return step(*args, **kwargs)
        with captured.lock:
            return captured((args, kwargs))

    call._captured = captured  # type: ignore[attr-defined]
    return call  # type: ignore[return-value]
