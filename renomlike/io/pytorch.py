"""Weights that are laid out as in PyTorch. PyTorch itself is not needed."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ..core import Node
from ..layers.batch_norm import BatchNormalize
from ..layers.model import Model, attributes, saving
from ..layers.model.loading import Loading, reporting
from ..layers.model.parts import Names, Part, Report
from ..layers.model.saving import ATTRIBUTE, public_name
from ..layers.model.tree import members_of
from ..layers.model.weights import LOOSE, float_type
from ..layers.parametrized import Parametrized
from ..layers.sequential import Sequential
from .atomic import FilePath
from .hdf5 import BadFile, Tree
from .pytorch_layers import Rule, Shapes, rules
from .safetensors import Tensors, as_tree

_COUNT = "num_batches_tracked"
_NO_AFFINE = {"w": 1, "b": 0}


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


class _Place(NamedTuple):
    """A layer under one of its dotted names, ours and PyTorch's."""

    ours: str
    theirs: str
    layer: Model


def _places(action: str, root: Model, names: Mapping[str, str]) -> list[_Place]:
    """Every layer. As in a state dict, one that several attributes hold comes under each."""
    seen: set[int] = set()

    def walk(place: _Place, above: tuple[int, ...]) -> Iterator[_Place]:
        seen.add(id(place.layer))
        yield place
        above = *above, id(place.layer)
        for keys, child in members_of(place.layer):
            repeated = id(child) in (seen if len(keys) > 1 else above)
            if isinstance(child, Model) and not repeated:
                ours, theirs = place.ours, place.theirs
                for key in map(str, keys):
                    numbered = isinstance(place.layer, Sequential) and re.fullmatch(r"l\d+", key)
                    ours = _joined(ours, key)
                    theirs = names.get(ours, _joined(theirs, key[1:] if numbered else key))
                yield from walk(_Place(ours, theirs, child), above)

    found = list(walk(_Place("", names.get("", ""), root), ()))
    for name in names:
        if name and not any(f"{place.ours}.".startswith(f"{name}.") for place in found):
            raise ValueError(
                f"{action}: names has {name!r}, which is no layer of the model; its keys are our "
                "names and its values PyTorch's"
            )
    return found


def _is_convertible(layer: Model) -> bool:
    is_users = not layer._built_in and layer._own_parameters()
    return bool(rules(layer, _no_shapes) or is_users or not isinstance(layer, Parametrized))


def _unconvertible(place: _Place) -> str:
    return (
        f"{type(place.layer).__name__} at {place.ours!r} has no counterpart in PyTorch, or has "
        "not made its weights yet; call the model first, or take the other layers one by one"
    )


def _no_shapes(name: str) -> None:
    return None


def _rules_of(place: _Place, nodes: Mapping[str, Node], shapes: Shapes) -> list[Rule]:
    """A layer's rules. Weights that a user has added keep their name and their layout."""
    known = rules(place.layer, shapes)
    covered = {rule.ours for rule in known}
    others = [Rule(key, (key.removeprefix(LOOSE),)) for key in nodes if key not in covered]
    return [*known, *others]


class _Entries:
    """A state dict. Each entry that is read is ticked off."""

    def __init__(self, weights: Mapping[str, Any]) -> None:
        self._weights = weights
        self.unused = dict.fromkeys(key for key in weights if not str(key).endswith(_COUNT))
        self._used: list[str] = []
        # A file that stores a tied weight once notes its other names.
        notes = weights.metadata if isinstance(weights, Tensors) else {}
        self._aliases = {k: v for k, v in notes.items() if v in weights and k not in weights}

    def __contains__(self, key: str) -> bool:
        return key in self._weights or key in self._aliases

    def shape(self, key: str) -> tuple[int, ...] | None:
        key, weights = self._aliases.get(key, key), self._weights
        if key not in weights:
            return None
        return weights.shapes[key] if isinstance(weights, Tensors) else np.shape(weights[key])

    def _array(self, key: str) -> np.ndarray:
        value = self._weights[key]
        if hasattr(value, "detach"):  # A tensor, which may be on a GPU or in bfloat16.
            value = value.detach().cpu()
            narrow = value.is_floating_point() and value.element_size() < 4
            value = (value.float() if narrow else value).numpy()
        return attributes.on_host(value)

    def take(self, key: str) -> np.ndarray:
        key = self._aliases.get(key, key)
        self.unused.pop(key, None)
        self._used.append(key)
        return self._array(key)

    def is_tied(self, key: str) -> bool:
        """Whether an entry is only a second name for a matrix that was read."""
        shape = self.shape(key) or ()
        alike = [used for used in self._used if len(shape) > 1 and self.shape(used) == shape]
        return any(np.array_equal(self._array(used), self._array(key)) for used in alike)

    def lack(self, key: str) -> BadFile:
        for theirs, value in self._weights.items() if isinstance(self._weights, dict) else ():
            if isinstance(value, Mapping) and key in value:
                return BadFile(
                    f"it lacks {key}; it is a whole checkpoint, so pass its [{theirs!r}]"
                )
        left = ", ".join(list(self.unused)[:5]) or "none"
        return BadFile(
            f"it lacks {key}; if that layer has another name there, map it in names (the next "
            f"unused entries: {left})"
        )


class _Conversion:
    """A state dict as the values of a saved model."""

    def __init__(self, model: Model, entries: _Entries, part: Part, dtype: np.dtype | None) -> None:
        self._layout, self._entries = saving.Layout(model), entries
        self._part, self._dtype = part, dtype
        self._absent: list[tuple[Node | None, str]] = []
        self._filled: set[int] = set()
        self._values: Tree = {}
        self._types: Tree = {}

    def tree(self, places: list[_Place]) -> Tree:
        entries, part = self._entries, self._part
        by_layer: dict[int, list[_Place]] = {}
        for place in places:
            by_layer.setdefault(id(place.layer), []).append(place)
        for group, layer in self._layout.models.items():
            if part.takes(public_name(group)) or _is_convertible(layer):
                self._convert(group, by_layer[id(layer)])
        for node, key in self._absent:
            if part.strict and id(node) not in self._filled:
                raise entries.lack(key)
        skipped = tuple(f"{place.theirs}." for place in places if not part.takes(place.ours))
        left = [key for key in entries.unused if not key.startswith(skipped)]
        left = [] if part.only is not None else [key for key in left if not entries.is_tied(key)]
        if left and part.strict:
            raise BadFile(f"the model has no place for {', '.join(sorted(left)[:5])}")
        part.report.unexpected += left
        return as_tree(self._values, self._types)

    def _convert(self, group: str, places: list[_Place]) -> None:
        entries, nodes, values = self._entries, self._layout.nodes[group], {}
        place = next((p for p in places[:-1] if self._has_entries(p)), places[-1])
        if not _is_convertible(place.layer):
            raise BadFile(_unconvertible(place))
        for rule in _rules_of(place, nodes, lambda n: entries.shape(_joined(place.theirs, n))):
            keys = [_joined(place.theirs, name) for name in rule.theirs]
            for other, name in itertools.product(places, rule.theirs):
                entries.unused.pop(_joined(other.theirs, name), None)
            if not self._part.takes(public_name(group, rule.ours)):
                continue
            if all(key in entries for key in keys):
                values[rule.ours] = self._converted(rule, keys)
                self._filled.update([id(nodes[rule.ours])] if rule.ours in nodes else [])
            elif not rule.optional or any(key in entries for key in keys):
                self._absent.append((nodes.get(rule.ours), keys[0]))
        if values:
            self._values[group] = values
        affine = any(_joined(place.theirs, name) in entries for name in ("weight", "bias"))
        mean = values.get(f"{ATTRIBUTE}_mov_mean")
        if isinstance(place.layer, BatchNormalize) and mean is not None and not affine:
            for key in ["w"] if place.layer._ignore_bias else _NO_AFFINE:
                values[key] = np.full_like(mean, _NO_AFFINE[key])
                self._types.setdefault(group, {})[f"{key}._auto_update"] = np.array(False)

    def _has_entries(self, place: _Place) -> bool:
        return any(key.startswith(f"{place.theirs}.") for key in self._entries.unused)

    def _converted(self, rule: Rule, keys: list[str]) -> np.ndarray:
        arrays = [attributes.numbers(key, self._entries.take(key)) for key in keys]
        try:
            values = rule.load(*arrays)
        except BadFile as error:
            raise BadFile(f"{keys[0]} does not fit: {error}") from None
        if rule.ours.startswith(ATTRIBUTE):
            return attributes.plain(values)
        return np.array(values, self._dtype, order="C")  # A new weight takes over its array.


def load_pytorch(
    model: Model,
    weights: Mapping[str, Any] | FilePath,
    names: Mapping[str, str] | None = None,
    *,
    dtype: DTypeLike | None = None,
    only: Names = None,
    skip: Names = None,
    strict: bool = True,
) -> Report | None:
    """Load the weights of the same network written in PyTorch.

    Matrices are transposed, kernels flipped, gates reordered and running statistics carried over.
    Every entry must be used and every layer filled; otherwise nothing changes. Settings such as
    strides and epsilons are not among the weights, so give the layers the same ones.

    Args:
        model: It need not be built yet, and then no random weights are made.
        weights: A ``state_dict()``, a dict of arrays, or the path of a safetensors file, of a
            sharded checkpoint's index, or of the folder that holds either.
        names: PyTorch's dotted name for each of our layers that is named differently, such as
            ``{"hidden": "fc1"}``. It holds for the layer's children too. The ``l0``, ``l1``... of
            a `Sequential` are ``0``, ``1``... by themselves.
        dtype: The type of the weights that do not exist yet; by default ``precision``.
        only: As for `Model.load`, with our names. So are ``skip``, ``strict`` and the result.

    Example:
        >>> model = rm.Sequential([rm.Dense(2)])
        >>> rm.load_pytorch(model, {"0.weight": np.ones((2, 3)), "0.bias": np.zeros(2)})
        >>> model[0].params.w.shape
        (3, 2)
    """
    if not isinstance(model, Model) or not isinstance(weights, Mapping | str | bytes | os.PathLike):
        raise TypeError(
            f"load_pytorch: got a {type(model).__name__} and a {type(weights).__name__}; pass a "
            "Model, then a state_dict() or the path of a safetensors file"
        )
    part = Part(model, only, skip, strict)
    kind = None if dtype is None else float_type("load_pytorch", dtype)
    with reporting("load_pytorch", "the state dict" if isinstance(weights, Mapping) else weights):
        entries = _Entries(weights if isinstance(weights, Mapping) else Tensors(weights))
        conversion = _Conversion(model, entries, part, kind)
        tree = conversion.tree(_places("load_pytorch", model, names or {}))
        Loading(model, tree, part, dtype=kind).commit()
    return part.result()


def to_pytorch(
    model: Model, names: Mapping[str, str] | None = None, *, dtype: DTypeLike | None = None
) -> dict[str, np.ndarray]:
    """The model's weights as a state dict of NumPy arrays: the inverse of `load_pytorch`.

    Give it to `save_safetensors`, or to PyTorch as
    ``module.load_state_dict({key: torch.from_numpy(array) for key, array in result.items()})``.

    Args:
        model: A model that has its weights.
        names: As for `load_pytorch`.
        dtype: The arrays' type. By default that of the weights, but float32 for 16 bits.

    Example:
        >>> state = rm.to_pytorch(rm.Sequential([rm.Dense(2, input_size=(3,))]))
        >>> {key: array.shape for key, array in state.items()}
        {'0.weight': (2, 3), '0.bias': (2,)}
    """
    if not isinstance(model, Model):
        raise TypeError(f"to_pytorch: needs a Model, not {type(model).__name__}")
    kind = None if dtype is None else float_type("to_pytorch", dtype)
    layout = saving.Layout(model)
    state: dict[str, np.ndarray] = {}
    nodes = {id(layer): layout.nodes[group] for group, layer in layout.models.items()}
    for place in _places("to_pytorch", model, names or {}):
        for name, array in _stored(place, nodes[id(place.layer)]):
            if name != _COUNT:
                array = attributes.plain(array) if kind is None else array
                array = np.array(array, kind, order="C")
            key = _joined(place.theirs, name)
            if not np.array_equal(state.setdefault(key, array), array, equal_nan=True):
                raise ValueError(f"to_pytorch: two different weights would be {key}; check names")
    return state


def _stored(place: _Place, nodes: dict[str, Node]) -> Iterator[tuple[str, np.ndarray]]:
    layer = place.layer
    if not _is_convertible(layer) or (isinstance(layer, Parametrized) and not nodes):
        raise ValueError(f"to_pytorch: {_unconvertible(place)}")
    values = {key: node._host_value() for key, node in nodes.items()}
    if isinstance(layer, BatchNormalize):
        for name in layer._STATISTICS:
            statistic = attributes.plain(getattr(layer, name))
            statistic = statistic if statistic.ndim else statistic.astype(values["w"].dtype)
            values[ATTRIBUTE + name] = np.broadcast_to(statistic, values["w"].shape)
        own = layer.params.items()
        if all(not w._auto_update and (values[key] == _NO_AFFINE.get(key)).all() for key, w in own):
            values = {key: array for key, array in values.items() if key not in _NO_AFFINE}
        yield _COUNT, np.array(0)
    for rule in _rules_of(place, nodes, _no_shapes):
        if rule.ours in values:
            arrays = rule.store(values[rule.ours])
            yield from zip(rule.theirs, arrays if len(rule.theirs) > 1 else [arrays], strict=True)
