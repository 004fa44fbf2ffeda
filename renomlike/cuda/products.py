"""Matrix products of device values in any layout: what cuBLAS is given, and what is copied first.

Making a CuPy view takes as long as a launch, so a product is planned once from its operands'
layouts, and from then on needs only their addresses.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator

import numpy as np

from .. import config
from ..base import layout
from ..base.dtypes import FLOAT32, promote
from ..base.layout import Shape
from ..base.types import Memory
from ..expr import graph
from ..expr.graph import Stored
from . import cublas, runtime, thin
from .cublas import Matrices
from .lowering import assembly, fusion
from .lowering.pending import Buffer, Form, Pending, form, locate
from .runtime import compiler, cupy, replay
from .thin import TRANSPOSED, Product, Sizes, sizes_of, transposed
from .types import Value

# Tensor cores are several times slower on rows that do not start at multiples of 16 bytes. Spacing
# the rows out must win back a launch and a copy.
_LEAST_SPACED_WORK = 1 << 30
_LEAST_USES_OF_A_VALUE = 128
_TILE, _SHORTEST_RUN = 64, 512  # Of results in a block, and of terms.
_FEW_RUNS = 12  # Fewer do not win back a copy.
_MOST_REPLAYED_WORK = 1 << 35  # A larger product keeps the device busy while the host goes on.
_MOST_PLANS = 16384
_PITCH = 128  # Bytes.
_MOST_MATRICES = 65528  # A multiple of 8, so that every part is aligned.


@functools.lru_cache(maxsize=8192)
def _matrices(stored: Stored, batch: Shape) -> Matrices | None:
    """None if cuBLAS cannot read the array where it lies."""
    shape, steps = stored.shape, stored.steps
    if batch:
        shape = batch + shape[-2:]
        steps = graph.repeated(stored.shape, shape).strided(steps)[0]
    folded = count, m, n = math.prod(batch), math.prod(shape[len(batch) : -1]), shape[-1]
    found = graph.reshaped(shape, folded).strided(steps)
    if found is None or not stored.aligned or min(found[0]) < 0:
        return None
    apart, down, across = found[0]
    if (across == 1 or n == 1) and (down >= n or m == 1):
        return Matrices(False, n, m, down if m > 1 else n, apart, count, stored.dtype)
    if (down == 1 or m == 1) and (across >= m or n == 1):
        return Matrices(True, m, n, across if n > 1 else m, apart, count, stored.dtype)
    return None


def _needs_spacing(pitch: int, dtype: np.dtype, size: int, uses: int) -> bool:
    """For a matrix of ``size`` values, each of which takes part in ``uses`` multiplications."""
    on_tensor_cores = dtype.itemsize == 2 or (dtype.itemsize == 4 and bool(config.tf32))
    worth = uses >= _LEAST_USES_OF_A_VALUE and size * uses >= _LEAST_SPACED_WORK
    return on_tensor_cores and worth and pitch * dtype.itemsize % 16 != 0 and pitch > _PITCH // 2


def _spaced_form(shape: Shape, dtype: np.dtype) -> Form:
    width = compiler.blocks(shape[-1] * dtype.itemsize, _PITCH) * _PITCH // dtype.itemsize
    return form((*shape[:-1], width), dtype, layout.row_major(len(shape)), (), 0)


def is_column_major(matrix: Value) -> bool:
    return matrix.ndim == 2 and 1 not in matrix.shape and fusion.natural_order(matrix) == (1, 0)


def spaced(value: Value, uses: int) -> Value:
    """An operand, or a copy with aligned rows if that pays; `_needs_spacing` explains ``uses``."""
    shape = value.shape
    is_even = shape[-1] % 8 == 0 and (len(shape) != 2 or shape[0] % 8 == 0)
    if is_even or math.prod(shape) * uses < _LEAST_SPACED_WORK:
        return value
    if is_column_major(value):
        rows = transposed(value)
        return value if (copy := spaced(rows, uses)) is rows else transposed(copy)
    place = locate(value)
    found = place and _matrices(place[0], ())
    pitch = found.leading if found else shape[-1]
    fits = not found or value.size * value.dtype.itemsize <= config.workspace_limit
    if not (fits and _needs_spacing(pitch, value.dtype, value.size, uses)):
        return value
    copy = Buffer(_spaced_form(shape, value.dtype))[..., : shape[-1]]
    fusion.write(copy, value)
    return copy


def map_spaced(function: Callable[[Value], Value], x: Value) -> Value:
    """An elementwise function of x. If x's odd rows are spaced out, so are the result's.

    The function then also gets what lies behind each row up to a multiple of 16 bytes, so that its
    kernel can move that many at once.
    """
    n, lanes = x.shape[-1], 16 // x.dtype.itemsize
    place = locate(x) if len(x.shape) == 2 and n % lanes and n > _PITCH else None
    found = place and _matrices(place[0], ())
    if not (place and found) or found.transposed or found.leading % lanes:
        return function(x)
    width, result = n + -n % lanes, Buffer(_spaced_form(x.shape, x.dtype))
    rows = Buffer(form((x.shape[0], found.leading), x.dtype, (0, 1), (), 0), place[1])
    fusion.write(result[..., :width], function(rows[..., :width]))
    return result[..., :n]


def _readable(value: Value, batch: Shape) -> tuple[Stored, Memory]:
    """The operand where cuBLAS can read it. A view that has to be copied stays so for backward."""
    place = locate(value)
    if place and _matrices(place[0], batch):
        return place
    if not place and not batch and value.ndim == 2:
        return _readable(fusion.settle(value), batch)
    if batch and 1 < math.prod(value.shape[:-2]) < math.prod(batch):
        value = fusion.move(value, graph.repeated(value.shape, batch + value.shape[-2:]))
    order = layout.row_major(value.ndim)
    if batch and fusion.natural_order(value)[-1] == value.ndim - 2:
        order = layout.by_columns(value.ndim)
    return _readable(fusion.buffer(value, order), batch)


@functools.lru_cache(maxsize=4096)
def _runs(sizes: Sizes, processors: int) -> int:
    """Into how many to cut the long sums of a stack whose few results leave the device idle."""
    batch, m, k, n, _ = sizes
    tiles = math.prod(batch) * compiler.blocks(m, _TILE) * compiler.blocks(n, _TILE)
    if math.prod(batch) < 2 or not 0 < 2 * tiles <= processors:  # cuBLAS cuts a single product.
        return 1
    most = min(4 * processors // tiles, k // _SHORTEST_RUN)
    equal = [
        runs for runs in range(max(most // 4, 4), most + 1) if k % (runs * math.gcd(k, 8)) == 0
    ]
    return max(equal, default=most if most >= _FEW_RUNS else 1)


def _as_runs(x: Value, runs: int) -> Value:
    """(..., k, n) as (..., runs, length, n), with zeros after it if k has no such factor."""
    *stack, k, n = x.shape
    if k % runs:
        rows = ..., slice(k), slice(None)
        x = assembly.place((*stack, k + -k % (8 * runs), n), x.dtype, (x,), (rows,))
    return fusion.reshape(x, (*stack, runs, -1, n))


def _in_runs(product: Product, a: Value, b: Value, runs: int, dtype: np.dtype) -> Value:
    a = a if product == "a.T @ b" else transposed(a)
    b = transposed(b) if product == "a @ b.T" else b
    shares = matmul(_as_runs(a, runs), _as_runs(b, runs), None, promote(dtype, FLOAT32), "a.T @ b")
    shape = *shares.shape[:-3], *shares.shape[-2:]
    return fusion.reduce("sum", shares, (shares.ndim - 3,), dtype, shape=shape)


def _spans(length: int, main: int) -> list[tuple[int, int]]:
    return [(start, min(start + main, length)) for start in range(0, length, main)]


def _launches(
    a: Matrices, b: Matrices, out: Matrices, sizes: Sizes, biased: bool
) -> Iterator[tuple[cublas.Plan, int, int, int, int]]:
    """Each launch, with its offsets in a, b, the bias and the result."""
    batch, m, k, n, _ = sizes
    # The fast kernels also want whole 16 bytes along memory, so an odd end gets its own launch.
    is_aligned = not batch and all(x.leading * x.dtype.itemsize % 16 == 0 for x in (a, b, out))
    along_memory = a.transposed, b.transposed or not a.transposed, True
    spans = []
    for length, along in zip((m, k, n), along_memory, strict=True):
        uses = m * k * n // length
        is_odd = is_aligned and along and _needs_spacing(length, a.dtype, length, uses)
        spans.append(_spans(length, length - length % 8 if is_odd else length))
    for stack, rows, inner, columns in itertools.product(_spans(a.number, _MOST_MATRICES), *spans):
        cuts = (a, stack, rows, inner), (b, stack, inner, columns), (out, stack, rows, columns)
        (left, at_a), (right, at_b), (result, at_out) = itertools.starmap(_cut, cuts)
        launch = cublas.Plan(left, right, result, biased and not inner[0], inner[0] > 0)
        yield launch, at_a, at_b, columns[0] * out.dtype.itemsize, at_out


def _cut(matrices: Matrices, *spans: tuple[int, int]) -> tuple[Matrices, int]:
    offset = 0
    for axis, span in enumerate(spans):
        matrices, more = matrices.cut(axis, *span)
        offset += more
    return matrices, offset


class _Plan:
    """A product of operands in given layouts. Its result's rows may be longer than they need be."""

    def __init__(
        self, product: Product, a: Stored, b: Stored, sizes: Sizes, dtype: np.dtype, biased: bool
    ) -> None:
        batch, m, k, n, self._shape = sizes
        self._output = form(self._shape, dtype, layout.row_major(len(self._shape)), (), 0)
        if not batch and _needs_spacing(n, a.dtype, m * n, k):
            self._output = _spaced_form(self._shape, dtype)
        left, right = (
            x._replace(transposed=x.transposed != swap)
            for stored, swap in zip((a, b), TRANSPOSED[product], strict=True)
            if (x := _matrices(stored, batch))
        )
        width = self._output.shape[-1]
        out = Matrices(False, n, m, width, m * width if batch else 0, left.number, dtype)
        self._parts = list(_launches(left, right, out, sizes, biased))
        self._is_brief = left.number * m * k * n <= _MOST_REPLAYED_WORK
        self._workspace: int | None = None

    def __call__(self, a: Memory, b: Memory, bias: Value | None) -> Value:
        out, row = Buffer(self._output), 0
        if bias is not None:
            bias = fusion.buffer(fusion.cast(bias, out.dtype), layout.row_major(len(bias.shape)))
            row = bias.memory.ptr
        if self._workspace is None:
            self._workspace = max(
                part.choose(*map(operator.add, (a.ptr, b.ptr, row, out.memory.ptr), offsets))
                for part, *offsets in self._parts
            )
        scratch = cupy.cuda.alloc(self._workspace)
        addresses = a.ptr, b.ptr, row, out.memory.ptr, scratch.ptr
        if self._is_brief:
            replay.run((self, addresses), self._launch, *addresses)
        else:
            self._launch(*addresses)
        return out if out.shape == self._shape else out[..., : self._shape[-1]]

    def _launch(self, a: int, b: int, bias: int, out: int, scratch: int) -> None:
        for part, at_a, at_b, at_bias, at_out in self._parts:
            part.run(a + at_a, b + at_b, bias + at_bias, out + at_out, scratch)


@runtime.per_device
def _plans() -> dict[tuple, _Plan]:
    return {}


def times_vector(a: Value, v: Value, dtype: np.dtype) -> Value:
    """``a @ v``, for an a of any rank."""
    if not thin.suits_a_sum(a):
        y = matmul(a, fusion.reshape(v, (v.size, 1)), None, dtype, "a @ b", False)
        return fusion.reshape(y, a.shape[:-1])
    return thin.sum_of_products(a, v, a.shape, (a.ndim - 1,), dtype, a.shape[:-1])


def weighted_rows(a: Value, weights: Value, dtype: np.dtype) -> Value:
    """The adjoint of `times_vector` in v. The weights have a's shape, with a last axis of 1."""
    if not thin.suits_a_sum(a):
        return fusion.reshape(matmul(a, weights, None, dtype, "a.T @ b", False), a.shape[-1:])
    return thin.sum_of_products(
        a, weights, a.shape, layout.row_major(a.ndim - 1), dtype, a.shape[-1:]
    )


def laid_out_like(model: Value, a: Value, b: Value, product: Product) -> Value:
    """`matmul` with a transposed factor, by columns if the model lies so, as ``k`` in ``q @ k.T``.

    A gradient that goes back through the transpose is then read along memory.
    """
    if isinstance(model, Pending) and fusion.natural_order(model)[-1] == model.ndim - 2:
        return transposed(matmul(b, a, product=product))
    return matmul(a, b, product=product)


def matmul(
    a: Value,
    b: Value,
    bias: Value | None = None,
    dtype: np.dtype | None = None,
    product: Product = "a @ b",
    stacked: bool = True,
) -> Value:
    """``a @ b + bias``.

    Args:
        a: With at least two axes, if ``stacked``.
        b: The same.
        bias: One value per column of the result.
        dtype: The result's type. It may be float32 for 16-bit operands.
        product: Which operand, if any, is to be transposed.
        stacked: Whether leading axes broadcast. If not, they count as rows.
    """
    plans, settings = _plans(), (product, stacked, dtype, bias is None, config.snapshot())
    first, second = locate(a), locate(b)
    if first and second and (plan := plans.get((first[0], second[0], settings))):
        return plan(first[1], second[1], bias)

    if (common := a.dtype) != b.dtype:
        common = promote(common, b.dtype)
        a, b = fusion.cast(a, common), fusion.cast(b, common)
    dtype = common if dtype is None else dtype
    sizes = batch, m, k, n, shape = sizes_of(product, a.shape, b.shape, stacked)
    is_empty = k == 0 or 0 in shape
    is_thin = thin.is_thin(product, a, b, sizes)
    if bias is not None and (is_empty or is_thin or dtype != common or dtype.itemsize >= 8):
        y = matmul(a, b, None, dtype, product, stacked)
        return fusion.defer(np.add, (y, fusion.reshape(bias, (n,))), shape, dtype)
    if is_empty:
        return fusion.full(shape, 0, dtype)
    if is_thin:
        return thin.as_sum(product, a, b, sizes, dtype)
    is_stack = batch and bias is None and a.shape[:-2] == b.shape[:-2]
    if is_stack and (runs := _runs(sizes, runtime.multiprocessors())) > 1:
        return _in_runs(product, a, b, runs, dtype)
    if not batch and (m % 8 or k % 8 or n % 8):
        a, b = spaced(a, n), spaced(b, m)
    first, second = _readable(a, batch), _readable(b, batch)
    key = first[0], second[0], settings
    if (plan := plans.get(key)) is None:
        if len(plans) >= _MOST_PLANS:  # The sizes may never repeat, as in batches of graphs.
            plans.clear()
        plan = plans[key] = _Plan(product, first[0], second[0], sizes, dtype, bias is not None)
    return plan(first[1], second[1], bias)
