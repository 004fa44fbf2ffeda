"""Local response normalisation."""

from types import ModuleType
from typing import Any, Self

from numpy.typing import ArrayLike

from ...base.checks import is_integer, is_within
from ...base.types import Array
from ...core import Op
from ...cuda.cudnn import Handle
from ...cuda.kernels import pooling
from ...cuda.lowering import fusion
from ...cuda.runtime import cupy
from ...cuda.types import Value
from ..math.reduce import widened
from .cudnn_op import CudnnOp, FromCudnn


class SumAround(Op):
    """For each channel, the sum of those within ``reach``. It is its own adjoint."""

    reads = ()

    @staticmethod
    def forward(xp: ModuleType, x: Array, reach: int) -> Array:
        total = x.copy(order="K")
        for shift in range(1, min(reach + 1, x.shape[1])):
            total[:, shift:] += x[:, :-shift]
            total[:, :-shift] += x[:, shift:]
        return total

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array, reach: int) -> Any:
        return (lambda: SumAround.on(dy, reach=reach),)


def _base(x: Array, n: int, k: float, a: float) -> Array:
    return k + a * SumAround.on(x * x, reach=n // 2)


def check_settings(name: str, n: int, k: float, a: float, b: float) -> None:
    if not is_integer(n):
        raise ValueError(f"{name}: n must be a whole number of channels from 1, not {n!r}")
    for what, value in (("k", k), ("a", a), ("b", b)):
        if not is_within(value, 0):
            raise ValueError(f"{name}: {what} must be a finite number from 0, not {value!r}")


class lrn(CudnnOp):
    """``x * (k + a * sum(x**2)) ** -b``, summed over the channels within ``n // 2`` of each one.

    x is (N, C, ...), and so is the result. **``a`` is not divided by ``n``**, as PyTorch's is.

    Example:
        >>> rm.lrn(np.array([[3, 4]]), n=3, k=0, a=1, b=0.5)
        lrn([[0.6, 0.8]], dtype=float32)
    """

    reads, dtypes = ("x",), "any"

    def __new__(
        cls, x: ArrayLike, n: int = 5, k: float = 2, a: float = 1e-4, b: float = 0.75
    ) -> Self:
        check_settings("lrn", n, k, a, b)
        return cls.apply(x, n=int(n), k=float(k), a=float(a), b=float(b))

    @staticmethod
    def validate(x: Array, **settings: object) -> None:
        if x.ndim < 2:
            raise ValueError(f"lrn: x is {x.shape} but must be (N, C, ...); reshape it")

    @staticmethod
    def forward(xp: ModuleType, x: Array, n: int, k: float, a: float, b: float) -> Array:
        wide = widened(x)
        return (wide * _base(wide, n, k, a) ** -b).astype(x.dtype, copy=False)

    @staticmethod
    def gradients(
        xp: ModuleType, dy: Array, y: Array, x: Array, n: int, k: float, a: float, b: float
    ) -> Any:
        x = widened(x)
        base = _base(x, n, k, a)
        direct = dy * base**-b
        return (lambda: direct - 2 * a * b * x * SumAround.on(direct * x / base, reach=n // 2),)

    @staticmethod
    def _cudnn_forward(handle: Handle, x: Value, **settings: object) -> tuple[Value, FromCudnn]:
        y = handle.lrn_forward(x, **settings)
        return y, FromCudnn([y])

    @staticmethod
    def _cudnn_backward(
        handle: Handle, dy: Value, kept: FromCudnn, y: Value, x: Value, **settings: object
    ) -> list[Value]:
        return [handle.lrn_backward(x, *kept, dy, **settings)]

    @classmethod
    def _own_forward(cls, x: Value, **settings: Any) -> tuple[Value, None]:
        pooling.inline_or_compute(x)
        if (y := pooling.lrn(x, **settings)) is None:
            y = fusion.cast(cls.forward(cupy, fusion.widened(x), **settings), x.dtype)
        return y, None

    @classmethod
    def _own_backward(cls, dy: Value, kept: object, y: Value, x: Value, **settings: Any) -> list:
        if (dx := pooling.lrn(x, dy, **settings)) is None:
            wide = fusion.widened(x)
            dx = cls.gradients(cupy, fusion.widened(dy), wide, wide, **settings)[0]()
        return [dx]
