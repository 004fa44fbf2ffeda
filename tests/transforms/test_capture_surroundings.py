"""A captured step follows the Python values around it, or is not replayed."""

import functools
import random
import types

import numpy as np
import pytest

import renomlike as rm

from ..helpers import assert_close

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]
X = np.array([[-1.0, 2.0, 3.0]])
GLOBAL = 1.0


def replays(step):
    return step._captured.misses == 0


def follows(step, change, *arguments):
    """The step is replayed, gives the plain result after a change, and is replayed again."""
    captured, seen = rm.capture(step), []
    for _ in range(2):
        results = [captured(X, *arguments) for _ in range(4)]
        assert replays(captured)
        seen.append(step(rm.Node(X), *arguments).as_ndarray())
        for result in results:
            assert_close(result, seen[-1])
        change()
    assert not np.allclose(*seen)


@pytest.mark.parametrize("kind", [float, lambda v: np.full(3, v), lambda v: rm.Node([v])])
def test_a_closure_variable_may_be_rebound(kind):
    scale = kind(1.0)

    def change():
        nonlocal scale
        scale = kind(2.0)

    follows(lambda x: x * scale, change)


def scaled_by_global(x):
    return x * GLOBAL


def test_a_global_of_a_function_that_the_step_calls_may_be_rebound(monkeypatch):
    follows(lambda x: scaled_by_global(x), lambda: monkeypatch.setitem(globals(), "GLOBAL", 2.0))


def test_items_attributes_and_small_arrays_may_change():
    options, index = types.SimpleNamespace(rates={"a": [1.0]}, unused=0), np.array([0, 1])
    follows(lambda x: x * options.rates["a"][0], lambda: options.rates["a"].insert(0, 2.0))
    follows(functools.partial(lambda a, x: x[:, a[0] + 0], [index]), lambda: index.fill(2))


def test_an_object_argument_may_change():
    class Settings:
        scale = 1.0

    settings = Settings()
    follows(lambda x, s: x * s.scale, lambda: setattr(settings, "scale", 2.0), settings)


def test_what_the_step_does_not_name_may_change_freely():
    options = types.SimpleNamespace(scale=2.0)
    step = rm.capture(lambda x: x * options.scale)
    for options.count in range(4):
        options.scale = float("2")
        step(X)
    assert replays(step)


def test_a_model_may_gain_layers_and_new_arrays():
    class Net(rm.Model):
        def forward(self, x):
            return functools.reduce(lambda h, block: block(h), self.blocks, x) * self.mask

    net, inner = Net(), rm.Sequential([rm.LeakyRelu(0.1)])
    net.blocks, net.mask = [inner], np.ones(3)
    follows(net, lambda: setattr(inner[0], "_slope", 0.5))
    follows(net, lambda: inner.append(rm.tanh))
    follows(net, lambda: net.blocks.append(rm.Dense(3)))
    follows(net, lambda: setattr(net, "mask", np.arange(3.0)))


def test_a_node_that_the_step_stores_is_refreshed_by_each_replay():
    class Net(rm.Model):
        def forward(self, x):
            self.hidden = x * 2, x
            return self.hidden[0] + 1

    net, kept = Net(), []
    step = rm.capture(net)
    for n in range(5):
        step(X + n)
        kept.append(net.hidden)
    assert replays(step)
    for n, (doubled, x) in enumerate(kept):
        assert_close(doubled, 2 * (X + n))
        assert_close(x, X + n)


def test_a_running_total_is_refused_and_kept():
    total = rm.Node(0)

    @rm.capture
    def step(x):
        nonlocal total
        total = total + rm.sum(x)

    step(X)
    earlier = total
    with pytest.raises(ValueError, match="earlier call left behind"):
        step(X)
    assert total is earlier and float(total) == 4


def counting():
    count = 0

    def step(x):
        nonlocal count
        count += 1
        return x * count

    return step


def logging():
    log = []
    return lambda x: log.append(x * 2) or x * len(log)


def drawing(generator):
    return lambda: functools.partial(lambda rng, x: x * rng.random(), generator())


def new_optimizer():
    w = rm.Variable(X)
    return lambda x: rm.sum(w * x).grad().update(rm.Sgd()) or w * 1


def new_variable(start):
    opt = rm.Sgd()

    def step(x):
        v = rm.Variable(start(x))
        rm.sum(v * v * x).grad().update(opt)
        return v * 1

    return step


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (counting, "count changes"),
        (logging, r"len\(log\) changes"),
        (drawing(lambda: np.random), "random numbers"),
        (drawing(lambda: np.random.default_rng(0)), "random numbers"),
        (drawing(lambda: random.Random(0)), "random numbers"),
        (new_optimizer, "new optimizer"),
        (functools.partial(new_variable, lambda x: np.ones((1, 3))), "new weights"),
        (functools.partial(new_variable, lambda x: x), "new weights"),
    ],
)
def test_a_step_that_cannot_be_replayed_stays_right_and_says_why(make, reason):
    def results(wrap):
        np.random.seed(0)
        step = wrap(make())
        return np.array([step(rm.Node(X)).as_ndarray() for _ in range(56)])

    with pytest.warns(RuntimeWarning, match=f"none of the last 50 calls.*{reason}"):
        captured = results(rm.capture)
    assert_close(captured, results(lambda step: step))
