"""Programs for tests to start, alone or under mpiexec: ``ranks.py FOLDER FUNCTION``."""

import os
import signal
import sys
import time
from pathlib import Path

import numpy as np

import renomlike as rm
from renomlike.training import job

X = np.random.default_rng(0).standard_normal((23, 1, 4, 3))
LABELS = np.arange(23) % 3
BATCHES = [slice(0, 8), slice(8, 19), slice(19, 22), slice(22, 23)]  # Even, uneven, too short.


class Net(rm.Model):
    def __init__(self):
        self.conv = rm.Conv2d(2, padding=1, input_size=(1, 4, 3))
        self.gru, self.tree, self.out = rm.SequenceGru(3), rm.TreeLstm(3), rm.Dense(3)
        self.rare, self.unused = rm.Dense(3, input_size=3), rm.Dense(1, input_size=1)
        self.gain = rm.Variable(np.random.rand(3))  # Outside any params.

    def forward(self, x):
        y, _ = self.gru(self.conv(x).reshape(len(x), 4, 6))
        h, _ = self.tree(y[:, 0], y[:, -1])
        chosen = x[:, 0, 0, :1] == X[7, 0, 0, 0]  # So that one rank alone reaches `rare`.
        return self.out(h + chosen * self.rare(h) if chosen.any() else h) * self.gain


def train(seed, parallel):
    """The model, and the losses and final weights."""
    np.random.seed(seed)
    model, opt, losses = Net(), rm.Adam(0.01, clip_norm=0.5), []
    if parallel:
        model = rm.DataParallel(model, bucket_bytes=256)
    for rows in BATCHES * 2:
        x, labels = model.shard(X[rows], LABELS[rows]) if parallel else (X[rows], LABELS[rows])
        with model.train():
            loss = rm.softmax_cross_entropy(model(x), labels)
        (model.average(loss.grad()) if parallel else loss.grad()).update(opt)
        losses.append(model.mean(loss) if parallel else float(loss))
    weights = model.parameters() | {"gain": model.gain}
    return model, {"losses": losses} | {k: w.as_ndarray() for k, w in weights.items()}


def small():
    return rm.DataParallel(rm.Dense(1, input_size=2))


def step(model):
    with model.train():
        loss = rm.sum(model(np.ones((1, 2))))
    model.average(loss.grad()).update()


def trains(folder):
    rm.config.set(precision=np.float64)
    job._PIECE = 7  # Stands for the most that a message can hold.
    model, results = train(small().rank, True)
    model.save(folder / f"saved-by-{model.rank}.h5")
    results["sees_file"] = (folder / "saved-by-0.h5").exists()
    results["once"] = model.once(lambda: 10 + model.rank)
    results["rows"] = model.shard(np.arange(7))
    np.savez(folder / f"{model.rank}.npz", **results)


def scores_what_it_saves(folder):
    def trainer(**options):
        model = rm.Sequential([rm.Flatten(), rm.BatchNormalize(), rm.Dense(3)])
        return rm.Trainer(model, 1, rm.smce, 8, rm.Sgd(), progress=False, **options)

    data = rm.NdarrayDistributor(X[:16], LABELS[:16])
    history = trainer(num_gpu=2, checkpoint=folder / "run.h5", metrics="accuracy").train(data, data)
    alone = trainer()
    alone.model.load(folder / "run.h5")
    np.testing.assert_allclose(history["test_loss"], alone.evaluate(data)["loss"], rtol=1e-5)


def agrees_with_one_process(folder):
    shares_all_state()
    scores_what_it_saves(folder)
    weighs_ignored_labels()


def weighs_ignored_labels():
    """Two heads that ignore different labels, a term over the rows, and a spare rank."""

    def loss(y, t):
        heads = rm.smce(y[:, :3], t["a"], ignore_label=0) + rm.smce(y, t["b"], ignore_label=-1)
        return heads + rm.mse(y, np.zeros(y.shape))

    def trained(loss, num_gpu, **options):
        rm.set_renom_seed(0)
        trainer = rm.Trainer(rm.Dense(4), 2, loss, 11, rm.Sgd(), num_gpu=num_gpu, **options)
        scores = trainer.train(data, data).last()
        return [*scores.values(), *trainer.model.params.w.as_ndarray().flat]

    def one_head(y, t):
        return rm.smce(y, t["b"], ignore_label=-1)

    rm.config.set(precision=np.float64)
    targets = {"a": LABELS, "b": np.where(np.arange(23) % 4, -1, LABELS)}
    data = rm.NdarrayDistributor(X.reshape(23, -1), targets)
    for each, options in (loss, {}), (one_head, {"metrics": "accuracy"}):
        np.testing.assert_allclose(trained(each, 2, **options), trained(each, 1, **options), 1e-9)


def shares_all_state():
    model = rm.Sequential([rm.BatchNormalize(input_size=2)])
    model.fixed = rm.Variable(np.random.rand(2), auto_update=False)
    model.SERIALIZED, model.table = ("table",), np.random.rand(2)
    model[0]._mov_mean = np.random.rand(1, 2)
    parallel = rm.DataParallel(model)
    for value in model.fixed, model.table, model[0]._mov_mean:
        np.testing.assert_array_equal(value, parallel.once(np.array, value))


ROWS = rm.NdarrayDistributor(X.reshape(23, -1), LABELS, workers=2)


def dropping(seed, **options):
    rm.set_renom_seed(seed)
    model = rm.Sequential([rm.Dense(8), rm.Tanh(), rm.Dropout(0.3), rm.Dense(3)])
    return rm.Trainer(model, 3, rm.smce, 8, rm.Adam(0.05), progress=False, **options)


def waits_for_a_signal(folder):
    def wait(trainer):
        if trainer.steps == 4 and model.rank == 0:
            (folder / "waiting").touch()
            while not trainer._interrupts.received:
                time.sleep(0.01)

    model = small()
    trainer = dropping(1, checkpoint=folder / "run.h5", num_gpu=model.size)
    trainer.events.backward = wait
    trainer.train(ROWS)
    (folder / "finished").touch()


def waits_for_data(folder):
    def stream():
        yield from ROWS[:16].batch(8)
        (folder / "waiting").touch()
        time.sleep(600)

    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
    dropping(1, checkpoint=folder / "run.h5").train(stream)


def stops_and_resumes(folder):
    """One rank alone gets a signal, or fails at one of several places."""
    rank, data = small().rank, rm.NdarrayDistributor(*ROWS.data())
    signal.signal(signal.SIGINT, signal.default_int_handler)
    whole = dropping(1 + rank, num_gpu=2)
    whole.train(data, data)
    for culprit, event, at, saved, stop in [
        (1, "loss", 4, 5, lambda: signal.raise_signal(signal.SIGINT)),
        (1, "backward", 4, 4, lambda: 1 / 0),
        (0, "updated", 5, 5, lambda: 1 / 0),
        (1, "end_epoch", 6, 6, lambda: 1 / 0),
    ]:

        def handler(trainer, due=(culprit, at), stop=stop, event=event):
            rm.DEFAULT_EVENTS.get(event, id)(trainer)
            if (rank, trainer.steps) == due:
                stop()

        path = folder / f"{event}.h5"
        broken = dropping(1 + rank, num_gpu=2, checkpoint=path)
        setattr(broken.events, event, handler)
        with np.testing.assert_raises((KeyboardInterrupt, ZeroDivisionError, RuntimeError)):
            broken.train(data, data)
        assert broken.steps == saved
        assert rm.load_checkpoint(path, broken.model)["trainer"]["place"]["steps"] == saved
        resumed = dropping(9, num_gpu=2)
        assert resumed.train(data, data, resume=path) == whole.history
        np.testing.assert_array_equal(resumed.model[0].params.w, whole.model[0].params.w)


def raises(folder):
    model = small()
    if model.rank == 1:
        raise KeyError("no such data")
    step(model)


def exits_early(folder):
    model = small()
    if model.rank == 1:
        sys.exit(0)
    step(model)


def builds_another_model(folder):
    rm.DataParallel(rm.Dense(1 + small().rank, input_size=2))


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    globals()[sys.argv[2]](Path(sys.argv[1]))
