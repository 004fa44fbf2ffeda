"""Formulas as C, over the type ``T``, the complex type ``Z`` and the integer type ``Long``."""

import functools
import math
from typing import Any

import numpy as np

from ...expr.trace import Formula, as_symbol
from ..runtime import compiler
from ..types import Value

_INFIX = {
    "add": "+",
    "subtract": "-",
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
_TESTS = "isnan", "isinf", "isfinite", "signbit"  # C promises only that true is not 0.
_RENAMED = {
    "multiply": "times",
    "divide": "quotient",
    "sqrt": "root_of",
    "absolute": "fabs",
    "real": "real_part",
    "imag": "imag_part",
    "complex": "Z",
    "sin": "sin_of",
    "cos": "cos_of",
    "float_power": "pow",
    "power": "pow",
    **{f"arc{name}": f"a{name}" for name in "sin cos tan sinh cosh tanh tan2".split()},
}
_TEMPLATES = {
    "where": "{0} != T(0) ? {1} : {2}",
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _INFIX.items()},
    **{name: f"{sign}{{0}}" for name, sign in _PREFIX.items()},
    **{name: f"{name}({{0}}) != 0" for name in _TESTS},
}
_OF_INTEGERS = {
    # Only unsigned numbers are sure to wrap round. A division by 0 gives 0, as in NumPy.
    **{name: f"(unsigned long long){{0}} {_INFIX[name]} {{1}}" for name in ("add", "subtract")},
    "multiply": "(unsigned long long){0} * {1}",
    "divide": "{1} && {1} != -1 ? {0} / {1} : (unsigned long long){0} * {1}",
    "fmod": "{1} && {1} != -1 ? {0} % {1} : 0",
    "negative": "-(unsigned long long){0}",
    "absolute": "{0} < 0 ? -(unsigned long long){0} : {0}",
    "minimum": "{0} < {1} ? {0} : {1}",
    "maximum": "{0} < {1} ? {1} : {0}",
    "where": "{0} ? {1} : {2}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "invert": "~{0}",
    "left_shift": "{1} < 0 || {1} > 63 ? 0 : (unsigned long long){0} << {1}",
    "right_shift": "{0} >> ({1} < 0 || {1} > 63 ? 63 : {1})",
}


def _operation(name: Any, args: list[str], c_type: str = "T") -> str:
    if isinstance(name, np.dtype):
        return f"{c_type}({compiler.c_type(name)}({args[0]}))"
    if text := (c_type == "Long" and _OF_INTEGERS.get(name)) or _TEMPLATES.get(name):
        return f"{c_type}({text.format(*args)})"
    return f"{c_type}({_RENAMED.get(name, name)}({', '.join(args)}))"


def _constant(number: float) -> str:
    if math.isnan(number):
        return "T_NAN"
    if math.isinf(number):
        return "T_INFINITY" if number > 0 else "T(-T_INFINITY)"
    return f"T({number!r})"


def code_of(value: Value) -> str:
    """One C expression for a number, or for a Symbol whose inputs are labelled with C."""
    symbol = as_symbol(value)
    if symbol.args:
        return _operation(symbol.name, [code_of(arg) for arg in symbol.args])
    return _constant(symbol.name) if type(symbol.name) is float else symbol.name


@functools.cache
def template(
    formula: Formula, given: tuple[str, ...], wanted: str
) -> tuple[str, str, list[tuple[int, int]]]:
    """C for a formula, in which what is used twice is computed once.

    Args:
        formula: The formula.
        given: For each operand, ``"T"`` or ``"Z"``; or ``"Long"`` for all.
        wanted: The same for the result. A complex number gives its real part as a ``T``.

    Returns:
        Statements, the expression that follows them, and for each of their ``{0}``, ``{1}``... the
        operand and its row.
    """
    args = [id(arg) for step in formula.steps for arg in step.args]
    arguments = {n for n, c_type in zip(formula.used, given, strict=False) if c_type == "Z"}
    statements, complex_steps = "", formula.complex_steps(arguments)
    inputs: list[tuple[int, int]] = []
    codes: dict[int, str] = {}
    for step in formula.steps:
        if step.args:
            c_type = "Z" if id(step) in complex_steps else "Long" if wanted == "Long" else "T"
            code = _operation(step.name, [codes[id(arg)] for arg in step.args], c_type)
            if args.count(id(step)) > 1:
                statements += f"const {c_type} s{len(codes)}_ = {code}; "
                code = f"s{len(codes)}_"
        elif type(step.name) is float:
            code = f"{int(step.name)}LL" if wanted == "Long" else _constant(step.name)
        else:
            position, row = step.name if type(step.name) is tuple else (step.name, 0)
            code = f"{{{len(inputs)}}}"
            inputs.append((formula.used.index(position), row))
        codes[id(step)] = code
    if wanted == "T" and id(step) in complex_steps:
        code = f"real_part({code})"
    return statements, code, inputs
