"""Turning an elementwise NumPy formula into lines of Python on single numbers."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ..expr.trace import COMPOSED

_INFIX = """
    add + subtract - multiply * divide / greater > greater_equal >= less < less_equal <= equal ==
    not_equal != bitwise_and & bitwise_or |
""".split()
_FUNCTIONS = "exp expm1 log log1p sinh cosh tanh arctanh sin cos tan arcsin arccos arctan".split()
_PARTIAL = "fmod", "sin", "cos", "tan", "sinh", "cosh"
_CODE = {
    **{name: f"{{}} {sign} {{}}" for name, sign in zip(_INFIX[::2], _INFIX[1::2], strict=True)},
    **{name: f"scalars.{name}({{}})" for name in _FUNCTIONS},
    **{name: f"np.{name}({{}})" for name in "sqrt absolute sign isnan isinf rint floor".split()},
    "maximum": "scalars.maximum({}, {})",
    "minimum": "scalars.minimum({}, {})",
    "hypot": "T(scalars.hypot({}, {}))",
    "log10": "T(scalars.log(np.float64({})) / np.log(10.0))",
    "arctan2": "scalars.arctan2(T({}), T({}))",
    "fmod": "T(scalars.fmod(T({}), T({})))",
    "where": "scalars.where({} != 0, T({}), T({}))",
    "negative": "-{}",
    "positive": "{}",
    "invert": "not {}",
    "square": "{0} * {0}",
}

Call = tuple[str, ...]
"""The name of a NumPy function, and those of its arguments."""


def is_number(name: str) -> bool:
    return name[0] not in "tv"


def code_of(name: str) -> str:
    return f"T({name})" if is_number(name) else name


class Body(NamedTuple):
    """A traced formula.

    Attributes:
        calls: Call k gives the value named ``t{k}``. Operand k is ``v{k}``, and the name of a
            number is its ``repr``.
        values: The names of what the formula gives.
        results: Those that have to be computed, each once.
        used: The positions of the operands that those depend on.
        several: Whether the formula gives a tuple.
        may_give_up: Whether a NaN from its loop may stand for a value that only NumPy can compute.
    """

    calls: tuple[Call, ...]
    values: tuple[str, ...]
    results: tuple[str, ...]
    used: tuple[int, ...]
    several: bool
    may_give_up: bool

    @property
    def steps(self) -> list[str]:
        return [call[0] for call in self.calls]

    @property
    def lines(self) -> list[str]:
        """The calls as Python on single numbers of the type T."""
        return [
            f"t{k} = {_CODE[name].format(*map(code_of, args))}"
            for k, (name, *args) in enumerate(self.calls)
        ]

    @property
    def compiles(self) -> bool:
        return _CODE.keys() >= set(self.steps)

    def computed(self, values: Any) -> list[Any]:
        """Those of the formula's values that are its ``results``."""
        return [values[self.values.index(n)] for n in self.results] if self.several else [values]

    def whole(self, results: list[np.ndarray], operands: Sequence[Any]) -> Any:
        """The inverse of `computed`."""
        if not self.several:
            return results[0]
        found = dict(zip(self.results, results, strict=True))
        return tuple([found[n] if n in found else operands[int(n[1:])] for n in self.values])


class Term(NDArrayOperatorsMixin):
    def __init__(self, name: str, args: Sequence[Any], dtype: np.dtype) -> None:
        self.name, self.args, self.dtype = name, args, dtype

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: object, **kwargs: object) -> Any:
        name = ufunc.__name__
        return (
            COMPOSED[name](*args)
            if name in COMPOSED and name not in _CODE
            else Term(name, args, self.dtype)
        )

    def __array_function__(
        self, function: Callable, types: Iterable[type], args: tuple, kwargs: dict[str, object]
    ) -> Any:
        if function is np.clip:
            return np.minimum(np.maximum(args[0], args[1]), args[2])
        return Term(function.__name__, args, self.dtype)


def trace(
    formula: Callable[..., Any], given: Sequence[bool], dtype: np.dtype, folded: bool
) -> Body | None:
    """None if the formula has a part that is missing or complex."""
    y = formula(*[Term("input", [i], dtype) if there else None for i, there in enumerate(given)])
    values = y if type(y) is tuple else [y]
    if any(each is None for each in values):
        return None
    calls: dict[Call, str] = {}
    names: dict[int, str] = {}

    def name_of(term: Any) -> str:
        if isinstance(term, complex):
            return "complex"
        if not isinstance(term, Term):
            return repr(float(term))
        if term.name == "input":
            return f"v{term.args[0]}"
        if id(term) not in names:
            call = term.name, *map(name_of, term.args)
            names[id(term)] = calls.setdefault(call, f"t{len(calls)}")
        return names[id(term)]

    given_back = tuple(map(name_of, values))
    results = tuple(name for name in dict.fromkeys(given_back) if folded or name[0] != "v")
    mentioned = {*results, *itertools.chain(*calls)}
    used = tuple(k for k in range(len(given)) if f"v{k}" in mentioned)
    may_give_up = not mentioned.isdisjoint(_PARTIAL)
    body = Body(tuple(calls), given_back, results, used, type(y) is tuple, may_give_up)
    return None if "complex" in mentioned else body
