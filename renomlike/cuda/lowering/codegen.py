"""Kernels without loops, and the macros through which any kernel can read an expression.

Such a kernel walks the elements of one shape by flat index, in one memory order, ``V`` at a time.
It ends its parameter list with ``OUTPUTS PARAMETERS`` and may use:

- ``T``, ``V``, and ``Index``, an unsigned type that holds a flat index;
- ``EVALUATE(i, c)``, which declares ``T r0[V], r1[V], ...``, the results for the elements from flat
  index ``i``, whose column is ``c = i % columns``;
- ``STORE(i)``, which writes the results that were asked to be kept.
"""

import array
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...base import layout
from ...base.layout import Order, Shape
from ...expr import graph, indices
from ...expr.indices import Position
from ...expr.kernel import Kernel
from ...expr.sizes import gcd
from ..runtime.compiler import floor_power
from .body import Body, Output, widest_lanes
from .statements import Value

_LIGHT = 64  # Statements up to which a kernel waits for memory and not for arithmetic.
_LEAST_TILED = 1 << 16  # Elements.
_READ_RUN, _WRITTEN_RUN = 128, 64  # Bytes in a row that a tile's threads touch.
_FEW_ROWS = 4  # With so few, a warp spans several runs, so these may be short.


class Code(NamedTuple):
    """Generated macros, and what the launch needs to know about them."""

    macros: str
    sizes: array.array  # The last argument.
    lanes: int
    order: Order
    columns: int
    compute: np.dtype


def walk(terms: tuple, results: tuple[int, ...], shape: Shape, order: Order | None) -> Kernel:
    """The kernel for terms that broadcast to a shape. By default it follows their order."""
    parsed = tuple(graph.typed(terms))
    if order is None:
        orders = graph.orders(parsed)
        found = [orders[n] for n in results if parsed[n].shape == shape]
        order = next(filter(None, found), layout.row_major(len(shape)))
    return Kernel(parsed, results, shape, order)


class _Tile(NamedTuple):
    """What neighbouring threads take of a walk in rows of ``pitch``, if an operand is transposed.

    Then both sides use all of each piece of memory that they touch.
    """

    pitch: int
    rows: int
    run: int


class _Flat(Body):
    def __init__(
        self,
        kernel: Kernel,
        outputs: Sequence[Output],
        lanes: int,
        columns: int = 0,
        tile: _Tile | None = None,
    ) -> None:
        super().__init__(kernel, outputs, lanes)
        count, pack = math.prod(kernel.shape), Value("Offset(Index(i) / V)")
        if tile:
            pack = self._in_tiles(pack, count // lanes, tile)
        flat = self.variable("pack", count, pack, not kernel.width)
        if columns or (lanes > 1 and not (kernel.width or tile)):
            packs = indices.variable("pack", count // lanes)
            self.period = packs, columns // lanes, Value("Offset(Index(c) / V)")
        self.position: Position = indices.unravel(flat, kernel.shape, kernel.order)

    def _in_tiles(self, turn: Value, count: int, tile: _Tile) -> Value:
        pitch, run = tile.pitch // self.lanes, tile.run // self.lanes
        shape = count // (tile.rows * pitch), tile.rows, pitch // run, run
        at = indices.unravel(self.variable("turn", count, turn, False), shape, (0, 2, 1, 3))
        place = self.index(graph.flatten(at, shape, layout.row_major(4)))
        code = f"{turn.code} < {self.size(math.prod(shape))} ? {place.code} : {turn.code}"
        return self.let("Offset", code, [place])  # Rows that fill no tile go in turn.

    def tile(self) -> _Tile | None:
        """For a body of one lane: the tile that suits an operand which lies across the walk."""
        count = math.prod(self.kernel.shape)
        walked, written = indices.variable("pack", count), self.outputs[0].stored.dtype.itemsize
        for stored, address in self.reads if count >= _LEAST_TILED else ():
            for atom, step in address.terms.items():
                if isinstance(atom, indices.Digit) and atom.base == walked and step == 1:
                    pitch, longest = atom.unit, _WRITTEN_RUN // written
                    run = gcd(pitch, longest)
                    rows = _READ_RUN // stored.dtype.itemsize if run == longest else _FEW_ROWS
                    if pitch >= longest and atom.count >= _FEW_ROWS:
                        return _Tile(pitch, floor_power(min(rows, count // pitch)), run)
        return None

    def code(
        self, declared: str = "", assigned: str = "", stores: str = "", tabled: bool = False
    ) -> Code:
        evaluate = f"{declared} {{ {' '.join(self.levels[0])} {assigned} }}"
        is_light = len(self.levels[0]) * self.lanes <= _LIGHT and self.lanes < 4
        macros = self.macros(
            tabled,
            **{"EVALUATE(i, c)": evaluate, "STORE(i)": stores},
            IN_FLIGHT="4" if is_light else "1",
        )
        columns = max(self.period[1] if self.period else 1, 1) * self.lanes
        return Code(macros, self.sizes(), self.lanes, self.kernel.order, columns, self.compute)


def reader(kernel: Kernel, outputs: Sequence[Output], columns: int | None) -> Code:
    """The macros for a kernel of another's making.

    Args:
        kernel: Its results become ``r0``, ``r1`` and so on.
        outputs: What ``STORE`` writes, dense in its order. Each names a result by its number.
        columns: The kernel's row length. None follows the operands.
    """
    count = math.prod(kernel.shape)
    lanes = gcd(widest_lanes(kernel, outputs), count if columns is None else columns)
    body = _Flat(kernel, outputs, lanes, columns or 0)
    values = [body.value(n, body.position) if count else Value("0") for n in kernel.results]
    return body.code(
        f"T {', '.join(f'r{r}[V]' for r in range(len(values)))};",
        " ".join(f"LANES(k_) r{r}[k_] = T({value.code});" for r, value in enumerate(values)),
        " ".join(f"store(out{j} + (i), r{output.term});" for j, output in enumerate(outputs)),
    )


def writer(kernel: Kernel, outputs: Sequence[Output], tabled: bool = False) -> Code:
    """The macros with which ``elementwise.cu`` writes the outputs."""

    def written(lanes: int, tile: _Tile | None = None) -> _Flat:
        body = _Flat(kernel, outputs, lanes, 0, tile)
        for j, (n, *_) in enumerate(outputs):
            at = kernel.place(n, body.position, body.lane) if kernel.is_full(n) else body.position
            target = at if outputs[j].stored.shape == kernel.graph[n].shape else body.position
            body.store(j, body.value(n, at), target)
        return written(lanes // 2, tile) if body.is_too_wide else body

    scatters_rows = outputs[0].ids is not None and kernel.shape[-1] > 1  # Lanes stay in one row.
    length = kernel.shape[-1] if scatters_rows else math.prod(kernel.shape)
    widest = gcd(widest_lanes(kernel, outputs), length)
    body = written(kernel.width or widest)
    if body.apart and not kernel.width:
        narrow = written(1) if widest > 1 else body
        if outputs[0].ids is None and (tile := narrow.tile()):
            body = written(gcd(widest, tile.run), tile)
        elif body.apart > 2 * body.packed:  # Neighbouring threads had better read neighbours.
            body = narrow
    return body.code(tabled=tabled)
