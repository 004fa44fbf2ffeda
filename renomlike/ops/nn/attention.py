"""Scaled dot-product attention."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from ...base import layout
from ...base.layout import Shape
from ...base.types import Array
from ...core import Node, Op, arrays
from ...core.grads import Grads
from ...cuda import runtime
from ...cuda.cudnn import attention as cudnn
from ...cuda.gpuvalue import GPUValue
from ...cuda.kernels import attention as fused
from ...cuda.kernels.attention import STEPS_FIRST, Problem, Weighting
from ...cuda.lowering import fusion
from ...cuda.lowering.pending import Buffer, Pending
from ...cuda.runtime import cupy
from ..array.shape import Concatenate
from ..ids import as_ids
from ..linalg.matmul import MatMul


def _seen(xp: Any, queries: int, keys: int, how: Weighting) -> Array:
    """All masks as one, or None."""
    on_gpu, seen = xp is not np, None
    masks = [] if how.mask is None else [arrays.to_device(how.mask, on_gpu)]
    if how.causal:
        masks.append(xp.arange(keys) <= xp.arange(queries)[:, None])
    if how.lengths is not None:
        masks.append(xp.arange(keys) < arrays.to_device(how.lengths, on_gpu).reshape(-1, 1, 1, 1))
    for mask in masks:
        seen = mask if seen is None else seen & mask
    return seen


class AttentionWeights(Op):
    """The softmax of the scaled scores over the keys that are seen; zeros if none is."""

    reads = ("y",)

    @staticmethod
    def forward(xp: Any, scores: Array, how: Weighting) -> Array:
        y = scores * how.scale
        if y.size == 0:
            return y
        seen = _seen(xp, y.shape[2], y.shape[3], how)
        if seen is not None:
            y = xp.where(seen, y, -math.inf)
        top = y.max(-1, keepdims=True)
        y -= xp.where(top == -math.inf, 0, top)
        xp.exp(y, out=y)
        y /= xp.maximum(y.sum(-1, keepdims=True), 1)  # The top key alone adds 1.
        return y

    @staticmethod
    def gradients(xp: Any, dy: Array, y: Array, scores: Array, how: Weighting) -> Any:
        return (lambda: _score_gradient(dy, y, how),)


def _score_gradient(dy: Array, weights: Array, how: Weighting) -> Array:
    return (dy - (dy * weights).sum(-1, keepdims=True)) * weights * how.scale


def _weights(q: Array, k: Array, how: Weighting) -> Array:
    return AttentionWeights.on(MatMul.on(q, k.swapaxes(2, 3)), how=how)


class Attention(Op):
    """On q, k and v. A subclass says how its own inputs and result hold them."""

    dtypes, _lazy = "autocast", True

    @staticmethod
    def _split(inputs: Sequence[Array], heads: int) -> Sequence[Array]:
        """Views of the inputs as q, k and v."""
        return inputs

    @staticmethod
    def _join(parts: Sequence[Array]) -> Sequence[Array]:
        """The inverse of `_split`."""
        return parts

    @staticmethod
    def _heads(y: Array, heads: int) -> Array:
        """A view of the result's gradient as (N, heads, T, D)."""
        return y

    @staticmethod
    def _merge(y: Array) -> Array:
        """The inverse of `_heads`."""
        return y

    @staticmethod
    def _lay_out(inputs: Sequence[Array], heads: int) -> tuple[list[Pending], Problem]:
        """For the kernels: the buffers that hold q, k and v, and where these lie in them."""
        orders = tuple(
            order if order == STEPS_FIRST else layout.row_major(4)
            for order in map(fusion.natural_order, inputs)
        )
        qkv = list(map(fusion.buffer, inputs, orders))
        return qkv, fused.separate(tuple(x.shape for x in qkv), orders, qkv[0].dtype)

    @classmethod
    def forward(cls, xp: Any, *inputs: Array, heads: int, how: Weighting) -> tuple[Array, Array]:
        q, k, v = cls._split(inputs, heads)
        weights = _weights(q, k, how)
        return cls._merge(MatMul.on(weights, v)), weights

    @classmethod
    def gradients(
        cls, xp: Any, dy: Array, y: Array, *inputs: Array, heads: int, how: Weighting, w: Any = None
    ) -> Any:
        (q, k, v), dy = cls._split(inputs, heads), cls._heads(dy, heads)
        w = _weights(q, k, how) if w is None else w
        ds = _score_gradient(MatMul.on(dy, v.swapaxes(2, 3)), w, how)
        dk, dv = MatMul.on(ds.swapaxes(2, 3), q), MatMul.on(w.swapaxes(2, 3), dy)
        return cls._join([MatMul.on(ds, k), dk, dv])

    def _backward_cpu(self, context: Grads, dy: Array, **kwargs: Any) -> None:
        gradients = self.gradients(
            np, dy, *self._saved(), **self._record.options, w=self._record.extra
        )
        self._send(context, gradients)

    @classmethod
    def _oper_gpu(cls, *inputs: Array, heads: int, how: Weighting) -> tuple[Array, Array]:
        qkv, problem = cls._lay_out(inputs, heads)
        in_cudnn = cudnn.accepts(problem, how)
        if in_cudnn or fused.accepts(problem):
            y, log_sums = Buffer(problem.result), Buffer(problem.sums)
            if in_cudnn and cudnn.forward(problem, how, qkv, y, log_sums):
                return y, log_sums
            if not in_cudnn or fused.accepts(problem):
                fused.forward(problem, how, qkv, y, log_sums)
                return y, log_sums
        # Device memory is scarce, so backward computes the weights again.
        y, _ = cls.forward(cupy, *map(fusion.widened, inputs), heads=heads, how=how)
        return fusion.cast(y, problem.dtype), None

    def _backward_gpu(self, context: Grads, dy: Array, **kwargs: Any) -> None:
        gradients = (
            None
            if self._record.extra is None
            else self._fused_gradients(dy, **self._record.options)
        )
        if gradients is None:
            dy, *inputs = map(fusion.widened, [dy, *self._saved()[1:]])
            gradients = self.gradients(cupy, dy, None, *inputs, **self._record.options)
        self._send(context, gradients)

    def _fused_gradients(self, dy: Array, heads: int, how: Weighting) -> list[Array] | None:
        y, *inputs = self._saved()
        qkv, problem = self._lay_out(inputs, heads)
        out: list[Any] = [Buffer(x.form) for x in qkv[: len(inputs)]]
        y, dy = fusion.buffer(y, problem.result.order), fusion.buffer(dy, problem.result.order)
        call = (
            problem,
            how,
            qkv,
            y,
            self._record.extra,
            dy,
            out * (3 // len(out)),
        )  # Packed: one for all.
        if cudnn.accepts(problem, how) and cudnn.backward(*call):
            return out
        if fused.accepts(problem):
            fused.backward(*call)
            return out
        return None


class PackedAttention(Attention):
    """From one projection (N, T, 3 * width) to (N, T, width), with no copy on the GPU."""

    @staticmethod
    def _split(inputs: Sequence[Array], heads: int) -> Sequence[Array]:
        samples, steps, width = inputs[0].shape
        parts = inputs[0].reshape(samples, steps, 3, heads, width // (3 * heads))
        parts = parts.transpose(2, 0, 3, 1, 4)
        return parts[0], parts[1], parts[2]

    @staticmethod
    def _join(parts: Sequence[Array]) -> Sequence[Array]:
        return [Concatenate.on(*map(merge_heads, parts), axis=2)]

    @staticmethod
    def _heads(y: Array, heads: int) -> Array:
        return split_heads(y, heads)

    @staticmethod
    def _merge(y: Array) -> Array:
        return merge_heads(y)

    @staticmethod
    def _lay_out(inputs: Sequence[Array], heads: int) -> tuple[list[Pending], Problem]:
        x = fusion.buffer(inputs[0], (0, 1, 2))
        return [x] * 3, fused.packed(x.shape, heads, x.dtype)


def split_heads(x: Array, heads: int) -> Array:
    """(N, T, heads * D) as (N, heads, T, D)."""
    samples, steps, width = x.shape
    return x.reshape(samples, steps, heads, width // heads).transpose(STEPS_FIRST)


def merge_heads(x: Array) -> Array:
    """(N, heads, T, D) as (N, T, heads * D)."""
    samples, heads, steps, depth = x.shape
    return x.transpose(STEPS_FIRST).reshape(samples, steps, heads * depth)


def _as_mask(mask: Any, scores: Shape) -> Array:
    """A private four-axis boolean copy on the active device."""
    given = mask._array if isinstance(mask, GPUValue) else np.asarray(mask)
    # As booleans, an additive mask of 0 and -10000 would mean its opposite.
    negative = given.dtype.kind == "i" and not runtime.on_device(given) and (given < 0).any()
    if negative or given.dtype.kind not in "biu":
        found = "negative numbers" if negative else given.dtype
        raise TypeError(
            f"attention: mask must be boolean, true where a key is seen, not {found}; "
            "for an additive mask pass mask == 0"
        )
    if arrays.broadcast_axes(given.shape, scores) is None:
        raise ValueError(
            f"attention: mask is {given.shape} but must broadcast to (N, heads, T, S) = {scores}; "
            "for one row per sample pass mask[:, None, None, :]"
        )
    seen = given.astype(bool).reshape((1,) * (4 - given.ndim) + given.shape)
    return arrays.to_device(seen, runtime.active)


def weighting(
    scores: Shape, depth: int, causal: bool, lengths: Any, mask: Any, scale: float | None
) -> Weighting:
    """Check the options for scores of this shape."""
    if not isinstance(causal, bool | np.bool_):
        raise TypeError(f"attention: causal must be True or False, not {causal!r}; or use mask=")
    if scale is None:
        scale = 1 / math.sqrt(max(depth, 1))
    elif not (isinstance(scale, Real) and math.isfinite(scale)):
        raise ValueError(f"attention: scale must be a finite number or None, not {scale!r}")
    if lengths is not None:
        if np.shape(lengths) != scores[:1]:
            raise ValueError(
                f"attention: lengths is {np.shape(lengths)} but needs one number for each of the "
                f"{scores[0]} samples; pass a boolean array as mask="
            )
        lengths = as_ids("attention: lengths", lengths, scores[3] + 1)
        if runtime.active:
            lengths = fused.checked_lengths(lengths, scores[3])
    mask = None if mask is None else _as_mask(mask, scores)
    return Weighting(float(scale), bool(causal), lengths, mask)


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    lengths: Any = None,
    mask: Any = None,
    scale: float | None = None,
) -> Node:
    """Scaled dot-product attention: ``softmax(scale * q @ k.T) @ v`` for each sample and head.

    A query sees the keys that every given mask allows. One that sees none gives zeros.

    Args:
        q: Queries, (N, heads, T, D).
        k: Keys, (N, heads, S, D).
        v: Values, (N, heads, S, E).
        causal: Query i sees only keys 0 to i.
        lengths: (N,) whole numbers. The keys of sample n from ``lengths[n]`` on are padding.
        mask: Booleans that broadcast to (N, heads, T, S), true where a query may see a key.
        scale: By default ``1 / sqrt(D)``.

    Returns:
        (N, heads, T, E).

    Example:
        >>> q = np.zeros((1, 1, 3, 4))
        >>> v = np.array([2, 4, 9]).reshape(1, 1, 3, 1)
        >>> rm.attention(q, q, v, causal=True).as_ndarray().ravel()
        array([2., 3., 5.], dtype=float32)
    """
    a, b, c = np.shape(q), np.shape(k), np.shape(v)
    if not (len(a) == len(b) == len(c) == 4 and (*a[:2], b[2], a[3]) == b and b[:3] == c[:3]):
        raise ValueError(
            f"attention: q, k and v are {a}, {b} and {c} but must be (N, heads, T, D), "
            "(N, heads, S, D) and (N, heads, S, E); for one head pass x[:, None]"
        )
    how = weighting((*a[:3], b[2]), a[3], causal, lengths, mask, scale)
    return Attention.apply(q, k, v, heads=a[1], how=how)
