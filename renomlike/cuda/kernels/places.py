"""The kernels behind unpooling by index, RoI pooling and upsampling."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ... import config
from ...base.dtypes import FLOAT32, FLOAT64, promote
from ...base.layout import Shape
from ...base.types import CupyArray
from .. import runtime
from ..conv.patches import channels_last, new_image
from ..lowering import fusion
from ..lowering.pending import Buffer
from ..runtime import compiler, cupy
from ..types import Value
from . import pooling

_THREADS = 256
_MOST_SHARES = 1024


@functools.cache
def _kernel(name: str, dtype: np.dtype, index_type: np.dtype) -> Callable:
    return compiler.get("places.cu", name, compiler.define(T=dtype, V=1, Id=index_type))


def pick(image: Value, places: CupyArray, shape: Shape) -> Value:
    """The image's values at ``places``, (groups, count, C), as an image of this shape."""
    values = new_image(shape, image.dtype)
    if values.size:
        grid = (compiler.blocks(values.size, _THREADS),)
        _launch("pick", grid, channels_last(image), values, places)
    return values


def place(values: Value, places: CupyArray, shape: Shape) -> Value:
    """The adjoint of `pick`: an image of zeros with the values added."""
    image = new_image(shape, values.dtype)
    image.fill(0)
    if values.size:
        groups, count, channels = places.shape
        shares = 1 if config.deterministic else min(count, _MOST_SHARES)
        grid = (compiler.blocks(groups * channels, _THREADS), shares)
        _launch("place", grid, image, channels_last(values), places)
    return image


def _launch(name: str, grid: Shape, image: Value, values: Value, places: CupyArray) -> None:
    groups, count, channels = places.shape
    sizes = groups, count, image.size // (groups * channels), channels
    arguments = image, values, places, *sizes, runtime.fault_flag()
    _kernel(name, image.dtype, places.dtype)(grid, (_THREADS,), arguments)


def region_maxima(image: Value, regions: Value, bins: Shape, scale: float) -> CupyArray:
    """The places, (1, R * bins, C), of the maxima of the bins of each row of ``regions``."""
    places = cupy.empty((1, regions.shape[0] * math.prod(bins), image.shape[1]), np.int64)
    if places.size:
        image = channels_last(fusion.cast(image, promote(image.dtype, FLOAT32)))
        regions = fusion.dense(fusion.cast(regions, FLOAT64))
        arguments = places.size, *image.shape, *bins, scale, runtime.fault_flag()
        _kernel("region_maxima", image.dtype, places.dtype)(
            (compiler.blocks(places.size, _THREADS),),
            (_THREADS,),
            (image, regions, places, *arguments),
        )
    return places


@functools.cache
def resample_macros(rank: int, dtype: np.dtype, large: bool) -> str:
    fields = ("long long* first", "T* weights", *(f"long long {n}" for n in ("width", "of", "to")))
    parameters = [f"const {field}{axis}" for axis in range(rank) for field in fields]
    return compiler.define(
        RANK=rank,
        S=dtype,
        Offset="size_t" if large else "unsigned",
        BAND_PARAMETERS="".join(f", {parameter}" for parameter in parameters),
        BANDS=", ".join(parameter.split()[-1] for parameter in parameters),
    )


def resample(image: Value, bands: Callable[[np.dtype], list[tuple[CupyArray, CupyArray]]]) -> Value:
    """Along each spatial axis, row j is the sum of ``weights[j]`` times the rows from ``first[j]``.

    ``bands`` gives ``first`` and ``weights`` for each axis, the weights in the type asked for.
    """
    pooling.inline_or_compute(image)
    source, shape = pooling.read(image), image.shape
    arguments: list[Any] = []
    for (first, weights), length in zip(bands(source.code.compute), shape[2:], strict=True):
        arguments += first, weights, weights.shape[1], length, len(first)
    y = Buffer(pooling.image_form((*shape[:2], *arguments[4::5]), image.dtype))
    packs = y.size // source.code.lanes
    grid = (compiler.blocks(packs, _THREADS),)
    macros = resample_macros(len(shape) - 2, y.dtype, packs >= 2**31)
    arguments[:0] = y.memory, packs, shape[1]
    source.launch("resample.cu", "resample", grid, (_THREADS,), *arguments, macros=macros)
    return y
