"""Row-major copies of transposed host arrays, which NumPy moves one element at a time."""

import importlib
import itertools
import math
from typing import Any

import numpy as np

from ..base import layout
from . import buffers, crew, jit, threads

_SIDE = 8  # Of a square that is transposed in the registers.
_BAND = 64  # Rows, so many that whole cache lines are written.
_STRIP = 1024  # Columns that one thread takes of a band.


@jit.emitted("void")
def _transpose_square(context: Any, builder: Any, signature: Any, args: Any) -> None:
    """From a source to a target, each a tuple of an array, a start and the step of a row."""
    ir, half = importlib.import_module("llvmlite.ir"), _SIDE // 2

    def rows(position: int) -> list[Any]:
        kind = signature.args[position][0]
        array, start, step = (builder.extract_value(args[position], k) for k in range(3))
        data = context.make_array(kind)(context, builder, array).data
        row = ir.VectorType(context.get_data_type(kind.dtype), _SIDE).as_pointer()
        places = [builder.add(start, builder.mul(step, step.type(k))) for k in range(_SIDE)]
        return [builder.bitcast(builder.gep(data, [place]), row) for place in places]

    vectors = [builder.load(row, align=1) for row in rows(0)]
    lanes = ir.VectorType(ir.IntType(32), _SIDE)
    riffles = [lanes([h + k // 2 + k % 2 * _SIDE for k in range(_SIDE)]) for h in (0, half)]
    for _ in range(3):  # Three perfect shuffles of 64 elements transpose them.
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [builder.shuffle_vector(a, b, riffle) for a, b in pairs for riffle in riffles]
    for vector, row in zip(vectors, rows(1), strict=True):
        builder.store(vector, row, align=1)


@threads.compiled
def _transpose_loop(team: crew.Team, x: np.ndarray, y: np.ndarray) -> None:
    """The last square in each direction is moved back to fit, and so overlaps its neighbour."""
    _, rows, columns = x.shape
    bands = -(-rows // _BAND)
    strips = -(-columns // _STRIP)
    for unit in crew.share(team, len(x) * bands * strips):
        start = unit // (bands * strips) * rows * columns
        band, strip = unit // strips % bands * _BAND, unit % strips * _STRIP
        for left in range(strip, min(strip + _STRIP, columns), _SIDE):
            for top in range(band, min(band + _BAND, rows), _SIDE):
                i, j = min(top, rows - _SIDE), min(left, columns - _SIDE)
                source, target = start + i * columns + j, start + j * rows + i
                _transpose_square((x, source, columns), (y, target, rows))


@threads.compiled
def _thin_loop(team: crew.Team, x: np.ndarray, y: np.ndarray) -> None:
    for n in crew.share(team, len(x)):
        for i in range(x.shape[1]):
            for j in range(x.shape[2]):
                y[n, j, i] = x[n, i, j]


def row_major(x: np.ndarray) -> np.ndarray:
    """``np.ascontiguousarray``."""
    if x.flags.c_contiguous or not buffers.is_large(x):
        return np.ascontiguousarray(x)
    y, axes = buffers.empty(x.shape, x.dtype), layout.row_major(x.ndim)
    flipped = tuple(axis for axis in axes if x.strides[axis] < 0)
    if flipped and abs(x.strides[-1]) > x.itemsize:  # Transpose first, and then flip long runs.
        x = np.flip(row_major(np.flip(x, flipped)), flipped)
    if x.dtype.char in "fd" and jit.available(x.size):
        for i, j in itertools.combinations(axes, 2):
            memory = x.transpose(axes[:i] + axes[j:] + axes[i:j])
            if memory.flags.c_contiguous:  # x is a stack of transposed matrices.
                rows, columns = math.prod(x.shape[j:]), math.prod(x.shape[i:j])
                loop = _transpose_loop if min(rows, columns) >= _SIDE else _thin_loop
                loop(x.size, memory.reshape(-1, rows, columns), y.reshape(-1, columns, rows))
                return y
    buffers.in_blocks(np.copyto, y, x)
    return y
