"""Generating text: the settings, and the loop that decodes one token at a time."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from ..base.checks import is_integer, is_positive
from ..base.dtypes import FLOAT32, promote
from ..base.types import Array
from ..core import Node, modes
from ..cuda import arrays, runtime
from ..cuda.gpuvalue import GPUValue
from ..cuda.lowering import fusion
from ..ops.nn.sampling import Sampler
from ..ops.operands import raw
from ..transforms.capture import capture
from ..transforms.capture.unguarded import Unguarded
from .source import Config
from .transformer import check_length, checked_mask, for_all_layers, is_ragged, plain

if TYPE_CHECKING:
    from .decoder import Decoder

Step = Callable[..., Any]

_NEW_TOKENS = 20
_STEPS_AHEAD = 8  # What the GPU decodes between two looks for stop tokens, each of which stalls it.
_COUNTS = "max_new_tokens max_length min_new_tokens min_length no_repeat_ngram_size".split()
_SAMPLING = [field.name for field in fields(Sampler)]
# transformers' other settings that change the text, with the values that turn them off.
_NOT_IMPLEMENTED = {
    **dict.fromkeys("num_beams num_beam_groups num_return_sequences typical_p".split(), 1),
    **dict.fromkeys("guidance_scale encoder_repetition_penalty".split(), 1),
    **dict.fromkeys("encoder_no_repeat_ngram_size penalty_alpha".split(), 0),
    **dict.fromkeys("epsilon_cutoff eta_cutoff token_healing".split(), 0),
    **dict.fromkeys(
        "bad_words_ids constraints dola_layers force_words_ids max_time "
        "exponential_decay_length_penalty forced_bos_token_id forced_eos_token_id sequence_bias "
        "stop_strings top_h watermarking_config".split(),
        [],
    ),
}


@dataclass
class Settings:
    """Those of `Decoder.generate`, with transformers' defaults."""

    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int | None = None
    min_length: int = 0
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    suppress_tokens: ArrayLike = ()
    begin_suppress_tokens: ArrayLike = ()
    eos_token_id: ArrayLike = ()
    pad_token_id: int | None = None

    def __post_init__(self) -> None:
        for name in _COUNTS:
            value = getattr(self, name)
            if value is not None and not is_integer(value, 0):
                raise ValueError(f"generate: {name} must be a whole number from 0, not {value!r}")
        if not is_positive(penalty := self.repetition_penalty):
            raise ValueError(f"generate: repetition_penalty must be above 0, not {penalty!r}")

    @classmethod
    def of(cls, own: Config, given: Config) -> "Settings":
        """A model's own settings, with those of one call in their place."""
        names = [field.name for field in fields(cls)]
        for name in given.keys() - KEYS:
            raise TypeError(
                f"generate: there is no setting {name!r}; use mask, seed, {', '.join(names)}. For "
                "each token as it comes, call stream"
            )
        implied: Config = {"max_new_tokens": None} if "max_length" in given else {}
        if any(given.get(name) is not None for name in _SAMPLING):
            implied["do_sample"] = True
        merged = own | implied | given
        if "top_k" in merged and merged["top_k"] is None:
            merged["top_k"] = 0
        for name, off in _NOT_IMPLEMENTED.items():
            if merged.get(name) not in (None, off):
                raise ValueError(
                    f"generate: the setting {name}={merged[name]!r} is not implemented; pass "
                    f"{name}=None to go without"
                )
        return cls(**{name: merged[name] for name in names if merged.get(name) is not None})


KEYS = {field.name for field in fields(Settings)} | _NOT_IMPLEMENTED.keys()
"""The settings that matter to generation."""


def _token_ids(name: str, value: ArrayLike) -> np.ndarray:
    ids = value.as_ndarray() if isinstance(value, Node) else np.asarray(value)
    if ids.dtype.kind not in "iuf" or (ids % 1).any():
        raise TypeError(
            f"generate: {name} must be whole numbers, not {ids.dtype}; a tokenizer's "
            "encode(text).ids gives them"
        )
    return ids.astype(np.int64)


class Run:
    """One call of `Decoder.generate`.

    Prompts are moved to the right edge, so that all rows append to the cache at the same place.
    """

    def __init__(
        self,
        model: "Decoder",
        ids: ArrayLike,
        mask: ArrayLike | None,
        seed: int | None,
        given: Config,
    ) -> None:
        if model.task != "text-generation":
            raise TypeError(
                f'generate: this model has the head for "{model.task}"; load it with '
                'task="text-generation"'
            )
        self.model, self.settings = model, Settings.of(model.generation_config, given)
        self._read_prompts(ids, mask)
        settings, self.longest = self.settings, max(map(len, self.prompts))
        sampling = {name: getattr(settings, name) for name in _SAMPLING}
        self.sampler = Sampler(**sampling) if settings.do_sample else Sampler(temperature=0)
        if not (seed is None or is_integer(seed, 0)):
            raise ValueError(f"generate: seed must be a whole number from 0 or None, not {seed!r}")
        is_open = seed is None and self.sampler.temperature > 0
        self.random = np.random.default_rng(np.random.randint(2**31) if is_open else seed)
        self.stops = _token_ids("eos_token_id", settings.eos_token_id).ravel()
        least = settings.min_new_tokens
        self.least = settings.min_length - self.longest if least is None else least
        if settings.max_new_tokens is not None:
            self.count = settings.max_new_tokens
        elif settings.max_length is not None:
            self.count = settings.max_length - self.longest
            if self.count < 1:
                raise ValueError(
                    f"generate: the prompt's {self.longest} tokens leave no room within max_length="
                    f"{settings.max_length}; pass max_new_tokens"
                )
        else:
            room = model._usual_positions - self.longest
            self.count = min(_NEW_TOKENS, room) if room > 0 else _NEW_TOKENS
        check_length(model, self.longest + self.count - 1, model._most_positions)

    def _read_prompts(self, ids: Any, mask: ArrayLike | None) -> None:
        """Set ``prompts``, without padding; and ``given``, the ids as one array if they are one."""
        self.given = None
        if is_ragged(ids):
            if mask is not None:
                raise ValueError("generate: prompts of unequal length take no mask; leave it out")
            self.prompts = [_token_ids("ids", row) for row in ids]
        else:
            self.given = _token_ids("ids", ids)
            self.prompts = list(np.atleast_2d(self.given))
            if mask is not None:
                seen = np.atleast_2d(checked_mask("generate", np.asarray(mask), self.given.shape))
                self.prompts = [row[kept] for row, kept in zip(self.prompts, seen, strict=True)]
        if not self.prompts or any(row.ndim != 1 or row.size == 0 for row in self.prompts):
            raise ValueError(
                "generate: ids must be (T,), (N, T) or a list of prompts, each with at least one "
                "token; to start from nothing give the model's bos_token_id"
            )

    def _tokens(self, ahead: int) -> Iterator[np.ndarray]:
        """The new ids, (N,) at a time, until all rows stop. ``lengths`` counts each row's."""
        pad = self.settings.pad_token_id
        pad = pad if pad is not None else self.stops[0] if self.stops.size else 0
        self.lengths = np.zeros(len(self.prompts), int)
        ended = np.zeros(len(self.prompts), bool)
        decoded = _steps(self)
        for start in range(0, self.count, ahead):
            steps = list(map(plain, itertools.islice(decoded, min(ahead, self.count - start))))
            for chosen in arrays.to_device(runtime.module_of(steps[0]).hstack(steps), False).T:
                tokens = np.where(ended, pad, chosen)
                self.lengths += ~ended
                ended |= np.isin(tokens, self.stops)
                yield tokens
                if ended.all():
                    return

    def stream(self) -> Iterator[int | np.ndarray]:
        single = self.given is not None and self.given.ndim == 1
        return (int(tokens[0]) if single else tokens for tokens in self._tokens(1))

    def finish(self) -> np.ndarray | list[np.ndarray]:
        ahead = self.count + 1 if not self.stops.size else _STEPS_AHEAD if runtime.active else 1
        new = np.array(list(self._tokens(ahead)), np.int64).reshape(-1, len(self.prompts)).T
        if self.given is not None:
            return np.concatenate([self.given, new[0] if self.given.ndim == 1 else new], -1)
        rows = zip(self.prompts, new, self.lengths, strict=True)
        return [np.concatenate([prompt, row[:length]]) for prompt, row, length in rows]


class _Chooser:
    """From logits (N, 1, vocabulary) to the next ids, all on the active device."""

    def __init__(self, run: Run) -> None:
        settings, self.sampler = run.settings, run.sampler
        self.penalty, self.ngram = settings.repetition_penalty, settings.no_repeat_ngram_size
        self.classes = run.model.config["vocab_size"]
        waits = np.zeros(self.classes, int)  # The first step that each token may come at.
        for tokens, wait in [
            (_token_ids("begin_suppress_tokens", settings.begin_suppress_tokens), 1),
            (run.stops, run.least),
            (_token_ids("suppress_tokens", settings.suppress_tokens), run.count),
        ]:
            waits = np.maximum(waits, wait * np.isin(np.arange(self.classes), tokens))
        self.waits = arrays.to_device(waits, runtime.active) if waits.any() else None
        self.texts = None  # At the right edge, after -1s, so that every step has the same shapes.
        if self.penalty != 1 or self.ngram:
            size = max(run.longest + run.count, self.ngram)
            texts = [np.pad(row, (size - len(row), 0), constant_values=-1) for row in run.prompts]
            self.texts = arrays.to_device(np.array(texts), runtime.active)

    def _repeats(self, texts: Array, n: int) -> Array:
        """(N, 1, vocabulary): which tokens would end a run of n that a text already has."""
        xp, (samples, size) = runtime.module_of(texts), texts.shape
        ends = texts[:, n - 1 :]
        for back in range(1, n):
            ends = xp.where(texts[:, n - 1 - back : -back] == texts[:, size - back, None], ends, -1)
        found = xp.zeros((samples, self.classes + 1), bool)  # -1 goes to the last column.
        found[xp.arange(samples)[:, None], ends] = xp.ones(ends.shape, bool)
        return found[:, None, :-1]

    def __call__(self, logits: Array, draws: Array, number: Array) -> Array:
        xp, penalty, texts = runtime.module_of(logits), self.penalty, self.texts
        if texts is not None or self.waits is not None:
            logits = fusion.force(arrays.cast(logits, promote(logits.dtype, FLOAT32)))
        if texts is not None and penalty != 1:
            lowered = xp.where(logits < 0, logits * penalty, logits / penalty)
            logits = xp.where(self._repeats(texts, 1), lowered, logits)
        if texts is not None and self.ngram:
            logits = xp.where(self._repeats(texts, self.ngram), -math.inf, logits)
        if self.waits is not None:
            logits = xp.where(number < self.waits, -math.inf, logits)
        chosen = self.sampler.pick(logits, draws)
        if texts is not None:
            texts[:, :-1], texts[:, -1:] = texts[:, 1:].copy(), chosen
        return chosen


def _fastest(model: "Decoder", step: Step) -> Step:
    """The step as a CUDA graph, unless something has to see it run."""
    layers = list(model.iter_models())
    is_watched = modes.current.interceptors or any(layer.params._hooks for layer in layers)
    if is_watched or not (runtime.active and model._captures):
        return step
    return Unguarded(step) if all(layer._built_in for layer in layers) else capture(step)


def _steps(run: Run) -> Iterator[Array | GPUValue]:
    """The next ids, (N, 1), again and again, on the active device and without waiting for it."""
    model, size, on_gpu = run.model, run.longest + run.count, runtime.active
    padding = np.array([[run.longest - len(prompt)] for prompt in run.prompts])
    positions = np.maximum(np.arange(run.longest) - padding, 0)
    ids = np.array([prompt[i] for prompt, i in zip(run.prompts, positions, strict=True)])
    mask = for_all_layers(np.arange(size) >= padding) if padding.any() else None
    cache, choose = model.new_cache(size), _Chooser(run)

    def step(ids: ArrayLike, positions: ArrayLike, *for_choice: ArrayLike) -> Any:
        with modes.no_grad(), modes.using(in_model=True), model._inferring(True):
            logits = model(ids, mask, positions=positions, cache=cache, last_only=True)
        chosen = choose(raw(logits), *(arrays.to_device(plain(x), on_gpu) for x in for_choice))
        return GPUValue._wrap(chosen) if on_gpu else chosen

    advance: Step = step
    epoch = None
    for number in itertools.count():
        draws = run.random.random((len(positions), 1), np.float32)
        ids = advance(ids, positions, draws, np.array([number]))
        positions = positions[:, -1:] + 1
        yield ids
        if epoch != runtime.epoch:  # The prompt is read, or the model has changed.
            advance, epoch = _fastest(model, step), runtime.epoch
