"""A captured step gives the results of the plain one."""

import collections
import copy
import dataclasses
import math
import pickle
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import renomlike as rm
from renomlike.base import trees
from renomlike.cuda.runtime import compiler, cupy

from ..helpers import assert_close

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]


def network():
    return rm.Sequential(
        [
            rm.Conv2d(8, padding=1),
            rm.BatchNormalize(mode="feature", momentum=0.1),
            rm.Relu(),
            rm.MaxPool2d(2, stride=2),
            rm.Flatten(),
            rm.Dropout(0.25),
            rm.Dense(3),
        ]
    )


def batch(seed, size=4):
    rng = np.random.default_rng(seed)
    return rng.standard_normal((size, 2, 4, 4)), rng.integers(0, 3, size)


def training_step(model, opt, low=None):
    def step(x, labels):
        with model.train(), rm.autocast(low):
            loss = rm.softmax_cross_entropy(model(x), labels)
        loss.grad().update(opt)
        return loss

    return step


def both_ways(script, low=None, tol=1e-5):
    """``script(model, opt, step)`` returns the same with a plain step as with a captured one."""
    results = []
    for wrap in (lambda step: step, rm.capture):
        rm.set_renom_seed(1)
        model, opt = network(), rm.Adam(0.01, epsilon=1e-3)
        step = wrap(training_step(model, opt, low))
        returned = script(model, opt, step)
        results.append([*returned, *model.parameters().values(), model.l1._mov_std])
    for plain, captured in zip(*results, strict=True):
        assert_close(captured, plain, tol)
    return step._captured.entries[-1][1]


@pytest.mark.parametrize("low", [None, "bfloat16"])
def test_everything_advances_and_kept_results_stay(low):
    def script(model, opt, step):
        losses = []
        for seed in range(8):
            opt._lr = 0.01 / (1 + seed // 3)
            losses.append(step(*batch(seed)))
        return losses

    assert both_ways(script, low, 1e-2 if low else 1e-5).calls == 8


def test_shapes_modes_evaluation_and_new_weights_between_replays(tmp_path):
    def script(model, opt, step):
        results = []
        for seed in range(12):
            results.append(step(*batch(seed, 4 if seed % 2 else 2)))
            if seed == 5:
                model.save(tmp_path / "weights.h5")
            model.set_models(inference=True)
            results.append(model(batch(0)[0]))
            model.set_models(inference=seed == 6)
            if seed == 8:
                model.load(tmp_path / "weights.h5")
        with model.l0.prevent_update():
            return [*results, *(step(*batch(seed)) for seed in range(3))]

    assert both_ways(script).calls == 3


def test_a_step_on_the_cpu_between_replays():
    def script(model, opt, step):
        losses = []
        for seed in range(8):
            with rm.cuda.use_cuda(seed != 3):
                losses.append(step(*batch(seed)))
        return losses

    both_ways(script)


def test_inference_is_real_on_the_host_and_follows_the_weights():
    model = network()
    predict, step = rm.capture(model), rm.capture(training_step(model, rm.Sgd()))
    for seed in range(5):
        model.set_models(inference=False)
        step(*batch(seed))
        model.set_models(inference=True)
        x = batch(seed)[0]
        assert_close(np.asarray(predict(x)), model(x))


def test_the_cache_is_bounded():
    double = rm.capture(lambda x: x * 2, max_graphs=2)
    for size in (1, 2, 3, 1):
        for _ in range(3):
            assert_close(double(np.ones(size)), np.full(size, 2))
    assert len(double._captured.entries) == 2


def test_more_shapes_than_graphs_are_seldom_recorded_and_a_warning_says_so():
    recorded = []
    double = rm.capture(lambda x: x * 2, max_graphs=2)
    with pytest.warns(RuntimeWarning, match="many calls are not replayed.*max_graphs"):
        for size in np.random.randint(1, 7, 200):
            assert_close(double(np.ones(size)), np.full(size, 2))
            recorded += [entry for _, entry in double._captured.entries if entry not in recorded]
    assert len(recorded) < 70


def test_a_node_over_another_librarys_memory_is_read_on_every_call():
    buffer, step = cupy.zeros(3, np.float32), rm.capture(lambda x: x + 1)
    lent = types.SimpleNamespace(__cuda_array_interface__=buffer.__cuda_array_interface__)
    x = rm.from_dlpack(lent)
    for n in range(8):
        buffer.fill(n)
        assert_close(step(x), [n + 1] * 3)


def test_structured_arguments_and_results():
    step = rm.capture(lambda parts, scale=1: {"sum": (parts[0] + parts[1]) * scale, "none": None})
    for n in range(4):
        for scale in (2, 3):
            result = step([rm.Node([n]), rm.GPUValue([1])], scale=scale)
            assert result["none"] is None and float(result["sum"]) == (n + 1) * scale


@dataclasses.dataclass
class Report:
    loss: object = None


def test_writes_into_arguments_reach_the_caller():
    @rm.capture
    def step(batch, log, report):
        report.loss = rm.sum(batch["x"] * batch.pop("scale"))
        batch["doubled"], batch["same"] = batch["x"] * 2, batch["x"]
        log.append(report.loss + 1)

    for n in range(7):
        x = np.full(2, n, float)
        batch, log, report = {"x": x, "scale": 3}, collections.deque(), Report()
        step(batch, log, report)
        assert list(batch) == ["x", "doubled", "same"] and batch["x"] is batch["same"] is x
        assert_close(batch["doubled"], 2 * x)
        assert [float(report.loss), *map(float, log)] == [6 * n, 6 * n + 1]
    assert step._captured.misses == 0


@pytest.mark.parametrize("kind", [list, collections.deque])
def test_a_log_that_is_passed_in_grows(kind):
    log, step = kind(), rm.capture(lambda x, log: log.append(rm.sum(x)))
    for n in range(8):
        step(np.full(1, n, float), log)
    assert list(map(float, log)) == list(range(8))


def test_a_variable_that_the_step_makes_and_returns_is_new_each_time():
    step = rm.capture(lambda x: rm.Variable(x * 2))
    results = [step(np.full(1, n, float)) for n in range(6)]
    assert list(map(float, results)) == list(range(0, 12, 2))


def test_a_host_array_that_the_step_closes_over_may_change():
    offset = np.zeros(2)
    step = rm.capture(lambda x: x + offset)
    for value in (0, 0, 0, 5, 5, 5):
        offset[:] = value
        assert_close(step(np.ones(2)), [1 + value] * 2)


def test_a_model_attribute_may_change():
    class Scale(rm.Model):
        def forward(self, x):
            return x * self.factor

    model = Scale()
    step = rm.capture(model)
    for model.factor in (1.0, 1.0, 1.0, 2.0, 2.0, 2.0):
        assert float(step(np.ones(1))) == model.factor


def test_a_node_that_escapes_is_not_overwritten():
    kept = []
    step = rm.capture(lambda x, keep=kept.append: keep(x * 2) or x + 1)
    for n in range(4):
        step(np.full(1, n, float))
    assert [float(node) for node in kept] == [0, 2, 4, 6]


def test_reading_on_the_host_names_the_line():
    def step(x):
        return float(rm.sum(x))

    with pytest.raises(
        ValueError, match=rf"test_capture.py:{step.__code__.co_firstlineno + 1} reads"
    ):
        rm.capture(step)(np.ones(2))
    assert float(rm.sum(np.ones(2))) == 2


def test_host_randomness_is_refused_and_nothing_is_lost():
    w, opt = rm.Variable([1.0]), rm.Sgd()
    step = rm.capture(lambda: rm.sum(w * np.random.rand(2)).grad().update(opt))
    step()
    before = w.as_ndarray()
    with pytest.raises(ValueError, match="differs from call to call"):
        step()
    assert_close(w, before)
    assert opt.steps == 1


def test_carried_state_is_refused():
    state = [rm.Node([0.0])]

    def step(x):
        state[0] = state[0] + x
        return state[0]

    captured = rm.capture(step)
    captured(np.ones(1)).get_gpu()
    with pytest.raises(ValueError, match="earlier call left behind"):
        captured(np.ones(1))


def test_history_cannot_cross_the_boundary():
    w = rm.Variable([1.0])
    with pytest.raises(TypeError, match="returns a Node with history"):
        rm.capture(lambda x: x * w)(np.ones(1))
    with pytest.raises(TypeError, match="argument .* has history"):
        rm.capture(lambda x: x)(w * 2)


def test_a_graph_from_outside_keeps_its_weights():
    model = rm.Dense(2, (2,))
    step = rm.capture(training_step(model, rm.Sgd()))
    for _ in range(4):
        x, before = rm.Variable([[1.0, 2.0]]), copy.deepcopy(model.params.w)
        y = model(x)
        step(np.ones((1, 2)), np.array([1]))
        assert not np.allclose(model.params.w, before)
        assert_close(y.grad(1).get(x), before.sum(1)[None])


@pytest.mark.parametrize("low", [None, "bfloat16"])
def test_a_variable_made_from_an_argument_has_that_calls_values(low):

    def input_gradient(x):
        x = rm.Variable(x)
        with rm.autocast(low):
            return rm.sum(layer(x) ** 2).grad().get(x)

    layer, step = rm.Conv2d(8), rm.capture(input_gradient)
    for seed in range(5):
        x = batch(seed)[0]
        assert_close(step(x), input_gradient(x))
    assert step._captured.misses == 0


def test_each_call_may_be_given_a_new_variable():
    step = rm.capture(lambda x: x * 2)
    for n in range(12):
        assert float(step(rm.Variable([n], auto_update=False))) == 2 * n


def test_a_variable_that_is_passed_again_is_replayed_and_may_be_written():
    step = rm.capture(lambda total, x: total.copy_from(total + x))
    total = rm.Variable([0.0], auto_update=False)
    for n in range(7):
        step(total, np.full(1, n, float))
    assert float(total) == 21 and step._captured.entries[-1][1].calls == 7


@pytest.mark.parametrize("own_streams", [False, True])
def test_threads_get_their_own_answers(own_streams):
    model = rm.Sequential([rm.Dense(16, (8,)), rm.Relu(), rm.Dense(4, (16,))])
    inputs = np.random.randn(4, 3, 8)
    expected = [model(x).as_ndarray() for x in inputs]
    predict = rm.capture(model)

    def work(k):
        with cupy.cuda.Stream(non_blocking=True) if own_streams else cupy.cuda.Stream.null:
            for _ in range(60):
                assert_close(predict(inputs[k]), expected[k])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert predict._captured.entries[-1][1].calls == 240


def test_a_graph_outlives_the_thread_that_recorded_it():
    step, x = rm.capture(lambda x: rm.sum(x, axis=0)), np.ones((5000, 4))
    thread = threading.Thread(target=lambda: [step(x) for _ in range(4)])
    thread.start()
    thread.join()
    others = [cupy.full(2**k, 7, np.uint32) for k in range(8, 22) for _ in range(2)]
    assert_close(step(x), [5000] * 4)
    assert all((array.get() == 7).all() for array in others)


@pytest.mark.parametrize("size", [16, 1 << 17])
@pytest.mark.parametrize("wrap", [lambda step: step, rm.capture])
def test_a_pinned_buffer_may_be_refilled_as_soon_as_the_call_returns(wrap, size):
    buffer = np.frombuffer(cupy.cuda.alloc_pinned_memory(4 * size), np.float32, size)
    step, results = wrap(lambda x: rm.mean(x).get_gpu()), []
    for n in range(8):
        delay = compiler.get("delay.cu", "delay", compiler.define(T="float", V=1))
        delay((1,), (1,), (20_000_000,))
        buffer[:] = n
        results.append(step(buffer))
        buffer[:] = -1
    assert [float(result) for result in results] == list(range(8))


def energy(w, x):
    return np.sum(np.tanh(x @ w) ** 2)


def interpolated(x):
    where = np.clip(x[0] + 1.5, 0, 2.9)
    cell = np.floor(where).astype(int)
    return np.sum(x[cell] + (where - cell) * (x[cell + 1] - x[cell]) * cell.astype(bool))


class Ramp(rm.Op):
    @staticmethod
    def forward(xp, x):
        return xp.where(x > 0, xp.sin(x), xp.zeros_like(x))

    @staticmethod
    def gradients(xp, dy, y, x):
        return (lambda: dy * xp.where(x > 0, xp.cos(x), xp.zeros_like(x)),)


LIKE_NUMPY = {
    "own op": lambda x, t: rm.value_and_grad(lambda x: np.sum(Ramp(x)))(x),
    "grad": lambda x, t: rm.value_and_grad(energy)(x, x),
    "jvp": lambda x, t: rm.jvp(np.tanh, (x,), (x,)),
    "hessian": lambda x, t: rm.hessian(energy)(x[0], x),
    "vmap": lambda x, t: rm.vmap(rm.grad(energy), in_axes=(None, 0))(x, x),
    "accuracy": lambda x, t: (np.mean(x.argmax(1) == t), np.argmin(x, axis=0), t.max()),
    "masked mean": lambda x, t: np.sum(x[0] * (t != 0).astype(np.float32)) / (t != 0).sum(),
    "any": lambda x, t: ((x > 1).any(1) * 1.0, np.all(x > -1, axis=0) * 1.0, np.any(t > 2)),
    "ids": lambda x, t: x[np.concatenate([np.zeros(1, int), np.where(t > 1, 0, t)[:-1]])],
    "cells": lambda x, t: rm.grad(interpolated)(x),
    "positions": lambda x, t: x * np.expand_dims(np.cumsum(np.clip(t, 0, 1)), 1),
}


@pytest.mark.parametrize("name", LIKE_NUMPY)
def test_transforms_and_integer_arguments_act_as_on_numpy_arrays(name):
    step = rm.capture(LIKE_NUMPY[name])
    for _ in range(5):
        x, t = np.random.randn(4, 4).astype(np.float32), np.random.permutation([0, 1, 2, 2])
        with rm.cuda.use_cuda(False):
            expected = LIKE_NUMPY[name](x, t)
        for pair in zip(trees.leaves(step(x, t)), trees.leaves(expected), strict=True):
            assert_close(*pair)
    assert step._captured.misses == 0


def test_numbers_and_names_select_the_graph():
    step = rm.capture(lambda x, zero, names: x * math.copysign(len(names[0]), zero))
    names = np.array(["ab"])
    for zero, names[0] in [(0.0, "ab")] * 3 + [(-0.0, "ab")] * 3 + [(-0.0, "a")] * 3:
        assert float(step(np.ones(1), zero, names)) == math.copysign(len(names[0]), zero)
    assert step._captured.misses == 0


@pytest.mark.parametrize("step", [lambda x: x + np.asarray(x), lambda x: np.eye(2).dot(x)])
def test_reading_an_arguments_host_memory_is_named(step):
    with pytest.warns(RuntimeWarning, match=r"NaN throughout.*np.asarray"):
        rm.capture(step)(np.ones(2))


class Agent(rm.Model):
    def __init__(self):
        self.layer = rm.Dense(2, (2,))
        self.act, self.fast = rm.capture(self.forward), rm.capture(self.layer)

    def forward(self, x):
        return self.layer(x)

    @rm.capture
    def twice(self, x):
        return 2 * self.layer(x)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_captured_method_uses_the_copys_weights(clone):
    agent, x = Agent(), np.ones((1, 2))
    for _ in range(3):
        agent.act(x)
    twin = clone(agent)
    twin.layer.params.w.copy_from(np.full((2, 2), 3.0))
    for each in [agent, twin] * 3:
        for result in each.act(x), each.fast(x), each.twice(x) / 2:
            assert_close(result, each.layer(x))


def test_a_captured_function_inside_another_is_guarded():
    scale = [1.0]
    inner = rm.capture(lambda x: x * scale[0])
    outer = rm.capture(lambda x: inner(x) + 1)
    for scale[0] in [1.0] * 4 + [2.0] * 3:
        assert float(outer(np.ones(1))) == scale[0] + 1
    assert outer._captured.misses == 0


def test_fixed_segments_need_no_count():
    step = rm.capture(lambda x: rm.segment_sum(x, np.array([2, 0, 2])))
    for x in np.random.randn(4, 3):
        assert_close(step(x), [x[1], 0, x[0] + x[2]])
    assert step._captured.misses == 0


def test_ids_that_a_step_uses_many_times_follow_each_call():
    table = rm.constant(np.arange(6.0))

    def walk(ids):
        return rm.segment_sum(table[ids] * table[ids], abs(ids), 6)[ids] + table[:4][ids]

    step = rm.capture(walk)
    for ids in np.random.randint(-4, 4, (8, 5)):
        assert_close(step(ids), walk(ids))
    assert step._captured.misses == 0
