"""Products, and running sums, maxima and products."""

import functools
from collections.abc import Callable
from types import ModuleType

import numpy as np
from numpy.typing import ArrayLike

from ...base.dtypes import FLOAT32, FLOAT64, holding, promote
from ...base.layout import row_major
from ...base.types import Array, Axes, Thunks
from ...core import Grads, Node, Op
from ...core.dispatch import implements
from ...cpu import axis as host
from ...cpu import fused
from ...cpu.parts import in_parts
from ...cuda import runtime
from ...cuda.kernels import scan
from ...cuda.lowering import assembly, fusion
from ...cuda.lowering.pending import Pending
from ..array.gather import Scatter
from ..array.shape import Composed, Concatenate, Roll, axis_moved
from ..operands import along, around, axes_of, by_parts, is_whole, on_one_axis, raw
from .arithmetic import Divide, Holomorphic, Multiply, inside
from .extremes import to_last_axis
from .reduce import reduced_shape

_FEW = 6  # Factors of 32 bits that 64 can always multiply. They need no guards.


class Cumsum(Op):
    reads, dtypes = (), "any"
    allows_complex = True
    _oper_complex = classmethod(by_parts)

    @staticmethod
    def forward(xp: ModuleType, x: Array, axis: int) -> Array:
        if xp is np:
            return host.running(np.add, x, axis)
        return scan.running("SUM", x, around(x.shape, axis, axis + 1))

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array, axis: int) -> Thunks:
        backwards = along(axis, slice(None, None, -1))
        return (lambda: Cumsum.on(dy[backwards], axis=axis)[backwards],)


def _each(formula: Callable[..., Array], *values: Array) -> Array:
    """An elementwise formula of Nodes or of raw values. The last has the result's type."""
    if runtime.on_device(values[0]):
        return fusion.defer(formula, values, values[0].shape, values[-1].dtype)
    with np.errstate(invalid="ignore"):
        return formula(*values) if isinstance(values[0], Node) else fused.evaluate(formula, *values)


def _rises(best: Array, earlier: Array, place: Array) -> Array:
    """The place where a running maximum has changed, and otherwise 0."""
    return place * ((best != earlier) & (earlier == earlier))


class RunningMax(Op):
    """Of equal elements the first gets the gradient."""

    reads = ("y",)

    @staticmethod
    def forward(xp: ModuleType, x: Array, axis: int) -> Array:
        if xp is np:
            return host.running(np.maximum, x, axis)
        return scan.running("MAXIMUM", x, around(x.shape, axis, axis + 1))

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array, axis: int) -> Thunks:
        view = around(y.shape, axis, axis + 1)
        best, n = raw(y).reshape(view), view[1]
        places = runtime.module_of(best).arange(n, dtype=holding(n, FLOAT32))[:, None]
        ids = RunningMax.on(_each(_rises, best, Roll.on(best, shifts=(0, 1, 0)), places), axis=1)
        return (lambda: Scatter.on(dy, ids=ids.astype(np.int64), view=view, shape=y.shape),)


class Joined(Holomorphic):
    """The product of two partial products: 0 if one is 0, even if the other has overflowed."""

    reads = ("a", "b")

    @staticmethod
    def forward(xp: ModuleType, a: Array, b: Array) -> Array:
        return xp.where(xp.isinf(a) & (b == 0), 0, a) * xp.where(xp.isinf(b) & (a == 0), 0, b)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, a: Array, b: Array) -> Thunks:
        return (lambda: inside(Joined, xp, dy, b)), (lambda: inside(Joined, xp, dy, a))


class _AlongRows(Composed):
    """An op over the last axis."""

    allows_complex = True

    @classmethod
    def _fuses_complex(cls, count: int, **options: object) -> bool:
        return False


def _scanned(kind: scan.Kind, x: Array, terms: Array | None = None) -> Array:
    shape = (x if terms is None else terms).shape
    if x.ndim > 1 and fusion.natural_order(x)[-1] != x.ndim - 1:  # A row's threads read neighbours.
        x = fusion.dense(x)
    return scan.running(kind, x, around(shape, len(shape) - 1, len(shape)), terms)


class LinearScan(_AlongRows):
    """``h[t] = a[t - 1] * h[t - 1] + b[t]`` from ``h[0] = b[0]``, so a is one shorter than b."""

    @staticmethod
    def forward(xp: ModuleType, a: Array, b: Array) -> Array:
        n = b.shape[-1]
        if n < 2:
            return b.copy()
        into_odd, into_even = a[..., ::2], a[..., 1::2]
        with np.errstate(over="ignore"):  # The odd t alone make a recurrence too.
            links = Joined.on(into_even[..., : n // 2 - 1], into_odd[..., 1:])
            odd = LinearScan.forward(xp, links, Joined.on(into_odd, b[..., :-1:2]) + b[..., 1::2])
            h = b.copy()
            h[..., 1::2] = odd
            h[..., 2::2] += Joined.on(into_even, odd[..., : (n - 1) // 2])
        return h

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, a: Array, b: Array) -> Thunks:
        db = LinearScan.on(a[..., ::-1], dy[..., ::-1])[..., ::-1]
        return (lambda: Joined.on(db[..., 1:], y[..., :-1])), (lambda: db)

    @classmethod
    def _oper_gpu(cls, a: Array, b: Array) -> Array:
        return _scanned("RECURRENCE", a, b)


def _delayed(xp: ModuleType, products: Array) -> Array:
    """Running products along the last axis, each without its own factor."""
    full = fusion.full if isinstance(products, Pending) else xp.full
    one = full((*products.shape[:-1], 1), 1, products.dtype)
    return Concatenate.on(one, products[..., :-1], axis=products.ndim - 1)


def _ended(products: Array, x: Array, any_so_far: Callable[[Array], Array]) -> Array:
    """0 where a factor is 0 and all are finite, although a partial product has overflowed."""
    xp = runtime.module_of(x)
    if xp is np and not np.isnan(products).any():
        return products
    return xp.where(any_so_far(x == 0) & ~any_so_far(~xp.isfinite(x)), 0, products)


def _is_extreme(x: Array) -> Array:
    return np.where((abs(x) > 1e-100) & (abs(x) < 1e100), 0.0, 1.0)


def _divisible(products: Array) -> bool:
    """Whether these are host values so far from 0 and infinity that a factor can be divided out."""
    if type(products) is not np.ndarray or not products.size:
        return False
    return bool(fused.peak(_is_extreme, products, axes=row_major(products.ndim)) == 0)


class Cumprod(_AlongRows):
    """The gradient is exact at zeros too."""

    @staticmethod
    def forward(xp: ModuleType, x: Array) -> Array:
        products = host.running(np.multiply, x, x.ndim - 1) if xp is np else xp.cumprod(x, -1)
        return _ended(products, x, lambda found: xp.cumsum(found, -1) > 0)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array) -> Thunks:
        if _divisible(y):
            later = Cumsum.on(Multiply.on(dy, y)[..., ::-1], axis=y.ndim - 1)[..., ::-1]
            return (lambda: Divide.on(later, x),)
        after = LinearScan.on(x[..., :0:-1], dy[..., ::-1])[..., ::-1]
        return (lambda: Joined.on(_delayed(xp, y), after),)

    @classmethod
    def _oper_gpu(cls, x: Array) -> Array:
        return _scanned("PRODUCT", x)


def _blame(x: Array, y: Array) -> Array:
    """It is largest for the factor that does most to take the product y out of range."""
    return np.where(abs(y) >= 1, abs(x), -abs(x))


def _others(dy: Array, y: Array, x: Array, rest: Array, worst: Array, least: float) -> Array:
    """dy times the product without x. ``rest`` is the product without the ``worst`` factor."""
    ratio = np.where((x == worst) | (x != x), 1, np.where(x == -worst, -1, worst / x))
    others = np.where((abs(y) >= least) & np.isfinite(y), y / x, Joined.forward(np, rest, ratio))
    return Joined.forward(np, others, dy)


class Prod(_AlongRows):
    @staticmethod
    def forward(xp: ModuleType, x: Array) -> Array:
        products = host.product(x) if xp is np else xp.prod(x, -1)
        return _ended(products, x, lambda found: xp.any(found, -1))

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array) -> Thunks:
        if _divisible(y):
            return (lambda: Divide.on(np.asarray(dy * y)[..., None], x),)
        with np.errstate(over="ignore", invalid="ignore"):
            x = x.astype(promote(x.dtype, FLOAT64), copy=False)
            before, after = (_delayed(xp, Cumprod.on(run)) for run in (x, x[..., ::-1]))
        return (lambda: Joined.on(Joined.on(before, after[..., ::-1]), dy[..., None]),)

    @classmethod
    def _oper_gpu(cls, x: Array) -> Array:
        return fusion.reduce("product", x, (x.ndim - 1,), x.dtype, shape=x.shape[:-1])

    def _backward_gpu(self, context: Grads, dy: Array, **kwargs: object) -> None:
        y, x = self._saved()
        each = functools.partial(fusion.defer, shape=x.shape, dtype=x.dtype)
        axes, kept = (x.ndim - 1,), (*y.shape, 1)
        y, dy = fusion.reshape(y, kept), fusion.reshape(dy, kept)
        ids = fusion.position_of_extreme(each(_blame, (x, y)), axes, 1)
        is_worst = assembly.spread(fusion.full(kept, 1, x.dtype), ids, axes, x.shape)
        rest = fusion.reduce("product", each(np.where, (is_worst, 1.0, x)), axes, x.dtype)
        worst = fusion.reduce("sum", each(np.where, (is_worst, x, 0.0)), axes, x.dtype)
        self._send(context, [each(_others, (dy, y, x, rest, worst, float(np.finfo(x.dtype).tiny)))])


def _share(part: Array, total: Array, if_infinite: Array) -> Array:
    is_infinite = np.isinf(total)
    return np.where(is_infinite, if_infinite, np.exp(np.where(is_infinite, 0, part - total)))


def _carried(earlier: Array, y: Array) -> Array:
    return _share(earlier, y, earlier == y)


def _received(dy: Array, x: Array, earlier: Array, y: Array) -> Array:
    return dy * _share(x, y, earlier != y)


class RunningLogSum(_AlongRows):
    """``np.logaddexp.accumulate``. Of equal infinite elements the first gets the gradient."""

    allows_complex = False

    @staticmethod
    def forward(xp: ModuleType, x: Array) -> Array:
        with np.errstate(invalid="ignore"):
            return in_parts(lambda rows: np.logaddexp.accumulate(rows, -1), x, whole=(-1,), cost=16)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array) -> Thunks:
        steps = y[..., :-1], y[..., 1:]
        dy = LinearScan.on(_each(_carried, *steps)[..., ::-1], dy[..., ::-1])[..., ::-1]
        later = _each(_received, dy[..., 1:], x[..., 1:], *steps)
        return (lambda: Concatenate.on(dy[..., :1], later, axis=x.ndim - 1),)

    @classmethod
    def _oper_gpu(cls, x: Array) -> Array:
        return _scanned("LOG_SUM", x)


def running_logsumexp(x: Array, axis: int) -> Array:
    """In 64 bits, since every step rounds, and the gradient depends on differences of results."""
    return axis_moved(_in_64_bits(RunningLogSum, axis_moved(x, axis, -1)), -1, axis)


def _in_64_bits(op: type[Op], x: Array) -> Node:
    """A partial product, say, may leave the range of 32 bits and come back."""
    wide = promote(x.dtype, FLOAT64)
    if x.dtype == wide or is_whole(x):  # A captured step widens integers itself.
        return op.apply(x)
    return op.apply(x.astype(wide)).astype(x.dtype)


def _of_rows(rows: Node) -> Node:
    is_narrow = rows.dtype.kind != "c" and rows.dtype != FLOAT64 and not is_whole(rows)
    if not (1 < rows.shape[-1] <= _FEW and is_narrow):
        stays_in_range = runtime.active and rows.dtype == FLOAT32  # As a device's product does.
        return Prod.apply(rows) if stays_in_range else _in_64_bits(Prod, rows)
    factors = axis_moved(rows if rows.shape[-1] == 2 else rows.astype(FLOAT64), -1, 0)
    return functools.reduce(np.multiply, factors).astype(rows.dtype)


@implements(np.prod)
def prod(
    a: Node,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike = True,
) -> Array:
    axes = axes_of("prod", a, axis)
    if a.size == 0:
        y = np.sum(a, axes, keepdims=keepdims) + 1
    else:
        rows = to_last_axis(a if where is True else np.where(where, a, 1), axes)
        y = _of_rows(rows).reshape(reduced_shape(a.shape, axes, keepdims))
    return y if initial is None else y * initial


@implements(np.cumsum)
def cumsum(a: Array, axis: int | None = None) -> Array:
    a, axis = on_one_axis("cumsum", a, axis)
    return Cumsum.apply(a, axis=axis)


@implements(np.cumprod)
def cumprod(a: Array, axis: int | None = None) -> Array:
    a, axis = on_one_axis("cumprod", a, axis)
    return axis_moved(_in_64_bits(Cumprod, to_last_axis(a, (axis,))), -1, axis) if a.size else a


def _enter_cumulative(function: Callable, running: Callable, identity: int) -> None:
    @implements(function)
    def cumulative(x: Array, *, axis: int | None = None, include_initial: bool = False) -> Array:
        if axis is None and x.ndim > 1:
            return NotImplemented
        x, axis = on_one_axis(function.__name__, x, axis)
        first = np.full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), identity)
        return running(np.concatenate([first, x], axis) if include_initial else x, axis)


_enter_cumulative(np.cumulative_sum, cumsum, 0)
_enter_cumulative(np.cumulative_prod, cumprod, 1)
