"""Convolutions as matrix products, or as other convolutions that suit tensor cores better."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from ... import config
from ...base import layout
from ...base.dtypes import FLOAT32, promote
from ...base.geometry import Geometry, Result
from ...base.layout import Shape
from ...base.types import CupyArray
from .. import products
from ..lowering import fusion
from ..runtime import compiler
from ..types import Method, Value
from .patches import Patches, channels_last, new_image

FEW_CHANNELS = 4
_SHORT_PATCH = 64
_MOST_PATCH_BYTES = 256 << 20
_LAUNCHES, _PATCH_BYTE, _PRODUCT = 1e-4, 1.5e-12, 2e-14  # Seconds.

Cut = Literal["keep", "stride", "kernel"]
"""How much of an axis moves into the channels: nothing, one stride, or the whole kernel."""


def _matrix(value: Value, groups: int) -> CupyArray:
    """An image as one row per pixel; with groups, a stack of such matrices."""
    memory = channels_last(value).transpose(layout.channels_last(value.ndim))
    if groups == 1:
        return memory.reshape(-1, value.shape[1])
    return memory.reshape(-1, groups, value.shape[1] // groups).swapaxes(0, 1)


def shaped(memory: CupyArray, shape: Shape) -> CupyArray:
    order = layout.channels_last(len(shape))
    return memory.reshape([shape[axis] for axis in order]).transpose(layout.inverse(order))


def product(result: Result, geometry: Geometry, a: Value, b: Value) -> Value:
    """A pass of a pointwise convolution, on cuBLAS. The gradient of w has at least 32 bits."""
    groups, rows = geometry.groups, _matrix(a, geometry.groups)
    if result == "w":
        exact = promote(a.dtype, FLOAT32)
        dw = products.matmul(_matrix(b, groups), rows, None, exact, "a.T @ b")
        return shaped(fusion.dense(dw), geometry.w)
    w = _matrix(b, 1)
    w = w if groups == 1 else w.reshape(groups, -1, w.shape[1])
    rows = fusion.force(products.matmul(rows, w, product="a @ b.T" if result == "y" else "a @ b"))
    rows = fusion.dense(rows if groups == 1 else rows.swapaxes(0, 1))
    return shaped(rows, getattr(geometry, result))


class Recast(NamedTuple):
    """A convolution as an ``inner`` one, between the patches of x and those of w."""

    x: Patches
    w: Patches
    inner: Geometry

    def run(self, result: Result, method: Method, a: Value, b: Value) -> Value:
        """A pass, given a method for the same pass of the inner convolution."""
        if result == "y":
            return method(self.x.unfold(a), self._unfold_weight(b))
        if result == "x":
            return self.x.fold(method(a, self._unfold_weight(b)))
        dw = method(self.x.unfold(a), b)
        return shaped(_matrix(dw, 1), self.w.image) if self._same_memory else self.w.fold(dw)

    @property
    def _same_memory(self) -> bool:
        return self.w.kernel == self.w.image[2:] and self.w.width == math.prod(self.w.image[1:])

    def _unfold_weight(self, w: Value) -> Value:
        return shaped(_matrix(w, 1), self.inner.w) if self._same_memory else self.w.unfold(w)


def recast(geometry: Geometry, cuts: Sequence[Cut], multiple: int = 1) -> Recast:
    """Move part of each axis into the channels, whose number is rounded up to a multiple."""
    (_, _, *size), (_, channels, *kernel), y = geometry.x, geometry.w, geometry.y
    window, groups = (geometry.stride, geometry.padding, geometry.dilation), geometry.groups
    axes = []
    for cut, n, k, m, s, p, d in zip(cuts, size, kernel, y[2:], *window, strict=True):
        # A patch's kernel, stride, padding, dilation and places; then the inner window.
        if cut == "keep":
            axes.append((1, 1, 0, 1, n, k, s, p, d))
        elif cut == "stride":
            taps = compiler.blocks(k, s)
            axes.append((s, s, p, 1, m + taps - 1, taps, 1, 0, 1))
        else:
            axes.append((k, s, p, d, m, 1, 1, 0, 1))
    block, step, before, gaps, places, inner_kernel, stride, padding, dilation = zip(
        *axes, strict=True
    )
    width = compiler.blocks(channels * math.prod(block), multiple) * multiple
    zeros, ones = (0,) * len(axes), (1,) * len(axes)
    x = Patches(geometry.x, block, step, before, gaps, places, groups, width)
    w = Patches(geometry.w, block, block, zeros, ones, inner_kernel, 1, width)
    return Recast(x, w, Geometry(x.shape, w.shape, y, stride, padding, dilation, groups))


def promising(geometry: Geometry, dtype: np.dtype) -> Iterator[Recast]:
    """The recasts that are worth timing. Tensor cores want many channels and no stride."""
    rank, patch = geometry.rank, math.prod(geometry.w[1:])
    whole: list[Cut] = ["kernel"] * rank
    if geometry.groups > 1 or geometry.is_pointwise:
        return
    if geometry.x[1] > FEW_CHANNELS:
        if max(geometry.kernel) == 1:
            yield recast(geometry, whole)
    elif patch <= _SHORT_PATCH:
        yield recast(geometry, whole, 16)
    else:
        axes = zip(geometry.stride, geometry.dilation, strict=True)
        cuts: list[Cut] = ["stride" if s > 1 and d == 1 else "keep" for s, d in axes]
        yield recast(geometry, cuts, 16 if "stride" in cuts else 16 // dtype.itemsize)
        yield recast(geometry, [*cuts[:-1], "kernel"], 16)


@functools.lru_cache(maxsize=1024)
def by_products(result: Result, geometry: Geometry) -> Method:
    """Any pass, as im2col and a matrix product."""
    if geometry.is_pointwise:
        return functools.partial(product, result, geometry)
    unfolded = recast(geometry, ["kernel"] * geometry.rank)
    return functools.partial(unfolded.run, result, by_products(result, unfolded.inner))


def without_cudnn(result: Result, geometry: Geometry, a: Value, b: Value) -> Value:
    """A pass of any size and rank. It unfolds only as many samples at once as fit the workspace."""
    shape, samples = getattr(geometry, result), geometry.x[0]
    if 0 in geometry.sizes:
        return channels_last(fusion.full(shape, 0, a.dtype))
    each = geometry.x[1] * math.prod(geometry.kernel + geometry.y[2:]) * a.dtype.itemsize
    step = max(min(config.workspace_limit, _MOST_PATCH_BYTES) // each, 1)
    if step >= samples:
        return by_products(result, geometry)(a, b)

    first, second = channels_last(a), channels_last(b)
    total: CupyArray = None if result == "w" else new_image(shape, a.dtype)
    for start in range(0, samples, step):
        part = slice(start, min(start + step, samples))
        method = by_products(result, geometry.with_batch(part.stop - start))
        if result == "w":
            dw = method(first[part], second[part])
            total = dw if total is None else channels_last(_sum(total, dw))
        else:
            fusion.write(total[part], method(first[part], second))
    return total


def seconds_by_patches(geometry: Geometry, dtype: np.dtype) -> float:
    """About how long `without_cudnn` takes on a quick card."""
    elements = math.prod((*geometry.x[:2], *geometry.kernel, *geometry.y[2:]))
    products = elements * geometry.w[0] / geometry.groups
    return _LAUNCHES + elements * dtype.itemsize * _PATCH_BYTE + products * _PRODUCT


def both_gradients(
    result: Result, geometry: Geometry, dy: Value, w: Value, x: Value
) -> tuple[Value, Value]:
    """`without_cudnn` for dx and dw. ``result`` is the pass that gives dx."""
    dy = channels_last(dy)
    images = (x, dy) if result == "x" else (dy, x)
    return without_cudnn(result, geometry, dy, w), without_cudnn("w", geometry, *images)


def _sum(a: Value, b: Value) -> Value:
    return fusion.defer(np.add, (a, b), a.shape, a.dtype)
