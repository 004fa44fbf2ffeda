"""What all cuDNN calls share: the handle, tensor descriptors and cuDNN's limits."""

import contextlib
import ctypes
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from ... import config
from ...base import layout
from ...base.layout import Order, Shape
from .. import runtime
from ..gpuvalue import GPUValue, get_gpu
from ..lowering import fusion
from ..runtime.binding import Binding, Refused
from ..types import Value

api = Binding(
    "cudnn",
    {
        "cudnnCreate": "p",
        "cudnnSetStream": "pp",
        "cudnnCreateTensorDescriptor": "p",
        "cudnnSetTensorNdDescriptor": "piipp",
    },
    {
        "CUDNN_DATA_FLOAT": 0,
        "CUDNN_DATA_DOUBLE": 1,
        "CUDNN_DATA_HALF": 2,
        "CUDNN_DATA_BFLOAT16": 9,
    },
)

_DATA_TYPES = {
    "float32": api.CUDNN_DATA_FLOAT,
    "float64": api.CUDNN_DATA_DOUBLE,
    "float16": api.CUDNN_DATA_HALF,
    "bfloat16": api.CUDNN_DATA_BFLOAT16,
}


@functools.cache
def data_type(dtype: np.dtype) -> int:
    return _DATA_TYPES[dtype.name]


def ints(values: Shape) -> Any:
    return (ctypes.c_int * len(values))(*values)


def accepts(*values: Value) -> bool:
    """Whether cuDNN is switched on and takes tensors of these sizes."""
    return config.use_cudnn and all(0 < value.size < 2**31 for value in values)


def check_size(shape: Shape) -> None:
    if not 0 < math.prod(shape) < 2**31:
        raise Refused(f"cuDNN takes no empty tensor, nor 2**31 elements, and one is {shape}")


@functools.cache
def tensor(shape: Shape, order: Order, dtype: np.dtype) -> int:
    """The descriptor of a dense tensor, padded to 4 dimensions with trailing axes of length 1."""
    check_size(shape)
    extra = tuple(range(len(shape), 4))
    last = len(shape) > 2 and order == layout.channels_last(len(shape))
    shape += (1,) * len(extra)
    order = layout.channels_last(len(shape)) if last else order + extra
    descriptor = api.create("cudnnCreateTensorDescriptor")
    strides = layout.dense_strides(shape, order)
    api.cudnnSetTensorNdDescriptor(
        descriptor, data_type(dtype), len(shape), ints(shape), ints(strides)
    )
    return descriptor


def public(method: Callable[..., Any]) -> Callable[..., Any]:
    """Let a handle's method, written for raw arrays, also take Nodes and GPUValues.

    Given any of those, it returns GPUValues.
    """

    def unwrap(value: object) -> Any:
        return get_gpu(value)._array if isinstance(value, GPUValue | np.ndarray) else value

    def wrap(value: object) -> Any:
        return None if value is None else GPUValue._wrap(fusion.force(value))

    @functools.wraps(method)
    def call(self: Any, first: Any, *args: object, **kwargs: object) -> Any:
        if not isinstance(first, GPUValue | np.ndarray):
            return method(self, first, *args, **kwargs)
        keywords = {name: unwrap(value) for name, value in kwargs.items()}
        result = method(self, unwrap(first), *map(unwrap, args), **keywords)
        return tuple(map(wrap, result)) if isinstance(result, tuple) else wrap(result)

    return call


class BaseHandle:
    """A ``cudnnHandle_t``. Entering it points it at the current stream.

    Attributes:
        pointer: The handle itself, for calls of your own through ctypes.
    """

    def __init__(self) -> None:
        self.pointer = runtime.lasting(lambda: api.create("cudnnCreate"))
        self._stream = 0

    def _use(self, stream: int) -> None:
        if stream != self._stream:
            api.cudnnSetStream(self.pointer, stream)
            self._stream = stream

    @contextlib.contextmanager
    def _visiting(self) -> Iterator[None]:
        """Use the current stream, which may be recording, and then the earlier one again."""
        before = self._stream
        self._use(runtime.stream())
        try:
            yield
        finally:
            self._use(before)

    def __enter__(self) -> Self:
        self._use(runtime.stream())
        return self

    def __exit__(self, *error: object) -> None:
        return None
