"""Losses and metrics do not depend on how the rows fall into batches."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import renomlike as rm

from ..helpers import assert_close


def scores(loss, size, x, y, metrics="accuracy", **options):
    same = rm.Sequential([lambda x: rm.constant(x)])
    return rm.Trainer(same, 1, loss, size, metrics=metrics, **options).evaluate(
        rm.NdarrayDistributor(x, y)
    )


def by_token(logits, labels):
    return rm.smce(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1), ignore_label=0)


def transposed(logits, labels):
    return rm.smce(logits.transpose(0, 2, 1), labels, ignore_label=0) / labels.shape[1]


def by_hand(logits, labels):
    picked = np.take_along_axis(logits, labels[..., None], -1)[..., 0]
    losses = np.log(np.exp(logits).sum(-1)) - picked
    return [losses[labels != 0].mean(), (logits.argmax(-1) == labels)[labels != 0].mean()]


@pytest.mark.parametrize("size", [1, 4, 5])
def test_a_short_batch_counts_by_its_rows(size):
    targets = np.array([[0.0], [0], [0], [0], [10]])
    assert scores(rm.mse, size, np.zeros((5, 1)), targets, None) == {"loss": 10}


@given(st.integers(1, 8), st.integers(1, 4), st.sampled_from([by_token, transposed]), st.randoms())
def test_ignored_labels_count_for_nothing_in_any_batching(size, length, loss, random):
    rng = np.random.default_rng(random.getrandbits(32))
    logits, labels = rng.normal(size=(7, length, 3)), rng.integers(3, size=(7, length))
    labels[rng.random(7) < 0.5], labels[0, 0] = 0, 1
    assert_close(list(scores(loss, size, logits, labels).values()), by_hand(logits, labels), 1e-5)


@pytest.mark.parametrize("options", [{}, {"capture": True, "prefetch": True}])
def test_training_scores_count_labels_too(device, options):
    logits, labels = np.random.randn(10, 3, 3), np.random.randint(3, size=(10, 3))
    model = rm.Sequential([lambda x: x * model.gain])
    model.gain = rm.Variable(1.0)
    trainer = rm.Trainer(model, 2, by_token, 3, rm.Sgd(0), metrics="accuracy", **options)
    history = trainer.train(rm.NdarrayDistributor(logits, labels))
    assert_close(list(history.last().values()), by_hand(logits, labels), 1e-5)


LABELS = np.array([[1, 1, 2], [2, 1, 1]])
PERFECT = np.eye(3)[LABELS]


def anything(output, target):
    return rm.sum(output)


@pytest.mark.parametrize(
    ("loss", "x", "y"),
    [
        (by_token, PERFECT, LABELS),
        (transposed, PERFECT, LABELS),
        (rm.smce, PERFECT, PERFECT),
        (anything, PERFECT[:, :2], LABELS[:, :2]),
        (anything, PERFECT[:, :2].swapaxes(1, 2), LABELS[:, :2]),
        (lambda y, t: by_token(y[:, :-1], t[:, 1:]), np.roll(PERFECT, -1, 1), LABELS),
    ],
)
@pytest.mark.filterwarnings("error")
def test_accuracy_finds_the_classes(loss, x, y):
    assert scores(loss, 2, x, y)["accuracy"] == 1


@pytest.mark.parametrize("loss", [anything, rm.smce])
def test_accuracy_is_loud_if_it_cannot_tell(loss):
    with pytest.warns(UserWarning, match="also fits the last axis"):
        scores(loss, 2, PERFECT, LABELS)


def test_a_metric_may_give_a_total_and_a_count():
    def recall(output, target):
        return np.sum((output > 0) & (target > 0)), np.sum(target > 0)

    x, y = np.array([[1.0], [0], [0], [0], [1]]), np.array([[1.0], [1], [0], [0], [1]])
    assert scores(rm.mse, 2, x, y, [recall])["recall"] == 2 / 3


def test_the_remainder_of_accumulated_batches_is_applied(device):
    def trained(size, accumulate):
        rm.set_renom_seed(0)
        opt = rm.Adam(0.1, accumulate=accumulate)
        trainer = rm.Trainer(rm.Dense(2), 2, rm.smce, size, opt, capture=True)
        trainer.train(rm.NdarrayDistributor(np.random.randn(6, 3), np.arange(6) % 2))
        return trainer.model.params.w

    assert_close(trained(2, 4), trained(6, 1), 1e-5)


def test_accuracy_of_several_labels_for_a_sample_is_loud():
    y = np.array([[1.0, 1, 0], [0, 1, 1]])
    with pytest.warns(UserWarning, match="marks several"):
        scores(rm.sigmoid_cross_entropy, 2, y - 0.5, y)


def test_a_test_set_leaves_no_state_in_a_cell():
    x = np.random.randn(8, 3)

    def trained(*test):
        np.random.seed(0)
        trainer = rm.Trainer(rm.Lstm(3), 2, rm.mse, 4, rm.Sgd(), shuffle=False, progress=False)
        trainer.train(rm.NdarrayDistributor(x, x), *test)
        return trainer.model.params.w

    assert_close(trained(rm.NdarrayDistributor(x + 9, x)), trained())
