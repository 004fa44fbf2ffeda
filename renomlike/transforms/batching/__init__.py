"""`vmap`: a function of one example runs once, and each of its ops works on the whole batch."""

from .vmap import vmap

__all__ = ["vmap"]
