"""The maths. Importing a module here fills NumPy's dispatch table with its ops."""

from .array import gather, index, rearrange, shape
from .linalg import matmul, products
from .linalg import solve as linalg
from .math import (
    arithmetic,
    elementwise,
    extremes,
    masks,
    reduce,
    rounding,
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
