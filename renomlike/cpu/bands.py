"""Band matrices applied along the axes of a host image, as resizing and average pooling are."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..base import layout
from ..base.dtypes import FLOAT64, promote
from . import buffers, copies, jit, scalars, threads
from .blocks import FEW_TERMS
from .crew import Team, share
from .fused import widened

_VECTOR = 8  # Fewer columns or terms fill none.


class Band(NamedTuple):
    """``y[j] = sum(weights[j, k] * x[first[j] + k] for k in range(counts[j]))``.

    A single row of weights serves every j.
    """

    first: np.ndarray
    counts: np.ndarray
    weights: np.ndarray


@threads.compiled
def _loop(team: Team, x: np.ndarray, y: np.ndarray, band: Band) -> None:
    (before, m, after), (first, counts, weights) = y.shape, band
    rows, step = share(team, before * m), np.uint64(len(weights) > 1)
    for b in range(rows.start // m, -(-rows.stop // m)):
        these = range(np.uint64(max(rows.start - b * m, 0)), np.uint64(min(rows.stop - b * m, m)))
        if after >= _VECTOR:
            for j in these:
                for k in range(max(counts[j], 1)):
                    weight, i = weights[j * step, k], np.uint64(first[j] + k)
                    for a in range(after):
                        term = weight * x[b, i, a] if counts[j] else weight - weight
                        y[b, j, a] = y[b, j, a] + term if k else term
        elif after == 1 and weights.shape[1] >= 2 * _VECTOR:
            for j in these:
                total, i = 0.0, np.uint64(first[j])
                for k in range(np.uint64(counts[j])):
                    term = weights[j * step, k] * x[b, i + k, 0]
                    total = scalars.add_in_any_order(total, term)
                y[b, j, 0] = total
        else:
            for a in range(after):
                for j in these:
                    total, i = 0.0, np.uint64(first[j])
                    for k in range(np.uint64(counts[j])):
                        total += weights[j * step, k] * x[b, i + k, a]
                    y[b, j, a] = total


def _times(x: np.ndarray, band: Band) -> np.ndarray:
    """Along the middle one of three axes."""
    shape = len(x), len(band.first), x.shape[2]
    dtype = promote(x.dtype, FLOAT64) if band.weights.shape[1] > FEW_TERMS else x.dtype
    weights = band.weights.astype(dtype)
    if dtype.char in "fd" and jit.available(work := max(x.size, math.prod(shape))):
        _loop(work, x, y := buffers.empty(shape, dtype), band._replace(weights=weights))
        return y
    y = buffers.zeros(shape, dtype)
    for k, column in enumerate(weights.T):
        term = np.take(x, band.first + k, 1, mode="clip")
        term[:, band.counts <= k] = 0
        y += term * column[:, None]
    return y


def apply(image: np.ndarray, bands: Mapping[int, Band]) -> np.ndarray:
    """Each band along its spatial axis, counted from 1. The result is channels-last."""
    order = layout.channels_last(image.ndim)
    x = copies.row_major(widened(image).transpose(order))
    # The fastest axis costs most for each element, so its turn comes when the image is smallest.
    growing = [axis for axis in sorted(bands) if len(bands[axis].first) > x.shape[axis]]
    for axis in sorted(bands.keys() - growing) + growing[::-1]:
        before, n, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        y = _times(x.reshape(math.prod(before), n, math.prod(after)), bands[axis])
        x = y.reshape(*before, y.shape[1], *after)
    return x.transpose(layout.inverse(order)).astype(image.dtype, copy=False)
