"""The fully connected layer."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from ..base.layout import Shape
from ..base.types import Sizes
from ..core import Node, Variable
from ..ops.array.shape import flatten
from ..ops.linalg.matmul import linear
from .arguments import Settings
from .parametrized import GLOROT, Parametrized, size


class Dense(Parametrized):
    """``x @ w + b`` over the last axis: (..., I) gives (..., O). w is (I, O) and b is (1, O).

    Args:
        output_size: O.
        input_size: The shape of one sample. Without it the weights are made on the first call.
        ignore_bias: Leave out b, which otherwise starts at 0.
        initializer: Makes w.
        weight_decay: The decay of w; see `Variable`.

    Example:
        >>> rm.Dense(4)(np.ones((2, 3))).shape
        (2, 4)
    """

    _SIZES = ("output_size",)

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

    def weight_initiallize(self, input_size: Shape) -> None:
        self.params = {"w": self._weight(input_size[-1], self._output_size)}
        if not self._ignore_bias:
            self.params.b = Variable(np.zeros((1, self._output_size)))

    def forward(self, x: ArrayLike) -> Node:
        params = self.params
        return linear(x, params["w"], params.get("b"))


class Flatten(Settings):
    """`flatten` as a layer.

    Example:
        >>> rm.Flatten()(np.zeros((2, 3, 4))).shape
        (2, 12)
    """

    def __call__(self, x: ArrayLike) -> Node:
        return flatten(x)
