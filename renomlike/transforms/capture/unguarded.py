"""Replaying a step of this library's own, which needs no guard."""

from collections.abc import Callable

from ...base.types import Array
from ...cuda.gpuvalue import GPUValue
from ...cuda.runtime.graph import Graph
from .boundary import Input, Output, as_argument


class Unguarded:
    """`capture` for a step that launches the same work on every call, on arrays of fixed shapes.

    Searching a large model for what a step can reach takes as long as a hundred replays, which
    a graph that is made anew for each text cannot repay. Drop it when ``runtime.epoch`` changes.
    """

    def __init__(self, step: Callable[..., GPUValue]) -> None:
        self._step = step
        self._inputs: list[Input] | None = None
        self._recorded: tuple[Graph, Output] | None = None

    def __call__(self, *arrays: Array | GPUValue) -> GPUValue:
        if self._inputs is None:  # A plain run chooses algorithms.
            self._inputs = list(map(Input, arrays))
            return self._step(*(as_argument(each.buffer) for each in self._inputs))
        for each, array in zip(self._inputs, arrays, strict=True):
            each.fill(array)
        if self._recorded is None:
            graph = Graph()
            with graph.watching():
                result = Output(self._step(*(as_argument(each.buffer) for each in self._inputs)))
            self._recorded = graph, result
        graph, result = self._recorded
        graph.launch()
        return result.copy()  # type: ignore[return-value]
