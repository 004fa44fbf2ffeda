"""Unpooling: a pooling's backward pass, used going forward."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ....base.types import Sizes
from ....base.window import per_axis
from ....core import Node
from ....core.interception import interceptable
from ....cpu.pool import from_memory, to_memory
from ....cuda import arrays, runtime
from ....cuda.gpuvalue import GPUValue
from ....cuda.lowering import fusion
from ...ids import as_ids
from .places import Place
from .pool import image_shape, recent
from .pool_ops import Pool, Pooling, Unpool


def _pooling_of(node: Any) -> Pooling | None:
    call = getattr(node, "_pooling", None)
    if call is None and isinstance(node, Pool) and node._record.inputs:
        return node._record.options["call"]
    return call


def _made_by(name: str, mode: str, pooled: Any) -> Pooling:
    """The call that gave this result."""
    call = _pooling_of(pooled)
    if call is None or call.mode != mode:
        raise TypeError(
            f"{name}: needs the very Node that {mode} pooling returned, but got "
            f"{f'that of {call.mode} pooling' if call else type(pooled).__name__}; keep that Node "
            "and pass it here"
        )
    return call


def _taps(call: Pooling, pooled: Any) -> Any:
    if call.mode == "average":
        return None
    return call.taps(pooled._record.extra if pooled._extra is None else pooled._extra)


def _nearest_average(name: str, x: ArrayLike, shape: tuple) -> Pooling:
    nodes = [x] if isinstance(x, Node) else []
    seen: set[int] = set()
    for node in nodes:
        call = _pooling_of(node)
        if call and call.mode == "average" and call.pooled[1:] == shape[1:]:
            return call.of_samples(shape[0])  # Under `vmap` the history has all the examples.
        edges = {id(edge): edge for edge in node._record.edges if id(edge) not in seen}
        seen.update(edges)
        nodes.extend(edges.values())
    if shape not in recent.averages:
        raise ValueError(
            f"{name}: no average pooling gave a result of x's shape, {shape}; pass that result "
            "as prev_pool, or use rm.upsample"
        )
    return recent.averages[shape]


@interceptable
def unpool(name: str, mode: str, rank: int | None, x: ArrayLike, prev_pool: Node | None) -> Node:
    """Either unpooling; ``name`` is the function or layer to blame."""
    shape = image_shape(name, x, rank)
    if mode == "average" and prev_pool is None:
        call = _nearest_average(name, x, shape)
    else:
        call = _made_by(name, mode, prev_pool)
    if shape != call.pooled:
        raise ValueError(f"{name}: x is {shape} but prev_pool is {call.pooled}; make them equal")
    return Unpool.apply(x, call=call, taps=_taps(call, prev_pool))


def max_unpoolnd(x: ArrayLike, prev_pool: Node) -> Node:
    """Put each value where a max pooling found its maximum, and zeros elsewhere. Overlaps add.

    ``prev_pool`` is that pooling's result, with or without history. x has the same shape, and the
    result has the shape of the pooling's input.

    Example:
        >>> pooled = rm.max_poolnd(np.array([[[1, 5, 4, 2]]]), 2, 2)
        >>> rm.max_unpoolnd(np.array([[[7, 8]]]), pooled).tolist()
        [[[0.0, 7.0, 8.0, 0.0]]]
    """
    return unpool("max_unpoolnd", "max", None, x, prev_pool)


def average_unpoolnd(x: ArrayLike, prev_pool: Node | None = None) -> Node:
    """Share each value evenly over its window of an average pooling. Overlaps add.

    ``prev_pool`` is that pooling's result, and has x's shape. By default it is the nearest such
    result in x's history or, failing that, the latest one that this thread made.

    Example:
        >>> rm.average_unpoolnd(rm.average_poolnd(np.array([[[1, 3, 4, 4]]]), 2, 2)).tolist()
        [[[1.0, 1.0, 2.0, 2.0]]]
    """
    return unpool("average_unpoolnd", "average", None, x, prev_pool)


def max_unpool2d(x: ArrayLike, prev_pool: Node) -> Node:
    """`max_unpoolnd` of (N, C, H, W).

    Example:
        >>> pooled = rm.max_pool2d(np.array([[[[1, 2], [4, 3]]]]), 2)
        >>> rm.max_unpool2d(pooled, pooled).tolist()
        [[[[0.0, 0.0], [4.0, 0.0]]]]
    """
    return unpool("max_unpool2d", "max", 2, x, prev_pool)


def average_unpool2d(x: ArrayLike, prev_pool: Node | None = None) -> Node:
    """`average_unpoolnd` of (N, C, H, W).

    Example:
        >>> rm.average_unpool2d(rm.average_pool2d(np.ones((1, 1, 2, 2)), 2)).tolist()
        [[[[0.25, 0.25], [0.25, 0.25]]]]
    """
    return unpool("average_unpool2d", "average", 2, x, prev_pool)


@interceptable
def pool_indices(pooled: Node) -> Any:
    """Where a max pooling found each maximum, as a row-major pixel number, as in PyTorch.

    It takes the pooling's result, and gives int64 of the same shape: an array on the CPU, a
    `GPUValue` on the GPU.

    Example:
        >>> rm.pool_indices(rm.max_poolnd(np.array([[[1, 5, 4, 2]]]), 2, 2)).tolist()
        [[[1, 2]]]
    """
    call = _made_by("pool_indices", "max", pooled)
    taps = fusion.force(arrays.to_device(_taps(call, pooled), runtime.active)).astype(np.int64)
    xp, (kernel, stride, padding), indices = runtime.module_of(taps), call.window[:3], taps * 0
    for axis, (size, count) in enumerate(zip(call.shape[2:], call.pooled[2:], strict=True)):
        starts = xp.arange(count).reshape(-1, *[1] * (len(kernel) - axis)) * stride[axis]
        offsets = taps // math.prod(kernel[axis + 1 :]) % kernel[axis]
        indices = indices * size + (starts - padding[axis] + offsets)
    indices = from_memory(indices)
    return GPUValue._wrap(indices, read_only=True) if runtime.active else indices


@interceptable
def unpool_by_indices(x: ArrayLike, indices: ArrayLike, size: Sizes) -> Node:
    """Put each value at its stored pixel of an image of zeros. Repeated pixels add.

    Args:
        x: (N, C, ...).
        indices: Row-major pixel numbers with x's shape, as from `pool_indices`. -1 drops a value.
        size: The spatial size of the result, (N, C, *size).

    Example:
        >>> rm.unpool_by_indices(np.array([[[7, 8]]]), [[[3, 0]]], 4).tolist()
        [[[8.0, 0.0, 0.0, 7.0]]]
    """
    name = "unpool_by_indices"
    shape = image_shape(name, x)
    size = per_axis(name, "size", size, len(shape) - 2)
    if np.shape(indices) != shape:
        raise ValueError(f"{name}: x is {shape} but indices is {np.shape(indices)}; match them")
    ids = to_memory(as_ids(name, indices, math.prod(size), least=-1))
    places = ids.astype(np.int64, order="C").reshape(shape[0], math.prod(shape[2:]), shape[1])
    return Place.apply(x, places=places, shape=(*shape[:2], *size))
