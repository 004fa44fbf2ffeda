"""The batching rules for the ops of neural networks, most of which have a batch axis already."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ...base.geometry import Geometry
from ...base.layout import Shape
from ...base.types import Array
from ...core import Op
from ...cuda import runtime
from ...cuda.lowering import fusion
from ...ops.linalg.low_rank import AddLowRank
from ...ops.nn.attention import attention, packed_attention
from ...ops.nn.attention_ops import AttentionWeights, Blanked
from ...ops.nn.batch_norm import FixedNorm
from ...ops.nn.cells import Cell, Gates
from ...ops.nn.conv import Convolve, Deconvolve, FilterGradient
from ...ops.nn.ctc import ctc_loss
from ...ops.nn.lrn import SumAround, lrn
from ...ops.nn.norm import GroupNorm, RowNorm, affine
from ...ops.nn.pooling.pool_ops import AveragePool, MaxPool, Pooling, Select, Unpool
from ...ops.nn.pooling.unpool import pool_indices, unpool, unpool_by_indices
from ...ops.nn.random import Masked, dropout, sample_gaussian, spatial_dropout
from ...ops.nn.recurrent import Recurrence, Stack, Steps, or_zeros
from ...ops.nn.rotary import rotary
from ...ops.nn.sampling import top_k
from ...ops.nn.softmax_loss import softmax_cross_entropy
from ...ops.nn.upsample import Resize
from ...ops.operands import operand, shape_of
from .mapped import Level
from .rules import batches, run

RANDOM = dropout, spatial_dropout, sample_gaussian, attention, packed_attention
"""Each example gets its own draws from these."""

# Each step makes a gradient of the recurrent weights for each example. With fewer examples or more
# weights than these, the host is quicker with one whole sequence at a time.
_FEW_SEQUENCES, _WIDE_RECURRENCE = 16, 1 << 14


@batches(dropout, Masked, Blanked, AttentionWeights)
def _on_whole(level: Level, op: Any, x: Array, *args: object, **options: object) -> Any:
    return run(op, level.stack(x), *args, **options)


@batches(sample_gaussian)
def _sample(level: Level, _: object, mean: Any, log_variance: Any) -> Any:
    return sample_gaussian(*map(level.stack, np.broadcast_arrays(mean, log_variance)))


@batches(spatial_dropout, lrn, SumAround, Resize)
def _folded(level: Level, op: Any, *args: Any, **options: object) -> Any:
    (first,) = (x.shape[0] for x in args if level.holds(x))
    joined = run(op, *[level.fold(x) if level.holds(x) else x for x in args], **options)
    return level.unfold(joined, first)


@batches(AveragePool, Unpool, Select)
def _linear_pooling(level: Level, op: type[Op], x: Array, call: Pooling, **options: Any) -> Any:
    if (taps := options.get("taps")) is not None:  # The examples share them.
        taps = fusion.force(taps)
        options["taps"] = runtime.module_of(taps).tile(taps, (level.size, *[1] * (taps.ndim - 1)))
    return _folded(level, op, x, call=call.of_samples(level.size * len(x)), **options)


@batches(MaxPool)
def _max_pool(level: Level, _: object, x: Array, call: Pooling) -> Any:
    """The result holds the pooling of all the examples, which knows where their maxima lie."""
    call = call.of_samples(level.size * len(x))
    joined = MaxPool.apply(level.fold(x), call=call)
    y: Any = level.hide(level.unfold(joined, len(x)), level.varies(x))
    joined._pooling, y._joined = call, joined
    return y


@batches(unpool)
def _unpool(level: Level, _: object, *args: Any) -> Any:
    *settings, x, pooled = args
    if not (level.holds(pooled) and hasattr(pooled, "_joined")) or shape_of(x) != pooled.shape:
        return None
    return level.unfold(run(unpool, *settings, level.fold(x), pooled._joined), len(pooled))


@batches(pool_indices)
def _pool_indices(level: Level, _: object, pooled: Any) -> Any:
    if not hasattr(pooled, "_joined"):
        return None
    return level.unfold(pool_indices(pooled._joined), len(pooled))


@batches(unpool_by_indices)
def _unpool_by_indices(level: Level, _: object, x: Any, indices: Any, size: Any) -> Any:
    return level.unfold(unpool_by_indices(level.fold(x), level.fold(indices), size), len(x))


@batches(top_k)
def _top_k(level: Level, _: object, x: Any, k: int, axis: int = -1) -> Any:
    return top_k(
        level.show(operand(x)), k, 1 + normalize_axis_index(axis, len(shape_of(x)), "top_k")
    )


@batches(RowNorm, GroupNorm)
def _norm(level: Level, op: type[Op], x: Array, w: Array, b: Array, **options: object) -> Any:
    if level.holds(w) or level.holds(b):
        return level.show(affine(op.apply(x, None, None, **options), w, b))
    if op is RowNorm:
        return op.apply(level.show(x), w, b, **options)
    return level.unfold(op.apply(level.fold(x), w, b, **options), len(x))


@batches(AddLowRank)
def _add_low_rank(level: Level, op: type[Op], y: Array, x: Array, *factors: Array) -> Any:
    if any(map(level.holds, factors)):
        return level.show(op.forward(np, y, x, *factors))
    return op.apply(level.stack(y), level.stack(x), *factors)


@batches(softmax_cross_entropy)
def _cross_entropy(
    level: Level, _: object, lhs: Any, rhs: Any, reduce_sum: bool = True, **options: Any
) -> Any:
    shape = shape_of(lhs)
    if len(shape) < 2 or shape_of(rhs) != shape[:1] + shape[2:]:
        return None
    terms = softmax_cross_entropy(level.fold(lhs), level.fold(rhs), False, **options)
    axes, share = tuple(range(1, len(shape))), level.size
    if (ignored := options.get("ignore_label")) is not None:  # Each has its own count of labels.
        counts = np.sum(level.stack(rhs) != ignored, axes, keepdims=True)
        share = (counts.sum() / np.maximum(counts, 1)).astype(terms.dtype)
    terms = level.unfold(terms, shape[0]) * share
    return terms.sum(axes) if reduce_sum else terms


@batches(ctc_loss)
def _ctc(level: Level, _: object, *args: Any, **options: Any) -> Any:
    given = inspect.signature(ctc_loss).bind(*args, **options).arguments
    reduction, shape = given.pop("reduction", "mean"), shape_of(given["targets"])
    rows = {k: v for k, v in given.items() if k not in ("blank", "zero_infinity") and v is not None}
    if reduction not in ("mean", "sum", "none") or len(shape) != 2:
        raise NotImplementedError
    try:
        given |= {name: level.fold(x) for name, x in rows.items()}
        losses = ctc_loss(**given, reduction="none")
    except ValueError:  # One example alone names the shapes as they were given.
        raise NotImplementedError from None
    losses = level.unfold(losses, shape[0])
    if reduction == "mean":
        return np.mean(
            losses / np.maximum(level.stack(rows.get("target_lengths", shape[1:])), 1), 1
        )
    return np.sum(losses, 1) if reduction == "sum" else losses


def _per_sample(level: Level, x: Any, samples: int, ndim: int) -> Any:
    """Folded, for a mask or the like whose first of ``ndim`` axes broadcasts to the samples."""
    if x is None:
        return None
    shape = (1,) * (ndim - len(shape_of(x))) + shape_of(x)
    if shape[0] == 1 and not level.holds(x):
        return x
    return level.fold(np.broadcast_to(operand(x), (samples, *shape[1:])))


@batches(attention, packed_attention)
def _attention(level: Level, function: Callable, *inputs: Any, **options: object) -> Any:
    samples = shape_of(inputs[0])[0]
    for name in options.keys() & {"mask", "bias", "positions"}:
        options[name] = _per_sample(level, options[name], samples, 2 if name == "positions" else 4)
    if options.get("lengths") is not None:
        options["lengths"] = level.fold(options["lengths"])
    return level.unfold(function(*map(level.fold, inputs), **options), samples)


@batches(rotary)
def _rotary(level: Level, _: object, x: Any, positions: Any = None, **options: Any) -> Any:
    samples = shape_of(x)[0]
    y = rotary(level.fold(x), _per_sample(level, positions, samples, 2), **options)
    return level.unfold(y, samples)


@batches(Gates)
def _gates(level: Level, _: object, *inputs: Array, cell: Cell) -> Any:
    samples = len(inputs[0])
    rows = [level.fold(np.broadcast_to(x, (samples, x.shape[1]))) for x in inputs]
    states = Gates.apply(*rows, cell=cell)
    return tuple(level.unfold(state, samples) for state in states)


@batches(Recurrence)
def _recurrence(level: Level, op: type[Op], *inputs: Any, stack: Stack, recorded: bool) -> Any:
    """Shared weights see a larger batch. With weights of its own each example goes step by step."""
    given: list[Any] = [each if each is None else operand(each) for each in inputs]
    x, h, c, *weights = given
    if any(map(level.holds, weights)):
        is_narrow = level.size >= _FEW_SEQUENCES and weights[1].size <= _WIDE_RECURRENCE
        if not (level.size >= x.shape[1] if runtime.active else is_narrow):
            raise NotImplementedError
        initial = or_zeros((h, c)[: stack.cell.states], len(x), weights)
        y, *finals = stack.forward(x.swapaxes(0, 1), initial, weights, None)
        return tuple(map(level.stack, (y.swapaxes(0, 1), *finals)))
    if steps := stack.steps:
        mask = runtime.module_of(steps.mask).tile(steps.mask, (1, level.size, 1))
        stack = stack._replace(steps=Steps(mask, steps.lengths and steps.lengths * level.size))
    h, c = (s if s is None else level.fold(s.swapaxes(0, 1)).swapaxes(0, 1) for s in (h, c))
    y, *finals = op.apply(level.fold(x), h, c, *weights, stack=stack, recorded=recorded)
    finals = [level.unfold(state.swapaxes(0, 1), len(x)).swapaxes(1, 2) for state in finals]
    return level.unfold(y, len(x)), *finals


@batches(FixedNorm)
def _fixed_norm(
    level: Level, _: object, x: Array, w: Array, b: Array, *fixed: object, **how: object
) -> Any:
    if not level.holds(w) and not level.holds(b):
        return _folded(level, FixedNorm, x, w, b, *fixed, **how)
    neutral = np.ones(w.shape, w.dtype), np.zeros(w.shape, w.dtype)
    return level.show(affine(FixedNorm.apply(x, *neutral, *fixed, **how), w, b))


_ROLES = {Convolve: "xwy", Deconvolve: "ywx", FilterGradient: "xyw"}
"""The part of the geometry that each op's two inputs and its result play."""


def _scaled(shape: Shape, axis: int, factor: int) -> Shape:
    return (*shape[:axis], shape[axis] * factor, *shape[axis + 1 :])


@batches(*_ROLES)
def _convolution(
    level: Level, op: type[Op], *inputs: Any, geometry: Geometry, **options: object
) -> Any:
    """Shared weights see a larger batch. With weights of its own, each example is a group."""
    roles, size = _ROLES[op], level.size
    grouped = op is FilterGradient or level.holds(inputs[1])
    sizes: dict[str, Any] = {role: _scaled(getattr(geometry, role), grouped, size) for role in "xy"}
    if grouped:
        sizes |= {"w": _scaled(geometry.w, 0, size), "groups": geometry.groups * size}

    def joined(x: Any, role: str) -> Array:
        if role == "w" or not grouped:
            return level.fold(x) if role in sizes else x
        return level.stack(x).swapaxes(0, 1).reshape(sizes[role])

    given = [*map(joined, inputs[:2], roles), *[None] * len(inputs[2:])]
    y = op.apply(*given, geometry=geometry._replace(**sizes), **options)
    shape = getattr(geometry, roles[2])
    if grouped and op is not FilterGradient:
        y = y.reshape(shape[0], size, *shape[1:]).swapaxes(0, 1)
    else:
        y = y.reshape(size, *shape)
    bias = inputs[2] if inputs[2:] else None
    return y if bias is None else y + level.show(operand(bias))
