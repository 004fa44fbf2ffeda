"""Products with the matrices of ``scipy.sparse``."""

import functools
import math
import sys
import weakref
from types import ModuleType
from typing import Any

import numpy as np

from ..base.dtypes import real_of
from ..base.types import Array, Thunks
from ..core import Node, Op, constant
from ..cuda import runtime
from ..cuda.kernels import sparse as device
from .math.reduce import widened
from .operands import by_parts, operand


class _Snapshot:
    """A private copy of a real sparse matrix, in compressed rows on each device that needs it."""

    def __init__(self, matrix: Any, dtype: np.dtype) -> None:
        self._rows = matrix.tocsr().astype(dtype, copy=True)
        self._uploads: dict[int, list[Array]] = {}

    @functools.cached_property
    def transposed(self) -> "_Snapshot":
        return _Snapshot(self._rows.T, self._rows.dtype)

    def times(self, x: Array) -> Array:
        rows = self._rows
        if not runtime.on_device(x):
            return rows @ x
        parts = rows.indptr, rows.indices, rows.data
        if runtime.local.watch is not None:  # A graph keeps its own constants.
            return device.product(list(map(runtime.upload, parts)), x)
        number = runtime.cupy.cuda.runtime.getDevice()
        if number not in self._uploads:
            self._uploads[number] = list(map(runtime.upload, parts))
        return device.product(self._uploads[number], x)


_SNAPSHOTS: dict[int, tuple[Any, dict[np.dtype, _Snapshot]]] = {}
"""By the id of a matrix that is still alive, a copy of it as it was, and its snapshots."""


def _storage(matrix: Any) -> tuple[Array, ...]:
    places = matrix.coords if matrix.format == "coo" else (matrix.indptr, matrix.indices)
    return matrix.data, *places


def _snapshot(matrix: Any, dtype: np.dtype) -> _Snapshot:
    """The same one while the matrix is unchanged. Comparing is quicker than making another."""
    if matrix.format not in ("csr", "csc", "coo"):
        return _Snapshot(matrix, dtype)
    old, snapshots = _SNAPSHOTS.get(id(matrix), (None, {}))
    if old is None:
        weakref.finalize(matrix, _SNAPSHOTS.pop, id(matrix), None)
    if np.shape(old) != matrix.shape or not all(map(np.array_equal, *map(_storage, (old, matrix)))):
        _SNAPSHOTS[id(matrix)] = old, snapshots = matrix.copy(), {}
    if dtype not in snapshots:
        snapshots[dtype] = _Snapshot(matrix, dtype)
    return snapshots[dtype]


class SparseMatMul(Op):
    """A sparse matrix, or its transpose, times a stack of dense ones."""

    reads, _core_ndims = (), (2,)
    allows_complex = True
    _oper_complex = classmethod(by_parts)

    @staticmethod
    def forward(xp: ModuleType, x: Array, matrix: _Snapshot, transpose: bool) -> Array:
        columns = xp.moveaxis(x, -2, 0)
        flat = columns.reshape(len(columns), math.prod(columns.shape[1:]))
        y = (matrix.transposed if transpose else matrix).times(flat)
        return xp.moveaxis(y.reshape(len(y), *columns.shape[1:]), 0, -2)

    @staticmethod
    def gradients(
        xp: ModuleType, dy: Array, y: Array, x: Array, matrix: _Snapshot, transpose: bool
    ) -> Thunks:
        return (lambda: SparseMatMul.on(dy, matrix=matrix, transpose=not transpose),)


def _is_sparse(value: object) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(value)


def sparse_matmul(a: Any, b: Any) -> Array:
    """``a @ b``, where one is a matrix of ``scipy.sparse``. The other one gets the gradient.

    The dense operand may be a vector, a matrix or a stack of matrices. For a gradient of the
    sparse values, write ``rm.segment_sum(values[:, None] * x[columns], rows, m)``.

    Example:
        >>> from scipy import sparse
        >>> rm.sparse_matmul(sparse.eye_array(2, 3, k=1), np.array([1, 2, 3])).as_ndarray()
        array([2., 3.], dtype=float32)
    """
    if _is_sparse(a) == _is_sparse(b):
        raise TypeError(
            f"sparse_matmul: got a {type(a).__name__} and a {type(b).__name__}; one of them must "
            "be from scipy.sparse, and the other dense"
        )
    matrix, x = (a, operand(b)) if _is_sparse(a) else (b, operand(a))
    x = widened(x if isinstance(x, Node) else constant(x))
    columns = x[:, None] if x.ndim == 1 else x if matrix is a or x.ndim == 0 else x.mT
    if matrix.ndim != 2 or columns.shape[-2:-1] != (matrix.shape[matrix is a],):
        raise ValueError(
            f"sparse_matmul: cannot multiply {np.shape(a)} by {np.shape(b)}; the inner lengths "
            "differ, so transpose or reshape one"
        )

    def times(real: Any) -> Array:
        snapshot = _snapshot(real, real_of(x.dtype))
        return SparseMatMul.apply(columns, matrix=snapshot, transpose=matrix is b)

    y = times(matrix.real) + 1j * times(matrix.imag) if matrix.dtype.kind == "c" else times(matrix)
    return y[..., 0] if x.ndim == 1 else y if matrix is a else y.mT
