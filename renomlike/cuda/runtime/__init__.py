"""CuPy, loaded on first use, and the traffic between host and device."""

import ctypes
import functools
import importlib.util
import math
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import DTypeLike

from ...base.dtypes import is_bfloat16
from ...base.layout import Order, Shape, dense_strides, row_major
from ...base.types import CupyArray
from ...base.warnings import user_frame, warn
from . import cache

T = TypeVar("T")
_ON_HOST = np.ndarray, np.generic, float, int, type(None)
BAD_MATRIX = 2  # As in ``solve.cu``.
FEW_BYTES = 1 << 16  # The driver queues a copy up to this size without waiting.
_UNSTAGED = 1 << 13  # Bytes up to which CuPy's staging is most of an upload's time.
_PINNED = 1  # cudaMemoryTypeHost
FOR_BFLOAT16 = (
    'bfloat16 needs compute capability 8.0, so on an older card use rm.autocast("float16") with '
    "rm.LossScaler"
)


class _LazyCupy:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Introspection must not load a GPU library.
            raise AttributeError(name)
        if "cupy" not in sys.modules and importlib.util.find_spec("cupy"):
            cache.make_kernel_cache_writable()
        value = getattr(importlib.import_module("cupy"), name)
        setattr(self, name, value)
        return value


class _Local(threading.local):
    watch: Any = None  # The `graph.Watch` of the captured step that this thread is running.

    def __init__(self) -> None:
        self.resources: list[Any] = []  # All that `per_device` has made for this thread.
        self.recent: list[Any] = []  # See `pending.recent`.


cupy: Any = _LazyCupy()
local = _Local()
active = False  # Whether ops run on the GPU. `switch` sets it.
epoch = 0
backward_passes = 0  # Tells one training step from the next.
_fault_flags: dict[int, tuple[CupyArray, np.ndarray]] = {}  # As either side sees the memory.


def invalidate_graphs() -> None:
    """Say that memory which a captured graph may point at was dropped or replaced."""
    global epoch
    epoch += 1


def on_device(value: object) -> bool:
    """Whether a raw value is device data."""
    return not isinstance(value, _ON_HOST)


def is_cupy(value: object) -> bool:
    """Whether this is a CuPy array, without importing CuPy to find out."""
    return sys.modules.get("cupy") is not None and isinstance(value, cupy.ndarray)


def is_borrowed(array: CupyArray) -> bool:
    """Whether a device array's memory may be another library's, which could write to it."""
    return not isinstance(array.data.mem, cupy.cuda.memory.PooledMemory)


def module_of(value: CupyArray) -> ModuleType:
    """``xp`` for a raw array or a Node."""
    return cupy if on_device(value) else np


def stream() -> int:
    """The current stream's handle."""
    return cupy.cuda.get_current_stream().ptr


def follow(earlier: Any) -> Any:
    """The current stream, made to wait for the work that was given to another one, if any."""
    current = cupy.cuda.get_current_stream()
    if earlier is not None and earlier.ptr != current.ptr:
        current.wait_event(earlier.record())
    return current


def per_device(make: Callable[[], T]) -> Callable[[], T]:
    """Cache what ``make`` returns, once for each thread and device."""
    made = threading.local()

    @functools.wraps(make)
    def get() -> T:
        try:
            return made.__dict__[cupy.cuda.runtime.getDevice()]
        except KeyError:
            pass
        local.resources.append(make())
        return made.__dict__.setdefault(cupy.cuda.runtime.getDevice(), local.resources[-1])

    return get


@per_device
def multiprocessors() -> int:
    return cupy.cuda.Device().attributes["MultiProcessorCount"]


@per_device
def has_bfloat16() -> bool:
    """Whether the card's tensor cores take bfloat16 and TF32."""
    return int(cupy.cuda.Device().compute_capability) >= 80


@functools.cache
def load_library(name: str) -> ctypes.CDLL:
    """Open one of NVIDIA's libraries, from its wheel or from the system."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib(name).abs_path)


def user_line() -> str:
    """``file:line`` of the innermost caller outside this library and NumPy."""
    frame, _ = user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def capturing() -> bool:
    """Whether device work is being written into a graph instead of being run."""
    return local.watch is not None and local.watch.capturing


def each_step(work: Callable[[], None]) -> None:
    """Do host work now and, if a graph is being captured, before each of its later launches."""
    if capturing():
        local.watch.each_step.append(work)
    lasting(work)


def lasting(make: Callable[[], T]) -> T:
    """Run ``make`` at once and outside any graph, for device state that outlives a step."""
    return make() if local.watch is None else local.watch.outside(make)


def refuse_in_capture(what: str) -> None:
    """Raise if a captured step is running: ``what`` would wait for the device."""
    if local.watch is not None:
        local.watch.refusal = (
            f"capture: {user_line()} {what}, which a CUDA graph cannot replay; "
            "return the value from the step and do this outside"
        )
        raise ValueError(local.watch.refusal)


def empty(shape: Shape, dtype: Any, order: Order) -> CupyArray:
    """An uninitialised device array whose memory is in the given order."""
    return maker(tuple(shape), dtype, order)()


@functools.lru_cache(maxsize=8192)
def maker(shape: Shape, dtype: DTypeLike, order: Order) -> Callable[[], CupyArray]:
    """A function that gives `empty` device arrays of one kind, with the least host time."""
    dtype, array, allocate = np.dtype(dtype), cupy.ndarray, cupy.cuda.alloc
    size, strides = math.prod(shape) * dtype.itemsize, dense_strides(shape, order, dtype.itemsize)
    if size == 0:
        return lambda: cupy.empty(shape, dtype)
    return lambda: array(shape, dtype, allocate(size), strides)


def upload(array: np.ndarray) -> CupyArray:
    """A device copy of a host array's present values. It does not wait for the device."""
    if local.watch is not None:
        return local.watch.constant(array)
    array = np.asarray(array, order="C")
    if 0 < array.nbytes <= _UNSTAGED and array.dtype.isnative:
        return send(array, maker(array.shape, array.dtype, row_major(array.ndim))())
    # CuPy stages ordinary memory, but leaves pinned memory to be read when the device gets there.
    return cupy.asarray(array.copy() if is_pinned(array) else array)


def send(array: np.ndarray, target: CupyArray) -> CupyArray:
    """Write a host array to a row-major device array of at most `FEW_BYTES`, without waiting."""
    host = np.array(array, target.dtype, order="C")  # Not pinned, so it is read by the return.
    target.data.copy_from_host_async(host.ctypes.data, host.nbytes)
    return target


def is_pinned(array: np.ndarray) -> bool:
    return cupy.cuda.runtime.pointerGetAttributes(array.ctypes.data).type == _PINNED


def mapped(pinned: np.ndarray) -> CupyArray:
    """A host array as kernels read and write it, across the bus. No stride may be negative."""
    start, stop = byte_bounds(pinned)
    memory = cupy.cuda.UnownedMemory(start, stop - start, pinned, cupy.cuda.runtime.getDevice())
    pointer = cupy.cuda.MemoryPointer(memory, 0)
    return cupy.ndarray(pinned.shape, pinned.dtype, pointer, pinned.strides)


def download(array: CupyArray, out: np.ndarray | None = None) -> np.ndarray:
    """A host copy of a device array, once it is ready. bfloat16 arrives as float32."""
    refuse_in_capture("reads a value on the host")
    host = array.get(out=out)
    _raise_fault(array.device.id)
    return host.astype(np.float32) if is_bfloat16(host.dtype) else host


def fault_flag() -> CupyArray:
    """Where kernels report a bad index or matrix: see ``checked_index`` in ``common.cuh``.

    It lies in the host's memory, so that looking at it takes no transfer.
    """
    device = cupy.cuda.runtime.getDevice()
    if device not in _fault_flags:
        host = np.ndarray(4, np.int64, lasting(lambda: cupy.cuda.alloc_pinned_memory(32)))
        host.fill(0)
        _fault_flags[device] = mapped(host), host
    return _fault_flags[device][0]


def wait() -> None:
    """Wait for the current stream, and raise what its kernels have reported."""
    cupy.cuda.get_current_stream().synchronize()
    _raise_fault(cupy.cuda.runtime.getDevice())


def _raise_fault(device: int) -> None:
    if device not in _fault_flags:
        return
    flag = _fault_flags[device][1]
    raised, index, size, rounded = flag.tolist()
    if raised or rounded:
        flag.fill(0)
    if raised == BAD_MATRIX:
        raise np.linalg.LinAlgError(
            "an earlier GPU op met a matrix that is singular or, for cholesky, not positive "
            "definite; add a small multiple of the identity"
        )
    if raised:
        raise IndexError(
            f"an earlier GPU op met index {index}, out of bounds for an axis of size {size}; "
            "check the ids, labels or indices that were given on the device"
        )
    if rounded:
        warn(
            "capture: integers of 2**53 or more were held as floats, and may have been rounded; "
            "keep to a GPUValue's operators and np.where, and write (x > 0).astype(int) for a mask",
            RuntimeWarning,
        )


def out_of_memory(where: str, error: MemoryError) -> MemoryError:
    """The error to raise in place of CuPy's, or of one that an op inside this one raised."""
    reason = vars(error).get("reason", str(error))
    explained = MemoryError(
        f"{where}: out of GPU memory ({reason}). The weights are intact; try a smaller batch, "
        "rm.autocast or rm.recompute"
    )
    vars(explained)["reason"] = reason
    return explained


def low_precision(dtype: DTypeLike | None) -> str | None:
    """The name of the type that `autocast` is asked for, if the device has it."""
    name = dtype if dtype is None or isinstance(dtype, str) else getattr(dtype, "__name__", dtype)
    if name not in (None, "bfloat16", "float16"):
        raise ValueError(f'autocast: dtype must be "bfloat16", "float16" or None, not {dtype!r}')
    if name == "bfloat16" and active and not has_bfloat16():
        raise ValueError(f"autocast: {FOR_BFLOAT16}")
    return name and str(name)
