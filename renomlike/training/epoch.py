"""One pass over a distributor, which a resumed run or another rank can repeat."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..data.distributor import NdarrayDistributor
from ..data.prefetch import prefetch
from .parallel import DataParallel


def random_state() -> Any:
    return np.random.get_state(legacy=False)


@contextlib.contextmanager
def _drawing_from(state: Any) -> Iterator[None]:
    own = random_state()
    np.random.set_state(state)
    try:
        yield
    finally:
        np.random.set_state(own)


class Batches:
    """Inside ``with``, yields ``(x, y, (rows, share))``: this rank's rows, and their share of all.

    Args:
        data: Anything with a method ``batch(batch_size, shuffle)``.
        size: Rows per batch, over all ranks.
        shuffle: Passed on to ``data``.
        parallel: The ranks to share each batch among, if any.
        ahead: Whether to `prefetch`.
        first: How many batches to skip.
        state: NumPy's random state to draw the order from, in place of the present one.
    """

    def __init__(
        self,
        data: Any,
        size: int,
        shuffle: bool,
        parallel: DataParallel | None,
        ahead: bool,
        first: int = 0,
        state: Any = None,
    ) -> None:
        self._parallel, self._ahead = parallel, ahead
        with contextlib.nullcontext() if state is None else _drawing_from(state):
            if getattr(data.batch, "__func__", None) is NdarrayDistributor.batch:
                self._source = self._pairs = data._batches(size, shuffle, None, first)
            else:  # A generator draws its order when it is first asked for a batch.
                self._source = iter(data.batch(size, shuffle))
                started = [] if first else list(itertools.islice(self._source, 1))
                for _ in itertools.islice(self._source, first):
                    pass  # Later batches draw from the present state, as in an unbroken run.
                self._pairs = itertools.chain(started, self._source)

    def _part(self, pair: Any) -> tuple[Any, Any, tuple[int, float]]:
        x, y = pair
        total = len(x[0] if isinstance(x, tuple) else x)
        if self._parallel is None:
            return x, y, (total, 1.0)
        x, y = self._parallel.shard(x, y)
        rows = self._parallel._rows
        return x, y, (rows, rows / total)

    def __enter__(self) -> Iterator[Any]:
        parts = map(self._part, self._pairs)
        self._parts = prefetch(parts) if self._ahead else parts
        return self._parts

    def __exit__(self, *error: object) -> None:
        for iterator in (self._parts, self._source):  # A traceback would keep their threads alive.
            if hasattr(iterator, "close"):
                iterator.close()
