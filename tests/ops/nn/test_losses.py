"""The losses: their stability, their targets' gradients, and labels."""

import numpy as np
import pytest

import renomlike as rm

from ...helpers import assert_close


def loss_and_gradient(loss, values, *args, **kwargs):
    x = rm.Variable(values)
    y = loss(x, *args, **kwargs)
    return y, y.grad().get(x)


@pytest.mark.parametrize("target", [[[0, 1]], [1]])
def test_a_confident_mistake_costs_its_whole_margin(target, device):
    """F6."""
    loss, dx = loss_and_gradient(rm.smce, [[200, 0]], target)
    assert_close(loss, 200)
    assert_close(dx, [[1, -1]])


def test_sigmoid_cross_entropy_has_no_cap(device):
    """F6."""
    loss, dx = loss_and_gradient(rm.sgce, [[200, -200, 200]], [[0, 1, 1]])
    assert_close(loss, 400)
    assert_close(dx, [[1, -1, 0]])


def test_cross_entropy_gradient_is_finite_at_zero(device):
    """F6."""
    assert_close(loss_and_gradient(rm.cross_entropy, [[0, 1]], [[0, 1]])[1], [[0, -1]])


def test_targets_need_not_sum_to_one(device):
    """F6."""
    assert_close(loss_and_gradient(rm.smce, [[0, 0]], [[3, 1]])[1], [[-1, 1]])


def test_the_target_gets_its_gradient_from_every_path(device):
    """F5."""
    t = rm.Variable([[1.0]])
    assert_close((rm.mse(np.array([[4.0]]), t) + rm.sum(10 * t)).grad().get(t), [[7]])


@pytest.mark.parametrize("target", [[[0, 1, 0]], [1]])
def test_a_masked_class_changes_nothing(target, device):
    loss, dx = loss_and_gradient(rm.smce, [[-np.inf, 1e8, 1e8]], target)
    assert_close(loss, np.log(2))
    assert_close(dx, [[0, -0.5, 0.5]])


@pytest.mark.parametrize(("clip", "expected"), [(1, [-1, 0.5, 1]), ((-2, 0.25), [-2, 0.25, 0.25])])
def test_clipped_error_clips_the_gradient_but_not_the_value(clip, expected, device):
    x = rm.Variable([[-3], [0.25], [3]])
    loss = rm.ClippedMeanSquaredError(clip)(x, np.zeros((3, 1)))
    assert_close(loss, 18.0625 / 6)
    assert_close((2 * loss).grad().get(x), np.array(expected)[:, None] / 3)


def test_labels_equal_one_hot_targets(device):
    x, labels = np.random.randn(2, 3, 2, 2), np.random.randint(3, size=(2, 2, 2))
    loss = rm.SoftmaxCrossEntropy(label_smoothing=0.1)
    one_hot = loss_and_gradient(loss, x, np.eye(3)[labels].transpose(0, 3, 1, 2))
    for actual, expected in zip(loss_and_gradient(loss, x, labels), one_hot, strict=True):
        assert_close(actual, expected)


def test_smoothing_and_ignoring_follow_pytorch(device):
    torch = pytest.importorskip("torch")
    x, labels = np.random.randn(21, 8), np.random.randint(8, size=21)
    labels[::3] = -100
    theirs = torch.tensor(x, requires_grad=True)
    expected = torch.nn.functional.cross_entropy(theirs, torch.tensor(labels), label_smoothing=0.2)
    expected.backward()
    loss, dx = loss_and_gradient(rm.smce, x, labels, label_smoothing=0.2, ignore_label=-100)
    assert_close(loss, expected.item())
    assert_close(dx, theirs.grad.numpy())


def test_pixels_are_summed_where_pytorch_averages_them():
    torch = pytest.importorskip("torch")
    x, labels = np.random.randn(2, 3, 4, 5), np.random.randint(3, size=(2, 4, 5))
    expected = torch.nn.functional.cross_entropy(torch.tensor(x), torch.tensor(labels))
    assert_close(rm.smce(x, labels) / (4 * 5), expected.item())


def test_a_nan_logit_reaches_the_loss(device):
    assert np.isnan(float(rm.smce([[0, np.nan, 1]], [0])))


def test_a_batch_of_padding_gives_zero(device):
    loss, dx = loss_and_gradient(rm.smce, np.ones((2, 8)), [-1, -1], ignore_label=-1)
    assert_close(loss, 0, 0)
    assert_close(dx, np.zeros((2, 8)), 0)


def test_changing_the_labels_later_does_not_count(device):
    x, labels = rm.Variable([[0, 0]]), np.array([1])
    loss = rm.smce(x, labels)
    labels[0] = 0
    assert_close(loss.grad().get(x), [[0.5, -0.5]])


@pytest.mark.gpu
def test_float_labels_on_the_device(gpu):
    x = np.random.randn(3, 8)
    assert_close(rm.smce(x, rm.Node([0, 7, 2]) * 1), rm.smce(x, [0, 7, 2]))
    for bad in (8, -1, 0.5, np.nan):
        with pytest.raises(IndexError, match="size 8"):
            float(rm.smce(x, rm.Node([0, bad, 2]) * 1))


@pytest.mark.gpu
def test_more_rows_than_blocks_from_16_bit_logits(gpu, monkeypatch):
    monkeypatch.setattr("renomlike.cuda.kernels.softmax._MOST_BLOCKS", 3)
    x, labels = np.random.randint(-8, 8, (100, 8)), np.random.randint(8, size=100)
    loss, dx = loss_and_gradient(lambda x: rm.smce(x.astype("bfloat16"), labels), x)
    assert loss.dtype == np.float32
    with rm.cuda.disable_cuda():
        expected = loss_and_gradient(rm.smce, x, labels)
    assert_close(loss, expected[0])
    assert_close(dx * 100, expected[1] * 100, 1e-2)


@pytest.mark.parametrize("label", ["pad", [0, 1], 0.5])
def test_ignore_label_is_one_int(label):
    with pytest.raises(TypeError, match="ignore_label"):
        rm.softmax_cross_entropy(np.ones((2, 3)), [0, 1], ignore_label=label)
