"""``np.matmul``, cut into blocks that the crew shares. Each is a call of NumPy's own C loop.

BLAS has threads too, but after each product they spin for 0.1 s on the cores that the crew needs,
and all of them wait for one that is late. So BLAS gets one thread, and the crew is the only pool.
"""

import ctypes
import functools
import math

import numpy as np

from ..base.layout import Shape
from . import buffers, crew, jit, threads

RECYCLED = 1 << 19  # Elements of a result. The allocator reuses smaller ones sooner than we do.
_CONTENDED = 4096  # Multiplications below which threads mostly wait for one another inside BLAS.
_ALIGNED = 16  # Rows or columns. BLAS is slower at the ragged edge of a block.


class _Ufunc(ctypes.Structure):
    """The start of ``PyUFuncObject``, as NumPy's C API documents it."""

    _fields_ = (
        ("head", ctypes.c_byte * object.__basicsize__),
        ("counts", ctypes.c_int * 4),
        ("functions", ctypes.POINTER(ctypes.c_int64)),
    )


_LOOPS = {
    np.dtype(t): _Ufunc.from_address(id(np.matmul)).functions[np.matmul.types.index(f"{t}{t}->{t}")]
    for t in "fdFD"
}


@jit.compiled
def _calls_loop(team: crew.Team, loop: int, origins: tuple, calls: np.ndarray) -> None:
    for i in crew.share(team, len(calls)):
        for j in range(3):
            calls[i, j] += origins[j]
        row = calls.ctypes.data + i * calls.strides[0]
        crew.call_c(loop, (row, row + 8 * 3, row + 8 * 7, 0))


def _cuts(lengths: list[int], pieces: int) -> list[int]:
    """Into how many parts to cut a stack, its rows and its columns. Each block copies its own
    parts of both factors, so whole matrices are best, and then square blocks."""
    matrices, m, n = lengths
    if matrices >= 4 * pieces:
        return [pieces, 1, 1]
    down = math.gcd(matrices, pieces)
    rest = pieces // down
    rows = min((r for r in range(rest, 0, -1) if rest % r == 0), key=lambda r: m / r + n * r / rest)
    return [down, rows, rest // rows]


@functools.lru_cache(maxsize=1024)
def _calls(shapes: tuple[Shape, ...], strides: tuple[Shape, ...], pieces: int) -> np.ndarray:
    """A row for each call of the loop: offsets in a, b and y; the number of matrices, m, k and n;
    the steps from matrix to matrix; and those within each."""
    *stack, m, n = (1, *shapes[2])
    steps = np.zeros((len(stack) + 2, 3), np.int64)
    for column, shape, own in zip(steps.T, shapes, strides, strict=True):
        column[-len(shape) :] = [step * (size > 1) for size, step in zip(shape, own, strict=True)]
    steps[-2, 1] = steps[-1, 0] = 0  # These run along k, which is not cut.
    inner = stack.index(max(stack))
    parts = [*stack, 1, 1]
    lengths = [math.prod(stack), m, n]
    down, parts[-2], parts[-1] = _cuts(lengths, pieces)
    parts[inner] = min(down // math.gcd(down, lengths[0] // stack[inner]), stack[inner])
    units = np.array([1] * len(stack) + [_ALIGNED] * 2)
    sizes, places = np.array([*stack, m, n]), np.indices(parts).reshape(len(parts), -1).T
    starts, stops = (
        np.minimum(-(-sizes // units) * (places + end) // parts * units, sizes) for end in (0, 1)
    )
    calls = np.empty((len(places), 16), np.int64)
    calls[:, :3], calls[:, [3, 4, 6]] = starts @ steps, (stops - starts)[:, [inner, -2, -1]]
    calls[:, 5], calls[:, 7:10] = shapes[0][-1], steps[inner]
    calls[:, 10:] = [step for own in strides for step in own[-2:]]
    return calls[(stops > starts).all(1)]


def product(a: np.ndarray, b: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """``np.matmul`` of matrices, or of stacks of them."""
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if a.ndim + b.ndim > 4 else ()
    (m, k), n = a.shape[-2:], b.shape[-1]
    work = math.prod(stack) * max(m * k * n // threads.PRODUCTS, (m * k + k * n + m * n) // 4)
    loop = _LOOPS.get(a.dtype) if a.dtype == b.dtype and m * k * n >= _CONTENDED else None
    most = min(work // threads.LOOP_GRAIN + 1, crew.MOST_PIECES)
    if not (idle := loop and most > 1 and jit.available(work) and threads.idle_crew(most)):
        return np.matmul(a, b, out=out)
    allocate = buffers.empty if math.prod(stack) * m * n >= RECYCLED else np.empty
    y = allocate((*stack, m, n), a.dtype) if out is None else out
    origins = a.ctypes.data, b.ctypes.data, y.ctypes.data
    # NumPy does half the work for x @ x.T, and makes it exactly symmetric.
    if origins[0] == origins[1] or not (a.flags.aligned and b.flags.aligned):
        return np.matmul(a, b, out=y)
    team = idle[0].board, 0, min(most, idle[1])
    calls = _calls((a.shape, b.shape, y.shape), (a.strides, b.strides, y.strides), team[2])
    threads.with_blas(*idle, _calls_loop, team, loop, origins, calls.copy())
    return y
