"""What the release of format version 1 offered and pickled is still there."""

import functools
import importlib
import inspect
import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import renomlike as rm

from ..helpers import assert_close

FIXTURES = Path(__file__).parents[1] / "fixtures"
RECORDED = json.loads((FIXTURES / "objects-version1.json").read_text())


@pytest.fixture
def objects():
    return pickle.loads((FIXTURES / "objects-version1.pickle").read_bytes())


def public(name):
    return functools.reduce(getattr, name.split("."), rm)


def test_a_pickled_model_and_optimizer_go_on_training(objects, device):
    model, losses = objects["model"], []
    for _ in RECORDED["losses"]:
        with model.train():
            loss = rm.mean(model(objects["x"]) ** 2)
        loss.grad().update(objects["optimizer"])
        losses.append(float(loss))
    assert_close(losses, RECORDED["losses"], 1e-4)


def test_pickled_layers_give_the_same_outputs(objects, device):
    for name, (layer, x) in objects["layers"].items():
        y = layer(x)
        assert_close(y[0] if isinstance(y, tuple) else y, RECORDED["outputs"][name])


def test_pickled_values_are_whole(objects):
    w = objects["variable"]
    assert (type(w), w.tolist(), w.weight_decay, w.note) == (rm.Variable, [1, 2], 0.5, "kept")
    assert [array.tolist() for array in (objects["node"], *objects["views"])] == [
        [2, 4],
        [1],
        [2, 4],
    ]
    (x, y), _ = objects["distributor"].batch(2, shuffle=False)
    assert (np.asarray(x).tolist(), np.asarray(y).tolist()) == ([[0, 1], [2, 3]], [[0], [1]])
    assert len(objects["history"]["train_loss"]) == 2


def test_every_public_object_is_found_under_its_old_path(objects):
    assert [name for name, value in objects["public"].items() if value is not public(name)] == []
    assert importlib.import_module("renomlike.core.table").DIFFERENTIABLE[np.add]


def test_every_argument_keeps_its_name_and_place():
    changed = []
    for name, released in RECORDED["signatures"].items():
        if released is None:
            continue
        now = inspect.signature(public(name)).parameters
        names = [each for each in released.split() if each[0] != "*"]
        by_place = [each for each in names if each[0] != "="]
        if list(now)[: len(by_place)] != by_place or {n.lstrip("=") for n in names} - now.keys():
            changed.append(name)
    assert changed == []


@pytest.mark.parametrize(
    "call",
    [
        lambda x, one: rm.lrn(x, n=one),
        lambda x, one: rm.Lrn(one)(x),
        lambda x, one: rm.conv(x, x, groups=one),
        lambda x, one: rm.deconv(x, x, groups=one),
        lambda x, one: np.roll(x, 1, one),
        lambda x, one: len(rm.ReplayBuffer(one, [one], 4).get_minibatch(one)),
        lambda x, one: len(list(rm.RandomSearcher({"a": [1, 2]}).suggest(one))),
    ],
)
def test_true_still_counts_as_1(call):
    x = rm.Variable(np.random.randn(3, 3, 2, 2))
    assert_close(call(x, True), call(x, 1), 0)


@pytest.mark.parametrize("call", [rm.Dense, rm.set_renom_seed])
def test_true_is_still_no_size_of_a_layer_and_no_seed(call):
    with pytest.raises(ValueError, match="whole number"):
        call(True)


def test_one_number_may_still_come_in_an_array():
    values = np.random.randn(3, 3)
    x = rm.Variable(values)
    assert_close(np.var(x, ddof=np.array([1])), values.var(ddof=1))
    assert_close(np.cross(x, x.T, axis=[0]), np.cross(values, values.T, axis=0))
    assert rm.swish(3.0, np.array(1)).dtype == rm.leaky_relu(3.0, np.array(1)).dtype == np.float32
