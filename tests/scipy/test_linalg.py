"""The forms of call that the op table does not have."""

import numpy as np
import pytest
import scipy.linalg

import renomlike as rm
from renomlike.scipy import _matrix_ops, linalg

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


@pytest.mark.parametrize("unit", [0, 1j])
def test_definite_matrices_are_taken_all_at_once(unit, device, float64, monkeypatch):
    x, y, q = np.random.randn(3, 2, 3, 3)
    a = (x + unit * y) @ np.diag([1, 2, 3]) @ (x + unit * y).conj().mT + np.eye(3)
    roots, sides = [*map(scipy.linalg.sqrtm, a)], scipy.linalg.solve_sylvester(a[0], a[1], q[0])
    monkeypatch.setattr(_matrix_ops, "_each", None)
    assert_close(linalg.sqrtm(rm.Node(a)), roots)
    assert_close(linalg.solve_sylvester(rm.Node(a[0]), a[1], q[0]), sides)

    def total(a):  # The root's square is a, in every direction.
        root = linalg.sqrtm(a)
        return np.sum(root @ root * q).real

    assert_close(rm.grad(total)(a), q)


@pytest.mark.parametrize("a", [[[1e12, 0, 0], [0, 2, 1e-4], [0, 0, 1]], [[1, 2], [2, 1]]])
def test_the_roots_of_matrices_that_only_look_definite(a, float64):
    found = rm.to_value(linalg.sqrtm(rm.Node(a)))
    np.testing.assert_allclose(found, scipy.linalg.sqrtm(np.array(a, float)), 1e-9)


@pytest.mark.parametrize("options", [{}, {"lower": False, "subset_by_index": [1, 2]}])
@pytest.mark.parametrize("unit", [0, 1j])
def test_a_generalized_eigenproblem(options, unit, device, float64):
    def modes(eigh, a, b):
        w, v = eigh(a, b, check_finite=False, **options)
        return v * w @ v.conj().T

    a, b = np.random.randn(2, 4, 4) + unit * np.random.randn(2, 4, 4) + 9 * np.eye(4)
    assert_close(modes(linalg.eigh, rm.Node(a), b), modes(scipy.linalg.eigh, a, b), 1e-10)
    assert rm.gradcheck(lambda a, b: modes(linalg.eigh, a, b), a, b)


def test_eigh_refuses_what_it_would_otherwise_ignore():
    with pytest.raises(TypeError, match="eigh: takes no type"):
        linalg.eigh(rm.Node(np.eye(2)), np.eye(2), type=2)
    with pytest.raises(ValueError, match="no eigenvalues 1 to 2"):
        linalg.eigh(rm.Node(np.eye(2)), subset_by_index=[1, 2])


def test_the_stationary_covariance_of_a_complex_process(device, float64):
    a, q = np.random.randn(2, 3, 3) / 4 + 0.2j * np.random.randn(2, 3, 3)
    x = linalg.solve_discrete_lyapunov(rm.Node(a), q)
    assert_close(x, scipy.linalg.solve_discrete_lyapunov(a, q), 1e-10)


@pytest.mark.parametrize(
    "a", [[[1, 1], [0, 0.5]], [[0, 1], [-1, 0]], [[0.9, 0.1], [0.3, 0.7]], [[2, 0], [0, 0.5]]]
)
def test_a_process_with_a_unit_root_has_no_stationary_covariance(a, device):
    def covariance(a):
        return linalg.solve_discrete_lyapunov(a, np.eye(2))

    a = np.array(a, float)
    with pytest.raises(np.linalg.LinAlgError, match="unit circle"):
        covariance(rm.Node(a))
    assert_close(rm.vmap(covariance)(a[None] * 0.999)[0], covariance(a * 0.999), 1e-9)


def test_a_stack_of_columns_shares_one_row(device):
    columns, row = np.arange(6.0).reshape(2, 3), np.arange(4.0)
    expected = [scipy.linalg.toeplitz(column, row) for column in columns]
    assert_close(linalg.toeplitz(rm.Node(columns), row), np.array(expected))
