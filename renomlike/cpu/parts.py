"""Sharing among threads what NumPy and SciPy do in one: lines, matrices or single elements."""

from collections.abc import Callable, Container
from typing import Any

import numpy as np

from . import buffers, jit, threads

_CACHED = 1 << 20  # Bytes.


def in_parts(
    function: Callable[..., Any], *values: Any, whole: Container[int] = (), cost: int
) -> Any:
    """``function(*values)``, an array or a tuple of them, from calls on slices of one axis.

    Args:
        function: What it gives for a slice is that slice of its results.
        values: Numbers, and arrays that broadcast but for their ``whole`` axes. Nodes and device
            arrays go straight to the function.
        whole: The axes that cannot be cut, counted from the end.
        cost: How many additions an element takes as long as.
    """
    largest = max(values, key=lambda x: getattr(x, "size", 0))
    work = cost * largest.size if type(largest) is np.ndarray else 0
    if work < 2 * threads.TASK_GRAIN or not jit.available(work) or (size := threads.count()) < 2:
        return function(*values)
    lengths = [1 if axis in whole else n for axis, n in enumerate(largest.shape, -largest.ndim)]
    # Each call has its own preparation, such as an FFT's tables.
    enough = max(threads.PIECES_EACH * size, largest.nbytes // _CACHED)
    count = min(max(lengths), work // threads.TASK_GRAIN, threads.PARTS, enough)
    if count < 2 or not all(type(x) is np.ndarray or np.isscalar(x) for x in values):
        return function(*values)
    # The slowest in memory, so that a part lies together.
    axis = max(range(-largest.ndim, 0), key=lambda a: (lengths[a] >= count, largest.strides[a]))
    n, place = lengths[axis], max(map(np.ndim, values)) + axis
    results: dict[int | None, np.ndarray] = {}

    def compute(k: int) -> None:
        cut = slice(k * n // count, (k + 1) * n // count)
        index = ..., cut, *[slice(None)] * (-1 - axis)
        found = function(
            *[x[index] if np.ndim(x) >= -axis and x.shape[axis] == n else x for x in values]
        )
        for key, part in enumerate(found) if isinstance(found, tuple) else [(None, found)]:
            if key not in results:
                shape = *part.shape[:place], n, *part.shape[place + 1 :]
                results.setdefault(key, buffers.empty(shape, part.dtype))
            results[key][*[slice(None)] * place, cut] = part

    threads.each(compute, range(count), work)
    return results[None] if None in results else tuple(results[j] for j in range(len(results)))
