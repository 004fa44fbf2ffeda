"""Whole sequences through stacked recurrent layers: on cuDNN, or step by step through the cells."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ...base.dtypes import FLOAT32
from ...base.types import Array
from ...core import Node, Op, modes
from ...core.grads import Grads
from ...core.record import Results
from ...cuda import arrays, runtime
from ...cuda.cudnn import cudnn_handler, library, rnn
from ...cuda.gpuvalue import GPUValue
from ...cuda.kernels import rnn_layout
from ...cuda.lowering import fusion
from ...cuda.types import Value
from ..array.shape import Reshape
from ..ids import as_ids
from ..linalg.matmul import Linear, MatMul
from ..math.arithmetic import Where, where
from ..operands import shape_of
from .cells import Blocks, Cell, for_sequence, join, split_bias


class Steps(NamedTuple):
    """Which steps of a batch count.

    Attributes:
        mask: (T, N, 1) on the active device, 1 within a sample's length and else 0.
        lengths: The lengths, if the host knows them.
    """

    mask: Array
    lengths: tuple[int, ...] | None


Taped = list[tuple[int, Array, Array, list[Array]]]
"""For each step ``(t, z, r, state before)``."""

Tape = list[tuple[Array, Taped]]
"""For each layer and direction, its input and its steps."""


class Stack(NamedTuple):
    """The plain version. Its formulas run on raw arrays of either device, and on Nodes.

    Sequences are time-major here.
    """

    cell: Cell
    directions: int
    steps: Steps | None

    def _choose(self, t: int, inside: Blocks, beyond: Blocks) -> Blocks:
        if self.steps is None:
            return inside
        mask = self.steps.mask[t]
        return [Where.on(mask, *pair) for pair in zip(inside, beyond, strict=True)]

    def forward(self, x: Array, initial: Blocks, weights: Blocks, tape: Tape | None) -> Blocks:
        """y and the last states. A sample's state stands still beyond its length."""
        finals, outputs = [], []
        for k in range(len(weights) // 3):
            (w, wr), (b, inner) = weights[3 * k : 3 * k + 2], split_bias(weights[3 * k + 2])
            products, state = Linear.on(x, w, b), [each[k] for each in initial]
            times, taped, hs = range(x.shape[0]), [], {}
            product, step = for_sequence(self.cell, products[0], len(times), back=False)
            for t in reversed(times) if k % self.directions else times:
                z, r = products[t], product(state[0], wr)
                r = r if inner is None else r + inner
                if tape is not None:
                    taped.append((t, z, r, state))
                state = self._choose(t, step((z, r, *state[self.cell.carried])), state)
                hs[t] = state[0]
            if tape is not None:
                tape.append((x, taped))
            finals.append(state)
            outputs.append(_stacked([hs[t] for t in times]))
            if len(outputs) == self.directions:
                x, outputs = join(outputs, 2), []
        return [x, *map(_stacked, zip(*finals, strict=True))]

    def backward(self, dy: Array, dfinals: Blocks, weights: Blocks, tape: Tape) -> Blocks:
        """The gradients of x, of each initial state, and of the weights; b's is left to sum."""
        dinitials: list[Blocks] = []
        dweights: list[Array] = []
        dx, units = None, weights[1].shape[0]
        for k in reversed(range(len(tape))):
            (x, taped), (w, wr, b), side = tape[k], weights[3 * k : 3 * k + 3], k % self.directions
            mine = dy[:, :, side * units : (side + 1) * units]
            dz, dr, dstate = self._through_time(mine, [each[k] for each in dfinals], wr, taped)
            hs = join([state[0] for *_, state in taped], 0)
            rows = Reshape.on(x, shape=(dz.shape[0], x.shape[2]))
            db = dz if b is None or b.shape[0] == 1 else _stacked([dz.sum(0), dr.sum(0)])
            dweights[:0] = MatMul.on(rows.T, dz), MatMul.on(hs.T, dr), db
            dinitials.insert(0, dstate)
            part = Reshape.on(MatMul.on(dz, w.T), shape=x.shape)
            dx = part if dx is None else dx + part
            if side == 0:
                dy, dx = dx, None
        return [dy, *map(_stacked, zip(*dinitials, strict=True)), *dweights]

    def _through_time(
        self, dy: Array, dstate: Blocks, wr: Array, taped: Taped
    ) -> tuple[Array, Array, Blocks]:
        """dz in the order of time and dr in that of the tape, as rows, and the first ``dstate``."""
        cell, dzs, drs, zeros, turned = self.cell, {}, [], [0.0] * len(dstate), wr.T
        product, back = for_sequence(cell, taped[0][1], len(taped), back=True)
        for t, z, r, state in reversed(taped):
            dstate[0] = dstate[0] + dy[t]
            dzs[t], dr, *carried = back(
                (*self._choose(t, dstate, zeros), z, r, *state[cell.carried])
            )
            drs.append(dr)
            earlier: list[Any] = [None] * cell.states
            earlier[cell.carried] = carried
            dh = product(dr, turned)
            earlier[0] = dh if earlier[0] is None else earlier[0] + dh
            dstate = self._choose(t, earlier, dstate)
        return join([dzs[t] for t in sorted(dzs)], 0), join(drs[::-1], 0), dstate


def _stacked(parts: Sequence[Array]) -> Array:
    return Reshape.on(join(list(parts), 0), shape=(len(parts), *parts[0].shape))


def _plain(values: Sequence[Value]) -> Blocks:
    """Device values as arrays of at least 32 bits."""
    return [fusion.widened(v) if runtime.on_device(v) else v for v in values]


def or_zeros(states: Sequence[Array | None], batch: int, weights: Sequence[Array]) -> list[Array]:
    wr = weights[1]
    is_node, shape = isinstance(wr, Node), (len(weights) // 3, batch, wr.shape[0])
    zeros = arrays.zeros(shape, wr.dtype, runtime.active if is_node else runtime.on_device(wr))
    if is_node:
        zeros = Node._adopt(zeros)
    return [zeros if state is None else state for state in states]


def _on_cudnn(stack: Stack, recorded: bool, x: Value, h: Value, c: Value, *weights: Value) -> Any:
    lengths = stack.steps and stack.steps.lengths
    # A captured graph cannot take lengths from the host, and cuDNN reads them there.
    if stack.steps and not (lengths and min(lengths) and runtime.local.watch is None):
        return None
    (batch, steps, inputs), (units, width) = x.shape, weights[1].shape
    too_large = batch * steps * stack.directions * width >= 2**31
    if stack.cell.name not in rnn.CELLS or too_large or not library.accepts(x):
        return None
    layers = len(weights) // (3 * stack.directions)
    net = rnn_layout.Network(stack.cell.name, inputs, units, layers, stack.directions, x.dtype)
    with cudnn_handler() as handle:
        return rnn.forward(handle, net, (x, h, c, weights), lengths, recorded)


class Recurrence(Op):
    """From x (N, T, I), h, c, then w, wr and b of each layer and direction: y and the last states.

    h, c and b may be None. Beyond a sample's length x must be finite, and y must not be used. The
    steps are kept on a tape if the call is ``recorded``.
    """

    reads, dtypes, _lazy = ("inputs",), "autocast", True

    @staticmethod
    def forward(
        xp: ModuleType, *inputs: Array | Value, stack: Stack, recorded: bool
    ) -> tuple[Results, Tape | None]:
        x, h, c, *weights = _plain(inputs)
        # The tape must not share memory with an input, which may be a Variable.
        x = x.transpose(1, 0, 2)
        x = x.copy() if xp is np else fusion.copy(x, (0, 1, 2))
        initial = map(arrays.copy, or_zeros((h, c)[: stack.cell.states], x.shape[1], weights))
        tape: Tape | None = [] if recorded else None
        y, *finals = stack.forward(x, list(initial), weights, tape)
        results = y.transpose(1, 0, 2), *finals
        return Results(arrays.cast(result, inputs[0].dtype) for result in results), tape

    @staticmethod
    def gradients(
        xp: ModuleType | None,
        dys: Blocks,
        y: Blocks | None,
        *inputs: Array,
        stack: Stack,
        tape: Tape | None = None,
        **_: object,
    ) -> list[Array | None]:
        (dy, *dfinals), weights, count = _plain(dys), _plain(inputs[3:]), stack.cell.states
        batch = dy.shape[0]
        if tape is None:  # The steps again, on Nodes, so that the gradients have a history.
            initial, tape = or_zeros(inputs[1 : 1 + count], batch, weights), []
            stack.forward(inputs[0].transpose(1, 0, 2), initial, weights, tape)
        dfinals = or_zeros(dfinals, batch, weights)
        dx, *rest = stack.backward(dy.transpose(1, 0, 2), dfinals, weights, tape)
        return [dx.transpose(1, 0, 2), *rest[:count], *[None] * (2 - count), *rest[count:]]

    @classmethod
    def _oper_gpu(
        cls, *inputs: Value, stack: Stack, recorded: bool
    ) -> tuple[Results, Tape | rnn.Run | None]:
        done = _on_cudnn(stack, recorded, *inputs)
        if done is None:
            return cls.forward(runtime.cupy, *inputs, stack=stack, recorded=recorded)
        return Results(done[0]), done[1]

    def _with_dy(self, dys: Blocks) -> Blocks:
        """The gradients of the results, with zeros for y's if it has none."""
        if dys[0] is not None:
            return dys
        y = self._record.saved[0][0]
        return [arrays.zeros(y.shape, y.dtype, self._record.on_gpu), *dys[1:]]

    def _backward_cpu(self, context: Grads, dy: Blocks, **kwargs: object) -> None:
        (_, *inputs), dys, tape = self._saved(), self._with_dy(dy), self._record.extra
        if isinstance(tape, rnn.Run):
            return self._send(context, tape.backward((*inputs[:3], inputs[3:]), *dys))
        self._send(
            context, self.gradients(None, dys, None, *inputs, tape=tape, **self._record.options)
        )

    _backward_gpu = _backward_cpu  # type: ignore[assignment]

    def _backward_recorded(self, context: Grads, dy: Blocks) -> None:
        first, *rest = self._with_dy(dy)
        first = first if isinstance(first, Node) else Node._adopt(first)
        super()._backward_recorded(context, [first, *rest])


def steps_of(name: str, lengths: ArrayLike | None, batch: int, steps: int) -> Steps | None:
    """Checked lengths, or None if every step counts. Those on the device are checked there."""
    if lengths is None:
        return None
    shape = shape_of(lengths)
    if shape != (batch,):
        raise ValueError(
            f"{name}: lengths is {shape} but x has {batch} samples; give one length for each"
        )
    on_device = isinstance(lengths, GPUValue) or isinstance(lengths, Node) and lengths._host is None
    if runtime.active and on_device:
        return Steps(rnn_layout.step_mask(as_ids(name, lengths, steps + 1), steps), None)
    given = lengths._host_value() if isinstance(lengths, Node) else np.asarray(lengths)
    if given.dtype.kind not in "iuf" or not np.isin(given, np.arange(steps + 1)).all():
        raise ValueError(
            f"{name}: lengths must be whole numbers from 0 to {steps}, the number of steps in x, "
            f"not {np.array2string(given, threshold=8)}"
        )
    if (given == steps).all():
        return None
    mask = (np.arange(steps)[:, None, None] < given[:, None]).astype(FLOAT32)
    return Steps(arrays.to_device(mask, runtime.active), tuple(map(int, given)))


def recurrence(
    stack: Stack, x: ArrayLike, state: Sequence[ArrayLike | None], weights: Sequence[Node | None]
) -> Sequence[Node]:
    """y, which is zero beyond each sample's length, and the last states. Shapes must be right."""
    h, c = (*state, None, None)[:2]
    tracked = any(isinstance(value, Node) and value._tracked for value in (x, h, c, *weights))
    options = {"stack": stack, "recorded": tracked and modes.current.recording}
    if stack.steps is None:
        return Recurrence.apply(x, h, c, *weights, **options)
    mask = stack.steps.mask.transpose(1, 0, 2)
    y, *finals = Recurrence.apply(where(mask, x, 0), h, c, *weights, **options)
    return where(mask, y, 0), *finals
