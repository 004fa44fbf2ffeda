"""Converters for recurrent layers and attention."""

import itertools
from typing import Any

import numpy as np

from ...base.layout import Shape
from ...base.weighting import Weighting
from ...ops.nn.attention_ops import Heads
from ...ops.nn.cells import Cell, split_bias
from ...ops.nn.rotary import Rotate, Turn, pair_columns
from .graph import BOOL, FLOAT, Graph, Operand, Unsupported, Value

# The operator, and our gate blocks in its order.
_CELLS = {"lstm": ("LSTM", [2, 3, 1, 0]), "gru": ("GRU", [0, 1, 2])}
_ACTIVATIONS = {"tanh": "Tanh", "sigmoid": "Sigmoid", "relu": "Relu", "leaky_relu": "LeakyRelu"}
_SWAP_MIDDLE = (0, 2, 1, 3)


def gates(graph: Graph, shape: Shape, *inputs: Any, cell: Cell) -> list[Value]:
    """One step, traced from the cell's own formula."""
    blocks: list[Any] = []
    for x in inputs:
        count = x.shape[1] // shape[1]
        if isinstance(x, Value):
            blocks.append(graph.split(x, count, 1) if count > 1 else [x])
        else:
            blocks.append(np.split(x, count, 1))
    return cell.step(*blocks)


def _layer_weights(weights: tuple, order: list[int]) -> list[np.ndarray]:
    """W, R and B from (w, wr, b) for each direction."""

    def rows(matrix: np.ndarray) -> np.ndarray:
        blocks = np.split(matrix.T, len(order))
        return np.concatenate([blocks[k] for k in order])

    zeros = np.zeros((1, weights[0].shape[1]), np.float32)
    pairs = [[zeros if b is None else b for b in split_bias(both)] for both in weights[2::3]]
    biases = [np.concatenate([rows(b).ravel() for b in pair]) for pair in pairs]
    return [*(np.stack([rows(w) for w in weights[k::3]]) for k in (0, 1)), np.stack(biases)]


def recurrence(
    graph: Graph,
    shape: Shape,
    x: Operand,
    h: Operand,
    c: Operand,
    *weights: Any,
    stack: Any,
    recorded: bool,
) -> list[Value]:
    if stack.steps is not None:
        raise Unsupported("its per-sample lengths")
    if any(isinstance(weight, Value) for weight in weights):
        raise Unsupported("weights that depend on the input")
    cell, sides = stack.cell, stack.directions
    operator, order = _CELLS.get(cell.name, ("RNN", [0]))
    attributes = {
        "hidden_size": shape[2] // sides,
        "direction": "bidirectional" if sides == 2 else "forward",
    }
    if operator == "GRU":
        attributes["linear_before_reset"] = 1
    elif operator == "RNN":
        attributes["activations"] = [_ACTIVATIONS[cell.name]] * sides
        if cell.name == "leaky_relu":
            attributes["activation_alpha"] = [cell.slope] * sides

    x, finals = graph.transpose(x, 1, 0, 2), []
    for start in range(0, len(weights) // 3, sides):
        own = {0: slice(start, start + sides)}
        initial = [each if each is None else graph.slice(each, own) for each in (h, c)]
        matrices = _layer_weights(weights[3 * start : 3 * (start + sides)], order)
        y, *final = graph.add_several(
            operator, 1 + cell.states, x, *matrices, None, *initial[: cell.states], **attributes
        )
        x = graph.reshape(graph.transpose(y, *_SWAP_MIDDLE), (shape[1], shape[0], shape[2]))
        finals.append(final)
    states = [graph.add("Concat", *layers, axis=0) for layers in zip(*finals, strict=True)]
    return [graph.transpose(x, 1, 0, 2), *states]


def _attend(
    graph: Graph, qkv: list[Any], bias: Operand | None, shape: Shape, heads: Heads, how: Weighting
) -> Value:
    """Attention whose scores have this shape."""
    if how.dropout:
        raise Unsupported("its dropout")
    q, k, v = qkv
    if heads[0] != heads[1]:
        shared = np.arange(heads[0]) // (heads[0] // heads[1])
        k, v = (graph.add("Gather", x, shared, axis=1) for x in (k, v))
    scores = graph.add("MatMul", q, graph.transpose(k, 0, 1, 3, 2)) * how.scale
    scores = scores if bias is None else scores + bias
    traced = isinstance(how.mask, Value)
    seen = (how._replace(mask=None) if traced else how).seen(np, shape)
    if traced:
        seen = graph.cast(how.mask, BOOL) & (True if seen is None else seen)
        sees_any = graph.add("ReduceMax", graph.cast(seen, FLOAT), [-1]) > 0
    elif seen is None:
        return graph.add("MatMul", graph.add("Softmax", scores, axis=-1), v)
    else:
        sees_any = seen.any(-1, keepdims=True)
    # A query that sees no key gives zeros, not NaN.
    scores = np.where(seen | ~sees_any, scores, -np.inf)
    y = graph.add("MatMul", graph.add("Softmax", scores, axis=-1), v)
    return y if not traced and sees_any.all() else y * graph.cast(sees_any, FLOAT)


def attention(
    graph: Graph,
    shape: Shape,
    q: Operand,
    k: Operand,
    v: Operand,
    bias: Operand | None,
    heads: Heads,
    how: Weighting,
) -> Value:
    return _attend(graph, [q, k, v], bias, (*shape[:3], k.shape[2]), heads, how)


def packed_attention(
    graph: Graph, shape: Shape, x: Value, bias: Operand | None, heads: Heads, how: Weighting
) -> Value:
    (samples, steps, width), edges = shape, np.cumsum([0, *heads, heads[1]]).tolist()
    parts = graph.reshape(x, (samples, steps, edges[-1], width // heads[0]))
    parts = graph.transpose(parts, *_SWAP_MIDDLE)
    qkv = [graph.slice(parts, {1: slice(*ends)}) for ends in itertools.pairwise(edges)]
    y = _attend(graph, qkv, bias, (samples, heads[0], steps, steps), heads, how)
    return graph.reshape(graph.transpose(y, *_SWAP_MIDDLE), shape)


def rotate(graph: Graph, shape: Shape, x: Value, positions: np.ndarray, turn: Turn) -> Value:
    """Each column mixes with its partner, by factors that the op gives for unit inputs."""
    first, second = pair_columns(len(turn.frequencies), turn.interleaved)
    columns = np.arange(shape[-1]).reshape(turn.packed[1] if turn.packed else 1, -1)
    partners = columns.copy()
    partners[:, first], partners[:, second] = columns[:, second], columns[:, first]
    leads = (partners >= columns).ravel()
    ones = np.ones((len(positions), *[1] * (len(shape) - 3), *shape[-2:]), np.float32)
    a, b = (Rotate.on(ones * unit, positions=positions, turn=turn) for unit in (leads, ~leads))
    partner = graph.add("Gather", x, partners.ravel(), axis=-1)
    return x * np.where(leads, a, b) + partner * np.where(leads, b, a)
