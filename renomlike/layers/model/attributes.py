"""``SERIALIZED`` attributes as leaves of a file. A leaf's *kind* says what the leaf cannot."""

from typing import Any

import numpy as np

from ...base import trees
from ...base.dtypes import is_float
from ...core import Node, Variable, to_value
from ...cuda.gpuvalue import GPUValue
from ...io.hdf5 import BadFile, Leaf

VARIABLE, NODE = "renom.Variable", "renom.Node"
_KINDS = {
    Variable: VARIABLE,
    Node: NODE,
    list: "list",
    tuple: "tuple",
    np.generic: "scalar",
    np.ndarray: "array",
}
_TEXT = "text "  # Before a kind: the leaf holds UTF-8.


def on_host(value: object) -> np.ndarray:
    return value.new_array() if isinstance(value, GPUValue) else np.asarray(to_value(value))


def plain(value: object) -> np.ndarray:
    """Values on the host. 16-bit floats widen, without loss, to a type that any reader knows."""
    array = on_host(value)
    return array.astype(np.float32) if array.itemsize == 2 and is_float(array.dtype) else array


def numbers(where: str, leaf: object) -> np.ndarray:
    if not (isinstance(leaf, np.ndarray) and (leaf.dtype.kind in "biuc" or is_float(leaf.dtype))):
        raise BadFile(f"{where} does not hold real numbers")
    return leaf


def lists_variables(value: object) -> bool:
    """Whether this is a list or tuple with a Variable in it. Each has its own entry in a file."""
    return isinstance(value, list | tuple) and bool(trees.leaves(value, Variable))


def to_leaf(where: str, value: object) -> tuple[Leaf, str | None]:
    if value is None:
        return np.array(0), "None"
    if isinstance(value, str) and "\0" not in value:
        return str(value), None
    if isinstance(value, bytes):
        return np.array(value) if value else np.empty(0, "S1"), "bytes"
    try:
        array = plain(value)
    except ValueError:
        array = np.array(None)
    kind = next((name for each, name in _KINDS.items() if isinstance(value, each)), None)
    if array.dtype.kind in "biufc":
        return array, kind
    # NumPy turns numbers that stand among text into text, and drops zero bytes at the end.
    if array.dtype.kind in "SU" and kind and array.tolist() == np.array(value, object).tolist():
        return (array, kind) if array.dtype.kind == "S" else (np.char.encode(array), _TEXT + kind)
    raise TypeError(
        f"save: {where} is listed in SERIALIZED but is a {type(value).__name__}; only None, "
        "numbers, text, bytes, and lists and arrays of one of these can be saved"
    )


def from_leaf(where: str, leaf: Leaf, kind: str | None, held: object) -> Any:
    """The inverse of `to_leaf`. ReNom's files have no kinds, so ``held`` shows what was meant."""
    if kind == "None":
        return None
    if isinstance(leaf, str):
        return leaf
    if kind in (VARIABLE, NODE):
        return (Variable if kind == VARIABLE else Node)(numbers(where, leaf))
    if leaf.dtype.kind in "SU" and kind is None:
        text = _TEXT if isinstance(held, str) else ""
        kind = text + ("list" if isinstance(held, list) else "")
    kind = kind or ""
    if kind == "bytes":
        return leaf.tobytes()
    if kind.startswith(_TEXT) and leaf.dtype.kind == "S":
        leaf, kind = np.char.decode(leaf, errors="replace"), kind.removeprefix(_TEXT)
    if kind in ("list", "tuple") and leaf.ndim:
        if not leaf.size and len(leaf):
            raise BadFile(f"{where} is a list of empty lists")
        return leaf.tolist() if kind == "list" else tuple(leaf.tolist())
    if kind == "array" or leaf.ndim:
        return leaf
    return leaf[()] if kind == "scalar" else leaf.item()
