"""Moving the next batch to the GPU while this one is computed."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from .. import config
from ..base import trees
from ..core import Node
from ..cuda import arrays, runtime
from ..cuda.runtime.prefetch import Uploader
from ..transforms.capture.boundary import as_argument


def prefetch(batches: Iterable[Any]) -> Iterator[Any]:
    """Yield the batches on the GPU, uploading each one during the step before it.

    Float arrays become Nodes that take no gradient, and integer and boolean arrays become
    GPUValues. Anything else, and everything on the CPU, passes through.

    Args:
        batches: Each is an array, or arrays in lists, tuples and dicts. It is read one batch ahead.

    Example:
        >>> data = rm.NdarrayDistributor(np.ones((6, 2)), np.arange(6))
        >>> [x.shape for x, labels in rm.prefetch(data.batch(4))]
        [(4, 2), (2, 2)]
    """
    return _uploaded(iter(batches))


def _uploaded(batches: Iterator[Any]) -> Iterator[Any]:
    if not runtime.active:
        for batch in batches:  # Not `yield from`, which would close the caller's generator.
            yield batch
        return
    uploader = Uploader()

    def send(array: np.ndarray) -> Any:
        if isinstance(array, Node) or array.dtype.kind not in "fiub":
            return array
        if np.ma.is_masked(array):
            arrays.as_floats("prefetch", array, config.precision)  # Refuses it.
        dtype = config.precision if array.dtype.kind == "f" else array.dtype.newbyteorder("=")
        return as_argument(uploader.send(array, dtype))

    def start() -> tuple[Any, Any] | Exception:
        try:
            return trees.map_leaves(send, next(batches), np.ndarray), uploader.seal()
        except Exception as error:  # It is raised in its turn, after the batch before it.
            return error

    try:
        following = start()
        while not isinstance(following, Exception):
            (batch, ticket), following = following, start()
            uploader.receive(ticket)
            yield batch
        if not isinstance(following, StopIteration):
            raise following
    finally:
        uploader.close()
