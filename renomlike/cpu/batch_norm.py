"""Batch norm on the host, in few passes over channels-last memory.

x is seen as a matrix with a column per statistic. Several of its rows are laid end to end, since
loops over short rows are slow, and the per-column values are repeated to match.
"""

import functools

import numpy as np

from ..base import layout
from ..base.geometry import matrix
from . import buffers, jit

_WIDTH = 1024
_NUMPY_WIDTH = 8192


@functools.lru_cache(maxsize=4096)
def _repeats(rows: int, columns: int, width: int) -> int:
    return next(k for k in range(max(width // columns, 1), 0, -1) if rows % k == 0)


@jit.compiled
def _add_squares(x: np.ndarray, mean: np.ndarray, total: np.ndarray) -> None:
    for r in range(len(x)):  # Iterating over x itself would not be vectorised.
        row = x[r]
        for c in range(len(row)):
            distance = row[c] - mean[c]
            total[c] += distance * distance


@jit.compiled
def _normalize(
    x: np.ndarray, mean: np.ndarray, scale: np.ndarray, b: np.ndarray, y: np.ndarray
) -> None:
    for r in range(len(x)):
        row, out = x[r], y[r]
        for c in range(len(row)):
            out[c] = (row[c] - mean[c]) * scale[c] + b[c]


@jit.compiled
def _add_products(
    dy: np.ndarray, x: np.ndarray, mean: np.ndarray, plain: np.ndarray, weighted: np.ndarray
) -> None:
    for r in range(len(x)):
        row, g = x[r], dy[r]
        for c in range(len(row)):
            plain[c] += g[c]
            weighted[c] += g[c] * (row[c] - mean[c])


@jit.compiled
def _combine(dy: np.ndarray, x: np.ndarray, terms: np.ndarray, dx: np.ndarray) -> None:
    mean, slope, offset, scale = terms[0], terms[1], terms[2], terms[3]
    for r in range(len(x)):
        row, g, out = x[r], dy[r], dx[r]
        for c in range(len(row)):
            out[c] = ((row[c] - mean[c]) * slope[c] + offset[c] + g[c]) * scale[c]


class Batch:
    """One batch x, for statistics of the given shape.

    Attributes:
        rows: How many elements each statistic is taken over.
        mean: The mean, shaped like w.
        variance: The biased variance.
    """

    def __init__(self, x: np.ndarray, shape: layout.Shape) -> None:
        _, self._order, self.rows, columns = matrix(x.shape, shape)
        self._compiled = jit.available(x.size)
        width = _WIDTH if self._compiled or not buffers.is_large(x) else _NUMPY_WIDTH
        self._repeats, self._shape = _repeats(self.rows, columns, width), shape
        self._memory_shape = x.transpose(self._order).shape

    def _wide(self, x: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(x.transpose(self._order)).reshape(
            self.rows // self._repeats, -1
        )

    def _restored(self, wide: np.ndarray) -> np.ndarray:
        return wide.reshape(self._memory_shape).transpose(layout.inverse(self._order))

    def _spread(self, *vectors: np.ndarray) -> np.ndarray:
        return np.tile(np.array(vectors).reshape(len(vectors), -1), self._repeats)

    def _folded(self, total: np.ndarray) -> np.ndarray:
        return total.reshape(self._repeats, -1).sum(0).reshape(self._shape)

    def forward(
        self, x: np.ndarray, w: np.ndarray, b: np.ndarray | None, epsilon: float
    ) -> np.ndarray:
        """The result. It also sets the statistics."""
        x = self._wide(x)
        self.mean = self._folded(x.sum(0)) / self.rows
        mean, bias = self._spread(self.mean, np.zeros_like(w) if b is None else b)
        y, squares = buffers.empty_like(x), np.zeros_like(mean)
        if self._compiled:
            _add_squares(x, mean, squares)
        else:
            for rows, out in buffers.in_blocks(x, y):
                np.subtract(rows, mean, out=out)
                squares += np.einsum("rc,rc->c", out, out)
        self.variance = self._folded(squares) / self.rows
        self._inverse = 1 / np.sqrt(self.variance + epsilon)
        self._scale = w * self._inverse
        (scale,) = self._spread(self._scale)
        if self._compiled:
            _normalize(x, mean, scale, bias, y)
        else:
            for (out,) in buffers.in_blocks(y):
                out *= scale
                out += bias
        return self._restored(y)

    def backward(self, dy: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """dx, dw and db."""
        dy, x = self._wide(dy), self._wide(x)
        (mean,) = self._spread(self.mean)
        dx, plain, weighted = buffers.empty_like(x), np.zeros_like(mean), np.zeros_like(mean)
        if self._compiled:
            _add_products(dy, x, mean, plain, weighted)
        else:
            for rows, given, out in buffers.in_blocks(x, dy, dx):
                np.subtract(rows, mean, out=out)
                plain += given.sum(0)
                weighted += np.einsum("rc,rc->c", given, out)
        dw, db = self._folded(weighted) * self._inverse, self._folded(plain)
        slope, offset = -dw * self._inverse / self.rows, -db / self.rows
        terms = self._spread(self.mean, slope, offset, self._scale)
        if self._compiled:
            _combine(dy, x, terms, dx)
        else:
            for given, out in buffers.in_blocks(dy, dx):
                out *= terms[1]
                out += terms[2]
                out += given
                out *= terms[3]
        return self._restored(dx), dw, db
