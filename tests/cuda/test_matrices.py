"""Solvers and decompositions, at the sizes where they take different ways, against NumPy."""

import numpy as np
import pytest
import scipy.linalg

import renomlike as rm
from renomlike.cuda import cusolver
from renomlike.cuda.kernels import matrices
from renomlike.scipy.linalg import expm, solve_triangular
from renomlike.scipy.stats import multivariate_normal

from ..helpers import assert_close

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]


def on_the_cpu(function, *arguments):
    with rm.cuda.disable_cuda():
        return function(*arguments)


@pytest.mark.parametrize(
    "count, n", [(300, 3), (40, 7), (5, 19), (2, 64), (1, 65), (3, 70), (2, 200)]
)
def test_stacks(count, n, float64):
    a, b = np.random.randn(count, n, n), np.random.randn(count, n, 5)
    assert_close(np.linalg.solve(rm.Node(a), b), np.linalg.solve(a, b), 1e-9)
    for found, expected in zip(np.linalg.slogdet(rm.Node(a)), np.linalg.slogdet(a), strict=True):
        assert_close(found, expected, 1e-11)
    positive = a @ a.mT + np.eye(n)
    lower = np.linalg.cholesky(positive)
    assert_close(np.linalg.cholesky(rm.Node(np.tril(positive))), lower, 1e-11)
    both = rm.Node(lower + np.triu(lower.mT, 1))
    assert_close(solve_triangular(both, b, lower=True), np.linalg.solve(lower, b), 1e-11)
    assert_close(solve_triangular(both, b), np.linalg.solve(lower.mT, b), 1e-11)


@pytest.mark.parametrize("n", [3, 90])
def test_a_captured_likelihood_and_its_bad_matrix(n, float64):
    def loss(a):
        lower = np.linalg.cholesky(a)
        whitened = solve_triangular(lower, np.ones(n), lower=True)
        return (whitened**2).sum() + np.linalg.slogdet(a)[1] + np.linalg.inv(a).sum()

    step = rm.capture(rm.grad(loss))
    for _ in range(3):
        a = np.cov(np.random.randn(n, 7 * n))
        expected = on_the_cpu(rm.grad(loss), a)
        assert_close(step(a), expected, 1e-10)
    with pytest.raises(np.linalg.LinAlgError, match="positive definite"):
        rm.to_value(step(-a))
    assert_close(step(a), expected, 1e-10)


@pytest.mark.parametrize("shape", [(5, 5), (4, 5, 5), (70, 70), (3, 70, 70)])
@pytest.mark.parametrize("imaginary", [0, 1j])
def test_a_matrix_is_factored_once_for_all_its_uses(shape, imaginary, float64, monkeypatch):
    def loss(a, b):
        there, back = np.linalg.solve(a, b), np.linalg.solve(a.mT, b)
        return abs(there * back).sum() + np.linalg.slogdet(a)[1].sum() + np.linalg.inv(a).real.sum()

    for module in cusolver, matrices:
        monkeypatch.setattr(module, "factor", lambda a, f=module.factor: calls.append(a) or f(a))
    a, b, calls = np.random.randn(*shape), np.random.randn(shape[-1], 2), []
    a = a + imaginary * np.random.randn(*shape) + 9 * np.eye(shape[-1])
    gradient = rm.grad(lambda a: loss(2 * a, b))
    assert_close(gradient(a), on_the_cpu(gradient, a), 1e-9)
    assert len(calls) == 1


@pytest.mark.parametrize("n", [5, 70])
def test_a_cholesky_factor_is_not_factored_again(n, float64, monkeypatch):
    def loss(a):
        lower = np.linalg.cholesky(a)
        return (np.linalg.solve(lower.T, np.linalg.solve(lower, np.ones(n))) ** 2).sum()

    for module in cusolver, matrices:
        monkeypatch.delattr(module, "factor")
    a = np.cov(np.random.randn(n, 7 * n))
    assert_close(rm.grad(loss)(a), on_the_cpu(rm.grad(loss), a), 1e-9)


@pytest.mark.parametrize("shape", [(9, 5), (90, 70)])
def test_the_triangle_of_qr_is_not_factored_again(shape, float64, monkeypatch):
    def loss(a):
        q, r = np.linalg.qr(a)
        return (np.linalg.solve(r, q.T @ np.ones(len(a))) ** 2).sum()

    for module in cusolver, matrices:
        monkeypatch.delattr(module, "factor")
    a = np.random.randn(*shape)
    assert_close(rm.grad(loss)(a), on_the_cpu(rm.grad(loss), a), 1e-9)


@pytest.mark.parametrize("n", [5, 70])
def test_a_weight_that_has_changed_is_factored_again(n, float64):
    w, b = rm.Variable(np.random.randn(n, n) + 9 * np.eye(n)), np.ones(n)
    kept = [np.linalg.solve(w, b)]
    for change in (lambda: w.copy_from(w.T * 2), lambda: kept[-1].sum().grad().update(rm.Sgd(1))):
        change()
        kept.append(np.linalg.solve(w, b))
        assert_close(kept[-1], np.linalg.solve(w.as_ndarray(), b), 1e-9)


@pytest.mark.parametrize("shape", [(70, 70), (3, 70, 70)])
def test_a_large_singular_matrix(shape):
    a = rm.Node(np.ones(shape)) * 1
    sign, logarithm = np.linalg.slogdet(a)
    assert (sign == 0).all() and (logarithm == -np.inf).all()
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        np.linalg.inv(a)
    with pytest.raises(np.linalg.LinAlgError, match="positive definite"):
        np.linalg.cholesky(a)


def widened(x):
    return rm.to_value(x) * np.float64(1)


SHAPES = (1, 1), (3, 3), (7, 2), (4, 9), (32, 32), (64, 20)


def hard_matrices(m, n, imaginary):
    """Random ones of all sizes and ranks, and ones whose values repeat."""
    a = np.random.randn(9, m, n) + imaginary * np.random.randn(9, m, n)
    low = a[0, :, :1] @ a[0, :1]
    graded = a[1] * np.logspace(0, -20, n)
    special = np.zeros((m, n)), np.ones((m, n)), np.eye(m, n), -np.eye(m, n, 1), low, graded
    return np.stack([*a, *special, a[0] * 1e-30, a[0] * 1e30])


def assert_orthonormal(columns, tolerance):
    assert abs(columns.mT.conj() @ columns - np.eye(columns.shape[-1])).max() < tolerance


@pytest.mark.parametrize("precision, tolerance", [(np.float32, 1e-6), (np.float64, 1e-13)])
@pytest.mark.parametrize("imaginary", [0, 1j])
@pytest.mark.parametrize("n", [1, 2, 3, 16, 33, 53, 64, 65, 260, 513])
def test_eigh(n, imaginary, precision, tolerance):
    rm.config.set(precision=precision)
    tolerance *= 10 if n > (53 if imaginary else 64) else 1  # cuSOLVER keeps the type that it gets.
    given = rm.Node(hard_matrices(n, n, imaginary))
    below = np.tril(widened(given), -1)
    a = below + below.mT.conj() + np.eye(n) * widened(given).real
    scale = abs(np.linalg.eigvalsh(a)).max(-1)[:, None] + 1e-300
    for x, triangle in (given, "L"), (given.mT.conj(), "U"):
        w, v = map(widened, np.linalg.eigh(x, triangle))
        assert_close(w / scale, np.linalg.eigvalsh(a) / scale, tolerance)
        assert_close(a @ v / scale[:, None], v * (w / scale)[:, None], tolerance)
        assert_orthonormal(v, tolerance)


@pytest.mark.parametrize("precision, tolerance", [(np.float32, 1e-6), (np.float64, 1e-13)])
@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("m, n", [*SHAPES, (60, 60), (150, 120), (20, 100)])
@pytest.mark.parametrize("imaginary", [0, 1j])
def test_svd(m, n, imaginary, full, precision, tolerance):
    rm.config.set(precision=precision)
    a, k = widened(rm.Node(hard_matrices(m, n, imaginary))), min(m, n)
    u, s, vh = map(widened, np.linalg.svd(rm.Node(a), full))
    expected = np.linalg.svd(a, full)
    assert [x.shape for x in (u, s, vh)] == [x.shape for x in expected]
    scale = expected.S[:, :1] + 1e-300
    assert_close(s / scale, expected.S / scale, tolerance)
    assert_close(u[..., :k] * (s / scale)[:, None] @ vh[:, :k], a / scale[:, None], tolerance)
    assert_orthonormal(u, tolerance)
    assert_orthonormal(vh.mT, tolerance)


@pytest.mark.parametrize("mode", ["reduced", "complete"])
@pytest.mark.parametrize("m, n", [*SHAPES, (64, 64), (110, 70), (120, 3), (150, 120)])
@pytest.mark.parametrize("imaginary", [0, 1j])
def test_qr(m, n, mode, imaginary, float64):
    a = hard_matrices(m, n, imaginary)
    q, r = (part.as_ndarray() for part in np.linalg.qr(rm.Node(a), mode))
    for found, expected in zip((q, r), np.linalg.qr(a[:9], mode), strict=True):
        assert_close(found[:9], expected, 1e-11)  # At full rank, the signs settle them.
    scale = abs(a).max((1, 2), keepdims=True) + 1e-300
    assert_close(q @ r / scale, a / scale, 1e-13)
    assert_orthonormal(q, 1e-13)


def test_a_stack_whose_scratch_memory_is_over_the_limit(float64):
    a = np.random.randn(7, 70, 70)
    rm.config.set(workspace_limit=3000)
    assert_close(np.linalg.eigvalsh(rm.Node(a)), np.linalg.eigvalsh(a), 1e-12)


def test_the_pseudo_inverse_finds_the_rank_in_32_bits():
    a = np.random.randint(-3, 4, (90, 70)).astype(np.float32)
    a[:, 3] = 0
    assert_close(np.linalg.pinv(rm.Node(a)), np.linalg.pinv(a, 1e-10), 1e-5)


@pytest.mark.parametrize("imaginary", [0, 1j])
def test_the_exponentials_of_a_stack(imaginary, float64):
    a = (np.random.randn(40, 4, 4) + imaginary) * np.logspace(-9, 1.5, 40)[:, None, None]
    expected = scipy.linalg.expm(a)
    scale = abs(expected).max((1, 2), keepdims=True)
    assert_close(expm(rm.Node(a)).as_ndarray() / scale, expected / scale, 1e-12)


@pytest.mark.parametrize("imaginary", [0, 1j])
def test_exponentials_can_be_captured(imaginary, float64):
    def loss(a):
        return abs(expm(a - a.mT + imaginary * (a + a.mT)) - 2).sum()

    step = rm.capture(rm.grad(loss))
    for scale in 1e-3, 1, 30, 300:
        a = scale * np.random.randn(5, 4, 4)
        assert_close(step(a), on_the_cpu(rm.grad(loss), a), 1e-8)
    assert step._captured.misses == 0 and np.isnan(rm.to_value(step(a * 1e6))).all()


@pytest.mark.parametrize("n", [3, 70])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_matrix_that_is_not_finite_spoils_no_other(bad, n):
    a = np.stack([np.eye(n)] * 2)
    a[1, 1, 1] = bad
    for values in np.linalg.eigvalsh(rm.Node(a)), np.linalg.svdvals(rm.Node(a)):
        np.testing.assert_array_equal(values.as_ndarray(), [[1] * n, [np.nan] * n])


def test_small_decompositions_can_be_captured(float64):
    def loss(a):
        u, _, vh = np.linalg.svd(a)
        w, v = np.linalg.eigh(a @ a.mT)
        u = u + np.linalg.pinv(a[:, :2]) @ u[:, :2]
        return ((np.linalg.qr(a).Q + u @ vh + (v * np.log(w)[:, None]) @ v.mT) * np.arange(3)).sum()

    step = rm.capture(rm.grad(loss))
    for a in np.random.randn(3, 5, 3, 3):
        assert_close(step(a), on_the_cpu(rm.grad(loss), a), 1e-8)
    assert step._captured.misses == 0


@pytest.mark.parametrize("shape", [(90, 70), (20, 90, 70)])
@pytest.mark.parametrize("imaginary", [0, 1j])
def test_large_decompositions_can_be_captured(shape, imaginary):
    def loss(a):
        a = a + imaginary * a[..., ::-1, :] ** 2
        spectrum = np.log(np.linalg.eigvalsh(a.mT.conj() @ a + 9 * np.eye(70)))
        return spectrum.sum() + np.linalg.svdvals(a).sum() + abs(np.linalg.qr(a).Q[0] ** 2).sum()

    rm.config.set(tf32=False)
    step = rm.capture(rm.grad(loss))
    for a in np.random.randn(4, *shape):
        assert_close(step(a.astype(np.float32)), on_the_cpu(rm.grad(loss), a), 1e-4)
    assert step._captured.misses == 0


def test_a_large_gaussian_likelihood_can_be_captured(float64):
    y = np.random.randn(80)
    step = rm.capture(rm.grad(lambda cov: multivariate_normal.logpdf(y, np.zeros(80), cov)))
    for _ in range(3):
        cov = np.cov(np.random.randn(80, 500))
        assert_close(step(cov), on_the_cpu(step, cov), 1e-9)
