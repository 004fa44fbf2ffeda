"""Convolution and deconvolution layers."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from ..base.layout import Shape
from ..base.types import Sizes
from ..base.window import per_axis
from ..core import Node, Variable
from ..ops.nn.conv import conv, deconv
from .initializers import Gaussian
from .parametrized import GLOROT, Parametrized, positive, size

Initializer = Callable[[Shape], Any]
GAUSSIAN = Gaussian()


class _Layer(Parametrized):
    """What they all share. The window's attributes are read on each call, and may be changed."""

    _rank: ClassVar[int | None] = None
    _first_bias: ClassVar[float] = 0
    _SIZES = ("channel",)
    _flip = False
    _groups = 1
    _ignore_bias = False

    def _configure(
        self,
        channel: int,
        window: tuple[Any, Any, Any, Any],
        groups: int,
        flip: bool,
        input_size: Sizes | None,
        ignore_bias: bool,
        initializer: Initializer,
        weight_decay: float | None,
    ) -> None:
        self._channel = size(self, "channel", channel)
        self._groups = positive(self, "groups", groups)
        self._per_group("channel", self._channel or 0)
        self._kernel, self._padding, self._stride, self._dilation = (
            self._checked(name, value)
            for name, value in zip(("filter", "padding", "stride", "dilation"), window, strict=True)
        )
        self._flip, self._ignore_bias = flip, ignore_bias
        self._initializer, self._weight_decay = initializer, weight_decay
        super().__init__(input_size)

    def _checked(self, name: str, value: object) -> Any:
        """One number per axis; a single number stays so while the rank is unknown."""
        rank = self._rank or (len(list(value)) if np.iterable(value) else 1)
        values = per_axis(type(self).__name__, name, value, rank, int(name != "padding"))
        return values if self._rank or np.iterable(value) else values[0]

    def _per_group(self, name: str, channels: int) -> int:
        if channels % self._groups:
            raise ValueError(
                f"{type(self).__name__}: {name} is {channels}, which cannot be split into "
                f"{self._groups} groups; choose groups that divides it"
            )
        return channels // self._groups

    def _check_rank(self, sample: Shape) -> None:
        if len(sample) < 2 or self._rank not in (None, len(sample) - 1):
            raise ValueError(
                f"{type(self).__name__}: a sample is {sample}, but needs channels and "
                f"{self._rank or 'one or more'} spatial axes after the batch axis; reshape x, as "
                "in x[:, None] for one channel"
            )

    def _weight_axes(self, inputs: int) -> tuple[int, int]:
        self._per_group("channel", self._channel)
        return self._channel, self._per_group("the number of input channels", inputs)

    def weight_initiallize(self, input_size: Shape) -> None:
        self._check_rank(input_size)
        rank = len(input_size) - 1
        kernel = per_axis(type(self).__name__, "filter", self._kernel, rank)
        self.params = {"w": self._weight(*self._weight_axes(input_size[0]), *kernel)}
        if not self._ignore_bias:
            self.params.b = Variable(np.full((1, self._channel) + (1,) * rank, self._first_bias))


class _Convolution(_Layer):
    _cover_all = False

    def forward(self, x: ArrayLike) -> Node:
        params, window = self.params, (self._stride, self._padding, self._dilation, self._groups)
        return conv(
            x, params["w"], params.get("b"), *window, cover_all=self._cover_all, flip=self._flip
        )


class _Deconvolution(_Layer):
    _output_size: Any = None

    def _weight_axes(self, inputs: int) -> tuple[int, int]:
        self._per_group("the number of input channels", inputs)
        return inputs, self._per_group("channel", self._channel)

    def forward(self, x: ArrayLike, output_size: Sizes | None = None) -> Node:
        params, window = self.params, (self._stride, self._padding, self._dilation, self._groups)
        wanted = self._output_size if output_size is None else output_size
        return deconv(x, params["w"], params.get("b"), *window, output_size=wanted, flip=self._flip)


class Conv2d(_Convolution):
    """`conv` on (N, C, H, W), **with the kernel flipped** compared with PyTorch's.

    w is (channel, C / groups, kh, kw) and b is (1, channel, 1, 1).

    Args:
        channel: The number of output channels.
        filter: The kernel size: an int or a pair, as are the next three.
        padding: The zeros added on each side.
        stride: The distance between windows.
        dilation: The distance between a window's taps.
        input_size: The shape of one sample. Without it the weights are made on the first call.
        ignore_bias: Leave out b, which otherwise starts at 0.
        initializer: Makes w.
        weight_decay: The decay of w; see `Variable`.
        groups: Into how many independent runs the input and output channels are split.
        cover_all: Round the output size up, so that no input is left out.
        flip: False cross-correlates, which suits weights from PyTorch as they are.

    Example:
        >>> rm.Conv2d(8, filter=3, padding=1, stride=2)(np.ones((2, 3, 10, 10))).shape
        (2, 8, 5, 5)
    """

    _rank, _flip = 2, True

    def __init__(
        self,
        channel: int = 32,
        filter: Sizes = 3,
        padding: Sizes = 0,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        input_size: Sizes | None = None,
        ignore_bias: bool = False,
        initializer: Initializer = GLOROT,
        weight_decay: float | None = 0,
        *,
        groups: int = 1,
        cover_all: bool = False,
        flip: bool = True,
    ) -> None:
        self._cover_all = cover_all
        weights = input_size, ignore_bias, initializer, weight_decay
        self._configure(channel, (filter, padding, stride, dilation), groups, flip, *weights)


class GroupConv2d(Conv2d):
    """`Conv2d`, with ``groups`` as its sixth argument.

    Example:
        >>> rm.GroupConv2d(8, groups=4, input_size=(4, 5, 5)).params.w.shape
        (8, 1, 3, 3)
    """

    def __init__(
        self,
        channel: int = 32,
        filter: Sizes = 3,
        padding: Sizes = 0,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        groups: int = 1,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(channel, filter, padding, stride, dilation, *args, groups=groups, **kwargs)


class ConvNd(_Convolution):
    """`conv` over one or more spatial axes. Unlike `Conv2d`'s, **its kernel is not flipped**.

    The arguments are those of `Conv2d`, with one value per spatial axis in place of a pair. w
    starts as `Gaussian`, with standard deviation 0.1.

    Example:
        >>> rm.ConvNd(4, filter=2)(np.ones((1, 3, 5, 5, 5, 5))).shape
        (1, 4, 4, 4, 4, 4)
    """

    def __init__(
        self,
        channel: int = 2,
        filter: Sizes = 3,
        padding: Sizes = 0,
        stride: Sizes = 1,
        input_size: Sizes | None = None,
        ignore_bias: bool = False,
        initializer: Initializer = GAUSSIAN,
        weight_decay: float | None = 0,
        *,
        dilation: Sizes = 1,
        groups: int = 1,
        cover_all: bool = False,
        flip: bool = False,
    ) -> None:
        self._cover_all = cover_all
        weights = input_size, ignore_bias, initializer, weight_decay
        self._configure(channel, (filter, padding, stride, dilation), groups, flip, *weights)


class Conv1d(ConvNd):
    """`ConvNd` on (N, C, L).

    Example:
        >>> rm.Conv1d(4, filter=3, dilation=2)(np.ones((2, 3, 10))).shape
        (2, 4, 6)
    """

    _rank = 1


class Conv3d(ConvNd):
    """`ConvNd` on (N, C, D, H, W).

    Example:
        >>> rm.Conv3d(4, padding=1)(np.ones((2, 1, 3, 4, 5))).shape
        (2, 4, 3, 4, 5)
    """

    _rank = 3


class Deconv2d(_Deconvolution):
    """`deconv` on (N, C, H, W): the adjoint of `Conv2d`, so **its kernel is flipped** too.

    w is (C, channel / groups, kh, kw) and b is (1, channel, 1, 1). The arguments are those of
    `Conv2d`. ``output_size``, here or in a call, chooses among the sizes that a strided
    convolution would bring to the size of x.

    Example:
        >>> layer, x = rm.Deconv2d(1, filter=3, padding=1, stride=2), np.ones((2, 8, 5, 5))
        >>> layer(x).shape, layer(x, output_size=10).shape
        ((2, 1, 9, 9), (2, 1, 10, 10))
    """

    _rank, _flip = 2, True

    def __init__(
        self,
        channel: int = 1,
        filter: Sizes = 3,
        padding: Sizes = 0,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        input_size: Sizes | None = None,
        ignore_bias: bool = False,
        initializer: Initializer = GLOROT,
        weight_decay: float | None = 0,
        *,
        groups: int = 1,
        output_size: Sizes | None = None,
        flip: bool = True,
    ) -> None:
        self._output_size = output_size
        weights = input_size, ignore_bias, initializer, weight_decay
        self._configure(channel, (filter, padding, stride, dilation), groups, flip, *weights)


class DeconvNd(_Deconvolution):
    """`Deconv2d` over one or more spatial axes. As in ReNom, **b starts at 1**.

    Its kernel is flipped, so it is the adjoint of `ConvNd` only with ``flip=False``.

    Example:
        >>> rm.DeconvNd(2, filter=2, stride=2)(np.ones((1, 3, 4, 4, 4))).shape
        (1, 2, 8, 8, 8)
    """

    _flip, _first_bias = True, 1

    def __init__(
        self,
        channel: int = 2,
        filter: Sizes = 3,
        padding: Sizes = 0,
        stride: Sizes = 1,
        input_size: Sizes | None = None,
        ignore_bias: bool = False,
        initializer: Initializer = GAUSSIAN,
        weight_decay: float | None = 0,
        *,
        dilation: Sizes = 1,
        groups: int = 1,
        output_size: Sizes | None = None,
        flip: bool = True,
    ) -> None:
        self._output_size = output_size
        weights = input_size, ignore_bias, initializer, weight_decay
        self._configure(channel, (filter, padding, stride, dilation), groups, flip, *weights)
