"""cuDNN's max and average pooling."""

import functools
from typing import Any

from ...base import layout
from ...base.layout import Order, Shape
from ...base.types import CupyArray, Sizes
from .. import runtime
from ..lowering import fusion
from ..runtime.binding import Binding, Refused, one_and_zero
from ..types import Value
from .library import BaseHandle, check_size, ints, public, tensor

api = Binding(
    "cudnn",
    {
        "cudnnCreatePoolingDescriptor": "p",
        "cudnnSetPoolingNdDescriptor": "piiippp",
        "cudnnPoolingForward": "pppppppp",
        "cudnnPoolingBackward": "pppppppppppp",
    },
    {
        "CUDNN_POOLING_AVERAGE_COUNT_INCLUDE_PADDING": 1,
        "CUDNN_POOLING_MAX_DETERMINISTIC": 3,
        "CUDNN_PROPAGATE_NAN": 1,
    },
)

_MODES = {
    "max": api.CUDNN_POOLING_MAX_DETERMINISTIC,
    "average": api.CUDNN_POOLING_AVERAGE_COUNT_INCLUDE_PADDING,
}


@functools.lru_cache(maxsize=4096)
def _plan(mode: str, shape: Shape, kernel: Any, stride: Any, padding: Any) -> tuple[int, Shape]:
    """The descriptor and the result's shape."""
    rank = len(shape) - 2
    k, s, p = (n if isinstance(n, tuple) else (n,) * rank for n in (kernel, stride, padding))
    if mode not in _MODES:
        raise ValueError(f'pooling: mode must be "max" or "average", not {mode!r}')
    axes = list(zip(shape[2:], k, s, p, strict=False))
    fits = all(s > 0 and 0 <= p < k <= n + 2 * p for n, k, s, p in axes)
    if not (1 <= rank <= 3 and len(k) == len(s) == len(p) == rank and fits):
        raise Refused(
            f"pooling: cuDNN cannot pool {shape} with kernel {k}, stride {s} and padding {p}; it "
            "needs 1 to 3 spatial axes, a kernel that fits, and less padding than the kernel"
        )
    pooled = [(n + 2 * p - k) // s + 1 for n, k, s, p in axes]
    if rank == 1:
        k, s, p = (*k, 1), (*s, 1), (*p, 0)
    return _descriptor(mode, k, s, p), (*shape[:2], *pooled)


@functools.cache
def _descriptor(mode: str, kernel: Shape, stride: Shape, padding: Shape) -> int:
    descriptor = api.create("cudnnCreatePoolingDescriptor")
    sizes = ints(kernel), ints(padding), ints(stride)
    api.cudnnSetPoolingNdDescriptor(
        descriptor, _MODES[mode], api.CUDNN_PROPAGATE_NAN, len(kernel), *sizes
    )
    return descriptor


def _order_for(x: Value) -> Order:
    order = fusion.natural_order(x)
    return order if order == layout.row_major(x.ndim) else layout.channels_last(x.ndim)


def _described(array: CupyArray, order: Order) -> tuple[int, int]:
    return tensor(array.shape, order, array.dtype), array.data.ptr


class PoolingCalls(BaseHandle):
    """The handle's pooling methods. Sizes are ints, or tuples with one entry per spatial axis."""

    @public
    def pooling_forward(
        self, x: Value, kernel: Sizes, stride: Sizes = 1, padding: Sizes = 0, mode: str = "max"
    ) -> Value:
        """Pool (N, C, ...) over its 1 to 3 spatial axes.

        ``mode`` is ``"max"`` or ``"average"``, which counts the padding as zeros. cuDNN's
        maximum of a window of -inf is the lowest finite number.
        """
        descriptor, shape = _plan(mode, x.shape, kernel, stride, padding)
        order = _order_for(x)
        check_size(x.shape)
        x, y = fusion.dense(x, order), runtime.empty(shape, x.dtype, order)
        one, zero = one_and_zero(x.dtype)
        api.cudnnPoolingForward(
            self.pointer, descriptor, one, *_described(x, order), zero, *_described(y, order)
        )
        return y

    @public
    def pooling_backward(
        self,
        x: Value,
        y: Value,
        dy: Value,
        kernel: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        mode: str = "max",
    ) -> Value:
        """The gradient of ``x``, where ``y`` came from `pooling_forward` with these arguments.

        An average reads neither: ``x`` may then be just its shape, and ``y`` None.
        """
        shape = x if isinstance(x, tuple) else x.shape
        descriptor, pooled = _plan(mode, shape, kernel, stride, padding)
        if dy.shape != pooled or (mode == "max" and y.shape != pooled):
            raise ValueError(
                f"pooling_backward: dy is {dy.shape}, but y and dy must both be {pooled}; "
                "pass the arguments of the forward call"
            )
        order = _order_for(x if mode == "max" else dy)
        dtype = x.dtype if mode == "max" else dy.dtype
        dy, dx = (
            fusion.dense(fusion.cast(dy, dtype), order),
            runtime.empty(shape, dtype, order),
        )
        if mode == "max":
            x, y = fusion.dense(x, order), fusion.dense(fusion.cast(y, dtype), order)
        else:
            x, y = dx, dy
        one, zero = one_and_zero(dtype)
        inputs = *_described(y, order), *_described(dy, order), *_described(x, order)
        api.cudnnPoolingBackward(
            self.pointer, descriptor, one, *inputs, zero, *_described(dx, order)
        )
        return dx
