"""ReNom's ``plain += node``, which leaves the array alone and gives a new Node."""

from typing import Any

import numpy as np

from ..core import Node, dispatch


def rebind(ufunc: np.ufunc, inputs: tuple, plain: np.ndarray) -> Any:
    """The ufunc's result, if ``out`` is its first input; else NotImplemented."""
    if plain is not inputs[0] or isinstance(plain, Node):
        return NotImplemented
    if dispatch.would_lose_gradient(inputs):
        if isinstance(plain.base, np.ndarray) and plain.size < plain.base.size:  # `a[i] += node`
            dispatch.report_assignment(inputs)
    elif type(plain) is not np.ndarray:  # What `np.zeros_like(node)` gave must stay writable.
        return NotImplemented
    result = ufunc(*inputs)  # `a[ids] += node` goes on to read its host memory.
    return result._real_on_host() if isinstance(result, Node) and not result._tracked else result
