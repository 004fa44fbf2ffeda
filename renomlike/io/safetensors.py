"""Weights in the safetensors format, under dotted names such as ``l0.w``."""

import contextlib
import json
import math
import os
import pathlib
import zipfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..base.dtypes import bfloat16, is_bfloat16
from ..base.packages import require
from ..core import Node
from ..layers.model import Model, attributes, saving
from ..layers.model.loading import Loading, reporting
from ..layers.model.parts import Names, Part
from ..layers.model.weights import LOOSE
from . import atomic
from .atomic import FilePath
from .hdf5 import BadFile, Leaf, Tree

_METADATA = "renomlike"  # What is not a number: text attributes, and each value's kind.
_INDEX = ".safetensors.index.json"
_CODES = {"bool": "BOOL", "bfloat16": "BF16", "complex64": "C64"} | {
    f"{kind}{bits}": f"{kind[0].upper()}{bits}"
    for kind in ("int", "uint", "float")
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("float", 8)
}
_PICKLES = ".pt", ".pth", ".bin", ".ckpt", ".bin.index.json"
_OTHER_FILES = {
    b"version https://git-lfs": "only a Git LFS pointer; fetch the weights with `git lfs pull`",
    b"\x89HDF": "an HDF5 file; if a Model saved it, read it with model.load",
    b"\x93NUMPY": "a .npy file; read it with np.load",
    b"PK\3\4": "a zip archive; if it is a .npz file, read it with np.load",
}
# An open file keeps all that was read from it in memory, and each opening parses its whole header.
_MOST_READ = 1 << 23


def _refuse_pickle(path: pathlib.Path) -> BadFile:
    return BadFile(
        f"{path.name} is in PyTorch's own format (torch.save), a pickle, which is never opened; "
        "convert it where PyTorch is installed, with: safetensors.torch.save_file({k: v.clone()"
        f'.contiguous() for k, v in torch.load("{path.name}", weights_only=True).items()}}, '
        '"model.safetensors")'
    )


def _is_pickle(path: pathlib.Path) -> bool:
    if zipfile.is_zipfile(path):
        with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            return any(name.endswith("data.pkl") for name in archive.namelist())
    with open(path, "rb") as file:
        start = file.read(9)
    return start[:1] == b"\x80" and start[1:2] in b"\2\3\4\5" and start[8:] != b"{"


def _in_folder(folder: pathlib.Path) -> pathlib.Path:
    """The index or the one file that a folder of weights is read from."""
    usual = [folder / name for name in ("model.safetensors", f"model{_INDEX}")]
    visible = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    indexes = [path for path in visible if path.name.endswith(_INDEX)]
    files = [path for path in visible if path.suffix == ".safetensors"]
    found = [path for path in usual if path.exists()][:1] or indexes or files
    if len(found) > 1:
        names = ", ".join(path.name for path in found[:4])
        raise BadFile(f"it has several files ({names}) and no single index; pass one of them")
    if found:
        return found[0]
    for path in visible:
        if path.name.endswith(_PICKLES):
            raise _refuse_pickle(path)
    raise BadFile("it is a folder with no .safetensors file")


def _shards(index: pathlib.Path) -> dict[str, pathlib.Path]:
    try:
        names = dict(json.loads(index.read_bytes())["weight_map"])
        shards = {key: index.with_name(name) for key, name in names.items()}
    except (ValueError, TypeError, KeyError, RecursionError):
        raise BadFile(
            f"{index.name} is not an index, whose weight_map names files in its own folder"
        ) from None
    for shard in set(shards.values()):
        if not shard.is_file():
            raise BadFile(f"{index.name} names the shard {shard.name}, which is missing")
    return shards


class Tensors(Mapping[str, np.ndarray]):
    """The arrays in a file, or in the shards of a folder or an index. Each is read when asked for.

    They keep their stored type. What cannot be read raises `BadFile`.

    Attributes:
        shapes: Each array's shape, by name.
        metadata: The files' own notes.
    """

    def __init__(self, path: FilePath) -> None:
        self._library = require("load_safetensors", "safetensors")
        self._files: dict[str, pathlib.Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.metadata: dict[str, str] = {}
        self._opened: tuple[pathlib.Path, Any] | None = None
        self._read = 0
        os.stat(path)  # A missing file is the usual FileNotFoundError.
        start = pathlib.Path(os.fsdecode(path))
        start = _in_folder(start) if start.is_dir() else start
        if not start.is_file():
            raise BadFile("it is not a regular file")
        shards = _shards(start) if start.suffix == ".json" else None
        for file in [start] if shards is None else sorted(set(shards.values())):
            self._add(file, shards)
        for key in (shards or {}).keys() - self._files.keys():
            raise BadFile(f"{start.name} names {key}, which its shard lacks")

    @contextlib.contextmanager
    def _open(self, path: pathlib.Path) -> Iterator[Any]:
        try:
            if self._opened is None or self._opened[0] != path:
                self._opened, self._read = (path, self._library.safe_open(path, "numpy")), 0
            yield self._opened[1]
        except self._library.SafetensorError as error:
            if _is_pickle(path):
                raise _refuse_pickle(path) from None
            with open(path, "rb") as file:
                start = file.read(32)
            kinds = (kind for magic, kind in _OTHER_FILES.items() if start.startswith(magic))
            kind = next(kinds, f"truncated, or not a safetensors file ({error})")
            raise BadFile(f"{path.name} is {kind}") from None

    def _add(self, path: pathlib.Path, shards: dict[str, pathlib.Path] | None) -> None:
        with self._open(path) as file:
            self.metadata |= file.metadata() or {}
            keys = file.keys()
            for key in [key for key in keys if shards is None or shards.get(key) == path]:
                entry = file.get_slice(key)
                if entry.get_dtype() not in _CODES.values():
                    raise BadFile(f"{key} has the type {entry.get_dtype()}, which is not read")
                if entry.get_dtype() == "BF16":
                    bfloat16()  # NumPy then knows the type by its name.
                self._files[key], self.shapes[key] = path, tuple(entry.get_shape())

    def __getitem__(self, key: str) -> np.ndarray:
        with self._open(self._files[key]) as file:
            array = file.get_tensor(key)
        self._read += array.nbytes
        if self._read > _MOST_READ:
            self._opened = None
        return array

    def __contains__(self, key: object) -> bool:
        return key in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


class Entry(NamedTuple):
    """An array that is fetched, and cast, only when its turn comes to be written."""

    shape: tuple[int, ...]
    dtype: np.dtype
    fetch: Callable[[], np.ndarray]


def write(path: FilePath, entries: Mapping[str, Entry], metadata: dict[str, str] | None) -> None:
    """Save atomically, one array at a time. The format's own library needs all of them at once."""
    header: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    order, end = sorted(entries, key=lambda key: -entries[key].dtype.itemsize), 0  # For alignment.
    for key in order:
        shape, dtype, _ = entries[key]
        if not isinstance(key, str) or key == "__metadata__" or dtype.name not in _CODES:
            raise TypeError(
                f"save_safetensors: cannot store {key!r}, of type {dtype}; give real numbers "
                "under text names"
            )
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[key] = {"dtype": _CODES[dtype.name], "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with atomic.writing(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for key in order:
            shape, dtype, fetch = entries[key]
            native = dtype if dtype.isnative else dtype.newbyteorder()
            values = np.ascontiguousarray(fetch(), native).reshape(math.prod(shape))
            file.write(values.view(np.uint8).data)


def _entry(value: object) -> Entry:
    if isinstance(value, Node):
        dtype = np.dtype(np.float32) if value.itemsize == 2 else value.dtype
        return Entry(value.shape, dtype, value._host_value)
    array = attributes.plain(value)
    return Entry(array.shape, array.dtype, lambda: array)


def _flattened(model: Model, part: Part) -> tuple[dict[str, object], dict[str, str]]:
    tree = saving.to_tree(saving.Layout(model), part, lambda node: node)
    arrays: dict[str, object] = {}
    texts: dict[str, object] = {}
    for path, group in tree["values"].items():
        for name, leaf in group.items():
            key = saving.public_name(path, name)
            if key in arrays or key in texts:
                raise ValueError(f"save_safetensors: two values have the name {key}; rename one")
            if isinstance(leaf, np.ndarray) and leaf.dtype.kind == "S":
                texts[key] = leaf.shape, leaf.itemsize, leaf.tobytes().hex()
            else:
                (texts if isinstance(leaf, str) else arrays)[key] = (
                    leaf() if callable(leaf) else leaf
                )
    return arrays, {_METADATA: json.dumps({"texts": texts, "types": tree["types"]})}


def save_safetensors(
    path: FilePath, model: Model | Mapping[str, Any], *, only: Names = None, skip: Names = None
) -> None:
    """Write what `Model.save` stores, or a dict of arrays, as a safetensors file.

    The weights keep this library's layout; for PyTorch's, pass what `to_pytorch` gives. ``only``
    and ``skip`` are as for `Model.save`. An old file is replaced only once the new one is whole.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     rm.save_safetensors(f"{folder}/w.safetensors", rm.Dense(2, (3,)))
        ...     sorted(rm.load_safetensors(f"{folder}/w.safetensors"))
        ['b', 'w']
    """
    if isinstance(model, Model):
        values, metadata = _flattened(model, Part(model, only, skip))
    elif isinstance(model, Mapping):
        part = Part(None, only, skip)
        part.check("save_safetensors", list(map(str, model)))
        values, metadata = {key: model[key] for key in model if part.takes(key)}, {}
    else:
        raise TypeError(
            f"save_safetensors: got a {type(model).__name__} to save; pass the path, then a Model "
            "or a dict of arrays"
        )
    write(path, {key: _entry(value) for key, value in values.items()}, metadata)


def _text_leaf(note: Any) -> Leaf:
    if isinstance(note, str):
        return note
    shape, length, digits = note
    return np.frombuffer(bytearray.fromhex(digits), f"S{int(length)}").reshape(shape)


def _notes(metadata: dict[str, str]) -> tuple[dict[str, Leaf], Tree]:
    """The text attributes, and the tree of kinds. A file from elsewhere has neither."""
    try:
        notes = json.loads(metadata.get(_METADATA, '{"texts": {}, "types": {}}'))
        types = {
            path: {name: v if isinstance(v, str) else np.array(v) for name, v in group.items()}
            for path, group in notes["types"].items()
        }
        return {key: _text_leaf(note) for key, note in notes["texts"].items()}, types
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise BadFile("its metadata is damaged") from None


def as_tree(values: Tree, types: Tree) -> Tree:
    """What `Loading` takes, from values by group and key. They are Variables unless typed."""
    values = {"root": {}} | values
    kinds = {
        path: {key: attributes.VARIABLE for key in group if not key.startswith(saving.ATTRIBUTE)}
        | types.get(path, {})
        for path, group in values.items()
    }
    return {"values": values, "types": kinds}


def _by_layer(model: Model, leaves: Mapping[str, Leaf], types: Tree, part: Part) -> Tree:
    layout = saving.Layout(model)
    values: Tree = {path: {} for path in types if path in layout.models}
    for key, leaf in leaves.items():
        path = f"root.{key}".rpartition(".")[0]
        while path not in layout.models:
            path = path.rpartition(".")[0]
        name = f"root.{key}"[len(path) + 1 :]
        known = {*types.get(path, ()), *layout.nodes[path]}
        if name in layout.models[path].SERIALIZED:
            name = saving.ATTRIBUTE + name
        elif LOOSE + name in known:
            name = LOOSE + name
        elif "." in name and name not in known and part.takes(key):
            raise BadFile(
                f"it has {key}, but the model has no such layer; for PyTorch's weights use "
                "rm.load_pytorch"
            )
        values.setdefault(path, {})[name] = leaf
    if not (values or types):
        raise BadFile("it has nothing for the model's layers")
    return values


def load_safetensors(
    path: FilePath, model: Model | None = None, *, only: Names = None, skip: Names = None
) -> dict[str, np.ndarray]:
    """Read safetensors as a dict of arrays. bfloat16 arrives as float32.

    Args:
        path: A file, a sharded checkpoint's index, or the folder that holds either.
        model: Also load the arrays into this model, as `Model.load` does: it need not be built,
            and nothing changes unless everything fits. For PyTorch's layout use `load_pytorch`.
        only: Read only what has these names, as for `Model.load`.
        skip: Leave out what has these.

    Example:
        >>> import tempfile
        >>> model = rm.Dense(2)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     rm.save_safetensors(f"{folder}/w.safetensors", rm.Dense(2, (3,)))
        ...     _ = rm.load_safetensors(f"{folder}/w.safetensors", model)
        >>> model.params.w.shape
        (3, 2)
    """
    if not isinstance(model, Model | None):
        raise TypeError(
            f"load_safetensors: got a {type(model).__name__} to load into; pass the path, then a "
            "Model"
        )
    with reporting("load_safetensors", path):
        tensors, part = Tensors(path), Part(model, only, skip)
        arrays = {key: tensors[key] for key in tensors if part.takes(key)}
        for key, array in arrays.items():
            arrays[key] = array.astype(np.float32) if is_bfloat16(array.dtype) else array
        if model is None:
            part.check("load_safetensors", list(tensors))
            return arrays
        texts, types = _notes(tensors.metadata)
        part.known = list(tensors)
        # A new weight would otherwise share its memory with the array that is returned.
        leaves = {key: array.copy() for key, array in arrays.items()} | texts
        Loading(model, as_tree(_by_layer(model, leaves, types, part), types), part).commit()
    return arrays
