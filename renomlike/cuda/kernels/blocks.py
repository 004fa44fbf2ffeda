"""Elementwise formulas over matrices that hold equal blocks side by side, as one kernel."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...base.types import Array
from ...expr import trace
from ..lowering import fusion
from ..runtime import compiler, cupy

_THREADS = 128


def split(matrix: Any, count: int) -> list[Any]:
    """The blocks of an (N, count * O) array or Node."""
    if count == 1:
        return [matrix]
    size = matrix.shape[1] // count
    return [matrix[:, k * size : (k + 1) * size] for k in range(count)]


@functools.cache
def macros(counts: tuple[int, ...], dtypes: tuple[np.dtype, ...]) -> str:
    """What ``blocks.cu`` needs to write results with these numbers of blocks."""
    targets = [f", {compiler.c_type(d)}* __restrict__ q{j}" for j, d in enumerate(dtypes)]
    places = [(j, count, k) for j, count in enumerate(counts) for k in range(count)]
    stores = [
        f"store(q{j} + (row * {count} + {k}) * columns + column, r{r});"
        for r, (j, count, k) in enumerate(places)
    ]
    return compiler.define(TARGETS="".join(targets), SPREAD=" ".join(stores))


class Plan:
    """A traced function from lists of blocks to lists of blocks.

    Args:
        function: The formulas. A list that it returns twice is computed once.
        counts: The number of blocks in each argument.
    """

    def __init__(self, function: Callable[..., Sequence[list[Any]]], counts: Sequence[int]) -> None:
        symbols = iter(trace.symbols(sum(counts)))
        results = function(*[list(itertools.islice(symbols, count)) for count in counts])
        identities = list(map(id, results))
        self._counts = counts
        self._sources = [identities.index(key) for key in identities]
        self._distinct = sorted(set(self._sources))
        self._widths = tuple(len(results[j]) for j in self._distinct)
        self._formulas = [trace.Formula(block) for j in self._distinct for block in results[j]]

    def run(self, arguments: Sequence[Any], dtypes: Sequence[np.dtype]) -> list[Array]:
        """The results, in ``dtypes``. The first argument sets N and O; the others broadcast."""
        operands = [b for pair in zip(arguments, self._counts, strict=True) for b in split(*pair)]
        rows, columns = shape = operands[0].shape
        types = tuple([dtypes[j] for j in self._distinct])
        targets = [
            cupy.empty((rows, width * columns), dtype)
            for width, dtype in zip(self._widths, types, strict=True)
        ]
        if rows:
            values = [
                fusion.Pending(formula, formula.select(operands), shape, types[0])
                for formula in self._formulas
            ]
            source = fusion.Source(values, shape, (0, 1), columns)
            grid = (compiler.blocks(rows * columns, _THREADS * source.code.lanes),)
            sizes, extra = (rows * columns, columns), macros(self._widths, types)
            source.launch("blocks.cu", "spread", grid, (_THREADS,), *sizes, *targets, macros=extra)
        return [targets[self._distinct.index(j)] for j in self._sources]
