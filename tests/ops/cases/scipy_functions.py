"""``renomlike.scipy`` and sparse data, with SciPy as the reference."""

import numpy as np
import scipy.integrate
import scipy.linalg
import scipy.signal
import scipy.sparse
import scipy.special
import scipy.stats

import renomlike as rm
import renomlike.scipy as ours

from . import Case, between, normal
from .basic import node
from .numpy_functions import distinct, dominant, joined, positive

IDS = np.array([3, 0, 3, 1, 3])
SPARSE = scipy.sparse.coo_array(([1.0, 2, -3, 0.5], ([0, 2, 2, 0], [1, 0, 3, 1])), (3, 4))


def beside_scipy(name, function, shapes, **more):
    """A row for ``function(package, *inputs)``."""
    op, ref = (joined(lambda *xs, p=package: function(p, *xs)) for package in (ours, scipy))
    return Case(op, ref, shapes, name, **more)


def special(package, a, b):
    sp = package.special
    return [
        *(sp.gammaln(a), sp.erf(b), sp.xlogy(a, b), sp.expit(a), np.i0(a), sp.polygamma(1, a + 1)),
        *(sp.logsumexp(a, 1, b), sp.softmax(a, 0), sp.log_softmax(a), sp.multigammaln(a + 1, 2)),
    ]


def densities(package, x, scale):
    stats = package.stats
    return [
        stats.norm.logcdf(x, 1, scale),
        stats.gamma(scale + 1).logpdf(x),
        stats.poisson.logpmf([0, 1, 4], scale),
    ]


def systems(package, a, b):
    la = package.linalg
    return [
        la.solve_triangular(a, b, "T", lower=True),
        la.solve_triangular(a, b[:, 0], unit_diagonal=True),
        la.cho_solve(la.cho_factor(a), b),
        la.solve(a, b, assume_a="sym"),
        la.solve_banded((1, 0), a[:2] / 4 + [[2], [0]], b),
        la.solve_sylvester(a, a[1:, 1:], b),
        *(la.expm(a - 2 * np.eye(3)), la.sqrtm(a)),
        la.solve_discrete_lyapunov(a / 16, a.T),
        la.eigh(a + np.diag([0, 4, 8]), eigvals_only=True),
        *(la.block_diag(a, [7, 8], b), la.toeplitz(b[:, 0]), la.toeplitz(a[0], b[1])),
        package.signal.lfilter(b[0], a[0], b, axis=0),
    ]


def convolutions(package, a, b):
    return [
        *(package.signal.convolve(a, b, mode, "direct") for mode in ("full", "same", "valid")),
        package.signal.correlate(b, a, "valid", "direct"),
        package.signal.correlate2d(a, b, "same", "symm"),
        package.signal.fftconvolve(a, b, "same"),
        package.signal.fftconvolve(b[:1], a, "valid", axes=-1),
    ]


def falling(package, start, pull):

    def slope(y, t, g):
        return [y[1], -g]

    return [package.integrate.odeint(slope, start, [0, 1], (pull,), rtol=1e-12, atol=1e-12)]


def by_segment(x):
    rows = [x[segment == IDS] for segment in (0, 1, 3)]
    shares = np.exp(x) / ((IDS[:, None] == IDS) @ np.exp(x))
    return [*(np.stack([f(part, 0) for part in rows]) for f in (np.sum, np.mean, np.max)), shares]


def segments(x):
    totals = rm.segment_sum, rm.segment_mean, rm.segment_max
    return [*(total(x, IDS, 5)[[0, 1, 3]] for total in totals), rm.segment_softmax(x, IDS, 4)]


CASES = [
    beside_scipy("scipy.special", special, [[(2, 3), (3,)]], draw=positive),
    beside_scipy(
        "scipy.special.others",
        lambda p, a, x: [p.special.jv(1.5, x), *p.special.airy(x), p.special.gammainc(a, x)],
        [[(2,), (2,)]],
        draw=positive,
        captures=False,
        errors=[
            (lambda: scipy.special.jv(node(), 1).grad(), TypeError, "jv has no gradient"),
            (lambda: scipy.special.gammaln(node() * 1j), TypeError, "needs real"),
        ],
    ),
    beside_scipy(
        "scipy.stats.quantiles",
        lambda p, q, a: [p.stats.skewnorm.ppf(q, a), p.stats.skewnorm.isf(0.25, a)],
        [[(2, 3), (3,)]],
        draw=between(0.2, 0.8),
        captures=False,
    ),
    beside_scipy("scipy.stats", densities, [[(2, 3), (3,)]], draw=between(0.8, 2)),
    beside_scipy(
        "scipy.linalg",
        systems,
        [[(3, 3), (3, 2)]],
        draw=[dominant, normal],
        captures=False,
        errors=[(lambda: ours.linalg.solve_banded((1, 1), node(2, 3), [1]), ValueError, "3 rows")],
    ),
    beside_scipy(
        "scipy.signal",
        convolutions,
        [[(3, 4), (2, 2)]],
        errors=[
            (lambda: ours.signal.convolve(node(2, 3), node(3, 2), "valid"), ValueError, "every")
        ],
    ),
    beside_scipy("scipy.integrate", falling, [[(2,), ()]], captures=False),
    Case(
        joined(segments),
        joined(by_segment),
        [(5,), (5, 2)],
        "segments",
        draw=distinct,
        errors=[
            (lambda: rm.segment_sum(node(2), [0, -1], 2), IndexError, "segment_sum: index -1"),
            (lambda: rm.segment_max(node(2, 3), [0, 1, 1]), ValueError, r"\(2, 3\).*\(3,\)"),
        ],
    ),
    Case(
        lambda x: (rm.sparse_matmul(SPARSE.tocsr(), x), rm.sparse_matmul(x[..., :3], SPARSE)),
        lambda x: (SPARSE.toarray() @ x, x[..., :3] @ SPARSE.toarray()),
        [(4,), (2, 4, 3)],
        "sparse_matmul",
        errors=[
            (lambda: rm.sparse_matmul(SPARSE, node(3)), ValueError, r"\(3, 4\) by \(3,\)"),
            (lambda: rm.sparse_matmul(node(3), node(3)), TypeError, "scipy.sparse"),
        ],
    ),
]
