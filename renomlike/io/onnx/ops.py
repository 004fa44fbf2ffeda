"""Each op in ONNX's operators.

A converter gets the graph, the shape of the op's result, and then the op's inputs and options. An
input is a `Value`, a constant array or None.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...base.layout import Shape
from ...core import Op
from ...ops.array import gather, index, windows
from ...ops.array import shape as moves
from ...ops.linalg import low_rank, matmul
from ...ops.math.convolve import Slide
from ...ops.math.extremes import Extreme
from ...ops.math.reduce import Sum
from ...ops.math.running import Cumprod, Cumsum, Prod, RunningLogSum, RunningMax
from ...ops.nn import activation, attention_ops, batch_norm, conv, lookup, rotary, softmax
from ...ops.nn.cells import Gates
from ...ops.nn.gelu import gelu
from ...ops.nn.lrn import lrn
from ...ops.nn.norm import GroupNorm, RowNorm
from ...ops.nn.pooling.pool_ops import AveragePool, MaxPool
from ...ops.nn.random import Masked, Reparameterized
from ...ops.nn.recurrent import Recurrence
from ...ops.nn.upsample import Resize
from ...ops.pointwise import Pointwise
from . import layers, sequences
from .graph import FLOAT, INT64, Graph, Operand, Unsupported, Value

TRAINING_ONLY = {
    Masked: "dropout is random, so use the rm.Dropout layer or pass inference=self.inference",
    Reparameterized: "sampling is random, so return the mean when self.inference is set",
    batch_norm.BatchNorm: "keep the layer in an attribute, so that it is switched to inference",
}


def _operator(name: str) -> Callable[..., Value]:
    """An operator that takes the op's inputs and options as they are."""
    return lambda graph, shape, *inputs, **options: graph.add(name, *inputs, **options)


def _formula(op: type[Op], graph: Graph, shape: Shape, *inputs: Any, **options: object) -> Any:
    return op.forward(np, *inputs, **options)


def _sigmoid(graph: Graph, shape: Shape, x: Operand) -> Operand:
    # onnxruntime's own is 0 below -18 and has few digits near there, which a logarithm shows.
    small = np.exp(-abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _gelu(graph: Graph, shape: Shape, x: Any, approximate: bool) -> Operand:
    if approximate:
        return gelu.forward(np, x, approximate)
    return x * (graph.add("Erf", x / math.sqrt(2)) + 1) * 0.5


def _linear(graph: Graph, shape: Shape, x: Operand, w: Operand, b: Operand | None) -> Operand:
    y = graph.add("MatMul", x, w)
    return y if b is None else y + graph.reshape(b, shape[-1:])


def _matvec(graph: Graph, shape: Shape, a: Operand, v: Operand) -> Operand:
    # Given the vector as it is, onnxruntime folds a transpose of a into the product wrongly.
    return graph.add("Squeeze", graph.add("MatMul", a, graph.reshape(v, (*v.shape, 1))), (-1,))


def _add_low_rank(
    graph: Graph, shape: Shape, y: Any, x: Any, a: Any, b: Any, scales: Any
) -> Operand:
    return y + graph.add("MatMul", graph.add("MatMul", x, a), low_rank.stacked(b, scales))


def _reduce(graph: Graph, name: str, x: Operand, axes: Shape, keepdims: bool) -> Value:
    return graph.add(f"Reduce{name}", x, axes, keepdims=int(keepdims), noop_with_empty_axes=1)


def _sum(
    graph: Graph, shape: Shape, x: Operand, axes: Shape, keepdims: bool, factor: float = 1.0
) -> Operand:
    is_mean = math.isclose(factor * math.prod(x.shape[axis] for axis in axes), 1)
    y = _reduce(graph, "Mean" if is_mean else "Sum", x, axes, keepdims)
    return y if is_mean or factor == 1 else y * factor


def _extreme(
    graph: Graph, result: Shape, x: Operand, axes: Shape, shape: Shape, sign: float
) -> Operand:
    return graph.reshape(_reduce(graph, "Max" if sign > 0 else "Min", x, axes, True), shape)


def _running(ufunc: np.ufunc, graph: Graph, shape: Shape, x: Operand, axis: int = -1) -> Operand:
    """Each round doubles the run that an element is the total of."""
    for run in (2**k for k in range((shape[axis] - 1).bit_length())):
        done, late, early = (graph.slice(x, {axis: part}) for part in np.s_[:run, run:, :-run])
        x = graph.add("Concat", done, ufunc(late, early), axis=axis)
    return x


def _slide(graph: Graph, shape: Shape, a: Operand, v: Operand, full: bool, method: str) -> Operand:
    images = (graph.reshape(x, (1, 1, *x.shape)) for x in (a, v))
    pads = [(n - 1) * full for n in v.shape] * 2
    return graph.reshape(graph.add("Conv", *images, pads=pads), shape)


def _spelt_out(index: Any, ndim: int) -> list[Any]:
    """A basic index without its ellipsis."""
    parts = list(index) if isinstance(index, tuple) else [index]
    if ... in parts:
        at = parts.index(...)
        parts[at : at + 1] = [slice(None)] * (ndim - len(parts) + parts.count(None) + 1)
    return parts


def _by_axis(index: Any, ndim: int) -> dict[int, Any]:
    """A basic index's ints and slices by axis, without the slices that take everything."""
    parts = [part for part in _spelt_out(index, ndim) if part is not None]
    return {axis: part for axis, part in enumerate(parts) if part != slice(None)}


def _slice(graph: Graph, shape: Shape, x: Operand, index: Any) -> Operand:
    # No length is written down, because one that is clamped to the batch size is not linear in it.
    parts = _by_axis(index, len(x.shape))
    for axis, part in parts.items():  # ONNX would move such a start to 0, where NumPy gives none.
        if isinstance(part, slice) and (part.step or 1) < 0 and (part.start or 0) < -x.shape[axis]:
            raise Unsupported("a backward slice that starts before the first element")
    dropped = [axis for axis, part in parts.items() if isinstance(part, int)]
    kept = [part for part in _spelt_out(index, len(x.shape)) if not isinstance(part, int)]
    added = [axis for axis, part in enumerate(kept) if part is None]
    x = graph.slice(x, parts | {a: slice(parts[a], parts[a] + 1 or None) for a in dropped})
    for operator, axes in (("Squeeze", dropped), ("Unsqueeze", added)):
        x = graph.add(operator, x, axes) if axes else x
    return x


def _stack(graph: Graph, _: Shape, *parts: Any, axis: int) -> Value:
    return graph.add("Concat", *[graph.add("Unsqueeze", x, (axis,)) for x in parts], axis=axis)


def _roll(graph: Graph, shape: Shape, x: Operand, shifts: Shape) -> Operand:
    for axis, shift in enumerate(shifts):
        if shift:
            cut = -shift if abs(shift) <= shape[axis] else -shift % max(shape[axis], 1)
            ends = [graph.slice(x, {axis: part}) for part in np.s_[cut:, :cut]]
            x = graph.add("Concat", *ends, axis=axis)
    return x


def _windows(graph: Graph, shape: Shape, x: Operand, axes: Shape, widths: Shape) -> Operand:
    for axis, width in zip(axes, widths, strict=True):
        shifted = [graph.slice(x, {axis: slice(k, k + 1 - width or None)}) for k in range(width)]
        x = _stack(graph, shape, *shifted, axis=-1)
    return x


def _unslice(graph: Graph, result: Shape, values: Any, index: Any, shape: Shape) -> Operand:
    pads = np.zeros((2, len(shape)), np.int64)
    for axis, part in _by_axis(index, len(shape)).items():
        if not isinstance(part, slice) or part.step not in (None, 1):
            raise Unsupported("writing to anything but a block")
        start, stop, _ = part.indices(shape[axis])
        pads[:, axis] = start, shape[axis] - max(stop, start)
    block = tuple(np.subtract(shape, pads.sum(0)).tolist())
    return graph.add("Pad", graph.reshape(values, block), pads.ravel())


def _assign(graph: Graph, shape: Shape, x: Any, values: Operand, index: Any) -> Operand:
    ones = graph.add("Expand", np.ones((), np.float32), values.shape)
    placed: Any = _unslice(graph, shape, values, index, shape)
    return np.where(_unslice(graph, shape, ones, index, shape) > 0, placed, x)


def _scatter(
    graph: Graph, result: Shape, values: Operand, ids: Operand, view: Shape, shape: Shape
) -> Operand:
    spread = view[0], ids.shape[1], view[2]
    zeros = graph.add("Expand", np.zeros((), np.float32), view)
    given = graph.add("Expand", graph.cast(ids, INT64), spread), graph.reshape(values, spread)
    return graph.reshape(
        graph.add("ScatterElements", zeros, *given, axis=1, reduction="add"), shape
    )


def _gather(
    graph: Graph, result: Shape, x: Operand, ids: Operand, view: Shape, shape: Shape
) -> Operand:
    x, ids = graph.reshape(x, view), graph.cast(ids, INT64)
    if ids.shape[0] == ids.shape[2] == 1:
        return graph.reshape(graph.add("Gather", x, ids.ravel(), axis=1), shape)
    ids = np.broadcast_to(ids, (view[0], ids.shape[1], view[2]))
    return graph.reshape(graph.add("GatherElements", x, ids, axis=1), shape)


def _lookup(graph: Graph, shape: Shape, w: Operand, ids: Operand) -> Operand:
    if isinstance(ids, Value):
        graph.table_rows = min(graph.table_rows or w.shape[0], w.shape[0])
    return graph.add("Gather", w, graph.reshape(graph.cast(ids, INT64), shape[:-1]), axis=0)


_CONVERTERS: dict[Any, Callable[..., Any]] = {
    activation.relu: _operator("Relu"),
    activation.sigmoid: _sigmoid,
    gelu: _gelu,
    softmax.softmax: _operator("Softmax"),
    softmax.log_softmax: _operator("LogSoftmax"),
    softmax.logsumexp: lambda graph, _, x, **how: _reduce(graph, "LogSumExp", x, **how),
    Sum: _sum,
    Extreme: _extreme,
    Cumsum: lambda graph, _, x, axis: graph.add("CumSum", x, np.array(axis, np.int64)),
    Cumprod: functools.partial(_running, np.multiply),
    RunningMax: functools.partial(_running, np.maximum),
    RunningLogSum: functools.partial(_running, np.logaddexp),
    Prod: lambda graph, _, x: _reduce(graph, "Prod", x, (-1,), False),
    Slide: _slide,
    matmul.MatMul: _operator("MatMul"),
    matmul.MatVec: _matvec,
    matmul.Linear: _linear,
    low_rank.AddLowRank: _add_low_rank,
    moves.Reshape: lambda graph, result, x, shape: graph.reshape(x, result),
    moves.Transpose: lambda graph, _, x, axes: graph.transpose(x, *axes),
    moves.BroadcastTo: lambda graph, result, x, shape: graph.add("Expand", x, result),
    moves.Roll: _roll,
    moves.Cast: lambda graph, _, x, dtype: graph.cast(x, FLOAT),
    moves.Concatenate: _operator("Concat"),
    moves.Stack: _stack,
    index.Slice: _slice,
    index.Unslice: _unslice,
    index.Assign: _assign,
    index.Put: lambda *inputs, last, **options: _scatter(*inputs, **options),
    windows.Windows: _windows,
    gather.Gather: _gather,
    gather.Scatter: _scatter,
    lookup.lookup: _lookup,
    lookup.embedding: _lookup,
    conv.Convolve: layers.convolve,
    conv.Deconvolve: layers.deconvolve,
    MaxPool: layers.pool,
    AveragePool: layers.pool,
    Resize: layers.resize,
    lrn: layers.lrn,
    batch_norm.FixedNorm: layers.fixed_norm,
    RowNorm: layers.row_norm,
    GroupNorm: layers.group_norm,
    Gates: sequences.gates,
    Recurrence: sequences.recurrence,
    attention_ops.Attention: sequences.attention,
    attention_ops.PackedAttention: sequences.packed_attention,
    rotary.Rotate: sequences.rotate,
}


def converter_for(op: type) -> Callable[..., Any] | None:
    """Any other elementwise op, a user's too, is converted by tracing its formula."""
    if op in _CONVERTERS:
        return _CONVERTERS[op]
    return functools.partial(_formula, op) if issubclass(op, Pointwise) else None
