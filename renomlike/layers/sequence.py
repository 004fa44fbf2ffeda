"""Recurrent layers that take a whole sequence per call."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..base.layout import Shape
from ..base.types import Sizes
from ..core import Node
from ..core.interception import interceptable
from ..core.node import as_constant
from ..ops.array.shape import concatenate
from ..ops.nn.cells import GruCell, LstmCell
from ..ops.nn.random import checked_ratio, dropout
from ..ops.nn.recurrent import Stack, recurrence, steps_of
from .parametrized import GLOROT, positive
from .recurrent import Lstm, Recurrent, rnn_cell


def _is_freed(x: object) -> bool:
    return isinstance(x, Node) and x._record.freed_at > 0


def _check_sequences(layer: object, shape: Shape) -> None:
    if len(shape) != 3 or shape[1] == 0:
        raise ValueError(
            f"{type(layer).__name__}: x is {shape} but must be (N, T, I) with at least one step; "
            "for one feature per step use x[..., None]"
        )


class SequenceLayer(Recurrent):
    """What the three sequence layers share."""

    def __init__(
        self,
        output_size: int,
        num_layers: int = 1,
        bidirectional: bool = False,
        *,
        dropout_ratio: float = 0.0,
        input_size: Sizes | None = None,
        ignore_bias: bool = False,
        initializer: Callable[[Shape], ArrayLike] = GLOROT,
        weight_decay: float | None = 0,
    ) -> None:
        self._num_layers = positive(self, "num_layers", num_layers)
        self._dropout_ratio = checked_ratio(type(self).__name__, dropout_ratio)
        self._directions = 2 if bidirectional else 1
        super().__init__(output_size, input_size, ignore_bias, initializer, weight_decay)

    def _parts(self, inputs: int) -> list[tuple[int, str]]:
        """The input width and the end of the weights' names, for each layer and direction."""
        return [
            (self._directions * self._output_size if layer else inputs, f"{layer}{direction}")
            for layer in range(self._num_layers)
            for direction in ("", "_reverse")[: self._directions]
        ]

    def weight_initiallize(self, input_size: Shape) -> None:
        groups = [self._new_weights(*part) for part in self._parts(input_size[-1])]
        self.params = {name: weight for group in groups for name, weight in group.items()}

    def _build(self, shape: Shape) -> None:
        _check_sequences(self, shape)
        self.weight_initiallize(shape[1:])

    def _initial(self, state: Any, batch: int) -> list[Any]:
        if state is None:
            return []
        paired = self._cell.states == 2
        parts = list(state) if isinstance(state, tuple | list) and paired else [state]
        shape = self._num_layers * self._directions, batch, self._output_size
        given = [np.shape(part) for part in parts]
        if given != [shape] * self._cell.states:
            raise ValueError(
                f"{type(self).__name__}: the state is {' and '.join(map(str, given))} but must be "
                f"{'a pair (h, c), each ' if paired else ''}(layers * directions, N, O) = {shape}; "
                "pass None to start from zero"
            )
        return [as_constant(x._value_at_hand()) if _is_freed(x) else x for x in parts]

    def forward(
        self, x: ArrayLike, state: Any = None, lengths: ArrayLike | None = None
    ) -> tuple[Node, Any]:
        shape = np.shape(x)
        _check_sequences(self, shape)
        weights = [w for part in self._parts(shape[2]) for w in self._weights(*part)]
        y, *last = self._run(x, self._initial(state, shape[0]), weights, lengths)
        return y, tuple(last) if len(last) == 2 else last[0]

    @interceptable
    def _run(self, x: ArrayLike, state: Any, weights: Any, lengths: ArrayLike | None) -> Any:
        steps = steps_of(type(self).__name__, lengths, *np.shape(x)[:2])
        stack = Stack(self._cell, self._directions, steps)
        run = self._with_dropout if self._dropout_ratio and not self.inference else recurrence
        return run(stack, x, state, weights)

    def _with_dropout(self, stack: Stack, x: Any, state: Any, weights: Any) -> Any:
        lasts, count = [], self._directions
        for start in range(0, self._num_layers * count, count):
            x = dropout(x, self._dropout_ratio) if start else x
            own = [part[start : start + count] for part in state]
            x, *last = recurrence(stack, x, own, weights[3 * start : 3 * (start + count)])
            lasts.append(last)
        return x, *map(concatenate, zip(*lasts, strict=True))


class SequenceLstm(SequenceLayer):
    """Stacked `Lstm` layers over whole sequences: ``y, (h, c) = layer(x, state, lengths)``.

    With L layers and D directions, x is (N, T, I), y is (N, T, D * O), and h and c are
    (L * D, N, O). ``state`` is where h and c start, by default 0; one that a ``grad()`` has gone
    through is taken as a constant. ``lengths`` gives each sample's number of steps: beyond it x is
    ignored and y is 0, and the state returned is the one reached there.

    Layer k has the weights ``wk``, ``wrk`` and ``bk``, laid out as in `Lstm`; those of its backward
    direction end in ``_reverse``.

    Args:
        output_size: O.
        num_layers: L.
        bidirectional: Also run each layer from the end to the start, and join the two outputs.
        dropout_ratio: Of a `Dropout` between the layers, which is off at ``inference``.
        input_size: The shape of one sample. Without it the weights are made on the first call.
        ignore_bias: Leave out the biases.
        initializer: Makes the other weights.
        weight_decay: Their decay; see `Variable`.

    Example:
        >>> layer = rm.SequenceLstm(8, num_layers=2, bidirectional=True)
        >>> y, (h, c) = layer(np.ones((3, 5, 2)), lengths=[5, 2, 4])
        >>> y.shape, h.shape
        ((3, 5, 16), (4, 3, 8))
    """

    _cell, _forget_blocks = LstmCell(), slice(1, 2)


class SequenceGru(SequenceLayer):
    """Stacked `Gru` layers over whole sequences: ``y, h = layer(x, state, lengths)``.

    Layer k has the weights ``wk``, ``uk`` and ``bk``. All else is as for `SequenceLstm`.

    Example:
        >>> y, h = rm.SequenceGru(8)(np.ones((3, 5, 2)))
        >>> y.shape, h.shape
        ((3, 5, 8), (1, 3, 8))
    """

    _cell, _recurrent_name = GruCell(), "u"


class SequenceRnn(SequenceLayer):
    """Stacked `Rnn` layers over whole sequences: ``y, h = layer(x, state, lengths)``.

    ``activation`` and ``slope`` are as for `Rnn`, and all else is as for `SequenceLstm`.

    Example:
        >>> y, h = rm.SequenceRnn(8, activation="relu")(np.ones((3, 5, 2)))
        >>> y.shape, h.shape
        ((3, 5, 8), (1, 3, 8))
    """

    def __init__(
        self,
        output_size: int,
        num_layers: int = 1,
        bidirectional: bool = False,
        *,
        activation: str = "tanh",
        slope: float = 0.01,
        **settings: Any,
    ) -> None:
        self._cell = rnn_cell(self, activation, slope)
        super().__init__(output_size, num_layers, bidirectional, **settings)


class ChainedLSTM(Lstm):
    """An `Lstm` run from a zero state over a whole sequence: (N, T, I) gives the last h, (N, O).

    Example:
        >>> rm.ChainedLSTM(4)(np.ones((5, 7, 3))).shape
        (5, 4)
    """

    def _check(self, shape: Shape) -> None:
        _check_sequences(self, shape)

    def forward(self, x: ArrayLike) -> Node:
        shape = np.shape(x)
        self._check(shape)
        _, h, _ = recurrence(Stack(self._cell, 1, None), x, (), self._weights(shape[2]))
        return h.reshape(h.shape[1:])
