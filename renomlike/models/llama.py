"""Llama, and its relatives Qwen2 and Mistral."""

import functools

from numpy.typing import ArrayLike

from ..base.checks import is_count
from .decoder import Decoder, token_table
from .pretrained import Head
from .rope import Rope
from .source import Config, Source, unsupported
from .transformer import ACTIVATIONS, Block, FeedForward, SelfAttention, plain


class Llama(Decoder):
    """Rotary positions, shared heads of keys, RMS norm and gated feed-forward layers."""

    family, prefix = "Llama", "model"
    heads = {
        "features": Head("Model"),
        "text-generation": Head("ForCausalLM"),
        "classification": Head("ForSequenceClassification", "score", bias=False),
        "token-classification": Head("ForTokenClassification", "score"),
    }
    defaults = {
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": None,
        "max_position_embeddings": 2048,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "attention_dropout": 0.0,
        "tie_word_embeddings": False,
    }
    spare = r"\.inv_freq$"

    @staticmethod
    def _biases(config: Config) -> tuple[bool, bool, bool]:
        """Whether there is one into attention, out of it, and in the feed-forward layers."""
        attention = config.get("attention_bias", False)
        return attention, attention, config.get("mlp_bias", False)

    @staticmethod
    def _window(config: Config, layer: int) -> int | None:
        return None

    def _build(self, source: Source, for_head: Source) -> None:
        config = source.config
        width, inner = config["hidden_size"], config["intermediate_size"]
        heads = config["num_attention_heads"]
        shared = config["num_key_value_heads"] or heads
        depth = config.get("head_dim") or width // heads
        if not is_count(shared) or heads % shared:
            raise unsupported("num_key_value_heads", shared, f"it must divide the {heads} heads")
        if not is_count(depth) or depth % 2:
            raise unsupported("head_dim", depth, "rotary positions need an even number")
        activation = source.choose("hidden_act", ACTIVATIONS)
        qkv_bias, out_bias, mlp_bias = self._biases(config)
        norm = functools.partial(source.rms_norm, width=width, epsilon=config["rms_norm_eps"])
        self._rope = Rope(config, depth)
        self._captures = not self._rope.varies
        self._usual_positions = config["max_position_embeddings"]

        def block(i: int) -> Block:
            at = f"layers.{i}"
            counts = {"q": heads, "k": shared, "v": shared}
            qkv = {f"{at}.self_attn.{x}_proj": count * depth for x, count in counts.items()}
            attention = SelfAttention(
                source.joined_dense(qkv, width, qkv_bias),
                source.dense(f"{at}.self_attn.o_proj", width, heads * depth, out_bias),
                heads,
                shared,
                config["attention_dropout"] or 0.0,
                causal=True,
                scale=self._rope.gain**2 * depth**-0.5,
                window=self._window(config, i),
            )
            halves = {f"{at}.mlp.gate_proj": inner, f"{at}.mlp.up_proj": inner}
            up = source.joined_dense(halves, width, mlp_bias)
            down = source.dense(f"{at}.mlp.down_proj", width, inner, mlp_bias)
            mlp = FeedForward(up, down, activation, gated=True)
            return Block(
                norm(f"{at}.input_layernorm"),
                attention,
                norm(f"{at}.post_attention_layernorm"),
                mlp,
            )

        self.tokens = token_table(source, "embed_tokens", "lm_head", width)
        self.blocks = [block(i) for i in range(config["num_hidden_layers"])]
        self.norm = norm("norm")
        self._add_head(for_head)

    def _frequencies(self, positions: ArrayLike) -> tuple[float, ...]:
        if not self._rope.varies:
            return self._rope.usual
        return self._rope.at(int(plain(positions).max()) + 1)


def _slides(config: Config, layer: int, by_default: bool) -> bool:
    if not (kinds := config.get("layer_types")):
        return by_default
    if kinds[layer] not in ("full_attention", "sliding_attention"):
        raise unsupported("layer_types", kinds[layer])
    return kinds[layer] == "sliding_attention"


class Mistral(Llama):
    """Llama with a sliding window."""

    family = "Mistral"
    defaults = Llama.defaults | {
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    }

    @staticmethod
    def _biases(config: Config) -> tuple[bool, bool, bool]:
        return False, False, False

    @staticmethod
    def _window(config: Config, layer: int) -> int | None:
        return config["sliding_window"] if _slides(config, layer, True) else None


class Qwen2(Llama):
    """Llama with biases into attention and, if asked for, a sliding window in the upper layers."""

    family = "Qwen2"
    defaults = Llama.defaults | {
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }

    @staticmethod
    def _biases(config: Config) -> tuple[bool, bool, bool]:
        return True, False, False

    @staticmethod
    def _window(config: Config, layer: int) -> int | None:
        slides = _slides(config, layer, layer >= config["max_window_layers"])
        return config["sliding_window"] if slides and config["use_sliding_window"] else None
