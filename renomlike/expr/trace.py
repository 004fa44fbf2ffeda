"""Elementwise NumPy formulas as graphs, made by running them on symbols."""

from collections.abc import Callable, Container, Iterable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

ARITHMETIC = frozenset(
    "add subtract multiply negative positive absolute fabs maximum minimum fmax fmin sign floor "
    "ceil trunc rint copysign greater greater_equal less less_equal equal not_equal isnan isinf "
    "isfinite signbit logical_and logical_or logical_not bitwise_and bitwise_or bitwise_xor "
    "invert where conjugate".split()
)
"""The operations that take an instruction or two."""

FUNCTIONS = frozenset(
    "divide exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan sinh cosh tanh hypot fmod "
    "power float_power arcsin arccos arctan arcsinh arccosh arctanh arctan2".split()
)
"""The other ufuncs that a lowering must know."""

PLAIN_POWERS = frozenset(n / 2 for n in range(-16, 17))
"""The exponents for which multiplying is as exact as ``pow``, and many times quicker."""

_OF_COMPLEX = frozenset(
    "add subtract multiply divide negative positive conjugate exp log where equal not_equal real "
    "imag complex".split()
)
_REAL_VALUED = "real", "imag", "equal", "not_equal"
_COMPARISONS = "greater", "greater_equal", "less", "less_equal", "equal", "not_equal"
_FUNCTION_COST = 12


def _remainder(a: Any, b: Any) -> Any:
    rest = np.fmod(a, b)
    return np.where(rest == 0, 0 * np.sign(b), np.where((rest < 0) != (b < 0), rest + b, rest))


def _floor_divide(a: Any, b: Any) -> Any:
    rest = np.fmod(a, b)
    quotient = np.rint((a - rest) / b) - ((rest != 0) & ((rest < 0) != (b < 0)))
    return np.where((a == 0) | (b == 0), a / b, quotient)


def multiplied_out(x: Any, p: float) -> Any:
    """``x ** p`` for one of `PLAIN_POWERS`."""
    if p <= 0:
        return 1 / multiplied_out(x, -p) if p else as_symbol(1)
    if p % 1:  # As for pow, the signs of 0 and of infinity do not count.
        root = np.sqrt(np.where(x == -np.inf, np.inf, x))
        return abs(root * multiplied_out(x, p // 1) if p > 1 else root)
    if p == 1:
        return x
    half = multiplied_out(x, p // 2)
    return half * half * x if p % 2 else half * half


def _logaddexp(a: Any, b: Any) -> Any:
    return np.maximum(a, b) + np.log1p(np.exp(np.where(a == b, 0, -abs(a - b))))


COMPOSED: dict[str, Callable[..., Any]] = {
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "logical_xor": lambda a, b: (a != 0) != (b != 0),
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "logaddexp": _logaddexp,
}
"""The ufuncs that are written with others."""


class Symbol(NDArrayOperatorsMixin):
    """A number in a formula, which takes part in NumPy arithmetic. Truth is 0 or 1.

    Attributes:
        name: With ``args``, an operation: a ufunc's name, ``"where"``, ``"real"``, ``"imag"``,
            ``"complex"``, or what `call` was given. Without, an input: an argument's position, a
            float for a constant, or any other label.
        args: The Symbols that the operation is applied to.
    """

    __slots__ = ("args", "name")

    def __init__(self, name: Any, *args: Any) -> None:
        self.name, self.args = name, tuple(map(as_symbol, args))

    real = property(lambda self: Symbol("real", self))
    imag = property(lambda self: Symbol("imag", self))

    def conj(self) -> "Symbol":
        return Symbol("conjugate", self)

    def call(self, function: str, *others: Any) -> "Symbol":
        """Apply a function of the device's that NumPy has no ufunc for, such as ``normal_cdf``."""
        return Symbol(function, self, *others)

    def rounded(self, dtype: np.dtype) -> "Symbol":
        """The nearest number of a narrower float type."""
        return Symbol(dtype, self)

    def __getitem__(self, row: int) -> "Symbol":
        """One part of an argument that is stored as several rows."""
        return Symbol((self.name, row))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: object, **kwargs: object) -> Any:
        name = ufunc.__name__
        if method != "__call__" or kwargs:
            return NotImplemented
        if name == "power" and type(args[1]) in (int, float) and args[1] in PLAIN_POWERS:
            return multiplied_out(self, args[1])
        if name in COMPOSED:
            return COMPOSED[name](*map(as_symbol, args))
        return Symbol(name, *args) if name in ARITHMETIC or name in FUNCTIONS else NotImplemented

    def __array_function__(
        self, function: Callable, types: Iterable[type], args: tuple, kwargs: dict[str, object]
    ) -> Any:
        if function is np.where:
            return Symbol("where", *args)
        if function is np.clip:
            return np.minimum(np.maximum(args[0], args[1]), args[2])
        if function is np.zeros_like or function is np.ones_like:
            return as_symbol(function is np.ones_like)
        return NotImplemented

    def __bool__(self) -> bool:
        raise TypeError("an elementwise formula cannot branch on a value; use xp.where")


def as_symbol(value: Any) -> Symbol:
    """A Symbol as it is, and a number as a constant."""
    if isinstance(value, complex):
        return Symbol("complex", value.real, value.imag)
    return value if isinstance(value, Symbol) else Symbol(float(value))


def symbols(count: int) -> list[Symbol]:
    """The arguments of a formula."""
    return [Symbol(position) for position in range(count)]


def in_order(results: Iterable[Symbol]) -> list[Symbol]:
    """All that the results are made from, each once and after its own ``args``."""
    found: dict[int, Symbol] = {}

    def visit(symbol: Symbol) -> None:
        if id(symbol) not in found:
            for arg in symbol.args:
                visit(arg)
            found[id(symbol)] = symbol

    for result in results:
        visit(result)
    return list(found.values())


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """``itemgetter``, but it gives a sequence however few the positions are."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


class Formula:
    """A traced result, as a function of only the arguments that it uses.

    Attributes:
        steps: What it is made from, `in_order`. The result comes last.
        used: The positions of the arguments that appear. They are its operands, in this order.
        select: A function that gives those from among all the arguments.
        cost: About how many instructions it takes.
        compares: Whether it holds a comparison.
        takes_complex: Whether a lowering must know all its steps for complex numbers too.
        is_real: Whether the result is real even for complex operands.
    """

    def __init__(self, result: Any, used: Iterable[int] | None = None) -> None:
        self.steps = in_order([as_symbol(result)])
        inputs = [s.name[0] if type(s.name) is tuple else s.name for s in self.steps if not s.args]
        self.used = sorted({name for name in inputs if type(name) is int} if used is None else used)
        names = [step.name for step in self.steps if step.args]
        self.cost = sum(_FUNCTION_COST if name in FUNCTIONS else 1 for name in names)
        self.compares = any(type(name) is str and name in _COMPARISONS for name in names)
        self.select = picker(self.used)
        self.takes_complex = _OF_COMPLEX.issuperset(names)
        self.is_real = id(self.steps[-1]) not in self.complex_steps(self.used)

    def complex_steps(self, arguments: Container[int]) -> set[int]:
        """The ids of the steps that are complex if the arguments at these positions are."""
        found: set[int] = set()
        for step in self.steps:
            name = step.name
            if not step.args:
                is_complex = type(name) is int and name in arguments
            elif isinstance(name, np.dtype):
                is_complex = name.kind == "c"
            else:
                inherits = name not in _REAL_VALUED and not found.isdisjoint(map(id, step.args))
                is_complex = inherits or name == "complex"
            if is_complex:
                found.add(id(step))
        return found

    @classmethod
    def of(cls, function: Callable[..., Any], count: int) -> "Formula":
        """Trace a function of ``count`` arrays, all of which are its operands."""
        return cls(function(*symbols(count)), range(count))
