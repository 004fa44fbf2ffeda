"""Elementwise formulas over matrices that hold equal blocks side by side, as one kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...base.layout import Shape
from ...expr import trace
from ...expr.graph import Stored
from ..lowering import fusion
from ..lowering.pending import Buffer, form
from ..runtime import compiler
from ..types import Value

_THREADS = 128
_ROWS = 0, 1

Symbols = list[trace.Symbol]


@functools.lru_cache(maxsize=1024)
def _blocks(shape: Shape, dtype: np.dtype, count: int) -> Any:
    """The blocks of a row-major matrix as the rows of one operand."""
    stored = Stored((shape[0], shape[1] // count), dtype, (shape[1], 1))
    stored.rows, stored.pitch = count, stored.shape[1] * dtype.itemsize
    return stored


def _operand(value: Value, count: int) -> Value:
    if count == 1:
        return value
    return Buffer(_blocks(value.shape, value.dtype, count), fusion.buffer(value, _ROWS).memory)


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

    def __init__(self, function: Callable[..., Sequence[Symbols]], counts: Sequence[int]) -> None:
        arguments = zip(trace.symbols(len(counts)), counts, strict=True)
        results = function(*[[x[k] for k in range(n)] if n > 1 else [x] for x, n in arguments])
        identities = list(map(id, results))
        self._counts = counts
        firsts = [identities.index(key) for key in identities]
        self._distinct = sorted(set(firsts))
        self._sources = list(map(self._distinct.index, firsts))
        self._widths = tuple(len(results[j]) for j in self._distinct)
        self._formulas = tuple(trace.Formula(block) for j in self._distinct for block in results[j])

    def run(self, arguments: Sequence[Value], dtypes: Sequence[np.dtype]) -> list[Value]:
        """The results, in ``dtypes``. The first argument sets N and O; the others broadcast."""
        operands = list(map(_operand, arguments, self._counts))
        rows, columns = shape = operands[0].shape
        types = tuple([dtypes[j] for j in self._distinct])
        targets = [
            Buffer(form((rows, width * columns), dtype, _ROWS, (), 0))
            for width, dtype in zip(self._widths, types, strict=True)
        ]
        if rows:
            source = fusion.Source(operands, shape, _ROWS, columns, formulas=self._formulas)
            grid = (compiler.blocks(rows * columns, _THREADS * source.code.lanes),)
            given = rows * columns, columns, *[target.memory for target in targets]
            extra = macros(self._widths, types)
            source.launch("blocks.cu", "spread", grid, (_THREADS,), *given, macros=extra)
        return [targets[j] for j in self._sources]
