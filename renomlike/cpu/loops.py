"""The source of a loop nest round a traced formula, and its compiled form.

A loop takes flat arrays and a table. The table's first row has the lengths of the loops, and each
further row an array's step in each loop. In the innermost loop a step is 1 or 0, and that is
compiled in, so that the loop is vectorised.
"""

import functools
import hashlib
import math
from typing import Any, Literal, NamedTuple

import numpy as np

from . import jit, scalars
from .terms import Body

Fold = Literal["sum", "max"] | None


class Access(NamedTuple):
    """How the loops reach one array.

    Attributes:
        dtype: The name of its type, or None for a number.
        moves: Whether the innermost loop moves along it.
        row_step: Its step in the loop next to the innermost, if that is compiled in.
    """

    dtype: str | None
    moves: bool = False
    row_step: int | None = None


class Nest(NamedTuple):
    """All that a loop's source depends on.

    Attributes:
        dtype: The name of the type that the formula computes in.
        depth: How many loops there are.
        length: That of the innermost, if it is so short that it is compiled in.
        fold: How values that meet in one place of a result are combined.
    """

    body: Body
    dtype: str
    operands: tuple[Access, ...]
    result: Access
    depth: int
    length: int | None
    fold: Fold


# Before the innermost loop, in it and after it, for a result y, a value v and a running value r.
_STORES = {
    (None, True): ("", "{y}[at + i] = {v}", ""),
    ("sum", True): ("", "{y}[at + i] = scalars.add_in_any_order({y}[at + i], {v})", ""),
    ("max", True): ("", "{y}[at + i] = scalars.maximum({y}[at + i], {v})", ""),
    ("sum", False): ("{r} = 0.0", "{r} = scalars.add_in_any_order({r}, {v})", "{y}[at] += {r} * k"),
    ("max", False): (
        "{r} = scalars.rank({y}[at])",
        "{r} = max({r}, scalars.rank({v}))",
        "{y}[at] = scalars.unrank({r})",
    ),
}


def _place(row: int, access: Access, depth: int) -> str:
    """Where a run of the innermost loop starts. Unsigned indices need no wrap-around test."""
    steps = [f"table[{row}, {loop}]" for loop in range(depth - 1)]
    if access.row_step is not None:
        steps[-1] = str(access.row_step)
    return f"np.uint64({' + '.join(f'i{loop} * {step}' for loop, step in enumerate(steps))})"


def source(nest: Nest, name: str) -> str:
    body, depth = nest.body, nest.depth
    before, inside = [f"at = {_place(1, nest.result, depth)}"], []
    after: list[str] = []
    for row, (n, access) in enumerate(zip(body.used, nest.operands, strict=True), 2):
        if access.dtype is None:
            before.append(f"v{n} = x{n}")
        elif access.moves:
            before.append(f"at{n} = {_place(row, access, depth)}")
            inside.append(f"v{n} = x{n}[at{n} + i]")
        else:
            before.append(f"v{n} = x{n}[{_place(row, access, depth)}]")
    inside += body.lines
    stores = _STORES[nest.fold, nest.result.moves]
    for n, value in enumerate(body.results):
        for lines, store in zip((before, inside, after), stores, strict=True):
            lines.append(store.format(y=f"y{n}", r=f"r{n}", v=value))
    arrays = [f"y{n}" for n in range(len(body.results))] + [f"x{n}" for n in body.used]
    length = nest.length or f"table[0, {depth - 1}]"
    run = [*before, f"for i in range(np.uint64({length})):", *(f" {line}" for line in inside)]
    return "\n".join(
        [
            f"def {name}(table, k, {', '.join(arrays)}):",
            *(f"{' ' * (d + 1)}for i{d} in range(table[0, {d}]):" for d in range(depth - 1)),
            *(" " * depth + line for line in run + after),
        ]
    )


@functools.cache
def compiled(nest: Nest) -> jit.Function:
    """The loop, as a function of the table, a factor for sums, the results and the operands."""
    # Numba's cache on disk knows a function by its file and its name.
    name = f"loop_{hashlib.sha256(repr(nest).encode()).hexdigest()[:24]}"
    names: dict[str, Any] = {"np": np, "scalars": scalars, "T": np.dtype(nest.dtype).type}
    names |= {"inf": math.inf, "nan": math.nan, "__name__": __name__}
    exec(compile(source(nest, name), __file__, "exec"), names)
    results = [f"{nest.result.dtype}[::1]"] * len(nest.body.results)
    operands = [
        f"Array({each.dtype}, 1, 'C', readonly=True)" if each.dtype else nest.dtype
        for each in nest.operands
    ]
    return jit.build(names[name], f"void(int64[:, ::1], float64, {', '.join(results + operands)})")
