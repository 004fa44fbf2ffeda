"""Calling NVIDIA's C libraries through ctypes."""

import ctypes
from typing import Any

from .. import runtime

_TYPES = {
    "p": ctypes.c_void_p,
    "i": ctypes.c_int,  # Enumerations too.
    "u": ctypes.c_uint,
    "l": ctypes.c_int64,
    "z": ctypes.c_size_t,
    "f": ctypes.c_float,
    "d": ctypes.c_double,
}


class LibraryError(RuntimeError):
    """A call into one of NVIDIA's libraries returned a failing ``status``."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Refused(LibraryError, ValueError):
    """The library has no kernel for the problem, and ran nothing."""

    def __init__(self, message: str, status: int = 3000) -> None:
        super().__init__(message, status)


# cuDNN's BAD_PARAM and NOT_SUPPORTED with their subcodes, and cuBLAS's NOT_SUPPORTED.
_REFUSALS = {"cudnn": range(2000, 4000), "cublasLt": range(15, 16)}


class Binding:
    """The functions of one library that a module uses. Each raises `LibraryError` on failure.

    A signature has one letter of ``_TYPES`` per argument. The tests compare signatures and
    constants with NVIDIA's headers.

    Args:
        library: The library's name, such as ``"cudnn"``.
        functions: Signatures by C name.
        constants: Values of enumerations by C name.
    """

    def __init__(self, library: str, functions: dict[str, str], constants: dict[str, int]) -> None:
        self.library = library
        self.functions = functions
        self.constants = constants
        vars(self).update(constants)

    def __getattr__(self, name: str) -> Any:
        if name not in self.functions:
            raise AttributeError(name)
        function = getattr(runtime.load_library(self.library), name)
        function.argtypes = [_TYPES[letter] for letter in self.functions[name]]

        def call(*args: object) -> None:
            status = function(*args)
            if status:
                error = Refused if status in _REFUSALS.get(self.library, ()) else LibraryError
                raise error(f"{name}: {self._describe(status)}", status)

        setattr(self, name, call)
        return call

    def _describe(self, status: int) -> str:
        if self.library == "cusolver":  # It has no names for them.
            return f"cuSOLVER status {status or 'SUCCESS'}"
        name = "cudnnGetErrorString" if self.library == "cudnn" else f"{self.library}GetStatusName"
        describe = getattr(runtime.load_library(self.library), name)
        describe.restype = ctypes.c_char_p
        return describe(status).decode()

    def create(self, name: str, *args: object) -> int:
        """Call a function whose first argument receives a new handle, and return the handle."""
        handle = ctypes.c_void_p()
        getattr(self, name)(ctypes.byref(handle), *args)
        return handle.value or 0


# Each is followed by a 0, and so serves as a complex number too.
_SCALES = {kind: ((kind * 2)(1), (kind * 2)()) for kind in (ctypes.c_float, ctypes.c_double)}


def one_and_zero(dtype: Any) -> tuple[int, int]:
    """Addresses of the host factors alpha = 1 and beta = 0, in the type that ``dtype`` needs."""
    one, zero = _SCALES[ctypes.c_double if dtype.itemsize == 8 else ctypes.c_float]
    return ctypes.addressof(one), ctypes.addressof(zero)
