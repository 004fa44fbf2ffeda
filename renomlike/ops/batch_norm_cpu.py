"""Batch norm on the host, in few passes over channels-last memory.

x is seen as a matrix with a column per statistic. Several of its rows are laid end to end, since
loops over short rows are slow, and the per-column values are repeated to match.
"""

import functools

import numpy as np

from ..cuda import layout
from ..cuda.batch_norm import matrix
from . import buffers, jit

_WIDTH = 1024


@functools.lru_cache(maxsize=4096)
def _repeats(rows: int, columns: int) -> int:
    return next(k for k in range(max(_WIDTH // columns, 1), 0, -1) if rows % k == 0)


@jit.compiled
def _add_squares(x: np.ndarray, mean: np.ndarray, total: np.ndarray) -> None:
    for row in x:
        for c in range(len(row)):
            total[c] += (row[c] - mean[c]) * (row[c] - mean[c])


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
        self._repeats, self._shape = _repeats(self.rows, columns), shape
        self._compiled = jit.available(x.size)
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
        if self._compiled:
            y, squares = buffers.empty_like(x), np.zeros_like(mean)
            _add_squares(x, mean, squares)
        else:
            y = np.subtract(x, mean, out=buffers.empty_like(x))
            squares = np.einsum("rc,rc->c", y, y)
        self.variance = self._folded(squares) / self.rows
        self._inverse = 1 / np.sqrt(self.variance + epsilon)
        self._scale = w * self._inverse
        (scale,) = self._spread(self._scale)
        if self._compiled:
            _normalize(x, mean, scale, bias, y)
        else:
            y *= scale
            y += bias
        return self._restored(y)

    def backward(self, dy: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """dx, dw and db."""
        dy, x = self._wide(dy), self._wide(x)
        (mean,) = self._spread(self.mean)
        if self._compiled:
            dx, plain, weighted = buffers.empty_like(x), np.zeros_like(mean), np.zeros_like(mean)
            _add_products(dy, x, mean, plain, weighted)
        else:
            dx = np.subtract(x, mean, out=buffers.empty_like(x))
            plain, weighted = dy.sum(0), np.einsum("rc,rc->c", dy, dx)
        dw, db = self._folded(weighted) * self._inverse, self._folded(plain)
        slope, offset = -dw * self._inverse / self.rows, -db / self.rows
        terms = self._spread(self.mean, slope, offset, self._scale)
        if self._compiled:
            _combine(dy, x, terms, dx)
        else:
            dx *= terms[1]
            dx += terms[2]
            dx += dy
            dx *= terms[3]
        return self._restored(dx), dw, db
