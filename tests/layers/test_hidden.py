"""Layers and Variables that a model uses but does not hold are reported."""

import collections
import copy
import functools
import types
import warnings

import numpy as np
import pytest

import renomlike as rm
from renomlike.layers.model import tree

from ..helpers import assert_close
from .nets import X, moved, step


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
        with pytest.warns(rm.GradientWarning, match="does not hold") as caught, model.train():
            model(X)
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


def test_layers_made_inside_forward_are_trained_at_once_after_one_search(monkeypatch):
    class Growing(rm.Model):
        def __init__(self):
            self.blocks = []

        def forward(self, x):
            for k in range(20):
                if k == len(self.blocks):
                    self.blocks.append(rm.Sequential([rm.Dense(3), rm.Tanh()]))
                x = x + self.blocks[k](rm.Dropout(0)(X)) @ self.blocks[k][0].params.w.T
            return x

    model, searched, search = Growing(), [], tree.Survey
    monkeypatch.setattr(tree, "Survey", lambda m, afresh: searched.append(m) or search(m, afresh))
    first = step(model, rm.Sgd(0))
    assert searched.count(model) == 2
    second = step(model)
    for w in model.parameters().values():
        assert_close(first.get(w), second.get(w))
    assert not any(layer.auto_update for layer in model.iter_models())


@pytest.mark.parametrize(
    "change",
    [lambda w: w - 0.01, lambda w: np.clip(w, -0.1, 0.1), lambda w: rm.Node(w.as_ndarray())],
)
def test_a_result_in_a_variables_place_is_loud(net, change):
    original = net.head.params.w
    net.head.params.w = change(original)
    net(X)
    with pytest.warns(rm.GradientWarning, match=r"params.w.copy_from"):
        step(net)
    for meant in original, rm.constant(original):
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


@pytest.mark.parametrize("kind", [rm.Dropout, rm.BatchNormalize])
def test_a_layer_that_inference_has_not_reached_is_loud(kind):
    held, made_inside = rm.Sequential([kind()]), rm.Sequential([lambda x: kind()(x)])
    held.inference = True
    made_inside.set_models(inference=True)
    for model in held, made_inside:
        with pytest.warns(UserWarning, match="acts as in training"):
            model(X)
    held[0].inference = False  # On purpose, as for Monte Carlo dropout.
    with warnings.catch_warnings(action="error"):
        held(X)


def test_a_cast_keeps_a_variable_in_an_attribute_from_updates(net):
    net.set_prevent_update(True)
    assert not moved(net.astype("float64"))


@pytest.mark.parametrize("shape", [(4, 3), (4, 3, 5), (2, 3, 2, 3, 2)])
def test_a_batch_norm_of_channels_takes_any_rank(shape):
    x, options = np.random.randn(*shape), {"mode": "feature", "initializer": rm.Constant(2)}
    layers = [rm.BatchNormalize(sample, **options) for sample in ((3, 1, 1), shape[1:])]
    assert_close(*[layer(x) for layer in layers])


def test_a_layers_rate_can_be_assigned(device):
    model = rm.Sequential([rm.Dropout(0.5), rm.BatchNormalize()])
    model[0].dropout_ratio, model[1].momentum = 0, 0.5
    step(model)
    assert_close(model[1]._mov_mean, X.mean(0, keepdims=True) / 2)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (rm.LeakyRelu, "slope", 0.5),
        (rm.Softmax, "axis", 2),
        (rm.MaxPool2d, "filter", 2),
        (rm.Lrn, "a", 0.5),
    ],
)
def test_so_can_any_argument_of_a_layer_without_weights(kind, name, value):
    layer, x = kind(), np.random.randn(2, 3, 4, 4)
    setattr(layer, name, value)
    assert getattr(copy.deepcopy(layer), name) == value
    assert_close(layer(x), kind(**{name: value})(x), 0)


@pytest.mark.parametrize(
    ("kind", "arguments", "name"),
    [
        (rm.Conv2d, (), "stride"),
        (rm.Conv2d, (), "filter"),
        (rm.Gaussian, (), "std"),
        (rm.RandomCrop, (4,), "padding"),
        (rm.NdarrayDistributor, (X, X), "transform"),
    ],
)
def test_assigning_a_fixed_argument_is_loud(kind, arguments, name):
    with pytest.warns(UserWarning, match=f"{kind.__name__}: assigning {name} changes nothing"):
        setattr(kind(*arguments), name, 2)
    with warnings.catch_warnings(action="error"):
        kind(*arguments).label = 2
        setattr(type("Mine", (kind,), {})(*arguments), name, 2)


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
