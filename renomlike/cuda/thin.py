"""The sizes of a matrix product, and the products that are better fused sums than calls of cuBLAS.

Those have a vector for a factor, or lengths that would leave cuBLAS's tiles mostly empty.
"""

import functools
import math
from typing import Literal, NamedTuple

import numpy as np

from ..base import layout
from ..base.dtypes import FLOAT32, promote
from ..base.layout import Shape
from ..expr import graph
from ..expr.graph import SHORT
from .lowering import fusion
from .lowering.parts import FEW_COLUMNS
from .types import Value

_POINTS = 1024  # The length from which a product is fused if others are tiny, as in a rotation.
_LARGE_MATRIX = 1 << 21  # Elements.
_USES_IN_A_LOOP = 4

Product = Literal["a @ b", "a @ b.T", "a.T @ b"]
TRANSPOSED = {"a @ b": (False, False), "a @ b.T": (False, True), "a.T @ b": (True, False)}


class Sizes(NamedTuple):
    """(batch, m, k) times (batch, k, n). With no batch, an operand's leading axes count as rows."""

    batch: Shape
    m: int
    k: int
    n: int
    result: Shape


@functools.lru_cache(maxsize=4096)
def sizes_of(product: Product, a: Shape, b: Shape, stacked: bool) -> Sizes:
    batch = np.broadcast_shapes(a[:-2], b[:-2]) if stacked else ()
    (m, k), (_, n) = (
        (x[-2] if stacked else math.prod(x[:-1]), x[-1])[:: -1 if transposed else 1]
        for x, transposed in zip((a, b), TRANSPOSED[product], strict=True)
    )
    result = (*batch, m, n) if stacked or product == "a.T @ b" else (*a[:-1], n)
    return Sizes(batch, m, k, n, result)


def transposed(matrices: Value) -> Value:
    return fusion.move(matrices, graph.transposed(matrices.shape, layout.by_columns(matrices.ndim)))


def suits_a_sum(matrix: Value) -> bool:
    """Whether its product with a vector is fused. cuBLAS reads a large stored matrix sooner."""
    is_passing = fusion.is_waiting(matrix) and matrix.uses < _USES_IN_A_LOOP
    return is_passing or matrix.ndim == 1 or matrix.size < _LARGE_MATRIX


def _has_few_columns(product: Product, a: Value, n: int) -> bool:
    if n > FEW_COLUMNS or product == "a.T @ b" or fusion.natural_order(a)[-1] != a.ndim - 1:
        return False
    return n > 1 or suits_a_sum(a)


def is_thin(product: Product, a: Value, b: Value, sizes: Sizes) -> bool:
    batch, m, k, n, _ = sizes
    (_, second, longest), count = sorted((m, k, n)), math.prod(batch)
    return (
        k == 1
        or (a.ndim == 1 and suits_a_sum(b))
        or (second <= SHORT and longest * count >= _POINTS)
        or (m * count >= _POINTS and (k <= FEW_COLUMNS or _has_few_columns(product, a, n)))
        or (1 in (m, n) and count >= _POINTS)
        or (bool(batch) and max(k, n) <= SHORT)
    )


def as_sum(product: Product, a: Value, b: Value, sizes: Sizes, dtype: np.dtype) -> Value:
    """The product as a sum, pending."""
    (batch, m, k, n, result), factors = sizes, []
    shapes = ((m, 1), (1, n)) if k == 1 else ((m, k, 1), (1, k, n))
    for x, swap, shape in zip((a, b), TRANSPOSED[product], shapes, strict=True):
        if swap and shape.count(1) < len(shape) - 1:  # A vector only needs another shape.
            x = transposed(x if batch else fusion.reshape(x, (x.size // x.shape[-1], x.shape[-1])))
        factors.append(fusion.reshape(x, (*x.shape[:-2], *shape) if batch else shape))
    a, b = factors
    if k == 1:
        return fusion.reshape(fusion.defer(np.multiply, (a, b), (*batch, m, n), dtype), result)
    return sum_of_products(a, b, (*batch, m, k, n), (len(batch) + 1,), dtype, result)


def sum_of_products(
    a: Value, b: Value, shape: Shape, axes: Shape, dtype: np.dtype, result: Shape
) -> Value:
    terms = fusion.defer(np.multiply, (a, b), shape, promote(dtype, FLOAT32))
    return fusion.reduce("sum", terms, axes, dtype, shape=result)
