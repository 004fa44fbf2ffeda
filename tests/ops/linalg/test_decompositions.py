"""The decompositions where their factors have no derivative."""

import numpy as np
import pytest
from numpy import linalg

import renomlike as rm
from renomlike.ops.linalg import decompositions

from ...helpers import assert_close


@pytest.mark.parametrize(
    "values",
    [linalg.eigvalsh, linalg.svdvals, lambda a: linalg.eigh(a)[0], lambda a: linalg.svd(a).S],
)
def test_values_that_repeat(values, device):
    a = np.diag([2.0, 2.0, 3.0])
    assert_close(rm.grad(lambda a: np.sum(values(a) ** 3))(a), 3 * a * a, 1e-12)
    assert_close(rm.jvp(lambda a: np.sum(values(a)), (a,), (a,))[1], 7.0, 1e-12)


@pytest.mark.parametrize("values", [linalg.eigvalsh, linalg.svdvals])
def test_a_second_derivative_must_not_part_values_that_repeat(values, device):
    turn = linalg.qr(np.random.default_rng(0).standard_normal((3, 3))).Q
    a, top = turn * [1, 1, 2] @ turn.T, np.outer(turn[:, 2], turn[:, 2])

    def cubes(a):
        return np.sum(values(a) ** 3)

    with pytest.raises(rm.GradientWarning, match="equal but for rounding"):
        rm.hessian(cubes)(a)
    assert_close(rm.hessian(lambda t: cubes(t * a + t * top))(1.0), 6 * (2 + 27), 1e-9)
    apart = turn * [1, 1 + 1e-6, 2] @ turn.T
    curvature = rm.hessian(lambda t: cubes(apart + t * np.diag([1, 0, 0])))(0.0)
    assert_close(curvature, 6 * apart[0, 0], 1e-8)


def test_a_singular_matrix(device):
    a = np.array([[1.0, 2.0], [2.0, 4.0]])
    assert_close(rm.grad(linalg.det)(a), [[4, -2], [-2, 1]], 1e-12)
    assert_close(rm.grad(lambda s: linalg.pinv(s * a, 1e-10).sum())(1.0), -a.sum() / 25, 1e-12)


@pytest.mark.parametrize("shape", [(3, 6, 2), (2, 5), (70, 3), (0, 3)])
@pytest.mark.parametrize("cutoff", [1e-15, 0.8])
def test_the_pseudo_inverse(shape, cutoff, device):
    a, step = np.random.default_rng(0).standard_normal((2, *shape))
    y, slope = rm.jvp(lambda a: linalg.pinv(a, cutoff), (a,), (step,))
    ahead, behind = (linalg.pinv(a + h * step, cutoff) for h in (1e-6, -1e-6))
    assert_close(y, linalg.pinv(a, cutoff), 1e-12)
    assert_close(slope, (ahead - behind) / 2e-6, 1e-6)


@pytest.mark.parametrize("shape", [(5, 3), (3, 5)])
def test_least_squares_decomposes_once(shape, device, float64, monkeypatch):
    a, b, calls = np.eye(*shape), np.arange(shape[0]) + 1.0, []
    call = decompositions.call
    monkeypatch.setattr(
        decompositions, "call", lambda *x, **how: calls.append(1) or call(*x, **how)
    )
    matrix = rm.Variable(a)
    results = linalg.lstsq(matrix, b, 1e-3)
    assert len(calls) == 1
    for ours, theirs in zip(results, linalg.lstsq(a, b, 1e-3), strict=True):
        assert_close(ours, theirs, 1e-12)
    x = a.T @ b  # All singular values are 1, so the decomposition itself has no gradient.
    expected = np.outer(b - a @ x, np.ones(shape[1]) @ a.T @ a) - np.outer(a.sum(1), x)
    expected += np.outer(a @ x, 1 - a.sum(0))
    assert_close(results[0].sum().grad().get(matrix), expected, 1e-12)


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("distance", [0, 1e-12, 1e-6])
def test_det_of_a_matrix_that_is_singular_but_for_rounding(rank, distance, device):
    def volume(a):
        return np.sum(a[0] * np.cross(a[1], a[2]))

    for _ in range(4):
        a = np.random.randn(3, rank) @ np.random.randn(rank, 3) + distance * np.eye(3)
        for transform in rm.grad, rm.hessian:
            assert np.allclose(transform(linalg.det)(a), transform(volume)(a), 0, 1e-7)


@pytest.mark.parametrize("basis", [lambda a: linalg.svd(a).U, lambda a: linalg.qr(a, "complete").Q])
def test_a_loss_that_depends_on_how_the_basis_is_completed_is_refused(basis, device):
    def forwards(function):
        return lambda a: rm.jvp(function, (a,), (a[::-1],))[1]

    def projector(a):
        rest = basis(a)[:, 2:]
        return rest @ rest.T

    a = np.random.randn(4, 2)
    for transform in rm.grad, forwards:
        with pytest.raises(rm.GradientWarning, match="complete the basis"):
            transform(lambda a: basis(a)[0, -1])(a)
    slope = (projector(a + 1e-6 * a[::-1]) - projector(a - 1e-6 * a[::-1])) / 2e-6
    assert_close(forwards(projector)(a), slope, 1e-6)


def test_the_phase_of_one_complex_determinant():
    a = np.array([[1 + 2j, 3], [1j, 2]])
    phase = rm.grad(lambda a: np.angle(linalg.slogdet(a).sign))(a)
    assert_close(phase, -1j * linalg.inv(a).T)


@pytest.mark.parametrize("wrap", [lambda f: f, rm.vmap])
def test_eigenvalues_of_a_defective_matrix_are_loud(device, wrap):
    gradient = wrap(rm.grad(lambda a: np.sum(np.prod(np.linalg.eigvals(a), -1).real)))
    with pytest.raises(ValueError, match="too few eigenvectors"):
        gradient(np.array([[[1.0, 1], [0, 1]]]))
    assert_close(gradient(np.array([[[1.0, 1], [0, 1.001]]])), [[[1.001, 0], [-1, 1]]])
    assert_close(gradient(np.float32([[[1, 1e6], [0, 2]]])), [[[2, 0], [-1e6, 1]]])
