"""Random numbers on the GPU.

A generator is a seed and a count of draws, both on the device. The kernel that draws advances the
count, so a captured step gets the numbers that it would get uncaptured.
"""

import functools
import hashlib
import pickle
from numbers import Integral
from typing import Any

import numpy as np

from ..base import layout
from ..base.dtypes import FLOAT32
from ..base.layout import Order, Shape
from ..base.types import CupyArray
from . import runtime
from .kernels import sums
from .lowering.pending import Buffer, form
from .runtime import compiler, cupy

_THREADS = 256
_BOOL = np.dtype(np.bool_)
_macros = functools.cache(lambda dtype: compiler.define(T=dtype, V=4))


def _seeded(name: str, seed: Any) -> np.ndarray:
    if isinstance(seed, bool) or not isinstance(seed, Integral) or not 0 <= int(seed) < 2**64:
        raise ValueError(f"{name}: seed must be a whole number from 0 to 2**64 - 1, not {seed!r}")
    return np.array([seed, 0], np.uint64)


def _from_numpy() -> np.ndarray:
    """A seed that follows from ``np.random``'s state, which it leaves as it is."""
    state: Any = np.random.get_state(legacy=False)
    digest = hashlib.sha256(pickle.dumps(state["state"])).digest()
    return np.array([int.from_bytes(digest[:8], "little"), 0], np.uint64)


class Generator:
    """One GPU's random numbers. Until it is seeded, its first draw takes a seed from NumPy."""

    def __init__(self, start: np.ndarray) -> None:
        self._start = start  # The state to upload on first use; empty if there is no seed yet.
        self._state: CupyArray = None

    def set_seed(self, seed: int) -> None:
        """Start the sequence that belongs to this seed."""
        self._restart(_seeded("set_seed", seed))

    def _restart(self, start: np.ndarray) -> None:
        runtime.refuse_in_capture("seeds the GPU's random numbers")
        self._start = start
        if self._state is not None and start.size:
            with self._state.device:  # In place, because captured graphs point at it.
                self._state[...] = runtime.upload(start)
        elif self._state is not None:
            self._state = None
            runtime.invalidate_graphs()

    def _on_device(self) -> CupyArray:
        if self._state is None:
            start = self._start if self._start.size else _from_numpy()
            self._state = runtime.lasting(lambda: runtime.upload(start))
        return self._state

    def _fill(self, name: str, result: Buffer, compute: np.dtype, *args: object) -> Buffer:
        count = result.size
        if count:
            blocks = min(compiler.blocks(count, 4 * _THREADS), 8 * runtime.multiprocessors())
            arguments = self._on_device(), sums.arrivals(), count, result.memory, *args
            compiler.get("random.cu", name, _macros(compute))((blocks,), (_THREADS,), arguments)
        return result


_generators: dict[int, Generator] = {}
_start = np.empty(0, np.uint64)


def curand_generator(seed: int | None = None) -> Generator:
    """The current GPU's generator, seeded if a seed is given. It needs no GPU.

    Example:
        >>> rm.cuda.curand_generator().set_seed(1)
    """
    device = cupy.cuda.runtime.getDevice() if runtime.active else 0
    if device not in _generators:
        _generators[device] = Generator(_start)
    if seed is not None:
        _generators[device].set_seed(seed)
    return _generators[device]


def curand_set_seed(seed: int) -> None:
    """Seed the generator of every GPU. It needs no GPU.

    Example:
        >>> rm.cuda.curand_set_seed(1)
    """
    set_host_state(_seeded("curand_set_seed", seed))


def bernoulli(shape: Shape, probability: float, order: Order) -> Buffer:
    """A bool array, dense in ``order``, whose elements are True with this probability."""
    result = Buffer(form(shape, _BOOL, order, (), 0))
    threshold = round(probability * 2**32)
    return curand_generator()._fill("bernoulli", result, FLOAT32, threshold)


def uniform(shape: Shape) -> Buffer:
    """float32 numbers from 0 up to but not including 1."""
    result = Buffer(form(shape, FLOAT32, layout.row_major(len(shape)), (), 0))
    return curand_generator()._fill("uniform", result, FLOAT32)


def normal(shape: Shape, dtype: np.dtype) -> Buffer:
    """Standard normal numbers in float32 or float64."""
    result = Buffer(form(shape, dtype, layout.row_major(len(shape)), (), 0))
    return curand_generator()._fill("normal", result, dtype)


def get_state() -> CupyArray:
    """A device copy of the current generator's state. It does not wait, and can be captured."""
    return curand_generator()._on_device().copy()


def set_state(state: CupyArray) -> None:
    """Go back to what `get_state` returned. It does not wait, and can be captured."""
    curand_generator()._on_device()[...] = state


def host_state() -> np.ndarray:
    """The state for a checkpoint: uint64 ``[seed, draws]``, or empty if there is no seed yet.

    It needs no GPU.
    """
    generator = curand_generator()
    if generator._state is None:
        return generator._start.copy()
    return runtime.download(generator._state)


def set_host_state(state: np.ndarray) -> None:
    """Give every GPU's generator what `host_state` returned. It needs no GPU."""
    global _start
    state = np.array(state)
    if state.dtype != np.uint64 or state.shape not in ((0,), (2,)):
        raise ValueError(
            f"the GPU's random state must be two uint64 numbers, not {state.dtype} {state.shape}"
        )
    for generator in _generators.values():
        generator._restart(state)
    _start = state
