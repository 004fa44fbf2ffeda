"""The curvature of squared lengths, such as ``(norm(x) / 2) ** 2`` or ``d * d``.

At 0 a length passes no gradient on, which is right for the square's slope but not for the slope of
that. So a recorded backward pass goes round the kink, from the product to what is beneath it.

Any function of a length could be served by differentiating the length's gradient once more. But
that is a whole pass for each length, which a device would run whether or not the length is 0.
"""

import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from ...base.types import Array
from ...core import Grads, Node
from ..pointwise import Pointwise
from .reduce import Sum

SQUARED: dict[type, Callable] = {}
"""For each op with a kink at 0, the gradient of its square in an input x."""

_DEPTH = 6  # Ops between a length and its square. Every recorded product looks this far.
_TINY = 1e-30


class Multiple(NamedTuple):
    """A value that is ``factor()`` times a length near 0, after the ``reshapes`` of that."""

    length: Any
    reshapes: tuple[Any, ...]
    factor: Callable[[], Any]


def _formula(vertex: Any, depth: int = _DEPTH) -> tuple:
    """What it computes, so that two calls of ``norm(x)`` count as one length."""
    record, is_pure = vertex._record, type(vertex) is Sum or getattr(vertex, "_compiles", False)
    if not (depth and is_pure and record.inputs) or record.constants:
        return (id(vertex),)
    return type(vertex), *record.options.items(), *(_formula(x, depth - 1) for x in record.inputs)


def _multiples(vertex: Any, depth: int = _DEPTH) -> dict[Hashable, Multiple]:
    """The vertex as a multiple of each length beneath it.

    An op's ``_scales`` are the inputs of which it is a multiple near 0. If it ``_selects`` one of
    them, several may lead to the same length; otherwise it is then a square, which goes round too.
    """
    if vertex is None or not (inputs := vertex._record.inputs):
        return {}
    if type(vertex) in SQUARED:
        return {_formula(vertex): Multiple(vertex, (), lambda: np.float64(1))}
    positions = getattr(vertex, "_scales", ()) if depth else ()
    beneath, found = {i: _multiples(inputs[i], depth - 1) for i in positions}, {}
    for multiples in beneath.values():
        for key, (length, reshapes, _) in multiples.items():
            parts = {i: each[key] for i, each in beneath.items() if key in each}
            if not isinstance(vertex, Pointwise):
                key, reshapes = (key, inputs[0].shape, vertex.shape), (vertex, *reshapes)
            if len(parts) == 1 or hasattr(vertex, "_selects"):
                found[key] = Multiple(length, reshapes, functools.partial(_factor, vertex, parts))
    return found


def _factor(op: Any, parts: dict[int, Multiple]) -> Array:
    factors = {i: part.factor() for i, part in parts.items()}
    if not isinstance(op, Pointwise):
        k = factors[0]
        return np.broadcast_to(k, op._record.inputs[0].shape).reshape(op.shape) if k.ndim else k
    y, *values = op._as_nodes()
    for i, k in factors.items():
        if hasattr(op, "_selects") and isinstance(values[i], Node):
            values[i] = values[i] + _TINY * k  # A length can only grow, which settles a tie at 0.
    terms = [op.gradients(np, k, y, *values, **op._record.options)[i]() for i, k in factors.items()]
    return functools.reduce(operator.add, terms)


def round_kinks(context: Grads, dy: Node, a: Node | None, b: Node | None) -> None:
    """Pass on the gradient of ``a * b`` where both are multiples of a length that is 0."""
    if not (context._records and b is not None and (first := _multiples(a))):
        return
    for key, (length, reshapes, factor) in (first if a is b else _multiples(b)).items():
        if key not in first:
            continue
        y, *sides = length._as_nodes()
        kink = (y if isinstance(y, Node) else sides[0]) == 0
        if isinstance(kink, Node) or kink.any():
            k = factor()
            gradient = dy * (k * (k if a is b else first[key].factor()))
            for op in reshapes:
                gradient = context._fit(op, gradient).reshape(op._record.inputs[0].shape)
            of = functools.partial(SQUARED[type(length)], np.where(kink, gradient, 0))
            length._send(context, [functools.partial(of, x) for x in sides])
