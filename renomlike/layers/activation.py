"""The activation functions as objects, for `Sequential`. Only `PRelu` has weights."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..base.layout import Shape
from ..base.types import Sizes
from ..core import Node, Variable
from ..ops.math.elementwise import tanh
from ..ops.nn import activation
from ..ops.nn.gelu import gelu
from ..ops.nn.softmax import log_softmax, softmax
from .arguments import Settings
from .parametrized import Parametrized, warn_if_a_size


class Relu(Settings):
    """`relu` as a layer.

    Example:
        >>> rm.Relu()(np.ones((2, 4))).shape
        (2, 4)
    """

    def __call__(self, x: ArrayLike) -> Node:
        return activation.relu(x)


class Relu6(Settings):
    """`relu6` as a layer.

    Example:
        >>> rm.Relu6()(np.ones((2, 4))).shape
        (2, 4)
    """

    def __call__(self, x: ArrayLike) -> Node:
        return activation.relu6(x)


class ClippedRelu(Settings):
    """`clipped_relu` as a layer.

    Example:
        >>> rm.ClippedRelu()(np.ones((2, 4))).shape
        (2, 4)
    """

    def __init__(self, ceiling: float = 20.0) -> None:
        self._ceiling = ceiling

    def __call__(self, x: ArrayLike) -> Node:
        return activation.clipped_relu(x, self._ceiling)


class LeakyRelu(Settings):
    """`leaky_relu` as a layer.

    Example:
        >>> rm.LeakyRelu()(np.ones((2, 4))).shape
        (2, 4)
    """

    def __init__(self, slope: float = 0.01) -> None:
        self._slope = slope

    def __call__(self, x: ArrayLike) -> Node:
        return activation.leaky_relu(x, self._slope)


class Elu(Settings):
    """`elu` as a layer.

    Example:
        >>> rm.Elu()(np.ones((2, 4))).shape
        (2, 4)
    """

    def __init__(self, alpha: float = 0.01) -> None:
        self._alpha = alpha

    def __call__(self, x: ArrayLike) -> Node:
        return activation.elu(x, self._alpha)


class Selu(Settings):
    """`selu` as a layer.

    Example:
        >>> rm.Selu()(np.ones((2, 4))).shape
        (2, 4)
    """

    def __call__(self, x: ArrayLike) -> Node:
        return activation.selu(x)


class Gelu(Settings):
    """`gelu` as a layer.

    Example:
        >>> rm.Gelu()(np.ones((2, 4))).shape
        (2, 4)
    """

    def __init__(self, approximate: bool = False) -> None:
        self._approximate = approximate

    def __call__(self, x: ArrayLike) -> Node:
        return gelu(x, self._approximate)


class Sigmoid(Settings):
    """`sigmoid` as a layer.

    Example:
        >>> rm.Sigmoid()(np.ones((2, 4))).shape
        (2, 4)
    """

    def __call__(self, x: ArrayLike) -> Node:
        return activation.sigmoid(x)


class HardSigmoid(Settings):
    """`hard_sigmoid` as a layer.

    Example:
        >>> rm.HardSigmoid()(np.ones((2, 4))).shape
        (2, 4)
    """

    def __call__(self, x: ArrayLike) -> Node:
        return activation.hard_sigmoid(x)


class Tanh(Settings):
    """`tanh` as a layer.

    Example:
        >>> rm.Tanh()(np.ones((2, 4))).shape
        (2, 4)
    """

    def __call__(self, x: ArrayLike) -> Node:
        return tanh(x)


class Hard_Tanh(Settings):
    """`hard_tanh` as a layer.

    Example:
        >>> rm.Hard_Tanh()(np.ones((2, 4))).shape
        (2, 4)
    """

    def __call__(self, x: ArrayLike) -> Node:
        return activation.hard_tanh(x)


class Softplus(Settings):
    """`softplus` as a layer.

    Example:
        >>> rm.Softplus()(np.ones((2, 4))).shape
        (2, 4)
    """

    def __call__(self, x: ArrayLike) -> Node:
        return activation.softplus(x)


class Softsign(Settings):
    """`softsign` as a layer.

    Example:
        >>> rm.Softsign()(np.ones((2, 4))).shape
        (2, 4)
    """

    def __call__(self, x: ArrayLike) -> Node:
        return activation.softsign(x)


class Swish(Settings):
    """`swish` as a layer.

    Example:
        >>> rm.Swish()(np.ones((2, 4))).shape
        (2, 4)
    """

    def __init__(self, beta: float = 1.0) -> None:
        self._beta = beta

    def __call__(self, x: ArrayLike) -> Node:
        return activation.swish(x, self._beta)


class Mish(Settings):
    """`mish` as a layer.

    Example:
        >>> rm.Mish()(np.ones((2, 4))).shape
        (2, 4)
    """

    def __call__(self, x: ArrayLike) -> Node:
        return activation.mish(x)


class Softmax(Settings):
    """`softmax` as a layer.

    Example:
        >>> rm.Softmax()(np.ones((2, 4))).shape
        (2, 4)
    """

    def __init__(self, axis: int = 1) -> None:
        self._axis = axis

    def __call__(self, x: ArrayLike) -> Node:
        return softmax(x, self._axis)


class LogSoftmax(Settings):
    """`log_softmax` as a layer.

    Example:
        >>> rm.LogSoftmax()(np.ones((2, 4))).shape
        (2, 4)
    """

    def __init__(self, axis: int = 1) -> None:
        self._axis = axis

    def __call__(self, x: ArrayLike) -> Node:
        return log_softmax(x, self._axis)


class Maxout(Settings):
    """`maxout` as a layer.

    Example:
        >>> rm.Maxout(2)(np.ones((2, 4))).shape
        (2, 2)
    """

    def __init__(self, slice_size: int = 1, axis: int | None = 1) -> None:
        self._slice_size = slice_size
        self._axis = axis

    def __call__(self, x: Any) -> Node:
        return activation.maxout(x, self._slice_size, self._axis)


class PRelu(Parametrized):
    """`prelu` as a layer: x is (N, C, ...), and the slopes w are (C,).

    Args:
        slope: What the slopes start at.
        shared: Learn one slope, (1,), for all channels.
        input_size: The shape of one sample. Without it w is made on the first call.

    Example:
        >>> rm.PRelu()(np.array([[-4, 4]])).as_ndarray()
        array([[-1.,  4.]], dtype=float32)
    """

    _transforms_weights = True

    def __init__(
        self, slope: float = 0.25, shared: bool = False, input_size: Sizes | None = None
    ) -> None:
        warn_if_a_size(self, "slope", slope)
        self._slope = float(slope)
        self._shared = shared
        super().__init__(input_size)

    def weight_initiallize(self, input_size: Shape) -> None:
        self.params = {"w": Variable(np.full(1 if self._shared else input_size[0], self._slope))}

    def forward(self, x: ArrayLike) -> Node:
        return activation.prelu(x, self.params["w"])
