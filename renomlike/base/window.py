"""The sliding window that convolution, its transpose and pooling share."""

import functools
import itertools
import math
from collections.abc import Iterator
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from .layout import Shape
from .types import Sizes


def per_axis(name: str, what: str, value: Any, rank: int, least: int = 1) -> Shape:
    """An int or a sequence, as one whole number per spatial axis."""
    values = tuple(value) if hasattr(value, "__len__") else (value,) * rank
    if len(values) != rank or not all(isinstance(n, Integral) and int(n) >= least for n in values):
        raise ValueError(
            f"{name}: {what} is {value!r}; give a whole number from {least}, or one for each of "
            f"the {rank} spatial axes"
        )
    return tuple(map(int, values))


class Window(NamedTuple):
    """Kernel size, stride, padding and dilation, each with one entry per spatial axis.

    Attributes:
        cover_all: Round the output size up, so that no input is left out. A last window that
            would start beyond the input is dropped.
    """

    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    cover_all: bool = False

    @classmethod
    def of(
        cls,
        name: str,
        rank: int,
        kernel: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        cover_all: bool = False,
    ) -> "Window":
        """A checked window from ints or sequences; ``name`` is the op to blame."""
        sizes = [
            tuple(n) if hasattr(n, "__len__") else n for n in (kernel, stride, padding, dilation)
        ]
        return _checked(name, rank, *sizes, bool(cover_all))

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def span(self) -> Shape:
        """How far the dilated kernel reaches."""
        return tuple(d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    def output_size(self, name: str, size: Shape) -> Shape:
        """The number of positions along each axis of an image of this size."""
        return _output_size(self, name, size)

    def input_size(self, output_size: Shape) -> Shape:
        """The smallest image that has this many positions, when rounding down."""
        axes = zip(output_size, self.stride, self.span, self.padding, strict=True)
        return tuple(s * (n - 1) + span - 2 * p for n, s, span, p in axes)

    def end_padding(self, size: Shape, output_size: Shape) -> Shape:
        """The padding after each axis; more than ``padding`` only with ``cover_all``."""
        axes = zip(self.input_size(output_size), size, self.padding, strict=True)
        return tuple(p + max(needed - n, 0) for needed, n, p in axes)

    def taps(self, output_size: Shape) -> Iterator[tuple[Shape, tuple[slice, ...]]]:
        """Each kernel offset, row-major, with the slices of the padded image that it meets."""
        for offset in itertools.product(*map(range, self.kernel)):
            axes = zip(offset, self.dilation, self.stride, output_size, strict=True)
            yield offset, tuple(slice(j * d, j * d + s * (n - 1) + 1, s) for j, d, s, n in axes)


@functools.lru_cache(maxsize=1024, typed=True)
def _checked(
    name: str,
    rank: int,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    cover_all: bool,
) -> Window:
    return Window(
        per_axis(name, "the kernel size", kernel, rank),
        per_axis(name, "stride", stride, rank),
        per_axis(name, "padding", padding, rank, least=0),
        per_axis(name, "dilation", dilation, rank),
        cover_all,
    )


@functools.lru_cache(maxsize=4096)
def _output_size(window: Window, name: str, size: Shape) -> Shape:
    counts = []
    for n, span, s, p in zip(size, window.span, window.stride, window.padding, strict=True):
        count = (n + 2 * p - span + (s - 1 if window.cover_all else 0)) // s + 1
        if window.cover_all and (count - 1) * s >= n + p:
            count = max(count - 1, (n + 2 * p - span) // s + 1)
        counts.append(count)
    if min(counts) < 1:
        raise ValueError(
            f"{name}: a window that spans {window.span} does not fit an image of {size} with "
            f"padding {window.padding}; use a smaller kernel, more padding or a larger image"
        )
    return tuple(counts)


def tap_type(kernel: Shape) -> np.dtype:
    """The type that holds a position in a window."""
    return np.dtype(np.uint8 if math.prod(kernel) <= 256 else np.int32)
