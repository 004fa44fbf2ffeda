"""Nested Python values as JSON and a list of arrays, so that reading them runs no code."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .. import config
from ..core import Node
from ..cuda import runtime
from ..cuda.gpuvalue import GPUValue
from ..layers.model.attributes import plain
from .hdf5 import BadFile, Tree


class Later(NamedTuple):
    """An array that is fetched only when its turn comes to be written."""

    fetch: Callable[[], np.ndarray]


class Packer:
    """Turns values into JSON, in which anything but a list or an atom is ``{tag: content}``.

    Args:
        names: The name of each of the model's nodes, by ``id``.

    Attributes:
        arrays: The arrays that were met, by the key that stands for them.
    """

    def __init__(self, names: dict[int, str]) -> None:
        self.arrays: Tree = {}
        self._names = names

    def _array(self, tag: str, leaf: object) -> dict[str, str]:
        key = str(len(self.arrays))
        self.arrays[key] = leaf
        return {tag: key}

    def pack(self, value: object, where: str) -> Any:
        if isinstance(value, np.str_):
            return str(value)
        if isinstance(value, Later):
            return self._array("array", value.fetch)
        if isinstance(value, np.ndarray | np.generic | GPUValue):
            return self._pack_array(value, where)
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, bytes):
            return self._array("bytes", np.frombuffer(value, np.uint8))
        if isinstance(value, list | tuple):
            items = [self.pack(item, f"{where}[{j}]") for j, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, dict):
            pairs = [
                [self._key(k, where), self.pack(v, f"{where}[{k!r}]")] for k, v in value.items()
            ]
            return {"dict": pairs}
        raise _refusal(where, f"a {type(value).__name__}")

    def _key(self, key: Any, where: str) -> Any:
        # Optimizers written for ReNom keep their state by ``id(node)``.
        is_id = type(key) is int and key in self._names
        return {"id": self._names[key]} if is_id else self.pack(key, f"a key of {where}")

    def _pack_array(self, value: Any, where: str) -> Any:
        if isinstance(value, Node | GPUValue):
            return self._array("node" if isinstance(value, Node) else "gpu", plain(value))
        if np.ma.is_masked(value):
            raise _refusal(where, "a masked array")
        if value.dtype.kind not in "biufc":
            raise _refusal(where, f"an array of {value.dtype}")
        return self._array(
            "scalar" if isinstance(value, np.generic) else "array", np.asarray(value)
        )


def _refusal(where: str, what: str) -> TypeError:
    return TypeError(
        f"save_checkpoint: {where} is {what}; only None, numbers, text, bytes, arrays of numbers, "
        "and lists, tuples and dicts of these can be saved"
    )


def unpack(packed: Any, arrays: Tree, nodes: dict[str, Node]) -> Any:
    """The inverse of `Packer.pack`. It uses up ``arrays``, so that none is read twice."""
    if isinstance(packed, list):
        return [unpack(item, arrays, nodes) for item in packed]
    if not isinstance(packed, dict):
        return packed
    ((tag, content),) = packed.items()
    if tag in ("tuple", "dict"):
        return (tuple if tag == "tuple" else dict)(unpack(list(content), arrays, nodes))
    if tag == "id":
        return id(nodes[content])
    array = arrays.pop(content)
    if not isinstance(array, np.ndarray):
        raise BadFile(f"checkpoint/arrays/{content} is not an array")
    if tag == "node":
        return Node._adopt(
            np.asarray(array, array.dtype if array.dtype.kind == "f" else config.precision)
        )
    if tag == "gpu":
        return GPUValue(array, dtype=array.dtype) if runtime.active else array
    if tag == "bytes":
        return array.tobytes()
    return {"array": array, "scalar": array[()]}[tag]
