"""Casts between float types. NumPy uses one thread, and for float16 several branches an element."""

import numpy as np

from ..base.dtypes import FLOAT16, FLOAT32, FLOAT64
from . import buffers, jit, threads
from .crew import Team, share

_SHARED = 8 * threads.LOOP_GRAIN  # Elements.
_REBIAS = (127 - 15) << 23
_SMALLEST_NORMAL, _BEYOND, _INFINITY = (127 - 14) << 23, (127 + 16) << 23, 255 << 23  # As float32.


@threads.compiled
def _widen_loop(team: Team, x: np.ndarray, y: np.ndarray) -> None:
    for i in share(team, len(x)):
        bits = np.int32(x[np.uint64(i)])
        size = np.int32(bits & 0x7FFF)
        normal = np.int32((size << 13) + (2 * _REBIAS if size >= 0x7C00 else _REBIAS))
        tiny = np.float32(np.float32(size) * np.float32(2.0**-24)).view(np.int32)
        y[np.uint64(i)] = (tiny if size < 0x400 else normal) | (bits & 0x8000) << 16


@threads.compiled
def _narrow_loop(team: Team, x: np.ndarray, y: np.ndarray) -> None:
    """To the nearest, and at a tie to the even one."""
    for i in share(team, len(x)):
        bits = x[np.uint64(i)]
        size = np.int32(bits & 0x7FFFFFFF)
        normal = np.int32(size - _REBIAS + 0xFFF + (size >> 13 & 1)) >> 13
        # Beside 0.5 the last place is that of a subnormal float16, so this sum rounds it.
        tiny = np.float32(size.view(np.float32) + np.float32(0.5)).view(np.int32) & 0x7FF
        huge = 0x7E00 if size > _INFINITY else 0x7C00
        half = tiny if size < _SMALLEST_NORMAL else normal if size < _BEYOND else huge
        y[np.uint64(i)] = half | bits >> 16 & 0x8000


@threads.compiled
def _convert_loop(team: Team, x: np.ndarray, y: np.ndarray) -> None:
    for i in share(team, len(x)):
        y[np.uint64(i)] = x[np.uint64(i)]


_LOOPS = {(FLOAT16, FLOAT32): _widen_loop, (FLOAT32, FLOAT16): _narrow_loop}


def cast(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """``x.astype(dtype)``."""
    is_shared = x.size >= _SHARED and {x.dtype, dtype} == {FLOAT32, FLOAT64}
    loop = _convert_loop if is_shared else _LOOPS.get((x.dtype, dtype))
    if loop is None or not (x.flags.forc and jit.available(x.size)):
        return x.astype(dtype)
    ends = x.ravel("K"), (y := buffers.empty([x.size], dtype))
    loop(x.size, *(end if is_shared else end.view(f"i{end.itemsize}") for end in ends))
    return y.reshape(x.shape, order="C" if x.flags.c_contiguous else "F")
