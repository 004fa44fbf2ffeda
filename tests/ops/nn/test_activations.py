"""Activations and softmax at the edges of their ranges, and as layers."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import renomlike as rm

from ...helpers import assert_close


def value_and_slope(op, values):
    x = rm.Variable(values)
    y = op(x)
    return y, rm.sum(y).grad().get(x)


def test_selu_slope_below_zero(device):
    """F3."""
    _, slope = value_and_slope(rm.selu, [-1.0, 2.0])
    assert_close(slope, [1.0507009873554805 * 1.6732632423543772 / math.e, 1.0507009873554805])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("op", "values", "slopes"),
    [
        (rm.softplus, [0, 1000], [0, 1]),
        (rm.sigmoid, [0, 1], [0, 0]),
        (rm.swish, [0, 1000], [0, 1]),
        (rm.mish, [0, 1000], [0, 1]),
        (rm.gelu, [0, 1000], [0, 1]),
        (rm.elu, [-0.01, 1000], [0, 1]),
    ],
)
def test_large_inputs_do_not_overflow(op, values, slopes, device):
    """F6."""
    y, slope = value_and_slope(op, [-1000.0, 1000.0])
    assert_close(y, values)
    assert_close(slope, slopes)


def test_corners_have_no_gradient(device):
    for op, corners in [(rm.relu, [0]), (rm.relu6, [0, 6]), (rm.hard_tanh, [-1, 1])]:
        assert_close(value_and_slope(op, corners)[1], np.zeros(len(corners)), 0)


@pytest.mark.parametrize(
    ("op", "curvature"), [(rm.softplus, 0.25), (rm.swish, 0.5), (rm.gelu, (2 / np.pi) ** 0.5)]
)
def test_second_derivative_at_zero(op, curvature):
    x = rm.Variable(0.0)
    assert_close(op(x).grad(create_graph=True).get(x).grad().get(x), curvature)


@pytest.mark.parametrize(
    ("dtype", "reach", "tol"), [(np.float32, 12, 2e-5), (np.float64, 36, 1e-12)]
)
def test_gelu_keeps_its_relative_accuracy_in_the_tail(dtype, reach, tol):
    rm.config.set(precision=dtype)
    x = np.linspace(-reach, reach, 70_001, dtype=dtype)
    exact = [v * math.erfc(-v / math.sqrt(2)) / 2 for v in x.tolist()]
    np.testing.assert_allclose(rm.gelu(x).as_ndarray(), exact, rtol=tol, equal_nan=False)


def test_maxout_on_any_axis_and_ties(device):
    """F8."""
    x = rm.Variable([[1, 5], [3, 5], [9, 9]])
    y = rm.Maxout(2, axis=0)(x)
    assert_close(y, [[3, 5]])
    assert_close(rm.sum(y).grad().get(x), [[0, 1], [1, 0], [0, 0]])


@pytest.mark.parametrize(
    ("layer", "op", "args"),
    [
        (rm.Relu, rm.relu, ()),
        (rm.Relu6, rm.relu6, ()),
        (rm.ClippedRelu, rm.clipped_relu, (1.5,)),
        (rm.LeakyRelu, rm.leaky_relu, (0.3,)),
        (rm.Elu, rm.elu, (0.7,)),
        (rm.Selu, rm.selu, ()),
        (rm.Gelu, rm.gelu, (True,)),
        (rm.Sigmoid, rm.sigmoid, ()),
        (rm.HardSigmoid, rm.hard_sigmoid, ()),
        (rm.Tanh, rm.tanh, ()),
        (rm.Hard_Tanh, rm.hard_tanh, ()),
        (rm.Softplus, rm.softplus, ()),
        (rm.Softsign, rm.softsign, ()),
        (rm.Swish, rm.swish, (2.0,)),
        (rm.Mish, rm.mish, ()),
        (rm.Softmax, rm.softmax, (0,)),
        (rm.LogSoftmax, rm.log_softmax, (0,)),
        (rm.Maxout, rm.maxout, (3, 0)),
    ],
)
def test_layers_take_their_functions_arguments(layer, op, args):
    x = np.linspace(-30, 30, 24).reshape(6, 4)
    assert_close(layer()(x), op(x), 0)
    assert_close(layer(*args)(x), op(x, *args), 0)


@pytest.mark.parametrize(("shared", "expected"), [(False, [-4, -8]), (True, [-12])])
def test_prelu_learns_its_slopes(shared, expected, device):
    layer = rm.PRelu(shared=shared)
    with layer.train():
        y = layer(np.array([[[-4, 1], [2, -8]]]))
    assert_close(y, [[[-1, 1], [2, -2]]])
    assert_close(rm.sum(y).grad().get(layer.params.w), expected)


@given(array_shapes(max_dims=4, max_side=4), st.integers(-4, 3), st.floats(-1e4, 1e4))
def test_softmax_family_agrees_on_any_axis(float64, shape, axis, offset):
    axis = axis % len(shape) - len(shape) * (axis < 0)
    x = np.random.default_rng(0).standard_normal(shape)
    expected = np.exp(x) / np.exp(x).sum(axis, keepdims=True)
    assert_close(rm.softmax(x + offset, axis), expected, 1e-10)
    assert_close(rm.log_softmax(x + offset, axis), np.log(expected), 1e-10)
    assert_close(x + offset - rm.logsumexp(x + offset, axis, True), np.log(expected), 1e-10)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("use_cudnn", [True, False])
def test_masked_and_huge_logits(use_cudnn, device):
    rm.config.set(use_cudnn=use_cudnn)
    assert_close(rm.softmax([[-np.inf, 0], [1e8, 1e8]]), [[0, 1], [0.5, 0.5]])
    rows = [[-np.inf, -np.inf], [np.inf, 1000], [-np.inf, 3]]
    assert_close(rm.logsumexp(rows, 1), [-np.inf, np.inf, 3])
    assert_close(rm.logsumexp(np.zeros((2, 0)), 1), [-np.inf, -np.inf])
    assert_close(value_and_slope(rm.logsumexp, [1e8, 1e8])[1], [0.5, 0.5])


@pytest.mark.gpu
def test_the_handles_softmax_takes_nodes(gpu):
    with rm.cuda.cudnn_handler() as handle:
        y = handle.softmax_forward(rm.Node([[0, np.log(3)]]), axis=-1)
        dx = handle.softmax_backward(y, rm.Node([[1, 0]]), axis=-1)
    assert_close(y.new_array(), [[0.25, 0.75]])
    assert_close(dx.new_array(), [[0.1875, -0.1875]])
