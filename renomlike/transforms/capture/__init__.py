"""Replaying a whole step as one CUDA graph.

A call is first run plainly, which creates weights, chooses algorithms and shows what code runs
(`tracing`). From that, `search` finds the Python state that the step can reach, and a `guard`
watches it. The next call is recorded (`runs`). If it changed none of that state and its
`transcript` equals the first, later calls only fill the inputs and launch the graph.
"""

import contextlib
import functools
import pkgutil
import threading
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, TypeVar, cast

from ... import config
from ...base import trees
from ...base.warnings import warn
from ...core import modes
from ...cuda import has_cuda, runtime
from ...cuda.runtime import cupy
from ...cuda.runtime.graph import Watch
from . import boundary
from .boundary import DATA
from .guard import Guard
from .runs import ADVICE, Call, Observed, Recording
from .tracing import Trace
from .transcript import Transcript

F = TypeVar("F", bound=Callable[..., Any])
_PATIENCE = 50  # How many calls may run without a graph before a warning says why.
# An attempt at a graph takes as long as several plain calls. It is paid for by so many of:
_PLAIN_CALLS, _REPLAYS = 25, 8
_NEW_KEY = (
    "shapes, arguments or modes change; use fewer shapes or a larger max_graphs, and pass numbers "
    "and data as arrays, not as new Variables"
)
_MOVED = (
    "weights keep being replaced, released, frozen or hooked; write to them with copy_from(), and "
    "hold them for one step with prevent_update()"
)


def is_check_due(call: int) -> bool:
    """Whether this call, counted from 1, is recorded afresh instead of replayed."""
    return call in (4, 16, 64, 256) or call % 1000 == 0


class _Captured:
    """A step with its graphs: one for each signature of the arguments and state around it.

    Attributes:
        entries: Pairs of a key and a run, the one used last at the end.
        misses: How many calls in a row could not use a graph.
        credit: How many attempts at a graph it can afford.
    """

    def __init__(self, step: Callable[..., Any], max_graphs: int) -> None:
        self.step, self.max_graphs = step, max_graphs
        self.lock = threading.RLock()  # The graphs' buffers serve one call at a time.
        self.entries: list[tuple[Any, Observed | Recording]] = []
        self.misses = self._declined = 0
        self.credit = 2.0 * max_graphs
        self._guarded: dict[Callable[[Any], Any], list[Any]] = {}  # Owners, by what reads them.
        self._guard_names: set[Any] = set()
        self._epoch = runtime.epoch
        self._stream: Any = None
        self._reason = _NEW_KEY
        self._unreadable: str | None = None
        self._warned: set[str] = set()
        self._distrusted = False

    def __call__(self, arguments: tuple[tuple, dict[str, Any]]) -> Any:
        call, mode = Call(self.step, arguments, [], []), modes.current
        args, kwargs = arguments
        describe = functools.partial(boundary.describe, call.data, call.others)
        signature = (
            [describe(x) if isinstance(x, DATA) else trees.structure(x, describe) for x in args],
            trees.structure(kwargs, describe) if kwargs else None,
            (config.snapshot(), mode.autocast, mode.precision, mode.recording, mode.strict),
            cupy.cuda.runtime.getDevice(),
        )
        if self._distrusted:
            return call.run_plainly(Watch(), Transcript(), None)
        if self._epoch != runtime.epoch or (self.misses and self.misses % _PLAIN_CALLS == 0):
            self._start_again()
        self._stream = runtime.follow(self._stream)
        key = signature, {read: list(map(read, owners)) for read, owners in self._guarded.items()}
        entry = self._find(key)
        if entry is None:
            return self._observe(key, call)
        if isinstance(entry, Observed):
            self.entries.pop()
            return self._record(key, call, entry)
        self.misses, entry.calls = 0, entry.calls + 1
        self.credit += 1 / _REPLAYS
        if not is_check_due(entry.calls):
            return entry.replay(call)
        guard, earlier, calls = entry.guard, entry.transcript, entry.calls
        del entry, self.entries[-1]  # Its memory serves the new graph.
        return self._check(key, call, guard, earlier, calls)

    def _start_again(self) -> None:
        if self._epoch != runtime.epoch and self.entries:
            self._reason = _MOVED
        self.entries, self._guarded, self._guard_names = [], {}, set()
        self._epoch = runtime.epoch

    def _find(self, key: object) -> Observed | Recording | None:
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
        self.credit = min(self.credit + 1 / _PLAIN_CALLS, 2 * self.max_graphs)
        if self.credit >= 1:
            self.credit -= 1
            return True
        self._declined += 1
        if self._declined == _PATIENCE and not self._warned:
            self._warn(f"many calls are not replayed, because {self._reason}")
        return False

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            warn(f"capture: {text}", RuntimeWarning)

    def _observe(self, key: object, call: Call) -> Any:
        """A plain run, during which weights are created and algorithms are chosen."""
        watch, transcript, trace = Watch(), Transcript(), Trace() if self._miss() else None
        result = call.run_plainly(watch, transcript, trace)
        # A step that sets a mode may have led back to a state that is known already.
        if trace is not None and self._find(key) is None:
            self._remember(key, Observed(call, trace, transcript), watch)
        return result

    def _record(self, key: object, call: Call, earlier: Observed) -> Any:
        trace, recording = Trace(), Recording(call.guard(earlier.trace))
        result = recording.record(call, earlier.transcript, trace)
        doubt = recording.doubt or recording.makes_anew(self._guard_names)
        if doubt is None:
            self._reason = _NEW_KEY
            self._remember(key, recording, recording.graph)
            return result
        self._reason = doubt
        if self._miss():  # A step may take a few calls to settle.
            self._remember(key, Observed(call, trace, recording.transcript), recording.graph)
        return result

    def _check(self, key: object, call: Call, guard: Guard, earlier: Transcript, calls: int) -> Any:
        """Record the call afresh, to catch what the guard cannot see."""
        guard.renew()
        recording = Recording(guard, calls)
        result = recording.record(call, earlier, None)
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
        new = watch.guards.keys() - self._guard_names
        if new or self._epoch != runtime.epoch:
            self.entries, self._epoch = [], runtime.epoch
        self._guard_names |= new
        for owner, read in map(watch.guards.__getitem__, new):
            self._guarded.setdefault(read, []).append(owner)
            key[1].setdefault(read, []).append(read(owner))
        self.entries.append((key, entry))
        del self.entries[: -self.max_graphs]


class _Function:
    """What `capture` returns. A copy or a pickle takes the step along, but not the graphs."""

    __wrapped__: Callable[..., Any]
    _guarded_in_capture = ("__wrapped__",)

    def __init__(self, step: Callable[..., Any], max_graphs: int) -> None:
        functools.update_wrapper(self, step, updated=())
        self._captured = _Captured(step, max_graphs)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        # Interceptors, such as the profiler, need to see the ops run.
        if not runtime.active or runtime.local.watch or modes.current.interceptors:
            return self.__wrapped__(*args, **kwargs)
        with self._captured.lock:
            return self._captured((args, kwargs))

    def __get__(self, owner: object, kind: type | None = None) -> Callable[..., Any]:
        return self if owner is None else MethodType(self, owner)

    def __reduce__(self) -> Any:
        step = self.__wrapped__
        if isinstance(step, FunctionType):
            with contextlib.suppress(AttributeError, ImportError, ValueError):
                if pkgutil.resolve_name(f"{step.__module__}:{step.__qualname__}") is self:
                    return step.__qualname__  # It has taken the step's name, as a decorator.
        return capture, (step, self._captured.max_graphs)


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
    return cast(F, _Function(step, max_graphs)) if has_cuda() else step
