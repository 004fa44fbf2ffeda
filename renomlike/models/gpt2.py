"""GPT-2."""

import functools

from numpy.typing import ArrayLike

from ..core import Node
from ..layers.dropout import Dropout
from .decoder import Decoder, token_table
from .pretrained import Head
from .source import Source, unsupported
from .transformer import ACTIVATIONS, Block, FeedForward, SelfAttention

_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


class GPT2(Decoder):
    """Learnt positions, and blocks that begin with layer norm."""

    family, prefix = "GPT2", "transformer"
    heads = {
        "features": Head("Model"),
        "text-generation": Head("LMHeadModel"),
        "classification": Head("ForSequenceClassification", "score", bias=False),
        "token-classification": Head("ForTokenClassification", "classifier"),
        "question-answering": Head("ForQuestionAnswering", "qa_outputs"),
    }
    defaults = {
        "vocab_size": 50257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "n_inner": None,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "tie_word_embeddings": True,
        **dict.fromkeys(["embd_pdrop", "attn_pdrop", "resid_pdrop"], 0.1),
    }
    spare = r"\.attn\.(masked_)?bias$|^multiple_choice_head\."

    def _build(self, source: Source, for_head: Source) -> None:
        config = source.config
        config |= {own: config[other] for other, own in _ALIASES.items() if other in config}
        width, heads = config["n_embd"], config["n_head"]
        if width % heads:
            raise unsupported("n_head", heads, f"it must divide n_embd, {width}")
        self._most_positions = self._usual_positions = config["n_positions"]
        inner = config["n_inner"] or 4 * width
        activation = source.choose("activation_function", ACTIVATIONS)
        scale = (width // heads) ** -0.5 if config["scale_attn_weights"] else 1.0
        norm = functools.partial(
            source.layer_norm, width=width, epsilon=config["layer_norm_epsilon"]
        )

        def block(i: int) -> Block:
            attention = SelfAttention(
                source.plain_dense(f"h.{i}.attn.c_attn", 3 * width, width),
                source.plain_dense(f"h.{i}.attn.c_proj", width, width),
                heads,
                heads,
                config["attn_pdrop"],
                causal=True,
                scale=scale / (i + 1) if config["scale_attn_by_inverse_layer_idx"] else scale,
            )
            up = source.plain_dense(f"h.{i}.mlp.c_fc", inner, width)
            mlp = FeedForward(up, source.plain_dense(f"h.{i}.mlp.c_proj", width, inner), activation)
            return Block(
                norm(f"h.{i}.ln_1"), attention, norm(f"h.{i}.ln_2"), mlp, config["resid_pdrop"]
            )

        self.tokens = token_table(source, "wte", "lm_head", width)
        self.positions = source.lookup("wpe", config["n_positions"], width)
        self.dropout = Dropout(config["embd_pdrop"])
        self.blocks = [block(i) for i in range(config["n_layer"])]
        self.norm = norm("ln_f")
        self._add_head(for_head)

    def _embed(self, ids: ArrayLike, positions: ArrayLike) -> Node:
        return self.dropout(self.tokens(ids) + self.positions(positions))
