"""Turning the GPU on and off, and choosing which one."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

from ..base.warnings import warn
from ..cpu.buffers import calm_allocator
from . import borrowing, machine, runtime
from .runtime import cupy, replay

_wanted = False
_disabled = False
_announced = False
_DOCTOR = "For a full report: python -m renomlike.doctor"
_survey = functools.cache(machine.survey)


@functools.cache
def _obstacle() -> str | None:
    """Why the GPU cannot be used, if it cannot, and what to do about it."""
    problems = _survey().problems()
    return "\n".join([*map(str, problems), _DOCTOR]) if problems else None


def _announce(name: str) -> None:
    global _announced
    _announced = True
    warn(f"{name}: staying on the CPU because {_obstacle()}", RuntimeWarning)


def _set(wanted: bool, disabled: bool) -> None:
    global _wanted, _disabled
    _wanted, _disabled = wanted, disabled
    runtime.active = wanted and not disabled and has_cuda()
    if runtime.active:  # Masks and ids stay on the host, where NumPy makes temporaries of them.
        calm_allocator()


def has_cuda() -> bool:
    """Whether a GPU and its libraries are available.

    If there is a GPU that cannot be used, the first call warns with the cause and the remedy.

    Example:
        >>> rm.cuda.has_cuda() in (True, False)
        True
    """
    if _obstacle() and _survey().has_gpu and not _announced:
        _announce("has_cuda")
    return _obstacle() is None


def has_bfloat16() -> bool:
    """Whether there is a GPU that computes in bfloat16, which needs compute capability 8.0.

    Example:
        >>> low = "bfloat16" if rm.cuda.has_bfloat16() else "float16"
    """
    return has_cuda() and runtime.has_bfloat16()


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
    if activate and _obstacle():
        _announce("set_cuda_active")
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
    """Give cached device memory and pinned host memory back to the driver, if there is any.

    Example:
        >>> rm.cuda.release_mem_pool()
    """
    if "cuda" in vars(cupy) and has_cuda():
        replay.forget()
        borrowing.give_back()
        cupy.get_default_memory_pool().free_all_blocks()
        cupy.get_default_pinned_memory_pool().free_all_blocks()


def require_gpu(name: str) -> None:
    if _obstacle():
        raise ValueError(f"{name}: needs a GPU, so guard the call with has_cuda(); {_obstacle()}")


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
    runtime.local.recent.clear()  # They must not be computed along with another GPU's.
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
