"""Our kernels for small matrices, against NumPy and SciPy."""

import numpy as np
import pytest

import renomlike as rm
from renomlike.scipy.linalg import solve_triangular

from ..helpers import assert_close

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]


@pytest.mark.parametrize("count, n", [(300, 3), (40, 7), (2, 64)])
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


def test_a_captured_likelihood_and_its_bad_matrix(float64):
    def loss(a):
        lower = np.linalg.cholesky(a)
        whitened = solve_triangular(lower, np.ones(3), lower=True)
        return (whitened**2).sum() + np.linalg.slogdet(a)[1] + np.linalg.inv(a).sum()

    step = rm.capture(rm.grad(loss))
    for _ in range(3):
        a = np.cov(np.random.randn(3, 20))
        with rm.cuda.disable_cuda():
            expected = rm.grad(loss)(a)
        assert_close(step(a), expected, 1e-10)
    with pytest.raises(np.linalg.LinAlgError, match="positive definite"):
        rm.to_value(step(-a))
    assert_close(step(a), expected, 1e-10)
