"""Training, freezing, clipping, copying and casting agree on what a model consists of."""

import collections
import copy
import functools
import gc
import pickle
import threading
import types
import warnings
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import renomlike as rm
from renomlike.layers.model import tree, weights

from ..helpers import assert_close

X = np.linspace(-1, 1, 12).reshape(4, 3)


class Net(rm.Model):
    def __init__(self):
        self.body, self.head = rm.Dense(3), rm.Dense(2)
        self.token = rm.Variable(np.random.rand(3))
        self.scales = ({"a": rm.Variable(2.0)},)
        self.table = rm.Variable(np.random.rand(2), auto_update=False)

    def forward(self, x):
        return self.head(self.body(x) + self.token) * self.scales[0]["a"] + self.table


def values(model):
    return {name: node.as_ndarray() for name, node in model.parameters().items()}


def step(model, opt=None, x=X):
    with model.train():
        grads = rm.sum(model(x) ** 2).grad()
    grads.update(opt or rm.Sgd(0.01))
    return grads


def moved(model, act=step):
    before = values(model)
    act(model)
    return {name for name, now in values(model).items() if not np.array_equal(now, before[name])}


@pytest.fixture
def net(device):
    model = Net()
    model(X)
    return model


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


# ---- Layers that the model does not hold ----


class Box:
    def __init__(self):
        self.layer = rm.Dense(3)

    def __call__(self, x):
        return self.layer(x)


@pytest.mark.parametrize("before", [[], [rm.Dense(3)]], ids=["first", "inside"])
def test_a_layer_that_is_not_held_is_loud(before):
    inner = rm.Dense(3)
    for hidden in Box(), lambda x: x + inner(x), lambda x: rm.Dense(3)(x):
        model = rm.Sequential([*before, hidden, rm.Dense(1)])
        with pytest.warns(rm.GradientWarning, match="does not hold") as caught:
            step(model)
        assert caught[0].filename == __file__
        with rm.strict(), pytest.raises(ValueError, match="does not hold"):
            step(model)


@pytest.mark.parametrize("hide", [collections.deque, set, lambda layers: [Box()]])
def test_so_it_is_when_another_method_calls_it(hide):
    model = rm.Model()
    model.out, model.others = rm.Dense(1), hide([rm.Dense(3)])
    with model.train(), pytest.warns(rm.GradientWarning, match="does not hold"):
        model.out(next(iter(model.others))(X))


def test_a_save_names_the_weights_that_it_misses(tmp_path):
    gain, inner, teacher = rm.Variable(1.0), rm.Dense(3, (3,)), rm.Dense(3, (3,)).freeze()
    for hidden in lambda x: x * gain, inner.forward, functools.partial(np.multiply, gain):
        with pytest.warns(UserWarning, match="l1 reaches a (Dense|Variable) that is not saved"):
            rm.Sequential([rm.Dense(3), hidden]).save(tmp_path / "f")
    model = rm.Sequential([inner, lambda x: inner(teacher(x)) + model[0].params.b])
    model.owner, model.grads = types.SimpleNamespace(model=model, gain=gain), (gain * 2).grad()
    model[0].get_parent = lambda: model
    with warnings.catch_warnings(action="error"):
        model.save(tmp_path / "f"), model[0].save(tmp_path / "f")


def test_so_it_does_for_those_of_a_class_a_slot_or_a_closure(tmp_path):
    gain = rm.Variable(1.0)

    class Scaled(rm.Model):
        __slots__ = ("offset",)
        shared = rm.Variable(2.0)

        def forward(self, x):
            return x * gain * self.shared + self.offset

    model = Scaled()
    model.offset = rm.Variable(3.0)
    with pytest.warns(UserWarning, match="reaches a Variable that is not saved") as caught:
        model.save(tmp_path / "f")
    assert {str(w.message).split()[1] for w in caught} == {"forward", "offset", "shared"}


def test_layers_that_are_outside_on_purpose_are_quiet():
    class Calls(rm.Model):
        def __init__(self, function):
            self.layers, self.function = rm.Sequential([rm.Dense(3), rm.Dense(3)]), function

        def forward(self, x, *others):
            return self.layers(self.function(self, x, *others))

    frozen, own = rm.Dense(3).freeze(), rm.Dense(3)
    step(Calls(lambda m, x: frozen(x)))
    step(Calls(lambda m, x: m.layers[:1](rm.Dropout()(x))))
    step(Calls(rm.no_grad()(lambda m, x: own(x))))
    with own.train():
        step(Calls(lambda m, x: own(x)))
    with Calls(lambda m, x, other: other(x)).train() as model:
        assert model(X, rm.Sequential([own])).shape == X.shape


@pytest.mark.parametrize("change", [lambda w: w - 0.01, lambda w: np.clip(w, -0.1, 0.1)])
def test_a_result_in_a_variables_place_is_loud(net, change):
    original = net.head.params.w
    net.head.params.w = change(original)
    net(X)
    with pytest.warns(rm.GradientWarning, match=r"params.w.copy_from"):
        step(net)
    for meant in original, rm.constant(original), rm.Node(original.as_ndarray()):
        net.head.params.w = meant
        step(net)


def test_so_it_is_in_an_attribute_but_not_for_a_recurrent_state(net):
    step(net)
    with rm.no_grad():
        net.token -= 0.01
    with pytest.warns(rm.GradientWarning, match="token.copy_from"):
        step(net)
    model = rm.Sequential([rm.Dense(3), lambda x: setattr(model, "h", x + model.h[:1]) or model.h])
    for _ in range(2):
        model.h = rm.Variable(np.zeros((1, 3)))
        step(model)
        with model.train():
            model.h = rm.constant(model.h)


def test_a_layers_rate_can_be_assigned(device):
    model = rm.Sequential([rm.Dropout(0.5), rm.BatchNormalize()])
    model[0].dropout_ratio, model[1].momentum = 0, 0.5
    step(model)
    assert_close(model[1]._mov_mean, X.mean(0, keepdims=True) / 2)


def test_assigning_another_of_its_arguments_is_loud():
    with pytest.warns(UserWarning, match="Conv2d: assigning stride changes nothing"):
        rm.Conv2d().stride = 2
    with warnings.catch_warnings(action="error"):
        rm.Conv2d().label = type("Mine", (rm.Conv2d,), {})().stride = 2


@pytest.mark.parametrize("recorded", [False, True])
def test_a_load_or_a_copy_puts_the_variable_back(net, tmp_path, recorded):
    source = copy.deepcopy(net)
    source.save(tmp_path / "f")
    for restore in lambda: net.load(tmp_path / "f"), lambda: net.copy_params(source):
        with (net if recorded else source).train():
            net.head.params.w = net.head.params.w * 0.5
        restore()
        assert_close(net(X), source(X), 0)
        assert "head.w" in moved(net)


def test_a_loaded_batch_norm_can_be_built_again_for_another_size(tmp_path):
    source, layer = rm.BatchNormalize(), rm.BatchNormalize()
    step(source), source.save(tmp_path / "f"), layer.load(tmp_path / "f")
    layer.params = {}
    step(layer, x=X[:, :2])
    assert layer._mov_mean.shape == (1, 2)


def test_a_weight_that_another_model_computes_is_quiet():
    layer, source = rm.Dense(2, (3,)), rm.Variable(np.ones((3, 2)))
    for _ in range(2):
        layer.params.w = source * 2
        assert step(layer).get(source).any()


# ---- Large containers ----


def test_a_vocabulary_is_searched_once(monkeypatch):
    model, seen, is_notable = Net(), [], tree._is_notable
    model.words, model.log = {str(k): (k,) for k in range(5000)}, [0.0] * 1000
    step(model)
    monkeypatch.setattr(tree, "_is_notable", lambda kind: seen.append(kind) or is_notable(kind))
    model.words["new"] = (1,)
    model.log.append(1.0)
    step(model), model.truncate(), model.parameters(), model.set_models(inference=True)
    assert len(seen) < 500


def test_logs_and_states_cause_no_new_search(net):
    net.log, net.state, net.twice = [], None, [net.scales]
    found = tree.survey(net)
    net.log.append({"loss": 1.0})
    net.state = (rm.Node(1), rm.Node(2))
    assert tree.survey(net) is found
    net.log[0]["gain"] = rm.Variable(1.0)
    assert "log.0.gain" in net.parameters()


@given(st.lists(st.tuples(*[st.integers(0, 99)] * 3), max_size=12))
def test_what_is_kept_equals_a_new_search(edits):
    model = rm.Model()
    model.a, model.b = [rm.Dense(1), {}], None
    containers = [vars(model), model.a, model.a[1]]
    for where, key, what in edits:
        tree.survey(model)
        target, other = containers[where % len(containers)], containers[1:][what % 2 - 1]
        value = [None, rm.Variable(1.0), rm.Dense(1), [], {}, other, (other,), other.copy()][
            what % 8
        ]
        containers += [value] if isinstance(value, list | dict) else []
        if isinstance(target, dict):
            target["abc"[key % 3]] = value
        else:
            target[key % 3 : key % 3 + 1] = [value]
        kept, new = (tree.survey(model, afresh).members for afresh in (False, True))
        assert {id(member) for _, member in kept} == {id(member) for _, member in new}


def test_a_layer_among_the_data_is_still_found(tmp_path):
    model = rm.Sequential([lambda x: model.words[500](x)])
    model.words = [None] * 1000
    model.parameters()
    model.words[500], model.words[600] = rm.Dense(2), None
    assert step(model).get(model.words[500].params.w).any()
    model.more = list(range(1000))
    model.parameters()
    model.more[3] = rm.Variable(1.0)
    assert "more.3" in model.save(tmp_path / "f", only="*").used


def test_containers_may_hold_each_other(net):
    net.graph = [{"neighbours": []} for _ in range(30)]
    for place in net.graph:
        place["neighbours"] += net.graph
    assert len(moved(net)) == 6
    net.graph[5]["weight"] = rm.Variable(1.0)
    assert len(net.parameters()) == 7


def test_a_model_that_is_dropped_frees_its_weights_at_once(device, tmp_path):
    model = Net()
    gc.disable()
    try:
        step(model), model.truncate(), model.freeze("head"), model.save(tmp_path / "f")
        held = [weakref.ref(node) for node in model.parameters().values()]
        del model
        assert not any(reference() is not None for reference in held)
    finally:
        gc.enable()


def test_names_follow_the_attributes(net):
    assert "scales.0.a" in net.parameters()
    net.scales[0]["b"] = net.scales[0].pop("a")
    assert "scales.0.b" in net.parameters()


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
