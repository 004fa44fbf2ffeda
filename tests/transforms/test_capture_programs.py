"""Random programs round a captured step. `--hypothesis-profile=long` runs many more."""

import collections
import copy
import functools
import types
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import renomlike as rm

from ..helpers import assert_close
from .test_capture_guard import Slotted, guard_of


def on_layer(value):
    layer = rm.Sequential([])
    layer.held = value
    return layer


def in_objects(value):
    array = np.empty(1, object)
    array[0] = value
    return array


def in_closure(value):
    return lambda: value


Point = collections.namedtuple("Point", "held")
# How to make a holder, the code that reads it, and the code that can be assigned to.
HOLDERS = [
    (lambda v: [0, v], "{}[1]", "{}[1]"),
    (lambda v: {"key": v}, "{}.get('key')", "{}['key']"),
    (lambda v: collections.deque([v]), "{}[0]", "{}[0]"),
    (lambda v: collections.UserList([v]), "{}[-1]", "{}[0]"),
    (lambda v: collections.OrderedDict(a=v), "list({}.values())[0]", "{}['a']"),
    (lambda v: types.SimpleNamespace(held=v), "{}.held", "{}.held"),
    (lambda v: types.SimpleNamespace(other=v), "getattr({}, 'other')", "{}.other"),
    (lambda v: type("Made", (), {"held": (v,)})(), "{}.held[0]", None),
    (lambda v: type("Made", (), {"held": v}), "{}.held", "{}.held"),
    (Slotted, "{}.scale", "{}.scale"),
    (on_layer, "{}.held", "{}.held"),
    (in_objects, "{}[0]", "{}[0]"),
    (in_closure, "{}()", "{}.__closure__[0].cell_contents"),
    (lambda v: functools.partial(in_closure, v), "{}()()", None),
    (Point, "{}.held", None),
]
paths = st.lists(st.sampled_from(HOLDERS), max_size=4)


class Setting:
    """A number that a function reaches from a global, through nested holders."""

    def __init__(self, path):
        self.path, self.targets, code = path, {0: "root"}, "root"
        for depth, (_, read, write) in enumerate(path, 1):
            if write:
                self.targets[depth] = write.format(code)
            code = read.format(code)
        self.space = {}
        self.set(1.0, 0)
        self.read = eval(f"lambda: {code}", self.space)

    def set(self, value, choice):
        """Replace the number, or one of the holders round it."""
        depth = list(self.targets)[choice % len(self.targets)]
        for make, _, _ in reversed(self.path[depth:]):
            value = make(value)
        exec(f"global root; {self.targets[depth]} = value", self.space, {"value": value})


@given(paths, st.integers(0, 4))
def test_the_guard_sees_a_change_at_any_depth(path, choice):
    setting = Setting(path)
    guard = guard_of(setting.read)
    setting.read()
    assert guard.unreadable is None and guard.changed() is None
    setting.set(2.0, choice)
    assert setting.read() == 2 and guard.changed()


LAYERS = [rm.BatchNormalize, rm.Dropout, rm.LayerNormalize, rm.Tanh, lambda: rm.Dense(4)]
OPTIMIZERS = [
    lambda: rm.Sgd(0.01),
    lambda: rm.Adam(0.01, epsilon=0.1, schedule=rm.CosineSchedule(40)),
    lambda: rm.Sgd(0.01, accumulate=3, clip_norm=0.5),
]


class Run:
    """A training run, and what its user may do between steps. Each action is given a number."""

    def __init__(self, wrap, layers, optimizer, path, scaled):
        rm.set_renom_seed(0)
        self.model = rm.Sequential([rm.Dense(4), *(make() for make in layers), rm.Dense(3)])
        self.model(np.eye(4))
        self.start, self.opt = copy.deepcopy(self.model), optimizer()
        self.scaler = rm.LossScaler(self.opt, 8.0, interval=3) if scaled else None
        self.setting, self.rng, self.results = Setting(path), np.random.default_rng(0), []
        self.step, self.predict = wrap(self._step), wrap(self.model)
        self.scale, self.rows = self.setting.read, 4

    def _step(self, x, labels):
        with self.model.train():
            self.logits = self.model(x) * self.scale()
        loss = rm.softmax_cross_entropy(self.logits, labels)
        (self.scaler.scale(loss) if self.scaler else loss).grad().update(self.scaler or self.opt)
        return loss

    def train(self, count):
        for _ in range(count):
            x, labels = self.rng.standard_normal((self.rows, 4)), self.rng.integers(0, 3, self.rows)
            self.results += [self.step(x, labels), self.logits]

    def evaluate(self, count):
        self.model.set_models(inference=True)
        self.results += [self.predict(self.rng.standard_normal((4, 4))) for _ in range(count)]
        self.model.set_models(inference=False)

    def train_on_the_cpu(self, _):
        with rm.cuda.use_cuda(False):
            self.train(1)

    def train_the_head(self, count):
        with self.model[0].prevent_update():
            self.train(count)

    def change_the_setting(self, number):
        self.setting.set(number / 4, number)

    def change_the_rate(self, number):
        self.opt._lr = number / 200

    def change_the_batch(self, number):
        self.rows = 4 + number % 2 * 4

    def freeze(self, number):
        self.model[0].freeze() if number % 2 else self.model[0].unfreeze()

    def decay(self, number):
        self.model[0].params.w.weight_decay = number / 10

    def go_back(self, _):
        self.model.copy_params(self.start)

    def write_a_weight(self, number):
        self.model[-1].params.b.copy_from(np.full((1, 3), number / 10))

    def replace_the_head(self, _):
        self.model[-1].params.w = rm.Variable(self.rng.standard_normal((4, 3)))

    def release_a_weight(self, _):
        self.model[0].params.w.release_gpu()

    def reset(self, _):
        self.opt.reset()

    def reseed(self, number):
        rm.set_renom_seed(number)


ACTIONS = [name for name in vars(Run) if not name.startswith("_")]
scripts = st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(1, 5)), min_size=2, max_size=6)


@pytest.mark.gpu
@given(st.lists(st.sampled_from(LAYERS), max_size=2), st.sampled_from(OPTIMIZERS), paths, st.data())
def test_captured_equals_eager(gpu, layers, optimizer, path, data):
    scaled, script, results = data.draw(st.booleans()), data.draw(scripts), []
    for wrap in lambda step: step, rm.capture:
        run = Run(wrap, layers, optimizer, path, scaled)
        with warnings.catch_warnings(record=True) as seen:
            warnings.filterwarnings("always", ".*earlier gradients")  # A script may earn this one.
            run.train(3)
            for action, number in script:
                getattr(run, action)(number)
                run.train(number)
            run.train(9)
        counts = run.opt.steps, sum(each.category is rm.GradientWarning for each in seen)
        results.append([*run.results, *run.model.parameters().values(), *counts])
    assert run.step._captured.misses == 0
    for plain, captured in zip(*results, strict=True):
        assert_close(captured, plain, 1e-3)


@pytest.mark.gpu
def test_a_replay_reports_gradients_that_reach_a_prevented_weight(gpu):
    run = Run(rm.capture, [], lambda: rm.Sgd(0.01, accumulate=12), [], scaled=False)
    run.train(1)
    run.train_the_head(10)
    with pytest.warns(rm.GradientWarning, match="earlier gradients"):
        run.train_the_head(1)
