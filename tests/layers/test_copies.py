"""A copy of a model shares nothing with its source, and lacks nothing of it, or that is said."""

import copy
import functools

import numpy as np
import pytest

import renomlike as rm

from ..helpers import assert_close
from .nets import X, step

BLOCKS = {
    "self": lambda model: lambda h: h + model.inner(h) * model.scale,
    "members": lambda model: (lambda f, s: lambda h: h + f(h) * s)(model.inner, model.scale),
    "list": lambda model: (lambda fs: lambda h: h + fs[0](h))([model.inner]),
    "method": lambda model: (lambda f: lambda h: h + f(h))(model.through),
    "default": lambda model: lambda h, f=model.inner: h + f(h),
    "keyword": lambda model: lambda h, *, f=model.inner: h + f(h),
    "nested": lambda model: (lambda f: lambda h: h + f(h))(lambda h: model.inner(h)),
    "partial": lambda model: functools.partial(lambda k, h: k * model.inner(h), 2),
}
SHARED = rm.Dense(3)


class Residual(rm.Model):
    def __init__(self, block):
        self.inner, self.scale = rm.Dense(3, input_size=3), rm.Variable([2.0])
        self.body = rm.Sequential([block(self)])

    def through(self, x):
        return self.inner(x)

    def forward(self, x):
        return self.body(x)


@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
def test_a_closure_uses_the_copy(device, block):
    model = Residual(block)
    before, twin = model(X).as_ndarray(), copy.deepcopy(model)
    step(model)
    assert_close(twin(X), before)
    step(twin)
    assert_close(twin(X), model(X))
    assert not np.allclose(model(X).as_ndarray(), before)


def test_closures_in_attributes_tuples_and_dicts():
    model = Residual(BLOCKS["self"])
    (f,) = model.body
    model.f, model.pair, model.named = f, (1, (f,)), {"f": f}
    twin = copy.deepcopy(model)
    assert twin.f is twin.pair[1][0] is twin.named["f"] is twin.body[0] is not f
    assert model.f is model.pair[1][0] is model.named["f"] is f


def test_a_closure_keeps_what_is_not_copied():
    teacher, calls = rm.Dense(3, input_size=3).freeze(), []
    model = Residual(lambda model: lambda h: calls.append(1) or teacher(model.inner(h)))
    twin = copy.deepcopy(model)
    teacher.params.w.copy_from(np.zeros((3, 3)))
    assert not twin(X).as_ndarray().any() and calls == [1]


def test_a_layer_of_the_source_in_a_global_or_a_parent_is_loud():
    model = Residual(lambda model: lambda h: h + SHARED(h))
    model.inner, parent = SHARED, Residual(BLOCKS["self"])
    parent.body.append(parent.inner)
    for source in model, parent.body:
        with pytest.warns(rm.GradientWarning, match="still reaches a .* of the source"):
            copy.deepcopy(source)


def test_a_weight_of_two_models_stays_tied_when_both_are_cast():
    a, b = rm.Dense(3, input_size=3), rm.Dense(3, input_size=3)
    b.params.w = a.params.w
    a.astype("float64")
    with pytest.warns(rm.GradientWarning, match="cast every model"), b.train():
        rm.sum(b(0 * X)).grad().update()
    assert b.astype("float64").params.w is a.params.w


def test_tying_layers_that_have_no_weights_is_loud():
    with pytest.warns(rm.GradientWarning, match="no weights yet"):
        rm.Dense(3).params = rm.Dense(3).params


class Centre(rm.Model):
    def __init__(self):
        self.mean = rm.Variable(np.zeros(3), auto_update=False)

    def forward(self, x):
        self.mean = 0.5 * self.mean + 0.5 * x.mean(0)
        return x - self.mean


def test_a_buffer_that_is_rebound_is_loud(tmp_path):
    model = Centre()
    with model.train():
        model(X)
    for call in lambda: Centre().copy_params(model), lambda: model.save(tmp_path / "model.h5"):
        with pytest.warns(rm.GradientWarning, match="mean is left out"):
            call()


def test_serialized_without_its_comma_is_loud():
    with pytest.warns(UserWarning, match=r"write \('mean',\)"):
        type("Net", (rm.Model,), {"SERIALIZED": "mean"})


def test_a_norm_that_was_frozen_too_soon_is_loud():
    model = rm.Sequential([rm.BatchNormalize(), rm.Dense(1)]).freeze("l0")
    step(model)
    model.set_models(inference=True)
    with pytest.warns(UserWarning, match="frozen before it had running statistics"):
        model(X)


def test_a_closure_uses_a_layer_that_is_copied_after_it():
    body = rm.Dense(3, input_size=3)
    head, twin = copy.deepcopy((rm.Sequential([lambda h: body(h)]), body))
    twin.params.w.copy_from(np.zeros((3, 3)))
    assert not head(X).as_ndarray().any()
