"""The pooling ops, for any number of spatial axes. Each one's gradient is another of them."""

from types import ModuleType
from typing import Any, NamedTuple

from ....base.layout import Shape
from ....base.types import Array, Thunks
from ....base.window import Window
from ....core import Node, Op
from ....core.grads import Grads
from ....cpu import pool as pool_cpu
from ....cuda import arrays
from ....cuda.cudnn import Handle
from ....cuda.kernels import pooling
from ....cuda.runtime.binding import Refused
from ....cuda.types import Value
from ..cudnn_op import CudnnOp, FromCudnn


class Pooling(NamedTuple):
    """One call of a pooling.

    Attributes:
        mode: ``"max"`` or ``"average"``.
        shape: The input's shape.
        pooled: The result's shape.
    """

    mode: str
    window: Window
    shape: Shape
    pooled: Shape

    def of_samples(self, count: int) -> "Pooling":
        return self._replace(shape=(count, *self.shape[1:]), pooled=(count, *self.pooled[1:]))

    def taps(self, kept: Any) -> Array | Value | None:
        """Where the maxima lie, as in `pool_cpu`, from what the forward pass kept."""
        if type(kept) is not FromCudnn:
            return kept
        return pooling.pool("MAX", kept[0], self.window, self.pooled[2:])[1] if kept else None


def _moved(taps: Any, on_gpu: bool) -> Array | None:
    return None if taps is None else arrays.to_device(taps, on_gpu)


class Pool(CudnnOp):
    """The maximum or the average of each window.

    For unpooling, with or without a graph, the result holds ``_pooling`` and ``_extra``.
    """

    reads, dtypes = (), "any"
    _pooling: Pooling | None = None
    _extra: Any = None

    def _amend(self, first: object, extra: object) -> Node:
        self._extra = extra
        return self

    def _real_on_host(self) -> Node:
        node: Any = super()._real_on_host()
        node._pooling, node._extra = self._pooling, self._extra
        return node

    @staticmethod
    def forward(xp: ModuleType, x: Array, call: Pooling) -> Any:
        if call.mode == "average":
            return pool_cpu.gather(x, call.window, call.pooled[2:])
        return pool_cpu.maximum(x, call.window, call.pooled[2:])

    def _backward_cpu(self, context: Grads, dy: Array, **kwargs: object) -> None:
        call = self._record.options["call"]
        self._send(context, [Unpool.on(dy, call=call, taps=call.taps(self._record.extra))])

    _backward_recorded = _backward_cpu

    @staticmethod
    def _settings(inputs: tuple, options: dict[str, Any]) -> tuple:
        return options["call"][:2]

    @staticmethod
    def _cudnn_forward(handle: Handle, x: Value, call: Pooling) -> tuple[Value, FromCudnn]:
        window = call.window
        if window.cover_all and window.end_padding(x.shape[2:], call.pooled[2:]) != window.padding:
            raise Refused("pooling: cuDNN pads both ends of an axis alike")
        y = handle.pooling_forward(x, *window[:3], call.mode)
        if call.mode == "average":
            return y, FromCudnn()
        pooling.repair_maxima(x, y, window)
        return y, FromCudnn((x, y))

    @staticmethod
    def _cudnn_backward(
        handle: Handle, dy: Value, kept: FromCudnn, y: Value, x: Value, call: Pooling
    ) -> list[Value]:
        images = kept or (call.shape, None)
        return [handle.pooling_backward(*images, dy, *call.window[:3], call.mode)]

    @staticmethod
    def _own_forward(x: Value, call: Pooling) -> tuple[Value, Value | None]:
        pooling.inline_or_compute(x, call.window)
        return pooling.pool(call.mode.upper(), x, call.window, call.pooled[2:])

    @staticmethod
    def _own_backward(dy: Value, kept: Any, y: Value, x: Value, call: Pooling) -> list[Value]:
        return [Unpool._oper_gpu(dy, call, call.taps(kept))]


class MaxPool(Pool):
    """`Pool` under the name that profiles and pictures show."""


class AveragePool(Pool):
    """Likewise."""


class Unpool(Op):
    """A pooling's backward pass, as a linear function of ``dy``. An average has no ``taps``."""

    reads, dtypes, _lazy = (), "any", True

    @staticmethod
    def forward(xp: ModuleType, dy: Array, call: Pooling, taps: Array | None) -> Array:
        return pool_cpu.spread(dy, call.window, call.shape[2:], _moved(taps, False))

    @staticmethod
    def gradients(
        xp: ModuleType, dx: Array, y: Array, dy: Array, call: Pooling, taps: Array | None
    ) -> Thunks:
        if taps is None:
            return (lambda: AveragePool.on(dx, call=call),)
        return (lambda: Select.on(dx, call=call, taps=taps),)

    @classmethod
    def _oper_gpu(cls, dy: Value, call: Pooling, taps: Value | None) -> Value:
        return pooling.unpool(dy, call.window, call.shape, _moved(taps, True))


class Select(Op):
    """The values at the places where a max pooling found its maxima."""

    reads, dtypes, _lazy = (), "any", True

    @staticmethod
    def forward(xp: ModuleType, x: Array, call: Pooling, taps: Array) -> Array:
        return pool_cpu.gather(x, call.window, call.pooled[2:], _moved(taps, False))

    @staticmethod
    def gradients(
        xp: ModuleType, dy: Array, y: Array, x: Array, call: Pooling, taps: Array
    ) -> Thunks:
        return (lambda: Unpool.on(dy, call=call, taps=taps),)

    @classmethod
    def _oper_gpu(cls, x: Value, call: Pooling, taps: Value) -> Value:
        return pooling.pool("SELECT", x, call.window, call.pooled[2:], _moved(taps, True))[0]
