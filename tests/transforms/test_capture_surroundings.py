"""A captured step follows the Python values around it, or is not replayed."""

import collections
import ctypes
import dataclasses
import functools
import itertools
import random
import time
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


def test_an_argument_that_cannot_be_hashed_may_change():
    options = types.SimpleNamespace(scale=1.0)
    follows(lambda x, o: x * o.scale, lambda: setattr(options, "scale", 2.0), options)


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


def test_a_gpuvalue_may_be_stored_or_changed_in_place_but_not_carried():
    state = types.SimpleNamespace(count=rm.GPUValue([0]), best=None)

    @rm.capture
    def step(x):
        state.count += 1
        state.best = x.get_gpu() * state.count

    for n in range(1, 7):
        step(X)
        assert_close(state.best, X * n)
    assert replays(step)
    carry = rm.capture(lambda: setattr(state, "count", state.count + 1))
    carry()
    with pytest.raises(ValueError, match="earlier call left behind"):
        carry()
    assert float(state.count) == 7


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


def reading_the_step_count():
    w, opt = rm.Variable(X), rm.Sgd(0.01)
    return lambda x: rm.sum(w * x * opt.steps).grad().update(opt) or w * 1


def reading_the_step_count_afterwards():
    w, opt = rm.Variable(X), rm.Sgd(0.01)
    return lambda x: rm.sum(w * x).grad().update(opt) or w * opt.steps


def two_rates():
    w, opt = rm.Variable(X), rm.Sgd(0.01)

    def step(x):
        for opt.lr in 0.1, 0.01:
            rm.sum(w * x).grad().update(opt)
        return w * 1

    return step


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
        (reading_the_step_count, "Sgd.steps changes"),
        (reading_the_step_count_afterwards, "Sgd.steps changes"),
        (two_rates, "a setting of Sgd changes inside the step"),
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


def test_slots_deques_and_lists_on_layers_may_change():
    @dataclasses.dataclass(slots=True)
    class Settings:
        scale: float

    settings, queue, model = Settings(1.0), collections.deque([1.0]), rm.Sequential([rm.tanh])
    model.scales = [1.0]
    follows(lambda x: x * settings.scale, lambda: setattr(settings, "scale", 2.0))
    follows(lambda x: x * queue[0], lambda: queue.appendleft(2.0))
    follows(lambda x: model(x) * model.scales[0], lambda: model.scales.__setitem__(0, 2.0))


def test_settings_of_our_own_objects_that_the_step_reads_may_change():
    opt, average = rm.Sgd(), rm.MovingAverage(rm.Dense(1))
    follows(lambda x: x * opt.momentum, lambda: setattr(opt, "momentum", 0.9))
    follows(lambda x: x * average.decay, lambda: setattr(average, "decay", 0.5))


def test_steps_that_share_an_optimizer_each_set_its_rate():
    w, opt = rm.Variable([0.0]), rm.Sgd(momentum=0)

    def step(rate):
        opt.lr = rate
        rm.sum(w).grad().update(opt)

    fast, slow = (rm.capture(functools.partial(step, rate)) for rate in (1.0, 0.25))
    for _ in range(8):
        fast(), slow()
    assert w.item() == -10


def test_a_variable_that_is_read_on_the_host_may_be_overwritten():
    temperature = rm.Variable(1.0, auto_update=False)
    follows(lambda x: x / float(temperature), lambda: temperature.copy_from(np.array(2.0)))


def test_what_the_step_appends_is_all_there():
    log = collections.deque()
    step = rm.capture(lambda x: log.append(rm.sum(x)))
    for n in range(8):
        step(X + n)
    assert [float(loss) for loss in log] == [4 + 3 * n for n in range(8)]


@pytest.mark.parametrize(
    "numbers", [itertools.count, lambda: iter(range(9)), lambda: (n for n in range(9))]
)
def test_a_step_that_reaches_an_iterator_runs_without_a_graph(numbers):
    source = numbers()
    step = rm.capture(lambda x: x * next(source))
    with pytest.warns(RuntimeWarning, match="without a graph, because it reaches source") as caught:
        for n in range(8):
            assert_close(step(X), X * n)
    assert [warning.filename for warning in caught] == [__file__]


def test_a_step_that_prints_or_reads_a_clock_runs_without_a_graph(capsys):
    for action in (lambda: print("step"), lambda: time.time()):
        step = rm.capture(lambda x, action=action: (action(), x * 2)[1])
        with pytest.warns(RuntimeWarning, match=r"reaches (print|time)\(\)"):
            for _ in range(6):
                step(X)
    assert capsys.readouterr().out.count("step") == 6


@pytest.mark.parametrize("form", [float, np.array, np.atleast_1d])
def test_the_periodic_check_reports_what_the_guard_cannot_see(form):
    cell = ctypes.c_double(1.0)
    address = ctypes.addressof(cell)
    read = ctypes.c_double.from_address
    step = rm.capture(lambda x: x * form(read(address).value))
    for _ in range(15):
        step(X)
    cell.value = 2.0
    with pytest.warns(RuntimeWarning, match=r"call 16 differs.*1\.0.* became .*2\.0"):
        assert_close(step(X), X * 2)
    cell.value = 3.0
    assert_close(step(X), X * 3)


def test_recurrent_state_that_is_no_longer_reset_is_not_replayed_as_if_it_were():
    cell = rm.Lstm(2)
    step = rm.capture(cell)
    for _ in range(5):
        cell.truncate()
        step(X)
    assert step._captured.entries[-1][1].calls == 5
    second = step(X)
    cell.truncate()
    assert_close(second, [cell(X), cell(X)][1])


def test_acting_and_learning_with_one_cell_take_turns():
    cell, opt = rm.Gru(2), rm.Sgd()

    def act(x):
        cell.truncate()
        return cell(x) + cell(-x)

    def learn(x):
        with cell.train():
            rm.sum(act(x)).grad().update(opt)

    steps = rm.capture(learn), rm.capture(act)
    for _ in range(6):
        steps[0](X)
        found = steps[1](X)
    assert_close(found, act(X))
    assert all(map(replays, steps))


def test_a_step_that_sets_a_mode_keeps_one_graph():
    model = rm.Sequential([rm.Dense(2), rm.Dropout(0.5)])

    @rm.capture
    def predict(x):
        model.set_models(inference=True)
        return model(x)

    for _ in range(4):
        model.set_models(inference=False)
        for _ in range(3):
            assert_close(predict(X), model[0](X))
    assert replays(predict) and len(predict._captured.entries) == 1


def test_freezing_what_is_frozen_keeps_the_graph():
    model = rm.Dense(2, input_size=(3,))
    predict = rm.capture(model)
    for _ in range(3):
        model.freeze()
        predict(X)
    assert replays(predict)


def test_a_row_of_a_structured_array():
    table = np.ones(2, [("rate", "f4")])
    row = table[0]
    follows(lambda x: x * float(row["rate"]), lambda: np.add(table["rate"], 1, out=table["rate"]))


def test_a_host_array_among_the_results_is_new_each_time():
    step = rm.capture(lambda x: (2 * x, np.zeros(1)))
    for _ in range(5):
        count = step(X)[1]
        count += 1
        assert count == 1


def test_padding_that_would_round_integers_is_refused():
    with pytest.raises(ValueError, match="reads a value on the host"):
        rm.capture(lambda ids: np.pad(ids, 1, "mean"))(np.array([1, 2]))


@pytest.mark.parametrize("name", ["steps", "lr"])
def test_what_an_optimizer_shows_after_the_update(name):
    def run(wrap):
        w, opt = rm.Variable(1.0), rm.Sgd(accumulate=6, schedule=rm.StepSchedule(2, 0.5))

        def step(x):
            rm.sum(w * x).grad().update(opt)
            return getattr(opt, name)

        return list(map(wrap(step), [X] * 14))

    assert run(rm.capture) == run(lambda step: step)
