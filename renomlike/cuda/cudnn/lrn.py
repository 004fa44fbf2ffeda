"""cuDNN's local response normalisation."""

import functools
import math
from collections.abc import Callable

from ...base import layout
from ...base.dtypes import FLOAT32, promote
from ..lowering import fusion
from ..runtime import cupy
from ..runtime.binding import Binding, Refused, one_and_zero
from ..types import Value
from .library import BaseHandle, public, tensor

api = Binding(
    "cudnn",
    {
        "cudnnCreateLRNDescriptor": "p",
        "cudnnSetLRNDescriptor": "puddd",
        "cudnnLRNCrossChannelForward": "ppipppppp",
        "cudnnLRNCrossChannelBackward": "ppipppppppppp",
    },
    {"CUDNN_LRN_CROSS_CHANNEL_DIM1": 0},
)


@functools.cache
def _descriptor(n: int, k: float, a: float, b: float) -> int:
    if not (1 <= n <= 15 and k >= 1e-5 and b >= 0.01):
        raise Refused(
            f"lrn: cuDNN needs n from 1 to 15, k from 1e-5 and b from 0.01, not n={n}, k={k}, "
            f"b={b}; rm.lrn has no such limits"
        )
    descriptor, width = api.create("cudnnCreateLRNDescriptor"), n // 2 * 2 + 1
    api.cudnnSetLRNDescriptor(descriptor, width, a * width, b, k)  # cuDNN divides a by the width.
    return descriptor


class LrnCalls(BaseHandle):
    """The handle's LRN methods. The settings mean what they do in `lrn`."""

    def _lrn(self, call: Callable, descriptor: int, *inputs: Value) -> Value:
        shape, dtype = inputs[-1].shape, inputs[-1].dtype
        if len(shape) < 2 or any(value.shape != shape for value in inputs):
            raise ValueError(
                f"lrn: got the shapes {[value.shape for value in inputs]}; each array must have "
                "the same shape, (N, C, ...)"
            )
        # cuDNN has no bfloat16 LRN, and is slow on anything but row-major memory.
        wide = promote(dtype, FLOAT32)
        described = tensor((*shape[:2], math.prod(shape[2:]), 1), layout.row_major(4), wide)
        arrays = [fusion.dense(fusion.cast(value, wide)) for value in inputs]
        result, (one, zero) = cupy.empty(shape, wide), one_and_zero(wide)
        pairs = [each for array in arrays for each in (described, array.data.ptr)]
        mode = api.CUDNN_LRN_CROSS_CHANNEL_DIM1
        call(self.pointer, descriptor, mode, one, *pairs, zero, described, result.data.ptr)
        return fusion.cast(result, dtype)

    @public
    def lrn_forward(
        self, x: Value, n: int = 5, k: float = 2, a: float = 1e-4, b: float = 0.75
    ) -> Value:
        """Normalise (N, C, ...) across neighbouring channels."""
        return self._lrn(api.cudnnLRNCrossChannelForward, _descriptor(n, k, a, b), x)

    @public
    def lrn_backward(
        self,
        x: Value,
        y: Value,
        dy: Value,
        n: int = 5,
        k: float = 2,
        a: float = 1e-4,
        b: float = 0.75,
    ) -> Value:
        """The gradient of ``x``, where ``y`` came from `lrn_forward` with these settings."""
        return self._lrn(api.cudnnLRNCrossChannelBackward, _descriptor(n, k, a, b), y, dy, x)
