"""Matrix products on cuBLASLt. Unlike CuPy's, they can be captured and take 16-bit types."""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .. import config
from ..base.dtypes import FLOAT32, is_bfloat16, promote, real_of
from . import runtime, switch
from .runtime import autotune, cupy
from .runtime.binding import Binding, Refused, one_and_zero

api = Binding(
    "cublasLt",
    {
        "cublasLtCreate": "p",
        "cublasLtMatmulDescCreate": "pii",
        "cublasLtMatmulDescDestroy": "p",
        "cublasLtMatmulDescSetAttribute": "pipz",
        "cublasLtMatrixLayoutCreate": "pilll",
        "cublasLtMatrixLayoutDestroy": "p",
        "cublasLtMatrixLayoutSetAttribute": "pipz",
        "cublasLtMatmulPreferenceCreate": "p",
        "cublasLtMatmulPreferenceSetAttribute": "pipz",
        "cublasLtMatmulAlgoGetHeuristic": "pppppppipp",
        "cublasLtMatmul": "ppppppppppppppzp",
    },
    {
        "CUDA_R_32F": 0,
        "CUDA_R_64F": 1,
        "CUDA_R_16F": 2,
        "CUDA_C_32F": 4,
        "CUDA_C_64F": 5,
        "CUDA_R_16BF": 14,
        "CUBLAS_COMPUTE_32F": 68,
        "CUBLAS_COMPUTE_64F": 70,
        "CUBLAS_COMPUTE_32F_FAST_TF32": 77,
        "CUBLASLT_MATMUL_DESC_TRANSA": 3,
        "CUBLASLT_MATMUL_DESC_TRANSB": 4,
        "CUBLASLT_MATMUL_DESC_EPILOGUE": 7,
        "CUBLASLT_MATMUL_DESC_BIAS_POINTER": 8,
        "CUBLASLT_EPILOGUE_BIAS": 4,
        "CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT": 5,
        "CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET": 6,
        "CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES": 1,
        "CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES": 5,
        "CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES": 6,
        "CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES": 7,
        "CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES": 8,
    },
)

TYPES = {
    "float32": api.CUDA_R_32F,
    "float64": api.CUDA_R_64F,
    "complex64": api.CUDA_C_32F,
    "complex128": api.CUDA_C_64F,
    "float16": api.CUDA_R_16F,
    "bfloat16": api.CUDA_R_16BF,
}
_WORKSPACE = 32 << 20  # What NVIDIA advises for Hopper.
_CANDIDATES = 12


class _Algorithm(ctypes.Structure):
    """``cublasLtMatmulHeuristicResult_t``."""

    _fields_ = (
        ("algo", ctypes.c_uint64 * 8),
        ("workspace", ctypes.c_size_t),
        ("state", ctypes.c_int),
        ("waves", ctypes.c_float),
        ("reserved", ctypes.c_int * 4),
    )


class Matrices(NamedTuple):
    """A stack of matrices as cuBLAS sees it: column-major, so a row-major one is its transpose."""

    transposed: bool
    rows: int
    columns: int
    leading: int
    apart: int
    number: int
    dtype: np.dtype

    def cut(self, axis: int, start: int, stop: int) -> tuple["Matrices", int]:
        """A part along an axis of the (number, rows, columns) of NumPy, and its offset in bytes."""
        count = stop - start
        if count == (self.number, self.columns, self.rows)[-axis if self.transposed else axis]:
            return self, 0
        if axis == 0:
            part, step = self._replace(number=count), self.apart
        elif (axis == 2) != self.transposed:
            part, step = self._replace(rows=count), 1
        else:
            part, step = self._replace(columns=count), self.leading
        return part, start * step * self.dtype.itemsize


@runtime.per_device
def _handle() -> int:
    return runtime.lasting(lambda: api.create("cublasLtCreate"))


@contextlib.contextmanager
def cublas_handler() -> Iterator[int]:
    """A context manager that yields this thread's ``cublasLtHandle_t``, for use with ctypes."""
    switch.require_gpu("cublas_handler")
    yield _handle()


def _set(setter: Callable[..., None], target: int, attribute: int, value: Any) -> None:
    setter(target, attribute, ctypes.byref(value), ctypes.sizeof(value))


@functools.cache
def _name(dtype: np.dtype) -> str:
    return dtype.name  # NumPy takes microseconds over it.


@functools.cache
def _preference(workspace: int) -> int:
    wishes = api.create("cublasLtMatmulPreferenceCreate")
    wish = functools.partial(_set, api.cublasLtMatmulPreferenceSetAttribute, wishes)
    wish(api.CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, ctypes.c_uint64(workspace))
    for x in "ABCD":
        wish(api.constants[f"CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_{x}_BYTES"], ctypes.c_uint(16))
    return wishes


def _layout(x: Matrices) -> int:
    kind = TYPES[_name(x.dtype)]
    handle = api.create("cublasLtMatrixLayoutCreate", kind, x.rows, x.columns, x.leading)
    if x.number > 1:
        put = functools.partial(_set, api.cublasLtMatrixLayoutSetAttribute, handle)
        put(api.CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, ctypes.c_int32(x.number))
        put(api.CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, ctypes.c_int64(x.apart))
    return handle


def _destroy(operation: int, layouts: list[int]) -> None:
    api.cublasLtMatmulDescDestroy(operation)
    for layout in layouts:
        api.cublasLtMatrixLayoutDestroy(layout)


class Plan:
    """Descriptors and an algorithm for ``out = a @ b``, with a bias for each column if ``biased``.

    With ``adds`` it adds to ``out``. All addresses are multiples of 16.
    """

    def __init__(self, a: Matrices, b: Matrices, out: Matrices, biased: bool, adds: bool) -> None:
        size = real_of(a.dtype).itemsize
        tf32, factors = size == 4 and config.tf32, TYPES[_name(promote(a.dtype, FLOAT32))]
        single = api.CUBLAS_COMPUTE_32F_FAST_TF32 if tf32 else api.CUBLAS_COMPUTE_32F
        types = api.CUBLAS_COMPUTE_64F if size == 8 else single, factors
        self._handle, self._matrices, self._biased = _handle(), (a, b, out), biased
        self._operation = api.create("cublasLtMatmulDescCreate", *types)
        self._one, zero = one_and_zero(real_of(a.dtype))
        self._adds, self._beta = adds, self._one if adds else zero
        # In column-major terms out = a @ b reads out' = b' @ a', so b comes first.
        self._layouts = list(map(_layout, (b, a, out)))
        weakref.finalize(self, _destroy, self._operation, self._layouts).atexit = False
        self._set(api.CUBLASLT_MATMUL_DESC_TRANSA, ctypes.c_int32(b.transposed))
        self._set(api.CUBLASLT_MATMUL_DESC_TRANSB, ctypes.c_int32(a.transposed))
        if biased:
            self._set(api.CUBLASLT_MATMUL_DESC_EPILOGUE, ctypes.c_int32(api.CUBLASLT_EPILOGUE_BIAS))
        self._bias = ctypes.c_void_p()
        attribute, place = api.CUBLASLT_MATMUL_DESC_BIAS_POINTER, ctypes.addressof(self._bias)
        self._bias_setting = self._operation, attribute, place, ctypes.sizeof(self._bias)
        self._algorithm = _Algorithm()

    def _set(self, attribute: int, value: object) -> None:
        _set(api.cublasLtMatmulDescSetAttribute, self._operation, attribute, value)

    def run(self, a: int, b: int, bias: int, out: int, scratch: int) -> None:
        """Launch the algorithm from `choose`. It allocates nothing."""
        self._point_at(bias)
        algorithm, (first, second, result) = self._algorithm, self._layouts
        api.cublasLtMatmul(
            self._handle, self._operation, self._one, b, first, a, second, self._beta,
            out, result, out, result, ctypes.addressof(algorithm),
            scratch, algorithm.workspace, runtime.stream(),
        )  # fmt: skip

    def _point_at(self, bias: int) -> None:
        if self._biased and bias != self._bias.value:
            self._bias.value = bias
            api.cublasLtMatmulDescSetAttribute(*self._bias_setting)

    def choose(self, a: int, b: int, bias: int, out: int) -> int:
        """Choose the algorithm, perhaps by trials, and give its scratch memory in bytes."""

        def trial(algorithm: _Algorithm) -> None:
            self._algorithm, scratch = algorithm, cupy.cuda.alloc(algorithm.workspace)
            self.run(a, b, bias, out, scratch.ptr)

        self._point_at(bias)
        candidates, problem = self._candidates(), self._problem()
        if not candidates:
            raise self._unsupported()
        name = autotune.recall(problem)
        if name is None and autotune.enabled() and not self._adds:  # Trials would add up.
            name = autotune.fastest(problem, candidates, trial)
        # The winner for a similar product is taken only if cuBLAS offers it for this one too.
        self._algorithm = candidates[name if name in candidates else next(iter(candidates))]
        return self._algorithm.workspace

    def _candidates(self) -> dict[str, _Algorithm]:
        wishes = _preference(min(_WORKSPACE, config.workspace_limit))
        found, count = (_Algorithm * _CANDIDATES)(), ctypes.c_int()
        problem = self._handle, self._operation, *self._layouts, self._layouts[2]
        with contextlib.suppress(Refused):
            api.cublasLtMatmulAlgoGetHeuristic(
                *problem, wishes, len(found), found, ctypes.byref(count)
            )
        return {bytes(each.algo).rstrip(b"\0").hex(): each for each in found[: count.value]}

    def _problem(self) -> tuple:
        """What a timing holds for. Round widths are a layer's; others vary with the batch."""
        a, b, out = self._matrices
        lengths = out.columns, a.columns if a.transposed else a.rows, out.rows
        sizes = [
            n if n % 64 == 0 and axis != a.transposed and out.number == 1 else autotune.bucket(n)
            for axis, n in enumerate(lengths)
        ]
        kinds = [(x.transposed, x.leading * x.dtype.itemsize % 16 == 0) for x in self._matrices]
        types = _name(a.dtype), _name(out.dtype), self._biased
        return "product", *autotune.bucket(out.number), *sizes, *kinds, *types

    def _unsupported(self) -> ValueError:
        a, b, _ = ((x.columns, x.rows)[:: -1 if x.transposed else 1] for x in self._matrices)
        dtype = self._matrices[0].dtype
        way_out = runtime.FOR_BFLOAT16 if is_bfloat16(dtype) else "try another float type"
        return ValueError(f"matmul: cuBLAS cannot multiply {a} by {b} in {dtype} here; {way_out}")
