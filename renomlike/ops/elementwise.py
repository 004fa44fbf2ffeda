"""Powers, logarithms, extremes and rounding, element by element."""

import math
from typing import Any

import numpy as np

from ..core import Node, Pointwise, arrays
from ..core.table import implements
from ..cuda.runtime import Array


def unary(name: str, function: Any, slope: Any, reads: str = "x") -> Any:
    """An op of one input from ``function(x)`` and ``slope(v)``, its derivative.

    ``v`` is the input, or the result if ``reads`` is ``"y"``. A ufunc is entered in the table.
    """

    def gradients(xp: Any, dy: Array, y: Array, x: Array) -> Any:
        return (lambda: dy * slope(y if reads == "y" else x),)

    members = {
        "__module__": __name__,
        "reads": (reads,),
        "forward": staticmethod(lambda xp, x: function(x)),
        "gradients": staticmethod(gradients),
    }
    ufunc = function if isinstance(function, np.ufunc) else None
    return type(name, (Pointwise,), members, ufunc=ufunc)


class sqrt(Pointwise, ufunc=np.sqrt):
    """The square root. Its gradient at 0 is infinite.

    Example:
        >>> rm.sqrt(np.array([4, 9]))
        sqrt([2., 3.], dtype=float32)
    """

    reads = ("y",)

    @staticmethod
    def forward(xp: Any, x: Array) -> Array:
        return xp.sqrt(x)

    @staticmethod
    def gradients(xp: Any, dy: Array, y: Array, x: Array) -> Any:
        return (lambda: 0.5 * dy / y,)


class square(Pointwise, ufunc=np.square):
    """``x * x``.

    Example:
        >>> rm.square(np.array([-2, 3]))
        square([4., 9.], dtype=float32)
    """

    reads = ("x",)

    @staticmethod
    def forward(xp: Any, x: Array) -> Array:
        return x * x

    @staticmethod
    def gradients(xp: Any, dy: Array, y: Array, x: Array) -> Any:
        return (lambda: 2 * dy * x,)


class exp(Pointwise, ufunc=np.exp):
    """``e ** x``.

    Example:
        >>> rm.exp(np.array([0]))
        exp([1.], dtype=float32)
    """

    reads = ("y",)

    @staticmethod
    def forward(xp: Any, x: Array) -> Array:
        return xp.exp(x)

    @staticmethod
    def gradients(xp: Any, dy: Array, y: Array, x: Array) -> Any:
        return (lambda: dy * y,)


class log(Pointwise, ufunc=np.log):
    """The natural logarithm.

    Example:
        >>> rm.log(np.array([1]))
        log([0.], dtype=float32)
    """

    reads = ("x",)

    @staticmethod
    def forward(xp: Any, x: Array) -> Array:
        return xp.log(x)

    @staticmethod
    def gradients(xp: Any, dy: Array, y: Array, x: Array) -> Any:
        return (lambda: dy / x,)


class tanh(Pointwise, ufunc=np.tanh):
    """The hyperbolic tangent, ``(e**x - e**-x) / (e**x + e**-x)``.

    Example:
        >>> rm.tanh(np.array([0, 100]))
        tanh([0., 1.], dtype=float32)
    """

    reads = ("y",)

    @staticmethod
    def forward(xp: Any, x: Array) -> Array:
        return xp.tanh(x)

    @staticmethod
    def gradients(xp: Any, dy: Array, y: Array, x: Array) -> Any:
        return (lambda: dy * (1 - y * y),)


_LN2, _LN10 = math.log(2), math.log(10)

Absolute = unary("Absolute", np.absolute, np.sign)
Reciprocal = unary("Reciprocal", np.reciprocal, lambda y: -y * y, "y")
Cube = unary("Cube", lambda x: x * x * x, lambda x: 3 * x * x)
Cbrt = unary("Cbrt", np.cbrt, lambda y: 1 / (3 * y * y), "y")
Exp2 = unary("Exp2", np.exp2, lambda y: _LN2 * y, "y")
Expm1 = unary("Expm1", np.expm1, np.exp)
Log2 = unary("Log2", np.log2, lambda x: 1 / (_LN2 * x))
Log10 = unary("Log10", np.log10, lambda x: 1 / (_LN10 * x))
Log1p = unary("Log1p", np.log1p, lambda x: 1 / (1 + x))
implements(np.fabs)(Absolute.apply)


class Power(Pointwise):
    @staticmethod
    def forward(xp: Any, a: Array, p: Array) -> Array:
        return a**p

    @staticmethod
    def gradients(xp: Any, dy: Array, y: Array, a: Array, p: Array) -> Any:
        # 0**0 and 0**p are flat in a and in p, where the usual formulas give 0 * inf.
        def da() -> Array:
            if type(p) is float:
                return dy * p * a ** (p - 1 if p else 0)
            return dy * p * a ** (p - 1 + (p == 0) * (a == 0))

        return da, (lambda: dy * y * xp.log(a + (a == 0)))


_QUICK_POWERS: dict[float, Any] = {2: square, 3: Cube, 0.5: sqrt, -1: Reciprocal}


@implements(np.power)
def power(a: Any, p: Any) -> Node:
    quick = _QUICK_POWERS.get(p) if arrays.is_number(p) else None
    return Power.apply(a, p) if quick is None else quick.apply(a)


class Choice(Pointwise):
    """One of two values. At a tie each gets half of the gradient, and a NaN passed over none."""

    @staticmethod
    def forward(xp: Any, a: Array, b: Array, rule: np.ufunc) -> Array:
        return rule(a, b)

    @staticmethod
    def gradients(xp: Any, dy: Array, y: Array, a: Array, b: Array, rule: np.ufunc) -> Any:
        def share(mine: Array, other: Array) -> Array:
            return xp.where(y == other, xp.where(y == mine, 0.5 * dy, 0), dy)

        return (lambda: share(a, b)), (lambda: share(b, a))


for _rule in (np.maximum, np.minimum, np.fmax, np.fmin):
    implements(_rule)(lambda a, b, rule=_rule: Choice.apply(a, b, rule=rule))


class Clip(Pointwise):
    """The gradient goes to x wherever it is unchanged, which includes the two ends."""

    reads = ("x", "low", "high")

    @staticmethod
    def forward(xp: Any, x: Array, low: Array, high: Array) -> Array:
        return xp.minimum(xp.maximum(x, low), high)

    @staticmethod
    def gradients(xp: Any, dy: Array, y: Array, x: Array, low: Array, high: Array) -> Any:
        return (
            lambda: xp.where((x < low) | (x > high), 0, dy),
            lambda: xp.where((x < low) & (low <= high), dy, 0),
            lambda: xp.where((x > high) | (low > high), dy, 0),
        )


@implements(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Node:
    low = next(bound for bound in (a_min, min, -math.inf) if bound is not None)
    high = next(bound for bound in (a_max, max, math.inf) if bound is not None)
    return Clip.apply(a, low, high)


class Steps(Pointwise):
    """A function that is flat between its jumps."""

    reads = ()

    @staticmethod
    def forward(xp: Any, x: Array, rule: np.ufunc) -> Array:
        return rule(x)

    @staticmethod
    def gradients(xp: Any, dy: Array, y: Array, x: Array, rule: np.ufunc) -> Any:
        return (lambda: xp.zeros_like(dy),)


for _step in (np.sign, np.floor, np.ceil, np.trunc, np.rint):
    implements(_step)(lambda x, rule=_step: Steps.apply(x, rule=rule))
