"""How attention turns scores into weights: which keys a query sees, and which dropout keeps."""

from collections.abc import Callable
from types import ModuleType
from typing import Literal, NamedTuple

import numpy as np

from .layout import Shape
from .types import Array

Causal = bool | Literal["end"]
Block = tuple[slice, slice, slice, slice]
"""A part of the scores (N, heads, T, S)."""

WHOLE: Block = (slice(None),) * 4


def part(array: Array, block: Block) -> Array:
    """A block of a four-axis array that broadcasts to the scores."""
    return array[
        tuple(slice(None) if n == 1 else s for n, s in zip(array.shape, block, strict=True))
    ]


def _indices(xp: ModuleType, scores: Shape, block: Block, axis: int, dtype: type) -> Array:
    indices = xp.arange(*block[axis].indices(scores[axis]), dtype=dtype)
    return indices.reshape(-1, *[1] * (3 - axis))


def _scrambled(x: Array) -> Array:
    """MurmurHash3's finalizer, in place. ``attention.cuh`` has the same."""
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        x ^= x >> np.uint32(shift)
        x *= np.uint32(factor)
    x ^= x >> np.uint32(16)
    return x


class Weighting(NamedTuple):
    """The options of one call. Its arrays are on the device that the call ran on.

    Attributes:
        scale: Multiplies the scores.
        causal: Whether a query sees only the keys up to its own position. Query i stands at key
            i or, with ``"end"``, the last query at the last key that is not padding.
        window: How many keys a causal query sees at most, its own included.
        lengths: How many leading keys of each sample are not padding; int32 on the GPU.
        mask: Four-axis booleans that broadcast to the scores and are true where seen.
        dropout: The share of the weights that is dropped.
        seed: One uint32 that decides which. So backward needs no T x S array of them.
    """

    scale: float
    causal: Causal = False
    window: int | None = None
    lengths: Array | None = None
    mask: Array | None = None
    dropout: float = 0.0
    seed: Array | None = None

    def moved(self, move: Callable[[Array], Array]) -> "Weighting":
        """The same with each array passed through a function."""
        lengths, mask, seed = (
            x if x is None else move(x) for x in (self.lengths, self.mask, self.seed)
        )
        return self._replace(lengths=lengths, mask=mask, seed=seed)

    def seen(self, xp: ModuleType, scores: Shape, block: Block = WHOLE) -> Array | None:
        """All masks as one array that broadcasts to a block of the scores, if there are any."""
        masks = [] if self.mask is None else [part(self.mask, block)]
        key = _indices(xp, scores, block, 3, np.int64)
        length: Array | int = scores[3]
        if self.lengths is not None:
            length = self.lengths[block[0]].reshape(-1, 1, 1, 1)
            masks.append(key < length)
        if self.causal:
            position = _indices(xp, scores, block, 2, np.int64)
            if self.causal == "end":
                position = position + (length - scores[2])
            masks.append(key <= position)
            if self.window is not None:
                masks.append(key > position - self.window)
        seen = None
        for mask in masks:
            seen = mask if seen is None else seen & mask
        return seen

    @property
    def threshold(self) -> int:
        """A weight is dropped if its hash is below this."""
        return min(round(self.dropout * 2**32), 2**32 - 1)

    @property
    def boost(self) -> float:
        """Multiplies the weights that dropout keeps."""
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0

    def kept(self, xp: ModuleType, scores: Shape, block: Block = WHOLE) -> Array:
        """Which weights of a block dropout keeps."""
        sample, head, query, key = (_indices(xp, scores, block, i, np.uint32) for i in range(4))
        row = (sample * np.uint32(scores[1]) + head) * np.uint32(scores[2]) + query
        stream = _scrambled(_scrambled(row) + self.seed)
        return _scrambled(stream + key * np.uint32(0x9E3779B9)) >= np.uint32(self.threshold)
