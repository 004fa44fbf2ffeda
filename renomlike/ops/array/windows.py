"""``sliding_window_view``. Windows that a slice leaves out cost nothing, in backward too."""

import functools
import math
from types import ModuleType
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from ...base.layout import Shape, hollow, row_major
from ...base.types import Array, Axes, Sizes, Thunks
from ...core.dispatch import implements
from ...core.record import Piece
from ...cuda import arrays, runtime
from ...cuda.lowering import fusion
from ...expr import graph
from ..operands import along, around
from .gather import Scatter
from .index import AddSlices, join_slices
from .shape import Move, Transpose, as_shape


class Windows(Move):
    """The host's result is a read-only view of a copy of x."""

    views = False

    @staticmethod
    def forward(xp: ModuleType, x: Array, axes: Shape, widths: Shape) -> Array:
        return sliding_window_view(arrays.copy(x), widths, axes)  # type: ignore[call-overload]

    @staticmethod
    def gradients(
        xp: ModuleType, dy: Array, y: Array, x: Array, axes: Shape, widths: Shape
    ) -> Thunks:
        return (lambda: functools.reduce(_overlap_added, reversed(axes), dy),)

    @classmethod
    def _oper_gpu(cls, x: Array, axes: Shape, widths: Shape) -> Array:
        return fusion.move(x, graph.windowed(x.shape, axes, widths))

    def _passed_on(self, piece: Piece) -> Any:
        if piece.join is not join_slices:
            return None
        shape, record = self._record.saved[1].shape, self._record
        ids = _ids(shape, piece.place, record.on_gpu, **record.options)
        return Scatter.on(piece.values, ids=ids, view=(1, math.prod(shape), 1), shape=shape)


def _ids(shape: Shape, index: tuple, on_gpu: bool, **how: Shape) -> Array:
    """Where the elements of ``windows[index]`` lie in the flat array, as `Scatter` takes them."""
    numbers = (runtime.cupy if on_gpu else np).arange(math.prod(shape)).reshape(shape)
    if not on_gpu:
        return Windows.forward(np, numbers, **how)[index].reshape(1, -1, 1)
    every = Windows._oper_gpu(numbers, **how)
    return fusion.force(every[index]).reshape(1, -1, 1)


def _overlap_added(dy: Array, axis: int) -> Array:
    """The adjoint of taking windows along one axis. They lie along dy's last."""
    *lengths, width = dy.shape
    n, last = lengths[axis], dy.ndim - 1
    shape = (*lengths[:axis], n + width - 1, *lengths[axis + 1 :])
    if 0 < width <= graph.SHORT:  # Slices fuse, and need no ids.
        places = tuple(along(axis, slice(k, k + n)) for k in range(width))
        return AddSlices.on(*[dy[..., k] for k in range(width)], places=places, shape=shape)
    on_gpu = runtime.on_device(dy) or (type(dy) is not np.ndarray and runtime.active)
    ids = _ids(shape[axis : axis + 1], (), on_gpu, axes=(0,), widths=(width,))
    values = Transpose.on(dy, axes=(*range(axis + 1), last, *range(axis + 1, last)))
    return Scatter.on(values, ids=ids, view=around(shape, axis, axis + 1), shape=shape)


@implements(sliding_window_view)
def windows(x: Array, window_shape: Sizes, axis: Axes = None, *, subok: bool = False) -> Array:
    sliding_window_view(hollow(x.shape), window_shape, axis)  # Checks the arguments.
    axes = row_major(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, None, True)
    return Windows.apply(x, axes=axes, widths=tuple(map(int, as_shape(window_shape))))
