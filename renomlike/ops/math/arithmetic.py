"""Python's operators, and choosing between values."""

import math
from collections.abc import Iterable
from types import ModuleType

import numpy as np
from numpy.typing import ArrayLike

from ...base.types import Array, Thunks
from ...core import Node
from ...core.dispatch import implements
from ...cpu.fused import SHARED
from ..operands import beside, no_slope
from ..pointwise import Pointwise


def times(xp: ModuleType, factor: Array | float, x: Array) -> Array:
    """``factor * x`` in a forward formula, but 0 where a factor of 0 meets an infinite x."""
    return factor * xp.where((factor == 0) & (abs(x) == math.inf), factor, x)


def inside(op: type[Pointwise], xp: ModuleType, *inputs: Array) -> Array:
    """One elementwise op in another's formula, which may be given arrays, symbols or Nodes."""
    for x in inputs:
        if isinstance(x, Node):
            return op.apply(*inputs)
    return op.forward(xp, *inputs)


class Holomorphic(Pointwise):
    """An op whose formulas hold for complex numbers too. They must not compare sizes."""

    allows_complex = True


class Add(Holomorphic, ufunc=np.add):
    reads, _large = (), SHARED

    @staticmethod
    def forward(xp: ModuleType, a: Array, b: Array) -> Array:
        return a + b

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, a: Array, b: Array) -> Thunks:
        return (lambda: dy), (lambda: dy)


class Subtract(Holomorphic, ufunc=np.subtract):
    reads, _large = (), SHARED

    @staticmethod
    def forward(xp: ModuleType, a: Array, b: Array) -> Array:
        return a - b

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, a: Array, b: Array) -> Thunks:
        return (lambda: dy), (lambda: -dy)


class Multiply(Holomorphic, ufunc=np.multiply):
    reads, _large = ("a", "b"), SHARED

    @staticmethod
    def forward(xp: ModuleType, a: Array, b: Array) -> Array:
        return a * b

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, a: Array, b: Array) -> Thunks:
        return (lambda: dy * b), (lambda: dy * a)

    @classmethod
    def _unread(cls, count: int, constants: tuple[int, ...]) -> Iterable[int]:
        return 0, *(3 - position for position in constants)  # Only the other's gradient reads one.


class Divide(Holomorphic, ufunc=np.divide):
    reads = ("a", "b")

    @staticmethod
    def forward(xp: ModuleType, a: Array, b: Array) -> Array:
        return a / b

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, a: Array, b: Array) -> Thunks:
        return (lambda: dy / b), (lambda: -(dy / b) * (a / b))

    @classmethod
    def _unread(cls, count: int, constants: tuple[int, ...]) -> Iterable[int]:
        return (0, 1) if 2 in constants else (0,)


class Negative(Holomorphic, ufunc=np.negative):
    reads, _large = (), SHARED

    @staticmethod
    def forward(xp: ModuleType, x: Array) -> Array:
        return -x

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array) -> Thunks:
        return (lambda: -dy,)


class Positive(Holomorphic, ufunc=np.positive):
    reads = ()

    @staticmethod
    def forward(xp: ModuleType, x: Array) -> Array:
        return +x

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array) -> Thunks:
        return (lambda: dy,)


def as_node(x: ArrayLike, *weights: object) -> Node:
    """A Node of any input, so that a formula of several ops converts and uploads it once."""
    if isinstance(x := beside(x, *weights), Node):
        return x
    node = Positive.apply(x)
    node._constant = not node._tracked
    return node


class Where(Pointwise):
    reads, allows_complex = ("condition",), True

    @staticmethod
    def forward(xp: ModuleType, condition: Array, a: Array, b: Array) -> Array:
        y = xp.where(condition, a, b)
        return y.astype(condition.dtype) if type(a) is type(b) is float else y

    @staticmethod
    def gradients(
        xp: ModuleType, dy: Array, y: Array, condition: Array, a: Array, b: Array
    ) -> Thunks:
        return (
            lambda: no_slope(xp, dy),
            lambda: xp.where(condition, dy, 0),
            lambda: xp.where(condition, 0, dy),
        )


@implements(np.where)
def where(condition: ArrayLike, a: ArrayLike, b: ArrayLike) -> Node:
    """``a`` where the condition holds and ``b`` elsewhere. All three broadcast.

    Example:
        >>> rm.where(np.array([True, False]), rm.Node([1, 2]), 0)
        Where([1., 0.], dtype=float32)
    """
    return Where.apply(condition, a, b)
