"""The product of a sparse and a dense matrix. CuPy cannot call cuSPARSE under capture."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from ...base.types import Array
from ..lowering import fusion
from ..runtime import compiler, cupy

_THREADS, _WARP, _PACK_BYTES = 128, 32, 16


@functools.cache
def _kernel(dtype: np.dtype, lanes: int, index_type: np.dtype) -> Callable:
    macros = compiler.define(T=dtype, V=lanes, Id=index_type)
    return compiler.get("sparse.cu", "sparse_times_dense", macros)


def product(matrix: Sequence[Array], x: Array) -> Array:
    """``indptr``, ``indices`` and ``data`` of SciPy's CSR format, times a matrix of that type."""
    starts, columns, entries = matrix
    dense, rows, length = fusion.dense(x), len(starts) - 1, x.shape[1]
    y = cupy.empty((rows, length), x.dtype)
    if y.size:
        lanes = _PACK_BYTES // x.itemsize if length * x.itemsize % _PACK_BYTES == 0 else 1
        width = min(compiler.ceil_power(length // lanes), _WARP)
        tiles = compiler.blocks(length, width * lanes)
        grid = (compiler.blocks(rows * tiles * _WARP, _THREADS),)
        arguments = starts, columns, entries, dense, y, rows, length, width, tiles
        _kernel(x.dtype, lanes, columns.dtype)(grid, (_THREADS,), arguments)
    return y
