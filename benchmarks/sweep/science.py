"""The cases from the rest of NumPy, and from SciPy. PyTorch has few of them in 16 bits."""

import functools
import math

import numpy as np
import scipy.special
import torch
from torch.nn import functional

import renomlike as rm
from renomlike.scipy import linalg, special

from . import cases
from .cases import family

Case = functools.partial(cases.Case, only_float32=True)


def _eye(n):
    return np.eye(n, dtype=np.float32)


def _stacks(draw):
    """Many tiny matrices, some middling ones, and one large one."""
    for n in draw.between(2, 6), draw.between(8, 40), draw.between(70, 200):
        yield draw.rest(n, n, 16), n, n
    yield (draw.between(*[round(draw.elements**0.5 / k) for k in (8, 2)]),) * 2


def _positive(a, eye):
    return a @ a.mT / a.shape[-1] + eye


@family
def solvers(draw):
    for shape in _stacks(draw):
        given = [shape, _eye(shape[-1])]
        yield Case(
            "solve",
            [(*shape[:-1], 3), *given],
            lambda xp, b, *a: xp.linalg.solve(_positive(*a), b),
        )
        yield Case("inv", given, lambda xp, *a: xp.linalg.inv(_positive(*a)))
        yield Case("slogdet", given, lambda xp, *a: xp.linalg.slogdet(_positive(*a))[1])
        yield Case("cholesky", given, lambda xp, *a: xp.linalg.cholesky(_positive(*a)))


@family
def decompositions(draw):
    tiny, small, _, (n, _) = _stacks(draw)
    tiny = min(tiny[0], 20_000), *tiny[1:]  # PyTorch's eigvalsh fails on many more.
    for shape in tiny, small, (n // 4, n // 4):
        yield Case("eigvalsh", [shape], lambda xp, a: xp.linalg.eigvalsh(a + a.mT))
        yield Case("svdvals", [shape], lambda xp, a: xp.linalg.svdvals(a))
        tall = *(k // 16 + 1 for k in shape[:-2]), 2 * shape[-1], shape[-1]
        yield Case("qr", [tall], lambda xp, a: xp.linalg.qr(a)[0] ** 2)
    few = small[0] // 16 + 1, *small[1:]
    yield Case("expm", [few], lambda a: linalg.expm(a / 4), lambda a: torch.matrix_exp(a / 4))
    yield Case("det", [tiny], lambda xp, a: xp.linalg.det(a))


@family
def spectra(draw):
    shape, side = draw.matrix(), draw.between(30, 500)
    yield Case("rfft", [shape], lambda xp, x: abs(xp.fft.rfft(x)))
    yield Case("fft(0)", [shape], lambda xp, x: xp.fft.fft(x, None, 0).imag)
    images = draw.rest(side, side), side, side
    yield Case("filter", [images], lambda xp, x: xp.fft.irfft2(xp.fft.rfft2(x) ** 2))
    yield Case("complex sqrt", [shape] * 2, lambda xp, x, y: xp.sqrt(x + 1j * y).real)
    yield Case("complex sin", [shape] * 2, lambda xp, x, y: abs(xp.sin(x + 1j * y)))
    yield Case("complex power", [shape] * 2, lambda xp, x, y: ((x + 1j * y) ** 1.3).imag)
    yield Case(
        "convolve",
        [(draw.elements // 8,), (draw.between(5, 300),)],
        lambda a, v: np.convolve(a, v, "valid"),
        lambda a, v: functional.conv1d(a[None], v.flip(0)[None, None])[0],
    )


@family
def special_functions(draw):
    for name in "gammaln", "digamma", "erf", "erfcx", "log_ndtr", "i0e", "expit":
        sides = (getattr(library, name) for library in (scipy.special, torch.special))
        yield Case(name, [draw.matrix()], *(lambda x, f=f: f(x * x + 0.5) for f in sides))
    sides = (lambda x, y, f=f: f(x, y * y + 1) for f in (scipy.special.xlogy, torch.xlogy))
    yield Case("xlogy", [draw.matrix()] * 2, *sides)
    yield Case(
        "logsumexp",
        [draw.matrix()],
        *(lambda x, f=f: f(x, 1) for f in (special.logsumexp, torch.logsumexp)),
    )
    yield Case("arctan2", [draw.matrix()] * 2, lambda xp, x, y: xp.arctan2(x, y))
    yield Case("sinc", [draw.matrix()], lambda xp, x: xp.sinc(x))
    yield Case("remainder", [draw.matrix()], lambda xp, x: (x + 0.5) % 1.0)


@family
def orders(draw):
    for shape in draw.matrices():
        axis = draw.one_of(0, 1)
        yield Case(
            f"sort({axis})",
            [shape],
            lambda x, axis=axis: np.sort(x, axis),
            lambda x, axis=axis: x.sort(dim=axis, stable=True)[0],
        )
        k = min(draw.between(2, 50), shape[1])
        yield Case(
            f"top {k}", [shape], *(lambda x, f=f, k=k: f(x, k)[0] for f in (rm.top_k, torch.topk))
        )
    rows, n = draw.matrix()
    yield Case("median", [(rows, n | 1)], lambda x: np.median(x, 1), lambda x: x.median(1)[0])
    yield Case("quantile", [(rows // 2, n)], lambda xp, x: xp.quantile(x, 0.9, 1))


@family
def scans(draw):
    for shape in draw.matrices():
        axis = draw.one_of(0, 1)
        yield Case(f"cumprod({axis})", [shape], lambda xp, x, a=axis: xp.cumprod(1 + x / 999, a))
    shape = draw.matrix()
    yield Case("prod", [shape], lambda xp, x: xp.prod(1 + x / 999, 1))
    yield Case(
        "running max", [shape], lambda x: np.maximum.accumulate(x, 1), lambda x: x.cummax(1)[0]
    )
    yield Case(
        "running logaddexp",
        [shape],
        lambda x: np.logaddexp.accumulate(x, 1),
        lambda x: x.logcumsumexp(1),
    )
    yield Case("diff", [shape], lambda xp, x: xp.diff(x))
    yield Case("gradient", [shape], lambda x: sum(np.gradient(x)), lambda x: sum(torch.gradient(x)))
    yield Case("trapezoid", [shape], lambda xp, x: xp.trapezoid(x))
    yield Case("nanmean", [shape], lambda xp, x: xp.nanmean(x, 0))
    yield Case("cov", [shape[::-1]], lambda xp, x: xp.cov(x))


@family
def builders(draw):
    rows, columns = shape = draw.matrix()
    side = math.isqrt(draw.elements)
    yield Case("tril", [(side, side)], lambda xp, x: xp.tril(x))
    yield Case("diag", [(side, side), (side,)], lambda xp, x, v: x + xp.diag(v))
    yield Case("trace", [(side, side)], lambda xp, x: xp.trace(x))
    yield Case("kron", [(side // 16, side // 16), (16, 16)], lambda xp, a, b: xp.kron(a, b))
    yield Case("tile", [(rows // 4, columns)], lambda xp, x: xp.tile(x, (2, 2)))
    yield Case(
        "repeat",
        [(rows, columns // 3)],
        lambda x: x.repeat(3, 1),
        lambda x: x.repeat_interleave(3, 1),
    )
    yield Case("cross", [(draw.rest(3), 3)] * 2, lambda xp, a, b: xp.linalg.cross(a, b))
    for ours, theirs in ("reflect", "reflect"), ("edge", "replicate"), ("wrap", "circular"):
        yield Case(
            f"pad {ours}",
            [shape],
            lambda x, mode=ours: np.pad(x, 2, mode),
            lambda x, mode=theirs: functional.pad(x[None], [2] * 4, mode)[0],
        )
    yield Case(
        "windows",
        [(rows // 4, columns)],
        lambda x: np.lib.stride_tricks.sliding_window_view(x, 7, 1).max(-1),
        lambda x: x.unfold(1, 7, 1).amax(-1),
    )
    bins = draw.between(20, 2000)
    yield Case(
        "bincount",
        [(draw.elements // 4,), draw.ids(bins, draw.elements // 4)],
        lambda x, ids: np.bincount(ids, x, bins),
        lambda x, ids: x.new_zeros(bins).index_add(0, ids, x),
    )
    yield Case("x[x > 0]", [shape], lambda xp, x: x[x > 0])
    pairs = [draw.ids(n, draw.elements // 4) for n in shape]
    yield Case("x[i, j]", [shape, *pairs], lambda xp, x, i, j: x[i, j])
    yield Case(
        "index_set",
        [shape, (rows // 2, columns), draw.rng.permutation(rows)[: rows // 2]],
        lambda x, values, ids: rm.index_set(x, ids, values),
        lambda x, values, ids: x.index_put((ids,), values),
    )
