"""The gates of recurrent cells: all that happens in a step after its two matrix products.

The formulas run on NumPy arrays, on Nodes, and on the symbols that become one kernel. Each
argument is a list of (N, O) blocks: ``z`` those of the input's product, ``r`` of the recurrent one.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar

import numpy as np

from ...base.dtypes import FLOAT32, promote
from ...base.types import Array
from ...core import Op
from ...core.grads import Grads
from ...core.record import Results
from ...cpu import gates, jit
from ...cpu.matmul import matmul
from ...cuda import runtime
from ...cuda.kernels import blocks
from ...cuda.lowering import fusion
from ...cuda.types import Value
from ..array.shape import Concatenate
from ..linalg.matmul import Linear

Blocks = list[Any]  # Arrays, Nodes or symbols.
_NARROW = 512  # Columns of a step's product, up to which it is best left to NumPy.


def _sigmoid(x: Array) -> Array:
    return 0.5 * np.tanh(0.5 * x) + 0.5  # Unlike exp, tanh cannot overflow.


@dataclass(frozen=True)
class Cell:
    """One kind of cell.

    ``step(z, r, *carried)`` gives the new state, h first. ``back(dstate, z, r, *carried)`` gives
    the gradient of each argument, as blocks; giving the same list twice computes it once.

    Attributes:
        states: How many arrays the state has.
        carried: Which of them the gates read.
    """

    states: ClassVar[int] = 1
    carried: ClassVar[slice] = slice(0)
    gates: ClassVar[int] = 1
    step: ClassVar[Callable[..., Blocks]]
    back: ClassVar[Callable[..., list[Blocks]]]

    @property
    def name(self) -> str:
        """What cuDNN's binding knows the cell by, if cuDNN has it."""
        return ""


@dataclass(frozen=True)
class RnnCell(Cell):
    activation: str
    slope: float

    @property
    def name(self) -> str:
        return self.activation

    def step(self, z: Blocks, r: Blocks) -> Blocks:
        a = z[0] + r[0]
        if self.activation == "leaky_relu":
            return [np.where(a > 0, a, self.slope * a)]
        if self.activation == "relu":
            return [np.maximum(a, 0)]
        return [np.tanh(a) if self.activation == "tanh" else _sigmoid(a)]

    def back(self, dstate: Blocks, z: Blocks, r: Blocks) -> list[Blocks]:
        (dh,) = dstate
        if self.activation in ("relu", "leaky_relu"):
            below = 0 if self.activation == "relu" else self.slope * dh
            da = [np.where(z[0] + r[0] > 0, dh, below)]
        else:
            (h,) = self.step(z, r)
            da = [dh * (1 - h * h if self.activation == "tanh" else h * (1 - h))]
        return [da, da]


@dataclass(frozen=True)
class LstmCell(Cell):
    """Blocks g, f, i, o. With a fourth argument, the peepholes for f, i and o."""

    states, carried, gates, name = 2, slice(1, 2), 4, "lstm"

    @staticmethod
    def _gates(z: Blocks, r: Blocks, old: Array, peep: Blocks | None) -> Blocks:
        g, f, i, o = (a + b for a, b in zip(z, r, strict=True))
        if peep:
            f, i = f + peep[0] * old, i + peep[1] * old
        g, f, i = np.tanh(g), _sigmoid(f), _sigmoid(i)
        c = f * old + i * g
        return [g, f, i, _sigmoid(o + peep[2] * c if peep else o), c]

    def step(self, z: Blocks, r: Blocks, old: Blocks, peep: Blocks | None = None) -> Blocks:
        *_, o, c = self._gates(z, r, old[0], peep)
        return [o * np.tanh(c), c]

    def back(
        self, dstate: Blocks, z: Blocks, r: Blocks, old: Blocks, peep: Blocks | None = None
    ) -> list[Blocks]:
        g, f, i, o, c = self._gates(z, r, old[0], peep)
        do, dc = _output_back(dstate, o, c)
        if peep:
            dc = dc + do * peep[2]
        dg, di = _input_back(dc, g, i)
        df = dc * old[0] * (f * (1 - f))
        dz = [dg, df, di, do]
        if not peep:
            return [dz, dz, [dc * f]]
        return [dz, dz, [dc * f + df * peep[0] + di * peep[1]], [df * old[0], di * old[0], do * c]]


@dataclass(frozen=True)
class TreeCell(Cell):
    """Blocks g, f of the left child, f of the right child, i, o."""

    states, gates = 2, 5

    @staticmethod
    def _gates(z: Blocks, r: Blocks, left: Array, right: Array) -> Blocks:
        g, *rest = (a + b for a, b in zip(z, r, strict=True))
        g, (fl, fr, i, o) = np.tanh(g), map(_sigmoid, rest)
        return [g, fl, fr, i, o, fl * left + fr * right + i * g]

    def step(self, z: Blocks, r: Blocks, left: Blocks, right: Blocks) -> Blocks:
        *_, o, c = self._gates(z, r, left[0], right[0])
        return [o * np.tanh(c), c]

    def back(
        self, dstate: Blocks, z: Blocks, r: Blocks, left: Blocks, right: Blocks
    ) -> list[Blocks]:
        g, fl, fr, i, o, c = self._gates(z, r, left[0], right[0])
        do, dc = _output_back(dstate, o, c)
        dg, di = _input_back(dc, g, i)
        dz = [dg, dc * left[0] * (fl * (1 - fl)), dc * right[0] * (fr * (1 - fr)), di, do]
        return [dz, dz, [dc * fl], [dc * fr]]


def _output_back(dstate: Blocks, o: Array, c: Array) -> Blocks:
    """Through ``h = o * tanh(c)``: the gradients of o before its sigmoid, and of c in all."""
    (dh, dc), squashed = dstate, np.tanh(c)
    return [dh * squashed * (o * (1 - o)), dh * o * (1 - squashed * squashed) + dc]


def _input_back(dc: Array, g: Array, i: Array) -> Blocks:
    """Through ``i * g``: the gradients of g and i before their tanh and sigmoid."""
    return [dc * i * (1 - g * g), dc * g * (i * (1 - i))]


@dataclass(frozen=True)
class GruCell(Cell):
    """Blocks update, reset, candidate."""

    carried, gates, name = slice(1), 3, "gru"

    @staticmethod
    def _gates(z: Blocks, r: Blocks) -> Blocks:
        reset = _sigmoid(z[1] + r[1])
        return [_sigmoid(z[0] + r[0]), reset, np.tanh(z[2] + reset * r[2])]

    def step(self, z: Blocks, r: Blocks, old: Blocks) -> Blocks:
        update, _, n = self._gates(z, r)
        return [n + update * (old[0] - n)]

    def back(self, dstate: Blocks, z: Blocks, r: Blocks, old: Blocks) -> list[Blocks]:
        (dh,), (update, reset, n) = dstate, self._gates(z, r)
        dn = dh * (1 - update) * (1 - n * n)
        both = [dh * (old[0] - n) * (update * (1 - update)), dn * r[2] * (reset * (1 - reset))]
        return [[*both, dn], [*both, dn * reset], [dh * update]]


@functools.cache
def _forward_plan(kind: Callable, cell: Cell, counts: tuple[int, ...], *how: np.dtype) -> Any:
    return kind(lambda *arguments: [[new] for new in cell.step(*arguments)], counts, *how)


@functools.cache
def _backward_plan(kind: Callable, cell: Cell, counts: tuple[int, ...], *how: np.dtype) -> Any:
    def back(*arguments: Blocks) -> list[Blocks]:
        return cell.back([d for (d,) in arguments[: cell.states]], *arguments[cell.states :])

    return kind(back, (1,) * cell.states + counts, *how)


def _split(matrix: Array, count: int) -> Blocks:
    """The blocks of an (N, count * O) array or Node."""
    size = matrix.shape[1] // count
    return [matrix[:, k * size : (k + 1) * size] for k in range(count)] if count > 1 else [matrix]


def _counts(cell: Cell, inputs: Sequence[Value]) -> tuple[int, ...]:
    size = inputs[0].shape[1] // cell.gates
    return tuple([value.shape[1] // size for value in inputs])


def _device_gradients(dys: Blocks, inputs: Sequence[Value], cell: Cell) -> list[Value]:
    dstate = [0.0 if dy is None else dy for dy in dys]
    if dys[0] is None:  # The first argument gives the kernel its shape.
        dstate[0] = fusion.full(dys[1].shape, 0, dys[1].dtype)
    dtypes = [value.dtype for value in inputs]
    return _backward_plan(blocks.Plan, cell, _counts(cell, inputs)).run((*dstate, *inputs), dtypes)


class Gates(Op):
    """A cell's new state from ``z``, ``r`` and what else its formulas take, all as matrices."""

    reads, dtypes, _lazy = ("inputs",), "any", True

    @staticmethod
    def forward(xp: ModuleType, *inputs: Array, cell: Cell) -> Results:
        counts = _counts(cell, inputs)
        if gates.compiles(inputs):
            return Results(_forward_plan(gates.Plan, cell, counts, inputs[0].dtype).run(inputs))
        return Results(cell.step(*map(_split, inputs, counts)))

    @staticmethod
    def gradients(
        xp: ModuleType | None, dys: Blocks, y: Blocks | None, *inputs: Array, cell: Cell
    ) -> Blocks:
        if runtime.on_device(inputs[0]):
            return list(map(fusion.force, _device_gradients(dys, inputs, cell)))
        counts, dstate = _counts(cell, inputs), [0.0 if dy is None else dy for dy in dys]
        if gates.compiles([*inputs, *(dy for dy in dys if dy is not None)]):
            (rows, width), dtype = inputs[0].shape, inputs[0].dtype
            dstate = [np.zeros((rows, width // cell.gates), dtype) if d is None else d for d in dys]
            return _backward_plan(gates.Plan, cell, counts, dtype).run((*dstate, *inputs))
        joined: dict[int, Array] = {}
        gradients = cell.back(dstate, *map(_split, inputs, counts))
        for parts in gradients:
            if id(parts) not in joined:
                joined[id(parts)] = join(parts, 1)
        return [joined[id(parts)] for parts in gradients]

    @classmethod
    def _oper_gpu(cls, *inputs: Value, cell: Cell) -> Results:
        # c sums over many steps, so it stays in 32 bits under autocast.
        dtype = promote(inputs[0].dtype, inputs[1].dtype)
        dtypes = dtype, promote(dtype, FLOAT32)
        return Results(_forward_plan(blocks.Plan, cell, _counts(cell, inputs)).run(inputs, dtypes))

    def _backward_gpu(self, context: Grads, dy: Blocks, **kwargs: object) -> None:
        self._send(context, _device_gradients(dy, self._saved()[1:], **self._record.options))


def for_sequence(cell: Cell, z: Array, steps: int, back: bool) -> tuple[Callable, Callable]:
    """The matrix product, and `Gates` or its gradients, for so many steps with inputs like z.

    The second takes one tuple: with ``back`` the gradients of the state, and then the inputs. On
    the host the choices are made once, since they take longer than a small step does.
    """
    if type(z) is np.ndarray and jit.available(steps * z.size):
        counts = cell.gates, cell.gates, *([1] * cell.states)[cell.carried]
        plan = (_backward_plan if back else _forward_plan)(gates.Plan, cell, counts, z.dtype)
        return np.dot if z.shape[1] <= _NARROW else matmul, plan.run

    def run(given: tuple) -> Blocks:
        if not back:
            return Gates.on(*given, cell=cell)
        return Gates.gradients(
            None, [*given[: cell.states]], None, *given[cell.states :], cell=cell
        )

    return lambda a, b: Linear.on(a, b, None), run


def split_bias(b: Array | None) -> tuple[Array | None, Array | None]:
    """The biases of the input's product and of the recurrent one. Either may be None."""
    return (b, None) if b is None or b.shape[0] == 1 else (b[:1], b[1:])


def join(parts: Blocks, axis: int) -> Array:
    """Concatenate raw arrays or Nodes."""
    return parts[0] if len(parts) == 1 else Concatenate.on(*parts, axis=axis)
