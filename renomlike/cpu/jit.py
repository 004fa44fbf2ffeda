"""CPU loops compiled by Numba, the optional ``fast`` extra. Each has a NumPy twin."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from .. import config

_WORTHWHILE = 4096  # Elements. Smaller work does not repay loading the compiler.

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)

_unregistered: list[Callable[[Any], object]] = []  # Each is to be given `numba.extending`.


@functools.cache
def optional(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def available(size: int) -> bool:
    """Whether to use a compiled loop for this many elements."""
    return size >= _WORTHWHILE and config.use_numba and optional("numba") is not None


@functools.cache
def _pipeline() -> type:
    """Numba's compiler, told that no array which a loop writes overlaps another argument."""
    usual = importlib.import_module("numba.core.compiler").Compiler

    def start(self: Any, *args: object) -> None:
        usual.__init__(self, *args)
        self.state.flags.noalias = True  # Or each short row would begin with a test for it.

    return type("Pipeline", (usual,), {"__init__": start})


def build(loop: Function, *signature: str, for_c: bool = False) -> Function:
    """The loop as machine code, cached on disk."""
    numba = importlib.import_module("numba")
    for register in _unregistered[:]:
        register(importlib.import_module("numba.extending"))
    _unregistered.clear()
    options = {"nogil": True, "error_model": "numpy", "pipeline_class": _pipeline()}
    compile_with = functools.partial(numba.cfunc if for_c else numba.njit, *signature, **options)
    try:
        return compile_with(cache=True)(loop)
    except RuntimeError:  # There is no folder in which a cache could be written.
        return compile_with()(loop)


def compiled(loop: Function) -> Function:
    """`build` on the first call."""
    built = functools.cache(lambda: build(loop))
    return functools.wraps(loop)(lambda *args: built()(*args))


def _overload(name: Function, typed: Function, freedoms: set[str]) -> None:
    options = {"error_model": "numpy", "fastmath": freedoms}
    _unregistered.append(lambda extending: extending.overload(name, options, strict=False)(typed))


def inlined(*freedoms: str) -> Callable[[F], F]:
    """Let loops call this function. The freedoms are LLVM's fast-math flags, for it alone."""

    def register(function: F) -> F:
        _overload(function, functools.wraps(function)(lambda *_: function), {*freedoms})
        return function

    return register


def per_type(make: Callable[[np.dtype], Function]) -> Function:
    """Let loops call, as ``make(x)``, the function that ``make(dtype)`` gives for x's type."""
    _overload(make, lambda x: make(np.dtype(x.name)), {"contract"})
    return make


def emitted(result: str) -> Callable[[Function], Function]:
    """Let loops call, as ``emit(a, b)``, the LLVM instructions that a function writes."""

    def decorate(emit: Function) -> Function:
        def register(extending: Any) -> None:
            types = importlib.import_module("numba").types
            kind = eval(result, vars(types))  # As Numba reads a signature.
            extending.type_callable(emit)(lambda context: lambda a, b: kind)
            extending.lower_builtin(emit, types.Any, types.Any)(emit)

        _unregistered.append(register)
        return emit

    return decorate
