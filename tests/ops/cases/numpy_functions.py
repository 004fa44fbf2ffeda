"""NumPy's own functions. Each row runs once on Nodes and once, as the reference, on arrays.

Related functions share a row and a shape, because each distinct GPU kernel has to be compiled.
"""

import numpy as np

import renomlike as rm
from renomlike.ops.math.kinks import Rate

from . import Case, between, normal
from .basic import node, same

ONE, TWO, CUBE = [(2, 4)], [[(2, 4), (2, 4)]], [(2, 3, 4)]
positive, inside = between(0.5, 2), between(-0.9, 0.9)
MASK = np.array([[True, False, True, True], [False, False, True, False]])
HOLES = np.where(MASK, 1, np.nan)


def each(names, module=np):
    return lambda *inputs: tuple(getattr(module, name)(*inputs) for name in names.split())


def total(names):
    """The functions added up with distinct weights, which fuses them into few kernels."""
    return lambda *xs: sum(y / (i + 1) for i, y in enumerate(each(names)(*xs)))


def joined(function):
    """All that the function returns as one vector."""
    return lambda *inputs: np.concatenate([np.ravel(y) for y in function(*inputs)])


def row(name, function, shapes, **more):
    return same(name, joined(function), shapes, **more)


def distinct(rng, shape):
    """Values that stay apart, and off the whole numbers, in 16 bits too."""
    count = int(np.prod(shape))
    return (rng.permutation(count).reshape(shape) - count / 2 + 0.25) / 8


def dominant(rng, shape):
    return rng.uniform(-0.4, 0.4, shape) + 2 * np.eye(shape[-1])


def updated(how, index):
    def reference(x, values):
        y = x.copy()
        y.__setitem__(index, values) if how is rm.index_set else np.add.at(y, index, values)
        return y

    return reference


def updates(how):
    indices = [np.s_[1:, ::2], np.s_[[2, 0, 2], 1:], np.s_[[1, 1], :, [0, 0]], np.s_[..., MASK[0]]]
    shapes = [(4,), (3, 1, 4), (2, 2), ()]
    return Case(
        joined(lambda x, *vs: [how(x, i, v) for i, v in zip(indices, vs, strict=True)]),
        joined(lambda x, *vs: [updated(how, i)(x, v) for i, v in zip(indices, vs, strict=True)]),
        [[(3, 2, 4), *shapes]],
        how.__name__,
        errors=[
            (lambda: how(node(3), [0, 1], node(3)), ValueError, r"\(3,\).*\(2,\)"),
            (lambda: how(node(3), [3], 1), IndexError, "index 3"),
        ],
    )


def _through_views(x):
    z = np.exp(1j * x)
    pairs = z.view(z.real.dtype) ** 2
    return [pairs, pairs.view(z.dtype).imag]


ELEMENTWISE = [
    Case(rm.sqrt, np.sqrt, [(), (0, 3), (2, 4)], draw=positive),
    Case(rm.square, np.square, ONE),
    Case(rm.exp, np.exp, ONE),
    Case(rm.log, np.log, ONE, draw=positive),
    same("np.powers", total("sqrt square cbrt reciprocal exp exp2 expm1"), ONE, draw=positive),
    same("np.logarithms", total("log log2 log10 log1p"), ONE, draw=positive),
    same("np.circular", total("sin cos tan arcsin arccos arctan"), ONE, draw=inside),
    same("np.hyperbolic", total("sinh cosh tanh arcsinh arctanh"), ONE, draw=inside),
    same("np.arccosh", np.arccosh, ONE, draw=between(1.5, 3)),
    same("np.sinc", np.sinc, ONE, draw=between(-0.3, 0.3)),
    row("view", _through_views, [[(2, 4)]]),
    same("np.angles", total("deg2rad radians rad2deg degrees"), ONE),
    same("np.signs", total("absolute fabs negative positive conjugate real copy"), ONE),
    same("np.rounding", total("sign floor ceil trunc rint round around"), ONE, draw=distinct),
    same("np.round_digits", lambda x: x.round(1) + np.round(x, -1) + x, ONE, draw=distinct),
    same("np.arithmetic", total("add subtract multiply divide"), TWO, draw=positive),
    same("np.power", total("power float_power"), [[(2, 1), (4,)]], draw=positive),
    same(
        "np.power_number",
        lambda x: x**2 + x**3 + x**0.5 + x**-1 + x**1.5 + 2**x,
        ONE,
        draw=positive,
    ),
    same("np.choices", total("maximum minimum fmax fmin"), TWO),
    same("np.pairs", total("hypot arctan2 logaddexp logaddexp2 copysign heaviside"), TWO),
    same("np.remainders", total("remainder fmod floor_divide"), TWO, draw=[normal, positive]),
    row("np.two_results", lambda a, b: np.divmod(a, b) + np.modf(a), TWO, draw=[normal, positive]),
    same("np.ldexp", lambda x: np.ldexp(x, [1, -2, 0, 3]), ONE),
    same("np.clip", lambda x, a: np.clip(x, a, a + 1) + x.clip(max=0.2), [[(2, 4), (4,)]]),
    same("plain.clip", lambda low: np.linspace(-1, 1, 4).clip(low, 9), [[(2, 4)]]),
    same("np.where", lambda a, b: np.where(a > b, a, b * b), TWO),
    same("np.select", lambda a, b: np.select([MASK, MASK[::-1]], [a, b], 3), TWO),
    Case(Rate, lambda x: np.where(np.isfinite(x), x, 0), ONE),
    same("np.nan_to_num", lambda x: np.nan_to_num(x + np.where(MASK, 0, np.nan), nan=2), ONE),
    same("np.polyval", np.polyval, [[(3,), (2, 4)]]),
]

REDUCTIONS = [
    Case(
        lambda x: (rm.amax(x, 1), rm.amin(x, -1, True), rm.amax(x), rm.amin(x, (0, 2))),
        lambda x: (x.max(1), x.min(-1, keepdims=True), x.max(), x.min((0, 2))),
        CUBE,
        "amax",
        limits=True,
        draw=distinct,
        errors=[(lambda: rm.amax(node(0, 3), 0), ValueError, r"max.*\(0, 3\)")],
    ),
    row(
        "np.extremes",
        lambda x: [*each("max min amax amin ptp")(x, 1), x.max(0, initial=0.1)],
        [(0, 4), (2, 4)],
        draw=distinct,
    ),
    row("np.spread", lambda x: [x.var(), np.var(x, 0, ddof=1), x.std(1), np.mean(x, 0)], ONE),
    row("np.prod", lambda x: [x.prod(), np.prod(x, 1, keepdims=True)], [(2, 0), (2, 3)]),
    row(
        "np.masked_reductions",
        lambda x: [
            np.sum(x, 1, where=MASK, initial=2),
            np.mean(x, 1, where=MASK),
            *each("nansum nanmean nanmax nanmin")(x + (HOLES - 1), 1),
        ],
        ONE,
        draw=distinct,
    ),
    row(
        "np.average",
        lambda x, w: [np.average(x), *np.average(x, 1, w, returned=True)],
        [[(2, 4), (4,)]],
        draw=[normal, positive],
        errors=[(lambda: np.average(node(2, 4), 0, node(4)), ValueError, r"\(4,\).*\(2, 4\)")],
    ),
    row("np.cov", lambda a, b: [np.cov(a), np.cov(a, b, False, True), np.corrcoef(a, b)], TWO),
    row("np.cumsum", lambda x: [x.cumsum(), np.cumsum(x, 1)], [(2, 0, 4), (2, 3, 4)]),
    row(
        "np.cumprod",
        lambda x: [
            x.cumprod(1),
            np.cumulative_sum(x, axis=0, include_initial=True),
            np.cumulative_prod(x, axis=0),
        ],
        ONE,
    ),
    row(
        "np.differences",
        lambda a, b: [np.diff(a, 2), np.diff(a, 1, 0, 0, b), np.trapezoid(a, b), np.trapezoid(a)],
        TWO,
    ),
    row("np.sort", lambda x: [np.sort(x), np.sort(x, 1), np.sort(x, None)], CUBE, draw=distinct),
    row(
        "np.quantiles",
        lambda x: [
            np.median(x, 1),
            np.median(x),
            np.quantile(x, [0.1, 1], 2),
            np.percentile(x, 30),
        ],
        CUBE,
        draw=distinct,
    ),
    row(
        "np.ufunc_methods",
        lambda a, b: [np.add.reduce(a), np.multiply.accumulate(a), np.subtract.outer(a, b)],
        TWO,
    ),
]

MOVES = [
    row(
        "np.axes",
        lambda x: [
            *each("transpose matrix_transpose flip fliplr flipud rot90 ravel")(x),
            *each("atleast_1d atleast_2d atleast_3d")(x[0, 0]),
            np.linalg.matrix_transpose(x),
            np.moveaxis(x, 0, -1),
            np.rollaxis(x, 2),
            np.squeeze(np.expand_dims(x, (0, 2)), 0),
            np.reshape(np.astype(x, x.dtype), (4, 6)),
        ],
        CUBE,
    ),
    row(
        "np.split",
        lambda x: [
            *np.split(x, [1, 3], 2),
            *np.array_split(x, 2, 1),
            *np.hsplit(x, 3),
            *np.vsplit(x, 2),
            *np.dsplit(x, 2),
            *np.unstack(x),
        ],
        CUBE,
    ),
    row(
        "np.join",
        lambda a, b: [*each("vstack hstack dstack column_stack")([a, b, a]), np.append(a, b)],
        [[(4,), (4,)], *TWO],
    ),
    row(
        "np.grids",
        lambda a, b: [
            *np.meshgrid(a, b),
            *np.broadcast_arrays(a[:, None], b),
            np.linspace(a, 1, 3),
        ],
        [[(2,), (4,)]],
    ),
    row(
        "np.repeat",
        lambda x: [
            np.tile(x, (2, 1, 2)),
            x.repeat(2),
            np.repeat(x, [2, 0, 1, 3], 1),
            np.resize(x, (3, 5)),
            np.roll(x, 3),
            np.roll(x, (1, -1), (0, 1)),
        ],
        ONE,
    ),
    row(
        "np.pad",
        lambda x: [
            np.pad(x, ((1, 0), (2, 3))),
            np.pad(x, 1, constant_values=x[0, :2]),
            *(np.pad(x, (3, 1), mode) for mode in ("edge", "reflect", "symmetric", "wrap")),
        ],
        ONE,
    ),
    row(
        "np.diagonals",
        lambda x: [
            *each("diag diagflat diagonal trace tril triu")(x, -1),
            *each("diagonal trace", np.linalg)(x),
            np.diag(x[0], 2),
            np.diagonal(x, 3),
        ],
        ONE,
    ),
    row(
        "np.take",
        lambda x: [
            x.take([[7, -1], [0, 2]]),
            np.take(x, [5, -6], 1, mode="wrap"),
            np.take_along_axis(x, np.array([[3, 3, 0], [1, -2, 1]]), 1),
            np.take_along_axis(x, np.array([[1], [1], [0]]), 0),
            np.delete(x, [0, 2], 1),
            np.compress(MASK[0], x, 1),
            np.extract(MASK, x),
        ],
        ONE,
        errors=[
            (lambda: np.take(node(3), [3]), IndexError, "index 3.*size 3"),
            (lambda: np.take_along_axis(node(2, 3), np.array([0]), 1), ValueError, r"\(2, 3\)"),
        ],
    ),
    row(
        "index_arrays",
        lambda x: [x[[1, 0, 1]], x[:, [[2], [0]], [1, -1]], x[[0, 1], None, :, 2], x[:, 1][MASK]],
        CUBE,
        errors=[
            (lambda: node(3)[[3]], IndexError, "index 3"),
            (lambda: node(3)[-4], IndexError, "-4"),
            (lambda: node(3)[MASK[0]], IndexError, r"\(4,\).*\(3,\)"),
            (lambda: node(3)[np.array([1.0])], IndexError, "whole numbers"),
            (lambda: node(3, 3)[[0, 1], [0, 1, 2]], IndexError, "broadcast"),
        ],
    ),
    updates(rm.index_set),
    updates(rm.index_add),
]

PRODUCTS = [
    row(
        "np.einsum",
        lambda a, b, c: [
            np.einsum("bij,bjk->bki", a, b),
            np.einsum("...ij,...jk", a, b[:1]),
            np.einsum("bij,bjk,ii->k", a, b, c, optimize=True),
            np.einsum("ii", c),
            np.einsum(c, [0, 1], a, [..., 1, 2], [2, ..., 0]),
        ],
        [[(2, 3, 4), (2, 4, 2), (3, 3)]],
        errors=[(lambda: np.einsum("ij,jk", node(2, 3), node(2, 3)), ValueError, r"\(2, 3\).*'j'")],
    ),
    row(
        "np.products",
        lambda a, b: [
            *each("tensordot inner outer vdot vecdot kron")(a, b),
            *each("tensordot vecdot", np.linalg)(a, b),
            *each("dot matmul")(a, b.T),
            np.tensordot(a, b, (0, 0)),
            np.linalg.outer(a[0], b[1]),
            np.linalg.matmul(a, b.T),
            np.linalg.multi_dot([a, b.T, a]),
            np.linalg.multi_dot([a[0], b.T, a, b.T, a[:, 0]]),
        ],
        TWO,
        errors=[(lambda: np.tensordot(node(2, 3), node(2, 3), 1), ValueError, r"\(2, 3\)")],
    ),
    row("np.cross", lambda a, b: [np.cross(a, b), np.linalg.cross(a, b[::-1])], [[(2, 3), (2, 3)]]),
    row(
        "np.convolve",
        lambda a, b: [
            function(*pair, mode)
            for function in (np.convolve, np.correlate)
            for pair in ((a, b), (b, a))
            for mode in ("full", "same", "valid")
        ],
        [[(5,), (2,)]],
    ),
    row(
        "np.linalg.norm",
        lambda x: [
            *(np.linalg.norm(x, order, 1) for order in (None, 0, 1, 3, np.inf, -np.inf)),
            *(np.linalg.norm(x, order) for order in (None, "fro", 1, -np.inf)),
            *each("vector_norm matrix_norm", np.linalg)(x),
        ],
        ONE,
        draw=distinct,
    ),
    row(
        "np.linalg.solve",
        lambda a, b: [
            np.linalg.solve(a, b),
            np.linalg.solve(a, b[:, 0]),
            np.linalg.inv(a),
            *(np.linalg.matrix_power(a, n) for n in (-2, 0, 3)),
        ],
        [[(3, 3), (3, 2)], [(0, 3, 3), (3, 2)], [(2, 3, 3), (3, 2)]],
        draw=[dominant, normal],
        errors=[
            (lambda: np.linalg.inv(node(2, 2)), np.linalg.LinAlgError, "Singular"),
            (lambda: np.linalg.solve(node(3, 2, 2), node(2)), np.linalg.LinAlgError, "Singular"),
            (lambda: np.linalg.inv(node(2, 3)), np.linalg.LinAlgError, r"\(2, 3\)"),
        ],
    ),
    row(
        "np.linalg.det",
        lambda a: [np.linalg.det(a), *np.linalg.slogdet(-a)],
        [(3, 3), (2, 3, 3)],
        draw=dominant,
        errors=[(lambda: np.linalg.slogdet(node(2, 2))[1].grad(), np.linalg.LinAlgError, "Sing")],
    ),
    row(
        "np.linalg.cholesky",
        lambda a: [np.linalg.cholesky(a), np.linalg.cholesky(a, upper=True)],
        [(3, 3), (2, 3, 3)],
        draw=dominant,
        errors=[(lambda: np.linalg.cholesky(-node(2, 2)), np.linalg.LinAlgError, "definite")],
    ),
]
if hasattr(np, "matvec"):
    PRODUCTS.append(
        row("np.matvec", lambda a, v: each("matvec")(a, v) + (np.vecmat(v, a.T),), [[(2, 4), (4,)]])
    )

CASES = ELEMENTWISE + REDUCTIONS + MOVES + PRODUCTS
