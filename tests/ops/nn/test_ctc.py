"""The CTC loss beside PyTorch's."""

import numpy as np
import pytest

import renomlike as rm

from ...helpers import assert_close


def batch(samples, frames, classes, longest, blank=0):
    x = np.random.randn(samples, frames, classes)
    targets = np.random.choice(np.delete(np.arange(classes), blank), (samples, longest))
    heard = np.random.randint(frames // 2, frames + 1, samples)
    return x, targets, heard, np.random.randint(0, longest + 1, samples)


def loss_and_gradient(x, *args, **kwargs):
    x = rm.Variable(x)
    loss = rm.ctc_loss(x, *args, **kwargs)
    return loss, rm.sum(loss).grad().get(x)


@pytest.mark.parametrize(
    ("sizes", "blank", "reduction"),
    [((16, 9, 3, 6), 0, "none"), ((5, 30, 7, 8), 6, "sum"), ((2, 700, 20, 270), 3, "mean")],
)
def test_matches_pytorch(device, sizes, blank, reduction):
    torch = pytest.importorskip("torch")
    x, *rest = batch(*sizes, blank)
    peer = torch.tensor(x).log_softmax(2).requires_grad_()
    options = {"blank": blank, "reduction": reduction, "zero_infinity": True}
    expected = torch.nn.functional.ctc_loss(
        peer.transpose(0, 1), *map(torch.tensor, rest), **options
    )
    expected.sum().backward()
    for given in x, peer.detach().numpy():
        loss, dx = loss_and_gradient(given, *rest, **options)
        assert_close(loss, expected.detach().numpy())
        assert_close(dx, peer.grad.numpy())


def test_a_target_that_does_not_fit_leaves_the_others_alone(device):
    x = np.random.randn(3, 2, 3)
    x[2, :, 2] = -np.inf
    loss, dx = loss_and_gradient(x, [[1, 2], [1, 1], [1, 2]], reduction="none")
    alone = loss_and_gradient(x[:1], [[1, 2]], reduction="none")
    assert_close(loss, np.r_[rm.to_value(alone[0]), np.inf, np.inf])
    assert_close(dx, np.concatenate([rm.to_value(alone[1]), np.zeros((2, 2, 3))]))


def test_padding_may_hold_anything(device):
    x, targets, heard, spelt = batch(4, 12, 5, 3)
    expected = loss_and_gradient(x, targets, heard, spelt)
    x[np.arange(12) >= heard[:, None]] = np.nan
    targets[np.arange(3) >= spelt[:, None]] = -100
    for a, b in zip(loss_and_gradient(x, targets, heard, spelt), expected, strict=True):
        assert_close(a, b)


def test_nan_in_a_frame_that_counts_shows(device):
    x = np.zeros((1, 3, 2))
    x[0, 1] = np.nan
    assert np.isnan(rm.ctc_loss(x, [[1]], zero_infinity=True).item())


def test_no_labels_no_frames_and_no_samples(device):
    x, nothing = np.zeros((2, 3, 2)), np.zeros((2, 0), int)
    assert_close(rm.ctc_loss(x, nothing, [3, 0], reduction="none"), np.log([8, 1]))
    assert rm.ctc_loss(x[:, :0], [[1], [1]], reduction="none").tolist() == [np.inf] * 2
    assert loss_and_gradient(x[:0], nothing[:0], reduction="sum")[0].item() == 0


@pytest.mark.gpu
def test_a_replay_follows_new_targets_and_lengths(gpu):
    w = rm.Variable(np.ones(5))

    def step(x, *rest):
        loss = rm.ctc_loss(x * w, *rest)
        return loss, loss.grad().get(w)

    captured = rm.capture(step)
    for _ in range(5):
        given = batch(4, 20, 5, 4)
        for a, b in zip(captured(*given), step(*given), strict=True):
            assert_close(a, b)
    assert captured._captured.misses == 0
