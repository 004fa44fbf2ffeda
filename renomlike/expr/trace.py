"""Turning an elementwise NumPy formula into a C expression, by running it on symbols."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

_SAME_NAME = (
    "exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan sinh cosh tanh hypot floor ceil "
    "trunc rint fabs fmax fmin fmod copysign maximum minimum sign"
)
_TESTS = ("isnan", "isinf", "isfinite", "signbit")
_RENAMED = {
    "absolute": "fabs",
    "power": "pow",
    "float_power": "pow",
    **{f"arc{name}": f"a{name}" for name in "sin cos tan sinh cosh tanh tan2".split()},
}
_INFIX = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "greater": ">",
    "greater_equal": ">=",
    "less": "<",
    "less_equal": "<=",
    "equal": "==",
    "not_equal": "!=",
    "logical_and": "&&",
    "bitwise_and": "&&",
    "logical_or": "||",
    "bitwise_or": "||",
    "bitwise_xor": "!=",
}
_PREFIX = {"negative": "-", "positive": "+", "logical_not": "!", "invert": "!"}
_FUNCTIONS = {name: name for name in _SAME_NAME.split()} | _RENAMED


def _remainder(a: Any, b: Any) -> Any:
    rest = np.fmod(a, b)
    return np.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


def _logaddexp(a: Any, b: Any) -> Any:
    return np.maximum(a, b) + np.log1p(np.exp(np.where(a == b, 0, -abs(a - b))))


_COMPOSED: dict[str, Callable[..., Any]] = {
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "logical_xor": lambda a, b: (a != 0) != (b != 0),
    "remainder": _remainder,
    "floor_divide": lambda a, b: np.where(b == 0, a / b, np.rint((a - a % b) / b)),
    "logaddexp": _logaddexp,
}


class Symbol(NDArrayOperatorsMixin):
    """A C expression of type ``T`` that takes part in NumPy arithmetic. Truth is 0 or 1."""

    def __init__(self, code: str) -> None:
        self.code = code

    def call(self, function: str, *others: Any) -> "Symbol":
        """Apply a C function that NumPy has no ufunc for, such as ``erf``."""
        return Symbol(f"T({function}({', '.join(map(code_of, (self, *others)))}))")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        name, first = ufunc.__name__, Symbol(code_of(args[0]))
        if method != "__call__" or kwargs:
            return NotImplemented
        if name == "power" and isinstance(args[1], int) and args[1] == 2:
            return first * first
        if name in _COMPOSED:
            return _COMPOSED[name](*(Symbol(code_of(value)) for value in args))
        if name in _INFIX:
            return Symbol(f"T({first.code} {_INFIX[name]} {code_of(args[1])})")
        if name in _PREFIX:
            return Symbol(f"T({_PREFIX[name]}{first.code})")
        if name in _TESTS:  # C promises only that these are not 0 when true.
            return first.call(name) != 0
        return first.call(_FUNCTIONS[name], *args[1:]) if name in _FUNCTIONS else NotImplemented

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.where:
            return Symbol("({} != T(0) ? {} : {})".format(*map(code_of, args)))
        if function is np.clip:
            return np.minimum(np.maximum(args[0], args[1]), args[2])
        if function is np.zeros_like or function is np.ones_like:
            return Symbol(code_of(function is np.ones_like))
        return NotImplemented

    def __bool__(self) -> bool:
        raise TypeError("an elementwise formula cannot branch on a value; use xp.where")


def code_of(value: Any) -> str:
    """The C expression for a symbol or a number."""
    if isinstance(value, Symbol):
        return value.code
    number = float(value)
    if math.isnan(number):
        return "T_NAN"
    if math.isinf(number):
        return "T_INFINITY" if number > 0 else "T(-T_INFINITY)"
    return f"T({number!r})"


def symbols(count: int) -> list[Symbol]:
    """Symbols whose code is ``{0}``, ``{1}`` and so on, to be filled in by ``str.format``."""
    return [Symbol(f"{{{position}}}") for position in range(count)]


class Formula:
    """A traced expression over only the arguments that it uses.

    Attributes:
        code: The expression, in which ``{j}`` is argument ``used[j]``.
        used: Positions of the arguments that appear.
    """

    def __init__(self, result: Any) -> None:
        code = code_of(result)
        self.used = sorted({int(position) for position in re.findall(r"\{(\d+)\}", code)})
        self.code = re.sub(r"\{(\d+)\}", lambda m: f"{{{self.used.index(int(m[1]))}}}", code)

    @classmethod
    def of(cls, function: Callable[..., Any], count: int) -> "Formula":
        """Trace a function of ``count`` arrays."""
        return cls(function(*symbols(count)))

    def select(self, arguments: Sequence[Any]) -> list[Any]:
        return [*map(arguments.__getitem__, self.used)]
