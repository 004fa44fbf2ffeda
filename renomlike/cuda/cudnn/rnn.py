"""cuDNN's recurrent networks: whole sequences through stacked layers, forward and backward."""

import ctypes
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ... import config
from ...base.dtypes import FLOAT32, promote
from ...base.types import CupyArray
from .. import runtime
from ..kernels import rnn_layout
from ..kernels.padding import aligned, clear
from ..kernels.rnn_layout import Network
from ..lowering import fusion
from ..runtime import autotune, compiler, cupy, replay
from ..runtime.binding import Binding, Refused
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
        "CUDNN_RNN_ALGO_STANDARD": 0,
        "CUDNN_RNN_ALGO_PERSIST_STATIC_SMALL_H": 3,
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

_ALGORITHMS = {
    "standard": api.CUDNN_RNN_ALGO_STANDARD,
    "persistent": api.CUDNN_RNN_ALGO_PERSIST_STATIC_SMALL_H,  # One kernel takes all the steps.
}
_MOST_PERSISTENT_UNITS = 128
_TIME_MAJOR, _ROW_MAJOR = (1, 0, 2), (0, 1, 2)
_ZERO = ctypes.c_double(0)  # Its bytes are zero in every float type.
Lengths = tuple[int, ...] | None


class _Engine:
    """A network's descriptor, and where its weight space keeps each weight."""

    def __init__(self, handle: BaseHandle, net: Network, ragged: bool, algorithm: int) -> None:
        self.handle, self.net = handle, net
        dropout = api.create("cudnnCreateDropoutDescriptor")
        api.cudnnSetDropoutDescriptor(dropout, handle.pointer, 0.0, None, 0, 0)
        math = api.CUDNN_TENSOR_OP_MATH if net.dtype.itemsize == 2 else api.CUDNN_DEFAULT_MATH
        if net.dtype == FLOAT32 and not config.tf32:
            math = api.CUDNN_FMA_MATH
        self.descriptor = api.create("cudnnCreateRNNDescriptor")
        api.cudnnSetRNNDescriptor_v8(
            *(self.descriptor, algorithm, CELLS[net.cell][0], api.CUDNN_RNN_DOUBLE_BIAS),
            api.CUDNN_BIDIRECTIONAL if net.directions == 2 else api.CUDNN_UNIDIRECTIONAL,
            *(api.CUDNN_LINEAR_INPUT, data_type(net.dtype)),
            *(data_type(promote(net.dtype, FLOAT32)), math),
            *(aligned(net.inputs), aligned(net.units), aligned(net.units), net.layers, dropout),
            int(ragged),  # CUDNN_RNN_PADDED_IO_ENABLED
        )
        size = ctypes.c_size_t()
        api.cudnnGetRNNWeightSpaceSize(handle.pointer, self.descriptor, ctypes.byref(size))
        self.bytes = size.value
        self.tables = runtime.lasting(self._locate)

    def _locate(self) -> list[CupyArray]:
        """For each layer and direction, the ``offsets`` of ``rnn_weights.cu``."""
        net, space, gates = self.net, cupy.empty(self.bytes, np.uint8), CELLS[self.net.cell][1]
        shapes = [library.api.create("cudnnCreateTensorDescriptor") for _ in range(2)]
        matrix, bias = ctypes.c_void_p(), ctypes.c_void_p()
        offsets = np.empty((net.layers * net.directions, 4, len(gates)), np.int64)
        for k, recurrent, block in np.ndindex(len(offsets), 2, len(gates)):
            api.cudnnGetRNNWeightParams(
                *(self.handle.pointer, self.descriptor, k, self.bytes, space.data.ptr),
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
        self.states_shape = 2 if net.cell == "lstm" else 1, *self.state_shape
        counts = ints(lengths or (steps,) * batch)
        self.x, self.y = (self._sequences(shape, counts) for shape in (self.x_shape, self.y_shape))
        self.state = library.api.create("cudnnCreateTensorDescriptor")
        weakref.finalize(self, api.cudnnDestroyTensorDescriptor, self.state).atexit = False
        shape, strides = ints(self.state_shape), ints((batch * units, units, 1))
        library.api.cudnnSetTensorNdDescriptor(self.state, data_type(net.dtype), 3, shape, strides)
        work, reserve = ctypes.c_size_t(), ctypes.c_size_t()
        api.cudnnGetRNNTempSpaceSizes(
            *(engine.handle.pointer, engine.descriptor, self.mode, self.x),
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

    def scratch(self, size: int) -> tuple[int]:
        """The shape that holds this many bytes."""
        return (compiler.blocks(size, self.engine.net.dtype.itemsize),)

    def call(self, function: Callable[..., None], *arrays: CupyArray) -> None:
        """Give one of the two methods below the arrays' addresses."""
        addresses = [None if array is None else array.data.ptr for array in arrays]

        def launch() -> None:
            with self.engine.handle as handle:
                function(handle.pointer, self.engine.descriptor, *addresses)

        if self.ragged:  # Such a plan serves one call only.
            launch()
        else:
            replay.run((function, *addresses), launch)

    def forward(self, handle: int, network: int, *addresses: Any) -> None:
        space, x, y, reserve, h, c, last_h, last_c, work = addresses
        api.cudnnRNNForward(
            *(handle, network, self.mode, None, self.x, x, self.y, y),
            *(self.state, h, last_h, self.state, c, last_c),
            *(self.engine.bytes, space, self.work, work, self.reserve, reserve),
        )

    def backward(self, handle: int, network: int, *addresses: Any) -> None:
        space, x, y, reserve, h, c, dspace, dx, dy, dlast_h, dlast_c, dh, dc, work = addresses
        spaces = self.work, work, self.reserve, reserve
        api.cudnnRNNBackwardData_v8(
            *(handle, network, None, self.y, y, dy, self.x, dx),
            *(self.state, h, dlast_h, dh, self.state, c, dlast_c, dc),
            *(self.engine.bytes, space, *spaces),
        )
        api.cudnnRNNBackwardWeights_v8(
            *(handle, network, api.CUDNN_WGRAD_MODE_ADD, None, self.x, x, self.state, h),
            *(self.y, y, self.engine.bytes, dspace, *spaces),
        )


def _pair(states: CupyArray) -> list[CupyArray]:
    """h and c out of an array of none, one or both."""
    return [*(() if states is None else states), None, None][:2]


class Run:
    """One pass forward and back. ``inputs`` are those of the function `forward`."""

    def __init__(self, plan: _Plan) -> None:
        self._plan = plan
        self._kept: list[CupyArray] = []

    def forward(
        self, x: CupyArray, h: CupyArray, c: CupyArray, weights: Sequence[CupyArray]
    ) -> list[CupyArray]:
        """y, the last h and, for an LSTM, the last c."""
        plan, engine, net = self._plan, self._plan.engine, self._plan.engine.net
        shapes = plan.scratch(engine.bytes), plan.x_shape, plan.y_shape, plan.scratch(plan.reserve)
        given = [None if state is None else plan.state_shape for state in (h, c)]
        kept = space, x_in, y, _, h_in, c_in = replay.together([*shapes, *given], net.dtype)
        last, work = replay.together([plan.states_shape, plan.scratch(plan.work)], net.dtype)
        rnn_layout.pack(net, space, engine.tables, weights)
        rnn_layout.pad(x_in, x, _TIME_MAJOR)
        rnn_layout.pad(h_in, h, _ROW_MAJOR)
        rnn_layout.pad(c_in, c, _ROW_MAJOR)
        if plan.ragged:  # cuDNN need not write beyond a sample's length.
            clear(y)
        plan.call(plan.forward, *kept, *_pair(last), work)
        self._kept = kept
        states = fusion.copy(last[..., : net.units])
        return [rnn_layout.batch_major(y, net.directions, net.units), *states]

    def backward(
        self, inputs: tuple, dy: CupyArray, dh: CupyArray, dc: CupyArray = None
    ) -> list[CupyArray]:
        """The gradients of x, h, c and the weights."""
        plan, engine, net = self._plan, self._plan.engine, self._plan.engine.net
        if not self._kept:  # An earlier backward pass has used up the reserve space.
            self.forward(*inputs)
        kept, self._kept = self._kept, []
        shapes = plan.scratch(engine.bytes), plan.x_shape, plan.y_shape
        given = [None if d is None else plan.state_shape for d in (dh, dc)]
        wanted = None if inputs[1] is None else plan.states_shape
        *arrays, dstates, work = replay.together(
            [*shapes, *given, wanted, plan.scratch(plan.work)], net.dtype
        )
        dspace, dx, dy_in, dh_in, dc_in = arrays
        rnn_layout.pad(dy_in, dy, _TIME_MAJOR, net.directions)
        rnn_layout.pad(dh_in, dh, _ROW_MAJOR)
        rnn_layout.pad(dc_in, dc, _ROW_MAJOR)
        clear(dspace)
        if plan.ragged:
            clear(dx)
        plan.call(plan.backward, *kept, *arrays, *_pair(dstates), work)
        del kept
        return [
            rnn_layout.batch_major(dx, 1, net.inputs),
            *_pair(dstates if dstates is None else fusion.copy(dstates[..., : net.units])),
            *rnn_layout.unpack(net, dspace, engine.tables, inputs[3]),
        ]


@runtime.per_device
def _cache() -> dict[Any, Any]:
    """Engines by network, and the plans for sequences of equal length by their shape."""
    return {}


def _plan(
    handle: BaseHandle, net: Network, inputs: tuple, lengths: Lengths, training: bool
) -> _Plan:
    (batch, steps, _), cache, ragged = inputs[0].shape, _cache(), lengths is not None
    key = net, steps, batch, training, config.snapshot()
    if not ragged and key in cache:
        return cache[key]

    @functools.cache
    def made(algorithm: int) -> _Plan:
        if (kind := (net, ragged, config.tf32, algorithm)) not in cache:
            cache[kind] = _Engine(handle, net, ragged, algorithm)
        return _Plan(cache[kind], steps, batch, lengths, training)

    def trial(algorithm: int) -> None:
        run = Run(made(algorithm))
        y = run.forward(*inputs)[0]
        if training:
            run.backward(inputs, y, None)

    name = None
    if not ragged and net.units <= _MOST_PERSISTENT_UNITS and net.dtype.itemsize <= 4:
        problem = "recurrent", repr(net), training, *autotune.bucket(batch, steps)
        if (name := autotune.recall(problem)) is None and autotune.enabled():
            name = autotune.fastest(problem, _ALGORITHMS, trial)
    plan = made(_ALGORITHMS[name or "standard"])
    if not ragged:
        cache[key] = plan
    return plan


def forward(
    handle: BaseHandle, net: Network, inputs: tuple, lengths: Lengths, training: bool
) -> tuple[list[CupyArray], Run] | None:
    """The results, and the `Run` to call for their gradients; None if cuDNN refuses.

    Args:
        handle: This thread's handle.
        net: The network.
        inputs: x as (N, T, I); h and c as (layers * directions, N, O) or None; and a list of w, wr
            and b (or None) for each layer and direction.
        lengths: Each sample's number of steps, from 1, if they differ.
        training: Whether to prepare for backward.
    """
    try:
        plan = _plan(handle, net, inputs, lengths, training)
        if plan.work > config.workspace_limit:
            return None
        run = Run(plan)
        return run.forward(*inputs), run
    except Refused:
        return None
