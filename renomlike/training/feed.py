"""The kinds of data that a Trainer takes, and how a batch reaches the model and the loss."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ..base import packages, signatures, trees
from ..data import batches, sources
from ..data.collate import stack
from ..data.distributor import NdarrayDistributor
from ..layers.model import Model

_CONTAINERS = tuple, list, Mapping
_STREAMING = "torch.utils.data", "datasets"  # Their streams give items, and not batches.


def _cuts_batches(data: Any) -> bool:
    """Whether it has ``batch(size, shuffle)``. Other libraries have ``batch(size, drop_last)``."""
    if not callable(getattr(data, "batch", None)):
        return False
    return not any(name.startswith("drop") for name in list(signatures.parameters(data.batch))[1:2])


def _holds_batches(data: object) -> bool:
    """Whether this is a list whose first item has rows: matrices, and all parts of one length."""
    if not (isinstance(data, list | tuple) and data and isinstance(data[0], _CONTAINERS)):
        return False
    shapes: list[Any] = [
        getattr(leaf, "shape", ()) for leaf in trees.leaves(batches.as_numpy(data[0]))
    ]
    return all(shapes) and len({s[0] for s in shapes}) == 1 and max(map(len, shapes)) > 1


def _stacked(items: Iterator[Any], size: int) -> Iterator[Any]:
    for start in itertools.count(0, size):
        if not (some := list(itertools.islice(items, size))):
            return
        yield stack(some, range(start, start + len(some)))


class _Items(NdarrayDistributor):
    """Reads between the steps, so that a data set may draw from the global generators."""

    _threaded = False


class Feed:
    """A data set to be cut into batches, or something that gives batches already.

    Attributes:
        given: The user's object.
        distributor: What cuts it, if that is ours, and so can start at any batch.
        cuts: Whether the batch size is the Trainer's.
    """

    def __init__(self, name: str, given: Any, size: int | None) -> None:
        self.given, self._size = given, size
        self.distributor: NdarrayDistributor | None = None
        is_array = sources.is_array(given)
        is_pair = isinstance(given, tuple) and any(hasattr(part, "shape") for part in given)
        has_rows = isinstance(given, Mapping) or sources.is_indexable(given)
        self.cuts = _cuts_batches(given)
        self._streams = any(packages.is_instance(given, m, "IterableDataset") for m in _STREAMING)
        if self._streams:
            self.cuts = size is not None
        elif getattr(getattr(given, "batch", None), "__func__", None) is NdarrayDistributor.batch:
            self.distributor = given
        elif not self.cuts:
            usable = has_rows or isinstance(given, Iterable) or callable(given)
            if is_array or is_pair or isinstance(given, str | bytes) or not usable:
                raise TypeError(
                    f"Trainer: the {name} data is a {type(given).__name__}, which has no batch() "
                    "and holds neither items nor batches; pass rm.NdarrayDistributor(x, y)"
                )
            if has_rows and size is not None and not _holds_batches(given):
                self.distributor, self.cuts = _Items(given), True
        if self.cuts and size is None:
            raise ValueError(f"Trainer: the {name} data is to be cut, so give a batch_size")
        if self.length == 0:
            raise ValueError(f"Trainer: the {name} data has no rows; check how it was split")

    @property
    def length(self) -> int | None:
        """The number of rows if it `cuts`, and else of batches, if that is known."""
        try:
            return len(self.given if self.distributor is None else self.distributor)
        except TypeError:
            return None

    @property
    def is_spent_by_a_pass(self) -> bool:
        return not self.cuts and isinstance(self.given, Iterator)

    def count(self, drop_last: bool) -> int | None:
        """The number of batches, if that is known."""
        if not (self.cuts and self.length and self._size):
            return self.length
        return self.length // self._size if drop_last else -(-self.length // self._size)

    def open(self, shuffle: bool) -> Iterator[Any]:
        """One pass over data that has no `distributor`."""
        if self.cuts and self._streams:
            return _stacked(iter(self.given), self._size or 1)
        if self.cuts:
            return iter(self.given.batch(self._size, shuffle))
        is_factory = callable(self.given) and not isinstance(self.given, Iterable)
        return iter(self.given() if is_factory else self.given)

    def fingerprint(self) -> int | None:
        data = self.distributor
        return None if data is None else data._source.fingerprint(data._positions())


@functools.lru_cache(maxsize=256)
def _inputs_of(forward: Callable[..., Any]) -> dict[str, bool]:
    return dict(list(signatures.parameters(forward).items())[1:])


def split(model: Model, batch: object) -> tuple[Any, Any]:
    """A batch's inputs and its targets."""
    if isinstance(batch, dict):
        names = _inputs_of(type(model).forward)
        if next(iter(names), None) not in batch:
            return batch, batch
        others = [value for key, value in batch.items() if key not in names]
        inputs = {key: value for key, value in batch.items() if key in names}
        return inputs, others[0] if len(others) == 1 else batch
    if not isinstance(batch, tuple | list):
        return batch, batch
    return batch[0] if len(batch) <= 2 else tuple(batch[:-1]), batch[-1]


def count_rows(batch: object) -> int:
    """Targets come first, since the inputs of a graph or a sequence may have other lengths."""
    for part in reversed(batch) if isinstance(batch, (tuple, list)) and batch else [batch]:
        if lengths := batches.lengths(part):
            return lengths[0]
    return 1


def run(model: Model, x: object) -> Any:
    """Call the model, with a tuple or a dict as several arguments if ``forward`` asks for that."""
    if isinstance(x, tuple | list):
        required = _inputs_of(type(model).forward).values()
        # The library's own models never take a tuple for their first argument.
        if sum(required) > 1 or (model._built_in and 1 < len(x) <= len(required)):
            return model(*x)
    if isinstance(x, dict):
        names = list(_inputs_of(type(model).forward))
        if names and names[0] in x and (len(names) > 1 or len(x) == 1):
            return model(x[names[0]], **{key: x[key] for key in x if key != names[0]})
    return model(x)
