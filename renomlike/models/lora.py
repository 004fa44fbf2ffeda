"""Low-rank adaptation (Hu et al., 2021): training a small correction to each frozen matrix."""

import math
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from ..base.checks import is_count, is_positive
from ..core import Node, Variable, modes
from ..cuda import runtime
from ..layers.attention import MultiHeadAttention
from ..layers.dense import Dense
from ..layers.model import Model
from ..ops.linalg.low_rank import AddLowRank, stacked
from ..ops.linalg.matmul import linear
from ..ops.math.arithmetic import as_node
from ..ops.nn.random import checked_ratio
from ..ops.nn.random import dropout as drop
from .pretrained import Pretrained

M = TypeVar("M", bound=Model)


class Adapter(Model):
    """``scale * a @ b``, to add to some runs of a matrix's columns. b starts at 0.

    Each run has its own factors, as if it were a layer. Those of all runs lie side by side, so
    that two products do for them all.
    """

    def __init__(
        self, matrix: Node, runs: Sequence[slice], rank: int, scale: float, dropout: float
    ) -> None:
        (inputs, outputs), self.dropout = matrix.shape, dropout
        a = np.random.uniform(-1, 1, (inputs, len(runs) * rank)) / math.sqrt(inputs)
        b, scales = np.zeros((rank, outputs)), np.zeros((len(runs), 1, outputs))
        for row, run in zip(scales, runs, strict=True):
            row[:, run] = scale
        self.params = {"a": Variable(a, weight_decay=0), "b": Variable(b, weight_decay=0)}
        self.scales = Variable(scales, auto_update=False)
        self.freeze("scales")

    def forward(self, y: Node, x: Node) -> Node:
        """y, which is ``x @ matrix``, with the correction."""
        x = x if self.inference or not self.dropout else drop(x, self.dropout)
        return AddLowRank.apply(y, x, self.params["a"], self.params["b"], self.scales)

    def added_to(self, matrix: Node) -> Node:
        change = linear(self.params["a"], stacked(self.params["b"], self.scales))
        return as_node(matrix + change).astype(matrix.dtype)


class LoRADense(Dense):
    """A `Dense` that `add_lora` has given an adapter."""

    lora: dict[str, Adapter]

    def forward(self, x: ArrayLike) -> Node:
        x = as_node(x, self.params["w"])
        return self.lora["w"](super().forward(x), x)


class LoRAAttention(MultiHeadAttention):
    """A `MultiHeadAttention` that `add_lora` has given adapters."""

    lora: dict[str, Adapter]

    def _matrix(self, name: str) -> Node:
        return self.lora[name].added_to(self.params[name])


_ADAPTED: dict[type, tuple[type, tuple[str, ...]]] = {
    Dense: (LoRADense, ("w",)),
    MultiHeadAttention: (LoRAAttention, ("w", "wo")),
}


def _adapted_layers(name: str, model: Model) -> list[LoRADense | LoRAAttention]:
    if not isinstance(model, Model):
        raise TypeError(f"{name}: got a {type(model).__name__}; pass a Model")
    return [layer for layer in model.iter_models() if isinstance(layer, LoRADense | LoRAAttention)]


class _Target(NamedTuple):
    """A layer, or the columns of it that transformers keeps as a layer of their own."""

    layer: Model
    names: list[str]  # The dotted one first.
    columns: slice = slice(None)


def _targets(model: Model, pretrained: list[Pretrained], whole: list[Model]) -> list[_Target]:
    """All that could be adapted."""
    modules = {key: runs for each in pretrained for key, runs in each._modules().items()}
    found = []
    for path, layer in model._walk():
        if type(layer) in _ADAPTED and layer not in whole:
            name = ".".join(path[1:])
            runs = modules.get(id(layer), {name: slice(None)})
            found += [_Target(layer, [name, theirs], run) for theirs, run in runs.items()]
    return found


def _matching(targets: list[_Target], patterns: str | Sequence[str]) -> list[_Target]:
    chosen = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        found = {
            number
            for number, target in enumerate(targets)
            if any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for name in target.names)
        }
        if not found:
            ends = sorted({name.rpartition(".")[2] for each in targets for name in each.names})
            raise ValueError(
                f"add_lora: no Dense or MultiHeadAttention layer matches {pattern!r}; their names "
                f"end in {', '.join(ends)}"
            )
        chosen |= found
    return [targets[number] for number in sorted(chosen)]


def add_lora(
    model: M,
    rank: int = 8,
    alpha: float | None = None,
    dropout: float = 0.0,
    targets: str | Sequence[str] | None = None,
) -> M:
    """Freeze a model, and give its matrices adapters to train instead. It returns the model.

    A matrix w then acts as ``w + alpha / rank * a @ b``, which starts out equal to w.
    A pretrained model's classifier stays trainable. All that is trained has at least 32 bits.

    Args:
        model: Any model whose weights exist.
        rank: The columns of a, and the rows of b.
        alpha: By default twice the rank.
        dropout: The share of a `Dense` layer's input that its adapter loses in training.
        targets: Parts of dotted names, such as ``["qkv", "blocks.3"]``, in which ``*`` stands for
            any text. A pretrained model also answers to transformers' names, such as ``"q_proj"``.
            By default every `Dense` and `MultiHeadAttention` but a pretrained head.

    Example:
        >>> model = rm.add_lora(rm.Sequential([rm.Dense(64, (32,))]), rank=2)
        >>> {name: w.shape for name, w in model.parameters().items() if "lora" in name}
        {'l0.lora.w.a': (32, 2), 'l0.lora.w.b': (2, 64)}
    """
    if _adapted_layers("add_lora", model):
        raise ValueError(
            "add_lora: the model has adapters already; call rm.merge_lora(model) first"
        )
    if not is_count(rank):
        raise ValueError(f"add_lora: rank must be a whole number from 1, not {rank!r}")
    if not (alpha is None or is_positive(alpha)):
        raise ValueError(f"add_lora: alpha must be a number above 0 or None, not {alpha!r}")
    scale, dropout = 2.0 if alpha is None else alpha / rank, checked_ratio("add_lora", dropout)
    pretrained = [each for each in model.iter_models() if isinstance(each, Pretrained)]
    whole = [layer for each in pretrained for layer in each._trained_with_adapters()]
    chosen = _targets(model, pretrained, whole)
    if targets is None:
        chosen = [each for each in chosen if all(each.layer is not p.head for p in pretrained)]
    else:
        chosen = _matching(chosen, targets)
    if not chosen:
        raise ValueError("add_lora: the model has no Dense or MultiHeadAttention layer to adapt")
    for layer, (name, _), _ in chosen:
        if not layer.params:
            raise ValueError(
                f"add_lora: {name or 'the layer'} has no weights yet; call the model first"
            )
        if len(layer.params["w"]._owners) > 1:
            raise ValueError(
                f"add_lora: {name} shares its matrix with another layer, so an adapter could not "
                "be merged; leave it out with targets="
            )
    model.freeze()
    for layer in whole:
        layer.unfreeze()
        if layer.params["w"].itemsize == 2:  # Small steps would be rounded away.
            layer.astype(np.float32)
    for layer in {id(each.layer): each.layer for each in chosen}.values():
        layer.__class__, matrices = _ADAPTED[type(layer)]
        runs = [each.columns for each in chosen if each.layer is layer]
        adapters = {
            name: Adapter(layer.params[name], runs, int(rank), scale, dropout) for name in matrices
        }
        for adapter in adapters.values():
            adapter.inference, adapter.auto_update = layer.inference, layer.auto_update
        vars(layer)["lora"] = adapters
    runtime.invalidate_graphs()
    return model


def merge_lora(model: M) -> M:
    """Add the adapters into their matrices, remove them, and unfreeze the model. It returns it.

    Example:
        >>> model = rm.merge_lora(rm.add_lora(rm.Dense(64, (32,))))
        >>> list(model.parameters())
        ['w', 'b']
    """
    layers = _adapted_layers("merge_lora", model)
    if not layers:
        raise ValueError("merge_lora: the model has no adapters; rm.add_lora(model) adds them")
    for layer in layers:
        with modes.no_grad(), modes.using(autocast=None):
            for name, adapter in layer.lora.items():
                layer.params[name].copy_from(adapter.added_to(layer.params[name]))
        del layer.lora
        layer.__class__ = type(layer).__mro__[1]
    runtime.invalidate_graphs()
    return model.unfreeze()
