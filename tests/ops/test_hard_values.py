"""Known answers where floating point is hard: long sums, masks, limits and overflow."""

import math

import numpy as np
import pytest

import renomlike as rm

from ..helpers import assert_close

INF, NAN = math.inf, math.nan
both_passes = pytest.mark.parametrize("create_graph", [False, True])


@pytest.fixture(params=["numba", "numpy", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request, _fresh_state):
    rm.config.set(use_numba=request.param == "numba")
    if request.param == "gpu":
        request.getfixturevalue("gpu")


def value_and_gradient(function, values, dtype=np.float32, **how):
    x = rm.Variable(values)
    y = function(x.astype(dtype))
    return rm.to_value(y), rm.to_value(rm.sum(y).grad(**how).get(x))


def laid_out(values, order):
    """A Variable's values, with these axes from slowest to fastest in memory."""
    x = rm.Variable(np.ascontiguousarray(values.transpose(order)))
    return x.transpose(np.argsort(order).tolist())


# ---- Millions of terms ----

ORDERS = pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (3, 2, 1, 0)], ids=str)


@pytest.fixture(scope="module")
def image():
    """A mean of 1000 and a deviation of 1."""
    return np.random.default_rng(0).standard_normal((1, 4, 512, 512), np.float32) + 1000


def standardized(x, axes):
    x = x - x.mean(axes, np.float64, keepdims=True)
    return x / np.sqrt((x * x).mean(axes, keepdims=True) + 1e-5)


@ORDERS
def test_the_mean_of_a_million_equal_values(backend, order):
    x = laid_out(np.full((4, 512, 512, 3), 200.3, np.float32), order)
    assert_close(x.mean((0, 1, 2)), np.full(3, 200.3), 1e-6)
    assert_close(x.sum((0, 2)), np.full((512, 3), 200.3 * 2048), 1e-6)
    assert_close(x.std(), 0.0, 1e-4)


@ORDERS
def test_statistics_of_a_large_mean_with_a_small_spread(backend, image, order):
    x, axes = laid_out(image, order), (0, 2, 3)
    assert_close(x.var(axes), image.var(axes, np.float64), 1e-4)
    groups = standardized(image.reshape(1, 2, -1), 2).reshape(image.shape)
    assert abs(rm.to_value(rm.group_normalize(x, None, None, 2)) - groups).max() < 0.005
    norm = rm.BatchNormalize(mode="feature", initializer=rm.Constant(1))
    batch = norm(np.concatenate([x, x]))[:1]
    assert abs(rm.to_value(batch) - standardized(image, axes)).max() < 0.005


@pytest.mark.parametrize("axis", [0, 1])
def test_long_softmax_and_running_sums(backend, axis):
    values = np.resize(np.float32([0.1, 0.3, -0.7]), (2**20, 2))
    x = rm.Variable(np.ascontiguousarray(np.moveaxis(values, 0, axis)))
    total = np.exp(values, dtype=np.float64).sum(0)
    assert_close(rm.logsumexp(x, axis), np.log(total), 1e-6)
    assert_close(rm.to_value(rm.softmax(x, axis)).sum(axis, np.float64), np.ones(2), 1e-5)
    assert_close(np.take(np.cumsum(x, axis), -1, axis), values.sum(0, np.float64), 1e-5)


@pytest.mark.parametrize(
    "layer",
    [lambda: rm.Dense(1), lambda: rm.Dense(3), lambda: rm.Conv1d(2, 1), lambda: rm.Conv1d(1, 3)],
)
def test_a_weights_gradient_over_a_million_rows(layer):
    layer, x = layer(), np.full((2**20, 1, 3), 0.1, np.float32)
    with layer.train():
        y = layer(x if isinstance(layer, rm.Conv1d) else x[:, 0])
    grads, rows = y.grad(np.full(y.shape, 0.7)), y.size // y.shape[1]
    np.testing.assert_allclose(grads.get(layer.params.w), 0.07 * rows, 2e-5)
    np.testing.assert_allclose(grads.get(layer.params.b), 0.7 * rows, 2e-5)


def test_many_equal_values_sort_in_16_bits():
    x = np.tile(np.random.randn(12).astype(np.float16), 7280)
    assert np.array_equal(np.sort(rm.Node(x).astype(np.float16)), np.sort(x.astype(np.float32)))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    "spread",
    [
        lambda x, n: x + np.zeros((n, 2)),
        lambda x, n: np.broadcast_to(x, (n, 2)),
        lambda x, n: x[np.zeros(n, int)],
        lambda x, n: rm.lookup(np.zeros(n, int), x),
        lambda x, n: np.take_along_axis(x, np.zeros((n, 2), int), 0),
    ],
    ids=["add", "broadcast_to", "index", "lookup", "take_along_axis"],
)
def test_many_gradients_meet_in_one_place(backend, spread, dtype):
    n, share = 2**16, float(dtype(0.1))
    _, dx = value_and_gradient(lambda x: spread(x, n) * share, np.ones((1, 2)), dtype)
    assert_close(dx, np.full((1, 2), n * share), 1e-3)


@pytest.mark.parametrize("shape", [(7,), (3, 7), (1000, 7), (5, 3001)], ids=str)
def test_equal_values_normalise_to_zero(backend, shape):
    x = rm.Node(np.full(shape, 3000.0))
    assert not rm.to_value(rm.layer_norm(x)).any()
    assert not rm.to_value(rm.group_normalize(x.reshape(1, 1, -1), None, None, 1)).any()
    assert not rm.to_value(rm.BatchNormalize()(x.reshape(-1, 1))).any()


def test_equal_products_cancel(backend):
    x = rm.Node(np.random.randn(5000))
    y = x.copy()
    assert not rm.to_value(np.sqrt(x * x - y * y)).any()


# ---- Products ----


@both_passes
@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("n", [80, 400])
def test_a_zero_ends_a_product_that_would_overflow(device, n, create_graph):
    for function in np.prod, np.cumprod:
        y, dx = value_and_gradient(function, np.arange(n), create_graph=create_graph)
        assert not y.any() and dx.tolist() == [INF] + [0] * (n - 1)


def test_a_product_may_leave_the_range_on_its_way(device):
    y, dx = value_and_gradient(np.prod, [1e30, 1e30, 1e-30, 1e-30])
    np.testing.assert_allclose([y, *dx], [1, 1e-30, 1e-30, 1e30, 1e30], rtol=1e-6)
    with np.errstate(over="ignore", invalid="ignore"):
        assert np.prod(rm.Node([1e30] * 20 + [0])).item() == 0
        assert np.isnan(np.prod(rm.Node([INF, 0])).item())
    assert np.prod(rm.Node(np.resize([0.5, 2], 8192))).item() == 1


@both_passes
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("n, axis", [(8, 1), (40, 0), (70_000, 1)])
def test_each_factor_gets_the_product_of_the_others(device, n, axis, create_graph):
    rows = np.float32(
        [
            [2, -3, 0.5, 4],
            [2, -3, 0, 4],
            [0, -3, -0.0, 4],
            [2, -INF, 5, 4],
            [INF, -INF, 5, 4],
            [2, NAN, 5, 4],
            [1e-30, -1e-30, 1e20, 2],
            [1e30, -1e30, 1e-20, 2],
            [1e30, 1e-30, 2, 1],
        ]
    ).astype(np.float64)
    places, values = [0, 3, n // 2, n - 1], np.ones((len(rows), n))
    values[:, places] = rows
    expected = np.prod(values, 1, keepdims=True).repeat(n, 1)
    expected[:, places] = np.stack([np.delete(rows, k, 1).prod(1) for k in range(4)], 1)
    y, dx = value_and_gradient(
        lambda x: np.prod(x, axis), np.moveaxis(values, 1, axis), create_graph=create_graph
    )
    np.testing.assert_allclose(y, np.float32(rows.prod(1)), 1e-6, 1e-38)
    np.testing.assert_allclose(np.moveaxis(dx, axis, 1), np.float32(expected), 1e-6, 1e-38)


@pytest.mark.parametrize("rounds", [8, 2000])
def test_a_product_stays_in_range_where_numpys_order_does(device, rounds, float64):
    values = np.tile([1e200, 1e-200, 1e-200, 1e200], rounds)
    for function in np.prod, np.cumprod:
        np.testing.assert_allclose(function(rm.Node(values)).as_ndarray(), function(values), 1e-11)


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize("function", [np.convolve, np.correlate])
def test_a_nan_in_a_filter_reaches_only_what_it_overlaps(function, mode):
    signal, taps = np.arange(7.0), np.array([np.nan, 1, 2, 3])
    found = function(rm.Node(signal), rm.Node(taps), mode).as_ndarray()
    np.testing.assert_array_equal(found, function(signal, taps, mode))


@pytest.mark.parametrize("n", range(1, 8))
def test_the_gradient_of_cumprod_at_zeros(device, n, float64):
    values = np.array([2.0, 3, 0, 5, 0, 7, 1])[-n:]
    expected = [sum(np.prod(np.delete(values[: j + 1], i)) for j in range(i, n)) for i in range(n)]
    assert_close(value_and_gradient(np.cumprod, values, np.float64)[1], np.array(expected), 1e-12)


@pytest.mark.parametrize("shape, axis", [((40_000,), 0), ((33, 3), 0), ((2, 3, 150), -1)])
def test_a_running_logsumexp_spans_any_range(device, shape, axis, float64):
    torch = pytest.importorskip("torch")
    values, dy = 900 * np.random.randn(*shape), np.random.randn(*shape)
    x, reference = rm.Variable(values), torch.tensor(values, requires_grad=True)
    y = np.logaddexp.accumulate(x, axis)
    torch.logcumsumexp(reference, axis).backward(torch.tensor(dy))
    assert_close(y, np.logaddexp.accumulate(values, axis), 1e-12)
    assert_close(y.grad(dy).get(x), reference.grad.numpy(), 1e-9)


def test_a_running_logsumexp_of_infinite_terms(device):
    y, dx = value_and_gradient(np.logaddexp.accumulate, [-INF] * 10 + [0, -INF, 0])
    np.testing.assert_allclose(y, [-INF] * 10 + [0, 0, np.log(2)], 1e-6)
    np.testing.assert_allclose(dx, [10] + [0] * 9 + [2.5, 0, 0.5], 1e-6)
    y = np.logaddexp.accumulate(rm.Node([1.0] * 10 + [INF, 0, INF, np.nan, 1]))
    np.testing.assert_array_equal(y.as_ndarray()[10:], [INF, INF, INF, np.nan, np.nan])
    _, dx = value_and_gradient(lambda x: np.logaddexp.accumulate(x)[:2], [0.0] * 10 + [INF])
    np.testing.assert_allclose(dx, [1.5, 0.5] + [0] * 9, 1e-6)


def test_a_running_logsumexp_of_a_ramp_does_not_drift(device):
    ramp = np.arange(50_000, dtype=np.float32) / 1e5
    expected = np.logaddexp.accumulate(ramp.astype(np.float64))
    np.testing.assert_allclose(np.logaddexp.accumulate(rm.Node(ramp)).as_ndarray(), expected, 1e-6)


# ---- Limits ----


@both_passes
def test_a_wholly_masked_row_inside_a_log_sum(device, create_graph):
    def nested(x):
        return rm.logsumexp(rm.logsumexp(x, 1))

    y, dx = value_and_gradient(nested, [[-INF, -INF], [0, 0]], create_graph=create_graph)
    assert_close(y, np.log(2))
    assert dx.tolist() == [[0, 0], [0.5, 0.5]]


def test_second_derivatives_beside_a_wholly_masked_row(device):
    x = rm.Variable([[-INF, -INF], [0, 0]])
    dx = rm.logsumexp(rm.logsumexp(x, 1)).grad(create_graph=True).get(x)
    assert_close(dx[1, 0].grad().get(x), np.array([[0, 0], [0.25, -0.25]]))


@pytest.mark.parametrize(
    "function",
    [rm.gelu, lambda x: rm.gelu(x, True), rm.swish, rm.mish, rm.softplus, rm.softsign, rm.sigmoid],
)
def test_activations_are_straight_at_infinity(device, function):
    x = rm.Variable([-INF, INF, -1e20, 1e20])
    slope = rm.sum(function(x)).grad(create_graph=True).get(x)
    assert_close(rm.sum(slope).grad().get(x), np.zeros(4))


@both_passes
@pytest.mark.parametrize(("dtype", "far"), [(np.float16, 1000), (np.float32, 1e20)])
def test_the_slope_of_tanh_gelu_far_from_zero(device, dtype, far, create_graph):
    y, dx = value_and_gradient(
        lambda x: rm.gelu(x, True), [-far, far], dtype, create_graph=create_graph
    )
    assert y.dtype == dtype and y.tolist() == [0, dtype(far)] and dx.tolist() == [0, 1]


def test_sigmoid_cross_entropy_of_certain_logits(device):
    y, dx = value_and_gradient(lambda x: rm.sgce(x, [[0, 1, 1]]), [[-INF, INF, 0]])
    assert_close(y, np.log(2))
    assert dx.tolist() == [[0, 0, -0.5]]


def test_the_gradient_of_a_norm_below_one_at_a_zero(device):
    _, dx = value_and_gradient(lambda x: np.linalg.norm(x, 0.5), [0, 1, 4])
    assert_close(dx, np.array([0, 3, 1.5]))


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_an_infinite_gradient_stops_where_the_function_is_flat(device):
    for flat in rm.relu, rm.relu6, lambda x: np.maximum(x, 0), lambda x: np.clip(x, 0, 9):
        assert value_and_gradient(lambda x, f=flat: np.sqrt(f(x)), [-1, 4])[1].tolist() == [0, 0.25]


@pytest.mark.parametrize("target", [np.ones((3, 1)), np.zeros(3, int)], ids=["targets", "labels"])
def test_cross_entropy_of_one_class_is_loud(target):
    with pytest.warns(rm.GradientWarning, match="one class.*sigmoid_cross_entropy"):
        rm.smce(rm.Variable(np.ones((3, 1))), target)


# ---- What a mask hides ----

SEEN = np.array([[True], [False], [True]])
SOFT = np.array([[0.25, 0.75], [0, 0], [1, 0]])
HIDING = {
    "where": lambda x: np.where(SEEN, x, 0),
    "index": lambda x: x[SEEN[:, 0]],
    "index_set": lambda x: rm.index_set(x, 1, 0),
    "sum": lambda x: np.sum(x, 0, where=SEEN),
    "mean": lambda x: np.mean(x, 0, where=SEEN),
    "std": lambda x: np.std(x, 0, where=SEEN),
    "prod": lambda x: np.prod(x, 0, where=SEEN),
    "max": lambda x: np.max(x, 0, where=SEEN, initial=-9),
    "lookup": lambda x: rm.lookup([0, 2], x),
    "select_item": lambda x: rm.select_item(x.T, [0, 2]),
    "softmax": lambda x: rm.softmax(x)[::2, 0],
    "log_softmax": lambda x: rm.log_softmax(x)[::2, 0],
    "logsumexp": lambda x: rm.logsumexp(x, 1)[::2],
    "labels": lambda x: rm.smce(x, [1, -1, 0], ignore_label=-1),
    "smoothed labels": lambda x: rm.smce(
        x, [1, -1, 0], False, label_smoothing=0.1, ignore_label=-1
    ),
    "targets": lambda x: rm.smce(x, SOFT),
    "cross_entropy": lambda x: rm.cross_entropy(x, SOFT),
    "bias": lambda x: rm.attention(
        x[None, None, :1], x[None, None, [0, 0, 2]], x[None, None], bias=np.array([0, -INF, 0])
    ),
}


@both_passes
@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("name", HIDING)
def test_what_is_hidden_leaves_no_trace(device, name, create_graph):
    values = np.array([[1.0, 2], [3, 4], [5, 7]])
    expected = value_and_gradient(HIDING[name], values)
    for hidden in NAN, INF, -INF:
        values[1] = hidden
        actual = value_and_gradient(HIDING[name], values, create_graph=create_graph)
        for a, b in zip(actual, expected, strict=True):
            assert_close(a, b)


def test_a_batch_that_is_wholly_ignored(device):
    y, dx = value_and_gradient(lambda x: rm.smce(x, [7, 7], ignore_label=7), np.full((2, 3), NAN))
    assert y == 0 and not dx.any()


def test_dropout_drops_nan_too(backend):
    y, _ = value_and_gradient(rm.dropout, np.full(5000, NAN))
    assert 0.4 < (y == 0).mean() < 0.6


@pytest.mark.parametrize("b", [3.0, -3.0, np.inf, -np.inf])
def test_a_remainder_of_zero_has_the_sign_of_the_divisor(device, b):
    a = np.tile(np.float32([-6, -4, -0.0, 0, 4, 6]), 3000)
    found = (rm.Node(a) % b).as_ndarray()
    assert found.tobytes() == (a % b).tobytes()


@pytest.mark.parametrize(("dtype", "value"), [("bfloat16", 1.125), ("float16", 1500)])
def test_pooling_adds_16_bits_in_more(device, dtype, value):
    x = rm.Variable(np.full((1, 2, 27, 27), value))
    y = rm.average_pool2d(x.astype(dtype), 14, 1)
    assert_close(y.astype(np.float32), np.full(y.shape, value), 0)
    assert_close(y.grad(1.125).get(x)[0, :, 13, 13], [1.125] * 2, 1e-2)


def test_an_infinite_score_takes_its_whole_segment(device):
    y, dx = value_and_gradient(lambda x: rm.segment_softmax(x, [0, 0, 1]), [INF, 0, 2])
    assert_close(y, [1, 0, 1])
    assert not dx.any()
