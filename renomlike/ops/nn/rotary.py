"""Rotary positions."""

import functools
import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...base.types import Array
from ...core import Node, Op, arrays, dispatch
from ...core.interception import interceptable
from ...cuda import runtime
from ...cuda.kernels import decoding
from ...cuda.runtime import cupy
from ..ids import as_ids
from ..operands import shape_of

_FARTHEST = 2**31


class Rotate(Op):
    """Turns pairs of columns by ``direction * position * frequency``. Its adjoint turns back."""

    reads, dtypes = (), "any"

    @staticmethod
    def forward(
        xp: Any,
        x: Array,
        positions: Array,
        frequencies: tuple[float, ...],
        interleaved: bool,
        direction: float = 1.0,
    ) -> Array:
        positions = arrays.to_device(positions, xp is not np)
        if xp is not np:
            return decoding.rotate(x, positions, frequencies, interleaved, direction)
        dtype, pairs = np.float64 if x.itemsize == 8 else np.float32, len(frequencies)
        angles = (direction * positions).astype(dtype)[:, None, :, None] * np.array(
            frequencies, dtype
        )
        cos, sin = np.cos(angles), np.sin(angles)
        first, second = pair_columns(pairs, interleaved)
        a, b, y = x[..., first], x[..., second], np.empty_like(x)
        y[..., first], y[..., second] = a * cos - b * sin, b * cos + a * sin
        y[..., 2 * pairs :] = x[..., 2 * pairs :]
        return y

    @staticmethod
    def gradients(
        xp: Any, dy: Array, y: Array, x: Array, direction: float = 1.0, **same: Any
    ) -> Any:
        return (lambda: Rotate.on(dy, direction=-direction, **same),)


def pair_columns(pairs: int, interleaved: bool) -> tuple[slice, slice]:
    """The first and the second column of each pair."""
    if interleaved:
        return slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    return slice(0, pairs), slice(pairs, 2 * pairs)


@functools.cache
def geometric_frequencies(base: float, depth: int) -> tuple[float, ...]:
    return tuple((base ** -(np.arange(0, depth, 2) / depth)).tolist())


@interceptable
def rotary(
    x: ArrayLike,
    positions: ArrayLike | None = None,
    *,
    base: float = 10000.0,
    frequencies: Sequence[float] | np.ndarray | None = None,
    interleaved: bool = False,
) -> Node:
    """Rotary positions (RoPE): turn pair i of x's columns by ``position * base ** (-2 i / D)``.

    Applied to queries and keys, it makes their product depend on how far apart they stand.

    Args:
        x: (N, heads, T, D), with D even.
        positions: Whole numbers, (T,) or (N, T). By default 0 to T - 1.
        base: Sets the frequencies.
        frequencies: Radians per position for each pair, instead. With F of them, only the first
            2 F columns are turned.
        interleaved: Pair the columns 2 i and 2 i + 1, as GPT-J does, instead of i and i + F.

    Example:
        >>> x = np.array([1.0, 0.0]).reshape(1, 1, 1, 2)
        >>> rm.rotary(x, [1], frequencies=[np.pi / 6]).as_ndarray().ravel().round(3)
        array([0.866, 0.5  ], dtype=float32)
    """
    shape = shape_of(x)
    if len(shape) != 4 or shape[3] % 2:
        raise ValueError(
            f"rotary: x is {shape} but must be (N, heads, T, D) with D even; for one head pass "
            "x[:, None]"
        )
    if frequencies is None:
        if not (isinstance(base, Real) and 0 < base < math.inf):
            raise ValueError(f"rotary: base must be a finite number above 0, not {base!r}")
        frequencies = geometric_frequencies(float(base), shape[3])
    elif type(frequencies) is not tuple:
        if dispatch.would_lose_gradient(frequencies):
            raise TypeError("rotary: frequencies has history but takes no gradient; pass an array")
        frequencies = tuple(np.ravel(dispatch.to_value(frequencies)).tolist())
    if 2 * len(frequencies) > shape[3]:
        raise ValueError(
            f"rotary: got {len(frequencies)} frequencies, but x is {shape} and has only "
            f"{shape[3] // 2} pairs of columns; give one for each pair to turn"
        )
    if positions is None:
        ids = (cupy if runtime.active else np).arange(shape[2])
    elif shape_of(positions) in ((shape[2],), (1, shape[2]), shape[:3:2]):
        ids = as_ids("rotary: positions", positions, _FARTHEST, -_FARTHEST)
    else:
        raise ValueError(
            f"rotary: positions is {shape_of(positions)} but x is {shape}; give one for each step, "
            f"as {shape[2:3]} or {shape[:3:2]}"
        )
    ids = ids if ids.ndim == 2 else ids[None]
    return Rotate.apply(x, positions=ids, frequencies=frequencies, interleaved=bool(interleaved))
