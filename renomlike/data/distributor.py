"""Cutting a data set into batches, splits and folds."""

import copy
import functools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from numbers import Integral
from typing import Any, Self

import numpy as np

from .. import config
from ..cuda import runtime
from ..layers.parametrized import positive
from .prefetch import prefetch
from .sources import Pair, Source, take

Transform = Callable[[np.ndarray, np.ndarray, np.random.Generator], Pair]
_AHEAD = 2


def _in_background(load: Callable[[int], Pair], numbers: Iterable[int]) -> Iterator[Pair]:
    """``map(load, numbers)`` on a thread that ends with the iterator."""
    worker = ThreadPoolExecutor(1, "renomlike-batches")
    queued: deque[Future[Pair]] = deque()
    try:
        for number in numbers:
            queued.append(worker.submit(load, number))
            if len(queued) > _AHEAD:
                yield queued.popleft().result()
        while queued:
            yield queued.popleft().result()
    finally:
        worker.shutdown(cancel_futures=True)


class NdarrayDistributor:
    """Inputs and targets, served in batches.

    ``data[i]`` is a pair and ``data[a:b]`` is a distributor. Slices, splits and folds share the
    data and the transform; only the rows of a batch are ever copied.

    Args:
        x: An array, memory-mapped or not, a pandas object, or anything with ``len`` and ``[i]``.
        y: The same, for the targets. Without it each ``x[i]`` must be a pair.
        transform: ``transform(x, y, rng)``, which returns the batch's new ``(x, y)``, or a list of
            such functions. It runs in the background, and repeats from the seed if it draws only
            from ``rng``.

    Example:
        >>> data = rm.NdarrayDistributor(np.ones((10, 3)), np.arange(10))
        >>> train, test = data.split(0.7)
        >>> [len(x) for x, y in train.batch(4)], len(test)
        ([4, 3], 3)
    """

    def __init__(
        self, x: Any, y: Any = None, transform: Transform | Sequence[Transform] | None = None
    ) -> None:
        self._source = Source(type(self).__name__, x, y)
        self._rows: np.ndarray | None = None  # None stands for all, in order.
        self._set_transform(transform)

    def _set_transform(self, transform: Any) -> None:
        steps = transform if isinstance(transform, list | tuple) else [transform]
        self._transforms = [] if transform is None else list(steps)
        if not all(map(callable, self._transforms)):
            raise TypeError(
                f"{type(self).__name__}: transform must be a function of (x, y, rng) or a list of "
                f"them, not {transform!r}"
            )

    def with_transform(self, transform: Transform | Sequence[Transform] | None) -> Self:
        """The same rows with another transform, or with none."""
        other = copy.copy(self)
        other._set_transform(transform)
        return other

    def __len__(self) -> int:
        return len(self._source.x if self._rows is None else self._rows)

    def _positions(self) -> np.ndarray:
        return np.arange(len(self)) if self._rows is None else self._rows

    def _order(self, shuffle: bool) -> np.ndarray:
        return self._positions()[np.random.permutation(len(self)) if shuffle else slice(None)]

    def _subset(self, rows: np.ndarray) -> Self:
        other = copy.copy(self)
        other._rows = rows
        return other

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, Integral):
            return self._subset(self._positions()[index].reshape(-1))
        if not -len(self) <= int(index) < len(self):
            raise IndexError(f"{type(self).__name__}: there is no row {index} among {len(self)}")
        row = int(index) % len(self)
        x, y = self._source.take(np.array([row if self._rows is None else self._rows[row]]))
        return x[0], y[0]

    @property
    def x(self) -> np.ndarray:
        """All inputs, untransformed: the array itself if it is whole, or else a copy."""
        return self._column(0)

    @property
    def y(self) -> np.ndarray:
        """All targets, like `x`."""
        return self._column(1)

    def _column(self, index: int) -> np.ndarray:
        if self._source.y is None:
            return self.data()[index]
        data = (self._source.x, self._source.y)[index]
        whole = self._rows is None and isinstance(data, np.ndarray)
        return data if whole else take(data, self._positions())

    def data(self) -> Pair:
        """``(x, y)``."""
        return self._source.take(self._positions()) if self._source.y is None else (self.x, self.y)

    def batch(
        self, batch_size: int, shuffle: bool = True, steps: int | None = None
    ) -> Iterator[Any]:
        """Yield ``(x, y)`` for one pass over the rows. The last batch may be short.

        Args:
            batch_size: Rows per batch.
            shuffle: Use a new order, from one call of ``np.random.permutation``.
            steps: Yield this many batches, going round the same order again if need be.
        """
        return self._batches(batch_size, shuffle, steps, 0)

    def _batches(self, size: int, shuffle: bool, steps: int | None, first: int) -> Iterator[Any]:
        """`batch`, from batch number ``first`` on. All of its global random draws happen now."""
        size = positive(self, "batch_size", size)
        count = -(-len(self) // size)
        steps = count if steps is None else steps and positive(self, "steps", steps)
        if steps and not count:
            raise ValueError(f"{type(self).__name__}: has no rows for {steps} steps; add data")
        order = self._order(shuffle)
        seed = int(np.random.randint(2**31)) if self._transforms else 0
        load = functools.partial(self._load, order, size, count, seed)
        if self._transforms or not self._source.in_memory:
            return _in_background(load, range(first, steps))
        return (load(number) for number in range(first, steps))

    def _load(self, order: np.ndarray, size: int, count: int, seed: int, number: int) -> Pair:
        start = number % count * size
        pair = self._source.take(order[start : start + size])
        if self._transforms:
            rng = np.random.default_rng([seed, number])
            for transform in self._transforms:
                pair = transform(*pair, rng)
                if not (isinstance(pair, tuple) and len(pair) == 2):
                    raise TypeError(
                        f"{type(self).__name__}: the transform {transform!r} returned a "
                        f"{type(pair).__name__}; return the tuple (x, y)"
                    )
        return pair

    def split(self, ratio: float = 0.8, shuffle: bool = True) -> Iterator[Self]:
        """Yield a distributor of ``int(len * ratio)`` rows, then one of all the others."""
        if not (isinstance(ratio, int | float | np.floating) and 0 <= ratio <= 1):
            raise ValueError(f"split: ratio must be from 0 to 1, not {ratio!r}")
        return map(self._subset, np.split(self._order(shuffle), [int(len(self) * ratio)]))

    def kfold(
        self, num: int = 4, overlap: bool = False, shuffle: bool = True
    ) -> Iterator[tuple[Self, Self]]:
        """Yield ``num`` pairs (train, test), whose test folds have up to ``ceil(len / num)`` rows.

        Args:
            num: How many folds.
            overlap: Shuffle again for each fold, so that test folds may share rows.
            shuffle: False keeps the rows in order.
        """
        size = math.ceil(len(self) / positive(self, "num", num))
        if num < 2 or size * (num - 1) >= len(self):
            raise ValueError(
                f"kfold: {num} folds of {size} out of {len(self)} rows leave a part empty; "
                "choose another num"
            )
        order = None if overlap else self._order(shuffle)

        def fold(start: int) -> tuple[Self, Self]:
            rows = self._order(shuffle) if order is None else order
            test = slice(start, start + size)
            return self._subset(np.delete(rows, test)), self._subset(rows[test])

        return map(fold, range(0, size * num, size))


class TimeSeriesDistributor(NdarrayDistributor):
    """An `NdarrayDistributor` whose x is (N, T, features).

    Example:
        >>> len(rm.TimeSeriesDistributor(np.ones((5, 7, 2)), np.ones((5, 1))))
        5
    """

    def __init__(
        self, x: Any, y: Any = None, transform: Transform | Sequence[Transform] | None = None
    ) -> None:
        super().__init__(x, y, transform)
        if len(self) and len(shape := (len(self), *np.shape(self[0][0]))) != 3:
            raise ValueError(
                f"TimeSeriesDistributor: x is {shape} but must be (N, T, features); "
                "for one feature pass x[..., None]"
            )


class GPUDistributor(NdarrayDistributor):
    """An `NdarrayDistributor` whose batches are Nodes on the GPU, through `prefetch`.

    Example:
        >>> if rm.cuda.has_cuda():
        ...     with rm.cuda.use_cuda():
        ...         x, y = next(rm.GPUDistributor(np.ones((5, 2)), np.ones((5, 1))).batch(4))
    """

    def __init__(
        self, x: Any, y: Any = None, transform: Transform | Sequence[Transform] | None = None
    ) -> None:
        if not runtime.active:
            raise ValueError(
                "GPUDistributor: CUDA is not active; call set_cuda_active(True) first, or use "
                "NdarrayDistributor with rm.prefetch, which serves both devices"
            )
        super().__init__(x, y, transform)

    def _batches(self, size: int, shuffle: bool, steps: int | None, first: int) -> Iterator[Any]:
        return _as_device_nodes(super()._batches(size, shuffle, steps, first))


def _as_device_nodes(batches: Any) -> Iterator[Any]:
    with closing(batches):
        yield from prefetch(
            tuple(np.asarray(array, config.precision) for array in pair) for pair in batches
        )
