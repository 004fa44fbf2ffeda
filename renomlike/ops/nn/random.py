"""Ops that draw random numbers: from ``np.random`` on the CPU, from our generator on the GPU."""

from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...base import layout
from ...base.checks import is_count, is_within
from ...base.dtypes import FLOAT32, promote
from ...base.layout import Shape
from ...base.types import Array, Thunks
from ...core import Node, Op
from ...core.grads import Grads
from ...core.inputs import common_dtype
from ...core.interception import interceptable
from ...core.node import as_constant
from ...cpu import fused
from ...cuda import random, runtime
from ...cuda.lowering import fusion
from ...cuda.lowering.pending import Buffer
from ...cuda.types import Value
from ..math.arithmetic import as_node
from ..operands import shape_of
from ..pointwise import Pointwise


def set_renom_seed(seed: int = 30) -> None:
    """Seed ``np.random`` and the GPU's generator.

    Example:
        >>> rm.set_renom_seed(1)
    """
    if not (is_count(seed, 0) and seed < 2**32):
        raise ValueError(
            f"set_renom_seed: seed must be a whole number from 0 to 2**32 - 1, not {seed!r}"
        )
    random.curand_set_seed(seed)
    np.random.seed(seed)


def _kept(mask: Array, scale: float, x: Array) -> Array:
    return fused.masked(mask, x) * scale


class Masked(Op):
    """``x * scale`` where a bool mask that broadcasts to x is true, and 0 elsewhere."""

    reads, dtypes, _lazy = (), "any", True

    @staticmethod
    def forward(xp: ModuleType, x: Array, mask: Array, scale: float) -> Array:
        return fused.evaluate(_kept, mask, scale, x).astype(x.dtype, copy=False)

    @staticmethod
    def gradients(
        xp: ModuleType, dy: Array, y: Array, x: Array, mask: Array, scale: float
    ) -> Thunks:
        return (lambda: Masked.on(dy, mask=mask, scale=scale),)

    @classmethod
    def _oper_gpu(cls, x: Value, mask: Value, scale: float) -> Value:
        return fusion.defer(_kept, (mask, scale, x), x.shape, x.dtype)

    def _backward_gpu(self, context: Grads, dy: Value, **kwargs: object) -> None:
        self._send(context, [self._oper_gpu(dy, **self._record.options)])


def checked_ratio(name: str, ratio: float) -> float:
    if isinstance(ratio, bool) or not is_within(ratio, 0, 1):
        raise ValueError(f"{name}: dropout_ratio must be a number from 0 to 1, not {ratio!r}")
    return float(ratio)


def _drop(x: Any, shape: Shape, ratio: float) -> Node:
    keep = 1 - ratio
    if runtime.active:
        follows = isinstance(x, Node) and len(shape) > 2 and shape == x.shape
        order = fusion.natural_order(x._device_value()) if follows else layout.row_major(len(shape))
        mask: Array | Buffer = random.bernoulli(shape, keep, order)
    else:
        mask = np.asarray(np.random.random_sample(shape) < keep)
    return Masked.apply(x, mask=mask, scale=1 / keep if keep else 0.0)


@interceptable
def dropout(x: Any, dropout_ratio: float = 0.5, inference: bool = False) -> Node:
    """Set each element to 0 with probability ``dropout_ratio``, and scale up the others.

    The scale is ``1 / (1 - dropout_ratio)``. With ``inference`` the result is x itself.

    Example:
        >>> np.unique(rm.dropout(np.ones(100), 0.75).as_ndarray())
        array([0., 4.], dtype=float32)
    """
    ratio = checked_ratio("dropout", dropout_ratio)
    if inference or (ratio == 0 and isinstance(x, Node)):
        return x
    return _drop(x, shape_of(x), ratio)


@interceptable
def spatial_dropout(x: Any, dropout_ratio: float = 0.5, inference: bool = False) -> Node:
    """`dropout` of whole channels: x is (N, C, ...), with one draw per sample and channel.

    Example:
        >>> y = rm.spatial_dropout(np.ones((2, 3, 4, 4))).as_ndarray()
        >>> bool((y == y[:, :, :1, :1]).all())
        True
    """
    ratio, shape = checked_ratio("spatial_dropout", dropout_ratio), shape_of(x)
    if len(shape) < 3:
        raise ValueError(f"spatial_dropout: x is {shape} but must be (N, C, ...); use dropout")
    if inference or (ratio == 0 and isinstance(x, Node)):
        return x
    return _drop(x, shape[:2] + (1,) * (len(shape) - 2), ratio)


class Reparameterized(Pointwise):
    reads = ("log_variance", "noise")

    @staticmethod
    def forward(xp: ModuleType, mean: Array, log_variance: Array, noise: Array) -> Array:
        return mean + xp.exp(log_variance / 2) * noise

    @staticmethod
    def gradients(
        xp: ModuleType, dy: Array, y: Array, mean: Array, log_variance: Array, noise: Array
    ) -> Thunks:
        scaled = dy * xp.exp(log_variance / 2)
        return (lambda: dy), (lambda: scaled * noise / 2), (lambda: scaled)


@interceptable
def sample_gaussian(mean: ArrayLike, log_variance: ArrayLike) -> Node:
    """``mean + exp(log_variance / 2) * noise``, for standard normal noise. The two broadcast.

    Both get gradients, as a variational autoencoder needs.

    Example:
        >>> rm.sample_gaussian(np.zeros((4, 2)), np.zeros((4, 2))).shape
        (4, 2)
    """
    mean, log_variance = as_node(mean, log_variance), as_node(log_variance, mean)
    try:
        shape = np.broadcast_shapes(mean.shape, log_variance.shape)
    except ValueError:
        raise ValueError(
            f"sample_gaussian: mean is {mean.shape} but log_variance is {log_variance.shape}; "
            "reshape one so that they broadcast"
        ) from None
    dtype = promote(common_dtype((mean, log_variance)), FLOAT32)
    noise: Any = (
        random.normal(shape, dtype)
        if runtime.active
        else np.asarray(np.random.standard_normal(shape), dtype)
    )
    return Reparameterized.apply(mean, log_variance, as_constant(noise))
