"""Row-major copies of host arrays, in tiles that fit the cache."""

import itertools
import math

import numpy as np

from ..base import layout
from . import buffers, jit

_TILE = 32


@jit.compiled
def _transpose_loop(x: np.ndarray, y: np.ndarray) -> None:
    count, rows, columns = x.shape
    for n in range(count):
        for top in range(0, rows, _TILE):
            for left in range(0, columns, _TILE):
                for j in range(np.uint64(left), np.uint64(min(left + _TILE, columns))):
                    for i in range(np.uint64(top), np.uint64(min(top + _TILE, rows))):
                        y[n, j, i] = x[n, i, j]


def row_major(x: np.ndarray) -> np.ndarray:
    """``np.ascontiguousarray``."""
    if x.flags.c_contiguous or not buffers.is_large(x):
        return np.ascontiguousarray(x)
    y, axes = buffers.empty(x.shape, x.dtype), layout.row_major(x.ndim)
    if x.dtype.char in "fd" and jit.available(x.size):
        for i, j in itertools.combinations(axes, 2):
            memory = x.transpose(axes[:i] + axes[j:] + axes[i:j])
            if memory.flags.c_contiguous:  # x is a stack of transposed matrices.
                rows, columns = math.prod(x.shape[j:]), math.prod(x.shape[i:j])
                _transpose_loop(memory.reshape(-1, rows, columns), y.reshape(-1, columns, rows))
                return y
    y[...] = x
    return y
