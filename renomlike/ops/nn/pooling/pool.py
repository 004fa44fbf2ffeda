"""Pooling functions. Images are (N, C, ...), and sizes are an int or one per spatial axis."""

import functools
import math
import threading
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ....base.layout import Shape
from ....base.types import Sizes
from ....base.window import Window
from ....core import Node
from ...array.shape import reshape
from ...math.arithmetic import as_node
from ...math.elementwise import Length
from ...math.reduce import mean, widened
from ...operands import shape_of
from .pool_ops import AveragePool, MaxPool, Pooling

_MOST_REMEMBERED = 256


class _Recent(threading.local):
    def __init__(self) -> None:
        # By the result's shape. Average unpooling looks here when there is no history to search.
        self.averages: dict[Shape, Pooling] = {}

    def note(self, call: Pooling) -> None:
        self.averages.pop(call.pooled, None)
        self.averages[call.pooled] = call
        if len(self.averages) > _MOST_REMEMBERED:
            del self.averages[next(iter(self.averages))]


recent = _Recent()


def image_shape(name: str, x: ArrayLike, rank: int | None = None) -> Shape:
    """The shape of ``x``, checked to have ``rank`` spatial axes, or any number from 1."""
    return _checked_shape(name, shape_of(x), rank)


def _checked_shape(name: str, shape: Shape, rank: int | None) -> Shape:
    if len(shape) < 3 or rank not in (None, len(shape) - 2):
        axes = {1: "L", 2: "H, W", 3: "D, H, W"}.get(rank or 0, "one or more spatial axes")
        raise ValueError(f"{name}: x is {shape} but must be (N, C, {axes}); reshape it")
    if 0 in shape[2:]:
        raise ValueError(f"{name}: x is {shape}, which has no pixels; pass a larger image")
    return shape


@functools.lru_cache(maxsize=4096, typed=True)
def _geometry(
    name: str, mode: str, rank: int | None, shape: Shape, *sizes: Any
) -> tuple[Window, Shape]:
    """The checked window and the result's shape."""
    kernel, stride, padding, ceil_mode = sizes
    _checked_shape(name, shape, rank)
    window = Window.of(name, len(shape) - 2, kernel, stride, padding, cover_all=ceil_mode)
    if mode == "max" and any(map(int.__ge__, window.padding, window.kernel)):
        raise ValueError(
            f"{name}: with padding {window.padding} and kernel {window.kernel}, some windows hold "
            "nothing but padding; make the padding smaller than the kernel"
        )
    return window, (*shape[:2], *window.output_size(name, shape[2:]))


def pool(
    name: str,
    mode: str,
    rank: int | None,
    x: ArrayLike,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
) -> Node:
    """Any pooling; ``name`` is the function or layer to blame."""
    shape = shape_of(x)
    arguments = name, mode, rank, shape, kernel, stride, padding, ceil_mode
    try:
        window, pooled = _geometry(*arguments)
    except TypeError:  # Sizes in lists or arrays cannot be cached.
        window, pooled = _geometry.__wrapped__(*arguments)
    if mode == "l2":
        x = widened(as_node(x))
        squares = AveragePool.apply(x * x, call=Pooling("average", window, shape, pooled))
        return Length.apply(squares * math.prod(window.kernel))
    call = Pooling(mode, window, shape, pooled)
    y = (MaxPool if mode == "max" else AveragePool).apply(x, call=call)
    y._pooling = call
    if mode == "average":
        recent.note(call)
    return y


def max_poolnd(
    x: ArrayLike, kernel: Sizes = 3, stride: Sizes = 1, padding: Sizes = 0, ceil_mode: bool = False
) -> Node:
    """The maximum of each window, over any number of spatial axes.

    Each length n becomes ``(n + 2 padding - kernel) // stride + 1``. Padding never wins, and the
    first of equal values gets the gradient.

    Args:
        x: (N, C, ...).
        kernel: The window's size.
        stride: The step between windows. **It defaults to 1**, not to the window's size.
        padding: Added on both sides; less than ``kernel``.
        ceil_mode: Round the lengths up, so that no pixel is left out.

    Example:
        >>> rm.max_poolnd(np.array([[[1, 5, 2, 4, 3]]]), 2, 2, ceil_mode=True).tolist()
        [[[5.0, 4.0, 3.0]]]
    """
    return pool("max_poolnd", "max", None, x, kernel, stride, padding, ceil_mode)


def average_poolnd(
    x: ArrayLike, kernel: Sizes = 3, stride: Sizes = 1, padding: Sizes = 0, ceil_mode: bool = False
) -> Node:
    """The sum of each window over its full size: padding counts as zeros.

    The arguments and shapes are those of `max_poolnd`.

    Example:
        >>> rm.average_poolnd(np.array([[[2, 4, 6]]]), 2, padding=1).tolist()
        [[[1.0, 3.0, 5.0, 3.0]]]
    """
    return pool("average_poolnd", "average", None, x, kernel, stride, padding, ceil_mode)


def l2_poolnd(
    x: ArrayLike, kernel: Sizes = 3, stride: Sizes = 1, padding: Sizes = 0, ceil_mode: bool = False
) -> Node:
    """``sqrt(sum(x**2))`` over each window. A window of zeros passes no gradient.

    The arguments and shapes are those of `max_poolnd`.

    Example:
        >>> rm.l2_poolnd(np.array([[[3, 4, 0, 0]]]), 2, 2).tolist()
        [[[5.0, 0.0]]]
    """
    return pool("l2_poolnd", "l2", None, x, kernel, stride, padding, ceil_mode)


def max_pool2d(
    x: ArrayLike, filter: Sizes = 3, stride: Sizes = 1, padding: Sizes = 0, ceil_mode: bool = False
) -> Node:
    """`max_poolnd` of (N, C, H, W). `MaxPool2d` takes stride and padding in the other order.

    Example:
        >>> rm.max_pool2d(np.array([[[[1, 2], [4, 3]]]]), filter=2).tolist()
        [[[[4.0]]]]
    """
    return pool("max_pool2d", "max", 2, x, filter, stride, padding, ceil_mode)


def average_pool2d(
    x: ArrayLike, filter: Sizes = 3, stride: Sizes = 1, padding: Sizes = 0, ceil_mode: bool = False
) -> Node:
    """`average_poolnd` of (N, C, H, W).

    Example:
        >>> rm.average_pool2d(np.array([[[[1, 2], [4, 3]]]]), filter=2).tolist()
        [[[[2.5]]]]
    """
    return pool("average_pool2d", "average", 2, x, filter, stride, padding, ceil_mode)


def channel_pool(
    x: ArrayLike,
    kernel: int = 3,
    stride: int = 1,
    padding: int = 0,
    ceil_mode: bool = False,
    mode: str = "max",
) -> Node:
    """Pool across the channels of (N, C, ...), at each pixel by itself.

    ``mode`` is ``"max"``, ``"average"`` or ``"l2"``. The rest is as in `max_poolnd`.

    Example:
        >>> rm.channel_pool(np.array([[1, 5, 2, 4]]), 2, 2).tolist()
        [[5.0, 4.0]]
    """
    name, shape = "channel_pool", np.shape(x)
    if mode not in ("max", "average", "l2"):
        raise ValueError(f'{name}: mode must be "max", "average" or "l2", not {mode!r}')
    if len(shape) < 2 or shape[1] == 0:
        raise ValueError(f"{name}: x is {shape} but must be (N, C, ...) with C from 1; reshape it")
    # The pixels stand in for the channels, which pooling leaves alone.
    rows = reshape(x, (*shape[:2], math.prod(shape[2:]))).transpose(0, 2, 1)
    y = pool(name, mode, 1, rows, kernel, stride, padding, ceil_mode)
    return reshape(y.transpose(0, 2, 1), (shape[0], y.shape[2], *shape[2:]))


def global_average_pool(x: ArrayLike) -> Node:
    """The mean over all spatial axes: (N, C, ...) gives (N, C).

    Example:
        >>> rm.global_average_pool(np.ones((2, 3, 4, 4))).shape
        (2, 3)
    """
    return mean(x, tuple(range(2, len(image_shape("global_average_pool", x)))))
