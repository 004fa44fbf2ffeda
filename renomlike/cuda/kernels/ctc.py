"""The recursion of the CTC loss, in one launch."""

import numpy as np

from ...base.types import CupyArray
from ..lowering import fusion
from ..runtime import compiler, cupy

_WARP, _MOST_THREADS = 32, 1024


def walk(
    emissions: CupyArray, skips: CupyArray, start: CupyArray, never: float, dtype: np.dtype
) -> CupyArray:
    """The scores (N, steps + 1, states). All are float64, and ``dtype`` is that of the logits."""
    samples, steps, states = emissions.shape
    scores = cupy.empty((samples, steps + 1, states), emissions.dtype)
    if samples:
        kernel = compiler.get("ctc.cu", "walk", compiler.define(T=dtype, V=1))
        threads = min(compiler.blocks(states, _WARP) * _WARP, _MOST_THREADS)
        inputs = map(fusion.dense, (emissions, skips, start))
        kernel((samples,), (threads,), (*inputs, scores, steps, states, never))
    return scores
