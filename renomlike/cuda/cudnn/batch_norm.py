"""cuDNN's batch norm."""

from .library import BaseHandle


class BatchNormCalls(BaseHandle):
    """The handle's batch norm methods."""
