"""Macros with which the optimizers' kernels are compiled."""

import numpy as np

import renomlike as rm
from renomlike.cuda.kernels.multi_tensor import macros
from renomlike.optimizers.averaging import _Pull
from renomlike.optimizers.device import rule_macros
from renomlike.optimizers.scaler import scale_macros


def _rule(kind, dtype="float32", capacity=16, step_only=False, stochastic=False):
    rule = rule_macros(kind, len(kind()._rows()[0]), step_only, stochastic)
    return macros(np.dtype(dtype), capacity, rule)


SAMPLES = {
    "optimizer.cu": [
        *map(_rule, (rm.Sgd, rm.ClampedSgd, rm.Adagrad, rm.Rmsprop, rm.Adadelta, rm.Adamax)),
        _rule(_Pull),
        _rule(rm.Adam, capacity=80),
        _rule(rm.Adam, "float64", step_only=True),
        _rule(rm.Adam, "float16", stochastic=True),
        macros(np.dtype("float32"), 80),
        macros(np.dtype("float64"), 16),
        macros(np.dtype("float64"), 16, scale_macros()),
    ]
}
