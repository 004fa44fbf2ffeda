"""The functions of NumPy that are wholly composed from other ops, in their many argument forms."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .basic import node, same
from .complex_numbers import parts
from .numpy_functions import HOLES, ONE, TWO, distinct, each, inside, positive, row

KNOTS = np.array([-2, -0.53, 0.47, 1.1])
ON_HOST = {"draw": distinct, "captures": False}
MODES = "linear_ramp maximum minimum mean median".split()


def holed(x):
    return x + (HOLES - 1)


def sets(x):
    twice = x[[0, 1, 0]]
    return [
        *(np.unique(twice), np.unique(twice, axis=0), np.sort(np.unique_values(twice))),
        *(np.sort(found.values) for found in each("unique_all unique_counts unique_inverse")(x)),
        *each("union1d intersect1d setdiff1d setxor1d")(x, x[0, :2]),
    ]


def zeros_and_back(x):
    roots = np.roots(np.append(3, x[:3] / 4))
    return [np.exp(roots).sum(), np.poly(x), np.sort_complex(x + 1j * x[::-1])]


CASES = [
    row(
        "np.nan_functions",
        lambda x: [
            *each("nanprod nancumsum nancumprod nanvar")(holed(x), 1),
            np.nanstd(holed(x), ddof=1, keepdims=True),
        ],
        ONE,
        draw=distinct,
    ),
    row(
        "np.order_statistics",
        lambda x: [
            np.nanmedian(holed(x), 1),
            np.nanquantile(holed(x), [0.2, 0.9], 1, keepdims=True),
            np.nanpercentile(holed(x), 30, method="hazen"),
            np.quantile(x, 0.4 + x[0, 0] / 16, 1),
            np.partition(x, 2)[:, 2],
            np.trim_zeros(np.pad(x[0], 2), "f"),
            np.max(x, 1, where=[True, False, True, True], initial=0.1),
            np.nanmin(holed(x), 0, initial=0.1),
            np.frexp(x * 1.1)[0] + np.fix(x),
        ],
        ONE,
        **ON_HOST,
    ),
    row("np.sets", sets, ONE, **ON_HOST),
    row(
        "np.folds",
        lambda x: [
            np.logaddexp.reduce(x, None),
            np.subtract.reduce(x, 1, keepdims=True, initial=2),
            np.maximum.accumulate(x, 1),
            np.subtract.accumulate(x),
            np.logaddexp.accumulate(np.tile(x, 3), 1),
            np.add.reduceat(x, [0, 3, 1], 1),
        ],
        ONE,
        draw=distinct,
    ),
    row(
        "np.weighted_cov",
        lambda x, w: [np.cov(x, fweights=[1, 2, 3, 1], aweights=w)],
        [[(2, 4), (4,)]],
        draw=positive,
    ),
    row(
        "np.spaces",
        lambda a, b: [
            *np.linspace(a, b, 3, False, True, axis=1),
            np.logspace(0, a[0] / 2, 3, base=b[0]),
            np.geomspace(a, b, 3, axis=-1),
        ],
        TWO,
        draw=positive,
    ),
    row(
        "np.gradient",
        lambda f, steps: [
            *np.gradient(f, steps[0, 0]),
            np.gradient(f, np.cumsum(steps[0]), axis=1, edge_order=2),
            np.ediff1d(f, steps[0], 1),
            np.unwrap(f * 3, period=2),
        ],
        TWO,
        draw=[distinct, positive],
        errors=[(lambda: np.gradient(node(3), [1, 2]), ValueError, r"3 elements.*\(2,\)")],
    ),
    row(
        "np.interp",
        lambda x, f: [
            np.interp(x * 3, KNOTS + f[0] / 64, f[1], right=7),
            np.interp(x, KNOTS, f[0], period=1.7),
        ],
        TWO,
        draw=[distinct, inside],
        captures=False,
        errors=[(lambda: np.interp(node(), [0, 1], [1]), ValueError, r"\(2,\).*\(1,\)")],
    ),
    row(
        "np.polynomials",
        lambda p, q: [
            *each("polyadd polysub polymul")(p, q),
            *np.polydiv(p, q),
            *(np.polyder(p, 2), np.polyint(p, 2, [1, 2]), np.vander(q, 3)),
        ],
        [[(4,), (2,)]],
        draw=positive,
        grows=False,
    ),
    row(
        "np.polyfit",
        lambda x, y: np.polyfit(KNOTS + x[0] / 8, y.T, 1, w=x[1] + 2, cov=True),
        TWO,
        draw=inside,
        captures=False,
    ),
    same("np.roots", parts(zeros_and_back), [(4,)], grows=False, **ON_HOST),
    same(
        "np.emath",
        parts(
            lambda x: [
                *each("sqrt log log2 log10 arcsin arccos arctanh", np.emath)(x * 3),
                *(np.emath.power(x, 0.3), np.emath.logn(2, x)),
            ]
        ),
        ONE,
        **ON_HOST,
    ),
    row(
        "np.pad_modes",
        lambda x: [
            *(np.pad(x, ((1, 0), (2, 1)), mode) for mode in MODES),
            np.pad(x, 1, "mean", stat_length=(1, 2)),
            np.pad(x, (1, 2), "linear_ramp", end_values=(3, 4)),
            *(np.pad(x, (1, 4), mode, reflect_type="odd") for mode in ("reflect", "symmetric")),
        ],
        ONE,
    ),
    row(
        "np.assembling",
        lambda x: [
            np.insert(x, [1, 3], x[:, :1], 1),
            np.choose([0, 2, 1, 0], [x[0], 1, x]),
            sliding_window_view(x, (2, 2)),
            sliding_window_view(np.tile(x, 3), 10, 1)[:, ::2],
            np.block([[x, x[:, :1]], [x[0], 2]]),
            np.full_like(x, x[0, 0]),
            np.c_[x[0], x.T, np.ones(4, x.dtype)],
            np.r_[x[0, 0], 2, x[1]],
            np.dot(x, [x[0, 0], 1, 2, x[1, 1]]),
            np.bincount([0, 3, 3, 1], x[0], 5),
            np.apply_along_axis(lambda v: np.outer(v, v), 0, x),
            np.apply_over_axes(np.sum, x, [0, -1]),
        ],
        ONE,
    ),
    row(
        "np.histogram",
        lambda x: [
            np.histogram(np.arange(x.size).reshape(x.shape), [1, 2, 4, 7], weights=x)[0],
            np.histogram2d([0, 1, 3, 3], [5, 0, 1, 5], (3, 2), None, True, abs(x[0]) + 1)[0],
            np.histogramdd(np.eye(4, 3), 2, weights=x[1])[0],
        ],
        ONE,
    ),
    row(
        "np.piecewise",
        lambda x: [np.piecewise(x, [x < -0.2, x > 0.2], [np.sin, 2, np.square])],
        ONE,
        **ON_HOST,
    ),
]
