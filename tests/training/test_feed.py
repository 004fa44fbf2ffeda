"""The kinds of data that a Trainer takes, against the plainest one."""

import collections
import random

import numpy as np
import pytest

import renomlike as rm

from ..helpers import assert_close
from .test_trainer import DATA, X, Y, make, weights

BATCHES = list(DATA.batch(8, False))
IDS = np.arange(22) % 5


class Items:
    def __len__(self):
        return 22

    def __getitem__(self, row):
        return X[row], Y[row]

    def batch(self, batch_size, drop_last_batch=False):
        raise AssertionError("This is another library's method.")


class IterableDataset:
    """Its name does not make it a stream of items."""

    def __iter__(self):
        return iter(BATCHES)


@pytest.mark.parametrize(
    "data",
    [
        Items(),
        IterableDataset(),
        list(zip(X, Y, strict=True)),
        BATCHES,
        lambda: iter(BATCHES),
        {"x": X, "label": Y},
    ],
)
def test_every_kind_of_data_trains_alike(data):
    plain, other = make(shuffle=False), make(shuffle=False)
    rm.set_renom_seed(0)
    expected = plain.train(DATA, DATA)
    rm.set_renom_seed(0)
    assert other.train(data, data) == expected


def test_the_items_of_a_stream_are_stacked():
    class Stream(pytest.importorskip("torch").utils.data.IterableDataset):
        def __iter__(self):
            return zip(X, Y, strict=True)

    test_every_kind_of_data_trains_alike(Stream())


class Two(rm.Model):
    def __init__(self):
        self.table, self.dense = rm.Lookup(3, 5), rm.Dense(3)

    def forward(self, ids, features):
        assert ids.dtype.kind == "i"
        return self.table(ids) + self.dense(features)


class Whole(Two):
    def forward(self, x):
        return super().forward(**x) if isinstance(x, dict) else super().forward(*x)


@pytest.mark.parametrize("kind", [Two, Whole])
@pytest.mark.parametrize(
    "data",
    [
        rm.NdarrayDistributor((IDS, X), Y),
        rm.NdarrayDistributor({"ids": IDS, "features": X}, Y),
        list(zip(IDS, X, Y, strict=True)),
        [(collections.UserDict(ids=IDS, features=X), Y)],
    ],
)
def test_several_inputs(device, kind, data):
    fast = {"capture": True, "prefetch": True}
    trainer = rm.Trainer(kind(), 2, rm.smce, 22, rm.Sgd(), **fast)
    history = trainer.train(data, data)
    output = Two.forward(trainer.model, IDS, X)
    assert_close(history["test_loss"][-1], rm.smce(output, Y), 1e-5)
    assert history["test_loss"][1] < history["test_loss"][0]
    assert_close(trainer.test((IDS, X)), output, 1e-5)


def test_a_dict_goes_to_the_loss_whole_unless_one_value_is_left_for_it():
    def loss(output, batch):
        return rm.smce(output, batch["label"]) * batch["weight"][0]

    data = {"ids": IDS, "features": X, "label": Y, "weight": np.zeros(22)}
    assert rm.Trainer(Two(), 1, loss, 8).train(data) == {"train_loss": [0]}


def assert_resumes_exactly(path, build):
    def run(seed, **options):
        trainer = make(3, seed, 0.3, **options)
        if seed == 1 and options:
            trainer.events.updated = lambda t: 1 / (t.steps - 4)
        trainer.train(build(seed), resume=bool(options))
        return trainer

    whole = run(1)
    with pytest.raises(ZeroDivisionError):
        run(1, checkpoint=path)
    resumed = run(2, checkpoint=path)
    assert resumed.history == whole.history
    np.testing.assert_array_equal(weights(resumed), weights(whole))


class Noisy(Items):
    def __getitem__(self, row):
        return X[row] + np.random.rand() + random.random(), Y[row]


@pytest.mark.filterwarnings("error::UserWarning")
class TestResuming:
    @pytest.mark.parametrize("transform", [None, lambda x, y, rng: (x * rng.random(), y)])
    def test_with_another_number_of_workers(self, tmp_path, transform):
        def build(seed):
            return rm.NdarrayDistributor(Noisy(), None, transform, workers=seed)

        assert_resumes_exactly(tmp_path / "run.h5", build)

    def test_a_data_set_that_draws_at_random(self, tmp_path):
        assert_resumes_exactly(tmp_path / "run.h5", lambda seed: random.seed(seed) or Noisy())

    def test_a_generator_that_uses_pythons_random(self, tmp_path):
        def batches():
            for x, y in random.sample(BATCHES, 3):
                yield x + random.random(), y

        assert_resumes_exactly(tmp_path / "run.h5", lambda seed: random.seed(seed) or batches)

    @pytest.mark.parametrize("own_generator", [False, True])
    def test_a_data_loader(self, tmp_path, own_generator):
        torch = pytest.importorskip("torch")

        def build(seed):
            random.seed(torch.manual_seed(seed).initial_seed())
            generator = torch.Generator().manual_seed(seed) if own_generator else None
            return torch.utils.data.DataLoader(Noisy(), 8, shuffle=True, generator=generator)

        assert_resumes_exactly(tmp_path / "run.h5", build)


def test_a_loader_that_cannot_repeat_its_epoch_is_reported(tmp_path):
    def batches():
        return ((x + np.random.default_rng().random(), y) for x, y in BATCHES)

    with pytest.raises(ZeroDivisionError):
        make(checkpoint=tmp_path / "run.h5", events={"updated": lambda _: 1 / 0}).train(batches)
    with pytest.warns(UserWarning, match="does not repeat the epoch"):
        make().train(batches, resume=tmp_path / "run.h5")


def test_drop_last_is_for_training_alone():
    class Own:
        def batch(self, batch_size, shuffle):
            return iter(BATCHES)

    for data in DATA, Own():
        trainer = make(1, drop_last=True, metrics={"rows": lambda y, t: (len(t) ** 2, len(t))})
        scores = trainer.train(data, data).last()
        assert (scores["train_rows"], scores["test_rows"]) == (8, (64 + 64 + 36) / 22)


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda: make().train(iter(BATCHES)), "empty after one epoch"),
        (lambda: make().train("data.csv"), "neither items nor batches"),
        (lambda: make().train(lambda: []), "gave no batch"),
        (lambda: make().evaluate(iter([])), "gave no batch"),
        (lambda: make(drop_last=True).train(BATCHES), "in batches already"),
        (lambda: make(drop_last=True).train(DATA[:7]), "leaves no batch"),
        (lambda: rm.Trainer(rm.Dense(1), 1, rm.mse, None).train(DATA), "give a batch_size"),
    ],
)
def test_bad_input(call, pattern):
    with pytest.raises((TypeError, ValueError), match=pattern):
        call()
