"""Matrix products whose left factor is read in place, through tables of offsets.

BLAS needs a matrix with even steps, so a convolution would have to copy each pixel once for each
tap. Here element (i, k) is ``a[rows[i] + columns[k]]``. The right factor is copied to *panels* that
are a few vectors wide, and a *tile* of the result stays in the registers.
"""

import functools
import importlib
from typing import Any, NamedTuple

import numpy as np

from . import buffers, crew, fused, jit, threads

_ROWS, _DEPTH = 96, 192  # Of a block of the left factor. As much of a panel fits the first cache.
_MOST_PARTIAL = 1 << 19  # Elements in all the parts of a long sum.
_NEAR = 4  # Panels' widths up to which rows may lie apart and still be read in place.


class Registers(NamedTuple):
    """The bytes in a vector, the rows of a tile, and the most vectors in one of its rows."""

    size: int
    rows: int
    width: int


@functools.cache
def registers() -> Registers | None:
    """None on a processor for which there is no tile."""
    target = importlib.import_module("numba.core.registry").cpu_target.target_context
    features = target.codegen().magic_tuple()[-1].split(",")
    if "+avx512f" in features:
        return Registers(64, 8, 3)
    return Registers(32, 6, 2) if "+fma" in features else None


class Rows(NamedTuple):
    """Where the rows of a stack of matrices start in a flat array, and each matrix's own step."""

    memory: np.ndarray
    starts: np.ndarray
    step: int


@jit.emitted("void")
def _tile(context: Any, builder: Any, signature: Any, args: Any) -> None:
    """One tile over some depth, added to the bias or, if that has no origin, to what is there."""
    ir, cgutils = map(importlib.import_module, ("llvmlite.ir", "numba.core.cgutils"))
    *kinds, shape = signature.args[0]
    a, rows, columns, panels, bias, y, places = (
        context.make_array(kind)(context, builder, builder.extract_value(args[0], i)).data
        for i, kind in enumerate(kinds)
    )
    top, bottom, first, last, wanted, step, *origins = cgutils.unpack_tuple(builder, args[1])
    in_a, in_panels, in_bias, in_y = origins
    (height, width, lanes), word, int32 = map(len, shape), top.type, ir.IntType(32)
    real = context.get_data_type(kinds[0].dtype)
    vector, name = ir.VectorType(real, lanes), f"v{lanes}f{kinds[0].dtype.bitwidth}"

    def at(pointer: Any, *offsets: Any) -> Any:
        return functools.reduce(lambda p, offset: builder.gep(p, [offset]), offsets, pointer)

    def spread(value: Any) -> Any:
        one = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, int32(0))
        return builder.shuffle_vector(one, one, ir.VectorType(int32, lanes)(None))

    def intrinsic(name: str, result: Any, *values: Any) -> Any:
        kind = ir.FunctionType(result, [value.type for value in values])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)

    def vectors(pointer: Any) -> list[Any]:
        starts = (at(pointer, word(j * lanes)) for j in range(width))
        return [builder.bitcast(start, vector.as_pointer()) for start in starts]

    # Rows past the last repeat it, and lanes past the last column are masked.
    numbers = [builder.add(top, word(i)) for i in range(height)]
    numbers = [intrinsic("llvm.smin.i64", word, i, builder.sub(bottom, word(1))) for i in numbers]
    starts = [at(a, in_a, builder.load(at(rows, i))) for i in numbers]
    sums = [
        [cgutils.alloca_once_value(builder, vector(None)) for _ in range(width)] for _ in starts
    ]
    with cgutils.for_range(builder, last, first) as loop:
        column = builder.load(at(columns, loop.index))
        row = at(panels, in_panels, builder.mul(loop.index, step))
        right = [builder.load(pointer, align=1) for pointer in vectors(row)]
        for start, totals in zip(starts, sums, strict=True):
            left = spread(builder.load(at(start, column)))
            for value, total in zip(right, totals, strict=True):
                new = intrinsic(f"llvm.fma.{name}", vector, left, value, builder.load(total))
                builder.store(new, total)
        body = builder.block
    hints = ir.MDValue(builder.module, [], name=str(len(builder.module.metadata)))
    hints.operands = hints, builder.module.add_metadata(["llvm.loop.unroll.disable"])
    body.terminator.set_metadata("llvm.loop", hints)  # Unrolled, it runs out of registers.

    def finish(count: Any) -> None:
        lane = [[*range(j * lanes, (j + 1) * lanes)] for j in range(width)]
        masks = [
            builder.icmp_signed("<", ir.VectorType(word, lanes)(x), spread(count)) for x in lane
        ]
        fresh, stores = builder.icmp_signed(">=", in_bias, word(0)), []
        for i, totals in zip(numbers, sums, strict=True):
            target = at(y, in_y, builder.load(at(places, i)))
            source = builder.select(fresh, at(bias, in_bias), target)
            for old, new, mask, total in zip(
                vectors(source), vectors(target), masks, totals, strict=True
            ):
                value = intrinsic(
                    f"llvm.masked.load.{name}.p0", vector, old, int32(1), mask, vector(None)
                )
                stores.append((builder.fadd(value, builder.load(total)), new, int32(1), mask))
        for store in stores:
            intrinsic(f"llvm.masked.store.{name}.p0", ir.VoidType(), *store)

    # Masked stores are slow on AMD's processors. A known count makes them plain ones.
    span = word(width * lanes)
    with builder.if_else(builder.icmp_signed(">=", wanted, span)) as (whole, partial):
        with whole:
            finish(span)
        with partial:
            finish(wanted)


@threads.compiled
def _product_loop(team: crew.Team, arrays: tuple, steps: tuple, sizes: tuple) -> None:
    """The last of the arrays is three tuples, whose lengths are the tile's shape."""
    (stack, parts, n), (a_step, y_step, part_step, b_step, panel_step, row_step) = sizes, steps
    m, depth, (height, width, lanes) = len(arrays[1]), len(arrays[2]), arrays[7]
    span = len(width) * len(lanes)
    blocks, panels = -(-m // _ROWS), -(-n // span)
    for unit in crew.share(team, stack * parts * blocks * panels):
        rest, panel = divmod(unit, panels)
        rest, block = divmod(rest, blocks)
        matrix, part = divmod(rest, parts)
        start, stop = part * depth // parts, (part + 1) * depth // parts
        left, bottom = panel * span, min((block + 1) * _ROWS, m)
        in_a, in_panels = matrix * a_step, matrix * b_step + panel * panel_step
        in_y = matrix * y_step + part * part_step + left
        for first in range(start, max(stop, start + 1), _DEPTH):
            last, in_bias = min(first + _DEPTH, stop), matrix * n + left if first == start else -1
            for top in range(block * _ROWS, bottom, len(height)):
                extent = top, bottom, first, last, n - left, row_step
                _tile(arrays, (*extent, in_a, in_panels, in_bias, in_y))


@threads.compiled
def _pack_loop(
    team: crew.Team, b: np.ndarray, runs: np.ndarray, steps: tuple, n: int, y: np.ndarray
) -> None:
    _, panels, _, depth, span = y.shape
    blocks, flat = -(-depth // _DEPTH), y.reshape(-1)
    for unit in crew.share(team, len(y) * blocks * panels):
        rest, panel = divmod(unit, panels)
        matrix, block = divmod(rest, blocks)
        origin, count = matrix * steps[0] + panel * span * steps[2], min(n - panel * span, span)
        for k in range(block * _DEPTH, min((block + 1) * _DEPTH, depth)):
            for run in range(len(runs)):
                source = np.uint64(origin + runs[run] + k * steps[1])
                target = np.uint64(
                    (((matrix * panels + panel) * len(runs) + run) * depth + k) * span
                )
                if steps[2] == 1:
                    for j in range(np.uint64(count)):
                        flat[target + j] = b[source + j]
                else:
                    for j in range(np.uint64(count)):
                        flat[target + j] = b[source + j * np.uint64(steps[2])]
                for j in range(np.uint64(count), np.uint64(span)):
                    flat[target + j] = 0


class Panels:
    """A stack of right factors. Row ``run * depth + k`` starts at ``runs[run] + k * steps[1]``.

    Args:
        shape: The numbers of matrices, of rows in a run, and of columns.
        steps: Those of the three in b, which is flat.
    """

    def __init__(self, b: np.ndarray, runs: np.ndarray, shape: tuple, steps: tuple) -> None:
        (self.stack, depth, self.columns), tile = shape, registers()
        assert tile is not None
        lanes = tile.size // b.itemsize
        # Each panel costs its vectors, and about half a vector more for reading the left factor.
        costs = {w: -(-self.columns // (w * lanes)) * (w + 0.5) for w in range(1, tile.width + 1)}
        width = min(costs, key=costs.__getitem__)
        self._shape, span = tuple((0,) * n for n in (tile.rows, width, lanes)), width * lanes
        if len(runs) == 1 == steps[2] and self.columns % span == 0 and steps[1] <= _NEAR * span:
            self._memory, self._steps = b[runs[0] :], (steps[0], span, steps[1])
            return
        packed = buffers.empty(
            (self.stack, -(-self.columns // span), len(runs), depth, span), b.dtype
        )
        _pack_loop(packed.size, b, runs, steps, self.columns, packed)
        self._memory, self._steps = packed.reshape(-1), (packed[0].size, packed[0, 0].size, span)

    def multiply(
        self, a: Rows, columns: np.ndarray, y: Rows, bias: np.ndarray | None = None, parts: int = 1
    ) -> None:
        """Write ``a @ self + bias`` to y. With parts, y has room for the sum over each."""
        bias = np.zeros(self.stack * self.columns, y.memory.dtype) if bias is None else bias
        tables = a.memory, a.starts, columns, self._memory, bias, y.memory, y.starts, self._shape
        work = self.stack * len(a.starts) * len(columns) * self.columns // threads.PRODUCTS
        steps, sizes = (
            (a.step, y.step, y.memory.size // parts, *self._steps),
            (self.stack, parts, self.columns),
        )
        _product_loop(work, tables, steps, sizes)

    def long_sums(self, a: Rows, columns: np.ndarray, order: np.ndarray) -> np.ndarray:
        """``a @ self`` as (stack, rows, columns), with row i at ``order[i]``.

        A small result is summed in parts, which threads share and which are added in 64 bits.
        """
        shape = self.stack, len(order), self.columns
        most = _MOST_PARTIAL // (self.stack * len(order) * self.columns)
        parts = max(min(len(columns) // (2 * _DEPTH), threads.PARTS, most), 1)
        sums = buffers.empty((parts, *shape), a.memory.dtype)
        y = Rows(sums.reshape(-1), order * self.columns, len(order) * self.columns)
        self.multiply(a, columns, y, parts=parts)
        return (sums if parts == 1 else fused.total(fused.itself, sums, axes=(0,)))[0]
