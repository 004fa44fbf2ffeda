"""Compiling the CUDA sources, once each, with NVRTC."""

import array
import functools
import re
from pathlib import Path
from typing import Any

import numpy as np

from . import cupy

# CUDA 12 takes a generic lambda for host code unless it is told otherwise.
OPTIONS = "--std=c++17", "--device-as-default-execution-space"

_C_TYPES = {
    "float64": "double",
    "float32": "float",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "complex128": "Complex<double>",
    "complex64": "Complex<float>",
    "bool": "bool",
    "int8": "signed char",
    "uint8": "unsigned char",
    "int16": "short",
    "uint16": "unsigned short",
    "int32": "int",
    "uint32": "unsigned",
    "int64": "long long",
    "uint64": "unsigned long long",
}


@functools.cache
def c_type(dtype: np.dtype) -> str:
    return _C_TYPES[dtype.name]


def folder() -> Path:
    """The sources: inside the package once it is installed, beside it in a checkout."""
    package = Path(__file__).parents[2]
    installed = package / "cuda_sources"
    return installed if installed.is_dir() else package.parent / "cuda"


@functools.cache
def _text(file: str) -> str:
    # Headers are pasted in because CuPy's disk cache looks at the source text alone.
    text = (folder() / file).read_text(encoding="utf-8")
    return re.sub(r'^#include "(.+)"$', lambda match: _text(match[1]), text, flags=re.MULTILINE)


def source(file: str, macros: str) -> str:
    """The whole text to compile: the macros, ``common.cuh``, then the file."""
    return "\n".join([macros, _text("common.cuh"), _text(file)])


def define(**macros: Any) -> str:
    """``#define`` lines. A dtype stands for its C type."""
    return "".join(
        f"#define {name} {c_type(value) if isinstance(value, np.dtype) else value}\n"
        for name, value in macros.items()
    )


@functools.cache
def _module(file: str, macros: str) -> Any:
    return cupy.RawModule(code=source(file, macros), options=OPTIONS)


@functools.cache
def get(file: str, name: str, macros: str) -> Any:
    """A kernel, to be called as ``kernel(grid, block, arguments)``.

    An array arrives as a pointer, None as a null pointer, an int as ``long long`` and a float as
    ``double``. ``macros`` must define ``T``, the type to compute in, and ``V``, the number of
    elements that a thread handles at once.
    """
    return _module(file, macros).get_function(name)


@functools.cache
def _struct() -> type:
    return type("Struct", (cupy.cuda.function.CPointer,), {"__slots__": ("values",)})


def by_value(values: array.array | np.ndarray) -> Any:
    """A kernel's argument for a struct of numbers. CuPy would take microseconds over an array."""
    address = values.buffer_info()[0] if isinstance(values, array.array) else values.ctypes.data
    argument = _struct()(address)
    argument.values = values
    return argument


def blocks(count: int, per_block: int) -> int:
    """How many blocks cover ``count`` items."""
    return -(-count // per_block)


def floor_power(number: int) -> int:
    """The largest power of two up to a number, and at least 1."""
    return 1 << max(number.bit_length() - 1, 0)


def ceil_power(number: int) -> int:
    """The smallest power of two from a number on."""
    return 1 << max(number - 1, 0).bit_length()
