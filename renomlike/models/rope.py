"""The frequencies of rotary positions, and the ways of stretching them for longer texts."""

import math

import numpy as np

from ..base.checks import is_positive
from .source import Config, unsupported

_KINDS = "default", "linear", "dynamic", "yarn", "longrope", "llama3"


class Rope:
    """What ``rope_parameters`` or, in older files, ``rope_scaling`` and ``rope_theta`` describe.

    Attributes:
        varies: Whether the frequencies depend on the length of the text.
        gain: Multiplies both the queries and the keys.
    """

    def __init__(self, config: Config, depth: int) -> None:
        given = config.get("rope_scaling") or config.get("rope_parameters") or {}
        if not isinstance(given, dict) or any(isinstance(each, dict) for each in given.values()):
            raise unsupported("rope_parameters", given, "it must be one dict for all layers")
        self._given: Config = {key: value for key, value in given.items() if value is not None}
        self._kind = self._given.get("rope_type", self._given.get("type", "default"))
        if self._kind not in _KINDS:
            raise unsupported("rope_type", self._kind, f"the choices are {', '.join(_KINDS)}")
        share = self._given.get("partial_rotary_factor", config.get("partial_rotary_factor"))
        if share not in (None, 1):
            raise unsupported("partial_rotary_factor", share)
        self._depth, self._longest = depth, config["max_position_embeddings"]
        self._base: float = self._given.get("rope_theta") or config.get("rope_theta") or 10000.0
        key = "original_max_position_embeddings"
        self._trained: int = config.get(key) or self._given.get(key) or self._longest
        self._factor: float = self._given.get("factor", self._longest / self._trained)
        for name, number in ("rope_theta", self._base), ("factor", self._factor):
            if not is_positive(number):
                raise unsupported(name, number, "it must be a number above 0")
        self.varies = self._kind in ("dynamic", "longrope")
        self.gain = self._gain()
        try:
            self.usual = self.at(1)
        except KeyError as error:
            raise ValueError(
                f"from_pretrained: rope_type {self._kind!r} needs {error}, which config.json lacks"
            ) from None

    def _gain(self) -> float:
        given, stretch = self._given, math.log(max(self._factor, 1))
        if self._kind not in ("yarn", "longrope"):
            return 1.0
        if "attention_factor" in given:
            return given["attention_factor"]
        if self._kind == "longrope":
            return math.sqrt(1 + stretch / math.log(self._trained))
        own, common = given.get("mscale"), given.get("mscale_all_dim")
        own, common = (own, common) if own and common else (1, 0)
        return (1 + 0.1 * own * stretch) / (1 + 0.1 * common * stretch)

    def at(self, length: int) -> tuple[float, ...]:
        """The frequencies for a text of this length."""
        kind, given, base, factor = self._kind, self._given, self._base, self._factor
        if kind == "dynamic":
            excess = max(length / self._longest - 1, 0)
            base *= (1 + factor * excess) ** (self._depth / (self._depth - 2))
        plain = float(base) ** -(np.arange(0, self._depth, 2) / self._depth)
        if kind == "longrope":
            plain /= given["long_factor" if length > self._trained else "short_factor"]
        slowed: np.ndarray | float = float(kind == "linear")  # How far each pair is, from 0 to 1.
        if kind == "llama3":
            turns = self._trained * plain / (2 * math.pi)
            slowed = np.interp(turns, [given["low_freq_factor"], given["high_freq_factor"]], [1, 0])
        elif kind == "yarn":
            slowed = self._yarn_ramp()
        return tuple((plain * (1 - slowed + slowed / factor)).tolist())

    def _yarn_ramp(self) -> np.ndarray:
        """From the pair that turns ``beta_fast`` times in training to that of ``beta_slow``."""
        turns = np.array([self._given.get("beta_fast") or 32, self._given.get("beta_slow") or 1])
        low, high = (
            self._depth / 2 * np.log(self._trained / (2 * math.pi * turns)) / math.log(self._base)
        )
        if self._given.get("truncate", True):
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, self._depth - 1)
        return np.clip((np.arange(self._depth // 2) - low) / (high - low or 0.001), 0, 1)
