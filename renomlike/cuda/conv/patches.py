"""Unfolding an image into its patches (im2col), and folding them back."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ...base import layout
from ...base.dtypes import FLOAT32, promote
from ...base.layout import Order, Shape
from ...base.types import CupyArray
from .. import runtime
from ..lowering import fusion
from ..runtime import compiler
from ..types import Value

_THREADS = 256


class Patches(NamedTuple):
    """A window over images of one shape. A patch becomes the channels of one pixel.

    Attributes:
        places: How many positions the window takes along each axis.
        width: The length of one group's patch, which zeros fill up.
    """

    image: Shape
    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    places: Shape
    groups: int
    width: int

    @property
    def shape(self) -> Shape:
        return (self.image[0], self.groups * self.width, *self.places)

    def lengths(self, order: Order) -> Shape:
        """The ``IMAGE_PARAMETERS`` of an image in this order."""
        return *self.image[2:], *self.places, *layout.dense_strides(self.image, order)

    def unfold(self, image: Value) -> Value:
        """The patches. One pass also casts the image and changes its layout."""
        order = reading_order(image)
        columns, runs, macros = _unfolding(self, order, image.dtype)
        patches = new_image(self.shape, image.dtype)
        arguments = runs, patches, *self.lengths(order)
        fusion.Source([image], self.image, order, columns).launch(
            "unfold.cu", "unfold", _grid(runs), (_THREADS,), *arguments, macros=macros
        )
        return patches

    def fold(self, patches: Value) -> Value:
        """The adjoint of `unfold`."""
        packs, kernel = _folding(self, patches.dtype)
        image = new_image(self.image, patches.dtype)
        lengths = self.lengths(layout.channels_last(image.ndim))
        kernel(_grid(packs), (_THREADS,), (packs, channels_last(patches), image, *lengths))
        return image


def channels_last(value: Value) -> CupyArray:
    """The value as an aligned, channels-last array."""
    return fusion.dense(value, layout.channels_last(value.ndim))


def reading_order(image: Value) -> Order:
    """The order of an image that is about to be read once per tap; a costly one is computed."""
    if fusion.is_waiting(image) and image.reads > 1:
        fusion.force(image)
    return fusion.natural_order(image)


def new_image(shape: Shape, dtype: np.dtype) -> CupyArray:
    return runtime.maker(shape, dtype, layout.channels_last(len(shape)))()


def _grid(threads: int) -> Shape:
    return (compiler.blocks(threads, _THREADS),)


def listed(values: Shape) -> str:
    return ", ".join(map(str, values))


def window_macros(patches: Patches, **more: object) -> str:
    """What ``patches.cuh`` needs."""
    small = max(math.prod(patches.shape), math.prod(patches.image)) < 2**31
    lengths = range(2 * len(patches.kernel))
    steps = range(len(lengths), len(lengths) + len(patches.image))
    return compiler.define(
        IMAGE_PARAMETERS="".join(f", const long long length{n}" for n in range(steps.stop)),
        IMAGE=", ".join(
            [*map("int(length{})".format, lengths), *map("Count(length{})".format, steps)]
        ),
        COUNT="unsigned" if small else "unsigned long long",
        RANK=len(patches.kernel),
        KERNEL=listed(patches.kernel),
        STRIDE=listed(patches.stride),
        PADDING=listed(patches.padding),
        DILATION=listed(patches.dilation),
        TAPS=math.prod(patches.kernel),
        GROUPS=patches.groups,
        CHANNELS=patches.image[1] // patches.groups,
        WIDTH=patches.width,
        **more,
    )


@functools.lru_cache(maxsize=1024)
def _unfolding(patches: Patches, order: Order, dtype: np.dtype) -> tuple[int, int, str]:
    run = math.gcd(patches.width, 16 // dtype.itemsize)
    columns = math.gcd(patches.image[1] // patches.groups, run) if order[-1] == 1 else 1
    macros = window_macros(patches, S=dtype, RUN=run, COLUMNS=columns)
    return columns, math.prod(patches.shape) // run, macros


@functools.lru_cache(maxsize=1024)
def _folding(patches: Patches, dtype: np.dtype) -> tuple[int, Any]:
    lanes = math.gcd(patches.image[1] // patches.groups, patches.width, 16 // dtype.itemsize)
    macros = compiler.define(T=promote(dtype, FLOAT32), V=lanes)
    kernel = compiler.get("fold.cu", "fold", macros + window_macros(patches, S=dtype))
    return math.prod(patches.image) // lanes, kernel
