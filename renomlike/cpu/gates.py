"""Elementwise formulas over matrices that hold equal blocks side by side, as one compiled loop.

That is how a recurrent cell keeps its gates. NumPy would take dozens of calls, on strided views.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import buffers, jit, loops, terms, threads

_COST = 16  # How many additions an element of the first matrix takes as long as.
_RECYCLED = 1 << 17  # Additions below which no result is large.


def compiles(matrices: Sequence[Any]) -> bool:
    """Whether these are host arrays that a loop can take, and large enough for it."""
    first = matrices[0]
    for x in matrices:
        if type(x) is not np.ndarray or x.dtype != first.dtype or len(x) not in (1, len(first)):
            return False
    return first.dtype.char in "fd" and jit.available(_COST * first.size)


def _columns(widths: Sequence[int]) -> list[tuple[int, str]]:
    """For each block its matrix, and the column that the loop is at."""
    return [(j, f"np.uint64({k} * n) + i") for j, width in enumerate(widths) for k in range(width)]


class Plan:
    """A traced function from lists of blocks to lists of blocks.

    Args:
        function: The formulas. A list that it returns twice is computed once.
        counts: The number of blocks in each argument.
        dtype: The type of all.
    """

    def __init__(
        self, function: Callable[..., Sequence[list]], counts: Sequence[int], dtype: np.dtype
    ) -> None:
        self._count, self._dtype = counts[0], dtype

        def flat(*blocks: terms.Term) -> tuple:
            rest = iter(blocks)
            results = function(*[list(itertools.islice(rest, n)) for n in counts])
            distinct = {id(each): each for each in results}
            self._sources = [list(distinct).index(id(each)) for each in results]
            self._widths = list(map(len, distinct.values()))
            return tuple(itertools.chain(*distinct.values()))

        body = terms.trace(flat, [True] * sum(counts), dtype, False)
        assert body is not None
        # Each block of a result is an argument of its own, so that it is known to overlap no other.
        self._targets, columns = zip(*_columns(self._widths), strict=True)
        results, given = [f"y{k}" for k in range(len(columns))], range(len(counts))
        stores = zip(results, columns, map(terms.code_of, body.values), strict=True)
        lines = [
            f"def loop(team, n, {', '.join(results)}, {', '.join(f'x{j}' for j in given)}):",
            " for row in crew.share(team, len(y0)):",
            *(f"  row{j} = np.uint64(min(row, len(x{j}) - 1))" for j in given),
            "  for i in range(np.uint64(n)):",
            *(f"   v{k} = x{j}[row{j}, {at}]" for k, (j, at) in enumerate(_columns(counts))),
            *(f"   {line}" for line in body.lines),
            *(f"   {y}[row, {at}] = {value}" for y, at, value in stores),
        ]
        types = [f"{dtype}[:, ::1]"] * len(results) + [loops.readable(dtype.name, 2)] * len(counts)
        self._loop = loops.built("\n".join(lines), dtype.name, ["int64", *types])

    def run(self, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The results. The first argument sets N and O, and the others have N rows or one."""
        rows, n, dtype = len(arguments[0]), arguments[0].shape[1] // self._count, self._dtype
        work = _COST * rows * n
        empty: Callable = np.empty if work < _RECYCLED else buffers.empty
        results = [empty((rows, width * n), dtype) for width in self._widths]
        given = map(np.ascontiguousarray, arguments, itertools.repeat(dtype))
        threads.run(self._loop, work, n, *map(results.__getitem__, self._targets), *given)
        return list(map(results.__getitem__, self._sources))
