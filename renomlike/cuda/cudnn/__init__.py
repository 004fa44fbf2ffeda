"""cuDNN, behind one handle with a method per call."""

from .. import runtime, switch
from .batch_norm import BatchNormCalls
from .convolution import ConvolutionCalls
from .lrn import LrnCalls
from .pooling import PoolingCalls
from .softmax import SoftmaxCalls


class Handle(ConvolutionCalls, PoolingCalls, LrnCalls, BatchNormCalls, SoftmaxCalls):
    """cuDNN's calls, for one thread and device. They take Nodes or GPUValues and record nothing."""


@runtime.per_device
def _handle() -> Handle:
    return Handle()


def cudnn_handler() -> Handle:
    """A context manager that yields this thread's cuDNN `Handle` for the current GPU.

    Example:
        >>> if rm.cuda.has_cuda():
        ...     with rm.cuda.use_cuda(), rm.cuda.cudnn_handler() as handle:
        ...         y = handle.softmax_forward(rm.Node([[1.0, 2.0]]))
    """
    if not runtime.active:
        switch.require_gpu("cudnn_handler")
    return _handle()
