"""Rotary positions."""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ...base.checks import is_positive
from ...base.types import Array, Thunks
from ...core import Node, Op, dispatch
from ...core.interception import interceptable
from ...cuda import arrays, runtime
from ...cuda.kernels import decoding
from ...cuda.runtime import cupy
from ...cuda.types import Value
from ..ids import as_ids
from ..operands import shape_of
from .attention_ops import Heads, split_heads

_FARTHEST = 2**31


class Turn(NamedTuple):
    """How `Rotate` turns pairs of columns: by ``direction * position * frequency``.

    Attributes:
        packed: For x that has its heads side by side, (N, T, width): how many of them are turned,
            and how many there are. Otherwise x is (N, heads, T, D).
    """

    frequencies: tuple[float, ...]
    interleaved: bool = False
    packed: tuple[int, int] | None = None
    direction: float = 1.0


class Rotate(Op):
    """Rotary positions. Its adjoint turns back."""

    reads, dtypes, _lazy = (), "any", True

    @staticmethod
    def forward(xp: ModuleType, x: Array, positions: Array, turn: Turn) -> Array:
        dtype = np.float64 if x.itemsize == 8 else np.float32
        y = x.copy("C" if turn.packed else "K")
        steps = (turn.direction * arrays.to_device(positions, False)).astype(dtype)
        angles = steps[:, None, :, None] * np.array(turn.frequencies, dtype)
        cos, sin = np.cos(angles), np.sin(angles)
        heads = split_heads(y, turn.packed[1])[:, : turn.packed[0]] if turn.packed else y
        a, b = (heads[..., part] for part in pair_columns(len(turn.frequencies), turn.interleaved))
        a[...], b[...] = a * cos - b * sin, b * cos + a * sin
        return y

    @classmethod
    def _oper_gpu(cls, x: Value, positions: Array, turn: Turn) -> Value:
        return decoding.rotate(x, arrays.to_device(positions, True), *turn)

    @staticmethod
    def gradients(
        xp: ModuleType, dy: Array, y: Array, x: Array, positions: Array, turn: Turn
    ) -> Thunks:
        back = turn._replace(direction=-turn.direction)
        return (lambda: Rotate.on(dy, positions=positions, turn=back),)


def pair_columns(pairs: int, interleaved: bool) -> tuple[slice, slice]:
    """The first and the second column of each pair."""
    if interleaved:
        return slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    return slice(0, pairs), slice(pairs, 2 * pairs)


def geometric_frequencies(base: float, depth: int) -> tuple[float, ...]:
    if not is_positive(base):
        raise ValueError(f"rotary: base must be a finite number above 0, not {base!r}")
    if depth % 2:
        raise ValueError(f"rotary: the heads have {depth} columns but need pairs; make that even")
    return _powers(float(base), depth)


@functools.cache
def _powers(base: float, depth: int) -> tuple[float, ...]:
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
        frequencies = geometric_frequencies(base, shape[3])
    elif type(frequencies) is not tuple:
        if dispatch.would_lose_gradient(frequencies):
            raise TypeError("rotary: frequencies has history but takes no gradient; pass an array")
        frequencies = tuple(np.ravel(dispatch.to_value(frequencies)).tolist())
    if 2 * len(frequencies) > shape[3]:
        raise ValueError(
            f"rotary: got {len(frequencies)} frequencies, but x is {shape} and has only "
            f"{shape[3] // 2} pairs of columns; give one for each pair to turn"
        )
    turn = Turn(frequencies, bool(interleaved))
    return Rotate.apply(x, positions=_as_positions(positions, shape[0], shape[2]), turn=turn)


def rotary_packed(
    qkv: Node, heads: Heads, positions: ArrayLike | None, frequencies: tuple[float, ...]
) -> Node:
    """`rotary` of the queries and the keys among heads that lie side by side."""
    turn = Turn(frequencies, packed=(sum(heads), heads[0] + 2 * heads[1]))
    return Rotate.apply(qkv, positions=_as_positions(positions, *qkv.shape[:2]), turn=turn)


def _as_positions(positions: ArrayLike | None, samples: int, steps: int) -> Array:
    """(1, T) or (N, T), on the active device."""
    if positions is None:
        return (cupy if runtime.active else np).arange(steps)[None]
    if shape_of(positions) not in ((steps,), (1, steps), (samples, steps)):
        raise ValueError(
            f"rotary: positions is {shape_of(positions)} but x has {samples} samples of {steps} "
            f"steps; give one for each step, as {(steps,)} or {(samples, steps)}"
        )
    ids = as_ids("rotary: positions", positions, _FARTHEST, -_FARTHEST)
    return ids if ids.ndim == 2 else ids[None]
