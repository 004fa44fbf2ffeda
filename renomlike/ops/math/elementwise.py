"""Powers, logarithms and limits, element by element."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...base.types import Array, Thunks
from ...core import Node
from ...core.dispatch import implements
from ...cpu.fused import SHARED
from ...cpu.terms import Term
from ...cuda import arrays, runtime
from ...expr import trace
from ..operands import beside, inexact, is_complex, is_whole, operand
from ..pointwise import Pointwise
from .arithmetic import Holomorphic, Where, inside
from .masks import as_integers, truth


def unary(
    name: str, function: Callable, slope: Callable, reads: str = "x", real: bool = False
) -> Any:
    """An op of one input from ``function(x)`` and ``slope(v)``, its derivative.

    ``v`` is the input, or the result if ``reads`` is ``"y"``. A ufunc is entered in the table.
    ``real`` says that the slope does not hold for complex numbers.
    """

    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array) -> Thunks:
        return (lambda: dy * slope(y if reads == "y" else x),)

    members = {
        "__module__": __name__,
        "reads": (reads,),
        "forward": staticmethod(lambda xp, x: function(x)),
        "gradients": staticmethod(gradients),
    }
    ufunc = function if isinstance(function, np.ufunc) else None
    return type(name, (Pointwise if real else Holomorphic,), members, ufunc=ufunc)


class sqrt(Holomorphic, ufunc=np.sqrt):
    """The square root. Its gradient at 0 is infinite.

    Example:
        >>> rm.sqrt(np.array([4, 9]))
        sqrt([2., 3.], dtype=float32)
    """

    reads = ("y",)

    @staticmethod
    def forward(xp: ModuleType, x: Array) -> Array:
        return xp.sqrt(x)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array) -> Thunks:
        return (lambda: 0.5 * dy / y,)


class square(Holomorphic, ufunc=np.square):
    """``x * x``.

    Example:
        >>> rm.square(np.array([-2, 3]))
        square([4., 9.], dtype=float32)
    """

    reads = ("x",)

    @staticmethod
    def forward(xp: ModuleType, x: Array) -> Array:
        return x * x

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array) -> Thunks:
        return (lambda: 2 * dy * x,)


class exp(Holomorphic, ufunc=np.exp):
    """``e ** x``.

    Example:
        >>> rm.exp(np.array([0]))
        exp([1.], dtype=float32)
    """

    reads, _large = ("y",), SHARED

    @staticmethod
    def forward(xp: ModuleType, x: Array) -> Array:
        return xp.exp(x)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array) -> Thunks:
        return (lambda: dy * y,)


class log(Holomorphic, ufunc=np.log):
    """The natural logarithm.

    Example:
        >>> rm.log(np.array([1]))
        log([0.], dtype=float32)
    """

    reads, _large = ("x",), SHARED

    @staticmethod
    def forward(xp: ModuleType, x: Array) -> Array:
        return xp.log(x)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array) -> Thunks:
        return (lambda: dy / x,)


class TanhGradient(Holomorphic):
    """One op in place of three, for the networks whose loss holds their own derivatives."""

    reads = ("d", "t")

    @staticmethod
    def forward(xp: ModuleType, d: Array, t: Array) -> Array:
        return d * (1 - t * t)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, d: Array, t: Array) -> Thunks:
        return (lambda: inside(TanhGradient, xp, dy, t)), (lambda: -2 * dy * d * t)


class tanh(Holomorphic, ufunc=np.tanh):
    """The hyperbolic tangent, ``(e**x - e**-x) / (e**x + e**-x)``.

    Example:
        >>> rm.tanh(np.array([0, 100]))
        tanh([0., 1.], dtype=float32)
    """

    reads = ("y",)

    @staticmethod
    def forward(xp: ModuleType, x: Array) -> Array:
        return xp.tanh(x)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array) -> Thunks:
        return (lambda: inside(TanhGradient, xp, dy, y),)


_LN2, _LN10 = math.log(2), math.log(10)
_BFLOAT16_MAX = float.fromhex("0x1.fep127")

Absolute = unary("Absolute", np.absolute, np.sign, real=True)
Reciprocal = unary("Reciprocal", lambda x: np.reciprocal(x), lambda y: -y * y, "y")
Cube = unary("Cube", lambda x: x * x * x, lambda x: 3 * x * x)
Cbrt = unary("Cbrt", np.cbrt, lambda y: 1 / (3 * y * y), "y", real=True)
Exp2 = unary("Exp2", np.exp2, lambda y: _LN2 * y, "y")
Expm1 = unary("Expm1", np.expm1, np.exp)
Log2 = unary("Log2", np.log2, lambda x: 1 / (_LN2 * x))
Log10 = unary("Log10", np.log10, lambda x: 1 / (_LN10 * x))
Log1p = unary("Log1p", np.log1p, lambda x: 1 / (1 + x))
# The root of a sum of squares, whose gradient is taken as 0 at its kink.
Length = unary(
    "Length", lambda x: np.sqrt(x), lambda y: 0.5 * (y != 0) / (y + (y == 0)), "y", real=True
)
implements(np.fabs)(Absolute.apply)


@implements(np.reciprocal)
def reciprocal(x: Node) -> Array:
    """In a captured step that of a whole number is whole, unlike ``x ** -1.0``."""
    return np.reciprocal(as_integers(x)) if is_whole(x) else Reciprocal.apply(x)


def _raised(a: Array, p: Any) -> Array:
    """``a ** p``. NumPy takes 30 times as long for a negative base, which a whole p allows."""
    whole = type(p) is float and p in trace.PLAIN_POWERS and p % 1 == 0 and abs(p) > 1
    return trace.multiplied_out(a, p) if whole and type(a) in (np.ndarray, Term) else a**p


class Power(Holomorphic):
    """``fixed`` repeats an exponent that is to be compiled in, as products and a square root."""

    @staticmethod
    def forward(xp: ModuleType, a: Array, p: Array, fixed: float | None = None) -> Array:
        return _raised(a, p if fixed is None else fixed)

    @staticmethod
    def gradients(
        xp: ModuleType, dy: Array, y: Array, a: Array, p: Array | float, fixed: float | None = None
    ) -> Thunks:
        p = p if fixed is None else fixed

        # The power is flat at 0**0, and wherever it is 0. There the usual formulas give 0 * inf.
        def da() -> Array:
            if type(p) is float:
                return dy * p * _raised(a, p - 1 if p else 0)
            factor = xp.where(xp.isinf(p) & (y == 0), 0, p)
            return dy * factor * a ** (p - 1 + (p == 0) * (a == 0))

        return da, (lambda: dy * y * xp.log(xp.where((a == 0) | (y == 0), 1, a)))


_QUICK_POWERS: dict[float, Any] = {2: square, 3: Cube, 0.5: sqrt, -1: Reciprocal}


@implements(np.power, np.float_power)
def power(a: Any, p: Any) -> Node:
    quick = _QUICK_POWERS.get(p) if arrays.is_number(p) else None
    if quick is not None:
        return quick.apply(a)
    if arrays.is_number(p) and p in trace.PLAIN_POWERS and (runtime.active or p % 1 == 0):
        return Power.apply(a, p, fixed=float(p))
    # The gradient for a complex exponent takes the complex logarithm of a negative base.
    return Power.apply(operand(a) - 0j if is_complex(p) else a, p)


class Choice(Pointwise):
    """One of two values. At a tie each gets half of the gradient, and a NaN passed over none."""

    reads, allows_complex = ("a", "b"), True

    @staticmethod
    def forward(xp: ModuleType, a: Array, b: Array, rule: np.ufunc) -> Array:
        return rule(a, b)

    @staticmethod
    def gradients(
        xp: ModuleType, dy: Array, y: Array, a: Array, b: Array, rule: np.ufunc
    ) -> Thunks:
        def share(other: Array) -> Array:
            return xp.where(a == b, 0.5 * dy, xp.where(rule(a, b) == other, 0, dy))

        return (lambda: share(b)), (lambda: share(a))


for _rule in (np.maximum, np.minimum, np.fmax, np.fmin):
    implements(_rule)(lambda a, b, rule=_rule: Choice.apply(a, b, rule=rule))


class Clip(Pointwise):
    """The gradient goes to x wherever it is unchanged, which includes the two ends."""

    reads = ("x", "low", "high")

    @staticmethod
    def forward(xp: ModuleType, x: Array, low: Array, high: Array) -> Array:
        return xp.minimum(xp.maximum(x, low), high)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array, low: Array, high: Array) -> Thunks:
        return (
            lambda: xp.where((x < low) | (x > high), 0, dy),
            lambda: xp.where((x < low) & (low <= high), dy, 0),
            lambda: xp.where((x > high) | (low > high), dy, 0),
        )


@implements(np.clip, np._core.umath.clip)  # type: ignore[attr-defined]  # For plain.clip(node).
def clip(
    a: ArrayLike,
    a_min: ArrayLike | None = None,
    a_max: ArrayLike | None = None,
    *,
    min: ArrayLike | None = None,
    max: ArrayLike | None = None,
) -> Node:
    low = next(bound for bound in (a_min, min, -math.inf) if bound is not None)
    high = next(bound for bound in (a_max, max, math.inf) if bound is not None)
    return Clip.apply(a, low, high)


class LogAddExp(Pointwise, ufunc=np.logaddexp):
    reads = ("a", "b")

    @staticmethod
    def forward(xp: ModuleType, a: Array, b: Array) -> Array:
        return xp.logaddexp(a, b)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, a: Array, b: Array) -> Thunks:
        with np.errstate(invalid="ignore"):
            lead = xp.where(xp.isinf(a) & (a == b), 0, a - b)
        ahead = lead > 0
        odds = xp.exp(xp.where(ahead, -lead, lead))  # With abs it would not curve at a tie.
        most = dy / (1 + odds)
        return (lambda: most * xp.where(ahead, 1, odds)), (lambda: most * xp.where(ahead, odds, 1))


@implements(np.logaddexp2)
def logaddexp2(a: ArrayLike, b: ArrayLike) -> Node:
    return np.logaddexp(operand(a) * _LN2, operand(b) * _LN2) / _LN2


@implements(np.ldexp)
def ldexp(x: ArrayLike, exponent: ArrayLike) -> Node:
    return operand(x) * np.exp2(operand(exponent) * 1.0)


@implements(np.copysign)
def copysign(a: ArrayLike, b: ArrayLike) -> Node:
    size = np.abs(inexact(beside(a, b)))
    return Where.apply(truth(np.signbit, b), -size, size)


@implements(np.nan_to_num)
def nan_to_num(
    x: Array,
    copy: bool = True,
    nan: ArrayLike = 0.0,
    posinf: ArrayLike | None = None,
    neginf: ArrayLike | None = None,
) -> Array:
    if not copy:
        return NotImplemented
    largest = float(np.finfo(x.dtype).max) if x.dtype.kind == "f" else _BFLOAT16_MAX
    y = np.where(truth(np.isnan, x), nan, x)
    y = np.where(truth(np.equal, x, math.inf), largest if posinf is None else posinf, y)
    return np.where(truth(np.equal, x, -math.inf), -largest if neginf is None else neginf, y)


@implements(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    if len(condlist) != len(choicelist) or not len(condlist):
        return NotImplemented
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = np.where(operand(condition), operand(choice), operand(default))
    return default
