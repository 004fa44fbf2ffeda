"""cuDNN's softmax."""

import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ...base import layout
from ...base.layout import Order, Shape
from .. import runtime
from ..lowering import fusion
from ..runtime.binding import Binding, one_and_zero
from ..types import Value
from .library import BaseHandle, public, tensor

api = Binding(
    "cudnn",
    {"cudnnSoftmaxForward": "piipppppp", "cudnnSoftmaxBackward": "piipppppppp"},
    {"CUDNN_SOFTMAX_ACCURATE": 1, "CUDNN_SOFTMAX_LOG": 2, "CUDNN_SOFTMAX_MODE_CHANNEL": 1},
)


@functools.lru_cache(maxsize=4096)
def _descriptor(shape: Shape, order: Order, axis: int, dtype: np.dtype) -> int:
    """Any dense layout is (slower axes, the axis, faster axes), which cuDNN reads as NCH."""
    position = order.index(normalize_axis_index(axis, len(shape), "softmax"))
    lengths = [shape[a] for a in order]
    folded = math.prod(lengths[:position]), lengths[position], math.prod(lengths[position + 1 :])
    return tensor((*folded, 1), layout.row_major(4), dtype)


class SoftmaxCalls(BaseHandle):
    """The handle's softmax methods."""

    @public
    def softmax_forward(self, x: Value, axis: int = 1, log: bool = False) -> Value:
        """The softmax of x over an axis, or its logarithm. The result keeps x's memory order."""
        return self._softmax(api.cudnnSoftmaxForward, [x], axis, log)

    @public
    def softmax_backward(self, y: Value, dy: Value, axis: int = 1, log: bool = False) -> Value:
        """The gradient of x, from the result ``y`` of `softmax_forward` and its gradient."""
        if dy.shape != y.shape:
            raise ValueError(f"softmax_backward: y is {y.shape} but dy is {dy.shape}; reshape dy")
        return self._softmax(api.cudnnSoftmaxBackward, [y, fusion.cast(dy, y.dtype)], axis, log)

    def _softmax(self, function: Callable, inputs: list[Value], axis: int, log: bool) -> Value:
        first = inputs[0]
        order = fusion.natural_order(first)
        descriptor = _descriptor(first.shape, order, axis, first.dtype)
        arrays = [fusion.dense(value, order) for value in inputs]
        result = runtime.empty(first.shape, first.dtype, order)
        one, zero = one_and_zero(first.dtype)
        function(
            self.pointer,
            api.CUDNN_SOFTMAX_LOG if log else api.CUDNN_SOFTMAX_ACCURATE,
            api.CUDNN_SOFTMAX_MODE_CHANNEL,
            one,
            *[argument for array in arrays for argument in (descriptor, array.data.ptr)],
            zero,
            descriptor,
            result.data.ptr,
        )
        return result
