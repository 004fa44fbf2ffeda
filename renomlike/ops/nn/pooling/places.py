"""Reading and adding values at stored pixels of an image, channel by channel.

``places`` is (groups, count, C). The batch is split evenly into the groups, and an entry is a
row-major pixel number within its group, or -1 for none.
"""

from types import ModuleType

import numpy as np

from ....base.layout import Shape
from ....base.types import Array, Thunks
from ....core import Op
from ....cpu.pool import from_memory, to_memory
from ....cuda import arrays
from ....cuda.kernels import places as on_gpu
from ....cuda.types import Value


class Pick(Op):
    """The values at the places, as an image of this shape."""

    reads, _lazy = (), True

    @staticmethod
    def forward(xp: ModuleType, x: Array, places: Array, shape: Shape) -> Array:
        places, values = arrays.to_device(places, False), np.zeros(places.shape, x.dtype)
        if places.size:
            pixels = to_memory(x).reshape(len(places), -1, shape[1])
            np.copyto(values, np.take_along_axis(pixels, places, 1), where=places != -1)
        return from_memory(values.reshape(shape[0], *shape[2:], shape[1]))

    @staticmethod
    def gradients(
        xp: ModuleType, dy: Array, y: Array, x: Array, places: Array, shape: Shape
    ) -> Thunks:
        return (lambda: Place.on(dy, places=places, shape=x.shape),)

    @classmethod
    def _oper_gpu(cls, x: Value, places: Array, shape: Shape) -> Value:
        return on_gpu.pick(x, arrays.to_device(places, True), shape)


class Place(Op):
    """An image of zeros of this shape, with the values added at the places."""

    reads, _lazy = (), True

    @staticmethod
    def forward(xp: ModuleType, x: Array, places: Array, shape: Shape) -> Array:
        places = arrays.to_device(places, False)
        image = np.zeros((shape[0], *shape[2:], shape[1]), x.dtype)
        if places.size:
            group, channel = np.arange(len(places))[:, None, None], np.arange(shape[1])
            flat = (group * (image.size // len(places)) + channel) + places * shape[1]
            some, values = places != -1, to_memory(x).reshape(places.shape)
            np.add.at(image.reshape(-1), flat[some], values[some])
        return from_memory(image)

    @staticmethod
    def gradients(
        xp: ModuleType, dy: Array, y: Array, x: Array, places: Array, shape: Shape
    ) -> Thunks:
        return (lambda: Pick.on(dy, places=places, shape=x.shape),)

    @classmethod
    def _oper_gpu(cls, x: Value, places: Array, shape: Shape) -> Value:
        return on_gpu.place(x, arrays.to_device(places, True), shape)
