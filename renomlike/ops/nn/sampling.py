"""Choosing among classes. On the GPU the ids stay on the device, so a step can be captured."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import ArrayLike

from ...base.checks import is_count, is_within
from ...base.dtypes import FLOAT32, promote
from ...base.types import Array
from ...core import Node
from ...core.interception import interceptable
from ...cpu import axis as host
from ...cuda import random, runtime
from ...cuda.gpuvalue import GPUValue
from ...cuda.kernels import decoding, sorting
from ...cuda.kernels.axis import extreme_ids
from ...cuda.lowering import fusion
from ..math.arithmetic import Negative, as_node
from ..math.reduce import reduced_shape
from ..operands import around, axes_of, raw

Ids = np.ndarray | GPUValue


def _handed_out(ids: Array) -> Ids:
    return GPUValue._wrap(ids) if runtime.on_device(ids) else np.asarray(ids)


def _checked_axis(name: str, shape: tuple[int, ...], axis: int) -> int:
    axis = normalize_axis_index(axis, len(shape), name)
    if shape[axis] == 0:
        raise ValueError(f"{name}: the input is {shape} and has nothing to choose on axis {axis}")
    return axis


def _largest(values: Array, axis: int) -> Array:
    if not runtime.on_device(values):
        return values.argmax(axis)
    ids = extreme_ids(values, around(values.shape, axis, axis + 1), 1.0)
    return ids.reshape(values.shape[:axis] + values.shape[axis + 1 :])


@interceptable
def argmax(x: ArrayLike, axis: int | None = None, keepdims: bool = False) -> Ids:
    """``np.argmax``, but on the GPU it gives a `GPUValue` and does not wait for the device.

    Example:
        >>> rm.argmax(np.array([[1, 5, 2], [7, 0, 7]]), axis=-1)
        array([1, 0])
    """
    node = as_node(x)
    values = raw(node).reshape(-1) if axis is None else raw(node)
    ids = _largest(values, _checked_axis("argmax", values.shape, axis or 0))
    shape = reduced_shape(node.shape, axes_of("argmax", node, axis), keepdims)
    return _handed_out(ids.reshape(shape))


@interceptable
def top_k(x: ArrayLike, k: int, axis: int = -1) -> tuple[Node, Ids]:
    """The k largest values along an axis, largest first, and their indices.

    The values take gradients. Of equal ones the first comes first, and NaN comes last. On the GPU
    the indices are a `GPUValue`.

    Example:
        >>> values, indices = rm.top_k(np.array([1, 5, 2]), 2)
        >>> values.as_ndarray(), indices
        (array([5., 2.], dtype=float32), array([1, 2]))
    """
    node = as_node(x)
    axis = _checked_axis("top_k", node.shape, axis)
    if not (is_count(k) and k <= node.shape[axis]):
        raise ValueError(
            f"top_k: k must be a whole number from 1 to {node.shape[axis]}, the length of axis "
            f"{axis} of {node.shape}, not {k!r}"
        )
    smallest_ids = sorting.smallest_ids if runtime.active else host.smallest_ids
    first = smallest_ids(raw(Negative.apply(node)), around(node.shape, axis, axis + 1), k)
    ids = _handed_out(first.copy().reshape(*node.shape[:axis], k, *node.shape[axis + 1 :]))
    return np.take_along_axis(node, ids, axis), ids  # type: ignore[arg-type, return-value]


@dataclass(frozen=True)
class Sampler:
    """The settings of `sample`, checked."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None

    def __post_init__(self) -> None:
        if not is_within(self.temperature, 0):
            raise ValueError(
                f"sample: temperature must be a finite number from 0, not {self.temperature!r}"
            )
        if not (self.top_k in (None, 0) or is_count(self.top_k)):
            raise ValueError(f"sample: top_k must be a whole number or None, not {self.top_k!r}")
        for name, share in ("top_p", self.top_p), ("min_p", self.min_p):
            if share is not None and not is_within(share, 0, 1):
                raise ValueError(f"sample: {name} must be from 0 to 1 or None, not {share!r}")

    def pick(self, logits: Array, uniform: Array) -> Array:
        """A class for each row of raw logits, given a float32 from 0 to 1 for each."""
        if self.temperature == 0 or self.top_p == 0:
            return _largest(logits, logits.ndim - 1)
        classes = logits.shape[-1]
        k, p, least = min(int(self.top_k or classes), classes), self.top_p or 1, self.min_p or 0
        settings = float(self.temperature), k, float(p), float(least)
        if runtime.on_device(logits):
            return decoding.sample(logits, uniform, *settings)
        return _host_sample(logits.astype(promote(logits.dtype, FLOAT32)), uniform, *settings)


def _host_sample(
    logits: Array, uniform: Array, temperature: float, k: int, top_p: float, min_p: float
) -> Array:
    top = logits.max(-1, keepdims=True)
    if np.isnan(top).any() or (top == -np.inf).any():
        raise ValueError("sample: a row of the logits holds NaN or is all -inf; check the model")
    with np.errstate(invalid="ignore", over="ignore"):
        weights = np.where(logits == top, 1, np.exp((logits - top) / temperature))
    if k < logits.shape[-1]:
        weights *= logits >= np.partition(logits, -k)[..., -k, None]
    if top_p < 1:
        falling = np.sort(weights)[..., ::-1]
        sums = falling.cumsum(-1, np.float64)
        last = (sums < top_p * sums[..., -1:]).sum(-1, keepdims=True)
        weights *= weights >= np.take_along_axis(falling, last, -1)
    sums = (weights * (weights >= min_p)).cumsum(-1, np.float64)
    return (sums <= uniform[..., None] * sums[..., -1:]).sum(-1)


@interceptable
def sample(
    logits: ArrayLike,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
) -> Ids:
    """Draw one class from ``softmax(logits / temperature)`` over the last axis.

    The cuts apply in the order of the arguments, and keep all classes that tie at the edge.
    `set_renom_seed` seeds it.

    Args:
        logits: (..., classes). A class at -inf is never drawn.
        temperature: 0 always gives the likeliest class.
        top_k: Keep only this many of the likeliest classes.
        top_p: Keep only the fewest whose probabilities add up to this.
        min_p: Keep only those that have this share of the likeliest one's probability.

    Returns:
        Whole numbers of shape (...); on the GPU, a `GPUValue`.

    Example:
        >>> rm.sample(np.array([[0, 1, 9], [9, 1, 0]]), top_p=0.9)
        array([2, 0])
    """
    sampler, values = Sampler(temperature, top_k, top_p, min_p), raw(as_node(logits))
    _checked_axis("sample", values.shape, -1)
    rows = values.shape[:-1]
    draws = fusion.force(random.uniform(rows)) if runtime.active else np.random.random_sample(rows)
    return _handed_out(sampler.pick(values, draws))
