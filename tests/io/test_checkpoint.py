"""Resuming a run from a checkpoint."""

import copy
import json
import pickle
from pathlib import Path

import h5py
import numpy as np
import pytest

import renomlike as rm

from ..helpers import assert_close

FIXTURES = Path(__file__).parents[1] / "fixtures"


def convnet():
    layers = [rm.Conv2d(4), rm.BatchNormalize(mode="feature"), rm.Relu(), rm.Flatten()]
    return rm.Sequential([*layers, rm.Dropout(0.3), rm.Dense(2, weight_decay=0.01)])


def everything(model):
    schedule = rm.WarmupSchedule(2, rm.CosineSchedule(9))
    # The large epsilon is for the bias before batch norm, whose gradient is only rounding noise.
    opt = rm.AdamW(0.01, epsilon=0.01, schedule=schedule, clip_norm=1, accumulate=2)
    opt.add_group(model.l0, lr=0.1)
    return rm.LossScaler(opt, interval=2)


class Momentum(rm.Optimizer):
    """As a ReNom program would write it."""

    def __init__(self):
        self._params, self.calls = {}, 0

    def _get_cpu(self, dy, node):
        self.calls += 1
        self._params[id(node)] = v = dy * 0.01 + self._params.get(id(node), 0) * 0.5
        return v / self.calls

    def _get_gpu(self, dy, node):
        return self._get_cpu(rm.get_gpu(dy), node)


def step(model, opt, x):
    with model.train():
        loss = rm.mean(model(x) ** 2)
    (opt.scale(loss) if isinstance(opt, rm.LossScaler) else loss).grad().update(opt)


def run(model, opt, steps):
    for _ in range(steps):
        step(model, opt, np.random.randn(3, 2, 4, 4))


def values(model):
    nodes = model.parameters() | {"mean": model.l1._mov_mean, "variance": model.l1._mov_std}
    return np.concatenate([np.ravel(rm.to_value(nodes[name])) for name in sorted(nodes)])


@pytest.mark.parametrize(
    "make", [lambda _: rm.Sgd(0.01, 0.9), lambda _: rm.Adam(), everything, lambda _: Momentum()]
)
def test_a_resumed_run_equals_an_unbroken_one(device, tmp_path, make):
    rm.config.set(deterministic=True)
    model, lazy = convnet(), convnet()
    opt, fresh = make(model), make(lazy)
    run(model, opt, 3)
    rm.save_checkpoint(tmp_path / "точка.h5", model, opt)
    run(model, opt, 4)
    expected = values(model)
    for each in (lazy, fresh), (model, opt):
        rm.set_renom_seed(1)
        assert rm.load_checkpoint(tmp_path / "точка.h5", *each) == {}
        run(*each, 4)
        assert_close(values(each[0]), expected, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("saved_on_gpu", [True, False])
def test_resuming_on_the_other_device(gpu, tmp_path, saved_on_gpu):
    results = []
    for on_gpu in saved_on_gpu, not saved_on_gpu:
        model = convnet()[:4]
        opt = everything(model)
        with rm.cuda.use_cuda(on_gpu):
            if results:
                rm.load_checkpoint(tmp_path / "f", model, opt)
            else:
                run(model, opt, 3)
                rm.save_checkpoint(tmp_path / "f", model, opt)
            run(model, opt, 3)
            results.append(values(model))
    assert_close(*results, 1e-4)


@pytest.mark.gpu
def test_loading_between_replays(gpu, tmp_path):
    rm.config.set(deterministic=True)
    model, x, results = convnet(), np.random.randn(3, 2, 4, 4), []
    opt = everything(model)
    captured = rm.capture(lambda x: step(model, opt, x))
    for _ in range(5):
        captured(x)
    rm.save_checkpoint(tmp_path / "f", model, opt)
    for _ in range(2):
        for _ in range(3):
            captured(x)
        results.append(values(model))
        rm.load_checkpoint(tmp_path / "f", model, opt)
    assert_close(*results, 0)


def test_settings_and_several_optimizers(tmp_path):
    model, first, second = convnet(), rm.Sgd(), rm.Adamax()
    group = first.add_group(model.l0, lr=1)
    first._momentum, second._alpha, group["lr"] = 0.7, 0.25, 2
    rm.save_checkpoint(tmp_path / "f", model, [first, second])
    first, second = rm.Sgd(), rm.Adamax()
    group = first.add_group(model.l0, lr=1)
    rm.load_checkpoint(tmp_path / "f", model, [first, second])
    assert (first._momentum, second._alpha, group) == (0.7, 0.25, {"lr": 2})


def test_extra_values_come_back_as_they_were(tmp_path):
    extra = {
        "atoms": [None, True, 2**70, 0.1, float("inf"), "é\0", b"\0\xff", np.float32(1.5)],
        "nested": {1: (2, [3]), ("a", 1): {}, "dict": {"array": "0"}},
    }
    arrays = {"empty": np.zeros((0, 3)), "ids": np.arange(3, dtype=np.int8), "point": np.array(1.0)}
    rm.save_checkpoint(tmp_path / "f", rm.Model(), **extra, **arrays, loss=rm.Node(2.0))
    result = rm.load_checkpoint(tmp_path / "f", rm.Model())
    for name, array in arrays.items():
        np.testing.assert_array_equal(result.pop(name), array, strict=True)
    assert float(result.pop("loss")) == 2
    assert repr(result) == repr(extra)


@pytest.mark.parametrize("value", [object(), [{1}], np.array([None]), np.ma.masked_all(1)])
def test_extra_values_that_would_need_pickle_are_refused(tmp_path, value):
    with pytest.raises(TypeError, match=r"extra\['thing'\]"):
        rm.save_checkpoint(tmp_path / "f", rm.Model(), thing=value)
    assert not list(tmp_path.iterdir())


def test_state_that_is_left_out_is_reported(tmp_path):
    free, opt = rm.Variable([1.0]), rm.Sgd()
    rm.sum(free).grad().update(opt)
    with pytest.warns(UserWarning, match="not in the model"):
        rm.save_checkpoint(tmp_path / "f", rm.Model(), opt)
    opt = Momentum()
    opt.seen = {1}
    with pytest.warns(UserWarning, match="Momentum.seen"):
        rm.save_checkpoint(tmp_path / "f", rm.Model(), opt)


@pytest.fixture
def path(tmp_path):
    model, opt = convnet(), rm.Adam(0.5)
    run(model, opt, 1)
    rm.save_checkpoint(tmp_path / "run.h5", model, opt)
    return tmp_path / "run.h5"


def assert_refused(path, opt, words):
    model = convnet()
    np.random.seed(5)
    with pytest.raises(ValueError, match=words):
        rm.load_checkpoint(path, model, opt)
    assert not model.parameters() and getattr(opt, "_lr", None) != 0.5
    assert np.random.rand() == np.random.RandomState(5).rand()


def test_another_optimizer_is_refused(path):
    grouped = rm.Adam()
    grouped.add_group(rm.Dense(1), lr=1)
    assert_refused(path, rm.Sgd(), "Adam in it but Sgd here")
    assert_refused(path, rm.LossScaler(rm.Adam()), "LossScaler")
    assert_refused(path, rm.Adam(schedule=rm.CosineSchedule(3)), "schedule")
    assert_refused(path, grouped, "groups")
    assert_refused(path, [rm.Adam(), rm.Adam()], "1 optimizers but 2")


def test_a_checkpoint_is_also_a_model_file_but_not_the_reverse(path):
    model = convnet()
    model.load(path)
    rm.load_checkpoint(path, model)
    model.save(path)
    assert_refused(path, rm.Adam(), "model.load")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('{"optimizers"', "[" * 100_000, "damaged"),
        ('["lr", 0.5]', '["lr", -1]', "lr must be"),
        ('["steps", 1]', '["steps", "x"]', "steps"),
        ('"root.l0/w"', '"root.l9/w"', "root.l9/w"),
        ('{"array": "0"}', '{"bytes": "0"}', "floats"),
        ('["pos", ', '["pos", 9999', "random state"),
        ('["attributes", {"dict": []}]', '["attributes", {"dict": [["reset", 1]]}]', "not state"),
    ],
)
def test_damaged_state_is_refused(path, old, new, words):
    with h5py.File(path, "r+") as file:
        state = file["checkpoint/state"][()].decode()
        assert old in state
        del file["checkpoint/state"]
        file["checkpoint/state"] = new.join(state.rsplit(old, 1))
    assert_refused(path, rm.Adam(), words)


def test_files_of_format_version_1_still_load():
    recorded = json.loads((FIXTURES / "version1.json").read_text())
    model, resumed = convnet(), convnet()
    model.load(FIXTURES / "model-version1.h5")
    assert_close(values(model), recorded["saved"], 0)
    opt = everything(resumed)
    assert rm.load_checkpoint(FIXTURES / "checkpoint-version1.h5", resumed, opt) == {"epoch": 3}
    assert (opt.optimizer.steps, opt.loss_scale) == (2, 131072)
    run(resumed, opt, 3)
    assert_close(values(resumed), recorded["after_three_more_steps"], 1e-4)


class Labelled(rm.Model):
    SERIALIZED = ("classes",)

    def __init__(self):
        self.l0, self.l1, self.l2 = rm.Dense(2), rm.BatchNormalize(), rm.Dense(2)
        self.gain, self.classes = rm.Variable(1.0), None

    def forward(self, x):
        return self.l2(self.l1(self.l0(x))) * self.gain


def test_a_file_of_format_version_2_loads():
    model, opt = Labelled(), rm.Adam()
    extra = rm.load_checkpoint(FIXTURES / "checkpoint-version2.h5", model, opt)
    assert model.classes == [b"cat", b"dog"] and model.l2.params.w is model.l0.params.w
    step(model, opt, extra["x"])
    assert_close(values(model), extra["after_one_more_step"])


class Alternating(rm.Optimizer):
    """It wraps another, and has state of its own."""

    def __init__(self):
        self.optimizer, self.counts = rm.Adam(0.1), {}

    def __call__(self, dy, node):
        self.counts[id(node)] = self.counts.get(id(node), 0) + 1
        return self.optimizer(dy, node) * (self.counts[id(node)] % 2)


def by_checkpoint(model, opt, path):
    rm.save_checkpoint(path, model, opt)
    rm.load_checkpoint(path, twin := rm.Dense(2), other := type(opt)())
    return twin, other


@pytest.mark.parametrize("make", [Momentum, Alternating])
@pytest.mark.parametrize(
    "carry",
    [
        by_checkpoint,
        lambda model, opt, path: copy.deepcopy(by_checkpoint(model, opt, path)),
        lambda model, opt, path: copy.deepcopy(copy.deepcopy((opt, model)))[::-1],
        lambda model, opt, path: pickle.loads(pickle.dumps((model, opt))),
    ],
)
def test_state_by_id_follows_its_weights(make, carry, tmp_path):
    model, opt, x = rm.Dense(2), make(), np.random.randn(3, 4)
    step(model, opt, x)
    twin, other = carry(model, opt, tmp_path / "run.h5")
    for _ in range(3):
        step(model, opt, x)
        step(twin, other, x)
    np.testing.assert_array_equal(twin.params.w, model.params.w)


def test_an_optimizer_keeps_holding_the_weights_themselves(tmp_path):
    model, opt = rm.Dense(2, input_size=(3,)), Alternating()
    opt.weights = [model.params.w]
    rm.save_checkpoint(tmp_path / "run.h5", model, opt)
    rm.load_checkpoint(tmp_path / "run.h5", model, opt)
    rm.load_checkpoint(tmp_path / "run.h5", model, rm.Adam())  # The wrapper may be left out.
    assert opt.weights[0] is model.params.w
