"""BERT."""

import functools

import numpy as np
from numpy.typing import ArrayLike

from ..core import Node
from ..io.safetensors import Entry
from ..layers.dropout import Dropout
from ..layers.model import Model
from ..ops.linalg.matmul import linear
from ..ops.math.elementwise import tanh
from .decoder import token_table, untied_head
from .pretrained import Head, Pretrained
from .source import Source
from .transformer import (
    ACTIVATIONS,
    Block,
    Context,
    FeedForward,
    SelfAttention,
    check_length,
    checked_mask,
    key_mask,
    token_shape,
)

_BIASES = "cls.predictions.decoder.bias", "cls.predictions.bias"  # Tied along with the table.
ENCODER_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
}


def encoder_blocks(
    source: Source, projections: str, norms: tuple[str, str], qkv_bias: bool, norm_last: bool
) -> list[Block]:
    """The blocks of BERT or ViT, given the names in which the two differ."""
    config = source.config
    width, inner = config["hidden_size"], config["intermediate_size"]
    heads, activation = config["num_attention_heads"], source.choose("hidden_act", ACTIVATIONS)
    joined = heads * (config.get("head_dim") or width // heads)

    def block(at: str) -> Block:
        qkv = {f"{at}.{projections}.{name}": joined for name in ("query", "key", "value")}
        attention = SelfAttention(
            source.joined_dense(qkv, width, qkv_bias),
            source.dense(f"{at}.attention.output.dense", width, joined),
            heads,
            heads,
            config["attention_probs_dropout_prob"],
        )
        up = source.dense(f"{at}.intermediate.dense", inner, width)
        mlp = FeedForward(up, source.dense(f"{at}.output.dense", width, inner), activation)
        first, second = (
            source.layer_norm(f"{at}.{n}", width, config["layer_norm_eps"]) for n in norms
        )
        return Block(first, attention, second, mlp, config["hidden_dropout_prob"], norm_last)

    return [block(f"encoder.layer.{i}") for i in range(config["num_hidden_layers"])]


class Bert(Pretrained):
    """An encoder of text, with learnt positions and blocks that end with layer norm.

    Attributes:
        pooler: For ``"features"``, the checkpoint's layer for the first token if it has one.
            ``rm.tanh(model.pooler(y[:, 0]))`` is transformers' ``pooler_output``.
    """

    family, prefix = "Bert", "bert"
    heads = {
        "features": Head("Model"),
        "fill-mask": Head("ForMaskedLM"),
        "classification": Head("ForSequenceClassification", "classifier"),
        "token-classification": Head("ForTokenClassification", "classifier"),
        "question-answering": Head("ForQuestionAnswering", "qa_outputs"),
    }
    defaults = ENCODER_DEFAULTS | {
        "vocab_size": 30522,
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
        "hidden_dropout_prob": 0.1,
        "attention_probs_dropout_prob": 0.1,
        "tie_word_embeddings": True,
    }
    renames = {r"LayerNorm\.gamma$": "LayerNorm.weight", r"LayerNorm\.beta$": "LayerNorm.bias"}
    spare = r"(position|token_type)_ids$|^pooler\."

    def _build(self, source: Source, for_head: Source) -> None:
        source.require(position_embedding_type="absolute", is_decoder=False)
        config = source.config
        width, rate = config["hidden_size"], config["hidden_dropout_prob"]
        norm = functools.partial(source.layer_norm, width=width, epsilon=config["layer_norm_eps"])
        self.tokens = token_table(
            source, "embeddings.word_embeddings", "cls.predictions.decoder", width
        )
        self.positions, self.types = (
            source.lookup(f"embeddings.{name}_embeddings", config[size], width)
            for name, size in [
                ("position", "max_position_embeddings"),
                ("token_type", "type_vocab_size"),
            ]
        )
        self.norm, self.dropout = norm("embeddings.LayerNorm"), Dropout(rate)
        norms = "attention.output.LayerNorm", "output.LayerNorm"
        self.blocks = encoder_blocks(source, "attention.self", norms, qkv_bias=True, norm_last=True)

        pooled = "pooler.dense.weight" in source.names
        self._new_pooler = self.task == "classification" and not pooled
        if self.task == "classification" or (self.task == "features" and pooled):
            self.pooler = (source if pooled else for_head).dense("pooler.dense", width, width)
        if self.task == "fill-mask":
            self.transform = source.dense("cls.predictions.transform.dense", width, width)
            self.transform_norm = norm("cls.predictions.transform.LayerNorm")
            self.head = untied_head(source, "cls.predictions.decoder", self.tokens)
            own = _BIASES[0] in source.names and (self.head or _BIASES[1] not in source.names)
            bias = _BIASES[0] if own else _BIASES[1]
            self.params.bias = source.variable(bias, config["vocab_size"])
        else:
            own_rate = (
                0.0 if self.task == "question-answering" else config.get("classifier_dropout")
            )
            self.head_dropout = Dropout(rate if own_rate is None else own_rate)
            self.head = self._classifier(for_head, width)

    def _trained_with_adapters(self) -> list[Model]:
        return super()._trained_with_adapters() + ([self.pooler] if self._new_pooler else [])

    def _unused_tensors(self, entries: dict[str, Entry]) -> dict[str, Entry]:
        names = _BIASES[1:] if self.head is None else _BIASES
        return {name: entries[key] for key in _BIASES if key in entries for name in names}

    def forward(
        self, ids: ArrayLike, mask: ArrayLike | None = None, token_types: ArrayLike | None = None
    ) -> Node:
        """The last hidden states, (N, T, width), or the head's logits.

        Args:
            ids: Tokens, (N, T).
            mask: The tokenizer's attention mask, 0 for padding.
            token_types: The tokenizer's type ids, which tell the two texts of a pair apart.
        """
        shape = token_shape(self, ids)
        check_length(self, shape[1], len(self.positions.params.w))
        context = Context(key_mask(None if mask is None else checked_mask("Bert", mask, shape)))
        types = self.types([0] if token_types is None else token_types)
        x = self.dropout(self.norm(self.tokens(ids) + types + self.positions(np.arange(shape[1]))))
        x = self._through(self.blocks, x, context)
        if self.task == "fill-mask":
            x = self.transform_norm(self.blocks[0].mlp.activation(self.transform(x)))
            if self.head is None:
                return linear(x, self.tokens.params.w.T, self.params.bias)
            return self.head(x) + self.params.bias
        if self.task == "classification":
            x = tanh(self.pooler(x[:, 0]))
        return x if self.head is None else self.head(self.head_dropout(x))
