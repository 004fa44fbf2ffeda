"""Sample macros for the pooling, LRN, region and resampling kernels."""

import numpy as np

from renomlike.base.window import Window
from renomlike.cuda.kernels import places, pooling

FLOAT = np.dtype(np.float32)


def plan(mode, adjoint, rank, *sizes):
    window, size = Window.of("sample", rank, *sizes), (20,) * rank
    pooled = window.output_size("sample", size)
    return pooling.pooling_plan(mode, adjoint, window, (2, 8, *size), pooled, FLOAT)[0]


SAMPLES = {
    "pooling.cu": [
        plan("MAX", False, 2, 3, 2, 1),
        plan("MAX", True, 2, 3, 2, 1),
        plan("REPAIR", False, 2, 2, 2),
        plan("SELECT", False, 2, 17),
        plan("AVERAGE", False, 1, 2, 2),
        plan("AVERAGE", True, 3, 3),
    ],
    "places.cu": ["#define T float\n#define V 1\n#define Id long long\n"],
    "resample.cu": [places.resample_macros(2, FLOAT, False)],
    "lrn.cu": [pooling.lrn_plan(2, False, 64, 4, FLOAT)[0]],
}
