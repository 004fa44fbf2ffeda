"""The arithmetic and memory traffic that an op's formula needs, worked out from shapes alone."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..ops.array.shape import Cast
from ..ops.linalg.matmul import Linear, MatMul, MatVec
from ..ops.math.reduce import Sum
from ..ops.nn import attention_ops, conv
from ..ops.nn.pooling.pool_ops import Pool
from ..ops.nn.recurrent import Recurrence
from ..ops.pointwise import Pointwise


class Cost(NamedTuple):
    """``flops`` is 0 for an op whose arithmetic is not counted."""

    flops: int = 0
    bytes: int = 0


def _size(value: object) -> int:
    return math.prod(getattr(value, "shape", (0,)))


def _bytes(values: Sequence[Any]) -> int:
    return sum(_size(value) * value.dtype.itemsize for value in values if hasattr(value, "dtype"))


def _product_flops(op: type, y: Any, inputs: Sequence[Any]) -> int:
    """Two per multiply-add, for the ops that are products of their first two inputs."""
    if issubclass(op, MatMul | MatVec | Linear):
        return 2 * _size(y) * np.shape(inputs[0])[-1]
    if issubclass(op, conv.FilterGradient):
        return 2 * _size(inputs[1]) * math.prod(y.shape[1:])
    if issubclass(op, conv.Convolve | conv.Deconvolve):
        features = y if issubclass(op, conv.Convolve) else inputs[0]
        return 2 * _size(features) * math.prod(np.shape(inputs[1])[1:])
    return 0


def _other_flops(op: type, y: Any, inputs: Sequence[Any], options: Mapping[str, Any]) -> int:
    if issubclass(op, Pool):
        return _size(y) * math.prod(options["call"].window.kernel)
    if issubclass(op, Sum):
        return _size(inputs[0])
    return _size(y) if issubclass(op, Pointwise) else 0


def _chain_flops(op: type, y: Any, inputs: Sequence[Any]) -> int:
    """The same for ops that are chains of products, whose backward pass costs twice as much."""
    if issubclass(op, attention_ops.Attention):  # Two products with every key, masked or not.
        return 4 * _size(y) * np.shape(inputs[-2])[-2]
    if issubclass(op, Recurrence):  # Each step meets every w and wr.
        return 2 * math.prod(y.shape[:2]) * sum(map(_size, [*inputs[3::3], *inputs[4::3]]))
    return 0


def forward(op: type, y: Any, inputs: Sequence[Any], options: dict[str, object]) -> Cost:
    """Each input is read once and the result is written once. A view moves nothing."""
    y = y[0] if type(y) is tuple else y
    flops = (
        _product_flops(op, y, inputs)
        or _chain_flops(op, y, inputs)
        or _other_flops(op, y, inputs, options)
    )
    return Cost(flops, 0 if getattr(op, "views", False) else _bytes([y, *inputs]))


def backward(node: Any) -> Cost:
    """``dy`` and the saved values are read once, and each gradient is written once."""
    op, record = node.__class__, node._record
    if record.saved is None:
        return Cost(0, _bytes([node, *record.edges]))
    (y, *inputs), options = record.saved, record.options
    y, wanted = y[0] if record.results else y, [vertex is not None for vertex in record.inputs]
    flops = (
        _product_flops(op, y, inputs) * sum(wanted[:2])
        or _chain_flops(op, y, inputs) * 2
        or _other_flops(op, y, inputs, options) * sum(wanted)
    )
    unread = set(op._unread(len(record.saved), record.constants))
    saved = [value for position, value in enumerate((y, *inputs)) if position not in unread]
    return Cost(flops, 0 if op.views else _bytes([node, *saved, *node._record.edges]))


def is_elementwise(op: type) -> bool:
    """Whether, with fusion on, the op leaves all of its work to a later kernel."""
    return issubclass(op, Pointwise | Cast)
