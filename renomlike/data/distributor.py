"""Cutting a data set into batches, splits and folds."""

import copy
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from numbers import Integral
from typing import Any, Self

import numpy as np

from .. import config
from ..base import trees
from ..cuda import runtime
from ..layers.arguments import FixedArguments
from ..layers.parametrized import positive
from .batches import map_columns
from .prefetch import prefetch
from .sources import Collate, Pair, Source, digest
from .workers import in_processes, on_thread

Transform = Callable[[np.ndarray, np.ndarray, np.random.Generator], Pair]
Transforms = Transform | Sequence[Transform] | None


class NdarrayDistributor(FixedArguments):
    """Inputs and targets, served in batches.

    ``data[i]`` is an item and ``data[a:b]`` is a distributor. Slices, splits and folds share the
    data and the transform; only the rows of a batch are ever copied.

    Args:
        x: An array, memory-mapped or sparse too, a pandas object, anything with ``len`` and
            ``[i]``, or a tuple or dict of these. Rows may be tuples and dicts too. A batch is
            nested alike, and each array in it is dense and keeps its type.
        y: The same, for the targets. Without it each ``x[i]`` is a whole item, such as a pair.
        transform: ``transform(x, y, rng)``, which returns the batch's new ``(x, y)``, or a list of
            such functions. It runs in the background, and repeats from the seed if it draws only
            from ``rng``.
        collate: Makes a batch from a list of items, as a `PadCollate` does. By default they are
            stacked.
        workers: How many processes read, collate and transform the batches.

    Example:
        >>> data = rm.NdarrayDistributor(np.ones((10, 3)), np.arange(10))
        >>> train, test = data.split(0.7)
        >>> [len(x) for x, y in train.batch(4)], len(test)
        ([4, 3], 3)
    """

    _workers, _threaded = 0, True

    def __init__(
        self,
        x: Any,
        y: Any = None,
        transform: Transforms = None,
        *,
        collate: Collate | None = None,
        workers: int = 0,
    ) -> None:
        self._source = Source(type(self).__name__, x, y, collate)
        self._workers = positive(self, "workers", workers, 0)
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

    def with_transform(self, transform: Transforms) -> Self:
        """The same rows with another transform, or with none."""
        other = copy.copy(self)
        other._set_transform(transform)
        return other

    def __len__(self) -> int:
        return self._source.x.length if self._rows is None else len(self._rows)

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
        row = row if self._rows is None else int(self._rows[row])
        if self._source.collate is not None:
            return self._source.item(row)
        return map_columns(lambda column: column[0], self._source.take(np.array([row])))

    @property
    def x(self) -> Any:
        """All inputs, untransformed: the array itself if it is whole, or else a copy."""
        return self._column(0)

    @property
    def y(self) -> Any:
        """All targets, like `x`."""
        return self._column(1)

    def _column(self, index: int) -> Any:
        if self._source.y is None or self._source.collate is not None:
            return self._as_pair(self.data(), "x and y need")[index]
        side = self._source.sides[index]
        whole = self._rows is None and all(isinstance(a, np.ndarray) for a in side.arrays)
        return side.map(lambda array: array) if whole else side.take(self._positions(), (index,))

    def _as_pair(self, batch: Any, need: str) -> tuple[Any, Any]:
        if not (isinstance(batch, tuple | list) and len(batch) == 2):
            raise TypeError(
                f"{type(self).__name__}: {need} items (x, y), but a batch is a "
                f"{type(batch).__name__}, not a pair; return pairs, or pass the targets as y"
            )
        return batch[0], batch[1]

    def data(self) -> Any:
        """All rows as one batch, untransformed: usually ``(x, y)``."""
        if self._source.y is None or self._source.collate is not None:
            return self._source.take(self._positions())
        return self.x, self.y

    def batch(
        self,
        batch_size: int,
        shuffle: bool = True,
        steps: int | None = None,
        *,
        drop_last: bool = False,
    ) -> Iterator[Any]:
        """Yield ``(x, y)``, or batches nested as the items are, for one pass over the rows.

        Args:
            batch_size: Rows per batch. The last batch may be short.
            shuffle: Use a new order, from one call of ``np.random.permutation``.
            steps: Yield this many batches, going round the same order again if need be.
            drop_last: Leave out a short batch.
        """
        return self._batches(batch_size, shuffle, steps, drop_last)

    def _batches(
        self,
        size: int,
        shuffle: bool,
        steps: int | None = None,
        drop_last: bool = False,
        first: int = 0,
        epoch: int | None = None,
    ) -> Iterator[Any]:
        """`batch`, from batch number ``first`` on. All of its global random draws happen now."""
        size = positive(self, "batch_size", size)
        count = len(self) // size if drop_last else -(-len(self) // size)
        steps = count if steps is None else steps and positive(self, "steps", steps)
        if steps and not count:
            raise ValueError(f"{type(self).__name__}: has no rows for {steps} steps; add data")
        if not self._transforms and self._source.collate is None:
            for side in self._source.sides:
                side.require_numbers(type(self).__name__)
        order, numbers, seed = self._order(shuffle), range(first, steps), 0
        if self._transforms or (self._workers and not shuffle and epoch is None):
            seed = int(np.random.randint(2**31))
        elif self._workers:  # Without a draw, so that the rest of the run is as without workers.
            seed = digest([order, epoch])
        load = functools.partial(self._load, order, size, count, seed)
        if self._workers:
            return in_processes(load, numbers, self._workers, seed)
        if self._threaded and (self._transforms or not self._source.in_memory):
            return on_thread(load, numbers)
        return (load(number) for number in numbers)

    def _load(self, order: np.ndarray, size: int, count: int, seed: int, number: int) -> Any:
        start = number % count * size
        batch = self._source.take(order[start : start + size])
        if self._transforms:
            rng, batch = (
                np.random.default_rng([seed, number]),
                self._as_pair(batch, "transforms need"),
            )
            for transform in self._transforms:
                batch = transform(*batch, rng)
                if not (isinstance(batch, tuple) and len(batch) == 2):
                    raise TypeError(
                        f"{type(self).__name__}: the transform {transform!r} returned a "
                        f"{type(batch).__name__}; return the tuple (x, y)"
                    )
        return batch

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

    def __init__(self, x: Any, y: Any = None, transform: Transforms = None, **options: Any) -> None:
        super().__init__(x, y, transform, **options)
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

    def __init__(self, x: Any, y: Any = None, transform: Transforms = None, **options: Any) -> None:
        if not runtime.active:
            raise ValueError(
                "GPUDistributor: CUDA is not active; call set_cuda_active(True) first, or use "
                "NdarrayDistributor with rm.prefetch, which serves both devices"
            )
        super().__init__(x, y, transform, **options)

    def _batches(self, *args: Any, **options: Any) -> Iterator[Any]:
        return _as_device_nodes(super()._batches(*args, **options))


def _as_floats(array: np.ndarray) -> np.ndarray:
    return np.asarray(array, config.precision)


def _as_device_nodes(batches: Any) -> Iterator[Any]:
    with closing(batches):
        yield from prefetch(trees.map_leaves(_as_floats, batch, np.ndarray) for batch in batches)
