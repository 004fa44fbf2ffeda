"""A chain of layers."""

import operator
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from numpy.typing import ArrayLike

from ..core import Node
from .model import Model


def _check(position: int, layer: object) -> None:
    if not callable(layer) or (isinstance(layer, type) and not issubclass(layer, Node)):
        raise TypeError(
            f"Sequential: layer {position} is {layer!r}; pass an instance such as rm.Relu(), or a "
            "function"
        )


class Sequential(Model):
    """Calls layers, or any functions, one after another. They are attributes ``l0``, ``l1``...

    It can be indexed, iterated and sliced; a slice is a Sequential that shares the layers.
    Assigning to an index or to such an attribute replaces that layer.

    Example:
        >>> model = rm.Sequential([rm.Dense(8), rm.Relu(), rm.Dense(2)])
        >>> model(np.ones((4, 3))).shape, model[:2](np.ones((4, 3))).shape
        ((4, 2), (4, 8))
    """

    def __init__(self, layers: Iterable[Callable[..., Any]], loss_function: Any = None) -> None:
        if not isinstance(layers, Iterable):
            raise TypeError(
                f"Sequential: got a {type(layers).__name__}; pass the layers as one list, as in "
                "Sequential([rm.Dense(8), rm.Relu()])"
            )
        self._layers: list[Callable[..., Any]] = []
        self._loss_function = loss_function
        for layer in layers:
            self.append(layer)

    def append(self, layer: Callable[..., Any]) -> None:
        """Add a layer at the end."""
        _check(len(self._layers), layer)
        setattr(self, f"l{len(self._layers)}", layer)
        self._layers.append(layer)

    def forward(self, x: ArrayLike) -> Any:
        for layer in self._layers:
            x = layer(x)
        return x

    def __getitem__(self, index: Any) -> Any:
        return Sequential(self._layers[index]) if isinstance(index, slice) else self._layers[index]

    def __setitem__(self, index: int, layer: Callable[..., Any]) -> None:
        position = range(len(self._layers))[operator.index(index)]
        setattr(self, f"l{position}", layer)

    def __setattr__(self, name: str, value: object) -> None:
        layers = vars(self).get("_layers", ())
        if re.fullmatch(r"l(0|[1-9]\d*)", name) and (position := int(name[1:])) < len(layers):
            _check(position, value)
            layers[position] = value
        super().__setattr__(name, value)

    def __len__(self) -> int:
        return len(self._layers)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._layers)

    def __add__(self, layers: Iterable[Any]) -> "Sequential":
        return Sequential([*self, *layers])

    def __radd__(self, layers: Iterable[Any]) -> "Sequential":
        return Sequential([*layers, *self])
