"""Reading rows out of arrays, tables and data sets."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np

from ..base import frames, trees
from ..core import Node, to_value
from .collate import PadCollate, stack

Pair = tuple[np.ndarray, np.ndarray]
Collate = Callable[[list[Any]], Any]
_MOST_INPUTS = 4  # Two longer tuples of one length are taken for rows, as zip(*pairs) gives them.
_SAMPLED = 64


def is_sparse(data: Any) -> bool:
    return hasattr(data, "tocsr")


def is_array(data: Any) -> bool:
    """Whether it is one block of numbers, whose rows cannot be whole items."""
    return isinstance(data, np.ndarray) or hasattr(data, "iloc") or is_sparse(data)


def is_indexable(data: Any) -> bool:
    try:
        len(data)
    except TypeError:
        return False
    return hasattr(data, "__getitem__") and not isinstance(data, str | bytes | Mapping)


class _SparseRows:
    """A matrix of ``scipy.sparse``, whose rows are made dense as they are read."""

    def __init__(self, matrix: Any) -> None:
        self._matrix = matrix.tocsr()

    def __len__(self) -> int:
        return int(self._matrix.shape[0])

    def __getitem__(self, rows: int | np.ndarray) -> np.ndarray:
        dense = self._matrix[np.atleast_1d(rows)].toarray()
        return dense if np.ndim(rows) else dense[0]


def _lengths(data: Any) -> set[int | None]:
    """The lengths of the arrays in tuples and dicts; None for anything else."""
    if isinstance(data, tuple | Mapping):
        parts = data.values() if isinstance(data, Mapping) else data
        return set().union(*map(_lengths, parts))
    if is_sparse(data):
        return {data.shape[0]}
    return {len(data) if is_indexable(data) else None}


def _count_rows(x: Any, y: Any) -> int | None:
    """How many rows there are. A tuple may hold the rows, or several arrays of them."""
    given = [data for data in (x, y) if data is not None]
    if all(isinstance(data, tuple) for data in given) and len(set(map(len, given))) == 1:
        inner = _lengths(tuple(given))
        count = inner.pop() if len(inner) == 1 else None
        is_columns = count is not None and len(x) <= _MOST_INPUTS and len(x) < count
        return count if is_columns else len(x)
    readings = [
        _lengths(data) | ({len(data)} if isinstance(data, tuple) else set()) for data in given
    ]
    return max(filter(None, set.intersection(*readings)), default=None)


class Columns:
    """One array or data set, or several of one length in tuples and dicts, read by position.

    Attributes:
        arrays: Those arrays and data sets. Arrays are not copied.
        text: The names of the columns of data frames that hold no numbers.
    """

    def __init__(self, owner: str, name: str, data: Any, rows: int | None = None) -> None:
        self.arrays: list[Any] = []
        self.text: list[Any] = []
        self._form = self._take_in(owner, name, data, rows or _count_rows(data, None))
        if len(lengths := {len(array) for array in self.arrays}) != 1:
            raise ValueError(
                f"{owner}: the arrays in {name} have {sorted(lengths)} rows; give one or more, "
                "all of one length"
            )
        self.length = lengths.pop()

    def _take_in(self, owner: str, name: str, data: Any, rows: int | None) -> Any:
        """The form of ``data``, with each array's number in its place."""
        data = dict(data) if isinstance(data, Mapping) else data
        holds_arrays = isinstance(data, tuple) and len(data) != rows and None not in _lengths(data)
        if isinstance(data, dict) or (holds_arrays and data):
            named = zip(*trees.contents(data), strict=True)
            parts = [self._take_in(owner, f"{name}[{key!r}]", part, rows) for key, part in named]
            return trees.rebuilt(data, parts)
        data = _SparseRows(data) if is_sparse(data) else data
        if not is_indexable(data):
            raise TypeError(
                f"{owner}: {name} is a {type(data).__name__} with no rows to index; pass an array, "
                "a pandas object, or anything with __len__ and __getitem__ by position"
            )
        # The [] of a pandas object goes by label.
        array = frames.values_of(data) if hasattr(data, "iloc") else to_value(data)
        if hasattr(data, "iloc"):
            self.text += frames.text_columns(data, array)
        self.arrays.append(array)
        return len(self.arrays) - 1

    def map(self, function: Callable[[Any], Any]) -> Any:
        return trees.map_leaves(lambda number: function(self.arrays[number]), self._form)

    def item(self, row: int, own: bool) -> Any:
        return self.map(lambda array: _read(array, row, own))

    def take(self, rows: np.ndarray, place: tuple[int, ...] = (0,)) -> Any:
        """New arrays of some rows. ``place`` is that of these columns in an item."""

        def of(array: Any) -> Any:
            if isinstance(array, np.ndarray | _SparseRows):
                return np.asarray(array[rows]) if isinstance(array, np.memmap) else array[rows]
            return stack([_read(array, i) for i in rows.tolist()], rows.tolist(), place)

        return self.map(of)

    def require_numbers(self, owner: str) -> None:
        frames.require_numbers(owner, self.text)


def _read(data: Any, row: int, own: bool = False) -> Any:
    """One row. With ``own`` it is a copy, which its receiver may write to."""
    try:
        item = data[row]
    except Exception as error:
        error.add_note(f"It was raised by row {row} of the {type(data).__name__}.")
        raise
    # A data set may read its next row into the same memory.
    if own or not isinstance(data, np.ndarray | _SparseRows | list | tuple):
        return trees.map_leaves(_copied, item, np.ndarray | np.void)
    return item


def _copied(x: Any) -> Any:
    return x if isinstance(x, Node) else x.copy("K")


def _sample(data: Any, rows: np.ndarray) -> list[Any]:
    """What tells these rows from others, without running a data set's code."""
    if isinstance(data, np.ndarray | _SparseRows | list | tuple):
        return [data[row] for row in rows.tolist()]
    indices = getattr(data, "indices", None)  # PyTorch's Subset has them.
    return _sample(indices, rows) if isinstance(indices, Sequence) else []


def digest(values: Any) -> int:
    """A checksum of the numbers and the text in nested values."""
    total = 0
    for leaf in trees.leaves(values, np.ndarray | np.generic | Number | str):
        array = np.asarray(to_value(leaf))
        total += digest(array.tolist()) if array.dtype == object and array.ndim else 0
        total = zlib.crc32(b"" if array.dtype == object else array.tobytes(), total % 2**32)
    return total


class Source:
    """Inputs with their targets or, if ``y`` is None, items that hold both."""

    def __init__(self, owner: str, x: Any, y: Any, collate: Collate | None) -> None:
        if not (collate is None or callable(collate)) or isinstance(collate, type):
            raise TypeError(
                f"{owner}: collate must be a function of a list of items, such as "
                f"rm.PadCollate(), not {collate!r}"
            )
        if y is None and is_array(x) and collate is None:
            raise TypeError(
                f"{owner}: got an array {x.shape} and no y; pass the targets, or x again"
            )
        rows = _count_rows(x, y)
        self.x = Columns(owner, "x", x, rows)
        self.y = None if y is None else Columns(owner, "y", y, rows)
        if self.y is not None and self.x.length != self.y.length:
            raise ValueError(
                f"{owner}: x has {self.x.length} rows but y has {self.y.length}; give each a target"
            )
        self.collate = collate
        self.sides = [self.x] if self.y is None else [self.x, self.y]
        self._arrays = [array for side in self.sides for array in side.arrays]
        self.in_memory = collate is None and all(type(a) is np.ndarray for a in self._arrays)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "sides" not in state:  # Older pickles hold the bare arrays.
            state = vars(Source(state["owner"], state["x"], state["y"], None))
        vars(self).update(state)

    def item(self, row: int) -> Any:
        own = type(self.collate) is not PadCollate  # That one only reads.
        x = self.x.item(row, own)
        return x if self.y is None else (x, self.y.item(row, own))

    def take(self, rows: np.ndarray) -> Any:
        if self.collate is not None:
            return self.collate([self.item(row) for row in rows.tolist()])
        if self.y is None:
            return self.x.take(rows, ()) if len(rows) else (np.empty(0), np.empty(0))
        return self.x.take(rows), self.y.take(rows, (1,))

    def fingerprint(self, rows: np.ndarray) -> int:
        """A checksum of which rows these are, and of the values in some of them."""
        some = rows[:: max(1, len(rows) // _SAMPLED)]
        return digest([rows.astype(np.int64), [_sample(array, some) for array in self._arrays]])
