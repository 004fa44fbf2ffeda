"""Differential equations, against closed forms and finite differences of SciPy's solutions."""

import numpy as np
import pytest
import scipy.integrate
import scipy.sparse

import renomlike as rm
from renomlike.scipy.integrate import odeint, solve_ivp

from ..helpers import assert_close

TIMES = np.array([0, 0.5, 0.5, 1])


def decay(rate, start=2.0):
    return odeint(lambda y, t: -rate * y, start, TIMES)[-1, 0]


def test_a_closure_differentiates_to_any_order(device):
    function = decay
    for order in range(3):
        assert_close(rm.to_value(function(0.7)), (-1) ** order * 2 * np.exp(-0.7), 1e-6)
        function = rm.grad(function)
    assert_close(rm.jvp(decay, (0.7, 2.0), (0.0, 1.0))[1], np.exp(-0.7), 1e-6)


def test_mapped_parameters():
    rates = np.array([0.0, 0.5])
    assert_close(rm.vmap(decay)(rates), 2 * np.exp(-rates), 1e-6)
    assert_close(rm.vmap(rm.grad(decay))(rates), -2 * np.exp(-rates), 1e-6)


def test_the_hessian_in_the_start_the_times_and_the_arguments():
    def solved(x):
        return odeint(lambda t, y, p: [p["a"] * t * y[0]], x[0], x[1:3], ({"a": x[3]},), tfirst=1)

    def exact(x):
        return x[0] * np.exp(x[3] * (x[2] ** 2 - x[1] ** 2) / 2)

    x = np.array([1.5, 0.6, 0.2, -0.8])
    assert_close(rm.hessian(lambda x: solved(x)[1, 0])(x), rm.hessian(exact)(x), 1e-6)


def test_a_stiff_equation():
    """Going back in time from the end would multiply its errors by exp(1000)."""

    def end(solve, rate):
        return solve(lambda y, t, k: k * (np.cos(t) - y), 0.0, [0, 1], (rate,), rtol=1e-10)[1, 0]

    def exact(k):
        return k * (k * np.cos(1) + np.sin(1)) / (k * k + 1)

    assert end(odeint, 1e3) == end(scipy.integrate.odeint, 1e3)
    np.testing.assert_allclose(rm.grad(end, 1)(odeint, 1e3), rm.grad(exact)(1e3), 2e-2)


@pytest.mark.parametrize("times", [[0, 10], [10, 0]])
def test_a_short_pulse_that_a_parameter_drives(times):
    def absorbed(dose):
        def slope(y, t):
            return [dose * np.exp(-50 * (t - 3.3) ** 2), np.cos(4 * t)]

        return abs(odeint(slope, [0.0, 0.0], times, mxstep=5000)[-1, 0])

    assert_close(rm.grad(absorbed)(2.0), np.sqrt(np.pi / 50), 1e-5)


def test_a_large_state_with_a_tolerance_to_match():
    def end(start):
        return odeint(lambda y, t: -y * np.cos(5 * t) ** 2, start, [0, 3], atol=1e4)[-1, 0]

    assert_close(rm.grad(end)(1e12), np.exp(-1.5 - np.sin(30) / 20), 1e-5)


def test_a_model_as_the_slope(float64):
    def loss(layer):
        return np.sum(odeint(lambda y, t: layer(y[None]), [1.0], [0, 1])[1])

    layer = rm.Dense(1, ignore_bias=True)
    with layer.train():
        found = loss(layer).grad().get(layer.params.w)
    assert_close(found, np.exp(layer.params.w.as_ndarray()), 1e-6)
    assert_close(rm.grad(loss)(layer)["w"], found, 1e-6)


def test_a_node_that_only_a_later_branch_uses():
    def end(push):
        return odeint(lambda y, t: push * (t - 1) if t > 1 else 0, 0.0, [0, 1, 3])[-1, 0]

    assert_close(rm.grad(end)(5.0), 2.0, 1e-5)


def test_what_would_give_a_wrong_gradient_is_refused():
    def rebound(x):
        factor = 1.0
        y = odeint(lambda y, t: -factor * y, x, TIMES)
        factor = 2.0
        return y.sum()

    with pytest.raises(ValueError, match="other results in the backward pass"):
        rm.grad(rebound)(1.0)
    with pytest.raises(ValueError, match="would drop the history"):
        rm.grad(lambda x: odeint(lambda y, t: np.array([-y[0]]), x, TIMES).sum())(1.0)
    with pytest.raises(ValueError, match="2 values for a y0 of 1"):
        odeint(lambda y, t: [1, 2], rm.Node(1.0), TIMES)


def test_a_function_that_changes_only_at_later_times_is_refused():
    def total(rate):
        ends = []
        for force in 0.0, 1.0:
            ends.append(odeint(lambda y, t: force * np.sin(t) - rate * y, 1.0, [0, 3]))  # noqa: B023
        return np.stack(ends).sum()

    with pytest.raises(ValueError, match="other results in the backward pass"):
        rm.grad(total)(1.0)


TIGHT = {"rtol": 1e-8, "atol": 1e-10}


@pytest.mark.parametrize("method", ["RK45", "Radau"])
@pytest.mark.parametrize("times", [None, [0.2, 0.7, 1.0], [0.5], [0.2]])
def test_solve_ivp_has_scipys_result_and_the_true_slopes(method, times, device):
    def solution(solve, x):
        given = (0.2, 1.0), x[2:], method, times
        return solve(lambda t, y, a, b: -a * b * y, *given, args=x[:2], rtol=1e-5, atol=1e-6)

    x = np.array([0.5, 1.2, 2.0, -1.0])
    theirs = solution(scipy.integrate.solve_ivp, x)
    assert_close(solution(solve_ivp, x).y, theirs.y, 0)
    y, pullback = rm.vjp(lambda x: solution(solve_ivp, x).y, x)
    assert_close(y, theirs.y, 1e-4 if times == [0.5] else 1e-9)
    exact = rm.grad(lambda x: np.sum(x[2:, None] * np.exp(-x[0] * x[1] * (theirs.t - 0.2))))
    assert_close(pullback(np.ones(y.shape))[0], exact(x), 1e-4)


def test_solve_ivp_differentiates_twice_in_its_span():
    def end(x):
        return solve_ivp(lambda t, y: [x[2] * y[0]], x[:2], [1.0], **TIGHT).y[0, -1]

    x = np.array([0.6, 0.1, 0.8])
    assert_close(rm.hessian(end)(x), rm.hessian(lambda x: np.exp(x[2] * (x[1] - x[0])))(x), 1e-6)


def test_solve_ivp_takes_a_complex_state_and_mapped_parameters():
    def excited(drive):
        flip, start = np.array([[0, 1], [1, 0]]), [1 + 0j, 0]
        path = solve_ivp(lambda t, y: -1j * drive * flip @ y, (0, 1), start, t_eval=[1], **TIGHT)
        return abs(path.y[1, 0]) ** 2

    drives = np.array([0.3, 1.1])
    assert_close(rm.vmap(rm.grad(excited))(drives), np.sin(2 * drives), 1e-6)


def test_solve_ivp_refuses_what_has_no_gradient():
    def end(rate, **options):
        return solve_ivp(lambda t, y: rate * y**2, (0, 2), [1.0], **options).y[0, -1]

    assert end(-1.0, events=lambda t, y: y[0] - 0.5) == pytest.approx(1 / 3, 1e-2)
    with pytest.raises(TypeError, match="events and dense_output"):
        rm.grad(end)(-1.0, events=lambda t, y: y[0] - 0.5)
    with pytest.raises(ValueError, match="the solver failed"):
        rm.grad(end)(1.0)


def test_solve_ivp_is_accurate_by_default():
    def height(k):
        return solve_ivp(lambda t, y: [y[1], -k * y[0]], (0, 5), [1, 0], t_eval=[5]).y[0, 0]

    assert_close(rm.value_and_grad(height)(1.0), [np.cos(5), -2.5 * np.sin(5)], 1e-6)


def test_a_large_state_needs_no_square_matrix():
    def total(rate):
        return solve_ivp(lambda t, y: -rate * y, (0, 1), np.ones(100_000), t_eval=[1]).y.mean()

    assert_close(rm.grad(total)(0.1), -np.exp(-0.1), 1e-6)


@pytest.mark.parametrize("solver", ["odeint", "solve_ivp"])
def test_backward_uses_the_band_of_a_stiff_equation(solver):
    n, calls = 2000, []

    def slope(t, y, rate):
        calls.append(t)
        return np.append(-rate * y[0], 1e4 * (y[:-1] - y[1:]))

    def end(rate):
        how = {"args": (rate,), "rtol": 1e-4, "atol": 1e-6}
        if solver == "odeint":
            return odeint(slope, np.ones(n), [0, 1], tfirst=True, ml=1, **how)[-1, 1]
        pattern = scipy.sparse.eye(n) + scipy.sparse.eye(n, k=-1)
        return solve_ivp(slope, (0, 1), np.ones(n), "BDF", [1], jac_sparsity=pattern, **how).y[1, 0]

    assert_close(rm.grad(end)(1.0), -np.exp(-1), 1e-2)
    assert len(calls) < n  # One full Jacobian would take as many.
