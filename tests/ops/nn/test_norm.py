"""Normalisation layers: their state, hard inputs, and the sizes at which the kernels change."""

import copy

import numpy as np
import pytest

import renomlike as rm
from renomlike.cuda.cudnn.batch_norm import api
from renomlike.cuda.runtime.binding import Refused

from ...helpers import assert_close, record_launches
from ..cases.norm import channels_last, per_channel, standardize


def randn(*shape):
    return np.random.randn(*shape).astype(np.float32)


def train_on(layer, x):
    with layer.train():
        return layer(x)


def results(layer, x, dy, layout=lambda x: x):
    """The output, then the gradients of x and of the parameters."""
    x = rm.Variable(x)
    y = train_on(layer, layout(x))
    grads = y.grad(dy)
    return [rm.to_value(v) for v in (y, *map(grads.get, (x, *layer.params.values())))]


def assert_all_close(actual, expected, tol):
    for a, b in zip(actual, expected, strict=True):
        assert_close(a, b, tol)


LAYOUTS = pytest.mark.parametrize("layout", [lambda x: x, channels_last], ids=["nchw", "nhwc"])


@LAYOUTS
def test_running_statistics_move_only_when_a_graph_is_recorded(device, layout):
    layer = rm.BatchNormalize(mode="feature", momentum=0.3)
    batches = [randn(3, 8, 4, 5) + shift for shift in (1, 2)]
    layer(layout(rm.Node(batches[0])))
    with rm.no_grad():
        train_on(layer, batches[0])
    assert (layer._mov_mean, layer._mov_std) == (0, 0)

    mean = variance = 0
    for x in batches:
        train_on(layer, layout(rm.Node(x)))
        mean = 0.7 * mean + 0.3 * x.mean((0, 2, 3), keepdims=True)
        variance = 0.7 * variance + 0.3 * x.var((0, 2, 3), keepdims=True, ddof=1)
        # np.asarray reads host memory with no hook.
        assert_close(np.asarray(layer._mov_mean), mean)
        assert_close(np.asarray(layer._mov_std), variance)

    layer.set_models(inference=True)
    x = batches[0][:1]
    expected = (x - mean) / np.sqrt(variance + 1e-5) * layer.params.w.as_ndarray()
    assert_close(train_on(layer, layout(rm.Node(x))), expected)
    assert_close(layer._mov_mean, mean)


def test_a_recorded_input_moves_the_statistics_outside_train(device):
    layer, x = rm.BatchNormalize(momentum=1), randn(4, 3)
    layer(rm.Variable(x))
    assert_close(layer._mov_mean, x.mean(0, keepdims=True))


def test_statistics_can_be_assigned_and_what_was_read_stays(device):
    layer, x = rm.BatchNormalize(momentum=0.5), randn(4, 3)
    layer._mov_mean = np.array([2, 4, 6])
    train_on(layer, x)
    kept, expected = layer._mov_mean, [[1, 2, 3]] + x.mean(0) / 2
    train_on(layer, x)
    assert_close(kept, expected)

    layer._mov_mean, layer._mov_std = kept, 4
    layer._mov_mean *= 2
    with pytest.raises(ValueError, match=r"_mov_std is \(2,\) but w is \(1, 3\)"):
        layer._mov_std = [1, 2]
    with pytest.raises(ValueError, match="read-only"):
        layer._mov_std[0] = 1
    assert_close(layer._mov_mean, 2 * expected)
    assert_close(layer._mov_std, [[4, 4, 4]])
    assert list(layer.values()[2]) == ["_mov_mean", "_mov_std", "_epsilon", "_mode"]


def test_a_copy_has_its_own_statistics_and_a_rebuilt_layer_starts_again(device):
    layer, x = rm.BatchNormalize(momentum=1), randn(4, 3)
    train_on(layer, x)
    twin = copy.deepcopy(layer)
    train_on(twin, x + 1)
    assert_close(twin._mov_mean - layer._mov_mean, np.ones((1, 3)))
    layer.params = {}
    train_on(layer, x[:, :2])
    assert_close(layer._mov_mean, x[:, :2].mean(0, keepdims=True))


def test_an_empty_batch_changes_nothing(device):
    layer = rm.BatchNormalize(mode="feature")
    train_on(layer, randn(3, 2, 4, 4))
    before = layer._mov_mean, layer._mov_std
    y, dx, dw, db = results(layer, randn(0, 2, 4, 4), randn(0, 2, 4, 4))
    assert y.shape == dx.shape == (0, 2, 4, 4)
    assert_all_close([dw, db], np.zeros((2, 1, 2, 1, 1)), 0)
    assert_all_close([layer._mov_mean, layer._mov_std], before, 0)


def test_modes_are_honoured_or_refused():
    """F8."""
    for mode in ("feature", rm.BATCH_NORMALIZE_FEATUREMAP):
        layer = rm.BatchNormalize((3, 4, 4), mode=mode)
        assert (layer._mode, layer.params.w.shape) == (1, (1, 3, 1, 1))
    assert rm.BatchNormalize((3, 4, 4)).params.w.shape == (1, 3, 4, 4)
    for mode in ("features", 3, None):
        with pytest.raises(ValueError, match="mode must be"):
            rm.BatchNormalize(mode=mode)


def test_inference_has_exact_gradients_even_if_the_statistics_move_on(device):
    """F4."""
    layer, x, dy = rm.BatchNormalize((3,), epsilon=0), rm.Variable(randn(4, 3)), randn(4, 3)
    layer._mov_mean, layer._mov_std, layer.inference = 1, 4, True
    y = train_on(layer, x)
    layer.inference = False
    train_on(layer, x)
    grads = y.grad(dy)
    assert_close(grads.get(x), dy * layer.params.w.as_ndarray() / 2)
    assert_close(grads.get(layer.params.w), (dy * (x.as_ndarray() - 1) / 2).sum(0)[None])


def test_weight_normalize_takes_an_input_size():
    """F9."""
    shapes = {k: v.shape for k, v in rm.WeightNormalize(2, input_size=(3,)).params.items()}
    assert shapes == {"w": (3, 2), "gain": (1, 2), "bias": (1, 2)}


def test_gradients_are_exact_where_a_norm_is_zero(device, float64):
    """F4, at the inputs that a ReLU leaves."""
    x, dy = np.zeros((1, 3, 1, 1)), np.array([1.0, 2, 6]).reshape(1, 3, 1, 1)
    assert_close(results(rm.L2Norm(2), x, dy)[1], 2e5 * dy)
    assert_close(results(rm.LayerNormalize(2), x, dy)[1], 2e5 * (dy - 3))


@LAYOUTS
def test_a_large_mean_or_an_outlier_does_not_cancel_the_variance(device, layout):
    x = randn(16, 8, 12, 12)
    x[:, :4] += 1000
    x[0, 4:, 0, 0] = 1e4
    layer = rm.BatchNormalize(mode="feature", initializer=rm.Constant(1), momentum=1)
    assert_close(train_on(layer, layout(rm.Node(x))), per_channel(x.astype(float), 1), 1e-4)
    variance = x.astype(float).var((0, 2, 3), ddof=1)
    np.testing.assert_allclose(layer._mov_std.as_ndarray().ravel(), variance, 1e-3)
    rows = x[:, :4].reshape(16, -1)
    assert_close(rm.layer_norm(rows), standardize(rows.astype(float), 1), 1e-3)


@pytest.mark.parametrize("shape", [(16, 8, 12, 13), (5, 72, 7, 9)])
def test_batch_norm_of_many_rows_matches_pytorch(device, shape):
    torch = pytest.importorskip("torch")
    x, dy, layer = randn(*shape), randn(*shape), rm.BatchNormalize(shape[1:], mode="feature")
    peer = [torch.tensor(x), *(torch.tensor(p.as_ndarray().ravel()) for p in layer.params.values())]
    peer = [tensor.requires_grad_() for tensor in peer]
    y = torch.nn.functional.batch_norm(peer[0], None, None, *peer[1:], training=True)
    y.backward(torch.tensor(dy))
    expected = [y.detach().numpy(), *(tensor.grad.numpy() for tensor in peer)]
    for use_numba in (True, False):
        with rm.config.using(use_numba=use_numba):
            y, dx, dw, db = results(layer, x, dy, channels_last)
        assert_all_close([y, dx, dw.ravel(), db.ravel()], expected, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(700, 384), (5, 1000), (21, 2056), (2, 8200)])
@pytest.mark.parametrize("kind", [rm.LayerNorm, rm.RMSNorm])
def test_row_kernels_match_the_cpu_at_each_width(gpu, kind, shape):
    layer, x, dy = kind(input_size=shape[-1]), randn(*shape), randn(*shape)
    for weight in layer.params.values():
        weight.copy_from(randn(shape[-1]))
    with rm.cuda.disable_cuda():
        expected = results(layer, x, dy)
    assert_all_close(results(layer, x, dy), expected, 1e-5)


@pytest.mark.gpu
def test_layer_norm_gives_the_autocast_type_and_float32_gradients(gpu):
    layer, x = rm.LayerNorm(), rm.Variable(randn(4, 24))
    with rm.autocast("bfloat16"):
        y = train_on(layer, x)
    grads = y.grad(randn(4, 24))
    assert y.dtype.name == "bfloat16"
    assert {grads.get(v).dtype.name for v in (x, *layer.params.values())} == {"float32"}


@pytest.mark.gpu
def test_batch_norm_and_relu_take_two_launches_each_way(gpu, monkeypatch):
    rm.config.set(use_cudnn=False)
    layer = rm.BatchNormalize(mode="feature")
    x, dy = channels_last(rm.Variable(randn(3, 8, 4, 5))), rm.Node(randn(3, 8, 4, 5)).to_gpu()
    x = x * 1
    x.get_gpu()
    launches = record_launches(monkeypatch)
    y = rm.relu(train_on(layer, x))
    y.get_gpu()
    assert launches == ["batch_statistics", "evaluate"]
    y.grad(dy).get(x).get_gpu()
    assert launches[launches.index("batch_gradients") :] == ["batch_gradients", "evaluate"]


@pytest.mark.gpu
@LAYOUTS
def test_statistics_advance_and_can_be_assigned_between_replays(gpu, layout):
    def run(wrap):
        layer = rm.BatchNormalize(mode="feature", momentum=0.25, initializer=rm.Constant(1))
        step, seen = wrap(lambda x: rm.sum(train_on(layer, layout(x))).grad() and None), []
        for count in range(8):
            if count == 4:
                layer._mov_mean = 10
            layer._momentum = 0.5 if count > 5 else 0.25
            step(rm.Node(np.full((3, 8, 4, 5), count)))
            seen.append(layer._mov_mean)
        return seen

    assert_all_close(run(rm.capture), run(lambda step: step), 1e-6)


@pytest.mark.gpu
def test_statistics_survive_a_change_of_device(gpu):
    layer, x = rm.BatchNormalize(momentum=0.5), randn(4, 3)
    for on_gpu in (True, False, True):
        with rm.cuda.use_cuda(on_gpu):
            train_on(layer, x)
    assert_close(layer._mov_mean, 0.875 * x.mean(0, keepdims=True))


@pytest.mark.gpu
@pytest.mark.parametrize("refused", ["ForwardTraining", "Backward"])
def test_what_cudnn_refuses_runs_on_our_kernels(gpu, monkeypatch, refused):
    def refuse(*arguments):
        raise Refused("CUDNN_STATUS_NOT_SUPPORTED")

    layer, x, dy = rm.BatchNormalize(momentum=0.5), randn(5, 3), randn(5, 3)
    expected = results(layer, x, dy)
    monkeypatch.setitem(vars(api), f"cudnnBatchNormalization{refused}", refuse)
    assert_all_close(results(layer, x, dy), expected, 1e-5)
    assert_close(layer._mov_mean, 0.75 * x.mean(0, keepdims=True))
