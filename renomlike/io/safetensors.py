"""Weights in the safetensors format, under dotted names such as ``l0.w``."""

import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..base.packages import require
from ..layers import saving
from ..layers.loading import Loading, reporting
from ..layers.model import Model
from . import atomic
from .hdf5 import BadFile, Tree

_METADATA = "renomlike"  # What is not a number: text attributes, and each value's kind.


def _key(path: str, name: str) -> str:
    name = name.removeprefix(saving.ATTRIBUTE).removeprefix(saving.LOOSE)
    return f"{path}.{name}".removeprefix("root.")


def _flattened(model: Model) -> tuple[dict[str, Any], dict[str, str]]:
    tree = saving.to_tree(model)
    arrays: dict[str, Any] = {}
    texts: dict[str, str] = {}
    for path, group in tree["values"].items():
        for name, leaf in group.items():
            key = _key(path, name)
            if key in arrays or key in texts:
                raise ValueError(f"save_safetensors: two values have the name {key}; rename one")
            (texts if isinstance(leaf, str) else arrays)[key] = leaf() if callable(leaf) else leaf
    return arrays, {_METADATA: json.dumps({"texts": texts, "types": tree["types"]})}


def save_safetensors(path: str | os.PathLike[str], model: Model | Mapping[str, Any]) -> None:
    """Write what `Model.save` stores, or a dict of arrays, as a safetensors file.

    The weights keep this library's layout. An old file is replaced only once the new one is whole.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     rm.save_safetensors(f"{folder}/w.safetensors", rm.Dense(2, (3,)))
        ...     sorted(rm.load_safetensors(f"{folder}/w.safetensors"))
        ['b', 'w']
    """
    library = require("save_safetensors", "safetensors.numpy")
    if not isinstance(model, Model | Mapping):
        raise TypeError(
            f"save_safetensors: got a {type(model).__name__} to save; pass the path, then a Model "
            "or a dict of arrays"
        )
    given, metadata = _flattened(model) if isinstance(model, Model) else (model, None)
    arrays = {key: np.asarray(saving.plain(value), order="C") for key, value in given.items()}
    for key, array in arrays.items():
        if not isinstance(key, str) or key == "__metadata__" or array.dtype.kind not in "biuf":
            raise TypeError(
                f"save_safetensors: cannot store {key!r}, of type {array.dtype}; give real numbers "
                "under text names"
            )
    with atomic.writing(path) as file:
        file.write(library.save(arrays, metadata))


def _read(path: str | os.PathLike[str]) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    library = require("load_safetensors", "safetensors")
    os.stat(path)  # A missing file is the usual FileNotFoundError.
    if not os.path.isfile(path):
        raise BadFile("it is not a regular file")
    try:
        with library.safe_open(path, framework="numpy") as file:
            keys, metadata = file.keys(), file.metadata() or {}
            kinds = {key: file.get_slice(key).get_dtype() for key in keys}
            for key, kind in kinds.items():
                if kind[0] not in "BIU" and kind not in ("F16", "F32", "F64"):
                    raise BadFile(f"{key} has the type {kind}, which is not read")
            arrays = {key: file.get_tensor(key) for key in keys if kinds[key] != "BF16"}
        if len(arrays) < len(keys):  # NumPy has no bfloat16, which is the top half of a float32.
            with open(path, "rb") as raw:
                for key, tensor in library.deserialize(raw.read()):
                    if key not in arrays:
                        bits = np.frombuffer(tensor["data"], "<u2").astype(np.uint32) << 16
                        arrays[key] = bits.view(np.float32).reshape(tensor["shape"])
    except library.SafetensorError as error:
        raise BadFile(f"it is truncated, or not a safetensors file ({error})") from None
    return arrays, metadata


def _notes(metadata: dict[str, str]) -> tuple[Tree, Tree]:
    """The text attributes, and the tree of kinds. A file from elsewhere has neither."""
    try:
        notes = json.loads(metadata.get(_METADATA, '{"texts": {}, "types": {}}'))
        types = {
            path: {name: v if isinstance(v, str) else np.array(v) for name, v in group.items()}
            for path, group in notes["types"].items()
        }
        return dict(notes["texts"]), types
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise BadFile("its metadata is damaged") from None


def load_values(model: Model, values: Tree, types: Tree | None = None) -> None:
    """Check values, by path and name as in `saving.to_tree`, against a model, then copy them in."""
    kinds = {
        path: {name: saving.VARIABLE for name in group if not name.startswith(saving.ATTRIBUTE)}
        | (types or {}).get(path, {})
        for path, group in values.items()
    }
    Loading(model, {"values": values, "types": kinds}).commit()


def _by_layer(model: Model, leaves: Mapping[str, Any], types: Tree) -> Tree:
    models = saving.models_by_path(model)
    values: Tree = {path: {} for path in models}
    for key, leaf in leaves.items():
        path = f"root.{key}".rpartition(".")[0]
        while path not in models:
            path = path.rpartition(".")[0]
        name = f"root.{key}"[len(path) + 1 :]
        known = {*types.get(path, ()), *saving.nodes_of(models[path], set())}
        if name in models[path].SERIALIZED:
            name = saving.ATTRIBUTE + name
        elif saving.LOOSE + name in known:
            name = saving.LOOSE + name
        elif "." in name and name not in known:
            raise BadFile(
                f"it has {key}, but the model has no such layer; for PyTorch's weights use "
                "rm.load_pytorch"
            )
        values[path][name] = leaf
    for path, layer in models.items():
        if not values[path] and path not in types and hasattr(layer, "weight_initiallize"):
            raise BadFile(f"it has nothing for the model's layer {path}")
    return values


def load_safetensors(
    path: str | os.PathLike[str], model: Model | None = None
) -> dict[str, np.ndarray]:
    """Read a safetensors file as a dict of arrays. bfloat16 arrives as float32.

    Args:
        path: The file.
        model: Also load the arrays into this model, as `Model.load` does: it need not be built,
            and nothing changes unless everything fits. For PyTorch's layout use `load_pytorch`.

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
        arrays, metadata = _read(path)
        if model is not None:
            texts, types = _notes(metadata)
            # A new weight would otherwise share its memory with the array that is returned.
            copies = {key: array.copy() for key, array in arrays.items()}
            load_values(model, _by_layer(model, copies | texts, types), types)
    return arrays
