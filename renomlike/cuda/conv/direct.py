"""First layers, whose patches are too short for tensor cores, by a kernel with no im2col."""

import functools
import math

import numpy as np

from ...base.dtypes import FLOAT32
from ...base.geometry import Geometry, Result
from ...base.layout import Order, Shape
from .. import runtime
from ..kernels import sums
from ..lowering import fusion
from ..runtime import compiler, cupy
from ..types import Value
from .methods import recast, shaped
from .patches import channels_last, new_image, reading_order, window_macros

_THREADS = 128
_LONGEST_PATCH = 32  # Each thread has four registers for every element.
_MOST_OUTPUTS = 128


def applies(result: Result, geometry: Geometry, dtype: np.dtype) -> bool:
    outputs, *patch = geometry.w
    return (
        result != "x"
        and geometry.groups == 1
        and dtype.itemsize <= 4
        and math.prod(patch) <= _LONGEST_PATCH
        and outputs <= _MOST_OUTPUTS
        and outputs % 4 == 0
        and max(geometry.sizes) < 2**31
    )


@functools.lru_cache(maxsize=1024)
def _launch(geometry: Geometry, order: Order, dtype: np.dtype) -> tuple[int, int, Shape, str]:
    """The numbers of pixels and of blocks, the image's lengths, and the macros."""
    patches = recast(geometry, ["kernel"] * geometry.rank).x
    macros = window_macros(patches, S=dtype, OUT=geometry.w[0], THREADS=_THREADS)
    pixels = geometry.sizes[2] // geometry.y[1]
    # No more blocks than fit on the device at once, with equal numbers of tiles.
    resident = runtime.multiprocessors() * (6 if patches.width <= 12 else 3)
    tiles = compiler.blocks(pixels, _THREADS)
    blocks = compiler.blocks(tiles, compiler.blocks(tiles, resident))
    return pixels, blocks, patches.lengths(order), macros


def run(result: Result, geometry: Geometry, x: Value, other: Value) -> Value:
    """y from x and w, or the float32 gradient of w from x and dy."""
    order = reading_order(x)
    pixels, blocks, lengths, macros = _launch(geometry, order, x.dtype)
    if result == "y":
        name, out = "forward", new_image(geometry.y, x.dtype)
    else:
        name, out = "filter_gradient", cupy.empty((blocks, geometry.sizes[1]), FLOAT32)
    arguments = pixels, channels_last(other), out, *lengths
    fusion.Source([x], geometry.x, order, 1).launch(
        "conv_direct.cu", name, (blocks,), (_THREADS,), *arguments, macros=macros
    )
    return out if result == "y" else shaped(sums.sum_axes(out, (0,), FLOAT32), geometry.w)
