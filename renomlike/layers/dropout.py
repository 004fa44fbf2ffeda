"""Dropout as layers, which follow their model's ``inference``."""

from numpy.typing import ArrayLike

from ..core import Node
from ..ops.nn.random import checked_ratio, dropout, spatial_dropout
from .model import Model
from .model.calls import infers


class Dropout(Model):
    """`dropout` as a layer. Only ``set_models(inference=True)`` turns it off.

    Example:
        >>> layer = rm.Dropout(0.5)
        >>> layer.set_models(inference=True)
        >>> layer(rm.Node([1, 2]))
        Node([1., 2.], dtype=float32)
    """

    def __init__(self, dropout_ratio: float = 0.5) -> None:
        self.dropout_ratio = dropout_ratio

    @property
    def dropout_ratio(self) -> float:
        """The share that is dropped. It can be assigned between steps."""
        return self._dropout_ratio

    @dropout_ratio.setter
    def dropout_ratio(self, value: float) -> None:
        self._dropout_ratio = checked_ratio(type(self).__name__, value)

    def forward(self, x: ArrayLike) -> Node:
        return dropout(x, self._dropout_ratio, infers(self))


class SpatialDropout(Dropout):
    """`spatial_dropout` as a layer.

    Example:
        >>> rm.SpatialDropout(0.5)(np.ones((2, 3, 4, 4))).shape
        (2, 3, 4, 4)
    """

    def forward(self, x: ArrayLike) -> Node:
        return spatial_dropout(x, self._dropout_ratio, infers(self))
