"""What a run of a step did, in a form that can be compared with another run."""

import itertools
import weakref
from typing import Any, NamedTuple

import numpy as np

from ...base import trees
from ...core import Grads, Node
from ...core.interception import Interceptor, Run
from ...cuda import arrays, runtime
from ...cuda.lowering.fusion import Pending
from .classes import PLAIN


class _Line(NamedTuple):
    op: str
    arguments: Any
    where: str

    def __str__(self) -> str:
        shown = (leaf for leaf in trees.leaves(self.arguments) if isinstance(leaf, str))
        return f"{self.op}({', '.join(shown)}) at {self.where}"


class Transcript(Interceptor):
    """The ops of one run, with their numbers, their options and how they are connected.

    Attributes:
        differentiated: Whether the run had a backward pass.
        uploads: The run's `Watch.uploads`.
    """

    def __init__(self) -> None:
        self.differentiated = False
        self.uploads: dict[bytes, str] = {}
        self._lines: list[_Line] = []
        self._numbers: dict[int, tuple[weakref.ref, int]] = {}
        self._count = itertools.count()

    def _number(self, node: Node) -> int:
        known = self._numbers.get(id(node))
        if known is None or known[0]() is not node:
            known = self._numbers[id(node)] = weakref.ref(node), next(self._count)
        return known[1]

    def _describe(self, value: object) -> Any:
        if isinstance(value, Node):
            which = f"weight {id(value):#x}" if value._owners else f"#{self._number(value)}"
            return f"{which} {value.shape}"
        if isinstance(value, (*PLAIN, slice)):
            return repr(value)
        if isinstance(value, np.ndarray) and (number := arrays.only_number(value)) is not None:
            return f"{number!r} {value.shape}"  # It goes into a kernel, not among the uploads.
        kind = "ndarray" if isinstance(value, Pending) else type(value).__name__
        return f"{kind}{getattr(value, 'shape', '')}"

    def _note(self, what: str, arguments: Any) -> None:
        described = list(map(self._describe, trees.leaves(arguments)))
        self._lines.append(_Line(what, described, runtime.user_line()))

    def forward(self, op: type, inputs: tuple, options: dict[str, object], run: Run) -> Any:
        self._note(op.__name__, (inputs, options))
        result = run()
        for node in trees.leaves(result, Node):
            self._number(node)
        return result

    def backward(self, node: Node, dy: Any, grads: Grads, run: Run) -> None:
        self.differentiated = True
        run()

    def finish(self, result: object) -> None:
        self._note("return", result)
        self._numbers.clear()

    def difference(self, earlier: "Transcript") -> str | None:
        """The first thing that this run did otherwise."""
        for new, old in zip(self._lines, earlier._lines, strict=False):  # Both end in a return.
            if new[:2] != old[:2]:
                return f"{old} became {new}"
        return None
