"""Weights that are laid out as in PyTorch. PyTorch itself is not needed."""

import functools
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..layers import conv, saving
from ..layers.activation import PRelu
from ..layers.attention import MultiHeadAttention
from ..layers.batch_norm import BATCH_NORMALIZE_FEATUREMAP, BatchNormalize
from ..layers.dense import Dense
from ..layers.embedding import Lookup
from ..layers.loading import _is_built_in
from ..layers.model import Model
from ..layers.norm import GroupNormalize, LayerNorm, RMSNorm
from ..layers.parametrized import Parametrized
from ..layers.recurrent import Gru, Lstm, PeepholeLstm, Rnn
from ..layers.sequence import SequenceLayer
from ..layers.sequential import Sequential
from .hdf5 import BadFile, Tree
from .safetensors import load_safetensors, load_values

# Where PyTorch keeps each of our blocks: its orders are i, f, g, o and r, z, n.
_GATE_ORDER = {"lstm": [2, 1, 0, 3], "gru": [1, 0, 2]}


class _Entries:
    """The entries of a state dict under one prefix. Each that is taken is ticked off."""

    def __init__(self, weights: Mapping[str, Any], unused: set[str], prefix: str) -> None:
        self._weights, self._unused, self.prefix = weights, unused, prefix

    def _key(self, name: str) -> str:
        return f"{self.prefix}.{name}" if self.prefix else name

    def __contains__(self, name: str) -> bool:
        return self._key(name) in self._weights

    def __getitem__(self, name: str) -> np.ndarray:
        key = self._key(name)
        if key not in self._weights:
            raise BadFile(f"it lacks {key}; {self._advice(key)}")
        self._unused.discard(key)
        value = self._weights[key]
        if hasattr(value, "detach"):  # A tensor, which may be on a GPU or in bfloat16.
            value = value.detach().cpu()
            value = (value if value.element_size() == 8 else value.float()).numpy()
        return saving.plain(value)

    def _advice(self, key: str) -> str:
        for theirs, value in self._weights.items():
            if isinstance(value, Mapping) and key in value:
                return f"it is a whole checkpoint, so pass its [{theirs!r}]"
        left = ", ".join([theirs for theirs in self._weights if theirs in self._unused][:5])
        return (
            "if that layer has another name there, map it in names "
            f"(the next unused entries: {left or 'none'})"
        )

    def bias(self, name: str = "bias", ours: str = "b", shape: Any = (1, -1)) -> Tree:
        return {ours: self[name].reshape(shape)} if name in self else {}


@functools.singledispatch
def _convert(layer: Any, entries: _Entries) -> Tree:
    """A layer's values by their names in a saved model. A user's own keep their name and layout."""
    names = list(saving.nodes_of(layer, set()))
    if isinstance(layer, Parametrized) and (not names or _is_built_in(layer)):
        raise BadFile(
            f"{type(layer).__name__} at {entries.prefix!r} has no counterpart in PyTorch, or has "
            "not made its weights yet; load the other layers one by one"
        )
    return {name: entries[name.removeprefix(saving.LOOSE)] for name in names}


_convert.register(PeepholeLstm, _convert.dispatch(object))


@_convert.register
def _dense(layer: Dense, entries: _Entries) -> Tree:
    return {"w": entries["weight"].T} | entries.bias()


@_convert.register(conv._Layer)
def _convolution(layer: Any, entries: _Entries) -> Tree:
    w = entries["weight"]
    spatial = tuple(range(2, w.ndim))
    per_channel = (1, -1) + (1,) * len(spatial)
    return {"w": np.flip(w, spatial) if layer._flip else w} | entries.bias(shape=per_channel)


@_convert.register(Lookup)
@_convert.register(PRelu)
@_convert.register(RMSNorm)
@_convert.register(LayerNorm)
def _unchanged(layer: Any, entries: _Entries) -> Tree:
    return {"w": entries["weight"]} | entries.bias(shape=-1)


def _per_channel(layer: Any, rank: int) -> tuple[int, ...]:
    """PyTorch's vectors do not tell the input's rank, so a layer not yet built takes ``rank``."""
    return (1, -1) + (1,) * ((layer.params["w"].ndim if layer.params else rank) - 2)


@_convert.register
def _group_norm(layer: GroupNormalize, entries: _Entries) -> Tree:
    shape = _per_channel(layer, 4)
    return {"w": entries["weight"].reshape(shape)} | entries.bias(shape=shape)


@_convert.register
def _batch_norm(layer: BatchNormalize, entries: _Entries) -> Tree:
    shape = _per_channel(layer, 4 if layer._mode == BATCH_NORMALIZE_FEATUREMAP else 2)
    return entries.bias(shape=shape) | {
        "w": entries["weight"].reshape(shape),
        f"{saving.ATTRIBUTE}_mov_mean": entries["running_mean"].reshape(shape),
        f"{saving.ATTRIBUTE}_mov_std": entries["running_var"].reshape(shape),
    }


@_convert.register
def _attention(layer: MultiHeadAttention, entries: _Entries) -> Tree:
    weights = {"w": entries["in_proj_weight"].T, "wo": entries["out_proj.weight"].T}
    return weights | entries.bias("in_proj_bias") | entries.bias("out_proj.bias", "bo")


def _recurrent(layer: Any, entries: _Entries, theirs: str, ours: str) -> Tree:
    order = _GATE_ORDER.get(layer._cell.name, [0])

    def blocks(name: str) -> np.ndarray:
        rows = entries[name + theirs]
        if rows.shape[:1] != (len(order) * layer._output_size,):
            raise BadFile(
                f"{name}{theirs} at {entries.prefix!r} is {rows.shape}, but {type(layer).__name__} "
                f"has {len(order)} blocks of {layer._output_size} units"
            )
        parts = np.split(rows, len(order))
        return np.concatenate([parts[k] for k in order]).T

    values = {"w": blocks("weight_ih"), layer._recurrent_name: blocks("weight_hh")}
    if f"bias_ih{theirs}" in entries:
        inner = blocks("bias_hh")
        if layer._cell.name == "gru" and inner[-layer._output_size :].any():
            raise BadFile(
                f"the GRU at {entries.prefix!r} has a bias inside its reset gate, which "
                f"{type(layer).__name__} lacks; only a GRU whose last third of bias_hh is 0 fits"
            )
        values["b"] = (blocks("bias_ih") + inner)[None]
    return {name + ours: value for name, value in values.items()}


@_convert.register(Rnn)
@_convert.register(Lstm)
@_convert.register(Gru)
def _cell(layer: Any, entries: _Entries) -> Tree:
    return _recurrent(layer, entries, "_l0" if "weight_ih_l0" in entries else "", "")


@_convert.register
def _sequence(layer: SequenceLayer, entries: _Entries) -> Tree:
    parts = [_recurrent(layer, entries, f"_l{suffix}", suffix) for _, suffix in layer._parts(0)]
    return {name: value for part in parts for name, value in part.items()}


def _their_name(path: str, names: Mapping[str, str], numbered: Mapping[str, str]) -> str:
    """The longest beginning of a path that is in ``names`` is replaced; ``l3`` is ``3``."""
    if path in names or not path:
        return names.get(path, "")
    parent, _, last = path.rpartition(".")
    return ".".join(filter(None, [_their_name(parent, names, numbered), numbered.get(path, last)]))


def load_pytorch(model: Model, weights: Any, names: Mapping[str, str] | None = None) -> None:
    """Load the weights of the same network written in PyTorch.

    Matrices are transposed, kernels flipped, gates reordered and running statistics carried over.
    Every entry must be used and every layer filled; otherwise nothing changes. Settings such as
    strides and epsilons are not among the weights, so give the layers the same ones.

    Args:
        model: It need not be built yet.
        weights: A ``state_dict()``, a dict of arrays, or the path of a safetensors file.
        names: PyTorch's dotted name for each of our layers that is named differently, such as
            ``{"hidden": "fc1"}``. It holds for the layer's children too. The ``l0``, ``l1``... of
            a `Sequential` are ``0``, ``1``... by themselves.

    Example:
        >>> model = rm.Sequential([rm.Dense(2)])
        >>> rm.load_pytorch(model, {"0.weight": np.ones((2, 3)), "0.bias": np.zeros(2)})
        >>> model[0].params.w.shape
        (3, 2)
    """
    if isinstance(weights, str | os.PathLike):
        weights = load_safetensors(weights)
    if not isinstance(model, Model) or not isinstance(weights, Mapping):
        raise TypeError(
            f"load_pytorch: got a {type(model).__name__} and a {type(weights).__name__}; pass a "
            "Model, then a state_dict() or the path of a safetensors file"
        )
    layers, names = saving.models_by_path(model), names or {}
    paths = {full: full.partition(".")[2] for full in layers}
    for name in names:
        if name and not any(f"{path}.".startswith(f"{name}.") for path in paths.values()):
            raise ValueError(
                f"load_pytorch: names has {name!r}, which is no layer of the model; its keys are "
                "our names and its values PyTorch's"
            )
    numbered = {
        path: match[2]
        for full, path in paths.items()
        if (match := re.fullmatch(r"(.*)\.l(\d+)", full))
        and isinstance(layers.get(match[1]), Sequential)
    }
    unused = {key for key in weights if not key.endswith("num_batches_tracked")}
    try:
        values = {}
        for full, layer in layers.items():
            entries = _Entries(weights, unused, _their_name(paths[full], names, numbered))
            # Copied, because a new weight takes over its array.
            values[full] = {k: np.array(v, order="C") for k, v in _convert(layer, entries).items()}
        if unused:
            raise BadFile(f"the model has no place for {', '.join(sorted(unused)[:5])}")
        load_values(model, values)
    except BadFile as error:
        raise ValueError(
            f"load_pytorch: cannot use the state dict: {error}. Nothing was changed"
        ) from None
