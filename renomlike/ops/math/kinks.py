"""The curvature of a smooth function of a length, such as ``cos(abs(x))`` or Matérn's kernel.

At 0 a length r passes no gradient on, which is right for the function's slope but not for the slope
of that. Near 0 its gradient is ``rate * r``, as that of ``rate / 2 * r**2`` is, which has no kink.
So a recorded backward pass lets every length that is 0 grow: the values' slopes go forwards, and
the gradients' rates backwards. Only ops that work on single elements or move them take part.
"""

import functools
import operator
from collections import ChainMap
from collections.abc import Callable, Container, Iterable, MutableMapping
from typing import Any

import numpy as np

from ...base.types import Array
from ...core import Grads, Node, graph
from ...core.dispatch import DIFFERENTIABLE
from ...core.record import clock
from ...cuda import runtime

HALF_SQUARE: dict[type, Callable] = {}
"""For each op with a kink at 0, the gradient of half its square in an input x."""

Slopes = MutableMapping[int, Array]  # By the id of a vertex.

_ONE: Any = np.float64(1)


def _is_zero(length: Any) -> Array:
    y, x, *_ = length._as_nodes()
    return (y if isinstance(y, Node) else x) == 0


def _growing(context: Grads, ops: list[Any]) -> set[int]:
    """The ids of the lengths that a later pass can differentiate, unless none of them is 0."""
    lengths = [op for op in ops if type(op) in HALF_SQUARE and op._record.inputs]
    if context._varying is not None:
        lengths = [op for op in lengths if id(op) in context._varying]
    if lengths and runtime.local.watch is None:  # A captured step cannot look. Others wait once.
        counts = [DIFFERENTIABLE[np.sum](_is_zero(op)) for op in lengths]
        lengths = lengths if functools.reduce(operator.add, counts) else []
    return set(map(id, lengths))


def _finite(x: Array) -> Array:
    """An infinite rate must not spoil a lower derivative. Its own is NaN without it."""
    return np.where(np.isfinite(x), x, 0)


def _at_kink(op: Any, slopes: Slopes) -> list[Any]:
    """Its saved values. A length that is 0, or a multiple, is a constant: so squares are exact."""
    values = op._as_nodes()
    for i, vertex in enumerate(op._record.inputs, 1):
        x, slope = values[i], slopes.get(id(vertex))
        if slope is not None and isinstance(x, Node) and op.reads != ():
            if op._one_sided:  # Just past 0 a tie is settled, and a power's derivatives are finite.
                step = (1e-250 if x.itemsize == 8 else 1e-30) * (slope + 1e-7)
                values[i] = np.where(x == 0, step, x)
            else:
                values[i] = np.where((x == 0) & (slope != 0), 0, x)
    return values


def _gradient(op: Any, position: int, dy: Array, values: list[Any]) -> Any:
    dx = (*op.gradients(np, dy, *values, **op._record.options), None)[position]
    return dx() if callable(dx) else 0.0 if dx is None else dx


def _follow(ops: Iterable[Any], slopes: Slopes, growing: Container[int] = ()) -> Slopes:
    """Add the slopes of the ops' results to those that are known, as these lengths grow."""
    for op in ops:
        inputs, terms = op._record.inputs, []
        given = {i: slopes[id(x)] for i, x in enumerate(inputs) if id(x) in slopes}
        follows = given and op.dtype.kind != "c"
        if follows and hasattr(op, "_one_sided"):
            values = _at_kink(op, slopes)
            terms = [_gradient(op, i, slope, values) for i, slope in given.items()]
        elif follows and hasattr(op, "_rearranges") and len(inputs) == 1:
            terms = [op.apply(np.broadcast_to(given[0], inputs[0].shape), **op._record.options)]
        if id(op) in growing:
            terms.append(DIFFERENTIABLE[np.where](_is_zero(op), 1, 0).astype(op.dtype))
        if terms:
            slopes[id(op)] = functools.reduce(operator.add, terms)
    return slopes


def _curvature(op: Any, position: int, slopes: Slopes) -> Array | None:
    """The slope of the op's derivative in one input."""
    since, derivative = next(clock), _gradient(op, position, _ONE, op._as_nodes())
    if not isinstance(derivative, Node):
        return None
    steps = graph.behind([vertex := derivative._as_vertex()], since).inner
    return _follow(steps, ChainMap({}, slopes)).get(id(vertex))


def round_kinks(context: Grads, op: Any, dy: Node) -> None:
    """Pass the rate of an op's gradient on to its inputs, or if it is a length, round its kink."""
    if not context._records:
        return
    context._kinks = context._kinks or (0, {}, {})
    seen, slopes, rates = context._kinks
    for ops in context._walked[seen:]:
        context._kinks = len(context._walked), slopes, rates
        if (growing := _growing(context, ops)) or slopes:
            with np.errstate(all="ignore"):
                _follow(ops, slopes, growing)
    if id(op) not in slopes:
        return
    rate, inputs = rates.pop(id(op), None), op._record.inputs
    with np.errstate(all="ignore"):
        values = [] if rate is None else _at_kink(op, slopes)
        for i, x in enumerate(inputs):
            if id(x) in slopes:
                terms = [] if rate is None else [_gradient(op, i, rate, values)]
                if op.reads != () and (curvature := _curvature(op, i, slopes)) is not None:
                    terms.append(dy * _finite(curvature))
                for term in terms:
                    term = context._fit(x, term)
                    rates[id(x)] = rates[id(x)] + term if id(x) in rates else term
    if rate is not None and type(op) in HALF_SQUARE:
        rate = np.where(_is_zero(op), _finite(rate), 0)
        op._send(context, [HALF_SQUARE[type(op)](rate, x) for x in op._as_nodes()[1:]])
    del slopes[id(op)]
