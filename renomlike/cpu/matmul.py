"""``a @ b`` on the host, round the shapes that NumPy and BLAS are slow at."""

import operator

import numpy as np

from . import buffers, fused

_FEW_ROWS = 32
_VECTORS, _CACHED = 4, range(1 << 20, 1 << 24)  # Rows of a, and bytes of b.


def matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The product of two matrices, or of stacks of them."""
    if a.size + b.size < fused.SMALL and a.shape[-1] > 1:
        return a @ b
    if a.shape[-1] == 1 and a.dtype.kind == b.dtype.kind == "f":
        return fused.evaluate(operator.mul, a, b)  # NumPy gives BLAS no outer product.
    if a.ndim > 2 or b.ndim > 2:
        return a @ b
    if 1 < len(a) <= _VECTORS and b.nbytes in _CACHED:  # Rereading b is quicker than repacking it.
        return (a[:, None] @ b)[:, 0]
    if len(a) <= _FEW_ROWS < b.shape[1] and b.flags.f_contiguous:  # BLAS repacks b faster so.
        return np.ascontiguousarray((b.T @ a.T).T)
    return np.matmul(a, b, out=buffers.empty((len(a), b.shape[1]), np.result_type(a, b)))
