"""Resuming a run whose handlers, data or weights reach beyond the usual."""

import warnings

import numpy as np
import pytest

import renomlike as rm

from .test_trainer import DATA, X, Y, make, weights


class Sampler:
    def batch(self, batch_size, shuffle):
        for _ in range(4):
            rows = np.random.choice(len(X), batch_size)
            yield X[rows], Y[rows]


def freeze(trainer):
    trainer.model[0].set_prevent_update(trainer.epoch < 2)


def shorten(trainer):
    trainer.train_distributor = DATA[trainer.epoch :]


@pytest.mark.parametrize(("data", "handler"), [(DATA, freeze), (DATA, shorten), (Sampler(), None)])
def test_a_run_resumed_within_an_epoch_equals_an_unbroken_one(tmp_path, data, handler):
    def build(seed, **options):
        return make(3, seed, 0.3, events={"start_epoch": handler} if handler else {}, **options)

    whole = build(1)
    whole.train(data)
    broken = build(1, checkpoint=tmp_path / "run.h5", checkpoint_every=1)
    broken.events.updated = lambda t: 1 / ((t.epoch, t.nth) != (1, 1))
    with pytest.raises(ZeroDivisionError):
        broken.train(data)
    resumed = build(2)
    assert resumed.train(data, resume=tmp_path / "run.h5") == whole.history
    np.testing.assert_array_equal(weights(resumed), weights(whole))


def test_a_stopped_run_goes_on(tmp_path):
    make(checkpoint=tmp_path / "run.h5", events={"end_epoch": rm.Trainer.stop}).train(DATA)
    assert len(make().train(DATA, resume=tmp_path / "run.h5")["train_loss"]) == 3


def test_the_present_rule_decides_whether_an_early_stop_stands(tmp_path):
    def epochs(rule):
        trainer = make(5, early_stopping=rule, checkpoint=tmp_path / "run.h5")
        trainer.optimizer.lr = 0
        return len(trainer.train(DATA, DATA, resume=True)["train_loss"])

    rule = rm.EarlyStopping(patience=1)
    assert [epochs(rule), epochs(rule), epochs(None)] == [2, 2, 5]


def test_a_spoilt_variable_in_an_attribute_is_not_saved(tmp_path):
    class Scaled(rm.Model):
        def __init__(self):
            self.dense, self.gain = rm.Dense(3), rm.Variable(np.ones(3))

        def forward(self, x):
            return self.dense(x) * self.gain

    model, path = Scaled(), tmp_path / "run.h5"
    events = {"grad": lambda t: t.grads[0].set(model.gain, np.full(3, np.nan))}
    with pytest.raises(FloatingPointError, match="gain is no longer finite"):
        rm.Trainer(model, 1, rm.smce, len(X), events=events, checkpoint=path).train(DATA)
    assert not path.exists()
    assert model.summary().parameters == 4 * 3 + 3 + 3


@pytest.mark.parametrize("built", [False, True])
def test_a_resume_says_that_it_keeps_the_saved_freezing_and_can_be_told_otherwise(tmp_path, built):
    def trained(epochs, frozen, **options):
        trainer = make(epochs, checkpoint=tmp_path / "run.h5")
        if built:
            trainer.model(X)
        trainer.model[frozen].freeze()
        trainer.train(DATA, resume=True, **options)
        return [trainer.model[i].params.w.as_ndarray() for i in (0, 3)]

    with warnings.catch_warnings(action="error"):
        runs = [trained(1, 0), trained(2, 0)]
        with pytest.warns(UserWarning, match="root.l0 is frozen.*override_settings=True"):
            runs.append(trained(3, 3))
        runs += [trained(4, 3, override_settings=True), trained(5, 3)]
    moved = [np.diff(each, axis=0).any((1, 2)).tolist() for each in zip(*runs, strict=True)]
    assert moved == [[False, False, True, True], [True, True, False, False]]


def test_what_a_handler_froze_stays_frozen_without_a_warning(tmp_path):
    events = {"end_epoch": lambda trainer: trainer.model[0].freeze()}
    first, second = (make(n, checkpoint=tmp_path / "run.h5", events=events) for n in (1, 2))
    first.train(DATA)
    with warnings.catch_warnings(action="error"):
        second.train(DATA, resume=True, override_settings=True)
    assert np.array_equal(first.model[0].params.w, second.model[0].params.w)
