"""HDF5 files as trees: dicts whose leaves are plain arrays and strings."""

import itertools
import math
import os
import stat
import struct
import zlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, BinaryIO, NamedTuple, TypeAlias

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


class _Writer:
    """Fills groups through h5py's low level. Its high level costs more than a small array does."""

    def __init__(self, h5py: ModuleType, check: Callable[[], None]) -> None:
        self._h5py, self._check = h5py, check
        self._forms: dict[tuple, tuple[Any, ...]] = {}
        self._naming = h5py.h5p.create(h5py.h5p.LINK_CREATE)
        self._naming.set_char_encoding(h5py.h5t.CSET_UTF8)
        self._naming.set_create_intermediate_group(True)

    def fill(self, group: Any, items: Tree) -> None:
        for name, value in items.items():
            if isinstance(value, dict):
                self.fill(group.create_group(name, track_order=True), value)
            else:
                self._dataset(group.id, name, value() if callable(value) else value)
                self._check()

    def _dataset(self, group: Any, name: str, leaf: Leaf) -> None:
        h5py = self._h5py
        if isinstance(leaf, str):
            array = np.array(leaf, h5py.string_dtype())
        else:
            array = np.asarray(leaf, order="C")
            leaf = array = array.astype(array.dtype.newbyteorder("="), copy=False)
        chunks, memory_type, *form = self._form(array)
        dataset = h5py.h5d.create(group, name.encode(), *form, self._naming)
        dataset.write(h5py.h5s.ALL, h5py.h5s.ALL, array, memory_type)
        seal = np.array(_seal(leaf, chunks), np.uint32)
        _, memory_type, kind, space, _ = self._form(seal)
        h5py.h5a.create(dataset, _SEAL.encode(), kind, space).write(seal, memory_type)

    def _form(self, array: np.ndarray) -> tuple[Any, ...]:
        """The chunks, the types in memory and in the file, the space and the settings."""
        h5py, dtype = self._h5py, array.dtype
        key = array.shape, dtype, h5py.check_string_dtype(dtype)
        if key not in self._forms:
            chunks, plist = None, h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            plist.set_obj_track_times(False)
            if array.ndim and array.size:
                plist.set_chunk(chunks := _chunk_shape(array))
                plist.set_fletcher32()
            types = h5py.h5t.py_create(dtype), h5py.h5t.py_create(dtype, logical=True)
            self._forms[key] = chunks, *types, h5py.h5s.create_simple(array.shape), plist
        return self._forms[key]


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
                _Writer(h5py, check).fill(root, tree)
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
            found = _Survey(h5py, file, root).group(root.id, "", only)
            return {name: _values(h5py, item, handle_signals) for name, item in found.items()}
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


class _Found(NamedTuple):
    """A dataset that has been checked."""

    id: Any
    where: str
    shape: tuple[int, ...]
    dtype: np.dtype
    chunks: tuple[int, ...] | None


class _Survey:
    """Finds the datasets, and refuses all that could reach outside the file or outgrow it."""

    def __init__(self, h5py: ModuleType, file: BinaryIO, root: Any) -> None:
        self._h5py, self._file = h5py, file
        self._size = self._unclaimed = os.fstat(file.fileno()).st_size
        self._seen: set[int] = set()
        self._heaps = {0}  # The addresses of those checked. An empty string may have none.
        self._base = root.userblock_size
        self._has_wide_fields = root.id.get_create_plist().get_sizes() == (8, 8)

    def group(self, group: Any, path: str, only: tuple[str, ...] | None = None) -> Tree:
        h5py = self._h5py
        tree: Tree = {}
        if path.count("/") > _DEEPEST:
            raise BadFile(f"{path} is nested too deeply")
        for link in group:
            try:
                name = link.decode()
            except UnicodeDecodeError:
                raise BadFile(f"the name {link!r} is not text") from None
            where, info = f"{path}/{name}", group.links.get_info(link)
            if info.type != h5py.h5l.TYPE_HARD:
                raise BadFile(f"{where} is a link, and links are never followed")
            if only is not None and name not in only:
                continue
            item = h5py.h5o.open(group, link)
            address = h5py.h5o.get_info(item).addr
            if address in self._seen:
                raise BadFile(f"{where} is a link to another part of the file")
            self._seen.add(address)
            if isinstance(item, h5py.h5g.GroupID):
                tree[name] = self.group(item, where)
            elif isinstance(item, h5py.h5d.DatasetID):
                tree[name] = self._dataset(item, where)
            else:
                raise BadFile(f"{where} is neither a group nor a dataset")
        return tree

    def _dataset(self, dataset: Any, where: str) -> _Found:
        h5py, plist = self._h5py, dataset.get_create_plist()
        if plist.get_layout() == h5py.h5d.VIRTUAL or plist.get_external_count():
            raise BadFile(f"{where} is a link to data in another file, which is never followed")
        shape, dtype, chunks = dataset.shape, dataset.dtype, None
        if shape is None:
            raise BadFile(f"{where} has no value")
        is_text = h5py.check_string_dtype(dtype) is not None
        if dtype.kind not in "biufcS" and not is_text:
            raise BadFile(f"{where} has type {dtype}; only numbers and text are read")
        size = dtype.itemsize * math.prod(shape)
        self._claim(where, size)
        written = dataset.get_storage_size() >= size
        if plist.get_layout() == h5py.h5d.CHUNKED:
            filters = {plist.get_filter(k)[0] for k in range(plist.get_nfilters())}
            sizes = list(zip(shape, chunks := plist.get_chunk(), strict=True))
            if filters - {h5py.h5z.FILTER_FLETCHER32} or any(n > length for length, n in sizes):
                raise BadFile(
                    f"{where} is compressed or can grow, so its size cannot be trusted; if you "
                    "know its source, unpack it with `h5repack -l CONTI`"
                )
            written &= dataset.get_num_chunks() == math.prod(-(-a // n) for a, n in sizes)
        if not written:
            raise BadFile(f"{where} declares {size:,} bytes, which were never written")
        if dtype.kind == "O" and size:
            self._check_strings(dataset, math.prod(shape), where)
        return _Found(dataset, where, shape, dtype, chunks)

    def _check_strings(self, dataset: Any, count: int, where: str) -> None:
        """HDF5 would allocate the length that each string declares."""
        offset, longest = dataset.get_offset(), 0
        if offset is None or not self._has_wide_fields:
            raise BadFile(f"{where} is text in a layout that is not read")
        for k in range(count):
            length, heap = self._unpack("<IQ", offset + 16 * k)
            self._claim(where, length)
            longest = max(longest, length)
            if heap not in self._heaps:
                self._check_heap(where, self._base + heap)
                self._heaps.add(heap)
        if longest * count > 256 * self._size:  # In an array, all are as long as that.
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


def _values(h5py: ModuleType, item: Tree | _Found, handle_signals: Callable[[], None]) -> Any:
    if isinstance(item, dict):
        return {name: _values(h5py, child, handle_signals) for name, child in item.items()}
    handle_signals()
    is_text = item.dtype.kind == "O"
    leaf: Any = np.empty(item.shape, item.dtype if is_text else item.dtype.newbyteorder("="))
    if leaf.size:
        item.id.read(h5py.h5s.ALL, h5py.h5s.ALL, leaf)
    if is_text and h5py.check_string_dtype(item.dtype).encoding == "ascii":
        leaf = leaf.astype("S")
    elif is_text:
        texts = [text.decode() for text in leaf.flat]
        leaf = np.array(texts, "U").reshape(item.shape) if item.shape else texts[0]
    if h5py.h5a.exists(item.id, _SEAL.encode()):
        seal, stored = h5py.h5a.open(item.id, _SEAL.encode()), np.zeros((), np.uint64)
        if is_number := seal.shape == () and seal.dtype.kind == "u":
            seal.read(stored)
        if not is_number or stored != _seal(leaf, item.chunks):
            raise BadFile(
                f"it is damaged: {item.where} does not match its checksum; if you changed it on "
                f"purpose, delete its attribute {_SEAL}"
            )
    return leaf
