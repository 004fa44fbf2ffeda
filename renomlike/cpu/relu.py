"""ReLU on large host arrays, in one pass each way and into recycled memory."""

import numpy as np

from . import buffers, jit


@jit.compiled
def _forward_loop(x: np.ndarray, y: np.ndarray) -> None:
    zero = x.dtype.type(0)
    for i in range(len(x)):
        y[i] = zero if x[i] <= zero else x[i]


@jit.compiled
def _backward_loop(dy: np.ndarray, y: np.ndarray, dx: np.ndarray) -> None:
    for i in range(len(y)):
        dx[i] = dy[i] * (y[i] > 0)


def _compiles(out: np.ndarray, *inputs: np.ndarray) -> bool:
    """Whether all lie in memory as ``out`` does, so that one flat loop walks them."""
    alike = all(
        (x.shape, x.strides, x.dtype) == (out.shape, out.strides, out.dtype) for x in inputs
    )
    return alike and out.itemsize >= 4 and jit.available(out.size)


def forward(x: np.ndarray) -> np.ndarray:
    y = buffers.empty_like(x)
    if not _compiles(y, x):
        return np.maximum(x, 0, out=y)
    _forward_loop(x.ravel("K"), y.ravel("K"))
    return y


def backward(dy: np.ndarray, y: np.ndarray) -> np.ndarray:
    dx = buffers.empty_like(y)
    if not _compiles(dx, dy, y):
        return np.multiply(dy, y > 0, out=dx)
    _backward_loop(dy.ravel("K"), y.ravel("K"), dx.ravel("K"))
    return dx
