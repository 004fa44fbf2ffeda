"""The float types, and how they combine."""

import functools
import importlib

import numpy as np

FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)


@functools.cache
def bfloat16() -> np.dtype:
    return np.dtype(importlib.import_module("ml_dtypes").bfloat16)


@functools.cache
def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or dtype.name == "bfloat16"


def promote(a: np.dtype, b: np.dtype) -> np.dtype:
    """The float type that holds both; the two 16-bit types meet in float32."""
    if a == b:
        return a
    return FLOAT64 if FLOAT64 in (a, b) else FLOAT32
