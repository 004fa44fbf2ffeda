"""Layers that normalise each sample, or their own weights."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..base.layout import Shape
from ..base.types import Sizes
from ..core import Node, Variable
from ..ops.linalg.matmul import linear
from ..ops.math.reduce import sum
from ..ops.nn import norm
from ..ops.operands import shape_of
from .initializers import Constant
from .parametrized import GLOROT, Parametrized, positive, size, warn_if_a_size

_ONES = Constant(1.0)


class LayerNorm(Parametrized):
    """`layer_norm` over the last axis of (..., D), with w and b (D,) starting at 1 and 0.

    Args:
        epsilon: Added to the variance.
        input_size: The shape of one sample, or D. Without it the first call makes the weights.
        ignore_bias: Leave out b.
        weight_decay: The decay of w; see `Variable`. There is none by default.

    Example:
        >>> rm.LayerNorm(epsilon=0)(np.array([[1, 3]])).as_ndarray()
        array([[-1.,  1.]], dtype=float32)
    """

    SERIALIZED = ("_epsilon",)

    def __init__(
        self,
        epsilon: float = 1e-5,
        input_size: Sizes | None = None,
        ignore_bias: bool = False,
        weight_decay: float | None = None,
    ) -> None:
        warn_if_a_size(self, "epsilon", epsilon)
        self._epsilon = norm.checked_epsilon(type(self).__name__, epsilon)
        self._ignore_bias = ignore_bias
        self._weight_decay = weight_decay
        super().__init__(input_size)

    def weight_initiallize(self, input_size: Shape) -> None:
        self.params = {"w": Variable(np.ones(input_size[-1]), weight_decay=self._weight_decay)}
        if not self._ignore_bias:
            self.params.b = Variable(np.zeros(input_size[-1]))

    def forward(self, x: ArrayLike) -> Node:
        params = self.params
        return norm.layer_norm(x, params["w"], params.get("b"), self._epsilon)


class RMSNorm(Parametrized):
    """`rms_norm` over the last axis of (..., D), with w (D,) starting at 1.

    Args:
        epsilon: Added to the mean square.
        input_size: The shape of one sample, or D. Without it the first call makes the weights.
        weight_decay: The decay of w; see `Variable`. There is none by default.

    Example:
        >>> rm.RMSNorm(epsilon=0)(np.array([[-2, 2]])).as_ndarray()
        array([[-1.,  1.]], dtype=float32)
    """

    SERIALIZED = ("_epsilon",)

    def __init__(
        self,
        epsilon: float = 1e-5,
        input_size: Sizes | None = None,
        weight_decay: float | None = None,
    ) -> None:
        warn_if_a_size(self, "epsilon", epsilon)
        self._epsilon = norm.checked_epsilon(type(self).__name__, epsilon)
        self._weight_decay = weight_decay
        super().__init__(input_size)

    def weight_initiallize(self, input_size: Shape) -> None:
        self.params = {"w": Variable(np.ones(input_size[-1]), weight_decay=self._weight_decay)}

    def forward(self, x: ArrayLike) -> Node:
        return norm.rms_norm(x, self.params["w"], self._epsilon)


class LayerNormalize(Parametrized):
    """ReNom's layer norm: ``gain * (x - mean) / (std + 1e-5) + bias``, over all axes but the first.

    ``gain`` and ``bias`` have the shape of one sample. For the usual form see `LayerNorm`.

    Args:
        gain: What ``gain`` starts at.
        bias: What ``bias`` starts at.

    Example:
        >>> rm.LayerNormalize()(np.array([[1, 3]])).as_ndarray().round(3)
        array([[0.9, 1.1]], dtype=float32)
    """

    def __init__(self, gain: float = 0.1, bias: float = 1.0) -> None:
        self._gain, self._bias = gain, bias

    def weight_initiallize(self, input_size: Shape) -> None:
        self.params = {
            "gain": Variable(np.full(input_size, self._gain)),
            "bias": Variable(np.full(input_size, self._bias)),
        }

    def forward(self, x: ArrayLike) -> Node:
        gain, shape = self.params["gain"], shape_of(x)
        if shape[1:] != gain.shape:
            raise ValueError(
                f"LayerNormalize: x is {shape} but gain is {gain.shape}; give samples of that "
                "shape, or use rm.LayerNorm, which needs only the last axis to agree"
            )
        return norm.layer_normalize(x, gain, self.params["bias"])


class GroupNormalize(Parametrized):
    """`group_normalize` of (N, C, ...), with w and b (1, C, 1, ...). b starts at 0.

    Args:
        input_size: The shape of one sample. Without it the weights are made on the first call.
        epsilon: Added to the variance.
        initializer: Makes w; ones by default.
        group: How many groups the channels form, at most C.
        weight_decay: The decay of w; see `Variable`.

    Example:
        >>> rm.GroupNormalize(group=2)(np.ones((3, 4, 5, 5))).shape
        (3, 4, 5, 5)
    """

    SERIALIZED = ("_epsilon", "_group")

    def __init__(
        self,
        input_size: Sizes | None = None,
        epsilon: float = 1e-5,
        initializer: Callable[[Shape], Any] | None = None,
        group: int = 32,
        weight_decay: float | None = 0,
    ) -> None:
        self._epsilon = norm.checked_epsilon("GroupNormalize", epsilon)
        self._group = positive(self, "group", group)
        self._initializer = _ONES if initializer is None else initializer
        self._weight_decay = weight_decay
        super().__init__(input_size)

    def weight_initiallize(self, input_size: Shape) -> None:
        shape = (1, input_size[0], *[1] * (len(input_size) - 1))
        self.params = {"w": self._weight(*shape), "b": Variable(np.zeros(shape))}

    def forward(self, x: ArrayLike) -> Node:
        params = self.params
        if np.ndim(x) > params["w"].ndim == 2:
            raise ValueError(
                f"GroupNormalize: x is {shape_of(x)} but the layer was built for samples of "
                f"{params['w'].shape[1:]}; leave out input_size, and give the groups as group="
            )
        return norm.group_normalize(x, params["w"], params["b"], int(self._group), self._epsilon)


class WeightNormalize(Parametrized):
    """A dense layer ``x @ (gain * w / norm(w)) + bias``, with the norm of **the whole matrix**.

    w is (I, O); gain and bias are (1, O), and bias starts at 1.

    Args:
        units: O.
        gain: What ``gain`` starts at.
        initializer: Makes w.
        input_size: The shape of one sample. Without it the weights are made on the first call.
        weight_decay: The decay of w; see `Variable`.

    Example:
        >>> rm.WeightNormalize(4)(np.ones((2, 3))).shape
        (2, 4)
    """

    _SIZES, _transforms_weights = ("units",), True

    def __init__(
        self,
        units: int,
        gain: float = 0.1,
        initializer: Callable[[Shape], ArrayLike] = GLOROT,
        input_size: Sizes | None = None,
        weight_decay: float | None = 0,
    ) -> None:
        self._units = size(self, "units", units)
        self._gain = gain
        self._initializer = initializer
        self._weight_decay = weight_decay
        super().__init__(input_size)

    def weight_initiallize(self, input_size: Shape) -> None:
        self.params = {
            "w": self._weight(input_size[-1], self._units),
            "gain": Variable(np.full((1, self._units), self._gain)),
            "bias": Variable(np.ones((1, self._units))),
        }

    def forward(self, x: ArrayLike) -> Node:
        w, gain, bias = (self.params[name] for name in ("w", "gain", "bias"))
        return linear(x, w * (gain / np.sqrt(sum(w * w))), bias)


class L2Norm(Parametrized):
    """`l2_norm` of (N, C, H, W), with w (C, 1, 1).

    Args:
        scale: What w starts at.
        input_size: The shape of one sample. Without it the weights are made on the first call.
        weight_decay: The decay of w; see `Variable`.

    Example:
        >>> rm.L2Norm(scale=5)(np.array([3, 4]).reshape(1, 2, 1, 1)).as_ndarray().ravel().round(3)
        array([3., 4.], dtype=float32)
    """

    def __init__(
        self, scale: float = 20, input_size: Sizes | None = None, weight_decay: float | None = 0
    ) -> None:
        self._scale = scale
        self._weight_decay = weight_decay
        super().__init__(input_size)

    def weight_initiallize(self, input_size: Shape) -> None:
        w = np.full((input_size[0], *[1] * (len(input_size) - 1)), self._scale)
        self.params = {"w": Variable(w, weight_decay=self._weight_decay)}

    def forward(self, x: ArrayLike) -> Node:
        return norm.l2_norm(x, self.params["w"])
