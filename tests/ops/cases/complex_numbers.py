"""Complex numbers, the FFT and matrix decompositions, with NumPy as the reference.

A complex input is two real ones and a complex result its two parts, so the rows check gradients
from real to complex and back.
"""

import numpy as np
from numpy import fft, linalg

import renomlike as rm

from .basic import node, same
from .numpy_functions import distinct, dominant, each, joined, row

PAIR = [[(2, 3), (2, 3)]]
CUBES = [[(2, 1, 3)] * 2, [(2, 3, 4)] * 2]
HOLOMORPHIC = (
    "sqrt square exp log tanh reciprocal exp2 expm1 log2 log10 log1p sin cos tan arcsin arccos "
    "arctan sinh cosh arcsinh arccosh arctanh negative positive"
)


def parts(function):
    def both(*inputs):
        z = joined(function)(*inputs) + 0j
        return z.real, z.imag

    return both


def of_complex(name, function, shapes, **more):
    return same(name, parts(lambda a, b: function(a + 1j * b)), shapes, **more)


def outer(basis):
    """For each column, what does not depend on its sign or phase."""
    return basis[..., None, :] * basis[..., None, :, :].conj()


def spectra(a):
    (w, v), upper = linalg.eigh(a), linalg.eigh(a, "U")
    return [w, outer(v), outer(upper.eigenvectors), linalg.eigvalsh(a, "U"), linalg.cond(a, 1)]


def eigenpairs(a):
    """Sums over the pairs, which come in no fixed order."""
    w, v = linalg.eig(a)
    return [np.sum(np.exp(w)[..., None, None, :] * outer(v), -1), np.sin(linalg.eigvals(a)).sum(-1)]


def factors(a):
    (u, s, vh), (q, r) = linalg.svd(a, full_matrices=False), linalg.qr(a)
    whole = linalg.svd(a).U, linalg.qr(a, "complete").Q
    return [
        *(outer(u), s, outer(vh.mT), u @ vh, outer(q), outer(r.mT)),
        *(outer(basis)[..., s.shape[-1] :].sum(-1) for basis in whole),
        *(linalg.svdvals(a), linalg.pinv(a), linalg.pinv(a, 0.7), linalg.cond(a)),
        *(linalg.norm(a, order, (-1, -2)) for order in ("nuc", 2, -2)),
    ]


def systems(a):
    return [
        *each("det inv cholesky", linalg)(a),
        *linalg.slogdet(a),
        linalg.solve(a, a.real.T),
        linalg.tensorinv(a.reshape(2, 2, 4)),
        linalg.tensorsolve(a.reshape(2, 2, 4), a[0].reshape(2, 2)),
        *linalg.lstsq(a[:, :2], a[:, 2:] ** 2)[:2],
    ]


def transforms(names):
    def function(x):
        ones = [getattr(fft, name) for name in names.split()]
        manys = [name for name in names.split() if "h" not in name]
        return [
            *(y for one in ones for y in (one(x), one(x, 3, 0, "ortho"), one(x, 6, 0, "forward"))),
            *(getattr(fft, f"{name}2")(x) for name in manys),
            *(getattr(fft, f"{name}n")(x, (2, 5), (1, 0)) for name in manys),
        ]

    return function


def small(rng, shape):
    return rng.uniform(-0.3, 0.3, shape)


SOLVER = {"captures": False}
CASES = [
    of_complex("complex_functions", each(HOLOMORPHIC), PAIR),
    of_complex(
        "complex_parts", each("real imag conj abs angle sign real_if_close"), PAIR, **SOLVER
    ),
    of_complex("complex_sums", each("sum mean prod cumsum var std cov trace"), PAIR),
    same(
        "complex_arithmetic",
        parts(
            lambda a, b: [
                ((z := a + 1j * b) - b[0]) * z / (2j - a),
                a**z + z**2.5,
                np.where(a > 0, z, b).astype(z.dtype),
                np.concatenate([z[[1, 1, 0]].T, a.T], 1),
                z @ a.T @ z,
                np.einsum("ij,kj->ik", z, z) + np.vdot(z, z * b) + linalg.norm(z),
            ]
        ),
        PAIR,
        captures=False,
        errors=[
            (lambda: np.floor(node(2) * 1j), TypeError, "needs real numbers"),
            (lambda: rm.relu(node(2) * 1j), TypeError, "relu: needs real numbers"),
            (lambda: (node(2) * 1j).astype(float), TypeError, "imaginary part"),
        ],
    ),
    of_complex("complex_products", lambda z: [z @ z.mT, z @ z[0].T, z[0, 0] @ z.mT], CUBES),
    of_complex(
        "complex_order",
        lambda z: [np.sort(z, 0), np.max(z, 1), np.min(z), np.maximum(z, z[::-1].conj())],
        PAIR,
        draw=distinct,
        captures=False,
    ),
    of_complex("np.fft", transforms("fft ifft irfft hfft"), [[(4, 3), (4, 3)]]),
    same(
        "np.fft.real",
        parts(lambda x: [*transforms("rfft ihfft")(x), fft.fftshift(x), fft.ifftshift(x, 1)]),
        [(4, 3)],
        errors=[
            (lambda: fft.fft(node(3), 0), ValueError, "0 points"),
            (lambda: fft.fft(node(3), norm="unit"), ValueError, "'unit'"),
            (lambda: fft.fftn(node(3, 3), (2,), (0, 1)), ValueError, "one length for each"),
        ],
    ),
    same(
        "np.fft.many_axes",
        parts(
            lambda x: [
                fft.irfftn(1j * fft.rfftn(x) + fft.ifftn(x)[..., :2], (2, 1, 3, 3), (0, 1, 2, 3)),
                fft.irfftn(fft.rfftn(x, axes=(3, 0, 3, 2)) * x[0, 0, 1], (2, 1), (0, 3)),
                fft.rfftn(x, axes=(2, 1)),
            ]
        ),
        [(2, 1, 3, 2)],
    ),
    row("np.linalg.eigh", spectra, [(2, 3, 3)], **SOLVER),
    same("np.linalg.eig", parts(eigenpairs), [(2, 3, 3)], **SOLVER),
    row("np.linalg.svd", factors, [(2, 4, 2), (2, 3)], **SOLVER),
    row("np.linalg.lstsq", systems, [(4, 4)], draw=dominant, **SOLVER),
    of_complex("complex_spectra", lambda z: spectra(z) + eigenpairs(z), [[(3, 3)] * 2], **SOLVER),
    of_complex("complex_svd", factors, [[(3, 2)] * 2], **SOLVER),
    of_complex("complex_systems", systems, [[(4, 4)] * 2], draw=[dominant, small], **SOLVER),
]
