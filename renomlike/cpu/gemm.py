"""``np.matmul``, cut into blocks that the crew shares. Each is a call of NumPy's own C loop.

BLAS has threads too, but after each product they spin for 0.1 s on the cores that the crew needs,
and all of them wait for one that is late. So BLAS gets one thread, and the crew is the only pool.
"""

import ctypes
import functools
import math

import numpy as np

from ..base.layout import Shape
from . import blas, buffers, jit, threads
from .crew import Team, call_c, share

RECYCLED = 1 << 19  # Elements of a result. The allocator reuses smaller ones sooner than we do.
_CONTENDED = 4096  # Multiplications below which threads mostly wait for one another inside BLAS.
_TYPES = frozenset(map(np.dtype, "fdFD"))
_FEW_PIECES = 5  # Handing out so few takes as long as it saves.
_LONG = 1 << 25  # Work that takes one thread long enough to repay the spin of BLAS's.
_ALIGNED = 16  # Rows or columns. BLAS is slower at the ragged edge of a block.


class _Ufunc(ctypes.Structure):
    """The start of ``PyUFuncObject``, as NumPy's C API documents it."""

    _fields_ = (
        ("head", ctypes.c_byte * object.__basicsize__),
        ("counts", ctypes.c_int * 4),
        ("functions", ctypes.POINTER(ctypes.c_int64)),
    )


@functools.cache
def _loop_for(dtype: np.dtype) -> int:
    """The address of the C function that ``np.matmul`` calls."""
    place = np.matmul.types.index(f"{dtype.char}{dtype.char}->{dtype.char}")
    return _Ufunc.from_address(id(np.matmul)).functions[place]


@jit.inlined()
def _edge(length: int, part: int, parts: int) -> int:
    return min(-(-length // _ALIGNED) * part // parts * _ALIGNED, length)


@threads.compiled
def _blocks_loop(
    team: Team, loop: int, origins: tuple, sizes: tuple, table: np.ndarray, calls: np.ndarray
) -> None:
    """Each piece writes the loop's arguments in a row of calls: addresses, lengths and strides."""
    many, m, k, n, stacks, rows, columns = sizes
    for piece in share(team, len(calls)):
        stack, row, column = piece // (rows * columns), piece // columns % rows, piece % columns
        top, left, call = _edge(m, row, rows), _edge(n, column, columns), calls[piece]
        height, width = _edge(m, row + 1, rows) - top, _edge(n, column + 1, columns) - left
        call[3], call[4], call[5], call[6] = 1, height, k, width
        for matrix in range(stack * many // stacks, (stack + 1) * many // stacks):
            for j in range(3):
                strides, rest = table[j], matrix
                call[j] = origins[j] + (j != 1) * top * strides[-2] + (j != 0) * left * strides[-1]
                call[7 + j], call[10 + 2 * j], call[11 + 2 * j] = 0, strides[-2], strides[-1]
                for axis in range(len(strides) - 3, -1, -1):
                    rest, place = divmod(rest, table[3, axis])
                    call[j] += place * strides[axis]
            if height and width:
                call_c(loop, (call.ctypes.data, call[3:].ctypes.data, call[7:].ctypes.data, 0))


@functools.lru_cache(maxsize=1024)
def _cuts(many: int, m: int, n: int, pieces: int) -> tuple[int, int, int]:
    """Into how many parts to cut a stack, its rows and its columns. Each block copies its own
    parts of both factors, so whole matrices are best, and then square blocks."""
    stacks = pieces if many >= 4 * pieces else math.gcd(many, pieces)
    rest = pieces // stacks
    rows = min((r for r in range(rest, 0, -1) if rest % r == 0), key=lambda r: m / r + n * r / rest)
    return stacks, rows, rest // rows


def _strides(x: np.ndarray, ndim: int) -> Shape:
    """As it is broadcast along the stack."""
    if ndim == 2:
        return x.strides
    own = [stride * (n > 1) for n, stride in zip(x.shape[:-2], x.strides, strict=False)]
    return (*[0] * (ndim - x.ndim), *own, *x.strides[-2:])


def product(a: np.ndarray, b: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """``np.matmul`` of matrices, or of stacks of them."""
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if a.ndim + b.ndim > 4 else ()
    (m, k), n, many = a.shape[-2:], b.shape[-1], math.prod(stack)
    work = many * (m * k * n // threads.PRODUCTS + (m * k + k * n + m * n) // 4)
    most = work // threads.LOOP_GRAIN + 1
    pays = most > 1 and m * k * n >= _CONTENDED and a.dtype == b.dtype and a.dtype in _TYPES
    if not (pays and jit.available(work) and blas.can_be_held() and (size := threads.count()) > 1):
        return np.matmul(a, b, out)
    pieces = min(most, size)
    cuts = _cuts(many, m, n, pieces)
    # Uncut, x @ x.T takes half the work and is exactly symmetric.
    is_gram = m == n and a.strides[-2:] == b.strides[:-3:-1] and np.may_share_memory(a, b)
    if (is_gram and cuts[0] < pieces) or not (a.flags.aligned and b.flags.aligned):
        return blas.serially(np.matmul, a, b, out) if work < _LONG else np.matmul(a, b, out)
    if most <= _FEW_PIECES:
        return blas.serially(np.matmul, a, b, out)
    allocate = buffers.empty if many * m * n >= RECYCLED else np.empty
    y = allocate((*stack, m, n), a.dtype) if out is None else out
    origins = a.ctypes.data, b.ctypes.data, y.ctypes.data
    table = np.array([_strides(a, y.ndim), _strides(b, y.ndim), y.strides, y.shape])
    arguments = origins, (many, m, k, n, *cuts), table, np.empty((pieces, 16), np.int64)
    blas.serially(_blocks_loop, pieces * threads.LOOP_GRAIN, _loop_for(a.dtype), *arguments)
    return y
