"""Device values that are not CuPy arrays yet: unevaluated expressions, and bare memory.

Making a CuPy array or view takes as long as launching a kernel, so values that only pass from one
of our kernels to the next stay `Buffer`s. `fusion.force` gives the array of either kind.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...base import layout
from ...base.layout import Arrangement, Order, Shape
from ...base.types import Array
from ..runtime import cupy


class Pending:
    """An array that may not have been computed yet. Its operands must never change.

    Attributes:
        array: The values, if this is a box around finished ones; None if it is an expression.
        code: A C expression over ``{0}``, ``{1}`` and so on.
        operands: Device arrays, Pendings and Python floats.
        reads: How many full-size arrays computing it would read.
        anchored: Whether backward keeps those arrays anyway, so that keeping this is free.
    """

    # An expression turns into a Buffer when it is computed, so the slots of both are here.
    __slots__ = (
        *("__weakref__", "shape", "dtype", "array", "code", "operands"),
        *("reads", "steps", "consumed", "anchored", "form", "memory", "made"),
    )
    form: "Form"
    memory: Any
    made: Array

    def __init__(self, code: str, operands: Sequence[Any], shape: Shape, dtype: np.dtype) -> None:
        self.array: Array = None
        self.code = code
        self.operands = operands
        self.shape = shape
        self.dtype = dtype
        self.reads = self.steps = 1
        self.consumed = self.anchored = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def swap(self, array: Array) -> None:
        """Be a box around this array from now on."""
        self.__class__, self.memory, self.made = Pending, None, None
        self.array = array


class Form:
    """How a dense array lies in memory. `form` gives equal ones the same object, to compare fast.

    Attributes:
        rows: If above 0, the memory holds this many such arrays, `pitch` bytes apart. They make one
            operand ``{j}``, whose parts a formula names ``{j}_0``, ``{j}_1`` and so on.
    """

    def __init__(self, shape: Shape, dtype: np.dtype, arrangement: Arrangement, rows: int) -> None:
        self.shape, self.dtype, self.arrangement, self.rows = shape, dtype, arrangement, rows
        self.order, self.flipped = arrangement
        self.strides = layout.dense_strides(shape, self.order, dtype.itemsize)
        size = math.prod(shape) * dtype.itemsize
        self.pitch = size + -size % 16
        self.nbytes = rows * self.pitch if rows else size


@functools.lru_cache(maxsize=16384)
def form(shape: Shape, dtype: np.dtype, order: Order, flipped: Shape, rows: int) -> Form:
    return Form(shape, np.dtype(dtype), Arrangement(order, flipped), rows)


class Buffer(Pending):
    """Finished values in aligned device memory.

    Attributes:
        form: Their shape, type and layout.
        memory: Where they start. A kernel takes it as a pointer.
        made: Their CuPy array, if one was asked for.
    """

    __slots__ = ()

    def __init__(self, form: Form, memory: Any = None, made: Array = None) -> None:
        self.form, self.shape, self.dtype, self.made = form, form.shape, form.dtype, made
        self.memory = cupy.cuda.alloc(form.nbytes) if memory is None else memory

    @property
    def array(self) -> Array:
        if self.made is None:
            form = self.form
            if not form.nbytes:
                return cupy.empty(form.shape, form.dtype)
            array = cupy.ndarray(form.shape, form.dtype, self.memory, form.strides)
            self.made = form.arrangement.flip(array)
        return self.made


def is_waiting(value: Any) -> bool:
    """Whether this is an elementwise expression that has not been computed."""
    return type(value) is Pending and value.array is None
