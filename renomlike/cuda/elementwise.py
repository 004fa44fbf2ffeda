"""Elementwise kernels that users write in CUDA C."""

import functools
import re
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from .. import config
from ..base.dtypes import is_float, promote
from ..expr.trace import Symbol
from . import runtime
from .gpuvalue import GPUValue, get_gpu
from .lowering import fusion
from .runtime import cupy

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)


def _definition(names: list[str], code: str, preamble: str) -> str:
    """The C function. ``#line`` makes the compiler's messages count the user's own lines."""
    is_expression = not re.search(r"\breturn\b", _COMMENT.sub(" ", code))
    if is_expression and ";" in _COMMENT.sub(" ", code).rstrip().removesuffix(";"):
        raise ValueError(
            f"elementwise: {code!r} has statements but no result; end it with `return ...;`"
        )
    return (
        f'namespace user {{\n#line 1 "preamble"\n{preamble}\n#line 1 "arguments"\n'
        f"__device__ __forceinline__ T element_({', '.join(f'T {name}' for name in names)}) {{"
        f'{" return" * is_expression}\n#line 1 "code"\n{code}\n;}}\n}}\n#line 1 "renomlike"\n'
    )


def _operand(name: str, value: object) -> Any:
    if isinstance(value, Real | np.bool_):
        return float(value)
    if not (runtime.is_cupy(value) or isinstance(value, GPUValue | np.ndarray)):
        raise TypeError(
            f"elementwise: {name} is a {type(value).__name__}; pass a Node, an array or a number"
        )
    return value if runtime.is_cupy(value) else get_gpu(value)._array


def elementwise(arguments: str, code: str, preamble: str = "") -> Callable[..., Any]:
    """Make a GPU kernel from CUDA C that computes one element.

    The kernel takes GPUValues, Nodes, arrays and numbers, which broadcast, and returns a new
    `GPUValue`. It records nothing: call it in the GPU methods of your own op. Given CuPy arrays, as
    in the formulas of an `Op`, it returns one. It compiles on first use and can be captured.

    Args:
        arguments: Their names, separated by commas. In the code each has the type ``T``, which is
            ``double`` if any array is float64 and ``float`` otherwise.
        code: An expression, or statements that end with ``return``.
        preamble: Definitions that the code uses, such as ``__device__`` functions.

    Example:
        >>> leaky = rm.cuda.elementwise("x, slope", "x > 0 ? x : slope * x")
        >>> if rm.cuda.has_cuda():
        ...     with rm.cuda.use_cuda():
        ...         assert leaky(rm.GPUValue([-2, 3]), 0.5).new_array().tolist() == [-1, 3]
    """
    for label, text in ("arguments", arguments), ("code", code), ("preamble", preamble):
        if not isinstance(text, str):
            raise TypeError(f"elementwise: {label} must be a string, not {type(text).__name__}")
    names = [name.strip() for name in arguments.split(",")]
    if not all(map(_NAME.fullmatch, names)) or len(set(names)) < len(names):
        raise ValueError(
            f'elementwise: arguments must be distinct names without types, as in "x, y", not '
            f"{arguments!r}"
        )
    definition = _definition(names, code, preamble)

    def kernel(*values: Any) -> Any:
        if not runtime.active:
            raise ValueError("elementwise: CUDA is not active; call set_cuda_active(True) first")
        if len(values) != len(names):
            raise TypeError(
                f"elementwise: the kernel takes ({', '.join(names)}) but got {len(values)} values"
            )
        operands = list(map(_operand, names, values))
        try:
            result = _evaluate(operands, definition)
        except cupy.cuda.compiler.CompileException as error:
            raise ValueError(
                f"elementwise: the code does not compile:\n{code}\nThe compiler says:\n{error}"
            ) from None
        raw = any(map(runtime.is_cupy, values))
        return result if raw else GPUValue._wrap(result)

    return kernel


def _element(*arguments: Symbol) -> Symbol:
    return Symbol("user::element_", *arguments)


def _evaluate(operands: list[Any], definition: str) -> Any:
    arrays = [operand for operand in operands if type(operand) is not float]
    shapes = [array.shape for array in arrays]
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(
            f"elementwise: the shapes {' and '.join(map(str, shapes))} do not broadcast; counted "
            "from the end, each axis must have equal lengths or length 1"
        ) from None
    floats = [array.dtype for array in arrays if is_float(array.dtype)]
    dtype = functools.reduce(promote, floats) if floats else np.dtype(config.precision)
    result = fusion.Pending(_element, operands, shape, dtype)
    fusion.Source([result], shape, store=[0]).write(result.size, definition)
    return result.array
