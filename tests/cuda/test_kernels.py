"""Our own kernels against NumPy, at the shapes where their launches differ."""

import functools
import math

import numpy as np
import pytest

import renomlike as rm
from renomlike.base.dtypes import FLOAT32, FLOAT64, bfloat16
from renomlike.cuda.conv import depthwise, staged
from renomlike.cuda.kernels import lines
from renomlike.cuda.lowering import fusion
from renomlike.cuda.lowering.pending import Buffer
from renomlike.cuda.runtime import cupy
from renomlike.ops.nn.conv import _conv_geometry

from ..helpers import assert_close
from ..ops.nn.test_conv import check_pass

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]
randn = np.random.randn


@pytest.fixture(autouse=True)
def _own_kernels(gpu):
    rm.config.set(use_cudnn=False)


def results(function, arrays, dy=None):
    inputs = [rm.Variable(array) for array in arrays]
    y = function(*inputs)
    dy = np.random.RandomState(1).randn(*y.shape) if dy is None else dy
    return [rm.to_value(value) for value in (y, *map(y.grad(dy).get, inputs))]


def check(function, *arrays, tol=2e-5):
    """The value and the gradients on the GPU, against the CPU in float64."""
    arrays = [array.astype(np.float32) for array in arrays]
    with rm.cuda.disable_cuda(), rm.config.using(precision=np.float64):
        expected = results(function, arrays)
    for actual, reference in zip(results(function, arrays), expected, strict=True):
        assert_close(actual, reference, tol)


def channels_last(x):
    return np.moveaxis(np.moveaxis(x, 1, -1).reshape(-1).reshape(len(x), *x.shape[2:], -1), -1, 1)


LINES = [
    ((300, 3), 1),
    ((50, 7, 8), 2),
    ((37, 10), 1),
    ((5, 1000), 1),
    ((3, 9001), 1),
    ((1, 80000), 1),
    ((700, 1), 1),
    ((3, 21, 40), 1),
    ((130, 3), 0),
    ((9000, 8), 0),
    ((2, 5, 7, 3), 2),
]


@pytest.mark.parametrize(("shape", "axis"), LINES)
@pytest.mark.parametrize("op", [rm.softmax, rm.log_softmax, rm.logsumexp])
def test_softmax_along_any_axis(op, shape, axis):
    check(lambda x: op(x * 3, axis), randn(*shape))


def test_few_long_lines_are_shared_between_blocks():
    for shape, axis in ((1, 80000), 1), ((9000, 8), 0):
        assert lines.plan(lines.along(shape, (0, 1), (axis,)), 4, "").grid[1] > 1


@pytest.mark.parametrize("axes", [(0, 2), (1, 2), (0, 1), None])
def test_logsumexp_over_several_axes(axes):
    check(lambda x: rm.logsumexp(x.transpose(1, 0, 2), axes), randn(4, 5, 6))


@pytest.mark.parametrize("repeats", [1, 4])
def test_infinite_logits_give_the_limit(repeats):
    rows = [[np.inf, 0, np.inf], [-np.inf, 1, 1], [np.nan, 0, 0], [-np.inf] * 3]
    shares = [[0.5, 0, 0.5], [0, 0.5, 0.5], [np.nan] * 3, [np.nan] * 3]
    x, expected = np.tile(rows, repeats), np.tile(shares, repeats) / repeats
    np.testing.assert_allclose(rm.softmax(x).as_ndarray(), expected)
    np.testing.assert_allclose(np.exp(rm.log_softmax(x).as_ndarray()), expected, 1e-6)
    np.testing.assert_allclose(rm.softmax(x.T.copy(), 0).as_ndarray().T, expected)
    assert rm.logsumexp(np.full((2, 5), -np.inf), 1).tolist() == [-np.inf] * 2


@pytest.mark.parametrize("width", [3, 12])
@pytest.mark.parametrize("op", [rm.softmax, rm.log_softmax])
def test_a_masked_row_that_nothing_reads_has_no_gradient(op, width):
    x, dy = randn(2, width), randn(2, width)
    x[0], dy[0] = -np.inf, 0
    _, dx = results(op, [x], dy)
    assert not dx[0].any()
    assert_close(dx[1:], results(op, [x[1:]], dy[1:])[1], 1e-6)


def test_gelu_keeps_its_digits_far_into_the_tail():
    x = np.linspace(-12, 12, 4801, dtype=np.float32)
    share = np.array([math.erfc(-value / math.sqrt(2)) / 2 for value in x.tolist()])
    found, expected = rm.gelu(x).as_ndarray(), x * share
    assert (abs(found - expected) <= 3e-7 * abs(x)).all()
    np.testing.assert_allclose(found[x > -5], expected[x > -5], 1e-3)


@pytest.mark.parametrize("shape", [(900, 2), (37, 10), (5, 1000), (3, 9001), (2, 5, 6, 7)])
def test_cross_entropy_with_few_and_many_classes(shape):
    labels = np.random.randint(-1, shape[1], shape[:1] + shape[2:])
    check(lambda x: rm.smce(x * 3, labels, label_smoothing=0.1, ignore_label=-1), randn(*shape))


@pytest.mark.parametrize("width", [1, 3, 8, 20, 64, 100])
@pytest.mark.parametrize("op", [rm.layer_norm, rm.rms_norm])
def test_row_norms_of_narrow_rows(op, width):
    check(lambda x, w: op(x, w, epsilon=0.1), randn(301, width), randn(width))


@pytest.mark.parametrize("value", [3000, 200.3])
def test_a_constant_normalises_to_zero(value):
    x = np.full((2, 6, 7, 7), value)
    assert not rm.layer_norm(x).as_ndarray().any()
    assert not rm.group_normalize(x, None, None, 2).as_ndarray().any()


@pytest.mark.parametrize("layout", [lambda x: x, channels_last], ids=["nchw", "nhwc"])
@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((3, 20, 5, 6), 2),
        ((2, 6, 7), 6),
        ((5, 300), 1),
        ((1, 4, 130, 140), 2),
        ((2, 3, 2, 3, 4), 1),
    ],
)
def test_group_norm(layout, shape, groups):
    w, b = randn(2, 1, shape[1], *[1] * len(shape[2:]))

    def normalise(x, w, b):
        return rm.swish(rm.group_normalize(layout(x), w, b, groups))

    check(normalise, randn(*shape) + 3 * b, w, b)


@pytest.mark.parametrize("layout", [lambda x: x, channels_last], ids=["nchw", "nhwc"])
def test_group_norm_of_a_large_mean_with_a_small_spread(layout):
    x = (1000 + randn(1, 4, 256, 256)).astype(np.float32)
    groups = x.astype(float).reshape(2, -1)
    expected = (groups - groups.mean(1, keepdims=True)) / groups.std(1, keepdims=True)
    y = rm.group_normalize(layout(rm.Node(x)), None, None, 2)
    assert np.abs(y.as_ndarray().reshape(2, -1) - expected).max() < 2e-4


@pytest.mark.parametrize(
    ("x", "kernel", "window", "dtype"),
    [
        ((2, 8, 9, 10), (3, 3), (1, 1, 1), bfloat16()),
        ((3, 12, 11, 8), (3, 3), (2, 1, 1), FLOAT32),
        ((2, 6, 10, 13), (5, 5), (2, 2, 1, True), FLOAT32),
        ((1, 3, 9, 12), (7, 7), (1, 3, 1), FLOAT32),
        ((2, 4, 12, 11), (2, 3), ((3, 1), (4, 0), (1, 3)), FLOAT64),
        ((2, 8, 50), (4,), (1, 3, 5), FLOAT32),
        ((70, 260, 2, 2), (3, 3), (1, 1, 1), FLOAT32),
        ((3, 1, 14, 19), (1, 11), (1, 0, 1), FLOAT32),
        ((2, 8, 5, 6, 7), (3, 3, 3), (1, 1, 1), bfloat16()),
        ((2, 3, 11, 6, 9), (2, 3, 2), ((3, 2, 1), (2, 1, 0), (2, 1, 2)), FLOAT64),
        ((2, 6, 17, 20), (13, 13), ((2, 1), 6, 1), FLOAT32),
    ],
)
def test_depthwise_convolution(x, kernel, window, dtype, filters=1):
    geometry = _conv_geometry("conv", x, (filters * x[1], 1, *kernel), x[1], *window)
    assert depthwise.applies(geometry)
    for result in "yxw":
        method = functools.partial(depthwise.run, result, geometry)
        check_pass(method, result, geometry, dtype, 1e-2 if dtype.itemsize == 2 else 1e-5)


@pytest.mark.parametrize(
    ("x", "kernel", "window", "dtype", "filters"),
    [
        ((3, 16, 9, 12), (3, 3), (1, 1, 1), FLOAT32, 3),
        ((2, 3, 11, 10), (5, 3), (2, 2, 1), bfloat16(), 2),
        ((2, 2, 40), (7,), (1, 0, 2), FLOAT64, 12),
    ],
)
def test_depthwise_convolution_with_several_filters(x, kernel, window, dtype, filters):
    test_depthwise_convolution(x, kernel, window, dtype, filters)


def test_a_staged_method_leaves_waiting_sums_alone():
    geometry = _conv_geometry("conv", (8, 4, 9, 9), (4, 1, 3, 3), 4, 1, 1, 1)
    method, values = functools.partial(depthwise.run, "w", geometry), randn(*geometry.x)
    x = rm.constant(values)
    image = fusion.buffer(x._device_value(), (0, 2, 3, 1))
    expected, plan = staged.stage(method, image, image)
    total, dw = np.sum(x * x), Buffer(plan.output)
    plan.execute(image.memory, image.memory, dw.memory, cupy.cuda.alloc(plan.workspace))
    assert_close(dw.array.get(), expected.get())
    assert_close(total, np.sum(values**2))
