"""What ReNom programs build their own layers on."""

from typing import Any, TypeVar

from numpy.typing import ArrayLike

from .. import cuda
from ..base.types import Sizes
from ..core import Grads, Node
from ..layers.conv_utils import out_size, tuplize

T = TypeVar("T")


class pool_base(Node):
    """The base of a pooling op over two axes.

    A subclass defines ``_oper_cpu(x, in_shape, out_shape, kernel, stride, padding)`` and
    ``_backward_cpu``. If its ``_oper_gpu`` stores ``attrs._x`` and ``attrs._pool_desc``, the
    backward pass on the GPU is cuDNN's.
    """

    def __new__(
        cls,
        x: Node,
        filter: Sizes = 3,
        stride: Sizes = 1,
        padding: Sizes = 0,
        ceil_mode: bool = False,
    ) -> Any:
        window = tuplize(filter), tuplize(stride), tuplize(padding)
        size = out_size(x.shape[2:], *window, ceil_mode=ceil_mode).tolist()
        return cls.calc_value(x, x.shape[1:], (x.shape[1], *size), *window)

    def _backward_gpu(self, context: Grads, dy: ArrayLike, **kwargs: object) -> None:
        x = self.attrs._x
        if isinstance(x, Node):
            dx = cuda.get_gpu(x).empty_like_me()
            with cuda.cudnn_handler() as handle:
                cuda.cuPoolingBackward(handle, self.attrs._pool_desc, x, self, cuda.get_gpu(dy), dx)
            x._update_diff(context, dx, **kwargs)


def showmark(cls: T) -> T:
    """A class decorator that has ReNom draw a layer. Here pictures show every layer."""
    return cls
