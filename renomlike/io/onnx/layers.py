"""Converters for convolution, pooling and normalisation."""

import math
from typing import Any

import numpy as np

from ...base.geometry import Geometry
from ...base.layout import Arrangement, Shape
from ...base.window import Window
from ...ops.nn.moments import affine
from ...ops.nn.upsample import Resize, Resizing
from .graph import Graph, Operand, Unsupported, Value


def _window(geometry: Geometry) -> Window:
    return Window(geometry.w[2:], geometry.stride, geometry.padding, geometry.dilation)


def _filter(
    graph: Graph,
    name: str,
    inputs: tuple,
    geometry: Geometry,
    kernel: Arrangement,
    **attributes: Any,
) -> Value:
    """ONNX correlates, so a kernel that we flip is stored flipped."""
    x, w, b = inputs
    if isinstance(w, Value):
        w = graph.slice(w, dict.fromkeys(kernel.flipped, slice(None, None, -1)))
    else:
        w = kernel.flip(w)
    return graph.add(
        name,
        x,
        w,
        *([] if b is None else [graph.reshape(b, b.shape[1:2])]),
        kernel_shape=geometry.w[2:],
        strides=geometry.stride,
        dilations=geometry.dilation,
        group=geometry.groups,
        **attributes,
    )


def convolve(
    graph: Graph, shape: Shape, *inputs: Any, geometry: Geometry, kernel: Arrangement
) -> Value:
    pads = geometry.padding + _window(geometry).end_padding(geometry.x[2:], shape[2:])
    return _filter(graph, "Conv", inputs, geometry, kernel, pads=pads)


def deconvolve(
    graph: Graph, shape: Shape, *inputs: Any, geometry: Geometry, kernel: Arrangement
) -> Value:
    usual = _window(geometry).input_size(geometry.y[2:])
    cuts = [p + n - m for p, n, m in zip(geometry.padding, usual, shape[2:], strict=True)]
    pads = geometry.padding + tuple(max(cut, 0) for cut in cuts)
    extra = tuple(max(-cut, 0) for cut in cuts)
    return _filter(
        graph, "ConvTranspose", inputs, geometry, kernel, pads=pads, output_padding=extra
    )


def pool(graph: Graph, shape: Shape, x: Value, call: Any) -> Value:
    window = call.window
    if len(window.kernel) > 3:
        raise Unsupported(
            f"its {len(window.kernel)} spatial axes (onnxruntime pools over 3 at most)"
        )
    ends = window.end_padding(x.shape[2:], shape[2:])
    sliding = {"kernel_shape": window.kernel, "strides": window.stride}
    if call.mode == "max":
        return graph.add("MaxPool", x, pads=window.padding + ends, **sliding)
    if any(ends):  # The zeros count in the average, even in a window that holds nothing else.
        x = graph.add("Pad", x, (0, 0, *window.padding, 0, 0, *ends))
    return graph.add("AveragePool", x, **sliding)


def resize(graph: Graph, shape: Shape, x: Value, resizings: tuple[Resizing, ...]) -> Value:
    for axis, resizing in enumerate(resizings, 2):
        if resizing.size != resizing.new_size:
            x = _resize_axis(graph, shape, x, axis, resizing)
    return x


def _resize_axis(graph: Graph, shape: Shape, x: Value, axis: int, resizing: Resizing) -> Value:
    matrix = Resize.forward(np, np.eye(resizing.size, dtype=np.float32)[None], (resizing,))[0]
    if (matrix.max(0) == 1).all():
        return graph.add("Gather", x, matrix.argmax(0).astype(np.int64), axis=axis)
    order = list(range(len(shape)))
    order[axis], order[-1] = order[-1], axis
    return graph.transpose(graph.add("MatMul", graph.transpose(x, *order), matrix), *order)


def lrn(graph: Graph, shape: Shape, x: Value, n: int, k: float, a: float, b: float) -> Operand:
    if a == 0 or b == 0:
        return x * k**-b
    size = n // 2 * 2 + 1
    images = graph.reshape(x, (*shape[:2], math.prod(shape[2:]), 1))
    # ONNX divides alpha by the size.
    return graph.reshape(graph.add("LRN", images, size=size, alpha=a * size, beta=b, bias=k), shape)


def fixed_norm(
    graph: Graph, shape: Shape, x: Any, w: Any, b: Any, mean: Any, variance: Any, epsilon: float
) -> Operand:
    if math.prod(w.shape[2:]) > 1:
        return affine(x - mean, w / np.sqrt(variance + epsilon), b)
    b = np.zeros(w.shape, np.float32) if b is None else b
    vectors = [graph.reshape(each, shape[1:2]) for each in (w, b, mean, variance)]
    return graph.add("BatchNormalization", x, *vectors, epsilon=epsilon)


def group_norm(
    graph: Graph, shape: Shape, x: Any, w: Any, b: Any, groups: int, epsilon: float
) -> Operand:
    grouped = shape[0], groups, math.prod(shape[1:]) // groups
    rows = row_norm(graph, grouped, graph.reshape(x, grouped), None, None, epsilon, True)
    return affine(graph.reshape(rows, shape), w, b)


def row_norm(
    graph: Graph, shape: Shape, x: Any, w: Any, b: Any, epsilon: float, centre: bool
) -> Operand:
    if not centre:
        return affine(x / np.sqrt(graph.add("ReduceMean", x * x, [-1]) + epsilon), w, b)
    w = np.ones(shape[-1], np.float32) if w is None else w
    return graph.add("LayerNormalization", x, w, *([] if b is None else [b]), epsilon=epsilon)
