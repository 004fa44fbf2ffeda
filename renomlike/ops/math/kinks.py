"""The curvature of a smooth function of a length, such as ``cos(abs(x))`` or Matérn's kernel.

At 0 a length r passes no gradient on, which is right for the function's slope but not for the slope
of that. Near 0 its gradient is ``rate * r``, as that of ``rate / 2 * r**2`` is, which has no kink.
So a recorded backward pass lets every length that is 0 grow: the values' slopes go forwards, and
the gradients' rates backwards. Both come from each op's own gradient formula.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Container, Iterable
from types import ModuleType
from typing import Any

import numpy as np

from ...base.types import Array, Thunks
from ...core import Grads, Node, Op, graph
from ...core.backward import Context
from ...core.dispatch import DIFFERENTIABLE
from ...core.record import clock
from ...cuda import arrays, runtime
from ..array.shape import Rearranging
from ..operands import raw
from ..pointwise import Pointwise
from ..special.op import Special
from .arithmetic import Negative, Subtract
from .complex import Complex
from .elementwise import Absolute, Choice, Clip, Length, Power
from .extremes import Extreme, Sort
from .trigonometry import Hypot

Values = dict[int, Array]  # By the id of a vertex, or by the position of an input.

_ONE_SIDED = Choice, Clip, Extreme, Power, Sort  # Their gradients are needed just past 0.
_UNMIXING = Complex, Pointwise, Rearranging, Sort, Special  # The others count as sums.


class Rate(Pointwise):
    """0 in place of an infinite rate, which must not spoil a lower derivative."""

    reads = ("x",)

    @staticmethod
    def forward(xp: ModuleType, x: Array) -> Array:
        return xp.where(xp.isfinite(x), x, 0)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array) -> Thunks:
        return (lambda: xp.where(xp.isfinite(x), dy, 0),)

    def backward(self, context: Any = None, dy: Any = None, **kwargs: object) -> None:
        """A rate is multiplied by 0, so that only a third derivative needs its history."""
        must = context._records or runtime.local.watch is not None
        if must or self._as_gradient(raw(getattr(dy, "_values", dy))).any():
            super().backward(context, dy, **kwargs)


def _add(sums: Values, vertex: Node, term: Array) -> None:
    sums[id(vertex)] = sums[id(vertex)] + term if id(vertex) in sums else term


def _is_zero(length: Any) -> Array:
    y, x, *_ = length._as_nodes()
    return (y if isinstance(y, Node) else x) == 0


def _zeros(ops: list[Any], varying: Container[int] | None) -> Values:
    """1 where a length is 0, for those that are so anywhere and that a later pass can reach."""
    lengths = [op for op in ops if type(op) in (Absolute, Hypot, Length) and op._record.inputs]
    zeros = [(op, _is_zero(op)) for op in lengths if varying is None or id(op) in varying]
    if zeros and runtime.local.watch is None:  # A captured step cannot look. Others wait once.
        counts = DIFFERENTIABLE[np.stack]([DIFFERENTIABLE[np.sum](zero) for _, zero in zeros])
        zeros = list(itertools.compress(zeros, counts.as_ndarray()))
    return {id(op): DIFFERENTIABLE[np.where](zero, 1, 0).astype(op.dtype) for op, zero in zeros}


def _sources(op: Any) -> frozenset[int]:
    """The ids of its inputs, or of theirs if they are differences."""
    parts = [x._record.edges if type(x) in (Negative, Subtract) else [x] for x in op._record.edges]
    return frozenset(map(id, itertools.chain(*parts)))


def _ties(ops: list[Any], zeros: Values) -> Values:
    """The slopes of each ``maximum(z, 0)`` beside an ``abs(z)``. It holds half of that length."""
    known = {_sources(op) for op in ops if type(op) is Absolute and id(op) in zeros}
    ties: Values = {}
    for op in ops:
        if type(op) is Choice and _sources(op) in known:
            (_, a, b), half = op._as_nodes(), op._record.options["rule"](-0.5, 0.5)
            ties[id(op)] = op._fit_recorded(DIFFERENTIABLE[np.where](a == b, float(half), 0))
    return ties


def _pulled(pairs: Iterable[tuple], ops: graph.Subgraph, targets: list[Node]) -> list[Node]:
    """The targets' gradients, from a recorded pass through one formula."""
    grads = Grads(True)
    grads._kinks = Kinks(())
    grads._run(list(pairs), ops, targets)
    return [grads._fit(x, grads.get(x, 0.0)) for x in targets]


class _Step:
    """An op with slopes at some of its inputs.

    Attributes:
        slope: That of its result.
        is_curved: Whether the slope changes as they grow, or may do so at an activation's kink.
    """

    def __init__(self, op: Any, given: Values) -> None:
        self._op, self._given, self._values = op, given, op._as_nodes()
        others = tuple(i for i in range(1, len(self._values)) if i - 1 not in given)
        unread = op._unread(len(self._values), others)
        # The growing values that the formula reads, where -1 stands for the result.
        read = [
            i for i in (-1, *given) if i + 1 not in unread and isinstance(self._values[i + 1], Node)
        ]
        for i in given.keys() & read:
            self._values[i + 1] = self._at_kink(self._values[i + 1], given[i])
        since, self.slope = next(clock), self._transposed()
        self._graph = graph.behind([self.slope._as_vertex()], since)
        growing = {i: self._values[i + 1] for i in read}
        self._curves = {
            i: x for i, x in growing.items() if id(x._as_vertex()) in self._graph.counts
        }
        self.is_curved = bool(read if isinstance(op, Pointwise) else self._curves)

    def _at_kink(self, x: Node, slope: Array) -> Array:
        """A multiple of a length of 0 is a constant there: so squares are exact."""
        if isinstance(self._op, _ONE_SIDED):  # Ties are settled, and a power's derivatives finite.
            return np.where(x == 0, (1e-250 if x.real.itemsize == 8 else 1e-30) * (slope + 1e-7), x)
        return np.where((x == 0) & (slope != 0), 0, x)

    def _gradient(self, position: int, dy: Array, like: Node | None = None) -> Node:
        record = self._op._record
        dx = (*self._op.gradients(np, dy, *self._values, **record.options), None)[position]
        dx = dx() if callable(dx) else 0.0 if dx is None else dx
        return Grads(True)._fit(record.inputs[position] if like is None else like, dx)

    def _transposed(self) -> Node:
        """The transpose of its gradient, which for an elementwise op is the same formula."""
        op, given = self._op, self._given
        if isinstance(op, Pointwise):
            return functools.reduce(operator.add, [self._gradient(i, given[i], op) for i in given])
        since, dy = next(clock), Node._adopt(arrays.zeros(op.shape, op.dtype, runtime.active))
        dy._auto_update = True
        roots = [self._gradient(i, dy)._as_vertex() for i in given]
        (slope,) = _pulled(
            zip(roots, given.values(), strict=True), graph.behind(roots, since), [dy]
        )
        dy._auto_update = False
        return slope

    def pass_on(self, dy: Node, rates: Values) -> None:
        """Add to its inputs' rates: from its own curvature, and from the rate of dy."""
        op, vertices = self._op, [*self._op._record.inputs, self._op]
        if self._curves:
            found = _pulled([(self.slope, dy)], self._graph, list(self._curves.values()))
            for i, curvature in zip(self._curves, found, strict=True):
                _add(rates, vertices[i], curvature)
        for i, slope in self._given.items() if id(op) in rates else ():
            _add(rates, x := vertices[i], self._gradient(i, rate := rates[id(op)]))
            if type(op) in (Absolute, Hypot):  # A length of a length, as in half its square.
                inner = np.where(_is_zero(op), rate * slope, 0)
                _add(rates, x, x._fit_recorded(inner))


class _Growth:
    """One way for the lengths to grow: at ``speed(zero)``, and through sums only if it ``mixes``.

    Attributes:
        rates: Those of the vertices' gradients.
        has_stopped: Whether it has met a sum that one which mixes would pass.
    """

    def __init__(self, speed: Callable[[Array], Array], mixes: bool) -> None:
        self._speed, self._mixes, self.has_stopped = speed, mixes, False
        self.rates: Values = {}
        self._slopes: Values = {}
        self._steps: dict[int, _Step] = {}
        self._curved: set[int] = set()  # The vertices that are not linear in the lengths.

    def follow(self, ops: list[Any], zeros: Values, ties: Values) -> None:
        slopes = self._slopes
        for op in ops:
            inputs = op._record.inputs if _has_formula(op) else ()
            given = {i: slopes[id(x)] for i, x in enumerate(inputs) if id(x) in slopes}
            curved = id(op) in ties or not self._curved.isdisjoint(map(id, inputs))
            # What is curved stops at a sum, or whole networks would be followed.
            if given and (isinstance(op, _UNMIXING) or (self._mixes and not curved)):
                self._steps[id(op)] = step = _Step(op, given)
                slopes[id(op)] = step.slope
                curved = curved or step.is_curved
            elif given and not curved:
                self.has_stopped = True
            if id(op) in zeros:
                _add(slopes, op, self._speed(zeros[id(op)]))
            if id(op) in ties:
                _add(slopes, op, ties[id(op)])
            if curved and id(op) in slopes:
                self._curved.add(id(op))

    def pass_on(self, op: Any, dy: Node) -> None:
        if id(op) in self._steps:
            self._steps.pop(id(op)).pass_on(dy, self.rates)


def _has_formula(op: Node) -> bool:
    """Whether a recorded pass takes its gradients from ``gradients``, for one result."""
    usual = isinstance(op, Pointwise) or type(op)._backward_recorded is Op._backward_recorded
    return usual and op._record.results is None and op._record.attributes is None


def _even(zero: Array) -> Array:
    return zero


def _uneven(zero: Array) -> Array:
    return zero * (2 + np.sin(np.cumsum(zero))).reshape(zero.shape)


class Kinks:
    """What one recorded pass knows of its lengths that are 0.

    Sums count only where the rate does not depend on how fast each length grows. Elsewhere there
    is no second derivative, as of ``sum(abs(x)) ** 2``.

    Args:
        varying: The ids of the vertices that a later pass can differentiate, if that is known.
    """

    def __init__(self, varying: Container[int] | None = None) -> None:
        self._varying, self._growths = varying, [_Growth(_even, mixes=False)]
        self._zeros: Values = {}
        self._ties: Values = {}
        self._ops: list[Any] = []
        self._visits: list[tuple[Any, Node]] = []

    def follow(self, ops: list[Any]) -> None:
        """Find the slopes of a walk's vertices: the pass's own, then each recomputed block's."""
        self._zeros |= _zeros(ops, self._varying)
        self._varying = None  # It does not know a block's new vertices.
        if not self._zeros:
            return
        self._ops += ops
        self._ties |= _ties(ops, self._zeros)
        with np.errstate(all="ignore"):
            for growth in self._growths:
                growth.follow(ops, self._zeros, self._ties)
            for speed in (_even, _uneven) if self._growths[-1].has_stopped else ():
                self._growths.append(growth := _Growth(speed, mixes=True))
                growth.follow(self._ops, self._zeros, self._ties)
                for visit in self._visits:
                    growth.pass_on(*visit)

    def pass_on(self, context: Grads, op: Any, dy: Node) -> None:
        """Pass the rate of an op's gradient on to its inputs. If it is a length, round its kink."""
        if not self._zeros:
            return
        self._visits.append((op, dy))
        with np.errstate(all="ignore"):
            if id(op) in self._zeros and any(id(op) in each.rates for each in self._growths):
                rate = self._rate(op, self._zeros[id(op)])
                halves = [0.5] if type(op) is Length else op._as_nodes()[1:]
                op._send(context, [rate * half for half in halves])
            for growth in self._growths:
                growth.pass_on(op, dy)

    def _rate(self, length: Node, zero: Array) -> Array:
        rates: list[Any] = [growth.rates.get(id(length), 0.0) for growth in self._growths]
        rate, *mixed = rates
        if mixed:
            even, uneven = mixed
            rate = np.where(abs(even * _uneven(zero) - uneven) <= 1e-3 * abs(uneven), even, rate)
        return np.where(zero, Rate.apply(rate), 0)


Context._new_kinks = Kinks
