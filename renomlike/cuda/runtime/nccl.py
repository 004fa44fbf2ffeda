"""Sums of device arrays over several processes, through CuPy's binding of NCCL."""

import contextlib
import importlib
from types import ModuleType
from typing import Any

from ...base.types import CupyArray
from .. import runtime
from . import cupy


def _library() -> ModuleType:
    with contextlib.suppress(RuntimeError):  # CuPy opens it by bare name, which misses the wheel.
        runtime.load_library("nccl")
    try:
        nccl = importlib.import_module("cupy.cuda.nccl")
    except ImportError:
        nccl = None
    if nccl is None or not nccl.available:
        raise ImportError(
            'DataParallel: NCCL cannot be loaded; pip install "renomlike[cuda12]" (or '
            '"renomlike[cuda13]"), on Linux'
        )
    return nccl


def new_id() -> Any:
    """What one process makes and all pass to `Communicator`."""
    return _library().get_unique_id()


def device_address() -> str:
    """What tells the current GPU from the others in its machine, however they are numbered."""
    return cupy.cuda.Device().pci_bus_id


class Communicator:
    """One process's end, on its current GPU. All processes must make theirs together."""

    def __init__(self, size: int, shared_id: Any, rank: int) -> None:
        self._nccl = _library()
        self._communicator = self._nccl.NcclCommunicator(size, shared_id, rank)

    def sum(self, array: CupyArray) -> None:
        """Replace a dense float32 or float64 array by the sum of all, on the current stream."""
        nccl, address = self._nccl, array.data.ptr
        kind = nccl.NCCL_FLOAT64 if array.itemsize == 8 else nccl.NCCL_FLOAT32
        self._communicator.allReduce(
            address, address, array.size, kind, nccl.NCCL_SUM, runtime.stream()
        )
