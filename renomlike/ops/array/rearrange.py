"""NumPy's ways to reshape, join, split and repeat, composed from a few ops."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import ArrayLike

from ...base.dtypes import FLOAT32, holding, real_of
from ...base.layout import hollow
from ...base.types import Array, Axes, Sizes
from ...core import Node, constant, dispatch
from ...core.dispatch import implements
from ...cuda import runtime
from ...cuda.lowering import fusion
from ..math.masks import Mask
from ..operands import along, operand, reuse_numpy
from .index import Unslice
from .shape import Roll, as_shape, concatenate, reshape

reuse_numpy(np.moveaxis, np.rollaxis, np.matrix_transpose, np.linalg.matrix_transpose)
reuse_numpy(np.expand_dims, np.flip, np.fliplr, np.flipud, np.rot90)
reuse_numpy(np.split, np.hsplit, np.vsplit, np.dsplit, np.unstack)

_KEPT_NUMBERS = 1 << 14  # Rows and columns whose numbers stay on the device.


@implements(np.ravel)
def ravel(a: Any, order: str = "C") -> Node:
    if a.ndim == 0:  # matplotlib ravels and takes first items until both are of one class.
        return a[None]
    return reshape(a, -1) if order == "C" else a.reshape(-1, order=order)


@implements(np.squeeze)
def squeeze(a: Array, axis: Axes = None) -> Node:
    return reshape(a, hollow(a.shape).squeeze(axis).shape)


@implements(np.copy)
def copy(a: Any, order: str = "K", subok: bool = False) -> Any:
    # Without history the caller is after a plain array to write to.
    return +a if dispatch.would_lose_gradient(a) else NotImplemented


def _enter_at_least(function: Callable) -> None:
    def one(a: Array) -> Any:
        shape = function(hollow(a.shape)).shape
        return a if shape == a.shape else a.reshape(shape)

    @implements(function)
    def at_least(*arys: ArrayLike) -> Any:
        results = tuple(one(operand(a)) for a in arys)
        return results[0] if len(results) == 1 else results


for _function in (np.atleast_1d, np.atleast_2d, np.atleast_3d):
    _enter_at_least(_function)


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: object, subok: bool = False) -> tuple:
    parts = list(map(operand, args))
    shape = np.broadcast_shapes(*(part.shape for part in parts))
    return tuple(part if part.shape == shape else np.broadcast_to(part, shape) for part in parts)


@implements(np.meshgrid)
def meshgrid(*xi: ArrayLike, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    lines = [np.ravel(operand(x)) for x in xi]
    grids = np.meshgrid(*(np.empty(x.size) for x in lines), sparse=True, indexing=indexing)  # type: ignore[call-overload]
    shaped = tuple(x.reshape(grid.shape) for x, grid in zip(lines, grids, strict=True))
    return shaped if sparse else broadcast_arrays(*shaped)


# ---- Joining and splitting ----


@implements(np.vstack)
def vstack(tup: Sequence[ArrayLike], *, casting: str = "same_kind") -> Node:
    return concatenate([np.atleast_2d(operand(part)) for part in tup], 0)


@implements(np.hstack)
def hstack(tup: Sequence[ArrayLike], *, casting: str = "same_kind") -> Node:
    parts = [np.atleast_1d(operand(part)) for part in tup]
    return concatenate(parts, 0 if parts[0].ndim == 1 else 1)


@implements(np.dstack)
def dstack(tup: Sequence[ArrayLike]) -> Node:
    return concatenate([np.atleast_3d(operand(part)) for part in tup], 2)


@implements(np.column_stack)
def column_stack(tup: Sequence[ArrayLike]) -> Node:
    return concatenate([p.reshape(p.size, 1) if p.ndim < 2 else p for p in map(operand, tup)], 1)


@implements(np.append)
def append(arr: ArrayLike, values: ArrayLike, axis: int | None = None) -> Node:
    return concatenate([arr, values], axis)


@implements(np.array_split)
def array_split(ary: ArrayLike, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    whole, cuts = operand(ary), dispatch.to_values(indices_or_sections)
    axis = normalize_axis_index(axis, whole.ndim, "array_split")
    if not np.iterable(cuts):
        if (count := int(cuts)) <= 0:
            raise ValueError(f"array_split: cannot make {count} sections; ask for at least 1")
        each, longer = divmod(whole.shape[axis], count)
        cuts = [k * each + min(k, longer) for k in range(1, count)]
    return [whole[along(axis, slice(*ends))] for ends in itertools.pairwise([0, *cuts, None])]


# ---- Repeating ----


@implements(np.tile)
def tile(A: ArrayLike, reps: Sizes) -> Node:
    a, counts = operand(A), as_shape(reps)
    ndim = max(a.ndim, len(counts))
    shape, counts = ((1,) * (ndim - len(s)) + s for s in (a.shape, counts))
    pairs = list(zip(counts, shape, strict=True))
    single = reshape(a, [length for n in shape for length in (1, n)])
    repeated = np.broadcast_to(single, [length for pair in pairs for length in pair])
    return reshape(repeated, [count * n for count, n in pairs])


@implements(np.roll)
def roll(a: Array, shift: Sizes, axis: Axes = None) -> Node:
    if axis is None:
        return roll(a, shift, 0) if a.ndim == 1 else reshape(roll(ravel(a), shift, 0), a.shape)
    shifts = [0] * a.ndim
    is_single = type(shift) is type(axis) is int
    for steps, each in (
        [(shift, axis)] if is_single else np.broadcast(dispatch.to_value(shift), np.add(axis, 0))
    ):
        shifts[normalize_axis_index(each, len(shifts), "roll")] += int(steps)
    return Roll.apply(a, shifts=tuple(shifts))


# ---- Diagonals and triangles ----


def _diagonal(rows: int, columns: int, offset: int) -> slice:
    """Where a diagonal lies in a flattened matrix."""
    row, column = max(-operator.index(offset), 0), max(operator.index(offset), 0)
    start, length = row * columns + column, max(min(rows - row, columns - column), 0)
    return slice(start, start + length * (columns + 1), columns + 1)


@implements(np.diagonal)
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    axes = [normalize_axis_index(axis, a.ndim, "diagonal") for axis in (axis1, axis2)]
    if axes != [a.ndim - 2, a.ndim - 1]:
        a = np.moveaxis(a, axes, (-2, -1))
    *stack, rows, columns = a.shape
    return a.reshape(*stack, rows * columns)[..., _diagonal(rows, columns, offset)]


@implements(np.trace)
def trace(a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Node:
    return diagonal(a, offset, axis1, axis2).sum(-1)


implements(np.linalg.diagonal)(lambda x, *, offset=0: diagonal(x, offset, -2, -1))
implements(np.linalg.trace)(lambda x, *, offset=0: trace(x, offset, -2, -1))


@implements(np.diagflat)
def diagflat(v: Array, k: int = 0) -> Node:
    n = v.size + abs(operator.index(k))
    return reshape(Unslice.apply(ravel(v), index=(_diagonal(n, n, k),), shape=(n * n,)), (n, n))


@implements(np.diag)
def diag(v: Array, k: int = 0) -> Array:
    if v.ndim not in (1, 2):
        raise ValueError(f"diag: got shape {v.shape}; give a vector or a matrix, or use diagonal")
    return diagflat(v, k) if v.ndim == 1 else diagonal(v, k)


@runtime.per_device
def _numbers() -> Array:
    return runtime.lasting(lambda: runtime.cupy.arange(_KEPT_NUMBERS, dtype=FLOAT32))


def _is_lower(row: Array, column: Array, k: Array) -> Array:
    return column - row <= k


def _lower(m: Array, k: int) -> Array:
    """``np.tri`` for the last axes. On the GPU it is worked out where it is read."""
    rows, columns = shape = m.shape[-min(m.ndim, 2)], m.shape[-1]
    if not runtime.active:
        lower = np.arange(rows)[:, None] + k >= np.arange(columns)
        return constant(lower).astype(m.dtype) if m.dtype == np.float16 else lower
    n = max(shape)
    numbers = (
        _numbers() if n <= _KEPT_NUMBERS else runtime.cupy.arange(n, dtype=holding(n, FLOAT32))
    )
    given = numbers[:rows, None], numbers[:columns], float(k)
    return Mask._adopt(fusion.defer(_is_lower, given, shape, real_of(m.dtype)))


implements(np.tril)(lambda m, k=0: np.where(_lower(m, k), m, 0))
implements(np.triu)(lambda m, k=0: np.where(_lower(m, int(k) - 1), 0, m))
