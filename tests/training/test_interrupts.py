"""Runs that a signal or an error ends, in real processes too, and what their checkpoints hold."""

import os
import signal
import subprocess
import sys
import time
import warnings

import numpy as np
import pytest

import renomlike as rm

from . import ranks
from .test_parallel import ENVIRONMENT, MPIEXEC, launch, needs_mpi
from .test_trainer import DATA, X, Y, make, weights

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


def place(path):
    saved = rm.load_checkpoint(path, ranks.dropping(0).model)["trainer"]["place"]
    return saved["epoch"], saved["nth"]


def signalled(command, folder, send):
    """The status of a process that is sent a signal once it says that it is waiting."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(
        command, env=os.environ | ENVIRONMENT, start_new_session=True, **pipes
    ) as job:
        try:
            deadline = time.monotonic() + 120
            while not (folder / "waiting").exists():
                assert job.poll() is None and time.monotonic() < deadline, job.stdout.read()
                time.sleep(0.01)
            send(job.pid)
            job.communicate(timeout=120)  # It returns only when every worker has gone too.
        finally:
            job.kill()
    return job.returncode


@posix
def test_sigterm_to_the_process_group_saves_and_then_kills(tmp_path):
    command = [sys.executable, ranks.__file__, tmp_path, "waits_for_a_signal"]
    number = signal.SIGTERM
    assert signalled(command, tmp_path, lambda pid: os.killpg(pid, number)) == -number
    assert [path.name for path in tmp_path.glob("*.h5*")] == ["run.h5"]
    assert place(tmp_path / "run.h5") == (1, 2)
    whole = ranks.dropping(1)
    whole.train(ranks.ROWS)
    resumed = ranks.dropping(2)
    assert resumed.train(ranks.ROWS, resume=tmp_path / "run.h5") == whole.history
    np.testing.assert_array_equal(weights(resumed), weights(whole))


@posix
def test_sighup_ends_a_run_whose_data_never_comes(tmp_path):
    command = [sys.executable, ranks.__file__, tmp_path, "waits_for_data"]
    assert signalled(command, tmp_path, lambda pid: os.kill(pid, signal.SIGHUP)) == -signal.SIGHUP
    assert place(tmp_path / "run.h5") == (0, 2)


@needs_mpi
def test_ranks_stop_at_one_step_when_the_launcher_is_terminated(tmp_path):
    command = [MPIEXEC, "-n", "2", sys.executable, ranks.__file__, tmp_path, "waits_for_a_signal"]
    signalled(command, tmp_path, lambda pid: os.kill(pid, signal.SIGTERM))
    assert place(tmp_path / "run.h5") == (1, 2)
    assert not (tmp_path / "finished").exists()


@needs_mpi
def test_one_rank_stops_all_and_the_resumed_run_is_exact(tmp_path):
    status, output = launch(2, ranks.stops_and_resumes, tmp_path)
    assert status == 0, output


def test_a_handler_of_the_program_runs_after_the_save(tmp_path):
    def own(number, frame):
        seen.append(rm.load_checkpoint(path, make().model)["trainer"]["place"]["nth"])

    seen, path = [], tmp_path / "run.h5"
    trainer = make(1, checkpoint=path)
    trainer.events.loss = lambda t: t.nth == 1 and signal.raise_signal(signal.SIGTERM)
    before = signal.signal(signal.SIGTERM, own)
    try:
        trainer.train(DATA)
        assert signal.getsignal(signal.SIGTERM) is own
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen == [2] and trainer.steps == 3


class Failing:
    """Raises once, at its n-th use."""

    def __init__(self, place, uses):
        self.place, self.uses = place, uses

    def __call__(self, place):
        self.uses -= place == self.place
        if place == self.place and self.uses == 0:
            raise KeyboardInterrupt if place == "ctrl-c" else OSError(place)


class Rows:
    def __init__(self, fail, place):
        self.fail, self.place = fail, place

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        self.fail(self.place)
        return X[row], Y[row]


@pytest.mark.parametrize(
    ("place", "uses", "steps"),
    [
        ("row", 22 + 17, 5),
        ("test row", 22 + 20, 6),
        ("backward", 5, 4),
        ("ctrl-c", 5, 4),
        ("updated", 5, 5),
        ("end_epoch", 2, 6),
    ],
)
def test_an_error_saves_the_finished_steps_and_the_resumed_run_is_exact(
    tmp_path, place, uses, steps
):
    def run(seed, fail, **options):
        rm.set_renom_seed(seed)
        layers = [rm.Dense(8), rm.BatchNormalize(momentum=0.5), rm.Dropout(0.3), rm.Dense(3)]
        opt = rm.Adam(0.05, accumulate=2)
        trainer = rm.Trainer(rm.Sequential(layers), 3, rm.smce, 8, opt, **options)
        trainer.events.grad = lambda _: fail("ctrl-c")
        trainer.events.backward = lambda _: fail("backward")
        trainer.events.updated = lambda _: fail("updated")
        trainer.events.end_epoch = lambda t: (rm.DEFAULT_EVENTS["end_epoch"](t), fail("end_epoch"))
        test = Rows(lambda place: trainer.steps and fail(place), "test row")
        trainer.train(Rows(fail, "row"), test, resume=bool(options))
        return trainer

    whole, path = run(1, id), tmp_path / "run.h5"
    with pytest.raises((OSError, KeyboardInterrupt)) as caught:
        run(1, Failing(place, uses), checkpoint=path)
    assert f"saved the {steps} finished steps" in caught.value.__notes__[-1]
    resumed = run(2, id, checkpoint=path)
    assert (resumed.history, resumed.test_loss_list) == (whole.history, whole.test_loss_list)
    np.testing.assert_array_equal(weights(resumed), weights(whole))


def test_a_signal_during_scoring_does_not_wait_for_its_end(tmp_path, ctrl_c):
    def metric(output, target):
        scored.append(trainer.model.inference and trainer.steps)
        if scored[-1]:
            signal.raise_signal(signal.SIGINT)
        return 0

    scored, trainer = [], make(checkpoint=tmp_path / "run.h5", metrics=[metric])
    with pytest.raises(KeyboardInterrupt):
        trainer.train(DATA, DATA)
    assert scored.count(3) == 1 and place(tmp_path / "run.h5") == (0, 3)


def test_neither_half_an_update_nor_a_diverging_run_is_saved(tmp_path):
    class Breaking(rm.Optimizer):
        def _update(self, nodes, gradients):
            nodes[0].copy_from(nodes[0] + 1 / (trainer.nth - 1))

    trainer = make(checkpoint=tmp_path / "run.h5")
    trainer.optimizer = Breaking()
    with pytest.raises(ZeroDivisionError):
        trainer.train(DATA)
    trainer = rm.Trainer(rm.Dense(4), 1, rm.mse, 1, rm.Sgd(1e6), checkpoint=tmp_path / "run.h5")
    with pytest.raises(FloatingPointError), np.errstate(all="ignore"):
        trainer.train(rm.NdarrayDistributor(X, X))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("test", "options", "pattern"),
    [
        (rm.NdarrayDistributor(X[:, :3], Y), {}, r"\(8, 3\)"),
        (rm.NdarrayDistributor(X, Y + 5), {}, "out of bounds"),
        (DATA, {"metrics": {"all": lambda y, t: y}}, "'all' gave"),
        (iter([(X, Y)]), {}, "empty after one epoch"),
    ],
)
def test_scoring_that_cannot_work_fails_before_the_first_step(test, options, pattern):
    trainer = make(**options)
    with pytest.raises((ValueError, IndexError), match=pattern):
        trainer.train(DATA, test)
    assert trainer.steps == 0 and not trainer.model.parameters()


def test_what_no_file_can_hold_is_refused_before_the_first_step(tmp_path):
    callback = rm.Callback()
    first, second = (make(checkpoint=tmp_path / "run.h5", callbacks=c) for c in ([callback], []))
    for trainer, holder in (first, callback), (second, second.model):
        holder.SERIALIZED, holder.odd = ("odd",), object()
        with pytest.raises(TypeError, match="odd"):
            trainer.train(DATA)
        assert trainer.steps == 0


def test_the_trial_does_not_carry_a_state_that_a_handler_would_drop():
    model = rm.Sequential([rm.Lstm(3)])
    trainer = rm.Trainer(model, 1, rm.smce, 8, rm.Sgd())
    trainer.events.updated = lambda _: model.truncate()
    assert len(trainer.train(DATA, DATA[:5])["test_loss"]) == 1


class Centred(rm.Model):
    mean = None

    def __init__(self):
        self.out = rm.Dense(3)

    def forward(self, x):
        if not self.inference:
            self.mean = x.mean(0)
        return self.out(x - self.mean)


def test_the_trial_waits_for_state_that_only_training_makes():
    trainer = rm.Trainer(Centred(), 1, rm.smce, 8, rm.Sgd())
    assert np.isfinite(trainer.train(DATA, DATA)["test_loss"]).all()
    trainer = rm.Trainer(Centred(), 1, rm.smce, 8, rm.Sgd())
    with pytest.raises(IndexError, match="out of bounds"):
        trainer.train(DATA, rm.NdarrayDistributor(X, Y + 5))
    assert trainer.steps == 1


@pytest.mark.parametrize(
    "options", [{"checkpoint": True}, {"early_stopping": rm.EarlyStopping(save_best=True)}]
)
def test_a_flag_in_place_of_a_file_is_refused(options):
    with pytest.raises(TypeError, match="is True but must name a file"):
        make(**options).train(DATA, DATA)


def test_that_trial_leaves_no_trace():
    def first_epoch(test):
        rm.set_renom_seed(0)
        model = rm.Sequential([rm.Dropout(), rm.Lstm(4), rm.BatchNormalize(), rm.Dense(3)])
        trainer = rm.Trainer(model, 1, rm.smce, 11, rm.Sgd())
        trainer.train(DATA, test)
        return weights(trainer)

    np.testing.assert_array_equal(first_epoch(DATA), first_epoch(None))


def test_a_last_batch_of_one_row():
    def trainer(mode, **options):
        model = rm.Sequential([rm.BatchNormalize(mode=mode), rm.Flatten(), rm.Dense(3)])
        return rm.Trainer(model, 1, rm.smce, 4, rm.Sgd(), **options)

    data = rm.NdarrayDistributor(X[:5].reshape(5, 1, 2, 2), Y[:5])
    refused, kept, dropped = trainer(2), trainer("feature"), trainer(2, drop_last=True)
    with pytest.raises(ValueError, match="drop_last=True"):
        refused.train(data)
    kept.train(data)
    dropped.train(data)
    assert (refused.steps, kept.steps, dropped.steps) == (0, 2, 1)


def test_a_rerun_keeps_every_earlier_file(tmp_path):
    def run(epochs, **options):
        rule = rm.EarlyStopping("train_loss", save_best=tmp_path / "best.h5")
        make(epochs, checkpoint=tmp_path / "run.h5", early_stopping=rule).train(DATA, **options)

    with warnings.catch_warnings(action="error"):
        run(2)
        run(3, resume=True)
    for epochs, kept in (2, "old"), (1, "old2"):
        with pytest.warns(UserWarning, match=rf"is kept as \S+\.h5\.{kept}\b") as caught:
            run(epochs)
        assert len(caught) == 2 and (tmp_path / f"best.h5.{kept}").exists()
    assert [place(tmp_path / f"run.h5{end}")[0] for end in (".old", ".old2", "")] == [3, 2, 1]


def test_a_resume_says_that_it_keeps_the_saved_rate_and_can_be_told_otherwise(tmp_path):
    def rate_after(epochs, lr, **options):
        trainer = make(epochs, checkpoint=tmp_path / "run.h5")
        trainer.optimizer.lr = lr
        trainer.events.end_epoch = lambda t: setattr(t.optimizer, "lr", t.optimizer.lr / 2)
        trainer.train(DATA, resume=True, **options)
        return trainer.optimizer.lr

    with warnings.catch_warnings(action="error"):
        assert [rate_after(1, 4.0), rate_after(2, 4.0)] == [2, 1]
        with pytest.warns(UserWarning, match="lr = 1.0 and not 0.25.*override_settings=True"):
            assert rate_after(3, 0.25) == 0.5
        assert rate_after(4, 0.25, override_settings=True) == 0.125
        assert rate_after(5, 0.25, override_settings=True) == 0.0625


@pytest.mark.parametrize(
    "split",
    [
        lambda order: DATA[order],
        lambda order: rm.NdarrayDistributor(X[order], Y[order]),
        lambda order: list(zip(X[order], Y[order], strict=True)),
    ],
)
def test_a_resume_on_another_split_warns(tmp_path, split):
    first, second = (np.random.permutation(22)[:16] for _ in range(2))
    with warnings.catch_warnings(action="error"):
        for epochs in 1, 2:
            make(epochs, checkpoint=tmp_path / "run.h5").train(split(first), resume=True)
    with pytest.warns(UserWarning, match="training data differs"):
        make().train(split(second), resume=tmp_path / "run.h5")
