"""How PyTorch names and lays out the weights of each kind of layer, in both directions."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..layers import conv
from ..layers.activation import PRelu
from ..layers.attention import MultiHeadAttention
from ..layers.batch_norm import BATCH_NORMALIZE_FEATUREMAP, BatchNormalize
from ..layers.dense import Dense
from ..layers.embedding import Lookup
from ..layers.model import Model
from ..layers.model.saving import ATTRIBUTE
from ..layers.norm import GroupNormalize, LayerNorm, RMSNorm
from ..layers.recurrent import Gru, Lstm, PeepholeLstm, Recurrent, Rnn
from ..layers.sequence import ChainedLSTM, SequenceLayer
from .hdf5 import BadFile

# Where PyTorch keeps each of our blocks: its orders are i, f, g, o and r, z, n. Each permutation
# is its own inverse.
_GATE_ORDER = {"lstm": [2, 1, 0, 3], "gru": [1, 0, 2]}

Convert = Callable[..., np.ndarray]
Shapes = Callable[[str], tuple[int, ...] | None]
"""Gives the shape of one of a layer's entries, or None if there is no such entry."""


class Rule(NamedTuple):
    """One of our values, and the entries that it is made from.

    Attributes:
        ours: Its key in a saved model.
        theirs: The entries' names, without the layer's.
        load: Makes our array from theirs.
        store: Makes theirs from ours: the array, or the arrays stacked if there are several.
        optional: Whether PyTorch's layer can be without it.
    """

    ours: str
    theirs: tuple[str, ...]
    load: Convert = np.asarray
    store: Convert = np.asarray
    optional: bool = False


def _matrix(ours: str, theirs: str) -> Rule:
    return Rule(ours, (theirs,), np.transpose, np.transpose)


def _vector(ours: str, theirs: str, rank: int = 2, optional: bool = True) -> Rule:
    """PyTorch's (C,), which is our (1, C, 1, ...)."""
    return Rule(ours, (theirs,), lambda v: v.reshape(1, -1, *[1] * (rank - 2)), np.ravel, optional)


@functools.singledispatch
def rules(layer: Model, shapes: Shapes) -> Sequence[Rule]:
    """A layer's rules; none if PyTorch lacks its kind."""
    return []


rules.register(PeepholeLstm, rules.dispatch(object))


@rules.register(Dense)
def _dense(layer: Dense, shapes: Shapes) -> list[Rule]:
    return [_matrix("w", "weight"), _vector("b", "bias")]


@rules.register(conv._Layer)
def _convolution(layer: conv._Layer, shapes: Shapes) -> list[Rule]:
    def flip(w: np.ndarray) -> np.ndarray:
        return np.flip(w, tuple(range(2, w.ndim))) if layer._flip else w

    return [Rule("w", ("weight",), flip, flip), _vector("b", "bias", len(shapes("weight") or ()))]


@rules.register(Lookup)
@rules.register(PRelu)
@rules.register(RMSNorm)
@rules.register(LayerNorm)
def _unchanged(layer: Model, shapes: Shapes) -> list[Rule]:
    return [Rule("w", ("weight",)), Rule("b", ("bias",), optional=True)]


def _rank(layer: Model, usual: int) -> int:
    """PyTorch's vectors do not tell the input's rank, so a layer not yet built takes the usual."""
    sample = getattr(layer, "_sample", None)
    return layer.params["w"].ndim if layer.params else usual if sample is None else len(sample) + 1


@rules.register(GroupNormalize)
def _group_norm(layer: GroupNormalize, shapes: Shapes) -> list[Rule]:
    rank = _rank(layer, 4)
    return [_vector("w", "weight", rank, optional=False), _vector("b", "bias", rank)]


@rules.register(BatchNormalize)
def _batch_norm(layer: BatchNormalize, shapes: Shapes) -> list[Rule]:
    rank = _rank(layer, 4 if layer._mode == BATCH_NORMALIZE_FEATUREMAP else 2)
    return [
        _vector("w", "weight", rank),
        _vector("b", "bias", rank),
        _vector(f"{ATTRIBUTE}_mov_mean", "running_mean", rank, optional=False),
        _vector(f"{ATTRIBUTE}_mov_std", "running_var", rank, optional=False),
    ]


@rules.register(MultiHeadAttention)
def _attention(layer: MultiHeadAttention, shapes: Shapes) -> list[Rule]:
    weights = _matrix("w", "in_proj_weight"), _matrix("wo", "out_proj.weight")
    return [*weights, _vector("b", "in_proj_bias"), _vector("bo", "out_proj.bias")]


def _recurrent(layer: Recurrent, theirs: str, ours: str) -> list[Rule]:
    order, units = _GATE_ORDER.get(layer._cell.name, [0]), layer._output_size

    def reorder(rows: np.ndarray) -> np.ndarray:
        if rows.shape[:1] != (len(order) * units,):
            raise BadFile(
                f"an entry is {rows.shape}, but {type(layer).__name__} has {len(order)} blocks of "
                f"{units} units"
            )
        return rows.reshape(len(order), units, *rows.shape[1:])[order].reshape(rows.shape)

    def load_bias(outer: np.ndarray, inner: np.ndarray) -> np.ndarray:
        rows = np.stack([reorder(outer), reorder(inner)])
        inside_reset_gate = layer._cell.name == "gru" and inner[-units:].any()
        return rows if inside_reset_gate else rows.sum(0, keepdims=True)

    def store_bias(b: np.ndarray) -> np.ndarray:
        return np.stack([reorder(b[0]), reorder(b[1]) if len(b) == 2 else np.zeros_like(b[0])])

    return [
        Rule(
            name + ours, (f"weight_{side}{theirs}",), lambda w: reorder(w).T, lambda w: reorder(w.T)
        )
        for name, side in (("w", "ih"), (layer._recurrent_name, "hh"))
    ] + [Rule(f"b{ours}", (f"bias_ih{theirs}", f"bias_hh{theirs}"), load_bias, store_bias, True)]


@rules.register(Rnn)
@rules.register(Lstm)
@rules.register(Gru)
def _cell(layer: Recurrent, shapes: Shapes) -> list[Rule]:
    stacked = shapes("weight_ih_l0") or (isinstance(layer, ChainedLSTM) and not shapes("weight_ih"))
    return _recurrent(layer, "_l0" if stacked else "", "")


@rules.register(SequenceLayer)
def _sequence(layer: SequenceLayer, shapes: Shapes) -> list[Rule]:
    return [rule for _, end in layer._parts(0) for rule in _recurrent(layer, f"_l{end}", end)]
