"""The forms of call that the op table does not have."""

import numpy as np
import pytest
import scipy.linalg

import renomlike as rm
from renomlike.scipy import linalg

from ..helpers import assert_close


def test_inv_reads_only_the_assumed_triangle():
    def total(a):
        return np.sum(linalg.inv(a, assume_a="upper triangular"))

    value, gradient = rm.value_and_grad(total)(np.array([[1.0, 3], [9, 1]]))
    assert_close(value, -1)
    assert_close(gradient, [[2, -1], [0, 2]])


def test_cho_solve_takes_a_list_of_nodes():
    found = rm.grad(lambda b: linalg.cho_solve((2 * np.eye(2), False), [b, 3 * b])[1])(1.0)
    assert_close(found, 0.75)


@pytest.mark.parametrize("options", [{}, {"lower": True}, {"unit_diagonal": True}])
def test_many_triangular_systems(options, device):
    a, b = np.random.randn(9, 3, 3) + 4 * np.eye(3), np.random.randn(9, 3, 2) * 1j
    expected = [scipy.linalg.solve_triangular(*pair, **options) for pair in zip(a, b, strict=True)]
    found = rm.vjp(lambda a: linalg.solve_triangular(a, b, **options), a)[0]
    assert_close(found, expected, 1e-12)


@pytest.mark.parametrize("unit", [1, 1j])
def test_the_exponentials_of_many_small_matrices(unit):
    a = unit * np.random.randn(60, 3, 3) * np.geomspace(1e-3, 30, 60)[:, None, None]
    weights = np.random.randn(*a.shape).astype(a.dtype)
    found, pullback = rm.vjp(linalg.expm, a)
    for matrix, weight, *results in zip(a, weights, found, *pullback(weights), strict=True):
        expected = scipy.linalg.expm_frechet(matrix.T, weight)
        scale = abs(expected[0]).max()
        assert_close(
            np.stack(results) / scale, np.stack([expected[0].T, expected[1]]) / scale, 1e-11
        )
