"""A model's values as a tree in ReNom's layout. `loading` is the way back."""

import contextlib
import functools
import os
import shutil
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ...base.warnings import warn
from ...core import Node, Variable
from ...cuda import runtime
from ...io import hdf5
from ...io.atomic import FilePath
from ...io.hdf5 import BadFile, Tree
from . import attributes, hidden, weights
from .attributes import NODE, VARIABLE
from .parts import Part
from .tree import Path, dotted
from .weights import LOOSE

if TYPE_CHECKING:
    from . import Model

ATTRIBUTE = "__dict__."
KIND = "._kind"
"""After an attribute's name in ``types``. ReNom programs take the bare name there for a Node."""

Fetch = Callable[[Node], np.ndarray]


def escaped(name: object) -> str:
    """A name that HDF5 takes as one name."""
    text = str(name).replace("%", "%25").replace("/", "%2F").replace("\0", "%00")
    return {"": "%", ".": "%2E"}.get(text, text)


def unescaped(name: str) -> str:
    text = {"%": "", "%2E": "."}.get(name, name)
    return text.replace("%00", "\0").replace("%2F", "/").replace("%25", "%")


def group_name(path: Path) -> str:
    return escaped(".".join(path))


def public_name(group: str, key: str | None = None) -> str:
    """The dotted name by which users know a group of a file, or an entry in it."""
    own = [] if key is None else [key.removeprefix(ATTRIBUTE).removeprefix(LOOSE)]
    return ".".join([group, *own]).partition(".")[2]


class Layout:
    """Where a model's layers and Nodes go in a file.

    Attributes:
        models: Each layer by the name of its group, such as ``root.l0``.
        nodes: For each group its Nodes by key; a tied one wherever it is held.
    """

    def __init__(self, root: "Model") -> None:
        found = weights.without_aliases(weights.slots(root, afresh=True))
        self.models: dict[str, Model] = {}
        for path, model in root._walk():
            if self.models.setdefault(group_name(path), model) is not model:
                raise ValueError(
                    f"two layers have the path {group_name(path)}, so no file can hold both; "
                    "rename one"
                )
        self.nodes: dict[str, dict[str, Node]] = {group: {} for group in self.models}
        for slot in found:
            name = dotted(slot.keys)
            if slot.in_params or name not in slot.model.SERIALIZED:
                key = escaped(name if slot.in_params else LOOSE + name)
                self.nodes[group_name(slot.path)][key] = slot.node

    def named_nodes(self) -> dict[str, Node]:
        """Each Node under names such as ``root.l0/w``."""
        return {f"{g}/{key}": node for g, own in self.nodes.items() for key, node in own.items()}

    def public_names(self) -> list[str]:
        keys = {g: [None, *self.nodes[g], *model.SERIALIZED] for g, model in self.models.items()}
        return [public_name(group, key) for group in keys for key in keys[group]]


def _facts(key: str, node: Node) -> Tree:
    facts: Tree = {key: VARIABLE if isinstance(node, Variable) else NODE}
    if isinstance(node, Variable):
        decay = np.nan if node.weight_decay is None else float(node.weight_decay)
        facts |= {f"{key}._auto_update": bool(node._auto_update), f"{key}._decay": decay}
    elif node._constant:
        facts[f"{key}._constant"] = True
    if node.itemsize == 2:
        facts[f"{key}._dtype"] = node.dtype.name
    return facts


def to_tree(layout: Layout, part: Part, fetch: Fetch = attributes.plain) -> Tree:
    """The groups ``values`` and ``types``. Parameters are fetched as they are written."""
    runtime.refuse_in_capture("saves a model")
    part.check("save", layout.public_names())
    for name, value in hidden.find(layout.models["root"]) if part.only is None else ():
        if part.takes(name):
            warn(
                f"save: {name} reaches a {type(value).__name__} that is not saved; {hidden.HOLD_IT}"
            )
    tree: Tree = {"values": {}, "types": {}}
    first_names: dict[int, str] = {}
    for group, model in layout.models.items():
        weights.check_buffers("save", model)
        values: Tree = {}
        types: Tree = {}
        for key, node in layout.nodes[group].items():
            if not part.chooses(public_name(group, key)):
                continue
            name, facts = f"{group}/{key}", _facts(key, node)
            if first_names.setdefault(id(node), name) != name:
                facts[f"{key}._same_as"] = first_names[id(node)]
            if key.startswith(ATTRIBUTE) or facts.keys() & types.keys():
                raise ValueError(f"save: the name {name} has a meaning in the file; rename it")
            values[key] = functools.partial(fetch, node)
            types |= facts
        for name, value in model._serialized().items():
            key = escaped(ATTRIBUTE + name)
            if attributes.lists_variables(value):
                _require_only_variables(f"{group}.{name}", value)
            elif part.chooses(public_name(group, key)):
                values[key], kind = attributes.to_leaf(f"{group}.{name}", value)
                types |= {} if kind is None else {key + KIND: kind}
        part.report.used += [public_name(group, key) for key in values]
        if values or part.is_whole or group == "root":
            tree["values"][group], tree["types"][group] = values, types
    return tree


def _require_only_variables(where: str, items: list[object]) -> None:
    if not all(isinstance(item, Variable) for item in items):
        raise TypeError(
            f"save: {where} is listed in SERIALIZED but mixes Variables with other things; keep "
            "the Variables in a list of their own"
        )


def write(path: FilePath, layout: Layout, part: Part, more: Tree | None = None) -> None:
    """Save a model. Weights that have diverged do not take the place of good ones unannounced."""
    unchecked = os.path.isfile(path)

    def fetch(node: Node) -> np.ndarray:
        nonlocal unchecked
        values = attributes.plain(node)
        if unchecked and node._auto_update and not _is_finite(values):
            unchecked = False
            warn(f"the weights that go to {os.fsdecode(path)} hold NaN or infinity{_keep(path)}")
        return values

    hdf5.write(path, to_tree(layout, part, fetch) | (more or {}))


def _is_finite(values: np.ndarray) -> bool:
    real = np.abs(values) if values.dtype.kind == "c" else values
    return bool(np.isfinite([real.min(initial=0), real.max(initial=0)]).all())  # With no copy.


def _keep(path: FilePath) -> str:
    """Copy a file aside if its weights are finite, and say so."""
    with contextlib.suppress(BadFile, KeyError, AttributeError):
        groups = hdf5.read(path, ("values",))["values"].values()
        leaves = [leaf for group in groups for leaf in group.values() if not isinstance(leaf, str)]
        if all(leaf.dtype.kind not in "fc" or _is_finite(leaf) for leaf in leaves):
            kept = f"{os.fsdecode(path)}.finite"
            shutil.copy(os.fsdecode(path), kept)
            return f"; the earlier file is kept as {kept}"
    return ""
