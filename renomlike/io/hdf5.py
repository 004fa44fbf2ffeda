"""HDF5 files as trees: dicts whose leaves are plain arrays and strings."""

import os
import stat
import struct
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from . import atomic
from .atomic import FilePath

Tree: TypeAlias = dict[str, Any]

VERSION = 1
_VERSION_ATTRIBUTE = "renomlike_format"
_DEEPEST = 8


class BadFile(Exception):
    """Why a file cannot be loaded. The public functions report it as a ValueError."""


class _Output:
    """A file that keeps its first error until `check`: HDF5 cannot recover from a failed write."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._error: BaseException | None = None

    def _attempt(self, method: str, *args: Any) -> Any:
        if self._error is None:
            try:
                return getattr(self._file, method)(*args)
            except BaseException as error:
                self._error = error
        return 0

    def __getattr__(self, method: str) -> Any:
        return lambda *args: self._attempt(method, *args)

    def check(self) -> None:
        if self._error is not None:
            raise self._error from None


def write(path: FilePath, tree: Tree) -> None:
    """Save a tree atomically. A leaf may be a function, so that one array at a time is fetched."""
    import h5py

    def fill(group: Any, items: Tree) -> None:
        for name, value in items.items():
            if isinstance(value, dict):
                fill(group.create_group(name, track_order=True), value)
            else:
                group.create_dataset(name, data=value() if callable(value) else value)
            output.check()

    with atomic.writing(path) as file:
        output = _Output(file)
        try:
            with h5py.File(output, "w") as root:
                root.attrs[_VERSION_ATTRIBUTE] = VERSION
                fill(root, tree)
        finally:
            output.check()


def read(path: FilePath, only: tuple[str, ...]) -> Tree:
    """The top groups named in ``only``. No array is read before all of them have been checked."""
    import h5py

    if not stat.S_ISREG(os.stat(os.fspath(path)).st_mode):
        raise BadFile("it is not a regular file")
    with open(path, "rb") as file:
        try:
            with h5py.File(file, "r") as root:
                _check_version(root)
                return _values(_Survey(h5py, file, root).group(root, 0, only))
        except (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError) as error:
            raise BadFile(_cause(error)) from None


def _cause(error: Exception) -> str:
    if "truncated" in str(error):
        return "it is truncated; copy or download it again"
    if "signature not found" in str(error):
        return "it is not an HDF5 file, or is truncated; give one that save() wrote"
    return f"it is damaged or truncated ({error})"


def _check_version(root: Any) -> None:
    if _VERSION_ATTRIBUTE not in root.attrs:
        return  # ReNom wrote it.
    attribute = root.attrs.get_id(_VERSION_ATTRIBUTE)
    if attribute.shape != () or attribute.dtype.kind not in "iu":
        raise BadFile("its format version is not a whole number")
    version = root.attrs[_VERSION_ATTRIBUTE]
    if version > VERSION:
        raise BadFile(
            f"it has format version {version}, newer than the {VERSION} that this release reads; "
            "upgrade renomlike"
        )


class _Survey:
    """Finds the datasets, and refuses all that could reach outside the file or outgrow it."""

    def __init__(self, h5py: Any, file: BinaryIO, root: Any) -> None:
        self._h5py, self._file = h5py, file
        self._size = self._unclaimed = os.fstat(file.fileno()).st_size
        self._seen: set[int] = set()
        self._heaps = {0}  # The addresses of those checked. An empty string may have none.
        self._base = root.userblock_size
        self._has_wide_fields = root.id.get_create_plist().get_sizes() == (8, 8)

    def group(self, group: Any, depth: int, only: Any = None) -> Tree:
        h5py, tree = self._h5py, {}
        if depth > _DEEPEST:
            raise BadFile(f"{group.name} is nested too deeply")
        for name in group:
            if not isinstance(name, str):
                raise BadFile(f"the name {name!r} is not text")
            where = f"{group.name.rstrip('/')}/{name}"
            if group.id.links.get_info(name.encode()).type != h5py.h5l.TYPE_HARD:
                raise BadFile(f"{where} is a link, and links are never followed")
            if only is not None and name not in only:
                continue
            item = group[name]
            address = h5py.h5o.get_info(item.id).addr
            if address in self._seen:
                raise BadFile(f"{where} is a link to another part of the file")
            self._seen.add(address)
            if isinstance(item, h5py.Group):
                tree[name] = self.group(item, depth + 1)
            elif isinstance(item, h5py.Dataset):
                tree[name] = self._dataset(item, where)
            else:
                raise BadFile(f"{where} is neither a group nor a dataset")
        return tree

    def _dataset(self, dataset: Any, where: str) -> Any:
        h5py, plist = self._h5py, dataset.id.get_create_plist()
        if plist.get_layout() == h5py.h5d.VIRTUAL or plist.get_external_count():
            raise BadFile(f"{where} is a link to data in another file, which is never followed")
        if dataset.shape is None:
            raise BadFile(f"{where} has no value")
        dtype = dataset.dtype
        is_text = h5py.check_string_dtype(dtype) is not None
        if dtype.kind not in "biufcS" and not (is_text and dataset.shape == ()):
            raise BadFile(f"{where} has type {dtype}; only numbers and text are read")
        size = dtype.itemsize
        for length in dataset.shape:
            size *= length
        self._claim(where, size)
        if plist.get_layout() == h5py.h5d.CHUNKED:
            raise BadFile(
                f"{where} is compressed or chunked, so its size cannot be trusted; if you know its "
                "source, unpack it with `h5repack -l CONTI`"
            )
        if dataset.id.get_storage_size() < size:
            raise BadFile(f"{where} declares {size:,} bytes, which were never written")
        if dtype.kind == "O":  # HDF5 would allocate the length that a string declares.
            offset = dataset.id.get_offset()
            if offset is None or not self._has_wide_fields:
                raise BadFile(f"{where} is text in a layout that is not read")
            length, heap = self._unpack("<IQ", offset)
            self._claim(where, length)
            if heap not in self._heaps:
                self._check_heap(where, self._base + heap)
                self._heaps.add(heap)
        return dataset

    def _unpack(self, fields: str, offset: int) -> tuple[Any, ...]:
        if offset + struct.calcsize(fields) > self._size:
            raise BadFile("it is damaged or truncated: some of its text lies beyond its end")
        self._file.seek(offset)
        return struct.unpack(fields, self._file.read(struct.calcsize(fields)))

    def _check_heap(self, where: str, start: int) -> None:
        """Walk the heap that holds strings. HDF5 never returns from one with an empty entry."""
        header = "<H6xQ"  # An entry's number, which is 0 for free space, and its size.
        at, end = start + 16, start + self._unpack("<8xQ", start)[0]
        while at + 16 <= end:
            number, size = self._unpack(header, at)
            step = 16 + size + -size % 8 if number else size
            if not 16 <= step <= end - at:
                raise BadFile(f"it is damaged in the text of {where}")
            at += step

    def _claim(self, where: str, size: int) -> None:
        self._unclaimed -= size
        if self._unclaimed < 0:
            raise BadFile(
                f"{where} declares an absurd size, {size:,} bytes, in a file of {self._size:,}"
            )


def _values(item: Any) -> Any:
    if isinstance(item, dict):
        return {name: _values(child) for name, child in item.items()}
    if item.dtype.kind == "O":
        return item[()].decode()
    array = np.empty(item.shape, item.dtype.newbyteorder("="))
    if array.size:
        item.read_direct(array)
    return array
