"""The base of layers whose weights are sized by their input."""

import contextlib
import copy
import threading
from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..base.checks import is_count
from ..base.layout import Shape
from ..base.scopes import Scope
from ..base.types import Sizes
from ..base.warnings import warn
from ..core import Node, Variable, dispatch
from .arguments import FixedArguments
from .initializers import GlorotNormal
from .model import Model

GLOROT = GlorotNormal()


class _Building(threading.local):
    deferred = False


_building = _Building()


def unbuilt() -> Scope:
    """Layers made in this block make no weights yet, but remember ``input_size`` for a load."""
    return Scope(_building, deferred=True)


def positive(layer: object, name: str, value: Any, least: int = 1) -> int:
    """An object's argument that must be a whole number from ``least``."""
    if not is_count(value, least):
        raise ValueError(
            f"{type(layer).__name__}: {name} must be a whole number from {least}, not {value!r}"
        )
    return int(value)


def size(layer: object, name: str, value: object) -> Any:
    """`positive`, but None passes: ReNom programs leave a size open and assign it later."""
    return value if value is None else positive(layer, name, value)


def warn_if_a_size(layer: object, name: str, value: object) -> None:
    """PyTorch's layer takes its input's size where ours takes a small number."""
    if is_count(value, 2):
        kind = type(layer).__name__
        warn(
            f"{kind}: {name} is {value}, which looks like a size; the layer finds that itself, so "
            f"write {kind}(), or {name}={value}.0 if you mean it"
        )


class Parametrized(FixedArguments, Model):
    """A layer that creates its weights in ``weight_initiallize(input_size)``.

    That happens at once if ``input_size`` is given, and otherwise on each call that finds
    ``params`` empty.

    Args:
        input_size: The shape of one sample, without the batch axis.

    Example:
        >>> class Scale(rm.Parametrized):
        ...     def weight_initiallize(self, input_size):
        ...         self.params = {"w": rm.Variable(np.ones(input_size))}
        ...     def forward(self, x):
        ...         return x * self.params.w
        >>> Scale(input_size=(3,)).params.w.shape
        (3,)
    """

    _initializer: Callable[[Shape], Any] = GLOROT
    _weight_decay: float | None = 0
    _SIZES: tuple[str, ...] = ()  # The arguments that may be None until the weights are made.
    # Whether a weight goes through an op without the input. Outside ``train()`` that op would not
    # be recorded, though every weight must get its gradient when the input has history.
    _transforms_weights = False
    _sample: Shape | None = None  # The ``input_size`` of a layer that was left `unbuilt`.

    def __init__(self, input_size: Sizes | None = None) -> None:
        if input_size is not None:
            lengths: Any = [input_size] if isinstance(input_size, Integral) else input_size
            if _building.deferred:
                self._sample = tuple(lengths)
            else:
                self._check_sizes()
                self.weight_initiallize(tuple(lengths))

    def weight_initiallize(self, input_size: Shape) -> None:
        """Fill ``params`` for samples of this shape. The name is spelt as in ReNom."""
        raise TypeError(f"{type(self).__name__} has no weights; define weight_initiallize")

    def __call__(self, x: ArrayLike, *args: object, **kwargs: object) -> Any:
        if not self._params:
            self._check_sizes()
            try:
                shape = np.shape(x)
            except ValueError:
                raise ValueError(
                    f"{type(self).__name__}: x is a {type(x).__name__} whose parts differ in "
                    "shape; pad them, or after a layer that returns (y, state) pass on y alone"
                ) from None
            self._build(shape)
        if self._transforms_weights and not self._params._switches.training:
            return self._call_outside_training(x, *args, **kwargs)
        return super().__call__(x, *args, **kwargs) if args or kwargs else super().__call__(x)

    def _call_outside_training(self, *args: object, **kwargs: object) -> Any:
        if not dispatch.would_lose_gradient([*args, *kwargs.values()]):
            return super().__call__(*args, **kwargs)
        with Model.train(self):
            return super().__call__(*args, **kwargs)

    def _check_sizes(self) -> None:
        for name in self._SIZES:
            positive(self, name, getattr(self, f"_{name}"))

    def _build(self, shape: Shape) -> None:
        if len(shape) < 2:
            raise ValueError(
                f"{type(self).__name__}: x is {shape} but needs a batch axis and another; "
                "reshape it, as in x[None] or x[:, None]"
            )
        self.weight_initiallize(shape[1:])

    def _samples_for(self, shapes: dict[str, Shape]) -> list[Shape]:
        """The shapes of input that could have led to weights of these shapes."""
        if self._sample is not None:
            return [self._sample]
        samples = []
        for shape in shapes.values():
            if shape and 0 not in shape:
                ones, groups = (1,) * (len(shape) - 2), getattr(self, "_groups", 1)
                samples += [(shape[0], *ones), shape[1:], shape]
                samples += [(channels * groups, *ones) for channels in shape[1:2]]
        return list(dict.fromkeys(filter(None, samples)))

    def _stand_ins(self, shapes: dict[str, Shape]) -> dict[str, Node] | None:
        def stand_in(*shape: int) -> Node:
            node = Node._adopt(np.broadcast_to(np.float32(0), shape))
            node.weight_decay = self._weight_decay
            return node

        if any(getattr(self, f"_{name}") is None for name in self._SIZES):
            return {
                name: stand_in(*shape) if name[0] != "b" else Node(0)
                for name, shape in shapes.items()
            }
        for sample in self._samples_for(shapes):
            twin = copy.copy(self)
            # Building may change what the layer holds, and the layer itself must stay as it is.
            held = {name: value for name, value in vars(self).items() if not callable(value)}
            vars(twin).update({name: copy.copy(value) for name, value in held.items()})
            vars(twin).update(_weight=stand_in, _initializer=np.zeros)
            with contextlib.suppress(ValueError):
                twin.weight_initiallize(sample)
                made = dict(twin.params)
                if made.keys() == shapes.keys() and all(
                    self._may_hold(name, made[name].shape, shape) for name, shape in shapes.items()
                ):
                    return made
        return None

    def _weight(self, *shape: int) -> Variable:
        """A weight from the layer's initializer, with the layer's weight decay."""
        if isinstance(self._initializer, type) or not callable(self._initializer):
            raise TypeError(
                f"{type(self).__name__}: initializer is {self._initializer!r}; pass an instance "
                "such as rm.HeNormal(), or a function of the shape"
            )
        return Variable(self._initializer(shape), weight_decay=self._weight_decay)


def is_built(model: Model) -> bool:
    """Whether no layer in the tree has yet to make its weights."""
    return all(layer.params for layer in model.iter_models() if isinstance(layer, Parametrized))
