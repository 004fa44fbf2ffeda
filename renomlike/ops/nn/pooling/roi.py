"""Pooling regions of interest."""

import math

import numpy as np
from numpy.typing import ArrayLike

from ....base.checks import is_positive
from ....base.dtypes import FLOAT64
from ....base.layout import Shape
from ....base.types import Array
from ....base.window import per_axis
from ....core import Node, dispatch
from ....core.interception import interceptable
from ....core.storage import raw_of
from ....cpu.pool import to_memory
from ....cuda import runtime
from ....cuda.kernels import places as on_gpu
from ...math.arithmetic import as_node
from ...operands import number
from .places import Pick
from .pool import image_shape


def _bins(low: float, high: float, count: int, size: int) -> list[range]:
    start, end = round(low), round(high)
    extent = max(end - start + 1, 1)
    return [
        range(max(start + j * extent // count, 0), min(start - (-(j + 1) * extent // count), size))
        for j in range(count)
    ]


def _region_maxima(x: np.ndarray, regions: np.ndarray, bins: Shape, scale: float) -> np.ndarray:
    image, (channels, height, width) = to_memory(x), x.shape[1:]
    places = np.full((len(regions), *bins, channels), -1)
    for found, region in zip(places, regions, strict=True):
        sample, (left, top, right, bottom) = int(region[0]), region[1:] * scale
        columns = _bins(left, right, bins[1], width)
        for i, hs in enumerate(_bins(top, bottom, bins[0], height)):
            for j, ws in enumerate(columns):
                if hs and ws and channels:
                    patch = image[sample, hs.start : hs.stop, ws.start : ws.stop]
                    h, w = np.divmod(patch.reshape(-1, channels).argmax(0), len(ws))
                    found[i, j] = (sample * height + hs.start + h) * width + ws.start + w
    return places.reshape(1, len(regions) * math.prod(bins), channels)


def _checked_regions(rois: ArrayLike, samples: int) -> Array:
    """The rows on the active device. Those already there are checked by the kernel."""
    shape = np.shape(rois)
    if len(shape) != 2 or shape[1] != 5:
        raise ValueError(
            f"roi_pool2d: rois is {shape} but must be (R, 5); each row is "
            "(sample, xmin, ymin, xmax, ymax)"
        )
    regions = raw_of(rois, FLOAT64)
    if runtime.active and runtime.on_device(regions) and samples:
        return regions
    regions = np.asarray(dispatch.to_value(rois) if runtime.on_device(regions) else regions, float)
    if not np.isfinite(regions).all():
        raise ValueError("roi_pool2d: rois holds NaN or infinity; drop those rows")
    for sample in np.setdiff1d(regions[:, 0], np.arange(samples)):
        raise IndexError(
            f"roi_pool2d: a region names sample {sample:g}, but x has {samples}; the first column "
            "of rois must count from 0"
        )
    return runtime.upload(regions) if runtime.active else regions


@interceptable
def roi_pool2d(
    x: ArrayLike, rois: ArrayLike, outh: int = 7, outw: int = 7, spatial_scale: float = 1 / 16
) -> Node:
    """Cut each region into ``outh`` by ``outw`` bins, and take each bin's maximum.

    With ``step = extent / bins``, bin j covers ``floor(j step)`` up to ``ceil((j + 1) step)``. A
    bin outside the image gives 0. The regions take no gradient.

    Args:
        x: (N, C, H, W).
        rois: (R, 5). Each row is (sample, xmin, ymin, xmax, ymax), with the ends included.
        outh: The number of bins down. The result is (R, C, outh, outw).
        outw: The number of bins across.
        spatial_scale: Multiplies the coordinates, which are then rounded half to even.

    Example:
        >>> x = np.arange(16).reshape(1, 1, 4, 4)
        >>> rm.roi_pool2d(x, [[0, 0, 0, 3, 1]], 1, 2, spatial_scale=1).tolist()
        [[[[5.0, 7.0]]]]
    """
    shape, bins = image_shape("roi_pool2d", x, 2), per_axis("roi_pool2d", "size", (outh, outw), 2)
    if not is_positive(spatial_scale):
        raise ValueError(f"roi_pool2d: spatial_scale must be above 0, not {spatial_scale!r}")
    regions, x = _checked_regions(rois, shape[0]), as_node(x)
    find = on_gpu.region_maxima if runtime.active else _region_maxima
    places = find(
        x._value(runtime.active), regions, bins, number("roi_pool2d: spatial_scale", spatial_scale)
    )
    return Pick.apply(x, places=places, shape=(regions.shape[0], shape[1], *bins))
