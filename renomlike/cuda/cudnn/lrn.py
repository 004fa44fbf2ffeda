"""cuDNN's lrn."""

from .library import BaseHandle


class LrnCalls(BaseHandle):
    """The handle's lrn methods."""
