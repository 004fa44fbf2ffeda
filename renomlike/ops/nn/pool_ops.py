"""The pooling ops, for any number of spatial axes. Each one's gradient is another of them."""

import math
from collections.abc import Callable
from typing import Any

from ... import config
from ...base.layout import Shape
from ...base.types import Array
from ...base.window import Window
from ...core import Node, Op, arrays
from ...core.grads import Grads, raw_of
from ...cpu import pool as pool_cpu
from ...cuda.cudnn import cudnn_handler
from ...cuda.kernels import pooling
from ...cuda.lowering import fusion
from ...cuda.runtime.binding import LibraryError


def by_cudnn(call: Callable[[Any], Array]) -> Array:
    """``call(handle)``, or None if cuDNN has no kernel for it."""
    try:
        with cudnn_handler() as handle:
            return call(handle)
    except LibraryError as error:
        if error.refused:
            return None
        raise


class Pooling:
    """What one call of a pooling leaves for its gradient and for unpooling, graph or no graph.

    Attributes:
        mode: ``"max"`` or ``"average"``.
        shape: The input's shape.
        pooled: The result's shape.
        found: Where the maxima lie, as in `pool_cpu`.
        given: The input and the result, in place of ``found``, if cuDNN did the work.
    """

    __slots__ = ("found", "given", "mode", "pooled", "shape", "window")

    def __init__(self, mode: str, window: Window, shape: Shape, pooled: Shape) -> None:
        self.mode, self.window, self.shape, self.pooled = mode, window, shape, pooled
        self.found: Array = None
        self.given: Any = None

    def taps(self, on_gpu: bool) -> Array:
        """Where the maxima lie; None for an average."""
        if self.mode == "average":
            return None
        if self.found is None:
            _, found = pooling.pool("MAX", self.given[0], self.window, self.pooled[2:])
            return arrays.to_device(found, on_gpu)
        return arrays.to_device(self.found, on_gpu)

    def suits_cudnn(self) -> bool:
        window, size = self.window, self.shape[2:]
        return (
            config.use_cudnn
            and window.rank <= 3
            and all(0 < math.prod(shape) < 2**31 for shape in (self.shape, self.pooled))
            and window.end_padding(size, self.pooled[2:]) == window.padding
            and all(p < k for p, k in zip(window.padding, window.kernel, strict=True))
        )


class PoolingOp(Op):
    dtypes, _lazy = "any", True
    _pooling: Pooling | None = None

    def _real_on_host(self) -> Node:
        node: Any = super()._real_on_host()
        node._pooling = self._pooling
        return node


class Pool(PoolingOp):
    """The maximum or the average of each window. It fills in ``call``."""

    reads = ()

    @staticmethod
    def forward(xp: Any, x: Array, call: Pooling) -> Array:
        if call.mode == "average":
            return pool_cpu.gather(x, call.window, call.pooled[2:])
        y, call.found = pool_cpu.maximum(x, call.window, call.pooled[2:])
        return y

    @staticmethod
    def gradients(xp: Any, dy: Array, y: Array, x: Array, call: Pooling) -> Any:
        return (lambda: Unpool.on(dy, call=call),)

    @classmethod
    def _oper_gpu(cls, x: Array, call: Pooling) -> Array:
        window, mode = call.window, call.mode
        pooling.inline_or_compute(x, window)
        source = pooling.read_if_faster(x)
        if source is None and call.suits_cudnn():
            y = by_cudnn(lambda handle: handle.pooling_forward(x, *window[:3], mode))
            if y is not None:
                if mode == "max":
                    pooling.repair_maxima(x, y, window)
                    call.given = x, y
                return y
        y, call.found = pooling.pool(mode.upper(), x, window, call.pooled[2:], source=source)
        return y

    def _backward_gpu(self, context: Grads, dy: Array, **kwargs: Any) -> None:
        call, dy, dx = self._record.options["call"], raw_of(dy, self.dtype), None
        if call.given and config.use_cudnn:
            arguments = *call.given, dy, *call.window[:3]
            dx = by_cudnn(lambda handle: handle.pooling_backward(*arguments))
        self._send(context, [Unpool._oper_gpu(dy, call) if dx is None else dx])


class MaxPool(Pool):
    """`Pool` under the name that profiles and pictures show."""


class AveragePool(Pool):
    """Likewise."""


class Unpool(PoolingOp):
    """A pooling's backward pass, as a linear function of ``dy``."""

    reads = ()

    @staticmethod
    def forward(xp: Any, dy: Array, call: Pooling) -> Array:
        return pool_cpu.spread(dy, call.window, call.shape[2:], call.taps(False))

    @staticmethod
    def gradients(xp: Any, dx: Array, y: Array, dy: Array, call: Pooling) -> Any:
        return (lambda: (Select if call.mode == "max" else AveragePool).on(dx, call=call),)

    @classmethod
    def _oper_gpu(cls, dy: Array, call: Pooling) -> Array:
        if call.mode == "average" and call.suits_cudnn() and not pooling.read_if_faster(dy):
            arguments = call.shape, None, fusion.force(dy), *call.window[:3], "average"
            dx = by_cudnn(lambda handle: handle.pooling_backward(*arguments))
            if dx is not None:
                return dx
        return pooling.unpool(dy, call.window, call.shape, call.taps(True))


class Select(PoolingOp):
    """The values at the places where a max pooling found its maxima."""

    reads = ()

    @staticmethod
    def forward(xp: Any, x: Array, call: Pooling) -> Array:
        return pool_cpu.gather(x, call.window, call.pooled[2:], call.taps(False))

    @staticmethod
    def gradients(xp: Any, dy: Array, y: Array, x: Array, call: Pooling) -> Any:
        return (lambda: Unpool.on(dy, call=call),)

    @classmethod
    def _oper_gpu(cls, x: Array, call: Pooling) -> Array:
        return pooling.pool("SELECT", x, call.window, call.pooled[2:], call.taps(True))[0]
