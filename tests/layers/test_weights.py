"""Training, freezing, clipping, copying and casting agree on what a model consists of."""

import copy
import pickle
import threading
import warnings

import numpy as np
import pytest

import renomlike as rm
from renomlike.layers.model import weights

from ..helpers import assert_close
from .nets import Net, X, moved, step

# ---- Variables in attributes ----


def test_a_variable_in_an_attribute_is_a_parameter(net):
    assert moved(net) == {"token", "scales.0.a", "body.w", "body.b", "head.w", "head.b"}
    with net.prevent_update():
        assert moved(net) == set()
    net.set_prevent_update(True)
    assert moved(net) == set()
    net.set_prevent_update(False)
    assert "token" in moved(net, lambda m: rm.sum(m(X)).grad().update(models=[m]))


def test_it_is_copied_and_cast_with_the_rest(net):
    twin = Net()
    twin.copy_params(net)
    assert_close(twin(X), net(X), 0)
    assert {slot.node.dtype.name for slot in weights.slots(net.astype("float64"))} == {"float64"}
    assert type(net.scales) is tuple and not net.table.auto_update
    assert len(moved(net)) == 6


def test_one_that_a_prevented_call_makes_is_prevented():
    class Lazy(rm.Model):
        def forward(self, x):
            self.gain = rm.Variable(1.0)
            return x * self.gain

    with Lazy().prevent_update() as model:
        rm.sum(model(X + 1)).grad().update()
    assert model.gain == 1


def test_an_attribute_and_an_item_of_params_may_have_one_name():
    model = rm.Dense(2, (3,))
    model.w, model.alias = rm.Variable(1.0), model.params.b
    assert list(model.parameters()) == ["w", "b", "__variable__.w"]


def test_attributes_may_have_the_names_that_come_to_mind(net, tmp_path):
    for name in "_models _members _children _search _survey parameters summary freeze".split():
        setattr(net, name, [1])
    step(net), net.truncate(), net.detach_graph(), net.save(tmp_path / "f", only="head")
    assert len(list(net.iter_models())) == 3


# ---- Blocks ----


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_blocks_may_end_in_any_order(net, order):
    blocks = [net.train(), net.train()]
    for block in blocks:
        block.__enter__()
    blocks[order[0]].__exit__(None, None, None)
    assert net.head.params.w.auto_update
    blocks[order[1]].__exit__(None, None, None)
    assert not net.head.params.w.auto_update


def test_threads_train_one_model_at_once():
    model, reached = rm.Dense(2, (3,)), []

    def work():
        for _ in range(100):
            with model.train():
                reached.append(rm.sum(model(X)).grad().get(model.params.w, None) is not None)

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert reached == [True] * 400 and not model.auto_update


def test_a_layer_made_in_forward_is_trained_from_its_first_call():
    class Grows(rm.Model):
        def forward(self, x):
            self.late = rm.Sequential([rm.Dense(2)])
            return self.late(x)

    model = Grows()
    assert step(model).get(model.late[0].params.w).any() and not model.late.auto_update


# ---- Freezing ----


def test_a_shared_layer_answers_to_each_of_its_names(tmp_path):
    inner = rm.Dense(3, (3,))
    shared = rm.Sequential([inner])
    model = rm.Sequential([inner, shared, rm.Sequential([shared]), rm.Dense(3, (3,))])
    model[2].parent = model
    assert model.save(tmp_path / "f", only="l2").used == ["l0.w", "l0.b"]
    assert moved(model.freeze("l2.*.w")) == {"l0.b", "l3.w", "l3.b"}


def test_freezing_saves_the_work(device):
    model = rm.Sequential([rm.Dense(3), rm.Dense(3), rm.Dense(3)]).freeze().unfreeze("l1")
    outputs, opt = [], rm.Adam()
    for layer in model:
        layer.add_hook(outputs.append)
    grads = step(model, opt)
    assert [output._tracked or bool(output._record.time) for output in outputs] == [0, 1, 1]
    assert [n for n, w in model.parameters().items() if grads.get(w, None) is not None] == [
        "l1.w",
        "l1.b",
    ]
    assert len(list(opt._states.items())) == 2 and model.summary().trainable == 12
    assert len(moved(model.unfreeze())) == 6


def test_freezing_by_name(net):
    assert moved(net.freeze("*.w", "scales")) == {"token", "body.b", "head.b"}
    with pytest.raises(ValueError, match="nothing is named 'haed'"):
        net.freeze("haed")
    assert not net.unfreeze().table.auto_update


def test_copies_stay_frozen_and_files_do_not_freeze(net, tmp_path):
    net.freeze("body", "token")
    for twin in copy.deepcopy(net), pickle.loads(pickle.dumps(net)), net.astype("float64"):
        assert moved(twin) == {"scales.0.a", "head.w", "head.b"}
    rm.save_checkpoint(tmp_path / "f", net)
    loaded, copied, resumed = Net().freeze("head"), Net().freeze("head"), Net()
    loaded.load(tmp_path / "f")
    copied.copy_params(net)
    rm.load_checkpoint(tmp_path / "f", resumed)
    assert moved(loaded) == moved(copied) == {"token", "scales.0.a", "body.w", "body.b"}
    assert moved(resumed) == moved(net)
    rm.save_checkpoint(tmp_path / "f", net, rm.Adam())
    rm.load_checkpoint(tmp_path / "f", loaded)  # Without the optimizer this is a new run.
    assert moved(loaded) == moved(copied)


def test_a_frozen_batch_norm_keeps_to_its_statistics(device):
    model = rm.Sequential([rm.Dense(3), rm.BatchNormalize()])
    step(model)
    mean = model[1]._mov_mean
    step(model.freeze("l1"), x=X + 5)
    training = model(X)
    model.set_models(inference=True)
    assert_close(model[1]._mov_mean, mean, 0)
    assert_close(model(X), training, 0)


@pytest.mark.parametrize("create_graph", [False, True])
def test_prevented_weights_do_not_count_in_clipping(device, create_graph):
    a, b = (rm.Dense(1, (1,), ignore_bias=True, initializer=rm.Constant(0)) for _ in range(2))
    with a.train(), b.train(), a.prevent_update():
        grads = rm.sum(100 * a.params.w + b.params.w).grad(create_graph=create_graph)
        rm.GradientClipping(1)(grads)
        grads.update(rm.Sgd(1.0, 0))
    assert (a.params.w.item(), b.params.w.item()) == (0, -1)


# ---- Copies ----


@pytest.mark.parametrize("built", [False, True])
def test_a_copy_has_the_running_statistics(device, built):
    source, twin = rm.BatchNormalize(initializer=rm.Constant(1)), rm.BatchNormalize()
    with source.train(), twin.train():
        source(np.array([[10.0], [30.0]]))
        if built:
            twin(X[:, :1])
    twin.copy_params(source)
    step(source, x=X[:, :1])
    twin.set_models(inference=True)
    assert_close(twin(np.array([[20.0]])), [[0.2 / 198**0.5]], 1e-4)


def test_a_copy_of_a_model_without_weights_yet_warns():
    source, target = (rm.Sequential([rm.Dense(2), rm.Relu()]) for _ in range(2))
    with pytest.warns(UserWarning, match="the source has no weights yet"):
        target.copy_params(source)


def test_a_copy_has_the_ties_and_the_constants(device, tmp_path):
    def make():
        return rm.Sequential([rm.Dense(3), rm.Dense(3)])

    source, copied, loaded, untied = make(), make(), make(), make()
    source(X), untied(X)
    source[1].params = {"w": source[0].params.w, "b": rm.constant(np.ones((1, 3)))}
    source.save(tmp_path / "f")
    copied.copy_params(source), loaded.load(tmp_path / "f")
    for twin in copied, loaded, copy.deepcopy(source), source.astype("float64"):
        assert twin[0].params.w is twin[1].params.w
        assert step(twin).get(twin[1].params.b, None) is None
    with pytest.raises(ValueError, match="tied"):
        source.copy_params(untied)


def test_replicas_gradients_of_a_tied_weight_count_once(device):
    model = rm.Sequential([rm.Dense(3, (3,)), rm.Dense(3, (3,))])
    model[1].params.w = w = model[0].params.w
    replica = copy.deepcopy(model)
    with model.train(), replica.train():
        grads, theirs = (rm.sum(each(X)).grad() for each in (model, replica))
    model.join_grads(grads, [(replica, theirs)])
    assert_close(grads.get(w), 2 * theirs.get(replica[0].params.w))


def test_other_nodes_can_stand_in(net):
    before, zero = net(X), rm.Variable(0.0)
    with weights.standing_in(net, {"scales.0.a": zero, "head.b": rm.Node(np.ones((1, 2)))}):
        assert_close(net(X), np.tile(net.table.as_ndarray(), (4, 1)))
    assert_close(net(X), before, 0)


# ---- Hooks ----


def test_a_hook_reads_an_output_and_its_gradient(net):
    seen = []
    with net.body.add_hook(seen.append):
        twin = copy.deepcopy(net)
        twin(X)
        grads = step(net)
    net(X)
    (hidden,) = seen
    assert_close(hidden, twin.body(X))
    assert_close(rm.sum(grads.get(hidden), axis=0), grads.get(net.token))


def test_a_recomputed_layer_runs_its_hook_once():
    layer, seen = rm.Dense(3), []
    layer.add_hook(seen.append)
    with layer.train():
        rm.sum(rm.recompute(layer, X)).grad()
    assert len(seen) == 1


# ---- Outside train() ----

IDS, IMAGES, STEPS = np.array([[0], [2]]), np.random.rand(2, 4, 3, 3), np.random.rand(2, 3, 4)


@pytest.mark.parametrize(
    ("layer", "inputs"),
    [
        *[
            (kind(3), [X])
            for kind in (rm.Dense, rm.WeightNormalize, rm.Rnn, rm.Gru, rm.PeepholeLstm)
        ],
        *[(kind(), [IMAGES]) for kind in (rm.BatchNormalize, rm.LayerNormalize, rm.GroupNormalize)],
        *[
            (kind(), [IMAGES])
            for kind in (rm.L2Norm, rm.PRelu, rm.LayerNorm, rm.RMSNorm, rm.Deconv2d)
        ],
        *[(kind(2), [STEPS]) for kind in (rm.ChainedLSTM, rm.SequenceGru, rm.Conv1d)],
        *[(kind(2, 3), [IDS]) for kind in (rm.Embedding, rm.Lookup)],
        (rm.MultiHeadAttention(2), [STEPS, STEPS + 1]),
        (rm.TreeLstm(3), [X, X + 1]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_input_with_history_brings_every_weight_its_gradient(layer, inputs):
    def gradients(*given):
        layer.truncate()
        y = layer(*given)
        grads = rm.sum((y[0] if isinstance(y, tuple) else y) ** 3).grad()
        return [grads.get(w) for w in layer.parameters().values()]

    outside = gradients(rm.Variable(inputs[0]), *inputs[1:])
    with layer.train():
        for ours, expected in zip(outside, gradients(*inputs), strict=True):
            assert_close(ours, expected)


@pytest.mark.parametrize(
    ("layer", "name", "x"),
    [
        (rm.Conv2d(None, 1), "channel", IMAGES),
        (rm.Dense(None), "output_size", X),
        (rm.Lstm(None), "output_size", X),
    ],
)
def test_a_size_may_be_left_open_until_the_layer_is_built(layer, name, x, tmp_path):
    empty = copy.deepcopy(layer)
    with pytest.raises(ValueError, match=f"{name} must be a whole number"):
        layer(x)
    setattr(layer, f"_{name}", 5)
    assert layer(x).shape[1] == 5
    layer.save(tmp_path / "f")
    with warnings.catch_warnings(action="error"):
        empty.load(tmp_path / "f")
    assert list(empty.params) == list(layer.params)


def test_a_result_in_the_place_of_a_variable_in_a_list_is_loud():
    model = rm.Model()
    model.scales = [rm.Variable(1.0)]
    with model.train():
        pass
    with rm.no_grad():
        model.scales[0] -= 0.1
    with pytest.warns(rm.GradientWarning, match=r"scales\[0\] is no longer"), model.train():
        pass


def test_saving_warns_of_layers_in_an_array(tmp_path):
    model = rm.Model()
    model.grid = np.array([[rm.Dense(1, (1,))]])
    with pytest.warns(UserWarning, match="grid reaches a Dense"):
        model.save(tmp_path / "model.h5")
