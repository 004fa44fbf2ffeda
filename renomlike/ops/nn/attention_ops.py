"""Attention as ops: its formula, and the faster ways that each device has of computing it."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from ... import config
from ...base.types import Array, CupyArray, Memory
from ...base.weighting import Weighting
from ...core import Op
from ...core.grads import Grads
from ...cpu.attention import Blocks
from ...cpu.fused import widened
from ...cuda import arrays, runtime
from ...cuda.cudnn import attention as cudnn
from ...cuda.kernels import attention as fused
from ...cuda.kernels.attention import STEPS_FIRST, Problem
from ...cuda.kernels.softmax import softmax_gradient
from ...cuda.lowering import fusion
from ...cuda.lowering.pending import Buffer
from ...cuda.runtime import cupy
from ...cuda.types import Value
from ..array.shape import Concatenate
from ..linalg.matmul import MatMul
from ..operands import raw
from .softmax import softmax

Heads = tuple[int, int]
"""How many the queries have, and how many the keys and the values each have."""


def split_heads(x: Array, heads: int) -> Array:
    """(N, T, heads * D) as (N, heads, T, D)."""
    samples, steps, width = x.shape
    return x.reshape(samples, steps, heads, width // heads).transpose(STEPS_FIRST)


def unpack(qkv: Array, heads: Heads) -> tuple[Array, Array, Array]:
    """Views of q, k and v, from their heads side by side in (N, T, width)."""
    parts, end = split_heads(qkv, heads[0] + 2 * heads[1]), sum(heads)
    return parts[:, : heads[0]], parts[:, heads[0] : end], parts[:, end:]


def merge_heads(x: Array) -> Array:
    """(N, heads, T, D) as (N, T, heads * D)."""
    samples, heads, steps, depth = x.shape
    return x.transpose(STEPS_FIRST).reshape(samples, steps, heads * depth)


class Blanked(Op):
    """x where ``keep`` is true, and elsewhere 0 even for a NaN."""

    reads = ()

    @staticmethod
    def forward(xp: ModuleType, x: Array, keep: Array) -> Array:
        return xp.where(keep, x, 0)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array, keep: Array) -> Any:
        return (lambda: Blanked.on(dy, keep=keep),)


class AttentionWeights(Op):
    """The softmax of the scores over the keys that are seen; zeros if none is."""

    reads = ("y",)

    @staticmethod
    def forward(xp: ModuleType, scores: Array, seen: Array) -> Array:
        y = xp.where(seen, scores, -math.inf)
        if y.size == 0:
            return y
        top = y.max(-1, keepdims=True)
        y -= xp.where(top == -math.inf, 0, top)
        xp.exp(y, out=y)
        y /= xp.maximum(y.sum(-1, keepdims=True), 1)  # The top key alone adds 1.
        return y

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, scores: Array, seen: Array) -> Any:
        return (lambda: _score_gradient(dy, y),)


def _score_gradient(dy: Array, weights: Array) -> Array:
    if runtime.is_cupy(dy):
        return fusion.force(softmax_gradient(weights, dy, 3, False))
    return (dy - (dy * weights).sum(-1, keepdims=True)) * weights


class _Formula:
    """Attention from other ops, on Nodes or raw arrays of the active device.

    The query heads that share a head of keys are stacked as further rows of one matrix.
    """

    def __init__(self, q: Array, k: Array, v: Array, bias: Array | None, how: Weighting) -> None:
        xp = cupy if runtime.active else np
        how = self.how = how.moved(lambda array: arrays.to_device(array, runtime.active))
        self.scores, self.shared = (*q.shape[:3], k.shape[2]), k.shape[1]
        seen: Any = how.seen(xp, self.scores)
        self.q, self.k, self.v = self._stacked(q), k, v
        if seen is not None or bias is not None or 0 in self.scores:
            seen = xp.ones((), bool) if seen is None else seen
            if bias is not None:
                seen = seen & ((widened if xp is np else fusion.widened)(raw(bias)) != -math.inf)
            seen = self._stacked(xp.broadcast_to(seen, self.scores))
            self.q = Blanked.on(self.q, keep=seen.any(3)[..., None])
            self.k, self.v = (Blanked.on(x, keep=seen.any(2)[..., None]) for x in (k, v))
        scores = MatMul.on(self.q * how.scale, self.k.swapaxes(2, 3))
        if bias is not None:
            scores = self._stacked(self._unstacked(scores) + bias)
        self.weights = (
            softmax.on(scores, axis=3) if seen is None else AttentionWeights.on(scores, seen=seen)
        )
        self.kept = self._stacked(how.kept(xp, self.scores)) if how.dropout else None

    def _stacked(self, x: Array) -> Array:
        samples, heads, rows, columns = x.shape
        return x.reshape(samples, self.shared, heads // max(self.shared, 1) * rows, columns)

    def _unstacked(self, x: Array) -> Array:
        return x.reshape(*self.scores[:3], x.shape[3])

    def _dropped(self, x: Array) -> Array:
        return x if self.kept is None else Blanked.on(x, keep=self.kept) * self.how.boost

    def result(self) -> Array:
        return self._unstacked(MatMul.on(self._dropped(self.weights), self.v))

    def gradients(self, dy: Array) -> list[Array]:
        """Those of q, k, v and the bias."""
        dy = self._stacked(dy)
        ds = _score_gradient(self._dropped(MatMul.on(dy, self.v.swapaxes(2, 3))), self.weights)
        return [
            self._unstacked(MatMul.on(ds, self.k)) * self.how.scale,
            MatMul.on(ds.swapaxes(2, 3), self.q) * self.how.scale,
            MatMul.on(self._dropped(self.weights).swapaxes(2, 3), dy),
            self._unstacked(ds),
        ]


def _in_float32(bias: Value | None) -> Value | None:
    return None if bias is None else fusion.dense(fusion.widened(bias))


class Attention(Op):
    """On q, k, v and a four-axis bias or None. A subclass says how its own arrays hold them."""

    dtypes, _lazy = "autocast", True

    @staticmethod
    def _split(inputs: Sequence[Array], heads: Heads) -> Sequence[Array]:
        """Views of the inputs before the bias as q, k and v."""
        return inputs

    @staticmethod
    def _join(parts: Sequence[Array]) -> Sequence[Array]:
        """The inverse of `_split`."""
        return parts

    @staticmethod
    def _heads(y: Array, heads: Heads) -> Array:
        """A view of the result, or of its gradient, as (N, heads, T, D)."""
        return y

    @staticmethod
    def _merge(y: Array) -> Array:
        """The inverse of `_heads`."""
        return y

    @staticmethod
    def _lay_out(inputs: Sequence[Value], heads: Heads) -> tuple[Sequence[Memory], Problem]:
        """For the kernels: the memory that holds q, k and v, and where these lie in it."""
        layouts, memory = zip(*map(fused.located, inputs), strict=True)
        return memory, fused.separate(*layouts)

    @classmethod
    def _operands(cls, inputs: Sequence[Array], heads: Heads) -> tuple[Array, Array, Array, Array]:
        q, k, v = cls._split(inputs[:-1], heads)
        return q, k, v, inputs[-1]

    @classmethod
    def forward(cls, xp: ModuleType, *inputs: Array, heads: Heads, how: Weighting) -> Array:
        return cls._merge(_Formula(*cls._operands(inputs, heads), how).result())

    @classmethod
    def gradients(
        cls,
        xp: ModuleType,
        dy: Array,
        y: Array | None,
        *inputs: Array,
        heads: Heads,
        how: Weighting,
    ) -> Any:
        found = _Formula(*cls._operands(inputs, heads), how).gradients(cls._heads(dy, heads))
        return *cls._join(found[:3]), found[3]

    @classmethod
    def _oper_cpu(cls, *inputs: Array, heads: Heads, how: Weighting) -> Any:
        y, weights = Blocks(*cls._operands(inputs, heads), how).forward()
        return cls._merge(y), weights

    def _backward_cpu(self, context: Grads, dy: Array, **kwargs: object) -> None:
        (y, *inputs), options = self._saved(), self._record.options
        y, dy = (self._heads(x, options["heads"]) for x in (y, dy))
        blocks = Blocks(*self._operands(inputs, options["heads"]), options["how"])
        found = blocks.backward(y, dy, self._record.extra)
        self._send(context, [*self._join(found[:3]), *found[3:]])

    @classmethod
    def _oper_gpu(cls, *inputs: Value, heads: Heads, how: Weighting) -> Any:
        (qkv, problem), bias = cls._lay_out(inputs[:-1], heads), inputs[-1]
        y, log_sums = Buffer(problem.result), Buffer(problem.sums)
        in_cudnn = bias is None and cudnn.accepts(problem, how)
        if in_cudnn and cudnn.forward(problem, how, qkv, y, log_sums):
            return y, log_sums
        if fused.accepts(problem):
            fused.forward(problem, how, qkv, _in_float32(bias), y, log_sums)
            return y, log_sums
        # Device memory is scarce, so backward computes the weights again.
        wide = cls.forward(cupy, *_widened(inputs), heads=heads, how=how)
        return fusion.cast(wide, problem.dtype), None

    def _backward_gpu(self, context: Grads, dy: Value, **kwargs: object) -> None:
        gradients, options = None, self._record.options
        if self._record.extra is not None:
            gradients = self._fused_gradients(dy, context._wanted(self)[-1] is not None, **options)
        if gradients is None:
            wide, *inputs = _widened([dy, *self._saved()[1:]])
            gradients = self.gradients(cupy, wide, None, *inputs, **options)
        self._send(context, gradients)

    def _fused_gradients(
        self, dy: Value, of_bias: bool, heads: Heads, how: Weighting
    ) -> Sequence[Value | None] | None:
        y, *inputs, bias = self._saved()
        qkv, problem = self._lay_out(inputs, heads)
        out: list[Any] = list(map(Buffer, problem.gradients))
        y, given = (fusion.buffer(x, problem.result.order) for x in (y, dy))
        rest = y, self._record.extra, given, out * (3 // len(out))  # Packed: one buffer for all.
        in_cudnn = bias is None and cudnn.accepts(problem, how)
        if in_cudnn and cudnn.backward(problem, how, qkv, *rest):
            return out
        if not fused.accepts(problem):
            return None
        if of_bias and config.deterministic:  # Then no two threads add to one place.
            bias = arrays.broadcast_to(bias, problem.scores)
        dbias = cupy.zeros(bias.shape, np.float32) if of_bias else None
        fused.backward(problem, how, qkv, _in_float32(bias), *rest, dbias)
        return [*out, dbias]


def _widened(inputs: Sequence[Value]) -> list[CupyArray]:
    return [x if x is None else fusion.widened(x) for x in inputs]


class PackedAttention(Attention):
    """From the one projection that `unpack` takes to (N, T, heads * D), with no copy on the GPU."""

    @staticmethod
    def _split(inputs: Sequence[Array], heads: Heads) -> Sequence[Array]:
        return unpack(inputs[0], heads)

    @staticmethod
    def _join(parts: Sequence[Array]) -> Sequence[Array]:
        return [Concatenate.on(*map(merge_heads, parts), axis=2)]

    @staticmethod
    def _heads(y: Array, heads: Heads) -> Array:
        return split_heads(y, heads[0])

    @staticmethod
    def _merge(y: Array) -> Array:
        return merge_heads(y)

    @staticmethod
    def _lay_out(inputs: Sequence[Value], heads: Heads) -> tuple[Sequence[Memory], Problem]:
        x = fusion.buffer(inputs[0], (0, 1, 2))
        return [x.memory] * 3, fused.packed(x.shape, *heads, x.dtype)
