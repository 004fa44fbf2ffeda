"""The backward pass: one loop over the vertices, and the sums that wait for their turn."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Container, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ..base.types import Array
from ..cuda import arrays, runtime
from . import graph, modes, prevention
from .dispatch import DIFFERENTIABLE
from .interception import intercepted
from .record import Piece, clock
from .storage import RAW_TYPES, raw_of

if TYPE_CHECKING:
    from .node import Node

# Pieces wait until they have so many times the elements of their array, and at least so many.
_MOST_HELD, _LEAST_HELD = 4, 4096


class Context:
    """One backward pass. Its gradients are raw values, or Nodes under ``create_graph``.

    Attributes:
        _records: Whether ops on those Nodes are recorded. `vmap` needs Nodes, but no history.
        _sums: By the id of each vertex that is still to be visited, what it has received, or None.
        _pieces: The parts of those that are not added yet.
        _expected: How many gradients each vertex is to receive; ``_added``, how many came by `add`.
        _scheduled: The vertices whose own ``backward`` a user's ``_update_diff`` has called.
        _pruned: Whether the pass leaves out some inputs, which lead to no target.
        _kinks: In a recorded pass, what follows the lengths that are 0. The ops set ``_new_kinks``.
        _kwargs: For users' hooks.
        _results: The finished gradients, by the id of a node; ``_nodes`` keeps those ids valid.
        _handed_out: The ids of those that the user has been given, and so may have changed.
        _seeds: The roots and their gradients, which are the caller's.
        _blocks: Those of ``prevent_update()`` that may be meant for its update.
        _has_foreign: Whether a user's code has sent a gradient, whose memory it may still hold.
    """

    _seeds: Sequence[Any] = ()
    _blocks: prevention.Covering = []  # Replaced, never changed.
    _has_foreign = False
    _kinks: Any = None
    _new_kinks: ClassVar[type]

    def __init__(self, create_graph: bool = False) -> None:
        self._create_graph, self._records, self._pruned = create_graph, create_graph, False
        self._raw_types = () if create_graph else RAW_TYPES  # What `_fit` need not convert.
        self._sums: dict[int, Any] = {}
        self._pieces: dict[int, list[Piece]] = {}
        self._expected: graph.Counts = {}
        self._added: graph.Counts = {}
        self._scheduled: set[int] = set()
        self._visiting: Any = None
        self._kwargs: dict[str, Any] = {}
        self._results: dict[int, Any] = {}
        self._nodes: dict[int, Node] = {}
        self._auto_updates: list[Node] = []
        self._handed_out: set[int] = set()

    def _run(
        self,
        seeds: Sequence[tuple[Any, Any]],
        whole: graph.Subgraph,
        targets: Sequence["Node"] | None = None,
        free: bool = False,
    ) -> None:
        """Backpropagate from the roots' gradients through all that is behind, or to the targets."""
        inner, ends, self._expected = whole if targets is None else graph.leading_to(targets, whole)
        self._pruned = len(self._expected) < len(whole.counts)
        if prevention.idle:
            self._blocks = prevention.covering(inner)
        self._sums, self._seeds, mode = dict.fromkeys(self._expected), seeds, vars(modes.current)
        before = mode.copy()  # Quicker than `modes.using`, which a tiny graph would notice.
        mode.update(recording=self._records, in_backward=self._create_graph, autocast=None)
        try:
            for root, dy in seeds:
                root._as_vertex()._update_diff(self, dy)
            inner[:0] = ends
            ends.clear()
            if targets is None:
                return self._walk(inner, free, keep=True)
            self._walk(inner, free, keep=False, spare={id(x._as_vertex()) for x in targets})
            for target in targets:
                if (total := self._total(target._as_vertex())) is not None:
                    self._keep(target, total)
        finally:
            runtime.backward_passes += 1
            mode.update(before)
            self._visiting, self._pruned, self._sums, self._kinks = None, False, {}, None

    def _walk(
        self, vertices: list[Any], free: bool, keep: bool, spare: Container[int] = ()
    ) -> None:
        """The backward loop. It takes the newest vertex first, so consumers come before inputs.

        Args:
            vertices: Oldest first. The list is emptied, so that each can go once it is done.
            free: Whether to free the records.
            keep: Whether the Nodes that the user holds keep their gradients.
            spare: The ids of the vertices whose gradients stay among the sums.
        """
        sums, pieces, last = self._sums, self._pieces, None
        if self._records:
            self._kinks = self._kinks or self._new_kinks()
            self._kinks.follow(vertices)
        now = next(clock) if keep else 0  # A graph that the user never saw is not missed.
        indirect = self._kwargs or modes.current.interceptors
        while vertices:
            self._visiting = node = vertices.pop()
            record, key = node._record, id(node)
            dy = total = self._total(node) if pieces and key in pieces else sums[key]
            if record.inputs:
                if record.results is not None:
                    dy, last = None if record is last else self._totals(record.results), record
                try:
                    if dy is None:
                        pass
                    elif indirect or self._scheduled:
                        self._visit(node, dy)
                    else:
                        node.backward(self, dy)
                except MemoryError as error:
                    if not record.on_gpu:
                        raise
                    raise runtime.out_of_memory(f"grad of {type(node).__name__}", error) from None
                if free:
                    record.free(now)
            if spare and key in spare:
                continue
            del sums[key]  # Once the vertex is gone, another object may get its id.
            if keep and total is not None:
                if not node._auto_update:  # The graph has let go: what outlives us is the user's.
                    holder = node._origin or weakref.ref(node)
                    self._visiting = node = None
                    node = holder()
                if node is not None:
                    self._keep(node, total)

    def _visit(self, node: "Node", dy: Array) -> None:
        # A user's own `backward` has run already if it led to `_schedule`.
        step: Any = node._propagate if id(node) in self._scheduled else node.backward
        self._scheduled.discard(id(node))
        intercepted("backward", functools.partial(step, self, dy, **self._kwargs), node, dy, self)

    def _schedule(self, node: "Node", dy: Array) -> None:
        """Note a ``backward`` call from a user's ``_update_diff``; the loop will make it."""
        vertex, self._has_foreign = node._as_vertex(), True
        self._sums[id(vertex)] = self._fit(vertex, dy)
        self._scheduled.add(id(vertex))

    def _wanted(self, node: "Node") -> Sequence[Any]:
        """For each input of the node its vertex, or None if this pass needs no gradient for it."""
        inputs = node._record.inputs
        return [x if id(x) in self._sums else None for x in inputs] if self._pruned else inputs

    def _keep(self, node: "Node", gradient: Array) -> None:
        key = id(node)
        if key not in self._nodes:
            self._nodes[key] = node
            if node._auto_update:
                self._auto_updates.append(node)
        else:
            self._handed_out.discard(key)
        self._results[key] = gradient

    # ---- Adding up ----

    def _collect(self, vertex: "Node", piece: Piece) -> None:
        """Hold a piece back. Filling a whole array for each would make a loop of them quadratic."""
        held = self._pieces.setdefault(id(vertex), [])
        held.append(piece)
        size = len(held) * piece.values.size
        if size >= _LEAST_HELD and size >= max(piece.room, _MOST_HELD * vertex.size):
            self._total(vertex)

    def _total(self, vertex: Any) -> Any:
        """The sum of all that the vertex has received, or None."""
        key = id(vertex)
        if key in self._pieces:
            kinds: dict[tuple, list[Piece]] = defaultdict(list)
            for piece in self._pieces.pop(key):
                kinds[piece.join, isinstance(piece.values, np.ndarray)].append(piece)
            for (join, _), pieces in kinds.items():
                _, values, places, _ = zip(*pieces, strict=True)
                vertex._accumulate(self, join(values, places, vertex.shape))
        return self._sums.get(key)

    def _totals(self, results: Sequence[weakref.ref["Node"]]) -> list[Any] | None:
        """The gradients of an op's several results; None if there are none."""
        totals = [self._total(result()) for result in results]
        return totals if any([total is not None for total in totals]) else None

    def _add(self, a: Array, b: Array) -> Array:
        # Not ``a + b``, which is "or" if the seed is a comparison.
        return DIFFERENTIABLE[np.add](a, b) if self._create_graph else arrays.add(a, b)

    def _fit(self, node: "Node", dy: Any) -> Any:
        """The gradient with the node's shape and type; broadcasting is undone here."""
        if type(dy) is Piece:
            dy = dy.join([dy.values], [dy.place], node.shape)
        if self._create_graph:
            return node._fit_recorded(dy)
        shape, dtype = node._memory.shape, node._memory.dtype
        if type(dy) not in RAW_TYPES:
            dy = raw_of(dy, dtype)
        if (fitted := arrays.fit(dy, shape, dtype)) is not None:
            return fitted
        source = "" if self._visiting is None else f" of {type(self._visiting).__name__}"
        raise ValueError(
            f"grad{source}: a gradient of shape {dy.shape} does not fit a node of shape "
            f"{node.shape}; reshape it"
        )
