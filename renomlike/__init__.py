"""Define-by-run automatic differentiation and neural networks on NumPy arrays, CPU or GPU."""

from types import ModuleType as _ModuleType
from typing import Any as _Any

from . import config, cuda, ops
from .core import (
    BinOp,
    Grads,
    Node,
    Op,
    Pointwise,
    UnaryOp,
    Variable,
    autocast,
    constant,
    no_grad,
    to_value,
)
from .cuda import GPUValue, get_gpu, has_cuda, is_cuda_active, set_cuda_active
from .layers.dense import Dense, Flatten
from .layers.initializers import (
    Constant,
    Gaussian,
    GlorotNormal,
    GlorotUniform,
    HeNormal,
    HeUniform,
    Initializer,
    Orthogonal,
    Uniform,
)
from .layers.model import Model
from .layers.parametrized import Parametrized
from .layers.sequential import Sequential
from .ops.activation import relu
from .ops.arithmetic import where
from .ops.matmul import dot, linear
from .ops.reduce import mean, sum
from .ops.shape import concat, flatten, reshape
from .storage.idx import read_mnist
from .training.capture import capture

# isort: off
from ._exports.conv import *  # noqa: F403
from ._exports.pool import *  # noqa: F403
from ._exports.norm import *  # noqa: F403
from ._exports.act import *  # noqa: F403
from ._exports.numpy_ops import *  # noqa: F403
from ._exports.optim import *  # noqa: F403
from ._exports.rnn import *  # noqa: F403
from ._exports.attention import *  # noqa: F403
# isort: on

__version__ = "0.1.0"
__all__ = ["config", "cuda"] + [
    name for name, value in globals().items() if name[0] != "_" and type(value) is not _ModuleType
]


def __getattr__(name: str) -> _Any:
    if name == "precision":
        return config.precision
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
