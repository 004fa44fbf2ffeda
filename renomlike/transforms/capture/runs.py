"""The two ways to call a step: plainly, and by recording it as a CUDA graph."""

import contextlib
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import numpy as np

from ...base import trees
from ...base.warnings import warn
from ...core import Node, Variable
from ...core.interception import intercepting
from ...cuda import runtime
from ...cuda.gpuvalue import GPUValue
from ...cuda.runtime.graph import Graph, Watch
from . import boundary, edits
from .boundary import Input, Output
from .classes import PLAIN
from .guard import Guard
from .integers import Integers
from .places import Place
from .tracing import Trace
from .transcript import Transcript

ADVICE = "pass a changing value to the step as an argument, in an array"
_NEW_WEIGHTS = "the step makes new weights on each call; make them outside"


def _explaining_nan() -> contextlib.AbstractContextManager[Any]:
    """NumPy's own warning about a `Mask`'s host memory names no cause."""

    def explain(*_: object) -> None:
        warn(
            "capture: NumPy met an invalid value on the host. A step's comparisons are on the GPU, "
            "where np.all([a, b], 0) and plain[i] = a cannot read them; use a & b or np.stack",
            RuntimeWarning,
        )

    is_usual = np.geterr()["invalid"] == "warn" and np.geterrcall() is None
    return np.errstate(invalid="call", call=explain) if is_usual else contextlib.nullcontext()


class Call(NamedTuple):
    """One call of a step.

    Attributes:
        arguments: The positional ones and the keywords.
        data: The arrays among them.
        others: The rest.
    """

    step: Callable[..., Any]
    arguments: tuple[tuple, dict[str, Any]]
    data: list[Any]
    others: list[Any]

    def run(
        self, inputs: list[Input], transcript: Transcript, trace: Trace | None
    ) -> tuple[Any, list[edits.Edit]]:
        arrays, watch = [boundary.as_argument(each.buffer) for each in inputs], runtime.local.watch
        pairs, remaining = zip(arrays, self.data, strict=True), iter(arrays)
        watch.borrowed = {id(x) for x, source in pairs if not isinstance(source, Node | GPUValue)}
        args, kwargs = given = boundary.replace_data(self.arguments, lambda _: next(remaining))
        before = edits.Snapshot(given)
        following = trace.following() if trace else contextlib.nullcontext()
        with intercepting(Integers()), intercepting(transcript), _explaining_nan(), following:
            result = self.step(*args, **kwargs)
        if watch.refusal:
            warn(f"{watch.refusal}. The step has caught this error", RuntimeWarning)
        for leaf in trees.leaves(result):
            watch.check_current(leaf)
        outcome = result, list(before.edits())
        transcript.finish(outcome)
        transcript.uploads = watch.uploads
        boundary.check_result(result, transcript.differentiated)
        return outcome

    def run_plainly(self, watch: Watch, transcript: Transcript, trace: Trace | None) -> Any:
        inputs, parts = [Input(value) for value in self.data], trees.parts(self.arguments)
        for value in self.data if trace else ():
            boundary.check_rounding(value)
        with watch.watching():
            result, written = self.run(inputs, transcript, trace)
        edits.apply(written, parts)
        return boundary.hand_over(result, transcript.differentiated)

    def guard(self, trace: Trace) -> Guard:
        return Guard([self.step, *self.others], trace)


class Observed:
    """What is known from a run that cannot be replayed: the next such call can be recorded."""

    def __init__(self, call: Call, trace: Trace, transcript: Transcript) -> None:
        self.trace, self.transcript = trace, transcript
        self.guard = call.guard(trace)
        self.guard.release(self.guard.holding_results(), keep_outline=False)


class Recording:
    """A run as a CUDA graph, with its input and output buffers.

    Attributes:
        guard: The state around the step.
        doubt: Why a second launch might not be what a second call would do, if there is a reason.
        calls: How many calls it stands for, those of the runs that led to it included.
    """

    def __init__(self, guard: Guard, calls: int = 2) -> None:
        self.graph, self.transcript = Graph(), Transcript()
        self.guard, self.calls = guard, calls

    def record(self, call: Call, earlier: Transcript, trace: Trace | None) -> Any:
        """Record the call, launch it and return its result.

        Args:
            call: What to record.
            earlier: The run that this one should be like.
            trace: Where to note the code that runs, unless the guard is known to cover it.
        """
        self._inputs = [Input(value) for value in call.data]
        stored: list[Place] = []
        parts = trees.parts(call.arguments)
        try:
            with self.graph.watching():
                try:
                    result, written = call.run(self._inputs, self.transcript, trace)
                finally:
                    stored = self.guard.stored()
                self.graph.refuse_carried(trees.leaves([place.value for place in stored]))
                doubt = self._find_doubt(stored, earlier, trace)
                self.doubt = doubt or self._new_object(result, written)
                self._result, self._edits = boundary.as_outputs((result, written))
                self._stored = [(p.emptied(), boundary.as_outputs(p.get())) for p in stored]
        except BaseException:
            for place in stored:  # What the step left there was never computed.
                place.put(place.value)
            raise
        self.guard.release(stored, keep_outline=True)
        result = self._launch(parts)
        self.graph.set_free()
        return result

    def _find_doubt(
        self, stored: list[Place], earlier: Transcript, trace: Trace | None
    ) -> str | None:
        if name := self.guard.changed_besides(stored) or self.graph.changed_setting():
            return f"{name} changes inside the step; change it outside, or {ADVICE}"
        if difference := self.transcript.difference(earlier):
            drawn = "it draws random numbers on the host, and " * self.guard.drew_numbers()
            return f"{drawn}{difference}; {ADVICE}"
        if trace is not None and self.guard.missed_code(trace):
            return "it calls other functions each time"
        for digest in self.graph.uploads.keys() - earlier.uploads.keys():
            problem = f"{self.graph.uploads[digest]} that differs from call to call"
            if trace is None:
                return f"{problem}; {ADVICE}"
            raise ValueError(f"capture: {problem}, which a CUDA graph would freeze; {ADVICE}")
        if self.guard.drew_numbers():
            return f"it draws random numbers on the host; {ADVICE}"
        return _NEW_WEIGHTS if self.graph.writes_own_variable() else None

    def _new_object(self, result: object, written: list[edits.Edit]) -> str | None:
        """Something that the step hands out, but that a replay could not make again."""
        made = [v for v in trees.leaves((result, written), Variable) if self.graph.owns(v)]
        known = *PLAIN, Node, GPUValue, edits.Part
        made += [leaf for leaf in trees.leaves(written) if not isinstance(leaf, known)]
        return f"it hands out a new {type(made[0]).__name__}; make that outside" if made else None

    def makes_anew(self, known: Container[Any]) -> str | None:
        """What the step makes on each call, but a replay would carry on."""
        fresh = [owner for name, (owner, _) in self.graph.guards.items() if name not in known]
        if any(hasattr(owner, "_update") for owner in fresh):
            return "the step makes a new optimizer on each call; make it outside"
        return _NEW_WEIGHTS if any(isinstance(owner, Variable) for owner in fresh) else None

    def replay(self, call: Call) -> Any:
        for buffer, value in zip(self._inputs, call.data, strict=True):
            buffer.fill(value)
        return self._launch(trees.parts(call.arguments) if self._edits else [])

    def _launch(self, parts: list[Any]) -> Any:
        self.graph.launch()
        for place, outputs in self._stored:
            place.put(trees.map_leaves(Output.copy, outputs, Output))
        if self._edits:
            edits.apply(trees.map_leaves(Output.copy, self._edits, Output), parts)
        result = trees.map_leaves(boundary.own_copy, self._result)
        return boundary.hand_over(result, self.transcript.differentiated)
