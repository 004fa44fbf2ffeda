"""Assigned settings, skipped steps, complex Variables and moving averages."""

import copy
import pickle
import warnings
from unittest import mock

import numpy as np
import pytest

import renomlike as rm
from renomlike.layers.model.weights import parameters

from ..helpers import assert_close


def run(opt, steps=3, start=(1.0, -2.0), loss=lambda w: rm.sum(w * w)):
    w = rm.Variable(start)
    for _ in range(steps):
        loss(w).grad().update(opt)
    return w.as_ndarray()


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (rm.Sgd, "momentum", 0),
        (rm.Sgd, "nesterov", False),
        (rm.Sgd, "clip_norm", 0.1),
        (rm.Sgd, "accumulate", 2),
        (rm.Sgd, "schedule", lambda step: 1 / (step + 2)),
        (rm.ClampedSgd, "maximum", 0.01),
        (rm.Adam, "b", 0.1),
        (rm.AdamW, "weight_decay", 0.5),
        (rm.Adamax, "alpha", 0.5),
        (rm.Rmsprop, "epsilon", 1.0),
    ],
)
def test_every_argument_can_be_assigned(device, kind, name, value):
    opt = kind()
    usual = run(opt)
    opt.reset()
    setattr(opt, name, value)
    assert getattr(opt, name) == value
    assert run(opt).tolist() == run(kind(**{name: value})).tolist() != usual.tolist()


def test_bad_assignments_are_loud():
    with pytest.raises(ValueError, match="momentum must be"):
        rm.Sgd().momentum = -1
    with pytest.warns(UserWarning, match="Adam has no setting beta1.* g, b, epsilon"):
        rm.Adam().beta1 = 0.5
    with pytest.raises(TypeError, match="Adam has no setting betas.* g, b, epsilon"):
        rm.Adam(betas=(0.9, 0.99))


def test_a_scaler_passes_settings_on():
    scaler = rm.LossScaler(rm.Sgd())
    scaler.lr, scaler._momentum = 0.5, 0
    assert (scaler.optimizer.lr, scaler.optimizer.momentum, scaler.lr) == (0.5, 0, 0.5)
    assert not hasattr(scaler, "beta1")


def test_a_subclass_keeps_a_weight_decay_of_its_own():
    class Decaying(rm.Sgd):
        def __init__(self):
            super().__init__(0.0)
            self.weight_decay = 0.5

        def __call__(self, dy, node):
            return super().__call__(dy, node) + self.weight_decay * node

    assert run(Decaying(), 1).tolist() == [0.5, -1]


# ---- Skipped steps ----


def scaled_step(norm, scaler):
    def step(x, factor):
        with norm.train():
            loss = rm.sum(norm(x) ** 3 * factor)
        scaler.scale(loss).grad().update(scaler)

    return step


def batch(last=3.0, factor=1.0):
    return np.array([[1.0], [last]], np.float32), np.full((2, 1), factor, np.float32)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("bad", [batch(np.inf), batch(50.0, 1e38)], ids=["input", "gradient"])
@pytest.mark.parametrize("place", [0, 1])
def test_a_skipped_step_leaves_no_trace_in_the_statistics(device, bad, place):
    norm, scaler = rm.BatchNormalize(momentum=0.5), rm.LossScaler(rm.Sgd(0.0))
    for inputs in [batch()] * place + [bad] + [batch()] * (2 - place):
        scaled_step(norm, scaler)(*inputs)
    assert (norm._mov_mean.item(), norm._mov_std.item(), scaler.skipped) == (1.5, 1.5, 1)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("accumulate", [1, 2])
def test_nor_when_it_is_captured_or_accumulated(device, accumulate):
    norm = rm.BatchNormalize((1,), momentum=0.1)
    step = rm.capture(scaled_step(norm, rm.LossScaler(rm.Sgd(0.0, accumulate=accumulate))))
    for k in range(14):
        step(*batch(np.inf if k == 11 else 3.0))
    assert_close(norm._mov_mean, [[2 - 2 * 0.9 ** (14 - accumulate)]])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nor_when_the_norms_own_weights_are_frozen(device):
    model = rm.Sequential([rm.Dense(2), rm.BatchNormalize(momentum=0.5)])
    scaler, x = rm.LossScaler(rm.Sgd(0)), np.random.randn(4, 2)
    batch_mean = np.mean(model[0](x), 0, keepdims=True)
    model(x), model.freeze("l1.*")
    for batch in x, x * np.nan, x:
        with model.train():
            scaler.scale(rm.sum(model(batch))).grad().update(scaler)
    assert_close(model[1]._mov_mean, 0.75 * batch_mean)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_statistics_from_elsewhere_are_not_taken_back(device):
    norm, scaler = rm.BatchNormalize(momentum=0.5), rm.LossScaler(rm.Sgd(0.0))
    step = scaled_step(norm, scaler)
    with norm.prevent_update():
        step(*batch())
    step(*batch(np.inf))
    assert norm._mov_mean.item() == 1
    with norm.train():
        rm.sum(norm(batch()[0])).grad().update(rm.Sgd(0.0))
    step(*batch(np.inf))
    assert norm._mov_mean.item() == 1.5
    norm._mov_mean = 7
    step(*batch(np.inf))
    assert norm._mov_mean.item() == 7


# ---- Complex Variables ----

START, TARGET = np.array([1 + 2j, -3j]), np.array([2 - 1j, 1 + 1j])


@pytest.mark.parametrize(
    "make",
    [
        lambda: None,
        lambda: lambda dy, node: 0.1 * dy,
        lambda: rm.Sgd(0.1, clip_norm=1),
        lambda: rm.AdamW(0.1, weight_decay=0.5, accumulate=2),
        lambda: rm.LossScaler(rm.Adam(0.1)),
    ],
)
def test_a_complex_variable_moves_like_its_two_parts(device, make):
    def train(variables, value):
        opt = make()
        for _ in range(4):
            loss = rm.sum(abs(value() - TARGET) ** 2) / 8
            grads = (opt.scale(loss) if hasattr(opt, "scale") else loss).grad()
            rm.GradientClipping(1.0)(grads)
            grads.update(opt)
        return rm.to_value(value())

    z, a, b = (rm.Variable(v, weight_decay=0.1) for v in (START, START.real, START.imag))
    np.testing.assert_allclose(train([z], lambda: z), train([a, b], lambda: a + 1j * b), 1e-4)


def test_a_complex_run_resumes(device, tmp_path):
    def make():
        model, opt = rm.Model(), rm.Adam(0.1)
        model.z = rm.Variable(START)
        opt.add_group(model, lr=0.5)
        return model, opt

    def train(model, opt):
        rm.sum(abs(model.z - TARGET) ** 4).grad().update(opt)
        return model.z.as_ndarray()

    first, second = make(), make()
    np.testing.assert_allclose(abs(train(*first) - START), 0.5 * 2**0.5, 1e-4)
    rm.save_checkpoint(tmp_path / "f", *first)
    rm.load_checkpoint(tmp_path / "f", *second)
    assert train(*first).tolist() == train(*second).tolist()


# ---- Moving averages ----


def network():
    return rm.Sequential([rm.Dense(3), rm.BatchNormalize(), rm.Dense(1)])


@pytest.mark.parametrize("capture", [lambda step: step, rm.capture], ids=["plain", "captured"])
def test_a_moving_average_follows_the_formula(device, capture, tmp_path):
    model, opt, x = network(), rm.Sgd(0.01), np.random.randn(8, 2).astype(np.float32)
    average, expected = rm.MovingAverage(model, 0.75), None

    @capture
    def step(x):
        with model.train():
            rm.mean((model(x) - 1) ** 2).grad().update(opt)
        average.update(model)

    for decay in np.linspace(0.5, 0.9, 8):
        average.decay = decay
        with warnings.catch_warnings(action="error"):
            step(x)
        now = model[2].params.w.as_ndarray()
        expected = now if expected is None else decay * expected + (1 - decay) * now
    assert_close(average.model[2].params.w, expected)
    assert_close(average.model[1]._mov_mean, model[1]._mov_mean, 0)
    average.save(tmp_path / "f")
    loaded = rm.MovingAverage(network())
    loaded.load(tmp_path / "f")
    for each in average, loaded:
        each.update(model)
    assert_close(loaded(x), average(x), 0)


@pytest.mark.parametrize("size", [2, 200])
def test_kernels_and_complex_weights_are_averaged(device, size):
    model = rm.Conv2d(size, 3, input_size=(size, 3, 3))
    model.phase = rm.Variable(np.array([1j]))
    average = rm.MovingAverage(model, 0.5)
    average.update(model)
    model(np.ones((1, size, 3, 3)))
    for weight in model.parameters().values():
        weight.copy_from(3 * weight.as_ndarray())
    average.update(model)
    for name, weight in average.model.parameters().items():
        assert_close(1.5 * weight, model.parameters()[name])


def test_sixteen_bit_weights_are_averaged_in_32(device):
    layer = rm.Dense(1, (1,), initializer=rm.Constant(1)).astype("bfloat16")
    average = rm.MovingAverage(layer)
    average.update(layer)
    layer.params.w.copy_from([[2]])
    average.update(layer)
    assert_close(average.model.params.w, [[1.001]], 1e-6)


def test_gradients_from_before_astype_are_reported():
    model = rm.Dense(1, (1,))
    with model.train():
        grads = rm.sum(model(np.ones((1, 1)))).grad()
    model.astype("float64")
    with pytest.warns(rm.GradientWarning, match="astype has replaced"):
        grads.update()


def test_a_loaded_average_goes_on(device, tmp_path):
    model = rm.Dense(1, input_size=1, initializer=rm.Constant(0))
    model.save(tmp_path / "average.h5")
    model.params.w.copy_from([[10]])
    average = rm.MovingAverage(model, 0.9)
    average.model.load(tmp_path / "average.h5")
    average.update(model)
    assert_close(average.model.params.w, [[1]])


def two_layers():
    return rm.Sequential([rm.Dense(1, 1, initializer=rm.Constant(1)) for _ in range(2)])


def train(model, opt):
    with model.train():
        rm.sum(model(np.ones((1, 1)))).grad().update(opt)


@pytest.mark.parametrize("finish", [train, lambda model, opt: opt.flush()])
def test_freezing_drops_what_was_accumulated(device, finish):
    model, opt = two_layers(), rm.Sgd(1.0, 0, accumulate=2)
    train(model, opt)
    finish(model.freeze("l0"), opt)
    assert_close([layer.params.w.item() for layer in model], [1, 0])


def test_accumulated_gradients_under_prevent_update_are_loud():
    model, opt = two_layers(), rm.Sgd(accumulate=2)
    train(model, opt)
    with pytest.warns(rm.GradientWarning, match="earlier gradients"), model[0].prevent_update():
        train(model, opt)


def test_a_model_is_searched_once_for_its_group():
    model, opt = rm.Sequential([rm.Dense(1) for _ in range(30)]), rm.Sgd()
    for layer in model[:20]:
        opt.add_group(layer, lr=0.0)
    with mock.patch.object(rm.Model, "parameters", autospec=True, side_effect=parameters) as search:
        train(model, opt)
    assert search.call_count == 20


def test_a_setting_that_a_subclass_ignores_is_loud():
    class Logged(rm.Sgd):
        def __call__(self, dy, node):
            return super().__call__(dy + self.weight_decay, node)

    opt = Logged()
    with warnings.catch_warnings(action="error"):
        opt.weight_decay = 0.1
    with pytest.warns(UserWarning, match="assigning accumulate changes nothing"):
        opt.accumulate = 2


def test_an_optimizer_that_is_pickled_alone_is_loud():
    model, opt = two_layers(), rm.Adam()
    train(model, opt)
    with warnings.catch_warnings(action="error"):
        train(*pickle.loads(pickle.dumps((model, opt))))
    with pytest.warns(UserWarning, match="starts afresh"):
        train(model, pickle.loads(pickle.dumps(opt)))


def test_a_gradient_changes_in_place(device):
    w = rm.Variable([1.0, 2.0])
    grads = rm.sum(w * w).grad()
    for gradient in grads.variables.values():
        gradient *= 0.25
        gradient += 1
    grads.update()
    assert_close(w, [-0.5, 0])


def test_state_that_is_only_rebound_is_loud(device):
    velocity = rm.Node([0.0, 0.0])

    def momentum(dy, node, state=(velocity,)):
        (v,) = state
        v += dy
        return v

    with pytest.warns(rm.GradientWarning, match="optimizer's state has not changed"):
        run(momentum)


def test_a_step_that_broadcasts_is_loud():
    with pytest.warns(rm.GradientWarning, match=r"\(2, 2\) for a weight of shape \(2,\)"):
        run(lambda dy, node: dy + dy[:, None])
    with pytest.warns(rm.GradientWarning, match="Grads.set: a value of shape"):
        rm.Grads().set(rm.Variable([1.0]), np.ones(2))


@pytest.mark.parametrize("with_model", [True, False])
def test_a_copy_in_the_middle_of_accumulating_moves_only_its_model(device, with_model):
    model, opt = two_layers(), rm.Sgd(1.0, 0, accumulate=2)
    train(model, opt)
    opt, other = copy.deepcopy((opt, model)) if with_model else (copy.deepcopy(opt), model)
    train(other, opt)
    assert_close([each[0].params.w.item() for each in (other, model)], [0, with_model])


def test_a_scaler_keeps_gradients_that_float16_weights_could_not_hold(device):
    model, scaler = two_layers()[0].astype("float16"), rm.LossScaler(rm.Sgd(1e7, 0))
    with model.train():
        loss = rm.sum(model.params.w.astype(np.float32) * 2e-8)
    scaler.scale(loss).grad().update(scaler)
    assert_close(model.params.w, [[0.8]], 1e-3)
