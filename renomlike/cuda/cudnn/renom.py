"""ReNom's descriptors and ``cu*`` calls, with its spellings, over the methods of `Handle`.

Inputs are GPUValues or Nodes. Results go into values that the caller made, so each call checks
their shapes and types first; cuDNN itself only ever writes to memory of ours.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ...base.dtypes import FLOAT32, is_float, promote
from ...base.layout import Shape
from ...base.types import Sizes
from ..gpuvalue import GPUValue, get_gpu
from ..runtime import cupy
from . import Handle

Value = Any  # A GPUValue, or a Node, which this package cannot import.


class ConvolutionDescriptor:
    """``ConvolutionDescriptor(padding, stride, [dilation,] precision)``: a window.

    Example:
        >>> rm.cuda.ConvolutionDescriptor((1, 1), (2, 2), np.float32).window
        ((2, 2), (1, 1), 1)
    """

    def __init__(
        self, padding: Sizes, stride: Sizes, dilation: Any = 1, precision: Any = None
    ) -> None:
        if precision is None:
            dilation, precision = 1, dilation
        self.window = stride, padding, dilation
        self.dtype = _float_type("ConvolutionDescriptor", precision)


class FilterDescriptor:
    """The shape, (O, C, ...), and the type of a convolution's w."""

    def __init__(self, shape: Shape, precision: DTypeLike) -> None:
        self.shape, self.dtype = tuple(shape), _float_type("FilterDescriptor", precision)


class PoolingDescriptor:
    """A pooling window. ``pool_mode`` is 0 for the maximum and 1 for the average."""

    def __init__(self, kernel: Sizes, padding: Sizes, stride: Sizes, pool_mode: int) -> None:
        sizes = [
            tuple(map(int, n)) if np.iterable(n) else int(n) for n in (kernel, stride, padding)
        ]
        self.settings = *sizes, "average" if _mode("PoolingDescriptor", pool_mode) else "max"


class LRNDescriptor(NamedTuple):
    """The settings of `Lrn`, in another order."""

    n: int
    a: float
    b: float
    k: float


createConvplutionDescriptor = ConvolutionDescriptor
createFilterDescriptor = FilterDescriptor
createPoolingDescriptor = PoolingDescriptor


def _float_type(name: str, precision: DTypeLike) -> np.dtype:
    if not isinstance(precision, type | str | np.dtype) or not is_float(np.dtype(precision)):
        raise TypeError(f"{name}: precision is {precision!r}; pass a float type, like rm.precision")
    return np.dtype(precision)


def _mode(name: str, mode: int) -> bool:
    if mode not in (0, 1):
        raise ValueError(f"{name}: the mode is {mode!r} but must be 0 or 1")
    return bool(mode)


def _inputs(name: str, handle: Handle, **values: Value) -> list[GPUValue]:
    """The values on the device, checked to have one float type."""
    if not isinstance(handle, Handle):
        raise TypeError(f"{name}: got a {type(handle).__name__} for a handle; use cudnn_handler()")
    found = [get_gpu(_array(name, label, value)) for label, value in values.items()]
    if any(value.dtype != found[0].dtype or not is_float(value.dtype) for value in found):
        types = ", ".join(f"{label} is {v.dtype}" for label, v in zip(values, found, strict=True))
        raise TypeError(f"{name}: {types}; give them one float type")
    return found


def _array(name: str, label: str, value: Value) -> Value:
    if not isinstance(value, GPUValue | np.ndarray):
        raise TypeError(f"{name}: {label} is a {type(value).__name__}; pass a GPUValue or a Node")
    return value


def _write(name: str, **pairs: tuple[Value, GPUValue]) -> None:
    """Copy each result into the caller's value, once all of those are known to fit."""
    for label, (target, result) in pairs.items():
        if not hasattr(target, "copy_from") or getattr(target, "_read_only", False):
            raise TypeError(
                f"{name}: cannot write to {label}; make it with GPUValue(shape=...) or "
                "empty_like_me()"
            )
        if target.shape != result.shape:
            raise ValueError(f"{name}: {label} is {target.shape} but must be {result.shape}")
        if target.dtype != result.dtype:
            raise TypeError(f"{name}: {label} is {target.dtype} but must be {result.dtype}")
    for target, result in pairs.values():
        target.copy_from(result)


def _shaped_like(target: Value, vector: GPUValue) -> tuple[Value, GPUValue]:
    """A pair for `_write`. One value a channel may come as (C,) or as (1, C, 1, 1)."""
    fits = getattr(target, "size", None) == vector.size
    return target, vector.reshape(target.shape) if fits else vector


# ---- Convolution ----


def _flipped(w: GPUValue) -> GPUValue:
    return w[:, :, *[slice(None, None, -1)] * (w.ndim - 2)]


def _check_filter(
    name: str, conv: ConvolutionDescriptor, filter: FilterDescriptor, w: Value
) -> None:
    if not (isinstance(conv, ConvolutionDescriptor) and isinstance(filter, FilterDescriptor)):
        raise TypeError(f"{name}: after the handle come a Convolution- and a FilterDescriptor")
    if w.shape != filter.shape or w.ndim < 3:
        raise ValueError(f"{name}: w is {w.shape} but its descriptor says {filter.shape}")
    if not w.dtype == filter.dtype == conv.dtype:
        raise TypeError(
            f"{name}: w is {w.dtype} but the descriptors say {conv.dtype}, {filter.dtype}"
        )


def cuConvolutionForward(
    handle: Handle,
    conv: ConvolutionDescriptor,
    filter: FilterDescriptor,
    x: Value,
    w: Value,
    y: Value,
) -> None:
    """Write the convolution of x and w to y. The kernel is flipped, as in `Conv2d`."""
    name = "cuConvolutionForward"
    x, w = _inputs(name, handle, x=x, w=w)
    _check_filter(name, conv, filter, w)
    _write(name, y=(y, handle.convolution_forward(x, _flipped(w), *conv.window)))


def cuConvolutionBackwardData(
    handle: Handle,
    conv: ConvolutionDescriptor,
    filter: FilterDescriptor,
    w: Value,
    dy: Value,
    dx: Value,
) -> None:
    """Write the gradient of x to dx. It is also the forward pass of `Deconv2d`."""
    name = "cuConvolutionBackwardData"
    w, dy = _inputs(name, handle, w=w, dy=dy)
    _check_filter(name, conv, filter, w)
    shape = _array(name, "dx", dx).shape
    _write(name, dx=(dx, handle.convolution_backward_data(dy, _flipped(w), shape, *conv.window)))


def cuConvolutionBackwardFilter(
    handle: Handle,
    conv: ConvolutionDescriptor,
    filter: FilterDescriptor,
    x: Value,
    dy: Value,
    dw: Value,
) -> None:
    """Write the gradient of w to dw."""
    name = "cuConvolutionBackwardFilter"
    x, dy = _inputs(name, handle, x=x, dy=dy)
    _check_filter(name, conv, filter, _array(name, "dw", dw))
    _write(
        name, dw=(dw, _flipped(handle.convolution_backward_filter(x, dy, dw.shape, *conv.window)))
    )


def cuConvolutionBackwardBias(handle: Handle, dy: Value, db: Value) -> None:
    """Write the sum of dy over all axes but its channels to db."""
    name = "cuConvolutionBackwardBias"
    (dy,) = _inputs(name, handle, dy=dy)
    _write(name, db=_shaped_like(db, cusum(dy, (0, *range(2, dy.ndim)), keepdims=True)))


def cuConvolutionBackward(
    handle: Handle,
    conv: ConvolutionDescriptor,
    filter: FilterDescriptor,
    x: Value,
    w: Value,
    dy: Value,
    dw: Value,
    db: Value,
    dx: Value,
) -> None:
    """Write all three gradients. db may be None."""
    cuConvolutionBackwardFilter(handle, conv, filter, x, dy, dw)
    cuConvolutionBackwardData(handle, conv, filter, w, dy, dx)
    if db is not None:
        cuConvolutionBackwardBias(handle, dy, db)


# ---- Pooling, LRN and softmax ----


def cuPoolingForward(handle: Handle, pool: PoolingDescriptor, x: Value, y: Value) -> None:
    """Write the pooled x to y."""
    name = "cuPoolingForward"
    _write(name, y=(y, handle.pooling_forward(*_inputs(name, handle, x=x), *pool.settings)))


def cuPoolingBackward(
    handle: Handle, pool: PoolingDescriptor, x: Value, y: Value, dy: Value, dx: Value
) -> None:
    """Write the gradient of x to dx."""
    name = "cuPoolingBackward"
    images = _inputs(name, handle, x=x, y=y, dy=dy)
    _write(name, dx=(dx, handle.pooling_backward(*images, *pool.settings)))


def cuLocalResponseNormalizationForward(
    handle: Handle, lrn: LRNDescriptor, x: Value, y: Value
) -> None:
    """Write what `Lrn` gives to y."""
    name = "cuLocalResponseNormalizationForward"
    _write(name, y=(y, handle.lrn_forward(*_inputs(name, handle, x=x), **lrn._asdict())))


def cuLocalResponseNormalizationBackward(
    handle: Handle, lrn: LRNDescriptor, x: Value, y: Value, dx: Value, dy: Value
) -> None:
    """Write the gradient of x to dx, which here comes before dy."""
    name = "cuLocalResponseNormalizationBackward"
    images = _inputs(name, handle, x=x, y=y, dy=dy)
    _write(name, dx=(dx, handle.lrn_backward(*images, **lrn._asdict())))


def _classes(name: str, value: GPUValue, mode: int) -> GPUValue:
    return value if _mode(name, mode) else value.reshape(len(value), -1)


def cuSoftmaxForward(handle: Handle, x: Value, y: Value, mode: int = 1) -> None:
    """Write the softmax of x to y: over axis 1, or with ``mode=0`` over each whole sample."""
    name = "cuSoftmaxForward"
    (x,) = _inputs(name, handle, x=x)
    _write(name, y=(y, handle.softmax_forward(_classes(name, x, mode)).reshape(x.shape)))


def cuSoftmaxBackward(handle: Handle, y: Value, dy: Value, dx: Value, mode: int = 1) -> None:
    """Write the gradient of x to dx."""
    name = "cuSoftmaxBackward"
    values = [_classes(name, value, mode) for value in _inputs(name, handle, y=y, dy=dy)]
    _write(name, dx=(dx, handle.softmax_backward(*values).reshape(y.shape)))


# ---- Batch norm ----


def _vectors(name: str, handle: Handle, x: GPUValue, mode: int, **values: Value) -> list[GPUValue]:
    """Values with an entry for each statistic, in the shape that tells the handle the mode."""
    shape = (1, *x.shape[1:2], *((1,) * len(x.shape[2:]) if _mode(name, mode) else x.shape[2:]))
    vectors = _inputs(name, handle, **values)
    for label, vector in zip(values, vectors, strict=True):
        if vector.size != math.prod(shape):
            raise ValueError(
                f"{name}: {label} is {vector.shape}, but x {x.shape} needs {shape} in mode {mode}"
            )
    return [vector.reshape(shape) for vector in vectors]


def cuBatchNormalizatoinForward(
    handle: Handle,
    x: Value,
    mov_m: Value,
    mov_v: Value,
    w: Value,
    b: Value,
    y: Value,
    mean: Value,
    sq_var: Value,
    momentum: float = 0.0,
    mode: int = 0,
    inference: bool = False,
    eps: float = 1e-5,
) -> None:
    """Write the batch norm of x to y. ``mode`` is 0 for statistics per element, 1 per channel.

    In training, ``mean`` and ``sq_var`` get the batch's mean and 1 / std, and the running mean and
    variance, ``mov_m`` and ``mov_v``, move towards the batch's by the fraction ``momentum``. With
    ``inference`` those two are used, and only y is written.
    """
    name = "cuBatchNormalizatoinForward"
    (x,) = _inputs(name, handle, x=x)
    w, b, *running = _vectors(name, handle, x, mode, w=w, b=b, mov_m=mov_m, mov_v=mov_v)
    if inference:
        _write(name, y=(y, handle.batch_norm_inference(x, w, b, *running, eps)))
        return
    running = [GPUValue(value, dtype=promote(x.dtype, FLOAT32)) for value in running]
    moved = [value._array for value in running]
    results = handle._batch_norm_forward(x._array, w._array, b._array, eps, moved, momentum)
    normalized, *statistics = map(GPUValue._wrap, results)
    targets = {"mean": mean, "sq_var": sq_var, "mov_m": mov_m, "mov_v": mov_v}
    pairs = map(_shaped_like, targets.values(), statistics + running)
    _write(name, y=(y, normalized), **dict(zip(targets, pairs, strict=True)))


def cuBatchNormalizatoinBackward(
    handle: Handle,
    x: Value,
    w: Value,
    dy: Value,
    mean: Value,
    sq_var: Value,
    dx: Value,
    dw: Value,
    db: Value,
    mode: int = 0,
) -> None:
    """Write the three gradients, given the ``mean`` and ``sq_var`` of the forward call."""
    name = "cuBatchNormalizatoinBackward"
    x, dy = _inputs(name, handle, x=x, dy=dy)
    vectors = _vectors(name, handle, x, mode, w=w, mean=mean, sq_var=sq_var)
    of_x, of_w, of_b = handle.batch_norm_backward(dy, x, *vectors)
    _write(name, dx=(dx, of_x), dw=_shaped_like(dw, of_w), db=_shaped_like(db, of_b))


# ---- Elementwise calls, which need no handle ----


def cu_add_bias(b: Value, y: Value) -> None:
    """Add one value for each channel to y, in place."""
    b, image = get_gpu(b), get_gpu(y)
    if image.shape[1:2] != (b.size,):
        raise ValueError(f"cu_add_bias: b is {b.shape} but y is {y.shape}; give one per channel")
    _write("cu_add_bias", y=(y, image + b.reshape(-1, *[1] * (image.ndim - 2))))


def cuadd(a: Value, b: Value, out: Value) -> None:
    """Write ``a + b`` to ``out``."""
    _write("cuadd", out=(out, get_gpu(a) + get_gpu(b)))


def cucross_entropy(p: Value, t: Value, out: Value) -> None:
    """Write ``t * log(p)`` to ``out``; it is 0 where t is 0."""
    p, t = get_gpu(p), get_gpu(t)
    _write("cucross_entropy", out=(out, t * np.log(p + (t == 0))))


def curelu_foward(x: Value, y: Value) -> None:
    """Write ``max(x, 0)`` to y."""
    _write("curelu_foward", y=(y, np.maximum(get_gpu(x), 0)))


def cusum(x: Value, axis: int | Shape | None = None, keepdims: bool = False) -> GPUValue:
    """The sum of x, by default of all its elements."""
    return GPUValue._wrap(cupy.sum(get_gpu(x)._array, axis, keepdims=keepdims))
