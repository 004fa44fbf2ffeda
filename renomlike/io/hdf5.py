"""HDF5 files as trees: dicts whose leaves are plain arrays and strings."""

import itertools
import math
import os
import stat
import struct
import zlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from ..base import signals
from . import atomic
from .atomic import FilePath

Tree: TypeAlias = dict[str, Any]
Leaf: TypeAlias = np.ndarray | str

VERSION = 2
_VERSION_ATTRIBUTE = "renomlike_format"
_SEAL = "renomlike_crc32"
_CHUNK_BYTES = 1 << 20
_DEEPEST = 8


class BadFile(Exception):
    """Why a file cannot be loaded. The public functions report it as a ValueError."""


class _Output:
    """A file that keeps its first error until `check`: HDF5 cannot recover from a failed write."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._error: BaseException | None = None

    def _attempt(self, method: str, *args: object) -> Any:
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


def _chunk_shape(array: np.ndarray) -> tuple[int, ...]:
    """Pieces that are contiguous and divide the array evenly, since the last is stored whole."""
    chunks, size = list(array.shape), array.nbytes
    for axis, length in enumerate(array.shape):
        pieces = min(length, max(1, size // _CHUNK_BYTES))
        chunks[axis] = -(-length // pieces)
        if chunks[axis] > 1:
            break
        size //= length
    return tuple(chunks)


def _seal(leaf: Leaf, chunks: tuple[int, ...] | None) -> int:
    """A checksum of what HDF5's own cannot guard.

    Those need chunks, which text and single numbers lack, and they pass a chunk that was zeroed
    together with its checksum. So for an array this sums only which chunks are all zero.
    """
    if isinstance(leaf, str) or chunks is None:
        return zlib.crc32(leaf.encode() if isinstance(leaf, str) else leaf.tobytes())
    sizes = zip(leaf.shape, chunks, strict=True)
    cuts = [[slice(start, start + n) for start in range(0, length, n)] for length, n in sizes]
    pieces = (leaf[index] for index in itertools.product(*cuts))
    return zlib.crc32(bytes(bool(piece.flat[0] or np.count_nonzero(piece)) for piece in pieces))


def _fill(group: Any, items: Tree, check: Callable[[], None]) -> None:
    for name, value in items.items():
        if isinstance(value, dict):
            _fill(group.create_group(name, track_order=True), value, check)
            continue
        leaf, chunks = value() if callable(value) else value, None
        if not isinstance(leaf, str):
            leaf = np.asarray(leaf)
            leaf = leaf if leaf.dtype.isnative else leaf.astype(leaf.dtype.newbyteorder())
            chunks = _chunk_shape(leaf) if leaf.ndim and leaf.size else None
        dataset = group.create_dataset(name, data=leaf, chunks=chunks, fletcher32=bool(chunks))
        dataset.attrs[_SEAL] = np.uint32(_seal(leaf, chunks))
        check()


def write(path: FilePath, tree: Tree) -> None:
    """Save a tree atomically. A leaf may be a function, so that one array at a time is fetched."""
    import h5py

    def check() -> None:
        output.check()
        handle_signals()

    # h5py calls back into Python, where it would swallow a KeyboardInterrupt.
    with atomic.writing(path) as file, signals.deferred() as handle_signals:
        output = _Output(file)
        try:
            # From HDF5 1.10 on, the file's own structures have checksums too.
            with h5py.File(output, "w", libver=("v110", "v110")) as root:
                root.attrs[_VERSION_ATTRIBUTE] = VERSION
                _fill(root, tree, check)
        finally:
            root = None  # Its finalizer is such a callback.
            output.check()


def read(path: FilePath, only: tuple[str, ...]) -> Tree:
    """The top groups named in ``only``. No array is read before all of them have been checked."""
    if not stat.S_ISREG(os.stat(os.fspath(path)).st_mode):
        raise BadFile("it is not a regular file")
    with open(path, "rb") as file, signals.deferred() as handle_signals:
        return _read(file, only, handle_signals)


def _read(file: BinaryIO, only: tuple[str, ...], handle_signals: Callable[[], None]) -> Tree:
    import h5py

    try:
        # Every dataset stays open until the end, and each would fill a cache of its own.
        with h5py.File(file, "r", rdcc_nbytes=0) as root:
            _check_version(root)
            found = _Survey(h5py, file, root).group(root, 0, only)
            return {name: _values(item, handle_signals) for name, item in found.items()}
    except (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError) as error:
        if not h5py.is_hdf5(file.name):
            raise BadFile(
                "it is not an HDF5 file, or is truncated; give one that save() wrote, and for "
                "PyTorch's files and safetensors use rm.load_pytorch or rm.load_safetensors"
            ) from None
        raise BadFile(f"it is damaged or truncated ({error}); copy or download it again") from None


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

    def __init__(self, h5py: ModuleType, file: BinaryIO, root: Any) -> None:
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
        if dtype.kind not in "biufcS" and not is_text:
            raise BadFile(f"{where} has type {dtype}; only numbers and text are read")
        size = dtype.itemsize * math.prod(dataset.shape)
        self._claim(where, size)
        written = dataset.id.get_storage_size() >= size
        if dataset.chunks is not None:
            filters = {plist.get_filter(k)[0] for k in range(plist.get_nfilters())}
            sizes = list(zip(dataset.shape, dataset.chunks, strict=True))
            if filters - {h5py.h5z.FILTER_FLETCHER32} or any(n > length for length, n in sizes):
                raise BadFile(
                    f"{where} is compressed or can grow, so its size cannot be trusted; if you "
                    "know its source, unpack it with `h5repack -l CONTI`"
                )
            written &= dataset.id.get_num_chunks() == math.prod(-(-a // n) for a, n in sizes)
        if not written:
            raise BadFile(f"{where} declares {size:,} bytes, which were never written")
        if dtype.kind == "O" and size:
            self._check_strings(dataset, where)
        return dataset

    def _check_strings(self, dataset: Any, where: str) -> None:
        """HDF5 would allocate the length that each string declares."""
        offset, longest = dataset.id.get_offset(), 0
        if offset is None or not self._has_wide_fields:
            raise BadFile(f"{where} is text in a layout that is not read")
        for k in range(dataset.size):
            length, heap = self._unpack("<IQ", offset + 16 * k)
            self._claim(where, length)
            longest = max(longest, length)
            if heap not in self._heaps:
                self._check_heap(where, self._base + heap)
                self._heaps.add(heap)
        if longest * dataset.size > 256 * self._size:  # In an array, all are as long as that.
            raise BadFile(f"{where} declares an absurd size, in a file of {self._size:,} bytes")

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


def _values(item: Any, handle_signals: Callable[[], None]) -> Tree | Leaf:
    if isinstance(item, dict):
        return {name: _values(child, handle_signals) for name, child in item.items()}
    handle_signals()
    leaf: Leaf
    if item.dtype.kind != "O":
        leaf = np.empty(item.shape, item.dtype.newbyteorder("="))
        if leaf.size:
            item.read_direct(leaf)
    elif item.dtype.metadata["vlen"] is bytes:
        leaf = np.array(item[()], "S")
    else:
        leaf = np.array(item.asstr()[()], "U") if item.shape else item.asstr()[()]
    if _SEAL in item.attrs:
        seal = item.attrs.get_id(_SEAL)
        is_number = seal.shape == () and seal.dtype.kind == "u"
        if not is_number or item.attrs[_SEAL] != _seal(leaf, item.chunks):
            raise BadFile(
                f"it is damaged: {item.name} does not match its checksum; if you changed it on "
                f"purpose, delete its attribute {_SEAL}"
            )
    return leaf
