"""Pooling layers and LRN. They hold settings only, so they are plain callables, not Models."""

from typing import ClassVar

from numpy.typing import ArrayLike

from ..base.types import Sizes
from ..base.window import Window
from ..core import Node
from ..ops.nn.lrn import check_settings, lrn
from ..ops.nn.pooling.pool import channel_pool, global_average_pool, pool
from .arguments import Settings


class _Pool(Settings):
    _mode: ClassVar[str]
    _rank: ClassVar[int | None] = None

    def __init__(
        self, kernel: Sizes = 3, padding: Sizes = 0, stride: Sizes = 1, ceil_mode: bool = False
    ) -> None:
        lengths = [len(n) for n in (kernel, padding, stride) if hasattr(n, "__len__")]
        Window.of(type(self).__name__, self._rank or max([1, *lengths]), kernel, stride, padding)
        self._kernel, self._padding, self._stride = kernel, padding, stride
        self._ceil_mode = ceil_mode

    def __call__(self, x: ArrayLike) -> Node:
        return self.forward(x)

    def forward(self, x: ArrayLike) -> Node:
        sizes = self._kernel, self._stride, self._padding, self._ceil_mode
        return pool(type(self).__name__, self._mode, self._rank, x, *sizes)


class _Pool2d(_Pool):
    _rank = 2

    def __init__(
        self, filter: Sizes = 3, padding: Sizes = 0, stride: Sizes = 1, ceil_mode: bool = False
    ) -> None:
        super().__init__(filter, padding, stride, ceil_mode)


class MaxPoolNd(_Pool):
    """`max_poolnd` as a layer. **Padding comes before stride**, which defaults to 1.

    Example:
        >>> rm.MaxPoolNd(2, stride=2)(np.ones((1, 3, 4, 6))).shape
        (1, 3, 2, 3)
    """

    _mode = "max"


class MaxPool1d(MaxPoolNd):
    """`MaxPoolNd` for (N, C, L).

    Example:
        >>> rm.MaxPool1d(2, stride=2)(np.ones((1, 3, 8))).shape
        (1, 3, 4)
    """

    _rank = 1


class MaxPool2d(_Pool2d):
    """`max_pool2d` as a layer. **Padding comes before stride**, which defaults to 1.

    Example:
        >>> rm.MaxPool2d(filter=2, stride=2)(np.ones((1, 3, 4, 6))).shape
        (1, 3, 2, 3)
    """

    _mode = "max"


class MaxPool3d(MaxPoolNd):
    """`MaxPoolNd` for (N, C, D, H, W).

    Example:
        >>> rm.MaxPool3d(2)(np.ones((1, 3, 4, 4, 4))).shape
        (1, 3, 3, 3, 3)
    """

    _rank = 3


class AveragePoolNd(_Pool):
    """`average_poolnd` as a layer. **Padding comes before stride**, which defaults to 1.

    Example:
        >>> rm.AveragePoolNd(2, stride=2)(np.ones((1, 3, 4, 6))).shape
        (1, 3, 2, 3)
    """

    _mode = "average"


class AveragePool1d(AveragePoolNd):
    """`AveragePoolNd` for (N, C, L).

    Example:
        >>> rm.AveragePool1d(2, stride=2)(np.ones((1, 3, 8))).shape
        (1, 3, 4)
    """

    _rank = 1


class AveragePool2d(_Pool2d):
    """`average_pool2d` as a layer. **Padding comes before stride**, which defaults to 1.

    Example:
        >>> rm.AveragePool2d(filter=2, stride=2)(np.ones((1, 3, 4, 6))).shape
        (1, 3, 2, 3)
    """

    _mode = "average"


class AveragePool3d(AveragePoolNd):
    """`AveragePoolNd` for (N, C, D, H, W).

    Example:
        >>> rm.AveragePool3d(2)(np.ones((1, 3, 4, 4, 4))).shape
        (1, 3, 3, 3, 3)
    """

    _rank = 3


class L2PoolNd(_Pool):
    """`l2_poolnd` as a layer. **Padding comes before stride**, which defaults to 1.

    Example:
        >>> rm.L2PoolNd(2, stride=2)(np.ones((1, 3, 4, 6))).shape
        (1, 3, 2, 3)
    """

    _mode = "l2"


class ChannelPool(Settings):
    """`channel_pool` as a layer. **Padding comes before stride**, as in the other pooling layers.

    Example:
        >>> rm.ChannelPool(2, stride=2)(np.ones((1, 6, 4, 4))).shape
        (1, 3, 4, 4)
    """

    def __init__(
        self,
        kernel: int = 3,
        padding: int = 0,
        stride: int = 1,
        ceil_mode: bool = False,
        mode: str = "max",
    ) -> None:
        self._kernel, self._padding, self._stride = kernel, padding, stride
        self._ceil_mode, self._mode = ceil_mode, mode

    def __call__(self, x: ArrayLike) -> Node:
        return channel_pool(
            x, self._kernel, self._stride, self._padding, self._ceil_mode, self._mode
        )


class GlobalAveragePool(Settings):
    """`global_average_pool` as a layer.

    Example:
        >>> rm.GlobalAveragePool()(np.ones((2, 3, 4, 4))).shape
        (2, 3)
    """

    def __call__(self, x: ArrayLike) -> Node:
        return global_average_pool(x)


class Lrn(Settings):
    """`lrn` as a layer.

    Example:
        >>> rm.Lrn()(np.ones((2, 8, 4, 4))).shape
        (2, 8, 4, 4)
    """

    def __init__(self, n: int = 5, k: float = 2, a: float = 1e-4, b: float = 0.75) -> None:
        check_settings("Lrn", n, k, a, b)
        self._n, self._k, self._a, self._b = n, k, a, b

    def __call__(self, x: ArrayLike) -> Node:
        return lrn(x, self._n, self._k, self._a, self._b)
