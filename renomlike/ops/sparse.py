"""Sparse matrices, and reductions over segments: the rows of an array that share an id."""

import math
import operator
import sys
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..base.dtypes import complex_of
from ..base.layout import Shape
from ..base.types import Array, Thunks
from ..core import Node, Op, arrays, constant, dispatch
from ..cuda import runtime
from .array.gather import Gather, Scatter, checked_ids
from .ids import as_ids
from .math.masks import truth
from .math.reduce import widened
from .operands import operand


class _Segments:
    """Which segment each row of an array belongs to, checked once and on the active device."""

    def __init__(self, name: str, data: ArrayLike, ids: Any, count: int | None) -> None:
        rows = operand(data)
        self.data = rows if isinstance(rows, Node) else constant(rows)
        if np.ndim(ids) != 1 or np.shape(ids) != rows.shape[:1]:
            raise ValueError(
                f"{name}: data is {rows.shape} but segment_ids is {np.shape(ids)}; give a vector "
                "with one id for each row"
            )
        if count is None:
            runtime.refuse_in_capture(f"calls {name} without num_segments")
            count = int(np.max(np.asarray(dispatch.to_value(ids)), initial=-1)) + 1
        n = operator.index(count)
        if n < 0:
            raise ValueError(f"{name}: num_segments is {n}; give a number from 0")
        ids = as_ids(name, ids, n)
        if runtime.active:  # A negative id must be out of bounds, and not count from the end.
            ids = checked_ids(name, ids - n * (ids < 0), n)
        self.ids, self.shape = ids.reshape(1, -1, 1), (n, *rows.shape[1:])

    def options(self, shape: Shape) -> dict[str, Any]:
        return {"ids": self.ids, "view": (1, self.shape[0], math.prod(shape[1:])), "shape": shape}

    def sums(self, rows: Array) -> Array:
        return Scatter.apply(rows, **self.options((self.shape[0], *rows.shape[1:])))

    def spread(self, totals: Array) -> Array:
        """For each row, the value of its segment."""
        return Gather.apply(totals, **self.options(self.data.shape))

    def maxima(self, rows: Array) -> Array:
        return ScatterMax.apply(rows, **self.options(self.shape))


class ScatterMax(Op):
    """`Scatter` with the largest in place of the sum. Equal ones share the gradient."""

    @staticmethod
    def forward(xp: ModuleType, x: Array, ids: Array, view: Shape, shape: Shape) -> Array:
        places = (arrays.to_device(ids, xp is not np) * view[2] + xp.arange(view[2])).ravel()
        y = xp.full(math.prod(shape), -math.inf, x.dtype)
        with np.errstate(invalid="ignore"):
            xp.maximum.at(y, places, x.ravel())
        if xp is not np:  # The GPU's atomic maximum passes over NaN.
            xp.add.at(y, places, xp.where(xp.isnan(x), x, 0).ravel())
        return y.reshape(shape)

    @staticmethod
    def gradients(
        xp: ModuleType, dy: Array, y: Array, x: Array, ids: Array, view: Shape, shape: Shape
    ) -> Thunks:
        def spread(totals: Array) -> Array:
            return Gather.on(totals, ids=ids, view=view, shape=x.shape)

        best = xp.where(x == spread(y), xp.ones((), x.dtype), xp.zeros((), x.dtype))
        ties = xp.maximum(Scatter.on(best, ids=ids, view=view, shape=shape), 1)
        return (lambda: best * spread(dy / ties),)


def segment_sum(data: ArrayLike, segment_ids: ArrayLike, num_segments: int | None = None) -> Array:
    """For each id, the sum of the rows that have it; 0 if none has.

    Args:
        data: (N, ...).
        segment_ids: N whole numbers in ``range(num_segments)``, in any order, on either device.
        num_segments: The length of the result; by default the largest id and 1. A captured step
            must give it.

    Example:
        >>> rm.segment_sum(np.array([1, 2, 4]), [2, 0, 2]).as_ndarray()
        array([2., 0., 5.], dtype=float32)
    """
    segments = _Segments("segment_sum", data, segment_ids, num_segments)
    return segments.sums(segments.data)


def segment_mean(data: ArrayLike, segment_ids: ArrayLike, num_segments: int | None = None) -> Array:
    """For each id, the mean of the rows that have it; 0 if none has. See `segment_sum`.

    Example:
        >>> rm.segment_mean(np.array([1, 2, 4]), [2, 0, 2]).as_ndarray()
        array([2. , 0. , 2.5], dtype=float32)
    """
    segments = _Segments("segment_mean", data, segment_ids, num_segments)
    rows = widened(segments.data)
    ones = np.broadcast_to(constant(1), (len(rows),) + (1,) * (rows.ndim - 1))
    counts = np.maximum(segments.sums(ones), 1)
    return segments.sums(rows) / counts.astype(rows.real.dtype)


def segment_max(data: ArrayLike, segment_ids: ArrayLike, num_segments: int | None = None) -> Array:
    """For each id, the maximum of the rows that have it; ``-inf`` if none has. See `segment_sum`.

    Example:
        >>> rm.segment_max(np.array([1, 2, 4]), [2, 0, 2]).as_ndarray()
        array([  2., -inf,   4.], dtype=float32)
    """
    segments = _Segments("segment_max", data, segment_ids, num_segments)
    return segments.maxima(segments.data)


def segment_softmax(
    data: ArrayLike, segment_ids: ArrayLike, num_segments: int | None = None
) -> Array:
    """The softmax among the rows that share an id, in the shape of the data. See `segment_sum`.

    A segment that is all ``-inf`` gets zeros.

    Example:
        >>> rm.segment_softmax(np.array([3, 7, 3]), [2, 0, 2]).as_ndarray()
        array([0.5, 1. , 0.5], dtype=float32)
    """
    segments = _Segments("segment_softmax", data, segment_ids, num_segments)
    largest = constant(segments.maxima(constant(segments.data)))
    masked = truth(np.equal, largest, -math.inf)
    terms = np.exp(segments.data - segments.spread(np.where(masked, 0, largest)))
    return terms / segments.spread(np.where(masked, 1, segments.sums(terms)))


class SparseMatMul(Op):
    """A SciPy matrix, which nothing else holds, times a stack of dense ones."""

    reads, allows_complex, _core_ndims = (), True, (2,)

    @staticmethod
    def forward(xp: ModuleType, x: Array, matrix: Any) -> Array:
        columns = xp.moveaxis(x, -2, 0)
        flat = columns.reshape(len(columns), math.prod(columns.shape[1:]))
        y = matrix @ flat if xp is np else _product_on_device(matrix, flat)
        return xp.moveaxis(y.reshape(len(y), *columns.shape[1:]), 0, -2)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array, matrix: Any) -> Thunks:
        return (lambda: SparseMatMul.on(dy, matrix=matrix.T),)


def _product_on_device(matrix: Any, x: Array) -> Array:
    """By picking rows and adding them up, since CuPy cannot call cuSPARSE under capture."""
    entries, k = matrix.tocoo(), x.shape[1]
    rows, columns = (
        runtime.upload(ids.astype(np.int64)[None, :, None]) for ids in (entries.row, entries.col)
    )
    picked = Gather.on(x, ids=columns, view=(1, len(x), k), shape=(entries.nnz, k))
    shape = matrix.shape[0], k
    terms = picked * runtime.upload(entries.data[:, None])
    return Scatter.on(terms, ids=rows, view=(1, *shape), shape=shape)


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
    dtype = complex_of(x.dtype) if matrix.dtype.kind == "c" else x.dtype
    own = matrix.asformat(matrix.format if matrix.format in ("csc", "coo") else "csr")
    own = own.astype(dtype, copy=True)
    y = SparseMatMul.apply(columns.astype(dtype), matrix=own if matrix is a else own.T)
    return y[..., 0] if x.ndim == 1 else y if matrix is a else y.mT
