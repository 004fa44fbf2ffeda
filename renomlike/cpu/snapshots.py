"""Private copies of a caller's arrays, which a graph keeps. Copies that are alive serve again."""

import weakref

import numpy as np

from . import buffers, copies

_LEAST_REUSED, _LEAST_KEPT, _MOST_KEPT = 1 << 13, 1 << 20, 1 << 26  # Bytes.

_copies: weakref.WeakValueDictionary[tuple, np.ndarray] = weakref.WeakValueDictionary()
_held: dict[int, int] = {}  # By the id of an array, the elements in the live copies of its parts.
_kept: dict[tuple, np.ndarray | None] = {}  # For live arrays. None if one came only once.


def _key(source: np.ndarray, dtype: np.dtype) -> tuple:
    return source.ctypes.data, source.shape, source.strides, dtype


def _count(owner: int, elements: int) -> None:
    if total := _held.pop(owner, 0) + elements:
        _held[owner] = total


def _in_whole_copy(part: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """The part's place in a copy of its whole array, once parts have taken as much memory."""
    whole = buffers.owner(part)
    if type(whole) is not np.ndarray or whole.dtype != part.dtype or not whole.flags.forc:
        return None
    if _held.get(id(whole), 0) < whole.size:
        return None
    if (copy := _copies.get(key := _key(whole, dtype))) is None:
        with np.errstate(over="ignore"):  # In parts that are never used.
            copy = _copies[key] = whole.astype(dtype)
    in_bytes = part.ctypes.data - whole.ctypes.data, *part.strides
    start, *strides = (n // part.itemsize * dtype.itemsize for n in in_bytes)
    return np.ndarray(part.shape, dtype, copy, start, strides)


def _keep(whole: np.ndarray, key: tuple, copy: np.ndarray) -> None:
    """Have the copy outlive its graph if the array comes again, as the data of a fit do.

    Comparing is quicker than copying, above all if the threads of BLAS have read the old copy.
    """
    if key not in _kept:
        _kept[key] = None
        weakref.finalize(whole, _kept.pop, key, None).atexit = False
        return
    others = [each for other, each in _kept.copy().items() if each is not None and other != key]
    _kept[key] = copy if sum(each.nbytes for each in (copy, *others)) <= _MOST_KEPT else None


def _is_current(copy: np.ndarray, values: np.ndarray) -> bool:
    """By the bits, so that data with gaps of NaN count too."""
    if copy.flat[:1].tobytes() != values.flat[:1].tobytes():
        return False
    in_rows = copy.flags.c_contiguous and values.flags.c_contiguous
    if in_rows and copies.compares_by_loop(copy.nbytes):
        return copies.is_copy(*(x.reshape(-1).view(np.uint8).data for x in (copy, values)))
    bits = f"u{copy.itemsize}" if copy.itemsize <= 8 else copy.dtype
    return np.array_equal(copy.view(bits), values.view(bits))


def snapshot(source: object, values: np.ndarray) -> np.ndarray:
    """A private copy of ``source``, given the ``values`` that it was converted to.

    So a loop of ``plain @ x`` keeps one matrix, and a loop of ``plain[:i] @ x`` about two.
    """
    if not isinstance(source, np.ndarray) or values.nbytes < _LEAST_REUSED:
        return values.copy("K") if values is source or values.base is not None else values
    copy = _copies.get(key := _key(source, values.dtype))
    if copy is None:
        copy = _in_whole_copy(source, values.dtype)
    if copy is not None and _is_current(copy, values):
        return copy
    copy, whole = values, buffers.owner(source)
    if np.may_share_memory(source, values):
        np.copyto(copy := buffers.empty_like(values), values)
        if copy.nbytes >= _LEAST_KEPT and whole.size == source.size:
            _keep(whole, key, copy)
    _copies[key] = copy
    if whole.size > source.size:
        _count(id(whole), copy.size)
        weakref.finalize(copy, _count, id(whole), -copy.size).atexit = False
    return copy
