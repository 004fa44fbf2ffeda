"""Recurrent cells, which take one step per call."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..base.checks import is_within
from ..base.layout import Shape
from ..base.types import Sizes
from ..core import Node, Variable
from ..core.node import as_constant
from ..core.record import NO_RECORD, Record
from ..cuda import runtime
from ..cuda.lowering import fusion
from ..ops.linalg.matmul import Linear, linear
from ..ops.nn.cells import Cell, Gates, GruCell, LstmCell, RnnCell, TreeCell, split_bias
from ..ops.operands import shape_of
from .model import Model
from .parametrized import GLOROT, Parametrized, size

_ACTIVATIONS = ("tanh", "sigmoid", "relu", "leaky_relu")


def rnn_cell(layer: object, activation: str, slope: Any) -> RnnCell:
    name = type(layer).__name__
    if not (isinstance(activation, str) and activation in _ACTIVATIONS):
        raise ValueError(f"{name}: activation must be one of {_ACTIVATIONS}, not {activation!r}")
    if not is_within(slope, -math.inf):
        raise ValueError(f"{name}: slope must be a finite number, not {slope!r}")
    return RnnCell(activation, float(slope))


class Recurrent(Parametrized):
    """What the cells and the sequence layers share: their arguments and their weights' layout."""

    _cell: Cell
    _SIZES = ("output_size",)
    _recurrent_name = "wr"
    _forget_blocks = slice(0)

    def __init__(
        self,
        output_size: int,
        input_size: Sizes | None = None,
        ignore_bias: bool = False,
        initializer: Callable[[Shape], ArrayLike] = GLOROT,
        weight_decay: float | None = 0,
    ) -> None:
        self._output_size = size(self, "output_size", output_size)
        self._ignore_bias = ignore_bias
        self._initializer = initializer
        self._weight_decay = weight_decay
        super().__init__(input_size)

    def _new_weights(self, inputs: int, suffix: str = "") -> dict[str, Variable]:
        units, gates = self._output_size, self._cell.gates
        weights = {"w": self._weight(inputs, gates * units)}
        weights[self._recurrent_name] = self._weight(units, gates * units)
        if not self._ignore_bias:
            weights["b"] = self._new_bias()
        return {name + suffix: weight for name, weight in weights.items()}

    def _new_bias(self) -> Variable:
        bias = np.zeros((self._cell.gates, self._output_size))
        bias[self._forget_blocks] = 1
        return Variable(bias.reshape(1, -1))

    def _may_hold(self, name: str, shape: Shape, new_shape: Shape) -> bool:
        if self._cell.name == "gru" and name[0] == "b":
            return new_shape in ((1, shape[-1]), (2, shape[-1]))
        return shape == new_shape

    def _param(self, name: str, rows: int, blocks: int) -> Any:
        """A weight, checked because users can assign any; None for a bias that is left out."""
        weight, shape = self._params.get(name), (rows, blocks * self._output_size)
        if weight is None and name[0] == "b":
            return None
        if weight is None or not (
            weight.shape == shape or self._may_hold(name, shape, weight.shape)
        ):
            found = "missing" if weight is None else weight.shape
            raise ValueError(
                f"{type(self).__name__}: params.{name} is {found}, but this input and output_size "
                f"need {shape}; check the input's last axis, or assign params = {{}} to start anew"
            )
        return weight

    def _weights(self, inputs: int, suffix: str = "") -> list[Any]:
        param, gates = self._param, self._cell.gates
        return [
            param("w" + suffix, inputs, gates),
            param(self._recurrent_name + suffix, self._output_size, gates),
            param("b" + suffix, 1, gates),
        ]

    def _zeros(self, like: Node) -> Node:
        shape, dtype = (like.shape[0], self._output_size), like.dtype
        return as_constant(
            fusion.full(shape, 0, dtype) if runtime.active else np.zeros(shape, dtype)
        )


class StepCell(Recurrent):
    """A cell that keeps its state from call to call, until `truncate`."""

    _transforms_weights = True  # The first step's state is no input.
    _state: tuple[Node, ...] = ()
    # The record of the first step that the state's history goes back to. A grad() that reaches any
    # step frees that one too. A state without history has NO_RECORD, so that a captured step finds
    # the same kind of value here after inference as after training.
    _first: Record | None = None

    def weight_initiallize(self, input_size: Shape) -> None:
        self.params = self._new_weights(input_size[-1])
        self.truncate()

    def _build(self, shape: Shape) -> None:
        self._check(shape)
        self.weight_initiallize(shape[1:])

    def _check(self, shape: Shape) -> None:
        name = type(self).__name__
        if len(shape) != 2:
            raise ValueError(
                f"{name}: x is {shape} but one step is (N, I); pass x[:, t] for each t, or give "
                "the whole sequence to SequenceRnn, SequenceLstm or SequenceGru"
            )
        if self._state and len(self._state[0]) != shape[0]:
            raise ValueError(
                f"{name}: x has {shape[0]} samples but the carried state has "
                f"{len(self._state[0])}; call truncate() before a new batch"
            )

    def truncate(self) -> None:
        """Set the state to zero."""
        self._state, self._first = (), None

    def _peepholes(self) -> list[Any]:
        return []

    def forward(self, x: ArrayLike) -> Node:
        shape, cell = shape_of(x), self._cell
        self._check(shape)
        w, wr, b = self._weights(shape[1])
        b, inner = split_bias(b)
        z = Linear.apply(x, w, b)
        state, first = self._state or (self._zeros(z),) * cell.states, self._first or NO_RECORD
        if first is not NO_RECORD and not first.inputs:
            state, first = tuple(as_constant(s._value_at_hand()) for s in state), NO_RECORD
        r = Linear.apply(state[0], wr, inner)
        self._state = Gates.apply(z, r, *state[cell.carried], *self._peepholes(), cell=cell)
        h = self._state[0]
        self._first = h._record if first is NO_RECORD and h._tracked else first
        return h

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_first": None}  # A copy's state has the values but no history.


class Rnn(StepCell):
    """One step of ``h = activation(x @ w + h @ wr + b)``: (N, I) gives (N, O).

    w is (I, O), wr is (O, O) and b is (1, O). h starts at 0 and is kept until ``truncate()``.

    Args:
        output_size: O.
        input_size: The shape of one sample. Without it the weights are made on the first call.
        ignore_bias: Leave out b, which otherwise starts at 0.
        initializer: Makes w and wr.
        weight_decay: Their decay; see `Variable`.
        activation: ``"tanh"``, ``"sigmoid"``, ``"relu"`` or ``"leaky_relu"``.
        slope: The leaky ReLU's slope below 0.

    Example:
        >>> cell = rm.Rnn(4, activation="relu")
        >>> [cell(x).shape for x in np.ones((2, 5, 3))]
        [(5, 4), (5, 4)]
    """

    def __init__(
        self,
        output_size: int,
        input_size: Sizes | None = None,
        ignore_bias: bool = False,
        initializer: Callable[[Shape], ArrayLike] = GLOROT,
        weight_decay: float | None = 0,
        *,
        activation: str = "tanh",
        slope: float = 0.01,
    ) -> None:
        self._cell = rnn_cell(self, activation, slope)
        super().__init__(output_size, input_size, ignore_bias, initializer, weight_decay)


class Lstm(StepCell):
    """One step of a long short-term memory: (N, I) gives h, (N, O).

    ``x @ w + h @ wr + b`` splits into the blocks **g, f, i, o**. Then
    ``c = sigmoid(f) * c + sigmoid(i) * tanh(g)`` and ``h = sigmoid(o) * tanh(c)``. w is (I, 4O), wr
    is (O, 4O) and b is (1, 4O), with the f block starting at 1. h and c start at 0 and are kept
    until ``truncate()``; after a ``grad()`` they go on as constants. The arguments are `Rnn`'s.

    Example:
        >>> cell = rm.Lstm(4)
        >>> [cell(x).shape for x in np.ones((2, 5, 3))]
        [(5, 4), (5, 4)]
        >>> cell.truncate()
    """

    _cell, _forget_blocks = LstmCell(), slice(1, 2)


class PeepholeLstm(Lstm):
    """An `Lstm` whose gates also see c.

    wc is (1, 3O), in the blocks f, i, o. It adds ``wc * c`` to f and i with the old c, and to o
    with the new one.

    Example:
        >>> rm.PeepholeLstm(4, input_size=(3,)).params.wc.shape
        (1, 12)
    """

    def weight_initiallize(self, input_size: Shape) -> None:
        super().weight_initiallize(input_size)
        self.params["wc"] = self._weight(1, 3 * self._output_size)

    def _peepholes(self) -> list[Any]:
        return [self._param("wc", 1, 3)]


class Gru(StepCell):
    """One step of a gated recurrent unit: (N, I) gives h, (N, O).

    w is (I, 3O), u is (O, 3O) and b is (1, 3O), in the blocks **z, r, n**. z and r are
    ``sigmoid(x @ w + h @ u + b)``, ``n = tanh(x @ w + r * (h @ u) + b)``, and
    ``h = z * h + (1 - z) * n``. The state and the arguments are as for `Lstm`.

    b may also be (2, 3O), as it is after loading PyTorch's GRU. Its second row is added to
    ``h @ u``, and so lies inside the reset gate.

    Example:
        >>> rm.Gru(4)(np.ones((5, 3))).shape
        (5, 4)
    """

    _cell, _recurrent_name = GruCell(), "u"


class TreeLstm(Recurrent):
    """The S-LSTM, which joins two children of a binary tree: ``h, c = cell(left, right)``.

    A child is the pair ``(h, c)`` that an earlier call gave, or for a leaf an (N, I) array, whose c
    is 0. ``h_left @ wl + h_right @ wr + b`` splits into the blocks g, fl, fr, i, o. Then
    ``c = sigmoid(fl) * c_left + sigmoid(fr) * c_right + sigmoid(i) * tanh(g)`` and
    ``h = sigmoid(o) * tanh(c)``. wl and wr are (I, 5O), so a cell that is fed its own results needs
    I = O. b is (1, 5O), with both f blocks starting at 1. The arguments are `Lstm`'s.

    Example:
        >>> cell, (a, b, c) = rm.TreeLstm(4), np.ones((3, 5, 4))
        >>> h, memory = cell(cell(a, b), c)
        >>> h.shape
        (5, 4)
    """

    _cell, _forget_blocks = TreeCell(), slice(1, 3)

    def weight_initiallize(self, input_size: Shape) -> None:
        shape = input_size[-1], 5 * self._output_size
        self.params = {"wl": self._weight(*shape), "wr": self._weight(*shape)}
        if not self._ignore_bias:
            self.params["b"] = self._new_bias()

    def __call__(self, left: ArrayLike, right: ArrayLike) -> Node:
        call = Model.__call__ if self.auto_update else Parametrized._call_outside_training
        return call(self, left, right)

    def forward(self, left: ArrayLike, right: ArrayLike) -> tuple[Node, ...]:
        children = [child if isinstance(child, tuple) else (child,) for child in (left, right)]
        shapes, first = [list(map(np.shape, child)) for child in children], np.shape(children[0][0])
        allowed = [first], [first, (*first[:1], self._output_size)]
        if len(first) != 2 or any(shape not in allowed for shape in shapes):
            raise ValueError(
                f"TreeLstm: the children are {shapes[0]} and {shapes[1]}, but each must be h of "
                f"one shape (N, I), or a tuple of that and c of shape (N, {self._output_size})"
            )
        if not self.params:
            self._check_sizes()
            self._build(first)
        z = linear(children[0][0], self._param("wl", first[1], 5), self._param("b", 1, 5))
        r = linear(children[1][0], self._param("wr", first[1], 5))
        memories = [child[1] if len(child) == 2 else self._zeros(z) for child in children]
        return Gates.apply(z, r, *memories, cell=self._cell)
