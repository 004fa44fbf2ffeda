"""Finding the op that first made a NaN."""

import linecache
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..base.dtypes import FLOAT32, FLOAT64
from ..core import Node
from ..core.grads import Grads
from ..core.interception import Interceptor, Run, intercepting
from ..core.storage import raw_of
from ..cuda import runtime
from ..cuda.kernels import sums
from ..cuda.lowering import fusion
from .notes import Notes

_NAN, _INFINITY = "NaN", "infinity"


def _unless_finite(x: Any) -> Any:
    return np.where(np.isfinite(x), 0, abs(x))


def _fault_in(value: object) -> str | None:
    """NaN if the value holds any, else infinity if it holds any."""
    if isinstance(value, list | tuple):
        return min(filter(None, map(_fault_in, value)), key=(_NAN, _INFINITY).index, default=None)
    if not (hasattr(value, "dtype") or isinstance(value, float)):  # A hook's other arguments.
        return None
    array: Any = raw_of(value, FLOAT64)
    if runtime.on_device(array) and array.ndim and array.size:
        runtime.refuse_in_capture("runs inside rm.debug_nan")
        # This sum is NaN, infinite or 0, and reading a pending value leaves it pending.
        faults = fusion.defer(_unless_finite, (array,), array.shape, array.dtype)
        array = sums.sum_axes(faults, tuple(range(array.ndim)), FLOAT32)
    if runtime.on_device(array):
        array = runtime.download(fusion.force(array))
    return None if np.isfinite(array).all() else _NAN if np.isnan(array).any() else _INFINITY


def _quoted(place: str) -> str:
    file, _, line = place.rpartition(":")
    text = linecache.getline(file, int(line)).strip()
    return f"{place} (`{text}`)" if text else place


class _Watch(Interceptor):
    def __init__(self, stops_at: tuple[str, ...]) -> None:
        self.stops_at = stops_at
        self.places = Notes()
        self.layers: list[str] = []
        self.infinity: str | None = None  # The latest op to make one from finite values.

    def model(self, model: Any, args: tuple, run: Run) -> Any:
        self.layers.append(type(model).__name__)
        try:
            return run()
        finally:
            self.layers.pop()

    def _judge(self, fault: str, culprit: str, given: dict[str, Any]) -> None:
        faults = {name: found for name, value in given.items() if (found := _fault_in(value))}
        if fault not in self.stops_at:
            self.infinity = self.infinity if faults else culprit
            return
        message = f"debug_nan: {culprit} made {fault}"
        for name, found in faults.items():
            if found == fault:
                raise FloatingPointError(
                    f"debug_nan: {culprit} was given {fault} in {name}; check the data, the "
                    "weights and whatever was computed outside the with block"
                )
            message += f"; {name} holds {found}"
        if faults and self.infinity:
            message += f". The latest infinity came from {self.infinity}"
        raise FloatingPointError(message if faults else f"{message} from finite values")

    def forward(self, op: type, inputs: tuple, options: dict[str, object], run: Run) -> Any:
        y = run()
        place = runtime.user_line(), " > ".join(self.layers)
        self.places.add(y, place)
        if fault := _fault_in(y):
            given = {
                f"its input {i} {getattr(x, 'shape', '')}".strip(): x
                for i, x in enumerate(inputs, 1)
            }
            self._judge(fault, _called(op, place), given)
        return y

    def backward(self, node: Node, dy: Any, grads: Grads, run: Run) -> None:
        run()
        for edge in node._record.edges:
            if edge._tracked and (fault := _fault_in(grads._sums.get(id(edge)))):
                culprit = f"the gradient of {_called(type(node), self.places.get(node))}"
                self._judge(fault, culprit, {f"its incoming gradient {node.shape}": dy})


def _called(op: type, place: tuple[str, str] | None) -> str:
    if place is None:
        return f"{op.__name__} (called outside the with block)"
    return f"{op.__name__}{f' in {place[1]}' if place[1] else ''} at {_quoted(place[0])}"


@contextmanager
def debug_nan(infinity: bool = False) -> Iterator[None]:
    """Raise `FloatingPointError` at the first op whose result or gradient holds NaN.

    The error names the op, the layers around it and your line that called it, for a gradient too.
    Put the forward pass and ``grad()`` inside the block. It is slow: it reads every result.

    Args:
        infinity: Stop at an infinity as well. Masks that are made of ``-inf`` then stop it too.

    Example:
        >>> with rm.debug_nan():
        ...     rm.log(rm.Variable([-1.0]))  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        FloatingPointError: debug_nan: log at ... made NaN from finite values
    """
    watch = _Watch((_NAN, _INFINITY) if infinity else (_NAN,))
    with intercepting(watch), np.errstate(all="ignore"):
        yield
