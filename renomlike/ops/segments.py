"""Reductions over segments: the rows of an array that share an id."""

import math
import operator
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..base.layout import Shape
from ..base.types import Array, Thunks
from ..core import Node, constant, dispatch
from ..core.interception import interceptable
from ..cuda import GPUValue, arrays, runtime
from ..cuda.lowering import assembly, fusion
from .array.gather import Gather, Scatter, checked_ids
from .array.shape import Composed
from .ids import as_ids
from .math.arithmetic import Divide, Multiply
from .math.elementwise import Choice
from .math.masks import truth
from .math.reduce import widened
from .math.rounding import Steps
from .operands import operand


class _Segments:
    """Which segment each row of an array belongs to, checked once and on the active device."""

    def __init__(self, name: str, data: ArrayLike, ids: ArrayLike, count: int | None) -> None:
        rows = operand(data)
        self.data = rows if isinstance(rows, Node) else constant(rows)
        if np.ndim(ids) != 1 or np.shape(ids) != rows.shape[:1]:
            raise ValueError(
                f"{name}: data is {rows.shape} but segment_ids is {np.shape(ids)}; give a vector "
                "with one id for each row"
            )
        if count is None:
            if isinstance(ids, Node | GPUValue):
                runtime.refuse_in_capture(f"calls {name} without num_segments")
            count = int(np.max(np.asarray(dispatch.to_value(ids)), initial=0)) + bool(len(rows))
        n = operator.index(count)
        if n < 0:
            raise ValueError(f"{name}: num_segments is {n}; give a number from 0")
        if not (runtime.active and isinstance(ids, GPUValue)):
            ids = as_ids(name, ids, n)
        if runtime.active:
            ids = checked_ids(name, ids, n, wraps=False)
        self.ids, self.shape = ids.reshape((1, -1, 1)), (n, *rows.shape[1:])

    def options(self, shape: Shape) -> dict[str, Any]:
        return {"ids": self.ids, "view": (1, self.shape[0], math.prod(shape[1:])), "shape": shape}

    def sums(self, rows: Array) -> Array:
        return Scatter.apply(rows, **self.options((self.shape[0], *rows.shape[1:])))

    def spread(self, totals: Array) -> Array:
        """For each row, the value of its segment."""
        return Gather.apply(totals, **self.options(self.data.shape))

    def maxima(self, rows: Array) -> Array:
        return ScatterMax.apply(rows, **self.options(self.shape))


def _are_equal(a: Array, b: Array) -> Array:
    return np.where(a == b, np.ones_like(a), 0)


class ScatterMax(Composed):
    """`Scatter` with the largest in place of the sum. Equal ones share the gradient."""

    @staticmethod
    def forward(xp: ModuleType, x: Array, ids: Array, view: Shape, shape: Shape) -> Array:
        places = (arrays.to_device(ids, False) * view[2] + np.arange(view[2])).ravel()
        y = np.full(math.prod(shape), -math.inf, x.dtype)
        with np.errstate(invalid="ignore"):
            np.maximum.at(y, places, x.ravel())
        return y.reshape(shape)

    @classmethod
    def _oper_gpu(cls, x: Array, ids: Array, view: Shape, shape: Shape) -> Array:
        return assembly.scatter_maxima(fusion.force(x), arrays.to_device(ids, True), view, shape)

    @staticmethod
    def gradients(
        xp: ModuleType, dy: Array, y: Array, x: Array, ids: Array, view: Shape, shape: Shape
    ) -> Thunks:
        def spread(totals: Array) -> Array:
            return Gather.on(totals, ids=ids, view=view, shape=x.shape)

        best = Steps.on(x, spread(y), rule=_are_equal)
        ties = Scatter.on(best, ids=ids, view=view, shape=shape)
        shares = Divide.on(dy, Choice.on(ties, 1.0, rule=np.maximum))
        return (lambda: Multiply.on(best, spread(shares)),)


@interceptable
def segment_sum(data: ArrayLike, segment_ids: ArrayLike, num_segments: int | None = None) -> Array:
    """For each id, the sum of the rows that have it; 0 if none has.

    Args:
        data: (N, ...).
        segment_ids: N whole numbers in ``range(num_segments)``, in any order, on either device.
        num_segments: The length of the result; by default the largest id and 1. A captured step
            must give it.

    Example:
        >>> rm.segment_sum(np.array([1, 2, 4]), [2, 0, 2]).as_ndarray()
        array([2., 0., 5.], dtype=float32)
    """
    segments = _Segments("segment_sum", data, segment_ids, num_segments)
    return segments.sums(segments.data)


@interceptable
def segment_mean(data: ArrayLike, segment_ids: ArrayLike, num_segments: int | None = None) -> Array:
    """For each id, the mean of the rows that have it; 0 if none has. See `segment_sum`.

    Example:
        >>> rm.segment_mean(np.array([1, 2, 4]), [2, 0, 2]).as_ndarray()
        array([2. , 0. , 2.5], dtype=float32)
    """
    segments = _Segments("segment_mean", data, segment_ids, num_segments)
    rows = widened(segments.data)
    ones = np.broadcast_to(constant(1), (len(rows),) + (1,) * (rows.ndim - 1))
    counts = np.maximum(segments.sums(ones), 1)
    return segments.sums(rows) / counts.astype(rows.real.dtype)


@interceptable
def segment_max(data: ArrayLike, segment_ids: ArrayLike, num_segments: int | None = None) -> Array:
    """For each id, the maximum of the rows that have it; ``-inf`` if none has. See `segment_sum`.

    Example:
        >>> rm.segment_max(np.array([1, 2, 4]), [2, 0, 2]).as_ndarray()
        array([  2., -inf,   4.], dtype=float32)
    """
    segments = _Segments("segment_max", data, segment_ids, num_segments)
    return segments.maxima(segments.data)


@interceptable
def segment_softmax(
    data: ArrayLike, segment_ids: ArrayLike, num_segments: int | None = None
) -> Array:
    """The softmax among the rows that share an id, in the shape of the data. See `segment_sum`.

    A segment that is all ``-inf`` gets zeros.

    Example:
        >>> rm.segment_softmax(np.array([3, 7, 3]), [2, 0, 2]).as_ndarray()
        array([0.5, 1. , 0.5], dtype=float32)
    """
    segments = _Segments("segment_softmax", data, segment_ids, num_segments)
    largest = constant(segments.maxima(constant(segments.data)))
    masked = truth(np.equal, largest, -math.inf)
    with np.errstate(invalid="ignore"):
        below = segments.data - segments.spread(np.where(masked, 0, largest))
    terms = np.exp(np.where(truth(np.equal, segments.data, math.inf), 0, below))
    return terms / segments.spread(np.where(masked, 1, segments.sums(terms)))
