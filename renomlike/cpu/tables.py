"""Smooth functions of a float32, read from tables of quintics that are fitted to them in 64 bits.

A number's first 16 bits name its piece, and the rest are its place there. Where a quintic is not
good to an eighth of the last place, as round a root or a pole, the function itself is called.
"""

import functools
from collections.abc import Callable

import numpy as np

from ..base.dtypes import FLOAT32, FLOAT64
from . import buffers, jit, threads
from .crew import Team, share
from .parts import in_parts

Function = Callable[[np.ndarray], np.ndarray]

_LEAST = 1 << 14  # Elements. A table costs as much as 90,000 do, once.
_FIRST, _PIECES = (127 - 20) << 7, 32 << 7  # For each sign: from 2**-20 up to 2**12.
_TERMS, _PLACES = 6, np.linspace(0, 1, 11)
_TOLERANCE = 2.0**-27


@functools.lru_cache(maxsize=32)
def _table(function: Function) -> np.ndarray:
    """Coefficients by sign and piece, highest first, or NaN. Then come all others, and 0."""
    starts = np.arange(_FIRST, _FIRST + _PIECES + 1, dtype=np.int32) << 16
    edges = starts.view(FLOAT32).astype(FLOAT64)
    sizes = edges[:-1, None] + np.diff(edges)[:, None] * _PLACES
    powers = np.vander(_PLACES, _TERMS)
    with np.errstate(all="ignore"):
        values = function(np.stack([sizes, -sizes]))
        quintics = values @ np.linalg.pinv(powers).T
        error = abs(quintics @ powers.T - values).max(-1)
        least = np.maximum(values.min(-1), -values.max(-1))  # It is negative if the sign changes.
        quintics[~(error <= _TOLERANCE * least)] = np.nan
        table = np.pad(quintics, ((0, 0), (0, 2), (0, 0)), constant_values=np.nan)
        table[:, -1] = function(np.array([[0.0], [-0.0]]))  # Its place is 0, so any terms will do.
    return table


@threads.compiled
def _loop(team: Team, table: np.ndarray, bits: np.ndarray, y: np.ndarray) -> None:
    for i in share(team, len(y)):
        word = np.int64(bits[np.uint64(i)])
        piece = min(np.uint64((word >> 16 & 0x7FFF) - _FIRST), np.uint64(_PIECES))
        piece += np.uint64(word & 0x7FFFFFFF == 0)
        sign, t = np.uint64(word >> 31), (word & 0xFFFF) * 2.0**-16
        value = table[sign, piece, 0]
        for term in range(1, _TERMS):
            value = value * t + table[sign, piece, term]
        y[np.uint64(i)] = value


def applies(x: object) -> bool:
    return (
        type(x) is np.ndarray and x.dtype == FLOAT32 and x.size >= _LEAST and jit.available(x.size)
    )


def evaluate(function: Function, x: np.ndarray) -> np.ndarray:
    """``function(x)``, computed as if in 64 bits. It has to be the same object on each call."""
    y = buffers.empty_like(x := x if x.flags.forc else x.copy("K"))
    given, found = x.ravel("K"), y.ravel("K")
    _loop(4 * x.size, _table(function), given.view(np.uint32), found)
    if len(missed := np.flatnonzero(np.isnan(found))):
        with np.errstate(over="ignore"):
            found[missed] = in_parts(function, given[missed].astype(FLOAT64), cost=8)
    return y
