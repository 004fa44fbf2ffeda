"""Convolution in which each output channel reads one input channel, as one compiled loop.

Its matrices would be too thin for BLAS. All three passes add products of *runs*: the pixels of a
line of y for which one tap of the kernel lies inside x.
"""

import functools
import importlib
import math
from typing import Any

import numpy as np

from ..base.dtypes import FLOAT64
from ..base.geometry import Geometry, Result
from . import buffers, crew, fused, jit, threads
from .pool import from_memory, to_dense_memory

_LANES = 8  # The compiler's own loops take 32 at a time, which leaves few channels to scalars.
_SPAN = 512  # Elements that the innermost loop should cover, if neighbouring pixels can be joined.
_LEAST_TERMS = 32  # In each sum of a part: each has its own for the gradient of w.


def applies(geometry: Geometry, dtype: np.dtype) -> bool:
    thin = geometry.w[1] == 1 < geometry.groups and 0 not in geometry.sizes
    thin = thin and geometry.w[0] <= 4 * geometry.groups  # x is copied for each of its outputs.
    return thin and dtype.char in "fd" and jit.available(geometry.sizes[2])


@functools.lru_cache(maxsize=256)
def _runs(geometry: Geometry, result: Result) -> tuple[np.ndarray, np.ndarray]:
    """For each run of a sample: its first pixel in x, its tap, its first in y, and its length.

    They are sorted by the line of the image that they write, or else of y. The second array has the
    first run of each line.
    """
    size, places = np.array(geometry.x[2:]), geometry.y[2:]
    lines, taps = (
        np.indices(shape).reshape(geometry.rank, -1).T
        for shape in ((*places[:-1], 1), geometry.kernel)
    )
    at = lines[:, None] * geometry.stride + taps * geometry.dilation - geometry.padding
    step = geometry.stride[-1]
    first = np.maximum(-(at[..., -1] // step), 0)
    length = np.minimum((size[-1] - 1 - at[..., -1]) // step + 1, places[-1]) - first
    at[..., -1] += first * step
    line, tap = kept = np.nonzero((length > 0) & ((at >= 0) & (at < size)).all(-1))
    in_x = np.ravel_multi_index(tuple(at[kept].T), geometry.x[2:])
    runs = np.stack([in_x, tap, line * places[-1] + first[kept], length[kept]], 1)
    line, count = (in_x // size[-1], size[:-1].prod()) if result == "x" else (line, len(lines))
    order = np.argsort(line, stable=True)
    return runs[order], np.searchsorted(line[order], np.arange(count + 1))


@jit.emitted("void")
def _add_products(context: Any, builder: Any, signature: Any, args: Any) -> None:
    """``sums += a * b`` for one vector, from tuples of the three arrays and of their starts."""
    ir, pointers = importlib.import_module("llvmlite.ir"), []
    for k, kind in enumerate(signature.args[0]):
        array, start = (builder.extract_value(each, k) for each in args)
        first = builder.gep(context.make_array(kind)(context, builder, array).data, [start])
        vector = ir.VectorType(context.get_data_type(kind.dtype), _LANES)
        pointers.append(builder.bitcast(first, vector.as_pointer()))
    sums, a, b = (builder.load(pointer, align=1) for pointer in pointers)
    products = builder.fpext(builder.fmul(a, b), sums.type)
    builder.store(builder.fadd(sums, products), pointers[0], align=1)


@threads.compiled
def _loop(team: crew.Team, sums: np.ndarray, a: np.ndarray, b: np.ndarray, *rest: tuple) -> None:
    """``steps`` has each array's step to the next sample, start of a run, pixel, and part."""
    (runs, lines, steps), (samples, joined, channels, parts) = rest
    count = samples * (len(lines) - 1)
    onwards = joined * steps[2, 0], joined * steps[2, 1], joined * steps[2, 2]
    for part in crew.share(team, parts):
        for unit in range(part * count // parts, (part + 1) * count // parts):
            n, line = divmod(unit, len(lines) - 1)
            origin = part * steps[3, 0] + n * steps[0, 0]
            for run in range(lines[line], lines[line + 1]):
                to = origin + runs[run, 0] * steps[1, 0]
                i = n * steps[0, 1] + runs[run, 1] * steps[1, 1]
                j = n * steps[0, 2] + runs[run, 2] * steps[1, 2]
                left = runs[run, 3] * channels
                while left > 0:
                    length, c = min(joined * channels, left), 0
                    while c + _LANES <= length:
                        _add_products((sums, a, b), (to + c, i + c, j + c))
                        c += _LANES
                    while c < length:
                        sums[to + c] += a[i + c] * b[j + c]
                        c += 1
                    to, i, j, left = to + onwards[0], i + onwards[1], j + onwards[2], left - length


def convolve(result: Result, geometry: Geometry, **given: np.ndarray) -> np.ndarray:
    """One of x, w and y from the other two."""
    (samples, channels, *places), step = geometry.y, geometry.stride[-1]
    copies, taps = channels // geometry.groups, math.prod(geometry.kernel)
    joined = min(max(_SPAN // channels, 1), places[-1]) if step == 1 else 1
    pixels = samples * math.prod(places)
    parts = min(max(pixels // (_LEAST_TERMS * joined), 1), threads.PARTS)
    shapes = {
        "x": (samples, *geometry.x[2:], channels),
        "w": (parts, taps, joined, channels),
        "y": (samples, *places, channels),
    }

    def memory(name: str, value: np.ndarray) -> np.ndarray:
        if name == "w":
            return np.tile(value.reshape(channels, taps).T, joined)
        value = to_dense_memory(value)
        return value.repeat(copies, -1) if name == "x" and copies > 1 else value

    dtype = next(iter(given.values())).dtype
    sums = buffers.zeros(shapes[result], FLOAT64 if result == "w" else dtype)
    steps = channels * np.array(
        [
            [math.prod(geometry.x[2:]), 0, math.prod(places)],
            [1, joined, 1],
            [step, 0, 1],
            [0, taps * joined, 0],
        ]
    )
    roles = ["xwy".index(name) for name in (result, *given)]
    arrays = [memory(name, value).ravel() for name, value in given.items()]
    runs, lines = _runs(geometry, result)
    tables = runs.take([*roles, 3], 1), lines, steps.take(roles, 1)
    work = pixels * channels * taps
    _loop(work, sums.reshape(-1), *arrays, tables, (samples, joined, channels, parts))
    if result == "w":
        return sums.sum((0, 2)).T.reshape(geometry.w).astype(dtype)
    if result == "x" and copies > 1:
        sums = sums.reshape(*shapes["x"][:-1], geometry.groups, copies)
        sums = fused.total(fused.itself, sums, axes=(sums.ndim - 1,))[..., 0]
    return from_memory(sums)
