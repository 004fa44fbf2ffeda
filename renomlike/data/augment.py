"""Random transforms of image batches, (N, C, H, W), for a distributor. Targets are left alone."""

from typing import Any

import numpy as np

from ..base.checks import is_integer
from ..base.warnings import warn
from ..layers.arguments import FixedArguments
from .sources import Pair


def _pair(owner: object, name: str, value: object, least: int) -> tuple[int, int]:
    pair = tuple(value) if isinstance(value, tuple | list) else (value, value)
    if len(pair) != 2 or not all(is_integer(n, least) for n in pair):
        raise ValueError(
            f"{type(owner).__name__}: {name} must be a whole number from {least}, or a pair of "
            f"them (height, width), not {value!r}"
        )
    return int(pair[0]), int(pair[1])


def _images(owner: object, x: Any) -> np.ndarray:
    if np.ndim(x) != 4:
        raise ValueError(
            f"{type(owner).__name__}: x is {np.shape(x)} but must be (N, C, H, W); "
            "for one channel pass x[:, None]"
        )
    _, c, h, w = np.shape(x)
    if min(c, h) > 4 and (w == 3 or (w == 1 and c == h)):  # A signal too may be one pixel wide.
        warn(
            f"{type(owner).__name__}: the images are {(c, h, w)}, which looks like (H, W, C) but "
            "is taken for (C, H, W); pass x.transpose(0, 3, 1, 2)"
        )
    return np.asarray(x)


def _crop(
    x: np.ndarray, size: tuple[int, ...], padding: tuple[int, int], fill: float, rng: Any
) -> np.ndarray:
    if any(padding):
        x = np.pad(x, [(0, 0), (0, 0), *[(p, p) for p in padding]], constant_values=fill)
    if size[0] > x.shape[2] or size[1] > x.shape[3]:
        raise ValueError(
            f"RandomCrop: cannot cut {size} out of {x.shape[2:]}; choose a smaller size or more "
            "padding, and check that x is (N, C, H, W)"
        )
    windows = np.lib.stride_tricks.sliding_window_view(x, size, axis=(2, 3))
    top, left = (rng.integers(choices, size=len(x)) for choices in windows.shape[2:4])
    return windows[np.arange(len(x)), :, top, left]


class RandomFlip(FixedArguments):
    """Mirror each image with probability 1/2, independently for each chosen direction.

    Args:
        horizontal: Left to right.
        vertical: Top to bottom.

    Example:
        >>> data = rm.NdarrayDistributor(np.ones((4, 1, 8, 8)), np.arange(4), rm.RandomFlip())
    """

    def __init__(self, horizontal: bool = True, vertical: bool = False) -> None:
        self._axes = [axis for axis, chosen in ((3, horizontal), (2, vertical)) if chosen]

    def __call__(self, x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> Pair:
        x = _images(self, x).copy()
        for axis in self._axes:
            chosen = rng.random(len(x)) < 0.5
            x[chosen] = np.flip(x[chosen], axis)
        return x, y


class RandomCrop(FixedArguments):
    """Cut a window out of each image, at a uniformly random place.

    Args:
        size: The window: a number, or (height, width).
        padding: Pixels added on every side first: a number, or (height, width).
        fill: Their value.

    Example:
        >>> x, y = rm.RandomCrop(6)(np.ones((4, 3, 8, 8)), None, np.random.default_rng(0))
        >>> x.shape
        (4, 3, 6, 6)
    """

    def __init__(self, size: Any, padding: Any = 0, fill: float = 0) -> None:
        self._size = _pair(self, "size", size, 1)
        self._padding = _pair(self, "padding", padding, 0)
        self._fill = fill

    def __call__(self, x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> Pair:
        return _crop(_images(self, x), self._size, self._padding, self._fill, rng), y


class RandomShift(FixedArguments):
    """Move each image by a uniformly random whole number of pixels, keeping its size.

    Args:
        pixels: The most in either direction: a number, or (vertical, horizontal).
        fill: The value of the pixels that move in.

    Example:
        >>> x, y = rm.RandomShift(2)(np.ones((4, 3, 8, 8)), None, np.random.default_rng(0))
        >>> x.shape
        (4, 3, 8, 8)
    """

    def __init__(self, pixels: Any, fill: float = 0) -> None:
        self._pixels = _pair(self, "pixels", pixels, 0)
        self._fill = fill

    def __call__(self, x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> Pair:
        x = _images(self, x)
        return _crop(x, x.shape[2:], self._pixels, self._fill, rng), y
