"""Device memory of other libraries, which goes back to them only when our kernels are done.

Its owner may hand it out again at once, to a stream that does not wait for ours.
"""

import weakref
from typing import Any

from ..base.types import CupyArray
from ..expr import graph
from . import runtime
from .lowering.pending import array_at
from .runtime import cupy

_in_use: dict[Any, CupyArray] = {}  # By the event that follows the last work on each.


class _Loan:
    """It lives as long as any view of a borrowed array."""


def give_back() -> None:
    """Let go of the arrays that nothing reads any more."""
    for event in _in_use.copy():
        if event.done:
            _in_use.pop(event, None)


def _end(array: CupyArray, stream: Any) -> None:
    with array.device:
        if not stream.done:
            _in_use[stream.record()] = array


def borrowed(array: CupyArray) -> CupyArray:
    """An array over the same memory, for work on the current stream."""
    if not array.size or runtime.capturing():
        return array
    give_back()
    loan, spans = _Loan(), [(n - 1) * s for n, s in zip(array.shape, array.strides, strict=True)]
    weakref.finalize(loan, _end, array, cupy.cuda.get_current_stream()).atexit = False
    before, size = sum(-span for span in spans if span < 0), sum(map(abs, spans)) + array.itemsize
    memory = cupy.cuda.UnownedMemory(array.data.ptr - before, size, loan, array.device.id)
    stored = graph.stored(array.shape, array.dtype, array.strides, False)
    return array_at(stored, cupy.cuda.MemoryPointer(memory, before))
