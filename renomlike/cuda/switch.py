"""Turning the GPU on and off, and choosing which one."""

import functools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from . import runtime
from .runtime import cupy

_wanted = False
_disabled = False


@functools.cache
def _obstacle() -> str | None:
    """Why the GPU cannot be used, if it cannot."""
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except ImportError as error:
        return f"CuPy cannot be imported ({error})"
    except RuntimeError as error:
        return f"the NVIDIA driver offers no usable GPU ({error})"
    if count == 0:
        return "the NVIDIA driver offers no GPU"
    for library in ("nvrtc", "cublasLt", "cudnn"):
        try:
            runtime.load_library(library)
        except (ImportError, OSError, RuntimeError) as error:
            return f"the {library} library cannot be loaded ({error})"
    return None


def _set(wanted: bool, disabled: bool) -> None:
    global _wanted, _disabled
    _wanted, _disabled = wanted, disabled
    runtime.active = wanted and not disabled and has_cuda()


def has_cuda() -> bool:
    """Whether a GPU and its libraries are available.

    Example:
        >>> rm.cuda.has_cuda() in (True, False)
        True
    """
    return _obstacle() is None


def is_cuda_active() -> bool:
    """Whether ops now run on the GPU: it is switched on, available and not disabled.

    Example:
        >>> rm.cuda.is_cuda_active()
        False
    """
    return runtime.active


def set_cuda_active(activate: bool = True) -> None:
    """Run ops on the GPU, or on the CPU again, in every thread.

    Weights and optimizer state follow by themselves. Without a usable GPU this warns with the
    cause, and work stays on the CPU.

    Example:
        >>> rm.set_cuda_active(False)
    """
    if activate and not has_cuda():
        warnings.warn(
            f"set_cuda_active: staying on the CPU because {_obstacle()}. A GPU needs an NVIDIA "
            'driver and: pip install "renomlike[cuda12]" (or "renomlike[cuda13]")',
            RuntimeWarning,
            stacklevel=2,
        )
    _set(bool(activate), _disabled)


@contextmanager
def use_cuda(is_active: bool = True) -> Iterator[None]:
    """`set_cuda_active` inside a ``with`` block.

    Example:
        >>> with rm.cuda.use_cuda(False):
        ...     rm.cuda.is_cuda_active()
        False
    """
    before = _wanted
    set_cuda_active(is_active)
    try:
        yield
    finally:
        _set(before, _disabled)


@contextmanager
def disable_cuda(is_disabled: bool = True) -> Iterator[None]:
    """Stay on the CPU inside a ``with`` block, whatever `set_cuda_active` says.

    Example:
        >>> with rm.cuda.disable_cuda():
        ...     rm.cuda.is_cuda_active()
        False
    """
    before = _disabled
    _set(_wanted, bool(is_disabled))
    try:
        yield
    finally:
        _set(_wanted, before)


@contextmanager
def use_device(device_id: int) -> Iterator[None]:
    """Work on another GPU inside a ``with`` block. On the CPU it does nothing.

    Example:
        >>> with rm.cuda.use_device(0):
        ...     y = rm.Node([1.0]) + 1
    """
    if not runtime.active:
        yield
        return
    before = cuGetDevice()
    cuSetDevice(device_id)
    try:
        yield
    finally:
        cuSetDevice(before)


def release_mem_pool() -> None:
    """Give cached device memory back to the driver. On the CPU it does nothing.

    Example:
        >>> rm.cuda.release_mem_pool()
    """
    if "cuda" in vars(cupy) and has_cuda():
        cupy.get_default_memory_pool().free_all_blocks()


def require_gpu(name: str) -> None:
    if not has_cuda():
        raise ValueError(f"{name}: needs a GPU, but {_obstacle()}; guard the call with has_cuda()")


def device_name() -> str:
    """The current GPU's product name."""
    return cupy.cuda.runtime.getDeviceProperties(cuGetDevice())["name"].decode()


def cuGetDeviceCount() -> int:
    """The number of usable GPUs, which may be 0."""
    return cupy.cuda.runtime.getDeviceCount() if has_cuda() else 0


def cuGetDevice() -> int:
    """The number of this thread's current GPU."""
    require_gpu("cuGetDevice")
    return cupy.cuda.runtime.getDevice()


def cuSetDevice(device_id: int) -> None:
    """Make a GPU the current one for this thread."""
    require_gpu("cuSetDevice")
    if not 0 <= device_id < cuGetDeviceCount():
        raise ValueError(
            f"cuSetDevice: there is no GPU {device_id}; choose from 0 to {cuGetDeviceCount() - 1}"
        )
    cupy.cuda.Device(device_id).use()


def cuDeviceSynchronize() -> None:
    """Wait until the current GPU has finished all the work it was given."""
    require_gpu("cuDeviceSynchronize")
    runtime.refuse_in_capture("waits for the device")
    cupy.cuda.runtime.deviceSynchronize()


def cuGetMemInfo() -> tuple[int, int, int]:
    """Free, total and used bytes of the current GPU."""
    require_gpu("cuGetMemInfo")
    free, total = cupy.cuda.runtime.memGetInfo()
    return free, total, total - free
