"""`vmap` against a Python loop."""

import operator
import sys

import numpy as np
import pytest

import renomlike as rm
from renomlike.core import dispatch
from renomlike.scipy import signal, special
from renomlike.transforms.batching import rules

from ..helpers import assert_close
from ..ops.cases import all_cases, as_tuple

RNG = np.random.default_rng(0)
X, W = RNG.standard_normal((4, 5, 3)), RNG.standard_normal((3, 2))
IDS = RNG.integers(0, 3, (4, 5))


def looped(fun, *batches):
    results = [as_tuple(fun(*example)) for example in zip(*batches, strict=True)]
    return [np.stack([rm.to_value(y) for y in column]) for column in zip(*results, strict=True)]


def assert_all_close(actual, expected, tol=1e-9):
    for a, b in zip(as_tuple(actual), expected, strict=True):
        assert_close(a, b, tol)


@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
def test_every_op_maps_with_its_gradients(case, device, float64):
    arrays = max(case.inputs(), key=lambda arrays: arrays[0].size)
    batches = [np.stack([array, array * 0.75]) for array in arrays]

    def with_gradients(*inputs):
        outputs, pullback = rm.vjp(lambda *xs: as_tuple(case.op(*xs)), *inputs)
        return (*outputs, *pullback(outputs))

    assert_all_close(rm.vmap(with_gradients)(*batches), looped(with_gradients, *batches))
    for mapped in range(len(arrays) * (len(arrays) > 1)):

        def of_one(x, mapped=mapped):
            return as_tuple(case.op(*map(rm.Node, arrays[:mapped]), x, *arrays[mapped + 1 :]))

        expected = looped(of_one, map(rm.Node, batches[mapped]))
        assert_all_close(rm.vmap(of_one)(batches[mapped]), expected)


def test_a_function_that_fails_is_not_run_again():
    def pick(table, i):
        table *= 2
        return table[i]

    table = np.ones(3)
    with pytest.raises(IndexError):
        rm.vmap(pick, (None, 0))(table, IDS)
    assert_close(table, [2, 2, 2])


def test_axes_follow_the_nesting(device):
    def fun(given, scale):
        return {"product": given["x"] @ given["w"] * scale, "same": given["w"]}

    found = rm.vmap(fun, ({"x": 1, "w": None}, None), {"product": -1, "same": None})(
        {"x": X, "w": W}, 2.0
    )
    assert_close(found["product"], np.einsum("abc,cd->adb", X, W) * 2, 1e-12)
    assert_close(found["same"], W)
    assert found["product"].dtype == np.float64
    assert type(found["product"]) is np.ndarray


def test_nested_maps_make_all_pairs_and_run_the_function_once(device):
    calls = []

    def distance(a, b):
        calls.append(a.shape)
        return np.linalg.norm(a - b)

    found = rm.vmap(rm.vmap(distance, (None, 0)), (0, None))(X[0], X[1, :4])
    assert_close(found, np.linalg.norm(X[0][:, None] - X[1, :4], axis=-1), 1e-12)
    assert calls == [(3,)]


def test_each_example_gets_its_own_draws(device):
    dropped = rm.vmap(lambda x: rm.dropout(x, 0.5))(np.ones((2, 200)))
    assert 20 < np.sum(dropped[0] != dropped[1]) < 180


MODELS = {
    "dense": (lambda: [rm.Dense(4), rm.LayerNorm(), rm.gelu], (3,)),
    "convolutional": (
        lambda: [
            rm.Conv2d(4, padding=1),
            rm.GroupNormalize(group=2),
            rm.MaxPool2d(2, stride=2),
            rm.Flatten(),
        ],
        (2, 4, 4),
    ),
    "attention": (lambda: [rm.MultiHeadAttention(2, causal=True), rm.Flatten()], (3, 4)),
    "recurrent": (lambda: [rm.SequenceLstm(3), lambda y: y[0], rm.Flatten()], (4, 2)),
}


@pytest.mark.parametrize("name", MODELS)
def test_gradients_per_sample(name, device, float64):
    layers, shape = MODELS[name]
    model = rm.Sequential([*layers(), rm.Dense(3)])
    x, labels = RNG.standard_normal((5, *shape)), IDS[0]
    model(x)

    def loss(model, x, label):
        return rm.softmax_cross_entropy(model(x[None]), label[None])

    found = rm.vmap(rm.grad(loss), (None, 0, 0))(model, x, labels)
    for i in range(5):
        with model.train():
            grads = loss(model, x[i], labels[i]).grad()
        for key, weight in model.parameters().items():
            assert_close(found[key][i], grads.get(weight), 1e-9)


def test_shared_matrices_on_either_side_have_gradients_per_sample(device, float64):
    def slopes(w, x):
        return rm.grad(lambda w: np.sum(np.sin(w @ np.sin(x @ w).T)) + np.sum(X[0] @ w))(w)

    def size(each):
        return rm.grad(lambda w: np.sum(each(w) ** 2))(W)

    mapped = rm.vmap(slopes, (None, 0))
    assert_all_close(mapped(W, X), looped(lambda x: slopes(W, x), X))
    assert_close(
        size(lambda w: mapped(w, X)), size(lambda w: np.stack([slopes(w, x) for x in X])), 1e-9
    )
    assert_all_close(rm.vmap(mapped, (0, None))(np.stack([W, -2 * W]), X)[1], [mapped(-2 * W, X)])


@pytest.mark.gpu
def test_captured_outer_products_are_fresh_in_each_call(gpu):
    w = RNG.standard_normal((256, 256)).astype(np.float32) / 16
    step = rm.capture(rm.vmap(rm.grad(lambda w, x: np.sum((x @ w) ** 2) / 2), (None, 0)))
    batches = RNG.standard_normal((5, 64, 256)).astype(np.float32)
    for found, x in zip([step(w, x) for x in batches], batches, strict=True):
        assert_close(found, x[:, :, None] * (x @ w)[:, None], 1e-2)
    assert step._captured.misses == 0


def test_a_mapped_model_trains(device, float64):
    model = rm.Dense(2, input_size=3)
    gradients = []
    for run in (rm.vmap(model), lambda x: model(x.reshape(-1, 3))):
        with model.train():
            gradients.append(np.sum(run(X) ** 2).grad().get(model.params.w))
    assert_close(*gradients, 1e-10)


class Cube(rm.Op):
    @staticmethod
    def forward(xp, x):
        return xp.cumsum(x**3, 0)

    @staticmethod
    def gradients(xp, dy, y, x):
        return (lambda: 3 * x**2 * xp.cumsum(dy[::-1], 0)[::-1],)


def test_a_users_op_is_looped_over(device):
    found = rm.vmap(rm.grad(lambda x: Cube.apply(x).sum()))(X[0])
    assert_close(found, 3 * X[0] ** 2 * [3, 2, 1], 1e-12)


@pytest.mark.parametrize(
    ("call", "error", "pattern"),
    [
        (lambda: rm.vmap(lambda x: x if x > 0 else -x)(W[0]), TypeError, r"np\.where"),
        (lambda: rm.vmap(lambda x: float(x))(W[0]), TypeError, r"np\.where"),
        (lambda: rm.vmap(lambda i: [1.0, 2.0, 3.0][i])(IDS[0]), TypeError, "vmap"),
        (lambda: rm.vmap(lambda x: x[x > 0])(X), ValueError, "one shape"),
        (lambda: rm.vmap(lambda x: np.asarray(x) * 2)(X), ValueError, r"np\.asarray"),
        (lambda: rm.vmap(lambda i: W[i])(IDS), IndexError, r"rm\.constant"),
        (lambda: rm.vmap(lambda i: np.take(W, i))(IDS), TypeError, r"rm\.constant"),
        (lambda: rm.vmap(np.add)(X, W), ValueError, r"\[4, 3\]"),
        (lambda: rm.vmap(np.sin, 3)(X), ValueError, "no axis 3"),
        (lambda: rm.vmap(np.add, (0,))(X, X), ValueError, "in_axes"),
        (lambda: rm.vmap(np.sin, 0, None)(X), ValueError, "out_axes"),
        (lambda: rm.vmap(X), TypeError, "function"),
    ],
)
def test_errors(call, error, pattern, device):
    with pytest.raises(error, match=pattern):
        call()


@pytest.mark.parametrize(
    "write",
    [
        operator.iadd,
        np.copyto,
        lambda total, x: np.add.at(total, [0, 0], x),
        lambda total, x: np.cumsum(x, 0, None, total),
    ],
)
def test_examples_cannot_share_an_array_that_is_written_to(write, monkeypatch):
    monkeypatch.setattr(dispatch, "in_place", None)  # Other tests install `compat`.
    total = np.zeros(2)
    with pytest.raises(TypeError, match=r"a = a \+ x"):
        rm.vmap(lambda x: write(total, x))(W)
    assert not total.any()


def test_a_plain_arrays_dot_is_named_as_the_cause():
    with pytest.raises(ValueError, match=r"plain\.dot"):
        rm.vmap(np.ones((2, 2)).dot)(np.ones((3, 2)))


@pytest.mark.parametrize(("kind", "lengths"), [(rm.SequenceLstm, None), (rm.SequenceGru, [3, 1])])
@pytest.mark.parametrize("argnum", [0, 1, 2], ids=["weights", "input", "state"])
def test_whole_sequences_take_no_loop(kind, argnum, lengths, device, float64, monkeypatch):
    model = kind(3, num_layers=2, bidirectional=True)
    x, h = RNG.standard_normal((16, 2, 3, 2)), RNG.standard_normal((16, 4, 2, 3))
    model(x[0])

    def loss(model, x, h):
        y, last = model(x, (h, 2 * h) if kind is rm.SequenceLstm else h, lengths)
        return np.sum(np.sin(y)) + np.sum(np.cos(last[1]) * np.arange(3))

    def gradient(x, h):
        found = rm.grad(loss, argnum)(model, x, h)
        return found if argnum else np.concatenate([each.ravel() for each in found.values()])

    expected = np.stack([*map(gradient, x[::7], h[::7])])
    monkeypatch.setattr(sys.modules[rm.vmap.__module__], "looped", None)
    assert_close(rm.vmap(gradient)(x, h)[::7], expected, 1e-12)


@pytest.mark.parametrize(
    ("layer", "loss"),
    [
        (lambda: rm.SequenceLstm(2), lambda m, x, i: m(x, lengths=i[:1] + 2)[1][0].sum()),
        (lambda: rm.Conv1d(5, 1), lambda m, x, i: rm.ctc_loss(m(x), i[None, :2] % 2 + 1)),
        (lambda: rm.Conv1d(1), lambda m, x, i: rm.unpool_by_indices(m(x), i[None, None, :1], 3)),
    ],
)
def test_gradients_for_examples_with_their_own_lengths_and_labels(layer, loss, device, float64):
    model, batch = layer(), X[:, None]
    loss(model, batch[0], IDS[0])

    def gradients(x, i):
        return tuple(rm.grad(lambda model: np.sum(loss(model, x, i) ** 2))(model).values())

    assert_all_close(rm.vmap(gradients)(batch, IDS), looped(gradients, batch, IDS))


def test_a_constant_that_was_read_from_the_examples_is_refused():
    with pytest.raises(ValueError, match="reads its memory"):
        rm.vmap(lambda a, b: np.argmax([a, b]))(np.zeros((3, 1)), np.ones((3, 1)))


@pytest.mark.parametrize(
    "layer",
    [
        lambda x: rm.max_pool2d(x, 2, 1),
        lambda x: rm.average_pool2d(x, 3, 2, 1),
        lambda x: rm.lookup(IDS, x.reshape(-1, 3)),
        lambda x: rm.select_item(x.reshape(4, -1), IDS[:, 0]),
    ],
)
def test_gradient_passes_are_not_looped_over(layer, device, float64, monkeypatch):
    def fun(x):
        return np.sum(np.sin(layer(x)))

    x = RNG.standard_normal((2, 2, 3, 3))
    steps = 1e-5 * np.eye(x.size).reshape(-1, *x.shape)
    expected = [(rm.grad(fun)(x + h) - rm.grad(fun)(x - h)) / 2e-5 for h in steps]
    monkeypatch.setattr(rules, "looped", None)
    assert_close(rm.hessian(fun)(x).reshape(steps.shape), np.stack(expected), 1e-7)


@pytest.mark.parametrize("fun", [lambda x: rm.top_k(x, 2, 0), lambda x: rm.argmax(x, 1)])
def test_the_largest_of_each_example(fun, device):
    assert_all_close(rm.vmap(fun)(X), looped(fun, X), 1e-6)


@pytest.mark.parametrize("mode", ["valid", "full"])
def test_many_short_convolutions(mode, device, float64, monkeypatch):
    gradients = rm.grad(lambda v, x: np.sum(np.convolve(x, v, mode) ** 2), (0, 1))
    v, signals = W[:, 0], RNG.standard_normal((9, 6))
    expected = looped(lambda x: gradients(v, x), signals)
    monkeypatch.setitem(rm.vmap.__globals__, "looped", None)
    assert_all_close(rm.vmap(gradients, (None, 0))(v, signals), expected)


@pytest.mark.parametrize(
    "fun",
    [
        lambda x: np.linalg.pinv(x),
        lambda x: np.concatenate(np.linalg.lstsq(x[:, :2], x[:, 2])[:2]),
        lambda x: np.polyfit(x[:, 0], x[:, 1], 2),
        lambda x: np.nanmax(x) + np.nanstd(x) + x[np.nanargmin(x[:, 0])],
        lambda x: np.all(x > -1, keepdims=True) * x,
        lambda x: np.isclose(x, x[0], atol=0.5) * x,
        lambda x: np.partition(x, 1, 0)[1] + x[np.argpartition(x[:, 0], 2)[2]],
        lambda x: signal.convolve(x[0], x[:, 0]),
        lambda x: signal.correlate(x, W, "valid"),
        lambda x: signal.convolve2d(x, x[:2, :2], "same"),
        lambda x: special.softmax((x > 0) * 2) * x,
    ],
)
def test_functions_that_need_no_loop(fun, device, float64, monkeypatch):
    def with_gradient(x):
        y, pullback = rm.vjp(fun, x)
        return y, *pullback(y)

    batch = RNG.standard_normal((20, 5, 3))
    expected = looped(with_gradient, batch)
    monkeypatch.setitem(rm.vmap.__globals__, "looped", None)
    assert_all_close(rm.vmap(with_gradient)(batch), expected)


def test_least_squares_of_which_one_lacks_rank(device):
    a = np.stack([W, W[:, [0, 0]]])
    found = rm.vmap(lambda a: np.linalg.lstsq(a, W[:, 1])[::2])(a)
    assert_all_close(found, looped(lambda a: np.linalg.lstsq(a, W[:, 1])[::2], a))


@pytest.mark.parametrize("mode", ["full", "same"])
def test_a_tap_that_is_nan_reaches_only_the_results_that_it_lies_on(mode, device, float64):
    signals, taps = X[..., 0], np.array([np.nan, 2, np.inf])
    expected = [np.convolve(signal, taps, mode) for signal in signals]
    np.testing.assert_allclose(rm.vmap(lambda x: np.convolve(x, taps, mode))(signals), expected)
    np.testing.assert_allclose(np.convolve(taps, rm.Node(signals[0]), mode).tolist(), expected[0])


def unpooled(x):
    peaks, means = rm.max_poolnd(x, 2, 2), rm.average_poolnd(x, 2, 2)
    rm.average_poolnd(x[..., 1:], 2, 2)  # A later one of the same shape is not in the history.
    places = rm.unpool_by_indices(peaks, rm.pool_indices(peaks), 5)
    shared = rm.max_unpoolnd(np.ones(peaks.shape), peaks) + rm.average_unpoolnd(peaks, means)
    return rm.max_unpoolnd(means, peaks) * places + shared * rm.average_unpoolnd(means**2)


def test_unpooling(device, float64, monkeypatch):
    images = RNG.standard_normal((3, 2, 2, 3, 5))
    slopes = rm.grad(lambda x: np.sum(unpooled(x) ** 2))
    expected = np.stack([looped(slopes, group)[0] for group in images])
    monkeypatch.setattr(rules, "looped", None)
    assert_close(rm.vmap(slopes)(images[0]), expected[0])
    assert_close(rm.vmap(rm.vmap(slopes))(images), expected)
