"""The curvature of squared lengths, such as ``(norm(x) / 2) ** 2`` or ``d * d``.

At 0 a length passes no gradient on, which is right for the square's slope but not for the slope of
that. So a recorded backward pass goes round the kink, from the product to what is beneath it.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ...core import Grads, Node
from ..pointwise import Pointwise

SQUARED: dict[type, Callable] = {}
"""For each op with a kink at 0, the gradient of its square in an input x."""

_DEPTH = 6  # Ops between a length and its square. Every recorded product looks this far.

Step = tuple[int, Any, int]  # An op's rank by the reshapes beneath it, the op, and its input.


def _lengths(vertex: Any, depth: int = _DEPTH) -> dict[tuple, tuple[Any, list[Step]]]:
    """The lengths of which it is a multiple, and the way to each, by its id and its reshapes.

    An op's ``_scales`` are the inputs for which its gradient formula gives the factor.
    """
    if vertex is None or not (inputs := vertex._record.inputs):
        return {}
    if type(vertex) in SQUARED:
        return {(id(vertex),): (vertex, [])}
    found: dict[tuple, tuple[Any, list[Step]]] = {}
    for position in getattr(type(vertex), "_scales", ()) if depth else ():
        for key, (length, way) in _lengths(inputs[position], depth - 1).items():
            way.append((len(key), vertex, position))
            key += () if isinstance(vertex, Pointwise) else (inputs[0].shape, vertex.shape)
            if found.pop(key, None) is None:  # With two ways it is a square, which goes round too.
                found[key] = length, way
    return found


def round_kinks(context: Grads, dy: Node, a: Node | None, b: Node | None) -> None:
    """Pass on the gradient of ``a * b`` where both are multiples of a length that is 0."""
    if not (context._records and b is not None and (first := _lengths(a))):
        return
    for key, (length, way) in _lengths(b).items():
        if key not in first:
            continue
        y, *sides = length._as_nodes()
        kink = (y if isinstance(y, Node) else sides[0]) == 0
        if isinstance(kink, Node) or kink.any():
            factors = [step for step in first[key][1] if isinstance(step[1], Pointwise)]
            gradient = dy
            for _, op, position in sorted(factors + way, key=lambda step: step[0])[::-1]:
                gradient = gradient if isinstance(op, Pointwise) else context._fit(op, gradient)
                thunks = op.gradients(np, gradient, *op._as_nodes(), **op._record.options)
                gradient = thunks[position]()
            of = functools.partial(SQUARED[type(length)], np.where(kink, gradient, 0))
            length._send(context, [functools.partial(of, x) for x in sides])
