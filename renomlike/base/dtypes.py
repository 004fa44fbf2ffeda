"""The float and complex types, and how they combine."""

import functools
import importlib

import numpy as np

from . import trees

FLOAT16 = np.dtype(np.float16)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
COMPLEX64 = np.dtype(np.complex64)
COMPLEX128 = np.dtype(np.complex128)
WHOLE_IN_FLOAT64 = 2**53 - 1  # Up to here, no two integers become the same float64.


@functools.cache
def bfloat16() -> np.dtype:
    return np.dtype(importlib.import_module("ml_dtypes").bfloat16)


def is_bfloat16(dtype: np.dtype) -> bool:
    return dtype.type.__name__ == "bfloat16"  # Unlike ``dtype.name``, this takes no time.


@functools.cache
def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or is_bfloat16(dtype)


def is_inexact(dtype: np.dtype) -> bool:
    return is_float(dtype) or dtype.kind == "c"


def complex_of(dtype: np.dtype) -> np.dtype:
    """The complex type of the same precision."""
    return COMPLEX128 if dtype in (FLOAT64, COMPLEX128) else COMPLEX64


def real_of(dtype: np.dtype) -> np.dtype:
    """The type of the real part."""
    return dtype if dtype.kind != "c" else FLOAT32 if dtype == COMPLEX64 else FLOAT64


def promote(a: np.dtype, b: np.dtype) -> np.dtype:
    """The type that holds both; the two 16-bit types meet in float32."""
    if a == b:
        return a
    if a.kind == "c" or b.kind == "c":
        return complex_of(promote(real_of(a), real_of(b)))
    return FLOAT64 if FLOAT64 in (a, b) else FLOAT32


def holding(most: float, dtype: np.dtype) -> np.dtype:
    """This float type, widened to hold the integers up to ``most``. Infinity stands for floats."""
    return dtype if most <= 2**8 else promote(dtype, FLOAT64 if 2**24 < most < np.inf else FLOAT32)


def holds_exactly(floats: np.ndarray, integers: np.ndarray) -> bool:
    """Whether no integer changed when they were cast to these floats."""
    with np.errstate(invalid="ignore"):  # The largest ones round to beyond their type.
        return bool((floats.astype(integers.dtype) == integers).all())


def has_floats(value: object) -> bool:
    """Whether nested values hold a float, a complex number or an array of objects."""
    for array in trees.leaves(value, (np.ndarray, np.generic, float)):
        if isinstance(array, float) or array.dtype.kind in "fcO":
            return True
    return False


def refuse_matrix(name: str, value: object) -> None:
    """In NumPy what is computed from one is a matrix too, and a Node cannot follow that."""
    if isinstance(value, np.matrix):
        raise TypeError(f"{name}: got an np.matrix, whose * and ** differ; pass np.asarray(matrix)")
