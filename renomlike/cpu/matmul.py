"""``a @ b`` on the host, round the shapes that NumPy and BLAS are slow at."""

import math
import operator

import numpy as np

from . import buffers, fused, jit
from .gemm import RECYCLED, product

_FEW_ROWS = 64
_NARROW = 80  # Columns.
_READ_IN_PLACE = 10**6  # Multiplications, up to which OpenBLAS copies nothing.
_LONG, _RUN = 8192, 1024  # Terms of a sum.
_VECTORS, _CACHED = 4, range(1 << 20, 1 << 24)  # Rows of a, and bytes of b.
_TINY, _MANY = 64, 4096  # Multiplications that take less than a call of BLAS does, and matrices.


def matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The product of two matrices, or of stacks of them."""
    if a.size + b.size < fused.SMALL and a.shape[-1] > 1:
        return a @ b
    if min(a.strides + b.strides) < 0:  # BLAS cannot read backwards, and NumPy is slow without it.
        a, b = (x.copy("K") if min(x.strides) < 0 else x for x in (a, b))
    if a.shape[-1] == 1 and a.dtype.kind == b.dtype.kind == "f":
        return fused.evaluate(operator.mul, a, b)  # NumPy gives BLAS no outer product.
    if a.shape[-1] >= _LONG and (width := min(a.shape[-2], b.shape[-1])) <= _NARROW:
        is_exact_vector = width == 1 and a.dtype == b.dtype == np.float64
        return product(a, b) if is_exact_vector else _in_runs(a, b)
    if a.ndim > 2 or b.ndim > 2:
        return _stacks(a, b)
    if 1 < len(a) <= _VECTORS and b.nbytes in _CACHED:  # Rereading b is quicker than repacking it.
        return product(a[:, None], b)[:, 0]
    if len(a) <= _FEW_ROWS < b.shape[1] and b.flags.f_contiguous:  # BLAS repacks b faster so.
        return np.ascontiguousarray(product(b.T, a.T).T)
    if b.shape[1] > _NARROW and len(a) * b.shape[1] < RECYCLED:
        return product(a, b)
    return matmul_into(buffers.empty((len(a), b.shape[1]), np.result_type(a, b)), a, b)


def _stacks(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Very many tiny matrices are multiplied by one loop, and others by `product`."""
    (m, k), n = a.shape[-2:], b.shape[-1]
    if m * k * n <= _TINY and a.dtype == b.dtype and a.dtype.char in "fd":
        stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        if (many := math.prod(stack)) >= _MANY and jit.available(many):
            terms = a[..., None], b[..., None, :, :]
            return fused.total(operator.mul, *terms, axes=(len(stack) + 1,))[..., 0, :]
    return product(a, b)


def _in_runs(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Long sums as short ones that are added in 64 bits. BLAS would add term after term."""
    (*_, m, k), n = a.shape, b.shape[-1]
    run = min(max(_READ_IN_PLACE // max(m * n, 1), 8 * min(m, n)), _RUN)
    runs, whole = k // run, k - k % run
    left = a[..., :whole].reshape(*a.shape[:-1], runs, run).swapaxes(-2, -3)
    parts = _stacks(left, b[..., :whole, :].reshape(*b.shape[:-2], runs, run, n))
    parts[..., 0, :, :] += product(a[..., whole:], b[..., whole:, :])
    return fused.total(fused.itself, parts, axes=(parts.ndim - 3,))[..., 0, :, :]


def matmul_into(out: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """``np.matmul`` of matrices, or of equal stacks of them.

    BLAS copies a large a before it multiplies, which takes as long as the product if b is narrow.
    So then a goes in blocks of rows that are small enough to be read in place.
    """
    *stack, m, k = a.shape
    n = b.shape[-1]
    rows = min(_READ_IN_PLACE // max(k * n, 1), 512) // 8 * 8
    if not 1 < n <= min(4 * rows, _NARROW) or m < 8 * rows or a.strides[-1] != a.itemsize:
        return product(a, b, out)
    whole, b = m - m % rows, np.ascontiguousarray(b)
    blocks = [x[..., :whole, :].reshape(*stack, whole // rows, rows, -1) for x in (a, out)]
    product(blocks[0], b[..., None, :, :], blocks[1])
    product(a[..., whole:, :], b, out[..., whole:, :])
    return out
