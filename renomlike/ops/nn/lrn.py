"""Local response normalisation."""

import math
from numbers import Integral, Real
from typing import Any

from ...base.types import Array
from ...core import Node, Op
from ...core.grads import Grads, raw_of
from ...cuda.cudnn import library
from ...cuda.cudnn.lrn import in_range
from ...cuda.kernels import pooling
from ...cuda.lowering import fusion
from ...cuda.runtime import cupy
from .pool_ops import by_cudnn


class SumAround(Op):
    """For each channel, the sum of those within ``reach``. It is its own adjoint."""

    reads = ()

    @staticmethod
    def forward(xp: Any, x: Array, reach: int) -> Array:
        total = x.copy(order="K")
        for shift in range(1, min(reach + 1, x.shape[1])):
            total[:, shift:] += x[:, :-shift]
            total[:, :-shift] += x[:, shift:]
        return total

    @staticmethod
    def gradients(xp: Any, dy: Array, y: Array, x: Array, reach: int) -> Any:
        return (lambda: SumAround.on(dy, reach=reach),)


def _base(x: Array, n: int, k: float, a: float) -> Array:
    return k + a * SumAround.on(x * x, reach=n // 2)


def check_settings(name: str, n: Any, k: Any, a: Any, b: Any) -> None:
    if not isinstance(n, (int, Integral)) or int(n) < 1:
        raise ValueError(f"{name}: n must be a whole number of channels from 1, not {n!r}")
    for what, value in (("k", k), ("a", a), ("b", b)):
        if not (isinstance(value, (float, int, Real)) and 0 <= float(value) < math.inf):
            raise ValueError(f"{name}: {what} must be a finite number from 0, not {value!r}")


class lrn(Op):
    """``x * (k + a * sum(x**2)) ** -b``, summed over the channels within ``n // 2`` of each one.

    x is (N, C, ...), and so is the result. **``a`` is not divided by ``n``**, as PyTorch's is.

    Example:
        >>> rm.lrn(np.array([[3, 4]]), n=3, k=0, a=1, b=0.5)
        lrn([[0.6, 0.8]], dtype=float32)
    """

    reads, dtypes, _lazy = ("x",), "any", True

    def __new__(cls, x: Any, n: int = 5, k: float = 2, a: float = 1e-4, b: float = 0.75) -> Node:  # type: ignore[misc]
        check_settings("lrn", n, k, a, b)
        return cls.apply(x, n=int(n), k=float(k), a=float(a), b=float(b))

    @staticmethod
    def validate(x: Array, **settings: Any) -> None:
        if x.ndim < 2:
            raise ValueError(f"lrn: x is {x.shape} but must be (N, C, ...); reshape it")

    @staticmethod
    def forward(xp: Any, x: Array, n: int, k: float, a: float, b: float) -> Array:
        return x * _base(x, n, k, a) ** -b

    @staticmethod
    def gradients(
        xp: Any, dy: Array, y: Array, x: Array, n: int, k: float, a: float, b: float
    ) -> Any:
        base = _base(x, n, k, a)
        direct = dy * base**-b
        return (lambda: direct - 2 * a * b * x * SumAround.on(direct * x / base, reach=n // 2),)

    @classmethod
    def _oper_gpu(cls, x: Array, n: int, k: float, a: float, b: float) -> Any:
        pooling.inline_or_compute(x)
        source = pooling.read_if_faster(x) if x.ndim > 2 else None
        if source and (y := pooling.lrn(source, x, False, n // 2, k, a, b)) is not None:
            return y
        if library.accepts(x) and in_range(n, k, b):
            y = by_cudnn(lambda handle: handle.lrn_forward(x, n, k, a, b))
            if y is not None:
                return y, y
        return fusion.cast(cls.forward(cupy, fusion.widened(x), n, k, a, b), x.dtype)

    def _backward_gpu(self, context: Grads, dy: Array, **kwargs: Any) -> None:
        x, y, dy, dx = self._saved()[1], self._record.extra, raw_of(dy, self.dtype), None
        n, k, a, b = self._record.options.values()
        if y is not None:
            dx = by_cudnn(lambda handle: handle.lrn_backward(x, y, dy, n, k, a, b))
        elif x.size:
            dx = pooling.lrn(pooling.read(x, dy), x, True, n // 2, k, a, b)
        if dx is None:
            (dx,) = self.gradients(cupy, fusion.widened(dy), None, fusion.widened(x), n, k, a, b)
        self._send(context, [dx])
