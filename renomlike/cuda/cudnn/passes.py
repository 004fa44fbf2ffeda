"""The launches of one convolution op as a single call, which eager steps replay as a CUDA graph."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from ..conv.staged import Staged
from ..lowering import fusion
from ..lowering.pending import Buffer
from ..runtime import cupy, replay
from ..types import Value
from .backend import Plan
from .library import BaseHandle

_ADDRESS, _MEMORY = attrgetter("ptr"), attrgetter("memory")


class Passes:
    """Plans that run one after another, behind the kernel that computes their first operand.

    Args:
        handle: The plans' handle.
        jobs: Each plan, with the positions of its two operands.
    """

    def __init__(self, handle: BaseHandle, *jobs: tuple[Plan | Staged, int, int]) -> None:
        self._handle, self._jobs = handle, jobs
        self._outputs = [plan.output for plan, _, _ in jobs]
        self._order = self._outputs[0].order
        self._workspace = max(plan.workspace for plan, _, _ in jobs)

    def followed_by(self, other: "Passes", a: int, b: int) -> "Passes":
        """These, and then a single pass whose operands stand at ``a`` and ``b``."""
        ((plan, _, _),) = other._jobs
        return Passes(self._handle, *self._jobs, (plan, a, b))

    def __call__(self, first: Value, *others: Value) -> list[Buffer]:
        order, writer = self._order, None
        sources: Sequence[Any] = ()
        operands = [first, *map(fusion.buffer, others, (order, order))]
        results = list(map(Buffer, self._outputs))
        scratch = cupy.cuda.alloc(self._workspace)
        if fusion.is_waiting(first):
            writer, sources = fusion.prepare(first, order)
            if not writer.is_bare:
                writer(sources)
                writer, sources = None, ()
        else:
            operands[0] = fusion.buffer(first, order)
        memories = *map(_MEMORY, operands + results), scratch
        key = self, writer, *map(_ADDRESS, (*memories, *sources[:-1]))
        replay.run(key, self._launch, writer, sources, memories)
        return results

    def _launch(self, writer: Any, sources: Sequence[Any], memories: Sequence[Any]) -> None:
        if writer is not None:
            writer(sources)
        results = memories[-1 - len(self._jobs) : -1]
        with self._handle._visiting():
            for (plan, a, b), result in zip(self._jobs, results, strict=True):
                plan.execute(memories[a], memories[b], result, memories[-1])
