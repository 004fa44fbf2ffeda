"""What the derivative transforms refuse, and sound functions that they must let through."""

import math

import numpy as np
import pytest
import scipy.optimize
import scipy.spatial

import renomlike as rm

from ..helpers import assert_close

RNG = np.random.default_rng(0)
X, V, A = RNG.standard_normal(3), RNG.standard_normal(3), RNG.standard_normal((5, 3))


def assigns(x):
    y = np.zeros(3)
    y[0] = x[0]
    return np.sum(y * x)


@pytest.mark.parametrize(
    ("fun", "pattern"),
    [
        (lambda x: np.sum(np.asarray(x) * x), r"np\.asarray"),
        (lambda x: np.sum(np.array([x[0], x[1]])) * x[2], r"np\.stack"),
        (lambda x: np.sum(A.dot(x)), r"plain\.dot"),
        (lambda x: math.sin(x[0]), "float"),
        (lambda x: x[0].item() * x[1], "item"),
        (lambda x: sum(x.tolist()) * x[1], "tolist"),
        (assigns, "float"),
    ],
)
def test_a_gradient_that_would_be_lost_is_an_error(fun, pattern, device):
    for transform in (rm.grad, rm.jacobian, lambda f: lambda x: rm.jvp(f, (x,), (x,))):
        with pytest.raises(ValueError, match=pattern):
            transform(fun)(X)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_true_nan_is_returned(device):
    assert np.isnan(rm.grad(np.sqrt)(-1.0))


@pytest.mark.parametrize(
    ("call", "error", "pattern"),
    [
        (lambda: rm.grad(np.sin)(X), TypeError, r"scalar.*\(3,\)"),
        (lambda: rm.grad(np.sin)(3), TypeError, "int64"),
        (lambda: rm.grad(np.sin)(1j), TypeError, "holomorphic"),
        (lambda: rm.grad(np.sin, 1)(1.0), TypeError, "argnums"),
        (lambda: rm.grad(np.sin, has_aux=True)(1.0), TypeError, "pair"),
        (lambda: rm.grad(np.argmax)(X), TypeError, "real float"),
        (lambda: rm.grad(np.sum)(A.view(np.matrix)), TypeError, "np.matrix"),
        (lambda: rm.grad(np.sin)("text"), TypeError, "str"),
        (lambda: rm.grad(np.sum)(rm.Dense(2)), ValueError, "call it once"),
        (lambda: rm.jvp(np.sin, X, V), TypeError, "tuples"),
        (lambda: rm.jvp(np.sin, (X,), (A,)), ValueError, r"\(5, 3\)"),
        (lambda: rm.vjp(np.sin, X)[1]((X, X)), ValueError, "cotangents"),
        (lambda: rm.grad(X), TypeError, "function"),
    ],
)
def test_errors(call, error, pattern):
    with pytest.raises(error, match=pattern):
        call()


@pytest.mark.parametrize(
    "transform", [rm.grad, rm.hessian, rm.vmap, lambda f: lambda x: rm.vjp(f, x)]
)
def test_a_read_of_memory_is_an_error_even_if_a_comparison_swallows_the_nan(transform):
    def clipped(x):
        x = np.asarray(x)
        return np.sum(np.where(x > 0, x, 0))

    with pytest.raises(ValueError, match="reads its memory"):
        transform(clipped)(np.ones(2))


@pytest.mark.parametrize(
    "read",
    [
        lambda x: np.testing.assert_array_less(np.asarray(x), 2) or 1,
        lambda x: scipy.optimize.newton(lambda root: root**2 - np.asarray(x)[0], 2.0),
        lambda x: scipy.spatial.transform.Rotation.from_rotvec(x).as_rotvec(),
    ],
)
def test_other_failures_of_code_that_reads_memory_name_the_cause(read):
    with pytest.raises(ValueError, match="reads its memory"):
        rm.grad(lambda x: np.sum(read(x) * x))(np.ones(3))


@pytest.mark.parametrize("transform", [rm.grad, rm.hessian])
def test_code_that_refuses_the_nan_it_reads_is_named_as_the_cause(transform):
    with pytest.raises(ValueError, match="reads its memory"):
        transform(lambda x: np.asarray_chkfinite(2 * x).sum())(np.ones(2))
    with pytest.raises(ValueError, match="^array must not contain"):
        transform(lambda x: np.asarray_chkfinite([np.inf]) * x.sum())(np.ones(2))


def test_a_random_constant_has_no_gradient_and_moves_the_seed_once():
    np.random.seed(0)
    value, gradient = rm.value_and_grad(lambda x: np.random.rand())(1.0)
    assert [value, np.random.rand()] == np.random.RandomState(0).rand(2).tolist()
    assert gradient == 0


@pytest.mark.parametrize(
    "transform", [rm.grad, rm.jacobian, rm.hessian, lambda f: lambda x: rm.jvp(f, (x,), (x,))]
)
def test_a_sound_function_runs_once(transform):
    calls = []
    transform(lambda x: calls.append(1) or np.sum(x**3))(X)
    assert calls == [1]


def scaling(w):
    return rm.Dense(1, 1, ignore_bias=True, initializer=rm.Constant(w))


def test_a_weight_that_is_reached_round_its_model_is_refused():
    first, second, x = scaling(3), scaling(3), np.ones((1, 1))
    w = second.params.w = first.params.w
    for function in lambda m: np.sum(m(x)) + np.sum(w * w), lambda m: np.sum(second(m(x))):
        with pytest.raises(ValueError, match="reaches w without going through"):
            rm.grad(function)(first)
    assert not w.auto_update
    assert_close(rm.grad(lambda m: np.sum(m(x) * rm.constant(w)))(first)["w"], [[3]])
    both = rm.grad(lambda a, b: np.sum(b(a(x))), (0, 1))(first, second)
    assert_close([each["w"] for each in both], [[[3]], [[3]]])


@pytest.mark.parametrize("argnums", [0, (0, 1)])
def test_a_layer_in_two_arguments_is_refused(argnums):
    model = rm.Sequential([scaling(3)])
    with pytest.raises(ValueError, match="two arguments hold the same layer"):
        rm.grad(lambda a, b: np.sum(a(b(np.ones((1, 1))))), argnums)(model, model[0])


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: x * np.vectorize(abs)(x), r"np\.vectorize.*rm\.vmap"),
        (lambda x: np.divide(1, x, out=np.zeros((2, 2)), where=x != 0), r"np\.where for where="),
        (lambda x: np.linalg.qr(x).R, "gradients of slogdet, qr"),
    ],
)
def test_a_refusal_names_the_call_that_was_written(function, message):
    with pytest.raises((TypeError, np.linalg.LinAlgError), match=message):
        rm.grad(lambda x: np.sum(function(x)))(np.diag([1.0, 0.0]))
