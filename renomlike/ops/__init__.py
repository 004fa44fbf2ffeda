"""The maths. Importing a module here fills NumPy's dispatch table with its ops."""

from . import arithmetic, elementwise, extremes, index, matmul, reduce, shape

__all__ = ["arithmetic", "elementwise", "extremes", "index", "matmul", "reduce", "shape"]
