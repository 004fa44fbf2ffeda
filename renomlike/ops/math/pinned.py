"""Large plain results of the GPU, such as masks and ids, whose arithmetic goes on there.

They have to be right on the host, so each result is downloaded. For large arrays that still takes
a small share of the time that NumPy does.
"""

import contextlib
import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, SupportsIndex

import numpy as np
from numpy.lib.array_utils import byte_bounds, normalize_axis_tuple
from numpy.typing import DTypeLike

from ...base import trees
from ...base.dtypes import FLOAT64
from ...base.layout import Shape
from ...base.types import Array, CupyArray
from ...core import dispatch, modes
from ...core.storage import Storage
from ...cuda import runtime
from ...cuda.lowering import fusion, whole
from ...cuda.runtime import cupy

LEAST = 1 << 16
"""Fewer elements take less time on the host than a launch does."""

BITWISE = np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert
_SPARSEST = 16  # A view that takes less of the memory that it spans is gathered by the host.
_TYPES = frozenset(map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 f4 f8".split()))
_DIVISIONS = np.floor_divide, np.remainder
_TESTS = frozenset(
    "logical_and logical_or logical_xor logical_not "
    "greater greater_equal less less_equal equal not_equal".split()
)
_EXACT = _TESTS.union(
    "add subtract multiply negative absolute minimum maximum clip where "
    "bitwise_and bitwise_or bitwise_xor invert".split()
)
_COUNTS: dict[np.ufunc, tuple] = {np.add: (None, FLOAT64, np.dtype(int))}  # With their dtype=.
_COUNTS |= dict.fromkeys((np.logical_or, np.logical_and), (None, whole.BOOL))
_WIDE = 4  # Bytes from which a warp's elements make a transfer that the bus carries well.


class PinnedArray(np.ndarray):
    """An array that the device has written, and can read back at the speed of the bus."""

    _process = 0  # One that is forked from it cannot use the device.

    def __array_finalize__(self, source: Any) -> None:
        self._process = getattr(source, "_process", 0)

    def _is_for_device(self) -> bool:
        """A captured step must follow the host's values."""
        return runtime.active and runtime.local.watch is None and self._process == os.getpid()

    def _device_copy(self) -> CupyArray | None:
        """The values on the device, where nothing changes them; None if the host had better act."""
        if self.size < LEAST or not self._is_for_device() or min(self.strides) < 0:
            return None
        start, stop = byte_bounds(self)
        if stop - start > _SPARSEST * self.nbytes or self.dtype not in _TYPES:
            return None
        memory = cupy.cuda.alloc(stop - start)
        memory.copy_from_host_async(start, stop - start, cupy.cuda.get_current_stream())
        runtime.wait()  # The caller may write to it next.
        return cupy.ndarray(self.shape, self.dtype, memory, self.strides)

    def _unlock(self) -> None:
        """Get ready to be written to."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if any(isinstance(value, Storage) for value in inputs):
            return NotImplemented
        if method == "__call__" and not kwargs and (found := _on_device(ufunc, inputs)) is not None:
            return found
        if method == "reduce" and (found := _counted(ufunc, *inputs, **kwargs)) is not None:
            return found
        return _on_host(getattr(ufunc, method), inputs, kwargs, method == "at")

    def __array_function__(
        self, function: Callable, types: Iterable[type], args: tuple, kwargs: dict[str, object]
    ) -> Any:
        if any(issubclass(kind, Storage) for kind in types):
            return NotImplemented
        if function in (np.sum, np.mean, np.any, np.all):  # They come back as a ufunc's `reduce`.
            return super().__array_function__(function, types, args, kwargs)
        is_choice = function in (np.where, np.clip) and len(args) == 3 and not kwargs
        if is_choice and (found := _on_device(function, args)) is not None:
            return found
        return _on_host(function, args, kwargs, function in dispatch.WRITERS)

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)  # A small one is spared the cost of these methods.
        return _plain(part) if type(part) is PinnedArray and part.size < LEAST else part

    def astype(self, dtype: DTypeLike, *args: Any, **kwargs: Any) -> Any:
        is_exact = self.dtype.kind != "f" and np.dtype(dtype) in _TYPES and not (args or kwargs)
        if is_exact and (values := self._device_copy()) is not None:
            return download(values.astype(dtype))
        return _plain(self).astype(dtype, *args, **kwargs)

    def __repr__(self) -> str:
        return repr(_plain(self))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return _plain(self).copy().__reduce_ex__(protocol)


class MirroredMask(PinnedArray):
    """Truth values whose device copy is kept, so that ops need not upload them or wait.

    It is locked so that it cannot change unseen. Writing to it, or to a view of it, in any of
    NumPy's usual ways unlocks it and drops the device copy.
    """

    _device: Any = None
    _origin: "MirroredMask | None" = None  # What it is a view of.

    def __array_finalize__(self, source: Any) -> None:
        super().__array_finalize__(source)
        if isinstance(source, MirroredMask) and np.may_share_memory(_plain(self), _plain(source)):
            self._origin = source

    def _device_copy(self) -> CupyArray | None:
        root = self
        while root._origin is not None:
            root = root._origin
        flags, is_forwards = root._device, min(self.strides, default=0) >= 0
        is_usable = flags is not None and self.dtype == whole.BOOL and is_forwards
        if is_usable and self._is_for_device() and flags.device.id == cupy.cuda.runtime.getDevice():
            if root is self and flags.shape == self.shape:
                return flags
            offset = byte_bounds(self)[0] - byte_bounds(root)[0]
            return cupy.ndarray(self.shape, whole.BOOL, flags.data + offset, self.strides)
        return super()._device_copy()

    def _unlock(self) -> None:
        if self._origin is not None:
            self._origin._unlock()
        self._device = None
        np.ndarray.setflags(self, write=True)

    @property
    def flat(self) -> Any:
        self._unlock()
        return _plain(self).flat

    @flat.setter
    def flat(self, values: Any) -> None:
        self.flat[:] = values


def _unlocking(name: str) -> Callable[..., Any]:
    def method(self: MirroredMask, *args: object, **kwargs: object) -> Any:
        self._unlock()
        return getattr(np.ndarray, name)(self, *args, **kwargs)

    return method


for _name in "__setitem__ fill put sort partition setfield setflags".split():
    setattr(MirroredMask, _name, _unlocking(_name))


def _plain(array: PinnedArray) -> np.ndarray:
    return np.asarray(array)


def _on_host(function: Callable, args: Any, kwargs: dict[str, object], writes_first: bool) -> Any:
    for target in trees.leaves((kwargs.get("out"), args[:writes_first]), PinnedArray):
        target._unlock()
    args, kwargs = trees.map_leaves(_plain, (args, kwargs), PinnedArray)
    return function(*args, **kwargs)


def _empty(shape: Shape, dtype: np.dtype, kind: type[PinnedArray] = PinnedArray) -> PinnedArray:
    memory = cupy.cuda.alloc_pinned_memory(math.prod(shape) * dtype.itemsize)
    result = np.ndarray(shape, dtype, memory).view(kind)
    result._process = os.getpid()
    return result


def download(array: CupyArray, is_mirrored: bool = False) -> np.ndarray:
    """A host copy. If it is large, that is a `PinnedArray`, or on request a `MirroredMask`."""
    if array.size < LEAST:
        return runtime.download(array)
    array = array if array.flags.c_contiguous else array.copy()
    result = _empty(array.shape, array.dtype, MirroredMask if is_mirrored else PinnedArray)
    runtime.download(array, _plain(result))
    if isinstance(result, MirroredMask):
        np.ndarray.setflags(result, write=False)
        result._device = array
    return result


def device_copy(array: np.ndarray) -> CupyArray:
    """`runtime.upload`, by the quickest way that the array has."""
    values = array._device_copy() if isinstance(array, PinnedArray) else None
    return runtime.upload(array) if values is None else values


def checked_copy(indices: object, size: int, wraps: bool) -> Array | None:
    """Large ids, checked on the device. If one is bad None, since the host's check says more."""
    given = indices._device_copy() if isinstance(indices, PinnedArray) else None
    if given is not None and given.dtype.kind in "iu":
        with contextlib.suppress(IndexError):
            ids = whole.checked(given, size, wraps)
            runtime.wait()
            return ids
    return None


def _is_worth_it(inputs: Sequence[Any]) -> bool:
    """Whether the result is large, and all the operands that are as large lie ready."""
    given = [x for x in inputs if isinstance(x, np.ndarray)]
    if not runtime.active or modes.current.interceptors or math.prod(x.size for x in given) < LEAST:
        return False
    size = np.broadcast(*given).size
    return size >= LEAST and all(
        x._is_for_device() if isinstance(x, PinnedArray) else 2 * x.size <= size for x in given
    )


def _is_usual(x: Any) -> bool:
    if type(x) in (np.ndarray, PinnedArray, MirroredMask) or isinstance(x, np.generic):
        return x.dtype in _TYPES
    return type(x) in (bool, int, float)


def _is_exact(function: Callable, inputs: Sequence[Any]) -> bool:
    """Whether CuPy gives just what NumPy does. NumPy also warns of a division by 0."""
    if function in _DIVISIONS:
        a, b = inputs
        return type(b) is int and b != 0 and _is_usual(a) and a.dtype.kind != "f"
    is_known = function.__name__ in _EXACT and getattr(function, "nin", 3) == len(inputs)
    return is_known and all(map(_is_usual, inputs))


def _on_device(function: Callable, inputs: Sequence[Any]) -> np.ndarray | None:
    """An elementwise function of plain values, unless the host had better compute it."""
    if not (_is_exact(function, inputs) and _is_worth_it(inputs)):
        return None
    first = function is np.where  # The condition has no say in the type.
    dtype = np.result_type(*[getattr(x, "dtype", x) for x in inputs[first:]])
    try:
        given = [x if isinstance(x, np.ndarray) else dtype.type(x) for x in inputs[first:]]
    except OverflowError:
        return None
    shape = np.broadcast(*given, inputs[0]).shape
    operands = [_read(x, shape).astype(dtype, copy=False) if x.ndim else x[()] for x in given]
    if first:
        return download(cupy.where(_read(np.asanyarray(inputs[0]), shape), *operands))
    if (name := function.__name__) == "clip":
        name, operands = "minimum", [cupy.maximum(*operands[:2]), operands[2]]
    if name in _TESTS or dtype.itemsize < _WIDE:
        is_mirrored = all(type(x) is MirroredMask for x in inputs)
        return download(getattr(cupy, name)(*operands), is_mirrored and dtype == whole.BOOL)
    result = _empty(shape, dtype)
    getattr(cupy, name)(*operands, out=runtime.mapped(result))  # The bus runs both ways at once.
    runtime.wait()
    return result


def _read(x: np.ndarray, shape: Shape) -> CupyArray:
    """An operand of a kernel that is waited for. If that reads it once and in order, no copy."""
    in_order = x.flags.c_contiguous or (x.ndim == 1 and x.strides[0] > 0)
    if x.shape == shape and x.itemsize >= _WIDE and in_order and runtime.is_pinned(x):
        return runtime.mapped(x)
    return device_copy(x)


def _counted(
    ufunc: np.ufunc, x: Any, axis: Any = 0, dtype: Any = None, keepdims: bool = False, **others: Any
) -> Any:
    """A sum, ``any`` or ``all`` of truth values, unless the host had better compute it."""
    is_usual = others.pop("where", True) is True and not others and dtype in _COUNTS.get(ufunc, ())
    is_quick = ufunc is not np.add and axis is None  # NumPy stops at the first that decides.
    is_large_mask = type(x) is MirroredMask and x.dtype == whole.BOOL and x.size >= 4 * LEAST
    if is_quick or not (is_usual and is_large_mask and _is_worth_it([x])):
        return None
    sample = ufunc.reduce(np.ones((1,) * x.ndim, bool), axis, dtype)  # NumPy's type, or refusal.
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    counts = fusion.force(fusion.reduce("sum", device_copy(x), axes, FLOAT64))
    if ufunc is np.logical_and:
        counts = counts == x.size // counts.size
    counts = counts.astype(sample.dtype)
    return download(counts if keepdims else counts.squeeze(axes))[()]


def true_places(mask: np.ndarray) -> Array:
    """``np.flatnonzero`` of host truth values. For many, the active device works it out."""
    if not runtime.active or mask.size < LEAST or runtime.local.watch is not None:
        return np.flatnonzero(mask)
    return cupy.flatnonzero(device_copy(mask))


def _compared(value: Any, inputs: Sequence[Any]) -> Any:
    """What the device compares, or None unless that gives just what NumPy would."""
    if isinstance(value, MirroredMask):
        return value._device_copy()
    if isinstance(value, Storage):
        is_usual = value._device is not None and value.dtype.kind != "c"
        return value._lend(value._device_value()) if is_usual else None
    # Beside float16 NumPy rounds a number to that, and it does not round its own scalars.
    is_weak = type(value) in (int, float) and all(
        isinstance(x, Storage) and x.dtype != np.float16 for x in inputs if x is not value
    )
    return float(value) if is_weak else None


def compare(test: np.ufunc, inputs: Sequence[Any]) -> Any:
    """``test(*inputs)`` with a Node among them, or NotImplemented if the host had better do it."""
    shape = np.broadcast_shapes(*[value.shape for value in inputs if isinstance(value, np.ndarray)])
    if math.prod(shape) < LEAST or modes.current.interceptors or test in BITWISE:
        return NotImplemented
    operands = [_compared(value, inputs) for value in inputs]
    if any(operand is None for operand in operands):
        return NotImplemented
    return download(fusion.dense(fusion.defer(test, operands, shape, whole.BOOL)), is_mirrored=True)
