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
    lines: tuple[str, ...]
    results: tuple[str, ...]
    used: tuple[int, ...]
    steps: tuple[str, ...]
    several: bool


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


def trace(formula: Callable[..., Any], given: Sequence[bool], dtype: np.dtype) -> Body | None:
    y = formula(*[Term("input", [i], dtype) if there else None for i, there in enumerate(given)])
    if any(each is None for each in (y if type(y) is tuple else [y])):
        return None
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
    results = tuple(map(name_of, y if type(y) is tuple else [y]))
    if not _CODE.keys() >= set(steps):
        return None
    code = tuple(f"{name} = {code}" for code, name in lines.items())
    return Body(code, results, tuple(sorted(used)), tuple(steps), type(y) is tuple)
