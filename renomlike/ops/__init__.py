"""The maths. Importing a module here fills NumPy's dispatch table with its ops."""

from . import (
    arithmetic,
    elementwise,
    extremes,
    gather,
    index,
    linalg,
    masks,
    matmul,
    products,
    rearrange,
    reduce,
    rounding,
    shape,
    statistics,
    trigonometry,
)

__all__ = [
    "arithmetic",
    "elementwise",
    "extremes",
    "gather",
    "index",
    "linalg",
    "masks",
    "matmul",
    "products",
    "rearrange",
    "reduce",
    "rounding",
    "shape",
    "statistics",
    "trigonometry",
]
