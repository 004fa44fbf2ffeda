"""The batch norm layer and its running statistics."""

import functools
import math
from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .. import config
from ..base.checks import is_within
from ..base.dtypes import FLOAT32, promote
from ..base.layout import Shape
from ..base.types import Sizes
from ..base.warnings import warn
from ..core import Node, Variable, dispatch, modes
from ..cuda import arrays, runtime
from ..ops.math.arithmetic import as_node
from ..ops.nn.batch_norm import BatchNorm, FixedNorm
from ..ops.nn.moments import affine
from ..ops.nn.norm import checked_epsilon
from ..ops.operands import shape_of
from .model import undo
from .model.calls import infers
from .model.switches import being_trained
from .parametrized import GLOROT, Parametrized

BATCH_NORMALIZE_FEATUREMAP = 1
"""The ``mode`` of `BatchNormalize` with one statistic per channel; the same as ``"feature"``."""

BATCH_NORMALIZE_ELEMENTWISE = 2
"""The ``mode`` with one statistic per element of a sample; the same as ``"activation"``."""

_MODES = {"feature": BATCH_NORMALIZE_FEATUREMAP, "activation": BATCH_NORMALIZE_ELEMENTWISE}
_NAMES = ("_mov_mean", "_mov_std")


@functools.lru_cache(maxsize=4096)
def _weight_shape(mode: int, sample: Shape) -> Shape:
    if mode == BATCH_NORMALIZE_FEATUREMAP:
        return (1, *sample[:1], *[1] * (len(sample) - 1))
    return (1, *sample)


def _fitted(name: str, values: np.ndarray, shape: Shape) -> np.ndarray:
    """A statistic in the shape of w, from a number or from one value for each of w's."""
    if values.ndim == 0:
        return np.full(shape, values)
    if values.squeeze().shape != tuple(length for length in shape if length != 1):
        raise ValueError(
            f"BatchNormalize: {name} is {values.shape} but w is {shape}; assign a number, or an "
            "array of the shape of w"
        )
    return values.reshape(shape)


class _Running:
    """The Variables behind the running values. They change in place, so graphs stay attached.

    Attributes:
        built_for: The shape of the last w that the layer made, or had when they were assigned.
        was_bypassed: Whether the layer was trained with while frozen, by the batch's statistics.
    """

    was_bypassed = False

    def __init__(self) -> None:
        self.variables: dict[str, Variable] = {}
        self.built_for: Shape | None = None
        self._pair: tuple[Variable, ...] = ()

    @property
    def measured(self) -> bool:
        """Whether a batch, a file or the user has moved the statistics from their start at 0."""
        return any(variable._host_value().any() for variable in self.variables.values())

    def check_measured(self) -> None:
        self.was_bypassed = False
        if not self.measured:
            warn(
                "BatchNormalize: it was frozen before it had running statistics, so inference "
                "divides by the root of epsilon; load them, or leave the layer unfrozen"
            )

    def replace(self, name: str, values: np.ndarray) -> None:
        if name in self.variables and self.variables[name].ndim:  # No op has seen a bare number.
            runtime.invalidate_graphs()
        self.variables[name], self._pair = Variable._adopt(values), ()

    def pair(self, shape: Shape, dtype: np.dtype) -> tuple[Variable, ...]:
        """The mean and the variance, in the shape and type that the op needs."""
        if not (self._pair and self._pair[0].shape == shape and self._pair[0].dtype is dtype):
            for name in _NAMES:
                variable = self.variables.get(name)
                if variable is None or variable.shape != shape or variable.dtype != dtype:
                    values = np.zeros(()) if variable is None else variable.as_ndarray()
                    self.replace(name, _fitted(name, values, shape).astype(dtype))
            self._pair = tuple(self.variables[name] for name in _NAMES)
        return self._pair


class _Statistic:
    """A running value as programs see it: a host copy when read, and copied when assigned."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, layer: Any, owner: type | None = None) -> Any:
        if layer is None:
            return self
        variable = layer._running.variables.get(self._name)
        if variable is None:
            return 0
        return Node._adopt(variable.as_ndarray()) if variable.ndim else float(variable)

    def __set__(self, layer: Any, value: object) -> None:
        values = arrays.as_floats(self._name, dispatch.to_value(value), np.float64)
        undo.forget(layer.params.values())
        if layer.params:
            layer._running.built_for = layer.params["w"].shape
        variable = layer._running.variables.get(self._name)
        if variable is not None and variable.ndim and layer.params:
            values = _fitted(self._name, values, layer.params["w"].shape)
        if variable is not None and variable.shape == values.shape:
            variable.copy_from(values)
        else:
            dtype: np.dtype = np.dtype(config.precision)
            if layer.params:
                dtype = promote(dtype, layer.params["w"].dtype)
            layer._running.replace(self._name, values.astype(dtype))


class BatchNormalize(Parametrized):
    """``w * (x - mean) / sqrt(var + epsilon) + b``, with the batch's mean and biased variance.

    x is (N, C, ...), with more than one value for each statistic unless ``inference`` is set; then
    the running statistics are used. They start at 0 and, whenever a graph is recorded, become
    ``(1 - momentum) * old + momentum * batch``, with the unbiased variance.

    Args:
        input_size: The shape of one sample. Without it the weights are made on the first call.
        momentum: **The weight of the newest batch.** PyTorch's default would be 0.1.
        mode: ``"feature"`` takes statistics per channel, as is usual after a convolution, with w
            and b (1, C, 1, ...). ``"activation"`` takes them for each element of a sample.
        epsilon: Added to the variance.
        ignore_bias: Leave out b, which otherwise starts at 0.
        initializer: Makes w, **which is random by default**; ``rm.Constant(1)`` is the usual start.
        weight_decay: The decay of w; see `Variable`.

    Attributes:
        _mov_mean: The running mean. Reading gives a copy; assign to change it.
        _mov_std: The running **variance**, under ReNom's name.

    Example:
        >>> norm = rm.BatchNormalize(epsilon=0, initializer=rm.Constant(1))
        >>> norm(np.array([[1.0], [5.0]])).as_ndarray()
        array([[-1.],
               [ 1.]], dtype=float32)
    """

    SERIALIZED = (*_NAMES, "_epsilon", "_mode")
    _STATISTICS = _NAMES
    _mov_mean = _Statistic()
    _mov_std = _Statistic()
    _mode: Any
    _momentum: float
    _epsilon: float
    _ignore_bias: bool
    _running: _Running

    def __init__(
        self,
        input_size: Sizes | None = None,
        momentum: float = 0.99,
        mode: str | int = "activation",
        epsilon: float = 1e-5,
        ignore_bias: bool = False,
        initializer: Callable[[Shape], ArrayLike] = GLOROT,
        weight_decay: float | None = 0,
    ) -> None:
        self._mode = _MODES.get(mode) if isinstance(mode, str) else mode
        if not isinstance(self._mode, Integral) or self._mode not in _MODES.values():
            raise ValueError(
                f'BatchNormalize: mode must be "activation" or "feature", not {mode!r}'
            )
        self.momentum = momentum
        self._epsilon = checked_epsilon("BatchNormalize", epsilon)
        self._ignore_bias = ignore_bias
        self._initializer = initializer
        self._weight_decay = weight_decay
        self._running = _Running()
        super().__init__(input_size)

    @property
    def momentum(self) -> float:
        """The weight of the newest batch. It can be assigned between steps."""
        return self._momentum

    @momentum.setter
    def momentum(self, value: float) -> None:
        if not is_within(value, 0, 1):
            raise ValueError(f"BatchNormalize: momentum must be from 0 to 1, not {value!r}")
        self._momentum = value

    def weight_initiallize(self, input_size: Shape) -> None:
        shape = _weight_shape(int(self._mode), tuple(input_size))
        if self._running.built_for not in (None, shape):
            self._running = _Running()
        self._running.built_for = shape
        self.params = {"w": self._weight(*shape)}
        if not self._ignore_bias:
            self.params.b = Variable(np.zeros(shape))

    def _running_statistics(self) -> dict[str, Variable]:
        return self._running.variables

    def _cast_statistics(self, dtype: np.dtype) -> None:
        if self.params and self._running.variables:
            self._running.pair(self.params["w"].shape, promote(dtype, FLOAT32))

    def _statistics(self, inputs: tuple) -> tuple[Variable, ...]:
        return self._running.pair(inputs[1].shape, BatchNorm._dtype_for(inputs, False))

    def forward(self, x: ArrayLike) -> Node:
        shape, params = shape_of(x), self.params
        inputs = x, w, b = x, params["w"], params.get("b")
        if len(shape) < 2 or w.shape != _weight_shape(int(self._mode), shape[1:]):
            per_channel = self._mode == BATCH_NORMALIZE_FEATUREMAP and w.ndim > 2
            if per_channel and shape[1:2] == w.shape[1:2]:  # PyTorch's files do not tell the rank.
                lines = (*shape[:2], math.prod(shape[2:]), *w.shape[3:])
                return BatchNormalize.forward(self, as_node(x, w).reshape(lines)).reshape(shape)
            raise ValueError(
                f"BatchNormalize: x is {shape} but w is {w.shape}; give samples of the shape that "
                'the layer was built for, or leave out input_size. With mode="feature" the '
                "lengths of the spatial axes may differ"
            )
        if 0 in shape:
            return as_node(affine(as_node(x), w, b))
        epsilon, momentum = float(self._epsilon), float(self._momentum)
        if self.inference or (params._frozen and self._running.measured) or infers(self):
            if self._running.was_bypassed:
                self._running.check_measured()
            mean, variance = self._statistics(inputs)
            mean._constant = variance._constant = True
            return FixedNorm.apply(x, w, b, mean, variance, epsilon=epsilon)
        if shape == w.shape:
            raise ValueError(
                f"BatchNormalize: x is {shape}, but batch statistics need more than one sample; "
                "use a larger batch, leave out a short last one with drop_last=True, or "
                "set_models(inference=True) to predict"
            )
        mode, running = modes.current, None
        tracked = getattr(w, "_tracked", False) or dispatch.would_lose_gradient(inputs)
        if tracked and mode.recording and not (mode.recomputing or params._frozen):
            running = self._statistics(inputs)
            undo.keep(w, running)
        elif params._frozen and being_trained:
            self._running.was_bypassed = True
        return BatchNorm.apply(x, w, b, epsilon=epsilon, running=running, momentum=momentum)
