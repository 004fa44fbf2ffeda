"""cuDNN, behind one handle with a method per call."""

from collections.abc import Callable
from typing import TypeVar

from ... import config
from .. import runtime, switch
from ..runtime.binding import Refused
from .batch_norm import BatchNormCalls
from .convolution import ConvolutionCalls
from .lrn import LrnCalls
from .pooling import PoolingCalls
from .softmax import SoftmaxCalls

T = TypeVar("T")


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


def with_fallback(
    by_cudnn: Callable[..., T], own: Callable[..., T], *args: object, **how: object
) -> T:
    """``by_cudnn(handle, ...)``; or ``own(...)`` if cuDNN refuses the case or is switched off.

    Any other error of cuDNN's is raised.
    """
    if config.use_cudnn:
        try:
            with cudnn_handler() as handle:
                return by_cudnn(handle, *args, **how)
        except Refused:
            pass
    return own(*args, **how)
