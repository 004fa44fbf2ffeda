"""Rules for first weights. Each is called with a shape and draws once from ``np.random``."""

import math

import numpy as np

from .. import config
from ..base.layout import Shape
from .arguments import FixedArguments


def _kernel_size(shape: Shape) -> int:
    return math.prod(shape[2:])


def _glorot_fan(shape: Shape) -> int:
    return max(sum(shape[:2]) * _kernel_size(shape), 1)


def _he_fan(shape: Shape) -> int:
    return max(shape[1] * _kernel_size(shape) if len(shape) > 2 else math.prod(shape[:1]), 1)


def _normal(shape: Shape, fan: int) -> np.ndarray:
    return np.random.standard_normal(shape) * math.sqrt(2 / fan)


def _uniform(shape: Shape, fan: int) -> np.ndarray:
    return (np.random.random_sample(shape) * 2 - 1) * math.sqrt(6 / fan)


class Initializer(FixedArguments):
    """Base class. Subclass it and define ``__call__(shape)``, or use any such function.

    Args:
        gain: What to multiply the result by.

    Example:
        >>> rm.HeNormal(gain=0.5)((3, 4)).shape
        (3, 4)
    """

    gain = 1.0

    def __init__(self, gain: float = 1.0) -> None:
        self.gain = gain

    def __call__(self, shape: Shape) -> np.ndarray:
        shape = (shape,) if isinstance(shape, int) else tuple(shape)
        return np.asarray(self._draw(shape) * self.gain, config.precision)

    def _draw(self, shape: Shape) -> np.ndarray:
        raise TypeError(f"{type(self).__name__} draws nothing; define __call__(self, shape)")


class GlorotNormal(Initializer):
    """Normal, with standard deviation ``sqrt(2/F)``.

    ``F = (shape[0] + shape[1]) * prod(shape[2:])``.

    Example:
        >>> layer = rm.Dense(4, initializer=rm.GlorotNormal())
    """

    def _draw(self, shape: Shape) -> np.ndarray:
        return _normal(shape, _glorot_fan(shape))


class GlorotUniform(Initializer):
    """Uniform within ``±sqrt(6/F)``, with F as for `GlorotNormal`.

    Example:
        >>> layer = rm.Dense(4, initializer=rm.GlorotUniform())
    """

    def _draw(self, shape: Shape) -> np.ndarray:
        return _uniform(shape, _glorot_fan(shape))


class HeNormal(Initializer):
    """Normal, with standard deviation ``sqrt(2/F)``, F being the number of inputs to a unit.

    Example:
        >>> layer = rm.Dense(4, initializer=rm.HeNormal())
    """

    def _draw(self, shape: Shape) -> np.ndarray:
        return _normal(shape, _he_fan(shape))


class HeUniform(Initializer):
    """Uniform within ``±sqrt(6/F)``, with F as for `HeNormal`.

    Example:
        >>> layer = rm.Dense(4, initializer=rm.HeUniform())
    """

    def _draw(self, shape: Shape) -> np.ndarray:
        return _uniform(shape, _he_fan(shape))


class Gaussian(Initializer):
    """Normal, with the given mean and standard deviation.

    Example:
        >>> layer = rm.Dense(4, initializer=rm.Gaussian(std=0.02))
    """

    def __init__(self, mean: float = 0.0, std: float = 0.1, gain: float = 1.0) -> None:
        super().__init__(gain)
        if not np.all(np.greater_equal(std, 0)):
            raise ValueError(f"Gaussian: std must be a number from 0, not {std!r}")
        self._mean, self._std = mean, std

    def _draw(self, shape: Shape) -> np.ndarray:
        return np.random.standard_normal(shape) * self._std + self._mean


class Uniform(Initializer):
    """Uniform between ``min`` and ``max``.

    Example:
        >>> layer = rm.Dense(4, initializer=rm.Uniform(-0.1, 0.1))
    """

    def __init__(self, min: float = -1.0, max: float = 1.0, gain: float = 1.0) -> None:
        super().__init__(gain)
        if not np.all(np.less_equal(min, max)):
            raise ValueError(
                f"Uniform: min is {min!r} but max is {max!r}; give the lower one first"
            )
        self._min, self._max = min, max

    def _draw(self, shape: Shape) -> np.ndarray:
        return np.random.random_sample(shape) * (self._max - self._min) + self._min


class Orthogonal(Initializer):
    """Orthonormal rows or columns, whichever are fewer, of the weight as a (shape[0], -1) matrix.

    Example:
        >>> w = rm.Orthogonal()((3, 3))
        >>> np.allclose(w @ w.T, np.eye(3), atol=1e-5)
        True
    """

    def _draw(self, shape: Shape) -> np.ndarray:
        noise = np.random.standard_normal((shape[0], math.prod(shape[1:])))
        u, _, vt = np.linalg.svd(noise, full_matrices=False)
        return (u @ vt).reshape(shape)


class Constant(Initializer):
    """One value everywhere.

    Example:
        >>> rm.Constant(1)((2,))
        array([1., 1.], dtype=float32)
    """

    def __init__(self, value: float) -> None:
        super().__init__()
        self._value = value

    def _draw(self, shape: Shape) -> np.ndarray:
        return np.full(shape, self._value, np.float64)
