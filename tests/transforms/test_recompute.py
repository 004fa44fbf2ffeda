"""`rm.recompute` gives what the plain block gives, in less memory."""

import tracemalloc

import numpy as np
import pytest

import renomlike as rm
from renomlike.base.trees import leaves
from renomlike.cuda.runtime import cupy

from ..helpers import assert_close


def plainly(block, *inputs, **keywords):
    return block(*inputs, **keywords)


def assert_same_either_way(run, tol=1e-5):
    results = []
    for call in (rm.recompute, plainly):
        rm.set_renom_seed(1)
        results.append([np.array(rm.to_value(value)) for value in run(call)])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, tol)


def noisy_block():
    return rm.Sequential(
        [rm.Dense(8), rm.BatchNormalize(momentum=0.5), rm.Dropout(0.3), rm.Dense(8), rm.dropout]
    )


def train(call, wrap=lambda step: step):
    model, opt = rm.Sequential([noisy_block(), noisy_block()]), rm.Sgd(0.01)

    @wrap
    def step(x):
        with model.train():
            h = call(model[0], x)
            loss = rm.mean((call(model[1], h) + h) ** 2)
        loss.grad().update(opt)
        return loss

    losses = [step(np.random.randn(6, 8)) for _ in range(4)]
    return *losses, *model.parameters().values(), model[1][1]._mov_std, np.random.rand()


def test_training_with_lazy_weights_dropout_and_batch_norm_is_unchanged(device):
    assert_same_either_way(train)


@pytest.mark.gpu
def test_it_can_be_captured(gpu):
    assert_same_either_way(lambda call: train(call) if call is plainly else train(call, rm.capture))


@pytest.mark.gpu
def test_autocast_is_restored(gpu):
    layer, seen = rm.Dense(8), []

    def block(x):
        seen.append(layer(x))
        return seen[-1] * seen[-1]

    with layer.train(), rm.autocast("bfloat16"):
        loss = rm.sum(rm.recompute(block, np.ones((2, 8))))
    assert loss.grad().get(layer.params.w).dtype == np.float32
    assert [y.dtype.name for y in seen] == ["bfloat16"] * 2


def test_several_results_keywords_nesting_and_nodes_from_outside(device):
    def run(call):
        x, w = (rm.Variable(np.random.randn(3)) for _ in range(2))
        outside, plain = np.tanh(w), np.arange(3.0)

        def block(x, offset, power):
            h = call(lambda v: np.sin(v * outside) * w, x) + offset * x * rm.Node([1, 2, 3])
            return {"h": h, "more": [h**power, x, h, np.cos(h)], "label": "text"}

        result = call(block, x, plain, power=2)
        plain[:] = 0
        assert result["label"] == "text" and result["more"][1] is x
        loss = rm.sum(result["h"] * outside + result["more"][0] + result["more"][2])
        loss.grad(detach_graph=False)
        grads = loss.grad()
        return loss, *map(grads.get, (x, w, outside))

    assert_same_either_way(run)


def test_second_derivatives(device):
    def run(call):
        x, layer = rm.Variable(np.random.randn(4, 3)), rm.Dense(3)
        with layer.train():
            y = call(lambda x: np.tanh(rm.dropout(layer(x))) * x, x)
            penalty = rm.sum(rm.sum(y * y).grad(create_graph=True).get(x) ** 2)
        grads = penalty.grad()
        return penalty, grads.get(x), grads.get(layer.params.w)

    assert_same_either_way(run)


def test_model_state_is_as_it_was_and_is_left_as_it_is(device):
    def run(call):
        model = rm.Sequential([rm.Lstm(4), rm.Dropout()])
        with model.train():
            loss = sum(rm.sum(call(model, np.random.randn(2, 3))) for _ in range(3))
        model.set_models(inference=True)
        grads = loss.grad()
        return *map(grads.get, model.parameters().values()), model(np.ones((2, 3)))

    assert_same_either_way(run)


def test_without_a_graph_it_is_the_plain_call():
    assert rm.recompute(np.negative, 1) == -1
    with rm.no_grad():
        assert_close(rm.recompute(np.negative, rm.Variable([1.0])), [-1])
    with pytest.raises(TypeError, match="callable"):
        rm.recompute(None)


def test_a_weight_that_changed_in_between_is_an_error(device):
    w = rm.Variable([1.0, 2.0])
    loss = rm.sum(rm.recompute(lambda: w * w))
    loss.grad(detach_graph=False).update()
    with pytest.raises(ValueError, match="changed after the forward pass"):
        loss.grad()


def test_a_block_that_does_not_repeat_is_an_error():
    x, rng = rm.Variable([1.0, 2.0]), np.random.default_rng(0)
    weights = iter([rm.Variable(1.0), rm.Variable(1.0)])
    for block in (lambda x: x * rng.random(2), lambda x: x * next(weights)):
        with pytest.raises(ValueError, match="same thing"):
            rm.sum(rm.recompute(block, x)).grad()


def test_activations_are_freed(device):
    x = rm.Variable(np.ones((128, 256))).to_gpu()

    def block(h):
        for _ in range(8):
            h = rm.layer_norm(h)
        return h

    def in_use():
        if device == "gpu":
            return cupy.get_default_memory_pool().used_bytes()
        return tracemalloc.get_traced_memory()[0]

    def held_by(call):
        before, h = in_use(), x
        for _ in range(2):
            h = call(block, h)
        return (in_use() - before) / x.nbytes

    tracemalloc.start()
    try:
        assert held_by(plainly) >= 16
        assert held_by(rm.recompute) < 2.5
    finally:
        tracemalloc.stop()


def test_a_hook_on_an_input_sees_its_whole_gradient_once(device):
    class Reversed(rm.UnaryOp):
        _oper_cpu = _oper_gpu = classmethod(lambda cls, x: x)

        def _update_diff(self, context, dy, **kwargs):
            if context.add(self, dy):
                self.backward(context, -context.get(self), **kwargs)

        def _backward_cpu(self, context, dy, **kwargs):
            self.attrs._arg._update_diff(context, dy, **kwargs)

        _backward_gpu = _backward_cpu

    x = rm.Variable([1.0, 2.0])
    h = Reversed(x)
    assert_close(rm.sum(rm.recompute(lambda h: h * h + h, h) + h).grad().get(x), [-4, -6])


def test_the_weights_that_stood_in_are_used_again():
    model, x = rm.Sequential([rm.Dense(3, (2,)), rm.tanh]), np.ones((1, 2))

    def loss(model, call):
        return rm.sum(call(model, x))

    def with_other(w, call):
        with model.using_parameters({"l0.w": w}):
            return loss(model, call)

    for f, at in (loss, model), (with_other, np.full((2, 3), 0.1)):
        ours, plain = (leaves(rm.grad(f)(at, call)) for call in (rm.recompute, plainly))
        assert_close(ours[0], plain[0])


def test_gradients_for_each_example():
    slopes = rm.vmap(rm.grad(lambda x: rm.recompute(np.sin, x)))(np.arange(3.0))
    assert_close(slopes, np.cos(np.arange(3.0)))


class Spectral(rm.Model):
    """A layer whose buffer moves in each call."""

    def __init__(self):
        self.params.w = rm.Variable(np.random.randn(3, 3))
        self.u = rm.Variable(np.ones(3), auto_update=False)

    def forward(self, x):
        w = self.params.w
        u = rm.constant(w @ (w.T @ self.u))
        self.u.copy_from(u / np.linalg.norm(u))
        return x @ (w / np.linalg.norm(w.T @ self.u))


def test_buffers_move_once_and_are_read_as_they_were(device):
    def run(call):
        model, x = Spectral(), np.random.randn(4, 3)
        with model.train():
            loss = rm.sum(call(model, call(model, x)) ** 2)
        return loss.grad().get(model.params.w), model.u

    assert_same_either_way(run)


def test_statistics_are_read_as_they_were(device):
    def run(call):
        norm, x = rm.BatchNormalize(), np.random.randn(4, 3)
        with norm.train():
            norm(x)
            norm.inference = True
            y = call(norm, x)
            norm.inference = False
            norm(3 * x + 5)
        return rm.sum(y * y).grad().get(norm.params.w), norm._mov_mean

    assert_same_either_way(run)


def test_a_cell_that_starts_from_a_constant_state(device):
    def run(call):
        cell, x = rm.Lstm(4), np.random.randn(2, 3)
        cell(x)
        with cell.train():
            grads = (rm.sum(call(cell, x)) + rm.sum(call(cell, x))).grad()
        return map(grads.get, cell.params.values())

    assert_same_either_way(run)


def test_a_write_to_a_large_buffer_is_noticed(device):
    class Scaled(rm.Model):
        def forward(self):
            return self.params.table @ self.params.w

    model = Scaled()
    model.params.table, model.params.w = rm.Node(np.ones((100, 100))) * 1, rm.Variable(np.ones(100))
    with model.train():
        loss = rm.recompute(model).sum()
    model.params.table.copy_from(np.ones((100, 100)) + np.eye(100, k=99))
    with pytest.raises(ValueError, match="was changed"):
        loss.grad()
