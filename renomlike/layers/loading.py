"""Checking a file's tree against a model, and only then changing the model."""

import contextlib
import copy
import math
import os
import warnings
from collections.abc import Iterator
from numbers import Number
from typing import Any

import numpy as np

from .. import config
from ..base.dtypes import bfloat16
from ..core import Node, Variable
from ..cuda import runtime
from ..io.atomic import FilePath
from ..io.hdf5 import BadFile, Tree
from . import saving
from .saving import ATTRIBUTE, LOOSE, NODE, VARIABLE
from .tree import Branch, dotted

_ABSENT: Any = object()
_NEVER_DECAYED = "b", "bias", "gain"


@contextlib.contextmanager
def reporting(action: str, path: FilePath) -> Iterator[None]:
    """Turn a `BadFile` into the error that users see."""
    runtime.refuse_in_capture("loads a file")
    try:
        yield
    except BadFile as error:
        raise ValueError(
            f"{action}: cannot use {os.fsdecode(path)}: {error}. Nothing was changed"
        ) from None


def sixteen_bits(name: Any) -> np.dtype | None:
    if name == "bfloat16":
        try:
            return bfloat16()
        except ImportError:
            raise ImportError("bfloat16 weights need ml_dtypes: pip install ml_dtypes") from None
    return np.dtype(np.float16) if name == "float16" else None


def _is_built_in(model: Any) -> bool:
    module = type(model).__module__
    return module.startswith(f"{__package__}.") and module != f"{__package__}.model"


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


def _text(leaf: Any) -> str | None:
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind == "S" and leaf.ndim == 0:
        return leaf.item().decode(errors="replace")
    return leaf if isinstance(leaf, str) else None


def _numbers(where: str, leaf: Any, kinds: str = "biuf") -> np.ndarray:
    if not isinstance(leaf, np.ndarray) or leaf.dtype.kind not in kinds:
        raise BadFile(f"{where} does not hold real numbers")
    return leaf


def _number(where: str, leaf: Any) -> float:
    if _numbers(where, leaf).ndim:
        raise BadFile(f"{where} is not a single number")
    return float(leaf)


def _other_path(model: Any, rest: str) -> Any:
    """The layer at a path that is not its first: ReNom saves a shared layer under each."""
    while model is not None and rest:
        children = [
            (saving.escaped(dotted(k)), m) for k, m in model._members() if isinstance(m, Branch)
        ]
        matches = [pair for pair in children if f"{rest}.".startswith(f"{pair[0]}.")]
        name, model = max(matches, key=lambda pair: len(pair[0]), default=("", None))
        rest = rest[len(name) + 1 :]
    return model


def _dry_build(layer: Any, shapes: dict[str, tuple[int, ...]]) -> dict[str, Node] | None:
    """Stand-ins for the weights of a lazy layer, if some input would give them these shapes."""

    def stand_in(*shape: int) -> Node:
        node = Node._adopt(np.broadcast_to(np.float32(0), shape))
        node.weight_decay = layer._weight_decay
        return node

    samples = []
    for shape in shapes.values():
        if shape and 0 not in shape:
            ones, groups = (1,) * (len(shape) - 2), getattr(layer, "_groups", 1)
            samples += [(shape[0], *ones), shape[1:], shape]
            samples += [(channels * groups, *ones) for channels in shape[1:2]]
    for sample in dict.fromkeys(filter(None, samples)):
        twin = copy.copy(layer)
        # Building may change what the layer holds, and the layer itself must stay as it is.
        held = {name: value for name, value in vars(layer).items() if not callable(value)}
        vars(twin).update({name: copy.copy(value) for name, value in held.items()})
        twin._weight, twin._initializer = stand_in, np.zeros
        with contextlib.suppress(ValueError):
            twin.weight_initiallize(sample)
            if {name: node.shape for name, node in twin.params.items()} == shapes:
                return dict(twin.params)
    return None


class Loading:
    """The changes that a file makes to a model. Creating this checks them; `commit` makes them.

    Args:
        root: The model.
        tree: What was read from the file.
        exact: Whether the file's weight decay also replaces one that the model was given.

    Attributes:
        nodes: The node that each name, such as ``root.l0/w``, will stand for.
    """

    def __init__(self, root: Any, tree: Tree, exact: bool = False) -> None:
        self.nodes: dict[str, Node] = {}
        self._exact = exact
        self._copies: dict[int, tuple[Node, np.ndarray, dict[str, Any]]] = {}
        self._installs: dict[tuple[int, str], tuple[Any, str, Node]] = {}
        self._attributes: list[tuple[Any, str, Any]] = []
        values, types = _groups(tree, "values"), _groups(tree, "types")
        models = saving.models_by_path(root)
        self._owned = saving.owned_by(models)
        for path in [*models, *(path for path in values if path not in models)]:
            model = models.get(path)
            if model is None and path.startswith("root."):
                model = _other_path(root, path.removeprefix("root."))
            if model is None and values[path]:
                raise _mismatch(f"it has the layer {path}, which the model lacks")
            if path in values and model is not None:
                self._plan(path, model, values[path], types.get(path, {}))
            elif model is not None and (model.params or hasattr(model, "weight_initiallize")):
                raise _mismatch(f"it lacks the model's layer {path}")

    def _plan(self, path: str, model: Any, values: Tree, types: Tree) -> None:
        arrays = {
            name: _numbers(f"{path}/{name}", leaf)
            for name, leaf in values.items()
            if not name.startswith(ATTRIBUTE)
        }
        existing = saving.nodes_of(model, self._owned)
        for name in existing.keys() - arrays.keys():
            if not name.startswith(LOOSE):
                raise _mismatch(f"it lacks the model's parameter {path}/{name}")
            warnings.warn(
                f"load: the file has no value for the Variable {path}.{name[len(LOOSE) :]}, which "
                "keeps its own; ReNom saves only those in params",
                stacklevel=5,
            )
        for name, value in model._serialized().items():
            learnt = name.startswith("_mov_") or not _is_built_in(model)
            found = saving.escaped(ATTRIBUTE + name) in values or saving.lists_variables(value)
            if learnt and not found:
                warnings.warn(
                    f"load: the file has no value for {path}.{name}, which keeps its own; save "
                    "the model itself, not only its parameters",
                    stacklevel=5,
                )
        stand_ins = self._check_new(path, model, arrays, existing)
        for name in stand_ins | arrays:  # ReNom's files do not keep the order of the params.
            where, node = f"{path}/{name}", existing.get(name)
            facts = {
                key: types.get(f"{name}.{key}") for key in ("_auto_update", "_decay", "_dtype")
            }
            if node is None:
                key = id(model), name
                node = self._installs[key][2] if key in self._installs else None
                node = self.nodes.get(_text(types.get(f"{name}._same_as")) or "", node)
                if node is None:
                    node = _new_node(where, arrays[name], types.get(name), facts["_dtype"])
                    node.weight_decay = _first_decay(model, name, stand_ins)
                self._installs[key] = model, saving.unescaped(name), node
            self._plan_copy(where, node, arrays[name], facts)
        for name in values.keys() - arrays.keys():
            self._plan_attribute(path, model, name, values[name], _text(types.get(name)), arrays)

    def _check_new(self, path: str, model: Any, arrays: Tree, existing: Tree) -> dict[str, Node]:
        """Refuse what the model cannot be waiting for, and return a lazy layer's stand-ins."""
        lazy = hasattr(model, "weight_initiallize") or not _is_built_in(model)
        shapes = {}
        for name in sorted(arrays.keys() - existing.keys()):
            if name.startswith(LOOSE):
                attribute = name.removeprefix(LOOSE)
                awaited = attribute.isidentifier() and getattr(model, attribute, None) is None
                awaited = awaited and not _is_built_in(model) and not attribute.startswith("__")
            else:
                awaited, shapes[name] = lazy and not model.params, arrays[name].shape
            if not awaited:
                raise _mismatch(f"it has the parameter {path}/{name}, which the model lacks")
        stand_ins = _dry_build(model, shapes) if shapes and _is_built_in(model) else {}
        if stand_ins is None:
            raise _mismatch(
                f"it has {shapes} for {path}, which this {type(model).__name__} cannot have"
            )
        return stand_ins

    def _plan_copy(self, where: str, node: Node, array: np.ndarray, facts: Tree) -> None:
        if node.shape != array.shape:
            raise _mismatch(f"{where} is {array.shape} in it but {node.shape} in the model")
        if node._record.time:
            raise _mismatch(f"the model's {where} is the result of an op, not a Variable")
        earlier = self._copies.get(id(node))
        if earlier and not np.array_equal(earlier[1], array, equal_nan=True):
            raise _mismatch(f"the model shares {where} with another layer, but their values differ")
        settings: dict[str, Any] = {}
        if facts["_auto_update"] is not None:
            settings["_auto_update"] = bool(_number(f"{where}._auto_update", facts["_auto_update"]))
        if facts["_decay"] is not None:
            decay = _number(f"{where}._decay", facts["_decay"])
            if decay < 0 or decay == math.inf:
                raise BadFile(f"{where} has the weight decay {decay}")
            if self._exact or not node.weight_decay:
                settings["weight_decay"] = None if math.isnan(decay) else decay
        self.nodes[where], self._copies[id(node)] = node, (node, array, settings)

    def _plan_attribute(
        self, path: str, model: Any, key: str, leaf: Any, kind: str | None, arrays: Tree
    ) -> None:
        name, where = saving.unescaped(key).removeprefix(ATTRIBUTE), f"{path}/{key}"
        if name not in model.SERIALIZED:
            raise _mismatch(f"it has {where}, which is not in {type(model).__name__}.SERIALIZED")
        value, held = _attribute(where, leaf, kind), vars(model).get(name)
        if _is_built_in(model):  # These are numbers, or statistics in the shape of the weights.
            shape = _numbers(where, leaf).shape
            fits = held is None and all(array.shape == shape for array in arrays.values())
            if shape and not fits:
                raise _mismatch(f"{where} is {shape}, which does not fit the layer")
        if isinstance(held, Variable) and isinstance(value, Variable):
            facts = dict.fromkeys(("_auto_update", "_decay"))
            self._plan_copy(where, held, leaf, facts)
        elif not saving.lists_variables(held):
            self._attributes.append((model, name, value))

    def commit(self) -> None:
        """Change the model. If one of its setters refuses a value, all is put back."""
        with contextlib.ExitStack() as undo:
            for model, name, node in self._installs.values():
                if name.startswith(LOOSE):
                    _assign(model, name.removeprefix(LOOSE), node, undo)
                else:
                    model.params[name] = node
                    undo.callback(model.params.__delitem__, name)
            for model, name, value in self._attributes:
                _assign(model, name, value, undo)
            undo.pop_all()
        for node, array, settings in self._copies.values():
            if node._host is None or not np.may_share_memory(node._host, array):
                node.copy_from(array)
            vars(node).update(settings)


def _assign(model: Any, name: str, value: Any, undo: contextlib.ExitStack) -> None:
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


def _new_node(where: str, array: np.ndarray, kind: Any, dtype: Any) -> Node:
    if _text(kind) not in (VARIABLE, NODE):
        raise BadFile(f"{where} is neither a {VARIABLE} nor a {NODE}")
    narrow = sixteen_bits(_text(dtype))
    values = np.asarray(array, config.precision if narrow is None else narrow)
    node = (Variable if _text(kind) == VARIABLE else Node)._adopt(values)
    node._auto_update = isinstance(node, Variable)
    return node


def _first_decay(model: Any, name: str, stand_ins: dict[str, Node]) -> float | None:
    """The weight decay that the layer itself would have given a weight."""
    if name in stand_ins:
        return stand_ins[name].weight_decay
    undecayed = name in _NEVER_DECAYED or name.startswith(LOOSE)
    return None if undecayed else getattr(model, "_weight_decay", None)


def _attribute(where: str, leaf: Any, kind: str | None) -> Any:
    if kind == "None" or _text(leaf) is not None:
        return None if kind == "None" else _text(leaf)
    if kind in (VARIABLE, NODE):
        return (Variable if kind == VARIABLE else Node)(_numbers(where, leaf))
    array = _numbers(where, leaf, "biufc")
    if kind in ("list", "tuple") and array.ndim:
        if not array.size and len(array):
            raise BadFile(f"{where} is a list of empty lists")
        return array.tolist() if kind == "list" else tuple(array.tolist())
    if kind == "array" or array.ndim:
        return array
    return array[()] if kind == "scalar" else array.item()
