"""The maths. Importing a module here fills NumPy's dispatch table with its ops."""

from . import arithmetic, index, matmul, reduce, shape

__all__ = ["arithmetic", "index", "matmul", "reduce", "shape"]
