"""The derivative transforms against closed forms, finite differences and JAX."""

import functools
import math
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import renomlike as rm
from renomlike.core.interception import Interceptor, intercepting
from renomlike.transforms import jacobians

from ..helpers import assert_close

RNG = np.random.default_rng(0)
X, V, A = RNG.standard_normal(3), RNG.standard_normal(3), RNG.standard_normal((5, 3))


def rosenbrock(x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def test_any_order(device):
    fun = np.sin
    for order in range(1, 6):
        fun = rm.grad(fun)
        assert_close(fun(0.3), math.sin(0.3 + order * math.pi / 2), 1e-12)


def test_nested_derivatives_keep_their_perturbations_apart(device):
    assert rm.grad(lambda x: x * rm.grad(lambda y: x + y)(x))(2.0) == 1
    assert rm.grad(lambda x: x * rm.grad(lambda y: x * y)(x))(2.0) == 4
    assert rm.jvp(lambda x: x * rm.jvp(lambda y: x + y, (x,), (1.0,))[1], (2.0,), (1.0,))[1] == 1
    assert rm.grad(lambda x, y: x * y * y, (0, 1))(X[0], X[0]) == (X[0] ** 2, 2 * X[0] ** 2)


class Pair(NamedTuple):
    scale: float
    unused: np.ndarray


def test_nested_arguments_and_extras(device):
    def fun(power, given, shift=0.0):
        y = given["pair"].scale * np.sum(given["xs"][0] ** power) + shift
        return y, {"twice": 2 * y, "name": "kept"}

    given = {"pair": Pair(2.0, np.ones(2, np.float32)), "xs": [X]}
    (y, extras), found = rm.value_and_grad(fun, 1, has_aux=True)(2, given, shift=1.0)
    assert_close(y, 2 * X @ X + 1, 1e-12)
    assert (extras["twice"], extras["name"]) == (2 * y, "kept")
    assert_close(found["pair"].scale, X @ X, 1e-12)
    assert_close(found["xs"][0], 4 * X, 1e-12)
    assert found["pair"].unused.tolist() == [0, 0]
    assert (found["xs"][0].dtype, found["pair"].unused.dtype) == (np.float64, np.float32)
    assert type(y) is type(found["xs"][0]) is np.ndarray


@pytest.mark.parametrize("size", [3, 40_000])
def test_each_result_has_memory_of_its_own(size):
    def twice(x, y):
        gradients = rm.grad(lambda a, b: np.sum(np.sin(a + b)), (0, 1))(x, y)
        return *gradients, gradients[0], *rm.vjp(lambda a: a, x)[1](y)

    x = np.ones((2, size))
    y = rm.Node(x).astype(float)
    results = rm.vmap(twice)(x, y)
    for result, expected in zip(results, [math.cos(2)] * 3 + [1], strict=True):
        assert_close(result, expected * x, 1e-12)
        result[...] = 7
    assert_close(y, x, 0)


@pytest.mark.parametrize("rows", [5, 5000])
def test_a_function_may_refill_a_buffer_that_it_has_used(rows):
    chunks, buffer = RNG.standard_normal((2, rows, 3)), np.empty((rows, 3))
    alias = buffer[:]

    def total(w, data):
        terms = []
        for chunk in chunks:
            alias[...] = chunk
            terms.append(np.sum(data @ w))
        return sum(terms)

    assert_close(rm.grad(total)(X, buffer), chunks.sum((0, 1)), 1e-12)


@pytest.mark.parametrize("width", [3, 100])
def test_a_pullback_keeps_the_weights_that_it_was_made_with(width, device, float64):
    model, x = rm.Dense(width, input_size=width, ignore_bias=True), np.ones((2, width))
    model(x)
    w = model.params.w.as_ndarray()
    y, pullback = rm.vjp(lambda model, x: model(x), model, x)
    with model.train():
        np.sum(model(x)).grad().update(rm.Sgd(1.0))
    assert_close(pullback(y)[1], x @ w @ w.T, 1e-12)


def test_python_control_flow(device):
    def root(x, guess=1.0):
        return guess if abs(guess * guess - x) < 1e-14 else root(x, (guess + x / guess) / 2)

    assert_close(rm.grad(root)(2.0), 0.5 / math.sqrt(2), 1e-12)


def test_a_branch_may_give_a_python_integer():
    assert rm.value_and_grad(lambda x: max(x, 0))(-2.0) == (0, 0)
    assert rm.jacobian(lambda x: [x * math.floor(x), math.ceil(x)])(2.5) == [2, 0]


def test_constants_are_as_precise_as_the_arguments(device):
    def fun(y):
        return np.sum(y * rm.constant(X)) + np.interp(0.1, [0, 3], y[:2])

    assert_close(rm.grad(fun)(V), X + np.array([29, 1, 0]) / 30, 1e-14)
    assert_close(rm.grad(lambda y: rm.recompute(fun, y))(V), rm.grad(fun)(V), 1e-14)
    assert_close(rm.vmap(fun)(A), A @ X + A[:, :2] @ [29, 1] / 30, 1e-14)
    assert rm.value_and_grad(fun)(V.astype(np.float32))[0].dtype == np.float32


def test_a_list_that_is_taken_for_an_array_is_named():
    with pytest.raises(ValueError, match=r"pass np\.array\(list\)"):
        rm.grad(lambda x: np.dot(x, x))([1.0, 2.0])


def test_products_with_the_jacobian(device):
    fun, matrix = lambda x: np.tanh(A @ x), A / np.cosh(A @ X)[:, None] ** 2
    y, pullback = rm.vjp(fun, X)
    for _ in range(2):
        assert_close(pullback(A[:, 0])[0], A[:, 0] @ matrix, 1e-12)
    assert_close(rm.jvp(fun, (X,), (V,))[1], matrix @ V, 1e-12)
    assert_close(rm.jacobian(fun)(X), matrix, 1e-12)
    assert_close(rm.jacobian(lambda x: fun(x)[:2])(X), matrix[:2], 1e-12)
    assert_close(rm.vmap(pullback)(np.eye(5))[0], matrix, 1e-12)


def test_a_jacobian_is_nested_as_results_and_then_as_arguments(device):
    found = rm.jacobian(lambda a, x: {"y": a @ x, "sum": x.sum()}, (0, 1))(A, X)
    assert_close(found["y"][0], np.einsum("ij,k->ijk", np.eye(5), X), 1e-12)
    assert_close(found["y"][1], A, 1e-12)
    assert_close(found["sum"][0], np.zeros((5, 3)))
    assert_close(found["sum"][1], np.ones(3))


def test_scipys_optimizer(device):
    optimize = pytest.importorskip("scipy.optimize")
    assert_close(rm.hessian(rosenbrock)(X), optimize.rosen_hess(X), 1e-12)
    fun, hess = rm.value_and_grad(rosenbrock), rm.hessian(rosenbrock)
    result = optimize.minimize(fun, X, jac=True, hess=hess, method="trust-exact")
    assert_close(result.x, np.ones(3), 1e-4)


def test_complex_numbers_follow_jaxs_convention(device):
    assert_close(rm.grad(lambda z: np.abs(z) ** 2)(1 + 2j), 2 - 4j, 1e-12)
    assert_close(rm.grad(np.sin, holomorphic=True)(1 + 2j), np.cos(1 + 2j), 1e-12)
    assert_close(rm.jacobian(np.fft.fft)(X), np.fft.fft(np.eye(3)), 1e-12)


STEPS = [
    lambda xp, t, x, y: xp.sin(x) * y,
    lambda xp, t, x, y: x / (2 + y * y),
    lambda xp, t, x, y: xp.where(x > y, x, y * y),
    lambda xp, t, x, y: xp.roll(x, 1) + xp.cumsum(y),
    lambda xp, t, x, y: xp.tanh(xp.outer(x, y) @ V),
    lambda xp, t, x, y: xp.concatenate([x[:1], y[np.array([2, 2])]]),
    lambda xp, t, x, y: xp.linalg.solve(xp.diag(3 + x * x) + 0.1, y),
    lambda xp, t, x, y: t.grad(lambda z: xp.sum(xp.cos(z * y)))(x),
    lambda xp, t, x, y: t.jvp(lambda z: xp.sin(z) * x, (y,), (x,))[1],
    lambda xp, t, x, y: t.vjp(lambda z: z * xp.sum(z * x), x)[1](y)[0],
    lambda xp, t, x, y: t.vmap(lambda a: xp.sum(xp.cos(a * y)))(x),
    lambda xp, t, x, y: t.vmap(t.grad(lambda a, b: xp.sin(a * b)))(x, y),
    lambda xp, t, x, y: t.jacobian(lambda z: xp.sin(z * z[::-1]))(x) @ y,
]
programs = st.lists(
    st.tuples(st.sampled_from(STEPS), st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=3
)


def run(xp, t, program, x):
    values = [x, x * V]
    for step, i, j in program:
        values.append(step(xp, t, values[~(i % len(values))], values[j % len(values)]))
    return values[-1]


def derivatives(xp, t, program):
    fun = functools.partial(run, xp, t, program)

    def total(x):
        return xp.sum(fun(x) ** 2)

    return t.jacobian(fun)(X), t.hessian(total)(X), t.vmap(t.grad(total))(A)


@settings(max_examples=25)
@given(programs, st.sampled_from([0, jacobians._FEW]))
def test_random_programs_agree_with_finite_differences(device, program, few):
    fun = functools.partial(run, np, rm, program)

    def differences(f):
        return np.stack([f(X + step) - f(X - step) for step in 1e-6 * np.eye(3)], -1) / 2e-6

    gradient = rm.grad(lambda x: np.sum(fun(x) ** 2))
    with mock.patch.object(jacobians, "_FEW", few):
        jacobian, hessian, per_sample = derivatives(np, rm, program)
    assert_close(jacobian, differences(fun), 1e-6)
    assert_close(hessian, differences(gradient), 1e-6)
    assert_close(per_sample, np.stack([gradient(x) for x in A]), 1e-10)


@settings(max_examples=3)
@given(programs)
def test_random_programs_agree_with_jax(program):
    jax = pytest.importorskip("jax")
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(lambda: derivatives(jax.numpy, jax, program))()
    for ours, theirs in zip(derivatives(np, rm, program), expected, strict=True):
        assert_close(ours, np.asarray(theirs), 1e-10)


def test_a_gradient_penalty_trains_inside_a_train_block(device, float64):
    model = rm.Dense(1, input_size=3)
    with model.train():
        penalty = np.sum(rm.grad(lambda x: np.sum(model(x)))(A) ** 2)
    assert_close(penalty.grad().get(model.params.w), 10 * rm.to_value(model.params.w), 1e-12)


def test_meta_learning_differentiates_through_an_update(device, float64):
    model = rm.Dense(1, input_size=3, ignore_bias=True)
    w = rm.to_value(model.params.w).copy()

    def loss(model):
        return np.sum(model(A) ** 2) / 2

    def after_a_step(model):
        steps = rm.grad(loss)(model)
        with model.using_parameters({"w": model.params.w - 0.1 * steps["w"]}):
            return loss(model)

    shrink = np.eye(3) - 0.1 * A.T @ A
    assert_close(rm.grad(after_a_step)(model)["w"], shrink @ A.T @ A @ shrink @ w, 1e-12)
    assert_close(model.params.w, w, 0)


def test_plain_values_stand_in_for_a_weight_in_its_type(device):
    model, w = rm.Dense(1, input_size=1).astype("float64"), np.full((1, 1), 1 + 1e-10)
    with model.using_parameters({"w": w}):
        assert_close(model(np.ones((1, 1))), w, 0)


def test_a_loop_of_gradients_does_linear_work():
    class Counter(Interceptor):
        visits = 0

        def backward(self, node, dy, grads, run):
            self.visits += 1
            run()

    def visits(steps):
        def leapfrog(x):
            for _ in range(steps):
                x = x - 1e-4 * rm.grad(rosenbrock)(x)
            return x.sum()

        with intercepting(counter := Counter()):
            rm.grad(leapfrog)(X)
        return counter.visits

    assert visits(30) - visits(20) == visits(20) - visits(10)


def test_recomputed_blocks(device):
    fun = rm.hessian(lambda x: rm.recompute(rosenbrock, x * 1))
    assert_close(fun(X), rm.hessian(rosenbrock)(X), 1e-12)


@pytest.mark.gpu
def test_inside_a_captured_step(gpu):
    transforms = rm.grad(rosenbrock), rm.hessian(rosenbrock), rm.vmap(rm.grad(np.sin))
    step = rm.capture(lambda x: [each(x) for each in transforms])
    for x in RNG.standard_normal((6, 3)).astype(np.float32):
        for found, each in zip(step(x), transforms, strict=True):
            assert_close(found, each(x), 1e-5)
    assert step._captured.misses == 0


def test_a_variable_in_an_attribute_is_a_parameter_of_nested_transforms():
    class Cube(rm.Model):
        def __init__(self):
            self.token, self.more = rm.Variable(2.0), (rm.Variable(1.0),)

        def forward(self, x):
            return x * self.token**3 * self.more[0]

    def slope(model):
        return rm.grad(lambda model: model(1.0))(model)["token"]

    model = Cube()
    assert rm.grad(slope)(model) == {"token": 12, "more.0": 12}
    assert all(type(w) is rm.Variable for w in model.parameters().values())


@pytest.mark.parametrize("size", [3, 100_000])
def test_the_caller_may_write_to_an_argument_meanwhile(size, device):
    given = np.ones(size)

    def cube(x):
        given[:] = 5
        return x**3

    y, pullback = rm.vjp(cube, given)
    given[:] = 7
    assert_close((y, *pullback(y)), np.outer([1, 3], np.ones(size)))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("copies", [1, 4])
def test_a_jacobian_is_the_same_by_rows_and_by_columns(copies, device):
    jacobian = rm.jacobian(lambda p: np.tile(np.maximum(p, 0) ** 0.5 + p, copies))
    p, expected = np.array([-1.0, 4.0]), np.tile(np.diag([1, 1.25]), (copies, 1))
    assert_close(jacobian(p), expected)
    assert_close(rm.vmap(jacobian)(p[None])[0], expected)
