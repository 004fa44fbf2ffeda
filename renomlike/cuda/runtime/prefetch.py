"""Copies between host and device that make neither wait, through pinned memory."""

from collections import deque
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...base.dtypes import FLOAT32, is_float, promote
from ...base.types import CupyArray
from .. import runtime
from ..lowering import fusion
from . import cupy

_MOST_IN_FLIGHT = 3  # Bounds the pinned memory when the host runs ahead of the device.


def _pinned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    count = int(np.prod(shape))
    memory = cupy.cuda.alloc_pinned_memory(max(count, 1) * np.dtype(dtype).itemsize)
    return np.frombuffer(memory, dtype, count).reshape(shape)


def _mark(stream: Any) -> Any:
    """An event that is done once the stream's work so far is."""
    event = cupy.cuda.Event(disable_timing=True)
    event.record(stream)
    return event


class Uploader:
    """Uploads groups of arrays on a stream of its own: `send` each, `seal`, and later `receive`."""

    def __init__(self) -> None:
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._group: list[tuple[np.ndarray, CupyArray]] = []
        self._in_flight: deque[tuple[Any, Any]] = deque()

    def send(self, array: np.ndarray, dtype: DTypeLike) -> CupyArray:
        """The device array that will hold the values, which are read at once."""
        source = _pinned(array.shape, dtype)
        source[...] = array
        # From the consumer's pool, so that it is reused only after the consumer's kernels.
        self._group.append((source, cupy.empty(array.shape, dtype)))
        return self._group[-1][1]

    def seal(self) -> Any:
        """Start the group's copies, and return its ticket."""
        group, self._group = self._group, []
        # Kernels that are still queued may be using the memory that the pool just handed out.
        self._stream.wait_event(_mark(cupy.cuda.get_current_stream()))
        for source, target in group:
            if source.size:
                target.data.copy_from_host_async(source.ctypes.data, source.nbytes, self._stream)
        ticket = _mark(self._stream)
        self._in_flight.append((ticket, group))
        while self._in_flight and (
            len(self._in_flight) > _MOST_IN_FLIGHT or self._in_flight[0][0].done
        ):
            self._in_flight[0][0].synchronize()
            self._in_flight.popleft()
        return ticket

    def receive(self, ticket: Any) -> None:
        """Make the current stream's later work follow the group's copies."""
        cupy.cuda.get_current_stream().wait_event(ticket)

    def close(self) -> None:
        """Finish the copies, before their memory goes back to the pools."""
        self._stream.synchronize()
        self._in_flight.clear()


class Download:
    """Raw values on their way to the host. Those already there pass through."""

    def __init__(self, values: list[CupyArray]) -> None:
        self._event: Any = None
        self._values = values
        if any(map(runtime.on_device, values)):
            self._values = [self._start(x) if runtime.on_device(x) else x for x in values]
            self._event = _mark(cupy.cuda.get_current_stream())

    @staticmethod
    def _start(value: CupyArray) -> np.ndarray:
        if is_float(value.dtype):
            value = fusion.cast(value, promote(value.dtype, FLOAT32))
        source = fusion.dense(value)
        target = _pinned(source.shape, source.dtype)
        if target.size:
            stream = cupy.cuda.get_current_stream()
            source.data.copy_to_host_async(target.ctypes.data, target.nbytes, stream)
        return target

    @property
    def done(self) -> bool:
        return self._event is None or self._event.done

    def result(self) -> list[np.ndarray]:
        """The host arrays, once they have arrived."""
        if self._event is not None:
            self._event.synchronize()
            self._event = None
        return self._values

    def __del__(self) -> None:
        self.result()  # The pinned pool must not hand out memory that is still being written.
