"""The block that GPT-2, Llama, BERT and ViT are stacks of."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..base.types import Array
from ..core import Node
from ..cuda import arrays, runtime
from ..cuda.gpuvalue import GPUValue
from ..io.onnx.masks import TracedMask
from ..layers.dense import Dense
from ..layers.model import Model
from ..ops.math.elementwise import square, tanh
from ..ops.nn.activation import leaky_relu, mish, relu, relu6, sigmoid, swish
from ..ops.nn.attention import KVCache, packed_attention
from ..ops.nn.gelu import gelu
from ..ops.nn.random import dropout
from ..ops.operands import raw, shape_of

Activation = Callable[[Node], Node]


def _squared_relu(x: Node) -> Node:
    return square(relu(x))


_TANH_GELUS = "gelu_new gelu_fast gelu_accurate gelu_pytorch_tanh gelu_python_tanh".split()
ACTIVATIONS: dict[str, Activation] = {
    "gelu": gelu,
    "gelu_python": gelu,
    **dict.fromkeys(_TANH_GELUS, functools.partial(gelu, approximate=True)),
    "quick_gelu": functools.partial(swish, beta=1.702),
    "silu": swish,
    "swish": swish,
    "relu": relu,
    "relu2": _squared_relu,
    "relu6": relu6,
    "leaky_relu": leaky_relu,
    "mish": mish,
    "sigmoid": sigmoid,
    "tanh": tanh,
    "linear": np.positive,
}


def plain(value: ArrayLike | GPUValue) -> Array:
    """The raw array behind ids or a mask, on whichever device they are."""
    if isinstance(value, GPUValue):
        return value._array
    return raw(value) if isinstance(value, Node) else np.asarray(value)


def for_all_layers(array: Array) -> Array | GPUValue:
    """A private array in the form that ops take without copying it, on the active device."""
    array = arrays.to_device(array, runtime.active)
    return GPUValue._wrap(array, read_only=True) if runtime.active else array


def is_ragged(ids: object) -> bool:
    return isinstance(ids, list | tuple) and len({np.shape(row) for row in ids}) > 1


def token_shape(model: Model, ids: ArrayLike) -> tuple[int, int]:
    name = type(model).__name__
    if isinstance(ids, Mapping):
        raise TypeError(
            f'{name}: ids is a dict of {list(ids)}; pass model(batch["input_ids"], mask=batch['
            '"attention_mask"]), and for Trainer give those two the keys "ids" and "mask"'
        )
    if is_ragged(ids):
        raise ValueError(f"{name}: the rows of ids differ in length; pad them, and pass mask=")
    shape = shape_of(ids)
    if len(shape) != 2 or shape[1] == 0:
        raise ValueError(
            f"{name}: ids is {shape} but must be (N, tokens) with at least one token; for one text "
            "pass [tokenizer.encode(text).ids]"
        )
    return shape[0], shape[1]


def checked_mask(name: str, mask: ArrayLike, shape: tuple[int, ...]) -> Array:
    """A tokenizer's attention mask as booleans."""
    traced = getattr(mask, "traced", None)
    given = plain(mask) if traced is None else TracedMask.of(traced)
    if given.shape != shape:
        raise ValueError(f"{name}: mask is {given.shape} but must be {shape}, like the ids")
    if traced is not None:  # ONNX export must not read it.
        return given
    if not runtime.on_device(given) and not np.isin(given, (0, 1)).all():
        raise ValueError(f"{name}: mask must be 1 for tokens and 0 for padding, and nothing else")
    return given != 0


def key_mask(seen: Array | None) -> Array | GPUValue | None:
    """Booleans (N, S) as `attention` takes them. None, which is faster, if nothing is hidden."""
    if isinstance(seen, TracedMask):
        return seen[:, None, None]
    if seen is None or (not runtime.on_device(seen) and seen.all()):
        return None
    return for_all_layers(seen[:, None, None])


def check_length(model: Model, length: int, most: float) -> None:
    if length > most:
        raise ValueError(
            f"{type(model).__name__}: {length} tokens are more than the {most} positions that it "
            "has learnt; shorten the text"
        )


class Context(NamedTuple):
    """What all layers' attention gets in one call: its mask, and the arguments of `rotary`."""

    mask: ArrayLike | None = None
    positions: ArrayLike | None = None
    frequencies: tuple[float, ...] | None = None


@dataclass(eq=False, repr=False)
class SelfAttention(Model):
    """`attention` between two `Dense` layers. ``qkv`` gives the heads of all three side by side."""

    qkv: Dense
    out: Dense
    heads: int
    kv_heads: int
    dropout: float
    causal: bool = False
    scale: float | None = None
    window: int | None = None

    def forward(self, x: Node, context: Context, cache: KVCache | None) -> Node:
        y = packed_attention(
            self.qkv(x),
            heads=(self.heads, self.kv_heads),
            frequencies=context.frequencies,
            positions=context.positions,
            causal=self.causal,
            mask=context.mask,
            scale=self.scale,
            dropout=0.0 if self.inference else self.dropout,
            window=self.window,
            cache=cache,
        )
        return self.out(y)


@dataclass(eq=False, repr=False)
class FeedForward(Model):
    """Two `Dense` layers. If ``gated``, the first half of ``up``, activated, gates the rest."""

    up: Dense
    down: Dense
    activation: Activation
    gated: bool = False

    def forward(self, x: Node) -> Node:
        h = self.up(x)
        if not self.gated:
            return self.down(self.activation(h))
        half = h.shape[-1] // 2
        return self.down(self.activation(h[..., :half]) * h[..., half:])


@dataclass(eq=False, repr=False)
class Block(Model):
    """Two residual branches, each with a norm: at its start or, if ``norm_last``, at its end."""

    norm1: Model
    attention: SelfAttention
    norm2: Model
    mlp: FeedForward
    dropout: float = 0.0
    norm_last: bool = False

    def forward(self, x: Node, context: Context, cache: KVCache | None = None) -> Node:
        x = self._residual(x, self.norm1, self.attention, context, cache)
        return self._residual(x, self.norm2, self.mlp)

    def _residual(self, x: Node, norm: Model, branch: Model, *args: object) -> Node:
        change = branch(x if self.norm_last else norm(x), *args)
        if not self.inference:
            change = dropout(change, self.dropout)
        x = x + change
        return norm(x) if self.norm_last else x
