"""The shapes of a convolution, which its three passes share on both devices."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from ..layout import Shape
from ..runtime import Array

Result = Literal["x", "w", "y"]
"""A pass, named for the shape that it computes: y from x and w, x from y and w, w from x and y."""

Method = Callable[[Array, Array], Array]
"""One way to run a pass. Operands may be pending or strided; the result is channels-last."""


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
    def is_pointwise(self) -> bool:
        """Whether each pixel of y comes from the same pixel of x alone."""
        ones = {*self.kernel, *self.stride} == {1}
        return ones and not any(self.padding) and self.x[2:] == self.y[2:]

    def with_batch(self, samples: int) -> "Geometry":
        return self._replace(x=(samples, *self.x[1:]), y=(samples, *self.y[1:]))
