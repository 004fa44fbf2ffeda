"""What the language models share: their heads, their cache and generating text."""

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..core import Node
from ..cuda import arrays, runtime
from ..cuda.gpuvalue import GPUValue
from ..layers.dense import Dense
from ..layers.dropout import Dropout
from ..layers.embedding import Lookup
from ..layers.model import Model
from ..ops.linalg.matmul import linear
from ..ops.math.arithmetic import as_node
from ..ops.nn.attention import KVCache
from . import generation
from .pretrained import Pretrained, write_json
from .source import Config, Source
from .transformer import (
    Block,
    Context,
    check_length,
    checked_mask,
    for_all_layers,
    key_mask,
    plain,
    token_shape,
)


def token_table(source: Source, name: str, head: str, width: int) -> Lookup:
    """The table of tokens. A checkpoint may keep a tied one under the name of the head alone."""
    if source.config["tie_word_embeddings"] and f"{name}.weight" not in source.names:
        name = head if f"{head}.weight" in source.names else name
    return source.lookup(name, source.config["vocab_size"], width)


def untied_head(source: Source, name: str, table: Lookup) -> Dense | None:
    """The layer that gives a logit for each token, or None if that is the table."""
    w, stored = table.params.w, f"{name}.weight"
    if source.config["tie_word_embeddings"] and (
        stored not in source.names
        or np.array_equal(source.read(stored, w.shape).astype(w.dtype), w._host_value())
    ):
        return None
    source.config["tie_word_embeddings"] = False
    return source.dense(name, w.shape[0], w.shape[1], bias=False)


class Decoder(Pretrained):
    """A causal language model.

    Attributes:
        generation_config: The settings that `generate` starts from.
    """

    tokens: Lookup
    blocks: list[Block]
    norm: Model
    generation_config: Config
    _usual_positions: int  # What it was made for. Only learnt positions cannot go on from there.
    _most_positions: float = math.inf
    _captures = True  # Whether a step of decoding does without reading the device.

    def __init__(self, source: Source, task: str, new_head: bool) -> None:
        source.require(is_causal=True)
        super().__init__(source, task, new_head)
        # Older checkpoints have these among the others, instead of in a file of their own.
        self.generation_config = {k: v for k, v in self.config.items() if k in generation.KEYS}

    def _add_head(self, source: Source) -> None:
        if self.task == "text-generation":
            self.head = untied_head(source, "lm_head", self.tokens)
        else:
            self.head = self._classifier(source, self.tokens.params.w.shape[1])
        if self.task == "token-classification":
            rates = self.config.get("classifier_dropout"), self.config.get("hidden_dropout"), 0.1
            rate = next(rate for rate in rates if rate is not None)
            self.head_dropout = Dropout(rate)

    def _embed(self, ids: ArrayLike, positions: ArrayLike) -> Node:
        return self.tokens(ids)

    def _frequencies(self, positions: ArrayLike) -> tuple[float, ...] | None:
        """Those of `rotary`, if the model uses it."""
        return None

    def new_cache(self, size: int) -> list[KVCache]:
        """What to pass as ``cache``, for up to this many tokens."""
        return [KVCache(size) for _ in self.blocks]

    def forward(
        self,
        ids: ArrayLike,
        mask: ArrayLike | None = None,
        *,
        positions: ArrayLike | None = None,
        cache: Sequence[KVCache] | None = None,
        last_only: bool = False,
    ) -> Node:
        """The logits, (N, T, vocabulary), or what another head gives.

        Args:
            ids: Tokens, (N, T).
            mask: The tokenizer's attention mask, 0 for padding. With a cache it is (N, size).
            positions: (T,) or (N, T). By default they count from 0, padding included, as in
                transformers; or on from the cache's length.
            cache: From `new_cache`. The ids follow the tokens that it holds, and join them.
            last_only: Give logits for the last token alone, (N, 1, vocabulary).
        """
        samples, steps = token_shape(self, ids)
        keys = steps if cache is None else cache[0].size
        seen = None if mask is None else checked_mask(type(self).__name__, mask, (samples, keys))
        if positions is None:
            check_length(self, steps, self._most_positions)
            start = 0 if cache is None else cache[0].length
            positions = for_all_layers(plain(start + np.arange(steps)[None]))
        elif not isinstance(positions, GPUValue) and runtime.active:
            positions = for_all_layers(plain(positions))
        x = self._embed(ids, positions)
        context = Context(key_mask(seen), positions, self._frequencies(positions))
        if cache is None:
            x = self._through(self.blocks, x, context)
        else:
            for block, held in zip(self.blocks, cache, strict=True):
                x = block(x, context, held)
        if self.task == "classification":
            x = self._last_tokens(x, ids, seen)
        x = self.norm(x[:, -1:] if last_only and steps > 1 else x)
        if self.head is not None:
            return self.head(self.head_dropout(x) if self.task == "token-classification" else x)
        return x if self.task == "features" else linear(x, self.tokens.params.w.T)

    def _last_tokens(self, x: Node, ids: ArrayLike, seen: np.ndarray | None) -> Node:
        """Each sample's state at its last token that neither its id nor the mask calls padding."""
        pad, places = self.config.get("pad_token_id"), np.arange(x.shape[1])
        places = arrays.to_device(places, runtime.active)
        for is_real in plain(ids) != (-1 if pad is None else pad), seen:
            if is_real is not None:
                places = places * arrays.to_device(is_real, runtime.active)
        last: Any = for_all_layers(places.max(1)[:, None, None])
        return as_node(np.take_along_axis(x, last, 1)[:, 0])

    def generate(
        self,
        ids: ArrayLike,
        mask: ArrayLike | None = None,
        *,
        seed: int | None = None,
        **settings: object,
    ) -> np.ndarray | list[np.ndarray]:
        """Continue prompts, and return each with its new ids after it.

        On the GPU the step is captured, and the choice of tokens stays on the device.

        Args:
            ids: One prompt (T,); a batch (N, T); or a list of prompts of unequal length.
            mask: The tokenizer's attention mask, if the batch is padded on either side.
            seed: Makes sampling repeatable. Without it, ``np.random`` decides.
            **settings: Replace those of ``generation_config``, under transformers' names:
                ``max_new_tokens`` (20 by default), ``max_length``, ``min_new_tokens``,
                ``min_length``, ``do_sample``, ``temperature``, ``top_k`` (50), ``top_p``,
                ``min_p``, ``repetition_penalty``, ``no_repeat_ngram_size``, ``suppress_tokens``,
                ``begin_suppress_tokens``, ``eos_token_id`` (one stop token, several, or None) and
                ``pad_token_id``. Giving one of the four that shape sampling turns it on, and a
                temperature of 0 turns it off.

        Returns:
            The ids as they were given, followed by the new ones up to and with a stop token. In a
            batch (N, T), rows that stop early are filled with ``pad_token_id``. Prompts of unequal
            length give a list of arrays without padding.
        """
        return generation.Run(self, ids, mask, seed, settings).finish()

    def stream(
        self,
        ids: ArrayLike,
        mask: ArrayLike | None = None,
        *,
        seed: int | None = None,
        **settings: object,
    ) -> Iterator[int | np.ndarray]:
        """`generate`, yielding each new id as soon as it is known: an int, or (N,) for a batch."""
        return generation.Run(self, ids, mask, seed, settings).stream()

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        super().save_pretrained(folder)
        if self.task == "text-generation":
            write_json(Path(folder) / "generation_config.json", self.generation_config)
