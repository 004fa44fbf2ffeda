"""Reductions over axes."""

import functools
import math
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...base.dtypes import FLOAT32, promote
from ...base.layout import Shape, row_major
from ...base.types import Array, Axes, Thunks
from ...core import Node, Op
from ...core.dispatch import implements
from ...core.grads import Grads
from ...cpu import fused
from ...cuda.lowering import fusion
from ...expr import graph
from ..operands import axes_of, operand, shape_of

_SMALL = 16384  # Elements, which take less time to write than np.broadcast_to takes to view.


@functools.lru_cache(maxsize=4096)
def reduced_shape(shape: Shape, axes: Shape, keepdims: bool = True) -> Shape:
    return tuple(1 if a in axes else n for a, n in enumerate(shape) if keepdims or a not in axes)


class Sum(Op):
    """``factor`` times the sum, which makes it the mean as well."""

    reads, dtypes, _lazy = (), "any", True
    allows_complex = True

    @staticmethod
    def forward(
        xp: ModuleType, x: Array, axes: Shape, keepdims: bool, factor: float = 1.0
    ) -> Array:
        total = fused.total(fused.itself, x, axes=axes, factor=factor)
        return total if keepdims else total.squeeze(axes)

    @staticmethod
    def gradients(
        xp: ModuleType,
        dy: Array,
        y: Array,
        x: Array,
        axes: Shape,
        keepdims: bool,
        factor: float = 1.0,
    ) -> Thunks:
        share = dy if factor == 1 else dy * factor
        if dy.ndim and not keepdims:
            share = share.reshape(reduced_shape(x.shape, axes))
        return (lambda: xp.broadcast_to(share, x.shape),)

    @classmethod
    def _oper_gpu(cls, x: Array, axes: Shape, keepdims: bool, factor: float = 1.0) -> Array:
        dtype = promote(x.dtype, FLOAT32)
        return fusion.reduce("sum", x, axes, dtype, factor, reduced_shape(x.shape, axes, keepdims))

    def _backward_cpu(self, context: Grads, dy: Array, **kwargs: object) -> None:
        x, options = self._record.inputs[0], self._record.options
        if x.size > _SMALL:
            return super()._backward_cpu(context, dy, **kwargs)
        dx, factor = np.empty(x.shape, dy.dtype), options.get("factor", 1.0)
        share = dy.reshape(reduced_shape(x.shape, options["axes"])) if dy.ndim else dy
        dx[...] = share if factor == 1 else share * factor
        return self._send(context, [dx])

    def _backward_gpu(self, context: Grads, dy: Array, **kwargs: object) -> None:
        x, options = self._record.inputs[0], self._record.options
        share = fusion.reshape(dy, reduced_shape(x.shape, options["axes"]))
        if (factor := options.get("factor", 1.0)) != 1:
            share = fusion.defer(np.multiply, (share, factor), share.shape, share.dtype)
        share = fusion.cast(share, x.dtype)
        self._send(context, [fusion.move(share, graph.repeated(share.shape, x.shape))])


def summed(formula: fused.Formula, *operands: Any, axes: Shape, factor: float = 1.0) -> Any:
    """`fused.total` for a formula that is given host arrays or Nodes."""
    if not isinstance(operands[0], Node):
        return fused.total(formula, *operands, axes=axes, factor=factor)
    total = functools.partial(Sum.apply, axes=axes, keepdims=True, factor=factor)
    values = formula(*operands)
    return tuple(map(total, values)) if type(values) is tuple else total(values)


def widened(x: Array) -> Array:
    """x in at least 32 bits, before it is squared or multiplied on the way to a sum."""
    return x.astype(FLOAT32) if x.dtype.itemsize == 2 else x


def sum(arg: ArrayLike, axis: Axes = None, keepdims: bool = False) -> Node:
    """The sum over an axis or a tuple of axes; by default over all.

    Example:
        >>> float(rm.sum(np.ones((2, 3))))
        6.0
    """
    return Sum.apply(arg, axes=axes_of("sum", arg, axis), keepdims=keepdims)


def mean(arg: ArrayLike, axis: Axes = None, keepdims: bool = False) -> Node:
    """The mean over an axis or a tuple of axes; by default over all.

    Example:
        >>> rm.mean(np.array([[1, 3], [5, 7]]), axis=1)
        Sum([2., 6.], dtype=float32)
    """
    axes, shape = axes_of("mean", arg, axis), shape_of(arg)
    count = math.prod(shape[a] for a in axes)
    return Sum.apply(arg, axes=axes, keepdims=keepdims, factor=1 / count if count else math.nan)


@implements(np.sum)
def _sum(
    a: ArrayLike,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = True,
) -> Node:
    if axis is None and initial is None and where is True and isinstance(a, Node):
        return Sum.apply(a, axes=row_major(a.ndim), keepdims=keepdims)
    total = sum(a if where is True else np.where(operand(where), operand(a), 0), axis, keepdims)
    return total if initial is None else total + initial


@implements(np.mean)
def _mean(a: Array, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike = True) -> Node:
    if where is True:
        return mean(a, axis, keepdims)
    count = np.sum(np.broadcast_to(operand(where), a.shape), axis, keepdims=keepdims)
    return _sum(a, axis, keepdims=keepdims, where=where) / count
