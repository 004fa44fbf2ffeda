"""The shapes of a convolution and of a batch norm, which both devices share."""

import functools
import math
from typing import Literal, NamedTuple

from . import layout
from .layout import Order, Shape

Result = Literal["x", "w", "y"]
"""A pass, named for the shape that it computes: y from x and w, x from y and w, w from x and y."""


class Geometry(NamedTuple):
    """A cross-correlation of x (N, C, ...) with w (O, C / groups, ...) that gives y (N, O, ...).

    ``padding`` comes before each axis. After it come as many zeros as y needs.
    """

    x: Shape
    w: Shape
    y: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int = 1

    @property
    def rank(self) -> int:
        return len(self.stride)

    @property
    def kernel(self) -> Shape:
        return self.w[2:]

    @property
    def reach(self) -> Shape:
        """How much of each padded axis the window passes over."""
        axes = zip(self.y[2:], self.stride, self.kernel, self.dilation, strict=True)
        return tuple((n - 1) * s + (k - 1) * d + 1 for n, s, k, d in axes)

    @property
    def sizes(self) -> Shape:
        """The numbers of elements in x, w and y."""
        return math.prod(self.x), math.prod(self.w), math.prod(self.y)

    @property
    def sparseness(self) -> float:
        """The pixels of x for each stride that the window takes: large if it spans an axis."""
        return math.prod(self.x[2:]) / max(math.prod((*self.y[2:], *self.stride)), 1)

    @property
    def is_pointwise(self) -> bool:
        """Whether each pixel of y comes from the same pixel of x alone."""
        ones = {*self.kernel, *self.stride} == {1}
        return ones and not any(self.padding) and self.x[2:] == self.y[2:]

    def with_batch(self, samples: int) -> "Geometry":
        return self._replace(x=(samples, *self.x[1:]), y=(samples, *self.y[1:]))


class Matrix(NamedTuple):
    """How to see x so that each statistic has a column.

    Attributes:
        axes: The axes that the statistics are taken over.
        order: The memory order in which x is row-major as that matrix.
    """

    axes: Shape
    order: Order
    rows: int
    columns: int


@functools.lru_cache(maxsize=4096)
def matrix(x: Shape, w: Shape) -> Matrix:
    """The matrix for these shapes. w has one value per channel, or one per element of a sample."""
    ndim = len(x)
    if ndim > 1 and w == (1, *x[1:]):
        return Matrix((0,), layout.row_major(ndim), x[0], math.prod(w))
    if ndim > 2 and w == (1, x[1], *[1] * (ndim - 2)):
        rows = x[0] * math.prod(x[2:])
        return Matrix((0, *range(2, ndim)), layout.channels_last(ndim), rows, x[1])
    raise ValueError(
        f"batch norm: x is {x} but w is {w}; for x (N, C, ...) give w (1, C, 1, ...), or the shape "
        "of one sample after a leading 1"
    )
