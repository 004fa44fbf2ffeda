"""Connectionist temporal classification: the loss of a sequence whose alignment is unknown.

A target of S labels has 2 S + 1 *states*: its labels, with a blank before, between and after them.
From one frame to the next a path stays in its state, moves on by one, or skips the blank between
two different labels. All scores here are logarithms of probabilities.
"""

import functools
import math
import sys
from types import ModuleType
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from ...base.dtypes import FLOAT64
from ...base.types import Array, Thunks
from ...core import Node, Op
from ...core.dispatch import to_value
from ...core.interception import interceptable
from ...core.node import as_constant
from ...cpu import gates
from ...cuda import runtime
from ...cuda.gpuvalue import GPUValue
from ...cuda.kernels import ctc as kernel
from ..ids import as_ids
from ..math.arithmetic import Multiply, as_node, where
from ..math.masks import truth
from ..math.reduce import widened
from ..operands import shape_of
from .softmax import log_softmax, softmax

_NEVER = -1e30  # The score of what cannot be. Unlike -inf, it leaves every derivative finite.


def _arrivals(stay: Array, move: Array, skip: Array) -> Array:
    top = np.maximum(np.maximum(stay, move), skip)
    return top + np.log(np.exp(stay - top) + np.exp(move - top) + np.exp(skip - top))


@functools.cache
def _plan(dtype: np.dtype) -> gates.Plan:
    return gates.Plan(lambda *ways: [[_arrivals(*(way for (way,) in ways))]], (1, 1, 1), dtype)


def _walk(emissions: Array, skips: Array, start: Array, dtype: np.dtype) -> Array:
    """For each frame and one more, the score of reaching each state, before its emission."""
    if runtime.on_device(emissions):
        return kernel.walk(emissions, skips, start, _NEVER, dtype)
    scores: list[Array] = []
    before_first = np.full((len(start), 2), _NEVER, start.dtype)
    for t in range(emissions.shape[1] + 1):
        now = scores[-1] + emissions[:, t - 1] if t else start
        now = np.concatenate([before_first, now], 1)
        ways = now[:, 2:], now[:, 1:-1], now[:, :-2] + skips
        scores.append(_plan(now.dtype).run(ways)[0] if gates.compiles(ways) else _arrivals(*ways))
    return np.stack(scores, 1)


class PathSum(Op):
    """The score of all paths, for emissions (N, T, states).

    The other inputs are (N, states), and hold 0 or `_NEVER`: for the states that a skip may reach,
    the one before the first frame, and the one after the last. ``dtype`` is that of the logits.
    """

    reads = ("emissions", "skips", "start", "end")

    @staticmethod
    def forward(
        xp: ModuleType, emissions: Array, skips: Array, start: Array, end: Array, dtype: np.dtype
    ) -> Array:
        return (_walk(emissions, skips, start, dtype)[:, -1] + end).max(1)

    @staticmethod
    def gradients(
        xp: ModuleType,
        dy: Array,
        y: Array,
        emissions: Array,
        skips: Array,
        start: Array,
        end: Array,
        dtype: np.dtype,
    ) -> Thunks:
        # Walking back from the end is the same walk, with the frames and the states reversed.
        back = emissions[:, ::-1, ::-1], xp.roll(skips[:, ::-1], 2, 1), end[:, ::-1]
        scores, jumps, ends = map(xp.concatenate, zip((emissions, skips, start), back, strict=True))
        both = _walk(scores, jumps, ends, dtype)
        before, after = both[: len(start), :-1], both[len(start) :, :-1]
        through = before + emissions + after[:, ::-1, ::-1]
        return (lambda: Multiply.on(dy[:, None, None], softmax.on(through, axis=2)),)


def _lengths(what: str, lengths: ArrayLike | None, samples: int, most: int) -> Array:
    """(N, 1), on the active device."""
    if lengths is None:
        return (runtime.cupy if runtime.active else np).full((samples, 1), most)
    if shape_of(lengths) != (samples,):
        raise ValueError(
            f"ctc_loss: {what} is {shape_of(lengths)}; give one length for each of the {samples} "
            "samples"
        )
    return as_ids(f"ctc_loss, {what}", lengths, most + 1).astype(np.int64)[:, None]


def _check_labels(targets: ArrayLike, lengths: ArrayLike | None, classes: int, blank: int) -> None:
    """Those on the device are checked there, so that nothing waits."""
    if runtime.active and any(isinstance(x, Node | GPUValue) for x in (targets, lengths)):
        return
    labels = np.asarray(to_value(targets))
    if lengths is not None:
        labels = labels[np.arange(labels.shape[1]) < np.asarray(to_value(lengths))[:, None]]
    for label in labels[(labels < 0) | (labels >= classes) | (labels == blank)][:1]:
        raise ValueError(
            f"ctc_loss: a target holds {label}, but labels are 0 to {classes - 1} without the "
            f"blank, {blank}; pass target_lengths if that is padding"
        )


@interceptable
def ctc_loss(
    x: ArrayLike,
    targets: ArrayLike,
    input_lengths: ArrayLike | None = None,
    target_lengths: ArrayLike | None = None,
    blank: int = 0,
    reduction: Literal["mean", "sum", "none"] = "mean",
    zero_infinity: bool = False,
) -> Array:
    """Minus the log-probability of the targets, summed over all their alignments to the frames.

    An alignment has one class for each frame, and spells the target once repeats are merged and
    blanks dropped. A target that does not fit its frames has an infinite loss and no gradient.

    Args:
        x: Logits or log-probabilities, (N, T, classes). **The batch comes first.**
        targets: Labels, (N, S). Beyond its length a row may hold anything.
        input_lengths: How many frames of each sample count; all by default.
        target_lengths: How many labels count; all by default.
        blank: The class that stands for no label.
        reduction: ``"mean"`` divides each loss by its target's length and averages them, as
            PyTorch does; ``"sum"`` adds them; ``"none"`` returns them, (N,).
        zero_infinity: Count an infinite loss as 0.

    Example:
        >>> x = np.zeros((1, 2, 2))  # Of the 4 paths, "11", "1-" and "-1" spell "1".
        >>> round(float(np.exp(-rm.ctc_loss(x, [[1]]))), 4)
        0.75
    """
    shape, given = shape_of(x), shape_of(targets)
    if len(shape) != 3 or len(given) != 2 or given[0] != shape[0]:
        raise ValueError(
            f"ctc_loss: x is {shape} and targets is {given}; give (N, T, classes) and padded "
            "labels (N, S), both with the batch first"
        )
    (samples, frames, classes), longest = shape, given[1]
    if not (isinstance(blank, int | np.integer) and 0 <= blank < classes):
        raise ValueError(f"ctc_loss: blank is {blank!r}; give a class from 0 to {classes - 1}")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'ctc_loss: reduction is {reduction!r}; use "mean", "sum" or "none"')
    heard = _lengths("input_lengths", input_lengths, samples, frames)
    spelt = _lengths("target_lengths", target_lengths, samples, longest)
    labels = as_ids("ctc_loss", targets, sys.maxsize, -sys.maxsize).astype(np.int64)
    _check_labels(targets, target_lengths, classes, blank)

    xp, x = runtime.module_of(labels), widened(as_node(x))
    states, places = xp.full((samples, 2 * longest + 1), blank), xp.arange(2 * longest + 1)
    # What is wrong on the device becomes a class that does not exist, which the gather reports.
    labels = xp.where((labels < 0) | (labels == blank), classes, labels)
    states[:, 1::2] = xp.where(places[:longest] < spelt, labels, blank)
    wrong = (heard < 0) | (heard > frames) | (spelt < 0) | (spelt > longest)
    may_skip = (states != xp.roll(states, 2, 1)) & (places >= 2)
    skips, start, end = (
        as_constant(xp.where(allowed, 0, _NEVER))
        for allowed in (may_skip, places == 0 * spelt, places == 2 * spelt)
    )
    # After its last frame a sample waits in its last state, whatever x holds there.
    counts = (xp.arange(frames) < heard)[..., None]
    log_p = log_softmax(x if input_lengths is None else where(counts, x, 0), 2)
    emissions = np.take_along_axis(log_p, xp.where(wrong, classes, states)[:, None], 2)
    emissions = where(counts, np.maximum(emissions, _NEVER), end[:, None])
    # Scores grow with the frames, but only their differences count; so they have 64 bits.
    score = PathSum.apply(emissions.astype(FLOAT64), skips, start, end, dtype=x.dtype)
    score = score.astype(x.dtype)

    losses = np.where(truth(np.less, score, _NEVER / 2), 0 if zero_infinity else math.inf, -score)
    if reduction == "mean":
        return np.mean(losses / xp.maximum(spelt[:, 0], 1))
    return np.sum(losses) if reduction == "sum" else losses
