"""cuDNN's convolution."""

from .library import BaseHandle


class ConvolutionCalls(BaseHandle):
    """The handle's convolution methods."""
