"""cuDNN's softmax."""

from .library import BaseHandle


class SoftmaxCalls(BaseHandle):
    """The handle's softmax methods."""
