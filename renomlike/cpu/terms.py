"""Turning an elementwise NumPy formula into lines of Python on single numbers."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ..expr.trace import COMPOSED

_INFIX = """
    add + subtract - multiply * divide / greater > greater_equal >= less < less_equal <= equal ==
    not_equal != bitwise_and & bitwise_or |
""".split()
_CODE = {
    **{name: f"{{}} {sign} {{}}" for name, sign in zip(_INFIX[::2], _INFIX[1::2], strict=True)},
    **{name: f"scalars.{name}({{}})" for name in "exp expm1 log log1p tanh".split()},
    **{name: f"np.{name}({{}})" for name in "sqrt absolute sign isnan isinf rint floor".split()},
    "maximum": "scalars.maximum({}, {})",
    "minimum": "scalars.minimum({}, {})",
    "where": "scalars.where({} != 0, T({}), T({}))",
    "negative": "-{}",
    "positive": "{}",
    "invert": "not {}",
    "square": "{0} * {0}",
}


class Body(NamedTuple):
    """A traced formula.

    Attributes:
        results: The names, in ``lines``, of the values that have to be computed.
        used: The positions of the operands that those depend on.
        steps: The names of the operations.
        several: Whether the formula gives a tuple.
        passed: For each of its values, the position of the operand that it is, or None.
    """

    lines: tuple[str, ...]
    results: tuple[str, ...]
    used: tuple[int, ...]
    steps: tuple[str, ...]
    several: bool
    passed: tuple[int | None, ...]

    @property
    def compiles(self) -> bool:
        return _CODE.keys() >= set(self.steps)

    @property
    def ufunc(self) -> np.ufunc | None:
        """That of NumPy's functions of one array which is the whole formula, if there is one."""
        alone = len(self.steps) == len(self.results) == 1
        function = getattr(np, self.steps[0], None) if alone else None
        return function if isinstance(function, np.ufunc) and function.nin == 1 else None

    def computed(self, values: Any) -> list[Any]:
        """Those of the formula's values that are its ``results``."""
        pairs = zip(values if self.several else [values], self.passed, strict=True)
        return [value for value, position in pairs if position is None]

    def whole(self, results: list[np.ndarray], operands: Sequence[Any]) -> Any:
        """The inverse of `computed`."""
        found = iter(results)
        values = [next(found) if at is None else operands[at] for at in self.passed]
        return tuple(values) if self.several else values[0]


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
    passed = tuple(
        None if folded or getattr(each, "name", "") != "input" else each.args[0] for each in values
    )
    lines: dict[str, str] = {}
    used, steps = set(), []

    def name_of(term: Any) -> str:
        if isinstance(term, complex):
            steps.append("complex")
            return ""
        if not isinstance(term, Term):
            return f"T({float(term)!r})"
        if term.name == "input":
            used.add(term.args[0])
            return f"v{term.args[0]}"
        if id(term) not in names:
            steps.append(term.name)
            code = _CODE.get(term.name, "").format(*map(name_of, term.args))
            names[id(term)] = lines.setdefault(code, f"t{len(lines)}")
        return names[id(term)]

    names: dict[int, str] = {}
    results = tuple(name_of(each) for each, at in zip(values, passed, strict=True) if at is None)
    if "complex" in steps:
        return None
    code = tuple(f"{name} = {code}" for code, name in lines.items())
    return Body(code, results, tuple(sorted(used)), tuple(steps), type(y) is tuple, passed)
