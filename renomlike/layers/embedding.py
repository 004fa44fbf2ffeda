"""Tables of learnt vectors."""

from collections.abc import Callable

from numpy.typing import ArrayLike

from ..base.layout import Shape
from ..base.types import Sizes
from ..core import Node
from ..ops.nn.lookup import embedding, lookup
from .parametrized import GLOROT, Parametrized, positive


class Lookup(Parametrized):
    """A vector for each id: ids of any shape (...) give (..., O). w is (I, O).

    Args:
        output_size: O, the length of a vector.
        input_size: I, the number of ids. **It comes second**, unlike in PyTorch.
        initializer: Makes w.
        weight_decay: The decay of w; see `Variable`.

    Example:
        >>> rm.Lookup(8, 100)(np.array([[1, 99, 1]])).shape
        (1, 3, 8)
    """

    _transforms_weights = True  # The ids are no input of the op.

    def __init__(
        self,
        output_size: int,
        input_size: Sizes | None,
        initializer: Callable[[Shape], ArrayLike] = GLOROT,
        weight_decay: float | None = None,
    ) -> None:
        if isinstance(input_size, tuple | list) and len(input_size) == 1:
            (input_size,) = input_size
        self._output_size = positive(self, "output_size", output_size)
        self._input_size = positive(self, "input_size", input_size)
        self._initializer = initializer
        self._weight_decay = weight_decay
        super().__init__(self._input_size)

    def weight_initiallize(self, input_size: Shape) -> None:
        self.params = {"w": self._weight(input_size[0], self._output_size)}

    def _build(self, shape: Shape) -> None:
        self.weight_initiallize((self._input_size,))

    def forward(self, x: ArrayLike) -> Node:
        return lookup(x, self.params["w"])


class Embedding(Lookup):
    """ReNom's form of `Lookup`, with the same arguments: ids (N, 1) give (N, O).

    Example:
        >>> rm.Embedding(8, 100)(np.array([[1], [99]])).shape
        (2, 8)
    """

    def forward(self, x: ArrayLike) -> Node:
        return embedding(x, self.params["w"])
