"""How arrays enter and leave a graph, which reads and writes fixed addresses."""

import weakref
from collections.abc import Callable
from numbers import Number
from typing import Any

import numpy as np

from ... import config
from ...base import trees
from ...base.dtypes import FLOAT64, is_float, is_inexact
from ...base.types import Array
from ...base.warnings import warn
from ...core import Node, Variable
from ...core.node import as_constant
from ...cuda import arrays, runtime
from ...cuda.gpuvalue import GPUValue
from ...cuda.lowering import fusion
from ...cuda.runtime.graph import check_host_array, copy_into
from ...ops.math.masks import Mask

DATA = np.ndarray, np.floating, GPUValue
_DEAR_TO_COPY = 1 << 22  # Elements. A smaller copy takes less time than the host's own launch.


def is_data(value: object) -> bool:
    """Whether it goes through a buffer. Arrays of names, dates or objects stay on the host."""
    if isinstance(value, Node):
        return not isinstance(value, Variable)
    return isinstance(value, DATA) and value.dtype.kind not in "OUSTMm"


def describe(data: list[Any], others: list[Any], value: Any) -> Any:
    """What a graph depends on in an argument. It is appended to ``data`` or to ``others``."""
    if is_data(value):
        if isinstance(value, Mask):  # The result of a captured step.
            value = value.get_gpu().astype(bool)
        data.append(value)
        if not isinstance(value, Node):
            array = value._array if isinstance(value, GPUValue) else value
            return array.shape, array.dtype, False
        if value._tracked:
            raise TypeError(
                f"capture: an argument {value.shape} has history, which a CUDA graph cannot reach; "
                "compute it inside the step, or pass rm.constant(node)"
            )
        return value.shape, value.dtype, True
    others.append(value)
    if type(value).__hash__ is None or hasattr(value, "shape"):  # The guard reads what is in it.
        return id(value)  # Whoever keeps this also keeps ``others``, so the id is not reused.
    return type(value), repr(value) if isinstance(value, float | complex) else value  # -0.0, NaN


def replace_data(tree: object, replace: Callable[[Any], Any]) -> Any:
    return trees.map_leaves(lambda x: replace(x) if is_data(x) else x, tree, DATA)


def _on_host(value: Any) -> np.ndarray:
    whole = value.dtype.kind in "biu"
    return value if whole else arrays.as_floats("capture", value, config.precision)


def check_rounding(value: Any) -> None:
    """Warn of float64 values, such as timestamps, whose differences the cast to 32 bits spoils."""
    if type(value) is np.ndarray and value.dtype == FLOAT64 != config.precision and value.size:
        with np.errstate(all="ignore"):
            spread, error = np.ptp(value), abs(value - value.astype(config.precision)).max()
        if 0 < spread < 1000 * error and spread > 1e-12 * abs(value.flat[0]):
            warn(
                f"capture: an argument {value.shape} is rounded to float32, which blurs values "
                "that lie so close together; subtract their offset outside the step",
                RuntimeWarning,
            )


def _on_device(value: object) -> Array:
    if isinstance(value, Node):
        return value._device_value()
    return value._array if isinstance(value, GPUValue) else runtime.upload(_on_host(value))


class Input:
    """A fixed buffer for one array argument."""

    def __init__(self, value: object) -> None:
        source = _on_device(value)
        plain = is_float(source.dtype) and not isinstance(value, Node)
        dtype = config.precision if plain else source.dtype
        self.buffer = runtime.empty(source.shape, dtype, fusion.natural_order(source))
        self._direct = self.buffer.flags.c_contiguous and self.buffer.nbytes <= runtime.FEW_BYTES
        self._last: weakref.ref | None = None
        copy_into(self.buffer, source)

    def fill(self, value: Any) -> None:
        if self._last is not None and self._last() is value:
            return  # Nodes do not change, and one that is written to discards the graphs.
        self._last, buffer = None, self.buffer
        if not buffer.size:
            return
        if self._direct and type(value) is np.ndarray:
            runtime.send(value, buffer)
        else:
            copy_into(buffer, _on_device(value))
            if isinstance(value, Node) and not runtime.is_borrowed(fusion.force(value._device)):
                self._last = weakref.ref(value)


def as_argument(array: Array) -> Node | GPUValue:
    """A device array as a step is given it."""
    return as_constant(array) if is_inexact(array.dtype) else GPUValue._wrap(array, read_only=True)


class Output:
    """Where each launch leaves the values of a Node or a GPUValue, or what they are made from.

    Outer products, such as per-sample gradients, are written once, straight into the caller's copy.
    """

    def __init__(self, value: Node | GPUValue) -> None:
        array, self._is_node = _on_device(value), isinstance(value, Node)
        self._adopt = (Mask if isinstance(value, Mask) else Node)._adopt
        self._recipe = fusion.recipe(array) if array.size >= _DEAR_TO_COPY else None
        if self._recipe is None:
            order = fusion.natural_order(array)
            self._array = fusion.dense(array, order)
            self._allocate = runtime.maker(array.shape, array.dtype, order)

    def copy(self) -> Node | GPUValue:
        """A private copy, which the next launch will not overwrite."""
        if self._recipe is not None:
            return self._adopt(self._recipe())
        array = self._allocate()
        if array.size:
            array.data.copy_from_device_async(self._array.data, array.nbytes)
        return self._adopt(array) if self._is_node else GPUValue._wrap(array)


def as_outputs(tree: object) -> Any:
    return replace_data(tree, lambda x: Output(x) if isinstance(x, Node | GPUValue) else x)


def own_copy(value: Any) -> Any:
    """A result for one call: from an `Output`, or a host array that the step returned."""
    return value.copy() if type(value) in (Output, np.ndarray) else value


def check_result(result: object, differentiated: bool) -> None:
    for leaf in trees.leaves(result):
        if not (leaf is None or isinstance(leaf, (*DATA, Number, str))):
            raise TypeError(
                f"capture: the step returns a {type(leaf).__name__}, which a replay cannot "
                "refresh; return Nodes or GPUValues, alone or in lists, tuples and dicts"
            )
        if type(leaf) is np.ndarray:
            check_host_array(leaf)
        if isinstance(leaf, Node) and leaf._record.inputs and not differentiated:
            raise TypeError(
                "capture: the step returns a Node with history, which a replay cannot keep; call "
                "grad() and update() inside the step, or run it outside train()"
            )


def hand_over(result: object, differentiated: bool) -> Any:
    """Inference results go to other libraries, so they are made real on the host."""
    if differentiated:
        return result
    return replace_data(result, lambda x: x._real_on_host() if isinstance(x, Node) else x)
