"""Where a step's time goes, op by op."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from .. import config
from ..base.tables import Table
from ..core import Node
from ..core.grads import Grads
from ..core.interception import Interceptor, Run, intercepting
from ..cuda import runtime
from ..cuda.lowering import fusion
from ..cuda.runtime import timing
from . import costs

_MOST_UNREAD = 4096  # Pairs of events. Reading them waits for the device, so it is rarely done.


@dataclass
class Entry:
    """The calls of one op in one direction. Times leave out the ops called from inside it."""

    op: str
    direction: str
    calls: int = 0
    seconds: float = 0.0
    host_seconds: float = 0.0
    flops: int = 0
    bytes: int = 0
    pending: int = 0

    def _count(self, cost: costs.Cost, pending: bool) -> None:
        self.flops += cost.flops
        self.bytes += cost.bytes
        self.pending += pending


def _rate(amount: int, seconds: float) -> str:
    return f"{amount / seconds / 1e9:,.1f}" if amount and seconds > 0 else ""


class Profile(Table):
    """What `profile` measured. Print it, or let a notebook display it.

    Attributes:
        entries: The slowest first. Each has ``op``, ``direction``, ``calls``, ``seconds`` on the
            op's device, ``host_seconds``, ``flops``, ``bytes``, and ``pending``: how many calls
            left their work to a later op's kernel.
        seconds: The time of the whole block.
    """

    _left = 2

    def __init__(self, fused: bool) -> None:
        self.entries: list[Entry] = []
        self.seconds = 0.0
        self._fused, self._on_gpu, self._finished = fused, False, False

    def _cells(self) -> tuple[list[list[str]], str]:
        host = ["Host ms"] * self._on_gpu
        cells = [["Op", "Pass", "Calls", "ms", "Share", *host, "GFLOP/s", "MB", "GB/s"]]
        outside = max(self.seconds - sum(entry.seconds for entry in self.entries), 0)
        for entry in [*self.entries, Entry("(outside ops)", "", seconds=outside)]:
            seconds = 0 if entry.pending else entry.seconds
            cells.append(
                [
                    entry.op + "*" * bool(entry.pending),
                    entry.direction,
                    f"{entry.calls or ''}",
                    f"{entry.seconds * 1e3:,.3f}",
                    f"{entry.seconds / (self.seconds or 1):.1%}",
                    *[f"{entry.host_seconds * 1e3:,.3f}" if entry.calls else "" for _ in host],
                    _rate(entry.flops, seconds),
                    f"{entry.bytes / 1e6:,.2f}" if entry.bytes else "",
                    _rate(entry.bytes, seconds),
                ]
            )
        remark = f"{self.seconds * 1e3:,.3f} ms in all, on the {'GPU' if self._on_gpu else 'CPU'}."
        if self._on_gpu and self._fused:
            remark += " * Left pending: the work is timed with the op that consumed it."
        elif self._on_gpu:
            remark += " Fusion was off, so that each op is timed by itself."
        return cells, remark if self._finished else "The results come when the with block ends."


class _Timer(Interceptor):
    def __init__(self, result: Profile) -> None:
        self.result = result
        self.entries: dict[tuple[str, str], Entry] = {}
        self.open: list[Entry] = []
        self.unread: list[tuple[Entry, Entry | None, Any, Any]] = []

    def _timed(self, op: type, direction: str, on_gpu: bool, run: Callable[[], Any]) -> Any:
        key = op.__name__, direction
        entry = self.entries.setdefault(key, Entry(*key))
        outer = self.open[-1] if self.open else None
        self.open.append(entry)
        if on_gpu:
            self.result._on_gpu = True
            timing.open_range(" ".join(key))
            start = timing.mark()
        began = time.perf_counter()
        try:
            return entry, run()
        finally:
            elapsed = time.perf_counter() - began
            self.open.pop()
            entry.calls += 1
            entry.host_seconds += elapsed
            if outer:
                outer.host_seconds -= elapsed
            if on_gpu:
                self.unread.append((entry, outer, start, timing.mark()))
                timing.close_range()
            else:
                self._charge(entry, outer, elapsed)
            if len(self.unread) >= _MOST_UNREAD and not self.open:
                self.read_events()

    @staticmethod
    def _charge(entry: Entry, outer: Entry | None, seconds: float) -> None:
        entry.seconds += seconds
        if outer:
            outer.seconds -= seconds

    def read_events(self) -> None:
        for entry, outer, start, end in self.unread:
            self._charge(entry, outer, timing.seconds_between(start, end))
        self.unread.clear()

    def forward(self, op: type, inputs: tuple, options: dict[str, object], run: Run) -> Any:
        entry, y = self._timed(op, "forward", runtime.active, run)
        cost = costs.forward(op, y, inputs, options)
        # An op with a kernel of its own may still leave its last step, such as a bias, pending.
        entry._count(cost, costs.is_elementwise(op) and fusion.is_waiting(y._device))
        return y

    def backward(self, node: Node, dy: Any, grads: Grads, run: Run) -> None:
        op, on_gpu = type(node), node._record.on_gpu
        # Under create_graph the work is done, and counted, by forward ops.
        cost = costs.Cost() if grads._create_graph else costs.backward(node)
        entry, _ = self._timed(op, "backward", on_gpu, run)
        entry._count(cost, on_gpu and config.fusion and costs.is_elementwise(op))


@contextmanager
def profile(fusion: bool = False) -> Iterator[Profile]:
    """Measure the time, FLOP/s and bytes of each op that this thread runs in a ``with`` block.

    On the GPU the times come from device events, and each op is an NVTX range. Run the step once
    beforehand, so that compiling and autotuning are not counted.

    Args:
        fusion: Keep GPU fusion on, as it is in a real step. An elementwise op then launches
            nothing, and its work is timed with the op that consumes its result.

    Example:
        >>> w = rm.Variable(np.ones((8, 8)))
        >>> with rm.profile() as p:
        ...     grads = rm.sum(w @ w).grad()
        >>> sorted((e.direction, e.flops) for e in p.entries if e.op == "Linear")
        [('backward', 2048), ('forward', 1024)]
    """
    runtime.refuse_in_capture("starts a profile")
    result = Profile(bool(fusion) and config.fusion)
    timer = _Timer(result)
    if runtime.active:
        timing.mark().synchronize()
    began = time.perf_counter()
    try:
        with config.using(fusion=result._fused), intercepting(timer):
            yield result
    finally:
        if runtime.active:
            timing.mark().synchronize()
        result.seconds, result._finished = time.perf_counter() - began, True
        timer.read_events()
        result.entries = sorted(timer.entries.values(), key=lambda entry: -entry.seconds)
