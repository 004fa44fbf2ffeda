"""The recursion of the CTC loss, in one launch."""

from ...base.types import CupyArray
from ..lowering import fusion
from ..runtime import compiler, cupy

_WARP, _MOST_THREADS = 32, 512


def walk(emissions: CupyArray, skips: CupyArray, start: CupyArray, never: float) -> CupyArray:
    """The scores (N, steps + 1, states). The inputs have one type."""
    samples, steps, states = emissions.shape
    scores = cupy.empty((samples, steps + 1, states), emissions.dtype)
    if samples:
        kernel = compiler.get("ctc.cu", "walk", compiler.define(T=emissions.dtype, V=1))
        threads = min(compiler.blocks(states, _WARP) * _WARP, _MOST_THREADS)
        inputs = map(fusion.dense, (emissions, skips, start))
        kernel((samples,), (threads,), (*inputs, scores, steps, states, never))
    return scores
