"""The training loop, against loops written out by hand and against unbroken runs."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import renomlike as rm
from renomlike.cuda import runtime
from renomlike.training.events import DEFAULT_EVENTS, NAMES

from ..helpers import assert_close

X = np.random.default_rng(0).standard_normal((22, 4))
Y = (X[:, 0] > 0).astype(int) + (X[:, 1] > 0)
DATA = rm.NdarrayDistributor(X, Y)


def noisy(x, y, rng):
    return x + rng.normal(0, 0.1, x.shape), y


class OwnDistributor:
    def batch(self, batch_size, shuffle):
        order = np.random.permutation(len(X))
        for start in range(0, len(X), batch_size):
            yield X[order[start : start + batch_size]], Y[order[start : start + batch_size]]


def make(epochs=3, seed=1, dropout=0.0, **options):
    rm.set_renom_seed(seed)
    model = rm.Sequential([rm.Dense(8), rm.Tanh(), rm.Dropout(dropout), rm.Dense(3)])
    return rm.Trainer(model, epochs, rm.softmax_cross_entropy, 8, rm.Adam(0.05), **options)


def weights(trainer):
    named = trainer.model.parameters()
    return np.concatenate([named[name].as_ndarray().ravel() for name in sorted(named)])


def test_equals_a_loop_written_by_hand(device):
    def penalty(model):
        return 0.01 * rm.sum(model[0].params.w ** 2)

    def rows(output, target):
        return len(target)

    clip = rm.GradientClipping(0.3)
    trainer = make(regularization=penalty, clipping=clip, metrics=["accuracy", rows])
    history = trainer.train(DATA, DATA[:10])

    twin, expected = make(), []
    model = twin.model
    for _ in range(3):
        losses, right = [], 0
        for x, y in DATA.batch(8):
            with model.train():
                output = model(x)
                loss = rm.softmax_cross_entropy(output, y) + penalty(model)
            grads = loss.grad()
            clip(grads)
            grads.update(twin.optimizer)
            losses.append(float(loss) * len(x))
            right += np.sum(output.as_ndarray().argmax(1) == y)
        test = float(rm.smce(model(X[:10]), Y[:10]))
        expected.append([sum(losses) / 22, right / 22, test, (8 * 8 + 2 * 2) / 10])
    names = "train_loss", "train_accuracy", "test_loss", "test_rows"
    assert_close(np.transpose([history[name] for name in names]), expected)
    assert_close(weights(trainer), weights(twin))
    assert trainer.train_loss_list == history["train_loss"]
    assert trainer.test_loss_list == history["test_loss"]
    assert_close(trainer.test(X), model(X))


def test_events_come_in_order_with_their_values():
    seen = []

    def handler(name):
        return lambda t: seen.append((name, t.nth, len(t.outputs), len(t.losses), len(t.grads)))

    trainer = make(1, events={name: handler(name) for name in NAMES})
    trainer.train(DATA[:9])
    step = [("forward", 0, 0, 0), ("loss", 1, 0, 0), ("backward", 1, 1, 0), ("grad", 1, 1, 1)]
    step.append(("updated", 1, 1, 1))
    assert seen[2:-1] == [(name, nth, *rest) for nth in (0, 1) for name, *rest in step]
    assert [entry[0] for entry in (*seen[:2], seen[-1])] == ["start", "start_epoch", "end_epoch"]
    assert trainer.train_loss_list == []
    assert trainer.avg_train_loss == trainer.history["train_loss"][0]


def test_handlers_stay_with_their_trainer():
    """F13."""
    defaults, given, epochs = dict(DEFAULT_EVENTS), {}, []
    first, second, third = make(), make(), make(events=given)

    @first.events.end_epoch
    def note(trainer):
        epochs.append(trainer.epoch)
        if trainer.epoch == 1:
            trainer.stop()

    third.events.start = note
    second.train(DATA)
    assert epochs == [] and given == {} and defaults == DEFAULT_EVENTS
    first.train(DATA)
    assert epochs == [0, 1]


def test_scoring_is_at_inference_and_modes_come_back():
    trainer = make(1, dropout=0.9)
    trainer.model[0].inference = True
    history = trainer.train(DATA, DATA)
    assert trainer.evaluate(DATA) == {"loss": history["test_loss"][0]}
    np.testing.assert_array_equal(trainer.test(X), trainer.test(X))
    assert [model.inference for model in trainer.model.iter_models()] == [0, 1, 0, 0]


@pytest.mark.parametrize(
    ("data", "options", "stop_at"),
    [
        (DATA.with_transform(noisy), {}, (1, 0)),
        (DATA, {"capture": True, "prefetch": True}, (1, 1)),
        (DATA, {"autocast": "float16"}, (0, 2)),
        (OwnDistributor(), {"prefetch": True}, (1, 1)),
    ],
)
@pytest.mark.parametrize("how", ["ctrl-c", "crash"])
@pytest.mark.usefixtures("ctrl_c")
def test_a_resumed_run_equals_an_unbroken_one(device, tmp_path, data, options, stop_at, how):
    def build(seed, **more):
        trainer = make(3, seed, 0.3, metrics="accuracy", **options, **more)
        trainer.events.start_epoch = lambda t: setattr(t.optimizer, "lr", t.optimizer.lr * 0.9)
        return trainer

    def interrupt(trainer):
        if (trainer.epoch, trainer.nth) == stop_at:
            signal.raise_signal(signal.SIGINT) if how == "ctrl-c" else 1 / 0

    rm.config.set(deterministic=True)
    whole = build(1)
    whole.train(data, DATA)

    threads, path = threading.active_count(), tmp_path / "run.h5"
    broken = build(1, checkpoint=path, checkpoint_every=1 if how == "crash" else None)
    broken.events.updated = interrupt
    with pytest.raises(KeyboardInterrupt if how == "ctrl-c" else ZeroDivisionError):
        broken.train(data, DATA, resume=True)
    assert threading.active_count() == threads
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    resumed = build(2, checkpoint=path)
    assert resumed.train(data, DATA, resume=True) == whole.history
    np.testing.assert_array_equal(weights(resumed), weights(whole))
    assert resumed.train_loss_list == whole.train_loss_list


def test_ctrl_c_never_cuts_an_update(ctrl_c):
    def impatient(gradient, node):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        return gradient

    one_step = make(1, shuffle=False)
    one_step.optimizer = None
    one_step.train(DATA[:8])
    trainer = make(shuffle=False)
    trainer.optimizer = impatient
    with pytest.raises(KeyboardInterrupt):
        trainer.train(DATA)
    np.testing.assert_array_equal(weights(trainer), weights(one_step))
    assert not trainer.model.auto_update


def test_resuming_within_an_epoch_needs_the_same_batches(tmp_path, ctrl_c):
    trainer = make(checkpoint=tmp_path / "run.h5")
    trainer.events.loss = lambda _: signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        trainer.train(DATA)
    other = make()
    with pytest.raises(ValueError, match="'rows': 22.*'rows': 20"):
        other.train(DATA[:20], resume=tmp_path / "run.h5")
    assert other.model.parameters() == {}
    rm.save_checkpoint(tmp_path / "run.h5", trainer.model, trainer.optimizer)
    with pytest.raises(ValueError, match="no Trainer wrote"):
        make().train(DATA, resume=tmp_path / "run.h5")


def test_a_loss_that_is_not_finite_stops_the_run(device, tmp_path):
    x = X.copy()
    x[9] = np.nan
    trainer = make(shuffle=False, checkpoint=tmp_path / "run.h5", checkpoint_every=1)
    with pytest.raises(FloatingPointError, match="loss is nan in epoch 1, batch 2"):
        trainer.train(rm.NdarrayDistributor(x, Y))
    if device == "gpu":
        rm.load_checkpoint(tmp_path / "run.h5", trainer.model)
    assert np.isfinite(weights(trainer)).all()


def test_spoilt_weights_never_replace_a_checkpoint(device, tmp_path):
    def spoil(trainer):
        if trainer.nth == 1:
            w = trainer.model[0].params.w
            trainer.grads[0].set(w, np.full(w.shape, np.nan))

    trainer = make(checkpoint=tmp_path / "run.h5", checkpoint_every=1, events={"grad": spoil})
    with pytest.raises(FloatingPointError, match="l0.w is no longer finite"):
        trainer.train(DATA)
    rm.load_checkpoint(tmp_path / "run.h5", trainer.model)
    assert np.isfinite(weights(trainer)).all()


def test_a_test_loss_that_is_not_finite_warns():
    with pytest.warns(RuntimeWarning, match="test loss is nan"):
        make(1).train(DATA, rm.NdarrayDistributor(X * np.nan, Y))


def test_accuracy_leaves_out_ignored_labels():
    def loss(output, labels):
        return rm.softmax_cross_entropy(output, labels, ignore_label=-1)

    trainer = rm.Trainer(rm.Sequential([rm.Relu()]), 1, loss, 2, metrics="accuracy")
    data = rm.NdarrayDistributor(np.eye(2)[[0, 1, 0, 1, 0, 1]], [-1, -1, 0, -1, 0, 0])
    assert trainer.evaluate(data)["accuracy"] == 2 / 3
    trainer.loss_func = rm.mean_squared_error
    with pytest.raises(ValueError, match="logit or a probability"):
        trainer.evaluate(rm.NdarrayDistributor(X[:, :1], X[:, :1]))


def test_several_outputs():
    model = rm.Sequential([lambda x: (rm.relu(x), rm.sum(x, 1))])
    first, second = rm.Trainer(model, 1, rm.mse, 8).test(X)
    assert_close(first, np.maximum(X, 0))
    assert_close(second, X.sum(1))


def test_early_stopping_ends_with_the_best_weights(tmp_path):
    opposite = rm.NdarrayDistributor(X, 2 - Y)
    rule = rm.EarlyStopping(patience=2, save_best=tmp_path / "best.h5")
    trainer = make(50, early_stopping=rule, checkpoint=tmp_path / "run.h5")
    losses = trainer.train(DATA, opposite)["test_loss"]
    assert len(losses) == np.argmin(losses) + 3
    assert trainer.evaluate(opposite)["loss"] == min(losses)
    assert trainer.train(DATA, opposite, resume=True)["test_loss"] == losses


def test_early_stopping_rule():
    history = rm.History(test_accuracy=[0.5, 0.7, np.nan, 0.75])
    assert rm.EarlyStopping("test_accuracy").best_epoch(history) == 3
    assert rm.EarlyStopping("test_accuracy", maximize=False).best_epoch(history) == 0
    assert rm.EarlyStopping("test_accuracy", 2, min_delta=0.1).should_stop(history)
    assert not rm.EarlyStopping("test_accuracy", 3, min_delta=0.1).should_stop(history)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rule", [rm.EarlyStopping, rm.ReduceOnPlateau])
def test_a_score_that_should_rise_is_not_minimized_in_silence(rule):
    for name in "test_acc", "test_F1", "train_accuracy_score":
        with pytest.warns(UserWarning, match=f"{name}.*maximize=True"):
            rule(name)
        rule(name, maximize=False)
    for name in "test_accuracy", "test_iou_loss", "test_mae":
        rule(name)


def test_progress(capsys, monkeypatch):
    make(2).train(DATA, DATA)
    out, err = capsys.readouterr()
    assert err == "" and len(out.splitlines()) == 2
    assert "epoch 2/2  train_loss" in out and "test_loss" in out
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    make(1, progress=False).train(DATA)
    assert capsys.readouterr() == ("", "")
    make(1).train(DATA)
    assert "0/3" in capsys.readouterr().err


def test_the_history_plots_itself():
    figures = pytest.importorskip("matplotlib.figure")
    history = make(metrics=["accuracy"]).train(DATA, DATA)
    loss, accuracy = history.plot(figures.Figure())
    assert (loss.get_xlabel(), accuracy.get_ylabel()) == ("epoch", "accuracy")
    assert list(loss.lines[1].get_ydata()) == history["test_loss"]
    assert history._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("call", "error", "pattern"),
    [
        (lambda: make(num_gpu=2), ValueError, "mpiexec -n 2"),
        (
            lambda: rm.Trainer(rm.DataParallel(rm.Dense(1)), 1, rm.mse, 8, num_gpu=2),
            ValueError,
            "mpiexec -n 2",
        ),
        (
            lambda: rm.Trainer(rm.Dense(1), 1, rm.mse, 8, print, checkpoint="run.h5").train(DATA),
            TypeError,
            "checkpoint",
        ),
        (lambda: make(events={"end": print}), ValueError, "no event 'end'"),
        (lambda: make(metrics=["f1"]), ValueError, "f1"),
        (lambda: make(autocast="int8"), ValueError, "int8"),
        (lambda: make(checkpoint_every=5), ValueError, "needs a file"),
        (lambda: make().train((X, Y)), TypeError, "NdarrayDistributor"),
        (lambda: make().train(DATA, DATA[:0]), ValueError, "test data has no rows"),
        (lambda: make().train(DATA, resume=True), ValueError, "needs a file"),
        (lambda: make(checkpoint="no/such/run.h5").train(DATA), ValueError, "folder"),
        (lambda: make(early_stopping=rm.EarlyStopping()).train(DATA), ValueError, "test_loss"),
        (lambda: make(capture=True, events={"grad": print}).train(DATA), ValueError, "grad"),
        (lambda: rm.Trainer(rm.Dense(3), 1, lambda y, t: y, 8).train(DATA), ValueError, r"8, 3"),
        (lambda: rm.Trainer(rm.Dense(3), 1, rm.MeanSquaredError, 8), TypeError, "instance"),
    ],
)
def test_bad_input(call, error, pattern):
    with pytest.raises(error, match=pattern):
        call()


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [None, "bfloat16"])
def test_fast_settings_agree_and_no_step_reads_the_device(gpu, monkeypatch, autocast):
    def counted(name, function):
        return lambda *args: reads.append(name) or function(*args)

    expected, reads = make(metrics="accuracy").train(DATA, DATA), []
    for name in "download", "wait":
        monkeypatch.setattr(runtime, name, counted(name, getattr(runtime, name)))
    trainer = make(metrics="accuracy", capture=True, prefetch=True, autocast=autocast)
    trainer.events.updated = lambda t: t.steps == 1 and reads.clear()  # The trial's, before it.
    history = trainer.train(DATA, DATA)
    assert "download" not in reads and len(reads) <= 3 * 3
    for name in ("train_loss", "test_loss"):
        assert_close(history[name], expected[name], 3e-2 if autocast else 1e-5)


RANKS = """
import sys
import numpy as np
import renomlike as rm
from tests.training.test_trainer import DATA, make, weights

rm.config.set(precision=np.float64)
data, path = DATA[:17], sys.argv[1]
alone = make(metrics="accuracy", progress=False)
alone.train(data, DATA)
rank = rm.DataParallel(rm.Dense(1)).rank
make(2, 1 + rank, metrics="accuracy", num_gpu=2, checkpoint=path).train(data, DATA)
shared = make(3, 5, metrics="accuracy", num_gpu=2, checkpoint=path)
for name, values in shared.train(data, DATA, resume=True).items():
    np.testing.assert_allclose(values, alone.history[name], rtol=1e-9)
np.testing.assert_allclose(weights(shared), weights(alone), rtol=1e-9)
"""


def test_two_ranks_match_one_process(tmp_path):
    pytest.importorskip("mpi4py")
    folders = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    launcher = shutil.which("mpiexec", path=folders) or pytest.skip("needs mpiexec")
    command = [launcher, "-n", "2", sys.executable, "-c", RANKS, str(tmp_path / "run.h5")]
    result = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr
    assert [line[:9] for line in result.stdout.splitlines()] == [
        f"epoch {n}/{m}" for n, m in ("12", "22", "33")
    ]


@pytest.mark.parametrize("good_epochs", [0, 1])
def test_a_nan_batch_does_not_stay_in_the_running_statistics(good_epochs):
    model = rm.Sequential([rm.Dense(4), rm.BatchNormalize(), rm.Dense(3)])
    trainer = rm.Trainer(model, good_epochs, rm.smce, 8, rm.Sgd(), progress=False)
    trainer.train(DATA)
    before = model[1]._mov_mean, model[1]._mov_std
    trainer.num_epoch = 1
    with pytest.raises(FloatingPointError):
        trainer.train(rm.NdarrayDistributor(X * np.nan, Y))
    assert np.all(model[1]._mov_mean == before[0]) and np.all(model[1]._mov_std == before[1])
    assert np.isfinite(trainer.train(DATA, DATA)["test_loss"]).all()


@pytest.mark.parametrize(
    "loss, targets",
    [
        (lambda y, t: rm.smce(y, t, ignore_label=255), [1, 2, 255, 255]),
        (rm.SoftmaxCrossEntropy(ignore_label=0), [1, 2, 0, 0]),
        (rm.smce, [[0, 1, 0], [0, 0, 1], [0, 0, 0], [0, 0, 0]]),
    ],
)
def test_accuracy_leaves_out_what_the_loss_ignores(loss, targets):
    trainer = rm.Trainer(rm.Sequential([rm.Relu()]), 1, loss, 4, metrics="accuracy")
    data = rm.NdarrayDistributor(np.eye(3)[[1, 1, 0, 0]], np.array(targets))
    assert trainer.evaluate(data)["accuracy"] == 0.5


def test_test_takes_a_distributor_and_joins_nested_outputs():
    model = rm.Sequential([rm.Dense(3), lambda h: {"both": (h, h * 2)}])
    trainer = rm.Trainer(model, 1, rm.smce, 8)
    assert_close(trainer.test(DATA[3:])["both"][1], model(X[3:])["both"][1], 1e-5)
    with pytest.raises(ValueError, match="one row per sample"):
        rm.Trainer(rm.Sequential([rm.Dense(3), rm.sum]), 1, rm.smce, 8).test(X)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: make(clipping=1.0), "clipping must be"),
        (lambda: make(clipping=rm.GradientClipping), "clipping must be"),
        (lambda: make(regularization=1e-3), "regularization must be"),
        (lambda: make(epochs=None), "num_epoch"),
        (lambda: make().evaluate(X), "has no batch"),
        (lambda: make().evaluate(DATA[:0]), "no rows"),
        (lambda: make(metrics={"hit": lambda y, t: y.argmax(1) == t}).evaluate(DATA), "'hit' gave"),
        (lambda: rm.NdarrayDistributor((X, X[1:]), Y), "21, 22"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_score_that_starts_after_a_resume_keeps_its_epochs(tmp_path):
    make(2, checkpoint=tmp_path / "run.h5").train(DATA)
    rule = rm.EarlyStopping(save_best=tmp_path / "best.h5")
    trainer = make(4, early_stopping=rule)
    losses = trainer.train(DATA, DATA, resume=tmp_path / "run.h5")["test_loss"]
    assert np.isnan(losses).tolist() == [True, True, False, False]
    assert trainer.evaluate(DATA)["loss"] == pytest.approx(np.nanmin(losses))


def test_best_weights_that_would_be_lost_are_refused_before_training(tmp_path):
    path = tmp_path / "run.h5"
    with pytest.raises(ValueError, match="one file"):
        make(checkpoint=path, early_stopping=rm.EarlyStopping(save_best=path)).train(DATA, DATA)
    make(1, checkpoint=path).train(DATA, DATA)
    trainer = make(early_stopping=rm.EarlyStopping(save_best=tmp_path / "best.h5"))
    with pytest.raises(ValueError, match="best epoch is 1"):
        trainer.train(DATA, DATA, resume=path)
