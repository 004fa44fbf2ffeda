"""Ops with several results. The graph has one vertex per op, so the rest hang off the first."""

import weakref
from typing import Any

import numpy as np

from ..base.types import Array
from ..core import Node, Op, arrays, modes
from ..core.grads import Grads
from ..core.record import Unsaved
from ..cuda.lowering import fusion


class Link:
    """What joins the results of one call.

    Attributes:
        recorded: Whether backward may follow.
        values: The raw results by position, until their nodes are made.
        gradients: Those of the later results by position, for each backward pass under way.
    """

    def __init__(self, recorded: bool) -> None:
        self.recorded = recorded
        self.values: dict[int, Array] = {}
        self.gradients: weakref.WeakKeyDictionary[Grads, Any] = weakref.WeakKeyDictionary()


class Several(Op):
    """An op that is called through `results`, and keeps its inputs but not its results.

    Subclasses define ``compute(on_gpu, recorded, *inputs, **options)``, which gives the raw results
    and something to keep, and ``differentiate(dys, extra, *inputs, **options)``, which gives the
    inputs' gradients. There a later result's ``dy`` may be None, and under ``create_graph`` the
    values are Nodes and ``extra`` is None.
    """

    _lazy = True
    compute: Any
    differentiate: Any

    @classmethod
    def results(cls, *inputs: Any, **options: Any) -> tuple[Node, ...]:
        tracked = any(isinstance(value, Node) and value._tracked for value in inputs)
        link = Link(tracked and modes.current.recording)
        first = cls.apply(*inputs, link=link, **options)
        return first, *[Sibling.apply(first, link=link, position=k) for k in list(link.values)]

    @classmethod
    def _run(cls, on_gpu: bool, inputs: tuple, link: Link, **options: Any) -> Any:
        (first, *rest), extra = cls.compute(on_gpu, link.recorded, *inputs, **options)
        link.values = dict(enumerate(rest, 1))
        return first, (len(rest), extra)

    @classmethod
    def _oper_cpu(cls, *inputs: Any, **options: Any) -> Any:
        return cls._run(False, inputs, **options)

    @classmethod
    def _oper_gpu(cls, *inputs: Any, **options: Any) -> Any:
        return cls._run(True, inputs, **options)

    def _record(self, inputs: tuple, values: list[Any], *details: Any) -> None:
        super()._record(inputs, [Unsaved(values[0].shape, values[0].dtype), *values[1:]], *details)

    def _propagate(self, context: Grads, dy: Any, **kwargs: Any) -> None:
        options, (later, extra) = dict(self._options), self._extra
        waiting = options.pop("link").gradients.pop(context, {})
        dys = [dy, *map(waiting.get, range(1, later + 1))]
        if context._create_graph:
            extra, inputs = None, self._as_nodes()[1:]
        else:
            dys = [d if d is None else arrays.to_device(d, self.attrs._on_gpu) for d in dys]
            inputs = self._saved()[1:]
        self._send(context, self.differentiate(dys, extra, *inputs, **options), **kwargs)


class Sibling(Op):
    """A later result of a `Several`. It is newer than the first, so backward meets it earlier."""

    reads, dtypes, _lazy = (), "any", True

    # Once a grad() has freed the call, this has no history, even if that grad() never came here.
    @property
    def _constant(self) -> bool:
        return bool(self.attrs._edges) and not self._tracked

    @property
    def _tracked(self) -> bool:
        return any(first.attrs._edges for first in self.attrs._edges)

    @classmethod
    def _oper_cpu(cls, first: Array, link: Link, position: int) -> Array:
        return link.values.pop(position)

    _oper_gpu = _oper_cpu

    def _propagate(self, context: Grads, dy: Any, **kwargs: Any) -> None:
        options, (first,) = self._options, self._inputs
        options["link"].gradients.setdefault(context, {})[options["position"]] = dy
        # Backward passes over a vertex that has no gradient at all.
        if self.attrs._on_gpu:
            zero = fusion.full(first.shape, 0, first.dtype)
        else:
            zero = np.zeros((), first.dtype)
        self._send(context, [zero], **kwargs)
