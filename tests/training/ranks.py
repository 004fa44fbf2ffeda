"""Programs for test_parallel.py to start under mpiexec: ``ranks.py FOLDER FUNCTION``."""

import os
import sys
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
