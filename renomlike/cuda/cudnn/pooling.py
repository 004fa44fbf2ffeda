"""cuDNN's pooling."""

from .library import BaseHandle


class PoolingCalls(BaseHandle):
    """The handle's pooling methods."""
