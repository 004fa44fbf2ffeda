"""cuDNN's recurrent networks: whole sequences through stacked layers, forward and backward."""

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import config
from .. import rnn_layout, runtime
from ..binding import Binding, LibraryError
from ..padding import aligned
from ..rnn_layout import Network
from ..runtime import FLOAT32, Array, cupy
from . import library
from .library import BaseHandle, data_type, ints

api = Binding(
    "cudnn",
    {
        "cudnnDestroyTensorDescriptor": "p",
        "cudnnCreateDropoutDescriptor": "p",
        "cudnnSetDropoutDescriptor": "ppfpzl",
        "cudnnCreateRNNDescriptor": "p",
        "cudnnSetRNNDescriptor_v8": "piiiiiiiiiiiipu",
        "cudnnGetRNNWeightSpaceSize": "ppp",
        "cudnnGetRNNWeightParams": "ppizpipppp",
        "cudnnCreateRNNDataDescriptor": "p",
        "cudnnDestroyRNNDataDescriptor": "p",
        "cudnnSetRNNDataDescriptor": "piiiiipp",
        "cudnnGetRNNTempSpaceSizes": "ppippp",
        "cudnnRNNForward": "ppipppppppppppzpzpzp",
        "cudnnRNNBackwardData_v8": "ppppppppppppppppzpzpzp",
        "cudnnRNNBackwardWeights_v8": "ppipppppppzpzpzp",
    },
    {
        "CUDNN_STATUS_NOT_SUPPORTED": 3000,
        "CUDNN_RNN_ALGO_STANDARD": 0,
        "CUDNN_FWD_MODE_INFERENCE": 0,
        "CUDNN_FWD_MODE_TRAINING": 1,
        "CUDNN_RNN_RELU": 0,
        "CUDNN_RNN_TANH": 1,
        "CUDNN_LSTM": 2,
        "CUDNN_GRU": 3,
        "CUDNN_RNN_DOUBLE_BIAS": 2,
        "CUDNN_UNIDIRECTIONAL": 0,
        "CUDNN_BIDIRECTIONAL": 1,
        "CUDNN_LINEAR_INPUT": 0,
        "CUDNN_DEFAULT_MATH": 0,
        "CUDNN_TENSOR_OP_MATH": 1,
        "CUDNN_FMA_MATH": 3,
        "CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_UNPACKED": 0,
        "CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_PACKED": 1,
        "CUDNN_WGRAD_MODE_ADD": 0,
    },
)

CELLS = {
    "relu": (api.CUDNN_RNN_RELU, (0,)),
    "tanh": (api.CUDNN_RNN_TANH, (0,)),
    "lstm": (api.CUDNN_LSTM, (2, 1, 0, 3)),
    "gru": (api.CUDNN_GRU, (1, 0, 2)),
}
"""cuDNN's mode for each cell, and its numbers for our gate blocks."""

_TIME_MAJOR, _ROW_MAJOR = (1, 0, 2), (0, 1, 2)
_ZERO = ctypes.c_double(0)  # Its bytes are zero in every float type.
Lengths = tuple[int, ...] | None


def _address(array: Array) -> int | None:
    return None if array is None else array.data.ptr


def _scratch(size: int) -> Array:
    return cupy.empty(size, np.uint8) if size else None


class _Engine:
    """A network's descriptor, and where its weight space keeps each weight."""

    def __init__(self, handle: int, net: Network, ragged: bool) -> None:
        self.handle, self.net = handle, net
        dropout = api.create("cudnnCreateDropoutDescriptor")
        api.cudnnSetDropoutDescriptor(dropout, handle, 0.0, None, 0, 0)
        math = api.CUDNN_TENSOR_OP_MATH if net.dtype.itemsize == 2 else api.CUDNN_DEFAULT_MATH
        if net.dtype == FLOAT32 and not config.tf32:
            math = api.CUDNN_FMA_MATH
        # The persistent algorithms suit few sizes, and take no lengths.
        algorithm = api.CUDNN_RNN_ALGO_STANDARD
        self.descriptor = api.create("cudnnCreateRNNDescriptor")
        api.cudnnSetRNNDescriptor_v8(
            *(self.descriptor, algorithm, CELLS[net.cell][0], api.CUDNN_RNN_DOUBLE_BIAS),
            api.CUDNN_BIDIRECTIONAL if net.directions == 2 else api.CUDNN_UNIDIRECTIONAL,
            *(api.CUDNN_LINEAR_INPUT, data_type(net.dtype)),
            *(data_type(runtime.promote(net.dtype, FLOAT32)), math),
            *(aligned(net.inputs), aligned(net.units), aligned(net.units), net.layers, dropout),
            int(ragged),  # CUDNN_RNN_PADDED_IO_ENABLED
        )
        size = ctypes.c_size_t()
        api.cudnnGetRNNWeightSpaceSize(handle, self.descriptor, ctypes.byref(size))
        self.bytes = size.value
        self.tables = runtime.lasting(self._locate)

    def _locate(self) -> list[Array]:
        """For each layer and direction, the ``offsets`` of ``rnn_weights.cu``."""
        net, space, gates = self.net, _scratch(self.bytes), CELLS[self.net.cell][1]
        shapes = [library.api.create("cudnnCreateTensorDescriptor") for _ in range(2)]
        matrix, bias = ctypes.c_void_p(), ctypes.c_void_p()
        offsets = np.empty((net.layers * net.directions, 4, len(gates)), np.int64)
        for k, recurrent, block in np.ndindex(len(offsets), 2, len(gates)):
            api.cudnnGetRNNWeightParams(
                *(self.handle, self.descriptor, k, self.bytes, space.data.ptr),
                recurrent * len(gates) + gates[block],
                *(shapes[0], ctypes.byref(matrix), shapes[1], ctypes.byref(bias)),
            )
            offsets[k, recurrent::2, block] = matrix.value or 0, bias.value or 0
        for shape in shapes:
            api.cudnnDestroyTensorDescriptor(shape)
        return [runtime.upload(table) for table in (offsets - space.data.ptr) // net.dtype.itemsize]


class _Plan:
    """An engine with the descriptors and scratch sizes for one batch of sequences."""

    def __init__(
        self, engine: _Engine, steps: int, batch: int, lengths: Lengths, training: bool
    ) -> None:
        net, units = engine.net, aligned(engine.net.units)
        self.engine, self.ragged = engine, lengths is not None
        self.mode = api.CUDNN_FWD_MODE_TRAINING if training else api.CUDNN_FWD_MODE_INFERENCE
        self.x_shape = steps, batch, aligned(net.inputs)
        self.y_shape = steps, batch, net.directions * units
        self.state_shape = net.layers * net.directions, batch, units
        counts = ints(lengths or (steps,) * batch)
        self.x, self.y = (self._sequences(shape, counts) for shape in (self.x_shape, self.y_shape))
        self.state = library.api.create("cudnnCreateTensorDescriptor")
        weakref.finalize(self, api.cudnnDestroyTensorDescriptor, self.state).atexit = False
        shape, strides = ints(self.state_shape), ints((batch * units, units, 1))
        library.api.cudnnSetTensorNdDescriptor(self.state, data_type(net.dtype), 3, shape, strides)
        work, reserve = ctypes.c_size_t(), ctypes.c_size_t()
        api.cudnnGetRNNTempSpaceSizes(
            *(engine.handle, engine.descriptor, self.mode, self.x),
            *(ctypes.byref(work), ctypes.byref(reserve)),
        )
        self.work, self.reserve = work.value, reserve.value if training else 0

    def _sequences(self, shape: tuple[int, int, int], counts: Any) -> int:
        descriptor = api.create("cudnnCreateRNNDataDescriptor")
        weakref.finalize(self, api.cudnnDestroyRNNDataDescriptor, descriptor).atexit = False
        # With equal lengths the packed layout is a plain time-major array.
        layout, fill = api.CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_PACKED, None
        if self.ragged:
            layout, fill = api.CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_UNPACKED, ctypes.addressof(_ZERO)
        kind = data_type(self.engine.net.dtype)
        api.cudnnSetRNNDataDescriptor(descriptor, kind, layout, *shape, counts, fill)
        return descriptor

    def new_sequences(self, shape: tuple[int, ...]) -> Array:
        """cuDNN need not write beyond a sample's length."""
        return (cupy.zeros if self.ragged else cupy.empty)(shape, self.engine.net.dtype)

    def new_state(self, wanted: bool) -> Array:
        return cupy.empty(self.state_shape, self.engine.net.dtype) if wanted else None


class Run:
    """One forward pass, with all that its backward pass needs in arrays of its own."""

    def __init__(self, plan: _Plan, x: Array, h: Array, c: Array, weights: Sequence[Array]) -> None:
        engine, net = plan.engine, plan.engine.net
        self._plan, self._space = plan, _scratch(engine.bytes)
        rnn_layout.pack(net, self._space, engine.tables, weights)
        self._x = rnn_layout.pad(x, _TIME_MAJOR, 1, net.dtype)
        self._h, self._c = (rnn_layout.pad(s, _ROW_MAJOR, 1, net.dtype) for s in (h, c))
        self._y = self._reserve = None

    def _forward(self, h: Array, c: Array) -> None:
        plan, engine = self._plan, self._plan.engine
        y, reserve = plan.new_sequences(plan.y_shape), _scratch(plan.reserve)
        work = _scratch(plan.work)
        api.cudnnRNNForward(
            *(engine.handle, engine.descriptor, plan.mode, None),
            *(plan.x, self._x.data.ptr, plan.y, y.data.ptr),
            *(plan.state, _address(self._h), _address(h), plan.state, _address(self._c)),
            *(_address(c), engine.bytes, self._space.data.ptr),
            *(plan.work, _address(work), plan.reserve, _address(reserve)),
        )
        self._y, self._reserve = y, reserve

    def forward(self) -> list[Array]:
        """y, the last h and, for an LSTM, the last c."""
        plan, net = self._plan, self._plan.engine.net
        states = plan.new_state(True), plan.new_state(net.cell == "lstm")
        self._forward(*states)
        y = rnn_layout.batch_major(self._y, net.directions, net.units)
        return [y, *(state[..., : net.units] for state in states if state is not None)]

    def backward(self, weights: Sequence[Any], dy: Array, dh: Array, dc: Array = None) -> list[Any]:
        """The gradients of x, h, c and the weights. Only the shapes of ``weights`` are read."""
        plan, engine, net = self._plan, self._plan.engine, self._plan.engine.net
        if self._y is None:  # An earlier backward pass has used up the reserve space.
            self._forward(None, None)
        y, reserve, self._y, self._reserve = self._y, self._reserve, None, None
        dy = rnn_layout.pad(dy, _TIME_MAJOR, net.directions, net.dtype)
        dh, dc = (rnn_layout.pad(d, _ROW_MAJOR, 1, net.dtype) for d in (dh, dc))
        dx, work = plan.new_sequences(plan.x_shape), _scratch(plan.work)
        dh0, dc0 = (plan.new_state(state is not None) for state in (self._h, self._c))
        spaces = plan.work, _address(work), plan.reserve, _address(reserve)
        api.cudnnRNNBackwardData_v8(
            *(engine.handle, engine.descriptor, None, plan.y, _address(y), dy.data.ptr),
            *(plan.x, dx.data.ptr, plan.state, _address(self._h), _address(dh), _address(dh0)),
            *(plan.state, _address(self._c), _address(dc), _address(dc0)),
            *(engine.bytes, self._space.data.ptr, *spaces),
        )
        dspace = cupy.zeros(engine.bytes, np.uint8)
        api.cudnnRNNBackwardWeights_v8(
            *(engine.handle, engine.descriptor, api.CUDNN_WGRAD_MODE_ADD, None),
            *(plan.x, self._x.data.ptr, plan.state, _address(self._h), plan.y, _address(y)),
            *(engine.bytes, dspace.data.ptr, *spaces),
        )
        del y, reserve, dy, work
        return [
            rnn_layout.batch_major(dx, 1, net.inputs),
            *(d if d is None else d[..., : net.units] for d in (dh0, dc0)),
            *rnn_layout.unpack(net, dspace, engine.tables, weights),
        ]


@runtime.per_device
def _cache() -> dict[Any, Any]:
    """Engines by network, and the plans for sequences of equal length by their shape."""
    return {}


def _plan(handle: int, net: Network, x: Array, lengths: Lengths, training: bool) -> _Plan:
    (batch, steps, _), cache, ragged = x.shape, _cache(), lengths is not None
    kind = net, ragged, config.tf32
    plan = cache.get((kind, steps, batch, training))
    if plan is None:
        if kind not in cache:
            cache[kind] = _Engine(handle, net, ragged)
        plan = _Plan(cache[kind], steps, batch, lengths, training)
        if not ragged:
            cache[kind, steps, batch, training] = plan
    return plan


def forward(
    handle: BaseHandle, net: Network, inputs: tuple, lengths: Lengths, training: bool
) -> tuple[list[Array], Run] | None:
    """The results, and the `Run` to call for their gradients; None if cuDNN refuses.

    Args:
        handle: An entered handle.
        net: The network.
        inputs: x as (N, T, I); h and c as (layers * directions, N, O) or None; and a list of w, wr
            and b (or None) for each layer and direction.
        lengths: Each sample's number of steps, from 1, if they differ.
        training: Whether to prepare for backward.
    """
    try:
        plan = _plan(handle.pointer, net, inputs[0], lengths, training)
        if plan.work > config.workspace_limit:
            return None
        run = Run(plan, *inputs)
        return run.forward(), run
    except LibraryError as error:
        if error.status // 1000 * 1000 == api.CUDNN_STATUS_NOT_SUPPORTED:
            return None
        raise
