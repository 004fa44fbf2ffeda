"""Attention in blocks of queries that fit the cache, so that no T x S array is ever whole."""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from ..base.layout import Shape
from ..base.weighting import Block, Weighting, part
from . import buffers, threads
from .gemm import product

_QUERIES = 128  # Per block: enough for BLAS to be fast, and few enough to skip most hidden keys.
_SCORES = 1 << 17  # Per block, if its queries leave room for more than one head.
_KEPT_KEYS = 256  # Up to here the weights take about as much memory as q, k, v and the result.
_PASSES = 8  # That a score costs, counted as those of a simple loop.

Index = tuple[slice, ...]
Weights = tuple[np.ndarray, np.ndarray]
"""Those of a block before they are normalised, and the reciprocals of their rows' sums."""


def _weighted_sums(weights: np.ndarray, x: np.ndarray) -> np.ndarray:
    """``weights @ x``, in which a weight of 0 takes nothing from a NaN or an infinity."""
    y = product(weights, x)
    if np.isfinite(y).all():
        return y
    finite = np.isfinite(x)
    reached = (weights != 0).astype(x.dtype) @ ~finite
    return np.where(reached > 0, y, weights @ np.where(finite, x, 0))


class Blocks:
    """One call of attention, on (N, heads, steps, depth) arrays.

    The query heads that share a head of keys are stacked as further rows of one matrix.
    """

    def __init__(
        self, q: np.ndarray, k: np.ndarray, v: np.ndarray, bias: np.ndarray | None, how: Weighting
    ) -> None:
        self.q, self.k, self.v, self.bias, self.how = q, k, v, bias, how
        self.scores: Shape = (*q.shape[:3], k.shape[2])
        self.group = q.shape[1] // max(k.shape[1], 1)

    def _blocks(self) -> Iterator[tuple[Block, Index, int]]:
        """Each block that sees a key, its index in k and v, and its first key that may hide."""
        how, group, (samples, heads, queries, keys) = self.how, self.group, self.scores
        if 0 in self.scores:
            return
        rows = min(queries, _QUERIES)
        filled = keys if how.lengths is None else int(how.lengths.max(initial=1))
        matrices = max(_SCORES // (group * rows * filled), 1)
        across, down = min(matrices * group, heads), max(matrices * group // heads, 1)
        starts = range(0, samples, down), range(0, heads, across), range(0, queries, rows)
        for n, h, t in itertools.product(*starts):
            lengths = [keys] if how.lengths is None else how.lengths[n : n + down].tolist()
            start, plain, stop = 0, min(lengths), max(lengths)
            if how.causal:
                least, most = (plain - queries, stop - queries) if how.causal == "end" else (0, 0)
                plain, stop = min(plain, t + least + 1), min(stop, t + rows + most)
                if how.window is not None:
                    start = plain = max(t + least + 1 - how.window, 0)
            if start < stop:
                these, reach = slice(n, n + down), slice(start, stop)
                block = these, slice(h, h + across), slice(t, t + rows), reach
                shared = these, slice(h // group, (h + across) // group), reach
                yield block, shared, max(plain, start) if how.mask is None else start

    def _stacked(self, x: np.ndarray) -> np.ndarray:
        samples, heads, rows, columns = x.shape
        return x.reshape(samples, heads // self.group, self.group * rows, columns)

    def _unstacked(self, x: np.ndarray) -> np.ndarray:
        samples, heads, rows, columns = x.shape
        return x.reshape(samples, heads * self.group, rows // self.group, columns)

    def _weights(self, block: Block, shared: Index, plain: int) -> Weights:
        q, reach = self.q[block[:3]] * self.how.scale, block[3]
        scores = self._unstacked(product(self._stacked(q), self.k[shared].swapaxes(2, 3)))
        if self.bias is not None:
            scores += part(self.bias, block)
        if plain < reach.stop:
            seen = self.how.seen(np, self.scores, (*block[:3], slice(plain, reach.stop)))
            assert seen is not None
            np.copyto(scores[..., plain - reach.start :], -np.inf, where=~seen)
        scores -= scores.max(-1, keepdims=True, initial=np.finfo(scores.dtype).min)
        np.exp(scores, out=scores)
        sums = np.einsum("...i->...", scores)[..., None]  # Quicker than sum on short rows.
        return scores, 1 / np.maximum(sums, 1)  # The top key alone adds 1.

    def _dropout(self, block: Block) -> np.ndarray:
        return self.how.kept(np, self.scores, block) * self.q.dtype.type(self.how.boost)

    def _by_heads(self, visit: Callable[[int, Block, Index, int], object], apart: bool) -> None:
        """Visit each numbered block. Threads share the heads, if those are ``apart``."""
        blocks = enumerate(self._blocks())
        heads = [list(own) for _, own in itertools.groupby(blocks, lambda each: each[1][0][:2])]
        work = math.prod(self.scores) * _PASSES if apart else 0
        with np.errstate(invalid="ignore", over="ignore"):
            threads.each(lambda own: [visit(number, *block) for number, block in own], heads, work)

    def forward(self) -> tuple[np.ndarray, dict[int, Weights]]:
        """The result, and the blocks' weights if they are worth keeping for `backward`."""
        samples, heads, queries, keys = self.scores
        y = buffers.zeros((samples, queries, heads, self.v.shape[3]), self.q.dtype).swapaxes(1, 2)
        kept = {}

        def attend(number: int, block: Block, shared: Index, plain: int) -> None:
            weights, share = self._weights(block, shared, plain)
            if keys <= _KEPT_KEYS:
                kept[number] = weights, share
            if self.how.dropout:
                weights = weights * self._dropout(block)
            mixed = _weighted_sums(self._stacked(weights), self.v[shared])
            np.multiply(self._unstacked(mixed), share, out=y[block[:3]])

        self._by_heads(attend, True)
        return y, kept

    def backward(self, y: np.ndarray, dy: np.ndarray, kept: dict[int, Weights]) -> list[np.ndarray]:
        """The gradients of q, k, v and, if there is one, the bias."""
        q, k, v, bias, stacked = self.q, self.k, self.v, self.bias, self._stacked
        gradients = [np.zeros_like(x) for x in (q, k, v, bias) if x is not None]
        (dq, dk, dv), scale = gradients[:3], self.how.scale

        def send_back(number: int, block: Block, shared: Index, plain: int) -> None:
            weights, share = kept[number] if kept else self._weights(block, shared, plain)
            rows, used = block[:3], weights
            g = dy[rows] * share
            ds = self._unstacked(product(stacked(g), v[shared].swapaxes(2, 3)))
            if self.how.dropout:
                factors = self._dropout(block)
                used = weights * factors
                ds *= factors
            dv[shared] += _weighted_sums(stacked(used).swapaxes(2, 3), stacked(g))
            ds -= np.einsum("...i,...i->...", g, y[rows])[..., None]
            ds *= weights
            if not np.isfinite(ds.max()):
                ds[weights == 0] = 0
            np.multiply(self._unstacked(_weighted_sums(stacked(ds), k[shared])), scale, dq[rows])
            dk[shared] += _weighted_sums(stacked(ds).swapaxes(2, 3), stacked(q[rows] * scale))
            if bias is not None:
                repeated = tuple(axis for axis in range(4) if bias.shape[axis] == 1)
                part(gradients[3], block)[...] += ds.sum(repeated, keepdims=True)

        self._by_heads(send_back, bias is None or bias.shape[:2] == self.scores[:2])
        return gradients
