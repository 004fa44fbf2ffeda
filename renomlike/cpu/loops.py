"""The source of a loop nest round a traced formula, and its compiled form.

A loop takes flat arrays and a table. The table's first row has the lengths of the loops, and each
further row an array's step in each loop. In the innermost loop a step is 1, 0 or -1, and that is
compiled in, so that the loop is vectorised.

One of the loops is cut into parts, which threads share. The table's last column has the number of
parts, how far apart their results lie if each has its own, and where each operand starts. Its last
entry names the loop.
"""

import functools
import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ..base.dtypes import FLOAT64
from . import crew, jit, scalars, threads
from .blocks import FEW_TERMS
from .terms import Body, code_of

_SHORT = 9  # An innermost loop below this length is compiled in. LLVM interleaves up to 8.
_FEW_STEPS = 6  # In a formula whose sum takes longer than its terms do.
_NARROW_RUN = 1024  # Terms in a stretch. Each lane of the vectors gets a few dozen at most.
_LEAST_RUN = 1024  # Elements in a part of the innermost loop.
_LEAST_TERMS = 64  # For each element of a result that a part has to itself.

Fold = Literal["sum", "max"] | None
Shortcut = Literal["fours", "narrow"] | None
Table = list[list[int]]  # Not an array: batches that vary in size are planned in every step.


class Access(NamedTuple):
    """How the loops reach one array.

    Attributes:
        dtype: Its type, or None for a number.
        moves: Its step in the innermost loop.
        row_step: Its step in the loop next to the innermost, if that is compiled in.
    """

    dtype: np.dtype | None
    moves: int = 0
    row_step: int | None = None


class Nest(NamedTuple):
    """All that a loop's source depends on.

    Attributes:
        dtype: The type that the formula computes in.
        depth: How many loops there are.
        length: That of the innermost, if it is so short that it is compiled in.
        fold: How values that meet in one place of a result are combined.
        shortcut: What is added up before it goes to 64 bits, which is slow: each four rows, in
            pairs, which rounds no sum of equal values; or a stretch of one row.
    """

    body: Body
    dtype: np.dtype
    operands: tuple[Access, ...]
    result: Access
    depth: int
    length: int | None
    fold: Fold
    shortcut: Shortcut


def nest_for(
    body: Body,
    dtype: np.dtype,
    kinds: Sequence[np.dtype | None],
    table: Table,
    fold: Fold,
    terms: int,
    scaled: bool,
) -> Nest:
    """The nest for operands of these types, and for sums of so many terms that may be scaled."""
    *_, length, _ = table[0]
    *_, row_step, step, apart = table[1]
    short = length < _SHORT

    def access(steps: list[int], kind: np.dtype | None) -> Access:
        across, along = steps[-3:-1]
        regular = short and across in (0, 1, length)
        return Access(None) if kind is None else Access(kind, along, across if regular else None)

    runs = terms // (1 if step else length)  # The innermost loop adds in 64 bits anyway.
    wide = fold == "sum" and (runs > FEW_TERMS or (scaled and runs > 1) or apart > 0)
    shortcut: Shortcut = None
    if fold == "sum" and not short and len(body.steps) <= _FEW_STEPS:
        shortcut = "fours" if step and not row_step else None if step or scaled else "narrow"
    operands = tuple(map(access, table[2:], kinds))
    result, depth = access(table[1], FLOAT64 if wide else dtype), len(table[0]) - 1
    return Nest(body, dtype, operands, result, depth, length if short else None, fold, shortcut)


_ALONG = {0: "", 1: " + i", -1: " - i"}

# Before the innermost loop, in it and after it, for a result y, a value v and a running value r.
_STORES = {
    (None, True): ("", "{y}[at1 + i] = {v}", ""),
    ("sum", True): ("", "{y}[at1 + i] = scalars.add_in_any_order({y}[at1 + i], {v})", ""),
    ("max", True): ("", "{y}[at1 + i] = scalars.maximum({y}[at1 + i], {v})", ""),
    ("sum", False): (
        "{r} = 0.0",
        "{r} = scalars.add_in_any_order({r}, {v})",
        "{y}[at1] += {r} * k",
    ),
    ("max", False): (
        "{r} = scalars.rank({y}[at1])",
        "{r} = max({r}, scalars.rank({v}))",
        "{y}[at1] = scalars.unrank({r})",
    ),
}


def _place(row: int, access: Access, depth: int) -> str:
    """Where a run of the innermost loop starts. Unsigned indices need no wrap-around test."""
    steps = [f"table[{row}, {loop}]" for loop in range(depth - 1)]
    if access.row_step is not None:
        steps[-1] = str(access.row_step)
    moves = " + ".join(f"i{loop} * {step}" for loop, step in enumerate(steps))
    return f"np.uint64(origin{row} + {moves})"


def _values(nest: Nest, ahead: str = "") -> list[str]:
    """The lines that compute the formula at place i, in this row or one so far ``ahead``."""
    lines = []
    for row, (n, access) in enumerate(zip(nest.body.used, nest.operands, strict=True), 2):
        shift = ahead and f" + np.uint64({ahead} * table[{row}, {nest.depth - 2}])"
        place = f"[at{row}{shift}{_ALONG[access.moves]}]" if access.dtype is not None else ""
        lines.append(f"v{n} = x{n}{place}")
    return [*lines, *nest.body.lines]


def _block(head: str, lines: Iterable[str]) -> list[str]:
    return [f"{head}:", *(f" {line}" for line in lines)]


def _rows(nest: Nest) -> list[str]:
    """The two innermost loops."""
    i, n, results = f"i{nest.depth - 2}", f"n{nest.depth - 2}", [*map(code_of, nest.body.results)]
    length = f"np.uint64({nest.length or f'n{nest.depth - 1}'})"
    accesses = enumerate([nest.result, *nest.operands], 1)
    starts = [f"at{row} = {_place(row, access, nest.depth)}" for row, access in accesses]

    def each(line: str, values: Iterable[str] = results) -> list[str]:
        return [line.format(y=f"y{k}", r=f"r{k}", v=value) for k, value in enumerate(values)]

    before, store, after = _STORES[nest.fold, bool(nest.result.moves)]
    along = f"for i in range({length})"
    if nest.shortcut == "fours":
        four = [line for j in "0123" for line in _values(nest, j) + each(f"{{r}}_{j} = {{v}}")]
        four += each(store, each("({r}_0 + {r}_1) + ({r}_2 + {r}_3)"))
        rest = _block(f"for j in range({n} - {i})", _block(along, _values(nest, "j") + each(store)))
        run = _block(f"if {i} + 4 <= {n}", _block(along, four)) + _block("else", rest)
        return _block(f"for {i} in range(0, {n}, 4)", starts + run)
    if nest.shortcut == "narrow":
        size = f"np.uint64({_NARROW_RUN})"
        inner = _block(f"for i in range(a, min(a + {size}, {length}))", _values(nest) + each(store))
        inner = each("{r} = T(0)") + inner + each("{r}_all += {r}")
        run = _block(f"for a in range(np.uint64(0), {length}, {size})", inner)
        run = each("{r}_all = 0.0") + run + each("{y}[at1] += {r}_all")
    else:
        run = each(before) + _block(along, _values(nest) + each(store)) + each(after)
    return _block(f"for {i} in range({n})", starts + run)


def source(nest: Nest) -> str:
    body, depth = nest.body, nest.depth
    arrays = [f"y{n}" for n in range(len(body.results))] + [f"x{n}" for n in body.used]
    rows = range(2, len(body.used) + 2)
    return "\n".join(
        [
            f"def loop(team, table, k, {', '.join(arrays)}):",
            " parts, cut = table[0, -1], table[-1, -1]",
            " for part in crew.share(team, parts):",
            "  first, last = part * table[0, cut] // parts, (part + 1) * table[0, cut] // parts",
            *(f"  n{d} = last - first if cut == {d} else table[0, {d}]" for d in range(depth)),
            "  origin1 = first * table[1, cut] + part * table[1, -1]",
            *(f"  origin{r} = first * table[{r}, cut] + table[{r}, -1]" for r in rows),
            *(f"{' ' * (d + 2)}for i{d} in range(n{d}):" for d in range(depth - 2)),
            *(" " * depth + line for line in _rows(nest)),
        ]
    )


def readable(dtype: np.dtype | str, ndim: int) -> str:
    """Numba's type for a row-major array that a loop only reads."""
    return f"Array({dtype}, {ndim}, 'C', readonly=True, aligned=False)"


def built(text: str, dtype: str, types: Sequence[str]) -> jit.Function:
    """The function ``loop`` of a source, which takes a team and then arguments of these types."""
    # Numba's cache on disk knows a function by its file and its name.
    name = f"loop_{hashlib.sha256(repr((text, dtype, types)).encode()).hexdigest()[:24]}"
    names: dict[str, Any] = {"np": np, "scalars": scalars, "T": np.dtype(dtype).type}
    names |= {"inf": math.inf, "nan": math.nan, "crew": crew, "__name__": __name__}
    exec(compile(text.replace("loop", name, 1), __file__, "exec"), names)
    return jit.build(names[name], f"void(UniTuple(int64, 3), {', '.join(types)})")


@functools.cache
def compiled(nest: Nest) -> jit.Function:
    """The loop, as a function of a team, the table, a factor for sums, results and operands."""
    results = [f"{nest.result.dtype}[::1]"] * len(nest.body.results)
    name, kinds = nest.dtype.name, [each.dtype for each in nest.operands]
    operands = [name if kind is None else readable(kind, 1) for kind in kinds]
    return built(source(nest), name, ["int64[:, ::1]", "float64", *results, *operands])


def with_parts(table: Table, results: int) -> Table:
    """The table of loops alone with its last column and row, for results of so many elements.

    The parts depend on nothing else, so a sum has the same bits with any number of threads.
    """
    lengths, steps, *operands = table
    elements, parts, cut = math.prod(lengths), 1, 0
    if (wanted := min(elements // threads.LOOP_GRAIN, threads.PARTS)) > 1:
        affordable, most = elements // (results * _LEAST_TERMS), [*lengths]
        most[-1] //= _LEAST_RUN
        counts = [min(n, wanted, n if s else affordable) for n, s in zip(most, steps, strict=True)]
        cut = max(range(len(counts)), key=lambda loop: min(counts[loop], threads.PARTS // 3))
        parts = max(counts[cut], 1)

    def start(row: list[int]) -> int:
        return sum([s * (1 - n) for s, n in zip(row, lengths, strict=True) if s < 0])

    return [
        [*lengths, parts],
        [*steps, results * (parts > 1 and not steps[cut])],
        *[[*row, start(row) if min(row) < 0 else 0] for row in operands],
        [0] * len(lengths) + [cut],
    ]
