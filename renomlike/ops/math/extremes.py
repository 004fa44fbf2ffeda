"""The largest and smallest elements, and sorting."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import ArrayLike

from ...base.layout import Shape
from ...base.types import Array, Axes, Thunks
from ...core import Node, Op
from ...core.dispatch import implements
from ...core.grads import Grads
from ...cpu import axis as host
from ...cpu import fused
from ...cuda import runtime
from ...cuda.kernels import axis as device
from ...cuda.kernels import sorting
from ...cuda.lowering import assembly, fusion
from ..array.gather import Scatter
from ..array.shape import reshape, transpose
from ..operands import around, axes_of, is_complex, raw, shape_of
from .masks import Mask, truth
from .reduce import reduced_shape


class Extreme(Op):
    """The largest (``sign`` 1) or smallest (-1) element over neighbouring axes."""

    reads, dtypes, _lazy = ("x",), "any", True

    @staticmethod
    def forward(xp: ModuleType, x: Array, axes: Shape, shape: Shape, sign: float) -> Array:
        if x.size < fused.SMALL or x.dtype.char not in "fd":
            return (np.maximum if sign > 0 else np.minimum).reduce(x, axes).reshape(shape)
        signed = fused.itself if sign > 0 else np.negative
        return signed(fused.peak(signed, x, axes=axes)).reshape(shape)

    @staticmethod
    def gradients(
        xp: ModuleType, dy: Array, y: Array, x: Array, axes: Shape, shape: Shape, sign: float
    ) -> Thunks:
        values, view = raw(x), around(x.shape, axes[0], axes[-1] + 1)
        if runtime.on_device(values):
            ids = device.extreme_ids(values, view, sign)
        else:
            ids = host.extreme_ids(values, view, sign)
        return (lambda: Scatter.on(dy, ids=ids, view=view, shape=x.shape),)

    @classmethod
    def _oper_gpu(cls, x: Array, axes: Shape, shape: Shape, sign: float) -> Array:
        return fusion.reduce("max" if sign > 0 else "min", x, axes, x.dtype, shape=shape)

    def _backward_gpu(self, context: Grads, dy: Array, **kwargs: object) -> None:
        x, options = self._saved()[1], self._record.options
        ids = fusion.position_of_extreme(x, options["axes"], options["sign"])
        dx = assembly.spread(fusion.reshape(dy, ids.shape), ids, options["axes"], x.shape)
        self._send(context, [dx])


class Sort(Op):
    """Equal elements keep their order, which decides whose gradient is whose."""

    reads, dtypes, _lazy = ("x",), "any", True

    @staticmethod
    def forward(xp: ModuleType, x: Array, axis: int) -> Array:
        return host.sort(x, axis)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array, axis: int) -> Thunks:
        values, view = raw(x), around(x.shape, axis, axis + 1)
        if runtime.on_device(values):
            ids = sorting.sorting_ids(values, view)
        else:
            ids = host.sorting_ids(values, view)
        return (lambda: Scatter.on(dy, ids=ids, view=view, shape=x.shape),)

    @classmethod
    def _oper_gpu(cls, x: Array, axis: int) -> tuple[Any, Array]:
        return sorting.sorted_with_ids(x, around(x.shape, axis, axis + 1))

    def _backward_gpu(self, context: Grads, dy: Array, **kwargs: object) -> None:
        self._send(context, [sorting.unsorted(dy, self._record.extra)])


def to_last_axis(x: ArrayLike, axes: Shape) -> Node:
    """These axes merged into one, which comes last."""
    shape = shape_of(x)
    if axes == (len(shape) - 1,) and isinstance(x, Node):
        return x
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    merged = (*(shape[axis] for axis in kept), math.prod(shape[axis] for axis in axes))
    return reshape(transpose(x, (*kept, *axes)), merged)


def _filled_axes(name: str, x: ArrayLike, axis: Axes) -> Shape:
    axes, shape = axes_of(name, x, axis), shape_of(x)
    if any(shape[a] == 0 for a in axes):
        raise ValueError(
            f"{name}: x is {shape}, with no element along axis {axis}; check its shape"
        )
    return axes


def _extreme(name: str, x: ArrayLike, axis: Axes, keepdims: bool, sign: float) -> Node:
    axes = _filled_axes(name, x, axis)
    shape = reduced_shape(shape_of(x), axes, keepdims)
    if is_complex(x):
        return reshape(sort(to_last_axis(x, axes))[..., -1 if sign > 0 else 0], shape)
    if not axes or axes[-1] - axes[0] >= len(axes):
        x = to_last_axis(x, axes)
        axes = (x.ndim - 1,)
    return Extreme.apply(x, axes=axes, shape=shape, sign=sign)


def amax(arg: ArrayLike, axis: Axes = None, keepdims: bool = False) -> Node:
    """The largest element over an axis, a tuple of axes, or all. The first one gets the gradient.

    Example:
        >>> rm.amax(np.array([[1, 7], [5, 3]]), axis=1)
        Extreme([7., 5.], dtype=float32)
    """
    return _extreme("max", arg, axis, keepdims, 1.0)


def amin(arg: ArrayLike, axis: Axes = None, keepdims: bool = False) -> Node:
    """The smallest element over an axis, a tuple of axes, or all. The first one gets the gradient.

    Example:
        >>> float(rm.amin(np.array([[1, 7], [5, 3]])))
        1.0
    """
    return _extreme("min", arg, axis, keepdims, -1.0)


def _enter_extreme(
    ours: Callable, pairwise: Callable, worst: float, skipping_nan: Callable, *plain: Any
) -> None:
    @implements(*plain)
    def extreme(
        a: Any,
        axis: Axes = None,
        *,
        keepdims: bool = False,
        initial: Any = None,
        where: ArrayLike = True,
    ) -> Array:
        if initial is None:  # NumPy refuses a mask without it.
            return ours(a, axis, keepdims) if where is True else NotImplemented
        a = a if where is True else np.where(where, a, worst)
        if a.size == 0:
            return np.sum(a, axis, keepdims=keepdims, initial=initial)
        return pairwise(ours(a, axis, keepdims), initial)

    @implements(skipping_nan)
    def of_numbers(
        a: ArrayLike, axis: Axes = None, *, keepdims: bool = False, **limits: Any
    ) -> Array:
        missing = truth(np.isnan, a)
        best = plain[0](np.where(missing, worst, a), axis, keepdims=keepdims, **limits)
        if limits.get("initial") is not None:
            return best
        every: Callable = amin if isinstance(missing, Mask) else np.min
        return np.where(every(missing, axis, keepdims=keepdims), math.nan, best)


_enter_extreme(amax, np.maximum, -math.inf, np.nanmax, np.max, np.amax)
_enter_extreme(amin, np.minimum, math.inf, np.nanmin, np.min, np.amin)


@implements(np.ptp)
def ptp(a: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return amax(a, axis, keepdims) - amin(a, axis, keepdims)


@implements(np.sort)
def sort(
    a: Any, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None
) -> Array:
    a = np.ravel(a) if axis is None else a
    if is_complex(a):  # By the real parts, and then by the imaginary ones.
        return np.take_along_axis(a, np.argsort(a, axis or 0), axis or 0)
    return Sort.apply(a, axis=normalize_axis_index(axis or 0, a.ndim, "sort"))
