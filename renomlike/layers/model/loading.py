"""Checking a file's tree against a model, and only then changing the model."""

import contextlib
import math
import os
from collections.abc import Iterable, Iterator
from numbers import Number
from typing import TYPE_CHECKING, Any

import numpy as np

from ... import config
from ...base.warnings import warn
from ...core import Node, Variable
from ...cuda import runtime
from ...io.atomic import FilePath
from ...io.hdf5 import BadFile, Leaf, Tree
from . import attributes, saving, weights
from .attributes import NODE, VARIABLE, numbers
from .parts import Part
from .saving import ATTRIBUTE, KIND, public_name
from .tree import Branch, dotted, members_of
from .weights import LOOSE

if TYPE_CHECKING:
    from . import Model

_ABSENT = object()
_NEVER_DECAYED = "b", "bias", "gain"
_FACTS = "_auto_update", "_constant", "_decay", "_dtype", "_same_as"


@contextlib.contextmanager
def reporting(action: str, source: FilePath) -> Iterator[None]:
    """Turn a `BadFile` into the error that users see."""
    runtime.refuse_in_capture("loads a file")
    try:
        yield
    except BadFile as error:
        raise ValueError(
            f"{action}: cannot use {os.fsdecode(source)}: {error}. Nothing was changed"
        ) from None


def _mismatch(detail: str) -> BadFile:
    return BadFile(f"{detail}; build the model as it was when it was saved")


def _groups(tree: Tree, name: str) -> dict[str, Tree]:
    groups = tree.get(name)
    if not isinstance(groups, dict) or "root" not in groups:
        raise BadFile(f"it is an HDF5 file but not a saved model: it has no {name}/root")
    for path, group in groups.items():
        if not isinstance(group, dict) or any(isinstance(leaf, dict) for leaf in group.values()):
            raise BadFile(f"{name}/{path} is not a group of datasets")
    return groups


def _text(leaf: object) -> str | None:
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind == "S" and leaf.ndim == 0:
        return leaf.item().decode(errors="replace")
    return leaf if isinstance(leaf, str) else None


def _number(where: str, leaf: object) -> float:
    array = numbers(where, leaf)
    if array.ndim or array.dtype.kind == "c":
        raise BadFile(f"{where} is not a single number")
    return float(array)


def _at_other_path(root: "Model", path: str) -> "Model | None":
    """The layer at a path that is not its first: ReNom saves a shared layer under each."""
    model: Model | None = root if path.startswith("root.") else None
    rest = path.removeprefix("root.")
    while model is not None and rest:
        held = {saving.escaped(dotted(k)): m for k, m in members_of(model) if isinstance(m, Branch)}
        name = max((n for n in held if f"{rest}.".startswith(f"{n}.")), key=len, default="")
        model, rest = held.get(name), rest[len(name) + 1 :]  # type: ignore[assignment]
    return model


class Loading:
    """The changes that a file makes to a model. Creating this checks them; `commit` makes them.

    Args:
        root: The model.
        tree: What was read from the file. New weights take over its arrays.
        part: What to load, and the report to fill. By default all.
        exact: Whether the file's weight decay replaces the one that the model was given.
        dtype: The type of new weights. By default ``precision``, or 16 bits if they were saved so.

    Attributes:
        nodes: The node that each name, such as ``root.l0/w``, will stand for.
    """

    def __init__(
        self,
        root: "Model",
        tree: Tree,
        part: Part | None = None,
        exact: bool = False,
        dtype: np.dtype | None = None,
    ) -> None:
        self.nodes: dict[str, Node] = {}
        self._part, self._exact, self._dtype = part or Part(root), exact, dtype
        self._root, self._report = root, self._part.report
        self._copies: dict[int, tuple[Node, np.ndarray, dict[str, Any]]] = {}
        self._installs: dict[tuple[int, str], tuple[Model, str, Node]] = {}
        self._made: set[int] = set()
        self._attributes: list[tuple[Model, str, object]] = []
        values, types = _groups(tree, "values"), _groups(tree, "types")
        layout = saving.Layout(root)
        in_file = [public_name(path, key) for path in values for key in values[path]]
        self._part.check("load", [*layout.public_names(), *in_file])
        nodes = {id(model): layout.nodes[path] for path, model in layout.models.items()}
        models = {path: _at_other_path(root, path) for path in values if path not in layout.models}
        models = layout.models | models
        # A tied weight needs to be there under only one of its names.
        given = {
            id(nodes[id(m)].get(k))
            for p, m in models.items()
            if id(m) in nodes
            for k in values.get(p, ())
        }
        for path, layer in layout.models.items():
            self._check_missing(path, layer, layout.nodes[path], values.get(path), given)
        for path, model in models.items():
            found = values.get(path, {}).items()
            chosen = {
                key: leaf for key, leaf in found if self._part.chooses(public_name(path, key))
            }
            if chosen and model is None:
                detail = f"it has the layer {path}, which the model lacks"
                self._leave(self._report.unexpected, path, chosen, detail)
            elif chosen and model is not None:
                self._plan(path, model, nodes[id(model)], chosen, types.get(path, {}))

    def _leave(self, names: list[str], path: str, keys: Iterable[str | None], detail: str) -> None:
        """Refuse what does not fit or, if that is allowed, add it to a list of the report."""
        if self._part.strict:
            raise _mismatch(f"{detail} (strict=False loads what fits)")
        names += [public_name(path, key) for key in keys]

    def _check_missing(
        self,
        path: str,
        model: "Model",
        existing: dict[str, Node],
        values: Tree | None,
        given: set[int],
    ) -> None:
        wanted: list[str | None] = [k for k, n in existing.items() if id(n) not in given]
        if values is None and not existing and hasattr(model, "weight_initiallize"):
            wanted = [None]
        for name, value in model._serialized().items():
            learnt = name in model._STATISTICS or not model._built_in
            if learnt and not attributes.lists_variables(value):
                wanted.append(saving.escaped(ATTRIBUTE + name))
        for key in wanted:
            if key in (values or ()) or not self._part.chooses(public_name(path, key)):
                continue
            if key and self._part.strict and key.startswith((LOOSE, ATTRIBUTE)):
                warn(
                    f"load: the file has no value for root.{public_name(path, key)}, which keeps "
                    "its own; ReNom saves only params and SERIALIZED attributes"
                )
                self._report.missing.append(public_name(path, key))
            else:
                what = f"layer {path}" if values is None else f"parameter {path}/{key}"
                self._leave(self._report.missing, path, [key], f"it lacks the model's {what}")

    def _plan(
        self, path: str, model: "Model", existing: dict[str, Node], values: Tree, types: Tree
    ) -> None:
        arrays = {
            key: numbers(f"{path}/{key}", leaf)
            for key, leaf in values.items()
            if not key.startswith(ATTRIBUTE)
        }
        fitting = self._fitting(path, model, existing, arrays)
        for key, like in fitting.items():
            facts = {fact: types.get(f"{key}.{fact}") for fact in _FACTS}
            where, node = f"{path}/{key}", existing.get(key)
            if node is None or node.shape != arrays[key].shape or model.params._must_replace(key):
                install = self._installs.get((id(model), key))
                node = self.nodes.get(_text(facts["_same_as"]) or "", install and install[2])
                if node is None:
                    node = self._new_node(where, arrays[key], _text(types.get(key)), facts)
                    node.weight_decay = _first_decay(model, key, like)
                self._installs[id(model), key] = model, saving.unescaped(key), node
            self._plan_copy(where, node, arrays[key], facts)
            self._report.used.append(public_name(path, key))
        for key in [key for key in values if key not in arrays]:
            if arrays and not fitting:  # Statistics and settings belong with their weights.
                self._report.mismatched.append(public_name(path, key))
                continue
            kind = _text(types.get(key + KIND, types.get(key)))  # Version 1 used the bare name.
            shapes = [array.shape for array in (arrays or existing).values()]
            self._plan_attribute(path, model, key, values[key], kind, shapes)

    def _fitting(
        self, path: str, model: "Model", existing: dict[str, Node], arrays: dict[str, np.ndarray]
    ) -> dict[str, Node | None]:
        """The keys that the model can take, each with a Node like the one it has or would make."""
        fitting: dict[str, Node | None] = {}
        shapes = {}
        for key, array in arrays.items():
            node = existing.get(key)
            if node is not None and model._may_hold(key, node.shape, array.shape):
                fitting[key] = node
            elif node is not None:
                detail = f"{path}/{key} is {array.shape} in it but {node.shape} in the model"
                self._leave(self._report.mismatched, path, [key], detail)
            elif not _is_awaited(model, key):
                detail = f"it has the parameter {path}/{key}, which the model lacks"
                self._leave(self._report.unexpected, path, [key], detail)
            elif model._built_in:
                shapes[key] = array.shape
            else:
                fitting[key] = None
        stand_ins = model._stand_ins(shapes) if shapes else {}
        if stand_ins is None:
            detail = f"it has {shapes} for {path}, which this {type(model).__name__} cannot have"
            self._leave(self._report.mismatched, path, shapes, detail)
        return {**(stand_ins or {}), **fitting}  # ReNom's files do not keep the order of params.

    def _new_node(self, where: str, array: np.ndarray, kind: str | None, facts: Tree) -> Node:
        if kind not in (VARIABLE, NODE):
            raise BadFile(f"{where} is neither a {VARIABLE} nor a {NODE}")
        saved, dtype = _text(facts["_dtype"]), self._dtype or np.dtype(config.precision)
        if array.dtype.kind == "c":
            dtype = np.promote_types(dtype, np.complex64)
        elif self._dtype is None and saved in ("float16", "bfloat16"):
            dtype = weights.float_type("load", saved)
        node = (Variable if kind == VARIABLE else Node)._adopt(np.asarray(array, dtype, order="C"))
        node._auto_update = kind == VARIABLE
        node._constant = kind == NODE and facts["_constant"] is not None
        self._made.add(id(node))
        return node

    def _plan_copy(self, where: str, node: Node, array: np.ndarray, facts: Tree) -> None:
        if node.shape != array.shape:
            raise _mismatch(f"{where} is {array.shape} in it but {node.shape} in the model")
        if array.dtype.kind == "c" != node.dtype.kind:
            raise _mismatch(f"{where} does not hold real numbers")
        if node._record.time:
            raise _mismatch(f"the model's {where} is the result of an op, not a Variable")
        earlier = self._copies.get(id(node))
        if earlier and not np.array_equal(earlier[1], array, equal_nan=True):
            raise _mismatch(f"the model shares {where} with another layer, but their values differ")
        settings: dict[str, Any] = {}
        if facts.get("_auto_update") is not None:
            settings["_auto_update"] = bool(_number(f"{where}._auto_update", facts["_auto_update"]))
        if facts.get("_decay") is not None:
            decay = _number(f"{where}._decay", facts["_decay"])
            if decay < 0 or decay == math.inf:
                raise BadFile(f"{where} has the weight decay {decay}")
            if self._exact or not node.weight_decay:
                settings["weight_decay"] = None if math.isnan(decay) else decay
        self.nodes[where], self._copies[id(node)] = node, (node, array, settings)

    def _plan_attribute(
        self, path: str, model: "Model", key: str, leaf: Leaf, kind: str | None, shapes: list[tuple]
    ) -> None:
        name, where = saving.unescaped(key).removeprefix(ATTRIBUTE), f"{path}/{key}"
        if name not in model.SERIALIZED:
            detail = f"it has {where}, which is not in {type(model).__name__}.SERIALIZED"
            return self._leave(self._report.unexpected, path, [key], detail)
        held = vars(model).get(name)
        value = attributes.from_leaf(where, leaf, kind, held)
        if model._built_in:  # These are numbers, or statistics in the shape of the weights.
            shape = numbers(where, leaf).shape
            if shape and not (name in model._STATISTICS and set(shapes) <= {shape}):
                detail = f"{where} is {shape}, which does not fit the layer"
                return self._leave(self._report.mismatched, path, [key], detail)
        if isinstance(held, Variable) and isinstance(value, Variable):
            self._plan_copy(where, held, numbers(where, leaf), {})
        elif not attributes.lists_variables(held):
            self._attributes.append((model, name, value))
        self._report.used.append(public_name(path, key))

    def commit(self) -> None:
        """Change the model. If one of its setters refuses a value, all is put back."""
        with contextlib.ExitStack() as undo:
            for model, name, node in self._installs.values():
                if name.startswith(LOOSE):
                    node._constant |= model.params._frozen
                    _assign(model, name.removeprefix(LOOSE), node, undo)
                else:
                    undo.callback(model.params.replace, dict(model.params))
                    model.params[name] = node
            for model, name, value in self._attributes:
                _assign(model, name, value, undo)
            undo.pop_all()
        for node, array, settings in self._copies.values():
            if id(node) not in self._made:
                node.copy_from(array)
            vars(node).update(settings)
        self._root.params._is_loaded = True


def _is_awaited(model: "Model", key: str) -> bool:
    """Whether a model may be going to make a weight that it does not have yet."""
    if not key.startswith(LOOSE):
        return not model.params and (hasattr(model, "weight_initiallize") or not model._built_in)
    name = key.removeprefix(LOOSE)
    is_free = name.isidentifier() and getattr(model, name, None) is None
    return is_free and not model._built_in and not name.startswith("__")


def _assign(model: "Model", name: str, value: object, undo: contextlib.ExitStack) -> None:
    old = getattr(model, name, _ABSENT)
    try:
        setattr(model, name, value)
    except (ValueError, TypeError, AttributeError) as error:
        raise _mismatch(f"{type(model).__name__} refuses its value of {name} ({error})") from None
    if old is _ABSENT:
        undo.callback(delattr, model, name)
    else:
        undo.callback(setattr, model, name, old)
    if name in vars(model) and not isinstance(value, Number | str):
        runtime.invalidate_graphs()  # They would go on using the array that was replaced.


def _first_decay(model: "Model", key: str, like: Node | None) -> float | None:
    """The weight decay that the layer itself would have given a weight."""
    if like is not None:
        return like.weight_decay
    undecayed = key in _NEVER_DECAYED or key.startswith(LOOSE)
    return None if undecayed else getattr(model, "_weight_decay", None)
