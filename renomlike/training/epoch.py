"""One pass over the data, which a resumed run or another rank can repeat."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from ..data import randomness
from ..data.batches import as_numpy
from ..data.prefetch import prefetch
from ..data.sources import digest
from .feed import Feed, count_rows, split

if TYPE_CHECKING:
    from .trainer import Trainer


class Batch(NamedTuple):
    """This rank's part of a batch. A spare rank has a stand-in row, and ``rows`` is 0."""

    x: Any
    y: Any
    rows: int
    share: float


def _loaded(
    trainer: "Trainer",
    feed: Feed,
    training: bool,
    start: randomness.State | None,
    opened: Callable[[int], None] | None,
) -> Generator[Any, None, None]:
    shuffle, drop_last = training and trainer.shuffle, training and trainer.drop_last
    first, size = trainer.nth if training else 0, trainer.batch_size or 0
    with contextlib.ExitStack() as cleanup:
        with contextlib.nullcontext() if start is None else randomness.aside(start, feed.given):
            source: Any
            if feed.distributor is not None:
                epoch = trainer.epoch if training else -1
                source = feed.distributor._batches(size, shuffle, None, drop_last, first, epoch)
            else:
                source = feed.open(shuffle)
            if hasattr(source, "close") and source is not feed.given:
                cleanup.callback(source.close)  # A traceback would keep its threads alive.
            loaded: Iterator[Any] = map(as_numpy, source)
            if feed.distributor is None:
                loaded = (each for each in loaded if not drop_last or count_rows(each) >= size)
                # A generator draws its order when it is first asked for a batch.
                opening = list(itertools.islice(loaded, 1))
                if opened is not None:
                    opened(digest(opening))
                loaded = itertools.chain(opening, loaded)
                del opening
                for _ in itertools.islice(loaded, first):
                    pass  # Later batches draw from the present state, as in an unbroken run.
        yield from loaded


@contextlib.contextmanager
def batches(
    trainer: "Trainer",
    feed: Feed,
    training: bool = False,
    start: randomness.State | None = None,
    opened: Callable[[int], None] | None = None,
) -> Iterator[Iterator[Batch]]:
    """This rank's batches: for training those from ``trainer.nth`` on, and else all, in order.

    Args:
        trainer: Whose settings to follow.
        feed: The data.
        training: Whether this is an epoch, and not a pass for scoring.
        start: The random state to draw the order from, in place of the present one.
        opened: Is given a checksum of the first batch, if the order is not ours.
    """
    parallel = trainer._parallel

    def part(batch: object) -> tuple[Any, int, int]:
        total = count_rows(batch)
        if parallel is None or parallel.size == 1:
            return batch, total, total
        if isinstance(batch, tuple | list):
            batch = parallel.shard(*batch) if len(batch) > 1 else (parallel.shard(*batch),)
            return batch, parallel._rows, total
        return parallel.shard(batch), parallel._rows, total

    with contextlib.ExitStack() as cleanup:
        loaded = _loaded(trainer, feed, training, start, opened)
        parts: Any = map(part, cleanup.enter_context(contextlib.closing(loaded)))
        if trainer.prefetch:
            parts = cleanup.enter_context(contextlib.closing(prefetch(parts)))  # type: ignore[type-var]
        yield (Batch(*split(trainer.model, each), n, n / max(total, 1)) for each, n, total in parts)
