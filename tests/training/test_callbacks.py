"""Callbacks, and the logs as TensorBoard's own reader sees them."""

import numpy as np
import pytest

import renomlike as rm

from ..helpers import assert_close
from .test_trainer import DATA, make


class Counter(rm.Callback):
    SERIALIZED = ("epochs", "steps")

    def __init__(self):
        self.epochs, self.steps, self.ended = [], 0, 0

    def on_start_epoch(self, trainer):
        self.epochs.append(trainer.epoch)

    def on_updated(self, trainer):
        self.steps += 1

    def on_end(self, trainer):
        self.ended += 1


def test_callbacks_run_beside_the_handlers_and_are_saved(tmp_path):
    first, second, path = Counter(), Counter(), tmp_path / "run.h5"
    broken = make(callbacks=[first], checkpoint=path)
    broken.events.forward = lambda t: 1 / (t.steps - 4)
    with pytest.raises(ZeroDivisionError):
        broken.train(DATA)
    resumed = make(callbacks=[rm.ReduceOnPlateau("train_loss"), second])
    resumed.train(DATA, resume=path)
    assert vars(first) == {"epochs": [0, 1], "steps": 4, "ended": 1}
    assert vars(second) == {"epochs": [0, 1, 2], "steps": 9, "ended": 1}
    assert len(resumed.train_loss_list) == 3


def test_reduce_on_plateau():
    rule = rm.ReduceOnPlateau("train_flat", 0.5, patience=2, min_lr=0.015)
    trainer, rates = make(7, callbacks=[rule], metrics={"flat": lambda y, t: 1}), []
    group = trainer.optimizer.add_group(trainer.model[0], lr=1.0)
    trainer.events.start_epoch = lambda t: rates.append(t.optimizer.lr)
    trainer.train(DATA)
    assert rates == [0.05] * 3 + [0.025] * 2 + [0.015] * 2 and group["lr"] == 0.125


def read(folder):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    log = reader.EventAccumulator(str(folder)).Reload()
    return {tag: [(e.step, e.value) for e in log.Scalars(tag)] for tag in log.Tags()["scalars"]}


def test_tensorboard_reads_a_run_that_went_back_to_its_checkpoint(tmp_path):
    log, path = rm.TensorBoard(tmp_path / "logs" / "one", every=2), tmp_path / "run.h5"
    make(1, callbacks=[log], checkpoint=path).train(DATA, DATA)
    make(3, callbacks=[log]).train(DATA, DATA, resume=path)  # As if it were killed unsaved.
    history = make(3, callbacks=[log]).train(DATA, DATA, resume=path)
    found = read(tmp_path / "logs" / "one")
    for name, values in history.items():
        assert_close(found[name], list(zip([3, 6, 9], values, strict=True)), 1e-6)
    assert_close(found["lr"], [(step, 0.05) for step in (2, 4, 6, 8)], 1e-6)
    assert found["epoch"] == [(3, 1), (6, 2), (9, 3)] and len(found["batch_loss"]) == 4


def test_tensorboard_in_a_loop_of_ones_own(tmp_path):
    name = "損失/" + "x" * 200
    rm.TensorBoard(tmp_path).add({name: rm.Node(2.5), "huge": 1e300}, np.int64(2**40))
    assert read(tmp_path) == {name: [(2**40, 2.5)], "huge": [(2**40, np.inf)]}


class Misspelt(rm.Callback):
    def on_epoch_end(self, trainer):
        pass


class Inside(rm.Callback):
    def on_grad(self, trainer):
        pass


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda: make(callbacks=[Misspelt()]), "on_epoch_end would never be called"),
        (lambda: make(callbacks=[Counter]), "instances of rm.Callback"),
        (lambda: make(callbacks=[rm.EarlyStopping()]), "early_stopping="),
        (lambda: make(callbacks=[Inside()], capture=True).train(DATA), "cannot replay"),
        (lambda: make(callbacks=[rm.ReduceOnPlateau()]).train(DATA), "watches 'test_loss'"),
        (lambda: rm.ReduceOnPlateau(factor=2), "factor"),
        (lambda: rm.TensorBoard("logs", every=0), "every"),
    ],
)
def test_bad_input(call, pattern):
    with pytest.raises((TypeError, ValueError), match=pattern):
        call()
