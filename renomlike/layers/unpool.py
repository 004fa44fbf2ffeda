"""Unpooling, upsampling and RoI pooling as layers. They are plain callables, not Models."""

from typing import Any

from numpy.typing import ArrayLike

from ..base.types import Sizes
from ..core import Node
from ..ops.nn.pooling.roi import roi_pool2d
from ..ops.nn.pooling.unpool import unpool
from ..ops.nn.upsample import upsample
from .arguments import Settings


class MaxUnPoolNd(Settings):
    """`max_unpoolnd` as a layer.

    Example:
        >>> pooled = rm.MaxPool2d(2, stride=2)(np.ones((1, 3, 4, 4)))
        >>> rm.MaxUnPoolNd()(pooled, pooled).shape
        (1, 3, 4, 4)
    """

    _rank: int | None = None

    def __call__(self, x: ArrayLike, prev_pool: Node) -> Node:
        return unpool(type(self).__name__, "max", self._rank, x, prev_pool)


class MaxUnPool2d(MaxUnPoolNd):
    """`max_unpool2d` as a layer.

    Example:
        >>> pooled = rm.MaxPool2d(2, stride=2)(np.ones((1, 3, 4, 4)))
        >>> rm.MaxUnPool2d()(pooled, pooled).shape
        (1, 3, 4, 4)
    """

    _rank = 2


class AverageUnPoolNd(Settings):
    """`average_unpoolnd` as a layer.

    Example:
        >>> pooled = rm.AveragePool2d(2, stride=2)(np.ones((1, 3, 4, 4)))
        >>> rm.AverageUnPoolNd()(pooled).shape
        (1, 3, 4, 4)
    """

    _rank: int | None = None

    def __call__(self, x: ArrayLike, prev_pool: Node | None = None) -> Node:
        return unpool(type(self).__name__, "average", self._rank, x, prev_pool)


class AverageUnPool2d(AverageUnPoolNd):
    """`average_unpool2d` as a layer.

    Example:
        >>> pooled = rm.AveragePool2d(2, stride=2)(np.ones((1, 3, 4, 4)))
        >>> rm.AverageUnPool2d()(pooled).shape
        (1, 3, 4, 4)
    """

    _rank = 2


class Upsample(Settings):
    """`upsample` as a layer.

    Example:
        >>> rm.Upsample(2, mode="linear")(np.ones((1, 3, 4, 5))).shape
        (1, 3, 8, 10)
    """

    def __init__(
        self,
        scale: Any = None,
        size: Sizes | None = None,
        mode: str = "nearest",
        align_corners: bool = False,
    ) -> None:
        self._scale, self._size, self._mode, self._align_corners = scale, size, mode, align_corners

    def __call__(self, x: ArrayLike) -> Node:
        return upsample(x, self._scale, self._size, self._mode, self._align_corners)


class RoiPool2d(Settings):
    """`roi_pool2d` as a layer.

    Example:
        >>> rm.RoiPool2d(2, 2)(np.ones((1, 3, 8, 8)), [[0, 0, 0, 64, 64]]).shape
        (1, 3, 2, 2)
    """

    def __init__(self, outh: int = 7, outw: int = 7, spatial_scale: float = 1 / 16) -> None:
        self._outh, self._outw, self._spatial_scale = outh, outw, spatial_scale

    def __call__(self, x: ArrayLike, rois: ArrayLike) -> Node:
        return roi_pool2d(x, rois, self._outh, self._outw, self._spatial_scale)
