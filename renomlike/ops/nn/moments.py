"""The formulas that layer, group and batch norm share, on host arrays or on Nodes."""

import numpy as np

from ...base.layout import Shape
from ...base.types import Array, Thunks
from ...cpu import fused
from ...cuda import arrays
from ..math.reduce import summed


def average(x: Array, axes: Shape) -> Array:
    """The mean, keeping the axes. That of nothing is 0, so that empty batches give no NaN."""
    return summed(fused.itself, x, axes=axes, factor=1 / max(fused.count(x.shape, axes), 1))


def affine(x: Array, w: Array | None, b: Array | None) -> Array:
    """``x * w + b``, where w and b may be None."""
    x = x if w is None else x * w
    return x if b is None else x + b


def _centred(x: Array, mean: Array | None) -> Array:
    return x if mean is None else x - mean


def _squared(x: Array, mean: Array | None) -> Array:
    return np.square(_centred(x, mean))


def normalized(
    x: Array, mean: Array | None, inverse: Array, w: Array | None, b: Array | None
) -> Array:
    return affine(_centred(x, mean) * inverse, w, b)


def _projections(
    dy: Array, x: Array, mean: Array | None, inverse: Array | None, w: Array | None
) -> tuple[Array, Array]:
    g = affine(dy, w, None)
    return g, g * affine(_centred(x, mean), inverse, None)


def _input_gradient(
    dy: Array,
    x: Array,
    mean: Array | None,
    inverse: Array,
    w: Array | None,
    offset: Array | None,
    slope: Array,
) -> Array:
    return (_centred(affine(dy, w, None), offset) - _centred(x, mean) * slope) * inverse


class Moments:
    """The mean and the variance of x over some axes, and over each of ``groups`` runs of axis 1.

    Attributes:
        count: How many elements the axes hold.
        mean: None without ``centre``, and then the variance is the mean square.
        variance: The biased one.
    """

    def __init__(
        self, x: Array, axes: Shape, epsilon: float, centre: bool = True, groups: int | None = None
    ) -> None:
        self._axes, self._groups, self.count = axes, groups, max(fused.count(x.shape, axes), 1)
        self.mean = self._pooled(average(x, axes)) if centre else None
        self.variance = self._pooled(
            summed(_squared, x, self.mean, axes=axes, factor=1 / self.count)
        )
        self._inverse = 1 / np.sqrt(self.variance + epsilon)

    def _pooled(self, means: Array) -> Array:
        """Each channel's mean replaced by its group's. Going by channel leaves x as it lies."""
        if self._groups is None:
            return means
        grouped = len(means), self._groups, means.shape[1] // self._groups
        return average(means.reshape(grouped), (2,)).repeat(grouped[2], 2).reshape(means.shape)

    def normalized(self, x: Array, w: Array | None, b: Array | None) -> Array:
        """``w * (x - mean) / sqrt(variance + epsilon) + b``."""
        if w is not None and self._is_shared(w, x):
            return fused.evaluate(normalized, x, self.mean, self._inverse * w, None, b)
        return fused.evaluate(normalized, x, self.mean, self._inverse, w, b)

    def _is_shared(self, w: Array, x: Array) -> bool:
        """Whether w is the same for all the terms of a mean."""
        repeated = arrays.broadcast_axes(w.shape, x.shape) or ()
        return all(axis in repeated or x.shape[axis] == 1 for axis in self._axes)

    def gradients(self, dy: Array, x: Array, w: Array | None) -> Thunks:
        """Those of `normalized` for x, w and b."""
        given, share = (dy, x, self.mean, self._inverse), 1 / self.count

        def along_axes(w: Array | None) -> tuple[Array, Array]:
            plain, weighted = summed(_projections, dy, x, self.mean, None, w, axes=self._axes)
            return plain, weighted * self._inverse

        if w is None:
            db, dw, sums = dy, dy, along_axes(None)
        elif self._is_shared(w, x):
            db, dw = along_axes(None)
            sums = db * w, dw * w  # So one pass serves the three.
        else:
            repeated = arrays.broadcast_axes(w.shape, x.shape) or ()
            db, dw = summed(_projections, *given, None, axes=repeated)
            sums = along_axes(w)

        def dx() -> Array:
            offset = None if self.mean is None else self._pooled(sums[0] * share)
            slope = self._pooled(sums[1] * share) * self._inverse
            return fused.evaluate(_input_gradient, *given, w, offset, slope)

        return dx, (lambda: dw), (lambda: db)
