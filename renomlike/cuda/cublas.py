"""Matrix products on cuBLASLt. Unlike CuPy's, they can be captured and take 16-bit types."""

import contextlib
import ctypes
import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from .. import config
from ..base import layout
from ..base.dtypes import FLOAT64, promote
from ..base.types import Array
from . import runtime, switch
from .kernels import padding
from .lowering import fusion
from .lowering.pending import Buffer, Pending, array_at, form, is_waiting, locate
from .runtime import autotune, cupy
from .runtime.binding import Binding, Refused, one_and_zero

api = Binding(
    "cublasLt",
    {
        "cublasLtCreate": "p",
        "cublasLtMatmulDescCreate": "pii",
        "cublasLtMatmulDescSetAttribute": "pipz",
        "cublasLtMatrixLayoutCreate": "pilll",
        "cublasLtMatrixLayoutSetAttribute": "pipz",
        "cublasLtMatmulPreferenceCreate": "p",
        "cublasLtMatmulPreferenceDestroy": "p",
        "cublasLtMatmulPreferenceSetAttribute": "pipz",
        "cublasLtMatmulAlgoGetHeuristic": "pppppppipp",
        "cublasLtMatmul": "ppppppppppppppzp",
    },
    {
        "CUDA_R_32F": 0,
        "CUDA_R_64F": 1,
        "CUDA_R_16F": 2,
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

_TYPES = {
    "float32": api.CUDA_R_32F,
    "float64": api.CUDA_R_64F,
    "float16": api.CUDA_R_16F,
    "bfloat16": api.CUDA_R_16BF,
}
_WORKSPACE = 32 << 20  # What NVIDIA advises for Hopper.
_CANDIDATES = 12
_MOST_BATCHES = 65535
# A padded product must win back its extra launches and its copies, and take little memory.
_LEAST_PADDED_WORK = 1 << 32
_WORK_PER_COPIED_VALUE = 512
_MOST_COPIED_BYTES = 64 << 20


class _Algorithm(ctypes.Structure):
    """``cublasLtMatmulHeuristicResult_t``."""

    _fields_ = (
        ("algo", ctypes.c_uint64 * 8),
        ("workspace", ctypes.c_size_t),
        ("state", ctypes.c_int),
        ("waves", ctypes.c_float),
        ("reserved", ctypes.c_int * 4),
    )


class _Matrix(NamedTuple):
    """A stack of matrices as cuBLAS sees it: column-major, so a row-major one is its transpose."""

    transposed: bool
    rows: int
    columns: int
    leading: int
    batch_stride: int


@runtime.per_device
def _handle() -> int:
    return runtime.lasting(lambda: api.create("cublasLtCreate"))


@runtime.per_device
def _plans() -> dict[Any, Any]:
    """Plans by `_key`, and by the keys of `linear` a plan with the form of its result."""
    return {}


@contextlib.contextmanager
def cublas_handler() -> Iterator[int]:
    """A context manager that yields this thread's ``cublasLtHandle_t``, for use with ctypes."""
    switch.require_gpu("cublas_handler")
    yield _handle()


def _describe(array: Array) -> _Matrix | None:
    """None if cuBLAS cannot read the array where it lies."""
    *batch, (m, down), (n, across) = (
        (length, stride // array.itemsize)
        for length, stride in zip(array.shape, array.strides, strict=True)
    )
    stride = batch[0][1] if batch and batch[0][0] > 1 else 0
    if stride < 0 or array.data.ptr & 15:
        return None
    if (across == 1 or n == 1) and (down >= n or m == 1):
        return _Matrix(False, n, m, down if m > 1 else n, stride)
    if (down == 1 or m == 1) and (across >= m or n == 1):
        return _Matrix(True, m, n, across if n > 1 else m, stride)
    return None


def _set(setter: Any, target: int, attribute: int, value: Any) -> None:
    setter(target, attribute, ctypes.byref(value), ctypes.sizeof(value))


def _layout(matrix: _Matrix, dtype: np.dtype, batches: int) -> int:
    handle = api.create("cublasLtMatrixLayoutCreate", _TYPES[dtype.name], *matrix[1:4])
    if batches > 1:
        setter, stride = api.cublasLtMatrixLayoutSetAttribute, ctypes.c_int64(matrix.batch_stride)
        _set(setter, handle, api.CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, ctypes.c_int32(batches))
        _set(setter, handle, api.CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, stride)
    return handle


class _Plan:
    """Descriptors and the chosen algorithm for one kind of product."""

    def __init__(self, a: Array, b: Array, bias: Array, out: Array) -> None:
        wide, tf32 = a.dtype.itemsize == 8, a.dtype.itemsize == 4 and config.tf32
        single = api.CUBLAS_COMPUTE_32F_FAST_TF32 if tf32 else api.CUBLAS_COMPUTE_32F
        types = (api.CUBLAS_COMPUTE_64F, api.CUDA_R_64F) if wide else (single, api.CUDA_R_32F)
        self.handle = _handle()
        self.operation = api.create("cublasLtMatmulDescCreate", *types)
        self.one, self.zero = one_and_zero(a.dtype)
        # In column-major terms out = a @ b reads out' = b' @ a', so b comes first.
        matrices: list[Any] = [_describe(array) for array in (b, a, out)]
        batches = out.shape[0] if out.ndim == 3 else 1
        self.layouts = [
            _layout(matrix, array.dtype, batches)
            for matrix, array in zip(matrices, (b, a, out), strict=True)
        ]
        self._set(api.CUBLASLT_MATMUL_DESC_TRANSA, ctypes.c_int32(matrices[0].transposed))
        self._set(api.CUBLASLT_MATMUL_DESC_TRANSB, ctypes.c_int32(matrices[1].transposed))
        self._bias = ctypes.c_void_p()
        attribute, place = api.CUBLASLT_MATMUL_DESC_BIAS_POINTER, ctypes.addressof(self._bias)
        self._bias_setting = self.operation, attribute, place, ctypes.sizeof(self._bias)
        addresses = _addresses(a, b, bias, out)
        if bias is not None:
            self._set(api.CUBLASLT_MATMUL_DESC_EPILOGUE, ctypes.c_int32(api.CUBLASLT_EPILOGUE_BIAS))
            self._set(attribute, ctypes.c_void_p(addresses[2]))

        def trial(algorithm: _Algorithm) -> None:
            self._choose(algorithm)
            self.run(*addresses)

        candidates, problem = self._candidates(), _problem(a, b, bias, out)
        if not candidates:
            raise _unsupported(a, b)
        name = autotune.recall(problem)
        if name is None and autotune.enabled():
            name = autotune.fastest(problem, candidates, trial)
        # The winner for a similar product is taken only if cuBLAS offers it for this one too.
        self._choose(candidates[name if name in candidates else next(iter(candidates))])

    def _choose(self, algorithm: _Algorithm) -> None:
        self.algorithm, self._algorithm_at = algorithm, ctypes.addressof(algorithm)
        self._workspace = algorithm.workspace

    def _set(self, attribute: int, value: Any) -> None:
        _set(api.cublasLtMatmulDescSetAttribute, self.operation, attribute, value)

    def _candidates(self) -> dict[str, _Algorithm]:
        setter = api.cublasLtMatmulPreferenceSetAttribute
        wishes = api.create("cublasLtMatmulPreferenceCreate")
        limit = ctypes.c_uint64(min(_WORKSPACE, config.workspace_limit))
        _set(setter, wishes, api.CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, limit)
        for operand in "ABCD":
            attribute = getattr(api, f"CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_{operand}_BYTES")
            _set(setter, wishes, attribute, ctypes.c_uint32(16))
        found, count = (_Algorithm * _CANDIDATES)(), ctypes.c_int()
        problem = self.handle, self.operation, *self.layouts, self.layouts[2]
        with contextlib.suppress(Refused):
            api.cublasLtMatmulAlgoGetHeuristic(
                *problem, wishes, len(found), found, ctypes.byref(count)
            )
        api.cublasLtMatmulPreferenceDestroy(wishes)
        return {bytes(each.algo).rstrip(b"\0").hex(): each for each in found[: count.value]}

    def run(self, a: int, b: int, bias: int, out: int) -> None:
        """Launch on these addresses. That of a missing bias is 0."""
        if bias and bias != self._bias.value:
            self._bias.value = bias
            api.cublasLtMatmulDescSetAttribute(*self._bias_setting)
        size = self._workspace
        workspace = cupy.cuda.alloc(size) if size else None
        first, second, result = self.layouts
        api.cublasLtMatmul(
            self.handle, self.operation, self.one, b, first, a, second, self.zero,
            out, result, out, result, self._algorithm_at,
            None if workspace is None else workspace.ptr, size, runtime.stream(),
        )  # fmt: skip


def _problem(a: Array, b: Array, bias: Array | None, out: Array) -> tuple:
    """What a timing holds for. Round widths are a layer's; other lengths vary with the batch."""
    lengths, transposed = (*a.shape[-2:], b.shape[-1]), [_is_transposed(x) for x in (a, b)]
    rows = 1 if transposed[0] else 0
    sizes = [
        n if n % 64 == 0 and axis != rows and out.ndim == 2 else autotune.bucket(n)
        for axis, n in enumerate(lengths)
    ]
    types = a.dtype.name, out.dtype.name, bias is None
    aligned = [max(x.strides[-2:]) % 16 == 0 for x in (a, b, out)]
    return "product", *autotune.bucket(*out.shape[:-2]), *sizes, *transposed, *aligned, *types


def _is_transposed(matrices: Array) -> bool:
    return matrices.strides[-2] < matrices.strides[-1]


def _unsupported(a: Array, b: Array) -> ValueError:
    problem = f"matmul: cuBLAS cannot multiply {a.shape} by {b.shape} in {a.dtype} on this GPU"
    if a.dtype.name == "bfloat16":
        return ValueError(
            f"{problem}. bfloat16 needs compute capability 8.0; on an older card use "
            'rm.autocast("float16") with rm.LossScaler'
        )
    return ValueError(f"{problem}; try smaller pieces or another float type")


def _addresses(*arrays: Array) -> list[int]:
    return [0 if array is None else array.data.ptr for array in arrays]


def _key(a: Array, b: Array, bias: Array, dtype: np.dtype) -> tuple[Any, ...]:
    return a.shape, a.strides, b.shape, b.strides, a.dtype, dtype, bias is None, config.snapshot()


def _multiply(a: Array, b: Array, bias: Array, out: Array) -> None:
    key = _key(a, b, bias, out.dtype)
    plans = _plans()
    plan = None if (a.data.ptr | b.data.ptr) & 15 else plans.get(key)
    if plan is None:
        if _describe(a) is None or _describe(b) is None:
            a, b = (x if _describe(x) else fusion.copy(x, tuple(range(x.ndim))) for x in (a, b))
            _multiply(a, b, bias, out)
            return
        plan = plans[key] = _Plan(a, b, bias, out)
    plan.run(*_addresses(a, b, bias, out))


def _stack(array: Array, batch: tuple[int, ...]) -> Array:
    """The operand with one batch axis, of length 1 if all matrices are the same."""
    if math.prod(array.shape[:-2]) == 1:
        return array.reshape(1, *array.shape[-2:])
    return cupy.broadcast_to(array, batch + array.shape[-2:]).reshape(-1, *array.shape[-2:])


def _padded_sizes(a: Array, b: Array) -> tuple[int, int, int] | None:
    """m, k and n with every length that runs along memory aligned, if that is worth the copies.

    With rows that are not a multiple of 16 bytes, cuBLAS has only much slower tensor-core kernels.
    """
    (m, k), n, itemsize = a.shape, b.shape[1], a.itemsize
    if itemsize == 8 or (itemsize == 4 and not config.tf32):
        return None
    a_transposed, b_transposed = (x.strides[0] < x.strides[1] for x in (a, b))
    along_memory = a_transposed, b_transposed or not a_transposed, True
    rows, inner, columns = (
        padding.aligned(length) if along and length * itemsize % 16 else length
        for length, along in zip((m, k, n), along_memory, strict=True)
    )
    copied = (rows, inner) != (m, k), (inner, columns) != (k, n), columns != n
    values = copied[0] * a.size + copied[1] * b.size + copied[2] * m * n
    small = values * itemsize <= min(_MOST_COPIED_BYTES, config.workspace_limit)
    worth = small and 0 < values * _WORK_PER_COPIED_VALUE <= m * k * n
    return (rows, inner, columns) if worth else None


def _padded_product(a: Array, b: Array, bias: Array, dtype: np.dtype, sizes: Any) -> Array:
    (m, k, n), wanted = sizes, b.shape[1]
    if bias is not None:
        bias = padding.matrix(fusion.dense(bias).reshape(1, -1), 1, n)
    out = matmul(padding.matrix(a, m, k), padding.matrix(b, k, n), bias, dtype)[: len(a)]
    return out if n == wanted else fusion.copy(out[:, :wanted], (0, 1))


def matmul(a: Array, b: Array, bias: Array = None, dtype: np.dtype | None = None) -> Array:
    """``a @ b + bias``, row-major.

    Args:
        a: An array or `Pending` with at least two axes; leading axes broadcast.
        b: The same.
        bias: One value per column of the result.
        dtype: The result's type. It may be float32 for 16-bit operands.
    """
    common = promote(a.dtype, b.dtype)
    a, b = fusion.force(fusion.cast(a, common)), fusion.force(fusion.cast(b, common))
    dtype = common if dtype is None else dtype
    flat = a.ndim == b.ndim == 2
    batch = () if flat else np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, a.shape[-2], b.shape[-1])
    if bias is not None and not (flat and a.size and b.size and dtype == common != FLOAT64):
        row = fusion.force(bias).reshape(-1).copy()
        return fusion.defer("{0} + {1}", (matmul(a, b, None, dtype), row), shape, dtype)
    if a.size == 0 or b.size == 0:
        return cupy.zeros(shape, dtype)
    if flat and a.size * shape[1] >= _LEAST_PADDED_WORK and (sizes := _padded_sizes(a, b)):
        return _padded_product(a, b, bias, dtype, sizes)
    out = cupy.empty(shape, dtype)
    if flat:
        _multiply(a, b, None if bias is None else fusion.dense(fusion.cast(bias, dtype)), out)
        return out
    a, b, stack = _stack(a, batch), _stack(b, batch), out.reshape(-1, *shape[-2:])
    step = _MOST_BATCHES - _MOST_BATCHES % 8  # Keeps every piece aligned.
    for start in range(0, len(stack), step):
        piece_a, piece_b = (x[start : start + step] if len(x) > 1 else x for x in (a, b))
        _multiply(piece_a, piece_b, None, stack[start : start + step])
    return out


Product = Literal["x @ w", "dy @ w.T", "x.T @ dy"]


def linear(product: Product, a: Array, b: Array, bias: Array, dtype: np.dtype) -> Array:
    """One of a dense layer's products, in ``dtype``. The leading axes of x and dy count as rows.

    The operands may be pending. From the second call on it makes no arrays or views, which cost
    more host time than the launch, and gives a `Buffer`.
    """
    (first, left), (second, right) = _locate(a), _locate(b)
    row, kind = (0, None) if bias is None else _locate(bias)
    key = product, left, right, kind, dtype, config.snapshot()
    known = _plans().get(key)
    if known is None or (first | second | row) & 15:
        return _linear_by_views(product, _for_now(a), _for_now(b), bias, dtype, key)
    out = Buffer(known[1])
    known[0].run(first, second, row, out.memory.ptr)
    return out


def _for_now(value: Array) -> Array:
    """An array for one launch. `fusion.force` would copy a view of a Variable, such as ``w.T``."""
    place = type(value) is Pending and value.array is None and locate(value)
    return array_at(*place) if place else fusion.force(value)


def _locate(value: Array) -> tuple[int, Any]:
    """A value's address, and all else that a plan for it depends on."""
    if type(value) is not Buffer and is_waiting(value):
        value = fusion.settle(value, None)
    if type(value) is Buffer and not value.form.flipped:
        return value.memory.ptr, value.form
    array = _for_now(value)
    return array.data.ptr, (array.shape, array.strides, array.dtype)


def _as_rows(array: Array) -> Array:
    rows = math.prod(array.shape[:-1])
    return array if array.ndim == 2 else fusion.dense(array).reshape(rows, array.shape[-1])


def _linear_by_views(
    product: Product, a: Array, b: Array, bias: Array, dtype: np.dtype, key: Any
) -> Array:
    bias = fusion.force(bias)
    left = _as_rows(a).T if product == "x.T @ dy" else _as_rows(a)
    right = b.T if product == "dy @ w.T" else _as_rows(b)
    out = matmul(left, right, bias, dtype)
    if product != "x.T @ dy" and a.ndim != 2:
        out = fusion.force(out).reshape(*a.shape[:-1], out.shape[1])
    # A plan for the operands as they are exists only if `matmul` has nothing else to do.
    plan = _plans().get(_key(left, right, bias, dtype))
    in_place = a.dtype == b.dtype and _addresses(left, right) == _addresses(a, b)
    if plan and in_place and (bias is None or bias.dtype == dtype and fusion.dense(bias) is bias):
        _plans()[key] = plan, form(out.shape, dtype, layout.row_major(out.ndim), (), 0)
    return out
