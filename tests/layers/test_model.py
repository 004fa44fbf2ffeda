import copy

import numpy as np
import pytest

import renomlike as rm

from ..helpers import assert_close

X = np.arange(8.0).reshape(2, 4) / 8


class Net(rm.Model):
    def __init__(self):
        self.blocks = [rm.Dense(4), {"inner": rm.Dense(4)}]
        self.head = self.same_head = rm.Dense(2)

    def forward(self, x):
        return self.head(self.blocks[1]["inner"](self.blocks[0](x)))


def gradients(model):
    with model.train():
        return rm.sum(model(X)).grad()


def weights(model):
    return np.concatenate([w.as_ndarray().ravel() for w in model.parameters().values()])


def test_children_are_found_once_in_attributes_lists_and_dicts():
    model = rm.Sequential([Net()])
    paths = [".".join(path) for path, _, _ in model.flatten_values()]
    assert paths == [
        "root",
        "root.l0",
        "root.l0.head",
        "root.l0.blocks.0",
        "root.l0.blocks.1.inner",
    ]
    assert len(gradients(model)._auto_updates) == len(model.parameters()) == 6
    assert model.values()[0]["l0"][0]["head"][1]["w"] is model.l0.head.params.w


def test_only_train_records_and_it_nests():
    model = Net()
    assert rm.sum(model(X)).grad().variables == {}
    with model.train() as same:
        with model.head.train():
            pass
        assert same is model and model.head.params.w.auto_update
    assert not model.head.params.w.auto_update and not model.inference
    model.set_auto_update(True)
    assert len(rm.sum(model(X)).grad()._auto_updates) == 6


def test_a_model_outside_train_is_updated_unless_prevented(device):
    first, second = rm.Dense(4, (4,)), rm.Dense(1, (4,))
    for prevent in (True, False):
        with first.train():
            grads = rm.sum(second(first(X))).grad()
        before = weights(second)
        with second.prevent_update() if prevent else second.train():
            grads.update()
        assert np.array_equal(weights(second), before) == prevent


def test_update_can_be_limited_to_models_own_params():
    model = Net()
    grads = gradients(model)
    before = weights(model.blocks[0]), weights(model.head)
    grads.update(models=[model, model.head])
    assert np.array_equal(weights(model.blocks[0]), before[0])
    assert not np.array_equal(weights(model.head), before[1])


def test_params():
    layer = rm.Dense(2, input_size=(4,))
    with pytest.raises(ValueError, match="'w' must be a Node"):
        layer.params = {"b": rm.Variable(1), "w": np.ones(2)}
    assert layer.params.b.shape == (1, 2) and layer.params["w"] is layer.params.w
    layer.params = {}
    assert layer(np.ones((1, 7))).shape == (1, 2) and layer.params.w.shape == (7, 2)


def test_a_deep_copy_is_independent_and_trainable(device):
    model = Net()
    gradients(model).update()
    twin, before = copy.deepcopy(model), weights(model)
    assert_close(weights(twin), before)
    gradients(twin).update()
    assert twin.head is twin.same_head and twin.head.params.w.weight_decay == 0
    assert not np.allclose(weights(twin), before)
    assert_close(weights(model), before)


def test_copy_params_and_join_grads(device):
    model, replica = Net(), Net()
    grads = gradients(model)
    replica.copy_params(model)
    assert_close(replica(X), model(X))
    alone = rm.to_value(grads.get(model.head.params.w)).copy()
    model.join_grads(grads, [(replica, gradients(replica))])
    assert_close(grads.get(model.head.params.w), 2 * alone)
    with pytest.raises(ValueError, match="same architecture"):
        rm.Dense(3, (4,)).copy_params(model.head)


def test_sequential():
    model = rm.Sequential([rm.Dense(3), rm.relu])
    model.append(rm.Dense(1))
    assert model[2] is model.l2 is model._layers[-1] and len(model[1:]) == 2
    assert_close(model[2](model[:2](X)), model(X))
    with pytest.raises(TypeError, match=r"layer 0 .*instance"):
        rm.Sequential([rm.Dense])


def test_a_layer_of_a_sequential_can_be_replaced():
    model = rm.Sequential([rm.Dense(4), rm.Dense(5)])
    model.l1 = rm.Dense(2)
    assert model(X).shape[1] == 2
    model[-1] = rm.Dense(3)
    assert model(X).shape[1] == 3 and model[1] is model.l1
    assert list(model.parameters()) == ["l0.w", "l0.b", "l1.w", "l1.b"]
    with pytest.raises(TypeError, match=r"layer 1 .*instance"):
        model.l1 = rm.Dense


def test_truncate_survives_a_reference_to_the_parent():
    model = rm.Sequential([rm.Lstm(2), rm.Dense(2)])
    model.l1.parent = model
    first = model(X)
    model.truncate()
    assert_close(model(X), first)


def test_bad_layer_arguments():
    with pytest.raises(ValueError, match="Dense: output_size must be a whole number"):
        rm.Dense(2.5)
    with pytest.raises(ValueError, match=r"Dense: x is \(3,\) but needs a batch axis"):
        rm.Dense(2)(np.ones(3))


@pytest.mark.parametrize(
    "initializer, shape, std",
    [
        (rm.GlorotNormal(), (200, 300), (2 / 500) ** 0.5),
        (rm.GlorotUniform(gain=2), (60, 40, 3, 3), 2 * (2 / 900) ** 0.5),
        (rm.HeNormal(), (200, 300), (2 / 200) ** 0.5),
        (rm.HeUniform(), (60, 40, 3, 3), (2 / 360) ** 0.5),
        (rm.Gaussian(std=0.3), (200, 300), 0.3),
        (rm.Uniform(-3, 3), (200, 300), 3**0.5),
        (rm.Orthogonal(), (200, 300), 300**-0.5),
    ],
)
def test_initializers(initializer, shape, std):
    w = initializer(shape)
    assert w.shape == shape and w.dtype == np.float32
    assert w.std() == pytest.approx(std, rel=0.02) and abs(w.mean()) < 0.03 * std


def test_settings_are_checked_and_restored():
    with pytest.raises(ValueError, match="precision must be"):
        rm.config.set(autotune=False, precision=np.float16)
    with pytest.raises(TypeError, match="no setting 'fast'"):
        rm.config.set(fast=True)
    assert rm.config.autotune
    with rm.config.using(precision="float64"):
        assert rm.precision is np.float64 and rm.Dense(1)(X).dtype == np.float64
    assert rm.precision is np.float32


def test_train_notices_every_change_to_the_tree():
    model = Net()
    changes = [
        lambda layer: model.blocks.append(layer),
        lambda layer: model.blocks[1].update(inner=layer),
        lambda layer: setattr(model.head, "extra", (1, [layer])),
        lambda layer: model.head.extra[1].insert(0, layer),
        lambda layer: setattr(model, "head", layer),
        lambda layer: setattr(model, "kept", [np.ones(3), layer]),
    ]
    for change in changes:
        with model.train():
            layer = rm.Dense(1, (1,))
        change(layer)
        with model.train():
            assert layer.params.w.auto_update
        assert list(model.iter_models()) == [each for _, each in model._walk()]


def test_a_layer_that_is_given_an_output_with_its_state_says_so():
    with pytest.raises(ValueError, match=r"Dense: x is a tuple.*\(y, state\)"):
        rm.Sequential([rm.SequenceLstm(4), rm.Dense(2)])(np.ones((3, 5, 2)))
