"""A chain of layers."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..core import Node
from .model import Model


class Sequential(Model):
    """Calls layers, or any functions, one after another. They are attributes ``l0``, ``l1``...

    It can be indexed, iterated and sliced; a slice is a Sequential that shares the layers.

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
        if not callable(layer) or (isinstance(layer, type) and not issubclass(layer, Node)):
            raise TypeError(
                f"Sequential: layer {len(self._layers)} is {layer!r}; pass an instance such as "
                "rm.Relu(), or a function"
            )
        setattr(self, f"l{len(self._layers)}", layer)
        self._layers.append(layer)

    def forward(self, x: Any) -> Any:
        for layer in self._layers:
            x = layer(x)
        return x

    def __getitem__(self, index: Any) -> Any:
        return Sequential(self._layers[index]) if isinstance(index, slice) else self._layers[index]

    def __len__(self) -> int:
        return len(self._layers)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._layers)

    def __add__(self, layers: Iterable[Any]) -> "Sequential":
        return Sequential([*self, *layers])

    def __radd__(self, layers: Iterable[Any]) -> "Sequential":
        return Sequential([*layers, *self])
