"""The gradients of a dense layer that one graph uses many times, as a cell's or a solver's.

Each use would cost a small product, a sum and two additions. Instead the uses wait as pieces, and
their rows go through one product and one sum.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...base.dtypes import FLOAT32
from ...base.layout import Shape
from ...core import Node
from ...core.grads import Grads
from ...core.record import Piece
from ...cpu import matmul as host
from ...cuda import arrays, products
from ...cuda.kernels import rows

_LEAST_USES = 6
# The elements that may wait, on the host and on the device. The host's should stay in its cache.
_ROOM = 1 << 18, 1 << 21


def sum_type(factors: np.dtype, weight: np.dtype) -> np.dtype:
    """The type of a weight's gradient, which is not rounded to the 16 bits of `autocast`."""
    return FLOAT32 if factors.itemsize == 2 and weight == FLOAT32 else factors


def _stacked(parts: Sequence[Any], dtype: np.dtype) -> Any:
    """The rows of all parts; in ``dtype`` if their types differ, as when some were autocast."""
    if len({part.dtype for part in parts}) > 1:
        parts = [arrays.cast(part, dtype) for part in parts]
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else rows.stack(parts)


def _join_products(values: object, places: Sequence[Any], shape: Shape) -> Any:
    xs, dys, dtypes = zip(*places, strict=True)
    wanted = dtypes[0]
    x, dy = _stacked(xs, wanted), _stacked(dys, wanted)
    if isinstance(dy, np.ndarray):
        return host.matmul(x.T, dy)
    return products.matmul(x, dy, None, sum_type(dy.dtype, wanted), "a.T @ b", False)


def _join_sums(dys: Sequence[Any], dtypes: Sequence[np.dtype], shape: Shape) -> Any:
    return arrays.sum_to(_stacked(dys, dtypes[0]), shape, dtypes[0])


def pieces(
    context: Grads, x: Any, dy: Any, weight: Node | None, bias: Node | None
) -> tuple[Piece, Piece | None] | None:
    """The gradients of w and b in ``x @ w + b``, or None if waiting would not pay."""
    if weight is None or context._expected.get(id(weight), 0) < _LEAST_USES or dy.ndim > 2:
        return None
    if dy.dtype.kind == "c":  # Other uses may be real, and all are stacked in one type.
        return None
    if dy.ndim == 1:
        x, dy = x[None, :], dy[None, :]
    larger = x if x.shape[1] > dy.shape[1] else dy
    room = max(_ROOM[not isinstance(dy, np.ndarray)], min(4 * weight.size, 1 << 24))
    if not (x.size and dy.size and _LEAST_USES * larger.size <= room):
        return None
    product = Piece(_join_products, larger, (x, dy, weight.dtype), room)
    return product, None if bias is None else Piece(_join_sums, dy, bias.dtype, room)
