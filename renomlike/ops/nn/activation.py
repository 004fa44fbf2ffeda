"""Activation functions that work element by element."""

from types import ModuleType
from typing import Any, Self

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import ArrayLike

from ...base.types import Array, Thunks
from ...core import Node
from ...core.grads import Grads
from ...cpu.fused import masked
from ...cuda.lowering import fusion
from ...cuda.types import Value
from ..array.shape import reshape
from ..math.arithmetic import as_node, inside, times
from ..math.extremes import amax
from ..operands import along, number
from ..pointwise import Pointwise

SELU_SCALE = 1.0507009873554805
SELU_ALPHA = 1.6732632423543772
SATURATED = 800.0
"""Beyond this a sigmoid is exactly 0 or 1, in 64 bits too."""


def bounded(xp: ModuleType, x: Array, limit: float) -> Array:
    """x within ``±limit``, for a formula that is flat beyond, where it would meet ``0 * inf``."""
    if isinstance(x, Node):
        return xp.clip(x, -limit, limit)
    return xp.minimum(xp.maximum(x, -limit), limit)


class relu(Pointwise):
    """``max(x, 0)``. The gradient at 0 is 0.

    Example:
        >>> rm.relu(np.array([-1, 2]))
        relu([0., 2.], dtype=float32)
    """

    reads = ("y",)

    @staticmethod
    def forward(xp: ModuleType, x: Array) -> Array:
        return xp.maximum(x, 0)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array) -> Thunks:
        return (lambda: masked(y > 0, dy),)

    @classmethod
    def _oper_gpu(cls, x: Value) -> Any:
        # After batch norm the sign is recomputed from values that backward reads anyway.
        y = super()._oper_gpu(x)
        return y, x if fusion.is_waiting(x) and x.anchored else None

    def _backward_gpu(self, context: Grads, dy: Array, **kwargs: object) -> None:
        if fusion.is_waiting(self._record.extra):
            self._record.saved[0] = self._record.extra  # It is positive where y is.
        super()._backward_gpu(context, dy)


class sigmoid(Pointwise):
    """``1 / (1 + exp(-x))``.

    Example:
        >>> rm.sigmoid(np.array([-1000, 0]))
        sigmoid([0. , 0.5], dtype=float32)
    """

    reads = ("y",)

    @staticmethod
    def forward(xp: ModuleType, x: Array) -> Array:
        with np.errstate(over="ignore"):  # An infinite denominator gives the right limit.
            return 1 / (1 + xp.exp(-x))

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array) -> Thunks:
        return (lambda: dy * y * (1 - y),)


class Ramp(Pointwise):
    """``clip(slope * x + offset, low, high)``, with the gradient 0 at the corners."""

    reads = ("x",)

    @staticmethod
    def forward(
        xp: ModuleType, x: Array, slope: float, offset: float, low: float, high: float
    ) -> Array:
        return xp.clip(_line(x, slope, offset), low, high)

    @staticmethod
    def gradients(
        xp: ModuleType,
        dy: Array,
        y: Array,
        x: Array,
        slope: float,
        offset: float,
        low: float,
        high: float,
    ) -> Thunks:
        line = _line(x, slope, offset)
        return (lambda: masked((line > low) & (line < high), _line(dy, slope, 0)),)


def _line(x: Array, slope: float, offset: float) -> Array:
    return x if (slope, offset) == (1, 0) else slope * x + offset


class clipped_relu(Ramp):
    """``clip(x, 0, ceiling)``. The gradient at the corners is 0.

    Example:
        >>> rm.clipped_relu(np.array([-1, 2, 5]), 3)
        clipped_relu([0., 2., 3.], dtype=float32)
    """

    def __new__(cls, x: ArrayLike, ceiling: float = 20.0) -> Self:
        if not ceiling > 0:
            raise ValueError(f"clipped_relu: ceiling must be above 0, not {ceiling!r}")
        return cls.apply(x, slope=1, offset=0, low=0, high=number("clipped_relu: ceiling", ceiling))


class relu6(Ramp):
    """``clip(x, 0, 6)``. The gradient at the corners is 0.

    Example:
        >>> rm.relu6(np.array([-1, 2, 7]))
        relu6([0., 2., 6.], dtype=float32)
    """

    def __new__(cls, x: ArrayLike) -> Self:
        return cls.apply(x, slope=1, offset=0, low=0, high=6)


class hard_sigmoid(Ramp):
    """``clip(0.2 x + 0.5, 0, 1)``.

    Example:
        >>> rm.hard_sigmoid(np.array([-3, 0, 3]))
        hard_sigmoid([0. , 0.5, 1. ], dtype=float32)
    """

    def __new__(cls, x: ArrayLike) -> Self:
        return cls.apply(x, slope=0.2, offset=0.5, low=0, high=1)


class hard_tanh(Ramp):
    """``clip(x, -1, 1)``.

    Example:
        >>> rm.hard_tanh(np.array([0.5, 3]))
        hard_tanh([0.5, 1. ], dtype=float32)
    """

    def __new__(cls, x: ArrayLike) -> Self:
        return cls.apply(x, slope=1, offset=0, low=-1, high=1)


class leaky_relu(Pointwise):
    """``x`` where it is above 0, else ``slope * x``.

    Example:
        >>> rm.leaky_relu(np.array([-2, 3]), 0.5)
        leaky_relu([-1.,  3.], dtype=float32)
    """

    reads = ("x", "slope")

    def __new__(cls, x: ArrayLike, slope: ArrayLike = 0.01) -> Self:
        return cls.apply(x, slope)

    @staticmethod
    def forward(xp: ModuleType, x: Array, slope: Array) -> Array:
        return xp.where(x > 0, x, times(xp, slope, x))

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array, slope: Array) -> Thunks:
        return (lambda: xp.where(x > 0, dy, slope * dy)), (lambda: dy * _negative_part(xp, x))


def _negative_part(xp: ModuleType, x: Array) -> Array:
    return xp.where(x > 0, 0, x)


def prelu(x: ArrayLike, w: ArrayLike) -> Node:
    """`leaky_relu` with learnt slopes: x is (N, C, ...), and w is (C,) or a single number.

    Example:
        >>> rm.prelu(np.array([[-2, -2]]), np.array([0.5, 1]))
        leaky_relu([[-1., -2.]], dtype=float32)
    """
    shape, slopes = np.shape(x), np.shape(w)
    if slopes not in ((), (1,), shape[1:2]):
        raise ValueError(f"prelu: x is {shape} but w is {slopes}; give one slope per channel, or 1")
    if slopes and len(shape) != 2:
        w = reshape(w, slopes + (1,) * (len(shape) - 2) if shape else ())
    return leaky_relu(x, w)


class elu(Pointwise):
    """``x`` where it is above 0, else ``alpha * (exp(x) - 1)``. **alpha is 0.01 by default.**

    Example:
        >>> rm.elu(np.array([-1000, 3]), 1)
        elu([-1.,  3.], dtype=float32)
    """

    reads = ("x", "alpha")

    def __new__(cls, x: ArrayLike, alpha: ArrayLike = 0.01) -> Self:
        return cls.apply(x, alpha)

    @staticmethod
    def forward(xp: ModuleType, x: Array, alpha: Array | float) -> Array:
        return xp.where(x > 0, x, alpha * xp.expm1(xp.minimum(x, 0)))

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array, alpha: Array | float) -> Thunks:
        return (
            lambda: xp.where(x > 0, dy, dy * alpha * xp.exp(_negative_part(xp, x))),
            lambda: dy * xp.expm1(_negative_part(xp, x)),
        )


class selu(Pointwise):
    """``1.0507... * elu(x, 1.6732...)``, which keeps a mean of 0 and a variance of 1.

    Example:
        >>> round(float(rm.selu(1.0)), 4)
        1.0507
    """

    reads = ("x",)

    @staticmethod
    def forward(xp: ModuleType, x: Array) -> Array:
        return SELU_SCALE * elu.forward(xp, x, SELU_ALPHA)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array) -> Thunks:
        return elu.gradients(xp, SELU_SCALE * dy, y, x, SELU_ALPHA)[:1]


class softplus(Pointwise):
    """``log(1 + exp(x))``, without overflow.

    Example:
        >>> float(rm.softplus(1000.0))
        1000.0
    """

    reads = ("x",)

    @staticmethod
    def forward(xp: ModuleType, x: Array) -> Array:
        return xp.maximum(x, 0) + xp.log1p(xp.exp(-abs(x)))

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array) -> Thunks:
        return (lambda: dy * inside(sigmoid, xp, x),)


class softsign(Pointwise):
    """``x / (1 + abs(x))``.

    Example:
        >>> float(rm.softsign(3.0))
        0.75
    """

    reads = ("x",)

    @staticmethod
    def forward(xp: ModuleType, x: Array) -> Array:
        x = bounded(xp, x, 1e30)
        return x / (1 + abs(x))

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array) -> Thunks:
        denominator = 1 + abs(x)
        return (lambda: dy / denominator / denominator,)


class swish(Pointwise):
    """``x * sigmoid(beta * x)``; with the default beta it is also known as SiLU.

    Example:
        >>> float(rm.swish(3.0, beta=0))
        1.5
    """

    reads = ("x", "beta")

    def __new__(cls, x: ArrayLike, beta: ArrayLike = 1.0) -> Self:
        return cls.apply(x, beta)

    @staticmethod
    def forward(xp: ModuleType, x: Array, beta: Array) -> Array:
        return times(xp, sigmoid.forward(xp, beta * x), x)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array, beta: Array) -> Thunks:
        z = bounded(xp, beta * x, SATURATED)
        gate = inside(sigmoid, xp, z)
        bend = gate * (1 - gate)
        return (
            lambda: dy * (gate + z * bend),
            lambda: dy * xp.square(xp.where(abs(z) == SATURATED, 0, x)) * bend,
        )


class mish(Pointwise):
    """``x * tanh(softplus(x))``.

    Example:
        >>> float(rm.mish(100.0))
        100.0
    """

    reads = ("x",)

    @staticmethod
    def forward(xp: ModuleType, x: Array) -> Array:
        return xp.maximum(x, -SATURATED) * xp.tanh(softplus.forward(xp, x))

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array) -> Thunks:
        x = bounded(xp, x, SATURATED)
        gate = xp.tanh(inside(softplus, xp, x))
        return (lambda: dy * (gate + x * (1 - gate * gate) * inside(sigmoid, xp, x)),)


def maxout(x: Any, slice_size: int = 1, axis: int | None = 1) -> Node:
    """The maximum of each run of ``slice_size`` neighbours along an axis. A remainder is dropped.

    Example:
        >>> rm.maxout(np.array([[1, 3, 5, 2, 9]]), 2).as_ndarray()
        array([[3., 5.]], dtype=float32)
    """
    shape = np.shape(x)
    axis = normalize_axis_index(1 if axis is None else axis, len(shape), "maxout")
    if not isinstance(slice_size, int | np.integer) or not 1 <= slice_size <= shape[axis]:
        raise ValueError(
            f"maxout: slice_size is {slice_size!r} but x is {shape}; use a whole number from 1 to "
            f"the length of axis {axis}"
        )
    runs, remainder = divmod(shape[axis], int(slice_size))
    if remainder:
        x = as_node(x)[along(axis, slice(-remainder))]
    split = reshape(x, (*shape[:axis], runs, int(slice_size), *shape[axis + 1 :]))
    return amax(split, axis + 1)
