"""Rounding and remainders. Their gradients ignore the jumps."""

from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...base.types import Array, Thunks
from ...core import Node
from ...core.dispatch import implements
from ..operands import inexact, no_slope, operand
from ..pointwise import Pointwise
from .masks import truth


class Steps(Pointwise):
    """A function that is flat between its jumps."""

    reads = ()

    @staticmethod
    def forward(xp: ModuleType, *inputs: Array, rule: np.ufunc) -> Array:
        return rule(*inputs)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, *inputs: Array, rule: np.ufunc) -> Thunks:
        return [lambda: no_slope(xp, dy)] * len(inputs)


class Remainder(Pointwise):
    """``a - n * b`` for the whole number n that the rule chooses."""

    @staticmethod
    def forward(xp: ModuleType, a: Array, b: Array, rule: np.ufunc) -> Array:
        return rule(a, b)

    @staticmethod
    def gradients(
        xp: ModuleType, dy: Array, y: Array, a: Array, b: Array, rule: np.ufunc
    ) -> Thunks:
        return (lambda: dy), (lambda: dy * xp.rint((y - a) / b))


for _rule in (np.sign, np.floor, np.ceil, np.trunc, np.rint, np.floor_divide):
    implements(_rule)(lambda *inputs, rule=_rule: Steps.apply(*inputs, rule=rule))
for _rest in (np.remainder, np.fmod):
    implements(_rest)(lambda a, b, rule=_rest: Remainder.apply(a, b, rule=rule))
implements(np.fix)(lambda x: np.trunc(x))
implements(np.divmod)(lambda a, b: (np.floor_divide(a, b), np.remainder(a, b)))
implements(np.modf)(lambda x: (inexact(x) - np.trunc(x), np.trunc(x)))


@implements(np.round, np.around)
def round_to(a: Any, decimals: int = 0) -> Node:
    scale = 10.0 ** abs(decimals)
    if decimals == 0:
        return np.rint(a)
    return np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale


@implements(np.frexp)
def frexp(x: Node) -> tuple[Array, Array]:
    exponents = np.frexp(x.as_ndarray())[1]
    half = exponents // 2  # In two steps, as 2 ** exponents may be out of range.
    return np.ldexp(np.ldexp(x, -half), half - exponents), exponents


@implements(np.heaviside)
def heaviside(x: ArrayLike, at_zero: ArrayLike) -> Node:
    x = operand(x)
    return np.where(truth(np.equal, x, 0), operand(at_zero), (np.sign(inexact(x)) + 1) / 2)
