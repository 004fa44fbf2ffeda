"""A model's values as a tree in ReNom's layout. `loading` is the way back."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..base import trees
from ..base.dtypes import is_float
from ..core import Node, Variable, to_value
from ..cuda import runtime
from ..cuda.gpuvalue import GPUValue
from ..io.hdf5 import Tree
from . import weights
from .tree import dotted

ATTRIBUTE, LOOSE = "__dict__.", "__variable__."
VARIABLE, NODE = "renom.Variable", "renom.Node"


def escaped(name: Any) -> str:
    """A name that HDF5 takes as one name."""
    text = str(name).replace("%", "%25").replace("/", "%2F").replace("\0", "%00")
    return {"": "%", ".": "%2E"}.get(text, text)


def unescaped(name: str) -> str:
    text = {"%": "", "%2E": "."}.get(name, name)
    return text.replace("%00", "\0").replace("%2F", "/").replace("%25", "%")


def models_by_path(root: Any) -> dict[str, Any]:
    models: dict[str, Any] = {}
    for path, model in root._walk(afresh=True):
        name = escaped(".".join(path))
        if models.setdefault(name, model) is not model:
            raise ValueError(
                f"two layers have the path {name}, so no file can hold both; rename one"
            )
    return models


def nodes_of(model: Any, owned: set[int]) -> dict[str, Node]:
    """A model's params and other Variables by their names in a file, but for the ``owned``."""
    nodes = {escaped(name): node for name, node in model.params.items()}
    for slot in weights.own_slots(model):
        name = dotted(slot.keys)
        if not (slot.in_params or id(slot.node) in owned or name in model.SERIALIZED):
            nodes[escaped(LOOSE + name)] = slot.node
    return nodes


def owned_by(models: dict[str, Any]) -> set[int]:
    return {id(node) for model in models.values() for node in model.params.values()}


def named_nodes(root: Any) -> Iterator[tuple[str, Node]]:
    """Each node that a file holds, as ``root.l0/w``; a shared one under each of its names."""
    models = models_by_path(root)
    owned = owned_by(models)
    for path, model in models.items():
        for name, node in nodes_of(model, owned).items():
            yield f"{path}/{name}", node


def plain(value: Any) -> np.ndarray:
    """Values on the host. 16-bit floats widen, without loss, to a type that any reader knows."""
    array = value.new_array() if isinstance(value, GPUValue) else np.asarray(to_value(value))
    narrow = array.itemsize == 2 and is_float(array.dtype)
    return array.astype(np.float32) if narrow else array


def lists_variables(value: Any) -> bool:
    """Whether this is a list or tuple with a Variable in it. Each has its own entry in a file."""
    return isinstance(value, list | tuple) and any(
        isinstance(node, Variable) for node in trees.leaves(value, Node)
    )


def _attribute(where: str, value: Any) -> tuple[Any, str | None]:
    """A SERIALIZED attribute as a leaf, and its kind if the leaf does not tell."""
    if value is None:
        return 0, "None"
    if isinstance(value, str) and "\0" not in value:
        return str(value), None
    try:
        array = plain(value)
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "biufc":
        raise TypeError(
            f"save: {where} is listed in SERIALIZED but is a {type(value).__name__}; only numbers, "
            "arrays of numbers, text and None can be saved"
        )
    kinds = {Variable: VARIABLE, Node: NODE, list: "list", tuple: "tuple", np.generic: "scalar"}
    kinds[np.ndarray] = "array"
    return array, next((name for kind, name in kinds.items() if isinstance(value, kind)), None)


def to_tree(root: Any) -> Tree:
    """The groups ``values`` and ``types``. Parameters are fetched as they are written."""
    runtime.refuse_in_capture("saves a model")
    models = models_by_path(root)
    values: Tree = {path: {} for path in models}
    types: Tree = {path: {} for path in models}
    first_names: dict[int, str] = {}
    for full_name, node in named_nodes(root):
        path, name = full_name.split("/")
        facts: Tree = {name: VARIABLE if isinstance(node, Variable) else NODE}
        if isinstance(node, Variable):
            decay = np.nan if node.weight_decay is None else float(node.weight_decay)
            facts |= {f"{name}._auto_update": bool(node._auto_update), f"{name}._decay": decay}
        if node.itemsize == 2:
            facts[f"{name}._dtype"] = node.dtype.name
        if first_names.setdefault(id(node), full_name) != full_name:
            facts[f"{name}._same_as"] = first_names[id(node)]
        if name.startswith(ATTRIBUTE) or facts.keys() & types[path].keys():
            raise ValueError(f"save: the name {full_name} has a meaning in the file; rename it")
        values[path][name] = lambda node=node: plain(node)
        types[path] |= facts
    for path, model in models.items():
        for name, value in model._serialized().items():
            if lists_variables(value):
                if not all(isinstance(item, Variable) for item in value):
                    raise TypeError(
                        f"save: {path}.{name} is listed in SERIALIZED but mixes Variables with "
                        "other things; keep the Variables in a list of their own"
                    )
                continue
            key = escaped(ATTRIBUTE + name)
            values[path][key], kind = _attribute(f"{path}.{name}", value)
            if kind is not None:
                types[path][key] = kind
    return {"values": values, "types": types}
