"""Stacks of tiny matrices and triangular ones, which we solve our own way, against LAPACK."""

import numpy as np
import pytest

import renomlike as rm

from ..helpers import assert_close

pytest.importorskip("numba")


def stack(n):
    return np.random.default_rng(n).standard_normal((5, 1000 // n, n, n))


@pytest.mark.parametrize("n", [1, 2, 5, 32])
def test_solutions_and_determinants(n):
    rm.config.set(precision=np.float64)
    a, b = stack(n), stack(n)[0, ..., :2]
    a[0, 0] = np.eye(n)[::-1]  # Every pivot needs a swap.
    assert_close(np.linalg.solve(rm.Node(a).mT, b), np.linalg.solve(a.mT, b), 1e-9)
    for found, expected in zip(np.linalg.slogdet(rm.Node(a)), np.linalg.slogdet(a), strict=True):
        assert_close(found, expected, 1e-9)


def test_what_rounding_would_let_pass_as_regular():
    a = stack(3)
    a[2, 7] = [[1, 2, -1], [-3, 2, -3], [-1, 2, -2]]
    assert np.linalg.slogdet(rm.Node(a)).sign[2, 7] == np.linalg.slogdet(a[2, 7]).sign


def test_singular_and_missing_values():
    a = stack(3)
    a[1, 2, :, 1], a[3, 4, 0, 0] = 0, np.nan
    x = rm.Variable(a)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(np.linalg.det(x).as_ndarray(), np.linalg.det(a), 1e-3, 1e-6)
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        np.linalg.inv(x)
    cofactors = np.cross(np.roll(a[1], -1, -2), np.roll(a[1], -2, -2))
    assert_close(rm.sum(np.linalg.det(x[:3])).grad().get(x)[1], cofactors, 1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex128])
@pytest.mark.parametrize("keep", [np.tril, np.triu, lambda a: np.tril(a, 1)])
@pytest.mark.parametrize("lead, columns", [((), 3), ((), 300), ((2, 3), 40)])
def test_triangular_systems_are_solved_by_halves(keep, dtype, lead, columns):
    rng = np.random.default_rng(0)
    a = keep(rng.standard_normal((*lead, 131, 131)) + 20 * np.eye(131)).astype(dtype)
    b = rng.standard_normal((*lead, 131, columns)).astype(dtype)
    found = rm.vjp(np.linalg.solve, a, b)[0]
    assert found.dtype == dtype
    np.testing.assert_allclose(found, np.linalg.solve(a, b), 0, 10 * np.finfo(dtype).eps)
    with pytest.raises(np.linalg.LinAlgError):
        rm.vjp(np.linalg.solve, a * (np.arange(131) != 100), b)
